"""The weights of an ONNX model: initializers and constants, of its graph and of all within it.

A parsed message would hold every weight, so the protobuf is walked by position.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint.formats.codecs import Packed, joined
from tensorvfs.checkpoint.formats.contract import Format, Index, Match
from tensorvfs.checkpoint.formats.probe import Probe, ProbeFile, hints_of, inside
from tensorvfs.checkpoint.formats.tensor_table import TensorTable
from tensorvfs.checkpoint.formats.wire import Field, decode_repeated, fields, fields_in, read_varint
from tensorvfs.checkpoint.model.arrays import Array
from tensorvfs.checkpoint.model.chunks import Chunk, Codec, Spec
from tensorvfs.checkpoint.model.dtypes import STRING, bits_of, dtype_named, is_readable
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.filesystem_api.files import Bytes

MAX_FIELDS = 10_000_000
MAX_DEPTH = 64
_MAX_RANK, _LONGEST_TEXT = 254, 100_000_000
_TYPES = (
    "undefined", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool",
    "float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16",
    "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "uint4", "int4",
    "float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2", "float6_e2m3fn", "float6_e3m2fn",
)  # fmt: skip


# The numbers of the fields that matter, from onnx.proto.
class _Model:
    PRODUCER, PRODUCER_VERSION, GRAPH, PROPERTIES, FUNCTIONS = 2, 3, 7, 14, 25
    FUNCTION_NODES = 7


class _Graph:
    NODES, INITIALIZERS, SPARSE_INITIALIZERS = 1, 5, 15


class _Node:
    OUTPUTS, OPERATOR, ATTRIBUTES = 2, 4, 5
    TENSOR, GRAPH, GRAPHS, SPARSE_TENSOR = 5, 6, 11, 22


class _Tensor:
    DIMS, TYPE, NAME, RAW, EXTERNAL, LOCATION = 1, 2, 8, 9, 13, 14
    FLOATS, INT32S, STRINGS, INT64S, DOUBLES, UINT64S = 4, 5, 6, 7, 10, 11
    SPARSE_VALUES, SPARSE_DIMS = 1, 3


_VALUE_FIELDS = {
    "float32": _Tensor.FLOATS, "complex64": _Tensor.FLOATS, "float64": _Tensor.DOUBLES,
    "complex128": _Tensor.DOUBLES, "int64": _Tensor.INT64S, "uint32": _Tensor.UINT64S,
    "uint64": _Tensor.UINT64S, "string": _Tensor.STRINGS,
}  # fmt: skip


class OnnxFormat(Format):
    name = "onnx"
    suffixes = (".onnx",)
    commit_marks = ("*.onnx",)
    data_names = ("*.onnx?data*", "*.data")

    def detect(self, probe: Probe) -> Match | None:
        """It has no magic number: a small version, then text about its maker, then a graph."""
        head = probe.head
        if not re.match(rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]", head):
            return None
        if probe.name.lower().endswith(self.suffixes):
            return Match(probe)
        with suppress(Malformed):
            for number, start, stop in fields_in(head, 0, 1 << 62):
                if number == _Model.GRAPH:
                    return Match(probe)
                if number == _Model.PRODUCER and not head[start:stop].isascii():
                    break
        return None

    def open(self, match: Match) -> Index:
        probe = match.probe
        model, index = _Walker(probe), TensorTable(probe)
        index.metadata = model.metadata
        chunks: dict[str, Chunk] = {}
        for tensor in model.tensors:
            name, spec = index.unused(tensor.name), tensor.spec
            form = f"sparse {spec.dtype}" if tensor.is_sparse else spec.dtype.name
            index.add_unreadable(name, form, spec.shape)  # Until it is known to be better.
            try:
                if not tensor.is_sparse and is_readable(spec.dtype):
                    chunks[name] = tensor.chunk(name, probe.name)
            except Malformed as fault:
                index.add_damaged(name, spec, str(fault))
        others = sorted({chunk.file for chunk in chunks.values()} - {probe.name})
        sizes = map_all(lambda name: probe.sibling(name).size, others, hints_of(probe).parallelism)
        lost = {name for name, size in zip(others, sizes, strict=True) if not size}
        # A tensor in a lost file is refused for that, and not for its size.
        index.make_room(sum(sizes) + sum(c.size for c in chunks.values() if c.file in lost))
        index.files = [*others, probe.name]
        for name, chunk in chunks.items():
            index.add(name, chunk.spec, [chunk])
        return index


@dataclass
class _Stored:
    """A ``TensorProto``, without its values."""

    message: Field
    name: str = ""
    type: int = 0
    shape: tuple[int, ...] = ()
    is_sparse: bool = False
    is_external: bool = False
    external: dict[str, str] = field(default_factory=dict)
    last: dict[int, Field] = field(default_factory=dict)
    counts: Counter[int] = field(default_factory=Counter)

    @property
    def spec(self) -> Spec:
        name = _TYPES[self.type] if self.type < len(_TYPES) else f"onnx type {self.type}"
        return Spec(dtype_named(name), self.shape)

    def chunk(self, name: str, model: str) -> Chunk:
        spec = self.spec
        bits = bits_of(spec.dtype)
        size = -(-math.prod(spec.shape) * bits // 8)
        codec: Codec | None = Packed() if bits % 8 else None
        if self.is_external:
            file = inside(re.sub(r"^(\./)+", "", self.external.get("location", "")))
            offset, length = self._number("offset", 0), self._number("length", size)
            return Chunk(name, spec, file, offset, length or size, codec=codec)
        number = _VALUE_FIELDS.get(spec.dtype.name, _Tensor.INT32S)
        if _Tensor.RAW in self.last and spec.dtype != STRING:
            _, start, stop = self.last[_Tensor.RAW]
        elif number in (_Tensor.FLOATS, _Tensor.DOUBLES) and self.counts[number] == 1:
            _, start, stop = self.last[number]
        else:
            (_, start, stop), codec = self.message, _Repeated(number)
        return Chunk(name, spec, model, start, stop - start, codec=codec)

    def _number(self, key: str, default: int) -> int:
        if (text := self.external.get(key)) and not re.fullmatch(r"[0-9]{1,19}", text):
            raise Malformed(f"its external {key} is {text!r}")
        return int(text) if text else default


class _Walker:
    """Collects a model's tensors, in the order of the file."""

    def __init__(self, probe: Probe) -> None:
        self.tensors: list[_Stored] = []
        self.metadata: dict[str, str] = {}
        self._file, self._count, has_graph = ProbeFile(probe), 0, False
        for each in self._within(Field(0, 0, probe.size)):
            match each.number:
                case _Model.GRAPH:
                    has_graph = True
                    self._graph(each, 0)
                case _Model.FUNCTIONS:
                    for node in self._within(each):
                        if node.number == _Model.FUNCTION_NODES:
                            self._node(node, 0)
                case _Model.PRODUCER if each.stop > each.start:
                    self.metadata["producer_name"] = self._text(each)
                case _Model.PRODUCER_VERSION if each.stop > each.start:
                    self.metadata["producer_version"] = self._text(each)
                case _Model.PROPERTIES:
                    self.metadata |= self._pair(each)
        if not has_graph:
            raise Malformed("it has no graph")

    def _graph(self, graph: Field, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise Malformed(f"its graphs pass the limit of {MAX_DEPTH} levels")
        nodes = []
        for each in self._within(graph):
            match each.number:
                case _Graph.INITIALIZERS:
                    self.tensors.append(self._tensor(each))
                case _Graph.SPARSE_INITIALIZERS:
                    self.tensors.append(self._sparse(each))
                case _Graph.NODES if each.stop > each.start:
                    nodes.append(each)
        for node in nodes:  # They come second, so that an outer tensor keeps a name that both have.
            self._node(node, depth)

    def _node(self, node: Field, depth: int) -> None:
        own = list(self._within(node))
        attributes = (each for each in own if each.number == _Node.ATTRIBUTES)
        for value in (value for each in attributes for value in self._within(each)):
            if value.number in (_Node.GRAPH, _Node.GRAPHS):
                self._graph(value, depth + 1)
            elif value.number in (_Node.TENSOR, _Node.SPARSE_TENSOR):
                texts = {each.number: each for each in own[::-1]}
                if self._text(texts.get(_Node.OPERATOR)) == "Constant":
                    tensor = (self._tensor if value.number == _Node.TENSOR else self._sparse)(value)
                    tensor.name = self._text(texts.get(_Node.OUTPUTS)) or tensor.name
                    self.tensors.append(tensor)
                    return

    def _tensor(self, message: Field) -> _Stored:
        tensor = _Stored(message)
        for each in self._within(message):
            match each.number:
                case _Tensor.DIMS:
                    tensor.shape = self._more_axes(tensor.shape, each)
                case _Tensor.TYPE:
                    tensor.type = read_varint(self._payload(each), 0)[0]
                case _Tensor.NAME:
                    tensor.name = self._text(each)
                case _Tensor.EXTERNAL:
                    tensor.external |= self._pair(each)
                case _Tensor.LOCATION:
                    tensor.is_external = read_varint(self._payload(each), 0)[0] == 1
                case number:
                    tensor.last[number] = each
                    tensor.counts[number] += 1
        return tensor

    def _sparse(self, message: Field) -> _Stored:
        values, shape = _Stored(message), tuple[int, ...]()
        for each in self._within(message):
            if each.number == _Tensor.SPARSE_VALUES:
                values = self._tensor(each)
            elif each.number == _Tensor.SPARSE_DIMS:
                shape = self._more_axes(shape, each)
        return replace(values, shape=shape, is_sparse=True)

    def _more_axes(self, shape: tuple[int, ...], dims: Field) -> tuple[int, ...]:
        content, position = self._payload(dims), 0
        while position < len(content):
            length, position = read_varint(content, position)
            shape = (*shape, length)
            if length >> 63 or len(shape) > _MAX_RANK:
                raise Malformed("a tensor has a negative length, or too many axes")
        return shape

    def _pair(self, entry: Field) -> dict[str, str]:
        parts = {each.number: each for each in self._within(entry)}
        return {self._text(parts.get(1)): self._text(parts.get(2))}

    def _text(self, text: Field | None) -> str:
        return self._payload(text).decode(errors="replace") if text else ""

    def _payload(self, of: Field) -> bytes:
        if of.stop - of.start > _LONGEST_TEXT:
            raise Malformed("it passes the limit of 100 MB for a name or a property")
        return self._file.at(of.start, of.stop - of.start)

    def _within(self, message: Field) -> Iterator[Field]:
        for each in fields(self._file.at, message.start, message.stop):
            self._count += 1
            if self._count > MAX_FIELDS:
                raise Malformed(f"it passes the limit of {MAX_FIELDS:,} fields")
            yield each


@dataclass(frozen=True)
class _Repeated(Codec):
    """Values in a repeated field, packed or not. The chunk is the whole ``TensorProto``."""

    number: int
    expansion = 4

    def decode(self, chunk: Chunk, stored: Iterator[Bytes]) -> Iterator[Array]:
        message, dtype = memoryview(joined(stored)), chunk.spec.dtype
        found = fields_in(message, 0, len(message))
        payloads = (message[start:stop] for number, start, stop in found if number == self.number)
        if dtype == STRING:
            return decode_repeated(dtype, payloads, is_raw=True)
        content, bits = bytearray(), bits_of(dtype)
        for payload in payloads:  # Each may be a single number.
            content += payload
        is_raw = self.number in (_Tensor.FLOATS, _Tensor.DOUBLES)
        arrays = decode_repeated(dtype, [content], is_raw=is_raw)
        if bits < 6:  # Each number holds a byte's worth of these.
            packed = b"".join(each.tobytes() for each in arrays)
            return Packed().decode(chunk._replace(size=len(packed)), iter([packed]))
        if bits == 6:
            return ((each.view("u1") & 0x3F).view(dtype.dtype) for each in arrays)
        return arrays
