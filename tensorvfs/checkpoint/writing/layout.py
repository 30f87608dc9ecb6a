"""Which tensor, or slice of one, goes to which shard."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from tensorvfs.checkpoint.formats.tensorflow.file_names import MAX_SHARDS
from tensorvfs.checkpoint.model.boxes import Box, runs
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.tensor_sets import TensorSet
from tensorvfs.errors import InvalidArgumentError
from tensorvfs.filesystem_api.options import parse_size

PARTITIONABLE = {
    *("float32", "float64", "bfloat16", "complex64", "complex128", "bool"),
    *("int8", "int16", "int32", "int64", "uint8", "qint8", "quint8", "qint32"),
}
"""The types that every TensorFlow can put together from slices."""


class Portion(NamedTuple):
    """A tensor, or the slice of one, that goes to a shard."""

    name: str
    box: Box
    size: int


def shard_size_limit(max_shard_size: int | str | None) -> int | None:
    """Check the argument, which may be text such as ``"2GB"``."""
    try:
        limit = parse_size(max_shard_size) if isinstance(max_shard_size, str) else max_shard_size
    except ValueError as error:
        raise InvalidArgumentError(f"max_shard_size: {error}") from None
    if limit is not None and not 1 <= limit < math.inf:
        raise InvalidArgumentError(f"max_shard_size must be positive and finite, not {limit}")
    return None if limit is None else int(limit)  # People write 2e9.


class Packer:
    """Fills shards in turn. A tensor that is too large and cannot be cut gets one to itself."""

    def __init__(self, limit: int | None, *, may_cut: bool = True) -> None:
        self._limit, self._may_cut = limit, may_cut
        self._shard = self._filled = 0

    def place(self, name: str, spec: Spec, size: int) -> Iterator[tuple[int, Portion]]:
        """Give the shard of each portion of a tensor, in C order."""
        portions = iter([Portion(name, Box.whole(spec.shape), size)])
        if (
            self._may_cut
            and self._limit
            and size > self._limit
            and spec.dtype.name in PARTITIONABLE
        ):
            boxes = runs(spec.shape, self._limit // spec.dtype.size)
            portions = (Portion(name, box, box.size * spec.dtype.size) for box in boxes)
        for portion in portions:
            if self._limit and self._filled and portion.size > max(0, self._limit - self._filled):
                self._shard, self._filled = self._shard + 1, 0
            if self._shard >= MAX_SHARDS:
                raise InvalidArgumentError(
                    f"shards of {self._limit} bytes would be more than {MAX_SHARDS:,}, the limit"
                )
            self._filled += portion.size
            yield self._shard, portion


def lay_out(tensors: TensorSet, limit: int | None, *, may_cut: bool = True) -> list[list[Portion]]:
    """Give the portions of each shard. Names are sorted, so equal input gives equal files."""
    packer = Packer(limit, may_cut=may_cut)
    shards: list[list[Portion]] = [[]]
    for name in sorted(tensors.specs):
        for shard, portion in packer.place(name, tensors.specs[name], tensors.nbytes(name)):
            if shard == len(shards):
                shards.append([])
            shards[shard].append(portion)
    return shards


def spread(shards: Sequence[list[Portion]], count: int) -> list[list[Portion]]:
    """Split shards until there are ``count``. TensorFlow's merging mishandles empty ones."""
    shards = list(shards)
    while len(shards) < count:
        sizes = {
            n: sum(portion.size for portion in each) for n, each in enumerate(shards) if each[1:]
        }
        if not sizes:
            return shards + [[] for _ in range(count - len(shards))]
        fullest = max(sizes, key=sizes.__getitem__)
        portions = shards[fullest]
        filled = list(accumulate(portion.size for portion in portions))
        cut = min(range(1, len(portions)), key=lambda n: abs(2 * filled[n - 1] - sizes[fullest]))
        shards[fullest : fullest + 1] = portions[:cut], portions[cut:]
    return shards


def independent_runs(shards: Sequence[list[Portion]]) -> list[range]:
    """Group the shards that share a tensor: only one pass over all of it checks its checksum."""
    starts = [
        number
        for number, portions in enumerate(shards)
        if not (portions and any(portions[0].box.start))
    ]
    return list(map(range, starts, [*starts[1:], len(shards)]))
