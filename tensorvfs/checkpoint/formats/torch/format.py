"""From PyTorch's views of storages to chunks."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tensorvfs.checkpoint.formats import zips
from tensorvfs.checkpoint.formats.contract import Index, ReadRanges
from tensorvfs.checkpoint.formats.probe import Probe
from tensorvfs.checkpoint.formats.tensor_table import TensorTable
from tensorvfs.checkpoint.formats.weight_map import ShardableFormat
from tensorvfs.checkpoint.model import dtypes
from tensorvfs.checkpoint.model.arrays import Array, new_array, swap_bytes
from tensorvfs.checkpoint.model.boxes import Shape
from tensorvfs.checkpoint.model.chunks import Checksum, Chunk, Codec, HasPlainValues, Spec
from tensorvfs.checkpoint.model.faults import Malformed, prefixing
from tensorvfs.checkpoint.model.names import TORCH_STATE
from tensorvfs.errors import UnimplementedError
from tensorvfs.filesystem_api.files import Bytes

if TYPE_CHECKING:
    from zipfile import ZipInfo

    from tensorvfs.checkpoint.formats.torch.layouts import Archive, Place
    from tensorvfs.checkpoint.formats.torch.tensors import View

_LEGACY_MARKS = re.compile(
    rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0al\xfc\x9cF|L119547037146038801333356L", re.DOTALL
)
_MEMBER = r"[^/]*/(data\.pkl|byteorder|version|\.format_version|\.storage_alignment|data/\d+)"


class TorchFormat(ShardableFormat):
    name = "torch"
    shard_suffixes = (".pt", ".pth", ".bin")
    listing_suffixes = (".bin.index.json",)

    def is_marked(self, probe: Probe) -> bool:
        return bool(_LEGACY_MARKS.match(probe.head)) or zips.has_member(probe, _MEMBER)

    def open_file(self, probe: Probe) -> Index:
        from tensorvfs.checkpoint.formats.torch.layouts import read_legacy, read_zip

        with prefixing("not a sound PyTorch file: "):
            is_zip = probe.head.startswith(zips.MAGIC)
            return _TorchIndex(probe, read_zip(probe) if is_zip else read_legacy(probe))


class _TorchIndex(TensorTable, HasPlainValues):
    def __init__(self, probe: Probe, archive: Archive) -> None:
        from tensorvfs.checkpoint.formats.torch.naming import name_tensors
        from tensorvfs.checkpoint.formats.torch.tensors import PickledArray, Unreadable

        super().__init__(probe)
        self._root = archive.root
        tensors, self._optimizer_state, _, self.unlisted = name_tensors(archive.root)
        if any(place.member and zips.has_crc(place.member) for place in archive.places.values()):
            self.crc = "crc32"
        for name, tensor in tensors.items():
            if isinstance(tensor, Unreadable):
                self.add_unreadable(name, tensor.form, tensor.shape)
            elif isinstance(tensor, PickledArray):
                tensor.verifies = archive.is_pickle_checked
                chunk = Chunk(name, tensor.spec, probe.name, 0, 0, codec=tensor)
                self.add(name, tensor.spec, [chunk] if math.prod(tensor.spec.shape) else [])
            elif not dtypes.dtype_named(tensor.dtype).size or tensor.dtype.startswith("q"):
                self.add_unreadable(name, tensor.dtype, tensor.shape)
            else:
                self._add_view(name, tensor, archive)

    def optimizer_state(self) -> Collection[str]:
        return self._optimizer_state.union(filter(TORCH_STATE.fullmatch, self.specs))

    def plain_values(self, read: ReadRanges) -> Mapping[str, Any]:
        from tensorvfs.checkpoint.formats.torch.naming import name_values

        return name_values(self._root)

    def tree(self, read: ReadRanges) -> Any:
        from tensorvfs.checkpoint.formats.torch.tree import tree_of

        return tree_of(self._root, lambda name, tensor: name)

    def _add_view(self, name: str, view: View, archive: Archive) -> None:
        spec = Spec(dtypes.dtype_named(view.dtype), view.shape)
        try:
            is_empty = not math.prod(view.shape)
            self.add(
                name, spec, [] if is_empty else [chunk_of_view(name, self.files[0], view, archive)]
            )
        except Malformed as fault:
            self.add_damaged(name, spec, str(fault))


def chunk_of_view(name: str, file: str, view: View, archive: Archive) -> Chunk:
    """Return where a view that has elements lies, with its checksum."""
    return _as_stored(
        _plain_chunk(name, file, view, archive), view, archive.places[view.storage.key]
    )


def array_of_view(view: View, archive: Archive, content: Bytes) -> Array:
    """Return a view's verified values, from an archive that is in memory."""
    dtype = dtypes.dtype_named(view.dtype)
    if not dtype.size or dtype.size * math.prod(view.shape) > zips.MAX_RATIO * len(content):
        raise UnimplementedError(f"its {view.dtype} tensor of shape {view.shape} cannot be read")
    if not math.prod(view.shape):
        return new_array(dtype, view.shape)
    chunk, place = _plain_chunk("", "", view, archive), archive.places[view.storage.key]
    stored = memoryview(content)[place.offset : place.offset + place.size]
    codec = _Decoded(chunk, view, place.member, chunk.offset - place.offset)
    return next(codec.decode(chunk, iter([stored]))).reshape(view.shape)


def _plain_chunk(name: str, file: str, view: View, archive: Archive) -> Chunk:
    spec = Spec(dtypes.dtype_named(view.dtype), view.shape)
    place, width = archive.places.get(view.storage.key), spec.dtype.size
    if place is None:
        raise Malformed("its storage is missing")
    steps = zip(view.shape, view.strides, strict=True)
    strides = tuple(width * stride if count > 1 else 0 for count, stride in steps)
    size = width + sum(s * (count - 1) for count, s in zip(view.shape, strides, strict=True))
    start = view.storage.start + width * view.offset
    if start + size > place.size:
        raise Malformed("it reaches past the end of its storage")
    return Chunk(
        name,
        spec,
        file,
        place.offset + start,
        size,
        strides=None if _is_c_order(spec, strides) else strides,
        is_big_endian=archive.is_big_endian and width > 1,
    )


def _is_c_order(spec: Spec, strides: Shape) -> bool:
    size = spec.dtype.size
    for count, stride in zip(spec.shape[::-1], strides[::-1], strict=True):
        if count > 1 and stride != size:
            return False
        size *= count
    return True


def _as_stored(chunk: Chunk, view: View, place: Place) -> Chunk:
    """Add the checksum, and a codec for what the engine cannot take as it lies."""
    member = place.member
    if member and not zips.is_stored(member):
        codec = _Decoded(chunk, view, member, chunk.offset - place.offset)
        return Chunk(*chunk[:3], place.offset, member.compress_size, codec=codec)
    if member and zips.has_crc(member):
        if chunk.size == place.size:
            chunk = chunk._replace(crc=member.CRC)
        else:
            chunk = chunk._replace(checksums=(Checksum(place.offset, place.size, member.CRC),))
    if view.is_conjugate or view.is_negative:
        return chunk._replace(strides=None, is_big_endian=False, codec=_Decoded(chunk, view))
    return chunk


class _Decoded(Codec):
    """A view of a storage that a zip tool compressed, or one whose values are to be changed."""

    expansion = 1 << 63  # The table has bounded it.

    def __init__(
        self, plain: Chunk, view: View, member: ZipInfo | None = None, start: int = 0
    ) -> None:
        self._plain, self._view, self._member, self._start = plain, view, member, start
        self.verifies = bool(member and zips.has_crc(member))

    def decode(self, chunk: Chunk, stored: Iterator[Bytes]) -> Iterator[Array]:
        import numpy as np

        plain, content, position = self._plain, bytearray(), -self._start
        for piece in zips.content(self._member, stored) if self._member else stored:
            content += piece[max(-position, 0) : max(plain.size - position, 0)]
            position += len(piece)
        array = np.ndarray(plain.shape, plain.spec.dtype.dtype, content, strides=plain.strides)
        array = np.ascontiguousarray(array).reshape(-1)
        if plain.is_big_endian:
            swap_bytes(array)
        if self._view.is_conjugate and plain.spec.dtype.is_complex:
            np.conjugate(array, array)
        if self._view.is_negative and not plain.spec.dtype.is_bool:
            np.negative(array, array)
        yield array
