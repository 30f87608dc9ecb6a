"""Reads the elements that a numpy index chooses. Each block that they touch is verified."""

from __future__ import annotations

import math
import operator
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, compress
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorvfs.base.batches import batches
from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint.engine.assembling import read_tensors, readable_chunks
from tensorvfs.checkpoint.engine.checking import Checker, units_for
from tensorvfs.checkpoint.engine.chunk_reader import read_chunks
from tensorvfs.checkpoint.engine.source import Source
from tensorvfs.checkpoint.engine.validating import validate
from tensorvfs.checkpoint.model.arrays import Array, byte_view, new_array, swap_bytes
from tensorvfs.checkpoint.model.boxes import Box, Shape
from tensorvfs.checkpoint.model.chunks import Chunk, HasSliceLookup
from tensorvfs.checkpoint.model.faults import CHECKSUM_FAILS, Altered

Selection: TypeAlias = tuple[range, ...]
"""The wanted indices of each axis, ascending."""
_Overlap: TypeAlias = tuple[Selection, tuple[slice, ...]]
"""The wanted indices within a chunk, and their place in the result."""

_LARGEST_SPARSE_READ = 8 << 20
_HELD_BYTES = 64 << 20


def read_index(source: Source, name: str, index: Any) -> Any:
    """Return ``array[index]``, reading little more than the elements asked for."""
    spec = source.index.specs[name]
    items = index if isinstance(index, tuple) else (index,)
    rows = _row_numbers(items[0], spec.shape) if items else None
    basic = items if rows is None else (slice(None), *items[1:])
    if not spec.dtype.size or not all(map(_is_basic, basic)):
        return read_tensors(source, [name])[name][index]
    selection, finish = _split_index(basic, spec.shape)
    if rows is None:
        if tuple(map(len, selection)) == spec.shape:
            return read_tensors(source, [name])[name][finish]
        return _gather(source, [_Wanted(name, selection[:1], selection[1:])])[0][finish]
    unique, order = np.unique(rows, return_inverse=True)
    (gathered,) = _gather(source, [_Wanted(name, _consecutive(unique), selection[1:])])
    return gathered[(order.reshape(rows.shape), *finish[1:])]


def _consecutive(rows: Array) -> list[range]:
    """Join ascending rows into ranges."""
    if not len(rows):
        return []
    breaks = np.diff(rows) > 1
    firsts, lasts = rows[np.append(True, breaks)], rows[np.append(breaks, True)]
    return list(map(range, firsts.tolist(), (lasts + 1).tolist()))


def _is_basic(item: Any) -> bool:
    is_integer = isinstance(item, int | np.integer) and not isinstance(item, bool)
    return is_integer or item is None or item is Ellipsis or isinstance(item, slice)


def _row_numbers(item: Any, shape: Shape) -> Array | None:
    """Return the rows that a list of integers, or a mask, picks from the first axis."""
    if not shape or not isinstance(item, list | np.ndarray):
        return None
    rows = np.asarray(item)
    if rows.dtype == bool and rows.shape == shape[:1]:
        return np.flatnonzero(rows)
    if rows.dtype.kind not in "iu" or not rows.ndim:
        return None
    for row in (rows.min(), rows.max()) if rows.size else ():
        _position(int(row), 0, shape[0])
    return rows.astype(np.int64) % max(shape[0], 1)


def _position(item: int, axis: int, size: int) -> int:
    if not -size <= item < size:
        raise IndexError(f"index {item} is out of bounds for axis {axis} with size {size}")
    return item % size


def _split_index(items: tuple[Any, ...], shape: Shape) -> tuple[Selection, tuple[Any, ...]]:
    """Split a basic index into what to read, and the index that finishes the job on that."""
    named = sum(item is not None and item is not Ellipsis for item in items)
    if named > len(shape):
        raise IndexError(f"too many indices: the tensor has {len(shape)} axes, not {named}")
    if sum(item is Ellipsis for item in items) > 1:
        raise IndexError("an index can have only one ellipsis")
    selection = [range(size) for size in shape]
    finish: list[Any] = []
    axis = 0
    for item in items:
        if item is None or item is Ellipsis:
            axis += 0 if item is None else len(shape) - named
            finish.append(item)
            continue
        if isinstance(item, slice):
            wanted = selection[axis][item]
            selection[axis] = wanted[::-1] if wanted.step < 0 else wanted
            finish.append(slice(None, None, -1 if wanted.step < 0 else 1))
        else:
            position = _position(operator.index(item), axis, shape[axis])
            selection[axis] = range(position, position + 1)
            finish.append(0)
        axis += 1
    return tuple(selection), tuple(finish)


class _Read(NamedTuple):
    """Bytes from the first wanted element to the last, and where those elements go."""

    file: str
    offset: int
    size: int
    strides: Shape
    target: Array
    is_in_place: bool
    chunk: Chunk


class _Wanted(NamedTuple):
    """Ascending ranges of a tensor's first axis, with the same selection of the other axes."""

    name: str
    rows: Sequence[range]
    others: Selection
    only: Chunk | None = None
    """The one chunk that holds all of that, where it is known."""


def read_boxes(source: Source, boxes: Sequence[tuple[str, Box]]) -> list[Array]:
    """Read boxes of numeric tensors, planned together."""
    index, specs = source.index, source.index.specs
    is_whole = [box.shape == specs[name].shape for name, box in boxes]
    names = list(dict.fromkeys(name for name, _ in compress(boxes, is_whole)))
    wanted = []
    for (name, box), whole in zip(boxes, is_whole, strict=True):
        if not whole:
            rows, *others = map(range, box.start, box.stop)
            only = index.chunk_at(name, box) if isinstance(index, HasSliceLookup) else None
            wanted.append(_Wanted(name, [rows], tuple(others), only))
    reads: list[Callable[[], Any]] = [
        partial(read_tensors, source, names) if names else dict,
        partial(_gather, source, wanted) if wanted else list,
    ]
    wholes, parts = map_all(operator.call, reads, 2 if names and wanted else 1)
    parts.reverse()
    return [
        wholes[name] if whole else parts.pop()
        for (name, _), whole in zip(boxes, is_whole, strict=True)
    ]


def _gather(source: Source, wanted: Sequence[_Wanted]) -> list[Array]:
    with source.allocating():
        touched = [(n, *pair) for n, each in enumerate(wanted) for pair in _touched(source, each)]
        # Two boxes may touch one chunk, whose bytes must count only once.
        distinct = {(chunk.name, chunk.box): chunk for _, chunk, _ in touched}
        exact = dict(zip(distinct, validate(source, list(distinct.values())), strict=True))
        results = [
            new_array(source.index.specs[name].dtype, (sum(map(len, rows)), *map(len, others)))
            for name, rows, others, _ in wanted
        ]
        whole: list[Chunk] = []
        targets, sparse = {}, []
        for number, listed, found in touched:
            chunk, result = exact[listed.name, listed.box], results[number]
            local, place = found[0]
            if tuple(map(len, local)) == chunk.shape:
                targets[len(whole)] = result[place]
                whole.append(chunk)
            elif chunk.codec:
                (decoded,) = read_chunks(source, [chunk], {})
                assert decoded is not None
                for local, place in found:
                    result[place] = decoded[tuple(slice(r.start, r.stop, r.step) for r in local)]
            else:
                sparse += [(chunk, local, result[place]) for local, place in found]
        if whole:
            read_chunks(source, whole, targets)
        reads = (read for each in sparse for read in _reads_of(*each, source.hints.max_gap))
        for batch in batches(reads, lambda r: 512 + r.size * (not r.is_in_place), _HELD_BYTES):
            _carry_out(source, batch)
    return results


def _touched(source: Source, wanted: _Wanted) -> Iterator[tuple[Chunk, list[_Overlap]]]:
    rows = [each for each in wanted.rows if each]
    tops = [0, *accumulate(map(len, rows))]
    for chunk in [wanted.only] if wanted.only else readable_chunks(source, wanted.name):
        box = chunk.region
        low = bisect_left(rows, box.start[0], key=itemgetter(-1))
        high = bisect_left(rows, box.stop[0], key=itemgetter(0))
        found = (_overlap((rows[n], *wanted.others), box, tops[n]) for n in range(low, high))
        if overlaps := list(filter(None, found)):
            yield chunk, overlaps


def _overlap(selection: Selection, box: Box, top: int) -> _Overlap | None:
    local, place = [], []
    for wanted, low, high in zip(selection, box.start, box.stop, strict=True):
        before = len(range(wanted.start, min(low, wanted.stop), wanted.step))
        inside = wanted[before : len(range(wanted.start, min(high, wanted.stop), wanted.step))]
        if not inside:
            return None
        step = inside.step if len(inside) > 1 else 1
        local.append(range(inside[0] - low, inside[-1] - low + 1, step))
        place.append(slice(top + before, top + before + len(inside)))
        top = 0
    return tuple(local), tuple(place)


def _reads_of(chunk: Chunk, local: Selection, target: Array, max_gap: int) -> Iterator[_Read]:
    shape, axes = chunk.shape, range(len(local))
    stored = chunk.strides or [target.itemsize * math.prod(shape[axis + 1 :]) for axis in axes]
    first = chunk.offset + sum(local[axis].start * stored[axis] for axis in axes)
    # Go through the axes in the order of the file, whatever the array's is.
    order = sorted(axes, key=lambda axis: -stored[axis])
    strides = tuple(local[axis].step * stored[axis] for axis in order)
    return _split_at_gaps(chunk, first, strides, target.transpose(order), max_gap)


def _split_at_gaps(
    chunk: Chunk, offset: int, strides: Shape, target: Array, max_gap: int
) -> Iterator[_Read]:
    size, widest_gap, is_dense = target.itemsize, 0, True
    for count, stride in zip(target.shape[::-1], strides[::-1], strict=True):
        if count > 1:
            widest_gap, is_dense = max(widest_gap, stride - size), is_dense and stride == size
            size += (count - 1) * stride
    is_in_place = is_dense and target.flags.c_contiguous
    if is_in_place or (widest_gap <= max_gap and size <= _LARGEST_SPARSE_READ):
        yield _Read(chunk.file, offset, size, strides, target, is_in_place, chunk)
        return
    axis = next(axis for axis, count in enumerate(target.shape) if count > 1)
    step = 1 if widest_gap > max_gap else max(1, _LARGEST_SPARSE_READ // strides[axis] - 1)
    step = min(step, target.shape[axis] - 1)  # Axes may overlap, and still each call must get less.
    for low in range(0, target.shape[axis], step):
        piece = target[(slice(None),) * axis + (slice(low, low + step),)]
        yield from _split_at_gaps(chunk, offset + low * strides[axis], strides, piece, max_gap)


def _carry_out(source: Source, reads: list[_Read]) -> None:
    units, is_checked = units_for((read.chunk, read.offset, read.size) for read in reads)
    for read in (each for each in reads if source.has_failed(each.chunk)):
        if not units_for([(read.chunk, read.offset, read.size)])[1]:
            raise source.damage(read.chunk, Altered(CHECKSUM_FAILS))
    checker = Checker(source, units)
    into = {n: byte_view(read.target) for n, read in enumerate(reads) if read.is_in_place}
    buffers = checker.fetch(reads, into, is_checked=is_checked, with_margins=True).buffers
    for unit in checker.failures():
        raise source.mismatch(units[unit], Altered(CHECKSUM_FAILS))
    for read, buffer in zip(reads, buffers, strict=True):
        target = read.target
        if not read.is_in_place:
            target[...] = np.ndarray(target.shape, target.dtype, buffer, strides=read.strides)
        if read.chunk.is_big_endian:
            swap_bytes(swapped := target.copy())
            target[...] = swapped
