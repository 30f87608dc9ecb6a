"""Opens a checkpoint that was found, and refers to it in a way that can travel to a worker."""

from __future__ import annotations

import math
import pickle
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorvfs.base.forks import ForkSafeLock
from tensorvfs.checkpoint.engine.fetch_ahead import DEFAULT_BUDGET, FetchAhead
from tensorvfs.checkpoint.engine.source import Source
from tensorvfs.checkpoint.formats import registry
from tensorvfs.checkpoint.formats.contract import Format, Index
from tensorvfs.checkpoint.formats.probe import Probe, files_of
from tensorvfs.checkpoint.formats.registry import Found
from tensorvfs.checkpoint.model.arrays import Array
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.errors import AbortedError, NotFoundError, UnimplementedError
from tensorvfs.files.location import Location
from tensorvfs.files.ranges.open_files import OpenFiles
from tensorvfs.filesystem_api import FileStatistics
from tensorvfs.filesystem_api.versions import is_same_version
from tensorvfs.loader.registry import default_registry

_CACHED_INDEXES = 8
_SECOND = 10**9


@dataclass
class _Cached:
    format: Format
    index: Index
    versions: dict[str, FileStatistics]
    """Those of the files that the index was read from."""
    read_at_nsec: int

    def is_current(self, probe: Probe) -> bool:
        for name, then in self.versions.items():
            file = probe.sibling(name)
            if not file.is_file:
                return False
            if self._is_trusted(then) and is_same_version(then, files_of(file).statistics(name)):
                continue
            listing = self.index.listing
            if listing is None or name != self.index.files[-1]:
                return False
            if file.size != len(listing) or file.read(0, file.size) != listing:
                return False
        return True

    def _is_trusted(self, then: FileStatistics) -> bool:
        """Trust a version only if the file's clock had ticked on when we read it.

        Otherwise a rewrite in the same tick could have left the version as it was.
        """
        tick = _SECOND // 50 if then.mtime_nsec % _SECOND else 2 * _SECOND
        return then.version is not None and self.read_at_nsec - then.mtime_nsec > tick


_cache: dict[Location, _Cached] = {}
_lock = ForkSafeLock()
default_registry.on_flush(_cache.clear)


def open_source(found: Found, *, use_cache: bool = False) -> Source:
    """Read the index. With the cache, one that is seen to be unchanged is not parsed again."""
    probe, now = found.match.probe, time.time_ns()
    files = files_of(probe)
    # Files open later too, when the working directory or a "latest" link may have moved.
    folder = files.folder.canonical()
    location = folder.child(probe.name)
    cached = _cache.get(location) if use_cache else None
    try:
        if cached and cached.format is found.format and cached.is_current(probe):
            index = cached.index
        else:
            with probe.naming_faults():
                index = found.format.open(found.match)
    except BaseException:
        files.close()
        raise
    files.folder = folder
    if index.listing is not None:
        files.close()
    if len(files.versions) > 1:  # Forget what was only looked at on the way.
        files.versions = {
            name: files.versions[name] for name in index.files if name in files.versions
        }
    source = Source(found.format, index, files, location, probe.name)
    if use_cache:
        with _lock:
            _cache.pop(location, None)
            _cache[location] = _Cached(found.format, index, source.indexed, now)
            for oldest in list(_cache)[:-_CACHED_INDEXES]:
                _cache.pop(oldest, None)
    return source


class _Identity(NamedTuple):
    """What finds a checkpoint again, and tells whether it is still the same."""

    folder: str
    name: str
    format_name: str
    sealed_format: bytes | None
    """One that was registered, pickled, for a process that lacks it."""
    fingerprint: tuple[int, ...] | None
    versions: dict[str, FileStatistics]
    """Those of the files that the index was read from, but for the one with a fingerprint."""

    @classmethod
    def of(cls, source: Source) -> _Identity:
        name, sealed, versions = source.format.name, None, dict(source.indexed)
        if name in registry.registrations():
            with suppress(pickle.PicklingError, AttributeError, TypeError):
                sealed = pickle.dumps(source.format)
        if source.index.listing is not None:
            del versions[source.index.files[-1]]
        return cls(
            source.files.folder.uri, source.name, name, sealed, source.fingerprint(), versions
        )

    def reopen(self) -> Source | None:
        if self.sealed_format and self.format_name not in registry.registrations():
            registry.adopt({self.format_name: pickle.loads(self.sealed_format)})
        probe = Probe(OpenFiles(Location.of(self.folder)), self.name)
        try:
            found = registry.detect(probe, self.format_name)
            source = open_source(found, use_cache=True) if found else None
        except NotFoundError:
            return None
        is_same = (
            source is not None
            and source.fingerprint() == self.fingerprint
            and all(
                name in source.indexed and is_same_version(then, source.indexed[name])
                for name, then in self.versions.items()
            )
        )
        return source if is_same else None


class SourceHandle:
    """Pickles as a URI and an identity, and opens again on first use.

    Not while unpickling: an error there hangs a process pool instead of reaching the caller.
    """

    def __init__(
        self,
        uri: str,
        identity: _Identity | None,
        source: Source | None = None,
        budget: int = DEFAULT_BUDGET,
    ) -> None:
        self.uri = uri
        self.ahead = FetchAhead(budget)
        self._identity = identity
        self._source = source
        self._lock = ForkSafeLock()

    @classmethod
    def of(cls, source: Source, budget: int = DEFAULT_BUDGET) -> SourceHandle:
        return cls(source.location.uri, None, source, budget)

    @property
    def is_open(self) -> bool:
        return self._source is not None

    @property
    def source(self) -> Source:
        if self._source is None:
            with self._lock:
                self._source = self._source or self._reopen()
        return self._source

    def read(self, name: str) -> Array:
        """Read one tensor, perhaps one of many in a row."""
        return self.ahead.read(self._source or self.source, name)

    def nbytes(self, name: str) -> int:
        """Return the size of a tensor's array; for strings and unreadable types, that stored."""
        source = self.source
        dtype, shape = source.index.specs[name]
        if dtype.size:
            return dtype.size * math.prod(shape)
        try:
            size = source.index.stored_size(name)
        except (Malformed, UnimplementedError):
            return 0  # It is still listed. Reading it tells what is wrong.
        if size is None:
            from tensorvfs.checkpoint.engine.assembling import read_tensors

            return sum(map(len, read_tensors(source, [name])[name].flat))
        return size

    def close(self) -> None:
        self.ahead.close()
        if self._source:
            self._source.files.close()

    def _reopen(self) -> Source:
        if self._identity and (source := self._identity.reopen()):
            return source
        raise AbortedError(
            "the checkpoint was replaced or deleted after it was opened, or cannot be seen "
            "from this process",
            operation="read",
            uri=self.uri,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        self._identity = self._identity or _Identity.of(self.source)
        return SourceHandle, (self.uri, self._identity, None, self.ahead.budget)
