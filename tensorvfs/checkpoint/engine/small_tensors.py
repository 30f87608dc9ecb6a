"""Reads many small tensors in bulk, where the bookkeeping for each would cost more than its bytes.

Only plain, sound tensors come this way. The rest, and all faults, are left to the engine.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import compress, pairwise
from operator import attrgetter, eq

import numpy as np

from tensorvfs.base.buffers import SMALLEST_ALIGNED
from tensorvfs.base.crc32c import CRCS
from tensorvfs.base.threads import run_all
from tensorvfs.checkpoint.engine.source import Source
from tensorvfs.checkpoint.model.arrays import Array
from tensorvfs.checkpoint.model.chunks import HasExtents, Spec
from tensorvfs.files.ranges.planner import Span
from tensorvfs.filesystem_api.splitting import reads_are_cheap

WORTH_A_TABLE = 128
_LARGEST_CHEAP_READ = 1 << 20
_LARGEST_REQUEST = 4 << 20
_MAX_RANK = 32
_SHAPE, _NUMPY_TYPE = attrgetter("shape"), attrgetter("dtype.dtype")
_ARRAY: Callable[..., Array] = np.ndarray


def read_small(source: Source, names: Sequence[str]) -> dict[str, Array]:
    """Return those of the tensors that can be read in bulk, checksummed."""
    index = source.index
    if len(names) < WORTH_A_TABLE or not isinstance(index, HasExtents):
        return {}
    if not (index.crc and (extents := index.extents())):
        return {}
    rows = np.frombuffer(extents, np.int64).reshape(-1, 4)[_places(source, names)]
    specs = list(map(index.specs.__getitem__, names))
    order = _plain(source, specs, rows)
    rows, chosen = rows[order], order.tolist()
    crc_of = CRCS[index.crc].of
    arrays: dict[str, Array] = {}

    def read(run: slice) -> None:
        files, offsets, sizes, crcs = rows[run].T
        starts, stops = offsets - offsets[0], offsets - offsets[0] + sizes
        content = bytearray(int(stops[-1]))
        span = Span(index.files[files[0]], int(offsets[0]), len(content))
        source.fetch([span], {0: memoryview(content)})
        # Maps, since a loop in Python would cost as much again for each tensor.
        pieces = list(map(content.__getitem__, map(slice, starts.tolist(), stops.tolist())))
        own = list(map(specs.__getitem__, chosen[run]))
        made = map(_ARRAY, map(_SHAPE, own), map(_NUMPY_TYPE, own), pieces)
        is_sound = map(eq, map(crc_of, pieces), crcs.tolist())
        named = zip(map(names.__getitem__, chosen[run]), made, strict=True)
        arrays.update(list(compress(named, is_sound)))

    # Where reads are cheap the work is all under the GIL, and threads would only contend for it.
    threads = 1 if reads_are_cheap(source.hints) else source.hints.parallelism
    run_all(read, _runs(source, rows), threads)
    return arrays


def _places(source: Source, names: Sequence[str]) -> Array:
    listed = source.index.specs
    if len(names) == len(listed) and all(map(eq, names, listed)):
        return np.arange(len(names))
    return np.fromiter(map(source.places.__getitem__, names), np.intp, len(names))


def _plain(source: Source, specs: list[Spec], rows: Array) -> Array:
    """Return the rows that are small, fit their specs and their files, in the files' order."""
    files, offsets, sizes, _ = rows.T
    # Few specs are distinct, and they are far quicker to tell apart by identity than to hash.
    identities = np.fromiter(map(id, specs), np.uintp, len(specs))
    _, firsts, kinds = np.unique(identities, return_index=True, return_inverse=True)
    is_plain = sizes == np.array([_small_size(specs[first]) for first in firsts.tolist()])[kinds]
    is_plain &= (sizes > 0) & (offsets >= 0) & (files >= 0) & (files < len(source.data_files))
    order = np.flatnonzero(is_plain)
    if len(order) < WORTH_A_TABLE:
        return order[:0]
    order = order[np.lexsort((offsets[order], files[order]))]
    files, offsets, sizes, _ = rows[order].T
    places, which = np.unique(files, return_inverse=True)
    lengths = source.lengths(source.index.files[place] for place in places)
    ends = np.array([length or 0 for length in lengths.values()])[which]
    overlaps = (files[1:] == files[:-1]) & (offsets[1:] - sizes[:-1] < offsets[:-1])
    return order[:0] if overlaps.any() else order[offsets <= ends - sizes]


def _small_size(spec: Spec) -> int:
    size = spec.dtype.size * math.prod(spec.shape)
    return size if size < SMALLEST_ALIGNED and len(spec.shape) <= _MAX_RANK else 0


def _runs(source: Source, rows: Array) -> Iterator[slice]:
    """Group neighbours into reads."""
    files, offsets, sizes, _ = rows.T
    largest = _LARGEST_CHEAP_READ if reads_are_cheap(source.hints) else _LARGEST_REQUEST
    pieces = offsets // min(source.hints.piece_size, largest)
    is_far = offsets[1:] - offsets[:-1] - sizes[:-1] > source.hints.max_gap
    breaks = np.flatnonzero(is_far | (files[1:] != files[:-1]) | (pieces[1:] != pieces[:-1])) + 1
    return (slice(a, b) for a, b in pairwise([0, *breaks.tolist(), len(rows)]) if a < b)
