"""Where the members of a zip archive lie, and their content in bounded steps."""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tensorvfs.base.crc32c import CRCS
from tensorvfs.checkpoint.formats.probe import Probe, ProbeFile, SeekableFile
from tensorvfs.checkpoint.model.faults import (
    CHECKSUM_FAILS,
    Altered,
    CutShort,
    Malformed,
    prefixing,
)
from tensorvfs.filesystem_api.files import Bytes

if TYPE_CHECKING:
    from zipfile import ZipInfo

MAGIC, END_MAGIC = b"PK\3\4", b"PK\5\6"
LOCAL_HEADER = struct.Struct("<4s22xHH")
STORED, DEFLATE, BZIP2, LZMA = 0, 8, 12, 14
MAX_RATIO = 1032
"""The most that deflate can expand. The other methods are held to it too."""

_INPUT_STEP = 256 << 10  # zlib copies the input that it leaves over, at every step.
_OUTPUT_STEP = 1 << 20
_LZMA_MEMORY = 256 << 20
_DIRECTORY_ENTRY = re.compile(rb"PK\x01\x02.{24}(..)", re.DOTALL)
_DIRECTORY_ENTRY_SIZE = 46
_PLAIN_END = struct.Struct("<4s6xH10x")
_MANY = 0xFFFF
_UTF8_NAME = 1 << 11


def has_member(probe: Probe, pattern: str) -> bool:
    """Return whether a file is a zip whose first member, or one of the last, is named so."""
    if not probe.head.startswith(MAGIC) or probe.size < LOCAL_HEADER.size:
        return False
    if re.fullmatch(pattern.encode(), _first_name(probe)):
        return True
    names = (
        probe.tail[entry.start() + _DIRECTORY_ENTRY_SIZE :][: int.from_bytes(entry[1], "little")]
        for entry in _DIRECTORY_ENTRY.finditer(probe.tail)
    )
    return any(re.fullmatch(pattern.encode(), name) for name in names)


def starts_with_folder(probe: Probe) -> bool:
    return _first_name(probe).endswith(b"/")


def _first_name(probe: Probe) -> bytes:
    return probe.head[LOCAL_HEADER.size :][: LOCAL_HEADER.unpack_from(probe.head)[1]]


def directory(file: SeekableFile) -> list[ZipInfo]:
    import zipfile

    try:
        return zipfile.ZipFile(file).infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError, struct.error) as error:
        raise Malformed(f"its archive is damaged: {error}") from error


def members(probe: Probe) -> list[ZipInfo]:
    """Return the files that the central directory lists."""
    file = ProbeFile(probe)
    file.prefetch([(file.size - file.block_size // 2, file.block_size)])
    try:
        listed = directory(file)
    except Malformed as fault:
        if END_MAGIC in probe.tail:
            raise
        raise CutShort("it ends before its directory") from fault
    # One flipped bit in a length makes an entry swallow those after it, and zipfile does not count.
    magic, count = _PLAIN_END.unpack(probe.tail[-_PLAIN_END.size :])
    if magic == END_MAGIC and len(listed) < count < _MANY:
        raise Malformed(f"its directory lists {len(listed)} of its {count} members")
    return [each for each in listed if not each.filename.endswith("/")]


def data_offset(member: ZipInfo, local_header: Bytes) -> int:
    """Return where a member's bytes start. Only its own header tells how it is padded."""
    if local_header[:4] != MAGIC or len(local_header) < LOCAL_HEADER.size:
        raise Malformed(f"{member.filename} has no header at offset {member.header_offset}")
    if member.flag_bits & 1:
        raise Malformed(f"{member.filename} is encrypted")
    _, name_size, extra_size = LOCAL_HEADER.unpack_from(local_header)
    name = bytes(local_header[LOCAL_HEADER.size :][:name_size])  # If so much was read.
    encoding = "utf-8" if member.flag_bits & _UTF8_NAME else "cp437"
    if not member.orig_filename.encode(encoding).startswith(name):
        raise Malformed(f"{member.filename} has another name in its own header")
    return int(member.header_offset + LOCAL_HEADER.size + name_size + extra_size)


def data_offsets(probe: Probe, members: Sequence[ZipInfo]) -> list[int]:
    headers = probe.read_many([(member.header_offset, LOCAL_HEADER.size) for member in members])
    return list(map(data_offset, members, headers))


def is_stored(member: ZipInfo) -> bool:
    return member.compress_type == STORED and member.compress_size == member.file_size


def has_crc(member: ZipInfo) -> bool:
    """PyTorch can be told to compute no CRCs, and then writes zeros."""
    return bool(member.CRC)


def content(member: ZipInfo, stored: Iterable[Bytes]) -> Iterator[Bytes]:
    """Yield a member's content in pieces, and then check its size and CRC."""
    size = crc = 0
    for piece in decompress(member.compress_type, stored, _OUTPUT_STEP):
        size, crc = size + len(piece), CRCS["crc32"].of(piece, crc)
        if size > member.file_size:
            raise Altered(f"unpacks to more than its {member.file_size} bytes")
        yield piece
    if size != member.file_size or (has_crc(member) and crc != member.CRC):
        raise Altered(CHECKSUM_FAILS)


def whole_content(member: ZipInfo, stored: Bytes) -> bytes:
    with prefixing(f"{member.filename} "):
        return b"".join(content(member, [stored]))


def decompress(method: int, stored: Iterable[Bytes], step: int) -> Iterator[Bytes]:
    """Yield a member's content at most ``step`` bytes at a time, whatever size it declares."""
    import lzma

    unpacker: Any = None
    size = step if method == STORED else _INPUT_STEP
    for whole in stored:
        for start in range(0, len(whole), size):
            piece: Bytes = memoryview(whole)[start : start + size]
            if method == STORED:
                yield piece
                continue
            if unpacker is None:
                unpacker, piece = _unpacker(method, piece)
            while not unpacker.eof:
                try:
                    output = unpacker.decompress(piece, step)
                except (zlib.error, lzma.LZMAError, OSError) as error:
                    raise Malformed(f"cannot be decompressed: {error}") from error
                if not output:
                    break
                yield output
                piece = getattr(unpacker, "unconsumed_tail", b"")


def _unpacker(method: int, first: Bytes) -> tuple[Any, Bytes]:
    import bz2
    import lzma

    if method == DEFLATE:
        return zlib.decompressobj(-zlib.MAX_WBITS), first
    if method == BZIP2:
        return bz2.BZ2Decompressor(), first
    if method == LZMA:  # Its five bytes of properties and an unknown size make a .lzma header.
        unpacker = lzma.LZMADecompressor(lzma.FORMAT_ALONE, _LZMA_MEMORY)
        return unpacker, b"".join([first[4:9], b"\xff" * 8, first[9:]])
    raise Malformed(f"has the unknown compression method {method}")
