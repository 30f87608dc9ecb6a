"""Everything that a filesystem builds from its options, and that its open files share."""

from __future__ import annotations

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from tensorvfs.base.forks import ForkSafeLock, PerProcess
from tensorvfs.filesystem_api import FileStatistics, Options
from tensorvfs.filesystem_api.errors import PermissionDeniedError
from tensorvfs.filesystem_api.versions import is_same_version
from tensorvfs.plugins.object_store.attributes import Attributes
from tensorvfs.plugins.object_store.budget import Budget
from tensorvfs.plugins.object_store.store import Condition, Key, Store

_SURVEY_SECONDS = 10
_LISTING_SECONDS = 1

_V = TypeVar("_V")


class StoreSession:
    """A store with its memory budget and caches. Making one sends no request."""

    def __init__(self, options: Options, store_class: type[Store]) -> None:
        self.options = options
        self.parallelism: int = options["parallelism"]
        self._attributes = Attributes.from_options(options)
        self.budget = Budget(options["upload_memory"])
        self.store = store_class(options)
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


@dataclass
class _SharedListing:
    """One listing of a folder that several threads are writing into."""

    is_done: threading.Event = field(default_factory=threading.Event)
    is_whole: bool = False
    directories: set[str] = field(default_factory=set)


class DirectoryGuard(PerProcess):
    """Asks the store about each name; but threads that write into one folder share a listing.

    That misses only a directory which another process makes within the next seconds, as any check
    before an upload could. The file and the directory then share a name, and nothing is lost.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        super().__init__()

    def _renew(self) -> None:
        self._lock = threading.Lock()
        self._being_asked: set[Key] = set()
        self._surveys: Cache[_SharedListing] = Cache(4096, _SURVEY_SECONDS)
        self.plain_prefixes: Cache[str] = Cache(4096, _LISTING_SECONDS)
        """By folder, a prefix that was just listed, as before a save, and had no directory."""

    def is_directory(self, key: Key) -> bool:
        """Tell whether a directory has this name. False if the credentials may not list."""
        if (prefix := self.plain_prefixes.get(key.parent)) and key.name.startswith(prefix):
            return False
        try:
            survey = self._survey(key.parent)
            if survey and survey.is_whole and key.as_directory.name not in survey.directories:
                return False
            return self._store.has_directory(key)
        except PermissionDeniedError:
            return False
        finally:
            self._being_asked.discard(key.parent)

    def note(self, key: Key) -> None:
        """Learn of the directories above a key that is being written."""
        while key.name:
            child, key = key, key.parent
            if not child.can_be_file:
                self.plain_prefixes.forget(key)
                if survey := self._surveys.get(key):
                    survey.directories.add(child.name)

    def forget(self) -> None:
        self._surveys.clear()
        self.plain_prefixes.clear()

    def _survey(self, folder: Key) -> _SharedListing | None:
        with self._lock:
            shared = self._surveys.get(folder)
            if not shared:
                if folder not in self._being_asked:
                    self._being_asked.add(folder)
                    return None
                survey = _SharedListing()
                self._surveys.put(folder, survey, self._surveys.epoch)
        if shared:
            shared.is_done.wait()
            return shared
        try:
            page = next(self._store.pages(folder, recursive=False))
            survey.directories.update(page.prefixes)
            survey.is_whole = page.is_last
        finally:
            survey.is_done.set()
        return survey


class Cache(Generic[_V]):
    """Keeps the values used last, up to a total weight and an age."""

    def __init__(self, capacity: int, max_age: float = math.inf) -> None:
        self._is_on = capacity > 0 and max_age > 0
        self._capacity = capacity
        self._max_age = max_age
        self._lock = ForkSafeLock()
        self._entries: OrderedDict[Hashable, tuple[_V, int, float]] = OrderedDict()
        self._weight = 0
        self.epoch = 0
        """Changes when anything is forgotten. Note it before fetching a value to ``put``."""

    def get(self, key: Hashable) -> _V | None:
        with self._lock:
            if key not in self._entries:
                return None
            value, _, stored = self._entries[key]
            if time.monotonic() - stored > self._max_age:
                self._remove(key)
                return None
            self._entries.move_to_end(key)
            return value

    def put(self, key: Hashable, value: _V, epoch: int, weight: int = 1) -> None:
        """Keep a value, unless a change since ``epoch`` may have made it stale on its way here."""
        with self._lock:
            if self._is_on and epoch == self.epoch and weight <= self._capacity:
                self._remove(key)
                self._entries[key] = value, weight, time.monotonic()
                self._weight += weight
                while self._weight > self._capacity:
                    self._remove(next(iter(self._entries)))

    def forget(self, key: Hashable) -> None:
        with self._lock:
            self.epoch += 1
            self._remove(key)

    def clear(self) -> None:
        with self._lock:
            self.epoch += 1
            self._entries.clear()
            self._weight = 0

    def _remove(self, key: Hashable) -> None:
        if entry := self._entries.pop(key, None):
            self._weight -= entry[1]
