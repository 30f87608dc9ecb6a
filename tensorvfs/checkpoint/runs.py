"""The checkpoints of a training run, in order: by its state file, or else by their numbers."""

from __future__ import annotations

import math
import ntpath
import re
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice

from tensorvfs.checkpoint import prefixes
from tensorvfs.checkpoint.finding import finished_steps
from tensorvfs.checkpoint.formats.tensorflow.layout import STATE_NAME
from tensorvfs.checkpoint.formats.tensorflow.state import SETS_ASIDE, CheckpointState
from tensorvfs.checkpoint.latest import (
    DanglingStateError,
    find_latest,
    locate,
    read_state,
    require_store,
)
from tensorvfs.errors import (
    AbortedError,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    UnauthenticatedError,
    UnavailableError,
)
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics
from tensorvfs.filesystem_api.paths import PathLike

_POLL_SECONDS = 1.0
_NUMBERED = re.compile(r"(.+)-([0-9]+)")


def latest_checkpoint(checkpoint_dir: PathLike, latest_filename: str | None = None) -> str | None:
    """Return the prefix that a folder's state file calls the latest, or None on a new run.

    Without a state file, the highest of a series such as ``ckpt-1``, ``ckpt-2`` is the latest, and
    failing that the last finished of step folders such as ``checkpoint-500`` or ``500``. A
    state file that is damaged or names a missing checkpoint raises, and so does a store that
    cannot be read, so that no job starts from scratch unawares.
    """
    folder = Location.of(checkpoint_dir)
    name = latest_filename or STATE_NAME
    if latest := _latest_uri(folder, name):
        return latest
    entries: Mapping[str, FileStatistics] = {}
    with suppress(PermissionDeniedError):
        entries = prefixes.listing(folder)
    names = prefixes.checkpoints_among(folder, entries)
    if latest_filename is None and (last := next(_by_number(folder, entries, names), None)):
        return last.uri
    if names:
        warnings.warn(
            f"{folder} has no state file named {name!r}, so no checkpoint counts as the "
            f"latest, though it holds {prefixes.name_list(names)}",
            stacklevel=2,
        )
    return None


def last_checkpoints(checkpoint_dir: PathLike, count: int) -> list[str]:
    """Return so many of a run's checkpoints, up to its latest, or raise if it has fewer."""
    folder = Location.of(checkpoint_dir)
    if _latest_uri(folder, STATE_NAME) and (state := read_state(folder, STATE_NAME)):
        steps, holder = _by_state(folder, state), "up to the latest step, its state file lists"
        if state._notes.get(SETS_ASIDE):
            holder = "apart from those that a rollback set aside, it has"
    else:
        entries = prefixes.listing(folder)
        steps = _by_number(folder, entries, prefixes.checkpoints_among(folder, entries))
        holder = "its finished steps are"
    if not (last := list(islice(steps, count))[::-1]):
        raise NotFoundError("the folder has no state file or finished step", uri=folder.uri)
    if len(last) < count:
        raise InvalidArgumentError(f"{holder} {len(last)} checkpoints, not {count}", uri=folder.uri)
    names = [step.name for step in last]
    # Other digits may count too, as in epoch3-1200.
    if len({re.sub("[0-9]", "", name) for name in names if _NUMBERED.fullmatch(name)}) > 1:
        message = f"its last {count} are of several series: {', '.join(names)}; name each instead"
        raise InvalidArgumentError(message, uri=folder.uri)
    return [step.uri for step in last]


def _by_state(folder: Location, state: CheckpointState) -> Iterator[Location]:
    """Yield the latest checkpoint, and then the listed ones that led to it and are there."""
    seen: set[Location] = set()
    lowest: dict[str, int] = {}
    for written in (state.model_checkpoint_path, *reversed(state.all_model_checkpoint_paths)):
        if (name := ntpath.basename(written)) in state._notes.get(SETS_ASIDE, ()):
            continue
        if match := _NUMBERED.fullmatch(name):
            series, number = match[1], int(match[2])
            if number > lowest.get(series, number):  # A job went back, or began anew, after it.
                continue
            lowest[series] = number
        if not (found := locate(folder, written)):
            message = f"{folder}: its state file lists {written}, which is not there"
            warnings.warn(f"{message} and does not count", stacklevel=3)
        elif found not in seen:
            seen.add(found)
            yield found


def _by_number(
    folder: Location, entries: Mapping[str, FileStatistics], names: list[str]
) -> Iterator[Location]:
    """Return the numbered checkpoints, or else the finished step folders, the highest first."""
    if not (numbered := list(filter(None, map(_NUMBERED.fullmatch, names)))):
        return finished_steps(folder, entries)
    if len({match[1] for match in numbered}) > 1:
        raise prefixes.several(folder, names)
    return (folder.child(match[0]) for match in sorted(numbered, key=lambda each: -int(each[2])))


def checkpoints_iterator(
    checkpoint_dir: PathLike,
    min_interval_secs: float = 0,
    timeout: float | None = None,
    timeout_fn: Callable[[], bool] | None = None,
) -> Iterator[str]:
    """Yield the latest checkpoint, and then each new one as it appears.

    It ends after ``timeout`` seconds without a new one, unless ``timeout_fn`` is given and returns
    False. It skips checkpoints if they appear faster than you take them.

    It keeps waiting if the state file is missing or names a missing checkpoint. Once the store has
    answered, it also waits through an outage, and raises that error only if the timeout ends first.
    """
    folder, last = Location.of(checkpoint_dir), None
    has_answered = False  # Until then, a mistyped endpoint is likelier than an outage.
    patience, since = math.inf if timeout is None else timeout, time.monotonic()
    while True:
        latest, left = None, since + patience - time.monotonic()
        try:
            with suppress(DanglingStateError, AbortedError):  # A save is under way.
                latest = _latest_uri(folder, STATE_NAME)
            has_answered = True
        except (UnavailableError, DeadlineExceededError) as error:
            if not has_answered or isinstance(error, UnauthenticatedError) or left <= 0:
                raise
        if latest and latest != last:
            next_turn = time.monotonic() + min_interval_secs
            yield (last := latest)
            time.sleep(max(0.0, next_turn - time.monotonic()))
        elif left > 0:
            time.sleep(min(left, _POLL_SECONDS))
            continue
        elif timeout_fn is None or timeout_fn():
            return
        since = time.monotonic()


def _latest_uri(folder: Location, name: str) -> str | None:
    if found := find_latest(folder, name):
        found.close()
        return found.location.uri
    require_store(folder)
    statistics = None
    with suppress(PermissionDeniedError):  # That there is no state file is known by now.
        statistics = prefixes.look(folder)
    if statistics and not statistics.is_directory:
        message = "this is a file; give the folder that holds the state file"
        raise FailedPreconditionError(message, operation="latest_checkpoint", uri=folder.uri)
    return None
