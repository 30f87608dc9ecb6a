"""safetensors: the length of a JSON header, the header, then the tensors."""

from __future__ import annotations

import base64
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from tensorvfs.checkpoint.formats import foreign
from tensorvfs.checkpoint.formats.codecs import Held, Packed
from tensorvfs.checkpoint.formats.contract import Index
from tensorvfs.checkpoint.formats.probe import Probe
from tensorvfs.checkpoint.formats.safetensors import checksums
from tensorvfs.checkpoint.formats.shards import ShardableFormat
from tensorvfs.checkpoint.formats.writer import Writer
from tensorvfs.checkpoint.model import dtypes
from tensorvfs.checkpoint.model.chunks import Chunk, Spec
from tensorvfs.checkpoint.model.faults import CutShort, Malformed
from tensorvfs.checkpoint.model.names import OBJECT_GRAPH_KEY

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
PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}

_LATER_PIECE = re.compile(r'"saved_offsets":\s*\[[0,\s]*[1-9]')
_MARKS = re.compile(rb'.{4}\0{4}\s*\{\s*(?:["}]|\Z)', re.DOTALL)


class SafetensorsFormat(ShardableFormat):
    name = "safetensors"
    shard_suffixes = (".safetensors", ".sft")
    listing_suffixes = (".safetensors.index.json",)

    def writer(self) -> Writer:
        from tensorvfs.checkpoint.formats.safetensors.writer import SafetensorsWriter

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
        if not all(map(is_unicode, (*metadata, *metadata.values()))):
            raise Malformed("its metadata is not text")
        self._chunks = _chunks(header, probe, start + 8 + size)
        if (value := metadata.pop(checksums.FIELD, None)) is not None:
            checked = checksums.attach(self._chunks, value, text)
            if checked is None:
                self.has_stale_checksums = True
            else:
                self._chunks, self.crc = checked, "crc32c"
        if encoded := metadata.pop(GRAPH_FIELD, None):
            graph = Held([base64.b64decode(encoded, validate=True)])
            spec = Spec(dtypes.STRING, ())
            self._chunks[OBJECT_GRAPH_KEY] = Chunk(
                OBJECT_GRAPH_KEY, spec, probe.name, 8, 0, codec=graph
            )
        self.specs = {name: self._chunks[name].spec for name in sorted(self._chunks)}
        self.files, self.metadata = [probe.name], metadata

    def chunks(self, name: str) -> list[Chunk]:
        return [self._chunks[name]]

    def stored_size(self, name: str) -> int | None:
        return None if self._chunks[name].codec else self._chunks[name].size


def is_unicode(name: object) -> bool:
    return isinstance(name, str) and name.encode(errors="replace").decode() == name


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise Malformed("a name is repeated")
    return result


def _chunks(header: Mapping[str, Any], probe: Probe, start: int) -> dict[str, Chunk]:
    chunks, position = {}, 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        shape, (low, high), code = tuple(entry["shape"]), entry["data_offsets"], entry["dtype"]
        dtype = dtypes.dtype_named(TYPES[code]) if code in TYPES else dtypes.foreign(code)
        if not all(type(each) is int and 0 <= each < 1 << 58 for each in (*shape, low, high)):
            raise Malformed(f"tensor {name!r} has a shape or offset that is not a count")
        bits = PACKED_BITS.get(code, 8 * dtype.size)
        is_well_sized = 8 * (high - low) == bits * math.prod(shape) if bits else high >= low
        if low != position or not is_well_sized:
            raise Malformed(f"tensor {name!r} at offset {start + low} does not fit its place")
        spec, codec = Spec(dtype, shape), Packed(bits) if bits % 8 else None
        chunks[name] = Chunk(name, spec, probe.name, start + low, high - low, codec=codec)
        position = high
    if (end := start + position) != probe.size:
        kind = CutShort if end > probe.size else Malformed
        raise kind(f"its tensors end at offset {end}, and the file at {probe.size}")
    return chunks
