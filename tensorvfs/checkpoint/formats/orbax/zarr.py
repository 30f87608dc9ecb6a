"""Describes and decodes the zarr arrays that Orbax writes, in versions 2 and 3."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from operator import gt
from typing import TYPE_CHECKING, Any

from tensorvfs.base.crc32c import crc32c
from tensorvfs.checkpoint.formats.codecs import ZSTD_RATIO, joined, unzstd
from tensorvfs.checkpoint.model.boxes import Box, Shape
from tensorvfs.checkpoint.model.chunks import Chunk, Codec, Spec
from tensorvfs.checkpoint.model.dtypes import DType, dtype_named, foreign
from tensorvfs.checkpoint.model.faults import Altered, Malformed
from tensorvfs.filesystem_api.files import Bytes

if TYPE_CHECKING:
    from tensorvfs.checkpoint.model.arrays import Array

HEADERS = (".zarray", "zarr.json")
_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
_LOW_BITS = {"int4": 0x0F, "uint4": 0x0F, "float4_e2m1fn": 0x0F, "int2": 0x03, "uint2": 0x03}
_SHARD_ENTRY = struct.Struct("<QQ")
_ABSENT = 2**64 - 1
_UNBOUNDED = 1 << 62
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}


@dataclass(frozen=True)
class Zarr(Codec):
    """An array's header, which also decodes its chunks."""

    spec: Spec
    chunk_shape: Shape
    """A chunk at an edge is stored in this shape too."""
    key_start: tuple[str, ...]
    separator: str
    is_compressed: bool
    fills_with_zeros: bool
    inner_shape: Shape | None = None
    """With it, a chunk is a shard: smaller chunks, and then a table of where they are."""
    may_omit: bool = False
    """Whether a chunk that is not there holds zeros, and is not lost."""
    inline: bytes | None = None
    """The stored bytes of one chunk, if they came with the index."""

    expansion = ZSTD_RATIO
    is_heavy = True

    @property
    def chunk_count(self) -> int:
        return math.prod(_counts(self.spec.shape, self.chunk_shape))

    def grid(self) -> Iterator[tuple[str, Box]]:
        """Yield each chunk's key, and the part of the array that it holds."""
        for place, box in _grid(self.spec.shape, self.chunk_shape):
            yield self.separator.join((*self.key_start, *map(str, place))) or "0", box

    def holding(self, stored: bytes) -> Zarr:
        """Return the codec for a chunk that lay in the index, under that one's checksum."""
        return _Inline(**vars(replace(self, inline=stored)))

    def decode(self, chunk: Chunk, stored: Iterator[Bytes]) -> Iterator[Array]:
        content = joined(stored) if self.inline is None else self.inline
        if self.inner_shape is None:
            yield self._block(content, self.chunk_shape, chunk.shape).reshape(-1)
            return
        blocks = self._blocks(memoryview(content), self.inner_shape, chunk.shape)
        if self.inner_shape == self.chunk_shape and (only := next(blocks, None)):
            yield only[1].reshape(-1)
            return
        from tensorvfs.checkpoint.model.arrays import new_array

        array = new_array(self.spec.dtype, chunk.shape)  # It starts as zeros.
        for box, block in blocks:
            array[box.slices()] = block
        yield array.reshape(-1)

    def _blocks(
        self, shard: memoryview, inner_shape: Shape, wanted: Shape
    ) -> Iterator[tuple[Box, Array]]:
        counts = _counts(self.chunk_shape, inner_shape)
        start = len(shard) - math.prod(counts) * _SHARD_ENTRY.size - 4
        if start < 0 or crc32c(shard[start:-4]) != int.from_bytes(shard[-4:], "little"):
            raise Altered("has a table of chunks that fails its checksum")
        for place, box in _grid(wanted, inner_shape):
            number = sum(at * math.prod(counts[axis + 1 :]) for axis, at in enumerate(place))
            offset, size = _SHARD_ENTRY.unpack_from(shard, start + number * _SHARD_ENTRY.size)
            if offset + size <= start:
                yield box, self._block(shard[offset : offset + size], inner_shape, box.shape)
            elif not (offset == size == _ABSENT and self.may_omit and self.fills_with_zeros):
                raise Malformed(f"lacks its part {box}")

    def _block(self, content: Bytes, shape: Shape, wanted: Shape) -> Array:
        """Decode one chunk, and cut off what lies past the array's edge."""
        import numpy as np

        dtype = self.spec.dtype
        size = math.prod(shape) * dtype.size
        content = unzstd(content, size) if self.is_compressed else bytearray(content)
        if len(content) != size:
            raise Malformed(f"has {len(content):,} bytes for a chunk of {size:,}")
        stored: Array = np.frombuffer(content, np.uint8)
        if mask := _LOW_BITS.get(dtype.name):  # TensorStore may extend the sign.
            stored = stored & mask
        array = stored.view(dtype.dtype).reshape(shape)
        return array if wanted == shape else array[Box.whole(wanted).slices()]


class _Inline(Zarr):
    expansion = _UNBOUNDED  # It takes no bytes of a file. Decoding holds it to the same ratio.
    verifies = True


class Zeros(Codec):
    """Stands for a chunk that older versions of Orbax left out, since it held only zeros."""

    expansion = _UNBOUNDED

    def decode(self, chunk: Chunk, stored: Iterator[Bytes]) -> Iterator[Array]:
        from tensorvfs.checkpoint.model.arrays import new_array

        yield new_array(chunk.spec.dtype, chunk.shape).reshape(-1)


def parse_header(header: Any, may_omit: bool) -> Zarr:
    """Take either version's JSON. An array in a form that we cannot decode gets a foreign type."""
    try:
        zarr = _version_3(header) if header["zarr_format"] == 3 else _version_2(header)
    except (KeyError, TypeError, IndexError, AttributeError, ValueError) as error:
        raise Malformed(f"its zarr header is damaged: {error!r}") from error
    return replace(zarr, may_omit=may_omit)


def _version_2(header: Any) -> Zarr:
    shape, code = _shape(header["shape"]), header["dtype"]
    compressor = header["compressor"] and header["compressor"]["id"]
    if numeric := re.fullmatch(r"[<|]([iufc])(\d\d?)", str(code)):
        code = f"{_KINDS[numeric[1]]}{8 * int(numeric[2])}"
    oddities = [] if compressor in (None, "zstd") else [compressor]
    oddities += ["filtered"] * bool(header.get("filters")) + ["Fortran"] * (header["order"] != "C")
    return Zarr(
        Spec(_dtype("bool" if code == "|b1" else code, oddities), shape),
        _chunk_shape(header["chunks"], shape),
        key_start=(),
        separator=_separator(header.get("dimension_separator", ".")),
        is_compressed=compressor == "zstd",
        fills_with_zeros=_is_zero(header.get("fill_value")),
    )


def _version_3(header: Any) -> Zarr:
    shape, codecs, inner_shape, oddities = _shape(header["shape"]), header["codecs"], None, []
    chunk_shape = _chunk_shape(header["chunk_grid"]["configuration"]["chunk_shape"], shape)
    if [each["name"] for each in codecs] == ["sharding_indexed"]:
        sharding = codecs[0]["configuration"]
        codecs, inner_shape = sharding["codecs"], _chunk_shape(sharding["chunk_shape"], chunk_shape)
        table = sharding["index_codecs"], sharding.get("index_location", "end")
        oddities += ["sharded"] * (table != ([_LITTLE_ENDIAN, {"name": "crc32c"}], "end"))
    names = [each["name"] for each in codecs]
    oddities += [] if names in (["bytes"], ["bytes", "zstd"]) else names
    oddities += ["big-endian"] * (codecs[0].get("configuration", {}).get("endian") == "big")
    keys = header["chunk_key_encoding"]
    is_nested = keys["name"] == "default"
    separator = keys.get("configuration", {}).get("separator", "/" if is_nested else ".")
    return Zarr(
        Spec(_dtype(header["data_type"], oddities), shape),
        chunk_shape,
        key_start=("c",) if is_nested else (),
        separator=_separator(separator),
        is_compressed="zstd" in names,
        fills_with_zeros=_is_zero(header["fill_value"]),
        inner_shape=inner_shape,
    )


def _dtype(name: Any, oddities: list[str]) -> DType:
    dtype = dtype_named(name)
    return dtype if dtype.size and not oddities else foreign(" ".join([*oddities, str(name)]))


def _shape(lengths: Any, least: int = 0) -> Shape:
    if not all(type(length) is int and least <= length < 1 << 63 for length in lengths):
        raise ValueError(f"{lengths} is no shape")
    if len(lengths) > 32:
        raise ValueError("TensorStore allows 32 axes")
    return tuple(lengths)


def _chunk_shape(lengths: Any, shape: Shape) -> Shape:
    """A chunk that is larger than its array would cost more to decode than it gives."""
    if len(lengths) != len(shape) or any(map(gt, lengths, (max(each, 1) for each in shape))):
        raise ValueError(f"chunks of {lengths} do not suit the shape {list(shape)}")
    return _shape(lengths, least=1)


def _separator(text: Any) -> str:
    if text not in (".", "/"):
        raise ValueError(f"{text!r} is no separator")
    return str(text)


def _is_zero(fill: Any) -> bool:
    return fill in (None, 0, [0, 0])


def _counts(shape: Shape, chunk_shape: Shape) -> list[int]:
    return [-(-length // step) for length, step in zip(shape, chunk_shape, strict=True)]


def _grid(shape: Shape, chunk_shape: Shape) -> Iterator[tuple[Shape, Box]]:
    if 0 in shape:
        return
    for place in product(*map(range, _counts(shape, chunk_shape))):
        start = tuple(map(int.__mul__, place, chunk_shape))
        left = map(int.__sub__, shape, start)
        yield place, Box(start, tuple(map(min, chunk_shape, left)))
