"""Reads the arrays of a tree together, and gives each leaf its framework and its devices."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from tensorvfs.checkpoint.checkpoint import Checkpoint
from tensorvfs.checkpoint.model.arrays import Array

ARRAY_TYPES = ("numpy", "numpy.scalar", "number", "torch", "torch.Parameter", "jax", "jax.key")


def is_array(value: Any) -> bool:
    return _framework_of(value) is not None


def _framework_of(value: Any) -> str | None:
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if isinstance(value, np.ndarray | np.generic):
        return "numpy"
    if torch and isinstance(value, torch.Tensor):
        return "torch"
    if jax and isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        return "jax"
    return None


def _placement_of(like: Any) -> Any:
    """Return a template's device or sharding, or None for the default."""
    if _framework_of(like) == "torch":
        return None if like.is_meta else like.device
    # An array that JAX was free to move has to stay so.
    return getattr(like, "sharding", None) if getattr(like, "committed", True) else None


class Leaves:
    """Leaves that are stored once, and go to one place, come back on the same memory."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._names: dict[str, None] = {}
        self._shardings: dict[str, Any] = {}
        self._arrays: dict[str, Array] = {}
        self._placed: dict[str, Any] = {}
        self._made: dict[Hashable, Any] = {}

    def want(self, node: dict[str, Any], like: Any) -> Callable[[], Any]:
        """Note a leaf. What this gives makes it, after ``read``."""
        if is_held := isinstance(node["tensor"], np.ndarray):  # It came with the structure.
            self._arrays[f"\0{len(self._arrays)}"] = node["tensor"]
            node = node | {"tensor": next(reversed(self._arrays))}
        name, placement = node["tensor"], _placement_of(like)
        framework = _framework_of(like) or node["type"].partition(".")[0]
        # Only its first sharding is read slice by slice.
        is_direct = framework == "jax" and "axes" not in node and not is_held
        if is_direct and self._shardings.setdefault(name, placement) == placement:
            make = partial(self._jax, node, lambda: self._placed[name])
        else:
            self._names |= {} if is_held else {name: None}
            make = partial(self._from_array, node, framework, like)
        identity = framework, placement, type(like).__name__, repr(sorted(node.items()))
        return partial(self._once, identity, make)

    def read(self) -> None:
        self._arrays |= self._checkpoint.read(self._names)
        if self._shardings:
            from tensorvfs.checkpoint.frameworks.jax_arrays import place

            self._placed = place(self._checkpoint, self._shardings)

    def convert(self, array: Array, like: Any) -> Any:
        """Give a Python scalar, or an array that is in memory, the kind and place of a template."""
        framework, placement = _framework_of(like), _placement_of(like)
        if framework == "torch":
            from tensorvfs.checkpoint.frameworks.torch_tensors import share

            return share(array).to(placement or "cpu")
        if framework == "jax":
            import jax

            from tensorvfs.checkpoint.frameworks.jax_arrays import in_jax_precision

            return jax.device_put(in_jax_precision("of the state", array), placement)
        return array[()] if isinstance(like, np.generic) else array

    def _once(self, identity: Hashable, make: Callable[[], Any]) -> Any:
        if identity not in self._made:
            self._made[identity] = make()
        return self._made[identity]

    def _from_array(self, node: dict[str, Any], framework: str, like: Any) -> Any:
        array = self._arrays[node["tensor"]]
        if framework in ("bytes", "bytearray"):
            return array.tobytes() if framework == "bytes" else bytearray(array.data)
        if framework == "number":
            return array.item()
        if framework == "torch":
            return self._torch(node, array, like)
        if strings := node.get("strings"):
            array = array.astype(bytes)
            array = np.asarray(np.char.decode(array, "utf-8")) if strings == "str" else array
        if "axes" in node:
            array = array.transpose(node["axes"])
        if like is None and framework == "jax":
            like = sys.modules["jax"].ShapeDtypeStruct(array.shape, array.dtype)
        if framework == "jax":
            return self._jax(node, lambda: self.convert(array, like))
        is_scalar = node["type"] == "numpy.scalar" if like is None else isinstance(like, np.generic)
        return array[()] if is_scalar else array

    def _torch(self, node: dict[str, Any], array: Array, like: Any) -> Any:
        import torch

        from tensorvfs.checkpoint.frameworks.torch_tensors import share

        device = _placement_of(like) or torch.device("cpu")
        tensor = self._once((node["tensor"], device), lambda: share(array).to(device)).detach()
        if "axes" in node:
            tensor = tensor.permute(node["axes"])
        if like is None:
            is_parameter, wants_grad = node["type"] == "torch.Parameter", "requires_grad" in node
        else:
            is_parameter, wants_grad = isinstance(like, torch.nn.Parameter), like.requires_grad
        return (
            torch.nn.Parameter(tensor, wants_grad)
            if is_parameter
            else tensor.requires_grad_(wants_grad)
        )

    def _jax(self, node: dict[str, Any], placed: Callable[[], Any]) -> Any:
        import jax

        array = placed()
        if node["type"] == "jax.key":
            return jax.random.wrap_key_data(array, impl=node["impl"])
        if node.get("weak") and not array.ndim:  # Else it would promote what it is combined with.
            weak = jax.numpy.asarray(array.item())
            if weak.dtype == array.dtype:
                return jax.device_put(weak, _placement_of(array))
        return array
