"""The filesystem table: every operation, with its default written once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

from tensorvfs.base.buffers import allocate
from tensorvfs.filesystem_api import globbing, paths, progress, trees
from tensorvfs.filesystem_api.atomic import (
    PutFile,
    RenamedFile,
    create_file,
    delete_twin,
    may_overwrite_itself,
    require_version,
)
from tensorvfs.filesystem_api.declarations import (
    CopyDetails,
    FileStatistics,
    FileVersion,
    Guarantees,
    ReadHints,
    UnfinishedWrite,
)
from tensorvfs.filesystem_api.errors import (
    TRANSLATED,
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
    IsADirectory,
    NotFoundError,
    OpError,
    OutOfRangeError,
    UnimplementedError,
    translate,
)
from tensorvfs.filesystem_api.files import RandomAccessFile, ReadOnlyMemoryRegion, WritableFile
from tensorvfs.filesystem_api.options import Option, Options, OptionValue, describe_unknown
from tensorvfs.filesystem_api.splitting import read_in_parallel
from tensorvfs.filesystem_api.transactions import Transaction, TransactionTable
from tensorvfs.filesystem_api.versions import is_same_version

CONTRACT_VERSION = 1
"""The newest contract that this host serves. Tables only grow, so older plugins keep working."""

REQUIRED_OPERATIONS = ("stat", "get_children", "new_random_access_file")


class Filesystem:
    """Subclass this to write a plugin.

    ``stat``, ``get_children`` and ``new_random_access_file`` make a read-only one. All operations
    are thread-safe and take paths as ``translate_name`` gave them. Only ``get_matching_paths``
    reads patterns. Report failures with ``tensorvfs.errors`` or with built-in ``OSError`` kinds.

    These errors hold for every operation, unless it says otherwise:

    - ``NotFoundError`` for a missing path, and for a missing parent of one that is to be made.
    - ``FailedPreconditionError`` for a directory where a file is needed, or the other way round;
      and, with real directories, for a path that runs through a file.
    """

    contract_version: ClassVar[int] = 1
    declared_options: ClassVar[Sequence[Option]] = ()
    guarantees: Guarantees = Guarantees()
    read_hints: ReadHints = ReadHints()
    options: Options = Options()
    limits_bandwidth: ClassVar[bool] = False
    """It calls ``bandwidth.pace`` for its own traffic, so the host need not slow its files."""

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        if not isinstance(options, Options):
            options = Options(self.declared_options).updated(options or {})
        self.options = options

    def init(self) -> None:
        """Acquire resources. The loader calls this once, before any other operation."""

    def cleanup(self) -> None:
        """Release resources. The loader calls this once, and never in a forked child.

        That is at exit, when the scheme is unregistered, or when other options have retired this
        instance and its files are closed.
        """

    def implements(self, operation: str) -> bool:
        """Tell whether the plugin has its own version of an operation."""
        return getattr(type(self), operation) is not getattr(Filesystem, operation)

    # Names

    def translate_name(self, uri: str) -> str:
        """Turn a URI into the path that the other operations take."""
        return paths.clean(paths.split_uri(uri)[1])

    def format_uri(self, scheme: str, path: str) -> str:
        """Turn a path back into a URI."""
        return f"{scheme}://{path}" if scheme else path

    def canonical_path(self, path: str) -> str:
        """Return the one name of all paths that lead to the same place, through links too."""
        return path

    def is_root(self, path: str) -> bool:
        """Tell whether the path is the top of a store, such as ``/`` or a bucket."""
        return not path.strip("/")

    # Looking

    def stat(self, path: str) -> FileStatistics:
        """Describe a file or directory."""
        raise self._unimplemented("describing files")

    def get_children(self, path: str) -> list[str]:
        """Return the bare names in a directory."""
        raise self._unimplemented("listing")

    def path_exists(self, path: str) -> bool:
        """Tell whether the path exists. A denied or failed request raises."""
        try:
            self.stat(path)
        except FileNotFoundError:
            return False
        return True

    def paths_exist(self, paths: Iterable[str]) -> list[bool]:
        """Return an answer for each path."""
        return [self.path_exists(path) for path in paths]

    def is_directory(self, path: str) -> bool:
        """Tell a directory from a file."""
        return self.stat(path).is_directory

    def get_file_size(self, path: str) -> int:
        """Return a file's length."""
        statistics = self.stat(path)
        if statistics.is_directory:
            raise IsADirectory(f"{path} is a directory, not a file")
        return statistics.length

    def scan(
        self, path: str, *, prefix: str = "", recursive: bool = False
    ) -> Iterator[tuple[str, FileStatistics]]:
        """List a directory with statistics, in any order.

        Names are relative to ``path`` and start with ``prefix``, which has no ``/``. A recursive
        scan gives each directory before its content and does not enter links.
        """
        if recursive:
            yield from trees.scan_tree(self, path, prefix)
            return
        for name in self.get_children(path):
            if name.startswith(prefix):
                try:
                    statistics = self.stat(paths.join(path, name))
                except FileNotFoundError:
                    continue  # Deleted since the listing.
                yield name, statistics

    def get_matching_paths(self, pattern: str) -> list[str]:
        """Return the sorted paths that match a pattern; ``globbing`` describes the dialect."""
        return globbing.matching_paths(self, pattern)

    # Reading

    def new_random_access_file(self, path: str) -> RandomAccessFile:
        """Open a file for reading."""
        raise self._unimplemented("reading")

    def open_listed_file(self, path: str, statistics: FileStatistics) -> RandomAccessFile:
        """Open a file that ``stat`` or ``scan`` just described, which saves a store one request."""
        return self.new_random_access_file(path)

    def new_read_only_memory_region_from_file(self, path: str) -> ReadOnlyMemoryRegion:
        """Return a whole file as memory. ``InvalidArgumentError`` if it is empty."""
        length = self.get_file_size(path)
        if not length:
            raise InvalidArgumentError("an empty file has no memory region")
        with self.new_random_access_file(path) as file:
            content = allocate(length)
            if read_in_parallel(file.read_into, self.read_hints, 0, content) < length:
                raise OutOfRangeError(f"the file ends before its {length} bytes do")
        return ReadOnlyMemoryRegion(content)

    def presign(self, path: str, seconds: int) -> str:
        """Return a URL from which anyone can download a file, for so many seconds."""
        raise self._unimplemented("presigned URLs")

    # Writing

    def new_writable_file(self, path: str) -> WritableFile:
        """Create or truncate a file."""
        raise self._unimplemented("writing")

    def new_appendable_file(self, path: str) -> WritableFile:
        """Open a file at its end, creating it if missing."""
        raise self._unimplemented("appending")

    def new_atomic_file(
        self, path: str, *, if_absent: bool = False, if_version: str | None = None
    ) -> WritableFile:
        """Start a file that appears whole at its ``close``. Until then the old content stays.

        With ``if_absent``, raise ``AlreadyExistsError`` if the path exists. With ``if_version``,
        raise ``AbortedError`` unless the file still has that version. You may check these now, and
        you must check them at ``close``.
        """
        if if_absent or if_version is not None:
            raise self._unimplemented("conditional writes")
        if self.guarantees.atomic_put:
            return PutFile(self.new_writable_file(path))
        if not self.guarantees.atomic_rename:
            raise self._unimplemented("atomic writes")
        with suppress(FileNotFoundError):
            self.get_file_size(path)  # Refuses a directory before any byte is written.
        return RenamedFile(self, path)

    def start_copy(self, path: str, details: CopyDetails) -> WritableFile:
        """As ``new_atomic_file``, for a copy of a file from elsewhere.

        The caller appends from the position that ``tell`` gives. A plugin that resumes either
        starts past the bytes that it has checked, or at 0, and then sends only what is missing.
        """
        return create_file(self, path, if_absent=details.if_absent)

    def discard_copy(self, path: str, token: str) -> None:
        """Throw away the unfinished file of a token from ``start_copy``, if it is still there."""

    def copy_file(self, source: str, target: str) -> None:
        """Copy a file durably, replacing the target.

        On an error both are as before, if the filesystem can write atomically.
        """
        with self.new_random_access_file(source) as reader:
            if self.canonical_path(source) == self.canonical_path(target):
                return
            if may_overwrite_itself(self, source, self, target):
                return
            _copy_into(self, reader, target)

    def link_file(self, source: str, target: str) -> None:
        """Give a file's content a second name, durably: a hard link if possible, else a copy.

        ``AlreadyExistsError`` if the target exists; other errors as ``copy_file``. The two names
        may share their bytes, so this suits only files that are never changed in place.
        """
        if self.path_exists(target):
            raise AlreadyExistsError("the target exists")
        self.copy_file(source, target)

    def get_attributes(self, path: str) -> dict[str, Any]:
        """Return what is stored with a file besides its statistics, such as its type and tags.

        Each value is a text, or a table of texts.
        """
        self.stat(path)
        return {}

    def get_checksums(self, path: str, statistics: FileStatistics) -> Mapping[str, str]:
        """Return the stored checksums of the whole of a file's version, without reading it.

        They are in lower-case hex, under the names ``crc32c``, ``crc32``, ``crc64nvme``, ``md5``,
        ``sha1`` and ``sha256``. ``AbortedError`` if it has to ask, and that version is gone.
        """
        return statistics.checksums

    def set_mtime(self, path: str, mtime_nsec: int) -> None:
        """Change the time that ``stat`` gives for a file. The default leaves it as it is.

        A plugin that has this also gives ``ctime_nsec``, which no caller can set.
        """

    def rename_file(self, source: str, target: str) -> None:
        """Move a file, replacing the target."""
        self.get_file_size(source)
        if self.canonical_path(source) == self.canonical_path(target):
            return
        if not self.implements("delete_file"):
            raise self._unimplemented("renaming")
        target_existed = self.path_exists(target)
        if target_existed and may_overwrite_itself(self, source, self, target):
            return delete_twin(self, source, target)
        self.copy_file(source, target)
        try:
            self.delete_file(source)
        except TRANSLATED:
            # The failed delete may have gone through, and then the copy is all that is left.
            with suppress(*TRANSLATED):
                if not target_existed and self.path_exists(source):
                    self.delete_file(target)
            raise

    def rename_file_if(self, source: str, target: str, *, version: str | None) -> None:
        """Move a file onto that version of the target, or with None onto a free name.

        ``AbortedError`` or ``AlreadyExistsError`` otherwise. The default looks, and then renames.
        """
        require_version(self, target, version)
        self.rename_file(source, target)

    def delete_file(self, path: str) -> None:
        """Delete a file or a link."""
        raise self._unimplemented("deleting files")

    def delete_files(self, paths: Iterable[str]) -> dict[str, OpError]:
        """Delete many files, and return the failures by path. A missing file is not a failure."""
        failures = {}
        for path in paths:
            try:
                self.delete_file(path)
            except FileNotFoundError:
                pass
            except TRANSLATED as error:
                failures[path] = translate(error)
        return failures

    def delete_unchanged_files(self, listed: Mapping[str, FileStatistics]) -> dict[str, OpError]:
        """As ``delete_files``, but spare each file that is no longer the version described.

        The default looks, and then deletes.
        """
        unchanged, failures = [], {}
        for path, statistics in listed.items():
            try:
                if is_same_version(self.stat(path), statistics):
                    unchanged.append(path)
            except FileNotFoundError:
                pass
            except TRANSLATED as error:
                failures[path] = translate(error)
        return failures | self.delete_files(unchanged)

    def renew_version(self, path: str, version: str) -> None:
        """Give a file a new version in one step, so that a late delete of the old one spares it.

        ``AbortedError`` if it is no longer that version. The default leaves the version as it is.
        """
        require_version(self, path, version)

    def list_unfinished_writes(self, path: str) -> list[UnfinishedWrite]:
        """Return the staging files and open uploads directly in a directory."""
        return [
            UnfinishedWrite(
                path=paths.join(path, name), mtime_nsec=found.mtime_nsec, length=found.length
            )
            for name, found in self.scan(path, prefix=".tvfs-")
            if paths.is_staging(name)
        ]

    def discard_unfinished_write(self, write: UnfinishedWrite) -> None:
        """Throw away one of ``list_unfinished_writes``."""
        self.delete_file(write.path)

    # Earlier versions

    def scan_versions(
        self, path: str, *, prefix: str = "", recursive: bool = False
    ) -> Iterator[tuple[str, list[FileVersion]]]:
        """List the files that a directory has or had, each once, with its history, newest first.

        Names are as in ``scan``, in any order. Unless the scan is recursive, each directory that
        has any history is listed too, with none of its own. A missing directory lists nothing.
        """
        raise self._unimplemented("earlier versions of files")

    def open_version(self, path: str, version_id: str) -> RandomAccessFile:
        """Open a version from a file's history. ``NotFoundError`` if it has no such version."""
        raise self._unimplemented("earlier versions of files")

    def copy_version(
        self, source: str, version_id: str, target: str, *, if_absent: bool = False
    ) -> None:
        """As ``copy_file``, from a version of the source. The target may be the source itself.

        With ``if_absent``, ``AlreadyExistsError`` if the target exists.
        """
        with self.open_version(source, version_id) as reader:
            _copy_into(self, reader, target, if_absent)

    # Directories

    def create_dir(self, path: str) -> None:
        """Create one directory. ``AlreadyExistsError`` if the path exists."""
        raise self._unimplemented("creating folders")

    def recursively_create_dir(self, path: str) -> None:
        """Create a directory and its parents; fine if it exists."""
        trees.create_dirs(self, path)

    def delete_dir(self, path: str) -> None:
        """Delete an empty directory. ``FailedPreconditionError`` if it is not empty."""
        raise self._unimplemented("deleting folders")

    def delete_recursively(self, path: str) -> None:
        """Delete a file or a tree, never following links.

        An error carries ``undeleted_files`` and ``undeleted_dirs``: 0 and 1 if nothing started.
        """
        trees.delete_tree(self, path)

    def rename_dir(self, source: str, target: str) -> None:
        """Move a directory onto a free name or an empty directory.

        ``FailedPreconditionError`` onto anything else, and ``InvalidArgumentError`` into itself.
        """
        trees.move_tree(self, source, target)

    def flush_caches(self) -> None:
        """Forget everything cached."""

    # Transactions

    def start_transaction(self) -> Transaction:
        """Return a token to stage operations in. Plain calls never join a transaction."""
        if not self.guarantees.atomic_writes:
            raise self._unimplemented("transactions, which need an atomic rename or put")
        return self._transactions.start(self)

    def end_transaction(self, token: Transaction) -> None:
        """Publish each staged file in order, and free the token. ``NotFoundError`` if unknown."""
        self._transactions.require_open(token)
        try:
            token._publish()
        finally:
            self._transactions.free(token)

    def abort_transaction(self, token: Transaction) -> None:
        """Drop all that is staged, and free the token. ``NotFoundError`` if unknown."""
        self._transactions.free(token)
        token._discard()

    def add_to_transaction(self, path: str, token: Transaction) -> None:
        """Reserve a path within this process.

        ``NotFoundError`` for an unknown token, and ``FailedPreconditionError`` if another has it.
        """
        self._transactions.reserve(path, token)

    def get_transaction_for_path(self, path: str) -> Transaction:
        """Return the transaction that reserved a path or a folder above, or ``NotFoundError``."""
        if paths.is_uri(path):
            raise FailedPreconditionError(f"{path} is not a path of this filesystem")
        token = self._transactions.owner(path)
        if token is None:
            raise NotFoundError(f"{path} is in no transaction")
        return token

    def get_or_start_transaction_for_path(self, path: str) -> Transaction:
        """Return the path's transaction, starting one if needed. ``NotFoundError`` for a URI."""
        if paths.is_uri(path):
            raise NotFoundError(f"{path} is not a path of this filesystem")
        with self._transactions.lock:
            token = self._transactions.owner(path)
            if token is None:
                token = self.start_transaction()
                try:
                    self.add_to_transaction(path, token)
                except OpError:
                    self.abort_transaction(token)
                    raise
            return token

    def decode_transaction_token(self, token: Transaction) -> str:
        """Describe a token and its owner, for debugging."""
        return f"transaction {token.id} of {type(self).__name__}"

    @property
    def _transactions(self) -> TransactionTable:
        # Made on first use, since a plugin's __init__ need not call ours.
        table: TransactionTable | None = self.__dict__.get("_transaction_table")
        return table or self.__dict__.setdefault("_transaction_table", TransactionTable())

    # Configuration

    def get_filesystem_configuration(self) -> list[OptionValue]:
        """Return every option with its value. Secrets are hidden."""
        return [self.options.describe(name) for name in self.options]

    def set_filesystem_configuration(self, values: Mapping[str, Any]) -> None:
        """Change some options of this instance: all of those given, or none.

        ``NotFoundError`` for an unknown key. A plugin that builds something from its options
        overrides this to build it again.
        """
        for name in values:
            self.get_filesystem_configuration_option(name)
        self.options = self.options.updated(values)

    def get_filesystem_configuration_option(self, key: str) -> OptionValue:
        """Return one option. ``NotFoundError`` for an unknown key."""
        if key not in self.options:
            raise NotFoundError(describe_unknown(key, self.options))
        return self.options.describe(key)

    def set_filesystem_configuration_option(self, key: str, value: Any) -> None:
        """Change one option. ``NotFoundError`` for an unknown key."""
        self.set_filesystem_configuration({key: value})

    def get_filesystem_configuration_keys(self) -> list[str]:
        """Return the names of the options."""
        return list(self.options)

    def _unimplemented(self, what: str) -> UnimplementedError:
        return UnimplementedError(f"{type(self).__name__} does not offer {what}")


def _copy_into(
    filesystem: Filesystem, reader: RandomAccessFile, target: str, if_absent: bool = False
) -> None:
    buffer = memoryview(bytearray(filesystem.read_hints.piece_size))
    with create_file(filesystem, target, if_absent=if_absent) as writer:
        offset = 0
        while count := reader.read_into(offset, buffer):
            writer.append(buffer[:count])
            offset += count
            progress.copied(count)
        writer.sync()


OPERATIONS = tuple(
    name
    for name, member in vars(Filesystem).items()
    if callable(member) and not name.startswith("_") and name != "implements"
)
"""The name of every operation in the table."""
