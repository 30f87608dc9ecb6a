"""Writes safetensors, streamed. The format's own library writes only whole, local tensors."""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from tensorvfs.checkpoint.formats.codecs import pack
from tensorvfs.checkpoint.formats.safetensors import checksums
from tensorvfs.checkpoint.formats.safetensors.format import (
    GRAPH_FIELD,
    MAX_HEADER_BYTES,
    METADATA,
    PACKED_BITS,
    TYPES,
    is_unicode,
)
from tensorvfs.checkpoint.formats.weight_map import encode_weight_map
from tensorvfs.checkpoint.formats.writer import Piece, Writer
from tensorvfs.checkpoint.model import dtypes
from tensorvfs.checkpoint.model.arrays import byte_view
from tensorvfs.checkpoint.model.block_checksums import BlockSummer, stored_length
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.model.names import OBJECT_GRAPH_KEY
from tensorvfs.errors import AbortedError, InvalidArgumentError
from tensorvfs.filesystem_api import WritableFile
from tensorvfs.filesystem_api.files import Bytes

DEFAULT_METADATA = {"format": "pt"}
"""transformers 4 refuses a file that has metadata, as ours all do, and no ``format`` in it."""

_STEP_BYTES = 1 << 20
_HELD_BYTES = 16 << 20
_CODES = {name: code for code, name in TYPES.items()}


class SafetensorsWriter(Writer):
    """The only piece that is not numeric is the object graph, which goes in the metadata."""

    keeps_metadata = True

    def refusal(self, piece: Piece, names: Mapping[str, Spec]) -> str | None:
        name, (dtype, shape) = piece.name, piece.spec
        if name == METADATA or not is_unicode(name):
            return "safetensors cannot use this name"
        if (name, dtype, shape) == (OBJECT_GRAPH_KEY, dtypes.STRING, ()):
            return None
        if dtype.name.removeprefix("q") not in _CODES:
            return f"safetensors has no {dtype}"
        if _bits(dtype) * (count := math.prod(shape)) % 8:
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


def _bits(dtype: dtypes.DType) -> int:
    return PACKED_BITS.get(_CODES[dtype.name.removeprefix("q")], 8 * dtype.size)


def _stored_size(spec: Spec) -> int:
    return _bits(spec.dtype) * math.prod(spec.shape) // 8


def _header(specs: Mapping[str, Spec], metadata: Mapping[str, str], crcs: bytes) -> bytes:
    field = {checksums.FIELD: checksums.encode(crcs)}
    header: dict[str, Any] = {METADATA: {**field, **metadata, **field}}
    offset = 0
    for name, spec in specs.items():
        span = [offset, offset := offset + _stored_size(spec)]
        code = _CODES[spec.dtype.name.removeprefix("q")]
        header[name] = {"dtype": code, "shape": spec.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False)
    encoded = checksums.seal(text.encode())
    encoded += b" " * (-len(encoded) % 8)
    if len(encoded) > MAX_HEADER_BYTES:
        raise InvalidArgumentError("the header would pass the 100 MB that safetensors allows")
    return len(encoded).to_bytes(8, "little") + encoded


def _pass_over(pieces: Sequence[Piece], append: Callable[[Bytes], None]) -> bytes:
    """Append the pieces' stored bytes, and return their checksums."""
    crcs = []
    for piece in pieces:
        bits, arrays, summer = _bits(piece.spec.dtype), piece.arrays(), BlockSummer()
        for view in map(byte_view, pack(arrays, bits) if bits % 8 else arrays):
            for start in range(0, len(view), _STEP_BYTES):
                append(view[start : start + _STEP_BYTES])
                summer.add(view[start : start + _STEP_BYTES])
        crcs.append(summer.stored())
    return b"".join(crcs)
