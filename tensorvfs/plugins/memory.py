"""A filesystem in this process's memory, which behaves like the local disk."""

from __future__ import annotations

import errno
import itertools
import time
from collections.abc import Callable, Mapping
from typing import Any

from tensorvfs.base.forks import ForkSafeLock
from tensorvfs.filesystem_api import (
    FileStatistics,
    Filesystem,
    Guarantees,
    RandomAccessFile,
    ReadHints,
    Transaction,
    WritableFile,
    paths,
    trees,
)
from tensorvfs.filesystem_api.errors import (
    AbortedError,
    AlreadyExistsError,
    FailedPreconditionError,
    IsADirectory,
    NotADirectory,
    NotFoundError,
    OpError,
)
from tensorvfs.filesystem_api.files import Bytes

_versions = itertools.count(1)


class _File:
    def __init__(self) -> None:
        self.content = bytearray()
        self.touch()

    def touch(self) -> None:
        self.mtime_nsec = time.time_ns()
        self.version = f"{self.mtime_nsec}-{next(_versions)}"  # A disk cache outlives the count.

    def stat(self) -> FileStatistics:
        return FileStatistics(
            length=len(self.content),
            mtime_nsec=self.mtime_nsec,
            is_directory=False,
            version=self.version,
        )


class _Directory:
    def __init__(self) -> None:
        self.children: dict[str, _File | _Directory] = {}
        self.mtime_nsec = time.time_ns()

    def set(self, name: str, node: _File | _Directory | None) -> None:
        if node is None:
            self.children.pop(name, None)  # The root has no name, and stays.
        else:
            self.children[name] = node
        self.mtime_nsec = time.time_ns()

    def stat(self) -> FileStatistics:
        return FileStatistics(length=0, mtime_nsec=self.mtime_nsec, is_directory=True)


class _Reader(RandomAccessFile):
    def __init__(self, file: _File, lock: ForkSafeLock) -> None:
        self._file, self._lock = file, lock

    def read_into(self, offset: int, buffer: memoryview) -> int:
        # The lock keeps an append from resizing the content while it is viewed.
        with self._lock, memoryview(self._file.content) as content:
            count = max(0, min(len(buffer), len(content) - offset))
            buffer[:count] = content[offset : offset + count]
            return count

    def stat(self) -> FileStatistics:
        return self._file.stat()


class _Writer(WritableFile):
    def __init__(
        self, file: _File, lock: ForkSafeLock, publish: Callable[[], None] | None = None
    ) -> None:
        self._file, self._lock, self._publish = file, lock, publish

    def append(self, data: Bytes) -> None:
        with self._lock:
            self._file.content += data
            self._file.touch()

    def tell(self) -> int:
        return len(self._file.content)

    def close(self) -> None:
        publish, self._publish = self._publish, None
        if publish:
            publish()
            self.published = self._file.stat()

    def abort(self) -> None:
        self._publish = None


class MemoryFilesystem(Filesystem):
    """``memory://``: one tree for the process. A forked child gets its own copy."""

    guarantees = Guarantees(
        atomic_rename=True,
        real_directories=True,
        conditional_writes=True,
        pinned_reads=True,
        atomic_transactions=True,
    )
    read_hints = ReadHints(piece_size=512 << 10, max_gap=4 << 10, parallelism=1)

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        self._root = _Directory()
        self._lock = ForkSafeLock()
        self._undo: list[tuple[_Directory, str, _File | _Directory | None]] | None = None
        """While a transaction ends: what each name that it changed held before."""

    def translate_name(self, uri: str) -> str:
        return paths.clean("/" + paths.split_uri(uri)[1]).lstrip("/")

    def stat(self, path: str) -> FileStatistics:
        with self._lock:
            return self._find(path).stat()

    def get_children(self, path: str) -> list[str]:
        with self._lock:
            return sorted(self._directory(path).children)

    def new_random_access_file(self, path: str) -> RandomAccessFile:
        with self._lock:
            return _Reader(self._file(path), self._lock)

    def new_writable_file(self, path: str) -> WritableFile:
        file = _File()
        self._put(path, file)
        return _Writer(file, self._lock)

    def new_appendable_file(self, path: str) -> WritableFile:
        with self._lock:
            if not self.path_exists(path):
                return self.new_writable_file(path)
            return _Writer(self._file(path), self._lock)

    def new_atomic_file(
        self, path: str, *, if_absent: bool = False, if_version: str | None = None
    ) -> WritableFile:
        file = _File()

        def check() -> None:
            if if_absent and self.path_exists(path):
                raise AlreadyExistsError("the file exists")
            old = self._replaceable(path)
            if if_version is not None and (old is None or old.version != if_version):
                raise AbortedError("the file has changed since that version")

        def publish() -> None:
            with self._lock:
                check()
                self._put(path, file)

        with self._lock:
            check()
        return _Writer(file, self._lock, publish)

    def link_file(self, source: str, target: str) -> None:
        with self._lock:
            super().link_file(source, target)

    def rename_file(self, source: str, target: str) -> None:
        with self._lock:
            self._put(target, self._file(source))
            if source != target:
                self._set(source, None)

    def rename_file_if(self, source: str, target: str, *, version: str | None) -> None:
        with self._lock:
            super().rename_file_if(source, target, version=version)

    def rename_dir(self, source: str, target: str) -> None:
        with self._lock:
            if trees.check_directory_move(self, source, target):
                self._set(target, self._directory(source))
                self._set(source, None)

    def delete_file(self, path: str) -> None:
        with self._lock:
            self._file(path)
            self._set(path, None)

    def delete_unchanged_files(self, listed: Mapping[str, FileStatistics]) -> dict[str, OpError]:
        with self._lock:
            return super().delete_unchanged_files(listed)

    def renew_version(self, path: str, version: str) -> None:
        with self._lock:
            super().renew_version(path, version)
            self._file(path).touch()

    def create_dir(self, path: str) -> None:
        with self._lock:
            if self.path_exists(path):
                raise AlreadyExistsError("the path exists")
            self._set(path, _Directory())

    def delete_dir(self, path: str) -> None:
        with self._lock:
            if self._directory(path).children:
                raise FailedPreconditionError("the directory is not empty", errno=errno.ENOTEMPTY)
            self._set(path, None)

    def end_transaction(self, token: Transaction) -> None:
        with self._lock:
            self._undo = []
            try:
                super().end_transaction(token)
            except BaseException as error:
                for directory, name, node in reversed(self._undo):
                    directory.set(name, node)
                if isinstance(error, OpError) and error.published:
                    error.published = ()
                    error.message += ", all of it undone"
                raise
            finally:
                self._undo = None

    def _find(self, path: str) -> _File | _Directory:
        node: _File | _Directory = self._root
        for name in filter(None, path.split("/")):
            if not isinstance(node, _Directory):
                raise NotADirectory("the path runs through a file")
            if name not in node.children:
                raise NotFoundError("no such file or directory")
            node = node.children[name]
        return node

    def _directory(self, path: str) -> _Directory:
        node = self._find(path)
        if not isinstance(node, _Directory):
            raise NotADirectory("not a directory")
        return node

    def _file(self, path: str) -> _File:
        node = self._find(path)
        if not isinstance(node, _File):
            raise IsADirectory("it is a directory")
        return node

    def _replaceable(self, path: str) -> _File | None:
        """Return the file that a write would replace, raising if none may be written here."""
        self._directory(paths.split(path)[0])
        return self._file(path) if self.path_exists(path) else None

    def _put(self, path: str, file: _File) -> None:
        with self._lock:
            self._replaceable(path)
            self._set(path, file)

    def _set(self, path: str, node: _File | _Directory | None) -> None:
        parent, name = paths.split(path)
        directory = self._directory(parent)
        if self._undo is not None:
            self._undo.append((directory, name, directory.children.get(name)))
        directory.set(name, node)
