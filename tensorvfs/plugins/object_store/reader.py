"""Reading one version of an object."""

from __future__ import annotations

from tensorvfs.base.threads import run_all
from tensorvfs.filesystem_api import FileStatistics, RandomAccessFile
from tensorvfs.filesystem_api.errors import AbortedError
from tensorvfs.plugins.object_store.session import StoreSession
from tensorvfs.plugins.object_store.store import Key


class ObjectReader(RandomAccessFile):
    """Holds no connection: each read is a ranged request, pinned to the version that was opened."""

    def __init__(
        self, session: StoreSession, key: Key, statistics: FileStatistics, start: bytes = b""
    ) -> None:
        self._session = session
        self._key = key
        self._statistics = statistics
        self._start = start

    def stat(self) -> FileStatistics:
        return self._statistics

    def read_into(self, offset: int, buffer: memoryview) -> int:
        count = max(0, min(len(buffer), self._statistics.length - offset))
        known = memoryview(self._start)[offset : offset + count]
        buffer[: len(known)] = known
        if len(known) < count:
            read = self._read_blocks if self._session.block_size else self._fetch
            try:
                read(offset + len(known), buffer[len(known) : count])
            except AbortedError:
                self._session.statistics.forget(self._key)  # So that opening again cures it.
                raise
        return count

    def _read_blocks(self, offset: int, buffer: memoryview) -> None:
        size, end = self._session.block_size, offset + len(buffer)

        def copy_from_block(start: int) -> None:
            first, last = max(start, offset), min(start + size, end)
            block = memoryview(self._block(start, size))
            buffer[first - offset : last - offset] = block[first - start : last - start]

        run_all(
            copy_from_block, range(offset - offset % size, end, size), self._session.parallelism
        )

    def _block(self, start: int, size: int) -> bytearray:
        cache, name = self._session.blocks, (self._key, self._statistics.version, start)
        epoch = cache.epoch
        block = cache.get(name)
        if block is None:
            block = bytearray(min(size, self._statistics.length - start))
            self._fetch(start, memoryview(block))
            cache.put(name, block, epoch, len(block))
        return block

    def _fetch(self, offset: int, buffer: memoryview) -> None:
        self._session.store.client.read_into(self._key, self._statistics, offset, buffer)
