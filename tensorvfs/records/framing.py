"""The frame around each record: its length, that length's checksum, the data, its checksum."""

from __future__ import annotations

import re
import struct
from functools import lru_cache

from tensorvfs.base.crc32c import crc32c, mask

HEADER = struct.Struct("<QI")
FOOTER = struct.Struct("<I")
OVERHEAD = HEADER.size + FOOTER.size

# The upper half of a length under 4 GiB, and then a checksum, which in practice is not zero.
_LIKELY_HEADER = re.compile(rb"\0\0\0\0(?!\0\0\0\0)")


@lru_cache(maxsize=1 << 14)
def length_checksum(length: int) -> int:
    return mask(crc32c(length.to_bytes(8, "little")))


def is_header(data: bytes | memoryview, position: int) -> bool:
    """Return whether a length with the right checksum lies at a position."""
    if len(data) - position < HEADER.size:
        return False
    length, checksum = HEADER.unpack_from(data, position)
    return bool(checksum == length_checksum(length))


def find_header(data: memoryview) -> int | None:
    """Return the position of the first valid header."""
    start = 0
    while match := _LIKELY_HEADER.search(data, start + 4):
        start = match.start() - 4
        if is_header(data, start):
            return start
        start += 1
    return None
