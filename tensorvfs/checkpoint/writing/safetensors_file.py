"""Writes safetensors, streamed. The format's own library writes only whole, local tensors."""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tensorvfs.checkpoint.formats import safetensors_checksums
from tensorvfs.checkpoint.formats.codecs import pack
from tensorvfs.checkpoint.formats.safetensors import (
    GRAPH_FIELD,
    MAX_HEADER_BYTES,
    METADATA,
    PACKED_BITS,
    TYPES,
    is_unicode,
)
from tensorvfs.checkpoint.model import dtypes
from tensorvfs.checkpoint.model.arrays import byte_view
from tensorvfs.checkpoint.model.block_checksums import BlockSummer, stored_length
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.model.names import OBJECT_GRAPH_KEY
from tensorvfs.checkpoint.tasks import Advance
from tensorvfs.checkpoint.tensor_sets import TensorSet, counting
from tensorvfs.errors import AbortedError, InvalidArgumentError
from tensorvfs.filesystem_api import WritableFile
from tensorvfs.filesystem_api.files import Bytes

DEFAULT_METADATA = {"format": "pt"}
"""transformers 4 refuses a file that has metadata, as ours all do, and no ``format`` in it."""

_PIECE_BYTES = 1 << 20
_HELD_BYTES = 16 << 20
_CODES = {name: code for code, name in TYPES.items()}


def refusal(tensors: TensorSet, name: str) -> str | None:
    """Say why a tensor cannot be stored, if it cannot. The object graph goes in the metadata."""
    dtype, shape = tensors.specs[name]
    if name == METADATA or not is_unicode(name):
        return "safetensors cannot use this name"
    if (name, dtype, shape) == (OBJECT_GRAPH_KEY, dtypes.STRING, ()):
        return None
    if dtype.name.removeprefix("q") not in _CODES:
        return f"safetensors has no {dtype}"
    if _bits(dtype) * math.prod(shape) % 8:
        return f"safetensors packs {dtype}, and {math.prod(shape)} values do not fill whole bytes"
    return None


def _bits(dtype: dtypes.DType) -> int:
    return PACKED_BITS.get(_CODES[dtype.name.removeprefix("q")], 8 * dtype.size)


def stored_size(spec: Spec) -> int:
    return _bits(spec.dtype) * math.prod(spec.shape) // 8


def write(
    file: WritableFile,
    tensors: TensorSet,
    advance: Advance,
    metadata: Mapping[str, str],
    may_change: bool,
) -> None:
    """The header comes first, and holds the checksums of what follows.

    So a small file is held in memory, and a large one's header is filled in at the end. Where
    the filesystem cannot do that, the tensors are read twice.
    """
    specs = tensors.specs
    # Widest first, so that every tensor is aligned.
    names = sorted(
        (n for n in specs if specs[n].dtype.size), key=lambda n: (-specs[n].dtype.size, n)
    )
    metadata = {**DEFAULT_METADATA, **metadata}
    if len(names) < len(specs):
        metadata[GRAPH_FIELD] = base64.b64encode(tensors.whole(OBJECT_GRAPH_KEY).item()).decode()
    header = partial(_header, {name: specs[name] for name in names}, metadata)
    blank = header(bytes(sum(stored_length(stored_size(specs[name])) for name in names)))
    pass_over = partial(_pass_over, tensors, names, may_change)
    if sum(map(tensors.nbytes, names)) <= _HELD_BYTES:
        held = bytearray()
        file.append(header(pass_over(held.extend, advance)))
        file.append(held)
    elif file.hold_start(len(blank)):
        file.append(blank)
        file.rewrite_start(header(pass_over(file.append, advance)))
    else:
        checksums = pass_over(None, lambda count: advance(0))
        file.append(header(checksums))
        if pass_over(file.append, advance) != checksums:
            raise AbortedError("the tensors changed while they were being saved")


def _header(specs: Mapping[str, Spec], metadata: Mapping[str, str], checksums: bytes) -> bytes:
    field = {safetensors_checksums.FIELD: safetensors_checksums.encode(checksums)}
    header: dict[str, Any] = {METADATA: {**field, **metadata, **field}}
    offset = 0
    for name, spec in specs.items():
        span = [offset, offset := offset + stored_size(spec)]
        code = _CODES[spec.dtype.name.removeprefix("q")]
        header[name] = {"dtype": code, "shape": spec.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False)
    encoded = safetensors_checksums.seal(text.encode())
    encoded += b" " * (-len(encoded) % 8)
    if len(encoded) > MAX_HEADER_BYTES:
        raise InvalidArgumentError("the header would pass the 100 MB that safetensors allows")
    return len(encoded).to_bytes(8, "little") + encoded


def _pass_over(
    tensors: TensorSet,
    names: list[str],
    may_change: bool,
    append: Callable[[Bytes], None] | None,
    advance: Advance,
) -> bytes:
    """Give the checksums of the tensors' stored bytes, and with ``append``, write those."""
    checksums = []
    for name, arrays in zip(names, tensors.stream(names), strict=True):
        bits, arrays = _bits(tensors.specs[name].dtype), counting(arrays, advance)
        summer = BlockSummer()
        for view in map(byte_view, pack(arrays, bits) if bits % 8 else arrays):
            for start in range(0, len(view), _PIECE_BYTES):
                piece: Bytes = view[start : start + _PIECE_BYTES]
                if append:
                    # Training may change the caller's array, and the checksum must still hold.
                    append(piece := bytes(piece) if may_change else piece)
                summer.add(piece)
        checksums.append(summer.stored())
    return b"".join(checksums)
