"""The records by which a large copy finds what an interrupted one left.

There is one small file for each target, in the user's state folder. It is locked while in use, so
that no copy takes over another that is still running.
"""

from __future__ import annotations

import io
import json
import os
from contextlib import suppress

from tensorvfs.base.file_locks import try_lock
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import CopyDetails, FileStatistics, RandomAccessFile, paths
from tensorvfs.filesystem_api.errors import (
    DeadlineExceededError,
    OpError,
    UnauthenticatedError,
    UnavailableError,
)

SMALLEST_RESUMED = 16 << 20
_PASSING = (UnavailableError, DeadlineExceededError, UnauthenticatedError)


def is_interruption(error: BaseException) -> bool:
    """Tell a signal or an outage, after which the same command is worth running again."""
    return isinstance(error, _PASSING) or not isinstance(error, Exception)


class ResumeRecord:
    """Holds the token that a target's filesystem gave for its unfinished file."""

    def __init__(self, target: Location) -> None:
        self.token: str | None = None
        self._target = target
        self._file: io.FileIO | None = None
        self._origin = ""

    def open(self, source: Location, version: FileStatistics, details: CopyDetails) -> bool:
        """Tell whether this copy can be resumed, and discard what a different one left."""
        is_worth_it = version.length >= SMALLEST_RESUMED and version.version is not None
        if not (is_worth_it and self._target.filesystem.implements("start_copy")):
            return False
        if self._file:  # This is another attempt of the same copy.
            return True
        self._file = file = _open_locked(_digest(self._target.anchored().uri))
        if not file:
            return False
        self._origin = _digest([source.canonical().uri, version.version, version.length, details])
        with suppress(ValueError):  # It is new, or was cut off.
            file.seek(0)
            earlier_origin, self.token = json.loads(file.readall())
            if earlier_origin != self._origin:
                self.discard()
        return True

    def save(self, token: str) -> None:
        assert self._file
        self.token = token
        with suppress(OSError):  # The copy is good without it.
            self._file.truncate(0)
            self._file.write(json.dumps([self._origin, token]).encode())

    def forget(self) -> None:
        """Note that the file is published, so that there is nothing left to discard."""
        self.token = None

    def close(self, *, keep: bool) -> None:
        """Discard the unfinished file, or keep it. ``token`` then tells whether one is kept."""
        if self._file is None:
            return
        with self._file:
            if keep and self.token:
                return
            self.discard()
            self._file.truncate(0)
        with suppress(OSError):
            os.unlink(self._file.name)

    def open_kept_part(self) -> RandomAccessFile | None:
        """Open the staging file that the token names, if it names one."""
        folder = self._target.canonical().parent
        for write in folder.filesystem.list_unfinished_writes(folder.path):
            if paths.split(write.path)[1] in (self.token or ""):
                return folder.filesystem.new_random_access_file(write.path)
        return None

    def discard(self) -> None:
        """Throw the unfinished file away."""
        token, self.token = self.token, None
        if token:
            with suppress(OpError):  # What stays is litter, for gc.
                self._target.filesystem.discard_copy(self._target.path, token)


def _digest(value: object) -> str:
    import hashlib

    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def state_folder() -> str:
    import platformdirs

    return platformdirs.user_state_dir("tensorvfs", appauthor=False)


def _open_locked(name: str) -> io.FileIO | None:
    """Return None if the record is in use, or there is no home to write to."""
    with suppress(OSError):
        os.makedirs(folder := os.path.join(state_folder(), "copies"), mode=0o700, exist_ok=True)
        return try_lock(os.path.join(folder, name))
    return None
