"""Everything that a filesystem builds from its options, and that its open files share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tensorvfs.filesystem_api import FileStatistics, Options
from tensorvfs.filesystem_api.versions import is_same_version
from tensorvfs.plugins.object_store.attributes import Attributes
from tensorvfs.plugins.object_store.budget import Budget
from tensorvfs.plugins.object_store.cache import Cache
from tensorvfs.plugins.object_store.guard import DirectoryGuard
from tensorvfs.plugins.object_store.store import Condition, Key, Store


class StoreSession:
    """A store with its memory budget and caches. Making one sends no request."""

    def __init__(self, options: Options, make_store: Callable[[Options], Store]) -> None:
        self.options = options
        self.parallelism: int = options["parallelism"]
        self._attributes = Attributes.from_options(options)
        self.budget = Budget(options["upload_memory"])
        self.store = make_store(options)
        self.guard = DirectoryGuard(self.store)
        self.statistics: Cache[FileStatistics] = Cache(
            options["stat_cache_entries"], options["stat_cache_seconds"]
        )
        """Of objects that exist. Absence is never cached."""
        self.block_size: int = min(options["block_size"], options["block_cache_size"])
        """0 if blocks are not cached."""
        self.blocks: Cache[bytearray] = Cache(options["block_cache_size"])
        """By key and version, so a block is never stale."""

    def head(self, key: Key) -> FileStatistics | None:
        """Describe an object, from the stat cache if that is on."""
        if not key.can_be_file:
            return None
        epoch = self.statistics.epoch
        if cached := self.statistics.get(key):
            return cached
        if found := self.store.head(key):
            self.statistics.put(key, found, epoch)
        return found

    def attributes(self, key: Key, kept: Attributes) -> Attributes:
        """Return what an object is written with: the options, over what it keeps."""
        return self._attributes.over(kept, key.name)

    def mark(self, directory: Key) -> None:
        """Write a directory's marker, which a bucket may hold to the same rules as a file."""
        with self.changing(directory):
            attributes = self.attributes(directory, Attributes())
            self.store.put(directory, b"", Condition(attributes=attributes))

    def copy(
        self,
        source: Key,
        pinned: FileStatistics,
        kept: Attributes,
        target: Key,
        *,
        if_absent: bool = False,
    ) -> None:
        kept = kept.unarchived() if source.bucket == target.bucket else kept.in_another_bucket()
        condition = Condition(if_absent, attributes=self.attributes(target, kept))
        self.store.look_first(target, condition)
        with self.changing(target):
            self.store.copy(source, pinned, target, condition)

    def delete_version(self, key: Key, described: FileStatistics) -> None:
        """Delete an object, unless it is no longer the version described."""
        needs_look = described.version is None or not self.store.checks_conditions(key.bucket)
        found = self.store.head(key) if needs_look else described
        if found and is_same_version(found, described):
            with self.changing(key):
                self.store.delete(key, found.version)

    @contextmanager
    def changing(self, *keys: Key) -> Iterator[None]:
        """Forget objects after a write to them, which may have gone through even if it failed."""
        try:
            yield
        finally:
            for key in keys:
                self.statistics.forget(key)
                self.guard.note(key)
