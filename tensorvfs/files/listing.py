"""Walking a tree of any filesystem, past unreadable folders and round loops of links."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from tensorvfs.files.location import Location
from tensorvfs.files.patterns import Exclusions
from tensorvfs.filesystem_api import FileStatistics, paths
from tensorvfs.filesystem_api.errors import OpError

OnError = Callable[[Location, OpError], None]


@dataclass(frozen=True, slots=True)
class Entry:
    """A file or folder that was found."""

    location: Location
    statistics: FileStatistics
    name: str
    """Its path below the folder that was searched."""
    is_behind_link: bool = False
    """It was reached through a link to a folder, so it is not the tree's own to delete."""

    @property
    def is_directory(self) -> bool:
        return self.statistics.is_directory

    @property
    def is_real_directory(self) -> bool:
        return self.statistics.is_directory and not self.statistics.is_symlink


def raise_error(location: Location, error: OpError) -> None:
    """The ``OnError`` of a caller who wants all or nothing."""
    raise error


def _tree_order(item: tuple[str, FileStatistics]) -> list[str]:
    return item[0].split("/")


@dataclass
class Walker:
    """Lists trees in order of name, each folder just before its content."""

    on_error: OnError = raise_error
    max_depth: int | None = None
    exclude: Exclusions = field(default_factory=Exclusions)
    follows: Callable[[str], bool] = lambda name: False
    """Tells, by its name, whether to enter a link to a folder."""
    excluded: list[str] = field(default_factory=list)
    """The names left out so far."""
    loops: list[Entry] = field(default_factory=list)
    """The links left out so far because they lead back to a folder above them."""

    def walk(self, top: Location) -> Iterator[Entry]:
        if self.max_depth == 0:
            return
        filesystem = top.filesystem
        # A store lists a whole tree in one request for each thousand keys, whatever its shape.
        at_once = (
            self.max_depth != 1
            and filesystem.implements("scan")
            and not filesystem.guarantees.real_directories
        )
        # Each frame holds a listing, and the real folders in which links were taken to reach it.
        stack: list[tuple[Iterator[tuple[str, FileStatistics]], tuple[str, ...]]]
        stack = [(self._list(top, "", at_once), ())]
        while stack:
            listing, crossings = stack[-1]
            for name, statistics in listing:
                depth = name.count("/") + 1
                if self.max_depth is not None and depth > self.max_depth:
                    continue
                if self.exclude.cover(name, statistics.is_directory):
                    self.excluded.append(name)
                    continue
                entry = Entry(top.child(name), statistics, name, bool(crossings))
                enters, below = statistics.is_directory and not at_once, crossings
                if statistics.is_directory and statistics.is_symlink:
                    enters = self.follows(name)
                    below = (*crossings, entry.location.parent.canonical().path)
                    if enters and _leads_back(entry.location, below):
                        self.loops.append(entry)
                        continue
                yield entry
                if enters and depth != self.max_depth:
                    stack.append((self._list(entry.location, name, at_once), below))
                    break
            else:
                stack.pop()

    def _list(
        self, folder: Location, name: str, recursive: bool
    ) -> Iterator[tuple[str, FileStatistics]]:
        try:
            found = sorted(
                folder.filesystem.scan(folder.path, recursive=recursive), key=_tree_order
            )
        except OpError as error:
            self.on_error(folder, error)
            return
        for child, statistics in found:
            yield (f"{name}/{child}" if name else child), statistics


def _leads_back(link: Location, folders: tuple[str, ...]) -> bool:
    destination = link.canonical().path
    return any(paths.is_within(folder, destination) for folder in folders)


def folders_above(name: str) -> Iterator[str]:
    """Give ``a/b`` and ``a`` for ``a/b/c``."""
    while name := name.rpartition("/")[0]:
        yield name
