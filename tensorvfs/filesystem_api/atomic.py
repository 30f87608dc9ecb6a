"""The default atomic files, for a filesystem with an atomic rename or an atomic put."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from tensorvfs.filesystem_api import paths
from tensorvfs.filesystem_api.errors import TRANSLATED
from tensorvfs.filesystem_api.files import Bytes, WritableFile

if TYPE_CHECKING:
    from tensorvfs.filesystem_api.filesystem import Filesystem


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

    def abort(self) -> None:
        self._file.abort()


class RenamedFile(PutFile):
    """A file that is written under a staging name and renamed at its close."""

    def __init__(self, filesystem: Filesystem, path: str) -> None:
        self._filesystem = filesystem
        self._path = path
        self._staging = paths.staging_path(path)
        self._is_staged = self._is_finished = False
        super().__init__(filesystem.new_writable_file(self._staging))

    def sync(self) -> None:
        self._file.sync()

    def stage(self) -> None:
        self._file.sync()
        self._file.close()
        self._is_staged = True

    def close(self) -> None:
        if self._is_finished:
            return
        try:
            if not self._is_staged:
                self._file.close()
            self._filesystem.rename_file(self._staging, self._path)
        except BaseException:
            self.abort()
            raise
        self._is_finished = True

    def abort(self) -> None:
        if self._is_finished:
            return
        self._is_finished = True
        # A failure here must not hide the one that led to the abort.
        with suppress(*TRANSLATED):
            self._file.abort()
        with suppress(*TRANSLATED):
            self._filesystem.delete_file(self._staging)
