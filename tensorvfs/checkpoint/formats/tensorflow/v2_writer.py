"""Writes V2 shards, and the index that lists their tensors and slices."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorvfs.base.crc32c import mask
from tensorvfs.checkpoint.formats.tensorflow import messages, payloads
from tensorvfs.checkpoint.formats.tensorflow.messages import MESSAGES
from tensorvfs.checkpoint.formats.tensorflow.remarks import encode_remarks, read_remarks
from tensorvfs.checkpoint.formats.tensorflow.table import MAX_INDEX_BYTES, build_table, read_table
from tensorvfs.checkpoint.formats.writer import Piece, Writer
from tensorvfs.checkpoint.model import dtypes
from tensorvfs.checkpoint.model.arrays import byte_view
from tensorvfs.checkpoint.model.block_checksums import BLOCK_SIZE, BlockSummer
from tensorvfs.checkpoint.model.boxes import Box
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.model.dtypes import DType
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.checkpoint.model.finiteness import Finiteness, finiteness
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
    finiteness: Finiteness | None = None
    """None if the values were not examined."""
    digest: bytes = b""
    """That of its values, by which an incremental save knows them again."""


class V2Writer(Writer):
    """With ``metrics``, even empty ones, it writes a training run's save, which has ``remarks``.

    Without them, an index of small tensors is byte for byte what TensorFlow would write.
    """

    task_size = 1 << 30

    def __init__(self, metrics: Mapping[str, float] | None = None) -> None:
        self.metrics = metrics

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
        return [_append(file, piece, examines=self.metrics is not None) for piece in pieces]

    def manifest(self, files: Mapping[str, Iterable[Entry]], versions: Sequence[str] = ()) -> bytes:
        """With each shard's version, a later save can take shards over: see ``read_shards``."""
        table: dict[bytes, bytes] = {}
        worst: dict[str, Finiteness] = {}
        is_examined = True
        partitioned: dict[tuple[str, Spec], list[dict[str, Any]]] = {}
        for shard, entries in enumerate(files.values()):
            for name, spec, box, offset, size, crc, block_crcs, flag, digest in entries:
                is_examined &= flag is not None
                if flag:
                    worst[name] = max(flag, worst.get(name, flag))
                key = messages.encode_name(name)
                if box.shape != spec.shape:
                    extents = messages.extents_of(box, spec.shape)
                    partitioned.setdefault((name, spec), []).append(
                        messages.extents_message(extents)
                    )
                    key = messages.slice_key(key, extents)
                table[key] = _encode(
                    Spec(spec.dtype, box.shape),
                    shard_id=shard or None,
                    offset=offset or None,
                    size=size or None,
                    crc32c=crc or None,
                    block_size=BLOCK_SIZE if block_crcs else None,
                    block_crcs=block_crcs or None,
                    finiteness=flag or None,
                    digest=digest if versions and digest else None,
                )
        for (name, spec), listed in partitioned.items():
            table[messages.encode_name(name)] = _encode(
                spec, slices=listed, finiteness=worst.get(name)
            )
        rows = sorted(table.items())
        header = MESSAGES["Header"](
            num_shards=len(files),
            version={"producer": messages.FORMAT_VERSION},
            shard_versions=[version.encode() for version in versions],
        )
        if self.metrics is not None:
            sealed = [value for _, value in rows] if is_examined else None
            header.remarks = encode_remarks(self.metrics, sealed)
        index = build_table([(b"", header.SerializeToString()), *rows])
        if len(index) > MAX_INDEX_BYTES:
            raise ResourceExhaustedError("the index would pass the limit of 1 GiB")
        return index


def read_shards(index: bytes) -> list[tuple[str, list[Entry]]]:
    """Return the version and the entries of each shard, if ``manifest`` was given versions."""
    keys, values = read_table(index)
    header, rows = messages.parse("Header", values[0]), dict(zip(keys, values, strict=True))
    shards: dict[int, list[Entry]] = {n: [] for n in range(len(header.shard_versions))}
    is_examined = shards and read_remarks(index).non_finite is not None
    for key in (key for key in keys if key >= b"\1") if shards else ():
        whole = messages.parse("Entry", rows[key])
        name, spec = messages.decode_name(key), messages.parse_spec(whole.dtype, whole.shape)
        for extents in map(messages.read_extents, whole.slices) if whole.slices else [None]:
            box = messages.box_of(extents, spec.shape) if extents else Box.whole(spec.shape)
            row = rows.get(messages.slice_key(key, extents)) if extents else rows[key]
            if row is None or (each := messages.parse("Entry", row)).shard_id not in shards:
                raise Malformed(f"it does not say where {name!r} lies")
            flag = Finiteness(min(each.finiteness, Finiteness.NAN)) if is_examined else None
            stored = each.offset, each.size, each.crc32c, each.block_crcs
            shards[each.shard_id].append(Entry(name, spec, box, *stored, flag, each.digest))
    versions = (version.decode(errors="replace") for version in header.shard_versions)
    return list(zip(versions, shards.values(), strict=True))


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


def _append(file: WritableFile, piece: Piece, *, examines: bool) -> Entry:
    offset, dtype, block_crcs = file.tell(), piece.spec.dtype, b""
    flag = Finiteness.FINITE if examines else None
    if dtype.size:
        summer = BlockSummer()
        for array in piece.arrays():
            view = byte_view(array)
            for start in range(0, len(view), 4 * BLOCK_SIZE):  # Summed while it is in the cache.
                summer.add(part := view[start : start + 4 * BLOCK_SIZE])
                if flag is not None and flag < Finiteness.NAN:
                    flag = max(flag, finiteness(dtype, part))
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
    size = file.tell() - offset
    return Entry(piece.name, piece.spec, piece.box, offset, size, crc, block_crcs, flag)


def _encode(spec: Spec, **fields: Any) -> Any:
    shape = messages.encode_shape(spec.shape)
    entry = MESSAGES["Entry"](dtype=spec.dtype.as_datatype_enum, shape=shape, **fields)
    return entry.SerializeToString()
