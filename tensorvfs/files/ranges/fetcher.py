"""Carries out a plan: fills buffers in place, and checksums each piece while it is in cache."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence

from tensorvfs.base.buffers import SMALLEST_ALIGNED, allocate, allocate_together, prefault_tail
from tensorvfs.base.crc32c import Crc
from tensorvfs.base.threads import run_all
from tensorvfs.errors import DataLossError
from tensorvfs.files.ranges.open_files import OpenFile, OpenFiles
from tensorvfs.files.ranges.planner import MergedRead, Range, SplitRead, plan_reads
from tensorvfs.filesystem_api.splitting import reads_are_cheap

DISCARD = memoryview(b"")
"""As a destination: only the checksum is wanted."""
_SCRATCH_BYTES = 96 << 20
_IN_PLACE_STEP = 2 << 20
"""A huge page. It is still in the shared cache for its CRC, and costs Python fewer calls."""
_WORTH_THREADS = 256 << 10


def _no_crc(data: memoryview, so_far: int = 0) -> int:
    return 0


class Fetch:
    """Reads ranges in parallel. Afterwards, ``buffers`` and ``crcs`` have an item for each.

    A range gets a new buffer unless ``into`` gives one for its position. ``before_read`` sees
    each file before it is read. Without a ``crc``, every one of ``crcs`` is 0.
    """

    def __init__(
        self,
        files: OpenFiles,
        ranges: Sequence[Range],
        into: Mapping[int, memoryview] | None = None,
        crc: Crc | None = None,
        before_read: Callable[[OpenFile], None] | None = None,
    ) -> None:
        self._files, self._ranges = files, ranges
        self._hints = hints = files.folder.filesystem.read_hints
        self._crc_of = crc.of if crc else _no_crc
        self._into = dict(into or {})
        self._before_read = before_read
        self._scratch = threading.local()
        self._split_crcs: list[tuple[int, int, int, int]] = []
        self.buffers: list[memoryview | bytearray] = [bytearray()] * len(ranges)
        self.crcs = [0] * len(ranges)

        reads = plan_reads(ranges, hints)
        homeless = {read.member for read in reads if isinstance(read, SplitRead)} - {*self._into}
        if members := sorted(homeless):
            made = allocate_together([ranges[member].size for member in members])
            self._into.update(zip(members, made, strict=True))
        if len(reads) == 1:
            self._read(reads[0])
        else:
            run_all(self._read, reads, self._threads_for(reads))
        for member, buffer in self._into.items():
            self.buffers[member] = buffer
        if crc:
            for member, _, size, value in sorted(self._split_crcs):
                self.crcs[member] = crc.combine(self.crcs[member], value, size)
        del self._scratch

    def _threads_for(self, reads: list[MergedRead | SplitRead]) -> int:
        hints = self._hints
        if any(buffer is DISCARD for buffer in self._into.values()):
            piece = min(hints.piece_size, max((read.size for read in reads), default=1))
            return min(hints.parallelism, max(2, _SCRATCH_BYTES // piece))
        # The gap worth skipping is also what starting a read costs, in bytes.
        cost = sum(read.size + hints.max_gap for read in reads)
        return hints.parallelism if cost >= _WORTH_THREADS else 1

    def _read(self, read: MergedRead | SplitRead) -> None:
        with self._files.use(read.file) as opened:
            if self._before_read:
                self._before_read(opened)
            if isinstance(read, SplitRead):
                self._read_split(opened, read)
            else:
                self._read_merged(opened, read)

    def _read_split(self, opened: OpenFile, read: SplitRead) -> None:
        buffer, crc = self._into[read.member], 0
        origin = self._ranges[read.member].offset
        step = self._hints.piece_size
        if buffer is not DISCARD:
            step = max(step, _IN_PLACE_STEP) if reads_are_cheap(self._hints) else step
            prefault_tail(buffer, read.offset - origin, read.offset - origin + read.size)
        for offset in range(read.offset, read.offset + read.size, step):
            size = min(step, read.offset + read.size - offset)
            start = offset - origin
            piece = self._borrow(size) if buffer is DISCARD else buffer[start : start + size]
            self._fill(opened, read.file, offset, piece)
            crc = self._crc_of(piece, crc)
        self._split_crcs.append((read.member, read.offset, read.size, crc))

    def _read_merged(self, opened: OpenFile, merged: MergedRead) -> None:
        content = self._borrow(merged.size)
        self._fill(opened, merged.file, merged.offset, content)
        ranges, into, buffers, crcs = self._ranges, self._into, self.buffers, self.crcs
        crc_of, origin = self._crc_of, merged.offset
        for member in merged.members:
            wanted = ranges[member]
            start, size = wanted.offset - origin, wanted.size
            piece = content[start : start + size]
            crcs[member] = crc_of(piece)
            if member in into:
                if into[member] is not DISCARD:
                    into[member][:] = piece
            elif size < SMALLEST_ALIGNED:
                buffers[member] = bytearray(piece)
            else:
                buffers[member] = allocate(size)
                buffers[member][:] = piece

    def _borrow(self, size: int) -> memoryview:
        if len(getattr(self._scratch, "buffer", b"")) < size:
            self._scratch.buffer = allocate(size)
        buffer: memoryview = self._scratch.buffer
        return buffer[:size]

    def _fill(self, opened: OpenFile, name: str, offset: int, buffer: memoryview) -> None:
        count = opened.file.read_into(offset, buffer)
        if count < len(buffer):
            raise DataLossError(
                f"the file ends at offset {offset + count}, though it had "
                f"{opened.statistics.length} bytes when it was opened",
                operation="read",
                uri=self._files.locate(name).uri,
            )
