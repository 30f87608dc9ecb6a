"""From an HDF5 file's datasets to chunks. Only hard links are followed, so no other file opens."""

from __future__ import annotations

import math
import posixpath
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5t, h5z

from tensorvfs.base.collector import collector_paused
from tensorvfs.checkpoint.formats.codecs import Held
from tensorvfs.checkpoint.formats.probe import Probe, ProbeFile
from tensorvfs.checkpoint.formats.tensor_table import TensorTable
from tensorvfs.checkpoint.formats.zips import MAX_RATIO
from tensorvfs.checkpoint.model import dtypes
from tensorvfs.checkpoint.model.arrays import Array
from tensorvfs.checkpoint.model.boxes import Box, Shape
from tensorvfs.checkpoint.model.chunks import Checksum, Chunk, Codec, Spec
from tensorvfs.checkpoint.model.faults import CutShort, Malformed
from tensorvfs.checkpoint.model.names import natural_order
from tensorvfs.errors import OpError
from tensorvfs.filesystem_api.files import Bytes

MAX_DEPTH = 200
_SMALL_FILE_BLOCKS = 16
_HEADER_SIZE = 4096  # A group's tree and names mostly follow its header within this.
_LINKS_AT_ONCE = 128

_FILTERS: tuple[list[int], ...] = (
    [],
    [h5z.FILTER_DEFLATE],
    [h5z.FILTER_SHUFFLE],
    [h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE],
)


class _Link(NamedTuple):
    group: Any
    key: bytes
    name: str
    kind: int
    address: int


def list_datasets(
    table: TensorTable, probe: Probe, start: int, size: int, checksums: tuple[Checksum, ...]
) -> None:
    """Add every dataset of the HDF5 file that lies in this stretch."""
    file = ProbeFile(probe, start, size)
    if size <= _SMALL_FILE_BLOCKS * file.block_size:
        file.prefetch([(0, size)])
    try:
        with collector_paused(), h5py.File(file, "r") as root:
            _walk(table, root["/"].id, file, _Stretch(probe.name, start, size, checksums))
    except OpError:  # The filesystem's, which came through h5py.
        raise
    except (OSError, RuntimeError, ValueError, TypeError, LookupError, OverflowError) as error:
        raise (CutShort if "truncated file" in str(error) else Malformed)(error) from error
    table.specs = {name: table.specs[name] for name in sorted(table.specs, key=natural_order)}


def _walk(table: TensorTable, root: Any, file: ProbeFile, stretch: _Stretch) -> None:
    """Go level by level, fetching a level's headers together: they lie between the tensors."""
    links, entered = list(_links(root, "")), {h5py.h5o.get_info(root).addr}
    datasets: dict[str, _Link] = {}
    soft: list[_Link] = []
    for _ in range(MAX_DEPTH):
        below: list[_Link] = []
        for place, link in enumerate(links):
            if not place % _LINKS_AT_ONCE:
                batch = links[place : place + _LINKS_AT_ONCE]
                file.prefetch((each.address, _HEADER_SIZE) for each in batch)
            if link.kind == h5py.h5l.TYPE_SOFT:
                soft.append(link)
            elif link.kind != h5py.h5l.TYPE_HARD:
                table.add_unreadable(link.name, "external link")
            elif isinstance(item := h5py.h5o.open(link.group, link.key), h5py.h5d.DatasetID):
                _add_dataset(table, link.name, item, stretch)
                datasets[link.name] = link
            elif isinstance(item, h5py.h5g.GroupID):
                if link.address in entered:
                    table.add_unreadable(link.name, "link to a group")
                else:
                    entered.add(link.address)
                    below += _links(item, f"{link.name}/")
        if not (links := below):
            break
    else:
        raise Malformed(f"its groups pass the limit of {MAX_DEPTH} levels")
    for link in soft:  # By name alone: the library's own way may lead through an external link.
        path = posixpath.join(f"/{link.name}", "..", _text(link.group.links.get_val(link.key)))
        if target := datasets.get(posixpath.normpath(path).lstrip("/")):
            _add_dataset(table, link.name, h5py.h5o.open(target.group, target.key), stretch)
        else:
            table.add_unreadable(link.name, "soft link")


def _links(group: Any, prefix: str) -> Iterator[_Link]:
    keys: list[bytes] = []
    group.links.iterate(keys.append)
    for key in keys:
        if b"/" in key:  # It would be taken as a path.
            raise Malformed(f"the name {_text(key)!r} has a slash")
        link = group.links.get_info(key)
        address = link.u if link.type == h5py.h5l.TYPE_HARD else 0
        yield _Link(group, key, prefix + _text(key), link.type, address)


def _text(key: bytes) -> str:
    return key.decode(errors="backslashreplace")


class _Stretch(NamedTuple):
    """Where the HDF5 file lies, which may be inside an archive."""

    file: str
    start: int
    size: int
    checksums: tuple[Checksum, ...]

    def chunk(self, name: str, spec: Spec, address: int, size: int, **fields: Any) -> Chunk:
        if address + size > self.size:
            raise Malformed(f"dataset {name!r} reaches past the end")
        offset = self.start + address
        return Chunk(name, spec, self.file, offset, size, checksums=self.checksums, **fields)


def _add_dataset(table: TensorTable, name: str, dataset: Any, stretch: _Stretch) -> None:
    plan = dataset.get_create_plist()
    layout = plan.get_layout()
    if layout == h5d.VIRTUAL:  # Even asking for its shape can open other files.
        return table.add_unreadable(name, "virtual dataset")
    shape = dataset.shape
    if shape is None:
        return table.add_unreadable(name, "dataset with no shape")
    if plan.get_external_count():
        return table.add_unreadable(name, "dataset in another file", shape)
    spec, count = Spec(_dtype(dataset), shape), math.prod(shape)
    if not dtypes.is_readable(spec.dtype):
        return table.add_unreadable(name, spec.dtype.name, shape)
    if not count:
        return table.add(name, spec, [])
    if dataset.get_space_status() != h5d.SPACE_STATUS_ALLOCATED and layout != h5d.CHUNKED:
        return table.add_unreadable(name, "dataset that was never written", shape)
    if layout == h5d.CHUNKED:
        return _add_tiles(table, name, spec, dataset, stretch)
    if count * dataset.dtype.itemsize > stretch.size:
        raise Malformed(f"dataset {name!r} is larger than the file")
    if layout == h5d.COMPACT or spec.dtype is dtypes.STRING:
        held = Held(_values(dataset, spec))
        return table.add(name, spec, [Chunk(name, spec, stretch.file, 0, 0, codec=held)])
    size, is_big_endian = count * spec.dtype.size, dataset.dtype.byteorder == ">"
    chunk = stretch.chunk(name, spec, dataset.get_offset() or 0, size, is_big_endian=is_big_endian)
    table.add(name, spec, [chunk])


def _dtype(dataset: Any) -> dtypes.DType:
    stored = dataset.get_type()
    if stored.get_class() == h5t.STRING:
        return dtypes.STRING
    if stored.get_class() == h5t.OPAQUE:  # Keras names the type in an attribute.
        is_named = h5py.h5a.exists(dataset, b"dtype")
        named = dtypes.dtype_named(h5py.Dataset(dataset).attrs["dtype"] if is_named else "opaque")
        return named if named.size == stored.get_size() else dtypes.foreign("opaque")
    try:
        dtype = dataset.dtype
    except (TypeError, ValueError):
        return dtypes.foreign("HDF5 type")
    # HDF5 can describe numbers of any bits, which h5py would convert.
    is_plain = dtype.kind in "biufc" and stored.equal(h5t.py_create(dtype, logical=True))
    is_plain = is_plain or (dtype.kind in "iu" and stored.get_size() == 1 == dtype.itemsize)
    return dtypes.dtype_named(dtype.name) if is_plain else dtypes.foreign(f"HDF5 {dtype.name}")


def _values(dataset: Any, spec: Spec) -> bytes | list[bytes]:
    """Have h5py read what lies in the file's own structures: headers, and the heap of strings."""
    array = np.asarray(h5py.Dataset(dataset)[...])
    if spec.dtype is dtypes.STRING:
        return [bytes(each) for each in array.flat]
    return array.astype(array.dtype.newbyteorder("=")).tobytes()


def _add_tiles(table: TensorTable, name: str, spec: Spec, dataset: Any, stretch: _Stretch) -> None:
    """Keras stores no dataset in tiles, but h5repack and people's own scripts do."""
    plan = dataset.get_create_plist()
    filters = [plan.get_filter(number)[0] for number in range(plan.get_nfilters())]
    if filters not in _FILTERS or not spec.dtype.size:
        return table.add_unreadable(name, "dataset with another filter than gzip", spec.shape)
    tile, stored = plan.get_chunk(), list[Any]()
    dataset.chunk_iter(stored.append)
    if len(stored) != math.prod(-(-n // step) for n, step in zip(spec.shape, tile, strict=True)):
        return table.add_unreadable(name, "dataset that was partly written", spec.shape)
    chunks = []
    for each in stored:
        sides = zip(each.chunk_offset, tile, spec.shape, strict=True)
        applied = [kind for bit, kind in enumerate(filters) if not each.filter_mask >> bit & 1]
        codec = _Tile(tile, applied, dataset.dtype.byteorder == ">")
        box = Box(tuple(each.chunk_offset), tuple(min(step, n - at) for at, step, n in sides))
        chunks.append(stretch.chunk(name, spec, each.byte_offset, each.size, box=box, codec=codec))
    table.add(name, spec, chunks)


class _Tile(Codec):
    """One of HDF5's chunks. Those at the edges are stored at full size."""

    expansion = MAX_RATIO

    def __init__(self, shape: Shape, filters: list[int], is_big_endian: bool) -> None:
        self._shape, self._filters, self._is_big_endian = shape, filters, is_big_endian
        self.verifies = h5z.FILTER_DEFLATE in filters

    def decode(self, chunk: Chunk, stored: Iterator[Bytes]) -> Iterator[Array]:
        dtype, content = chunk.spec.dtype.dtype, b"".join(stored)
        size = dtype.itemsize * math.prod(self._shape)
        if h5z.FILTER_DEFLATE in self._filters:
            try:
                content = zlib.decompressobj().decompress(content, min(size, 1 << 32) + 1)
            except zlib.error as error:
                raise Malformed(f"cannot be decompressed: {error}") from error
        if len(content) != size:
            raise Malformed(f"does not unpack to its {size} bytes")
        array: Array = np.frombuffer(content, np.uint8)
        if h5z.FILTER_SHUFFLE in self._filters:
            array = array.reshape(dtype.itemsize, -1).T.ravel()
        array = array.view(dtype.newbyteorder(">") if self._is_big_endian else dtype)
        yield array.reshape(self._shape)[tuple(map(slice, chunk.shape))].astype(dtype).ravel()
