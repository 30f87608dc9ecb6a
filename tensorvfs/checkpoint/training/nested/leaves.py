"""Reads the arrays of a tree together, and gives each leaf its framework and its devices."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from tensorvfs.base.threads import Job
from tensorvfs.checkpoint.checkpoint import Checkpoint
from tensorvfs.checkpoint.model.arrays import Array

ARRAY_TYPES = ("numpy", "numpy.scalar", "number", "torch", "torch.Parameter", "jax", "jax.key")


def is_array(value: Any) -> bool:
    return _framework_of(value) is not None


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(value, getattr(module, "DTensor", ()))


def is_spread_jax_array(value: Any) -> bool:
    """Tell whether a JAX array, or a template for one, has values that only other processes see."""
    if _framework_of(value) != "jax" or isinstance(value, sys.modules["jax"].core.Tracer):
        return False
    sharding = value.sharding
    return not (sharding is None or sharding.is_fully_replicated or sharding.is_fully_addressable)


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
    if is_dtensor(like):
        return like.device_mesh, like.placements, like.device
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
        self._dtensors: dict[tuple[str, Any], Any] = {}
        """The template for each tensor and placement, until ``read`` puts the result there."""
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
        is_direct = "axes" not in node and not is_held
        if is_direct and is_dtensor(like):
            self._dtensors[name, placement] = like
            make = partial(self._torch, node, lambda: self._dtensors[name, placement], like)
        elif (
            is_direct
            and framework == "jax"
            and self._shardings.setdefault(name, placement) == placement
        ):
            make = partial(self._jax, node, lambda: self._placed[name])
        else:
            self._names |= {} if is_held else {name: None}
            make = partial(self._from_array, node, framework, like)
        identity = framework, placement, type(like).__name__, repr(sorted(node.items()))
        return partial(self._once, identity, make)

    def read(self) -> None:
        wholes = Job(partial(self._checkpoint.read, self._names))
        try:  # The frameworks' settings, such as the current device, belong to this thread.
            if self._shardings:
                from tensorvfs.checkpoint.frameworks.jax_arrays import place

                self._placed = place(self._checkpoint, self._shardings)
            if self._dtensors:
                from tensorvfs.checkpoint.frameworks.torch_tensors import read_like

                likes = [
                    (self._checkpoint[name], like) for (name, _), like in self._dtensors.items()
                ]
                self._dtensors = dict(zip(self._dtensors, read_like(likes), strict=True))
        except Exception:
            wholes.wait()
            raise
        self._arrays |= wholes.take()

    def convert(self, array: Array, like: Any) -> Any:
        """Give a Python scalar, or an array that is in memory, the kind and place of a template."""
        framework, placement = _framework_of(like), _placement_of(like)
        if is_dtensor(like):
            from tensorvfs.checkpoint.frameworks.torch_tensors import cut_like

            return cut_like(array, like)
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
        if framework == "torch" and not is_dtensor(like):
            return self._torch(node, partial(self._on_device, node, array, like), like)
        if strings := node.get("strings"):
            array = array.astype(bytes)
            array = np.asarray(np.char.decode(array, "utf-8")) if strings == "str" else array
        if "axes" in node:
            array = array.transpose(node["axes"])
        if is_dtensor(like):
            return self._torch(node, lambda: self.convert(array, like), like)
        if like is None and framework == "jax":
            like = sys.modules["jax"].ShapeDtypeStruct(array.shape, array.dtype)
        if framework == "jax":
            return self._jax(node, lambda: self.convert(array, like))
        is_scalar = node["type"] == "numpy.scalar" if like is None else isinstance(like, np.generic)
        return array[()] if is_scalar else array

    def _on_device(self, node: dict[str, Any], array: Array, like: Any) -> Any:
        from tensorvfs.checkpoint.frameworks.torch_tensors import share

        device = str(_placement_of(like) or "cpu")
        tensor = self._once((node["tensor"], device), lambda: share(array).to(device)).detach()
        return tensor.permute(node["axes"]) if "axes" in node else tensor

    def _torch(self, node: dict[str, Any], placed: Callable[[], Any], like: Any) -> Any:
        import torch

        tensor = placed()
        if like is None:
            is_parameter, wants_grad = node["type"] == "torch.Parameter", "requires_grad" in node
        else:
            is_parameter, wants_grad = isinstance(like, torch.nn.Parameter), like.requires_grad
        if is_parameter:
            return torch.nn.Parameter(tensor, wants_grad)
        return tensor.detach().requires_grad_() if wants_grad else tensor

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
