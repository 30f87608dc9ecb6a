"""Arrays as PyTorch tensors, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tensorvfs.checkpoint.model.dtypes import DType, dtype_named


def share(array: NDArray[Any]) -> torch.Tensor:
    """Return a tensor on the array's own memory, or widened exactly if PyTorch lacks its type."""
    name = array.dtype.name
    if array.dtype.type.__module__ == "numpy":
        return torch.from_numpy(array)
    if "int" in name:  # PyTorch has these names, but no operations on them.
        return torch.from_numpy(array.astype(np.int8))
    if not hasattr(torch, name):
        return torch.from_numpy(array.astype(np.float32))
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))


def dtype_of(tensor: torch.Tensor) -> DType:
    return dtype_named(str(tensor.dtype).removeprefix("torch."))


def as_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """Return an array on the tensor's own memory if that is the host's, and otherwise a copy."""
    dtype = dtype_of(tensor)
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if dtype.is_floating and dtype.size <= 2:  # numpy knows none of the small floats but one.
        tensor = tensor.view(torch.int16 if dtype.size == 2 else torch.uint8)
    array: NDArray[Any] = tensor.numpy().view(dtype.dtype)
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
