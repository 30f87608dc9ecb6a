"""Writes numpy's npz archives, streamed. Nothing is pickled."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping, Sequence
from typing import IO, cast

from numpy.lib import format as npy

from tensorvfs.checkpoint.formats.npz import MEMBER_SUFFIX
from tensorvfs.checkpoint.formats.writer import Piece, Writer
from tensorvfs.checkpoint.model import dtypes
from tensorvfs.checkpoint.model.arrays import byte_view
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.model.names import OBJECT_GRAPH_KEY
from tensorvfs.filesystem_api import WritableFile

MAX_PADDED_STRING_BYTES = 256 << 20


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
