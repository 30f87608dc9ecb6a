"""What a training folder holds, and what its state file and our notes there say of that.

A note is a comment, which TensorFlow skips, so one compare-and-swap changes list and notes alike:

    # tensorvfs keeps ckpt-300 REASON...        Pruning spares it.
    # tensorvfs sets-aside ckpt-400 ROLLBACK    The rollback of that serial number left it behind.
    # tensorvfs run-before ROLLBACK NAME...     The run as that rollback found it, for undoing it.
    # tensorvfs rolled-back ckpt ROLLBACK       The last rollback of a series, for running jobs.
    # tensorvfs prunes ckpt-100 VERSION...      It is being deleted.

The last lets the next save finish what a kill cut short: an unlisted checkpoint alone proves
nothing, since people and TensorFlow keep some on purpose. It goes once the files have, since in a
store a checkpoint that is put back has the same versions again.
"""

from __future__ import annotations

import ntpath
import re
import zlib
from collections.abc import Iterable, Mapping
from itertools import chain, takewhile
from typing import Any, NamedTuple

from tensorvfs.base.forks import Origin
from tensorvfs.checkpoint import latest, prefixes
from tensorvfs.checkpoint.commit.slots import discard_quietly, staging_files
from tensorvfs.checkpoint.formats.tensorflow.layout import INDEX_SUFFIX, STATE_NAME, V2_LAYOUT
from tensorvfs.checkpoint.formats.tensorflow.state import (
    KEEPS,
    PRUNES,
    ROLLED_BACK,
    RUN_BEFORE,
    SETS_ASIDE,
    CheckpointState,
    encode_state,
)
from tensorvfs.checkpoint.survey import Survey
from tensorvfs.errors import NotFoundError, PermissionDeniedError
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


class Head(NamedTuple):
    """A step to go on from. Its time tells it from another save under the same number."""

    name: str
    time: float
    rollback: str
    """The serial number of the last rollback so far, if there was one."""
    origin: Origin
    """The process that took it up. Children that each make one save start from the same head."""


class Roster:
    """A folder at one time. ``write`` stores any changes to its list and notes.

    Checkpoints go by their names. Those of ``checkpoint_name`` are its own.
    """

    def __init__(self, folder: Location, checkpoint_name: str = "") -> None:
        self.folder, self.checkpoint_name = folder, checkpoint_name
        try:
            self.state, self.version = read_state(folder)
            self.listing = Survey(folder, entries=prefixes.listing(folder))
        except PermissionDeniedError as denial:
            if folder.filesystem.guarantees.real_directories:
                raise
            raise PermissionDeniedError(
                "a training folder has to be listed and read, which takes s3:ListBucket and "
                f"s3:GetObject on S3, or storage.objects.list and get on GCS: {denial.message}",
                uri=folder.uri,
            ) from denial
        state = self.state or CheckpointState("")
        listed = state.all_model_checkpoint_paths
        self.paths = [*listed, state.model_checkpoint_path] if self.state else []
        """The listed paths as they are written, with the latest last."""
        self.saved_at: dict[str, float] = {}
        """Those that are here, in the order of pruning: any set aside, then oldest first."""
        times = dict(zip(listed, state.all_model_checkpoint_timestamps, strict=False))
        for written in self.paths:
            name = ntpath.basename(written)
            if self.index(name) and (name == written or self._leads_here(written)):
                self.saved_at.pop(name, None)  # The latest is last, wherever it is listed.
                self.saved_at[name] = times.get(written, self.modified_at(name))
        keeps, aside, prunes = (state._notes.get(verb, {}) for verb in (KEEPS, SETS_ASIDE, PRUNES))
        self.kept = {name: set(reasons) for name, reasons in keeps.items()}
        self.aside = {name: words[0] for name, words in aside.items()}
        self.run_before = {k: list(names) for k, names in state._notes.get(RUN_BEFORE, {}).items()}
        self.rolled_back = {k: words[0] for k, words in state._notes.get(ROLLED_BACK, {}).items()}
        doomed = ((name, Doomed(words[0], frozenset(words[1:]))) for name, words in prunes.items())
        self.pruning = {name: each for name, each in doomed if self._is_unfinished(name, each)}
        self.preserved_until = state.last_preserved_timestamp
        """TensorFlow's manager deletes no checkpoint that was saved at or before this time."""

    def number(self, name: str) -> int:
        """Return a checkpoint's number, or -1 if it has another name."""
        digits = name.removeprefix(f"{self.checkpoint_name}-")
        return int(digits) if digits != name and digits.isascii() and digits.isdigit() else -1

    def own(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.number(name) >= 0]

    def listed(self) -> list[str]:
        """Return our listed checkpoints that are not set aside, oldest first."""
        return [name for name in self.own(self.saved_at) if name not in self.aside]

    def unlisted(self) -> list[str]:
        """Return ours that are neither listed nor being deleted, in order of number."""
        whole = map(V2_LAYOUT.checkpoint_name, filter(V2_LAYOUT.is_manifest, self.listing.files))
        known = {*self.saved_at, *self.pruning}
        return sorted(self.own(name for name in whole if name not in known), key=self.number)

    def current(self) -> list[str]:
        """Return the run as it stands, oldest first. Without a state file, the numbers tell."""
        return self.listed() if self.state else self.unlisted()

    def past(self, name: str) -> list[str]:
        """Return the listed steps that led to a checkpoint, oldest first, set aside or not."""
        run = self.listed()
        if rollback := self.aside.get(name):
            run = self.run_before.get(rollback, [])
            if name not in run:  # It was not listed then, so only the times can tell.
                alike = (n for n in self.saved_at if self.aside.get(n, rollback) == rollback)
                run = sorted(self.own(alike), key=self.saved_at.__getitem__)
        earlier = takewhile(name.__ne__, run)
        return [n for n in earlier if n in self.saved_at and self.number(n) < self.number(name)]

    def head(self, name: str = "") -> Head:
        """Return where the run stands, or a job that goes on from that checkpoint."""
        name = name or next(reversed(self.current()), "")
        time = self.saved_at.get(name) or (self.modified_at(name) if self.index(name) else 0)
        return Head(name, time, self.rolled_back.get(self.checkpoint_name, ""), Origin())

    def highest(self) -> int:
        """Return the highest number that the run is known to have reached, or -1."""
        return max(map(self.number, [*self.saved_at, *self.aside]), default=-1)

    def resumable(self) -> str | None:
        """Return the checkpoint to go on from, even if it is listed but missing."""
        if not (self.state or self.listing.files):
            latest.require_store(self.folder)
        # The first save may have been killed just before it was listed.
        return next(reversed(self.own(map(ntpath.basename, self.paths)) or self.unlisted()), None)

    def find(self, number: int) -> str:
        """Return the name of the checkpoint with a number, whether or not it is listed."""
        there = [*self.own(self.saved_at), *self.unlisted()]
        for name in there:
            if self.number(name) == number:
                return name
        numbers = prefixes.name_list([str(n) for n in sorted(map(self.number, there))[::-1]])
        raise NotFoundError(
            f"there is no checkpoint {number}; the folder has {numbers or 'none'}",
            uri=self.folder.child(f"{self.checkpoint_name}-{number}").uri,
        )

    def next_number(self) -> int:
        # A V2 index, even a renamed one, a V1 file or a V1 shard.
        ending = r"(?:(?:\D.*)?\.index.*|-\d+-of-\d+)?"
        numbered = re.compile(rf"{re.escape(self.checkpoint_name)}-([0-9]+){ending}")
        matches = filter(None, map(numbered.fullmatch, self.listing.files))
        # Shards that the state file lists were a whole checkpoint once.
        listed = filter(self.files_of, map(ntpath.basename, self.paths))
        return 1 + max([0, *(int(match[1]) for match in matches), *map(self.number, listed)])

    def index(self, name: str) -> FileStatistics | None:
        return self.listing.files.get(name + INDEX_SUFFIX)

    def modified_at(self, name: str) -> float:
        return self.listing.files[name + INDEX_SUFFIX].mtime_nsec / 1e9

    def files_of(self, name: str) -> dict[str, FileStatistics]:
        """Return a checkpoint's shards, of any save, and its companions."""
        saves = self.listing.saves(V2_LAYOUT).get(name, {}).values()
        return self.listing.among([*chain.from_iterable(saves), *V2_LAYOUT.companions(name)])

    def has_shards(self, name: str) -> bool:
        """Tell whether all the shards of some save of a name are there."""
        saves = self.listing.saves(V2_LAYOUT).get(name, {})
        return any(len(shards) == total for total, shards in saves.items())

    def write(self) -> None:
        """Replace the state file. Raise one of ``CONFLICTS`` if another writer has done so."""
        names, times = list(self.saved_at), list(self.saved_at.values())
        state = CheckpointState(names[-1], names, times, self.preserved_until or min(times) - 1)
        runs = {
            rollback: [name for name in run if name in self.saved_at]
            for rollback, run in self.run_before.items()
            if rollback in self.aside.values()
        }
        state._notes = {
            KEEPS: {name: sorted(self.kept[name]) for name in names if self.kept.get(name)},
            SETS_ASIDE: {name: [rollback] for name, rollback in self.aside.items()},
            RUN_BEFORE: {rollback: run for rollback, run in runs.items() if run},
            ROLLED_BACK: {series: [rollback] for series, rollback in self.rolled_back.items()},
            PRUNES: {name: [index, *sorted(rest)] for name, (index, rest) in self.pruning.items()},
        }
        file, content = self.folder.child(STATE_NAME), encode_state(state)
        # It is the same when each rank of a job rolls back.
        if not (self.state and content == encode_state(self.state)):
            stored = write_durably(file, content, if_absent=not self.state, if_version=self.version)
            self.state, self.version = state, stored.version if stored else None

    def _leads_here(self, written: str) -> bool:
        found = latest.locate(self.folder, written)
        return found is not None and found.parent.canonical() == self.folder

    def _is_unfinished(self, name: str, doomed: Doomed) -> bool:
        """Tell whether a doomed checkpoint is still there, in whole or part, and not put back."""
        if name in self.saved_at:
            return False
        if not (index := self.index(name)):
            return any(map(doomed.has, self.files_of(name).values()))
        noted = self.listing.files.get(STATE_NAME, index)
        return doomed.has_index(index) and index.mtime_nsec <= noted.mtime_nsec


def read_state(folder: Location) -> tuple[CheckpointState | None, str | None]:
    """Return the state and its version. Unlike a reader, it raises if none could be written."""
    try:
        return latest.read_state_file(folder.child(STATE_NAME))
    except FileNotFoundError:
        return None, None


def write_durably(file: Location, content: bytes, **conditions: Any) -> FileStatistics | None:
    """Write a small file, and clear away the staging files that its killed writers left."""
    staging = staging_files(file.parent, [file.name])
    with create_file(file.filesystem, file.path, replace_link=True, **conditions) as opened:
        opened.append(content)
        opened.sync()
    discard_quietly(file.parent, staging)
    return opened.published
