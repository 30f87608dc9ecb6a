"""A training folder's state file, with our notes on the checkpoints.

A note is a comment, which TensorFlow skips, so one compare-and-swap changes list and notes alike:

    # tensorvfs keeps ckpt-300 REASON...        Pruning spares it.
    # tensorvfs sets-aside ckpt-400 ROLLBACK    The rollback of that serial number left it behind.
    # tensorvfs prunes ckpt-100 VERSION...      It is being deleted.

The last lets the next save finish what a kill cut short: an unlisted checkpoint alone proves
nothing, since people and TensorFlow keep some on purpose. It goes once the files have, since in a
store a checkpoint that is put back has the same versions again.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorvfs.checkpoint import latest
from tensorvfs.checkpoint.commit.slots import discard_quietly, staging_files
from tensorvfs.checkpoint.formats.tensorflow.layout import STATE_NAME
from tensorvfs.checkpoint.formats.tensorflow.state import (
    KEEPS,
    PRUNES,
    SETS_ASIDE,
    CheckpointState,
    encode_state,
)
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics
from tensorvfs.filesystem_api.atomic import create_file
from tensorvfs.filesystem_api.versions import content_version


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
    # On a disk, deleting another name of a linked shard changes its version.
    return f"{zlib.crc32(content_version(file).encode()):08x}"


@dataclass
class Roster:
    """What a state file says of the checkpoints in its own folder, each by its name."""

    saved_at: dict[str, float] = field(default_factory=dict)
    """The listed ones in the order of pruning: any that are set aside, then oldest first."""
    kept: dict[str, set[str]] = field(default_factory=dict)
    aside: dict[str, str] = field(default_factory=dict)
    pruning: dict[str, Doomed] = field(default_factory=dict)
    preserved_until: float = 0.0
    """TensorFlow's manager deletes no checkpoint that was saved at or before this time."""

    @classmethod
    def of(cls, state: CheckpointState, saved_at: dict[str, float]) -> Roster:
        keeps, aside, prunes = (state._notes.get(verb, {}) for verb in (KEEPS, SETS_ASIDE, PRUNES))
        return cls(
            saved_at,
            {name: set(reasons) for name, reasons in keeps.items()},
            {name: words[0] for name, words in aside.items()},
            {name: Doomed(words[0], frozenset(words[1:])) for name, words in prunes.items()},
            state.last_preserved_timestamp,
        )

    def as_state(self) -> CheckpointState:
        names, times = list(self.saved_at), list(self.saved_at.values())
        state = CheckpointState(names[-1], names, times, self.preserved_until or min(times) - 1)
        state._notes = {
            KEEPS: {name: sorted(self.kept[name]) for name in names if self.kept.get(name)},
            SETS_ASIDE: {name: [rollback] for name, rollback in self.aside.items()},
            PRUNES: {name: [index, *sorted(rest)] for name, (index, rest) in self.pruning.items()},
        }
        return state


@dataclass
class StateFile:
    """One version of the file. Without a ``state``, there is none."""

    location: Location
    state: CheckpointState | None = None
    version: str | None = None

    @classmethod
    def read(cls, folder: Location) -> StateFile:
        location = folder.child(STATE_NAME)
        try:
            return cls(location, *latest.read_state_file(location))
        except FileNotFoundError:
            return cls(location)

    @property
    def paths(self) -> list[str]:
        """The listed paths as they are written, with the latest last."""
        state = self.state
        return [*state.all_model_checkpoint_paths, state.model_checkpoint_path] if state else []

    def replace(self, roster: Roster) -> StateFile:
        """Write the next version. One of ``CONFLICTS`` if another writer has done so first."""
        location, content = self.location, encode_state(state := roster.as_state())
        if self.state and content == encode_state(self.state):
            return self  # As when each rank of a job rolls back.
        staging = staging_files(location.parent, [location.name])
        with create_file(
            location.filesystem,
            location.path,
            if_absent=not self.state,
            if_version=self.version,
            replace_link=True,
        ) as file:
            file.append(content)
            file.sync()
        discard_quietly(location.parent, staging)
        return StateFile(location, state, file.published.version if file.published else None)
