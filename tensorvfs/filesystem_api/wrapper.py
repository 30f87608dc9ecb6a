"""The base of a filesystem that stands in front of another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, ClassVar

from tensorvfs.filesystem_api.declarations import CopyDetails, FileStatistics, UnfinishedWrite
from tensorvfs.filesystem_api.errors import OpError
from tensorvfs.filesystem_api.files import RandomAccessFile, ReadOnlyMemoryRegion, WritableFile
from tensorvfs.filesystem_api.filesystem import Filesystem

WRITING_OPERATIONS = frozenset(
    {
        "new_writable_file",
        "new_appendable_file",
        "new_atomic_file",
        "start_copy",
        "discard_copy",
        "copy_file",
        "link_file",
        "set_mtime",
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


class FilesystemWrapper(Filesystem):
    """Forwards every operation to ``inner``, through a few hooks.

    Override ``around`` to watch or refuse operations, ``inner_path`` and ``outer_path`` to move
    them, and ``wrap_reader`` and ``wrap_writer`` to stand in front of files. Globs and
    transactions are not forwarded: their defaults run on the wrapper, so the hooks see each step.
    """

    keeps_content: ClassVar[bool] = True
    """Whether reads give the bytes of ``inner``, so that its checksums hold here too. A class that
    stands in front of readers has to say so."""

    def __init__(self, inner: Filesystem, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        self.inner = inner
        self.guarantees = replace(inner.guarantees, atomic_transactions=False)
        self.read_hints = inner.read_hints

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        own = vars(cls).keys()
        if "keeps_content" not in own and own & {"wrap_reader", "new_random_access_file"}:
            cls.keeps_content = False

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
        """Return the file that callers read."""
        return file

    def wrap_writer(self, path: str, file: WritableFile) -> WritableFile:
        """Return the file that callers write."""
        return file

    def implements(self, operation: str) -> bool:
        inherited = getattr(FilesystemWrapper, operation)
        if getattr(type(self), operation) is not inherited:
            return True
        return inherited is not getattr(Filesystem, operation) and self.inner.implements(operation)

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

    def _outer_statistics(self, found: FileStatistics) -> FileStatistics:
        if self.keeps_content or not (found.checksums or found.content_encoding):
            return found
        return replace(found, checksums={}, content_encoding=None)

    def get_children(self, path: str) -> list[str]:
        with self.around("get_children", path):
            return self.inner.get_children(self.inner_path(path))

    def path_exists(self, path: str) -> bool:
        with self.around("path_exists", path):
            return self.inner.path_exists(self.inner_path(path))

    def paths_exist(self, paths: Iterable[str]) -> list[bool]:
        asked = list(paths)
        with self.around("paths_exist", *asked):
            return self.inner.paths_exist([self.inner_path(path) for path in asked])

    def is_directory(self, path: str) -> bool:
        with self.around("is_directory", path):
            return self.inner.is_directory(self.inner_path(path))

    def get_file_size(self, path: str) -> int:
        with self.around("get_file_size", path):
            return self.inner.get_file_size(self.inner_path(path))

    def scan(
        self, path: str, *, prefix: str = "", recursive: bool = False
    ) -> Iterator[tuple[str, FileStatistics]]:
        with self.around("scan", path):
            listing = self.inner.scan(self.inner_path(path), prefix=prefix, recursive=recursive)
            if not self.keeps_content:
                listing = ((name, self._outer_statistics(each)) for name, each in listing)
            yield from listing

    def new_random_access_file(self, path: str) -> RandomAccessFile:
        with self.around("new_random_access_file", path):
            return self.wrap_reader(path, self.inner.new_random_access_file(self.inner_path(path)))

    def open_listed_file(self, path: str, statistics: FileStatistics) -> RandomAccessFile:
        with self.around("open_listed_file", path):
            file = self.inner.open_listed_file(self.inner_path(path), statistics)
            return self.wrap_reader(path, file)

    def new_read_only_memory_region_from_file(self, path: str) -> ReadOnlyMemoryRegion:
        with self.around("new_read_only_memory_region_from_file", path):
            return self.inner.new_read_only_memory_region_from_file(self.inner_path(path))

    def new_writable_file(self, path: str) -> WritableFile:
        with self.around("new_writable_file", path):
            return self.wrap_writer(path, self.inner.new_writable_file(self.inner_path(path)))

    def new_appendable_file(self, path: str) -> WritableFile:
        with self.around("new_appendable_file", path):
            return self.wrap_writer(path, self.inner.new_appendable_file(self.inner_path(path)))

    def new_atomic_file(
        self, path: str, *, if_absent: bool = False, if_version: str | None = None
    ) -> WritableFile:
        with self.around("new_atomic_file", path):
            file = self.inner.new_atomic_file(
                self.inner_path(path), if_absent=if_absent, if_version=if_version
            )
            return self.wrap_writer(path, file)

    def start_copy(self, path: str, details: CopyDetails) -> WritableFile:
        kind = type(self)
        if kind.new_atomic_file is not FilesystemWrapper.new_atomic_file:
            return super().start_copy(path, details)
        if kind.wrap_writer is not FilesystemWrapper.wrap_writer:  # It has to see every byte.
            details = replace(details, token=None, on_token=None)
        return self._forward_copy(path, details)

    def _forward_copy(self, path: str, details: CopyDetails) -> WritableFile:
        with self.around("new_atomic_file", path):  # A hook that goes by names knows this one.
            return self.wrap_writer(path, self.inner.start_copy(self.inner_path(path), details))

    def discard_copy(self, path: str, token: str) -> None:
        with self.around("discard_copy", path):
            self.inner.discard_copy(self.inner_path(path), token)

    def copy_file(self, source: str, target: str) -> None:
        with self.around("copy_file", source, target):
            self.inner.copy_file(self.inner_path(source), self.inner_path(target))

    def link_file(self, source: str, target: str) -> None:
        if type(self).copy_file is not FilesystemWrapper.copy_file:  # It may change the bytes.
            return super().link_file(source, target)
        with self.around("copy_file", source, target):
            self.inner.link_file(self.inner_path(source), self.inner_path(target))

    def get_attributes(self, path: str) -> dict[str, Any]:
        with self.around("get_attributes", path):
            return self.inner.get_attributes(self.inner_path(path))

    def get_checksums(self, path: str, statistics: FileStatistics) -> Mapping[str, str]:
        if not self.keeps_content:
            return {}
        with self.around("get_checksums", path):
            return self.inner.get_checksums(self.inner_path(path), statistics)

    def set_mtime(self, path: str, mtime_nsec: int) -> None:
        with self.around("set_mtime", path):
            self.inner.set_mtime(self.inner_path(path), mtime_nsec)

    def rename_file(self, source: str, target: str) -> None:
        with self.around("rename_file", source, target):
            self.inner.rename_file(self.inner_path(source), self.inner_path(target))

    def rename_file_if(self, source: str, target: str, *, version: str | None) -> None:
        if self._refines("rename_file_if", "rename_file"):
            return super().rename_file_if(source, target, version=version)
        with self.around("rename_file", source, target):
            moved = self.inner_path(source), self.inner_path(target)
            self.inner.rename_file_if(*moved, version=version)

    def rename_dir(self, source: str, target: str) -> None:
        with self.around("rename_dir", source, target):
            self.inner.rename_dir(self.inner_path(source), self.inner_path(target))

    def delete_file(self, path: str) -> None:
        with self.around("delete_file", path):
            self.inner.delete_file(self.inner_path(path))

    def delete_files(self, paths: Iterable[str]) -> dict[str, OpError]:
        outer = {self.inner_path(path): path for path in paths}
        with self.around("delete_files", *outer.values()):
            failures = self.inner.delete_files(list(outer))
        return {outer[path]: error for path, error in failures.items()}

    def delete_unchanged_files(self, listed: Mapping[str, FileStatistics]) -> dict[str, OpError]:
        if self._refines("delete_unchanged_files", "delete_file", "delete_files"):
            return super().delete_unchanged_files(listed)
        outer = {self.inner_path(path): path for path in listed}
        with self.around("delete_files", *listed):
            failures = self.inner.delete_unchanged_files({n: listed[p] for n, p in outer.items()})
        return {outer[path]: error for path, error in failures.items()}

    def _refines(self, conditional: str, *plain: str) -> bool:
        """Tell whether a subclass changes a plain operation, but not its conditional form.

        That form then has to go through the plain one. Hooks see both under the plain name.
        """

        def is_own(name: str) -> bool:
            return getattr(type(self), name) is not getattr(FilesystemWrapper, name)

        return any(map(is_own, plain)) and not is_own(conditional)

    def list_unfinished_writes(self, path: str) -> list[UnfinishedWrite]:
        with self.around("list_unfinished_writes", path):
            writes = self.inner.list_unfinished_writes(self.inner_path(path))
        return [replace(write, path=self.outer_path(write.path)) for write in writes]

    def discard_unfinished_write(self, write: UnfinishedWrite) -> None:
        with self.around("discard_unfinished_write", write.path):
            self.inner.discard_unfinished_write(replace(write, path=self.inner_path(write.path)))

    def create_dir(self, path: str) -> None:
        with self.around("create_dir", path):
            self.inner.create_dir(self.inner_path(path))

    def recursively_create_dir(self, path: str) -> None:
        with self.around("recursively_create_dir", path):
            self.inner.recursively_create_dir(self.inner_path(path))

    def delete_dir(self, path: str) -> None:
        with self.around("delete_dir", path):
            self.inner.delete_dir(self.inner_path(path))

    def delete_recursively(self, path: str) -> None:
        with self.around("delete_recursively", path):
            self.inner.delete_recursively(self.inner_path(path))

    def flush_caches(self) -> None:
        self.inner.flush_caches()

    def set_filesystem_configuration(self, values: Mapping[str, Any]) -> None:
        if self.inner.options is self.options:  # The layers of one scheme share their options.
            self.inner.set_filesystem_configuration(values)
            self.options = self.inner.options
        else:
            super().set_filesystem_configuration(values)
