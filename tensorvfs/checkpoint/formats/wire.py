"""Varints and protobuf fields by position, for where parsing a message would copy too much."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tensorvfs.checkpoint.model.arrays import Array, object_array
from tensorvfs.checkpoint.model.dtypes import DType
from tensorvfs.checkpoint.model.faults import CutShort, Malformed
from tensorvfs.filesystem_api.files import Bytes

LONGEST_VARINT = 10
_VARINT, _DELIMITED, _FIXED_WIDTHS = 0, 2, {1: 8, 5: 4}
_WINDOW = 512
_STEP = 512 << 10  # Decoding varints takes some forty times this.


class Field(NamedTuple):
    number: int
    start: int
    stop: int
    """``start`` and ``stop`` bound the payload, also that of a number."""


def read_varint(data: Bytes, position: int) -> tuple[int, int]:
    """Return the value and the position after it."""
    if position < len(data) and data[position] < 0x80:
        return data[position], position + 1
    value = 0
    for count, byte in enumerate(data[position : position + LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise Malformed("a number is cut short or too long")


def varint(value: int) -> bytes:
    """Encode a number that is not negative."""
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def fields(read: Callable[[int, int], Bytes], start: int, stop: int) -> Iterator[Field]:
    """Yield a message's fields, given ``read(offset, size)``. Only their heads are read."""
    window: Bytes = b""
    base = start
    while start < stop:
        if start + 2 * LONGEST_VARINT > base + len(window) < stop:
            base, window = start, read(start, min(_WINDOW, stop - start))
        tag, first = read_varint(window, start - base)
        if tag & 7 == _DELIMITED:
            length, first = read_varint(window, first)
        elif tag & 7 == _VARINT:
            length = read_varint(window, first)[1] - first
        elif not (length := _FIXED_WIDTHS.get(tag & 7, 0)):
            raise Malformed(f"the field at offset {start} has the unknown wire type {tag & 7}")
        start = base + first + length
        if start > stop:
            raise CutShort(f"a field is cut short at {stop}")
        yield Field(tag >> 3, base + first, start)


def fields_in(data: Bytes, start: int, stop: int) -> Iterator[Field]:
    """As ``fields``, for a message in memory. Its last payload may reach past ``data``."""
    return fields(lambda offset, size: data[offset : offset + size], start, stop)


def decode_varints(data: Bytes, limit: int | None = None) -> tuple[Array, int]:
    """Return the whole varints that ``data`` starts with, up to a count, and where they end."""
    import numpy as np

    encoded = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(encoded < 0x80)[:limit]
    starts = np.concatenate(([0], ends + 1))
    used, starts = int(starts[-1]), starts[:-1]
    values = (encoded[starts] & 0x7F).astype(np.uint64)
    longer = np.flatnonzero(ends > starts)
    for place in range(1, LONGEST_VARINT):
        positions = starts[longer] + place
        values[longer] |= (encoded[positions] & 0x7F).astype(np.uint64) << np.uint64(7 * place)
        longer = longer[ends[longer] > positions]
    if len(longer):
        raise Malformed("has a number that is too long")
    return values, used


def decode_repeated(dtype: DType, payloads: Iterable[Bytes], *, is_raw: bool) -> Iterator[Array]:
    """Yield the elements of a repeated field. Each payload is a string, or some of the numbers.

    Unless they are raw, each number is a varint that holds the bits of one element.
    """
    import numpy as np

    if not dtype.size:
        yield object_array(list(map(bytes, payloads)))
        return
    unfinished = b""
    for payload in payloads:
        for start in range(0, len(payload), _STEP):
            data = unfinished + payload[start : start + _STEP]
            if is_raw:
                values = np.frombuffer(data, dtype.dtype, len(data) // dtype.size)
                used = values.nbytes
            else:
                numbers, used = decode_varints(data)
                values = numbers != 0 if dtype.is_bool else numbers.astype(f"u{dtype.size}")
            unfinished = data[used:]
            if len(unfinished) > LONGEST_VARINT and not is_raw:
                raise Malformed("has a number that is too long")
            yield values.view(dtype.dtype)
    if unfinished:
        raise Malformed("ends within an element")
