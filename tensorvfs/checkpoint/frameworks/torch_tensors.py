"""Arrays as PyTorch tensors."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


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
