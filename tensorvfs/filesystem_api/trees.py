"""Whole trees: the one walk, and the defaults that are built on it from single-file operations.

The walk goes folder by folder, past unreadable ones, and never round a loop.
"""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from tensorvfs.filesystem_api import paths
from tensorvfs.filesystem_api.declarations import FileStatistics
from tensorvfs.filesystem_api.errors import (
    TRANSLATED,
    FailedPreconditionError,
    InvalidArgumentError,
    NotADirectory,
    OpError,
    translate,
)

if TYPE_CHECKING:
    from tensorvfs.filesystem_api.filesystem import Filesystem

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


def scan_tree(
    filesystem: Filesystem, top: str, prefix: str
) -> Iterator[tuple[str, FileStatistics]]:
    """List a tree, each directory before its content, without entering links."""
    for folder in walk(filesystem, top, prefix=prefix):
        if folder.error:
            raise folder.error
        yield from ((folder.name_of(name), statistics) for name, statistics in folder.entries)


def create_dirs(filesystem: Filesystem, path: str) -> None:
    """Create a directory and its missing parents, one level at a time."""
    missing = []
    while not filesystem.path_exists(path):
        missing.append(path)
        parent = paths.split(path)[0]
        if parent in ("", path):
            break
        path = parent
    else:
        require_directory(filesystem, path)
    for directory in reversed(missing):
        try:
            filesystem.create_dir(directory)
        except FileExistsError:
            require_directory(filesystem, directory)


def require_directory(filesystem: Filesystem, path: str) -> None:
    """Raise unless the path is a directory."""
    if not filesystem.is_directory(path):
        raise NotADirectory(f"{path} is a file, not a directory")


def delete_tree(filesystem: Filesystem, top: str) -> None:
    """Delete all that can be deleted, then raise the first failure with the counts left."""
    try:
        statistics = filesystem.stat(top)
    except TRANSLATED as error:
        failure = translate(error)
        failure.undeleted_dirs = 1
        raise failure from failure.__cause__

    files = [] if is_tree(statistics) else [top]
    directories: list[str] = []
    failures: list[OpError] = []
    for folder in () if files else walk(filesystem, top):
        directories.append(folder.path)
        files += (
            paths.join(folder.path, name) for name, each in folder.entries if not is_tree(each)
        )
        if folder.error and not isinstance(folder.error, FileNotFoundError):
            failures.append(folder.error)

    def attempt(action: Callable[[str], object], path: str) -> bool:
        try:
            action(path)
        except FileNotFoundError:
            pass  # Someone else deleted it.
        except TRANSLATED as error:
            failures.append(translate(error))
            return False
        return True

    undeleted_files = sum(not attempt(filesystem.delete_file, file) for file in files)
    delete_dir = partial(_delete_emptied_dir, filesystem)
    undeleted_dirs = sum(not attempt(delete_dir, each) for each in directories[::-1])
    if undeleted_files or undeleted_dirs:
        failure = failures[0]
        failure.undeleted_files, failure.undeleted_dirs = undeleted_files, undeleted_dirs
        failure.message += f" ({undeleted_files} files and {undeleted_dirs} directories are left)"
        raise failure


def move_tree(filesystem: Filesystem, source: str, target: str) -> None:
    """Move a directory file by file. A failure midway leaves each file in one of the two."""
    if not check_directory_move(filesystem, source, target):
        return
    entries = list(filesystem.scan(source, recursive=True))
    keeps_directories = filesystem.implements("create_dir")
    if keeps_directories and not filesystem.path_exists(target):
        filesystem.create_dir(target)
    directories = [source]
    for name, statistics in entries:
        if is_tree(statistics):
            if keeps_directories:
                filesystem.recursively_create_dir(paths.join(target, name))
            directories.append(paths.join(source, name))
        else:
            filesystem.rename_file(paths.join(source, name), paths.join(target, name))
    for directory in reversed(directories):
        _delete_emptied_dir(filesystem, directory)


def _delete_emptied_dir(filesystem: Filesystem, path: str) -> None:
    """Delete a directory, unless it existed only through its content and has gone with it."""
    if filesystem.guarantees.real_directories or filesystem.path_exists(path):
        filesystem.delete_dir(path)


def check_directory_move(filesystem: Filesystem, source: str, target: str) -> bool:
    """Raise if the directory cannot be moved there; give False if it is there already."""
    require_directory(filesystem, source)
    if source == target:
        return False
    if paths.is_within(target, source):
        raise InvalidArgumentError(f"cannot move a directory into itself, to {target}")
    if filesystem.path_exists(target):
        require_directory(filesystem, target)
        if filesystem.get_children(target):
            raise FailedPreconditionError(f"{target} is not empty", errno=errno.ENOTEMPTY)
    return True
