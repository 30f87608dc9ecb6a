"""A long range of one file, read through a window, piece after piece."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from contextlib import closing
from itertools import cycle, islice

from tensorvfs.base.buffers import allocate, release_pages
from tensorvfs.files.ranges.window import WINDOW_BYTES, Window
from tensorvfs.filesystem_api import RandomAccessFile, ReadHints
from tensorvfs.filesystem_api.errors import AbortedError
from tensorvfs.filesystem_api.splitting import reads_are_cheap

_SMALLEST_PIECE = 64 << 10
_SMALLEST_SHARE = 2 << 20


def stream(
    file: RandomAccessFile, hints: ReadHints, start: int = 0, stop: int | None = None
) -> Generator[memoryview, None, None]:
    """Yield a range of a file in order, by default all of it, in bounded memory.

    Each view is valid until the next is asked for. ``AbortedError`` if the file shrinks.
    """
    length = file.stat().length
    end = length if stop is None else min(stop, length)
    offset = start
    if not reads_are_cheap(hints) and end - start > hints.piece_size:
        # Many connections beat few, so pieces shrink until the window holds one for each.
        size = min(hints.piece_size, max(WINDOW_BYTES // hints.parallelism, _SMALLEST_SHARE))
        depth = min(hints.parallelism, WINDOW_BYTES // size)
        buffers = cycle(allocate(size) for _ in range(depth))
        places = ((low, next(buffers)[: end - low]) for low in range(start, end, size))
        with closing(_read_in_order(file, places, depth)) as pieces:
            for content in pieces:
                offset += len(content)
                yield content
                release_pages(content)
    # One byte more than is expected shows the end, or a file that has grown, in the same read.
    buffer = allocate(min(hints.piece_size, max(end - offset + 1, _SMALLEST_PIECE)))
    while wanted := buffer if stop is None else buffer[: max(0, stop - offset)]:
        count = file.read_into(offset, wanted)
        offset += count
        if count:
            yield wanted[:count]
        if count < len(wanted):
            break
    if offset < end:
        raise AbortedError(f"the file shrank from {length} to {offset} bytes while it was read")


def _read_in_order(
    file: RandomAccessFile, places: Iterable[tuple[int, memoryview]], depth: int
) -> Generator[memoryview, None, None]:
    """Fill buffers from their offsets, ``depth`` at a time, up to the end of the file."""
    waiting = iter(places)
    with closing(Window(file)) as window:
        while True:
            for offset, buffer in islice(waiting, depth - len(window.reads)):
                window.start(offset, buffer)
            if not window.reads:
                return
            content = window.reads[0].content()
            is_last = len(content) < len(window.reads.popleft().buffer)
            yield content
            if is_last:
                return
