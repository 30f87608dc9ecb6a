"""The CRC-32Cs by which a part of a tensor is verified, as our writers store them.

Each runs from the tensor's first byte to the end of a block. So the last is the CRC of the whole,
and any two give that of the blocks between them in one step.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

from tensorvfs.base.crc32c import combine, crc32c
from tensorvfs.checkpoint.model.chunks import Checksum
from tensorvfs.filesystem_api.files import Bytes

BLOCK_SIZE = 256 << 10
STORED_CRC = struct.Struct("<I")

_STEP = 16_000
"""Few enough bytes for the CRC to keep the GIL, which takes 5 ms to get back from a busy thread."""


def stored_length(size: int, block_size: int = BLOCK_SIZE) -> int:
    """Return how many bytes the CRCs of so many bytes take."""
    return -(-size // block_size) * STORED_CRC.size


class BlockSummer:
    """Takes a tensor's bytes in pieces of any size."""

    def __init__(self) -> None:
        self.crc = 0
        """That of all the bytes so far."""
        self._room = BLOCK_SIZE
        self._ends = bytearray()

    def add(self, data: Bytes) -> None:
        rest = memoryview(data)
        while rest:
            part, rest, crc = rest[: self._room], rest[self._room :], self.crc
            for start in range(0, len(part), _STEP):
                crc = crc32c(part[start : start + _STEP], crc)
            self.crc = crc
            self._room -= len(part)
            if not self._room:
                self._ends += STORED_CRC.pack(crc)
                self._room = BLOCK_SIZE

    def stored(self) -> bytes:
        return bytes(self._ends) + STORED_CRC.pack(self.crc) * (self._room < BLOCK_SIZE)


@dataclass(frozen=True)
class BlockChecksums(Sequence[Checksum]):
    """The checksum of each block of a chunk, worked out when it is asked for."""

    offset: int
    size: int
    block_size: int
    stored: bytes

    @property
    def crc(self) -> int:
        """That of the whole chunk."""
        return self._up_to(len(self))

    def touched_by(self, offset: int, size: int) -> range:
        start = offset - self.offset
        return range(start // self.block_size, -(-(start + size) // self.block_size))

    def joined(self, blocks: range) -> Checksum:
        """Return one checksum for a run of blocks."""
        start = blocks.start * self.block_size
        size = min(blocks.stop * self.block_size, self.size) - start
        # Combining is an exclusive or, and so also takes a prefix off.
        crc = combine(self._up_to(blocks.start), self._up_to(blocks.stop), size)
        return Checksum(self.offset + start, size, crc)

    def _up_to(self, count: int) -> int:
        return count and STORED_CRC.unpack_from(self.stored, (count - 1) * STORED_CRC.size)[0]

    def __len__(self) -> int:
        return len(self.stored) // STORED_CRC.size

    @overload
    def __getitem__(self, index: int) -> Checksum: ...
    @overload
    def __getitem__(self, index: slice) -> list[Checksum]: ...
    def __getitem__(self, index: int | slice) -> Checksum | list[Checksum]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[number] for number in chosen]
        return self.joined(range(chosen, chosen + 1))
