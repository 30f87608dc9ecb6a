"""Follows a training folder's state file to its checkpoints."""

from __future__ import annotations

import ntpath
import os
import re
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from tensorvfs.checkpoint import prefixes
from tensorvfs.checkpoint.formats import foreign, registry
from tensorvfs.checkpoint.formats.probe import probe_in
from tensorvfs.checkpoint.formats.registry import Found
from tensorvfs.checkpoint.formats.tensorflow.layout import STATE_NAME
from tensorvfs.checkpoint.formats.tensorflow.state import (
    MAX_STATE_BYTES,
    CheckpointState,
    parse_state,
)
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.errors import (
    AbortedError,
    DataLossError,
    DeadlineExceededError,
    FailedPreconditionError,
    NotFoundError,
    PermissionDeniedError,
    UnauthenticatedError,
    UnavailableError,
)
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import paths
from tensorvfs.filesystem_api.paths import PathLike
from tensorvfs.loader.discovery import ALIASES, SYNONYMS

_POLL_SECONDS = 1.0
_REREADS = 5
_NUMBERED = re.compile(r"(.+)-([0-9]+)")


class _DanglingStateError(NotFoundError):
    """The state file names a checkpoint that is not there."""


def latest_checkpoint(checkpoint_dir: PathLike, latest_filename: str | None = None) -> str | None:
    """Return the prefix that a folder's state file calls the latest, or None on a new run.

    Without a state file, the highest of a series such as ``ckpt-1``, ``ckpt-2`` is the latest. A
    state file that is damaged or names a missing checkpoint raises, and so does a store that
    cannot be read, so that no job starts from scratch unawares.
    """
    folder = Location.of(checkpoint_dir)
    name = latest_filename or STATE_NAME
    if latest := _latest_uri(folder, name):
        return latest
    names = []
    with suppress(PermissionDeniedError):
        names = prefixes.checkpoints_among(folder, prefixes.listing(folder))
    numbered = [match for each in names if (match := _NUMBERED.fullmatch(each))]
    if latest_filename is None and len({match[1] for match in numbered}) == 1:
        return folder.child(max(numbered, key=lambda match: int(match[2]))[0]).uri
    if latest_filename is None and numbered:
        raise prefixes.several(folder, names)
    if names:
        warnings.warn(
            f"{folder} has no state file named {name!r}, so no checkpoint counts as the "
            f"latest, though it holds {prefixes.name_list(names)}",
            stacklevel=2,
        )
    return None


def get_checkpoint_state(
    checkpoint_dir: PathLike, latest_filename: str | None = None
) -> CheckpointState | None:
    """Give a folder's state with its paths made usable, or None without a state file."""
    folder = Location.of(checkpoint_dir)
    state = read_state(folder, latest_filename or STATE_NAME)
    if state is None:
        require_store(folder)
        return None
    written = {state.model_checkpoint_path, *state.all_model_checkpoint_paths}
    usable = {path: _usable_path(folder, path) for path in written}
    return replace(
        state,
        model_checkpoint_path=usable[state.model_checkpoint_path],
        all_model_checkpoint_paths=[usable[path] for path in state.all_model_checkpoint_paths],
    )


def checkpoints_iterator(
    checkpoint_dir: PathLike,
    min_interval_secs: float = 0,
    timeout: float | None = None,
    timeout_fn: Callable[[], bool] | None = None,
) -> Iterator[str]:
    """Give the latest checkpoint, and then each new one as it appears.

    After ``timeout`` seconds without one it ends, unless ``timeout_fn`` is given and returns
    False. It waits through a missing or dangling state file, and may skip checkpoints. Once the
    store has answered, it waits through an outage too, which is raised if the timeout ends in it.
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
                with suppress(_DanglingStateError, AbortedError):  # A save is under way.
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


def find_latest(folder: Location, name: str) -> Found | None:
    """Find what a state file calls the latest, or None without a state file."""
    try:
        state = read_state(folder, name)
    except DataLossError:
        # Saved at the empty prefix, it may name the empty path, which otherwise is damage.
        if found := prefixes.find_at_prefix(folder.child("")):
            return found
        # Older versions of Orbax keep weights in a file of the same name.
        if found := registry.detect(probe_in(folder, None)):
            return found
        raise
    while state is not None:
        if found := find_written(folder, state.model_checkpoint_path):
            return found
        # A trainer may have rotated that checkpoint away since we read the state.
        seen, state = state, read_state(folder, name)
        if state == seen:
            # For the empty prefix, savers write the folder's own path, in any form.
            if found := prefixes.find_at_prefix(folder.child("")):
                return found
            beside = prefixes.name_list(
                prefixes.checkpoints_among(folder, prefixes.listing(folder))
            )
            raise _DanglingStateError(
                f"it names the checkpoint {seen.model_checkpoint_path!r}, which is not there; "
                + (f"the folder has {beside}" if beside else "the folder has no checkpoint"),
                operation="follow the state file",
                uri=folder.child(name).uri,
            )
    return None


def read_state(folder: Location, name: str) -> CheckpointState | None:
    """Give a state file as it is written, or None if there is none."""
    file = folder.child(name)
    for rereads_left in reversed(range(_REREADS)):
        try:
            return decode_state(file, file.read_bytes(MAX_STATE_BYTES + 1))
        except prefixes.ABSENT:
            break
        except AbortedError:
            if not rereads_left:
                raise
    return None


def decode_state(file: Location, content: bytes) -> CheckpointState:
    try:
        return parse_state(content)
    except Malformed as error:
        kind = foreign.identify(file.name, content[: foreign.HEAD_SIZE])
        message = f"it is {kind}" if kind else str(error)
        raise DataLossError(message, operation="read the state file", uri=file.uri) from error


def require_store(location: Location) -> None:
    """Raise if a path is missing because its whole bucket is."""
    if not location.filesystem.guarantees.real_directories:
        while not location.filesystem.is_root(location.path) and location.parent != location:
            location = location.parent
        # A store with no buckets has nothing to lose at its root.
        if location.name:
            with suppress(PermissionDeniedError):  # Rights to one folder do not reach the root.
                location.stat()


def find_written(folder: Location, written: str) -> Found | None:
    """Find the checkpoint that a path in a folder's state file stands for."""
    return next(filter(None, map(prefixes.find_at_prefix, _candidates(folder, written))), None)


def _candidates(folder: Location, written: str) -> list[Location]:
    """Give the places to try, best first. All are on the folder's own scheme."""
    name = ntpath.basename(written)
    beside = folder.child("" if name == "." else name)
    if written in (".", "./"):
        places = [beside]
    elif _is_relative(written):
        spellings = (written, written.replace("\\", "/"))
        places = [*(_below(folder, each) for each in spellings), beside]
    elif _is_same_scheme(folder, written) and (os.path.isabs(written) or "://" in written):
        places = [beside, Location.of(written)]
    else:
        places = [beside]
    return list(dict.fromkeys(places))


def _usable_path(folder: Location, written: str) -> str:
    candidates = _candidates(folder, written)
    if len(candidates) > 1 or not _is_relative(written):
        if found := find_written(folder, written):
            found.close()
            return found.location.uri
        if _is_relative(written):
            return folder.child(written).uri
        if _is_same_scheme(folder, written):
            return written
    return candidates[0].uri


def _below(folder: Location, relative: str) -> Location:
    has_dots = not {".", ".."}.isdisjoint(relative.split("/"))
    path = paths.join(folder.path, relative)
    return folder.at(paths.clean(path) if has_dots else path)


def _is_relative(written: str) -> bool:
    is_rooted = written.startswith(("/", "\\")) or written[1:3] in (":/", ":\\")
    return not is_rooted and not paths.split_uri(written)[0]


def _is_same_scheme(folder: Location, written: str) -> bool:
    first, second = folder.scheme, paths.split_uri(written)[0]
    names = ALIASES | SYNONYMS
    # In a chained URL, what follows "::" is another scheme again.
    return names.get(first, first) == names.get(second, second) and "::" not in written
