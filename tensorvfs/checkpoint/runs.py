"""The checkpoints of a training run, in order: by its state file, or else by their numbers."""

from __future__ import annotations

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
from tensorvfs.checkpoint.formats.tensorflow.state import SETS_ASIDE
from tensorvfs.checkpoint.latest import (
    DanglingStateError,
    find_latest,
    get_checkpoint_state,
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
    numbered = [match for each in names if (match := _NUMBERED.fullmatch(each))]
    if latest_filename is None and len({match[1] for match in numbered}) == 1:
        return folder.child(max(numbered, key=lambda match: int(match[2]))[0]).uri
    if latest_filename is None and numbered:
        raise prefixes.several(folder, names)
    if latest_filename is None and (step := next(finished_steps(folder, entries), None)):
        return step.uri
    if names:
        warnings.warn(
            f"{folder} has no state file named {name!r}, so no checkpoint counts as the "
            f"latest, though it holds {prefixes.name_list(names)}",
            stacklevel=2,
        )
    return None


def last_checkpoints(checkpoint_dir: PathLike, count: int) -> list[str]:
    """Return so many of a run's last checkpoints, oldest first, or raise if it has fewer."""
    folder = Location.of(checkpoint_dir)
    if state := get_checkpoint_state(checkpoint_dir):
        paths = [*state.all_model_checkpoint_paths, state.model_checkpoint_path]
        aside = state._notes.get(SETS_ASIDE, {})
        current = [path for path in paths if ntpath.basename(path) not in aside]
        last, holder = list(dict.fromkeys(reversed(current)))[:count], "its state file lists"
        if current != paths:
            holder = "apart from those that a rollback set aside, it has"
    else:
        steps = finished_steps(folder, prefixes.listing(folder))
        last, holder = [step.uri for step in islice(steps, count)], "its finished steps are"
        if not last:
            raise NotFoundError("the folder has no state file or finished step", uri=folder.uri)
    if len(last) < count:
        raise InvalidArgumentError(f"{holder} {len(last)} checkpoints, not {count}", uri=folder.uri)
    names = [ntpath.basename(path) for path in reversed(last)]
    if len({found[1] for name in names if (found := re.fullmatch(r"(\D+)-\d+", name))}) > 1:
        message = f"its last {count} are of several series: {', '.join(names)}; name each instead"
        raise InvalidArgumentError(message, uri=folder.uri)
    return last[::-1]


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
    watch, last = _Watch(Location.of(checkpoint_dir)), None
    while True:
        new = watch.wait_for_another(last, timeout)
        if new is not None:
            next_turn = time.monotonic() + min_interval_secs
            yield (last := new)
            time.sleep(max(0.0, next_turn - time.monotonic()))
        elif timeout_fn is None or timeout_fn():
            return


class _Watch:
    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._has_answered = False  # Until then, a mistyped endpoint is likelier than an outage.

    def wait_for_another(self, last: str | None, timeout: float | None) -> str | None:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            latest, left = None, deadline - time.monotonic()
            try:
                with suppress(DanglingStateError, AbortedError):  # A save is under way.
                    latest = _latest_uri(self._folder, STATE_NAME)
                self._has_answered = True
            except (UnavailableError, DeadlineExceededError) as error:
                is_outage = self._has_answered and not isinstance(error, UnauthenticatedError)
                if not is_outage or left <= 0:
                    raise
            if latest not in (None, last):
                return latest
            if left <= 0:
                return None
            time.sleep(min(left, _POLL_SECONDS))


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
