"""Transactions for any filesystem that can write a file atomically."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from tensorvfs.base.forks import ForkSafeLock
from tensorvfs.filesystem_api import paths
from tensorvfs.filesystem_api.atomic import PutFile
from tensorvfs.filesystem_api.errors import (
    TRANSLATED,
    FailedPreconditionError,
    NotFoundError,
    translate,
)
from tensorvfs.filesystem_api.files import Bytes, WritableFile

if TYPE_CHECKING:
    from tensorvfs.filesystem_api.filesystem import Filesystem


@dataclass(eq=False)
class _Step:
    changes: tuple[str, ...]
    publish: Callable[[], None]
    file: _StagedFile | None = None


class Transaction:
    """A set of changes to one filesystem that are published when the transaction ends.

    Writes go to atomic files, which are finished but not yet published. Copies, renames and
    removals are checked at once. At the end, all of these are carried out in the order staged.
    """

    def __init__(self, filesystem: Filesystem, table: TransactionTable) -> None:
        self.filesystem = filesystem
        """What the staged operations run on. The host puts itself here to see them too."""
        self.id = os.urandom(8).hex()
        self._table = table
        self._lock = ForkSafeLock()
        self._steps: list[_Step] = []

    def new_writable_file(
        self, path: str, *, if_absent: bool = False, if_version: str | None = None
    ) -> WritableFile:
        """Stage a file. It takes its place in the order now, and must be closed before the end."""
        self._table.reserve(path, self)
        start = partial(
            self.filesystem.new_atomic_file, path, if_absent=if_absent, if_version=if_version
        )
        is_changed_before = self.filesystem.guarantees.shared_staging and any(
            path in step.changes for step in self._live_steps()
        )
        atomic = _DeferredFile(self.filesystem, path, start) if is_changed_before else start()
        file = _StagedFile(atomic)
        self._add(_Step((path,), atomic.close, file))
        return file

    def copy_file(self, source: str, target: str) -> None:
        """Stage a copy. It copies the source as the steps staged before it will have left it."""
        self._require_file(source)
        self._require_room(target)
        self._table.reserve(target, self)
        self._add(_Step((target,), partial(self.filesystem.copy_file, source, target)))

    def rename_file(self, source: str, target: str) -> None:
        """Stage a rename."""
        self._require_file(source)
        self._require_room(target)
        self._table.reserve(source, self)
        self._table.reserve(target, self)
        self._add(_Step((source, target), partial(self.filesystem.rename_file, source, target)))

    def delete_file(self, path: str) -> None:
        """Stage a removal."""
        self._require_file(path)
        self._table.reserve(path, self)
        self._add(_Step((path, ""), partial(self.filesystem.delete_file, path)))

    def _publish(self) -> None:
        """Carry out the steps in order. On a failure, drop the rest and say what was done."""
        published: list[str] = []
        try:
            steps = self._live_steps()
            for step in steps:
                if step.file and not step.file.is_staged:
                    raise FailedPreconditionError(f"{step.changes[0]} is still open")
            for step in steps:
                step.publish()
                published += filter(None, step.changes)
        except TRANSLATED as error:
            failure = translate(error)
            failure.published = tuple(dict.fromkeys(published))
            failure.message += (
                f"; published before this: {', '.join(failure.published) or 'nothing'}"
            )
            raise failure from failure.__cause__
        finally:
            self._discard()

    def _discard(self) -> None:
        """Drop every step that is not published."""
        with self._lock:
            steps, self._steps = self._steps, []
        for step in steps:
            if step.file:
                with suppress(*TRANSLATED):
                    step.file.discard()

    def _add(self, step: _Step) -> None:
        with self._lock:
            self._steps.append(step)

    def _live_steps(self) -> list[_Step]:
        with self._lock:
            return [step for step in self._steps if not (step.file and step.file.is_aborted)]

    def _require_file(self, path: str) -> None:
        # The last path that a step changes is the one it leaves in place.
        for step in reversed(self._live_steps()):
            if path == step.changes[-1]:
                return
            if path in step.changes:
                raise NotFoundError(f"{path} is removed earlier in this transaction")
        self.filesystem.get_file_size(path)

    def _require_room(self, path: str) -> None:
        try:
            self.filesystem.get_file_size(path)
        except FileNotFoundError:
            if self.filesystem.guarantees.real_directories:
                self.filesystem.stat(paths.split(path)[0])

    def __repr__(self) -> str:
        return f"<Transaction {self.id}>"


class _StagedFile(WritableFile):
    """An atomic file whose ``close`` only stages it."""

    def __init__(self, atomic: WritableFile) -> None:
        self._atomic = atomic
        self.is_staged = self.is_aborted = False

    def append(self, data: Bytes) -> None:
        if self.is_staged or self.is_aborted:
            raise FailedPreconditionError("the file is closed")
        self._atomic.append(data)

    def tell(self) -> int:
        return self._atomic.tell()

    def close(self) -> None:
        if not (self.is_staged or self.is_aborted):
            try:
                self._atomic.stage()
            except BaseException:
                self.discard()
                raise
            self.is_staged = True

    def abort(self) -> None:
        if not self.is_staged:
            self.discard()

    def discard(self) -> None:
        self.is_aborted = True
        self._atomic.abort()


class _DeferredFile(PutFile):
    """An atomic file that waits under a staging name, since an earlier step would destroy it."""

    def __init__(
        self, filesystem: Filesystem, path: str, start: Callable[[], WritableFile]
    ) -> None:
        self._filesystem, self._start = filesystem, start
        self._staging = paths.staging_path(path)
        super().__init__(filesystem.new_atomic_file(self._staging))

    def stage(self) -> None:
        self._file.close()

    def close(self) -> None:
        size = self._filesystem.read_hints.piece_size
        with self._filesystem.new_random_access_file(self._staging) as kept, self._start() as file:
            length = kept.stat().length
            for offset in range(0, length, size):
                file.append(kept.read(offset, min(size, length - offset)))

    def abort(self) -> None:
        """The transaction calls this after ``close`` too."""
        self._file.abort()
        with suppress(FileNotFoundError):
            self._filesystem.delete_file(self._staging)


class TransactionTable:
    """The open transactions of one filesystem, and the paths that each has reserved."""

    def __init__(self) -> None:
        self.lock = ForkSafeLock()
        self._reserved: dict[Transaction, set[str]] = {}

    def start(self, filesystem: Filesystem) -> Transaction:
        token = Transaction(filesystem, self)
        with self.lock:
            self._reserved[token] = set()
        return token

    def free(self, token: Transaction) -> None:
        with self.lock:
            self.require_open(token)
            del self._reserved[token]

    def reserve(self, path: str, token: Transaction) -> None:
        """Reserve a path, and all below it."""
        with self.lock:
            self.require_open(token)
            for other, reserved in self._reserved.items():
                if other is not token and any(
                    paths.is_within(path, each) or paths.is_within(each, path) for each in reserved
                ):
                    raise FailedPreconditionError(f"{path} is in another transaction, {other.id}")
            self._reserved[token].add(path)

    def owner(self, path: str) -> Transaction | None:
        with self.lock:
            for token, reserved in self._reserved.items():
                if any(paths.is_within(path, each) for each in reserved):
                    return token
        return None

    def require_open(self, token: Transaction) -> None:
        if token not in self._reserved:
            raise NotFoundError(f"{token!r} is not an open transaction of this filesystem")
