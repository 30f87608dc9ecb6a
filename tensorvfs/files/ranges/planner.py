"""From wanted byte ranges to reads: small neighbours merge, and large ranges split."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tensorvfs.filesystem_api import ReadHints

_LARGEST_SMALL_RANGE = 1 << 20
_LARGEST_MERGED_READ = 4 << 20  # Each one in flight needs a buffer beside the arrays.
_SHORTEST_SPLIT = 4 << 20  # Two threads that fault the same huge page would both clear it.
_LONGEST_SPLIT = 16 << 20  # Each split costs a few calls, but a failure has to wait for it.
_SPLITS_PER_THREAD = 8


class Range(Protocol):
    @property
    def file(self) -> str: ...
    @property
    def offset(self) -> int: ...
    @property
    def size(self) -> int: ...


class Span(NamedTuple):
    file: str
    offset: int
    size: int


class MergedRead(NamedTuple):
    """One read that covers several small ranges, given by their positions in the input."""

    size: int
    file: str
    offset: int
    members: list[int]


class SplitRead(NamedTuple):
    """A stretch of one large range, which one thread reads piece by piece."""

    size: int
    file: str
    offset: int
    member: int


def plan_reads(ranges: Sequence[Range], hints: ReadHints) -> list[MergedRead | SplitRead]:
    """Give reads that cover every range that is not empty, in the order to do them."""
    small = min(hints.piece_size // 4, _LARGEST_SMALL_RANGE)
    merged_limit = min(hints.piece_size, _LARGEST_MERGED_READ)
    share = sum(each.size for each in ranges) // (hints.parallelism * _SPLITS_PER_THREAD)
    split = min(max(share, _SHORTEST_SPLIT), _LONGEST_SPLIT)
    step = hints.piece_size * max(1, (1 << split.bit_length() - 1) // hints.piece_size)
    reads: list[MergedRead | SplitRead] = []
    members: list[int] = []
    open_file, start, stop = "", -1, -1
    for file, offset, size, member in sorted(
        [(each.file, each.offset, each.size, member) for member, each in enumerate(ranges)]
    ):
        end = offset + size
        if size > small:
            starts = range(offset, end, step)
            reads += (SplitRead(min(step, end - low), file, low, member) for low in starts)
        elif not size:
            continue
        elif (
            members
            and file == open_file
            and offset - stop <= hints.max_gap
            and end - start <= merged_limit
        ):
            members.append(member)
            stop = end if end > stop else stop
        else:
            if members:
                reads.append(MergedRead(stop - start, open_file, start, members))
            open_file, start, stop, members = file, offset, end, [member]
    if members:
        reads.append(MergedRead(stop - start, open_file, start, members))
    # Whole files in turn keep few files open. Several threads do best to end on short reads;
    # one thread goes forwards, since in a packed file each step back starts from the beginning.
    is_serial = hints.parallelism == 1
    reads.sort(key=lambda read: (read.file, read.offset if is_serial else -read.size))
    return reads
