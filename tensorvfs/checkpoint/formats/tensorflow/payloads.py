"""V2's forms of strings and variants. Their checksum is not simply that of the stored bytes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

from tensorvfs.base.crc32c import crc32c, mask
from tensorvfs.checkpoint.formats.codecs import joined
from tensorvfs.checkpoint.formats.wire import LONGEST_VARINT, decode_varints, read_varint, varint
from tensorvfs.checkpoint.model.arrays import Array, object_array
from tensorvfs.checkpoint.model.chunks import Chunk, Codec
from tensorvfs.checkpoint.model.dtypes import STRING, DType
from tensorvfs.checkpoint.model.faults import CHECKSUM_FAILS, Altered
from tensorvfs.filesystem_api.files import Bytes

ByteOrder: TypeAlias = Literal["little", "big"]


class Elements(Codec):
    verifies = True

    def __init__(self, masked_crc: int, is_big_endian: bool) -> None:
        self._crc = masked_crc
        self._order: ByteOrder = "big" if is_big_endian else "little"

    def decode(self, chunk: Chunk, stored: Iterator[Bytes]) -> Iterator[Array]:
        decode = _decode_strings if chunk.spec.dtype is STRING else _decode_variants
        yield decode(joined(stored), math.prod(chunk.shape), self._crc, self._order)


def encode(dtype: DType, array: Array) -> tuple[bytes, int]:
    """Return the stored bytes of a V2 tensor of strings or variants, and its masked checksum."""
    return (_encode_strings if dtype is STRING else _encode_variants)(array.reshape(-1).tolist())


def _decode_strings(stored: Bytes, count: int, crc: int, order: ByteOrder) -> Array:
    """Strings are stored as the lengths, their checksum, then the contents."""
    view = memoryview(stored)
    numbers, used = decode_varints(view[: LONGEST_VARINT * count], count)
    lengths = numbers.tolist()
    if len(lengths) != count or used + 4 + sum(lengths) != len(view):
        raise Altered("has string lengths that do not add up to its size")
    running = crc32c(_fixed_lengths(lengths, order))
    if mask(running) != int.from_bytes(view[used : used + 4], order):
        raise Altered(CHECKSUM_FAILS)
    if mask(crc32c(view[used:], running)) != crc:
        raise Altered(CHECKSUM_FAILS)
    elements, start = [], used + 4
    for length in lengths:
        elements.append(bytes(view[start : start + length]))
        start += length
    return object_array(elements)


def _encode_strings(elements: Sequence[bytes]) -> tuple[bytes, int]:
    lengths = [len(element) for element in elements]
    running = crc32c(_fixed_lengths(lengths, "little"))
    head = b"".join(map(varint, lengths))
    stored = b"".join([head, mask(running).to_bytes(4, "little"), *elements])
    return stored, mask(crc32c(memoryview(stored)[len(head) :], running))


def _fixed_lengths(lengths: list[int], order: ByteOrder) -> bytes:
    """Return the lengths as the checksum sees them."""
    return b"".join([length.to_bytes(8 if length >> 32 else 4, order) for length in lengths])


def _decode_variants(stored: Bytes, count: int, crc: int, order: ByteOrder) -> Array:
    """Each variant is stored as a length, a message and the checksum so far."""
    view, elements, position, running = memoryview(stored), [], 0, 0
    for _ in range(count):
        length, start = read_varint(view, position)
        position = start + length + 4
        if position > len(view):
            raise Altered("has a variant that runs past its end")
        elements.append(bytes(view[start : start + length]))
        running, checksum = _after_variant(running, elements[-1], order)
        if checksum != view[position - 4 : position]:
            raise Altered(CHECKSUM_FAILS)
    if position != len(view) or mask(running) != crc:
        raise Altered(CHECKSUM_FAILS)
    return object_array(elements)


def _encode_variants(elements: Sequence[bytes]) -> tuple[bytes, int]:
    pieces, running = [], 0
    for element in elements:
        running, checksum = _after_variant(running, element, "little")
        pieces += [varint(len(element)), element, checksum]
    return b"".join(pieces), mask(running)


def _after_variant(running: int, element: bytes, order: ByteOrder) -> tuple[int, bytes]:
    running = crc32c(element, crc32c(len(element).to_bytes(8, order), running))
    checksum = mask(running).to_bytes(4, order)
    return crc32c(checksum, running), checksum
