"""Flax's msgpack, which older versions of Orbax also keep small arrays in, and its index.

The library would read every array to get past it, so containers and arrays are walked here.
"""

from __future__ import annotations

import copy
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from tensorvfs.checkpoint.formats.contract import Index, Leaf, ReadRanges
from tensorvfs.checkpoint.formats.probe import Probe, ProbeFile
from tensorvfs.checkpoint.formats.tensor_table import TensorTable
from tensorvfs.checkpoint.formats.weight_map import ShardableFormat
from tensorvfs.checkpoint.model.boxes import Box, Shape
from tensorvfs.checkpoint.model.chunks import Chunk, HasMetadataValues, HasPlainValues, Spec
from tensorvfs.checkpoint.model.dtypes import dtype_named
from tensorvfs.checkpoint.model.faults import CutShort, Malformed
from tensorvfs.checkpoint.model.names import numbering

MAX_VALUES = 1_000_000
_LARGEST_VALUE = 100_000_000
PLACEHOLDER = "PLACEHOLDER://"
"""Orbax's stand-in for an array that is stored in zarr under the name that follows."""
_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4
_CHUNKED = "__msgpack_chunked_array__"
_MAPS, _LISTS = {*range(0x80, 0x90), 0xDE, 0xDF}, {*range(0x90, 0xA0), 0xDC, 0xDD}
_BINARY_WIDTHS = {0xC4: 1, 0xC5: 2, 0xC6: 4}
_EXTENSION_WIDTHS = {0xC7: 1, 0xC8: 2, 0xC9: 4}
_EXTENSION_SIZES = {0xD4: 1, 0xD5: 2, 0xD6: 4, 0xD7: 8, 0xD8: 16}

_MAP_START = re.compile(rb"(?:[\x81-\x8f]|\xde..|\xdf....)[\xa0-\xbf\xd9\xda]", re.DOTALL)
_ARRAY_START = re.compile(rb"(?:\xc7.|\xc8..|\xc9....|\xd8)[\x01\x03]\x93[\x90-\x9f]", re.DOTALL)

KeyPath: TypeAlias = tuple[Any, ...]
MAX_DEPTH = 100
MAX_NAME_BYTES = 100_000_000
_OPTAX_STATE = re.compile(r"(?:.*/)?opt_state/")


class FlaxFormat(ShardableFormat):
    name = "flax"
    shard_suffixes = (".msgpack",)
    listing_suffixes = (".msgpack.index.json",)

    def is_marked(self, probe: Probe) -> bool:
        """It has no magic number, so an array has to show, unless the name vouches for it."""
        head = probe.head
        if not starts_a_tree(head):
            return bool(_ARRAY_START.match(head))
        is_named_so = probe.name.lower().endswith(self.shard_suffixes)
        return is_named_so or bool(_ARRAY_START.search(head)) or PLACEHOLDER.encode() in head

    def open_file(self, probe: Probe) -> Index:
        index = TreeIndex(probe)

        def refuse(path: KeyPath, name: str) -> Leaf:
            raise Malformed("it is only a part of an Orbax checkpoint; open its folder")

        index.root = adopt(index, read_tree(probe), (), refuse)
        return index


def starts_a_tree(head: bytes) -> bool:
    return bool(_MAP_START.match(head))


@dataclass
class _Stored:
    """An array, as the runs of bytes that together hold it in C order."""

    spec: Spec
    file: str
    runs: list[tuple[int, int]]

    def chunks(self, name: str) -> list[Chunk]:
        if len(self.runs) == 1:
            return [Chunk(name, self.spec, self.file, *self.runs[0])]
        chunks, done, width = [], 0, self.spec.dtype.size
        for offset, size in self.runs:
            for box in _boxes(self.spec.shape, done, done := done + size // width):
                chunks.append(Chunk(name, self.spec, self.file, offset, box.size * width, box))
                offset += box.size * width
        return chunks


def read_tree(probe: Probe) -> Any:
    """Return a file's containers and plain values, with what ``adopt`` needs for each array."""
    walker = _Walker(probe)
    with probe.naming_faults():
        tree = walker.value(0)
        if walker.position != probe.size:
            raise Malformed("it goes on after its tree")
    return tree


def adopt(
    index: TreeIndex, node: Any, path: KeyPath, from_zarr: Callable[[KeyPath, str], Leaf]
) -> Any:
    """Add the arrays below a node of ``read_tree`` to an index, and return it with leaves."""
    if isinstance(node, dict):
        return {key: adopt(index, each, (*path, key), from_zarr) for key, each in node.items()}
    if isinstance(node, list | tuple):
        children = (adopt(index, each, (*path, n), from_zarr) for n, each in enumerate(node))
        return type(node)(children)
    if isinstance(node, str) and node.startswith(PLACEHOLDER):
        return from_zarr(path, node.removeprefix(PLACEHOLDER))
    if isinstance(node, _Stored):
        name = index.name_for(path)
        index.add(name, node.spec, node.chunks(name))
        return Leaf(name)
    return node


class _Walker:
    def __init__(self, probe: Probe) -> None:
        self._file, self._name = ProbeFile(probe), probe.name
        self.position = self._count = 0

    def value(self, depth: int) -> Any:
        self._count += 1
        if depth > MAX_DEPTH or self._count > MAX_VALUES:
            raise Malformed(f"it passes the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        tag = self._peek()
        if tag in _MAPS:
            return self._map(depth + 1)
        if tag in _LISTS:
            return [self.value(depth + 1) for _ in range(self._unpack("read_array_header"))]
        if tag in _EXTENSION_SIZES or tag in _EXTENSION_WIDTHS:
            self._skip(1)
            size = _EXTENSION_SIZES.get(tag) or self._number(_EXTENSION_WIDTHS[tag])
            code, end = self._number(1), self.position + size
            value = self._extension(code, depth + 1)
            if self.position != end:
                raise Malformed(f"the value that ends at {end} is not as long as it says")
            return value
        return self._unpack("unpack")

    def _map(self, depth: int) -> Any:
        found = {}
        for _ in range(self._unpack("read_map_header")):
            if not isinstance(key := self.value(depth), str | int | bytes) or key in found:
                raise Malformed(f"the key before offset {self.position} is repeated, or no key")
            found[key] = self.value(depth)
        return _joined(found) if _CHUNKED in found else found

    def _extension(self, code: int, depth: int) -> Any:
        if code in (_ARRAY, _SCALAR):
            return self._array(depth)
        match self.value(depth):
            case [float(real), float(imaginary)] if code == _COMPLEX:
                return complex(real, imaginary)
            case list(items) if code == _TUPLE:
                return tuple(items)
        raise Malformed(f"it has a value of the unknown msgpack extension {code}")

    def _array(self, depth: int) -> _Stored:
        if self._unpack("read_array_header") != 3:
            raise Malformed(f"the array at offset {self.position} is not one of Flax's")
        shape, dtype = _shape(self.value(depth)), self.value(depth)
        width = _BINARY_WIDTHS.get(self._number(1))
        if not (width and isinstance(dtype, str)):
            raise Malformed(f"the array at offset {self.position} is not one of Flax's")
        size = self._number(width)
        return _Stored(Spec(dtype_named(dtype), shape), self._name, [(self._skip(size), size)])

    def _unpack(self, method: str) -> Any:
        import msgpack

        self._file.seek(self.position)
        unpacker = msgpack.Unpacker(self._file, read_size=256, max_buffer_size=_LARGEST_VALUE)
        try:
            value = getattr(unpacker, method)()
        except msgpack.OutOfData as error:
            raise CutShort(f"it is cut short at {self._file.size}") from error
        except msgpack.BufferFull as error:
            raise Malformed("it passes the limit of 100 MB for a plain value") from error
        except (msgpack.UnpackException, ValueError) as error:
            raise Malformed(f"it is no sound msgpack at offset {self.position}") from error
        self.position += unpacker.tell()
        return value

    def _peek(self) -> int:
        tag = self._number(1)
        self.position -= 1
        return tag

    def _number(self, width: int) -> int:
        return int.from_bytes(self._file.at(self._skip(width), width), "big")

    def _skip(self, size: int) -> int:
        """Move on, and return where those bytes start."""
        self.position += size
        if self.position > self._file.size:
            raise CutShort(f"it is cut short at {self._file.size}")
        return self.position - size


def _shape(lengths: Any) -> Shape:
    is_list = isinstance(lengths, list) and len(lengths) <= 64
    if not (is_list and all(type(each) is int and each >= 0 for each in lengths)):
        raise Malformed("an array's shape is damaged")
    return tuple(lengths)


def _joined(chunked: dict[Any, Any]) -> _Stored:
    """Return the array that Flax cut into flat pieces, as it does with those over 1 GiB."""
    try:
        shape, pieces = (
            [chunked[key][str(n)] for n in range(len(chunked[key]))] for key in ("shape", "chunks")
        )
        spec = Spec(pieces[0].spec.dtype, _shape(shape))
        runs = [run for piece in pieces for run in piece.runs]
        width = spec.dtype.size
        is_sound = (
            bool(shape)
            and all(piece.spec.dtype == spec.dtype for piece in pieces)
            and not any(size % width for _, size in runs)
            and sum(size for _, size in runs) == width * math.prod(spec.shape)
        )
    except (LookupError, TypeError, AttributeError, ZeroDivisionError):
        is_sound = False
    if not is_sound:
        raise Malformed("the pieces of a large array do not add up to it")
    return _Stored(spec, pieces[0].file, runs)


def _boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Yield, in order, the boxes that make up a run of an array's elements."""
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < stop:
        axis = next(n for n, step in enumerate(steps) if start % step == 0 and step <= stop - start)
        corner = tuple(start // step % length for step, length in zip(steps, shape, strict=True))
        rows = min((stop - start) // steps[axis], shape[axis] - corner[axis])
        yield Box(corner, (1,) * axis + (rows, *shape[axis + 1 :]))
        start += rows * steps[axis]


class TreeIndex(TensorTable, HasPlainValues, HasMetadataValues):
    """A saved PyTree, whose tensors are named by the keys on the way to them."""

    root: Any = None
    """Containers and plain values, with a ``Leaf`` for each array."""
    _letters = 0

    def name_for(self, path: KeyPath) -> str:
        name = "/".join(map(str, path)) if path else "tensor"
        self._letters += len(name)
        _require_short(self._letters)
        return self.unused(name)

    def tree(self, read: ReadRanges) -> Any:
        return copy.deepcopy(self.root)

    def plain_values(self, read: ReadRanges) -> Mapping[str, Any]:
        return _named_values(self.root)

    def metadata_values(self) -> Mapping[str, Any]:
        return _named_values({name: json.loads(text) for name, text in self.metadata.items()})

    def optimizer_state(self) -> Collection[str]:
        return set(filter(_OPTAX_STATE.match, self.specs))


def _named_values(root: Any) -> dict[str, Any]:
    values: dict[str, Any] = {}
    unused, letters = numbering(values), 0
    for path, value in _leaves(root):
        if not isinstance(value, Leaf | None):
            values[name := unused("/".join(map(str, path)) or "value")] = value
            _require_short(letters := letters + len(name))
    return values


def _require_short(letters: int) -> None:
    if letters > MAX_NAME_BYTES:
        raise Malformed("its names pass the limit of 100 MB")


def _leaves(node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if len(path) > 2 * MAX_DEPTH:  # Only JSON can get here.
        raise Malformed(f"a value passes the limit of {2 * MAX_DEPTH} levels")
    if type(node) in (dict, list, tuple):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _leaves(child, (*path, key))
    else:
        yield path, node
