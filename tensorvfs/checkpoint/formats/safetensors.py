"""safetensors: the length of a JSON header, the header, then the tensors.

We write it ourselves, streamed, since the format's own library takes only whole, local tensors.
A field of the metadata then holds the block size, a colon, and in base64 each tensor's CRCs, in the
order of the file.

Programs load a model, change it, and save it under the metadata that it came with. The CRCs alone
cannot tell that from damage. So we spell the start of the header as no JSON encoder does, with a
tab before a colon. A header that anyone else has written lacks it, and its checksums are stale.
"""

from __future__ import annotations

import base64
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from tensorvfs.checkpoint.formats import foreign
from tensorvfs.checkpoint.formats.codecs import Held, Packed, pack
from tensorvfs.checkpoint.formats.contract import Index
from tensorvfs.checkpoint.formats.probe import Probe
from tensorvfs.checkpoint.formats.weight_map import ShardableFormat, encode_weight_map
from tensorvfs.checkpoint.formats.writer import Piece, Writer
from tensorvfs.checkpoint.model import dtypes
from tensorvfs.checkpoint.model.arrays import byte_view
from tensorvfs.checkpoint.model.block_checksums import (
    BLOCK_SIZE,
    BlockChecksums,
    BlockSummer,
    stored_length,
)
from tensorvfs.checkpoint.model.chunks import Checksum, Chunk, Spec
from tensorvfs.checkpoint.model.faults import CutShort, Malformed
from tensorvfs.checkpoint.model.names import OBJECT_GRAPH_KEY
from tensorvfs.errors import AbortedError, InvalidArgumentError
from tensorvfs.filesystem_api import WritableFile
from tensorvfs.filesystem_api.files import Bytes

MAX_HEADER_BYTES = 100_000_000  # The limit of the format's own library.
METADATA = "__metadata__"
GRAPH_FIELD = "tensorflow_object_graph_base64"
SHARDING_FIELD = "DCP_SHARDING_INFO"
TYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F4": "float4_e2m1fn",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}

_LATER_PIECE = re.compile(r'"saved_offsets":\s*\[[0,\s]*[1-9]')
_MARKS = re.compile(rb'.{4}\0{4}\s*\{\s*(?:["}]|\Z)', re.DOTALL)

CHECKSUMS_FIELD = "tensorvfs_block_crc32c"
_PLAIN_START = b'{"__metadata__":{"%s":' % CHECKSUMS_FIELD.encode()
_SEALED_START = _PLAIN_START[:-1] + b"\t:"

DEFAULT_METADATA = {"format": "pt"}
"""transformers 4 refuses a file that has metadata, as ours all do, and no ``format`` in it."""

_STEP_BYTES = 1 << 20
_HELD_BYTES = 16 << 20
_CODES = {name: code for code, name in TYPES.items()}


class SafetensorsFormat(ShardableFormat):
    name = "safetensors"
    shard_suffixes = (".safetensors", ".sft")
    listing_suffixes = (".safetensors.index.json",)

    def writer(self) -> Writer:
        return SafetensorsWriter()

    def is_marked(self, probe: Probe) -> bool:
        return bool(_MARKS.match(probe.head))

    def open_file(self, probe: Probe) -> Index:
        index = read_safetensors(probe)
        if _LATER_PIECE.search(index.metadata.get(SHARDING_FIELD, "")):
            raise foreign.not_read(
                "one rank's pieces of a torch.distributed.checkpoint; open the folder that has "
                "all the ranks' files, under the names that they were saved with"
            )
        return index


def read_safetensors(probe: Probe, start: int = 0) -> Index:
    """Read the index of the data that fills a file from ``start`` on."""
    try:
        return _SafetensorsIndex(probe, start)
    except (Malformed, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        kind = CutShort if isinstance(error, CutShort) else Malformed
        raise kind(f"not a sound safetensors file: {error}") from error


class _SafetensorsIndex(Index):
    def __init__(self, probe: Probe, start: int) -> None:
        size = int.from_bytes(probe.read(start, 8), "little")
        if size > MAX_HEADER_BYTES:
            raise Malformed("its header passes the limit of 100 MB")
        text = probe.read(start + 8, size)
        header = json.loads(text, object_pairs_hook=_without_repeats)
        metadata = header.pop(METADATA, None) or {}
        if not all(map(_is_unicode, (*metadata, *metadata.values()))):
            raise Malformed("its metadata is not text")
        self.files, self.metadata, self._start = [probe.name], metadata, start + 8 + size
        specs, self._bounds = _place(header, self._start, probe.size)
        self._crcs: dict[str, bytes] = {}
        if (value := metadata.pop(CHECKSUMS_FIELD, None)) is not None:
            self.has_stale_checksums = not text.startswith(_SEALED_START)
            if not self.has_stale_checksums:
                self.crc, self._block_size = "crc32c", self._note_crcs(value)
        self._graph: Held | None = None
        if encoded := metadata.pop(GRAPH_FIELD, None):
            self._graph = Held([base64.b64decode(encoded, validate=True)])
            specs[OBJECT_GRAPH_KEY] = Spec(dtypes.STRING, ())
        self.specs = {name: specs[name] for name in sorted(specs)}

    def chunks(self, name: str) -> list[Chunk]:
        spec, (file,) = self.specs[name], self.files
        if self._graph and name == OBJECT_GRAPH_KEY:
            return [Chunk(name, spec, file, 8, 0, codec=self._graph)]
        (low, high), crcs = self._bounds[name], self._crcs.get(name)
        offset, size = self._start + low, high - low
        crc = None if crcs is None else int.from_bytes(crcs[-4:], "little")
        blocks: Sequence[Checksum] = ()
        if crcs and size > self._block_size:
            blocks = BlockChecksums(offset, size, self._block_size, crcs)
        codec = Packed() if dtypes.bits_of(spec.dtype) % 8 else None
        return [Chunk(name, spec, file, offset, size, None, crc, blocks, codec=codec)]

    def stored_size(self, name: str) -> int | None:
        (chunk,) = self.chunks(name)
        return None if chunk.codec else chunk.size

    def _note_crcs(self, checksums: str) -> int:
        """Note each tensor's CRCs, and return the size of their blocks."""
        digits, _, encoded = checksums.partition(":")
        block_size, stored, stop = int(digits), base64.b64decode(encoded, validate=True), 0
        if block_size < 1:
            raise Malformed(f"its checksums are of blocks of {block_size} bytes")
        for name, (low, high) in self._bounds.items():
            self._crcs[name] = stored[stop : (stop := stop + stored_length(high - low, block_size))]
        if stop != len(stored):
            raise Malformed("its checksums do not fit its tensors")
        return block_size


def _is_unicode(name: object) -> bool:
    return isinstance(name, str) and name.encode(errors="replace").decode() == name


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise Malformed("a name is repeated")
    return result


def _place(
    header: Mapping[str, Any], start: int, length: int
) -> tuple[dict[str, Spec], dict[str, list[int]]]:
    """Return each tensor's spec and bounds, in the order of the file, which they have to fill."""
    specs, bounds, position = {}, {}, 0
    for name in sorted(header, key=lambda name: header[name]["data_offsets"]):
        entry = header[name]
        shape, (low, high) = entry["shape"], entry["data_offsets"]
        if not all(type(each) is int and 0 <= each < 1 << 58 for each in (*shape, low, high)):
            raise Malformed(f"tensor {name!r} has a shape or offset that is not a count")
        spec, bits = _sized(entry["dtype"], *shape)
        is_well_sized = 8 * (high - low) == bits if spec.dtype.size else high >= low
        if low != position or not is_well_sized:
            raise Malformed(f"tensor {name!r} at offset {start + low} does not fit its place")
        specs[name], bounds[name], position = spec, entry["data_offsets"], high
    if (end := start + position) != length:
        kind = CutShort if end > length else Malformed
        raise kind(f"its tensors end at offset {end}, and the file at {length}")
    return specs, bounds


@lru_cache(maxsize=4096)
def _sized(code: str, *shape: int) -> tuple[Spec, int]:
    """Return a spec and its bits. A model has few distinct ones."""
    dtype = dtypes.dtype_named(TYPES[code]) if code in TYPES else dtypes.foreign(code)
    return Spec(dtype, shape), dtypes.bits_of(dtype) * math.prod(shape)


class SafetensorsWriter(Writer):
    """The only piece that is not numeric is the object graph, which goes in the metadata."""

    keeps_metadata = True

    def refusal(self, piece: Piece, names: Mapping[str, Spec]) -> str | None:
        name, (dtype, shape) = piece.name, piece.spec
        if name == METADATA or not _is_unicode(name):
            return "safetensors cannot use this name"
        if (name, dtype, shape) == (OBJECT_GRAPH_KEY, dtypes.STRING, ()):
            return None
        if dtype.name.removeprefix("q") not in _CODES:
            return f"safetensors has no {dtype}"
        if dtypes.bits_of(dtype) * (count := math.prod(shape)) % 8:
            return f"safetensors packs {dtype}, and {count} values do not fill whole bytes"
        return None

    def share_out(
        self, pieces: Iterable[Piece], limit: int | None, count: int
    ) -> list[list[Piece]]:
        pieces = list(pieces)
        files = super().share_out([each for each in pieces if each.spec.dtype.size], limit, count)
        files[0] += (each for each in pieces if not each.spec.dtype.size)
        # Widest first, so that every tensor is aligned.
        return [sorted(each, key=lambda piece: -piece.spec.dtype.size) for each in files]

    def write(
        self, file: WritableFile, pieces: Sequence[Piece], metadata: Mapping[str, str]
    ) -> dict[str, int]:
        """The header comes first, and holds the checksums of what follows.

        So a small file is held in memory, and a large one's header is filled in at the end. Where
        the filesystem cannot do that, the tensors are read twice.
        """
        metadata = {**DEFAULT_METADATA, **metadata}
        for graph in (each for each in pieces if not each.spec.dtype.size):
            metadata[GRAPH_FIELD] = base64.b64encode(next(graph.arrays()).item()).decode()
        pieces = [each for each in pieces if each.spec.dtype.size]
        sizes = {each.name: _stored_size(each.spec) for each in pieces}
        header = partial(_header, {each.name: each.spec for each in pieces}, metadata)
        blank = header(bytes(sum(map(stored_length, sizes.values()))))
        if sum(sizes.values()) <= _HELD_BYTES:
            held = bytearray()
            file.append(header(_pass_over(pieces, held.extend)))
            file.append(held)
        elif file.hold_start(len(blank)):
            file.append(blank)
            file.rewrite_start(header(_pass_over(pieces, file.append)))
        else:
            crcs = _pass_over(pieces, lambda data: None)
            file.append(header(crcs))
            if _pass_over(pieces, file.append) != crcs:
                raise AbortedError("the tensors changed while they were being saved")
        return sizes

    def manifest(self, files: Mapping[str, Mapping[str, int]]) -> bytes:
        homes = {name: file for file, sizes in files.items() for name in sorted(sizes)}
        return encode_weight_map(homes, sum(sum(sizes.values()) for sizes in files.values()))


def _stored_size(spec: Spec) -> int:
    return dtypes.bits_of(spec.dtype) * math.prod(spec.shape) // 8


def _header(specs: Mapping[str, Spec], metadata: Mapping[str, str], crcs: bytes) -> bytes:
    field = {CHECKSUMS_FIELD: f"{BLOCK_SIZE}:{base64.b64encode(crcs).decode()}"}
    header: dict[str, Any] = {METADATA: {**field, **metadata, **field}}
    offset = 0
    for name, spec in specs.items():
        span = [offset, offset := offset + _stored_size(spec)]
        code = _CODES[spec.dtype.name.removeprefix("q")]
        header[name] = {"dtype": code, "shape": spec.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False)
    encoded = _SEALED_START + text.encode().removeprefix(_PLAIN_START)
    encoded += b" " * (-len(encoded) % 8)
    if len(encoded) > MAX_HEADER_BYTES:
        raise InvalidArgumentError("the header would pass the 100 MB that safetensors allows")
    return len(encoded).to_bytes(8, "little") + encoded


def _pass_over(pieces: Sequence[Piece], append: Callable[[Bytes], None]) -> bytes:
    """Append the pieces' stored bytes, and return their checksums."""
    crcs = []
    for piece in pieces:
        bits, arrays, summer = dtypes.bits_of(piece.spec.dtype), piece.arrays(), BlockSummer()
        for view in map(byte_view, pack(arrays, bits) if bits % 8 else arrays):
            for start in range(0, len(view), _STEP_BYTES):
                append(view[start : start + _STEP_BYTES])
                summer.add(view[start : start + _STEP_BYTES])
        crcs.append(summer.stored())
    return b"".join(crcs)
