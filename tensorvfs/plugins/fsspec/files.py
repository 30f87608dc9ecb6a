"""Files of an fsspec backend."""

from __future__ import annotations

import os
import tempfile
import weakref

from tensorvfs.filesystem_api import FileStatistics, RandomAccessFile, WritableFile
from tensorvfs.filesystem_api.errors import AbortedError
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.plugins.fsspec.backends import Backend


class RangeReader(RandomAccessFile):
    """Asks an asynchronous backend for each range, so that threads read side by side."""

    def __init__(self, backend: Backend, name: str, statistics: FileStatistics) -> None:
        self._backend = backend
        self._name = name
        self._statistics = statistics

    def read_into(self, offset: int, buffer: memoryview) -> int:
        count = max(0, min(len(buffer), self._statistics.length - offset))
        if count:
            content = self._fetch(offset, count)
            if len(content) != count:
                raise AbortedError("the file's length has changed since it was opened")
            buffer[:count] = content
        return count

    def stat(self) -> FileStatistics:
        return self._statistics

    def _fetch(self, offset: int, count: int) -> bytes:
        with self._backend.using() as fs:
            content: bytes = fs.cat_file(self._name, start=offset, end=offset + count)
        return content


class CursorReader(RangeReader):
    """Keeps a file open, since reopening a compressed one would mean unpacking it again."""

    def __init__(self, backend: Backend, name: str, statistics: FileStatistics) -> None:
        super().__init__(backend, name, statistics)
        with backend.using() as fs:
            self._file = fs.open(name, "rb")

    def close(self) -> None:
        with self._backend.using():
            self._file.close()

    def _fetch(self, offset: int, count: int) -> bytes:
        with self._backend.using():
            self._file.seek(offset)
            content: bytes = self._file.read(count)
            while len(content) < count and (more := self._file.read(count - len(content))):
                content += more
        return content


class SpooledWriter(WritableFile):
    """Collects a file on the local disk and puts it whole.

    fsspec's own writers publish whatever they hold when they are dropped, and cannot ``sync``.
    """

    def __init__(self, backend: Backend, name: str) -> None:
        self._backend = backend
        self._name = name
        descriptor, self._spool_path = tempfile.mkstemp(prefix="tvfs-")
        self._spool = os.fdopen(descriptor, "wb")
        self._is_stored = False
        owner = os.getpid()
        spool, path = self._spool, self._spool_path

        def remove() -> None:
            if os.getpid() == owner:
                try:
                    spool.close()
                finally:
                    os.unlink(path)

        self._remove_spool = weakref.finalize(self, remove)

    def append(self, data: Bytes) -> None:
        self._spool.write(data)
        self._is_stored = False

    def tell(self) -> int:
        return self._spool.tell()

    def sync(self) -> None:
        if not self._is_stored:
            self._spool.flush()
            with self._backend.using() as fs:
                fs.put_file(self._spool_path, self._name)
            self._is_stored = True

    def close(self) -> None:
        if self._remove_spool.alive:
            try:
                self.sync()
            finally:
                self.abort()

    def abort(self) -> None:
        self._remove_spool()
