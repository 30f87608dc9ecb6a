"""Stored slices: their extents, and the table keys made from them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from tensorvfs.checkpoint.model.boxes import Box, Shape
from tensorvfs.checkpoint.model.faults import Malformed

Extents: TypeAlias = Sequence[tuple[int, int]]
"""A start and a length for each axis. (0, size) and (0, WHOLE) give different keys."""

WHOLE = -1


def read_extents(message: Any) -> Extents:
    return [
        (each.start, each.length if each.HasField("length") else WHOLE) for each in message.extent
    ]


def extents_message(extents: Extents) -> dict[str, Any]:
    return {
        "extent": [
            {"start": start or None, "length": None if length == WHOLE else length}
            for start, length in extents
        ]
    }


def box_of(extents: Extents, shape: Shape) -> Box:
    if len(extents) != len(shape):
        raise Malformed(f"a slice has {len(extents)} axes, and the tensor {len(shape)}")
    axes = zip(extents, shape, strict=True)
    lengths = tuple(size if length == WHOLE else length for (_, length), size in axes)
    return Box(tuple(start for start, _ in extents), lengths)


def extents_of(box: Box, shape: Shape) -> Extents:
    axes = zip(box.start, box.shape, shape, strict=True)
    return [(start, WHOLE if length == size else length) for start, length, size in axes]


def slice_key(name: bytes, extents: Extents) -> bytes:
    """Give the key of a slice. Keys sort by name and then by position, ahead of plain names."""
    escaped = b"\0\xff".join(run.replace(b"\xff", b"\xff\0") for run in name.split(b"\0"))
    rank = len(extents).to_bytes((len(extents).bit_length() + 7) // 8, "big")
    numbers = b"".join(_ordered(number) for extent in extents for number in extent)
    return b"\0" + escaped + b"\0\1" + bytes([len(rank)]) + rank + numbers


@lru_cache(maxsize=1 << 16)
def _ordered(number: int) -> bytes:
    """Encode a signed number so that bytes sort as numbers do."""
    width = (~number if number < 0 else number).bit_length() // 7 + 1
    top_bits = ((1 << width) - 1) << 7 * width
    return (number % (1 << 8 * width) ^ top_bits).to_bytes(width, "big")
