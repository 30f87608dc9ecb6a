"""numpy's npz archives: a zip of .npy files. Nothing is pickled or unpickled."""

from __future__ import annotations

import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any, NamedTuple, cast

from tensorvfs.base.crc32c import CRCS
from tensorvfs.checkpoint.formats import foreign, zips
from tensorvfs.checkpoint.formats.contract import Format, Index, Match
from tensorvfs.checkpoint.formats.probe import Probe
from tensorvfs.checkpoint.formats.writer import Piece, Writer
from tensorvfs.checkpoint.model import dtypes
from tensorvfs.checkpoint.model.arrays import Array, byte_view, object_array
from tensorvfs.checkpoint.model.chunks import Chunk, Codec, Spec
from tensorvfs.checkpoint.model.faults import Malformed, prefixing
from tensorvfs.checkpoint.model.names import OBJECT_GRAPH_KEY
from tensorvfs.filesystem_api import WritableFile
from tensorvfs.filesystem_api.files import Bytes

if TYPE_CHECKING:
    from zipfile import ZipInfo

    import numpy as np


MEMBER_SUFFIX = ".npy"

_CRC = CRCS["crc32"]
_FIRST_READ = 1 << 10  # Nearly always holds a member's own header and its array's.
_LONGEST_HEADER = 10_012  # numpy's own limit, with what comes before the text.
_STEP = 1 << 20

MAX_PADDED_STRING_BYTES = 256 << 20


class NpzFormat(Format):
    name = "npz"
    suffixes = (".npz",)

    def writer(self) -> Writer:
        return NpzWriter()

    def detect(self, probe: Probe) -> Match | None:
        if not probe.head.startswith((zips.MAGIC, zips.END_MAGIC)):
            return None
        kind = foreign.identify("", probe.head)
        is_plain_zip = kind in (None, foreign.ZIP)
        # numpy adds other members as they are given, so the first need not be an array.
        has_arrays = probe.name.lower().endswith(self.suffixes) or (
            is_plain_zip and re.search(rb"\.npy.{0,40}PK[\5\6]", probe.tail, re.DOTALL)
        )
        return Match(probe) if kind == foreign.NPZ or (is_plain_zip and has_arrays) else None

    def open(self, match: Match) -> Index:
        with prefixing("not a sound npz archive: "):
            return _NpzIndex(match.probe)


class _NpzIndex(Index):
    crc = "crc32"

    def __init__(self, probe: Probe) -> None:
        members = sorted(zips.members(probe), key=lambda member: member.filename)
        names = [member.filename for member in members]
        has_arrays = any(name.endswith(".npy") for name in names)
        if not has_arrays and (fault := foreign.zip_of_weights(probe, names)):
            raise fault
        starts = probe.read_many(
            [(m.header_offset, min(_FIRST_READ, probe.size - m.header_offset)) for m in members]
        )
        self._chunks: dict[str, Chunk] = {}
        for member, start in zip(members, starts, strict=True):
            chunk = _chunk(probe, member, start)
            if self._chunks.setdefault(chunk.name, chunk) is not chunk:
                raise Malformed(f"it holds {chunk.name!r} twice")
        self.specs = {name: chunk.spec for name, chunk in self._chunks.items()}
        self.files = [probe.name]

    def chunks(self, name: str) -> list[Chunk]:
        return [self._chunks[name]]


class _Header(NamedTuple):
    content: bytes
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]


def _chunk(probe: Probe, member: ZipInfo, start: Bytes) -> Chunk:
    name, offset = member.filename.removesuffix(MEMBER_SUFFIX), zips.data_offset(member, start)
    is_stored = member.compress_type == zips.STORED
    spec = Spec(dtypes.foreign("file that is no array"), ())
    whole = Chunk(name, spec, probe.name, offset, member.compress_size)
    opaque = whole._replace(crc=member.CRC) if is_stored else whole
    if name == member.filename:
        return opaque

    def stored() -> Iterator[Bytes]:
        yield (known := start[offset - member.header_offset :][: whole.size])
        for low in range(len(known), whole.size, _STEP):
            yield probe.read(offset + low, min(_STEP, whole.size - low))

    header = _read_header(member, stored())
    if header.dtype.hasobject:
        return opaque._replace(spec=Spec(dtypes.foreign("pickled object"), header.shape))
    shape, width = header.shape, header.dtype.itemsize
    size = width * math.prod(shape)
    most = whole.size * (1 if is_stored else zips.MAX_RATIO)
    if (
        not (len(header.content) + size == member.file_size <= most and width)
        or min(shape, default=0) < 0
    ):
        raise Malformed(f"{member.filename} does not have the size that its shape needs")
    dtype = dtypes.STRING if header.dtype.kind in "SU" else dtypes.dtype_named(header.dtype.name)
    if not dtypes.is_readable(dtype):
        return opaque._replace(spec=Spec(dtype, shape))
    if not (is_stored and dtype.size):
        return whole._replace(spec=Spec(dtype, shape), codec=_Member(member, header))
    strides = tuple(width * math.prod(shape[:axis]) for axis in range(len(shape)))
    return whole._replace(
        spec=Spec(dtype, shape),
        offset=offset + len(header.content),
        size=size,
        # A CRC is linear, so combining the header's in again takes it out of the member's.
        crc=_CRC.combine(_CRC.of(header.content), member.CRC, size),
        strides=strides if header.is_fortran and size else None,
        is_big_endian=header.dtype.byteorder == ">",
    )


def _read_header(member: ZipInfo, stored: Iterator[Bytes]) -> _Header:
    from tokenize import TokenError

    from numpy.lib import format as npy

    content = b""
    try:
        for piece in zips.decompress(member.compress_type, stored, _FIRST_READ):
            content += piece
            stop = 10 if content[6:7] == b"\1" else 12
            if len(content) >= min(
                stop + int.from_bytes(content[8:stop], "little"), _LONGEST_HEADER
            ):
                break
        file = io.BytesIO(content)
        read = (
            npy.read_array_header_1_0
            if npy.read_magic(file) == (1, 0)
            else npy.read_array_header_2_0
        )
        fields = read(file)
    except (Malformed, ValueError, TypeError, SyntaxError, RuntimeError, TokenError) as error:
        raise Malformed(f"{member.filename}: {error}") from error
    return _Header(content[: file.tell()], *fields)


class _Member(Codec):
    """An array that is compressed, or of strings. One in Fortran order is decoded whole."""

    expansion = zips.MAX_RATIO
    verifies = True

    def __init__(self, member: ZipInfo, header: _Header) -> None:
        self._member, self._header = member, header

    def decode(self, chunk: Chunk, stored: Iterator[Bytes]) -> Iterator[Array]:
        import numpy as np

        header, dtype = self._header, chunk.spec.dtype
        is_whole = header.is_fortran or not dtype.size
        pending, skip = bytearray(), len(header.content)
        for piece in zips.content(self._member, stored):
            pending += piece[skip:]
            skip = max(skip - len(piece), 0)
            if not is_whole and (size := len(pending) - len(pending) % dtype.size):
                ready, pending = pending, pending[size:]
                array = np.frombuffer(ready, header.dtype, size // dtype.size)
                yield array.astype(dtype.dtype, copy=False)
        if not is_whole:
            return
        order: Any = "F" if header.is_fortran else "C"
        try:
            array = np.ndarray(header.shape, header.dtype, pending, order=order).reshape(-1)
            if dtype.size:
                yield array.astype(dtype.dtype, copy=False)
            else:
                is_text = header.dtype.kind == "U"
                yield object_array([e.encode() if is_text else e for e in array.tolist()])
        except (ValueError, SystemError) as error:  # The second is numpy's for a bad character.
            raise Malformed(f"cannot be decoded: {error}") from error


class NpzWriter(Writer):
    def refusal(self, piece: Piece, names: Mapping[str, Spec]) -> str | None:
        name, dtype = piece.name, piece.spec.dtype
        if name == OBJECT_GRAPH_KEY:
            return "npz has no place for an object graph"
        is_shadowed = name.endswith(MEMBER_SUFFIX) and name.removesuffix(MEMBER_SUFFIX) in names
        if is_shadowed or not name.isprintable() or len(name.encode()) > 0xFF00:
            return "npz cannot use this name"
        if dtype is dtypes.STRING:
            strings = next(piece.arrays()).tolist()
            if any(each.endswith(b"\0") for each in strings):
                return "numpy would drop the nulls that end its strings"
            if len(strings) * max(map(len, strings), default=0) > MAX_PADDED_STRING_BYTES:
                return "its strings would pass 256 MiB when padded to one length"
            return None
        return None if dtype.size and dtype.dtype.isbuiltin == 1 else f"npz has no {dtype}"

    def write(
        self, file: WritableFile, pieces: Sequence[Piece], metadata: Mapping[str, str]
    ) -> None:
        import zipfile

        from numpy.lib import format as npy

        with zipfile.ZipFile(cast(IO[bytes], _Sink(file)), "w") as archive:
            for piece in pieces:
                (dtype, shape), arrays = piece.spec, piece.arrays()
                stored = dtype.dtype
                if not dtype.size:
                    padded = next(arrays).astype(bytes)
                    stored, arrays = padded.dtype, iter([padded])
                entry = zipfile.ZipInfo(piece.name + MEMBER_SUFFIX)
                with archive.open(entry, "w", force_zip64=True) as member:
                    header = {"descr": stored.str, "fortran_order": False, "shape": shape}
                    npy.write_array_header_1_0(member, header)
                    for array in arrays:
                        member.write(byte_view(array))


class _Sink:
    """The little that ``zipfile`` needs of a file that cannot seek."""

    def __init__(self, file: WritableFile) -> None:
        self._file = file

    def write(self, data: bytes) -> int:
        self._file.append(data)
        return len(data)

    def flush(self) -> None:
        pass
