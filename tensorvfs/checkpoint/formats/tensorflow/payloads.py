"""The stored forms of elements that are not plain array bytes: varints, strings and variants."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, TypeAlias

import numpy as np

from tensorvfs.base.crc32c import crc32c, mask
from tensorvfs.checkpoint.formats.wire import read_varint, varint
from tensorvfs.checkpoint.model.arrays import Array, object_array
from tensorvfs.checkpoint.model.dtypes import STRING, DType
from tensorvfs.checkpoint.model.faults import CHECKSUM_FAILS, Altered, Malformed
from tensorvfs.filesystem_api.files import Bytes

ByteOrder: TypeAlias = Literal["little", "big"]

_LONGEST_VARINT = 10
_V1_STEP = 512 << 10  # Decoding varints takes some forty times this.


def decode_varints(data: Bytes, limit: int | None = None) -> tuple[Array, int]:
    """Give the whole varints that ``data`` starts with, up to a count, and the bytes they took."""
    encoded = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(encoded < 0x80)[:limit]
    starts = np.concatenate(([0], ends + 1))
    used, starts = int(starts[-1]), starts[:-1]
    values = (encoded[starts] & 0x7F).astype(np.uint64)
    longer = np.flatnonzero(ends > starts)
    for place in range(1, _LONGEST_VARINT):
        positions = starts[longer] + place
        values[longer] |= (encoded[positions] & 0x7F).astype(np.uint64) << np.uint64(7 * place)
        longer = longer[ends[longer] > positions]
    if len(longer):
        raise Malformed("has a number that is too long")
    return values, used


def decode_v1(dtype: DType, runs: Iterable[Bytes], *, is_raw: bool) -> Iterator[Array]:
    """Give the elements of a V1 value. Each run is a string, or holds some of the numbers."""
    if not dtype.size:
        yield object_array([bytes(run) for run in runs])
        return
    unfinished = b""
    for run in runs:
        for start in range(0, len(run), _V1_STEP):
            data = unfinished + run[start : start + _V1_STEP]
            if is_raw:
                values = np.frombuffer(data, dtype.dtype, len(data) // dtype.size)
                used = values.nbytes
            else:
                values, used = decode_varints(data)
                # All are stored in 64 bits. For float16 they are bit patterns.
                values = (
                    values != 0
                    if dtype.is_bool
                    else values.astype(f"u{dtype.size}").view(dtype.dtype)
                )
            unfinished = data[used:]
            if len(unfinished) > _LONGEST_VARINT and not is_raw:
                raise Malformed("a number is too long")
            yield values
    if unfinished:
        raise Malformed("its last value is cut short")


def decode(dtype: DType, stored: Bytes, count: int, crc: int, order: ByteOrder) -> Array:
    """Check a V2 tensor of strings or variants, and give its elements."""
    return (_decode_strings if dtype is STRING else _decode_variants)(stored, count, crc, order)


def encode(dtype: DType, array: Array) -> tuple[bytes, int]:
    """Give the stored bytes of a V2 tensor of strings or variants, and its masked checksum."""
    return (_encode_strings if dtype is STRING else _encode_variants)(array.reshape(-1).tolist())


def _decode_strings(stored: Bytes, count: int, crc: int, order: ByteOrder) -> Array:
    """Strings are stored as the lengths, their checksum, then the contents."""
    view = memoryview(stored)
    numbers, used = decode_varints(view[: _LONGEST_VARINT * count], count)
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
    """Give the lengths as the checksum sees them."""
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
