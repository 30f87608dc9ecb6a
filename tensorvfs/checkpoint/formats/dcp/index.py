"""The index of a folder that has metadata, and that of one which has only safetensors pieces."""

from __future__ import annotations

import json
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tensorvfs.base.batches import batches
from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint.formats import zips
from tensorvfs.checkpoint.formats.contract import Index, Leaf, ReadRanges, nested
from tensorvfs.checkpoint.formats.dcp import items
from tensorvfs.checkpoint.formats.dcp.metadata import Item, Metadata, parse_metadata
from tensorvfs.checkpoint.formats.layout import NO_STAMP, Layout
from tensorvfs.checkpoint.formats.probe import Probe, hints_of
from tensorvfs.checkpoint.formats.safetensors import SHARDING_FIELD, read_safetensors
from tensorvfs.checkpoint.formats.torch.format import array_of_view
from tensorvfs.checkpoint.formats.torch.layouts import Archive
from tensorvfs.checkpoint.formats.torch.naming import (
    BARE_NAME,
    BARE_VALUE,
    name_tensors,
    name_values,
)
from tensorvfs.checkpoint.formats.torch.tensors import PickledArray, Unreadable, View, counts
from tensorvfs.checkpoint.formats.torch.tree import tree_of
from tensorvfs.checkpoint.model.arrays import Array
from tensorvfs.checkpoint.model.boxes import Box, cover_fault
from tensorvfs.checkpoint.model.chunks import Chunk, HasPlainValues, Spec
from tensorvfs.checkpoint.model.faults import Malformed, prefixing
from tensorvfs.checkpoint.model.names import numbering
from tensorvfs.errors import UnimplementedError
from tensorvfs.filesystem_api.files import Bytes

_ENDS_AT_ONCE = 4096


def open_listed(probe: Probe, layout: Layout, is_one_rank: bool) -> DcpIndex:
    content = layout.read(probe.read, probe.size)
    index = DcpIndex(parse_metadata(content), [probe], layout, is_one_rank)
    index.listing = content
    return index


def open_merged(probes: Sequence[Probe], layout: Layout) -> DcpIndex:
    """Join the ranks' metadata. Of what several ranks saved, the lowest one's copy counts."""

    def read(probe: Probe) -> Metadata:
        with probe.naming_faults():
            return parse_metadata(layout.read(probe.read, probe.size))

    merged, files = Metadata({}, {}, {}, {}), set()
    for each in map_all(read, probes, hints_of(probes[0]).parallelism):
        files.update(each.files())
        for name, path in each.paths.items():
            if name not in merged.paths:
                merged.paths[name] = path
            elif merged.specs.get(name) != each.specs.get(name):
                raise Malformed(f"the ranks disagree on the type or shape of {name!r}")
            if name in each.values:
                merged.values.setdefault(name, each.values[name])
                continue
            merged.specs[name], chunks = each.specs[name], merged.chunks.setdefault(name, {})
            chunks |= {box: item for box, item in each.chunks[name].items() if box not in chunks}
    index = DcpIndex(merged, probes, layout, is_one_rank=False)
    index.files = [*sorted(files), *(probe.name for probe in probes)]
    return index


class DcpIndex(Index, HasPlainValues):
    crc = "crc32"

    def __init__(
        self, saved: Metadata, listings: Sequence[Probe], layout: Layout, is_one_rank: bool
    ) -> None:
        self.saved, self.specs, self._is_one_rank = saved, saved.specs, is_one_rank
        self.files, self._layout = [*saved.files(), listings[0].name], layout
        self._exact: dict[tuple[str, Box], Chunk] = {}
        self._place_safetensors(listings[0])

    def chunks(self, name: str) -> Sequence[Chunk]:
        spec, saved = self.specs[name], self.saved.chunks[name]
        if not spec.dtype.size:
            raise UnimplementedError(f"its type, {spec.dtype}, cannot be read")
        if self._is_one_rank and cover_fault(spec.shape, list(saved)):
            raise UnimplementedError("this rank saved only a piece of it; open the folder")
        return [
            Chunk(name, spec, *item[:3], box, codec=items.TensorItem(item))
            if item.transforms or (name, box) not in self._exact
            else self._exact[name, box]
            for box, item in saved.items()
        ]

    def locate(self, chunks: Sequence[Chunk], read: ReadRanges) -> Sequence[Chunk]:
        """Find the values within their items.

        A compressed item has no ends that tell. Still reading them holds its file to this save.
        """
        unplaced = (
            chunk
            for chunk in chunks
            if isinstance(chunk.codec, items.TensorItem)
            and (chunk.name, chunk.region) not in self._exact
        )
        for batch in batches(unplaced, lambda chunk: 1, _ENDS_AT_ONCE):
            sizes = [min(chunk.size, items.END_SIZE) for chunk in batch]
            pairs = list(zip(batch, sizes, strict=True))
            heads = [(chunk.file, chunk.offset, size) for chunk, size in pairs]
            tails = [(chunk.file, chunk.offset + chunk.size - size, size) for chunk, size in pairs]
            ends = read([*heads, *tails])
            for chunk, head, tail in zip(batch, ends, ends[len(batch) :], strict=False):
                exact = items.narrowed(chunk._replace(box=chunk.region), head, tail)
                if not exact.codec:
                    self._exact[chunk.name, chunk.region] = exact
        return [self._exact.get((c.name, c.region), c)._replace(box=c.box) for c in chunks]

    def significant(self, listing: bytes) -> bytes:
        return self._layout.stamped(listing, NO_STAMP)

    def optimizer_state(self) -> Collection[str]:
        return _optimizer_state_among(self.saved.paths).intersection(self.specs)

    def stored_values(self, names: Iterable[str], read: ReadRanges) -> Iterator[tuple[str, Bytes]]:
        """Yield what ``torch.save`` made of each of these values, verified."""
        wanted = [(name, self.saved.values[name]) for name in names]
        for name, item in wanted:
            with _naming(name, item):
                items.require_known(item)
                if item.size > items.MAX_VALUE_BYTES:
                    raise UnimplementedError("it passes the limit of 256 MiB")
        for batch in batches(wanted, lambda pair: pair[1].size, items.MAX_VALUE_BYTES):
            for (name, item), stored in zip(batch, read([i[:3] for _, i in batch]), strict=True):
                with _naming(name, item):
                    content = items.unpacked(item, stored, items.MAX_VALUE_BYTES)
                    items.verify(content)
                yield name, content

    def plain_values(self, read: ReadRanges) -> Mapping[str, Any]:
        """A tensor inside a value is not listed, and so counts as a value too."""
        values: dict[str, Any] = {}
        unused = numbering(values)
        for name, content in self.stored_values(self.saved.values, read):
            with _naming(name, self.saved.values[name]):
                for key, value in _plain_values_in(content):
                    is_bare = key in (BARE_VALUE, BARE_NAME)
                    values[unused(name if is_bare else f"{name}/{key}")] = value
        return values

    def tree(self, read: ReadRanges) -> Any:
        leaves: dict[str, Any] = {name: Leaf(name, "torch") for name in self.specs}
        for name, content in self.stored_values(self.saved.values, read):
            with _naming(name, self.saved.values[name]):
                leaves[name] = _tree_in(content)
        return nested((path, leaves[name]) for name, path in self.saved.paths.items())

    def _place_safetensors(self, listing: Probe) -> None:
        """An item as long as its values is no archive. It points at a safetensors header."""
        held: dict[tuple[str, int], list[tuple[str, Box]]] = {}
        for name, saved in self.saved.chunks.items():
            for box, item in saved.items():
                if not item.transforms and item.size == box.size * self.specs[name].dtype.size:
                    held.setdefault(item[:2], []).append((name, box))

        def read(place: tuple[str, int]) -> Mapping[str, Chunk]:
            return _read_pieces(listing.sibling(place[0]), place[1])

        files = map_all(read, held, hints_of(listing).parallelism)
        for ((file, _), wanted), pieces in zip(held.items(), files, strict=True):
            for name, box in wanted:
                spec, piece = self.specs[name], pieces.get(name)
                if piece is None or (piece.spec.dtype, piece.box) != (spec.dtype, box):
                    raise Malformed(f"{file} does not hold the slice {box} of tensor {name!r}")
                self._exact[name, box] = piece._replace(spec=spec)


@contextmanager
def _naming(name: str, item: Item) -> Iterator[None]:
    where = f"the value {name!r}, at offset {item.offset} of {item.file}"
    try:
        with prefixing(f"{where}: "):
            yield
    except UnimplementedError as error:
        raise UnimplementedError(f"{where}: {error.message}") from error


def _array(archive: Archive, content: Bytes, tensor: View | PickledArray | Unreadable) -> Array:
    if isinstance(tensor, Unreadable):
        raise UnimplementedError(f"it holds a {tensor.form}, which cannot be read")
    if isinstance(tensor, PickledArray):
        return tensor.values().reshape(tensor.spec.shape)
    return array_of_view(tensor, archive, content)


def _plain_values_in(content: Bytes) -> Iterator[tuple[str, Any]]:
    if not items.is_archive(content):
        yield BARE_VALUE, bytes(content)
        return
    archive = items.parse(content)
    yield from name_values(archive.root).items()
    for name, tensor in name_tensors(archive.root).tensors.items():
        array = _array(archive, content, tensor)
        yield name, f"{array.dtype}{list(array.shape)}, CRC {zlib.crc32(array.tobytes()):08x}"


def _tree_in(content: Bytes) -> Any:
    if not items.is_archive(content):
        return bytes(content)
    archive = items.parse(content)
    return tree_of(archive.root, lambda name, tensor: _array(archive, content, tensor))


class PiecesIndex(Index):
    """Files that each hold one rank's pieces, with their offsets.

    No file has the tensors' shapes, so each ends where its furthest piece does.
    """

    def __init__(self, folder: Probe, files: Sequence[str]) -> None:
        # The first rank's file is the mark, and so comes last. Without it no tensor has a start.
        self.files, self.metadata = files[::-1], {"format": "pt"}
        self._pieces: dict[str, dict[Box, Chunk]] = {}
        for pieces in map_all(
            _read_pieces, map(folder.sibling, files), hints_of(folder).parallelism
        ):
            for name, piece in pieces.items():
                self._pieces.setdefault(name, {}).setdefault(piece.region, piece)
        self.specs = {
            name: _whole(name, self._pieces[name].values()) for name in sorted(self._pieces)
        }

    def chunks(self, name: str) -> Sequence[Chunk]:
        spec = self.specs[name]
        return [each._replace(spec=spec) for box, each in self._pieces[name].items() if box.size]

    def optimizer_state(self) -> Collection[str]:
        return _optimizer_state_among(self.specs)


def _read_pieces(file: Probe, start: int = 0) -> dict[str, Chunk]:
    """Return each piece with its box, from the safetensors data that begins at ``start``."""
    with file.required().naming_faults():
        if not start and file.head.startswith(zips.MAGIC):
            raise Malformed(
                "a value that is no tensor was saved ahead of its header, which makes it invalid; "
                "HuggingFaceStorageWriter takes only tensors"
            )
        index = read_safetensors(file, start)
        if SHARDING_FIELD not in index.metadata:
            raise Malformed(f"it is named as one rank's file, but has no {SHARDING_FIELD}")
        try:
            places = json.loads(index.metadata[SHARDING_FIELD])
            starts = {name: counts(places[name]["saved_offsets"]) for name in index.specs}
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise Malformed(f"its {SHARDING_FIELD} is damaged: {error!r}") from error
    return {
        name: index.chunks(name)[0]._replace(box=Box(starts[name], spec.shape), checksums=())
        for name, spec in index.specs.items()
    }


def _optimizer_state_among(names: Collection[str]) -> set[str]:
    """Return the names in a ``state`` that has ``param_groups`` beside it, or in an optimizer."""
    parts = (f".{name}.".partition(".param_groups.") for name in names)
    optimizers = {before for before, found, _ in parts if found}
    starts = tuple(f"{each}.state." for each in (*optimizers, ".optimizer", ".optim"))
    return {name for name in names if f".{name}".startswith(starts)}


def _whole(name: str, pieces: Collection[Chunk]) -> Spec:
    kinds = {(each.spec.dtype, len(each.shape), len(each.region.start)) for each in pieces}
    dtype, axes, offsets = kinds.pop()
    if kinds or axes != offsets:
        raise Malformed(f"the pieces of tensor {name!r} differ in type or in their number of axes")
    stops = (each.region.stop for each in pieces)
    return Spec(dtype, tuple(map(max, zip(*stops, strict=True))))
