"""Atomic files: the choice of the safest write on offer, and the defaults behind it."""

from __future__ import annotations

from abc import abstractmethod
from contextlib import suppress
from typing import TYPE_CHECKING

from tensorvfs.filesystem_api import paths
from tensorvfs.filesystem_api.declarations import FileStatistics
from tensorvfs.filesystem_api.errors import TRANSLATED, AbortedError, AlreadyExistsError
from tensorvfs.filesystem_api.files import Bytes, WritableFile
from tensorvfs.filesystem_api.versions import is_same_version

if TYPE_CHECKING:
    from tensorvfs.filesystem_api.filesystem import Filesystem

if TYPE_CHECKING:
    from tensorvfs.filesystem_api.filesystem import Filesystem

_SECOND = 10**9


def create_file(
    filesystem: Filesystem,
    path: str,
    *,
    if_absent: bool = False,
    if_version: str | None = None,
    replace_link: bool = False,
) -> WritableFile:
    """Start a file with as many safeguards as the filesystem declares.

    Without conditional writes, a condition is checked by a look now. Without atomic writes, the
    file is written in place and an abort deletes what was written. With ``replace_link``, a link
    at the path gives way to the file, and what it led to stays as it is.
    """
    if replace_link and filesystem.guarantees.atomic_rename and is_link(filesystem, path):
        if if_absent:
            require_version(filesystem, path, None)
        return RenamedFile(filesystem, path, if_version)
    if filesystem.guarantees.conditional_writes:
        return filesystem.new_atomic_file(path, if_absent=if_absent, if_version=if_version)
    if if_absent or if_version is not None:
        require_version(filesystem, path, if_version)
    if filesystem.guarantees.atomic_writes:
        return filesystem.new_atomic_file(path)
    return _InPlaceFile(filesystem, path)


def require_version(filesystem: Filesystem, path: str, version: str | None) -> None:
    """Raise unless a file has that version or, with None, is absent."""
    try:
        found = filesystem.stat(path).version
    except FileNotFoundError:
        found = None
    else:
        if version is None:
            raise AlreadyExistsError("it exists already")
    if found != version:
        raise AbortedError("the file has changed since that version")


def is_link(filesystem: Filesystem, path: str) -> bool:
    """Tell a link to a stored file, or to nothing. ``/dev/stdout`` is not one to replace."""
    folder, name = paths.split(path)
    if filesystem.canonical_path(path) == paths.join(filesystem.canonical_path(folder), name):
        return False
    try:
        found = filesystem.stat(path)
    except FileNotFoundError:
        return True
    return found.is_symlink and not (found.is_special or found.is_directory)


class PutFile(WritableFile):
    """A file of an atomic-put filesystem whose ``sync`` is held back, since it would publish."""

    def __init__(self, file: WritableFile) -> None:
        self._file = file

    def append(self, data: Bytes) -> None:
        self._file.append(data)

    def tell(self) -> int:
        return self._file.tell()

    def close(self) -> None:
        self._file.close()
        self.published = self._file.published

    def abort(self) -> None:
        self._file.abort()


class _TentativeFile(PutFile):
    """A file whose bytes are stored as they come, and are deleted again unless it closes."""

    _is_finished = False

    def _publish(self) -> None:
        self._file.close()

    @abstractmethod
    def _delete(self) -> None: ...

    def sync(self) -> None:
        self._file.sync()

    def close(self) -> None:
        if not self._is_finished:
            try:
                self._publish()
            except BaseException:
                self.abort()
                raise
            self._is_finished = True

    def abort(self) -> None:
        if not self._is_finished:
            self._is_finished = True
            for step in (self._file.abort, self._delete):
                with suppress(*TRANSLATED):  # It must not hide the failure that led here.
                    step()


class RenamedFile(_TentativeFile):
    """A file that is written under a staging name and renamed at its close."""

    def __init__(self, filesystem: Filesystem, path: str, if_version: str | None = None) -> None:
        self._filesystem = filesystem
        self._path, self._if_version = path, if_version
        self._staging = paths.staging_path(path)
        self._is_staged = False
        super().__init__(filesystem.new_writable_file(self._staging))

    def stage(self) -> None:
        self._file.sync()
        self._file.close()
        self._is_staged = True

    def _publish(self) -> None:
        if not self._is_staged:
            self._file.close()
        if self._if_version is None:
            self._filesystem.rename_file(self._staging, self._path)
        else:
            self._filesystem.rename_file_if(self._staging, self._path, version=self._if_version)

    def _delete(self) -> None:
        self._filesystem.delete_file(self._staging)


class _InPlaceFile(_TentativeFile):
    """A plain file that is deleted unless it closes, so that half of it cannot pass for all.

    Some filesystems, such as fsspec's, touch the old file only at a sync or close. It then stays.
    """

    def __init__(self, filesystem: Filesystem, path: str) -> None:
        self._filesystem = filesystem
        self._path = path
        self._old: FileStatistics | None = None
        super().__init__(filesystem.new_writable_file(path))
        with suppress(*TRANSLATED):
            found = filesystem.stat(path)
            self._old = found if found.length else None  # Opening has not emptied it.

    def sync(self) -> None:
        self._file.sync()
        self._old = None

    def _delete(self) -> None:
        if not (self._old and is_same_version(self._filesystem.stat(self._path), self._old)):
            self._filesystem.delete_file(self._path)


# Two names may lead to one file, as a link or a second scheme can without telling.


def may_overwrite_itself(
    origin: Filesystem, source: str, destination: Filesystem, target: str
) -> bool:
    """Tell whether a target that is written in place has its source's time and bytes.

    It may then be the source, which opening it would empty. A copy has nothing to add to it.
    """
    if destination.guarantees.atomic_writes:
        return False
    try:
        old, new = destination.stat(target), origin.stat(source)
    except TRANSLATED:  # The copy will report what matters.
        return False
    if old.length != new.length or any(s.is_directory or s.is_special for s in (old, new)):
        return False
    if old.mtime_nsec and new.mtime_nsec and abs(old.mtime_nsec - new.mtime_nsec) >= _SECOND:
        return False
    size = destination.read_hints.piece_size
    pieces = ((start, min(size, new.length - start)) for start in range(0, new.length, size))
    with (
        origin.new_random_access_file(source) as ours,
        destination.new_random_access_file(target) as theirs,
    ):
        return all(ours.read(*piece) == theirs.read(*piece) for piece in pieces)


def delete_twin(filesystem: Filesystem, source: str, target: str) -> None:
    """End a move whose target has the bytes already, and may go when its source does."""
    spare = paths.staging_path(source)
    filesystem.copy_file(source, spare)
    filesystem.delete_file(source)
    if not filesystem.path_exists(target):
        filesystem.copy_file(spare, target)
    filesystem.delete_file(spare)
