"""A walk as commands want it: entry by entry, to a depth, without what is excluded."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from tensorvfs.files.location import Location
from tensorvfs.files.patterns import Exclusions
from tensorvfs.filesystem_api import FileStatistics, RandomAccessFile
from tensorvfs.filesystem_api.errors import TRANSLATED, FailedPreconditionError, OpError, translate
from tensorvfs.filesystem_api.trees import Folder, is_tree, walk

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
    is_named: bool = False
    """Its own name was typed, rather than a pattern or its folder's."""

    @property
    def is_directory(self) -> bool:
        return self.statistics.is_directory

    @property
    def is_real_directory(self) -> bool:
        return is_tree(self.statistics)

    def require_readable(self) -> None:
        """Refuse a pipe or device that was only come across, since reading it may never end."""
        if self.statistics.is_special and not self.is_named:
            raise FailedPreconditionError(
                "it is a pipe, socket or device, which is read only if it is named",
                uri=self.location.uri,
            )

    def open(self) -> RandomAccessFile:
        """Open a file to read it in order."""
        self.require_readable()
        return self.location.filesystem.open_listed_file(self.location.path, self.statistics)


def raise_error(location: Location, error: OpError) -> None:
    """The ``OnError`` of a caller who wants all or nothing."""
    raise error


@dataclass
class Walker:
    """Lists trees in a store's order: a folder sorts as ``name/``, just before its content.

    A store's entries are given as its pages arrive, so some may come before an error.
    """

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
        if filesystem.guarantees.ordered_scans:
            yield from self._stream(top)
            return
        # A store lists a whole tree in one request for each thousand keys, whatever its shape.
        at_once = (
            self.max_depth != 1
            and filesystem.implements("scan")
            and not filesystem.guarantees.real_directories
        )
        folders = walk(filesystem, top.path, at_once=at_once)
        stack = [self._entries(top, next(folders))]
        while stack:
            for entry, is_entered in stack[-1]:
                yield entry
                if is_entered:
                    stack.append(self._entries(top, next(folders)))
                    break
            else:
                stack.pop()

    def _stream(self, top: Location) -> Iterator[Entry]:
        try:
            for name, statistics in top.filesystem.scan(top.path, recursive=self.max_depth != 1):
                if self._is_wanted(name, statistics):
                    yield Entry(top.child(name), statistics, name)
        except TRANSLATED as error:
            self.on_error(top, translate(error))

    def _is_wanted(self, name: str, statistics: FileStatistics) -> bool:
        # A store's folder with an empty name keeps its slash.
        if self.max_depth is not None and name.removesuffix("/").count("/") >= self.max_depth:
            return False
        if is_excluded := self.exclude.cover(name, statistics.is_directory):
            self.excluded.append(name)
        return not is_excluded

    def _entries(self, top: Location, folder: Folder) -> Iterator[tuple[Entry, bool]]:
        """Return the entries that are wanted, and tell the walk which of them to enter."""
        if folder.error:
            self.on_error(top.at(folder.path), folder.error)
        trees, folder.to_enter = set(folder.to_enter), []
        found = []
        for child, statistics in folder.entries:
            name = folder.name_of(child)
            if not self._is_wanted(name, statistics):
                continue
            entry = Entry(top.child(name), statistics, name, bool(folder.crossings))
            enters = statistics.is_directory and (
                self.follows(name) if statistics.is_symlink else child in trees
            )
            if enters and folder.is_loop(child):
                self.loops.append(entry)
                continue
            if enters := enters and name.count("/") + 1 != self.max_depth:
                folder.to_enter.append(child)
            found.append((entry, enters))
        return iter(found)


def folders_above(name: str) -> Iterator[str]:
    """Return ``a/b`` and ``a`` for ``a/b/c``."""
    while name := name.rpartition("/")[0]:
        yield name


@dataclass
class Usage:
    location: Location
    length: int = 0
    files: int = 0


def measure(top: Entry, max_depth: int, on_error: OnError) -> list[Usage]:
    """Return the folders down to a depth, each after its content, so the whole comes last."""
    if not top.is_directory:
        return [Usage(top.location, top.statistics.length, 1)]
    folders: dict[tuple[str, ...], Usage] = {(): Usage(top.location)}
    for entry in Walker(on_error).walk(top.location):
        if entry.statistics.is_symlink:
            continue
        names = tuple(entry.name.removesuffix("/").split("/"))
        if entry.is_directory:
            if len(names) <= max_depth:
                folders[names] = Usage(entry.location)
            continue
        for depth in range(min(len(names) - 1, max_depth) + 1):
            if usage := folders.get(names[:depth]):
                usage.length += entry.statistics.length
                usage.files += 1
    # The highest character sorts a folder after all that it holds.
    return [folders[names] for names in sorted(folders, key=lambda names: (*names, "\U0010ffff"))]
