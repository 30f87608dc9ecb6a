"""The one walk of a tree: folder by folder, past unreadable ones, and never round a loop."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tensorvfs.filesystem_api import paths
from tensorvfs.filesystem_api.declarations import FileStatistics
from tensorvfs.filesystem_api.errors import TRANSLATED, OpError, translate

if TYPE_CHECKING:
    from tensorvfs.filesystem_api.filesystem import Filesystem


@dataclass
class Folder:
    """One folder of a walk."""

    filesystem: Filesystem
    path: str
    name: str = ""
    """Its path below the top."""
    crossings: tuple[str, ...] = ()
    """The real folders in which links were taken to reach it."""
    entries: list[tuple[str, FileStatistics]] = field(default_factory=list)
    """What it holds, sorted as a store's keys. On a store, a file and a folder can share a name."""
    links: set[str] = field(default_factory=set)
    error: OpError | None = None
    """Why it could not be listed."""
    to_enter: list[str] = field(default_factory=list)
    """The names that the walk goes into next. It leaves out links, and the caller may change it."""

    def name_of(self, name: str) -> str:
        """Return an entry's path below the top."""
        return paths.join(self.name, name)

    def is_loop(self, name: str) -> bool:
        """Tell a link that leads back to a folder above it."""
        if name not in self.links:
            return False
        destination = self.filesystem.canonical_path(paths.join(self.path, name))
        return any(paths.is_within(each, destination) for each in self._crossings_to(name))

    def _crossings_to(self, name: str) -> tuple[str, ...]:
        if name in self.links:
            return (*self.crossings, self.filesystem.canonical_path(self.path))
        return self.crossings


def walk(
    filesystem: Filesystem, top: str, *, prefix: str = "", at_once: bool = False
) -> Iterator[Folder]:
    """Return ``top`` and then, depth first, a folder for each name that is left in ``to_enter``.

    ``prefix`` narrows the top's entries. With ``at_once``, a folder's entries are all that lies
    below it, from one recursive scan.
    """
    pending = [Folder(filesystem, top)]
    while pending:
        folder = pending.pop()
        try:
            listing = filesystem.scan(folder.path, prefix=prefix, recursive=at_once)
            folder.entries = sorted(listing, key=_as_key)
        except TRANSLATED as error:
            folder.error = translate(error)
        prefix = ""
        folder.links = {name for name, each in folder.entries if each.is_symlink}
        folder.to_enter = [name for name, each in folder.entries if is_tree(each) and not at_once]
        yield folder
        for name in reversed(folder.to_enter):
            path = paths.join(folder.path, name)
            pending.append(
                Folder(filesystem, path, folder.name_of(name), folder._crossings_to(name))
            )


def _as_key(entry: tuple[str, FileStatistics]) -> str:
    name, statistics = entry
    return name + "/" if statistics.is_directory and not name.endswith("/") else name


def is_tree(statistics: FileStatistics) -> bool:
    """Tell a directory that is no link."""
    return statistics.is_directory and not statistics.is_symlink
