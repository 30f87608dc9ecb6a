"""The files of a hosted plugin: the same checks, errors and counts on every scheme."""

from __future__ import annotations

from collections.abc import Callable

from tensorvfs.filesystem_api import (
    FileStatistics,
    Filesystem,
    FilesystemWrapper,
    RandomAccessFile,
    WritableFile,
    bandwidth,
    counters,
)
from tensorvfs.filesystem_api.errors import (
    TRANSLATED,
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
    UnimplementedError,
)
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.filesystem_api.splitting import read_in_parallel, reads_are_cheap
from tensorvfs.loader.calls import PluginCalls


def _flat(view: memoryview) -> memoryview:
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def _paced_size(host: Filesystem | None) -> int:
    """Return how many bytes to move between waits for ``bwlimit``, or 0 if the host need not."""
    if not (bandwidth.limit and host) or reads_are_cheap(host.read_hints):
        return 0
    plugin = host
    while isinstance(plugin, FilesystemWrapper):
        plugin = plugin.inner
        if plugin.limits_bandwidth or isinstance(plugin, type(host)):  # A layer's inner host does.
            return 0
    return max(bandwidth.limit // 4, 1024)


class HostedReader(RandomAccessFile):
    """Takes any contiguous buffer, and hands the plugin flat bytes, in pieces if it likes."""

    def __init__(
        self, host: Filesystem, calls: PluginCalls, path: str, file: RandomAccessFile
    ) -> None:
        self._calls = calls
        self._host: Filesystem | None = host
        """Held until the close, which keeps a retired filesystem from being cleaned up."""
        self._hints = host.read_hints
        self._path = path
        self._file = file

    def read_into(self, offset: int, buffer: memoryview) -> int:
        view = _flat(memoryview(buffer))
        try:
            if self._host is None:
                raise FailedPreconditionError("the file is closed")
            if offset < 0:
                raise InvalidArgumentError(f"cannot read at offset {offset}")
            count = read_in_parallel(self._read_piece, self._hints, offset, view) if view else 0
        except TRANSLATED as error:
            failure = self._calls.locate(error, "read", self._path)
            raise failure from failure.__cause__
        except Exception as error:
            self._calls.blame(error, "read", self._path)
            raise
        counters.add("bytes_read", self._calls.scheme, count)
        return count

    def _read_piece(self, offset: int, piece: memoryview) -> int:
        if not (size := _paced_size(self._host)):
            return self._ask(offset, piece)
        done = 0
        while done < len(piece):
            count = self._ask(offset + done, piece[done : done + size])
            bandwidth.pace("down", count)
            done += count
            if count < size:
                break
        return done

    def _ask(self, offset: int, piece: memoryview) -> int:
        count = self._file.read_into(offset, piece)
        if not (isinstance(count, int) and 0 <= count <= len(piece)):
            raise InternalError(f"the plugin answered {count!r} to a read of {len(piece)} bytes")
        return count

    def read(self, offset: int, n: int) -> bytes:
        with self._calls.around("read", self._path):
            return super().read(offset, n)

    def stat(self) -> FileStatistics:
        with self._calls.around("stat", self._path):
            try:
                return self._file.stat()
            except UnimplementedError:
                return self._calls.plugin.stat(self._path)

    def close(self) -> None:
        if self._host is not None:
            _held, self._host = self._host, None
            with self._calls.around("close", self._path):
                self._file.close()


class HostedWriter(WritableFile):
    """Makes closing twice harmless, and never publishes a file that failed a write."""

    def __init__(
        self, host: Filesystem, calls: PluginCalls, path: str, file: WritableFile, start: int = 0
    ) -> None:
        self._calls = calls
        self._host: Filesystem | None = host
        """Held until the close, which keeps a retired filesystem from being cleaned up."""
        self._path = path
        self._file = file
        self._length = start
        self._has_failed = False

    def append(self, data: Bytes) -> None:
        view = memoryview(data)
        view = _flat(view) if view.c_contiguous else memoryview(view.tobytes())
        self._write("append", lambda: self._append(view))
        self._length += len(view)
        counters.add("bytes_written", self._calls.scheme, len(view))

    def _append(self, data: memoryview) -> None:
        if not (size := _paced_size(self._host)):
            return self._file.append(data)
        for start in range(0, len(data), size):
            self._file.append(piece := data[start : start + size])
            bandwidth.pace("up", len(piece))

    def tell(self) -> int:
        with self._calls.around("tell", self._path):
            try:
                return self._file.tell()
            except UnimplementedError:
                return self._length

    def hold_start(self, size: int) -> bool:
        with self._calls.around("hold_start", self._path):
            return self._file.hold_start(size)

    def rewrite_start(self, data: Bytes) -> None:
        self._write("rewrite_start", lambda: self._file.rewrite_start(data))

    def flush(self) -> None:
        self._write("flush", self._file.flush)

    def sync(self) -> None:
        self._write("sync", self._file.sync)

    def stage(self) -> None:
        self._write("stage", self._file.stage)

    def close(self) -> None:
        if self._host is not None:
            try:
                self._write("close", self._file.close)
            except BaseException:
                self.abort()
                raise
            self._host = None
            if isinstance(found := getattr(self._file, "published", None), FileStatistics):
                self.published = found

    def abort(self) -> None:
        if self._host is not None:
            _held, self._host = self._host, None
            with self._calls.around("abort", self._path):
                self._file.abort()

    def _write(self, operation: str, action: Callable[[], None]) -> None:
        with self._calls.around(operation, self._path):
            if self._host is None:
                raise FailedPreconditionError("the file is closed")
            if self._has_failed:
                raise FailedPreconditionError("an earlier write to this file failed")
            self._has_failed = True
            action()
            self._has_failed = False
