"""Whole tensors from their chunks: all at once, one after another, or window by window."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial

import numpy as np

from tensorvfs.base.batches import batches
from tensorvfs.base.threads import Job
from tensorvfs.checkpoint.engine.chunk_reader import read_chunks, windows
from tensorvfs.checkpoint.engine.small_tensors import read_small
from tensorvfs.checkpoint.engine.source import Source, fail
from tensorvfs.checkpoint.engine.validating import validate
from tensorvfs.checkpoint.model.arrays import Array, Cursor, new_array
from tensorvfs.checkpoint.model.boxes import Box, Shape, runs
from tensorvfs.checkpoint.model.chunks import Chunk
from tensorvfs.errors import DataLossError, OpError, UnimplementedError

_SMALLEST_WINDOW = 64 << 10
_NUMPY_MAX_RANK = 64 if np.lib.NumpyVersion(np.__version__) >= "2.0.0" else 32


@lru_cache(maxsize=4096)
def fits_numpy(shape: Shape) -> bool:
    is_vast = 0 in shape and math.prod(filter(None, shape)) >> 58  # No file bounds an empty one.
    return len(shape) <= _NUMPY_MAX_RANK and not is_vast


def readable_chunks(source: Source, name: str) -> Sequence[Chunk]:
    """Return a tensor's chunks, if numpy can hold it."""
    if not fits_numpy(source.index.specs[name].shape):
        raise source.unreadable(
            f"tensor {name!r} has more axes than numpy's limit of {_NUMPY_MAX_RANK}, or longer ones"
        )
    return source.chunks(name)


def read_tensors(
    source: Source, names: Sequence[str], on_fault: Callable[[str, OpError], None] = fail
) -> dict[str, Array]:
    """Read tensors in one plan. Those whose faults ``on_fault`` lets pass are left out."""
    with source.allocating():
        arrays = read_small(source, names)
    if not arrays:
        return _from_chunks(source, names, on_fault)
    if list(arrays) == names:
        return arrays
    if len(arrays) < len(names):
        arrays |= _from_chunks(source, [name for name in names if name not in arrays], on_fault)
    return {name: arrays[name] for name in names if name in arrays}


def _from_chunks(
    source: Source, names: Sequence[str], on_fault: Callable[[str, OpError], None]
) -> dict[str, Array]:
    failed: set[str] = set()

    def leave_out(name: str, error: OpError) -> None:
        failed.add(name)
        on_fault(name, error)

    def on_chunk_fault(chunk: Chunk, error: OpError) -> None:
        leave_out(chunk.name, error)

    chunks: list[Chunk] = []
    for name in names:
        try:
            chunks += readable_chunks(source, name)
        except (DataLossError, UnimplementedError) as error:
            leave_out(name, error)
    with source.allocating():
        chunks = validate(source, chunks, on_chunk_fault)
        chunks = [chunk for chunk in chunks if chunk.name not in failed] if failed else chunks
        arrays: dict[str, Array] = {}
        targets: dict[int, Array] = {}
        for position, chunk in enumerate(chunks):
            if chunk.box is not None:
                if chunk.name not in arrays:
                    arrays[chunk.name] = new_array(*chunk.spec)
                targets[position] = arrays[chunk.name][chunk.box.slices()]
        for chunk, array in zip(
            chunks, read_chunks(source, chunks, targets, on_chunk_fault), strict=True
        ):
            if chunk.box is None and array is not None:
                arrays[chunk.name] = array
    if not (failed or targets) and len(arrays) == len(names):
        return arrays
    return {
        # Only a tensor with no elements can have no chunks.
        name: arrays[name] if name in arrays else new_array(*source.index.specs[name])
        for name in names
        if name not in failed
    }


def flat_arrays(source: Source, name: str, window: int) -> Iterator[Array]:
    """Yield a numeric tensor as flat arrays in C order, holding about ``window`` bytes.

    Each chunk is checked before its last element is given, so only a full pass proves the values.
    """
    with source.allocating():
        chunks = source.chunks(name)
        if len(chunks) == 1:
            yield from windows(source, validate(source, chunks)[0], window)
        else:
            yield from _interleaved(source, validate(source, readable_chunks(source, name)), window)


def _interleaved(source: Source, chunks: Sequence[Chunk], window: int) -> Iterator[Array]:
    filled = {chunk.region: chunk for chunk in chunks if chunk.region.size}
    if not filled:
        return
    dtype, shape = chunks[0].spec
    waiting = sorted(filled, reverse=True)
    active: dict[Box, Cursor] = {}
    for box in runs(shape, window // 4 // dtype.size):
        last = tuple(stop - 1 for stop in box.stop)
        while waiting and waiting[-1].start <= last:
            region = waiting.pop()
            # Slices that lie side by side are read at once, so they share the window.
            share = int(window * math.prod(region.shape[1:]) / math.prod(shape[1:]))
            active[region] = Cursor(windows(source, filled[region], max(share, _SMALLEST_WINDOW)))
        overlaps = [(region, both) for region in active if (both := region.intersect(box))]
        if len(overlaps) == 1:
            yield from active[overlaps[0][0]].pieces(box.size)
        else:
            array = new_array(dtype, box.shape)
            for region, both in overlaps:
                array[both.slices(box)] = active[region].take(both.size).reshape(both.shape)
            yield array.reshape(-1)
        for region, both in overlaps:
            if both.stop == region.stop:
                del active[region]


def stream(source: Source, names: Sequence[str], budget: int) -> Iterator[tuple[str, Array]]:
    """Yield tensors in order, reading the next batch while the caller works through this one."""
    sizes = {name: source.footprint(name) for name in names}
    groups = list(batches(names, sizes.__getitem__, budget // 2))

    def read(group: list[str]) -> tuple[dict[str, Array], dict[str, OpError]]:
        failures: dict[str, OpError] = {}
        return read_tensors(source, group, failures.__setitem__), failures

    ahead = None
    try:
        for number, group in enumerate(groups):
            arrays, failures = ahead.take() if ahead else read(group)
            both = groups[number : number + 2]
            fits = len(both) == 2 and sum(sizes[name] for each in both for name in each) <= budget
            ahead = Job(partial(read, both[1])) if fits else None
            for name in group:
                if name in failures:
                    raise failures.pop(name)  # Kept, it would form a cycle with the arrays.
                yield name, arrays.pop(name)
    finally:
        if ahead:
            ahead.wait()
