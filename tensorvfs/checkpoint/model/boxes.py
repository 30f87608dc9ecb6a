"""The geometry of slices: rectangular regions of a tensor."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple, TypeAlias

Shape: TypeAlias = tuple[int, ...]

MAX_CORNERS = 1 << 21
"""Bounds the work of checking one tensor's slices. A million row slices stay within it."""


class Box(NamedTuple):
    """A rectangular region of a tensor, given by its first index and its shape."""

    start: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Shape) -> Box:
        """Return the box of a whole tensor."""
        return cls((0,) * len(shape), shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def stop(self) -> Shape:
        """The index just past it, on each axis."""
        return tuple(map(int.__add__, self.start, self.shape))

    def fits(self, shape: Shape) -> bool:
        """Return whether the box lies inside a tensor."""
        return len(self.start) == len(self.shape) == len(shape) and all(
            0 <= low <= high <= size
            for low, high, size in zip(self.start, self.stop, shape, strict=True)
        )

    def intersect(self, other: Box) -> Box | None:
        """Return the elements that both have, if any."""
        start = tuple(map(max, self.start, other.start))
        shape = tuple(map(int.__sub__, map(min, self.stop, other.stop), start))
        return Box(start, shape) if all(length > 0 for length in shape) else None

    def slices(self, within: Box | None = None) -> tuple[slice, ...]:
        """Return the index that selects this box from the tensor, or from a larger box of it."""
        origin = within.start if within else (0,) * len(self.start)
        bounds = zip(self.start, self.stop, origin, strict=True)
        return tuple(slice(low - zero, high - zero) for low, high, zero in bounds)

    def __str__(self) -> str:
        return f"[{', '.join(f'{axis.start}:{axis.stop}' for axis in self.slices())}]"


def runs(shape: Shape, max_elements: int) -> Iterator[Box]:
    """Cut a tensor into boxes that follow one another in C order, each within a size."""
    if math.prod(shape) <= max(max_elements, 1):
        yield Box.whole(shape)
        return
    axis = next(n for n in range(len(shape)) if math.prod(shape[n + 1 :]) <= max(max_elements, 1))
    inner = shape[axis + 1 :]
    step = max(1, max_elements // math.prod(inner))
    for outer in product(*map(range, shape[:axis])):
        for low in range(0, shape[axis], step):
            length = min(step, shape[axis] - low)
            yield Box((*outer, low) + (0,) * len(inner), (1,) * axis + (length, *inner))


def cover_fault(shape: Shape, boxes: Sequence[Box]) -> str | None:
    """Say why the boxes do not cover every element exactly once, if they do not.

    A box is a signed sum of the regions beyond each of its corners. Boxes tile the tensor just
    when all their corners cancel but the origin, and the first that does not marks the fault.
    """
    for box in boxes:
        if not box.fits(shape):
            return f"the slice at {list(box.start)} of shape {list(box.shape)} does not fit"
    if not math.prod(shape):
        return None
    balance = Counter({(0,) * len(shape): -1})
    budget = MAX_CORNERS
    for box in boxes:
        edges = [
            ((low, 1), (high, -1)) if high < size else ((low, 1),)
            for low, high, size in zip(box.start, box.stop, shape, strict=True)
        ]
        budget -= math.prod(map(len, edges))
        if budget < 0:
            return f"its slices have more than {MAX_CORNERS:,} corners, which is the limit"
        for corner in product(*edges) if box.size else ():
            balance[tuple(at for at, _ in corner)] += math.prod(sign for _, sign in corner)
    first = min((corner for corner, count in balance.items() if count), default=None)
    if first is None:
        return None
    region = _cell_at(first, shape, boxes)
    return f"slices overlap in {region}" if balance[first] > 0 else f"no slice covers {region}"


def _cell_at(start: Shape, shape: Shape, boxes: Sequence[Box]) -> Box:
    """Return the region from a point up to the next edge of any box, on each axis."""
    edges = [shape, *(box.start for box in boxes), *(box.stop for box in boxes)]
    stop = (min(edge[axis] for edge in edges if edge[axis] > low) for axis, low in enumerate(start))
    return Box(start, tuple(map(int.__sub__, stop, start)))
