"""A disk cache in front of a slow filesystem."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Iterator
from itertools import groupby

from tensorvfs.base.buffers import allocate
from tensorvfs.base.forks import PerProcess
from tensorvfs.filesystem_api import (
    ByteSize,
    FileStatistics,
    Filesystem,
    FilesystemWrapper,
    Option,
    RandomAccessFile,
    ReadOnlyMemoryRegion,
)
from tensorvfs.filesystem_api.errors import AbortedError
from tensorvfs.filesystem_api.versions import is_same_version
from tensorvfs.plugins.layers.block_store import LAYOUT, BlockStore

BLOCK_BYTES = 4 << 20  # Smaller ones cost more in system calls, and in syncs when they are stored.


class CacheLayer(FilesystemWrapper):
    """Keeps the blocks that were read, under their file's version.

    Each open asks the origin for the version, so nothing stale is served, and a write needs no
    invalidation. Files without a version pass through uncached, as do listings and statistics.
    """

    is_transparent = True
    declared_options = (
        Option(
            "cache_dir", str, None, "Where blocks are kept; by default the user's cache folder."
        ),
        Option("cache_size", ByteSize, 10 << 30, "The most that the folder may hold.", minimum=1),
    )

    def wrap_reader(self, path: str, file: RandomAccessFile) -> RandomAccessFile:
        statistics = file.stat()
        if statistics.version is None:
            return file
        return _CachedReader(file, statistics, self._store(), self._key(path, statistics))

    def new_read_only_memory_region_from_file(self, path: str) -> ReadOnlyMemoryRegion:
        return Filesystem.new_read_only_memory_region_from_file(self, path)

    def flush_caches(self) -> None:
        self._store().clear()
        super().flush_caches()

    def _store(self) -> BlockStore:
        folder = self.options["cache_dir"]
        if folder is None:
            import platformdirs

            folder = platformdirs.user_cache_dir("tensorvfs", appauthor=False)
        return BlockStore(os.path.abspath(os.path.expanduser(folder)), self.options["cache_size"])

    def _key(self, path: str, statistics: FileStatistics) -> str:
        """Name one version of one file. A version alone may recur in another store."""
        identity: list[object] = [LAYOUT, statistics.version, statistics.length]
        origin = self.inner
        while isinstance(origin, FilesystemWrapper):
            identity.append(type(origin).__name__)
            identity += (origin.options.get(each.name) for each in origin.declared_options)
            path = origin.inner_path(path)
            origin = origin.inner
        options = [(each.name, each.value) for each in origin.get_filesystem_configuration()]
        identity += type(origin).__name__, options, origin.canonical_path(path)
        return hashlib.blake2b(ascii(identity).encode(), digest_size=16).hexdigest()


class _CachedReader(RandomAccessFile, PerProcess):
    """One version of a file. Threads that miss the same block fetch it once between them."""

    def __init__(
        self, origin: RandomAccessFile, statistics: FileStatistics, store: BlockStore, key: str
    ) -> None:
        self._origin = origin
        self._statistics = statistics
        self._store = store
        self._key = key
        self._used: set[int] = set()
        super().__init__()

    def _renew(self) -> None:
        self._lock = threading.Lock()
        self._fetches: dict[int, threading.Event] = {}

    def read_into(self, offset: int, buffer: memoryview) -> int:
        count = max(0, min(len(buffer), self._statistics.length - offset))
        wanted = dict(_split(offset, buffer[:count]))
        while missing := [block for block in wanted if not self._read_block(block, *wanted[block])]:
            wanted = {block: wanted[block] for block in missing}
            self._fetch_or_wait(wanted)
        return count

    def stat(self) -> FileStatistics:
        return self._statistics

    def close(self) -> None:
        self._origin.close()

    def _read_block(self, block: int, offset: int, part: memoryview) -> bool:
        name = f"{self._key}-{block}"
        length = min(BLOCK_BYTES, self._statistics.length - block * BLOCK_BYTES)
        is_found = self._store.read_into(name, length, offset, part)
        if is_found and block not in self._used:
            self._used.add(block)
            self._store.touch(name)
        return is_found

    def _fetch_or_wait(self, wanted: dict[int, tuple[int, memoryview]]) -> None:
        """Serve and strike out the blocks that nobody is fetching, then wait for the others."""
        done = threading.Event()
        with self._lock:
            fetches = {block: self._fetches.setdefault(block, done) for block in wanted}
        mine = [block for block, fetch in fetches.items() if fetch is done]
        try:
            for _, run in groupby(enumerate(mine), key=lambda pair: pair[1] - pair[0]):
                self._fetch([block for _, block in run], wanted)
        finally:
            with self._lock:
                for block in mine:
                    del self._fetches[block]
            done.set()
        for fetch in fetches.values():
            fetch.wait()

    def _fetch(self, run: list[int], wanted: dict[int, tuple[int, memoryview]]) -> None:
        start = run[0] * BLOCK_BYTES
        content = allocate(min(len(run) * BLOCK_BYTES, self._statistics.length - start))
        count = self._origin.read_into(start, content)
        if count != len(content) or not is_same_version(self._origin.stat(), self._statistics):
            raise AbortedError("the file has changed since it was opened")
        for block, (_, whole) in _split(start, content):
            offset, part = wanted.pop(block)
            part[:] = whole[offset : offset + len(part)]
            self._store.write(f"{self._key}-{block}", whole)


def _split(offset: int, buffer: memoryview) -> Iterator[tuple[int, tuple[int, memoryview]]]:
    """Give each block that a read touches, with the offset in it and its part of the buffer."""
    while buffer:
        block, within = divmod(offset, BLOCK_BYTES)
        part, buffer = buffer[: BLOCK_BYTES - within], buffer[BLOCK_BYTES - within :]
        yield block, (within, part)
        offset += len(part)
