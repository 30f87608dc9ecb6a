"""A training folder's state file, with notes on the checkpoints that are being deleted.

A note is a comment, which TensorFlow skips. It lets the next save finish what a kill cut short:
an unlisted checkpoint alone proves nothing, since people and TensorFlow keep some on purpose.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import quote, unquote

from tensorvfs.checkpoint import latest
from tensorvfs.checkpoint.commit.slots import discard_quietly, staging_files
from tensorvfs.checkpoint.formats.tensorflow.layout import STATE_NAME
from tensorvfs.checkpoint.formats.tensorflow.state import (
    MAX_STATE_BYTES,
    CheckpointState,
    encode_state,
)
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics
from tensorvfs.filesystem_api.atomic import create_file

_NOTE = re.compile(r"^# tensorvfs prunes (\S+) (\S+)((?: [0-9a-f]{8})*)\r?$", re.MULTILINE)


class Doomed(NamedTuple):
    """The versions that a dropped checkpoint's files had."""

    version: str
    """That of its index."""
    digests: frozenset[str]
    """Those of its other files, in short. A note that has none stands for any."""

    @classmethod
    def of(cls, index: FileStatistics, others: Mapping[str, FileStatistics]) -> Doomed:
        return cls(_version(index), frozenset(map(_digest, others.values())))

    def has_index(self, index: FileStatistics) -> bool:
        return _version(index) == self.version

    def has(self, file: FileStatistics) -> bool:
        return not self.digests or _digest(file) in self.digests


def _version(file: FileStatistics) -> str:
    return file.version or str(file.mtime_nsec)


def _digest(file: FileStatistics) -> str:
    return f"{zlib.crc32(_version(file).encode()):08x}"


@dataclass
class StateFile:
    """One version of the file. Without a ``state``, there is none."""

    location: Location
    state: CheckpointState | None = None
    version: str | None = None
    pruning: dict[str, Doomed] = field(default_factory=dict)
    """By the checkpoint's name."""

    @classmethod
    def read(cls, folder: Location) -> StateFile:
        location = folder.child(STATE_NAME)
        try:
            with location.filesystem.new_random_access_file(location.path) as file:
                statistics = file.stat()
                content = file.read(0, min(statistics.length, MAX_STATE_BYTES + 1))
        except FileNotFoundError:
            return cls(location)
        notes = _NOTE.findall(content.decode(errors="replace"))
        pruning = {
            unquote(name, errors="surrogateescape"): Doomed(
                unquote(index), frozenset(digests.split())
            )
            for name, index, digests in notes
        }
        return cls(location, latest.decode_state(location, content), statistics.version, pruning)

    def replace(self, state: CheckpointState, pruning: dict[str, Doomed]) -> None:
        """Write the next version. One of ``CONFLICTS`` if another writer has done so first."""
        notes = "".join(
            " ".join(["# tensorvfs prunes", quote(name, errors="surrogateescape"), quote(index)])
            + "".join(f" {digest}" for digest in sorted(digests))
            + "\n"
            for name, (index, digests) in pruning.items()
        )
        location = self.location
        staging = staging_files(location.parent, [location.name])
        with create_file(
            location.filesystem,
            location.path,
            if_absent=not self.state,
            if_version=self.version,
            replace_link=True,
        ) as file:
            file.append(encode_state(state) + notes.encode())
            file.sync()
        discard_quietly(location.parent, staging)
