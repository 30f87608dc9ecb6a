"""Putting a local file on an fsspec backend, so that a failure is told and Ctrl-C is heeded."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from fsspec.callbacks import Callback

from tensorvfs.base.threads import cancellations, check_interruptions
from tensorvfs.filesystem_api.errors import DataLossError

_SFTP_PIECE = 256 << 10


def put(fs: Any, local_path: str, name: str, *, is_atomic: bool) -> None:
    """An interruption keeps it from starting. It also cuts it short, unless it is atomic.

    fsspec closes a file whose put is cut, which would publish half of it.
    """
    covering = cancellations()
    check_interruptions(covering)

    def check(*_: object, **__: object) -> None:
        if not (is_atomic or fs.async_impl):  # The event loop would swallow it.
            check_interruptions(covering)

    if any(each.__name__ == "SFTPFileSystem" for each in type(fs).__mro__):
        _put_by_sftp(fs, local_path, name, check)
    else:
        fs.put_file(local_path, name, callback=Callback(hooks={"check": check}))


def _put_by_sftp(fs: Any, local_path: str, name: str, check: Callable[[], None]) -> None:
    """paramiko's own put ignores the answers to its last writes, so a refusal leaves a hole.

    A write that is not pipelined reads the answers to all before it. The last byte goes that way.
    """
    length = os.path.getsize(local_path)
    with open(local_path, "rb") as source, fs.open(name, "wb") as target:
        target.set_pipelined(True)
        while (left := length - 1 - source.tell()) > 0:
            check()
            target.write(source.read(min(left, _SFTP_PIECE)))
        target.set_pipelined(False)
        target.write(source.read())
    if (stored := fs.size(name)) != length:  # It ignores the answer to a close too.
        raise DataLossError(f"the server stored {stored} of {length} bytes")
