"""Locks between processes, which the system frees when their holder dies."""

from __future__ import annotations

import io
import os
import sys
from contextlib import ExitStack, suppress

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl


def try_lock(path: str | os.PathLike[str]) -> io.FileIO | None:
    """Open or create a file and lock it, or return None if it is locked already.

    The lock lasts until the file is closed, here and in every child that was forked since.
    """
    with ExitStack() as stack:
        file = stack.enter_context(io.FileIO(path, "a+"))
        with suppress(BlockingIOError, PermissionError, FileNotFoundError):
            if sys.platform == "win32":
                file.seek(0)
                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Its last holder may have deleted it between our two steps.
            if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                stack.pop_all()
                return file
    return None


def release(file: io.FileIO) -> None:
    """Delete a locked file and free its lock, whatever children have been forked."""
    with file:
        if sys.platform != "win32":
            with suppress(FileNotFoundError):
                os.unlink(file.name)
            return fcntl.flock(file, fcntl.LOCK_UN)
    with suppress(OSError):  # Windows refuses while anyone has it open, which keeps this safe.
        os.unlink(file.name)
