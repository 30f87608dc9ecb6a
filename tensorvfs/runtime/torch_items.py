"""Reads whole chunks of a distributed checkpoint from afar, in few requests.

Each chunk is saved as a zip archive, its item. The engine reads an item's ends to learn where the
values lie, and then reads those in place. That is best for large items. For the many small ones it
takes two requests each, so here neighbours come whole in one request, and their values are copied
out. Any that is unusual or unsound is left to the engine, which says why.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from tensorvfs.base.buffers import allocate
from tensorvfs.base.crc32c import CRCS
from tensorvfs.base.threads import run_all
from tensorvfs.checkpoint.engine.chunk_reader import read_chunks
from tensorvfs.checkpoint.engine.source import Source
from tensorvfs.checkpoint.engine.validating import validate
from tensorvfs.checkpoint.formats.dcp import items
from tensorvfs.checkpoint.model.arrays import Array, new_array
from tensorvfs.checkpoint.model.chunks import Chunk
from tensorvfs.files.ranges.fetcher import Fetch
from tensorvfs.files.ranges.planner import Span
from tensorvfs.filesystem_api.splitting import reads_are_cheap

_SCRATCH_BYTES = 96 << 20


def comes_with_neighbours(source: Source, chunk: Chunk) -> bool:
    """Tell whether a chunk, if it is wanted whole, is fetched with its item around it."""
    is_item = isinstance(chunk.codec, items.TensorItem) and not chunk.codec.item.transforms
    is_small = chunk.nbytes < chunk.size <= min(source.hints.piece_size, _SCRATCH_BYTES)
    return is_item and is_small and not reads_are_cheap(source.hints)


def located(source: Source, chunks: Sequence[Chunk]) -> list[Chunk]:
    """Validate chunks and make them exact, though some may be wanted twice."""
    unique = list(dict.fromkeys(chunks))
    exact = dict(zip(unique, validate(source, unique), strict=True))
    return [exact[chunk] for chunk in chunks]


class WholeChunks:
    """Reads chunks, each into ``targets[position]`` or a new array. Afterwards see ``arrays``."""

    def __init__(
        self, source: Source, chunks: Sequence[Chunk], targets: Mapping[int, Array]
    ) -> None:
        self._source, self._chunks, self._targets = source, chunks, targets
        self._scratch = threading.local()
        self.arrays: dict[int, Array] = {}
        lengths = source.lengths({chunk.file for chunk in chunks})
        small = {
            position
            for position, chunk in enumerate(chunks)
            if comes_with_neighbours(source, chunk)
            and chunk.offset + chunk.size <= (lengths[chunk.file] or 0)
        }
        tasks: list[Callable[[], None]] = [
            partial(self._read_in_place, [n for n in range(len(chunks)) if n not in small]),
            partial(self._confirm, {chunks[position].file for position in small}),
            *(partial(self._read_run, run) for run in self._runs(small)),
        ]
        threads = min(source.hints.parallelism, 1 + _SCRATCH_BYTES // source.hints.piece_size)
        with source.allocating():
            run_all(lambda task: task(), tasks, threads if small else 1)
            self._read_in_place(sorted(small - self.arrays.keys()))
        del self._scratch

    def _read_in_place(self, positions: list[int]) -> None:
        chunks = located(self._source, [self._chunks[each] for each in positions])
        into = {n: self._targets[each] for n, each in enumerate(positions) if each in self._targets}
        for position, array in zip(positions, read_chunks(self._source, chunks, into), strict=True):
            assert array is not None
            self.arrays[position] = array

    def _confirm(self, files: set[str]) -> None:
        """An item holds its own CRC, so only the metadata can tell that it is of this save."""
        if files and self._source.index.listing is not None:
            self._source.confirm()

    def _runs(self, positions: set[int]) -> list[list[int]]:
        """Group items that lie close enough together for one request."""
        chunks, hints = self._chunks, self._source.hints
        runs: list[list[int]] = []
        for position in sorted(positions, key=lambda n: (chunks[n].file, chunks[n].offset)):
            chunk, before = chunks[position], self._span(runs[-1]) if runs else Span("", 0, 0)
            gap = chunk.offset - before.offset - before.size
            fits = before.size + gap + chunk.size <= hints.piece_size
            if chunk.file == before.file and 0 <= gap <= hints.max_gap and fits:
                runs[-1].append(position)
            else:
                runs.append([position])
        return runs

    def _span(self, run: list[int]) -> Span:
        first, last = self._chunks[run[0]], self._chunks[run[-1]]
        return Span(first.file, first.offset, last.offset + last.size - first.offset)

    def _read_run(self, run: list[int]) -> None:
        span = self._span(run)
        if not hasattr(self._scratch, "buffer"):
            self._scratch.buffer = allocate(self._source.hints.piece_size)
        Fetch(self._source.files, [span], {0: (content := self._scratch.buffer[: span.size])})
        for position in run:
            chunk = self._chunks[position]
            item = content[chunk.offset - span.offset :][: chunk.size]
            exact = items.narrowed(chunk, item, item)
            values = content[exact.offset - span.offset :][: exact.size]
            is_plain = not (exact.codec or exact.strides or exact.is_big_endian or exact.checksums)
            if is_plain and (exact.crc is None or exact.crc == CRCS["crc32"].of(values, 0)):
                array = self._targets.get(position)
                array = new_array(chunk.spec.dtype, chunk.shape) if array is None else array
                array[...] = np.ndarray(chunk.shape, array.dtype, values)
                self.arrays[position] = array
