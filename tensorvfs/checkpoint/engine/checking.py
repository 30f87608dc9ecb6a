"""Verifies checksums whose bytes are not those of one read: blocks of it, or a unit around it."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import pairwise
from operator import attrgetter
from typing import TypeAlias

from tensorvfs.base.buffers import allocate
from tensorvfs.base.crc32c import CRCS
from tensorvfs.checkpoint.engine.source import Source
from tensorvfs.checkpoint.model.block_checksums import BLOCK_SIZE, BlockChecksums
from tensorvfs.checkpoint.model.chunks import Checksum, Chunk
from tensorvfs.files.ranges.fetcher import DISCARD, Fetch
from tensorvfs.files.ranges.planner import Range, Span

Unit: TypeAlias = tuple[str, Checksum]
"""A checksum, and its file."""

_ALWAYS_READ = 1 << 20
_READ_ONCE = 16 << 20
"""How much of a unit, beyond what was wanted, is worth reading to check it: each time, and once."""


class Checker:
    """Fetches ranges, and keeps their CRCs, from which those of the units are combined."""

    def __init__(self, source: Source, units: Iterable[Unit]) -> None:
        self._source, self._units = source, set(units)
        self._borders = sorted(
            {
                (file, at)
                for file, (offset, size, _) in self._units
                for at in (offset, offset + size)
            }
        )
        self._crcs: dict[Span, int] = {}

    def fetch(
        self,
        ranges: Sequence[Range],
        into: Mapping[int, memoryview],
        *,
        is_checked: bool,
        with_margins: bool = False,
    ) -> Fetch:
        """As ``Source.fetch``. A range is read in pieces where the border of a unit crosses it.

        ``with_margins`` reads the rest of the units in the same requests.
        """
        if not self._units:
            return self._source.fetch(ranges, into, is_checked=is_checked)
        spans = [Span(each.file, each.offset, each.size) for each in ranges]
        targets, cut = dict(into), []
        for position, (file, offset, size) in enumerate(spans[:]):
            low, high = (
                bisect_left(self._borders, (file, at)) for at in (offset + 1, offset + size)
            )
            if low < high:
                spans[position] = Span(file, offset, 0)
                buffer = targets[position] = into[position] if position in into else allocate(size)
                first = len(spans)
                edges = [0, *(at - offset for _, at in self._borders[low:high]), size]
                for start, stop in pairwise(edges):
                    targets[len(spans)] = buffer if buffer is DISCARD else buffer[start:stop]
                    spans.append(Span(file, offset + start, stop - start))
                cut.append((position, spans[first:]))
        if with_margins:
            known = sorted(span for span in spans if span.size)
            margins = {span for unit in self._units for span in _tiling(unit, known)} - set(known)
            targets |= dict.fromkeys(range(len(spans), len(spans) + len(margins)), DISCARD)
            spans += margins
        fetched = self._source.fetch(spans, targets, is_checked=is_checked)
        self._crcs.update(zip(spans, fetched.crcs, strict=True))
        for position, pieces in cut:
            fetched.crcs[position] = self._combined(pieces)
        del fetched.buffers[len(ranges) :], fetched.crcs[len(ranges) :]
        return fetched

    def failures(self, *, is_thorough: bool = False) -> set[Unit]:
        """Return the units that fail, after reading whatever of them the ranges left out.

        Where the index defers checks, a large unit around the ranges is checked only once, and
        unless ``is_thorough`` only when half of it has been read. One tensor must not cost the
        whole archive that holds it.
        """
        known = sorted(span for span in self._crcs if span.size)
        tilings = {unit: _tiling(unit, known) for unit in self._units}
        deferrable = tilings if self._source.index.defers_checks else {}
        large = {unit for unit, spans in deferrable.items() if self._unread(spans) > _ALWAYS_READ}
        with self._source.finishing if large else nullcontext():
            for unit in large:
                if spans := self._if_due(unit, tilings.pop(unit), is_thorough):
                    tilings[unit] = spans
            failed = self._failing(tilings)
            self._source.partly_read.update(dict.fromkeys(tilings.keys() & large - failed))
        # No checksum vouches for the bytes of the others.
        for file in {file for file, _ in large - tilings.keys()} & self._source.indexed.keys():
            self._source.files.require_unwritten(file)
        return failed

    def _failing(self, tilings: Mapping[Unit, list[Span]]) -> set[Unit]:
        if gaps := list({span for each in tilings.values() for span in each} - self._crcs.keys()):
            fetched = self._source.fetch(gaps, dict.fromkeys(range(len(gaps)), DISCARD))
            self._crcs.update(zip(gaps, fetched.crcs, strict=True))
        return {unit for unit, spans in tilings.items() if self._combined(spans) != unit[1].crc}

    def _if_due(self, unit: Unit, spans: list[Span], is_thorough: bool) -> list[Span] | None:
        """Cover a large unit with the help of earlier reads, if it is to be checked now."""
        pieces = self._source.partly_read.setdefault(unit, {})
        if pieces is None:
            return None
        pieces.update({span: self._crcs[span] for span in spans if span in self._crcs})
        self._crcs = pieces | self._crcs
        spans = _tiling(unit, sorted(pieces.copy()))
        is_due = is_thorough or self._unread(spans) <= max(_READ_ONCE, unit[1].size // 2)
        return spans if is_due else None

    def _unread(self, spans: Iterable[Span]) -> int:
        return sum(span.size for span in spans if span not in self._crcs)

    def _combined(self, spans: Iterable[Span]) -> int:
        kind, crc = CRCS[self._source.index.crc or "crc32c"], 0
        for span in spans:
            crc = kind.combine(crc, self._crcs[span], span.size)
        return crc


def _tiling(unit: Unit, known: Sequence[Span]) -> list[Span]:
    """Cover a unit exactly: with known spans where they fit, and new ones between them."""
    file, (position, size, _) = unit
    stop, spans = position + size, []
    for span in known[bisect_left(known, (file, position)) : bisect_left(known, (file, stop))]:
        if position <= span.offset <= stop - span.size:
            spans += [Span(file, position, span.offset - position), span]
            position = span.offset + span.size
    return [span for span in (*spans, Span(file, position, stop - position)) if span.size]


def units_for(parts: Iterable[tuple[Chunk, int, int]]) -> tuple[dict[Unit, Chunk], bool]:
    """Return the units to check for each ``(chunk, offset, size)``, and whether they cover all."""
    units: dict[Unit, Chunk] = {}
    runs: dict[tuple[Chunk, BlockChecksums], list[range]] = {}
    covers_all = True
    for chunk, offset, size in parts:
        if isinstance(blocks := chunk.checksums, BlockChecksums):
            runs.setdefault((chunk, blocks), []).append(blocks.touched_by(offset, size))
            continue
        stop, covered = offset + size, 0
        for block in _touched(chunk, offset, stop):
            shared = min(stop, block.offset + block.size) - max(offset, block.offset)
            if block.size - shared <= BLOCK_SIZE:  # One row must not cost a whole zip member.
                units[chunk.file, block] = chunk
                covered += shared
        covers_all &= covered == size
    for (chunk, blocks), touched in runs.items():
        units |= {(chunk.file, blocks.joined(run)): chunk for run in _merged(touched)}
    return units, covers_all


def _touched(chunk: Chunk, start: int, stop: int) -> Iterable[Checksum]:
    if not (blocks := chunk.checksums):
        return [] if chunk.crc is None else [Checksum(chunk.offset, chunk.size, chunk.crc)]
    first = bisect_right(blocks, start, key=lambda block: block.offset + block.size)
    return blocks[first : bisect_left(blocks, stop, key=attrgetter("offset"))]


def _merged(runs: list[range]) -> Iterator[range]:
    """Join the runs that share a block."""
    current, *others = sorted(runs, key=attrgetter("start"))
    for run in others:
        if run.start < current.stop:
            current = range(current.start, max(current.stop, run.stop))
        else:
            yield current
            current = run
    yield current
