"""Stored tensors as JAX arrays, on one device or sharded over many."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding
from numpy.typing import NDArray

from tensorvfs.checkpoint.checkpoint import Checkpoint
from tensorvfs.checkpoint.frameworks.holdings import Holding, Part, stream_boxes
from tensorvfs.checkpoint.model.boxes import Box, Shape
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.tensor import Tensor
from tensorvfs.errors import InvalidArgumentError


def place(source: Checkpoint, shardings: Mapping[str, Sharding | None]) -> dict[str, jax.Array]:
    """Read the named tensors onto their devices. A process reads just the slices of its own."""
    plans = {name: _Plan(source[name], sharding) for name, sharding in shardings.items()}
    whole = [name for name, plan in plans.items() if plan.is_whole]
    placed = {name: plans[name].place([array]) for name, array in source.stream(whole)}
    partial = [name for name in plans if name not in placed]
    wanted = [(source[name], plans[name].boxes) for name in partial]
    for name, arrays in zip(partial, stream_boxes(wanted), strict=True):
        placed[name] = plans[name].place(arrays)
    return {name: placed[name] for name in shardings}


def holding_of(array: jax.Array, spec: Spec) -> Holding:
    """Describe an array that several processes hold."""
    if not array.size:
        return Holding.whole(spec, np.empty(spec.shape, array.dtype), (0,))
    holders = _holders(array.sharding, array.shape)
    shards = {_box(shard.index, array.shape): shard.data for shard in array.addressable_shards}
    parts = [Part(box, data, holders[box]) for box, data in shards.items()]
    return Holding(spec, parts, jax.process_index())


@lru_cache(maxsize=256)
def _holders(sharding: Sharding, shape: Shape) -> dict[Box, tuple[int, ...]]:
    processes: dict[Box, set[int]] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        processes.setdefault(_box(index, shape), set()).add(device.process_index)
    own = jax.process_index()
    return {box: tuple(sorted(each)) for box, each in processes.items() if own in each}


class _Plan:
    """The regions of one tensor that this process reads, and which device gets what of them."""

    def __init__(self, tensor: Tensor, sharding: Sharding | None) -> None:
        self._tensor = tensor
        self._sharding = sharding
        whole = Box.whole(tensor.shape)
        self.boxes = [whole] if sharding is None else _merged(self._local_boxes(sharding))
        self.is_whole = self.boxes == [whole]

    def _local_boxes(self, sharding: Sharding) -> list[Box]:
        name, shape = self._tensor.name, self._tensor.shape
        try:
            indices = sharding.addressable_devices_indices_map(shape).values()
        except (ValueError, IndexError) as error:
            problem = f"tensor {name!r} of shape {list(shape)} does not fit {sharding}: {error}"
            raise InvalidArgumentError(problem) from error
        return list({_box(index, shape) for index in indices})

    def place(self, arrays: list[NDArray[Any]]) -> jax.Array:
        """Hand the arrays, one for each region, to the devices."""
        arrays = [in_jax_precision(self._tensor.name, array) for array in arrays]
        if self._sharding is None:
            return jax.device_put(arrays[0])
        shape, held = self._tensor.shape, dict(zip(self.boxes, arrays, strict=True))

        def slice_for(index: tuple[slice, ...]) -> NDArray[Any]:
            box = _box(index, shape)
            return held[box] if box in held else arrays[0][box.slices(within=self.boxes[0])]

        dtype = jax.dtypes.canonicalize_dtype(self._tensor.dtype.as_numpy_dtype)
        return jax.make_array_from_callback(shape, self._sharding, slice_for, dtype)


def _box(index: tuple[slice, ...], shape: Shape) -> Box:
    spans = [range(size)[axis] for axis, size in zip(index, shape, strict=True)]
    return Box(tuple(span.start for span in spans), tuple(map(len, spans)))


def _merged(boxes: list[Box]) -> list[Box]:
    """Join boxes that together make one, which is then read in one go."""
    if not boxes:
        return []
    start = tuple(map(min, zip(*(box.start for box in boxes), strict=True)))
    stop = tuple(map(max, zip(*(box.stop for box in boxes), strict=True)))
    bounds = Box(start, tuple(high - low for low, high in zip(start, stop, strict=True)))
    return [bounds] if sum(box.size for box in boxes) == bounds.size else boxes


def in_jax_precision(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """JAX cuts 64-bit types to 32 unless told otherwise. Never let it do so unnoticed."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype)
    if not np.array_equal(narrow, array, equal_nan=True):
        problem = f"tensor {name!r} does not fit {dtype}; turn on jax_enable_x64 for {array.dtype}"
        if array.dtype.kind in "iu" or (np.isinf(narrow) != np.isinf(array)).any():
            raise InvalidArgumentError(problem)
        warnings.warn(f"{problem}, or accept that it is rounded", stacklevel=2)
    return narrow
