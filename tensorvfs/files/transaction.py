"""``tensorvfs.transaction``: several changes that nobody sees before the end."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

from tensorvfs.base.forks import Origin
from tensorvfs.files import unclosed
from tensorvfs.files.copying import CopyOptions, copy_file, refuse_existing
from tensorvfs.files.location import Location
from tensorvfs.files.opening import Mode, anchored, append_atomically
from tensorvfs.files.streams import BinaryWriter
from tensorvfs.filesystem_api import Transaction
from tensorvfs.filesystem_api.errors import FailedPreconditionError, InvalidArgumentError
from tensorvfs.filesystem_api.paths import PathLike


@contextmanager
def transaction(uri: PathLike | Location) -> Iterator[FileTransaction]:
    """Stage changes on the filesystem that serves ``uri``, and publish them when the block ends.

    Each file is published atomically, in the order staged, so the last one can mark the set as
    complete. An exception changes nothing.

    Other transactions may work on other files in the same folder. Calls that do not go through the
    transaction object are not part of it.
    """
    home = Location.of(uri)
    token = home.filesystem.start_transaction()
    staged = FileTransaction(home, token)
    origin = Origin()
    try:
        yield staged
    except BaseException as error:
        if origin.is_here():  # A forked child that exits leaves it all to its parent.
            home.filesystem.abort_transaction(token)
            unclosed.warn_if_unexpected(home.uri, error)
        raise
    else:
        home.filesystem.end_transaction(token)
    finally:
        staged._release()


class FileTransaction:
    """What ``transaction`` yields. Its methods take whole URIs, and threads may share it."""

    def __init__(self, home: Location, token: Transaction) -> None:
        self._home = home
        self._token = token
        self._changed: set[str] = set()
        self._is_over = False
        # Held, so that a file nobody closed fails the transaction instead of dropping out of it.
        self._files: list[IO[Any]] = []

    def open(
        self,
        uri: PathLike | Location,
        mode: str = "w",
        *,
        encoding: str | None = None,
        newline: str | None = None,
    ) -> IO[Any]:
        """Stage a file, in mode ``w``, ``a`` or ``x``. Close it before the transaction ends."""
        parsed = Mode.parse(mode, encoding, newline)
        if parsed.action == "r":
            raise ValueError("a transaction only writes; read with tensorvfs.open")
        location = self._locate(uri)
        if parsed.action != "w" and location.path in self._changed:
            raise FailedPreconditionError(
                f"mode {mode!r} depends on what the file holds, which this transaction changes",
                operation="open",
                uri=location.uri,
            )
        if parsed.action == "a":
            file = append_atomically(location, self._token.new_writable_file)
        else:
            if parsed.action == "x":
                refuse_existing(location)
            file = self._token.new_writable_file(location.path, if_absent=parsed.action == "x")
        self._changed.add(location.path)
        opened = parsed.writer(file, location.uri, is_held_back=True)
        unclosed.forget(opened)  # Only the transaction ends it.
        self._files.append(opened)
        return opened

    def copy(self, source: PathLike, target: PathLike) -> None:
        """Stage a copy.

        A source on another filesystem is read now. One on the same filesystem is read at the end.
        """
        origin, destination = Location.of(source), self._locate(target)
        if origin.filesystem is destination.filesystem:
            self._token.copy_file(self._locate(source).path, destination.path)
        else:
            copy_file(origin, destination, CopyOptions(create=self._token.new_writable_file))
        self._changed.add(destination.path)

    def rename(self, source: PathLike, target: PathLike) -> None:
        """Stage the renaming of a file, which replaces the target."""
        old, new = self._locate(source).path, self._locate(target).path
        self._token.rename_file(old, new)
        self._changed |= {old, new}

    def remove(self, uri: PathLike | Location) -> None:
        """Stage the removal of a file."""
        path = self._locate(uri).path
        self._token.delete_file(path)
        self._changed.add(path)

    def _locate(self, uri: PathLike | Location) -> Location:
        location = Location.of(uri)
        if self._is_over:
            raise FailedPreconditionError("the transaction has ended", uri=location.uri)
        if location.filesystem is not self._home.filesystem:
            raise InvalidArgumentError(
                f"not on the filesystem of this transaction, {self._home}", uri=location.uri
            )
        return anchored(location)

    def _release(self) -> None:
        self._is_over = True
        while self._files:
            cast(BinaryWriter, self._files.pop()).abort()
