"""Which files are a TensorFlow checkpoint.

A V2 index does not hold its shards' names, only their count. So a save that replaces another takes
another count, and the count in a shard's name tells which save wrote it. A prefix may be empty, as
in ``weights/.index``.
"""

from __future__ import annotations

import math
import ntpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorvfs.checkpoint.formats.layout import Layout, Owner
from tensorvfs.checkpoint.formats.tensorflow.messages import MAX_SHARDS, parse_header
from tensorvfs.checkpoint.formats.tensorflow.state import (
    ROLLED_BACK,
    SETS_ASIDE,
    CheckpointState,
    parse_state,
)
from tensorvfs.checkpoint.formats.tensorflow.table import build_table, read_index, read_table
from tensorvfs.checkpoint.model.faults import Malformed

INDEX_SUFFIX = ".index"
META_SUFFIX = ".meta"
STATE_NAME = "checkpoint"
STAMP = slice(-24, -8)
"""The end of the padding in an index's footer."""

_SHARD = re.compile(r"(.*)\.data-([0-9]{5})-of-([0-9]{5})", re.DOTALL)
_STEP = re.compile(r"(.*)-([0-9]{1,30})", re.DOTALL)
_V1_SHARD = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})", re.DOTALL)


class ShardName(NamedTuple):
    prefix: str
    number: int
    shard_count: int


def shard_name(prefix: str, number: int, count: int) -> str:
    return f"{prefix}.data-{number:05d}-of-{count:05d}"


def v1_shard_names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}-{number:05d}-of-{count:05d}" for number in range(count)]


def parse_shard(name: str) -> ShardName | None:
    """Take a V2 data file's name apart, or return None for any other name."""
    return _parse(_SHARD, name)


def parse_v1_shard(name: str) -> ShardName | None:
    return None if _SHARD.fullmatch(name) else _parse(_V1_SHARD, name)


def _parse(pattern: re.Pattern[str], name: str) -> ShardName | None:
    match = pattern.fullmatch(name)
    if match and int(match[2]) < int(match[3]):
        return ShardName(match[1], int(match[2]), int(match[3]))
    return None


class V2Layout(Layout):
    shares_files = False
    ignores_trailing_bytes = True
    pointer = STATE_NAME

    def is_manifest(self, name: str) -> bool:
        return name.endswith(INDEX_SUFFIX)

    def files(self, checkpoint: str, manifest: bytes) -> list[str]:
        return self.names(checkpoint, _shard_count(manifest))

    def read(self, read: Callable[[int, int], bytes], length: int) -> bytes:
        return read_index(read, length)

    def checkpoint_name(self, manifest: str) -> str:
        return manifest.removesuffix(INDEX_SUFFIX)

    def manifest_names(self, checkpoint: str) -> list[str]:
        return [checkpoint + INDEX_SUFFIX]

    def common_start(self, checkpoint: str) -> str:
        return checkpoint

    def companions(self, checkpoint: str) -> list[str]:
        return [checkpoint + META_SUFFIX]

    def names(self, checkpoint: str, count: int) -> list[str]:
        return [shard_name(checkpoint, number, count) for number in range(count)]

    def fresh_names(
        self, checkpoint: str, files: Sequence[str], seed: bytes
    ) -> Iterable[list[str]]:
        # TensorFlow would accept gaps, but OpenVINO and other readers open every shard.
        return (self.names(checkpoint, count) for count in range(len(files) + 1, MAX_SHARDS + 1))

    def renamed(self, manifest: bytes, old: Sequence[str], new: Sequence[str]) -> bytes:
        if len(old) == len(new):
            return manifest
        keys, values = read_table(manifest)
        header = parse_header(keys, values)
        header.num_shards = len(new)
        return build_table(list(zip(keys, [header.SerializeToString(), *values[1:]], strict=True)))

    def owner(self, name: str) -> Owner | None:
        shard = parse_shard(name)
        return Owner(shard.prefix, shard.shard_count) if shard else None

    def stamp(self, manifest: bytes) -> bytes:
        return manifest[STAMP]

    def stamped(self, manifest: bytes, stamp: bytes) -> bytes:
        return manifest[: STAMP.start] + stamp + manifest[STAMP.stop :]

    def listed_by_renamed(
        self, names: Collection[str], read: Callable[[str], bytes]
    ) -> Container[str]:
        """An index with no shards, such as ``model (1).index``, may own any of its count."""
        owners = {name: owner for name in names if (owner := self.owner(name))}
        with_shards = {owner.checkpoint + INDEX_SUFFIX for owner in owners.values()}
        counts = set()
        for name in names:
            if INDEX_SUFFIX in name and name not in with_shards and not name.startswith("._"):
                with suppress(Malformed):
                    counts.add(_shard_count(read(name)))
        return {name for name, owner in owners.items() if owner.save in counts}

    def latest(self, pointer: bytes) -> str:
        return self.kept(pointer)[-1]

    def kept(self, pointer: bytes) -> Sequence[str]:
        return _listed(parse_state(pointer))

    def later(self, pointer: bytes, other: bytes) -> Mapping[str, str]:
        ours, theirs = _runs(parse_state(pointer)), _runs(parse_state(other))
        newest = max((run.newest for run in theirs.values()), default=0)
        return {
            name: reason
            for series, run in ours.items()
            for name, reason in run.ahead_of(theirs.get(series) or _Run(newest=newest))
        }


@dataclass
class _Run:
    """What a state file tells of one series of numbered checkpoints."""

    saves: dict[str, tuple[int, float]] = field(default_factory=dict)
    """The number and time of each step that is not set aside, with the latest last."""
    reach: float = math.inf
    """The number of its latest step, or of a higher one that it has set aside."""
    newest: float = 0
    rollbacks: int = 0

    def ahead_of(self, other: _Run) -> Iterator[tuple[str, str]]:
        """Yield the steps that another cannot have come after, each with what shows that."""
        if not self.saves:
            return
        latest, save = next(reversed(self.saves.items()))
        # Clocks differ, so they decide nothing if the other has seen the very same save.
        is_newer = other.saves.get(latest) != save and save[1] > other.newest > 0
        for name, (number, time) in self.saves.items():
            if number > other.reach and name not in other.saves:
                yield name, "by its number"
            elif is_newer and time > other.newest:
                yield name, "by the clocks of the machines that saved them"
            elif (
                name == latest and self.rollbacks > other.rollbacks and self.newest >= other.newest
            ):
                yield name, "by a rollback"


def _listed(state: CheckpointState) -> list[str]:
    written = [*state.all_model_checkpoint_paths, state.model_checkpoint_path]
    paths = (each.replace("\\", "/") for each in written)
    return [ntpath.basename(each) if re.match(r"/|.*:|\.\.?/", each) else each for each in paths]


def _runs(state: CheckpointState) -> dict[str, _Run]:
    names, aside = _listed(state), state._notes.get(SETS_ASIDE, {})
    times = dict(zip(names[:-1], state.all_model_checkpoint_timestamps, strict=False))
    runs: dict[str, _Run] = defaultdict(lambda: _Run(reach=-1))
    for step in filter(None, map(_STEP.fullmatch, [*names, *aside])):
        run, name, number, time = runs[step[1]], step[0], int(step[2]), times.get(step[0], 0)
        run.newest = max(run.newest, time)
        run.saves.pop(name, None)
        if name not in aside:
            run.saves[name] = number, time
        run.reach = max(run.reach, number) if name in aside else number
    for series, (serial, *_) in state._notes.get(ROLLED_BACK, {}).items():
        if series in runs and serial.isdecimal():
            runs[series].rollbacks = int(serial[:30])
    return runs


def _shard_count(index: bytes) -> int:
    return int(parse_header(*read_table(index, blocks=1)).num_shards)


V2_LAYOUT = V2Layout()
