"""The filesystem table over an fsspec backend.

Only calls that take literal names are used: fsspec's ``rm``, ``cat``, ``copy`` and default ``mv``
read their arguments as patterns, and its ``exists`` takes any failure for a no.
"""

from __future__ import annotations

import errno
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, ClassVar

from fsspec import AbstractFileSystem
from fsspec.archive import AbstractArchiveFileSystem

from tensorvfs.filesystem_api import (
    WRITING_OPERATIONS,
    FileStatistics,
    Filesystem,
    Guarantees,
    Option,
    RandomAccessFile,
    ReadHints,
    WritableFile,
    paths,
    trees,
)
from tensorvfs.filesystem_api.atomic import PutFile
from tensorvfs.filesystem_api.declarations import DIRECTORY
from tensorvfs.filesystem_api.errors import (
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
    IsADirectory,
    NotFoundError,
    UnimplementedError,
)
from tensorvfs.plugins.fsspec.backends import CHAIN, Backend, Backends
from tensorvfs.plugins.fsspec.dialects import TIME_KEYS, Dialect
from tensorvfs.plugins.fsspec.files import BackendReader, SpooledWriter

_VERSION_KEYS = ("generation", "ETag", "etag", "sha", "blob_id", "md5", "md5Hash")
_CHANGING_METHODS = ("rm_file", "_rm", "_rm_file", "rm")


class FsspecFilesystem(Filesystem):
    """``protocol://host/name``, or ``protocol://name::container`` with the container folded in."""

    protocol: ClassVar[str]
    backend_class: ClassVar[Any]
    dialect: ClassVar[Dialect]

    declared_options = (
        Option("storage_options", dict, None, "Arguments for the fsspec backend.", secret=True),
        Option(
            "atomic_put",
            bool,
            False,
            "The backend stores a file whole or not at all. Atomic writes need this or a rename.",
        ),
        Option(
            "atomic_rename",
            bool,
            None,
            "The server renames a file over another in one step. It is assumed for SFTP and FTP.",
        ),
    )

    def init(self) -> None:
        renames = self.options["atomic_rename"]
        if renames and self.backend_class.mv is AbstractFileSystem.mv:
            raise InvalidArgumentError(f"atomic_rename is set, but {self.protocol} has no rename")
        renames = self.dialect.renames if renames is None else renames
        self._stages = renames and not self.options["atomic_put"]
        self.guarantees = Guarantees(atomic_put=self.options["atomic_put"], atomic_rename=renames)
        self.read_hints = (
            ReadHints(piece_size=8 << 20, max_gap=1 << 20, parallelism=16)
            if self.backend_class.async_impl
            else ReadHints(parallelism=1)
        )
        connect = partial(self.dialect.connect, self.backend_class, options=self.options)
        self._backends = Backends(self.protocol, self.options["storage_options"] or {}, connect)

    def set_filesystem_configuration(self, values: Mapping[str, Any]) -> None:
        super().set_filesystem_configuration(values)
        self.init()

    def flush_caches(self) -> None:
        self._backends.clear()

    cleanup = flush_caches

    def implements(self, operation: str) -> bool:
        if operation == "rename_file" and not self.guarantees.atomic_rename:
            return False
        if operation == "new_atomic_file" and not self._stages:
            return False
        is_refused = operation in WRITING_OPERATIONS and not self._can_write()
        return not is_refused and super().implements(operation)

    def translate_name(self, uri: str) -> str:
        name, chain, container = paths.split_uri(uri)[1].partition(CHAIN)
        if chain:
            return paths.fold(CHAIN + container, name)
        host, _, name = name.partition("/")
        return paths.fold(f"{host}/", name)

    def format_uri(self, scheme: str, path: str) -> str:
        start, name = paths.unfold(path)
        return (
            f"{scheme}://{name}{start}" if start.startswith(CHAIN) else f"{scheme}://{start}{name}"
        )

    def is_root(self, path: str) -> bool:
        return "/" not in path

    def stat(self, path: str) -> FileStatistics:
        backend, name = self._locate(path)
        if not name.strip("/"):  # Few backends can describe their own root.
            return DIRECTORY

        def describe(fs: Any) -> FileStatistics:
            try:
                return _statistics(self.dialect.describe(fs, name), backend)
            except ValueError:
                if self.is_root(path):  # An owner on the Hub is a root, and no name to its backend.
                    return DIRECTORY
                raise
            except FileNotFoundError as error:
                if str(error).strip("/") in name:  # Many backends give only the name.
                    raise NotFoundError("no such file or directory") from error
                raise

        return backend.look(describe)

    def get_children(self, path: str) -> list[str]:
        return [name for name, _ in self.scan(path)]

    def scan(
        self, path: str, *, prefix: str = "", recursive: bool = False
    ) -> Iterator[tuple[str, FileStatistics]]:
        if recursive:
            yield from super().scan(path, prefix=prefix, recursive=True)
            return
        trees.require_directory(self, path)
        backend, directory = self._locate(path)

        def list_directory(fs: Any) -> list[dict[str, Any]]:
            try:
                return self.dialect.list_directory(fs, directory)
            except ValueError as error:
                if self.is_root(path):
                    raise UnimplementedError(f"it cannot be listed: {error}") from error
                raise

        for name, info in self._by_name(directory, backend.look(list_directory), prefix):
            yield name, _statistics(info, backend)

    def _by_name(
        self, directory: str, entries: list[dict[str, Any]], prefix: str
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        listing = {each["name"].strip("/"): each for each in entries}
        listing.pop(directory.strip("/"), None)  # An object store's marker of the directory.
        for full_name, info in listing.items():
            name = full_name.rpartition("/")[2]
            if name.startswith(prefix) and name not in ("", ".", ".."):
                yield name, info

    def new_random_access_file(self, path: str) -> RandomAccessFile:
        return self.open_listed_file(path, self.stat(path))

    def open_listed_file(self, path: str, statistics: FileStatistics) -> RandomAccessFile:
        if statistics.is_directory:
            raise IsADirectory("it is a directory")
        if statistics.is_symlink:
            backend, name = self._locate(path)
            backend.look(lambda fs: self.dialect.require_followable(fs, name))
        locate, stat = partial(self._locate, path), partial(self.stat, path)
        return BackendReader(locate, stat, statistics, self.dialect)

    def new_writable_file(self, path: str) -> WritableFile:
        return self._writer(path, follows_links=True)

    def new_atomic_file(
        self, path: str, *, if_absent: bool = False, if_version: str | None = None
    ) -> WritableFile:
        if self._stages and not (if_absent or if_version is not None):
            return PutFile(self._writer(path, follows_links=False))
        return super().new_atomic_file(path, if_absent=if_absent, if_version=if_version)

    def _writer(self, path: str, *, follows_links: bool) -> WritableFile:
        backend, name = self._make_room(path)
        replace = partial(self.dialect.replace, follows_links=follows_links)
        # fsspec closes a file whose put is cut, and its event loop would swallow the interruption.
        can_be_cut = not (self.guarantees.atomic_put or backend.fs.async_impl)
        put = replace if self._stages else self.dialect.put
        return SpooledWriter(backend, name, put, can_be_cut=can_be_cut)

    def rename_file(self, source: str, target: str) -> None:
        backend, old = self._locate_for_change(source)
        if not self.guarantees.atomic_rename or paths.unfold(source)[0] != paths.unfold(target)[0]:
            return super().rename_file(source, target)
        self.get_file_size(source)
        if source != target:
            _, new = self._make_room(target)
            try:
                backend.call(lambda fs: self.dialect.rename(fs, old, new))
            except UnimplementedError:
                super().rename_file(source, target)

    def delete_file(self, path: str) -> None:
        backend, name = self._locate_for_change(path)
        try:
            self.get_file_size(path)
        except (FileNotFoundError, IsADirectory):  # A link to a directory, or to nothing, may go.
            if not backend.call(lambda fs: self.dialect.is_link(fs, name)):
                raise
        backend.call(lambda fs: self.dialect.delete_file(fs, name))

    def create_dir(self, path: str) -> None:
        backend, name = self._locate_for_change(path)
        if self.path_exists(path):
            raise AlreadyExistsError("the path exists")
        backend.call(lambda fs: fs.mkdir(name))

    def delete_dir(self, path: str) -> None:
        backend, name = self._locate_for_change(path)
        if self.get_children(path):
            raise FailedPreconditionError("the directory is not empty", errno=errno.ENOTEMPTY)
        backend.call(lambda fs: fs.rmdir(name))

    def _make_room(self, path: str) -> tuple[Backend, str]:
        """Locate a file that is to be written. We declare no need of a parent, so it is made."""
        backend, name = self._locate_for_change(path)

        def make_parent(fs: Any) -> None:
            with suppress(NotImplementedError, FileExistsError):
                fs.makedirs(paths.split(name)[0], exist_ok=True)

        try:
            self.get_file_size(path)
        except FileNotFoundError:
            backend.call(make_parent)
        return backend, name

    def _can_write(self) -> bool:
        """fsspec has no way to ask, but a backend that cannot remove a file cannot write one."""
        backend = self.backend_class
        return not issubclass(backend, AbstractArchiveFileSystem) and any(
            getattr(backend, name, None) is not getattr(AbstractFileSystem, name, None)
            for name in _CHANGING_METHODS
        )

    def _locate(self, path: str) -> tuple[Backend, str]:
        start, name = paths.unfold(path)
        if not start:
            raise NotFoundError("there is nothing above the top of a store")
        backend = self._backends.get(start if start.startswith(CHAIN) else start.removesuffix("/"))
        return backend, paths.join(backend.base, name) if name else backend.base

    def _locate_for_change(self, path: str) -> tuple[Backend, str]:
        if not self._can_write():
            raise self._unimplemented("writing")
        return self._locate(path)


def _statistics(info: Mapping[str, Any], backend: Backend) -> FileStatistics:
    is_directory = info["type"] == "directory"
    length = 0 if is_directory else int(info["size"] or 0)
    mtime_nsec = _nanoseconds(next((info[key] for key in TIME_KEYS if info.get(key)), 0))
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), backend.version)
    return FileStatistics(
        length=length,
        mtime_nsec=mtime_nsec,
        is_directory=is_directory,
        version=version,
        is_symlink=bool(info.get("islink")) or info["type"] == "link",
    )


def _nanoseconds(time: object) -> int:
    if isinstance(time, str):
        with suppress(ValueError):
            # FTP gives UTC as bare digits.
            is_ftp = time[:14].isdigit()
            time = datetime.fromisoformat(f"{time[:8]}T{time[8:]}Z" if is_ftp else time)
    if isinstance(time, datetime):
        time = time.timestamp()
    return int(time * 1e9) if isinstance(time, int | float) else 0
