"""Varints and protobuf fields by position, for where parsing a message would copy too much."""

from __future__ import annotations

from collections.abc import Iterator

from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.filesystem_api.files import Bytes

_FIXED_WIDTHS = {1: 8, 5: 4}
_LENGTH_DELIMITED = 2


def read_varint(data: Bytes, position: int) -> tuple[int, int]:
    """Give the value and the position after it."""
    if position < len(data) and data[position] < 0x80:
        return data[position], position + 1
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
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


def fields(data: Bytes, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Give the number, start and stop of each length-delimited field of a message.

    Only headers are looked at, so the last field may reach past the end of ``data``.
    """
    while start < stop:
        tag, start = read_varint(data, start)
        kind = tag & 7
        if kind in _FIXED_WIDTHS:
            start += _FIXED_WIDTHS[kind]
        elif kind in (0, _LENGTH_DELIMITED):
            length, start = read_varint(data, start)
            if kind == _LENGTH_DELIMITED:
                if start + length <= stop:
                    yield tag >> 3, start, start + length
                start += length
        else:
            raise Malformed(f"a field has the unknown wire type {kind}")
    if start > stop:
        raise Malformed("a field runs past the end of its message")
