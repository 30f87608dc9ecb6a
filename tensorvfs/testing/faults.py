"""A filesystem that fails, or loses power, at a chosen operation."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tensorvfs.base.forks import ForkSafeLock
from tensorvfs.errors import OpError, ResourceExhaustedError
from tensorvfs.filesystem_api import Filesystem, FilesystemWrapper, WritableFile
from tensorvfs.filesystem_api.files import Bytes

__all__ = ["Crash", "FaultyFilesystem"]


class Crash(BaseException):
    """The machine has died. No operation reaches the filesystem until ``recover``."""


class FaultyFilesystem(FilesystemWrapper):
    """Counts operations, those of written files too, and strikes one of them.

    Run the code once to learn ``operations``, and then once for each with ``fail`` or ``crash``.
    """

    is_transparent = True

    def __init__(self, inner: Filesystem) -> None:
        super().__init__(inner)
        self.operations: list[tuple[str, ...]] = []
        """The name and paths of each operation since the last ``recover``."""
        self._lock = ForkSafeLock()
        self._fault: tuple[int, bool, BaseException] | None = None
        self._has_crashed = False
        self._durable_lengths: dict[str, int] = {}
        """For each file with bytes that were never synced, how many come before those."""

    def fail(self, number: int, error: Exception | None = None, *, after: bool = False) -> None:
        """Make one operation raise, as on a full disk. With ``after``, it takes effect first."""
        self._fault = number, after, error or ResourceExhaustedError("no space left (injected)")

    def crash(self, number: int, *, after: bool = False) -> None:
        """Make one operation, and all later ones, raise ``Crash``."""
        self._fault = number, after, Crash()

    def recover(self) -> None:
        """Work again and count from zero. After a crash, unsynced bytes are gone."""
        if self._has_crashed and not self.guarantees.atomic_put:
            for path, length in self._durable_lengths.items():
                with suppress(FileNotFoundError):
                    self._truncate(path, length)
        self._durable_lengths.clear()
        self.operations, self._fault, self._has_crashed = [], None, False

    @contextmanager
    def around(self, operation: str, *paths: str) -> Iterator[None]:
        with self._lock:
            if self._has_crashed:
                raise Crash
            fault = self._fault if self._fault and self._fault[0] == len(self.operations) else None
            self.operations.append((operation, *paths))
        # An open that took effect would leave a file that nobody could ever close.
        if fault and fault[1] and not operation.startswith(("new_", "open_")):
            with suppress(OpError):
                yield
        elif not fault:
            yield
            return
        self._has_crashed = isinstance(fault[2], Crash)
        raise fault[2]

    def new_writable_file(self, path: str) -> WritableFile:
        return _FaultyFile(self, path, super().new_writable_file(path), is_in_place=True)

    def new_appendable_file(self, path: str) -> WritableFile:
        return _FaultyFile(self, path, super().new_appendable_file(path), is_in_place=True)

    def new_atomic_file(
        self, path: str, *, if_absent: bool = False, if_version: str | None = None
    ) -> WritableFile:
        file = super().new_atomic_file(path, if_absent=if_absent, if_version=if_version)
        return _FaultyFile(self, path, file, is_in_place=False)

    start_copy = Filesystem.start_copy  # So that a copy's file can fail too.

    def rename_file(self, source: str, target: str) -> None:
        with self.around("rename_file", source, target):
            self.inner.rename_file(source, target)
            self._note_rename(source, target)

    def rename_file_if(self, source: str, target: str, *, version: str | None) -> None:
        with self.around("rename_file", source, target):
            self.inner.rename_file_if(source, target, version=version)
            self._note_rename(source, target)

    def _note_rename(self, source: str, target: str) -> None:
        self._durable_lengths.pop(target, None)
        if source in self._durable_lengths:
            self._durable_lengths[target] = self._durable_lengths.pop(source)

    def _truncate(self, path: str, length: int) -> None:
        with self.inner.new_random_access_file(path) as file:
            kept = file.read(0, min(length, file.stat().length))
        with self.inner.new_writable_file(path) as writer:
            writer.append(kept)


class _FaultyFile(WritableFile):
    def __init__(
        self, owner: FaultyFilesystem, path: str, file: WritableFile, is_in_place: bool
    ) -> None:
        self._owner, self._path, self._file = owner, path, file
        self._is_visible = is_in_place
        self._length = self._synced = file.tell()
        self._record()

    def append(self, data: Bytes) -> None:
        with self._owner.around("append", self._path):
            self._file.append(data)
            self._length += len(data)
            self._record()

    def tell(self) -> int:
        return self._file.tell()

    def flush(self) -> None:
        with self._owner.around("flush", self._path):
            self._file.flush()

    def sync(self) -> None:
        self._make_durable("sync", self._file.sync)

    def stage(self) -> None:
        self._make_durable("stage", self._file.stage)

    def close(self) -> None:
        with self._owner.around("close", self._path):
            self._file.close()
            self.published, self._is_visible = self._file.published, True
            self._record()

    def abort(self) -> None:
        if not self._owner._has_crashed:
            self._file.abort()

    def _make_durable(self, operation: str, action: Callable[[], None]) -> None:
        with self._owner.around(operation, self._path):
            action()
            self._synced = self._length
            self._record()

    def _record(self) -> None:
        if self._is_visible and self._synced < self._length:
            self._owner._durable_lengths[self._path] = self._synced
        elif self._is_visible:
            self._owner._durable_lengths.pop(self._path, None)
