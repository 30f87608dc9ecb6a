"""The filesystem table over one scheme of a native plugin."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from tensorvfs.base import filesystem_abi as abi
from tensorvfs.filesystem_api import (
    FileStatistics,
    Filesystem,
    FilesystemWrapper,
    Guarantees,
    Options,
    OptionValue,
    RandomAccessFile,
    ReadHints,
    ReadOnlyMemoryRegion,
    WritableFile,
    paths,
    trees,
)
from tensorvfs.filesystem_api.atomic import may_overwrite_itself
from tensorvfs.filesystem_api.errors import (
    InternalError,
    InvalidArgumentError,
    IsADirectory,
    NotFoundError,
    OpError,
    UnimplementedError,
)
from tensorvfs.plugins.native.files import NativeReader, NativeWriter, as_region
from tensorvfs.plugins.native.handles import Handle
from tensorvfs.plugins.native.options import GUARANTEES, Session
from tensorvfs.plugins.native.tables import Tables

_Result = TypeVar("_Result")


class NativeFilesystem(Filesystem):
    """A path is what follows ``scheme://``. The plugin translates it anew for each call.

    TensorFlow checks little for a plugin, and real ones check little themselves. So this looks
    first wherever a lax plugin would lose data or hide an error.
    """

    def __init__(self, tables: Tables, start: Callable[[], Handle], options: Options) -> None:
        super().__init__(options)
        self._tables = tables
        self._start = start

    def init(self) -> None:
        self._session = Session(self._tables, self._start, self.options)
        self._take_declarations()

    def cleanup(self) -> None:
        self._session.close()

    def implements(self, operation: str) -> bool:
        is_null = operation in abi.FILESYSTEM_TABLE and operation not in self._session.slots
        return not is_null and super().implements(operation)

    def flush_caches(self) -> None:
        if "flush_caches" in self._session.slots:
            self._session.handle().call("flush_caches")

    # Names

    def translate_name(self, uri: str) -> str:
        return self._session.naming.translate_name(uri)

    def format_uri(self, scheme: str, path: str) -> str:
        return self._session.naming.format_uri(scheme, path)

    def is_root(self, path: str) -> bool:
        return self._session.naming.is_root(path)

    def canonical_path(self, path: str) -> str:
        drops_host = "translate_name" not in self._session.slots
        return os.fsdecode(self._session.translate(path)) if drops_host else path

    # Looking

    def stat(self, path: str) -> FileStatistics:
        if "stat" not in self._session.slots:
            is_directory = bool(self._session.call("is_directory", path))
            length = 0 if is_directory else self._session.call("get_file_size", path)
            return FileStatistics(length=length, mtime_nsec=0, is_directory=is_directory)
        found = abi.FileStatistics()
        self._session.call("stat", path, ctypes.addressof(found))
        return FileStatistics(
            length=0 if found.is_directory else found.length,
            mtime_nsec=found.mtime_nsec,
            is_directory=found.is_directory,
        )

    def path_exists(self, path: str) -> bool:
        if "path_exists" not in self._session.slots:
            return super().path_exists(path)
        try:
            self._session.call("path_exists", path)
        except NotFoundError:
            return False
        return True

    def get_children(self, path: str) -> list[str]:
        array = ctypes.c_void_p()
        count = self._session.call("get_children", path, ctypes.addressof(array))
        if count < 0:
            raise InternalError("the plugin's listing failed, and it did not say why")
        entries = self._tables.allocator.take_texts(array.value, count)
        # Stores end a directory's name in a slash, and some list the directory itself.
        names = dict.fromkeys(entry.rstrip("/") for entry in entries)
        if children := [name for name in names if name not in ("", ".", "..")]:
            return children
        with suppress(UnimplementedError):
            trees.require_directory(self, path)
        return []

    # Files

    def new_random_access_file(self, path: str) -> RandomAccessFile:
        return self._reader(path, self._require_file(path))

    def open_listed_file(self, path: str, statistics: FileStatistics) -> RandomAccessFile:
        return self._reader(path, _of_file(statistics))

    def new_read_only_memory_region_from_file(self, path: str) -> ReadOnlyMemoryRegion:
        operation = "new_read_only_memory_region_from_file"
        if operation not in self._session.slots:
            return super().new_read_only_memory_region_from_file(path)
        self._require_file(path)
        return as_region(self._session.open(operation, path, self._tables.region))

    def new_writable_file(self, path: str) -> WritableFile:
        return self._writer("new_writable_file", path, keeps_content=False)

    def new_appendable_file(self, path: str) -> WritableFile:
        return self._writer("new_appendable_file", path, keeps_content=True)

    def copy_file(self, source: str, target: str) -> None:
        self._carry("copy_file", source, target, super().copy_file)

    def rename_file(self, source: str, target: str) -> None:
        is_namesake = source != target and paths.split(source)[1] == paths.split(target)[1]
        if is_namesake and may_overwrite_itself(self, source, self, target):
            raise InvalidArgumentError("the target has its time and bytes, and may be a link to it")
        # A store's rename is a copy and a delete, and tensorflow-io's takes the name as a prefix.
        is_real = self.guarantees.atomic_rename or self.guarantees.real_directories
        if not is_real and {"copy_file", "delete_file"} <= self._session.slots:
            return super().rename_file(source, target)
        self._carry("rename_file", source, target, super().rename_file)

    def delete_file(self, path: str) -> None:
        if not self.guarantees.real_directories:  # Where there are, stat may miss a dead link.
            self._require_file(path)
        self._session.call("delete_file", path)

    # Directories

    def create_dir(self, path: str) -> None:
        self._with_parents(path, partial(self._session.call, "create_dir", path))

    def recursively_create_dir(self, path: str) -> None:
        if "recursively_create_dir" not in self._session.slots:
            return super().recursively_create_dir(path)
        self._session.call("recursively_create_dir", path)

    def delete_dir(self, path: str) -> None:
        self._session.call("delete_dir", path)

    def delete_recursively(self, path: str) -> None:
        if "delete_recursively" not in self._session.slots:
            return trees.delete_tree(_Unlinking(self, self._session), path)
        files, directories = ctypes.c_uint64(), ctypes.c_uint64()
        try:
            self._session.call(
                "delete_recursively", path, ctypes.byref(files), ctypes.byref(directories)
            )
        except OpError as error:
            error.undeleted_files, error.undeleted_dirs = files.value, directories.value
            raise

    # Configuration

    def get_filesystem_configuration(self) -> list[OptionValue]:
        listed = {each.name: each for each in self._session.listed_options()}
        return [
            replace(each, value=now._shown(now.default)) if (now := listed.get(each.name)) else each
            for each in super().get_filesystem_configuration()
        ]

    def get_filesystem_configuration_option(self, key: str) -> OptionValue:
        named = [each for each in self.get_filesystem_configuration() if each.name == key]
        return named[0] if named else super().get_filesystem_configuration_option(key)

    def set_filesystem_configuration(self, values: Mapping[str, Any]) -> None:
        for name in values:
            super().get_filesystem_configuration_option(name)
        options = self.options.updated(values)
        self._session.configure(options)
        self.options = options
        self._take_declarations()

    def _take_declarations(self) -> None:
        options = self.options
        self.guarantees = Guarantees(**{name: options[name] for name in GUARANTEES})
        self.read_hints = ReadHints(
            piece_size=options["read_size"], parallelism=options["parallelism"]
        )

    # Looking first

    def _require_file(self, path: str) -> FileStatistics | None:
        """Raise unless the path is a file. Give None if the plugin has no way to tell."""
        with suppress(UnimplementedError):
            return _of_file(self.stat(path))
        return None

    def _old_length(self, path: str) -> int:
        """Refuse a directory. A plugin that may write but not look is left to decide."""
        with suppress(NotFoundError, PermissionError):
            if found := self._require_file(path):
                return found.length
        return 0

    def _reader(self, path: str, statistics: FileStatistics | None) -> RandomAccessFile:
        open_file = partial(self._session.open, "new_random_access_file", path, self._tables.reader)
        return NativeReader(open_file, statistics)

    def _writer(self, operation: str, path: str, *, keeps_content: bool) -> WritableFile:
        length = self._old_length(path) if operation in self._session.slots else 0
        create = partial(self._session.open, operation, path, self._tables.writer)
        return NativeWriter(
            self._with_parents(path, create),
            length if keeps_content else 0,
            may_flush=not self.guarantees.atomic_put,  # On a store, a flush may publish.
        )

    def _carry(
        self, operation: str, source: str, target: str, default: Callable[[str, str], None]
    ) -> None:
        found = self._require_file(source)
        if self._session.translate(source) == self._session.translate(target):
            return
        # tensorflow-io's S3 takes an empty source for a directory.
        is_suspect = operation == "copy_file" and found is not None and not found.length
        if operation not in self._session.slots or is_suspect:
            return default(source, target)
        self._old_length(target)
        carry = partial(self._session.call, operation, source, self._session.translate(target))
        self._with_parents(target, carry)

    def _with_parents(self, path: str, create: Callable[[], _Result]) -> _Result:
        """Without ``real_directories`` callers make no parents, which the plugin may need."""
        try:
            return create()
        except NotFoundError:
            parent = paths.split(path)[0]
            needs_none = self.guarantees.real_directories or self.is_root(parent)
            if needs_none or "create_dir" not in self._session.slots:
                raise
        self.recursively_create_dir(parent)
        return create()


class _Unlinking(FilesystemWrapper):
    """For deleting a tree. Only ``delete_file`` can tell a link from the directory it leads to."""

    def __init__(self, inner: Filesystem, session: Session) -> None:
        super().__init__(inner)
        self._session = session

    def scan(
        self, path: str, *, prefix: str = "", recursive: bool = False
    ) -> Iterator[tuple[str, FileStatistics]]:
        with suppress(OpError):
            self._session.call("delete_file", path)
        return super().scan(path, prefix=prefix, recursive=recursive)


def _of_file(statistics: FileStatistics) -> FileStatistics:
    if statistics.is_directory:
        raise IsADirectory("it is a directory")
    return statistics
