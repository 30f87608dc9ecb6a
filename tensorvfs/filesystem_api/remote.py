"""For plugins that talk to a server: URIs that start with a host, and exact errors for paths."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeAlias, TypeVar

from tensorvfs.filesystem_api import paths
from tensorvfs.filesystem_api.declarations import FileStatistics
from tensorvfs.filesystem_api.errors import (
    TRANSLATED,
    NotADirectory,
    NotFoundError,
    UnknownError,
    translate,
)
from tensorvfs.filesystem_api.filesystem import Filesystem

_Plugin = TypeVar("_Plugin", bound=type[Filesystem])
_Stat: TypeAlias = Callable[[Filesystem, str], FileStatistics]

_ON_ONE_PATH = """stat get_children path_exists is_directory get_file_size scan
    new_random_access_file new_read_only_memory_region_from_file new_writable_file
    new_appendable_file new_atomic_file delete_file create_dir recursively_create_dir delete_dir
    delete_recursively"""
_PATH_COUNTS = dict.fromkeys(_ON_ONE_PATH.split(), 1) | dict.fromkeys(
    ("copy_file", "rename_file", "rename_dir"), 2
)
_VAGUE = (NotFoundError, UnknownError)


class RemoteFilesystem(Filesystem):
    """Subclass this for ``scheme://host/path``, where the host may also be a bucket or a share.

    Each host is a root: ``rm -r`` refuses it, and ``..`` stops at it, as in any URL. Each
    also gets an instance of its own, so the two paths of a copy or a rename are on one host.
    """

    @staticmethod
    def split_host(path: str) -> tuple[str, str]:
        """Return the host, with any user and port as typed, and the absolute path on it."""
        host, name = paths.unfold(path)
        return host, f"/{name}"

    def translate_name(self, uri: str) -> str:
        host, slash, name = paths.split_uri(uri)[1].partition("/")
        return paths.fold(host, name) or slash

    def format_uri(self, scheme: str, path: str) -> str:
        host, name = self.split_host(path)
        return super().format_uri(scheme, host + name if "/" in path else host)

    def is_root(self, path: str) -> bool:
        return "/" not in path.rstrip("/")


def refuse_paths_through_files(plugin: _Plugin) -> _Plugin:
    """Decorate a plugin's class, so that a path such as ``a.txt/b`` is ``FailedPreconditionError``.

    The guarantee ``real_directories`` requires that error, but many servers say only "no such
    file". So when an operation finds nothing, or fails without a reason, this stats the path's
    parents up to the first that exists. An operation that succeeds costs nothing extra.
    """
    stat = plugin.stat
    for name, count in _PATH_COUNTS.items():
        if (operation := getattr(plugin, name)) is not getattr(Filesystem, name):
            setattr(plugin, name, _guarded(operation, count, stat))
    return plugin


def _guarded(operation: Callable[..., Any], count: int, stat: _Stat) -> Callable[..., Any]:
    @contextmanager
    def explaining(filesystem: Filesystem, arguments: tuple[str, ...]) -> Iterator[None]:
        try:
            yield
        except TRANSLATED as error:
            if isinstance(translate(error), _VAGUE):
                for path in arguments[:count]:
                    _refuse_file_above(filesystem, path, stat)
            raise

    def call(filesystem: Filesystem, *arguments: Any, **keywords: Any) -> Any:
        with explaining(filesystem, arguments):
            result = operation(filesystem, *arguments, **keywords)
        if result is False and operation.__name__ == "path_exists" and arguments:
            _refuse_file_above(filesystem, arguments[0], stat)
        return result

    def generate(filesystem: Filesystem, *arguments: Any, **keywords: Any) -> Iterator[Any]:
        with explaining(filesystem, arguments):
            yield from operation(filesystem, *arguments, **keywords)

    return wraps(operation)(generate if inspect.isgeneratorfunction(operation) else call)


def _refuse_file_above(filesystem: Filesystem, path: str, stat: _Stat) -> None:
    while not filesystem.is_root(path):
        path = paths.split(path)[0]
        try:
            is_directory = stat(filesystem, path).is_directory
        except TRANSLATED as error:
            if isinstance(translate(error), _VAGUE) and path.strip("/"):
                continue
            return  # The operation's own error says more than this one.
        if not is_directory:
            raise NotADirectory(f"{path} is a file, not a directory")
        return
