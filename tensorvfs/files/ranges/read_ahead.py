"""The read-ahead under ``tensorvfs.open``, fsspec and TensorFlow.

It serves three kinds of reader, and tells them apart by what they have read so far:

- One that moves forward, in one place or several, as with records, ``torch.load`` or a zip. Each
  such run gets a window that grows with its length.
- One that reads most of a file out of order, as TensorFlow's ``get_tensor``, PyTorch's distributed
  checkpoints and h5py do. It gets what it has not read yet, nearest first.
- One that picks a few ranges, as for a header or two columns of Parquet. It gets just those.

A seek discards nothing. Guessing stops while too much of what was fetched has gone unused.
"""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from tensorvfs.base.buffers import allocate
from tensorvfs.base.forks import PerProcess
from tensorvfs.base.threads import map_all
from tensorvfs.files.location import Location
from tensorvfs.files.ranges.extents import Extents
from tensorvfs.files.ranges.window import WINDOW_BYTES, PendingRead, Window
from tensorvfs.filesystem_api import FileStatistics, RandomAccessFile, ReadHints
from tensorvfs.filesystem_api.errors import FailedPreconditionError
from tensorvfs.filesystem_api.splitting import reads_are_cheap

_PROCESS_BYTES = 4 * WINDOW_BYTES
_GROWTH = 4
"""A run's window is this many times its length."""
_BLOCKS_PER_WINDOW = 16
_SKIP_BYTES = 64 << 10
"""A run goes on over a gap this wide, such as padding or a header."""
_RUN_LIFETIME = 16
"""A run is over once this many reads have gone elsewhere."""
_DENSE_SHARE = 1 / 32
"""A reader that has had this much of a file out of order is expected to want the rest."""
_DENSE_BLOCK = 4 << 20
"""Small enough that a read which lands in one that is under way does not wait long."""
_SMALL_READ = 1 << 20
"""Readers fill their own buffers with such reads, use a part, and later ask for the rest again."""
_KEPT_SHARE = 1 / 4
_SCRAP_SHARE = 1 / 8
_MOST_RANGES = 4096

_Part: TypeAlias = tuple[int, int, PendingRead | memoryview | None]
"""A range, and its source: a block that was fetched ahead, bytes that were kept, or the file."""
_holders: weakref.WeakSet[ReadAheadFile] = weakref.WeakSet()
"""The files that hold enough to count against the memory of the process."""


def open_for_streaming(location: Location, *, reads_ahead: bool = True) -> RandomAccessFile:
    """Open a file for a reader with a cursor, with read-ahead where that pays.

    It may be a pipe, which refuses a step back.
    """
    filesystem = location.filesystem
    try:
        file = filesystem.new_random_access_file(location.path)
    except FailedPreconditionError:
        if not (filesystem.guarantees.real_directories and (found := location.stat()).is_special):
            raise
        file = filesystem.open_listed_file(location.path, found)
    return with_read_ahead(file, filesystem.read_hints) if reads_ahead else file


def with_read_ahead(file: RandomAccessFile, hints: ReadHints) -> RandomAccessFile:
    """Put read-ahead in front of an open file, unless its reads are cheap as they are."""
    return file if reads_are_cheap(hints) else ReadAheadFile(file, hints)


@dataclass(eq=False)
class _Run:
    """Reads that follow each other in the file."""

    start: int
    older_blocks: set[int]
    """The offsets of the blocks that were there before it, which it may evict."""
    offset: int
    """Where its latest read starts."""
    end: int
    steps: int = 0
    """How many reads have gone on from its end."""
    latest_read: int = 0
    """Counted over the whole file."""
    quiet_until: int = 0
    """Up to this offset its window needs no attention."""

    @property
    def is_steady(self) -> bool:
        """One ``read`` of a buffered file can make three reads, so it takes more than that."""
        return self.steps > 2


class ReadAheadFile(RandomAccessFile, PerProcess):
    """Turns a reader's requests into few large ones, made in parallel. Closing it closes the file.

    What was not fetched ahead goes straight into the caller's buffer. The end of the file is never
    remembered, so growth is seen.
    """

    def __init__(self, file: RandomAccessFile, hints: ReadHints) -> None:
        self._file = file
        self._hints = hints
        self._statistics: FileStatistics | None = None
        self._window = Window(file)
        self._blocks: Extents[PendingRead] = Extents()
        self._spare: memoryview | None = None
        self._kept: Extents[tuple[int, memoryview]] = Extents()
        self._kept_by_age: OrderedDict[int, None] = OrderedDict()
        self._seen: Extents[bool] = Extents()
        self._runs: list[_Run] = []
        self._current: tuple[_Run, PendingRead, memoryview] | None = None
        """The latest read's run, the block in which it ended, and that block's bytes."""
        self._read_count = self._repeats = 0
        self._fetched_ahead = self._hits = 0
        super().__init__()

    def _renew(self) -> None:
        self._lock = threading.Lock()
        self._readers = 0

    def read_into(self, offset: int, buffer: memoryview) -> int:
        view = memoryview(buffer)
        if offset < 0 or not view.nbytes:
            return self._file.read_into(offset, view)
        view = view.cast("B")
        if self._go_on_in_block(offset, view):
            return len(view)
        length = self._length(is_rewind=not offset)
        known = view[: max(0, length - offset)]
        count = self._read(offset, known, length) if known else 0
        if count == len(known) < len(view) and (
            grown := self._file.read_into(offset + count, view[count:])
        ):
            count += grown
            self._statistics = None
        return count

    def _length(self, *, is_rewind: bool) -> int:
        """A reader that goes back to the start may be polling a file that is rewritten in place."""
        known = self._statistics
        if known and not is_rewind:
            return known.length
        found = self._statistics = self._file.stat()
        if is_rewind and found != known:
            with self._lock:
                self._forget()
        return found.length

    def _go_on_in_block(self, offset: int, buffer: memoryview) -> bool:
        """Serve the commonest read at little cost: the next bytes of the block read last."""
        stop = offset + len(buffer)
        with self._lock:
            if not self._current:
                return False
            run, block, content = self._current
            if offset != run.end or stop > min(run.quiet_until, block.offset + len(content)):
                return False
            buffer[:] = content[offset - block.offset : stop - block.offset]
            run.offset, run.end = offset, stop
            self._seen.cover(offset, stop, True)
            self._hits += len(buffer)
            return True

    def _read(self, offset: int, buffer: memoryview, length: int) -> int:
        stop, reached = offset + len(buffer), offset
        # A compressed file has one reader, and each step back in it starts from the beginning.
        fetches_first = self._hints.parallelism > 1 or len(buffer) < self._hints.max_gap
        with self._lock:
            self._readers += 1
        try:
            with self._lock:
                unseen = list(self._seen.gaps(offset, stop))
                run = self._follow(offset, stop)
                is_due = bool(unseen) and stop > run.quiet_until
                if is_due:
                    self._drop_used_blocks(but=(offset, stop))
                if is_due and fetches_first:
                    self._fetch_around(offset, stop, unseen, length)
                    self._fetch_ahead(run, offset, stop, length)
                parts = list(self._parts(offset, stop))
                self._note_seen(run, stop, unseen, parts)
            reached = self._fill(parts, offset, buffer)
            is_small_miss = len(buffer) <= _SMALL_READ and any(each[2] is None for each in parts)
            with self._lock:
                last = parts[-1][2]
                if isinstance(last, PendingRead) and last.is_ready and last in self._window.reads:
                    self._current = run, last, last.content()
                if offset == run.start or is_small_miss:
                    self._keep(offset, buffer[: min(reached - offset, _SMALL_READ)])
                if len(buffer) > _SMALL_READ:
                    self._drop_used_blocks()
                if is_due and not fetches_first:
                    self._fetch_ahead(run, offset, stop, length)
        finally:
            with self._lock:
                self._readers -= 1
                if reached < stop:  # It failed, or the file has shrunk.
                    self._forget()
        return reached - offset

    # What the reader does

    def _follow(self, offset: int, stop: int) -> _Run:
        """Return the run that a read belongs to."""
        self._read_count += 1
        oldest = self._read_count - _RUN_LIFETIME
        self._runs = [each for each in self._runs if each.latest_read >= oldest]
        for run in self._runs:
            if run.offset <= offset <= run.end + _SKIP_BYTES:
                break
        else:
            run = _Run(offset, {each.offset for each in self._window.reads}, offset, stop)
            self._runs.insert(0, run)
        run.steps += offset >= run.end
        run.latest_read, run.offset, run.end = self._read_count, offset, max(run.end, stop)
        return run

    def _note_seen(
        self, run: _Run, stop: int, unseen: list[tuple[int, int]], parts: list[_Part]
    ) -> None:
        for low, high, source in parts:
            if isinstance(source, PendingRead):
                self._hits += sum(max(0, min(high, b) - max(low, a)) for a, b in unseen)
        self._repeats = 0 if unseen else self._repeats + any(each[2] is None for each in parts)
        is_second_pass = self._repeats > (1 if run.steps else _RUN_LIFETIME)
        if is_second_pass or len(self._seen) > _MOST_RANGES:
            self._seen, self._repeats = Extents(), 0
        self._seen.cover(run.offset, stop, True)

    # Serving a read

    def _parts(self, offset: int, stop: int) -> Iterator[_Part]:
        for start, end, kept in self._kept.split(offset, stop):
            if kept:
                self._kept_by_age.move_to_end(kept[0])
                yield start, end, kept[1][start - kept[0] : end - kept[0]]
                continue
            for low, high, block in self._blocks.split(start, end):
                if block and not block.job.failure:  # An old failure need not be one any more.
                    yield low, high, block
                    continue
                share = max(-(-(high - low) // self._hints.parallelism), _SMALL_READ)
                step = min(share, self._hints.piece_size)
                yield from ((each, min(each + step, high), None) for each in range(low, high, step))

    def _fill(self, parts: list[_Part], offset: int, buffer: memoryview) -> int:
        """Return the offset up to which the buffer is filled."""

        def fill(part: _Part) -> int:
            low, high, source = part
            target = buffer[low - offset : high - offset]
            if source is None:
                count = self._file.read_into(low, target)
            else:
                if isinstance(source, PendingRead):
                    source = source.content()[low - source.offset : high - source.offset]
                target[: (count := len(source))] = source
            return low + count if count < len(target) else offset + len(buffer)

        if len(parts) == 1:
            return fill(parts[0])
        requests = sum(source is None for _, _, source in parts)
        threads = min(len(parts), requests + 1, self._hints.parallelism)
        return min(map_all(fill, parts, threads))

    # Guessing

    def _fetch_around(
        self, offset: int, stop: int, unseen: list[tuple[int, int]], length: int
    ) -> None:
        """Widen a small read that is a near miss, as when a reader follows pointers in a header."""
        if stop - offset <= _SKIP_BYTES and unseen != [(offset, stop)]:
            around = max(0, offset - _SKIP_BYTES), min(stop + _SKIP_BYTES, length)
            for low, high in list(self._missing(*around, self._kept)):
                if low < stop and offset < high and self._make_room(high - low, None):
                    self._start_block(low, high)

    def _fetch_ahead(self, run: _Run, offset: int, stop: int, length: int) -> None:
        hints, behind = self._hints, offset - run.start
        share = self._budget() // (sum(each.is_steady for each in self._runs) or 1)
        window = min(max(_GROWTH * behind, hints.max_gap), share) if behind or not offset else 0
        size = min(max(window // _BLOCKS_PER_WINDOW, hints.max_gap), hints.piece_size)
        # A small read is part of its block, and a large one goes to the caller's buffer.
        start = offset if stop - offset < hints.max_gap else stop
        stretches = [(start, min(start + window, length))]
        unused_limit = max(_GROWTH * behind, 2 * hints.max_gap) + self._hits
        if run.is_steady:
            run.quiet_until = stop + min(behind, size // 4)
        elif hints.parallelism > 1 and self._is_dense(length):
            stretches, size = [(start, length), (0, offset)], min(_DENSE_BLOCK, hints.piece_size)
            unused_limit += self._seen.size
        running = sum(each.job.is_running for each in self._window.reads)
        for low, high in self._unfetched(stretches, size, length):
            is_wanted = (
                run.is_steady and low < stop + behind
            ) or self._fetched_ahead - self._hits < unused_limit
            if not (is_wanted and running < hints.parallelism and self._make_room(high - low, run)):
                break
            self._start_block(low, high)
            running += 1

    def _is_dense(self, length: int) -> bool:
        return self._seen.size >= max(length * _DENSE_SHARE, self._hints.piece_size)

    def _unfetched(
        self, stretches: list[tuple[int, int]], size: int, length: int
    ) -> Iterator[tuple[int, int]]:
        """Yield the blocks that start in these stretches, and that the reader has not had."""
        for position, end in stretches:
            limit = length if end > stretches[0][0] else end
            while (gap := next(self._missing(position, limit, self._seen), None)) and gap[0] < end:
                position = min(gap[0] + size, gap[1])
                yield gap[0], position

    def _missing(self, start: int, stop: int, known: Extents[Any]) -> Iterator[tuple[int, int]]:
        return (each for gap in known.gaps(start, stop) for each in self._blocks.gaps(*gap))

    def _start_block(self, low: int, high: int) -> None:
        spare, self._spare = self._spare, None
        buffer = spare if spare and len(spare) == high - low else allocate(high - low)
        self._blocks.add(low, high, self._window.start(low, buffer))
        self._fetched_ahead += high - low

    # Memory

    def _budget(self) -> int:
        if self._blocks.size + self._kept.size > 2 * _SMALL_READ:
            _holders.add(self)
        else:
            _holders.discard(self)
        return min(WINDOW_BYTES, _PROCESS_BYTES // (len(_holders) or 1))

    def _make_room(self, size: int, run: _Run | None) -> bool:
        room = self._budget() - _SMALL_READ  # For the next bytes to keep.
        while self._blocks and self._blocks.size + self._kept.size + size > room:
            older = run.older_blocks if run and run.is_steady else ()
            if not (block := next((b for b in self._window.reads if b.offset in older), None)):
                return False
            self._drop(block)
        return True

    def _keep(self, offset: int, content: memoryview) -> None:
        for low, high in list(self._kept.gaps(offset, offset + len(content))):
            copy = memoryview(bytes(content[low - offset : high - offset]))
            self._kept.add(low, high, (low, copy))
            self._kept_by_age[low] = None
        budget = self._budget()
        most = max(0, min(budget * _KEPT_SHARE, budget - self._blocks.size))
        while self._kept.size > most or len(self._kept) > _MOST_RANGES:
            self._kept.remove(self._kept_by_age.popitem(last=False)[0])

    def _drop_used_blocks(self, but: tuple[int, int] = (0, 0)) -> None:
        """Drop those that the reader has had, and keep any scraps of them that it has not."""
        for block in list(self._window.reads):
            if block.job.is_running or (block.offset < but[1] and but[0] < block.end):
                continue
            scraps = list(self._seen.gaps(block.offset, block.end))
            if sum(high - low for low, high in scraps) <= len(block.buffer) * _SCRAP_SHARE:
                for low, high in scraps if block.is_ready else ():
                    self._keep(low, block.content()[low - block.offset : high - block.offset])
                self._drop(block)

    def _drop(self, block: PendingRead) -> None:
        self._blocks.remove(block.offset)
        self._current = None
        spare = self._window.drop(block)
        if self._readers == 1:  # Another might still be copying from it.
            self._spare = spare or self._spare

    def _forget(self) -> None:
        self._window.clear()
        self._blocks, self._kept, self._seen = Extents(), Extents(), Extents()
        self._kept_by_age.clear()
        self._runs, self._spare, self._current = [], None, None
        _holders.discard(self)

    def stat(self) -> FileStatistics:
        return self._file.stat()

    def close(self) -> None:
        self._forget()
        self._window.close()
        self._file.close()
