"""One item of a data file: a whole ``torch.save`` archive, perhaps compressed."""

from __future__ import annotations

from collections.abc import Iterator

from tensorvfs.checkpoint.formats import zips
from tensorvfs.checkpoint.formats.codecs import ZSTD_RATIO, joined, unzstd
from tensorvfs.checkpoint.formats.dcp.metadata import Item
from tensorvfs.checkpoint.formats.probe import SeekableFile
from tensorvfs.checkpoint.formats.torch.format import array_of_view, chunk_of_view
from tensorvfs.checkpoint.formats.torch.layouts import Archive, parse_archive
from tensorvfs.checkpoint.formats.torch.pickles import MAX_PICKLE_BYTES, Record
from tensorvfs.checkpoint.formats.torch.tensors import View, tensor_of
from tensorvfs.checkpoint.model.arrays import Array
from tensorvfs.checkpoint.model.chunks import Chunk, Codec
from tensorvfs.checkpoint.model.faults import Malformed, prefixing
from tensorvfs.errors import UnimplementedError
from tensorvfs.filesystem_api.files import Bytes

END_SIZE = 2048
"""A tensor's archive has about 700 bytes before its values, and 900 after them."""
MAX_VALUE_BYTES = MAX_PICKLE_BYTES

_ZSTD = ("stream.zstd/1",)
_ARCHIVE_ROOM = 1 << 20


class TensorItem(Codec):
    """Decodes a chunk from its whole item. That is for those that ``narrowed`` cannot place."""

    verifies = is_heavy = True

    def __init__(self, item: Item) -> None:
        require_known(item)
        self.item, self.expansion = item, ZSTD_RATIO if item.transforms else 1

    def decode(self, chunk: Chunk, stored: Iterator[Bytes]) -> Iterator[Array]:
        content = unpacked(self.item, joined(stored), chunk.nbytes + _ARCHIVE_ROOM)
        with prefixing("is not soundly stored: "):
            archive = parse(content)
            array = array_of_view(_view_of(chunk, archive), archive, content)
        yield array.reshape(-1)


def narrowed(chunk: Chunk, head: Bytes, tail: Bytes) -> Chunk:
    """Return the chunk of just the values, so that they can be sliced and read in place.

    If the ends of its item do not tell, it stays as it is, and reading it whole will say why.
    """
    try:
        archive = _archive(_Ends(head, tail, chunk.size))
        places = {k: p._replace(offset=p.offset + chunk.offset) for k, p in archive.places.items()}
        view = _view_of(chunk, archive)
        inner = chunk_of_view(chunk.name, chunk.file, view, archive._replace(places=places))
    except Malformed:
        return chunk
    return chunk if inner.codec else inner._replace(spec=chunk.spec, box=chunk.box)


def require_known(item: Item) -> None:
    if item.transforms not in ((), _ZSTD):
        raise UnimplementedError(f"it was saved through {item.transforms}, which cannot be undone")


def unpacked(item: Item, stored: Bytes, limit: int) -> Bytes:
    """Return an item's archive, if that has at most ``limit`` bytes."""
    return unzstd(stored, limit) if item.transforms else stored


def is_archive(content: Bytes) -> bool:
    """A planner may store any bytes. Either mark counts, so that damage to one is still seen."""
    return content[:4] == zips.MAGIC or content[-22:-18] == zips.END_MAGIC


def parse(content: Bytes) -> Archive:
    """Return what an archive holds, and where. Only its storages are still to be verified."""
    return _archive(_Ends(content, content, len(content)))


def verify(content: Bytes) -> None:
    for place in parse(content).places.values() if is_archive(content) else ():
        assert place.member
        zips.whole_content(place.member, content[place.offset : place.offset + place.size])


def _archive(ends: _Ends) -> Archive:
    members, starts, room = {}, {}, ends.size
    for member in zips.directory(ends):
        name = member.filename.partition("/")[2]
        if name in ("data.pkl", "byteorder") or name.startswith("data/"):
            start = zips.data_offset(member, ends.at(member.header_offset, zips.LOCAL_HEADER.size))
            members[name], starts[name], room = member, start, room - member.file_size
            if not zips.is_stored(member) or room < 0 or start + member.file_size > ends.size:
                raise Malformed(f"{name} does not fit its archive")
    if "data.pkl" not in members:
        raise Malformed("its archive has no data.pkl")
    return parse_archive(members, starts, lambda ranges: [ends.at(*each) for each in ranges])


def _view_of(chunk: Chunk, archive: Archive) -> View:
    view = tensor_of(archive.root) if isinstance(archive.root, Record) else None
    expected = chunk.spec.dtype.name, chunk.shape
    if not isinstance(view, View) or (view.dtype, view.shape) != expected:
        raise Malformed("it holds something other than the metadata says")
    place = archive.places.get(view.storage.key)
    if place is None or place.size < chunk.nbytes:
        raise Malformed("its storage is missing, or too small")
    return view


class _Ends(SeekableFile):
    """A file of which only the first and the last bytes are at hand."""

    def __init__(self, head: Bytes, tail: Bytes, size: int) -> None:
        self._head, self._tail, self.size = head, tail, size

    def at(self, offset: int, size: int) -> bytes:
        for known, start in ((self._head, 0), (self._tail, self.size - len(self._tail))):
            if start <= offset <= start + len(known) - size:
                return bytes(known[offset - start : offset - start + size])
        raise Malformed(f"its archive refers to {size} bytes at offset {offset}")
