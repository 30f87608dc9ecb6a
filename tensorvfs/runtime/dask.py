"""Dask: a tensor as a lazy array, and a cluster for the checkpoint tools."""

from __future__ import annotations

import warnings
from importlib import import_module
from typing import Any

import numpy as np

from tensorvfs.checkpoint.tasks import Portable
from tensorvfs.checkpoint.tensor import Tensor
from tensorvfs.errors import InvalidArgumentError, UnavailableError, UnimplementedError

__all__ = ["as_array"]


def as_array(tensor: Tensor, chunks: Any = None) -> Any:
    """Return a tensor as a Dask array, in which each chunk reads only its own elements.

    By default, a chunk is a run of rows. If the file has block checksums, each chunk verifies the
    blocks that it touches.
    """
    dask_array = _import("dask.array")
    if chunks is None:
        is_cut = tensor.dtype.size and tensor.size
        chunks = tuple("auto" if is_cut and axis == 0 else -1 for axis in range(tensor.ndim))
    meta = np.empty((0,) * tensor.ndim, tensor.dtype.dtype)
    return dask_array.from_array(_Slicer(tensor), chunks, name=False, fancy=False, meta=meta)


def connect(address: str, *, timeout: float = 10) -> Any:
    """Give a ``distributed.Client`` for a scheduler, to pass to a tool as its ``executor``."""
    distributed = _import("distributed")
    try:
        client = distributed.Client(address, timeout=timeout, set_as_default=False)
    except OSError as error:
        raise UnavailableError(f"no Dask scheduler answers at {address}") from error
    except ValueError as error:
        raise InvalidArgumentError(f"{address!r} is not a scheduler's address: {error}") from error
    if not client.nthreads():
        warnings.warn(f"the cluster at {address} has no workers; tasks wait for one", stacklevel=2)
    return client


class _Slicer:
    """What dask needs of an array. Unlike a tensor, it takes the plugins along to a worker."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.ndim, self.dtype = tensor.shape, tensor.ndim, tensor.dtype.dtype
        self._read = Portable(Tensor.__getitem__, tensor)

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self._read(index), self.dtype)


def _import(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise UnimplementedError(f"Dask needs the extra tensorvfs[dask] ({error})") from error
