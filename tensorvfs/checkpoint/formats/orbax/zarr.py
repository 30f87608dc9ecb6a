"""The zarr arrays that Orbax writes, in versions 2 and 3, and in an OCDBT or in plain files."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from operator import gt
from typing import Any, NamedTuple

from tensorvfs.base.crc32c import crc32c
from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint.formats.codecs import ZSTD_RATIO, joined, unzstd
from tensorvfs.checkpoint.formats.orbax import ocdbt
from tensorvfs.checkpoint.formats.orbax.ocdbt import Extent
from tensorvfs.checkpoint.formats.probe import Probe, files_of, hints_of, inside
from tensorvfs.checkpoint.model.arrays import Array, new_array
from tensorvfs.checkpoint.model.boxes import Box, Shape
from tensorvfs.checkpoint.model.chunks import Chunk, Codec, Spec
from tensorvfs.checkpoint.model.dtypes import DType, bits_of, dtype_named, foreign, name_of_code
from tensorvfs.checkpoint.model.faults import Altered, Malformed
from tensorvfs.errors import PermissionDeniedError, UnimplementedError
from tensorvfs.filesystem_api.files import Bytes

MAX_CHUNKS = 2_000_000
MAX_JSON_BYTES = 100_000_000
_LARGEST_HEADER = 1 << 20


HEADERS = (".zarray", "zarr.json")
_SHARD_ENTRY = struct.Struct("<QQ")
_ABSENT = 2**64 - 1
_UNBOUNDED = 1 << 62
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}


class Found(NamedTuple):
    spec: Spec
    chunks: list[Chunk]
    fault: str | None = None


class Store:
    """zarr's keys and values in one folder, such as ``state/``."""

    def __init__(self, probe: Probe, folder: str, anchor: str) -> None:
        self.files: set[str] = set()
        """Those that values were found in."""
        self._probe, self._folder, self._anchor = probe, folder, anchor
        self._has_gaps = False
        self._values: Mapping[str, bytes | Extent] | None
        if probe.sibling(folder + ocdbt.MANIFEST).is_file:
            tree = ocdbt.Tree(probe, folder)
            self._values, self.files = tree.values, tree.files
        else:
            self._values = self._listed()

    @property
    def size(self) -> int:
        """The bytes that hold the arrays found, which bound how large those may be."""
        if self._values is None or self._has_gaps:  # No later check would bound the zeros.
            return sum(self._probe.sibling(name).size for name in self.files)
        values = self._values.values()
        return sum(each.size if isinstance(each, Extent) else len(each) for each in values)

    def arrays(self, keys: Mapping[str, str], may_omit: bool) -> dict[str, Found]:
        """Find tensors, given each one's name in the store. One that is damaged says why."""
        threads = hints_of(self._probe).parallelism
        found = map_all(lambda key: self._header(key, may_omit), keys.values(), threads)
        headers = dict(zip(keys, found, strict=True))
        if sum(each.chunk_count for each in found if isinstance(each, Zarr)) > MAX_CHUNKS:
            raise Malformed(f"its arrays pass the limit of {MAX_CHUNKS:,} chunks")
        return {
            name: Found(Spec(foreign("unknown"), ()), [], header)
            if isinstance(header, str)
            else self._array(name, keys[name], header)
            for name, header in headers.items()
        }

    def _header(self, key: str, may_omit: bool) -> Zarr | str:
        try:
            values = (self._find(f"{key}/{name}") for name in HEADERS)
            if (value := next((each for each in values if each is not None), None)) is None:
                return "its zarr header is missing"
            if isinstance(value, Extent):
                if value.size > _LARGEST_HEADER:
                    return "its zarr header passes the limit of 1 MiB"
                value = self._probe.sibling(value.file).required().read(value.offset, value.size)
            return parse_header(parse_json(value), may_omit)
        except Malformed as fault:
            return str(fault)

    def _array(self, name: str, key: str, header: Zarr) -> Found:
        def chunk(box: Box, value: bytes | Extent | None) -> Chunk:
            if isinstance(value, Extent):
                return Chunk(name, header.spec, *value, box, codec=header)
            codec = Zeros() if value is None else header.holding(value)
            return Chunk(name, header.spec, self._anchor, 0, 0, box, codec=codec)

        boxes = {f"{key}/{part}": box for part, box in header.grid()}
        values = dict(zip(boxes, self._find_all(list(boxes)), strict=True))
        lost = next((key for key, value in values.items() if value is None), None)
        if lost and not (header.may_omit and header.fills_with_zeros):
            return Found(header.spec, [], f"its chunk {lost} is missing")
        self._has_gaps |= lost is not None
        return Found(header.spec, list(map(chunk, boxes.values(), values.values())))

    def _find_all(self, keys: Sequence[str]) -> list[bytes | Extent | None]:
        threads = hints_of(self._probe).parallelism if self._values is None else 1
        return map_all(self._find, keys, threads)

    def _find(self, key: str) -> bytes | Extent | None:
        if self._values is None:
            file = self._probe.sibling(self._folder + inside(key))
            value: bytes | Extent | None = Extent(file.name, 0, file.size) if file.is_file else None
        else:
            value = self._values.get(key)
        if isinstance(value, Extent):
            self.files.add(value.file)
        return value

    def _listed(self) -> dict[str, Extent] | None:
        """List the files at once, and hold each to that version. None if each needs a look."""
        files = files_of(self._probe)
        top = files.folder.child(self._folder[:-1]) if self._folder else files.folder
        entries = {}
        with suppress(UnimplementedError, PermissionDeniedError):
            entries = dict(top.filesystem.scan(top.path, recursive=True))
        if not entries or any(each.is_symlink for each in entries.values()):
            return None
        values = {}
        for key, each in entries.items():
            if not each.is_directory:
                seen = files.versions.setdefault(self._folder + key, each)
                values[key] = Extent(self._folder + key, 0, seen.length)
        return values


def read_json(file: Probe) -> Any:
    with file.naming_faults():
        if file.required().size > MAX_JSON_BYTES:
            raise Malformed("it passes the limit of 100 MB for Orbax's metadata")
        return parse_json(file.read(0, file.size))


def parse_json(content: bytes) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise Malformed(f"its JSON is damaged: {error}") from error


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
        if (bits := bits_of(dtype)) < 8:  # TensorStore may extend the sign.
            stored = stored & (1 << bits) - 1
        array = stored.view(dtype.dtype).reshape(shape)
        return array if wanted == shape else array[Box.whole(wanted).slices()]


class _Inline(Zarr):
    expansion = _UNBOUNDED  # It takes no bytes of a file. Decoding holds it to the same ratio.
    verifies = True


class Zeros(Codec):
    """Stands for a chunk that older versions of Orbax left out, since it held only zeros."""

    expansion = _UNBOUNDED

    def decode(self, chunk: Chunk, stored: Iterator[Bytes]) -> Iterator[Array]:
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
    if str(code).startswith(("<", "|")):
        code = name_of_code(code[1:]) or code
    oddities = [] if compressor in (None, "zstd") else [compressor]
    oddities += ["filtered"] * bool(header.get("filters")) + ["Fortran"] * (header["order"] != "C")
    return Zarr(
        Spec(_dtype(code, oddities), shape),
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
