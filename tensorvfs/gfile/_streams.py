"""The byte streams behind ``GFile``'s writing modes."""

from __future__ import annotations

import io
import os
import shutil
import tempfile
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tensorvfs.files.copying import write_file
from tensorvfs.files.location import Location
from tensorvfs.files.opening import anchored, flush_is_visible
from tensorvfs.files.opening import open as open_file
from tensorvfs.files.streams import BinaryWriter, RawWriter
from tensorvfs.filesystem_api import WritableFile
from tensorvfs.filesystem_api.errors import PermissionDeniedError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_CHUNK_BYTES = 8 << 20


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
