"""GGUF, llama.cpp's format. A quantized tensor is listed and read as float32."""

from __future__ import annotations

import json
import math
import re
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint.formats.codecs import joined
from tensorvfs.checkpoint.formats.contract import Format, Index, Match
from tensorvfs.checkpoint.formats.probe import Probe, hints_of
from tensorvfs.checkpoint.model.arrays import Array
from tensorvfs.checkpoint.model.boxes import Shape, runs
from tensorvfs.checkpoint.model.chunks import Chunk, Codec, HasMetadataValues, Spec
from tensorvfs.checkpoint.model.dtypes import dtype_named, foreign
from tensorvfs.checkpoint.model.faults import CutShort, Foreign, Malformed
from tensorvfs.errors import UnimplementedError
from tensorvfs.filesystem_api.files import Bytes

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 256 << 20
MAX_VALUES = 5_000_000
"""Keys, tensors, strings and arrays of one header."""
_MAX_DEPTH, _MAX_RANK, _MAX_PARTS = 16, 64, 99_999
_LONGEST_ARRAY_SHOWN = 256
_FIRST_READ = 256 << 10
_ELEMENTS_AT_ONCE = 1 << 20
_PART = re.compile(r"(.*-)(\d{5})(-of-\d{5}\.gguf)", re.DOTALL | re.IGNORECASE)
_LAYOUT_KEYS = ("split.", "general.alignment")
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_PLAIN_TYPES = {
    0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64", 28: "float64",
    30: "bfloat16",
}  # fmt: skip


@dataclass(frozen=True)
class _Blocks(Codec):
    """A quantization: so many elements of a row take so many bytes."""

    number: int
    name: str
    elements: int
    size: int

    expansion = 8
    is_heavy = True

    def decode(self, chunk: Chunk, stored: Iterator[Bytes]) -> Iterator[Array]:
        import numpy as np

        try:
            import gguf
        except ImportError:
            message = f"{self.name} values need the gguf package: pip install 'tensorvfs[gguf]'"
            raise UnimplementedError(message) from None
        blocks = np.frombuffer(joined(stored), np.uint8).reshape(-1, self.size)
        try:
            with np.errstate(all="ignore"):  # A scale may be infinite, as any float may.
                values = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType(self.number))
        except (NotImplementedError, ValueError) as error:
            message = f"the installed gguf package cannot read {self.name}, as {chunk.name!r} is"
            raise UnimplementedError(message) from error
        yield values.astype(np.float32, copy=False).reshape(-1)


QUANTIZATIONS = {
    row[0]: _Blocks(*row)
    for row in (
        (2, "Q4_0", 32, 18), (3, "Q4_1", 32, 20), (6, "Q5_0", 32, 22), (7, "Q5_1", 32, 24),
        (8, "Q8_0", 32, 34), (10, "Q2_K", 256, 84), (11, "Q3_K", 256, 110),
        (12, "Q4_K", 256, 144), (13, "Q5_K", 256, 176), (14, "Q6_K", 256, 210),
        (16, "IQ2_XXS", 256, 66), (17, "IQ2_XS", 256, 74), (18, "IQ3_XXS", 256, 98),
        (19, "IQ1_S", 256, 50), (20, "IQ4_NL", 32, 18), (21, "IQ3_S", 256, 110),
        (22, "IQ2_S", 256, 82), (23, "IQ4_XS", 256, 136), (29, "IQ1_M", 256, 56),
        (34, "TQ1_0", 256, 54), (35, "TQ2_0", 256, 66), (39, "MXFP4", 32, 17),
        (40, "NVFP4", 64, 36),
    )
}  # fmt: skip
_WITHOUT_DECODER = {9: "Q8_1", 15: "Q8_K", 41: "Q1_0"}


class GgufFormat(Format):
    name = "gguf"
    suffixes = (".gguf",)
    commit_marks = ("*-00001-of-*.gguf",)

    def detect(self, probe: Probe) -> Match | None:
        return Match(probe) if probe.head.startswith(MAGIC) else None

    def open(self, match: Match) -> Index:
        """The first part of a split model stands for all of them. Any other opens alone."""
        first = _Header(match.probe)
        count = first.number("split.count", 1)
        if count <= 1 or first.number("split.no", 0):
            return _GgufIndex([first])
        if not (named := _PART.fullmatch(first.file)) or count > _MAX_PARTS:
            raise Malformed(
                f"it is the first of {count:,} parts, which are found only by names such as "
                f"model-00001-of-{count:05}.gguf"
            )

        def open_part(number: int) -> _Header:
            probe = match.probe.sibling(f"{named[1]}{number + 1:05}{named[3]}").required()
            with probe.naming_faults():
                part = _Header(probe)
                if any(part.number(key, 0) != value for key, value in marks(number).items()):
                    raise Foreign(f"it is not part {number + 1} of this model")
            return part

        def marks(number: int) -> dict[str, int]:
            return {"split.no": number, "split.count": count, "split.tensors.count": total}

        total = first.number("split.tensors.count", 0)
        others = map_all(open_part, range(1, count), hints_of(match.probe).parallelism)
        index = _GgufIndex([first, *others])
        if total and total != len(index.specs):
            raise Malformed(f"its parts hold {len(index.specs):,} tensors, and not {total:,}")
        return index


def is_later_part(name: str) -> bool:
    """Tell whether a file is named as a part of a split model, other than the first."""
    return bool((named := _PART.fullmatch(name)) and int(named[2]) > 1)


class _Entry(NamedTuple):
    name: str
    shape: Shape
    type: int
    offset: int


class _GgufIndex(Index, HasMetadataValues):
    lists_metadata = True

    def __init__(self, parts: Sequence[_Header]) -> None:
        self._entries: dict[str, tuple[_Entry, str, bool]] = {}
        self.specs: dict[str, Spec] = {}
        for part in parts:
            for entry in part.entries:
                if entry.name in self.specs:
                    raise Malformed(f"it has two tensors named {entry.name!r}")
                self._entries[entry.name] = entry, part.file, part.is_big_endian
                self.specs[entry.name] = _spec(entry, part.is_big_endian)
        self.files = [part.file for part in parts[::-1]]
        self._lengths = {part.file: part.length for part in parts}
        self.version, self._values = parts[0].version, parts[0].values
        self.metadata = {
            key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for key, value in self._values.items()
        }

    def metadata_values(self) -> Mapping[str, Any]:
        return {key: each for key, each in self._values.items() if not key.startswith(_LAYOUT_KEYS)}

    def quantization(self, name: str) -> str | None:
        blocks = QUANTIZATIONS.get(self._entries[name][0].type)
        return blocks.name if blocks else None

    def chunks(self, name: str) -> Sequence[Chunk]:
        (entry, file, is_big_endian), spec = self._entries[name], self.specs[name]
        count, offset = math.prod(spec.shape), entry.offset
        if not spec.dtype.size:
            raise UnimplementedError(f"its form, {spec.dtype}, cannot be read")
        if not count:
            return []
        if not (blocks := QUANTIZATIONS.get(entry.type)):
            size = count * spec.dtype.size
            return [Chunk(name, spec, file, offset, size, is_big_endian=is_big_endian)]
        if not spec.shape or spec.shape[-1] % blocks.elements:
            raise Malformed(f"its rows are not whole {blocks.name} blocks of {blocks.elements}")
        if offset + count // blocks.elements * blocks.size > self._lengths[file]:
            raise CutShort(f"{file} is cut short at {self._lengths[file]}, before its end")
        chunks = []
        for box in runs(spec.shape, _ELEMENTS_AT_ONCE):  # A slice then decodes only its own rows.
            size = box.size // blocks.elements * blocks.size
            chunks.append(Chunk(name, spec, file, offset, size, box, codec=blocks))
            offset += size
        return chunks


def _spec(entry: _Entry, is_big_endian: bool) -> Spec:
    if blocks := QUANTIZATIONS.get(entry.type):
        dtype = foreign(f"big-endian {blocks.name}") if is_big_endian else dtype_named("float32")
    else:
        names = _PLAIN_TYPES | _WITHOUT_DECODER
        dtype = dtype_named(names.get(entry.type, f"ggml type {entry.type}"))
    return Spec(dtype, entry.shape)


class _Header:
    """One file's keys and tensors. It does not say how long it is, so it is read in steps."""

    def __init__(self, probe: Probe) -> None:
        self.file, self.length = probe.name, probe.size
        self._probe, self._content = probe, bytearray(probe.head)
        self._position = self._count = 0
        if self._take(4) != MAGIC:
            raise Foreign("it is no GGUF file")
        stored_version = self._take(4)
        self.is_big_endian = stored_version.startswith(b"\0\0")
        self._order = ">" if self.is_big_endian else "<"
        self.version: int = struct.unpack(f"{self._order}I", stored_version)[0]
        if self.version not in (1, 2, 3):
            raise UnimplementedError(f"it has version {self.version} of GGUF; 1 to 3 are read")
        self._size = struct.Struct(self._order + ("I" if self.version == 1 else "Q"))
        tensors, pairs = self._length(), self._length()
        self._spend(tensors + pairs)
        self.values: dict[str, Any] = {}
        for _ in range(pairs):
            key, value = self._text(), self._value(self._numbers("I")[0], 0)
            if self.values.setdefault(key, value) != value and key == "general.alignment":
                raise Malformed("it gives two different alignments")
        entries = [self._entry() for _ in range(tensors)]
        if (alignment := self.number("general.alignment", 32)) < 1:
            raise Malformed("its alignment is zero")
        start = self._position + -self._position % alignment
        self.entries = [each._replace(offset=start + each.offset) for each in entries]
        self._content.clear()

    def number(self, key: str, default: int) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or value < 0:
            raise Malformed(f"its {key} is not a whole number")
        return value

    def _entry(self) -> _Entry:
        name, (rank,) = self._text(), self._numbers("I")
        if rank > _MAX_RANK:
            raise Malformed(f"tensor {name!r} has {rank:,} axes")
        innermost_first = [self._length() for _ in range(rank)]
        return _Entry(name, tuple(innermost_first[::-1]), *self._numbers("IQ"))

    def _value(self, kind: int, depth: int) -> Any:
        if kind == _STRING:
            return self._text()
        if kind in _NUMBERS:
            (number,) = self._numbers(_NUMBERS[kind])
            return _shortest(number) if _NUMBERS[kind] == "f" else number
        if kind != _ARRAY or depth == _MAX_DEPTH:
            raise Malformed(f"a value has the unknown type {kind}, or arrays nest too deeply")
        (kind,), count = self._numbers("I"), self._length()
        if count > _LONGEST_ARRAY_SHOWN and kind in _NUMBERS:
            start = self._skip(count * struct.calcsize(_NUMBERS[kind]))
            return self._summary(f"{count:,} numbers", start)
        self._spend(count)
        if count > _LONGEST_ARRAY_SHOWN and kind == _STRING:
            start = self._position
            for _ in range(count):
                self._skip(self._length())
            return self._summary(f"{count:,} strings", start)
        return [self._value(kind, depth + 1) for _ in range(count)]

    def _summary(self, what: str, start: int) -> str:
        """The CRC tells two vocabularies of one length apart."""
        return f"[{what}, CRC {zlib.crc32(memoryview(self._content)[start : self._position]):08x}]"

    def _text(self) -> str:
        return self._take(self._length()).decode(errors="replace")

    def _length(self) -> int:
        return int(self._size.unpack_from(self._content, self._skip(self._size.size))[0])

    def _numbers(self, codes: str) -> tuple[Any, ...]:
        layout = self._order + codes
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, size: int) -> bytearray:
        return self._content[self._skip(size) : self._position]

    def _skip(self, size: int) -> int:
        """Move on, having read that far. Return where those bytes start."""
        start, end = self._position, self._position + size
        if end > len(self._content):
            if end > self.length:
                raise CutShort(f"it is cut short at {self.length}, within its header")
            if end > MAX_HEADER_BYTES:
                raise Malformed("it passes the limit of 256 MiB for a header")
            held = len(self._content)
            stop = min(max(end, 4 * held, _FIRST_READ), self.length, MAX_HEADER_BYTES)
            self._content += self._probe.read(held, stop - held)
        self._position = end
        return start

    def _spend(self, count: int) -> None:
        self._count += count
        if self._count > MAX_VALUES:
            raise Malformed(f"its header passes the limit of {MAX_VALUES:,} values")


def _shortest(single: float) -> float:
    """Return a float32 as it was meant: 1e-05, and not 9.999999747378752e-06."""
    stored = struct.pack("f", single)
    rounded = (float(f"{single:.{digits}g}") for digits in range(1, 9))
    return next((x for x in rounded if abs(x) < 3.4e38 and struct.pack("f", x) == stored), single)
