"""Which files are a TensorFlow checkpoint.

A V2 index does not hold its shards' names, only their count. So a save that replaces another takes
another count, and the count in a shard's name tells which save wrote it. A prefix may be empty, as
in ``weights/.index``.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from tensorvfs.checkpoint.formats.layout import Layout, Owner
from tensorvfs.checkpoint.formats.tensorflow.lineage import later_steps, listed_names
from tensorvfs.checkpoint.formats.tensorflow.messages import MAX_SHARDS, parse_header
from tensorvfs.checkpoint.formats.tensorflow.state import (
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
        return listed_names(parse_state(pointer))

    def later(self, pointer: bytes, other: bytes) -> Mapping[str, str]:
        return later_steps(parse_state(pointer), parse_state(other))


def _shard_count(index: bytes) -> int:
    return int(parse_header(*read_table(index, blocks=1)).num_shards)


V2_LAYOUT = V2Layout()
