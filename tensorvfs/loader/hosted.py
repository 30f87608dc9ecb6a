"""What the host puts around every plugin and its files, so that a plugin need not do it.

Each call into a plugin is counted, and its error becomes ours and says where it happened.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from tensorvfs.base.secrets import hide_secrets
from tensorvfs.filesystem_api import (
    FileStatistics,
    Filesystem,
    FilesystemWrapper,
    OptionValue,
    RandomAccessFile,
    Transaction,
    WritableFile,
    bandwidth,
    counters,
    paths,
)
from tensorvfs.filesystem_api.errors import (
    TRANSLATED,
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
    OpError,
    UnimplementedError,
    translate,
)
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.filesystem_api.paths import is_uri
from tensorvfs.filesystem_api.splitting import read_in_parallel, reads_are_cheap

_BLAME = "raised by the plugin "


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
        return HostedReader(self, path, file)

    def wrap_writer(self, path: str, file: WritableFile) -> WritableFile:
        return HostedWriter(self, path, file)

    def new_appendable_file(self, path: str) -> WritableFile:
        with self.around("new_appendable_file", path):
            file = self.inner.new_appendable_file(path)
            start = 0
            if type(file).tell is WritableFile.tell:  # The host counts, from the old length.
                with suppress(FileNotFoundError):
                    start = self.inner.get_file_size(path)
            return HostedWriter(self, path, file, start)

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


class PluginCalls:
    def __init__(self, scheme: str, plugin: Filesystem) -> None:
        self.scheme = self._uri_scheme = scheme
        self.plugin = plugin

    def around(self, operation: str, *paths: str) -> Call:
        counters.add("operations", self.scheme)
        return Call(self, operation, paths)

    def locate(self, error: Exception, operation: str, *paths: str) -> OpError:
        """Return a plugin's error as ours, saying where it happened."""
        paths = paths[:2]
        uris = [
            p if self._uri_scheme == "file" else self.plugin.format_uri(self._uri_scheme, p)
            for p in paths
        ]
        failure = translate(error).locate(operation, uris[0] if uris else None)
        if operation.startswith(("copy", "rename")) and not failure.message.startswith("to "):
            failure.message = f"to {hide_secrets(uris[1])}: {failure.message}"
        for path, uri in zip(paths, uris, strict=True):
            if hide_secrets(uri) != uri:
                _hide_in_chain(failure, path.partition("/")[0])
        return failure

    def blame(self, error: Exception, operation: str, *paths: str) -> None:
        """Note on an error that the contract does not know which plugin raised it, and where."""
        if describe_plugin_bug(error) is None:  # A layer passes on what is not its own.
            uri = paths[0] if paths and is_uri(paths[0]) else None
            uri = uri or (self.plugin.format_uri(self._uri_scheme, paths[0]) if paths else "")
            error.add_note(
                hide_secrets(f"{_BLAME}{type(self.plugin).__name__} in {operation} {uri}".rstrip())
            )


def describe_plugin_bug(error: BaseException) -> str | None:
    """Return one line for an exception that came out of a plugin, and None for any other."""
    notes = [note for note in getattr(error, "__notes__", ()) if note.startswith(_BLAME)]
    if not notes:
        return None
    from traceback import walk_tb

    places = [f", at {f.f_code.co_filename}:{line}" for f, line in walk_tb(error.__traceback__)]
    return hide_secrets(f"{type(error).__name__}: {error} ({notes[0]}{''.join(places[-1:])})")


def _hide_in_chain(error: BaseException | None, authority: str) -> None:
    """A plugin quotes its path, which has no scheme, and a traceback shows each cause's text."""
    shown = hide_secrets(f"https://{authority.replace('%3F', '?')}").removeprefix("https://")

    def hide(value: object) -> object:
        return hide_secrets(value.replace(authority, shown)) if isinstance(value, str) else value

    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        error.args = tuple(map(hide, error.args))
        texts = ("message", "strerror") if isinstance(error, OpError) else ("strerror", "filename")
        for name in texts:
            if text := getattr(error, name, None) if isinstance(error, OpError | OSError) else None:
                setattr(error, name, hide(text))
        error = error.__cause__ or error.__context__


class Call:
    """The context of one call into a plugin."""

    def __init__(self, calls: PluginCalls, name: str, paths: tuple[str, ...]) -> None:
        self._calls = calls
        self._name = name
        self._paths = paths

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OpError) and error.uri and not self._paths:
            return  # A step of a transaction, which knows its place better than the whole does.
        if isinstance(error, TRANSLATED):
            failure = self._calls.locate(error, self._name, *self._paths)
            if failure is not error:
                raise failure from error
        elif isinstance(error, Exception):
            self._calls.blame(error, self._name, *self._paths)


def _flat(view: memoryview) -> memoryview:
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def _paced_size(host: Filesystem | None) -> int:
    """Return how many bytes to move between waits for ``bwlimit``, or 0 if the host need not."""
    if not (bandwidth.limit and host) or reads_are_cheap(host.read_hints):
        return 0
    plugin = host
    while isinstance(plugin, FilesystemWrapper):
        plugin = plugin.inner
        if plugin.limits_bandwidth or isinstance(plugin, type(host)):  # A layer's inner host does.
            return 0
    return max(bandwidth.limit // 4, 1024)


class HostedReader(RandomAccessFile):
    """Takes any contiguous buffer, and hands the plugin flat bytes, in pieces if it likes."""

    def __init__(self, host: HostedFilesystem, path: str, file: RandomAccessFile) -> None:
        self._calls = host.calls
        self._host: Filesystem | None = host
        """Held until the close, which keeps a retired filesystem from being cleaned up."""
        self._hints = host.read_hints
        self._path = path
        self._file = file

    def read_into(self, offset: int, buffer: memoryview) -> int:
        view = _flat(memoryview(buffer))
        try:
            if self._host is None:
                raise FailedPreconditionError("the file is closed")
            if offset < 0:
                raise InvalidArgumentError(f"cannot read at offset {offset}")
            count = read_in_parallel(self._read_piece, self._hints, offset, view) if view else 0
        except TRANSLATED as error:
            failure = self._calls.locate(error, "read", self._path)
            raise failure from failure.__cause__
        except Exception as error:
            self._calls.blame(error, "read", self._path)
            raise
        counters.add("bytes_read", self._calls.scheme, count)
        return count

    def _read_piece(self, offset: int, piece: memoryview) -> int:
        if not (size := _paced_size(self._host)):
            return self._ask(offset, piece)
        done = 0
        while done < len(piece):
            count = self._ask(offset + done, piece[done : done + size])
            bandwidth.pace("down", count)
            done += count
            if count < size:
                break
        return done

    def _ask(self, offset: int, piece: memoryview) -> int:
        count = self._file.read_into(offset, piece)
        if not (isinstance(count, int) and 0 <= count <= len(piece)):
            raise InternalError(f"the plugin answered {count!r} to a read of {len(piece)} bytes")
        return count

    def read(self, offset: int, n: int) -> bytes:
        with self._calls.around("read", self._path):
            return super().read(offset, n)

    def stat(self) -> FileStatistics:
        with self._calls.around("stat", self._path):
            try:
                return self._file.stat()
            except UnimplementedError:
                return self._calls.plugin.stat(self._path)

    def close(self) -> None:
        if self._host is not None:
            _held, self._host = self._host, None
            with self._calls.around("close", self._path):
                self._file.close()


class HostedWriter(WritableFile):
    """Makes closing twice harmless, and never publishes a file that failed a write."""

    def __init__(
        self, host: HostedFilesystem, path: str, file: WritableFile, start: int = 0
    ) -> None:
        self._calls = host.calls
        self._host: Filesystem | None = host
        """Held until the close, which keeps a retired filesystem from being cleaned up."""
        self._path = path
        self._file = file
        self._length = start
        self._has_failed = False

    def append(self, data: Bytes) -> None:
        view = memoryview(data)
        view = _flat(view) if view.c_contiguous else memoryview(view.tobytes())
        self._write("append", lambda: self._append(view))
        self._length += len(view)
        counters.add("bytes_written", self._calls.scheme, len(view))

    def _append(self, data: memoryview) -> None:
        if not (size := _paced_size(self._host)):
            return self._file.append(data)
        for start in range(0, len(data), size):
            self._file.append(piece := data[start : start + size])
            bandwidth.pace("up", len(piece))

    def tell(self) -> int:
        with self._calls.around("tell", self._path):
            try:
                return self._file.tell()
            except UnimplementedError:
                return self._length

    def hold_start(self, size: int) -> bool:
        with self._calls.around("hold_start", self._path):
            return self._file.hold_start(size)

    def rewrite_start(self, data: Bytes) -> None:
        self._write("rewrite_start", lambda: self._file.rewrite_start(data))

    def flush(self) -> None:
        self._write("flush", self._file.flush)

    def sync(self) -> None:
        self._write("sync", self._file.sync)

    def stage(self) -> None:
        self._write("stage", self._file.stage)

    def close(self) -> None:
        if self._host is not None:
            try:
                self._write("close", self._file.close)
            except BaseException:
                self.abort()
                raise
            self._host = None
            if isinstance(found := getattr(self._file, "published", None), FileStatistics):
                self.published = found

    def abort(self) -> None:
        if self._host is not None:
            _held, self._host = self._host, None
            with self._calls.around("abort", self._path):
                self._file.abort()

    def _write(self, operation: str, action: Callable[[], None]) -> None:
        with self._calls.around(operation, self._path):
            if self._host is None:
                raise FailedPreconditionError("the file is closed")
            if self._has_failed:
                raise FailedPreconditionError("an earlier write to this file failed")
            self._has_failed = True
            action()
            self._has_failed = False
