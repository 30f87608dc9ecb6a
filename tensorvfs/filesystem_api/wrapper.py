"""The base of a filesystem that stands in front of another."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import wraps
from typing import Any, ClassVar, TypeVar, cast

from tensorvfs.filesystem_api.declarations import (
    CopyDetails,
    FileStatistics,
    FileVersion,
    UnfinishedWrite,
)
from tensorvfs.filesystem_api.errors import OpError
from tensorvfs.filesystem_api.files import RandomAccessFile, WritableFile
from tensorvfs.filesystem_api.filesystem import OPERATIONS, Filesystem

_Operation = TypeVar("_Operation", bound=Callable[..., Any])

WRITING_OPERATIONS = frozenset(
    {
        "new_writable_file",
        "new_appendable_file",
        "new_atomic_file",
        "start_copy",
        "discard_copy",
        "copy_file",
        "copy_version",
        "link_file",
        "set_mtime",
        "renew_version",
        "rename_file",
        "rename_file_if",
        "rename_dir",
        "delete_file",
        "delete_files",
        "delete_unchanged_files",
        "create_dir",
        "recursively_create_dir",
        "delete_dir",
        "delete_recursively",
        "discard_unfinished_write",
    }
)
"""The operations that change a filesystem. Transactions change it only through these."""

_WRITERS = {"wrap_writer", "new_writable_file", "new_atomic_file"}
_FILES = {"wrap_reader", "outer_length", "new_random_access_file", *_WRITERS}

# The methods of a layer that each operation would skip if it were forwarded. One that is not here,
# such as a copy, a checksum or a memory map, is taken to skip all that deals with files.
_SKIPS: dict[str, set[str]] = {
    "path_exists": {"stat"},
    "paths_exist": {"stat", "path_exists"},
    "is_directory": {"stat"},
    "get_file_size": {"stat", "outer_length"},
    "scan": {"stat", "get_children"},
    "scan_versions": {"stat", "get_children", "scan"},
    "open_version": {"stat", "new_random_access_file"},
    "open_listed_file": {"stat", *_FILES},
    "new_appendable_file": _WRITERS,
    "new_atomic_file": {"new_writable_file"},
    "copy_version": {"copy_file", "open_version", *_FILES},
    "link_file": {"copy_file", *_FILES},
    "rename_file_if": {"rename_file"},
    "rename_dir": {"rename_file"},
    "delete_files": {"delete_file"},
    "delete_unchanged_files": {"delete_file", "delete_files"},
    "delete_recursively": {"delete_file", "delete_files", "delete_dir"},
    "recursively_create_dir": {"create_dir"},
} | {
    operation: set()
    for operation in (
        *("init", "cleanup", "flush_caches", "set_filesystem_configuration"),
        *("translate_name", "format_uri", "canonical_path", "is_root"),
        *("stat", "get_children", "new_random_access_file", "new_writable_file"),
        *("set_mtime", "renew_version", "rename_file", "delete_file", "create_dir", "delete_dir"),
        *("list_unfinished_writes", "discard_unfinished_write"),
    )
}

_GUARANTEED_BY = {
    "atomic_rename": "rename_file",
    "conditional_writes": "new_atomic_file",
    "ordered_scans": "scan",
    "atomic_transactions": "end_transaction",
}


def _forwarded(operation: _Operation) -> _Operation:
    """Return a layer's version of an operation that takes one path, and returns no file."""
    name = operation.__name__

    @wraps(operation)
    def forward(self: FilesystemWrapper, path: str, *arguments: Any, **keywords: Any) -> Any:
        with self.around(name, path):
            return getattr(self.inner, name)(self.inner_path(path), *arguments, **keywords)

    return cast(_Operation, forward)


class FilesystemWrapper(Filesystem):
    """A layer: it forwards operations to ``inner``, through a few hooks.

    Override ``around`` to watch or refuse operations, ``inner_path`` and ``outer_path`` to move
    them, and ``wrap_reader``, ``wrap_writer`` and ``outer_length`` to change files.

    No operation goes around a method that a layer overrides. Where forwarding would do that, the
    operation's default runs on the layer instead. So under ``wrap_writer`` a copy is read and
    written, and not made on the server. Globs and transactions always run on the layer.
    """

    is_transparent: ClassVar[bool] = False
    """Set this in a class whose methods only watch, so that operations may go around them.
    It covers the methods of that one class, and not those of its bases or subclasses."""

    _overridden: ClassVar[frozenset[str]] = frozenset()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        bodies = [vars(each) for each in cls.__mro__ if each not in FilesystemWrapper.__mro__]
        names = {name for body in bodies if not body.get("is_transparent") for name in body}
        cls._overridden = own = frozenset(names & {*OPERATIONS, *_FILES})
        for operation in OPERATIONS:
            is_forwarded = getattr(cls, operation) is not getattr(Filesystem, operation)
            if is_forwarded and operation not in own and own & _SKIPS.get(operation, _FILES):
                setattr(cls, operation, getattr(Filesystem, operation))

    def __init__(self, inner: Filesystem, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        self.inner = inner
        lost = [name for name, by in _GUARANTEED_BY.items() if not Filesystem.implements(self, by)]
        self.guarantees = replace(inner.guarantees, **dict.fromkeys(lost, False))
        self.read_hints = inner.read_hints

    def around(self, operation: str, *paths: str) -> AbstractContextManager[object]:
        """Return the context that a forwarded operation runs in."""
        return nullcontext()

    def inner_path(self, path: str) -> str:
        """Turn one of our paths into one of ``inner``."""
        return path

    def outer_path(self, path: str) -> str:
        """Turn a path of ``inner`` into one of ours."""
        return path

    def wrap_reader(self, path: str, file: RandomAccessFile) -> RandomAccessFile:
        """Return the file that callers read. It needs ``read_into`` and ``close``."""
        return file

    def wrap_writer(self, path: str, file: WritableFile) -> WritableFile:
        """Return the file that callers write. It needs ``append``, ``flush``, ``sync``, ``close``
        and ``abort``."""
        return file

    def outer_length(self, length: int) -> int:
        """Return the length of a file as callers read it, from its length in ``inner``."""
        return length

    def implements(self, operation: str) -> bool:
        is_forwarded = getattr(type(self), operation) is getattr(FilesystemWrapper, operation)
        has_own = super().implements(operation)
        return has_own and (not is_forwarded or self.inner.implements(operation))

    def _outer_statistics(self, found: FileStatistics) -> FileStatistics:
        if found.is_directory or self._overridden.isdisjoint(_FILES):
            return found
        length = self.outer_length(found.length)
        return replace(found, length=length, checksums={}, content_encoding=None)

    def _outer_reader(self, path: str, file: RandomAccessFile) -> RandomAccessFile:
        try:
            wrapped = self.wrap_reader(path, file)
        except BaseException:
            file.close()
            raise
        if self._overridden.isdisjoint(_FILES):
            return wrapped
        tells_own_lengths = "stat" in self._overridden and "outer_length" not in self._overridden
        described = wrapped if tells_own_lengths else file
        return _DescribedFile(wrapped, lambda: self._outer_statistics(described.stat()))

    def _outer_writer(self, path: str, file: WritableFile) -> WritableFile:
        try:
            return self.wrap_writer(path, file)
        except BaseException:
            file.abort()
            raise

    get_children = _forwarded(Filesystem.get_children)
    path_exists = _forwarded(Filesystem.path_exists)
    is_directory = _forwarded(Filesystem.is_directory)
    get_file_size = _forwarded(Filesystem.get_file_size)
    new_read_only_memory_region_from_file = _forwarded(
        Filesystem.new_read_only_memory_region_from_file
    )
    presign = _forwarded(Filesystem.presign)
    discard_copy = _forwarded(Filesystem.discard_copy)
    get_attributes = _forwarded(Filesystem.get_attributes)
    get_checksums = _forwarded(Filesystem.get_checksums)
    set_mtime = _forwarded(Filesystem.set_mtime)
    renew_version = _forwarded(Filesystem.renew_version)
    delete_file = _forwarded(Filesystem.delete_file)
    create_dir = _forwarded(Filesystem.create_dir)
    recursively_create_dir = _forwarded(Filesystem.recursively_create_dir)
    delete_dir = _forwarded(Filesystem.delete_dir)
    delete_recursively = _forwarded(Filesystem.delete_recursively)

    def init(self) -> None:
        self.inner.init()

    def cleanup(self) -> None:
        self.inner.cleanup()

    def translate_name(self, uri: str) -> str:
        return self.inner.translate_name(uri)

    def format_uri(self, scheme: str, path: str) -> str:
        return self.inner.format_uri(scheme, path)

    def canonical_path(self, path: str) -> str:
        return self.outer_path(self.inner.canonical_path(self.inner_path(path)))

    def is_root(self, path: str) -> bool:
        return super().is_root(path) or self.inner.is_root(self.inner_path(path))

    def stat(self, path: str) -> FileStatistics:
        with self.around("stat", path):
            return self._outer_statistics(self.inner.stat(self.inner_path(path)))

    def paths_exist(self, paths: Iterable[str]) -> list[bool]:
        asked = list(paths)
        with self.around("paths_exist", *asked):
            return self.inner.paths_exist([self.inner_path(path) for path in asked])

    def scan(
        self, path: str, *, prefix: str = "", recursive: bool = False
    ) -> Iterator[tuple[str, FileStatistics]]:
        with self.around("scan", path):
            listing = self.inner.scan(self.inner_path(path), prefix=prefix, recursive=recursive)
            if self._overridden:
                listing = ((name, self._outer_statistics(each)) for name, each in listing)
            yield from listing

    def new_random_access_file(self, path: str) -> RandomAccessFile:
        with self.around("new_random_access_file", path):
            file = self.inner.new_random_access_file(self.inner_path(path))
            return self._outer_reader(path, file)

    def open_listed_file(self, path: str, statistics: FileStatistics) -> RandomAccessFile:
        with self.around("open_listed_file", path):
            file = self.inner.open_listed_file(self.inner_path(path), statistics)
            return self._outer_reader(path, file)

    def new_writable_file(self, path: str) -> WritableFile:
        with self.around("new_writable_file", path):
            return self._outer_writer(path, self.inner.new_writable_file(self.inner_path(path)))

    def new_appendable_file(self, path: str) -> WritableFile:
        with self.around("new_appendable_file", path):
            return self._outer_writer(path, self.inner.new_appendable_file(self.inner_path(path)))

    def new_atomic_file(
        self, path: str, *, if_absent: bool = False, if_version: str | None = None
    ) -> WritableFile:
        with self.around("new_atomic_file", path):
            file = self.inner.new_atomic_file(
                self.inner_path(path), if_absent=if_absent, if_version=if_version
            )
            return self._outer_writer(path, file)

    def start_copy(self, path: str, details: CopyDetails) -> WritableFile:
        with self.around("new_atomic_file", path):  # A hook that goes by names knows this one.
            return self._outer_writer(path, self.inner.start_copy(self.inner_path(path), details))

    def copy_file(self, source: str, target: str) -> None:
        with self.around("copy_file", source, target):
            self.inner.copy_file(self.inner_path(source), self.inner_path(target))

    def link_file(self, source: str, target: str) -> None:
        with self.around("copy_file", source, target):
            self.inner.link_file(self.inner_path(source), self.inner_path(target))

    def rename_file(self, source: str, target: str) -> None:
        with self.around("rename_file", source, target):
            self.inner.rename_file(self.inner_path(source), self.inner_path(target))

    def rename_file_if(self, source: str, target: str, *, version: str | None) -> None:
        with self.around("rename_file", source, target):
            moved = self.inner_path(source), self.inner_path(target)
            self.inner.rename_file_if(*moved, version=version)

    def rename_dir(self, source: str, target: str) -> None:
        with self.around("rename_dir", source, target):
            self.inner.rename_dir(self.inner_path(source), self.inner_path(target))

    def delete_files(self, paths: Iterable[str]) -> dict[str, OpError]:
        outer = {self.inner_path(path): path for path in paths}
        with self.around("delete_files", *outer.values()):
            failures = self.inner.delete_files(list(outer))
        return {outer[path]: error for path, error in failures.items()}

    def delete_unchanged_files(self, listed: Mapping[str, FileStatistics]) -> dict[str, OpError]:
        if self._overridden and not all(each.version for each in listed.values()):
            return super().delete_unchanged_files(listed)  # Lengths decide, and ours may differ.
        outer = {self.inner_path(path): path for path in listed}
        with self.around("delete_files", *listed):
            failures = self.inner.delete_unchanged_files({n: listed[p] for n, p in outer.items()})
        return {outer[path]: error for path, error in failures.items()}

    def list_unfinished_writes(self, path: str) -> list[UnfinishedWrite]:
        with self.around("list_unfinished_writes", path):
            writes = self.inner.list_unfinished_writes(self.inner_path(path))
        return [replace(write, path=self.outer_path(write.path)) for write in writes]

    def discard_unfinished_write(self, write: UnfinishedWrite) -> None:
        with self.around("discard_unfinished_write", write.path):
            self.inner.discard_unfinished_write(replace(write, path=self.inner_path(write.path)))

    def scan_versions(
        self, path: str, *, prefix: str = "", recursive: bool = False
    ) -> Iterator[tuple[str, list[FileVersion]]]:
        def outer(version: FileVersion) -> FileVersion:
            found = version.statistics
            return replace(version, statistics=found and self._outer_statistics(found))

        with self.around("scan_versions", path):
            for name, history in self.inner.scan_versions(
                self.inner_path(path), prefix=prefix, recursive=recursive
            ):
                yield name, list(map(outer, history)) if self._overridden else history

    def open_version(self, path: str, version_id: str) -> RandomAccessFile:
        with self.around("open_version", path):
            file = self.inner.open_version(self.inner_path(path), version_id)
            return self._outer_reader(path, file)

    def copy_version(
        self, source: str, version_id: str, target: str, *, if_absent: bool = False
    ) -> None:
        with self.around("copy_version", source, target):
            self.inner.copy_version(
                self.inner_path(source), version_id, self.inner_path(target), if_absent=if_absent
            )

    def flush_caches(self) -> None:
        self.inner.flush_caches()

    def set_filesystem_configuration(self, values: Mapping[str, Any]) -> None:
        if self.inner.options is self.options:  # The layers of one scheme share their options.
            self.inner.set_filesystem_configuration(values)
            self.options = self.inner.options
        else:
            super().set_filesystem_configuration(values)


def may_change_bytes(filesystem: Filesystem) -> bool:
    """Tell whether some layer may show files otherwise than they are stored."""
    return isinstance(filesystem, FilesystemWrapper) and (
        not filesystem._overridden.isdisjoint(_FILES) or may_change_bytes(filesystem.inner)
    )


class _DescribedFile(RandomAccessFile):
    """A layer's file, with the statistics that the layer gives."""

    def __init__(self, file: RandomAccessFile, describe: Callable[[], FileStatistics]) -> None:
        self._file, self._describe = file, describe

    def read_into(self, offset: int, buffer: memoryview) -> int:
        return self._file.read_into(offset, buffer)

    def stat(self) -> FileStatistics:
        return self._describe()

    def close(self) -> None:
        self._file.close()
