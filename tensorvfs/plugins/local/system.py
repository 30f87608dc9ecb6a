"""The few system calls that differ between POSIX and Windows."""

from __future__ import annotations

import errno
import io
import os
import stat
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tensorvfs.base.threads import Job
from tensorvfs.filesystem_api import FileStatistics, permissions

if sys.platform == "win32":
    from tensorvfs.plugins.local import windows
else:
    import fcntl

_T = TypeVar("_T")

_SILENT_WAIT_SECONDS = 10.0
_JUNCTION = 0xA0000003  # IO_REPARSE_TAG_MOUNT_POINT
_NO_HARD_LINKS = {errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EXDEV, errno.EMLINK}
if sys.platform == "win32":
    _NO_HARD_LINKS.add(errno.EINVAL)  # FAT's answer.


def open_file(path: str, how: str = "r", mode: int = 0o666) -> io.FileIO:
    """Open a file that others may still rename or delete. A new one gets at most ``mode``."""

    def opener(path: str, flags: int) -> int:
        if sys.platform == "win32":
            return windows.open_descriptor(path, flags)
        return os.open(path, flags, permissions.limited(mode))

    return io.FileIO(path, how, opener=opener)


def look_up(lookup: Callable[[str], _T], path: str) -> _T:
    """Return what a lookup finds, also while the file is being replaced."""
    if sys.platform == "win32":
        return windows.look_up(lookup, path)
    return lookup(path)


def list_directory(path: str) -> list[str]:
    if sys.platform == "win32":
        return windows.list_directory(path)
    return os.listdir(path)


def is_link(found: os.stat_result) -> bool:
    """Tell a link from its ``lstat``. Windows' junctions pass for folders, but lead elsewhere."""
    return stat.S_ISLNK(found.st_mode) or getattr(found, "st_reparse_tag", 0) == _JUNCTION


def describe(path: str) -> FileStatistics:
    """Return the statistics of a file, or of what a link leads to."""
    found = look_up(os.lstat, path)
    if is_link(found):
        return statistics(path, os.stat(path), found)
    return statistics(path, found)


def statistics(
    file: str | int, found: os.stat_result, link: os.stat_result | None = None
) -> FileStatistics:
    """Describe a file, and the link that led to it.

    The change time is in the version, since a writer can set mtime back.
    """
    if sys.platform == "win32":
        changed, mode = windows.change_time(file, found), None
    else:
        changed, mode = found.st_ctime_ns, found.st_mode & 0o777
    return FileStatistics(
        length=found.st_size,
        mtime_nsec=found.st_mtime_ns,
        is_directory=stat.S_ISDIR(found.st_mode),
        version=f"{found.st_ino}-{found.st_size}-{found.st_mtime_ns}-{changed}",
        is_symlink=link is not None,
        is_special=stat.S_IFMT(found.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK),
        ctime_nsec=max(changed, link.st_ctime_ns) if link else changed,
        permissions=mode,
    )


def sync_file(descriptor: int) -> None:
    """Wait until a file's bytes are on the medium."""
    try:
        if sys.platform == "darwin":
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # Plain fsync stops at the drive's cache.
        else:
            os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Pipes, devices and some mounts.
            raise
        if sys.platform == "darwin":
            os.fsync(descriptor)


def start_writeback(descriptor: int, offset: int, length: int) -> None:
    """Ask the system to start storing a range now, so that a later sync has less to wait for."""
    if sys.platform == "linux":
        # Dirty pages are queued for writing and stay cached; only clean ones would be dropped.
        os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)


def sync_directory(path: str) -> None:
    """Wait until the names in a directory are on the medium."""
    if sys.platform != "win32" and os.access(path, os.R_OK):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            sync_file(descriptor)
        finally:
            os.close(descriptor)


def replace(source: str, target: str) -> None:
    """Rename over the target, whether or not that is open."""
    if sys.platform == "win32":
        windows.replace(source, target)
    else:
        os.replace(source, target)


def delete(path: str) -> None:
    """Delete a file or a link, whether or not it is open."""
    if sys.platform == "win32":
        windows.delete(path)
    else:
        os.unlink(path)


def try_link(source: str, target: str) -> bool:
    """Make a hard link, or give False where there can be none."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        return False
    return True


def rename_if_absent(source: str, target: str) -> None:
    """Rename, or raise ``FileExistsError``."""
    if sys.platform == "win32":
        windows.rename_if_absent(source, target)
    elif try_link(source, target):
        os.unlink(source)
    else:
        os.close(os.open(target, os.O_CREAT | os.O_EXCL, 0o600))
        replace(source, target)


@contextmanager
def _explaining_wait(path: str) -> Iterator[None]:
    message = f"waiting for another writer of {path!r}, which may be paused; resume it, or end it"
    has_ended = threading.Event()
    Job(lambda: has_ended.wait(_SILENT_WAIT_SECONDS) or warnings.warn(message, stacklevel=1))
    try:
        yield
    finally:
        has_ended.set()


@contextmanager
def directory_lock(path: str) -> Iterator[None]:
    """Keep other processes' conditional writes out of a directory. A crash frees the lock."""
    if sys.platform == "win32":
        with windows.directory_lock(path):
            yield
    else:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                with _explaining_wait(path):
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may hold a copy open.
            os.close(descriptor)
