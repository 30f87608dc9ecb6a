"""``tf.io.gfile`` on every tensorvfs filesystem: ``from __future__ import annotations
from tensorvfs import gfile``.

Names, arguments and error names are TensorFlow's, and the errors are in ``tensorvfs.errors``.
docs/design/files.md lists the deliberate differences.
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from tensorvfs.files.copying import copy_file, refuse_existing
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics, trees
from tensorvfs.filesystem_api.errors import (
    AlreadyExistsError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    UnimplementedError,
)
from tensorvfs.filesystem_api.globbing import has_wildcard
from tensorvfs.filesystem_api.paths import PathLike, is_within, split_uri
from tensorvfs.gfile._file import GFile
from tensorvfs.loader.discovery import ALIASES
from tensorvfs.loader.registry import default_registry
from tensorvfs.loader.uris import uri_text

__all__ = [
    "GFile",
    "copy",
    "exists",
    "get_registered_schemes",
    "glob",
    "isdir",
    "join",
    "listdir",
    "makedirs",
    "mkdir",
    "remove",
    "rename",
    "rmtree",
    "stat",
    "walk",
]

_ABSENT = (FileNotFoundError, NotADirectoryError)
_Visit: TypeAlias = tuple[str, list[str], list[str]]


def exists(path: PathLike) -> bool:
    """Return whether a file or directory exists. A denied or failed request raises an error."""
    try:
        location = Location.of(path)
        return location.filesystem.path_exists(location.path)
    except _ABSENT:
        return False


def isdir(path: PathLike) -> bool:
    """Return whether the path is a directory. A denied or failed request raises an error."""
    try:
        location = Location.of(path)
        return location.filesystem.is_directory(location.path)
    except _ABSENT:
        return False


def stat(path: PathLike) -> FileStatistics:
    """Return the path's ``length``, ``mtime_nsec`` and ``is_directory``."""
    return Location.of(path).stat()


def listdir(path: PathLike) -> list[str]:
    """Return the names in a directory, sorted and without their path."""
    location = Location.of(path)
    try:
        return sorted(location.filesystem.get_children(location.path))
    except NotADirectoryError:
        raise NotFoundError("not a directory", operation="listdir", uri=location.uri) from None


def mkdir(path: PathLike) -> None:
    """Create a directory in one that exists. It is fine if the directory is there already."""
    location = Location.of(path)
    try:
        location.filesystem.create_dir(location.path)
    except AlreadyExistsError:
        if not isdir(path):
            raise


def makedirs(path: PathLike) -> None:
    """Create a directory and all that are missing above it."""
    if uri_text(path):  # What os.path.dirname gives for a bare name.
        location = Location.of(path)
        location.filesystem.recursively_create_dir(location.path)


def remove(path: PathLike) -> None:
    """Delete a file."""
    location = Location.of(path)
    location.filesystem.delete_file(location.path)


def rmtree(path: PathLike) -> None:
    """Delete a tree or a file. A link is deleted, never followed."""
    location = Location.of(path)
    try:
        location.filesystem.delete_recursively(location.path)
    except NotADirectoryError:
        if exists(path):
            raise
        raise NotFoundError("it lies below a file", operation="rmtree", uri=location.uri) from None


def copy(src: PathLike, dst: PathLike, overwrite: bool = False) -> None:
    """Copy a file, between schemes too. The target appears whole or not at all."""
    source, target = Location.of(src), Location.of(dst)
    if not overwrite and exists(dst):
        refuse_existing(target)
    statistics = source.stat()
    if statistics.is_directory:
        raise InvalidArgumentError("it is a directory", operation="copy", uri=source.uri)
    copy_file(source, target, listed=statistics)


def rename(src: PathLike, dst: PathLike, overwrite: bool = False) -> None:
    """Move a file or directory within one filesystem."""
    source, target = Location.of(src), Location.of(dst)
    if not overwrite and exists(dst):
        refuse_existing(target)
    if source.filesystem is not target.filesystem:
        raise UnimplementedError(
            f"{target} is on another filesystem; copy, then remove",
            operation="rename",
            uri=source.uri,
        )
    if source.filesystem.guarantees.real_directories:
        for end in (source, target):  # Of two faults, this is the one that TensorFlow reports.
            trees.require_directory(end.filesystem, end.parent.path)
    if isdir(src) and not source.stat().is_symlink:
        source.filesystem.rename_dir(source.path, target.path)
    else:
        source.filesystem.rename_file(source.path, target.path)


def glob(pattern: PathLike | Iterable[PathLike]) -> list[str]:
    """Return the sorted matches of a pattern, or of each of several patterns in turn."""
    if isinstance(pattern, Iterable) and not isinstance(pattern, str | bytes):
        return [match for each in pattern for match in glob(each)]
    text = uri_text(pattern)
    if not text:
        return []
    location = Location.of(text)
    try:
        matches = location.filesystem.get_matching_paths(location.path)
    except _ABSENT:
        return []
    uris = [location.at(path).uri for path in matches]
    if text.startswith("./") or (not location.scheme and has_wildcard(text.partition("/")[0])):
        return [posixpath.join(".", uri) for uri in uris]
    return uris


def walk(
    top: PathLike, topdown: bool = True, onerror: Callable[[OpError], object] | None = None
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yield ``(directory, subdirectories, files)`` for a tree, as ``os.walk`` does.

    Links are followed, unless they form a loop. ``onerror`` is called with the error of each
    directory that cannot be listed. Without it, a missing directory is skipped, and any other
    failure raises.
    """
    visits = _walk_down(uri_text(top), onerror)
    return (visit for _, visit in visits) if topdown else _deepest_first(visits)


def _walk_down(
    top: str, onerror: Callable[[OpError], object] | None
) -> Iterator[tuple[str, _Visit]]:
    def report(error: OpError, uri: str) -> None:
        if isinstance(error, NotADirectoryError):
            error = NotFoundError(error.message, operation="walk", uri=uri)
        if onerror:
            onerror(error)
        elif not isinstance(error, NotFoundError):
            raise error

    try:
        location = Location.of(top)
    except OpError as error:
        return report(error, top)
    for folder in trees.walk(location.filesystem, location.path):
        uri = join(top, folder.name) if folder.name else top
        if folder.error:
            report(folder.error, uri)
            continue
        directories = [name for name, statistics in folder.entries if statistics.is_directory]
        files = [name for name, statistics in folder.entries if not statistics.is_directory]
        yield folder.name, (uri, directories, files)
        folder.to_enter = [name for name in directories if not folder.is_loop(name)]


def _deepest_first(visits: Iterator[tuple[str, _Visit]]) -> Iterator[_Visit]:
    unfinished: list[tuple[str, _Visit]] = []
    for name, visit in visits:
        while unfinished and not is_within(name, unfinished[-1][0]):
            yield unfinished.pop()[1]
        unfinished.append((name, visit))
    yield from (visit for _, visit in reversed(unfinished))


def join(path: PathLike, *paths: PathLike) -> str:
    """Join names: with ``/`` in a URI, and as the system does otherwise."""
    first, rest = uri_text(path), map(uri_text, paths)
    return posixpath.join(first, *rest) if split_uri(first)[0] else os.path.join(first, *rest)


def get_registered_schemes() -> list[str]:
    """Return the schemes that are built in, installed or registered. ``""`` is the local disk."""
    return sorted({*default_registry.schemes(), *ALIASES})
