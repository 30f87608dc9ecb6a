"""Arrays as PyTorch tensors and back, and where a DTensor's local values lie in the whole."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, product
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch

from tensorvfs.checkpoint.frameworks.holdings import Holding, Part, Trust, stream_boxes
from tensorvfs.checkpoint.model.arrays import Array
from tensorvfs.checkpoint.model.boxes import Box, Shape
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.model.dtypes import dtype_named
from tensorvfs.checkpoint.tensor import Tensor

if TYPE_CHECKING:  # It is slow to import, and some builds lack it.
    from torch.distributed.tensor import DTensor

_Indices: TypeAlias = list[range]
"""Some indices of one axis."""


def share(array: Array) -> torch.Tensor:
    """Return a tensor on the array's own memory, or widened exactly if PyTorch lacks its type."""
    name = array.dtype.name
    if array.dtype.type.__module__ == "numpy":
        return torch.from_numpy(array)
    if "int" in name:  # PyTorch has these names, but no operations on them.
        return torch.from_numpy(array.astype(np.int8))
    if not hasattr(torch, name):
        return torch.from_numpy(array.astype(np.float32))
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))


def as_numpy(tensor: torch.Tensor) -> Array:
    """Return an array on the tensor's own memory if that is the host's, and otherwise a copy."""
    dtype = dtype_named(str(tensor.dtype).removeprefix("torch."))
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if dtype.is_floating and dtype.size <= 2:  # numpy knows none of the small floats but one.
        tensor = tensor.view(torch.int16 if dtype.size == 2 else torch.uint8)
    array: Array = tensor.numpy().view(dtype.dtype)
    return array


class PinnedMemory:
    """Host memory that a GPU copies to at full speed. It is slow to get, so each copy reuses it."""

    def __init__(self) -> None:
        self._buffers: dict[str, torch.Tensor] = {}

    def copy(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Copy tensors of CUDA devices. Nobody may still be reading the copies before them."""
        self._buffers = buffers = {
            name: old
            for name, old in self._buffers.items()
            if name in tensors
            and (old.shape, old.dtype) == (tensors[name].shape, tensors[name].dtype)
        }
        with torch.inference_mode(False):  # Else a later copy, outside of it, could not write.
            for name, tensor in tensors.items():
                if name not in buffers:
                    like = {"dtype": tensor.dtype, "device": "cpu"}
                    buffers[name] = torch.empty(tensor.shape, **like, pin_memory=True)
                buffers[name].copy_(tensor.detach(), non_blocking=True)
        for device in {tensor.device for tensor in tensors.values()}:
            torch.cuda.current_stream(device).synchronize()
        return buffers


class Layout(NamedTuple):
    """This rank's piece. Only a strided placement makes it more than one box."""

    shape: Shape
    boxes: dict[Box, Box]
    """Each box of the whole tensor, and where it lies in the piece."""


def layout_of(tensor: DTensor) -> Layout:
    """Raise ``TypeError`` for a placement whose pieces are not simply parts of the tensor."""
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    cuts = tuple(map(_cut_of, tensor.placements))
    if (coordinate := mesh.get_coordinate()) is None:
        return Layout((0,), {})
    return _layout(shape, tuple(mesh.shape), tuple(coordinate), cuts)


def holding_of(tensor: DTensor, spec: Spec, grids: dict[int, Array]) -> Holding:
    """``grids`` keeps the ranks of each mesh between calls, since a mesh is slow to tell them."""
    layout, local, mesh = layout_of(tensor), local_of(tensor), tensor.device_mesh
    if not tensor.numel():
        return Holding.whole(spec, local.new_empty(spec.shape), (0,))
    if tuple(local.shape) != layout.shape and (local.numel() or layout.boxes):
        raise TypeError(
            f"its local piece has the shape {list(local.shape)}, where its placements imply "
            f"{list(layout.shape)}"
        )
    if not layout.boxes:
        return Holding(spec, [])
    if id(mesh) not in grids:
        grids[id(mesh)] = mesh.mesh.numpy()
    grid, axes = grids[id(mesh)], zip(mesh.get_coordinate(), tensor.placements, strict=True)
    replicas = grid[tuple(slice(None) if each.is_replicate() else at for at, each in axes)]
    holders = tuple(sorted(replicas.reshape(-1).tolist()))
    parts = [
        Part(box, local if inner.shape == layout.shape else local[inner.slices()], holders)
        for box, inner in layout.boxes.items()
    ]
    spans_job = grid.size == torch.distributed.get_world_size()
    return Holding(spec, parts, mesh.get_rank(), Trust.SOLE if spans_job else Trust.EQUAL)


def local_of(tensor: DTensor) -> torch.Tensor:
    with torch.no_grad():
        local = tensor.to_local()
    return (local.wait() if hasattr(local, "wait") else local).detach()  # It may be on its way.


def read_like(wanted: Sequence[tuple[Tensor, DTensor]]) -> list[DTensor]:
    """Read this rank's piece of each tensor, as a DTensor with the placements of its template."""
    boxes = stream_boxes([(tensor, list(layout_of(like).boxes)) for tensor, like in wanted])
    return [_filled(like, next(boxes), tensor.dtype.dtype) for tensor, like in wanted]


def cut_like(array: Array, like: DTensor) -> DTensor:
    boxes = layout_of(like).boxes
    return _filled(like, [np.array(array[box.slices()], order="C") for box in boxes], array.dtype)


def _filled(like: DTensor, arrays: Sequence[Array], dtype: np.dtype[Any]) -> DTensor:
    """Return a DTensor with the placements of another, from an array for each box of its layout."""
    layout = layout_of(like)
    piece = arrays[0] if len(arrays) == 1 else np.empty(layout.shape, dtype)
    if len(arrays) > 1:
        for inner, array in zip(layout.boxes.values(), arrays, strict=True):
            piece[inner.slices()] = array
    stride = torch.empty(like.shape, device="meta").stride()
    made = type(like).from_local(
        share(piece), like.device_mesh, like.placements, shape=like.shape, stride=stride
    )
    is_offloaded = like.device.type == "cpu" != made.device.type
    return made.cpu() if is_offloaded else made


def _cut_of(placement: Any) -> tuple[int, int] | None:
    """Return the axis that a placement cuts, and into how many runs it is cut before that."""
    if placement.is_replicate():
        return None
    if placement.is_partial():
        raise TypeError(
            f"its placement {placement!r} holds partial sums; redistribute it to Replicate() or "
            "Shard() first"
        )
    if type(placement).__name__ not in ("Shard", "_StridedShard"):
        raise TypeError(f"its placement {placement!r} is of an unknown kind")
    return placement.dim, int(getattr(placement, "split_factor", 1))


@lru_cache(maxsize=1024)
def _layout(
    shape: Shape, mesh: Shape, coordinate: Shape, cuts: tuple[tuple[int, int] | None, ...]
) -> Layout:
    axes = [[range(size)] for size in shape]
    for count, place, cut in zip(mesh, coordinate, cuts, strict=True):
        if cut:
            axis, runs = cut
            chunks = (_chunk(_chunk(axes[axis], runs, run), count, place) for run in range(runs))
            axes[axis] = [indices for chunk in chunks for indices in chunk]
    placed = [zip(each, accumulate(map(len, each), initial=0), strict=False) for each in axes]
    boxes = {}
    for cell in product(*placed):
        lengths = tuple(len(indices) for indices, _ in cell)
        outer, inner = (indices.start for indices, _ in cell), (start for _, start in cell)
        if all(lengths):
            boxes[Box(tuple(outer), lengths)] = Box(tuple(inner), lengths)
    return Layout(tuple(sum(map(len, each)) for each in axes), boxes)


def _chunk(indices: _Indices, count: int, place: int) -> _Indices:
    """Cut as ``torch.chunk`` does, so that the last chunks may be short or empty."""
    size = -(-sum(map(len, indices)) // count)
    starts = accumulate(map(len, indices), initial=0)
    taken = (
        each[max(place * size - start, 0) : max((place + 1) * size - start, 0)]
        for each, start in zip(indices, starts, strict=False)
    )
    return list(filter(None, taken))
