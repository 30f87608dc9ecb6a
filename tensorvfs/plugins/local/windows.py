"""Makes Windows' disks behave as the rest of the plugin expects.

There a file that is open cannot as a rule be replaced or deleted, and ``st_ctime`` is the time
of creation.
"""

from __future__ import annotations

import ctypes
import errno
import os
import stat
import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from ctypes import wintypes
from typing import Any, TypeVar

from tensorvfs.filesystem_api import paths

assert sys.platform == "win32"

import msvcrt  # noqa: E402

_T = TypeVar("_T")

_PATIENCE_SECONDS = 2.0
_LOCK_PATIENCE_SECONDS = 60.0
_LOCK_NAME = ".tvfs-0000000000000000.tmp"

# From the Windows SDK.
_GENERIC_READ, _GENERIC_WRITE, _DELETE, _READ_ATTRIBUTES = 1 << 31, 1 << 30, 1 << 16, 0x80
_SHARE_ALL = 7
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_BACKUP_SEMANTICS, _OPEN_REPARSE_POINT = 0x02000000, 0x00200000
_FILE_BASIC_INFO, _FILE_RENAME_INFO_EX = 0, 22
_REPLACE_IF_EXISTS, _POSIX_SEMANTICS, _IGNORE_READONLY = 0x01, 0x02, 0x40
_DACL = 4
_WAIT_TIMEOUT = 0x102
_TICKS_BEFORE_1970 = 116_444_736_000_000_000


def _function(library: str, name: str, result: Any, *arguments: Any) -> Any:
    def check(returned: int, *_: object) -> int:
        if not returned or returned == wintypes.HANDLE(-1).value:
            raise ctypes.WinError(ctypes.get_last_error())
        return returned

    function: Any = ctypes.WinDLL(library, use_last_error=True)[name]
    function.restype, function.argtypes, function.errcheck = result, arguments, check
    return function


_BOOL, _DWORD, _HANDLE = wintypes.BOOL, wintypes.DWORD, wintypes.HANDLE
_POINTER, _TEXT = wintypes.LPVOID, wintypes.LPCWSTR
_create_file = _function(
    "kernel32", "CreateFileW", _HANDLE, _TEXT, _DWORD, _DWORD, _POINTER, _DWORD, _DWORD, _HANDLE
)
_close_handle = _function("kernel32", "CloseHandle", _BOOL, _HANDLE)
_create_mutex = _function("kernel32", "CreateMutexW", _HANDLE, _POINTER, _BOOL, _TEXT)
_release_mutex = _function("kernel32", "ReleaseMutex", _BOOL, _HANDLE)
_wait_for = ctypes.WinDLL("kernel32")["WaitForSingleObject"]
_wait_for.argtypes = _HANDLE, _DWORD
_get_information, _set_information = (
    _function("kernel32", name, _BOOL, _HANDLE, ctypes.c_int, _POINTER, _DWORD)
    for name in ("GetFileInformationByHandleEx", "SetFileInformationByHandle")
)
_get_security = _function(
    "advapi32", "GetFileSecurityW", _BOOL, _TEXT, _DWORD, _POINTER, _DWORD, wintypes.LPDWORD
)
_set_security = _function("advapi32", "SetFileSecurityW", _BOOL, _TEXT, _DWORD, _POINTER)


def open_descriptor(path: str, flags: int) -> int:
    """As ``os.open``, but others may rename and delete the file while it is open."""
    access = {0: _GENERIC_READ, os.O_WRONLY: _GENERIC_WRITE}.get(
        flags & (os.O_WRONLY | os.O_RDWR), _GENERIC_READ | _GENERIC_WRITE
    )
    creation = _OPEN_ALWAYS if flags & os.O_CREAT else _OPEN_EXISTING
    creation = _CREATE_NEW if flags & os.O_EXCL else creation
    handle = _create_file(path, access, _SHARE_ALL, None, creation, 0, None)
    descriptor = msvcrt.open_osfhandle(handle, flags & os.O_APPEND | os.O_NOINHERIT)
    try:
        if flags & os.O_TRUNC and os.fstat(descriptor).st_size:
            os.ftruncate(descriptor, 0)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def change_time(file: str | int, found: os.stat_result) -> int:
    """Return what ``st_ctime_ns`` is elsewhere. A disk that keeps no such time gives ``mtime``."""
    times = (ctypes.c_int64 * 5)()
    with suppress(OSError), _handle(file, _READ_ATTRIBUTES) as handle:
        _get_information(handle, _FILE_BASIC_INFO, times, ctypes.sizeof(times))
    return (times[3] - _TICKS_BEFORE_1970) * 100 if times[3] else found.st_mtime_ns


def replace(source: str, target: str) -> None:
    """Rename over the target. If that is open, some disks need two steps, which a lock hides."""

    def attempt() -> None:
        try:
            os.replace(source, target)
        except PermissionError:
            if not os.path.isfile(target):
                raise
            if not _replace_open_file(source, target):
                with _names_held(_folder_of(target)), _moved_aside(target) as aside:
                    os.replace(source, target)
                with suppress(OSError):  # It is hidden by now, and gc takes it.
                    _unlink(aside)

    _patiently(attempt)


def rename_if_absent(source: str, target: str) -> None:
    with _names_held(_folder_of(target)):
        _patiently(lambda: os.rename(source, target))


def look_up(lookup: Callable[[str], _T], path: str) -> _T:
    """Return what a lookup finds. A name may be missing only because it is being replaced."""
    with suppress(FileNotFoundError):
        return lookup(path)
    with _names_held(_folder_of(path)):
        return lookup(path)


def list_directory(path: str) -> list[str]:
    if not stat.S_ISDIR(os.stat(path).st_mode):
        raise NotADirectoryError(errno.ENOTDIR, "it is a file", path)
    with _names_held(path):
        return os.listdir(path)


def delete(path: str) -> None:
    """Delete a file and free its name, which some disks would keep for as long as it is open."""

    def attempt() -> None:
        with _moved_aside(path) as aside:
            _unlink(aside)

    _patiently(attempt)


def copy_access_list(model: str, file: str) -> None:
    """Let those use a file who may use the model. Some disks have no such lists."""
    descriptor, size = ctypes.create_string_buffer(1 << 17), wintypes.DWORD()
    with suppress(OSError):
        _get_security(model, _DACL, descriptor, len(descriptor), ctypes.byref(size))
        _set_security(file, _DACL, descriptor)


@contextmanager
def directory_lock(path: str) -> Iterator[None]:
    """Hold a file that Windows deletes when it is closed, by a crash too."""
    name, flags = os.path.join(path, _LOCK_NAME), os.O_CREAT | os.O_EXCL | os.O_TEMPORARY
    deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
    while True:
        try:
            descriptor = _patiently(lambda: os.open(name, flags))  # Denied while it is deleted.
            break
        except FileExistsError:
            if time.monotonic() > deadline:
                raise TimeoutError(f"another writer holds {name}") from None
            time.sleep(0.005)
    try:
        yield
    finally:
        os.close(descriptor)


def _replace_open_file(source: str, target: str) -> bool:
    """Rename in one step as POSIX does, which NTFS can since Windows 10. False if it did not."""
    name = os.path.abspath(target).encode("utf-16-le", "surrogatepass")
    flags = _REPLACE_IF_EXISTS | _POSIX_SEMANTICS | _IGNORE_READONLY
    request = struct.pack("IPI", flags, 0, len(name)) + name + bytes(8)
    with suppress(OSError), _handle(source, _DELETE, _OPEN_REPARSE_POINT) as handle:
        _set_information(handle, _FILE_RENAME_INFO_EX, request, len(request))
        return True
    return False


@contextmanager
def _names_held(folder: str) -> Iterator[None]:
    """Keep this machine's other processes from the two steps of a replacement in a folder."""
    found = os.stat(folder)
    with ExitStack() as stack:
        with suppress(PermissionError):  # It is another user's.
            mutex = _create_mutex(None, False, f"Global\\tensorvfs-{found.st_dev}-{found.st_ino}")
            stack.callback(_close_handle, mutex)
            while _wait_for(mutex, 100) == _WAIT_TIMEOUT:
                pass  # Ctrl-C gets through here.
            stack.callback(_release_mutex, mutex)
        yield


def _folder_of(path: str) -> str:
    return os.path.dirname(path) or os.curdir


@contextmanager
def _moved_aside(path: str) -> Iterator[str]:
    """Give a file a hidden name, and its own again if the block fails."""
    aside = paths.staging_path(path.replace(os.sep, "/"))
    os.rename(path, aside)
    try:
        yield aside
    except BaseException:
        with suppress(OSError):
            os.rename(aside, path)
        raise


def _unlink(path: str) -> None:
    if not os.lstat(path).st_mode & stat.S_IWRITE:  # Elsewhere only the folder has a say.
        os.chmod(path, stat.S_IWRITE)
    os.unlink(path)


def _patiently(action: Callable[[], _T]) -> _T:
    """Repeat what is denied, since virus scanners and indexers hold new files for a moment."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return action()
        except PermissionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)


@contextmanager
def _handle(file: str | int, access: int, flags: int = 0) -> Iterator[int]:
    if isinstance(file, int):
        yield msvcrt.get_osfhandle(file)
        return
    flags |= _BACKUP_SEMANTICS  # It may be a folder.
    handle = _create_file(file, access, _SHARE_ALL, None, _OPEN_EXISTING, flags, None)
    try:
        yield handle
    finally:
        _close_handle(handle)
