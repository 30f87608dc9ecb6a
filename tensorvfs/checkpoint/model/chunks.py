"""A tensor's type and shape, where its bytes lie, and how they are checked and decoded."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from tensorvfs.checkpoint.model.arrays import Array
from tensorvfs.checkpoint.model.boxes import Box, Shape
from tensorvfs.checkpoint.model.dtypes import DType
from tensorvfs.filesystem_api.files import Bytes

ReadRanges: TypeAlias = Callable[[Sequence[tuple[str, int, int]]], Sequence[Bytes]]
"""Reads each ``(file, offset, size)``, in parallel."""


class Spec(NamedTuple):
    """A tensor's type and shape."""

    dtype: DType
    shape: Shape


class Checksum(NamedTuple):
    """The CRC of some bytes of a file."""

    offset: int
    size: int
    crc: int


class Codec(ABC):
    """Decodes a chunk that is not stored as an array's bytes: compressed, packed, or strings."""

    expansion: int = 1
    """The most elements that a stored byte can stand for. A chunk that claims more is refused."""
    verifies: bool = False
    """Whether decoding checks a checksum of its own."""
    is_heavy: bool = False
    """Whether it takes a chunk whole, and mostly without the GIL turns it into one new array.
    Such chunks are decoded on several threads, and the array is given out with no copy."""

    @abstractmethod
    def decode(self, chunk: Chunk, stored: Iterator[Bytes]) -> Iterator[Array]:
        """Yield the chunk's values as flat arrays in C order, from its bytes, which come in pieces.

        The engine stops you as soon as you yield too many elements. If you raise ``Malformed``, its
        text is put after the tensor's name, so word it like "has an unknown tag".
        """


class Chunk(NamedTuple):
    """Where and how the bytes of a tensor, or of a rectangular part of it, are stored."""

    name: str
    spec: Spec
    """That of the whole tensor."""
    file: str
    """One of ``Index.files``."""
    offset: int
    size: int
    box: Box | None = None
    """None for the whole tensor."""
    crc: int | None = None
    """That of exactly these bytes."""
    checksums: Sequence[Checksum] = ()
    """In order, those of blocks of the chunk, or of a larger unit that it lies in. Hashable."""
    strides: Shape | None = None
    """In bytes, and not negative. None for C order."""
    is_big_endian: bool = False
    codec: Codec | None = None
    """With one, order and byte order are the codec's business."""

    @property
    def shape(self) -> Shape:
        """The shape of what it holds."""
        return self.spec.shape if self.box is None else self.box.shape

    @property
    def region(self) -> Box:
        """The part of the tensor that it holds. Unlike ``box``, this is never None."""
        return self.box or Box.whole(self.spec.shape)

    @property
    def nbytes(self) -> int:
        """The size of its array; for strings and variants, the size stored."""
        return self.spec.dtype.size * math.prod(self.shape) or self.size


def has_checksum(chunk: Chunk) -> bool:
    return chunk.crc is not None or bool(chunk.checksums or (chunk.codec and chunk.codec.verifies))


def describe(chunk: Chunk) -> str:
    box = "" if chunk.box is None else f" slice {chunk.box}"
    return f"tensor {chunk.name!r}{box} at offset {chunk.offset}"


class HasExtents(ABC):
    """An index that can tell at once where its plain tensors lie. Their chunks say the same."""

    @abstractmethod
    def extents(self) -> bytes | None:
        """Return four int64 for each of ``specs``: place in ``files``, offset, size and CRC.

        A negative place marks a tensor that is not one little-endian chunk with a CRC of its own.
        """


class HasSliceLookup(ABC):
    """An index that finds one stored slice without going through the thousands beside it."""

    @abstractmethod
    def chunk_at(self, name: str, box: Box) -> Chunk | None:
        """Return the chunk that holds exactly this box, if there is a sound one."""


class HasPlainValues(ABC):
    """An index of a file that can hold numbers and text beside its tensors, such as an epoch."""

    @abstractmethod
    def plain_values(self, read: ReadRanges) -> Mapping[str, Any]:
        """Return them by name, as Python's scalars or lists of those."""


class HasMetadataValues(ABC):
    """An index whose metadata is part of the model or its state, in a form of its format's own."""

    @abstractmethod
    def metadata_values(self) -> Mapping[str, Any]:
        """Return it as plain values by name, to be compared with another of that format."""
