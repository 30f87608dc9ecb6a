"""Our files, behaving as TensorFlow expects its own to."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from tensorvfs.base.forks import Origin
from tensorvfs.files.location import Location
from tensorvfs.files.ranges.read_ahead import with_read_ahead
from tensorvfs.filesystem_api import FileStatistics, RandomAccessFile, WritableFile
from tensorvfs.filesystem_api.errors import AbortedError, DataLossError, OutOfRangeError

_SAMPLE_BYTES = 1 << 10
_WRITE_BUFFER_BYTES = 256 << 10
_TENSOR_ALIGNMENT = 64


class _ReadOnItsBehalf(RandomAccessFile):
    """A file that other threads read ahead for TensorFlow, which may come to wait for them."""

    def __init__(self, file: RandomAccessFile) -> None:
        from tensorvfs.runtime.tensorflow._shim import without_collector

        self._file, self._without_collector = file, without_collector

    def read_into(self, offset: int, buffer: memoryview) -> int:
        return self._without_collector(partial(self._file.read_into, offset, buffer))

    def stat(self) -> FileStatistics:
        return self._file.stat()

    def close(self) -> None:
        self._file.close()


class _Version:
    """An open file that is closed when the last thread that reads it lets go."""

    def __init__(self, location: Location) -> None:
        self.file = _ReadOnItsBehalf(location.filesystem.new_random_access_file(location.path))
        self._reader = with_read_ahead(self.file, location.filesystem.read_hints)
        self.close = weakref.finalize(self, self._reader.close)
        self.close.atexit = False  # TensorFlow may be reading. The bridge closes it in due order.
        self.length = self.file.stat().length
        self.sample = (0, b"")
        """The offset and bytes of the end of the last read."""

    def read_into(self, offset: int, buffer: memoryview) -> int:
        if count := self._reader.read_into(offset, buffer):
            start = max(0, count - _SAMPLE_BYTES)
            self.sample = offset + start, bytes(buffer[start:count])
            self.length = max(self.length, offset + count)
        return count


class FollowingReader:
    """Reads ahead, and follows a file that grows, which is how TensorFlow follows event files.

    An object grows by being replaced. The replacement counts as the same file only if it is
    longer and still holds the bytes that were read last, so that other content is not mixed in.
    """

    def __init__(self, uri: str) -> None:
        self.uri, location = uri, Location.of(uri)
        self._location = location.canonical()
        self._version = _Version(location)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        while True:
            version = self._version
            try:
                count = version.read_into(offset, buffer)
            except OutOfRangeError as error:  # TensorFlow would take this for a clean end.
                raise DataLossError(error.message, operation="read", uri=self.uri) from error
            except AbortedError:
                if self._follow(version):
                    continue
                raise
            if count == len(buffer) or not self._follow(version):
                return count

    def _follow(self, old: _Version) -> bool:
        """Move to a longer version of the file, if there is one."""
        if self._version is not old:
            return True  # Another thread has.
        current = self._location.stat_if_exists()
        if current is None or current.is_directory or current.length <= old.length:
            return False
        offset, sample = old.sample
        with suppress(FileNotFoundError):
            new = _Version(self._location)
            try:
                if new.length <= old.length or new.file.read(offset, len(sample)) != sample:
                    return False
            except AbortedError:
                return True  # It is growing fast. The read is tried again, and leads back here.
            new.sample = offset, sample
            self._version = new
            return True
        return False

    def close(self) -> None:
        self._version.close()


class GatheringWriter:
    """Gathers TensorFlow's many small appends, and allows the flush that it sends after a close.

    With ``flush_stores``, a flush returns once the bytes are stored, as ``CSVLogger`` counts on.
    """

    def __init__(self, file: WritableFile, *, flush_stores: bool) -> None:
        self._file = file
        self._flush_stores = flush_stores
        self._pending = bytearray()
        self._origin = Origin()
        self._is_closed = self._is_synced = False
        self.has_failed = False
        """A call has raised, so TensorFlow knows of the loss."""

    def append(self, data: memoryview) -> None:
        self._is_synced &= not data
        if len(self._pending) + len(data) < _WRITE_BUFFER_BYTES and not self._is_closed:
            self._pending += data
        else:
            self._drain_and(partial(self._file.append, data))

    def tell(self) -> int:
        return self._file.tell() + len(self._pending)

    def flush(self) -> None:
        if self._flush_stores:
            self.sync()
        elif not self._is_closed:
            self._drain_and(self._file.flush)

    def sync(self) -> None:
        if not (self._is_closed or self._is_synced):
            self._drain_and(self._file.sync)
            self._is_synced = True

    def close(self) -> None:
        self._finish(self._file.close)

    def _finish(self, last_step: Callable[[], None]) -> None:
        if not self._is_closed and self._origin.is_here():  # A forked child leaves it alone.
            self._is_closed = True
            try:
                self._drain_and(last_step)
            except BaseException:
                self._file.abort()
                raise

    def _drain_and(self, step: Callable[[], None]) -> None:
        pending, self._pending = self._pending, bytearray()
        self.has_failed = True
        if pending:
            self._file.append(pending)
        step()
        self.has_failed = False


class ShardWriter(GatheringWriter):
    """A checkpoint's file, which TensorFlow writes under a temporary name and renames at once.

    On a store that would be a copy. So it is an atomic file under its final name instead, which
    the rename publishes.
    """

    def __init__(self, target: Location) -> None:
        super().__init__(target.filesystem.new_atomic_file(target.path), flush_stores=False)
        self.target = target

    def close(self) -> None:
        self._finish(self._file.flush)

    def publish(self) -> None:
        self.close()
        self._file.close()

    def abort(self) -> None:
        if self._origin.is_here():
            self._file.abort()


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
