"""Checkpoints of any format as JAX arrays, on one device or sharded over many."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import jax
from jax.sharding import Sharding

from tensorvfs.checkpoint.checkpoint import Checkpoint, entry
from tensorvfs.checkpoint.frameworks.jax_arrays import place
from tensorvfs.checkpoint.tensor import Tensor
from tensorvfs.filesystem_api.paths import PathLike
from tensorvfs.runtime.choosing import numeric_tensors

__all__ = ["read"]

_Shardings: TypeAlias = Sharding | Mapping[str, Sharding] | Callable[[Tensor], Sharding | None]


def read(
    checkpoint: Checkpoint | PathLike,
    names: Iterable[str] | None = None,
    *,
    sharding: _Shardings | None = None,
) -> dict[str, jax.Array]:
    """Read tensors into a dict of JAX arrays: those named, or all that hold numbers.

    ``sharding`` is one for all tensors, a mapping by name, or a function of each ``Tensor``. A
    tensor without one goes to the default device. Each process reads only the slices that its own
    devices hold, and verifies every checksum whose bytes it reads in full.
    """
    with numeric_tensors(checkpoint, names) as (source, chosen):
        if isinstance(sharding, Mapping):
            for name in sharding:
                entry(source, name)  # A misspelt name would otherwise fill one device.
        return place(source, {name: _sharding_of(each, sharding) for name, each in chosen.items()})


def _sharding_of(tensor: Tensor, shardings: _Shardings | None) -> Sharding | None:
    if isinstance(shardings, Mapping):
        return shardings.get(tensor.name)
    return shardings(tensor) if callable(shardings) else shardings
