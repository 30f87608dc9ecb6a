"""Named tensors that can be read window by window: what the writer and every tool consume."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tensorvfs.base.batches import batches
from tensorvfs.checkpoint.engine import assembling
from tensorvfs.checkpoint.engine.handle import SourceHandle
from tensorvfs.checkpoint.model.arrays import Array
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.filesystem_api import ReadHints

FlatArrays: TypeAlias = Iterator[Array]
"""A tensor as flat, C-contiguous arrays in C order. Strings and variants come as one."""

_SMALLEST_WINDOW = 4 << 20
LARGEST_WINDOW = 64 << 20


class TensorSet(ABC):
    """Tensors by name. Those that tools use can be pickled."""

    _specs: Mapping[str, Spec]

    @property
    def specs(self) -> Mapping[str, Spec]:
        """The type and shape of each tensor."""
        return self._specs

    @abstractmethod
    def stream(self, names: Sequence[str], window: int = LARGEST_WINDOW) -> Iterator[FlatArrays]:
        """Yield each tensor's arrays in turn, holding at most about ``window`` bytes."""

    def nbytes(self, name: str) -> int:
        """Return a tensor's size; for strings and variants, close to it."""
        dtype, shape = self.specs[name]
        return dtype.size * math.prod(shape)

    def subset(self, names: Sequence[str]) -> TensorSet:
        """Return a set that can stream these tensors and is small to send to a worker."""
        return self

    def only(self, names: Iterable[str]) -> TensorSet:
        """Return a set that has just these tensors."""
        return Renamed(self, {name: name for name in names})

    def whole(self, name: str) -> Array:
        """Return all of a tensor as one array."""
        stream = self.stream([name])  # Named, since it may hold a file open.
        arrays = list(next(stream))
        return (np.concatenate(arrays) if arrays[1:] else arrays[0]).reshape(self.specs[name].shape)


def window_for(hints: ReadHints, limit: int) -> int:
    """Return how much to read at once to keep a filesystem busy."""
    return min(max(hints.piece_size * hints.parallelism, _SMALLEST_WINDOW), limit)


class StoredTensors(TensorSet):
    """Every entry of a checkpoint. Small neighbours are read together."""

    def __init__(self, handle: SourceHandle) -> None:
        self.handle = handle

    @property
    def specs(self) -> Mapping[str, Spec]:
        return self.handle.source.index.specs

    def nbytes(self, name: str) -> int:
        return self.handle.nbytes(name)

    def stream(self, names: Sequence[str], window: int = LARGEST_WINDOW) -> Iterator[FlatArrays]:
        source = self.handle.source
        window = window_for(source.hints, window)

        def size(name: str) -> int:
            # A shape that numpy cannot hold can still be given flat, as a large tensor is.
            fits = assembling.fits_numpy(self.specs[name].shape)
            return source.footprint(name) if fits else window + 1

        for batch in batches(names, size, window):
            if self.specs[batch[0]].dtype.size and size(batch[0]) > window:
                yield assembling.flat_arrays(source, batch[0], window)
            else:
                arrays = assembling.read_tensors(source, list(dict.fromkeys(batch)))
                yield from (iter([arrays[name].reshape(-1)]) for name in batch)
                del arrays


class Renamed(TensorSet):
    """Some tensors of another set, each under a name of its own."""

    def __init__(self, inner: TensorSet, origins: Mapping[str, str]) -> None:
        self._inner = inner
        self._origins = origins
        self._specs = {name: inner.specs[origin] for name, origin in origins.items()}

    def nbytes(self, name: str) -> int:
        return self._inner.nbytes(self._origins[name])

    def subset(self, names: Sequence[str]) -> TensorSet:
        origins = {name: self._origins[name] for name in names}
        return Renamed(self._inner.subset(list(origins.values())), origins)

    def stream(self, names: Sequence[str], window: int = LARGEST_WINDOW) -> Iterator[FlatArrays]:
        return self._inner.stream([self._origins[name] for name in names], window)


class Merged(TensorSet):
    """The tensors of several sets. Where a name repeats, the later set wins."""

    def __init__(self, *sets: TensorSet) -> None:
        self._owners = {name: each for each in sets for name in each.specs}
        self._specs = {name: owner.specs[name] for name, owner in self._owners.items()}

    def nbytes(self, name: str) -> int:
        return self._owners[name].nbytes(name)

    def subset(self, names: Sequence[str]) -> TensorSet:
        return Merged(
            *(owner.subset(own).only(own) for owner, own in self._by_owner(names).items())
        )

    def stream(self, names: Sequence[str], window: int = LARGEST_WINDOW) -> Iterator[FlatArrays]:
        by_owner = self._by_owner(names)
        share = window // max(1, len(by_owner))
        streams = {owner: owner.stream(owned, share) for owner, owned in by_owner.items()}
        return (next(streams[self._owners[name]]) for name in names)

    def _by_owner(self, names: Sequence[str]) -> dict[TensorSet, list[str]]:
        by_owner: dict[TensorSet, list[str]] = {}
        for name in names:
            by_owner.setdefault(self._owners[name], []).append(name)
        return by_owner


def counting(arrays: FlatArrays, advance: Callable[[int], None]) -> FlatArrays:
    """Pass arrays on, reporting the bytes of each once it has been used."""
    for array in arrays:
        size = 0 if array.dtype == object else array.nbytes
        yield array
        del array
        advance(size)
