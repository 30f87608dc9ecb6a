"""Checkpoints as PyTorch tensors, and TFRecord files as a PyTorch dataset."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from tensorvfs.checkpoint.checkpoint import Checkpoint
from tensorvfs.checkpoint.frameworks.torch_tensors import share
from tensorvfs.filesystem_api.paths import PathLike
from tensorvfs.runtime.choosing import numeric_tensors
from tensorvfs.runtime.torch_dataset import RecordDataset

if TYPE_CHECKING:
    from tensorvfs.runtime.torch_distributed import StorageReader

__all__ = ["RecordDataset", "StorageReader", "read"]


def __getattr__(name: str) -> Any:
    """``torch.distributed.checkpoint`` is slow to import, and some builds of PyTorch lack it."""
    if name == "StorageReader":
        from tensorvfs.runtime.torch_distributed import StorageReader

        return StorageReader
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def read(
    checkpoint: Checkpoint | PathLike,
    names: Iterable[str] | None = None,
    *,
    device: torch.device | str | int = "cpu",
) -> dict[str, torch.Tensor]:
    """Read tensors into a dict of PyTorch tensors: those named, or all that hold numbers.

    Checksums are verified. On the CPU, no extra copy is made. Another device is filled tensor by
    tensor, so the host never holds the whole checkpoint. A type that PyTorch lacks, such as int4,
    is widened without loss to int8 or float32.
    """
    device = torch.device(device)
    with numeric_tensors(checkpoint, names) as (source, chosen):
        arrays = source.read(chosen).items() if device.type == "cpu" else source.stream(chosen)
        tensors = {name: share(array).to(device) for name, array in arrays}
    return {name: tensors[name] for name in chosen}
