"""Local files: positional reads, writes in place, and atomic writes by rename."""

from __future__ import annotations

import io
import os
import stat
import sys
import time
from contextlib import suppress

from tensorvfs.base.forks import ForkSafeLock
from tensorvfs.filesystem_api import (
    FileStatistics,
    RandomAccessFile,
    WritableFile,
    paths,
    permissions,
)
from tensorvfs.filesystem_api.errors import (
    AbortedError,
    AlreadyExistsError,
    FailedPreconditionError,
    IsADirectory,
)
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.plugins.local import system

if sys.platform == "win32":
    from tensorvfs.plugins.local import windows

_LARGEST_CALL = 1 << 30  # macOS and Windows refuse 2 GiB in one call.
_LARGEST_OFFSET = (1 << 63) - 1 - _LARGEST_CALL
_SKIPPED_BYTES = 1 << 20
_WRITEBACK_BYTES = 8 << 20

_ACL = "system.posix_acl_access"


def open_for_reading(path: str) -> io.FileIO:
    """Open a file, but not a pipe or socket: they have no positions, and a pipe would block."""
    mode = system.look_up(os.stat, path).st_mode
    if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
        raise FailedPreconditionError("it is a pipe or socket, and this needs a regular file")
    return system.look_up(system.open_file, path)


class LocalReader(RandomAccessFile):
    """Holds a descriptor, so it keeps its file through a rename and sees appends."""

    def __init__(self, path: str) -> None:
        self._file = open_for_reading(path)
        if sys.platform == "win32":
            self._cursor = ForkSafeLock()

    def read_into(self, offset: int, buffer: memoryview) -> int:
        filled = 0
        while filled < len(buffer) and offset < _LARGEST_OFFSET:
            count = self._read_once(offset + filled, buffer[filled : filled + _LARGEST_CALL])
            if not count:
                break
            filled += count
        return filled

    def _read_once(self, offset: int, buffer: memoryview) -> int:
        if sys.platform == "win32":
            with self._cursor:
                self._file.seek(offset)
                return self._file.readinto(buffer) or 0
        return os.preadv(self._file.fileno(), [buffer], offset)

    def stat(self) -> FileStatistics:
        return system.statistics(self._file.fileno(), os.fstat(self._file.fileno()))

    def close(self) -> None:
        self._file.close()


class PipeReader(RandomAccessFile):
    """Reads a pipe or a terminal, forwards only. Opening it waits for a writer."""

    def __init__(self, path: str) -> None:
        self._file = io.FileIO(path)
        self._position = 0

    def read_into(self, offset: int, buffer: memoryview) -> int:
        if offset < self._position:
            raise FailedPreconditionError("it is a pipe, so it can be read only once, in order")
        while self._position < offset:
            if not self._fill(memoryview(bytearray(min(offset - self._position, _SKIPPED_BYTES)))):
                return 0
        return self._fill(buffer)

    def _fill(self, buffer: memoryview) -> int:
        filled = 0
        while filled < len(buffer) and (count := self._file.readinto(buffer[filled:])):
            filled += count
            self._position += count
        return filled

    def stat(self) -> FileStatistics:
        return FileStatistics(length=0, mtime_nsec=0, is_directory=False, is_special=True)

    def close(self) -> None:
        self._file.close()


class LocalWriter(WritableFile):
    """Writes in place, unbuffered, so an error belongs to the call that caused it."""

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._directory = os.path.dirname(os.path.abspath(str(file.name)))
        self._position = self._file.tell() if self._file.seekable() else 0
        self._is_name_durable = False

    def append(self, data: Bytes) -> None:
        rest = memoryview(data)
        while rest:
            count = self._file.write(rest[:_LARGEST_CALL])
            rest = rest[count:]
            self._position += count

    def tell(self) -> int:
        return self._position

    def sync(self) -> None:
        system.sync_file(self._file.fileno())
        if not self._is_name_durable:
            system.sync_directory(self._directory)
            self._is_name_durable = True

    def close(self) -> None:
        self._file.close()

    def abort(self) -> None:
        self._file.close()


class LocalAtomicWriter(LocalWriter):
    """Writes under a staging name beside the target, and renames at its close."""

    mtime_nsec: int | None = None
    """The time that the file is to bear."""
    will_sync = True
    """Otherwise the disk is left alone until the system sees fit, which is faster."""

    def __init__(
        self,
        path: str,
        if_absent: bool,
        if_version: str | None,
        mode: int | None = None,
        staging: str | None = None,
    ) -> None:
        if if_absent and os.path.lexists(path):
            raise AlreadyExistsError("the file exists")
        # Like a write in place, this goes through a link and keeps the old permissions.
        self._target = written_path(path)
        with suppress(FileNotFoundError):
            if stat.S_ISDIR(os.stat(self._target).st_mode):
                raise IsADirectory("a directory is in the way")
        self._if_absent, self._if_version = if_absent, if_version
        self._staging = staging or paths.staging_path(self._target.replace(os.sep, "/"))
        self._is_synced = self._is_finished = False
        self._written_back = self._synced_length = 0
        how = "a" if staging else "x"
        super().__init__(open_staging(self._staging, how, self._target, mode))

    def append(self, data: Bytes) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _WRITEBACK_BYTES):
            super().append(view[start : start + _WRITEBACK_BYTES])
            waiting = self._position - self._written_back
            if self.will_sync and waiting >= _WRITEBACK_BYTES:
                system.start_writeback(self._file.fileno(), self._written_back, waiting)
                self._written_back = self._position

    def hold_start(self, size: int) -> bool:
        return "a" not in self._file.mode

    def rewrite_start(self, data: Bytes) -> None:
        end, self._position = self._position, self._file.seek(0)
        LocalWriter.append(self, data)
        self._position, self._synced_length = self._file.seek(end), 0

    def sync(self) -> None:
        system.sync_file(self._file.fileno())
        self._is_synced, self._synced_length = True, self._position

    def stage(self) -> None:
        self.sync()
        self._file.close()

    def close(self) -> None:
        if self._is_finished:
            return
        try:
            if self._is_synced and self._synced_length != self._position:
                self.sync()
            self._file.close()
            if self.mtime_nsec is not None:
                with suppress(OSError, OverflowError):  # Some mounts keep no times.
                    os.utime(self._staging, ns=(time.time_ns(), self.mtime_nsec))
            staged = os.stat(self._staging)
            self._publish()
        except BaseException:
            self.abort()
            raise
        self._is_finished = True
        with suppress(OSError):  # The rename has changed its version.
            if _identity(found := os.stat(self._target)) == _identity(staged):
                self.published = system.statistics(self._target, found)
        if self._is_synced and not paths.is_staging(self._target):
            system.sync_directory(self._directory)

    def _publish(self) -> None:
        if self._if_absent:
            system.rename_if_absent(self._staging, self._target)
        elif self._if_version is None:
            system.replace(self._staging, self._target)
        else:
            with system.directory_lock(self._directory):
                if self._current_version() != self._if_version:
                    raise AbortedError("the file has changed since that version")
                system.replace(self._staging, self._target)

    def _current_version(self) -> str | None:
        try:
            return system.describe(self._target).version
        except FileNotFoundError:
            return None

    def abort(self) -> None:
        if not self._is_finished:
            self._is_finished = True
            with suppress(OSError):
                self._file.close()
            self._discard()

    def _discard(self) -> None:
        with suppress(FileNotFoundError):
            system.delete(self._staging)


def _identity(found: os.stat_result) -> tuple[int, int, int]:
    return found.st_ino, found.st_size, found.st_mtime_ns


def written_path(path: str) -> str:
    return os.path.realpath(path) if os.path.islink(path) else os.path.abspath(path)


# A file that takes the place of another is open to nobody who could not use that one.


def open_staging(path: str, how: str, target: str, mode: int | None) -> io.FileIO:
    """Open a staging file that is at no moment more open than the result will be.

    That gets ``mode`` or else the target's, or with neither what a new file gets.
    """
    old = _regular_file(target)
    if mode is None and old:
        mode = old.st_mode
    file = system.open_file(path, how, 0o666 if mode is None else 0o600)
    if mode is not None:
        _set_access(file, permissions.limited(mode), target, old)
    return file


def narrow_to(staging: str, target: str) -> None:
    """Before a rename, take from a staging file what its target does not allow."""
    new, old = _regular_file(staging), _regular_file(target)
    if old and new and new.st_nlink == 1:  # Otherwise another name of it would change too.
        with system.open_file(staging) as file:
            if os.path.samestat(new, os.fstat(file.fileno())):
                _set_access(file, new.st_mode, target, old)


def _regular_file(path: str) -> os.stat_result | None:
    with suppress(FileNotFoundError):
        found = os.lstat(path)
        return found if stat.S_ISREG(found.st_mode) else None
    return None


def _set_access(file: io.FileIO, mode: int, target: str, old: os.stat_result | None) -> None:
    if sys.platform == "win32":
        if old:
            windows.copy_access_list(target, str(file.name))
        return
    descriptor = file.fileno()
    if old:
        mode = permissions.within(mode, old.st_mode)
        has_group = _take_ownership(descriptor, old)
        # An access list sets the mode too, so it is copied only where that stays as it was.
        is_as_open = has_group and mode & 0o077 == old.st_mode & 0o077
        if not _take_access_list(descriptor, target, is_as_open):
            mode &= ~0o070
        elif not has_group:  # The two classes now hold other people.
            shared = mode >> 3 & mode & 0o007
            mode = mode & 0o700 | shared << 3 | shared
    with suppress(PermissionError):  # Some mounts have no permissions to set.
        os.chmod(descriptor, mode & 0o777)


def _take_ownership(descriptor: int, old: os.stat_result) -> bool:
    """Give a file the old one's group and owner, if we may. Return whether it has the group."""
    new = os.fstat(descriptor)
    with suppress(OSError):
        if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
            os.chown(descriptor, -1, old.st_gid)
            os.chown(descriptor, old.st_uid, -1)
    return os.fstat(descriptor).st_gid == old.st_gid


def _take_access_list(descriptor: int, target: str, may_copy: bool) -> bool:
    """Replace the list that a file inherited by the target's. False if that one was lost."""
    if sys.platform != "linux":
        return True
    with suppress(OSError):
        os.removexattr(descriptor, _ACL)
    try:
        entries = os.getxattr(target, _ACL)
    except OSError:
        return True
    with suppress(OSError):
        if may_copy:
            os.setxattr(descriptor, _ACL, entries)
            return True
    return False
