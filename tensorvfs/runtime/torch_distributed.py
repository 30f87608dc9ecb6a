"""Lets ``torch.distributed.checkpoint.load`` read through the engine."""

from __future__ import annotations

import io
import math
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem
from torch.futures import Future

from tensorvfs.base.batches import batches
from tensorvfs.base.threads import Job, map_all
from tensorvfs.checkpoint.engine.handle import open_source
from tensorvfs.checkpoint.engine.slicing import read_index
from tensorvfs.checkpoint.engine.source import Source
from tensorvfs.checkpoint.finding import find_checkpoint
from tensorvfs.checkpoint.formats.dcp.format import METADATA, DcpFormat
from tensorvfs.checkpoint.formats.dcp.index import DcpIndex
from tensorvfs.checkpoint.formats.probe import files_of, probe_at
from tensorvfs.checkpoint.formats.registry import Found
from tensorvfs.checkpoint.frameworks.torch_tensors import share
from tensorvfs.checkpoint.model.arrays import Array
from tensorvfs.checkpoint.model.boxes import Box, cover_fault
from tensorvfs.checkpoint.model.chunks import Chunk
from tensorvfs.checkpoint.model.faults import Malformed, data_loss
from tensorvfs.errors import InvalidArgumentError, PermissionDeniedError
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api.paths import PathLike
from tensorvfs.runtime.torch_items import WholeChunks, comes_with_neighbours, located

_Wanted: TypeAlias = tuple[ReadItem, Chunk]

_BATCH_BYTES = 128 << 20
"""One batch is read while the one before it is copied into the model."""


class StorageReader(dcp.StorageReader):  # type: ignore[misc]
    """Reads a checkpoint on any scheme for ``dcp.load(state, storage_reader=...)``.

    A rank fetches only its slices, in parallel. Each saved chunk that it reads whole, and each
    value that is no tensor, is verified against its CRC. The metadata is not unpickled.
    """

    def __init__(self, path: PathLike) -> None:
        self._path, self._rank = path, 0
        self._source: Source | None = None

    def reset(self, checkpoint_id: Any = None) -> None:
        """Forget the checkpoint that was opened, and perhaps name another."""
        self._path, self._source = checkpoint_id or self._path, None

    def read_metadata(self) -> meta.Metadata:
        """Open the checkpoint, and describe it as PyTorch's planners expect."""
        source = self._source = _open(self._path)
        saved = source.index.saved if isinstance(source.index, DcpIndex) else None
        entries: dict[str, meta.STORAGE_TYPES] = {}
        with closing(source.files):
            for name, (dtype, shape) in source.index.specs.items():
                if dtype.size:
                    boxes = [chunk.region for chunk in source.chunks(name)]
                    entries[name] = meta.TensorStorageMetadata(
                        meta.TensorProperties(share(np.empty(0, dtype.dtype)).dtype),
                        torch.Size(shape),
                        [meta.ChunkStorageMetadata(*map(torch.Size, box)) for box in boxes],
                    )
        if saved:
            entries |= {name: meta.BytesStorageMetadata() for name in saved.values}
            entries = {name: entries[name] for name in saved.paths if name in entries}
        about = meta.StorageMeta(source.location.uri, load_id=str(uuid.uuid4()))
        return meta.Metadata(entries, dict(saved.paths) if saved else None, None, about)

    def set_up_storage_reader(
        self, metadata: meta.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        """Note the rank. If the ranks saved without collectives, each then reads its own copy."""
        self._rank = kwargs.get("rank", 0)

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        """Return the plan as it is."""
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        """Return the plans as they are."""
        return plans

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        """Read this rank's items, and hand them to the planner."""
        source = self._source = self._source or _open(self._path)
        items = plan.items
        if (listing := f"__{self._rank}{METADATA}") in source.index.files:
            own = open_source(find_checkpoint(source.files.locate(listing)))
            _load(own, [item for item in items if _holds_whole(own, item)], planner)
            items = [item for item in items if not _holds_whole(own, item)]
        _load(source, items, planner)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        """Return True, since any path or URI may name a checkpoint."""
        return True


def _open(path: PathLike) -> Source:
    """Try the usual folder first, since finding any checkpoint takes several more requests."""
    metadata, format = probe_at(Location.of(path).child(METADATA), is_likely=True), DcpFormat()
    with suppress(PermissionDeniedError):  # As a bucket may answer for a missing name.
        if match := format.detect(metadata):
            return open_source(Found(format, match))
    files_of(metadata).close()
    return open_source(find_checkpoint(path))


def _holds_whole(source: Source, item: ReadItem) -> bool:
    assert isinstance(source.index, DcpIndex)
    name, saved = item.storage_index.fqn, source.index.saved
    if name in saved.specs:
        return not cover_fault(saved.specs[name].shape, list(saved.chunks[name]))
    return name in saved.values


def _load(source: Source, items: Sequence[ReadItem], planner: dcp.LoadPlanner) -> None:
    values = [item for item in items if item.type == LoadItemType.BYTE_IO]
    tensors = [item for item in items if item.type != LoadItemType.BYTE_IO]
    with closing(source.files):
        stored = Job(partial(_read_values, source, values))
        try:
            wanted = _read_in_place(source, _with_chunks(source, tensors), planner)
            for item, array in _read_tensors(source, wanted):
                target = planner.resolve_tensor(item).detach()
                if target.shape != array.shape:
                    raise InvalidArgumentError(
                        f"{item.storage_index.fqn!r} has a slice of shape {list(array.shape)} "
                        f"for a target of shape {list(target.shape)}",
                        uri=source.location.uri,
                    )
                planner.commit_tensor(item, target.copy_(share(array)))
        finally:
            stored.wait()
        for item, content in zip(values, stored.result(), strict=True):
            planner.load_bytes(item, content)


def _read_values(source: Source, items: Sequence[ReadItem]) -> list[io.BytesIO]:
    if not isinstance(source.index, DcpIndex):
        return []
    names = [item.storage_index.fqn for item in items]
    try:
        return [
            io.BytesIO(each) for _, each in source.index.stored_values(names, source.read_ranges)
        ]
    except Malformed as fault:
        raise data_loss(str(fault), fault, "read", source.location.uri)  # noqa: B904


def _with_chunks(source: Source, items: Sequence[ReadItem]) -> list[_Wanted]:
    names = {item.storage_index.fqn for item in items}
    chunks = {(name, c.region.start): c for name in names for c in source.chunks(name)}
    wanted = [
        (item, chunks[item.storage_index.fqn, tuple(item.storage_index.offset or ())])
        for item in items
    ]
    return sorted(wanted, key=lambda pair: (pair[1].file, pair[1].offset))


def _read_in_place(
    source: Source, wanted: list[_Wanted], planner: dcp.LoadPlanner
) -> list[_Wanted]:
    """Read whole chunks straight into the model's memory where that can be, and return the rest.

    Another planner may expect each tensor to be committed before the next is resolved.
    """
    if type(planner) is not dcp.DefaultLoadPlanner:
        return wanted
    placed: dict[int, tuple[Chunk, Array]] = {}
    rest = []
    for item, chunk in wanted:
        target, dtype = planner.resolve_tensor(item).detach(), chunk.spec.dtype
        is_plain = type(target) is torch.Tensor and target.is_cpu and target.is_contiguous()
        is_alike = (str(target.dtype), target.shape) == (f"torch.{dtype.name}", chunk.shape)
        is_flagged = target.is_conj() or target.is_neg()
        # Tied weights share their memory, which two reads must not fill at once.
        if is_plain and is_alike and not is_flagged and target.data_ptr() not in placed:
            memory = target.as_strided([target.numel()], [1]).view(torch.uint8).numpy()
            placed[target.data_ptr()] = chunk, memory.view(dtype.dtype).reshape(chunk.shape)
        else:
            rest.append((item, chunk))
    targets = {number: array for number, (_, array) in enumerate(placed.values())}
    WholeChunks(source, [chunk for chunk, _ in placed.values()], targets)
    return rest


def _read_tensors(source: Source, wanted: list[_Wanted]) -> Iterator[tuple[ReadItem, Array]]:
    def size(pair: _Wanted) -> int:
        return math.prod(pair[0].lengths) * pair[1].spec.dtype.size

    # The ends of the items that need it are read at once, and not batch by batch.
    apart = (c for i, c in wanted if i.lengths != c.shape or not comes_with_neighbours(source, c))
    located(source, list(apart))
    ahead = None
    try:
        for batch in batches(wanted, size, _BATCH_BYTES):
            ready = ahead.result() if ahead else ()
            ahead = Job(partial(_read_batch, source, batch))
            yield from ready
        yield from ahead.result() if ahead else ()
    finally:
        if ahead:
            ahead.wait()


def _read_batch(source: Source, batch: Sequence[_Wanted]) -> list[tuple[ReadItem, Array]]:
    whole = [(item, chunk) for item, chunk in batch if item.lengths == chunk.shape]
    parts = [(item, chunk) for item, chunk in batch if item.lengths != chunk.shape]

    def read_part(pair: _Wanted) -> Any:
        item, chunk = pair
        start = tuple(map(int.__add__, chunk.region.start, item.storage_offsets))
        return read_index(source, chunk.name, Box(start, tuple(item.lengths)).slices())

    found = WholeChunks(source, [chunk for _, chunk in whole], {}).arrays
    arrays = [found[position] for position in range(len(whole))]
    arrays += map_all(read_part, parts, source.hints.parallelism)
    return [(item, array) for (item, _), array in zip(whole + parts, arrays, strict=True)]
