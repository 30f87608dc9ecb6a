"""What the host puts around every plugin, so that a plugin need not do it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from tensorvfs.filesystem_api import (
    FileStatistics,
    Filesystem,
    FilesystemWrapper,
    OptionValue,
    RandomAccessFile,
    Transaction,
    WritableFile,
    paths,
)
from tensorvfs.filesystem_api.errors import (
    TRANSLATED,
    InvalidArgumentError,
    OpError,
    UnimplementedError,
    translate,
)
from tensorvfs.loader.calls import Call, PluginCalls
from tensorvfs.loader.hosted_files import HostedReader, HostedWriter


class HostedFilesystem(FilesystemWrapper):
    """A plugin as users get it.

    Errors become ours and name the operation and URI, operations and bytes are counted, staging
    files stay out of listings, and a condition that the plugin does not declare is refused.
    """

    is_transparent = True

    def __init__(self, scheme: str, plugin: Filesystem) -> None:
        super().__init__(plugin)
        self.scheme = scheme
        self.calls = PluginCalls(scheme, plugin)
        self.is_retired = False
        """The options now in force no longer lead to it."""
        self.guarantees = plugin.guarantees
        self.options = plugin.options

    def __repr__(self) -> str:
        return f"<{type(self.inner).__name__} for {self.scheme}://>"

    def implements(self, operation: str) -> bool:
        return self.inner.implements(operation)

    def around(self, operation: str, *paths: str) -> Call:
        return self.calls.around(operation, *paths)

    def init(self) -> None:
        """Do nothing: all users share the plugin, and the registry has started it."""

    def cleanup(self) -> None:
        """Do nothing: all users share the plugin, and the registry will release it."""

    def flush_caches(self) -> None:
        with self.around("flush_caches"):
            self.inner.flush_caches()

    def translate_name(self, uri: str) -> str:
        try:
            return self.inner.translate_name(uri)
        except TRANSLATED as error:
            failure = translate(error).locate("translate_name", uri)
            raise failure from failure.__cause__
        except Exception as error:
            self.calls.blame(error, "translate_name", uri)
            raise

    def canonical_path(self, path: str) -> str:
        with Call(self.calls, "canonical_path", (path,)):
            return self.inner.canonical_path(path)

    def get_children(self, path: str) -> list[str]:
        return [name for name in super().get_children(path) if not paths.is_staging(name)]

    def scan(
        self, path: str, *, prefix: str = "", recursive: bool = False
    ) -> Iterator[tuple[str, FileStatistics]]:
        listing = super().scan(path, prefix=prefix, recursive=recursive)
        return (entry for entry in listing if not paths.is_staging(entry[0]))

    def get_matching_paths(self, pattern: str) -> list[str]:
        with self.around("get_matching_paths", pattern):
            matches = self.inner.get_matching_paths(pattern)
        return [path for path in matches if not paths.is_staging(path)]

    def delete_files(self, paths: Iterable[str]) -> dict[str, OpError]:
        return self._located(super().delete_files(paths))

    def delete_unchanged_files(self, listed: Mapping[str, FileStatistics]) -> dict[str, OpError]:
        return self._located(super().delete_unchanged_files(listed))

    def _located(self, failures: dict[str, OpError]) -> dict[str, OpError]:
        return {
            path: self.calls.locate(error, "delete_file", path) for path, error in failures.items()
        }

    def wrap_reader(self, path: str, file: RandomAccessFile) -> RandomAccessFile:
        return HostedReader(self, self.calls, path, file)

    def wrap_writer(self, path: str, file: WritableFile) -> WritableFile:
        return HostedWriter(self, self.calls, path, file)

    def new_appendable_file(self, path: str) -> WritableFile:
        with self.around("new_appendable_file", path):
            file = self.inner.new_appendable_file(path)
            start = 0
            if type(file).tell is WritableFile.tell:  # The host counts, from the old length.
                with suppress(FileNotFoundError):
                    start = self.inner.get_file_size(path)
            return HostedWriter(self, self.calls, path, file, start)

    def new_atomic_file(
        self, path: str, *, if_absent: bool = False, if_version: str | None = None
    ) -> WritableFile:
        with Call(self.calls, "new_atomic_file", (path,)):
            if if_absent and if_version is not None:
                raise InvalidArgumentError("if_absent and if_version exclude each other")
            if (if_absent or if_version is not None) and not self.guarantees.conditional_writes:
                raise UnimplementedError(f"{self.scheme}:// does not offer conditional writes")
        return super().new_atomic_file(path, if_absent=if_absent, if_version=if_version)

    def start_transaction(self) -> Transaction:
        with self.around("start_transaction"):
            return self._adopt(self.inner.start_transaction())

    def end_transaction(self, token: Transaction) -> None:
        with self.around("end_transaction"):
            self.inner.end_transaction(token)

    def abort_transaction(self, token: Transaction) -> None:
        with self.around("abort_transaction"):
            self.inner.abort_transaction(token)

    def add_to_transaction(self, path: str, token: Transaction) -> None:
        with self.around("add_to_transaction", path):
            self.inner.add_to_transaction(path, token)

    def get_transaction_for_path(self, path: str) -> Transaction:
        with self.around("get_transaction_for_path", path):
            return self.inner.get_transaction_for_path(path)

    def get_or_start_transaction_for_path(self, path: str) -> Transaction:
        with self.around("get_or_start_transaction_for_path", path):
            return self._adopt(self.inner.get_or_start_transaction_for_path(path))

    def decode_transaction_token(self, token: Transaction) -> str:
        return self.inner.decode_transaction_token(token)

    def _adopt(self, token: Transaction) -> Transaction:
        token.filesystem = self
        return token

    def get_filesystem_configuration(self) -> list[OptionValue]:
        return self.inner.get_filesystem_configuration()

    def get_filesystem_configuration_option(self, key: str) -> OptionValue:
        with self.around("get_filesystem_configuration_option"):
            return self.inner.get_filesystem_configuration_option(key)

    def get_filesystem_configuration_keys(self) -> list[str]:
        return self.inner.get_filesystem_configuration_keys()

    def set_filesystem_configuration(self, values: Mapping[str, Any]) -> None:
        with self.around("set_filesystem_configuration"):
            self.inner.set_filesystem_configuration(values)
        self.options = self.inner.options
        self.guarantees = self.inner.guarantees
        self.read_hints = self.inner.read_hints
