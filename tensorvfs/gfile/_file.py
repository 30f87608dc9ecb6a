"""``tf.io.gfile.GFile``, and the byte streams behind its writing modes."""

from __future__ import annotations

import codecs
import io
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from tensorvfs.files import unclosed
from tensorvfs.files.copying import write_file
from tensorvfs.files.location import Location
from tensorvfs.files.opening import anchored, flush_is_visible
from tensorvfs.files.opening import open as open_file
from tensorvfs.files.streams import BinaryWriter, RawWriter
from tensorvfs.filesystem_api import WritableFile
from tensorvfs.filesystem_api.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    OpError,
    OutOfRangeError,
    PermissionDeniedError,
)
from tensorvfs.filesystem_api.paths import PathLike
from tensorvfs.loader.uris import uri_text

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_LARGEST_UNCHECKED_READ = 1 << 20

_CHUNK_BYTES = 8 << 20


class GFile:
    """A file in mode ``r``, ``w``, ``a``, ``r+``, ``w+`` or ``a+``, with ``b`` for bytes.

    As in TensorFlow, it opens at its first use, positions count bytes, text is UTF-8 with no
    newline translation, ``write`` takes text or bytes, and dropping it closes it.
    """

    _writer: DeferredWriter | WorkingCopy | None = None

    def __init__(self, name: PathLike, mode: str = "r") -> None:
        self._name, self._mode = name, mode
        self._action = mode.replace("b", "")
        if self._action not in ("r", "w", "a", "r+", "w+", "a+"):
            raise InvalidArgumentError(
                f"mode {mode!r} is not r, w, a, r+, w+ or a+, with or without b"
            )
        self._plain_reader: Any = None
        self._is_closed = False

    @property
    def name(self) -> PathLike:
        """The URI, as it was given."""
        return self._name

    @property
    def mode(self) -> str:
        """The mode, as it was given."""
        return self._mode

    @property
    def closed(self) -> bool:
        """Whether the file has been closed."""
        return self._is_closed

    def readable(self) -> bool:
        """Return whether the mode allows reading."""
        return self._action not in ("w", "a")

    def writable(self) -> bool:
        """Return whether the mode allows writing."""
        return self._action != "r"

    def seekable(self) -> bool:
        """Return whether ``seek`` works, which it does in the modes that read."""
        return self.readable()

    def fileno(self) -> int:
        """Raise ``io.UnsupportedOperation``, so that callers fall back on the other methods."""
        raise io.UnsupportedOperation("a GFile has no file descriptor")

    def size(self) -> int:
        """Return the length of the file, including all that has been written to it."""
        if self._writer:
            return self._writer.size()
        return Location.of(self._name).stat().length

    def read(self, n: int | None = -1) -> Any:
        """Read ``n`` bytes, or all that is left. In text mode, it never splits a character."""
        reader = self._reading()
        if n is not None and n < -1:
            raise self._error(InvalidArgumentError, f"cannot read {n} bytes")
        if n is not None and n > _LARGEST_UNCHECKED_READ:  # Python allocates n before it reads.
            n = min(n, max(self._open_size() - reader.tell(), _LARGEST_UNCHECKED_READ))
        return self._decoded(reader.read(n))

    def readinto(self, buffer: Any) -> int:
        """Fill a buffer with bytes, and return their count."""
        return int(self._reading().readinto(buffer))

    def readline(self, size: int = -1) -> Any:
        """Read up to and including the next newline. At the end, return an empty string."""
        return self._decoded(self._reading().readline(size))

    def readlines(self) -> list[Any]:
        """Return the lines that are left, with their newlines."""
        return list(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        """Return the next line."""
        if line := self.readline():
            return line
        raise StopIteration

    next = __next__

    def seek(self, offset: int | None = None, whence: int = 0, position: int | None = None) -> int:
        """Move to a byte within the file. ``position`` is an old name for ``offset``."""
        reader = self._reading()
        if (offset is None) == (position is None):
            raise TypeError("seek() takes an offset")
        if whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
            raise self._error(InvalidArgumentError, f"whence must be 0, 1 or 2, not {whence}")
        size = self._open_size()
        goal = (offset or position or 0) + (0, reader.tell(), size)[whence]
        if goal < 0:
            raise self._error(InvalidArgumentError, f"cannot seek to {goal}")
        reached: int = reader.seek(min(goal, size))
        if goal > size:
            raise self._error(OutOfRangeError, f"cannot seek to {goal} in {size} bytes")
        return reached

    def tell(self) -> int:
        """Return the position, in bytes."""
        return int((self._writing() if self.writable() else self._reading()).tell())

    def write(self, file_content: Any) -> int:
        """Write text or bytes, whatever the mode, and return the length of what was passed."""
        writer = self._writing()
        if isinstance(file_content, str):
            writer.write(file_content.encode())
            return len(file_content)
        view = memoryview(file_content)
        return writer.write(view if view.c_contiguous else view.tobytes())

    def writelines(self, lines: Iterable[Any]) -> None:
        """Write each item, adding no newline."""
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        """Make what has been written visible to readers, on object stores too."""
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        """Finish the file. In modes ``w`` and ``a`` it exists afterwards, even if it is empty."""
        try:
            if not self._is_closed and self._action[0] in "wa":
                self._writing()
        finally:
            self._finish(publish=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if unclosed.ends_well(self, error or kind):
            self.close()
        else:
            with suppress(OpError):  # This must not hide the error that led here.
                self._finish(publish=not (self._writer and self._writer.is_held_back))

    def _leave_to_parent(self) -> None:
        self._is_closed, self._writer = True, None

    def __del__(self) -> None:
        if self._writer:
            unclosed.dropped(self)

    def __repr__(self) -> str:
        return f"<GFile {uri_text(self._name)!r} mode={self._mode!r}>"

    def _finish(self, publish: bool) -> None:
        self._is_closed = True
        reader, self._plain_reader = self._plain_reader, None
        writer, self._writer = self._writer, None
        if reader:
            reader.close()
        if writer:
            unclosed.forget(self)
            writer.close() if publish else writer.abort()

    def _reading(self) -> Any:
        if self._plain_reader is None:
            self._require(self.readable(), "reading")
            if self._action != "r":
                writer = self._writing()
                assert isinstance(writer, ReadingAppender | WorkingCopy)
                return writer.reader()
            self._plain_reader = open_file(self._name, "rb")
        return self._plain_reader

    def _writing(self) -> DeferredWriter | WorkingCopy:
        if self._writer is None:
            self._require(self.writable(), "writing")
            location = Location.of(self._name)
            if self._action in ("w", "a"):
                self._writer = DeferredWriter(location, appends=self._action == "a")
            elif self._action == "a+":
                self._writer = ReadingAppender(location)
            else:
                self._writer = WorkingCopy(location, truncates=self._action == "w+")
            unclosed.watch(self, self._writer)
        return self._writer

    def _open_size(self) -> int:
        return self._writer.size() if self._writer else int(self._plain_reader.raw.size())

    def _decoded(self, data: bytes) -> Any:
        if "b" in self._mode:
            return data
        text, used = codecs.utf_8_decode(data, "strict", False)
        rest = data[used:]
        while rest:
            more = self._reading().read(1)
            character, used = codecs.utf_8_decode(rest + more, "strict", not more)
            text, rest = text + character, (rest + more)[used:]
        return text

    def _require(self, is_allowed: bool, purpose: str) -> None:
        if self._is_closed:
            raise self._error(FailedPreconditionError, "the file is closed")
        if not is_allowed:
            raise self._error(PermissionDeniedError, f"the file is not open for {purpose}")

    def _error(self, kind: type[OpError], message: str) -> OpError:
        return kind(message, uri=uri_text(self._name))


class DeferredWriter:
    """Modes ``w`` and ``a``. In ``w`` the old content stays until the first flush or the close."""

    def __init__(self, location: Location, appends: bool) -> None:
        filesystem, path = location.filesystem, location.path
        self._location = anchored(location)
        self._is_staged = False
        self.is_held_back = not appends
        if appends:
            self._start(filesystem.new_appendable_file(path))
            return
        guarantees = filesystem.guarantees
        can_go_on = filesystem.implements("new_appendable_file")
        if guarantees.atomic_rename and can_go_on and not guarantees.atomic_put:
            with suppress(
                PermissionDeniedError
            ):  # A file may be writable though its folder is not.
                self._start(filesystem.new_atomic_file(path))
                self._is_staged = True
                return
        self._start(filesystem.new_writable_file(path))

    def _start(self, file: WritableFile) -> None:
        self._raw = RawWriter(file, self._location.uri, "wb", is_held_back=True)
        self._stream = BinaryWriter(self._raw)
        self._is_dirty = True

    @property
    def has_failed(self) -> bool:
        return self._raw.has_failed

    def write(self, data: ReadableBuffer) -> int:
        self._is_dirty = True
        return self._stream.write(data)

    def tell(self) -> int:
        return self._stream.tell()

    def size(self) -> int:
        return self.tell()

    def flush(self) -> None:
        filesystem = self._location.filesystem
        if self._is_staged:
            self._stream.close()
            self._is_staged = False
            self._start(filesystem.new_appendable_file(self._location.path))
        elif flush_is_visible(filesystem):
            self._stream.flush()
        elif self._is_dirty:
            self._stream.sync()
        self._is_dirty = self.is_held_back = False

    def close(self) -> None:
        self._stream.close()

    def abort(self) -> None:
        self._stream.abort()


class ReadingAppender(DeferredWriter):
    """Mode ``a+``: writes go to the end, and reads from wherever the position is."""

    def __init__(self, location: Location) -> None:
        super().__init__(location, appends=True)
        self._reader: Any = None

    def reader(self) -> Any:
        if self._reader is None:
            self.flush()
            self._reader = open_file(self._location, "rb")
            self._reader.seek(0, os.SEEK_END)
        return self._reader

    def _drop_reader(self) -> None:
        if self._reader is not None:
            self._reader.close()
            self._reader = None

    def write(self, data: ReadableBuffer) -> int:
        self._drop_reader()
        return super().write(data)

    def tell(self) -> int:
        return super().tell() if self._reader is None else int(self._reader.tell())

    def size(self) -> int:
        return super().tell()

    def close(self) -> None:
        self._drop_reader()
        super().close()


class WorkingCopy:
    """Modes ``r+`` and ``w+``. The tables cannot write by position, so a local copy is edited."""

    is_held_back = True
    has_failed = False

    def __init__(self, location: Location, truncates: bool) -> None:
        self._location = anchored(location)
        self._copy = tempfile.SpooledTemporaryFile(_CHUNK_BYTES)  # noqa: SIM115
        self._is_dirty = truncates
        if not truncates:
            with open_file(location, "rb") as old:
                shutil.copyfileobj(old, self._copy, _CHUNK_BYTES)
            self._copy.seek(0)

    def reader(self) -> Any:
        return self._copy

    def write(self, data: ReadableBuffer) -> int:
        self._is_dirty = True
        return self._copy.write(data)

    def tell(self) -> int:
        return self._copy.tell()

    def size(self) -> int:
        position = self._copy.tell()
        size = self._copy.seek(0, io.SEEK_END)
        self._copy.seek(position)
        return size

    def flush(self) -> None:
        if self._is_dirty:
            position = self._copy.tell()
            self._copy.seek(0)
            try:
                write_file(self._location, iter(lambda: self._copy.read(_CHUNK_BYTES), b""))
            finally:
                self._copy.seek(position)
            self._is_dirty = False

    def close(self) -> None:
        with self._copy:
            self.flush()

    def abort(self) -> None:
        self._copy.close()
