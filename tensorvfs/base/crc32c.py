"""CRC-32C, as checkpoints, records and copies use it, and the CRC-32 of zip archives."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from fastcrc import crc32

crc32c = crc32.iscsi
"""``crc32c(data)``, or ``crc32c(more, crc_so_far)``. It takes byte buffers and frees the GIL."""

_MASK_DELTA = 0xA282EAD8
_ONE = 1 << 31  # Polynomials are stored with their lowest power in the top bit.


def mask(crc: int) -> int:
    """Return the form in which TensorFlow stores a CRC."""
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def unmask(masked: int) -> int:
    rotated = (masked - _MASK_DELTA) & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF


class Crc(NamedTuple):
    """One kind of CRC."""

    of: Callable[..., int]
    """Called as ``crc32c`` is."""
    polynomial: int

    def combine(self, first: int, second: int, second_length: int) -> int:
        """Return the CRC of two runs of bytes in a row, from the CRC of each."""
        polynomial = self.polynomial
        return (first and _multiply(first, _shift(second_length, polynomial), polynomial)) ^ second

    def before(self, crc: int, suffix: bytes) -> int:
        """Return what a CRC was before a few last bytes went into it."""
        state = crc ^ 0xFFFFFFFF
        for byte in reversed(suffix):
            for _ in range(8):
                state = (state ^ self.polynomial) << 1 | 1 if state & _ONE else state << 1
            state ^= byte
        return state ^ 0xFFFFFFFF


CRCS = {"crc32c": Crc(crc32c, 0x82F63B78), "crc32": Crc(crc32.iso_hdlc, 0xEDB88320)}
combine = CRCS["crc32c"].combine


def _multiply(left: int, right: int, polynomial: int) -> int:
    product = 0
    while left:
        if left & _ONE:
            product ^= right
        left = left << 1 & 0xFFFFFFFF
        right = right >> 1 ^ (polynomial if right & 1 else 0)
    return product


@lru_cache(maxsize=1024)
def _shift(length: int, polynomial: int) -> int:
    """Return x to the power of ``length`` bytes."""
    if length < 2:
        return _ONE >> 8 * length
    # Lengths differ without end, and their digits in base 64 are few enough to stay in the cache.
    if low := length % (1 << (length.bit_length() - 1) // 6 * 6):
        return _multiply(_shift(length - low, polynomial), _shift(low, polynomial), polynomial)
    half = _shift(length // 2, polynomial)
    return _multiply(_multiply(half, half, polynomial), _shift(length % 2, polynomial), polynomial)
