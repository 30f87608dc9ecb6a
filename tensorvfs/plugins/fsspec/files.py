"""Files of an fsspec backend."""

from __future__ import annotations

import os
import sys
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

from tensorvfs.base.exits import after_exit_handlers
from tensorvfs.base.forks import ForkSafeLock, Origin
from tensorvfs.base.threads import Cancellation, cancellations, check_interruptions
from tensorvfs.filesystem_api import FileStatistics, RandomAccessFile, WritableFile
from tensorvfs.filesystem_api.errors import TRANSLATED, AbortedError
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.filesystem_api.versions import is_same_version
from tensorvfs.plugins.fsspec.backends import Backend
from tensorvfs.plugins.fsspec.dialects import Dialect

_Put: TypeAlias = Callable[[Any, str, str, Callable[[], None]], None]
"""Takes the fsspec filesystem, a local path, a name, and a function to call between blocks."""


class BackendReader(RandomAccessFile):
    """Asks an asynchronous backend for each range, so that threads read side by side.

    With a blocking one it keeps a file open, since a compressed file is unpacked from its start.
    """

    def __init__(
        self,
        locate: Callable[[], tuple[Backend, str]],
        stat_path: Callable[[], FileStatistics],
        statistics: FileStatistics,
        dialect: Dialect,
    ) -> None:
        self._locate = locate
        self._stat_path = stat_path
        self._statistics = statistics
        self._lock = ForkSafeLock()
        self._handles: list[_Handle] = []
        """Ours is last. A forked child must leave its parent's cursor and connection alone."""
        backend, name = locate()
        self._take_stamp = lambda fs: dialect.stamp(fs, name)
        has_version = backend.version is not None or statistics.version is not None
        self._stamp = None if has_version else backend.look(self._take_stamp)
        if self._stamp and self._stamp.length != statistics.length:
            raise AbortedError("the file changed while it was being opened")
        self._archive_version = self._handle().backend.version

    def read_into(self, offset: int, buffer: memoryview) -> int:
        count = max(0, min(len(buffer), self._statistics.length - offset))
        if count:
            handle = self._handle()
            try:
                content = handle.read(offset, count)
            except TRANSLATED:
                self._require_same_version(handle.backend)
                raise
            self._require_same_version(handle.backend)
            if len(content) != count:
                raise AbortedError("the file has changed since it was opened")
            buffer[:count] = content
        return count

    def stat(self) -> FileStatistics:
        return self._statistics

    def close(self) -> None:
        if self._has_handle():
            self._handles.pop().close()

    def _require_same_version(self, backend: Backend) -> None:
        """fsspec cannot pin a read, so bytes count only if the version has outlasted them."""
        with suppress(FileNotFoundError):
            if self._is_same_version(backend):
                return
        raise AbortedError("the file has changed since it was opened")

    def _is_same_version(self, backend: Backend) -> bool:
        if backend.version is not None:
            return backend.version == self._archive_version and not backend.is_overwritten
        if self._stamp:
            return backend.look(self._take_stamp) == self._stamp
        # A forked child has opened it again, by name.
        is_held = self._statistics.version is None and len(self._handles) == 1
        return is_held or is_same_version(self._stat_path(), self._statistics)

    def _has_handle(self) -> bool:
        return bool(self._handles) and self._handles[-1].origin.is_here()

    def _handle(self) -> _Handle:
        with self._lock:
            if not self._has_handle():
                self._handles.append(_Handle(*self._locate()))
            return self._handles[-1]


class _Handle:
    def __init__(self, backend: Backend, name: str) -> None:
        self.backend = backend
        self.origin = Origin()
        self._name = name
        self._file = backend.call(lambda fs: None if fs.async_impl else fs.open(name, "rb"))

    def read(self, offset: int, count: int) -> bytes:
        def read(fs: Any) -> bytes:
            if self._file is None:
                return bytes(fs.cat_file(self._name, start=offset, end=offset + count))
            self._file.seek(offset)
            content: bytes = self._file.read(count)
            while len(content) < count and (more := self._file.read(count - len(content))):
                content += more
            return content

        return self.backend.call(read)

    def close(self) -> None:
        # At exit a client's own thread is frozen, so the server's answer would never come.
        if (file := self._file) is not None and not sys.is_finalizing():
            self.backend.call(lambda _: file.close())


class SpooledWriter(WritableFile):
    """Collects a file on the local disk and puts it whole.

    fsspec's own writers publish whatever they hold when they are dropped, and cannot ``sync``.
    """

    def __init__(self, backend: Backend, name: str, put: _Put, *, can_be_cut: bool) -> None:
        self._backend, self._name = backend, name
        self._put_file, self._can_be_cut = put, can_be_cut
        descriptor, self._spool_path = tempfile.mkstemp(prefix="tvfs-")
        self._spool = os.fdopen(descriptor, "wb")
        self._origin = Origin()
        self._is_stored = False
        _SPOOLING.add(self)

    def append(self, data: Bytes) -> None:
        self._spool.write(data)
        self._is_stored = False

    def tell(self) -> int:
        return self._spool.tell()

    def sync(self) -> None:
        if not self._is_stored:
            self._spool.flush()
            stop = Cancellation()
            try:
                stop.cover(lambda: self._backend.call(self._put))
            finally:
                stop.interrupt()  # After Ctrl-C it may still run.
            self._is_stored = True

    def close(self) -> None:
        if not self._spool.closed and self._origin.is_here():
            try:
                self.sync()
            finally:
                self.abort()

    def abort(self) -> None:
        if not self._spool.closed and self._origin.is_here():
            try:
                self._spool.close()
            finally:
                os.unlink(self._spool_path)

    def __del__(self) -> None:
        if hasattr(self, "_origin"):
            self.abort()

    def _put(self, fs: Any) -> None:
        check_interruptions(cancellations())
        covering = cancellations() if self._can_be_cut else ()
        self._put_file(fs, self._spool_path, self._name, lambda: check_interruptions(covering))


_SPOOLING: weakref.WeakSet[SpooledWriter] = weakref.WeakSet()


def _remove_spools() -> None:
    for file in list(_SPOOLING):
        file.abort()


after_exit_handlers(_remove_spools)
