"""TensorFlow's V1 format: tables of protobuf values, each file with its own list of slices."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint.formats import foreign
from tensorvfs.checkpoint.formats.contract import Format, Index, Match, ReadRanges
from tensorvfs.checkpoint.formats.probe import Probe, files_of, location_of
from tensorvfs.checkpoint.formats.tensorflow import layout, messages, slices, table
from tensorvfs.checkpoint.formats.tensorflow.v1_blocks import FIELDS, Blocks, BlockValue
from tensorvfs.checkpoint.model.chunks import Chunk, Spec
from tensorvfs.checkpoint.model.faults import Malformed, MissingShardError
from tensorvfs.errors import InvalidArgumentError, UnimplementedError

_PATTERN = re.compile(r"(.*)-\?{5}-of-([0-9]{5})", re.DOTALL)


def pattern(prefix: str, count: int) -> str:
    """Give the name by which TensorFlow calls a checkpoint of shards."""
    return f"{prefix}-?????-of-{count:05d}"


def parse_pattern(name: str) -> tuple[str, int] | None:
    """Give the prefix and the number of shards, from their pattern or from one shard's name."""
    if shard := layout.parse_v1_shard(name):
        return shard.prefix, shard.shard_count
    match = _PATTERN.fullmatch(name)
    return (match[1], int(match[2])) if match else None


class V1Format(Format):
    name = "tensorflow"

    def detect(self, probe: Probe) -> Match | None:
        """Know a file; or shards by one of them, their pattern or their prefix; or a graph's."""
        if probe.name.endswith(layout.META_SUFFIX):
            prefix = probe.sibling(probe.name.removesuffix(layout.META_SUFFIX))
            if match := self.detect(prefix):
                return match
        if not parse_pattern(probe.name) and probe.is_file:
            return Match(probe) if table.has_marks(probe) else None
        return self.shards_at(probe) if probe.name else None

    def shards_at(self, probe: Probe) -> Match | None:
        """Find shards by their names alone."""
        named = parse_pattern(probe.name)
        prefix = named[0] if named else probe.name
        listed = probe.siblings(f"{prefix}-")
        shards = filter(None, map(layout.parse_v1_shard, listed))
        counts = {each.shard_count for each in shards if each.prefix == prefix}
        if named:
            first = probe.sibling(f"{prefix}-00000-of-{named[1]:05d}")
            counts = {named[1]} if named[1] in counts or (not listed and first.is_file) else set()
        names = [pattern(prefix, count) for count in sorted(counts)]
        if len(names) > 1:
            message = f"it could mean {len(names)} checkpoints; name one of: {', '.join(names)}"
            uri = location_of(probe).uri
            raise InvalidArgumentError(message, operation="load_checkpoint", uri=uri)
        return Match(probe.sibling(names[0])) if names else None

    def open(self, match: Match) -> Index:
        sharded = parse_pattern(match.probe.name)
        names = layout.v1_shard_names(*sharded) if sharded else [match.probe.name]
        threads = files_of(match.probe).folder.filesystem.read_hints.parallelism
        index, files = V1Index(names), list(map(match.probe.sibling, names))
        for file, listing in zip(files, map_all(index.read_listing, files, threads), strict=True):
            with file.naming_faults():
                index.add(listing)
        index.sort()
        return index


class _Listing(NamedTuple):
    """One file's list of slices, and its blocks, each with a key that none of its own exceeds."""

    file: str
    meta: Any
    last_keys: list[bytes]
    handles: list[table.BlockHandle]


class V1Index(Index):
    """The merged lists of a checkpoint's files. A chunk is a whole block until it is located."""

    crc = "crc32c"
    shares_bytes = True

    def __init__(self, files: list[str]) -> None:
        self.files = files
        self.specs: dict[str, Spec] = {}
        self._listed: dict[str, list[tuple[_Listing, Any]]] = {}
        self._blocks = Blocks()

    def read_listing(self, file: Probe) -> _Listing:
        if not file.is_file:
            message = "this shard is missing, and with it the list of its tensors"
            raise MissingShardError(message, operation="load_checkpoint", uri=location_of(file).uri)
        with file.naming_faults():
            if not table.has_marks(file):
                raise foreign.refusal(file)
            last_keys, handles = table.read_directory(file.read, file.size)
            if not handles:
                raise Malformed("it has no list of tensors")
            value = self._blocks.first_value(file, handles[0].stop)
            if value and value[0] != ord("\n"):
                raise Malformed("it is the index of a V2 checkpoint; its name must end in .index")
            meta = messages.parse("V1Value", value).meta
            messages.check_version(meta.versions)
        return _Listing(file.name, meta, last_keys, handles)

    def add(self, listing: _Listing) -> None:
        for tensor in listing.meta.tensor:
            name = messages.decode_name(tensor.name)
            spec = messages.parse_spec(tensor.type, tensor.shape)
            if self.specs.setdefault(name, spec) != spec:
                raise Malformed(f"tensor {name!r} is listed with two types or shapes")
            self._listed.setdefault(name, []).append((listing, tensor))

    def sort(self) -> None:
        """Put the names in order, once every file is added."""
        self.specs = dict(sorted(self.specs.items()))

    def chunks(self, name: str) -> list[Chunk]:
        spec, chunks = self.specs[name], []
        if spec.dtype.name not in FIELDS:
            raise UnimplementedError(f"it has the type {spec.dtype}, which V1 cannot store")
        for (file, _, last_keys, handles), tensor in self._listed[name]:
            for message in tensor.slice:
                extents = slices.read_extents(message)
                box = slices.box_of(extents, spec.shape)
                key = slices.slice_key(tensor.name, extents)
                if (number := bisect_left(last_keys, key)) == len(handles):
                    raise Malformed(f"its slice {box} has no entry")
                offset, size = handles[number].offset, handles[number].stop - handles[number].offset
                is_whole = box.shape == spec.shape and not any(box.start)
                codec = BlockValue(self._blocks, key)
                chunks.append(
                    Chunk(name, spec, file, offset, size, None if is_whole else box, codec=codec)
                )
        return chunks

    def locate(self, chunks: Sequence[Chunk], read: ReadRanges) -> Sequence[Chunk]:
        return self._blocks.locate(chunks, read)

    def stored_size(self, name: str) -> int | None:
        return None if self.specs[name].dtype.name in FIELDS else 0
