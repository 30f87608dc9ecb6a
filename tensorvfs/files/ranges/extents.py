"""Byte ranges of one file that do not overlap, each with a value."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import itemgetter
from typing import Generic, TypeVar

Value = TypeVar("Value")
_start, _stop = itemgetter(0), itemgetter(1)


class Extents(Generic[Value]):
    """Sorted ranges that can be looked up by offset."""

    def __init__(self) -> None:
        self._items: list[tuple[int, int, Value]] = []
        self.size = 0
        """The bytes in all the ranges."""

    def __len__(self) -> int:
        return len(self._items)

    def add(self, start: int, stop: int, value: Value) -> None:
        """Add a range that overlaps no other."""
        self._items.insert(bisect_left(self._items, start, key=_start), (start, stop, value))
        self.size += stop - start

    def remove(self, start: int) -> None:
        """Remove the range that starts here."""
        self.size -= self._items.pop(bisect_left(self._items, start, key=_start))[1] - start

    def cover(self, start: int, stop: int, value: Value) -> None:
        """Add a range, and make one of it and all those that it touches."""
        first = bisect_left(self._items, start, key=_stop)
        last = bisect_right(self._items, stop, key=_start)
        if touched := self._items[first:last]:
            start, stop = min(start, touched[0][0]), max(stop, touched[-1][1])
        self._items[first:last] = [(start, stop, value)]
        self.size += stop - start - sum(high - low for low, high, _ in touched)

    def split(self, start: int, stop: int) -> Iterator[tuple[int, int, Value | None]]:
        """Yield the pieces of a range in order, each with its value, or with None for a gap."""
        for index in range(bisect_right(self._items, start, key=_stop), len(self._items)):
            low, high, value = self._items[index]
            if low >= stop:
                break
            if start < low:
                yield start, low, None
            yield max(start, low), min(stop, high), value
            start = high
        if start < stop:
            yield start, stop, None

    def gaps(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Yield the parts of a range that none of these covers."""
        return ((low, high) for low, high, value in self.split(start, stop) if value is None)
