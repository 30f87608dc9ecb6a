"""The read-ahead window: reads of one file that are under way."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tensorvfs.base.threads import Cancellation, Job
from tensorvfs.filesystem_api import RandomAccessFile

WINDOW_BYTES = 128 << 20
"""The most that one open file holds for its reader."""

_MOST_ABANDONED = 16


@dataclass(frozen=True, eq=False)
class PendingRead:
    offset: int
    buffer: memoryview
    job: Job[int]
    read: Callable[[], int]

    @property
    def end(self) -> int:
        return self.offset + len(self.buffer)

    @property
    def is_ready(self) -> bool:
        return not (self.job.is_running or self.job.failure)

    def content(self) -> memoryview:
        """Wait for the bytes, which are fewer than asked for at the end of the file."""
        self.job.wait()
        # It was stopped with the work that started it, which the caller may be no part of.
        return self.buffer[: self.read() if self.job.was_stopped else self.job.result()]


class Window:
    """In a forked child, a read that was under way is made again when its turn comes."""

    def __init__(self, file: RandomAccessFile) -> None:
        self.reads: deque[PendingRead] = deque()
        self._file = file
        self._abandoned: list[PendingRead] = []
        self._cancellation = Cancellation()

    def start(self, offset: int, buffer: memoryview) -> PendingRead:
        read = partial(self._file.read_into, offset, buffer)
        job = Job(partial(self._cancellation.cover, read))
        self.reads.append(PendingRead(offset, buffer, job, read))
        return self.reads[-1]

    def drop(self, read: PendingRead) -> memoryview | None:
        """Forget a read, and return its buffer if that is free for another."""
        self.reads.remove(read)
        if not read.job.is_running:
            return read.buffer
        self._abandoned = [each for each in self._abandoned if each.job.is_running] + [read]
        if len(self._abandoned) > _MOST_ABANDONED:
            self._abandoned.pop(0).job.wait()
        return None

    def clear(self) -> None:
        while self.reads:
            self.drop(self.reads[0])

    def close(self) -> None:
        """Return once nothing reads the file or writes to a buffer any more."""
        self._cancellation.interrupt()
        self.clear()
        while self._abandoned:
            self._abandoned.pop().job.wait()
