"""Python's ``io`` classes over the file tables."""

from __future__ import annotations

import errno
import io
import operator
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from copy import copy
from typing import TYPE_CHECKING, Any

from tensorvfs.base.collector import collector_paused
from tensorvfs.base.forks import Origin
from tensorvfs.base.secrets import hide_secrets
from tensorvfs.files import unclosed
from tensorvfs.filesystem_api import RandomAccessFile, WritableFile
from tensorvfs.filesystem_api.errors import TRANSLATED, OpError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

    _Stream = io.IOBase
else:
    _Stream = object  # A real base would come before the class that it is mixed into.

BUFFER_BYTES = 64 << 10
_HDF5_SIGNATURE, _HDF5_START = b"\x89HDF", 4096


def _require_open(stream: io.IOBase) -> None:
    if stream.closed:
        raise ValueError("I/O operation on closed file")


class _Name(str):
    """A file's name. The ``repr`` of every stream above it shows it, so that hides any secret."""

    def __repr__(self) -> str:
        return repr(hide_secrets(str(self)))


class RawReader(io.RawIOBase):
    """A cursor over a random-access file."""

    mode = "rb"

    def __init__(self, file: RandomAccessFile, name: str) -> None:
        self.name = _Name(name)
        self._file = file
        self._position = 0
        self._is_hdf5: bool | None = None
        """None until the first read, by which h5py looks for its signature."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def size(self) -> int:
        """Return the length of the version that is open."""
        return self._file.stat().length

    def readinto(self, buffer: WriteableBuffer) -> int:
        _require_open(self)
        view = memoryview(buffer)
        may_be_h5py = self._is_hdf5 is not False and "h5py" in sys.modules
        with collector_paused() if may_be_h5py else nullcontext():
            count = self._file.read_into(self._position, view)
        if self._is_hdf5 is None and count:
            self._is_hdf5 = _HDF5_SIGNATURE in bytes(view.cast("B")[: min(count, _HDF5_START)])
        self._position += count
        return count

    def readall(self) -> bytes:
        _require_open(self)
        # Filling a BytesIO in place is the one way to make bytes without copying them.
        room = max(0, self.size() - self._position) + 1
        content = io.BytesIO(bytes(room))
        count = self.readinto(content.getbuffer())
        content.seek(count)
        if count == room:  # It has grown, or is one of the files that report no length.
            while more := self.read(BUFFER_BYTES):
                content.write(more)
        with suppress(BufferError):  # A plugin that still holds its view costs us the copy.
            content.truncate()
        return content.getvalue()[: content.tell()]

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        _require_open(self)
        position = operator.index(offset)
        if whence == os.SEEK_CUR:
            position += self._position
        elif whence == os.SEEK_END:
            position += self.size()
        elif whence != os.SEEK_SET:
            raise ValueError(f"whence must be 0, 1 or 2, not {whence}")
        if position < 0:
            raise OSError(errno.EINVAL, "cannot seek before the start of the file", self.name)
        self._position = position
        return position

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._file.close()


class RawWriter(io.RawIOBase):
    """Appends to a writable file. ``is_held_back`` says that it appears only at its close."""

    def __init__(self, file: WritableFile, name: str, mode: str, *, is_held_back: bool) -> None:
        self.name = _Name(name)
        self.mode = mode
        self.is_held_back = is_held_back
        self.syncs_at_close = False
        self.claims_to_seek = self.has_failed = False
        self._failure: OpError | None = None
        self._file = file
        self._origin = Origin()

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self.claims_to_seek

    def tell(self) -> int:
        _require_open(self)
        return self._file.tell()

    def write(self, data: ReadableBuffer) -> int:
        _require_open(self)
        view = memoryview(data)
        self._carry_out(self._file.append, view)
        return view.nbytes

    def hand_on(self) -> None:
        self._carry_out(self._file.flush)

    def sync(self) -> None:
        self._carry_out(self._file.sync)

    def _carry_out(self, operation: Callable[..., None], *arguments: object) -> None:
        self.has_failed = True
        try:
            operation(*arguments)
        except OpError as error:
            self._failure = self._failure or copy(error)  # Its traceback would keep the file alive.
            raise
        self.has_failed = False

    def close(self) -> None:
        if not self.closed:
            super().close()
            with self._file:
                if self.has_failed and self._failure:
                    # ``io`` closes after a failed flush, and raises what the close raises.
                    raise self._failure
                if self.syncs_at_close:
                    self._file.sync()

    def abort(self) -> None:
        if not self.closed:
            super().close()
            if self._origin.is_here():  # A forked child leaves the file to its parent.
                with suppress(*TRANSLATED):  # This must not hide the error that led here.
                    self._file.abort()

    def __del__(self) -> None:
        """Leave the file to the stream in front, where ``io`` would close it."""


class _Writer(_Stream):
    """``io`` closes a stream whatever happens. This one can discard what is not published yet."""

    _raw: RawWriter

    def abort(self) -> None:
        """Close the file and publish nothing more."""
        unclosed.forget(self)
        self._raw.abort()

    def sync(self) -> None:
        """Make all that was written durable and, unless the file is atomic, visible."""
        self.flush()
        self._raw.sync()

    def close(self) -> None:
        unclosed.forget(self)
        super().close()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._raw.is_held_back and not unclosed.ends_well(self, error or kind):
            self.abort()
        else:
            self.close()

    def _leave_to_parent(self) -> None:
        if not self._raw.is_held_back:
            with suppress(*TRANSLATED):  # The child may have written to it, as to a log.
                self.flush()
        self.abort()

    def __del__(self) -> None:
        if not self._raw.closed:  # Python may be shutting down, and have cleared this module.
            unclosed.dropped(self)


class BinaryWriter(_Writer, io.BufferedWriter):
    """The file that ``open`` returns for ``wb``, ``ab`` and ``xb``. It can tell, but not seek."""

    def __init__(self, raw: RawWriter, buffer_size: int = BUFFER_BYTES) -> None:
        self._raw = raw
        io.BufferedWriter.__init__(self, raw, buffer_size)

    def flush(self) -> None:
        io.BufferedWriter.flush(self)
        self._raw.hand_on()


class UnbufferedWriter(BinaryWriter):
    """What ``open`` gives with ``buffering=0``."""

    def write(self, data: ReadableBuffer) -> int:
        count = self._raw.write(data)
        self._raw.hand_on()
        return count


class TextWriter(_Writer, io.TextIOWrapper):
    """The file that ``open`` returns for ``w``, ``a`` and ``x``."""

    def __init__(
        self, raw: RawWriter, encoding: str, newline: str | None, buffer_size: int
    ) -> None:
        self._raw = raw
        # TextIOWrapper tells its position, and places a byte-order mark rightly, only over a
        # buffer that could seek when the wrapper was made.
        raw.claims_to_seek = True
        io.TextIOWrapper.__init__(self, BinaryWriter(raw, buffer_size), encoding, newline=newline)
        raw.claims_to_seek = False

    def detach(self) -> Any:
        binary = super().detach()
        unclosed.hand_over(self, binary)
        return binary
