"""Follows a training folder's state file to its checkpoints."""

from __future__ import annotations

import ntpath
import os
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
from tensorvfs.errors import AbortedError, DataLossError, NotFoundError, PermissionDeniedError
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import paths
from tensorvfs.filesystem_api.paths import PathLike
from tensorvfs.loader.discovery import ALIASES, SYNONYMS

_REREADS = 5


class DanglingStateError(NotFoundError):
    """The state file names a checkpoint that is not there."""


def get_checkpoint_state(
    checkpoint_dir: PathLike, latest_filename: str | None = None
) -> CheckpointState | None:
    """Read a training folder's state file, or return None if it has none.

    The paths in the result are resolved against the folder, so that they can be opened as they are.
    """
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
            raise DanglingStateError(
                f"it names the checkpoint {seen.model_checkpoint_path!r}, which is not there; "
                + (f"the folder has {beside}" if beside else "the folder has no checkpoint"),
                operation="follow the state file",
                uri=folder.child(name).uri,
            )
    return None


def read_state(folder: Location, name: str) -> CheckpointState | None:
    """Return a state file as it is written, or None if there is none."""
    try:
        return read_state_file(folder.child(name))[0]
    except prefixes.ABSENT:
        return None


def read_state_file(file: Location) -> tuple[CheckpointState, str | None]:
    """Return what one version of a state file says, and that version."""
    for rereads_left in reversed(range(_REREADS)):
        try:
            with file.filesystem.new_random_access_file(file.path) as opened:
                statistics = opened.stat()
                buffer = memoryview(bytearray(min(statistics.length, MAX_STATE_BYTES + 1)))
                content = bytes(buffer[: opened.read_into(0, buffer)])
            break
        except AbortedError:
            if not rereads_left:
                raise
    try:
        return parse_state(content), statistics.version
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


def locate(folder: Location, written: str) -> Location | None:
    """As ``find_written``, for a caller that will not read the checkpoint."""
    if found := find_written(folder, written):
        found.close()
    return found.location if found else None


def _candidates(folder: Location, written: str) -> list[Location]:
    """Return the places to try, best first. All are on the folder's own scheme."""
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
        if found := locate(folder, written):
            return found.uri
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
