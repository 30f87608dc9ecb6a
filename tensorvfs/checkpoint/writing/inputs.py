"""Whatever people hold tensors in, as a ``TensorSet``."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorvfs.base.buffers import allocate
from tensorvfs.base.threads import run_all
from tensorvfs.checkpoint.checkpoint import Checkpoint
from tensorvfs.checkpoint.engine.handle import SourceHandle
from tensorvfs.checkpoint.formats.tensorflow.v2_writer import name_fault
from tensorvfs.checkpoint.model import dtypes
from tensorvfs.checkpoint.model.arrays import Array, byte_view, object_array
from tensorvfs.checkpoint.model.boxes import runs
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.model.dtypes import STRING, VARIANT, DType
from tensorvfs.checkpoint.tensor import Tensor
from tensorvfs.checkpoint.tensor_sets import (
    LARGEST_WINDOW,
    FlatArrays,
    Merged,
    Renamed,
    StoredTensors,
    TensorSet,
)
from tensorvfs.errors import InvalidArgumentError

if TYPE_CHECKING:
    from tensorvfs.checkpoint.frameworks.torch_tensors import PinnedMemory

_COPIED_BYTES = 1 << 20
_CONVERTED_BYTES = 8 << 20
_SNAPSHOT_PIECE_BYTES = 16 << 20
_SNAPSHOT_THREADS = 4


class ArrayTensors(TensorSet):
    """Arrays in memory. One that is not laid out as it is stored is converted piece by piece."""

    def __init__(self, arrays: Mapping[str, tuple[DType, Array]], may_change: bool = True) -> None:
        self._arrays, self._may_change = arrays, may_change
        self._specs = {name: Spec(dtype, array.shape) for name, (dtype, array) in arrays.items()}

    def nbytes(self, name: str) -> int:
        dtype, array = self._arrays[name]
        return array.nbytes if dtype.size else sum(len(each) + 2 for each in array.flat) + 4

    def subset(self, names: Sequence[str]) -> TensorSet:
        return ArrayTensors({name: self._arrays[name] for name in names}, self._may_change)

    def stream(self, names: Sequence[str], window: int = LARGEST_WINDOW) -> Iterator[FlatArrays]:
        return (self._flat_arrays(*self._arrays[name]) for name in names)

    def _flat_arrays(self, dtype: DType, array: Array) -> FlatArrays:
        is_as_stored = array.flags.c_contiguous and array.dtype.isnative
        if not dtype.size or (is_as_stored and not self._may_change):
            yield array.reshape(-1)
        elif is_as_stored:
            # Training may change the array meanwhile, and a checksum of it must still hold. Unlike
            # numpy's copy, this one keeps the GIL, which takes 5 ms to get back from a busy thread.
            view = byte_view(array)
            for start in range(0, len(view) or 1, _COPIED_BYTES):
                yield np.frombuffer(bytes(view[start : start + _COPIED_BYTES]), array.dtype)
        else:
            for box in runs(array.shape, _CONVERTED_BYTES // dtype.size):
                yield np.array(array[box.slices()], dtype.dtype, order="C").reshape(-1)


class Snapshot:
    """Memory that each copy takes over from the last, since fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self._copies: dict[str, Array] = {}
        self._pinned: PinnedMemory | None = None

    def take(self, values: Mapping[str, Any]) -> dict[str, tuple[DType, Array]]:
        """Copy the values. Nobody may still be reading the copies that were returned before."""
        on_gpu = {name: each for name, each in values.items() if _is_on_gpu(each)}
        arrays = {name: as_array(name, each) for name, each in values.items() if name not in on_gpu}
        copies = self._copy({name: array for name, (_, array) in arrays.items()})
        taken = {name: (dtype, copies[name]) for name, (dtype, _) in arrays.items()}
        if on_gpu:
            from tensorvfs.checkpoint.frameworks.torch_tensors import PinnedMemory

            self._pinned = self._pinned or PinnedMemory()
            taken |= {n: as_array(n, each) for n, each in self._pinned.copy(on_gpu).items()}
        return taken

    def _copy(self, arrays: Mapping[str, Array]) -> Mapping[str, Array]:
        self._copies = {
            name: copy
            for name, copy in self._copies.items()
            if name in arrays
            and (copy.shape, copy.dtype) == (arrays[name].shape, arrays[name].dtype)
        }
        pieces = []
        for name, array in arrays.items():
            if name not in self._copies:
                self._copies[name] = _empty_like(array)
            for box in runs(array.shape, _SNAPSHOT_PIECE_BYTES // array.itemsize):
                index: Any = (*box.slices(), ...)  # The dots keep a scalar an array.
                pieces.append((self._copies[name][index], array[index]))
        run_all(lambda piece: np.copyto(*piece), pieces, _SNAPSHOT_THREADS)
        return self._copies


def _empty_like(array: Array) -> Array:
    if array.dtype.hasobject or not array.size:
        return np.empty_like(array)
    return np.frombuffer(allocate(array.nbytes), array.dtype).reshape(array.shape)


def as_tensor_set(tensors: Mapping[str, Any], *, snapshot: Snapshot | None = None) -> TensorSet:
    """Check names and values before anything is written. A snapshot copies arrays."""
    if isinstance(tensors, Checkpoint):
        return StoredTensors(tensors._handle)
    if not hasattr(tensors, "items"):
        kind = type(tensors).__name__
        raise InvalidArgumentError(f"the tensors must be a mapping from names, not a {kind}")
    values = {}
    lazy: dict[SourceHandle, dict[str, str]] = {}
    for name, value in tensors.items():
        check_name(name)
        if isinstance(value, Tensor):
            lazy.setdefault(value._handle, {})[name] = value.name
        else:
            values[name] = value
    arrays = snapshot.take(values) if snapshot else {n: as_array(n, v) for n, v in values.items()}
    stored = [Renamed(StoredTensors(handle), origins) for handle, origins in lazy.items()]
    held = ArrayTensors(arrays, may_change=not snapshot)
    return Merged(held, *stored) if stored else held


def check_name(name: object) -> None:
    if not isinstance(name, str):
        raise InvalidArgumentError(f"a tensor's name must be a str, not {name!r}")
    if fault := name_fault(name):
        raise InvalidArgumentError(fault)


def as_array(name: str, value: Any) -> tuple[DType, Array]:
    """Return a value's type, and an array that shares its memory if it can."""
    if isinstance(value, Mapping):
        raise InvalidArgumentError(
            f"{name!r} is a dict, not a tensor; only save_state takes nested ones"
        )
    try:
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError("a checkpoint cannot hold a mask")
        if hasattr(value, "placements"):
            raise TypeError("it is a DTensor, which only save_state takes")
        if _is_torch(value):
            from tensorvfs.checkpoint.frameworks.torch_tensors import as_numpy

            return declared_type(value), as_numpy(value)
        if isinstance(value, bytes | str):
            value = np.array(value, object)  # numpy's own string types drop trailing nulls.
        array = np.asarray(value)
        if array.dtype.kind in "SUT" and isinstance(value, list | tuple):
            array = np.array(value, object)
        if array.dtype.kind in "OSUT":
            return STRING, _as_strings(array)
        if (fields := array.dtype.names) and not fields[1:]:
            # This is how TensorFlow spells a quantized type in numpy.
            named = dtypes.BY_NAME.get(fields[0], VARIANT)
            if named.is_quantized and array.dtype[0].name == named.dtype.name:
                return named, array[fields[0]]
        dtype = _from_numpy(array.dtype)
        declared = dtypes.BY_NAME.get(getattr(getattr(value, "dtype", None), "name", ""), dtype)
        return declared if declared.is_quantized else dtype, array
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"tensor {name!r} cannot be saved: {error}") from error


def declared_type(array: Any) -> DType:
    """Return the type of a framework's array, without fetching it from its device."""
    return _named(str(array.dtype).removeprefix("torch."))


@lru_cache
def _from_numpy(dtype: np.dtype[Any]) -> DType:
    return _named(dtype.name)


def _named(name: str) -> DType:
    dtype = dtypes.dtype_named(name)
    if not dtype.size:
        raise TypeError(f"TensorFlow has no type for {name}")
    return dtype


def _is_torch(value: Any) -> bool:
    return hasattr(value, "detach") and hasattr(value, "resolve_conj")


def _is_on_gpu(value: Any) -> bool:
    return _is_torch(value) and value.is_cuda and not hasattr(value, "placements")


def _as_strings(array: Array) -> Array:
    elements = array.reshape(-1).tolist()
    for element in elements:
        if not isinstance(element, bytes | str):
            kind = type(element).__name__
            raise TypeError(f"it holds a {kind}, and only numbers, bytes and str can be stored")
    encoded = [each.encode() if isinstance(each, str) else each for each in elements]
    return object_array(encoded).reshape(array.shape)
