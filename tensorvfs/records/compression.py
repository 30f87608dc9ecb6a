"""The bytes of a TFRecord file with its compression, if any, recognised and undone."""

from __future__ import annotations

import zlib
from typing import Literal, TypeAlias

from tensorvfs.filesystem_api import RandomAccessFile
from tensorvfs.records.framing import HEADER, is_header

Compression: TypeAlias = Literal["GZIP", "ZLIB"]

WINDOW_BITS: dict[str, int] = {"GZIP": 16 + zlib.MAX_WBITS, "ZLIB": zlib.MAX_WBITS}
_INPUT_BYTES = 128 << 10


def recognise(start: bytes) -> Compression | None:
    """Tell the compression from a file's first bytes. The name of a file says nothing."""
    # A plain file starts with a length, which can look like either magic number.
    if len(start) < 2 or is_header(start, 0):
        return None
    if start.startswith(b"\x1f\x8b"):
        return "GZIP"
    is_deflate = start[0] & 0x8F == zlib.DEFLATED
    return "ZLIB" if is_deflate and int.from_bytes(start[:2]) % 31 == 0 else None


class Content:
    """Reads a file once, in order. Damaged compression ends it early, and sets ``problem``."""

    def __init__(self, file: RandomAccessFile) -> None:
        self._file = file
        start = bytearray(_INPUT_BYTES)
        self.stored_bytes = file.read_into(0, memoryview(start))
        """How much of the file itself has been read."""
        self._input = bytes(start[: self.stored_bytes])
        self._is_exhausted = self.stored_bytes < _INPUT_BYTES
        self.compression = recognise(self._input[: HEADER.size])
        self.problem: str | None = None
        self._inflater: zlib._Decompress | None = None

    def fill(self, buffer: memoryview) -> int:
        """Return the next bytes. The count is short only at the end."""
        filled = 0
        while filled < len(buffer) and (piece := self._next_piece(len(buffer) - filled)):
            buffer[filled : filled + len(piece)] = piece
            filled += len(piece)
        if not self.compression:
            filled += self._read_stored(buffer[filled:])
        return filled

    def _read_stored(self, buffer: memoryview) -> int:
        if self._is_exhausted:
            return 0
        count = self._file.read_into(self.stored_bytes, buffer)
        self.stored_bytes += count
        self._is_exhausted = count < len(buffer)
        return count

    def _next_piece(self, limit: int) -> bytes:
        if not self.compression:
            piece, self._input = self._input[:limit], self._input[limit:]
            return piece
        while not self.problem:
            if not self._input:
                more = memoryview(bytearray(_INPUT_BYTES))
                self._input = bytes(more[: self._read_stored(more)])
            if not self._inflater or self._inflater.eof:  # Files that were joined are one file.
                if not self._input:
                    break
                self._inflater = zlib.decompressobj(WINDOW_BITS[self.compression])
            was_starved = not self._input
            if piece := self._inflate(self._inflater, limit):
                return piece
            if was_starved and not self._inflater.eof:
                self.problem = f"the {self.compression} stream is cut off"
        return b""

    def _inflate(self, inflater: zlib._Decompress, limit: int) -> bytes:
        before = inflater.copy()
        try:
            piece = inflater.decompress(self._input, limit)
        except zlib.error as error:
            reason = str(error).rpartition(": ")[2]
            self.problem = f"the {self.compression} stream is damaged ({reason})"
            return _inflate_until_damage(before, self._input)[:limit]
        self._input = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        return piece


def _inflate_until_damage(inflater: zlib._Decompress, damaged: bytes) -> bytes:
    """Recover the good output of a call that failed, which zlib throws away."""
    output = bytearray()
    for position in range(len(damaged)):
        try:
            output += inflater.decompress(damaged[position : position + 1])
        except zlib.error:
            break
    return bytes(output)
