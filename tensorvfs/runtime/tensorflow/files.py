"""Our files, behaving as TensorFlow expects its own to."""

from __future__ import annotations

import os
import weakref
from contextlib import suppress

import numpy as np

from tensorvfs.files.location import Location
from tensorvfs.files.read_ahead import open_for_streaming
from tensorvfs.filesystem_api import WritableFile
from tensorvfs.filesystem_api.errors import AbortedError, DataLossError, OutOfRangeError

_SAMPLE_BYTES = 1 << 10
_WRITE_BUFFER_BYTES = 256 << 10
_TENSOR_ALIGNMENT = 64


class _Version:
    """An open file that is closed when the last thread that reads it lets go."""

    def __init__(self, location: Location) -> None:
        self.file = open_for_streaming(location)
        self.close = weakref.finalize(self, self.file.close)
        self.close.atexit = False  # TensorFlow may be reading. The bridge closes it in due order.
        self.length = self.file.stat().length


class Reader:
    """Reads ahead, and follows a file that grows, which is how TensorFlow follows event files.

    An object grows by being replaced. The replacement counts as the same file only if it is
    longer and still holds the bytes that were read last, so that other content is not mixed in.
    """

    def __init__(self, location: Location) -> None:
        self.uri = location.uri
        self._location = location.canonical()
        self._version = _Version(location)
        self._last_read = (0, b"")

    def read_into(self, offset: int, buffer: memoryview) -> int:
        while True:
            version = self._version
            try:
                count = version.file.read_into(offset, buffer)
            except OutOfRangeError as error:  # TensorFlow would take this for a clean end.
                raise DataLossError(error.message, operation="read", uri=self.uri) from error
            except AbortedError:
                if self._follow(version):
                    continue
                raise
            if count:
                start = max(0, count - _SAMPLE_BYTES)
                self._last_read = offset + start, bytes(buffer[start:count])
                version.length = max(version.length, offset + count)
            if count == len(buffer) or not self._follow(version):
                return count

    def _follow(self, old: _Version) -> bool:
        """Move to a longer version of the file, if there is one."""
        if self._version is not old:
            return True  # Another thread has.
        current = self._location.stat_if_exists()
        if current is None or current.is_directory or current.length <= old.length:
            return False
        offset, sample = self._last_read
        with suppress(FileNotFoundError):
            new = _Version(self._location)
            try:
                if new.length <= old.length or new.file.read(offset, len(sample)) != sample:
                    return False
            except AbortedError:
                return True  # It is growing fast. The read is tried again, and leads back here.
            self._version = new
            return True
        return False

    def close(self) -> None:
        self._version.close()


class Writer:
    """Gathers TensorFlow's many small appends, and allows the flush that it sends after a close."""

    def __init__(self, file: WritableFile) -> None:
        self._file = file
        self._pending = bytearray()
        self._process = os.getpid()
        self._is_closed = False

    def append(self, data: memoryview) -> None:
        if len(self._pending) + len(data) < _WRITE_BUFFER_BYTES and not self._is_closed:
            self._pending += data
        else:
            self._drain()
            self._file.append(data)

    def tell(self) -> int:
        return self._file.tell() + len(self._pending)

    def flush(self) -> None:
        if not self._is_closed:
            self._drain()
            self._file.flush()

    def sync(self) -> None:
        if not self._is_closed:
            self._drain()
            self._file.sync()

    def close(self) -> None:
        self._is_closed = True
        if self._process == os.getpid():  # A forked child leaves the file to its parent.
            with self._file:
                self._drain()

    def _drain(self) -> None:
        pending, self._pending = self._pending, bytearray()
        if pending:
            self._file.append(pending)


class Region:
    """A whole file in memory, aligned so that TensorFlow can use it as a tensor."""

    def __init__(self, location: Location) -> None:
        self._region = location.filesystem.new_read_only_memory_region_from_file(location.path)
        self.content = np.frombuffer(self._region.data(), np.uint8)
        if self.content.ctypes.data % _TENSOR_ALIGNMENT:
            room = np.empty(len(self.content) + _TENSOR_ALIGNMENT, np.uint8)
            aligned = room[-room.ctypes.data % _TENSOR_ALIGNMENT :][: len(self.content)]
            aligned[:] = self.content
            self.content = aligned
            self._region.close()

    def close(self) -> None:
        del self.content
        self._region.close()
