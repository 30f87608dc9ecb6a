"""The memory that uploads hold, bounded over all writers together."""

from __future__ import annotations

import sys
import threading

from tensorvfs.base.buffers import allocate
from tensorvfs.base.forks import PerProcess

_UNBUDGETED = 256 << 10  # So small files never wait behind large ones.


class Budget(PerProcess):
    """Hands out blocks for parts, and reuses them, since fresh pages cost more than a copy.

    A writer waits for a block only while one is being sent. So one thread can always fill several
    files, and a part larger than the limit goes on its own.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        super().__init__()

    def _renew(self) -> None:
        self._changed = threading.Condition()
        self._held: dict[int, int] = {}
        self._sending: set[int] = set()
        self._spare: list[memoryview] = []

    def take(self, size: int) -> memoryview:
        with self._changed:
            while self._sending and sum(self._held.values()) + size > self._limit:
                if sys.is_finalizing():
                    break  # No part is being sent any more.
                self._changed.wait()
            while self._spare and len(self._spare[-1]) != size:
                self._spare.pop()
            block = self._spare.pop() if self._spare else allocate(size)
            self._held[id(block)] = size
            return block

    def mark_sending(self, block: memoryview) -> None:
        with self._changed:
            self._sending.add(id(block))

    def give_back(self, block: memoryview) -> None:
        if sys.is_finalizing():
            return  # A stopped thread may hold the lock.
        with self._changed:
            self._held.pop(id(block), None)
            self._sending.discard(id(block))
            self._spare.append(block)
            if not self._held:
                self._spare.clear()
            self._changed.notify_all()


class PartBuffer:
    """Bytes that are gathered for one request."""

    def __init__(self, budget: Budget, size: int) -> None:
        self._budget = budget
        self._size = size
        self._content: bytearray | memoryview = bytearray()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    @property
    def is_full(self) -> bool:
        return self._length == self._size

    def fill(self, data: memoryview) -> int:
        """Take as much of ``data`` as fits, and give the count."""
        data = data[: self._size - self._length]
        end = self._length + len(data)
        if end > _UNBUDGETED and isinstance(self._content, bytearray):
            start, self._content = self._content, self._budget.take(self._size)
            self._content[: self._length] = start
        self._content[self._length : end] = data
        self._length = end
        return len(data)

    def rewrite_start(self, data: memoryview) -> None:
        self._content[: len(data)] = data

    def content(self) -> memoryview | bytes:
        """Return the bytes so far, which are valid until ``release``."""
        if isinstance(self._content, bytearray):
            return bytes(self._content)
        return self._content[: self._length]

    def mark_sending(self) -> None:
        """Promise that ``release`` will follow, whatever the other writers do."""
        if isinstance(self._content, memoryview):
            self._budget.mark_sending(self._content)

    def release(self) -> None:
        content, self._content, self._length = self._content, bytearray(), 0
        if isinstance(content, memoryview):
            self._budget.give_back(content)

    __del__ = release
