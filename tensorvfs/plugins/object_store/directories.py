"""Directories over flat keys.

A directory exists while a key starts with its name and ``/``; an empty one is kept by a marker,
the object ``name/``. Keys are never cleaned, so a directory can have an empty name, as in ``a//b``.
Such a name keeps its ``/`` in a listing, so that joining it to its parent leads to it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter

from tensorvfs.filesystem_api import FileStatistics, Filesystem, FileVersion
from tensorvfs.filesystem_api.declarations import DIRECTORY
from tensorvfs.filesystem_api.errors import (
    NotADirectory,
    NotFoundError,
    OpError,
    PermissionDeniedError,
)
from tensorvfs.plugins.object_store.session import StoreSession
from tensorvfs.plugins.object_store.store import Key, ListedVersion, Store

_SAME_MOMENT = 10**8
"""An object that was replaced may be said to end a little before its successor begins."""


def describe(session: StoreSession, key: Key) -> FileStatistics | None:
    """Describe the file of this name, or else the directory."""
    try:
        if statistics := session.head(key):
            return statistics
    except PermissionDeniedError as denial:
        if not _is_top_of_grant(session.store, key, denial):
            raise
    return DIRECTORY if session.store.has_directory(key) else None


def file_named(session: StoreSession, directory: Key) -> FileStatistics | None:
    """Describe the file that has the name of a directory which could be listed."""
    try:
        return session.head(Key(directory.bucket, directory.name.removesuffix("/")))
    except PermissionDeniedError:  # A policy that allows ``team/*`` does not allow ``team``.
        return None


def _is_top_of_grant(store: Store, key: Key, denial: OpError) -> bool:
    """Tell whether only what lies below a name may be seen. It then stands for the directory."""
    try:
        store.has_directory(key)
    except PermissionDeniedError:
        raise denial from None
    try:
        return not store.is_listed(key)
    except PermissionDeniedError:
        return True


def refusal(session: StoreSession, key: Key) -> OpError:
    """Return the error for a directory that was listed, and does not exist."""
    if key.can_be_file and file_named(session, key):
        return NotADirectory("it is a file, not a directory")
    return NotFoundError("no such file or directory")


def entries(
    store: Store, key: Key, prefix: str, *, recursive: bool
) -> Iterator[tuple[str, FileStatistics]]:
    """List a directory, with the name "" for its own marker."""
    directory = key.as_directory
    start = len(directory.name)
    seen: set[str] = set()
    for page in store.pages(directory.plus(prefix), recursive=recursive):
        listed = [*page.objects, *((each, None) for each in page.prefixes)]
        if page.prefixes:
            listed.sort(key=itemgetter(0))
        if listed:  # The directories that the listing has left behind cannot come again.
            first = min(map(itemgetter(0), listed))[start:]
            seen = {each for each in seen if each > first or first.startswith(each)}
        for whole_name, statistics in listed:
            name = whole_name[start:]
            for parent in _unseen_parents(name, seen):
                bare = parent[:-1]
                yield (parent if bare[-1:] in ("", "/") else bare), DIRECTORY
            if statistics and not name.endswith("/"):
                yield name, statistics


def _unseen_parents(name: str, seen: set[str]) -> list[str]:
    found = []
    end = len(name)
    while (end := name.rfind("/", 0, end)) >= 0 and (parent := name[: end + 1]) not in seen:
        found.append(parent)
    seen.update(found)
    return found[::-1]


class GlobView(Filesystem):
    """What a glob searches. It spends no request on telling a missing directory from no match."""

    def __init__(self, filesystem: Filesystem, store: Store) -> None:
        self._filesystem = filesystem
        self._store = store
        self.read_hints = filesystem.read_hints
        self.missing_bucket: NotFoundError | None = None
        """The search takes it for no match, but it is more likely a mistake."""

    def stat(self, path: str) -> FileStatistics:
        return self._filesystem.stat(path)

    def scan(
        self, path: str, *, prefix: str = "", recursive: bool = False
    ) -> Iterator[tuple[str, FileStatistics]]:
        if not path:
            yield from self._filesystem.scan(path, prefix=prefix, recursive=recursive)
            return
        try:
            listing = entries(self._store, Key.of(path), prefix, recursive=recursive)
            yield from (entry for entry in listing if entry[0])
        except NotFoundError as error:
            self.missing_bucket = error


# The histories of objects, from a listing of the versions that a bucket keeps


def histories(
    store: Store, key: Key, prefix: str, *, recursive: bool
) -> Iterator[tuple[str, list[FileVersion]]]:
    """As ``Filesystem.scan_versions``. The markers of directories are left out."""
    directory = key.as_directory
    start = len(directory.name)
    listed: dict[str, list[ListedVersion]] = defaultdict(list)
    for each in store.versions(directory.plus(prefix), recursive=recursive):
        if isinstance(each, str):
            listed.setdefault(each[start:], [])
        elif not each.name.endswith("/"):
            listed[each.name[start:]].append(each)
    for name, versions in listed.items():
        yield name.removesuffix("/") or name, list(_newest_first(versions))


def _newest_first(listed: list[ListedVersion]) -> Iterator[FileVersion]:
    """Sort an object's versions, and add the deletions for which the service has no marker."""
    newer = None
    for each in sorted(listed, key=lambda v: (v.is_current, v.version.time_nsec), reverse=True):
        if newer is None:
            was_deleted = not each.is_current and each.version.statistics is not None
        else:
            was_deleted = bool(each.end_nsec and each.end_nsec + _SAME_MOMENT < newer)
        if was_deleted:
            yield FileVersion(id="", time_nsec=each.end_nsec, statistics=None)
        yield each.version
        newer = each.version.time_nsec
