"""An atomic file whose staging file outlasts an interruption, and is checked before reuse."""

from __future__ import annotations

import json
import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from tensorvfs.base.crc32c import crc32c
from tensorvfs.filesystem_api import paths
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.plugins.local import system
from tensorvfs.plugins.local.files import LocalAtomicWriter, written_path

_MARK_BYTES = 4 << 20
_MOST_MARKS = 64
"""A power cut may take the end of the file, so the marks reach some way back."""
_READ_BYTES = 1 << 20


class ResumableWriter(LocalAtomicWriter):
    """Its token names the staging file, and holds marks: lengths, each with the CRC up to there."""

    def __init__(
        self, path: str, if_absent: bool, token: str | None, on_token: Callable[[str], None]
    ) -> None:
        self._on_token = on_token
        self._marks: deque[tuple[int, int]] = deque([(0, 0)], _MOST_MARKS)
        staging = None
        if token:
            with suppress(FileNotFoundError):
                self._marks.append(_cut_to_last_sound_mark(staging_of(path, token), token))
                staging = staging_of(path, token)
        super().__init__(path, if_absent, None, staging=staging)
        self._written_back, self._crc = self._marks[-1]
        self._tell_token()

    def append(self, data: Bytes) -> None:
        super().append(data)
        self._crc = crc32c(data, self._crc)
        if self._position - self._marks[-1][0] >= _MARK_BYTES:
            self._marks.append((self._position, self._crc))
            self._tell_token()

    def _tell_token(self) -> None:
        self._on_token(json.dumps([os.path.basename(self._staging), list(self._marks)]))

    def _discard(self) -> None:
        """Keep the staging file."""


def staging_of(path: str, token: str) -> str:
    """Return the staging file that a token names. Nothing else is ever cut or deleted for one."""
    name = os.path.basename(json.loads(token)[0])
    if not paths.is_staging(name):
        raise FileNotFoundError(name)
    return os.path.join(os.path.dirname(written_path(path)), name)


def _cut_to_last_sound_mark(staging: str, token: str) -> tuple[int, int]:
    sound, length, crc = (0, 0), 0, 0
    with system.open_file(staging, "r+") as file:
        for mark in json.loads(token)[1]:
            while length < mark[0] and (piece := file.read(min(_READ_BYTES, mark[0] - length))):
                length, crc = length + len(piece), crc32c(piece, crc)
            if [length, crc] != mark:
                break
            sound = length, crc
        file.truncate(sound[0])
    return sound
