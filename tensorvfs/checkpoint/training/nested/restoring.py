"""From a structure, and perhaps a template, back to a tree.

One pass compares the two and notes what to read. It gives a function that builds the tree, to be
called once the arrays are in.
"""

from __future__ import annotations

import copy
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensorvfs.checkpoint.checkpoint import Checkpoint
from tensorvfs.checkpoint.model.dtypes import DType, dtype_named
from tensorvfs.checkpoint.prefixes import name_list
from tensorvfs.checkpoint.training.nested.leaves import ARRAY_TYPES, Leaves, is_array
from tensorvfs.checkpoint.training.nested.structure import (
    SEQUENCES,
    Container,
    TreeKey,
    TreePath,
    name_of,
    put_together,
    scalar_of,
    take_apart,
)
from tensorvfs.errors import DataLossError, InvalidArgumentError

Build: TypeAlias = Callable[[], Any]

_CONTAINERS = (*SEQUENCES, "namedtuple", "dict", "OrderedDict", "Counter")
_ORDERED = (*SEQUENCES, "namedtuple")


class Restorer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._leaves = Leaves(checkpoint)
        self._mismatches: dict[str, list[str]] = {}
        self._lost: list[str] = []

    def plan(self, node: Any, like: Any, path: TreePath = ()) -> Build:
        """Without a template, or below a None in it, all comes back as it was saved."""
        kind = node["type"] if isinstance(node, dict) else None
        template = take_apart(like)
        if kind in _CONTAINERS and (template or like is None):
            return self._container(node, template, path)
        if node is None and template and _is_hollow(like):
            return lambda: copy.deepcopy(like)
        if kind in _CONTAINERS or template:
            return self._mismatch("of another kind", path)
        if kind in (*ARRAY_TYPES, "bytes", "bytearray"):
            return self._array(node, like, path)
        value = scalar_of(node)
        if not is_array(like):
            return lambda: value
        if value is None:
            return self._mismatch("missing from the checkpoint", path)
        if isinstance(value, str):
            return self._mismatch("of another kind", path)
        if like.shape:
            return self._mismatch("of another shape", path, f" (a scalar, not {list(like.shape)})")
        return lambda: self._leaves.convert(np.asarray(value), like)

    def restore(self, build: Build) -> Any:
        """Raise unless all fits. Then read the arrays, and build the tree."""
        uri = self._checkpoint.uri
        if self._lost:
            message = f"the state refers to tensors that are gone: {name_list(self._lost)}"
            raise DataLossError(message, operation="load_state", uri=uri)
        if self._mismatches:
            lists = (f"\n  {how}: {name_list(paths)}" for how, paths in self._mismatches.items())
            message = "the state does not fit the template" + "".join(lists)
            raise InvalidArgumentError(message, operation="load_state", uri=uri)
        self._leaves.read()
        return build()

    def _container(self, node: dict[str, Any], template: Container | None, path: TreePath) -> Build:
        kind, children = node["type"], node["values"]
        keys: Sequence[TreeKey] = range(len(children)) if kind in SEQUENCES else node["keys"]
        if template is None:
            pairs = zip(keys, children, strict=True)
            builds = [self.plan(child, None, (*path, key)) for key, child in pairs]
            refill: Callable[[list[Any]], Any] = partial(
                put_together, kind, keys, class_name=node.get("class", "")
            )
        else:
            builds, refill = self._fitted(kind, keys, children, template, path), template.refill
        metadata = self.plan(node.get("metadata"), None, path)

        def build() -> Any:
            container = refill([each() for each in builds])
            # It tells the layout of what was saved, so it replaces a template's own.
            if "metadata" in node and isinstance(container, OrderedDict):
                vars(container)["_metadata"] = metadata()
            return container

        return build

    def _fitted(
        self,
        kind: str,
        keys: Sequence[TreeKey],
        children: list[Any],
        template: Container,
        path: TreePath,
    ) -> list[Build]:
        wanted = template.keys
        kinds = {kind, template.kind}
        if kinds <= set(_ORDERED) and kinds != {"namedtuple"}:  # A plain sequence has no names.
            keys, wanted = range(len(children)), range(len(wanted))
        saved, likes = (
            dict(zip(keys, children, strict=True)),
            dict(zip(wanted, template.values, strict=True)),
        )
        # Other libraries store an integer key as text, and leave out empty containers.
        for key in likes:
            if key not in saved and str(key) in saved and str(key) not in likes:
                saved[key] = saved.pop(str(key))
        for key in saved:
            if key not in likes:
                self._mismatch("extra in the checkpoint", (*path, key))
        return [
            self.plan(saved.get(key), like, (*path, key))
            if key in saved or _is_hollow(like)
            else self._mismatch("missing from the checkpoint", (*path, key))
            for key, like in likes.items()
        ]

    def _array(self, node: dict[str, Any], like: Any, path: TreePath) -> Build:
        name = node["tensor"]
        if isinstance(name, np.ndarray):
            dtype, shape = dtype_named(name.dtype.name), name.shape
        elif name in self._checkpoint:
            dtype, shape = self._checkpoint[name].dtype, self._checkpoint[name].shape
        else:
            self._lost.append(name)
            return type(None)
        shape = tuple(shape[axis] for axis in node.get("axes", range(len(shape))))
        if node["type"] == "jax.key":
            shape = shape[:-1]
        if hasattr(like, "placements"):
            return self._mismatch("a DTensor in the template, which cannot be filled", path)
        if is_array(like):
            if not _can_hold(like, node, dtype):
                return self._mismatch("of another kind", path)
            if tuple(like.shape) != shape:
                return self._mismatch(
                    "of another shape", path, f" ({list(shape)}, not {list(like.shape)})"
                )
        elif like is not None and shape and node["type"] in ARRAY_TYPES:
            return self._mismatch("of another shape", path, f" ({list(shape)}, not a scalar)")
        return self._leaves.want(node, like if is_array(like) else None)

    def _mismatch(self, how: str, path: TreePath, detail: str = "") -> Build:
        self._mismatches.setdefault(how, []).append((name_of(path) or "the root") + detail)
        return type(None)


def _is_hollow(like: Any) -> bool:
    """Tell whether a template is containers alone, so that there is nothing to fill."""
    container = take_apart(like)
    return container is not None and all(map(_is_hollow, container.values))


def _can_hold(like: Any, node: dict[str, Any], dtype: DType) -> bool:
    if node["type"] not in ARRAY_TYPES or (node["type"] == "jax.key") != _is_key(like):
        return False
    if getattr(like, "requires_grad", False):
        return dtype.is_floating or dtype.is_complex
    return bool(dtype.size) or isinstance(like, np.ndarray | np.generic)  # Only numpy has text.


def _is_key(like: Any) -> bool:
    jax = sys.modules.get("jax")
    is_jax = jax and isinstance(like, jax.Array | jax.ShapeDtypeStruct)
    return bool(jax and is_jax and jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key))
