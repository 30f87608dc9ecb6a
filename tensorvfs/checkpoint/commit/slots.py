"""The right to create one file of a checkpoint, which never replaces another writer's."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from tensorvfs.base.crc32c import crc32c
from tensorvfs.errors import (
    AbortedError,
    AlreadyExistsError,
    FailedPreconditionError,
    NotFoundError,
    OpError,
    PermissionDeniedError,
    UnimplementedError,
)
from tensorvfs.files.copying import CopyOptions, copy_file
from tensorvfs.files.location import Location
from tensorvfs.files.ranges.streaming import stream
from tensorvfs.filesystem_api import FileStatistics, UnfinishedWrite, WritableFile, paths
from tensorvfs.filesystem_api.atomic import create_file, is_link
from tensorvfs.filesystem_api.errors import NoSuchBucket
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.filesystem_api.permissions import no_wider_than
from tensorvfs.filesystem_api.versions import is_same_content, is_same_version

CONFLICTS = (AbortedError, AlreadyExistsError, NotFoundError)
"""How a conditional write loses a race. The last means that its staging file was swept away."""

_GATHERED_BYTES = 1 << 20


@dataclass
class Slot:
    """A file that a commit waits for. It can be pickled; a worker sends ``filled`` back."""

    location: Location
    replaces: FileStatistics | None = None
    """The one version that it may replace. Otherwise the name has to be free."""
    predecessors: tuple[FileStatistics, ...] = ()
    """Files of the old checkpoint, which the new file is to be as private as."""
    is_remote: bool = False
    """It is filled in another process, where a first try may have finished unheard."""
    nonce: bytes = b""
    """What ``create`` adds to the end of the file."""
    filled: FileStatistics | None = None
    """The version that was stored."""
    may_be_filled: bool = False
    """An attempt to fill it was not refused, though it may have failed."""
    is_link: bool = False
    """It shares its bytes with other names, whose deletion gives it another version on a disk."""

    def create(self) -> SlotFile:
        """Start the file. It is durable once it is closed."""
        return SlotFile(self, self.nonce)

    def write(self, content: bytes = b"") -> None:
        with SlotFile(self) as file:
            file.append(content)

    def reserve(self) -> None:
        """Hold the name with a placeholder, which is then the one version that it may replace."""
        mark = b"tensorvfs claim " + os.urandom(16)
        self.write(mark)
        # A stat could describe the file of a later save, which a worker would then overwrite.
        filesystem, path = self.location.filesystem, self.location.path
        with suppress(*CONFLICTS), filesystem.new_random_access_file(path) as file:
            if file.stat().length == len(mark) and file.read(0, len(mark)) == mark:
                self.replaces, self.filled = file.stat(), None
                return
        raise self.lost()

    def copy(
        self, source: Location, version: FileStatistics, options: CopyOptions | None = None
    ) -> FileStatistics:
        """Fill it with a copy of a file, and return the version that was copied."""
        options = replace(
            options or CopyOptions(),
            durable=True,
            replace_link=is_link(self.location.filesystem, self.location.path),
            if_absent=not self.replaces,
            if_version=self.replaces.version if self.replaces else None,
        )
        with self.filling(), no_wider_than(*self.predecessors):
            copied, self.filled = copy_file(source, self.location, options, version)
        return copied

    def link(self, source: Location, *, may_take: bool = False) -> None:
        """Fill it from a file of its own filesystem that never changes, with no bytes sent."""
        filesystem = source.filesystem
        with self.filling(), no_wider_than(*self.predecessors):
            if may_take and filesystem.guarantees.atomic_rename:
                filesystem.rename_file_if(source.path, self.location.path, version=None)
            else:
                filesystem.link_file(source.path, self.location.path)

    def take_over(self, found: FileStatistics) -> None:
        """Fill it with the file that is there. Someone may be about to delete that version."""
        self.may_be_filled = False  # It is not ours to delete.
        try:
            with suppress(PermissionDeniedError, FailedPreconditionError):  # Locked, or archived.
                if found.version:
                    self.location.filesystem.renew_version(self.location.path, found.version)
                    found = self.location.stat()
        except CONFLICTS as error:
            raise self.lost() from error
        self.filled = found

    def holds(self, found: FileStatistics | None) -> bool:
        """Tell whether a file is the very one that it was filled with."""
        filled = self.filled
        if not (found and filled and found.length == filled.length):
            return False
        if self.is_link:
            return is_same_content(found, filled)
        return None in (found.version, filled.version) or is_same_version(found, filled)

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Watch the step that makes the file appear, which can fail after it has taken effect."""
        self.may_be_filled = True
        try:
            yield
        except FileExistsError as error:
            self.may_be_filled = False
            raise self.lost() from error
        except NotFoundError as error:  # A staging file was swept away.
            if isinstance(error, NoSuchBucket):
                raise
            raise self.lost() from error
        self.filled = self.filled or self.location.stat_if_exists()
        if not self.filled:
            raise self.lost()

    def lost(self) -> SlotLost:
        return SlotLost(
            "the claim on this file was lost, to another writer or to gc, or this process does "
            "not share the storage",
            operation="save_checkpoint",
            uri=self.location.uri,
        )


class SlotLost(AbortedError):
    """Another writer has the name."""


class SlotFile(WritableFile):
    """Gathers small writes. A repeated task succeeds if the file that it finds has its bytes."""

    def __init__(self, slot: Slot, nonce: bytes = b"") -> None:
        self._slot, self._nonce, old = slot, nonce, slot.replaces
        self._gathered = bytearray()
        self._length = self._crc = 0
        self._start = b""
        """What ``hold_start`` asked for. The CRC is that of the rest."""
        self._file: WritableFile | None = None
        try:
            with no_wider_than(*slot.predecessors):
                self._file = create_file(
                    slot.location.filesystem,
                    slot.location.path,
                    if_absent=not old,
                    if_version=old.version if old else None,
                    replace_link=True,
                )
        except (AbortedError, FileExistsError) as error:
            if not slot.is_remote:
                raise slot.lost() from error

    def append(self, data: Bytes) -> None:
        if self._slot.is_remote:
            self._crc = crc32c(
                memoryview(data)[max(0, len(self._start) - self._length) :], self._crc
            )
        self._length += len(data)
        if len(data) < _GATHERED_BYTES // 8:
            self._gathered += data
            self._flush(at_least=_GATHERED_BYTES)
        elif self._file:
            self._flush()
            self._file.append(data)

    def tell(self) -> int:
        return self._length

    def hold_start(self, size: int) -> bool:
        if self._file and not self._file.hold_start(size):
            return False
        self._start = bytes(size)
        return True

    def rewrite_start(self, data: Bytes) -> None:
        self._flush()
        self._start = bytes(data)
        if self._file:
            self._file.rewrite_start(data)

    def close(self) -> None:
        slot = self._slot
        try:
            self.append(self._nonce)
            self._flush()
            if self._file:
                self._file.sync()
            with slot.filling():
                if not (self._publish() or (slot.is_remote and self._is_stored())):
                    raise FileExistsError
        except BaseException:
            self.abort()
            raise

    def abort(self) -> None:
        if self._file:
            with suppress(OpError):
                self._file.abort()

    def _flush(self, at_least: int = 1) -> None:
        if len(self._gathered) >= at_least:
            gathered, self._gathered = self._gathered, bytearray()
            if self._file:
                self._file.append(gathered)

    def _publish(self) -> bool:
        if self._file:
            with suppress(*CONFLICTS):
                self._file.close()
                self._slot.filled = self._file.published
                return True
        return False

    def _is_stored(self) -> bool:
        location, crc = self._slot.location, 0
        filesystem = location.filesystem
        with suppress(NotFoundError), filesystem.new_random_access_file(location.path) as file:
            if file.stat().length == self._length and file.read(0, len(self._start)) == self._start:
                for piece in stream(file, filesystem.read_hints, len(self._start)):
                    crc = crc32c(piece, crc)
                return crc == self._crc
        return False


def make_folder(folder: Location) -> None:
    if folder.filesystem.guarantees.real_directories:
        folder.filesystem.recursively_create_dir(folder.path)


def staging_files(folder: Location, names: Iterable[str]) -> list[UnfinishedWrite]:
    """Return the staging files that earlier writers of these names left on a disk."""
    if not folder.filesystem.guarantees.atomic_rename:
        return []
    try:
        writes = folder.filesystem.list_unfinished_writes(folder.path)
    except (NotFoundError, UnimplementedError, PermissionDeniedError):
        return []
    tags = set(map(paths.staging_tag, names))
    return [each for each in writes if not each.upload_id and paths.staging_tag(each.path) in tags]


def discard_quietly(folder: Location, writes: Iterable[UnfinishedWrite]) -> None:
    for write in writes:
        with suppress(OpError):
            folder.filesystem.discard_unfinished_write(write)
