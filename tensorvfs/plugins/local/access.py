"""Who may use a file that takes the place of another: nobody who could not use that one."""

from __future__ import annotations

import io
import os
import stat
import sys
from contextlib import suppress

from tensorvfs.filesystem_api import permissions
from tensorvfs.plugins.local import system

if sys.platform == "win32":
    from tensorvfs.plugins.local import windows

_ACL = "system.posix_acl_access"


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
