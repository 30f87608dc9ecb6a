"""Stored tensors as JAX arrays, on one device or sharded over many."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding
from numpy.typing import NDArray

from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint.checkpoint import Checkpoint
from tensorvfs.checkpoint.model.boxes import Box, Shape
from tensorvfs.checkpoint.tensor import Tensor
from tensorvfs.errors import InvalidArgumentError

_TENSORS_AT_ONCE = 8


def place(source: Checkpoint, shardings: Mapping[str, Sharding | None]) -> dict[str, jax.Array]:
    """Read the named tensors onto their devices. A process reads just the slices of its own."""
    plans = {name: _Plan(source[name], sharding) for name, sharding in shardings.items()}
    whole = [name for name, plan in plans.items() if plan.is_whole]
    placed = {name: plans[name].place([array]) for name, array in source.stream(whole)}
    partial = [name for name in plans if name not in placed]
    # A batch at a time bounds the host's memory. JAX's settings belong to this thread.
    for start in range(0, len(partial), _TENSORS_AT_ONCE):
        batch = partial[start : start + _TENSORS_AT_ONCE]
        arrays = map_all(lambda name: plans[name].read_slices(), batch, _TENSORS_AT_ONCE)
        placed |= {name: plans[name].place(each) for name, each in zip(batch, arrays, strict=True)}
    return {name: placed[name] for name in shardings}


class _Plan:
    """The regions of one tensor that this process reads, and which device gets what of them."""

    def __init__(self, tensor: Tensor, sharding: Sharding | None) -> None:
        self._tensor = tensor
        self._sharding = sharding
        whole = Box.whole(tensor.shape)
        self._boxes = [whole] if sharding is None else _merged(self._local_boxes(sharding))
        self.is_whole = self._boxes == [whole]

    def _local_boxes(self, sharding: Sharding) -> list[Box]:
        name, shape = self._tensor.name, self._tensor.shape
        try:
            indices = sharding.addressable_devices_indices_map(shape).values()
        except (ValueError, IndexError) as error:
            problem = f"tensor {name!r} of shape {list(shape)} does not fit {sharding}: {error}"
            raise InvalidArgumentError(problem) from error
        return list({_box(index, shape) for index in indices})

    def read_slices(self) -> list[NDArray[Any]]:
        return [self._tensor[box.slices()] for box in self._boxes]

    def place(self, arrays: list[NDArray[Any]]) -> jax.Array:
        """Hand the arrays, one for each region, to the devices."""
        arrays = [in_jax_precision(self._tensor.name, array) for array in arrays]
        if self._sharding is None:
            return jax.device_put(arrays[0])
        shape, held = self._tensor.shape, dict(zip(self._boxes, arrays, strict=True))

        def slice_for(index: tuple[slice, ...]) -> NDArray[Any]:
            box = _box(index, shape)
            return held[box] if box in held else arrays[0][box.slices(within=self._boxes[0])]

        dtype = jax.dtypes.canonicalize_dtype(self._tensor.dtype.as_numpy_dtype)
        return jax.make_array_from_callback(shape, self._sharding, slice_for, dtype)


def _box(index: tuple[slice, ...], shape: Shape) -> Box:
    spans = [range(size)[axis] for axis, size in zip(index, shape, strict=True)]
    return Box(tuple(span.start for span in spans), tuple(map(len, spans)))


def _merged(boxes: list[Box]) -> list[Box]:
    """Join boxes that together make one, which is then read in one go."""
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
