"""From a tree to its structure and its named arrays. docs/nested-state.md has the format."""

from __future__ import annotations

import enum
import math
import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

from tensorvfs.checkpoint.model.arrays import Array
from tensorvfs.checkpoint.model.names import DESCRIPTIONS
from tensorvfs.checkpoint.training.nested.structure import (
    SEQUENCES,
    Container,
    TreePath,
    name_of,
    take_apart,
)
from tensorvfs.checkpoint.writing.inputs import as_array, check_name
from tensorvfs.errors import InvalidArgumentError

MAX_DEPTH = 100


class Flattener:
    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._stored: dict[Hashable, tuple[str, list[int], Any]] = {}
        """By what makes two leaves one: its name, its axes' order, and a leaf that keeps it so."""
        self._ancestors: list[int] = []

    def node(self, value: Any, path: TreePath = ()) -> Any:
        """Describe a value in JSON's types, and note the arrays in it."""
        if container := take_apart(value):
            return self._container(value, container, path)
        try:
            return self._leaf(value, path)
        except (TypeError, ValueError, RuntimeError, InvalidArgumentError) as error:
            raise _refusal(path, error.__cause__ or error) from error

    def _container(self, value: Any, container: Container, path: TreePath) -> Any:
        if id(value) in self._ancestors:
            raise _refusal(path, "it contains itself")
        if len(path) >= MAX_DEPTH:
            raise _refusal(path, f"it is nested more than {MAX_DEPTH} deep, the limit")
        keys = [_key(key, path) for key in container.keys]
        self._ancestors.append(id(value))
        node: dict[str, Any] = {"type": container.kind}
        if container.kind not in SEQUENCES:
            node["keys"] = keys
        children = zip(keys, container.values, strict=True)
        node["values"] = [self.node(child, (*path, key)) for key, child in children]
        if container.kind == "namedtuple":
            node["class"] = f"{type(value).__module__}:{type(value).__qualname__}"
        if container.kind == "OrderedDict" and hasattr(value, "_metadata"):
            # PyTorch's modules read the versions of their layouts from there.
            node["metadata"] = self.node(value._metadata, (*path, "_metadata"))
        self._ancestors.pop()
        return node

    def _leaf(self, value: Any, path: TreePath) -> Any:
        torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
        if isinstance(value, np.ndarray | np.generic):
            return self._numpy(value, path)
        if torch and isinstance(value, torch.Tensor):
            return self._torch(torch, value, path)
        if jax and isinstance(value, jax.Array):
            return self._jax(jax, value, path)
        if isinstance(value, bytes | bytearray):
            kind = "bytes" if isinstance(value, bytes) else "bytearray"
            return {"type": kind, "tensor": self._add(np.frombuffer(value, np.uint8), path)}
        return _scalar(value)

    def _numpy(self, value: Any, path: TreePath) -> Any:
        is_bytes = value.dtype == object and all(isinstance(each, bytes) for each in value.flat)
        if (value.dtype.kind in "OT" and not is_bytes) or value.dtype.names:
            raise TypeError(f"it is an array of the type {value.dtype}")
        node = {"type": "numpy" if isinstance(value, np.ndarray) else "numpy.scalar"}
        if value.dtype.kind in "SU":
            node["strings"] = "str" if value.dtype.kind == "U" else "bytes"
        if isinstance(value, np.generic):
            return node | {"tensor": self._add(np.asarray(value), path)}
        memory = value.__array_interface__["data"][0], value.dtype
        return node | self._tied(value, memory, value.strides, path)

    def _torch(self, torch: Any, value: Any, path: TreePath) -> Any:
        if hasattr(value, "placements") or hasattr(value, "local_shards"):
            raise TypeError(
                "it is spread over several processes; gather it with full_tensor(), or use "
                "torch.distributed.checkpoint, which takes tvfs:// URIs"
            )
        if value.layout != torch.strided or value.is_meta or value.is_quantized or value.is_nested:
            raise TypeError("it is a sparse, quantized, nested or meta tensor, not a dense one")
        is_parameter = isinstance(value, torch.nn.Parameter)
        node: dict[str, Any] = {"type": "torch.Parameter" if is_parameter else "torch"}
        if value.requires_grad:
            node["requires_grad"] = True
        memory = value.device, value.data_ptr(), value.dtype, value.is_conj(), value.is_neg()
        return node | self._tied(value, memory, value.stride(), path)

    def _jax(self, jax: Any, value: Any, path: TreePath) -> Any:
        if isinstance(value, jax.core.Tracer):
            raise TypeError("it is being traced; save outside of jit")
        if not (value.is_fully_addressable or value.is_fully_replicated):
            raise TypeError(
                "it is spread over several processes; gather it with multihost_utils."
                "process_allgather, or let each process add its slices through a "
                "tensorvfs.CheckpointCoordinator"
            )
        node: dict[str, Any] = {"type": "jax"}
        data = value
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            node = {"type": "jax.key", "impl": str(jax.random.key_impl(value))}
            data = jax.random.key_data(value)
        elif value.weak_type:
            node["weak"] = True
        if id(value) not in self._stored:
            self._stored[id(value)] = self._add(data, path), [], value
        return node | {"tensor": self._stored[id(value)][0]}

    def _tied(self, value: Any, memory: Hashable, strides: Any, path: TreePath) -> dict[str, Any]:
        """Store an array unless one on the same memory is stored, be it transposed."""
        if 0 in value.shape:
            return {"tensor": self._add(value, path)}
        axes = list(zip(strides, value.shape, strict=True))
        order = sorted(range(len(axes)), key=axes.__getitem__)
        identity = memory, *sorted(axes)
        if identity not in self._stored:
            self._stored[identity] = self._add(value, path), order, value
        name, stored_order, _ = self._stored[identity]
        if order == stored_order:
            return {"tensor": name}
        return {"tensor": name, "axes": [stored_order[order.index(n)] for n in range(len(order))]}

    def _add(self, value: Any, path: TreePath) -> str:
        name = readable = name_of(path) or "value"
        tries = 1
        while name in self.arrays or name in DESCRIPTIONS:
            name = f"{readable}~{(tries := tries + 1)}"
        check_name(name)
        self.arrays[name] = as_array(name, value)[1]
        return name


def _scalar(value: Any) -> Any:
    kind = type(value)
    if kind is float and not math.isfinite(value):
        return {"type": "float", "text": repr(value)}
    if kind is complex:
        return {"type": "complex", "text": repr(value)}
    if kind is int and abs(value) > 1 << 53:  # Other readers of JSON would round it.
        return {"type": "int", "text": hex(value)}
    is_text = isinstance(value, str) and not isinstance(value, enum.Enum)
    if value is None or kind in (bool, int, float) or is_text:
        return value
    advice = "; save its state_dict()" if hasattr(value, "state_dict") else ""
    raise TypeError(f"it is of the type {kind.__module__}.{kind.__qualname__}{advice}")


def _key(key: Any, path: TreePath) -> Any:
    if isinstance(key, bool | enum.Enum) or not isinstance(key, str | int | np.integer):
        raise _refusal(path, f"its key {key!r} is neither text nor an integer")
    return str(key) if isinstance(key, str) else int(key)


def _refusal(path: TreePath, reason: object) -> InvalidArgumentError:
    where = repr(name_of(path)) if path else "the state"
    return InvalidArgumentError(f"{where} cannot be saved: {reason}", operation="save_state")
