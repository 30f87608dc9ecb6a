"""The filesystem table over any ``Store``."""

from __future__ import annotations

import errno
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, ClassVar

from tensorvfs.base.checksums import CRCS
from tensorvfs.base.threads import map_all, run_all
from tensorvfs.filesystem_api import (
    CopyDetails,
    FileStatistics,
    Filesystem,
    FileVersion,
    Guarantees,
    Options,
    RandomAccessFile,
    ReadHints,
    UnfinishedWrite,
    WritableFile,
    globbing,
    paths,
)
from tensorvfs.filesystem_api.declarations import DIRECTORY
from tensorvfs.filesystem_api.errors import (
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
    IsADirectory,
    NotADirectory,
    NotFoundError,
    OpError,
    PermissionDeniedError,
)
from tensorvfs.filesystem_api.trees import check_directory_move
from tensorvfs.plugins.object_store import directories, trees
from tensorvfs.plugins.object_store.attributes import Attributes
from tensorvfs.plugins.object_store.reader import ObjectReader
from tensorvfs.plugins.object_store.session import StoreSession
from tensorvfs.plugins.object_store.store import Condition, Key, Store, no_such_version
from tensorvfs.plugins.object_store.writer import (
    AtomicObjectWriter,
    CopyWriter,
    ObjectWriter,
    discard_copy,
)

_LONGEST_SIGNATURE = 7 * 86_400


class ObjectStoreFilesystem(Filesystem):
    """Paths are ``bucket/key``, as typed; the empty path lists the buckets.

    A file and a directory may share a name. The name then stands for the file wherever a file
    will do, and always for the directory when it ends in ``/``. Buckets are never created or
    deleted.
    """

    guarantees = Guarantees(
        atomic_put=True, conditional_writes=True, pinned_reads=True, ordered_scans=True
    )
    limits_bandwidth = True
    store_class: ClassVar[type[Store]]

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        self._start(self.options)

    def _start(self, options: Options) -> None:
        self._session = StoreSession(options, self.store_class)
        self.options = options
        size = options["read_size"]
        # A request's delay is worth about a megabyte on one connection.
        self.read_hints = ReadHints(
            piece_size=size, max_gap=min(1 << 20, size), parallelism=options["parallelism"]
        )

    def set_filesystem_configuration(self, values: Mapping[str, Any]) -> None:
        for name in values:
            self.get_filesystem_configuration_option(name)
        old = self._session
        self._start(self.options.updated(values))
        old.store.client.close()

    def cleanup(self) -> None:
        self._session.store.client.close()

    def flush_caches(self) -> None:
        self._session.statistics.clear()
        self._session.blocks.clear()
        self._session.guard.forget()

    # Names

    def translate_name(self, uri: str) -> str:
        return paths.split_uri(uri)[1]

    def canonical_path(self, path: str) -> str:
        return path if path.endswith("//") else path.removesuffix("/")

    def is_root(self, path: str) -> bool:
        return not path.partition("/")[2]

    # Looking

    def stat(self, path: str) -> FileStatistics:
        if not path:
            return DIRECTORY
        if statistics := directories.describe(self._session, Key.of(path)):
            return statistics
        raise NotFoundError("no such file or directory")

    def get_attributes(self, path: str) -> dict[str, Any]:
        key = Key.of(path)
        if key.can_be_file and (described := self._session.store.describe(key)):
            return described[1].shown()
        return super().get_attributes(path)

    def get_checksums(self, path: str, statistics: FileStatistics) -> Mapping[str, str]:
        return {} if statistics.is_directory else self._checksums(Key.of(path), statistics)

    def _checksums(self, key: Key, statistics: FileStatistics) -> Mapping[str, str]:
        if not CRCS.isdisjoint(statistics.checksums):
            return statistics.checksums
        return self._session.store.checksums(key, statistics)

    def paths_exist(self, paths: Iterable[str]) -> list[bool]:
        return map_all(self.path_exists, paths, self._session.parallelism)

    def get_children(self, path: str) -> list[str]:
        return sorted({name for name, _ in self.scan(path)})

    def scan(
        self, path: str, *, prefix: str = "", recursive: bool = False
    ) -> Iterator[tuple[str, FileStatistics]]:
        store = self._session.store
        if not path:
            for bucket in store.buckets():
                if bucket.startswith(prefix):
                    yield bucket, DIRECTORY
                    for name, statistics in self.scan(bucket, recursive=True) if recursive else ():
                        yield f"{bucket}/{name}", statistics
            return
        key = Key.of(path)
        is_found, is_plain = not key.name, bool(prefix)
        plain_prefixes = self._session.guard.plain_prefixes
        epoch = plain_prefixes.epoch
        for name, statistics in directories.entries(store, key, prefix, recursive=recursive):
            is_found, is_plain = True, is_plain and not statistics.is_directory
            if name:
                yield name, statistics
        if is_plain:
            plain_prefixes.put(key.as_directory, key.as_directory.name + prefix, epoch)
        if not (is_found or prefix):
            raise directories.refusal(self._session, key)
        # A policy that allows ``team/*`` denies a look at ``team``, and a first save comes here.
        if not (is_found or store.has_directory(key)):
            raise NotFoundError("no such directory")

    def get_matching_paths(self, pattern: str) -> list[str]:
        view = directories.GlobView(self, self._session.store)
        matches = globbing.matching_paths(view, pattern)
        if view.missing_bucket and not matches:
            raise view.missing_bucket
        return matches

    # Reading

    def new_random_access_file(self, path: str) -> RandomAccessFile:
        key, cache = Key.of(path), self._session.statistics
        if cached := cache.get(key):
            return ObjectReader(self._session, key, cached)
        epoch = cache.epoch
        reader = self._open(key)
        if reader is None:
            raise self._not_a_file(key)
        cache.put(key, reader.stat(), epoch)
        return reader

    def open_listed_file(self, path: str, statistics: FileStatistics) -> RandomAccessFile:
        if statistics.is_directory or statistics.version is None:
            return self.new_random_access_file(path)
        return ObjectReader(self._session, Key.of(path), statistics)

    def presign(self, path: str, seconds: int) -> str:
        if not 0 < seconds <= _LONGEST_SIGNATURE:
            raise InvalidArgumentError("a presigned URL lasts from 1 second to 7 days")
        key = Key.of(path)
        self._file(key)  # That also finds the region which S3 must be signed for.
        return self._session.store.client.presign(key, seconds)

    def _open(self, key: Key) -> ObjectReader | None:
        found = self._session.store.open(key) if key.can_be_file else None
        return ObjectReader(self._session, key, *found) if found else None

    def _file(self, key: Key) -> FileStatistics:
        """Describe a file as it is now, whatever is cached."""
        if key.can_be_file and (statistics := self._session.store.head(key)):
            return statistics
        raise self._not_a_file(key)

    def _described_file(self, key: Key) -> tuple[FileStatistics, Attributes]:
        if key.can_be_file and (described := self._session.store.describe(key)):
            return described
        raise self._not_a_file(key)

    def _not_a_file(self, key: Key) -> OpError:
        with suppress(PermissionDeniedError):  # That there is no such file is known by now.
            if self._session.store.has_directory(key):
                return IsADirectory("it is a directory, not a file")
        return NotFoundError("no such file or directory")

    # Writing

    def new_writable_file(self, path: str) -> WritableFile:
        return ObjectWriter(self._session, self._writable(path))

    def new_appendable_file(self, path: str) -> WritableFile:
        key = Key.of(path)
        existing = self._open(key)
        writer = ObjectWriter(self._session, key if existing else self._writable(path))
        writer.extend(existing)
        return writer

    def new_atomic_file(
        self, path: str, *, if_absent: bool = False, if_version: str | None = None
    ) -> WritableFile:
        key = self._creatable(path, if_absent)
        return AtomicObjectWriter(self._session, key, Condition(if_absent, if_version))

    def start_copy(self, path: str, details: CopyDetails) -> WritableFile:
        key = self._creatable(path, details.if_absent)
        return CopyWriter(self._session, key, details)

    def discard_copy(self, path: str, token: str) -> None:
        discard_copy(self._session.store, Key.of(path), token)

    def _creatable(self, path: str, if_absent: bool) -> Key:
        try:
            return self._writable(path)
        except IsADirectory:
            if if_absent and self.path_exists(path):
                raise AlreadyExistsError("the path exists, as a directory") from None
            raise

    def _writable(self, path: str) -> Key:
        """Return the key for a new file, refusing to hide a directory behind it."""
        key, store = _file_key(path), self._session.store
        if self._session.guard.is_directory(key) and not store.head(key):
            raise IsADirectory("it is a directory, not a file")
        return key

    def copy_file(self, source: str, target: str) -> None:
        key = Key.of(source)
        described = self._described_file(key)
        if not self._is_one_file(source, target):
            self._session.copy(key, *described, self._writable(target))

    def link_file(self, source: str, target: str) -> None:
        key = Key.of(source)
        described = self._described_file(key)
        self._session.copy(key, *described, self._creatable(target, True), if_absent=True)

    def rename_file(self, source: str, target: str) -> None:
        key, store = Key.of(source), self._session.store
        described = self._described_file(key)
        if self._is_one_file(source, target):
            return
        moved = self._writable(target)
        is_new = not store.head(moved)
        self._session.copy(key, *described, moved)
        with self._session.changing(key, moved):
            try:
                self._session.delete_version(key, described[0])
            except OpError:
                # The failed delete may have gone through, and then the copy is all that is left.
                with suppress(OpError):
                    if is_new and store.head(key):
                        store.delete(moved)
                raise

    def _is_one_file(self, source: str, target: str) -> bool:
        is_same = self.canonical_path(source) == self.canonical_path(target)
        return is_same and not target.endswith("/")

    def delete_file(self, path: str) -> None:
        key = Key.of(path)
        with self._session.changing(key):
            self._file(key)
            self._session.store.delete(key)

    def delete_files(self, paths: Iterable[str]) -> dict[str, OpError]:
        keys, failures = [], dict[str, OpError]()
        for path in paths:
            try:
                keys.append(_file_key(path))
            except OpError as error:
                failures[path] = error
        deleted = trees.delete_keys(self._session, keys)
        return failures | {str(key): error for key, error in deleted.items()}

    def delete_unchanged_files(self, listed: Mapping[str, FileStatistics]) -> dict[str, OpError]:
        failures = {}

        def delete(path: str) -> None:
            try:
                self._session.delete_version(_file_key(path), listed[path])
            except OpError as error:
                failures[path] = error

        run_all(delete, listed, self._session.parallelism)
        return failures

    def renew_version(self, path: str, version: str) -> None:
        key, store = Key.of(path), self._session.store
        described = store.describe(key)
        if not described or described[0].version != version:
            raise Condition(version=version).failure()
        if not self.guarantees.recurring_versions:
            with self._session.changing(key):
                store.renew(key, described[0], Condition(version=version, attributes=described[1]))

    def list_unfinished_writes(self, path: str) -> list[UnfinishedWrite]:
        uploads = self._session.store.open_uploads(Key.of(path).as_directory)
        try:
            return super().list_unfinished_writes(path) + uploads
        except NotFoundError:
            if not uploads:
                raise
            return uploads  # An upload alone does not make its directory exist.

    def discard_unfinished_write(self, write: UnfinishedWrite) -> None:
        if write.upload_id is None:
            self.delete_file(write.path)
        else:
            self._session.store.abort_upload(Key.of(write.path), write.upload_id)

    # Earlier versions

    def scan_versions(
        self, path: str, *, prefix: str = "", recursive: bool = False
    ) -> Iterator[tuple[str, list[FileVersion]]]:
        return directories.histories(self._session.store, Key.of(path), prefix, recursive=recursive)

    def open_version(self, path: str, version_id: str) -> RandomAccessFile:
        key, statistics, _ = self._described_version(path, version_id)
        checksums = self._checksums(key, statistics)  # No one can ask for them by the path.
        return ObjectReader(self._session, key, replace(statistics, checksums=checksums))

    def copy_version(
        self, source: str, version_id: str, target: str, *, if_absent: bool = False
    ) -> None:
        described = self._described_version(source, version_id)
        self._session.copy(*described, self._creatable(target, if_absent), if_absent=if_absent)

    def _described_version(
        self, path: str, version_id: str
    ) -> tuple[Key, FileStatistics, Attributes]:
        key = Key.of(path)._replace(version_id=version_id)
        if key.can_be_file and version_id and (described := self._session.store.describe(key)):
            return key, *described
        raise no_such_version(key)

    # Directories

    def create_dir(self, path: str) -> None:
        key = Key.of(path)
        if self._stat_in_bucket(key):
            raise AlreadyExistsError("the path exists")
        self._session.mark(key.as_directory)

    def recursively_create_dir(self, path: str) -> None:
        key, missing = Key.of(path), []
        found = self._stat_in_bucket(key)
        with suppress(PermissionDeniedError):  # What lies above our part of a bucket is not ours.
            while not found and key.name:
                missing.append(key)
                key = key.parent
                found = self._stat_in_bucket(key) if key.name else None
        if found and not found.is_directory:
            raise NotADirectory(f"{str(key).removesuffix('/')} is a file, not a directory")
        run_all(
            self._session.mark, (each.as_directory for each in missing), self._session.parallelism
        )

    def _stat_in_bucket(self, key: Key) -> FileStatistics | None:
        """Describe what has this name. Only a missing bucket raises, as none is ever created."""
        if self._session.store.has_directory(key):
            return DIRECTORY
        return directories.file_named(self._session, key)

    def delete_dir(self, path: str) -> None:
        key = Key.of(path)
        listing = directories.entries(self._session.store, key, "", recursive=False)
        names = dict(islice(listing, 2))
        if any(names):
            raise FailedPreconditionError("the directory is not empty", errno=errno.ENOTEMPTY)
        if not key.name:
            raise FailedPreconditionError("it is a bucket, and tensorvfs never deletes one")
        if not names:
            raise directories.refusal(self._session, key)
        if length := names[""].length:
            raise FailedPreconditionError(
                f"its marker holds {length} bytes, so only a recursive delete removes it",
                errno=errno.ENOTEMPTY,
            )
        self._session.store.delete(key.as_directory)

    def delete_recursively(self, path: str) -> None:
        trees.delete_tree(self._session, Key.of(path))

    def rename_dir(self, source: str, target: str) -> None:
        if self.is_root(source):
            raise InvalidArgumentError("a bucket cannot be moved; move what is in it")
        keys = Key.of(source).as_directory, Key.of(target).as_directory
        if not self._session.store.has_directory(keys[0]):
            raise directories.refusal(self._session, Key.of(source))
        if not target.endswith("/") and directories.file_named(self._session, keys[1]):
            raise NotADirectory(f"{target} is a file, not a directory")
        names = (str(Key.of(self.canonical_path(path)).as_directory) for path in (source, target))
        if check_directory_move(self, *names):
            trees.move_tree(self._session, *keys)


def _file_key(path: str) -> Key:
    if not (key := Key.of(path)).can_be_file:
        raise IsADirectory("a bucket, or a name that ends in '/', is a directory")
    return key
