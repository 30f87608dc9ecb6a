"""Reads and writes the sorted table that a V2 index and a V1 file both are.

Data blocks come first, then a metaindex block, an index block and a footer. After each block
stand one byte for its compression and the checksum of both.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorvfs.base import native
from tensorvfs.base.crc32c import crc32c, mask
from tensorvfs.checkpoint.formats.probe import Probe
from tensorvfs.checkpoint.formats.wire import read_varint, varint
from tensorvfs.checkpoint.model.faults import Altered, CutShort, Malformed
from tensorvfs.filesystem_api.files import Bytes

MAGIC = bytes.fromhex("57fb808b247547db")
FOOTER_SIZE = 48
TRAILER_SIZE = 5
BLOCK_SIZE = 256 << 10
UNCOMPRESSED, SNAPPY = 0, 1

MAX_SNAPPY_RATIO = 22  # The format cannot reach this.
MAX_INDEX_BYTES = 1 << 30
_LARGEST_UNPROBED_INDEX = 32 << 20

# The first entry has the empty key, and a V1 or V2 header. Snappy puts a few bytes before it.
_HEAD = re.compile(
    rb"(?:[\x80-\xff]{0,4}[\x01-\x7f].{1,3})??\0\0[\x80-\xff]{0,4}[\x01-\x7f][\n\x08]", re.DOTALL
)
_MAX_KEY_EXPANSION = 64  # Writers restart key sharing every 16 entries.

_RESTART_INTERVAL = 16


class BlockHandle(NamedTuple):
    """Where a block lies. The size leaves out the trailer."""

    offset: int
    size: int

    @property
    def stop(self) -> int:
        return self.offset + self.size + TRAILER_SIZE


def has_marks(probe: Probe) -> bool:
    """Tell whether a file starts or ends as a table does. Only such a file can be a damaged one."""
    return bool(_HEAD.match(probe.head)) or probe.tail.endswith(MAGIC)


def read_directory(
    read: Callable[[int, int], Bytes], length: int
) -> tuple[list[bytes], list[BlockHandle]]:
    """Return the data blocks, and for each a key that none of its own exceeds.

    ``read(offset, size)`` reads the file. The footer has no checksum, so the blocks must be seen
    to account for every byte before it.
    """
    footer_offset = length - FOOTER_SIZE
    footer = bytes(read(footer_offset, FOOTER_SIZE)) if footer_offset >= 0 else b""
    if not footer.endswith(MAGIC):
        raise CutShort(f"no table footer ends at offset {length}: it is cut short or damaged")
    metaindex, position = _handle(footer, 0)
    index, _ = _handle(footer, position)
    if metaindex.stop != index.offset or index.stop != footer_offset:
        raise Malformed(f"the footer at offset {footer_offset} does not fit the file")
    keys, values = read_block(read(index.offset, index.stop - index.offset), index.offset)
    handles = [_handle(value, 0)[0] for value in values]
    stops = [0, *(handle.stop for handle in handles)]
    if stops != [*(handle.offset for handle in handles), metaindex.offset]:
        raise Malformed(f"the blocks listed at offset {index.offset} do not fill the file")
    return keys, handles


def read_index(read: Callable[[int, int], bytes], length: int) -> bytes:
    """Read the bytes of a V2 index, refusing a huge file of another kind without reading it."""
    if length > MAX_INDEX_BYTES:
        raise Malformed(f"the index passes the limit of {MAX_INDEX_BYTES >> 30} GiB")
    if length > _LARGEST_UNPROBED_INDEX:
        read_directory(read, length)
    return read(0, length)


def read_table(content: bytes, blocks: int | None = None) -> tuple[list[bytes], list[bytes]]:
    """Return all keys and values of a table that is in memory, or of its first blocks."""
    view = memoryview(content)
    keys: list[bytes] = []
    values: list[bytes] = []
    _, handles = read_directory(lambda offset, size: view[offset : offset + size], len(view))
    room = MAX_INDEX_BYTES
    for handle in handles[:blocks]:
        stored = view[handle.offset : handle.stop]
        room -= read_varint(stored, 0)[0] if stored[-TRAILER_SIZE] == SNAPPY else handle.size
        if room < 0:
            raise Malformed(f"it unpacks to more than the limit of {MAX_INDEX_BYTES >> 30} GiB")
        block_keys, block_values = read_block(stored, handle.offset)
        keys += block_keys
        values += block_values
    if not all(map(bytes.__lt__, keys, keys[1:])):
        raise Malformed("its keys are repeated or out of order")
    return keys, values


def read_block(stored: Bytes, offset: int) -> tuple[list[bytes], list[bytes]]:
    """Return the keys and values of a block, from its stored bytes and trailer."""
    block = bytes(open_block(stored, offset))
    end = entries_stop(block, len(block))
    if native.kernels and (entries := native.kernels.split_block(block, end)):
        return entries
    keys, starts, stops = block_entries(block, end, offset)
    return keys, [block[start:stop] for start, stop in zip(starts, stops, strict=True)]


def open_block(stored: Bytes, offset: int) -> memoryview:
    """Check a block against its trailer, and give its content."""
    view = memoryview(stored)
    check_block(crc32c(view[:-4]), view, offset)
    content, compression = view[:-TRAILER_SIZE], view[-TRAILER_SIZE]
    if compression == UNCOMPRESSED:
        return content
    if compression != SNAPPY:
        raise Malformed(f"the block at offset {offset} has the unknown compression {compression}")
    import cramjam

    if read_varint(content, 0)[0] > MAX_SNAPPY_RATIO * len(content):
        raise Malformed(f"the Snappy block at offset {offset} claims an impossible size")
    try:
        return memoryview(bytes(cramjam.snappy.decompress_raw(content)))
    except cramjam.DecompressionError as error:
        raise Malformed(f"the Snappy block at offset {offset} is damaged: {error}") from error


def check_block(crc: int, trailer: Bytes, offset: int) -> None:
    """Compare the CRC of a block and its compression byte with the one that ends ``trailer``."""
    if mask(crc) != int.from_bytes(trailer[-4:], "little"):
        raise Altered(f"the block at offset {offset} fails its checksum")


def entries_stop(tail: Bytes, block_size: int) -> int:
    """Return the position of a block's restart list, from the block's last bytes."""
    stop = block_size - 4 - 4 * int.from_bytes(tail[-4:], "little")
    if stop < 0:
        raise Malformed("a block has more restart points than bytes")
    return stop


def block_entries(block: Bytes, stop: int, offset: int) -> tuple[list[bytes], list[int], list[int]]:
    """Return a block's keys and where each value starts and stops.

    Only the last value may lie beyond the end of ``block``.
    """
    keys, starts, stops = [], [], []
    key, position, key_budget = b"", 0, _MAX_KEY_EXPANSION * len(block)
    try:
        while position < stop:
            shared, fresh, size = block[position], block[position + 1], block[position + 2]
            if shared | fresh | size < 0x80:
                position += 3
            else:
                shared, position = read_varint(block, position)
                fresh, position = read_varint(block, position)
                size, position = read_varint(block, position)
                key_budget -= shared
                if key_budget < 0:
                    break
            start = position + fresh
            key = key[:shared] + block[position:start]
            if len(key) != shared + fresh:
                break
            position = start + size
            keys.append(key)
            starts.append(start)
            stops.append(position)
        else:
            if position == stop:
                return keys, starts, stops
    except IndexError:
        pass
    raise Malformed(f"the block at offset {offset} has a malformed entry")


def _handle(data: Bytes, position: int) -> tuple[BlockHandle, int]:
    offset, position = read_varint(data, position)
    size, position = read_varint(data, position)
    return BlockHandle(offset, size), position


class _BlockBuilder:
    def __init__(self, restart_interval: int) -> None:
        self.content = bytearray()
        self._restart_interval = restart_interval
        self._restarts = [0]
        self._count = 0
        self._last_key = b""

    def add(self, key: bytes, value: bytes) -> None:
        if self._count and self._count % self._restart_interval == 0:
            self._restarts.append(len(self.content))
            self._last_key = b""
        shared = _shared_length(self._last_key, key)
        self.content += varint(shared) + varint(len(key) - shared) + varint(len(value))
        self.content += key[shared:] + value
        self._last_key = key
        self._count += 1

    @property
    def is_full(self) -> bool:
        return len(self.content) + 4 * len(self._restarts) + 4 >= BLOCK_SIZE

    def append_to(self, table: bytearray) -> bytes:
        """Finish the block at the end of a table, and give its handle."""
        count = len(self._restarts)
        stored = self.content + struct.pack(f"<{count + 1}IB", *self._restarts, count, UNCOMPRESSED)
        handle = varint(len(table)) + varint(len(stored) - 1)
        table += stored + mask(crc32c(stored)).to_bytes(4, "little")
        return handle


def build_table(entries: Sequence[tuple[bytes, bytes]]) -> bytes:
    """Encode entries that are sorted by key, byte for byte as TensorFlow would."""
    table, index, block = bytearray(), _BlockBuilder(1), _BlockBuilder(_RESTART_INTERVAL)
    for following, (key, value) in enumerate(entries, 1):
        block.add(key, value)
        if following == len(entries):
            index.add(_successor(key), block.append_to(table))
        elif block.is_full:
            index.add(_separator(key, entries[following][0]), block.append_to(table))
            block = _BlockBuilder(_RESTART_INTERVAL)
    handles = _BlockBuilder(1).append_to(table) + index.append_to(table)
    return bytes(table + handles.ljust(FOOTER_SIZE - len(MAGIC), b"\0") + MAGIC)


def _shared_length(first: bytes, second: bytes) -> int:
    length = min(len(first), len(second))
    differing_bits = int.from_bytes(first[:length]) ^ int.from_bytes(second[:length])
    return length - (differing_bits.bit_length() + 7) // 8


def _separator(key: bytes, following: bytes) -> bytes:
    """Return a short key that is at least ``key`` and less than ``following``."""
    shared = _shared_length(key, following)
    if shared < len(key) and key[shared] + 1 < following[shared]:
        return key[:shared] + bytes([key[shared] + 1])
    return key


def _successor(key: bytes) -> bytes:
    """Return a short key that is at least ``key``."""
    rest = key.lstrip(b"\xff")
    return key[: len(key) - len(rest)] + bytes([rest[0] + 1]) if rest else key
