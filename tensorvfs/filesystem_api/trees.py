"""The defaults that work on a whole tree, built from single-file operations."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterator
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


def walk(filesystem: Filesystem, top: str, prefix: str) -> Iterator[tuple[str, FileStatistics]]:
    """List a tree, each directory before its content, without entering links."""
    pending = [("", prefix)]
    while pending:
        directory, wanted = pending.pop()
        path = paths.join(top, directory) if directory else top
        for name, statistics in filesystem.scan(path, prefix=wanted):
            relative = paths.join(directory, name)
            yield relative, statistics
            if statistics.is_directory and not statistics.is_symlink:
                pending.append((relative, ""))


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

    files: list[str] = []
    directories: list[str] = []
    failures: list[OpError] = []

    def sort(path: str, statistics: FileStatistics) -> None:
        is_tree = statistics.is_directory and not statistics.is_symlink
        (directories if is_tree else files).append(path)

    def attempt(action: Callable[[str], object], path: str) -> bool:
        try:
            action(path)
        except FileNotFoundError:
            pass  # Someone else deleted it.
        except TRANSLATED as error:
            failures.append(translate(error))
            return False
        return True

    def list_directory(directory: str) -> None:
        for name, child in filesystem.scan(directory):
            sort(paths.join(directory, name), child)

    sort(top, statistics)
    for directory in directories:  # Grows as it is read.
        attempt(list_directory, directory)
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
        if statistics.is_directory and not statistics.is_symlink:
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
