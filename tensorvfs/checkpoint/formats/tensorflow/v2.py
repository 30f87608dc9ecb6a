"""TensorFlow's V2 format: data shards, and an index with an entry for each tensor and slice."""

from __future__ import annotations

import re
from array import array
from bisect import bisect_left
from contextlib import suppress
from functools import cache, cached_property
from itertools import repeat
from operator import attrgetter
from typing import Any

from tensorvfs.base import native
from tensorvfs.base.crc32c import unmask
from tensorvfs.checkpoint.formats import foreign
from tensorvfs.checkpoint.formats.contract import Format, Index, Match
from tensorvfs.checkpoint.formats.probe import Probe
from tensorvfs.checkpoint.formats.tensorflow import messages, table
from tensorvfs.checkpoint.formats.tensorflow.layout import (
    INDEX_SUFFIX,
    STAMP,
    V2_LAYOUT,
    shard_name,
)
from tensorvfs.checkpoint.formats.tensorflow.payloads import Elements
from tensorvfs.checkpoint.formats.tensorflow.table import MAX_INDEX_BYTES, read_table
from tensorvfs.checkpoint.formats.wire import varint
from tensorvfs.checkpoint.formats.writer import Writer
from tensorvfs.checkpoint.model.block_checksums import BlockChecksums, stored_length
from tensorvfs.checkpoint.model.boxes import Box
from tensorvfs.checkpoint.model.chunks import Chunk, HasExtents, HasSliceLookup, Spec
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.errors import PermissionDeniedError

COMPANION = re.compile(r"(.*)\.(?:index|meta|data-[\d?*]+-of-[\d?*]+)", re.DOTALL)
"""A file that lies beside a prefix, or the pattern of its shards."""
_DTYPE, _SHAPE = attrgetter("dtype"), attrgetter("shape")


class V2Format(Format):
    name = "tensorflow"
    layout = V2_LAYOUT

    def writer(self) -> Writer:
        from tensorvfs.checkpoint.formats.tensorflow.v2_writer import V2Writer

        return V2Writer()

    def detect(self, probe: Probe) -> Match | None:
        """Know a checkpoint by its prefix, or by any of its files."""
        if match := self.at_prefix(probe):
            return match
        companion = COMPANION.fullmatch(probe.name)
        if not companion or (probe.name.endswith(INDEX_SUFFIX) and not table.has_marks(probe)):
            return None
        return self.at_prefix(probe.sibling(companion[1]))

    def at_prefix(self, prefix: Probe) -> Match | None:
        try:
            return Match(prefix) if prefix.sibling(prefix.name + INDEX_SUFFIX).is_file else None
        except PermissionDeniedError as denial:
            # To those who may not list it, a bucket denies every name that it lacks.
            with suppress(PermissionDeniedError):
                if prefix.is_file:
                    return None
            raise denial

    def open(self, match: Match) -> Index:
        file = match.probe.sibling(match.probe.name + INDEX_SUFFIX)
        with file.naming_faults():
            try:
                return V2Index(match.probe.name, table.read_index(file.read, file.size))
            except Malformed:
                if file.size > MAX_INDEX_BYTES or table.has_marks(file):
                    raise
                raise foreign.refusal(file) from None


class V2Index(Index, HasExtents, HasSliceLookup):
    """What is wrong with one tensor's chunks is raised only when they are asked for."""

    version = 2
    crc = "crc32c"

    def __init__(self, prefix: str, content: bytes) -> None:
        keys, values = read_table(content)
        header = messages.parse_header(keys, values)
        messages.check_version(header.version)
        self.listing, self._prefix = content, prefix
        self.has_linked_files = bool(header.shard_versions)
        self._shard_count: int = header.num_shards
        self._shard_names: dict[int, str] = {}
        self._is_big_endian: bool = header.endianness == 1

        first_name = bisect_left(keys, b"\1")
        self._slice_entries = dict(zip(keys[1:first_name], values[1:first_name], strict=True))
        # Listing 20,000 tensors has to keep up with C++, so the loops here run inside map().
        names = list(
            map(bytes.decode, keys[first_name:], repeat("utf-8"), repeat("surrogateescape"))
        )
        self._values = values[first_name:]
        self._extents: bytes | None = None
        if native.kernels:
            heads, self._extents = native.kernels.split_entries(self._values)
            specs = map(cache(_spec_of), heads)
        else:
            entries = list(_parse_entries(self._values))
            specs = map(messages.parse_spec, map(_DTYPE, entries), map(_SHAPE, entries))
        self.specs: dict[str, Spec] = {}
        try:
            self.specs.update(zip(names, specs, strict=True))
        except Malformed as error:
            raise Malformed(f"tensor {names[len(self.specs)]!r}: {error}") from error

    def extents(self) -> bytes | None:
        if self._extents is None:
            rows = array("q")
            for entry in _parse_entries(self._values):
                shard = -1 if entry.slices else entry.shard_id
                rows.extend((shard, entry.offset, entry.size, unmask(entry.crc32c)))
            self._extents = rows.tobytes()
        return None if self._is_big_endian else self._extents

    @cached_property
    def files(self) -> list[str]:  # type: ignore[override]
        return [*V2_LAYOUT.names(self._prefix, self._shard_count), self._prefix + INDEX_SUFFIX]

    @cached_property
    def _entries(self) -> dict[str, bytes]:
        return dict(zip(self.specs, self._values, strict=True))

    def chunks(self, name: str) -> list[Chunk]:
        entry, spec = messages.parse("Entry", self._entries[name]), self.specs[name]
        if not self._slice_entries or not entry.slices:
            return [self._chunk(name, spec, entry, None)]
        return [self._slice(name, messages.read_extents(message)) for message in entry.slices]

    def chunk_at(self, name: str, box: Box) -> Chunk | None:
        extents = messages.extents_of(box, self.specs[name].shape)
        with suppress(Malformed):
            chunk = self._slice(name, extents)
            # Another tool may have stored the tensor anew, and left the entries of its slices.
            listed = messages.MESSAGES["Entry"](slices=[messages.extents_message(extents)])
            return chunk if listed.SerializeToString() in self._entries[name] else None
        return None

    def _slice(self, name: str, extents: messages.Extents) -> Chunk:
        spec = self.specs[name]
        box = messages.box_of(extents, spec.shape)
        value = self._slice_entries.get(messages.slice_key(messages.encode_name(name), extents))
        if value is None:
            raise Malformed(f"its slice {box} has no entry")
        stored = messages.parse("Entry", value)
        if messages.parse_spec(stored.dtype, stored.shape) != (spec.dtype, box.shape):
            raise Malformed(f"its slice {box} is stored with another type or shape")
        return self._chunk(name, spec, stored, box)

    def significant(self, listing: bytes) -> bytes:
        return listing[: STAMP.stop - 8]  # A fence changes the second half of the stamp.

    def _chunk(self, name: str, spec: Spec, entry: Any, box: Box | None) -> Chunk:
        file = self._shard_names.get(entry.shard_id) or self._shard_name(entry.shard_id)
        place = (name, spec, file, entry.offset, entry.size, box)
        if not spec.dtype.size:
            return Chunk(*place, codec=Elements(entry.crc32c, self._is_big_endian))
        blocks = _blocks_of(entry) if entry.block_size else ()
        # This is twice as fast as the constructor, which counts when tensors are tiny.
        rest = (unmask(entry.crc32c), blocks, None, self._is_big_endian, None)
        return tuple.__new__(Chunk, place + rest)

    def _shard_name(self, shard: int) -> str:
        if not 0 <= shard < self._shard_count:
            raise Malformed(f"it names shard {shard} of {self._shard_count}")
        name = shard_name(self._prefix, shard, self._shard_count)
        return self._shard_names.setdefault(shard, name)


def _blocks_of(entry: Any) -> BlockChecksums | tuple[()]:
    """Return the CRCs of an entry's blocks, unless they are stale.

    Protobuf keeps fields that it does not know, so they pass through TensorFlow's merging, and
    through a tool that stores new values. That has to renew the entry's own CRC, which the last
    block's then contradicts.
    """
    blocks = BlockChecksums(entry.offset, entry.size, entry.block_size, entry.block_crcs)
    fits = len(blocks.stored) == stored_length(entry.size, entry.block_size)
    return blocks if fits and blocks.crc == unmask(entry.crc32c) else ()


def _spec_of(value: bytes) -> Spec:
    entry = messages.parse("Entry", value)
    return messages.parse_spec(entry.dtype, entry.shape)


def _parse_entries(values: list[bytes]) -> Any:
    """Parse all the entries in one call, as the elements of one list."""
    sizes = list(map(len, values))
    heads = {size: b"\n" + varint(size) for size in set(sizes)}
    framed = [b""] * (2 * len(values))
    framed[::2], framed[1::2] = map(heads.__getitem__, sizes), values
    return messages.parse("Entries", b"".join(framed)).entry
