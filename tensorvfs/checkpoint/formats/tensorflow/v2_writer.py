"""Writes V2 shards, and the index that lists their tensors and slices."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorvfs.base.crc32c import mask
from tensorvfs.checkpoint.formats.tensorflow import messages, payloads, slices
from tensorvfs.checkpoint.formats.tensorflow.messages import MESSAGES
from tensorvfs.checkpoint.formats.tensorflow.table import MAX_INDEX_BYTES
from tensorvfs.checkpoint.formats.tensorflow.table_writer import build_table
from tensorvfs.checkpoint.formats.writer import Piece, Writer
from tensorvfs.checkpoint.model import dtypes
from tensorvfs.checkpoint.model.arrays import byte_view
from tensorvfs.checkpoint.model.block_checksums import BLOCK_SIZE, BlockSummer
from tensorvfs.checkpoint.model.boxes import Box
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.model.dtypes import DType
from tensorvfs.errors import ResourceExhaustedError
from tensorvfs.filesystem_api import WritableFile

PARTITIONABLE = {
    *("float32", "float64", "bfloat16", "complex64", "complex128", "bool"),
    *("int8", "int16", "int32", "int64", "uint8", "qint8", "quint8", "qint32"),
}
"""The types that every TensorFlow can put together from slices."""


class Entry(NamedTuple):
    """Where a piece lies in its shard."""

    name: str
    spec: Spec
    box: Box
    offset: int
    size: int
    masked_crc: int
    block_crcs: bytes
    """Those of a numeric value that is larger than a block."""


class V2Writer(Writer):
    task_size = 1 << 30

    def refusal(self, piece: Piece, names: Mapping[str, Spec]) -> str | None:
        dtype = piece.spec.dtype
        if not (dtypes.is_readable(dtype) and dtypes.is_tensorflows(dtype)):
            return f"V2 has no {dtype}"
        return name_fault(piece.name)

    def stored_type(self, dtype: DType) -> str:
        return dtype.name

    def can_cut(self, spec: Spec) -> bool:
        return spec.dtype.name in PARTITIONABLE

    def share_out(
        self, pieces: Iterable[Piece], limit: int | None, count: int
    ) -> list[list[Piece]]:
        # Empty shards are a last resort, since TensorFlow's merging mishandles them.
        files = super().share_out(pieces, limit, count)
        return files + [[] for _ in range(count - len(files))]

    def write(
        self, file: WritableFile, pieces: Sequence[Piece], metadata: Mapping[str, str]
    ) -> list[Entry]:
        """A shard has no header, so this may be called again to append more pieces."""
        return [_append(file, piece) for piece in pieces]

    def manifest(self, files: Mapping[str, Iterable[Entry]]) -> bytes:
        header = MESSAGES["Header"](
            num_shards=len(files), version={"producer": messages.FORMAT_VERSION}
        )
        table = {b"": header.SerializeToString()}
        partitioned: dict[tuple[str, Spec], list[dict[str, Any]]] = {}
        for shard, entries in enumerate(files.values()):
            for name, spec, box, offset, size, crc, block_crcs in entries:
                key = messages.encode_name(name)
                if box.shape != spec.shape:
                    extents = slices.extents_of(box, spec.shape)
                    partitioned.setdefault((name, spec), []).append(slices.extents_message(extents))
                    key = slices.slice_key(key, extents)
                table[key] = _encode(
                    Spec(spec.dtype, box.shape),
                    shard_id=shard or None,
                    offset=offset or None,
                    size=size or None,
                    crc32c=crc or None,
                    block_size=BLOCK_SIZE if block_crcs else None,
                    block_crcs=block_crcs or None,
                )
        for (name, spec), listed in partitioned.items():
            table[messages.encode_name(name)] = _encode(spec, slices=listed)
        index = build_table(sorted(table.items()))
        if len(index) > MAX_INDEX_BYTES:
            raise ResourceExhaustedError("the index would pass the limit of 1 GiB")
        return index


def name_fault(name: str) -> str | None:
    """Say why an index cannot hold a tensor's name, if it cannot."""
    if not name:
        return "a tensor's name is empty"
    if name.startswith("\0"):
        return f"the name {name!r} starts with a null, which marks a slice"
    try:
        messages.encode_name(name)
    except UnicodeEncodeError:
        return f"the name {name!r} is not valid Unicode"
    return None


def _append(file: WritableFile, piece: Piece) -> Entry:
    offset, dtype, block_crcs = file.tell(), piece.spec.dtype, b""
    if dtype.size:
        summer = BlockSummer()
        for array in piece.arrays():
            view = byte_view(array)
            for start in range(0, len(view), 4 * BLOCK_SIZE):  # Summed while it is in the cache.
                summer.add(part := view[start : start + 4 * BLOCK_SIZE])
                file.append(part)
                del part
            del array, view  # So that it is freed before the next is read.
        assert file.tell() - offset == dtype.size * piece.box.size
        crc = mask(summer.crc)
        if file.tell() - offset > BLOCK_SIZE:
            block_crcs = summer.stored()
    else:
        (elements,) = piece.arrays()
        stored, crc = payloads.encode(dtype, elements)
        file.append(stored)
    return Entry(piece.name, piece.spec, piece.box, offset, file.tell() - offset, crc, block_crcs)


def _encode(spec: Spec, **fields: Any) -> Any:
    shape = messages.encode_shape(spec.shape)
    entry = MESSAGES["Entry"](dtype=spec.dtype.as_datatype_enum, shape=shape, **fields)
    return entry.SerializeToString()
