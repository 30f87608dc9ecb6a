"""A folder of blocks that several processes share, within a limit of bytes.

A block's name says what it holds, and a block gets its name only when it is whole, so readers
take no lock. Writers lock the folder just to make room. After its bytes, a block has their running
CRC-32C at each edge of a page, so any run of pages is checked in one pass. A block that a power cut
or a bad disk has damaged counts as missing, and none needs to be synced.
"""

from __future__ import annotations

import io
import os
import re
from contextlib import suppress
from itertools import accumulate

from tensorvfs.base.crc32c import crc32c
from tensorvfs.plugins.local import system

LAYOUT = 3
"""Part of every name, so that releases which share a folder never read each other's blocks."""

_PAGE = 64 << 10
_PIECE = 1 << 20  # It is checksummed while the processor still has it in its cache.
_CRC_SIZE = 4
_OURS = re.compile(r"[0-9a-f]{32}-\d+(\.[0-9a-f]{16})?")
_USAGE = "tvfs-usage"
_FILL_AFTER_EVICTION = 0.9  # Making room means a scan, so make enough for a while.


class BlockStore:
    """Failing to store or find a block is never an error: the origin has the bytes."""

    def __init__(self, folder: str, limit: int) -> None:
        self._folder = folder
        self._limit = limit

    def read_into(self, name: str, length: int, offset: int, buffer: memoryview) -> bool:
        """Fill the buffer from within a block of this length, if the block is here and sound."""
        end = offset + len(buffer)
        first, last = offset // _PAGE, -(-end // _PAGE)
        before, after = bytearray(offset % _PAGE), bytearray(min(last * _PAGE, length) - end)
        pieces = (buffer[low : low + _PIECE] for low in range(0, len(buffer), _PIECE))
        try:
            with io.FileIO(os.path.join(self._folder, name)) as file:
                file.seek(length + first * _CRC_SIZE)
                stored, mask = file.read((last - first + 1) * _CRC_SIZE), _mask(name)
                if len(stored) != (last - first + 1) * _CRC_SIZE:
                    return False
                crc = int.from_bytes(stored[:_CRC_SIZE]) ^ mask
                file.seek(first * _PAGE)
                for piece in (memoryview(before), *pieces, memoryview(after)):
                    if file.readinto(piece) != len(piece):
                        return False
                    crc = crc32c(piece, crc)
                return crc == int.from_bytes(stored[-_CRC_SIZE:]) ^ mask
        except OSError:
            return False

    def touch(self, name: str) -> None:
        """Note that a block is in use, which puts off its eviction."""
        with suppress(OSError):
            os.utime(os.path.join(self._folder, name))

    def write(self, name: str, content: memoryview) -> None:
        """Keep a block, dropping those used longest ago if needed."""
        checksums = _checksums(name, content)
        if len(content) + len(checksums) > self._limit:
            return
        path = os.path.join(self._folder, name)
        draft = f"{path}.{os.urandom(8).hex()}"
        try:
            with self._reserve(draft, len(content) + len(checksums)) as file:
                file.write(content)
                file.write(checksums)
            os.replace(draft, path)
        except OSError:
            with suppress(OSError):
                os.unlink(draft)

    def clear(self) -> None:
        """Drop every block. Files that are not blocks stay."""
        with suppress(FileNotFoundError), system.directory_lock(self._folder):
            self._record_usage(self._evict_to(0))

    def _reserve(self, draft: str, length: int) -> io.BufferedWriter:
        """Create a draft at its full length, so that it counts even if its writer dies."""
        os.makedirs(self._folder, mode=0o700, exist_ok=True)
        with system.directory_lock(self._folder):
            usage = self._recorded_usage()
            if usage is None or usage + length > self._limit:
                usage = self._evict_to(max(0, int(self._limit * _FILL_AFTER_EVICTION) - length))
            self._record_usage(usage + length)
            file = open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o600))  # noqa: SIM115
            try:
                file.truncate(length)
            except OSError:
                file.close()
                raise
            return file

    def _evict_to(self, most: int) -> int:
        """Delete the oldest blocks until they fit, and give the bytes that are left."""
        blocks = []
        for name in filter(_OURS.fullmatch, os.listdir(self._folder)):
            # A draft that its writer has renamed since the listing still takes its room.
            for each in (name, name.partition(".")[0]):
                with suppress(FileNotFoundError):
                    found = os.stat(path := os.path.join(self._folder, each))
                    blocks.append((found.st_mtime_ns, found.st_size, path))
                    break
        usage = sum(length for _, length, _ in blocks)
        for _, length, path in sorted(blocks):
            if usage <= most:
                break
            with suppress(OSError):  # Windows keeps a block that is being read.
                os.unlink(path)
                usage -= length
        return usage

    def _recorded_usage(self) -> int | None:
        """Give the running total. It errs only upwards, and each eviction corrects it."""
        try:
            with open(os.path.join(self._folder, _USAGE), "rb") as file:
                return int(file.read())
        except (FileNotFoundError, ValueError):
            return None

    def _record_usage(self, usage: int) -> None:
        descriptor = os.open(os.path.join(self._folder, _USAGE), os.O_WRONLY | os.O_CREAT, 0o600)
        with open(descriptor, "wb") as file:
            file.write(b"%20d" % usage)  # In place: truncating makes some disks flush.


def _checksums(name: str, content: memoryview) -> bytes:
    pages = (content[low : low + _PAGE] for low in range(0, len(content), _PAGE))
    crcs = accumulate(pages, lambda crc, page: crc32c(page, crc), initial=0)
    mask = _mask(name)
    return b"".join((crc ^ mask).to_bytes(_CRC_SIZE) for crc in crcs)


def _mask(name: str) -> int:
    """With this in its checksums, a block is not sound under another's name."""
    return crc32c(name.encode())
