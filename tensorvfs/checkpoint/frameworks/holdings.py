"""Which boxes of an array this process holds, and which other processes hold the same."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from tensorvfs.base.batches import batches
from tensorvfs.checkpoint.engine.slicing import read_boxes
from tensorvfs.checkpoint.model.arrays import Array
from tensorvfs.checkpoint.model.boxes import Box
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.tensor import Tensor

_BATCH_BYTES = 512 << 20


class Trust(Enum):
    """What it means if two ranks bring the same box."""

    SOLE = auto()
    """The array's placement rules that out."""
    EQUAL = auto()
    """They have a mesh each, and their values have to be equal."""
    FIRST = auto()
    """It is a plain array, and the values of rank 0 count."""


class Part(NamedTuple):
    box: Box
    values: Any
    """An array of any framework, on any device."""
    holders: Sequence[int]
    """The ranks that have this box, in order. It is hashable."""


class Holding(NamedTuple):
    spec: Spec
    parts: list[Part]
    rank: int | None = None
    """This process among the holders, if the array's framework counts them in a way of its own."""
    trust: Trust = Trust.SOLE

    @classmethod
    def whole(
        cls, spec: Spec, values: Any, holders: Sequence[int], trust: Trust = Trust.SOLE
    ) -> Holding:
        return cls(spec, [Part(Box.whole(spec.shape), values, holders)], None, trust)


def stream_boxes(wanted: Sequence[tuple[Tensor, Sequence[Box]]]) -> Iterator[list[Array]]:
    """Yield the boxes of each tensor of one checkpoint. The host holds only a batch at a time."""

    def size(pair: tuple[Tensor, Sequence[Box]]) -> int:
        return pair[0].dtype.size * sum(box.size for box in pair[1])

    for batch in batches(wanted, size, _BATCH_BYTES):
        boxes = [(tensor.name, box) for tensor, each in batch for box in each]
        arrays = read_boxes(batch[0][0]._handle.source, boxes)[::-1]
        for _, each in batch:
            yield [arrays.pop() for _ in each]
