"""One file as runs of checked records, and the damage between them."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from tensorvfs.base import native
from tensorvfs.base.buffers import allocate
from tensorvfs.base.crc32c import crc32c, mask
from tensorvfs.base.threads import Job
from tensorvfs.files import signatures
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.records.compression import Content
from tensorvfs.records.framing import FOOTER, HEADER, OVERHEAD, find_header, length_checksum

_WINDOW_BYTES = 4 << 20
_TELLING_BYTES = 512
_REST_IS_LOST = " (a compressed file cannot be read past that)"
_LARGE_RECORD = 16 << 10
"""From this size on a record costs more than its bookkeeping, so it is checked where it lies."""


@dataclass(frozen=True)
class RecordFault:
    """A fault. Records count from 0, and offsets are in the uncompressed bytes."""

    record: int
    offset: int
    problem: str

    def __str__(self) -> str:
        return f"record {self.record} at offset {self.offset}: {self.problem}"


class TooLong(RecordFault):
    """A record that may be sound, but is longer than the reader allows."""


class OtherKind(RecordFault):
    """The file starts as another kind of file does, and may be a sound one of those."""

    def __str__(self) -> str:
        return self.problem


@dataclass
class Run:
    """Records that follow each other in a file, and what their data is to be checked against."""

    first_record: int
    offset: int
    records: list[Bytes]
    stored_checksums: np.ndarray[Any, Any] | None
    """None if the records were checked as they were split."""
    is_worth_a_thread: bool

    def find_faults(self) -> list[int]:
        if self.stored_checksums is None:
            return []
        computed: Any = np.fromiter(map(crc32c, self.records), np.uint32, len(self.records))
        return list(map(int, np.flatnonzero(mask(computed) != self.stored_checksums)))


def scan(
    content: Content, max_record_size: int
) -> Generator[Sequence[Bytes] | RecordFault, None, None]:
    """Yield all that a file holds, in order. A view is valid until the next item is asked for."""
    with closing(_check_runs(content, max_record_size)) as items:
        for item in items:
            if not (content.compression and isinstance(item, RecordFault)):
                yield item
                continue
            # A damaged stream can replay earlier records, checksums and all, so this is the end.
            is_last = item.problem == content.problem or isinstance(item, OtherKind)
            yield item if is_last else replace(item, problem=item.problem + _REST_IS_LOST)
            return


def _check_runs(
    content: Content, max_record_size: int
) -> Generator[Sequence[Bytes] | RecordFault, None, None]:
    waiting = None  # One run is held back, so that its check overlaps the next read.
    for item in _Splitter(content, max_record_size).split():
        checking = _start_check(item) if isinstance(item, Run) else None
        if waiting:
            yield from waiting()
        waiting = checking
        if isinstance(item, RecordFault):
            yield item
    if waiting:
        yield from waiting()


def _start_check(run: Run) -> Callable[[], Iterator[Sequence[Bytes] | RecordFault]]:
    faults = Job(run.find_faults).result if run.is_worth_a_thread else run.find_faults
    return lambda: _sort_out(run, faults())


def _sort_out(run: Run, faults: list[int]) -> Iterator[Sequence[Bytes] | RecordFault]:
    start, offset = 0, run.offset
    for number in faults:
        if good := run.records[start:number]:
            yield good
        offset += sum(map(len, good)) + OVERHEAD * len(good)
        yield RecordFault(run.first_record + number, offset, "its data fails the checksum")
        start, offset = number + 1, offset + len(run.records[number]) + OVERHEAD
    if rest := run.records[start:]:
        yield rest


class _Splitter:
    """Follows the lengths through a window of the file. Every window gives at least one run."""

    def __init__(self, content: Content, max_record_size: int) -> None:
        self._content = content
        self._limit = max_record_size
        self._buffers = [memoryview(b""), memoryview(b"")]
        self._window = memoryview(b"")
        """The bytes that have been read and not split yet."""
        self._record = self._offset = 0
        self._had_damage = False
        self._is_lost = False
        """A length was wrong, and the next record has not been found yet."""

    def split(self) -> Iterator[Run | RecordFault]:
        while self._read_more():
            while True:
                if self._is_lost:
                    self._find_next_record()
                if sound := self._take_sound_run():
                    yield sound
                yield self._take_run()
                if self._is_lost or not (damage := self._fault_in_header()):
                    break
                yield damage
                self._is_lost = True
                self._advance(1, 1)
        if self._content.problem:
            yield self._damage(self._content.problem)
        elif self._window and not self._is_lost:
            yield self._damage(f"the file is cut off {len(self._window):,} bytes into it")

    def _read_more(self) -> bool:
        kept = len(self._window)
        size = _WINDOW_BYTES
        if kept >= HEADER.size:
            # A long record gets its room only as its bytes prove to exist.
            frame = HEADER.unpack_from(self._window)[0] + OVERHEAD
            size = max(size, min(frame + HEADER.size, 16 * kept))
        self._buffers.reverse()  # The run that is held back lies in the other one.
        if len(self._buffers[0]) < size:
            self._buffers[0] = allocate(size)
        buffer = self._buffers[0]
        buffer[:kept] = self._window
        count = self._content.fill(buffer[kept:size])
        self._window = buffer[: kept + count]
        return count > 0

    def _take_sound_run(self) -> Run | None:
        """Split and check small records in one go, as far as the C loop will take them."""
        if self._is_lost or self._limit < 0 or not native.kernels:
            return None
        longest = int(min(self._limit, _LARGE_RECORD - 1))
        records, size = native.kernels.split_records(self._window, longest)
        run = Run(self._record, self._offset, cast(list[Bytes], records), None, False)
        self._advance(len(records), size)
        return run if records else None

    def _take_run(self) -> Run:
        window = self._window
        is_large = len(window) >= HEADER.size and HEADER.unpack_from(window)[0] >= _LARGE_RECORD
        records: list[Bytes] = []
        ends: list[int] = []
        # Slicing bytes is the cheapest way to make a small record, and worth a copy of the window.
        # After damage the runs may be short, and then those copies would add up.
        data = window if is_large or self._had_damage else bytes(window)
        # This loop is most of the cost of a small record.
        unpack, header_size, footer_size = HEADER.unpack_from, HEADER.size, FOOTER.size
        last_header, last_end = len(data) - header_size, len(data) - footer_size
        checksums: dict[int, int] = {}
        position = 0
        while position <= last_header and not self._is_lost:
            length, checksum = unpack(data, position)
            if checksums.get(length) != checksum:
                if checksum != length_checksum(length) or length > self._limit:
                    break
                checksums[length] = checksum
            start = position + header_size
            end = start + length
            if end > last_end:
                break
            records.append(data[start:end])
            ends.append(end)
            position = end + footer_size
        word_at_each_byte = np.ndarray(max(0, last_end + 1), "<u4", window, strides=(1,))
        is_worth_a_thread = is_large and len(window) >= _WINDOW_BYTES // 2 and bool(records)
        run = Run(self._record, self._offset, records, word_at_each_byte[ends], is_worth_a_thread)
        self._advance(len(records), position)
        return run

    def _fault_in_header(self) -> RecordFault | None:
        if len(self._window) < HEADER.size:
            return None
        length, checksum = HEADER.unpack_from(self._window)
        if checksum != length_checksum(length):
            if not self._offset and (kind := _other_kind(bytes(self._window[:_TELLING_BYTES]))):
                return self._damage(
                    f"not a TFRecord file that can be read: it is {kind}", OtherKind
                )
            doubt = "" if self._offset else "; is this a TFRecord file?"
            return self._damage(f"its length fails the checksum{doubt}")
        if length > self._limit:
            problem = f"its {length:,} bytes are more than max_record_size, {self._limit:,}"
            return self._damage(problem, TooLong)
        return None

    def _find_next_record(self) -> None:
        position = find_header(self._window)
        self._is_lost = position is None
        unsearched = max(0, len(self._window) - HEADER.size + 1)
        self._advance(0, unsearched if position is None else position)

    def _advance(self, records: int, byte_count: int) -> None:
        self._record += records
        self._offset += byte_count
        self._window = self._window[byte_count:]

    def _damage(self, problem: str, kind: type[RecordFault] = RecordFault) -> RecordFault:
        self._had_damage = True
        return kind(self._record, self._offset, problem)


def _other_kind(head: bytes) -> str | None:
    is_text = re.match(rb"(\xef\xbb\xbf)?[\s -~]{9}", head)  # A record's length has zeros.
    return signatures.identify(head) or ("text" if is_text else None)
