"""TensorFlow's V1 format: tables of protobuf values, each file with its own list of slices.

A block closes once it passes 256 KiB, so a large one is one large value, perhaps after some
small ones. Its head is enough to find them all, and the large one can go straight to its array.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tensorvfs.base.batches import batches
from tensorvfs.base.crc32c import CRCS, crc32c, unmask
from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint.formats import foreign
from tensorvfs.checkpoint.formats.contract import Format, Index, Match, ReadRanges
from tensorvfs.checkpoint.formats.probe import Probe, hints_of, location_of, require_file
from tensorvfs.checkpoint.formats.tensorflow import layout, messages, table
from tensorvfs.checkpoint.formats.wire import decode_repeated, fields_in
from tensorvfs.checkpoint.model.arrays import Array
from tensorvfs.checkpoint.model.chunks import Checksum, Chunk, Codec, Spec
from tensorvfs.checkpoint.model.faults import Malformed, prefixing
from tensorvfs.errors import InvalidArgumentError, UnimplementedError
from tensorvfs.files.ranges.planner import Span
from tensorvfs.filesystem_api.files import Bytes

_PATTERN = re.compile(r"(.*)-\?{5}-of-([0-9]{5})", re.DOTALL)


_RAW_FIELDS = {"float32": 5, "float64": 6, "complex64": 9, "complex128": 12}
"""The packed fields whose bytes are already those of the array."""
_VARINT_FIELDS = {
    **dict.fromkeys(("int8", "int16", "int32", "uint8", "uint16"), 7),
    **dict.fromkeys(("qint8", "quint8", "qint16", "quint16", "qint32"), 7),
    "int64": 10,
    "bool": 11,
    "float16": 13,
}
FIELDS = {**_RAW_FIELDS, **_VARINT_FIELDS, "string": 8}

_SAVED_SLICE_FIELD, _TENSOR_FIELD = 2, 3
_HEAD_SIZE = table.BLOCK_SIZE + (8 << 10)
_TAIL_SIZE = 4 << 10
_SHORT_ENDING = 64
_LARGEST_WHOLE_BLOCK = 1 << 20
_HEADS_AT_ONCE = 32 << 20
_LARGEST_UNPROBED_BLOCK = 16 << 20


def pattern(prefix: str, count: int) -> str:
    """Return the name by which TensorFlow calls a checkpoint of shards."""
    return f"{prefix}-?????-of-{count:05d}"


def parse_pattern(name: str) -> tuple[str, int] | None:
    """Return the prefix and the number of shards, from their pattern or from one shard's name."""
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
        return V1Index(list(map(match.probe.sibling, names)))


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

    def __init__(self, files: list[Probe]) -> None:
        self.files = [file.name for file in files]
        self._listed: dict[str, list[tuple[_Listing, Any]]] = {}
        self._blocks = _Blocks()
        specs: dict[str, Spec] = {}
        listings = map_all(self._read_listing, files, hints_of(files[0]).parallelism)
        for file, listing in zip(files, listings, strict=True):
            with file.naming_faults():
                for tensor in listing.meta.tensor:
                    name = messages.decode_name(tensor.name)
                    spec = messages.parse_spec(tensor.type, tensor.shape)
                    if specs.setdefault(name, spec) != spec:
                        raise Malformed(f"tensor {name!r} is listed with two types or shapes")
                    self._listed.setdefault(name, []).append((listing, tensor))
        self.specs = dict(sorted(specs.items()))

    def _read_listing(self, file: Probe) -> _Listing:
        require_file(file, "this shard is missing, and with it the list of its tensors")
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

    def chunks(self, name: str) -> list[Chunk]:
        spec, chunks = self.specs[name], []
        if spec.dtype.name not in FIELDS:
            raise UnimplementedError(f"it has the type {spec.dtype}, which V1 cannot store")
        for (file, _, last_keys, handles), tensor in self._listed[name]:
            for message in tensor.slice:
                extents = messages.read_extents(message)
                box = messages.box_of(extents, spec.shape)
                key = messages.slice_key(tensor.name, extents)
                if (number := bisect_left(last_keys, key)) == len(handles):
                    raise Malformed(f"its slice {box} has no entry")
                offset, size = handles[number].offset, handles[number].stop - handles[number].offset
                is_whole = box.shape == spec.shape and not any(box.start)
                codec = _BlockValue(self._blocks, key)
                chunks.append(
                    Chunk(name, spec, file, offset, size, None if is_whole else box, codec=codec)
                )
        return chunks

    def locate(self, chunks: Sequence[Chunk], read: ReadRanges) -> Sequence[Chunk]:
        return self._blocks.locate(chunks, read)

    def stored_size(self, name: str) -> int | None:
        return None if self.specs[name].dtype.name in FIELDS else 0


class _DataBlock(NamedTuple):
    """A parsed block, or just the head of a large one."""

    span: Span
    content: Bytes
    values: dict[bytes, tuple[int, int]]

    def find(self, key: bytes) -> tuple[int, int]:
        if key not in self.values:
            raise Malformed(f"the block at offset {self.span.offset} lacks an entry it should have")
        return self.values[key]

    def element_spans(self, key: bytes, field: int) -> list[tuple[int, int]]:
        """Return where each run of a value's elements lies: one packed run, or each string."""
        spans = [self.find(key)]
        for wanted in (_SAVED_SLICE_FIELD, _TENSOR_FIELD, field):
            spans = [
                (low, high)
                for start, stop in spans
                for number, low, high in fields_in(self.content, start, stop)
                if number == wanted
            ]
        return spans


class _Blocks:
    """Parses one checkpoint's blocks. It keeps the last, which the next tensor often shares."""

    def __init__(self) -> None:
        self._last: _DataBlock | None = None

    def parse(self, span: Span, stored: Iterator[Bytes], key: bytes) -> _DataBlock:
        """Return a checked block, for the value of this key."""
        block = self._last
        if not block or block.span != span:
            content = table.open_block(b"".join(stored), span.offset)
            block = _parsed(span, content, table.entries_stop(content, len(content)))
        is_spent = len(block.content) > _LARGEST_WHOLE_BLOCK and key == max(
            block.values, default=key
        )
        self._last = None if is_spent else block
        return block

    def first_value(self, file: Probe, size: int) -> bytes:
        """Return the list of slices, checked. Its block may go on with a huge value."""
        span = Span(file.name, 0, size)
        if size > _LARGEST_UNPROBED_BLOCK:
            tail = file.read(size - _TAIL_SIZE, _TAIL_SIZE)
            block = _head_of(span, file.read(0, _HEAD_SIZE), tail)
            if block and block.find(b"")[1] <= _HEAD_SIZE:
                crc, step = 0, _LARGEST_UNPROBED_BLOCK
                for low in range(0, size - 4, step):
                    crc = crc32c(file.read_many([(low, min(step, size - 4 - low))])[0], crc)
                table.check_block(crc, tail, 0)
                return bytes(block.content[slice(*block.find(b""))])
        block = self.parse(span, iter(file.read_many([(0, size)])), b"")
        if size > _LARGEST_WHOLE_BLOCK:
            self._last = None
        return bytes(block.content[slice(*block.find(b""))])

    def locate(self, chunks: Sequence[Chunk], read: ReadRanges) -> list[Chunk]:
        """Narrow chunks of large blocks to their values, and read no block that is at hand."""
        located, last = list(chunks), self._last
        large: dict[Span, list[int]] = {}
        for position, chunk in enumerate(chunks):
            span = Span(chunk.file, chunk.offset, chunk.size)
            if last and last.span == span:
                located[position] = chunk._replace(
                    size=0, codec=_BlockValue(self, _key(chunk), last)
                )
            elif span.size > _LARGEST_WHOLE_BLOCK and chunk.spec.dtype.size:
                large.setdefault(span, []).append(position)
        for spans in batches(large, lambda span: _HEAD_SIZE, _HEADS_AT_ONCE):
            heads = [(file, offset, _HEAD_SIZE) for file, offset, _ in spans]
            tails = [(file, offset + size - _TAIL_SIZE, _TAIL_SIZE) for file, offset, size in spans]
            ends = read([*heads, *tails])
            for span, head, tail in zip(spans, ends, ends[len(spans) :], strict=False):
                if block := _head_of(span, head, tail):
                    for position in large[span]:
                        located[position] = _narrowed(chunks[position], block, tail)
        return located


def _parsed(span: Span, content: Bytes, stop: int) -> _DataBlock:
    keys, starts, stops = table.block_entries(content, stop, span.offset)
    return _DataBlock(span, content, dict(zip(keys, zip(starts, stops, strict=True), strict=True)))


def _head_of(span: Span, head: Bytes, tail: Bytes) -> _DataBlock | None:
    """Return None for a block that is not laid out as expected. Reading it whole will tell why."""
    if tail[-table.TRAILER_SIZE] != table.UNCOMPRESSED:
        return None
    try:
        stop = table.entries_stop(tail[: -table.TRAILER_SIZE], span.size - table.TRAILER_SIZE)
        return _parsed(span, memoryview(head), stop)
    except Malformed:
        return None


def _narrowed(chunk: Chunk, block: _DataBlock, tail: Bytes) -> Chunk:
    """Return just a value's numbers, if they are one run. The block's checksum goes with them."""
    dtype = chunk.spec.dtype.name
    try:
        ((start, stop),) = block.element_spans(_key(chunk), FIELDS[dtype])
    except (Malformed, ValueError):
        return chunk
    if dtype in _RAW_FIELDS and stop - start != chunk.nbytes:
        return chunk
    crc, after = unmask(int.from_bytes(tail[-4:], "little")), chunk.size - stop
    narrowed = chunk._replace(
        offset=chunk.offset + start,
        size=stop - start,
        codec=None if dtype in _RAW_FIELDS else _Varints(),
    )
    if after > _SHORT_ENDING:
        return narrowed._replace(checksums=(Checksum(chunk.offset, chunk.size - 4, crc),))
    # The rest of the block is at hand, so the run's own CRC follows from the block's.
    kind = CRCS["crc32c"]
    crc = kind.before(crc, bytes(tail[-after:-4]))
    return narrowed._replace(crc=kind.combine(crc32c(block.content[:start]), crc, stop - start))


def _key(chunk: Chunk) -> bytes:
    assert isinstance(chunk.codec, _BlockValue)
    return chunk.codec.key


class _BlockValue(Codec):
    """One value of a whole block."""

    expansion = table.MAX_SNAPPY_RATIO
    verifies = True

    def __init__(self, blocks: _Blocks, key: bytes, block: _DataBlock | None = None) -> None:
        self._blocks, self.key, self._block = blocks, key, block

    def decode(self, chunk: Chunk, stored: Iterator[Bytes]) -> Iterator[Array]:
        dtype, span = chunk.spec.dtype, Span(chunk.file, chunk.offset, chunk.size)
        with prefixing("cannot be read: "):
            block = self._block or self._blocks.parse(span, stored, self.key)
            spans = block.element_spans(self.key, FIELDS[dtype.name])
        runs = [block.content[low:high] for low, high in spans]
        yield from decode_repeated(dtype, runs, is_raw=dtype.name in _RAW_FIELDS)


class _Varints(Codec):
    def decode(self, chunk: Chunk, stored: Iterator[Bytes]) -> Iterator[Array]:
        return decode_repeated(chunk.spec.dtype, stored, is_raw=False)
