"""Large reads, split as a filesystem's hints ask, so that no plugin and no caller has to."""

from __future__ import annotations

from collections.abc import Callable

from tensorvfs.base.threads import map_all
from tensorvfs.filesystem_api.declarations import ReadHints

_CHEAP_GAP = 64 << 10


def reads_are_cheap(hints: ReadHints) -> bool:
    """Tell a filesystem on which a read costs less than handing it to a thread would."""
    return hints.max_gap < _CHEAP_GAP


def read_in_parallel(
    read_into: Callable[[int, memoryview], int], hints: ReadHints, offset: int, buffer: memoryview
) -> int:
    """As ``read_into``, with a large buffer filled in place by several reads at once."""
    if len(buffer) <= hints.piece_size or hints.parallelism < 2 or reads_are_cheap(hints):
        return read_into(offset, buffer)

    def read_piece(low: int) -> int:
        """Return where the file ends, if that is within this piece."""
        piece = buffer[low : low + hints.piece_size]
        count = read_into(offset + low, piece)
        return low + count if count < len(piece) else len(buffer)

    return min(map_all(read_piece, range(0, len(buffer), hints.piece_size), hints.parallelism))
