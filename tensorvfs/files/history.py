"""Earlier versions of files: finding them by name, and reading them as a filesystem."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tensorvfs.files.listing import Entry, folders_above
from tensorvfs.files.location import Location
from tensorvfs.files.matching import locate
from tensorvfs.files.patterns import PathPattern
from tensorvfs.filesystem_api import (
    FileStatistics,
    Filesystem,
    FileVersion,
    Guarantees,
    RandomAccessFile,
    paths,
)
from tensorvfs.filesystem_api.declarations import DIRECTORY
from tensorvfs.filesystem_api.errors import NotFoundError, PermissionDeniedError
from tensorvfs.filesystem_api.globbing import has_wildcard

Histories = dict[str, list[FileVersion]]
"""By name below a folder, each newest first. A folder's own is empty."""


@dataclass(frozen=True)
class Found:
    """The files, present or deleted, that one argument of a command stands for."""

    folder: Location
    histories: Histories
    is_file: bool = False
    is_pattern: bool = False


def find_histories(text: str, *, recursive: bool) -> Found:
    """Look up a file, a folder or a pattern. ``NotFoundError`` if it never stood for anything."""
    location = locate(text)
    folder, name = location.parent, location.name
    if not (text.endswith(("/", "/.")) or location.filesystem.is_root(location.path)):
        with suppress(PermissionDeniedError):  # A policy that allows ``team/*`` denies ``team``.
            if history := histories_in(folder, prefix=name).get(name):
                return Found(folder, {name: history}, is_file=True)
    if histories := histories_in(location, recursive=recursive):
        return Found(location, histories)
    if location.filesystem.is_root(location.path):
        return Found(location, {})
    if has_wildcard(location.path) and (found := _matching(location, recursive)).histories:
        return found
    raise NotFoundError("no file or folder has a version under this name", uri=text)


def histories_in(folder: Location, prefix: str = "", recursive: bool = False) -> Histories:
    histories: Histories = {}
    listing = folder.filesystem.scan_versions(folder.path, prefix=prefix, recursive=recursive)
    for name, history in listing:
        if not paths.is_staging(name):
            histories[name if history else paths.join(name, "")] = history
    return histories


def _matching(pattern: Location, takes_folders: bool) -> Found:
    folder = pattern
    while has_wildcard(folder.path):
        folder = folder.parent
    wanted = PathPattern(pattern.path.removeprefix(folder.path).strip("/"))
    matches = {
        name: history
        for name, history in histories_in(folder, recursive=True).items()
        if any(map(wanted.matches, [name, *folders_above(name)] if takes_folders else [name]))
    }
    return Found(folder, matches, is_pattern=True)


def version_of(text: str, version_id: str) -> Entry:
    """Return one version of a file, which can then be read and copied like any file."""
    file = locate(text)
    with file.filesystem.open_version(file.path, version_id) as opened:
        version = FileVersion(id=version_id, time_nsec=None, statistics=opened.stat())
    return Snapshot(file.parent, {file.name: version}).entry(file.name)


class Snapshot(Filesystem):
    """One version each of some files below a folder, at their own paths. It is read-only.

    Only the targets of its copies are paths of ``origin``, where those copies are made.
    """

    guarantees = Guarantees(pinned_reads=True)

    def __init__(self, folder: Location, versions: Mapping[str, FileVersion]) -> None:
        self.origin, self.read_hints = folder.filesystem, folder.filesystem.read_hints
        self.top = Location(self, folder.path, folder.scheme)
        self._versions = {folder.child(name).path: each for name, each in versions.items()}
        self._children: dict[str, set[str]] = defaultdict(set)
        for name in versions:
            for below in (name, *folders_above(name)):
                above, _, bare = below.rpartition("/")
                self._children[folder.child(above).path.rstrip("/")].add(bare)

    def entry(self, name: str) -> Entry:
        location = self.top.child(name) if name else self.top
        return Entry(location, location.stat(), name)

    def implements(self, operation: str) -> bool:
        if operation == "copy_file":
            return self.origin.implements("copy_version")
        return super().implements(operation)

    def format_uri(self, scheme: str, path: str) -> str:
        return self.origin.format_uri(scheme, path)

    def stat(self, path: str) -> FileStatistics:
        if path not in self._versions and path.rstrip("/") in self._children:
            return DIRECTORY
        statistics = self._version(path).statistics
        assert statistics
        return statistics

    def get_children(self, path: str) -> list[str]:
        return sorted(self._children.get(path.rstrip("/"), ()))

    def new_random_access_file(self, path: str) -> RandomAccessFile:
        return self.origin.open_version(path, self._version(path).id)

    def get_checksums(self, path: str, statistics: FileStatistics) -> Mapping[str, str]:
        with self.new_random_access_file(path) as file:
            return file.stat().checksums

    def get_attributes(self, path: str) -> dict[str, Any]:
        encoding = self.stat(path).content_encoding
        return {"content_encoding": encoding} if encoding else {}

    def copy_file(self, source: str, target: str) -> None:
        self.origin.copy_version(source, self._version(source).id, target)

    def link_file(self, source: str, target: str) -> None:
        self.origin.copy_version(source, self._version(source).id, target, if_absent=True)

    def _version(self, path: str) -> FileVersion:
        if path not in self._versions:
            raise NotFoundError("it has no version of that time", uri=self.top.at(path).uri)
        return self._versions[path]
