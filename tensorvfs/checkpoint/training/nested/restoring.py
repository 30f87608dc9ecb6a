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
from tensorvfs.checkpoint.training.nested.leaves import ARRAY_TYPES, Leaves, is_array, is_dtensor
from tensorvfs.checkpoint.training.nested.structure import (
    CONTAINERS,
    PER_RANK,
    SEQUENCES,
    Container,
    PerRank,
    TreeKey,
    TreePath,
    children_of,
    name_of,
    plain_value,
    put_together,
    take_apart,
)
from tensorvfs.errors import DataLossError, FailedPreconditionError, InvalidArgumentError

Build: TypeAlias = Callable[[], Any]

_ORDERED = (*SEQUENCES, "namedtuple")


class Restorer:
    """Restores for one rank among so many. If it is partial, the checkpoint may hold more."""

    def __init__(self, checkpoint: Checkpoint, rank: int, size: int, is_partial: bool) -> None:
        self._checkpoint, self._rank, self._size = checkpoint, rank, size
        self._is_partial = is_partial
        self._of_other_ranks: dict[str, int] = {}
        self._leaves = Leaves(checkpoint)
        self._mismatches: dict[str, list[str]] = {}
        self._lost: list[str] = []

    def plan(self, node: Any, like: Any, path: TreePath = ()) -> Build:
        """Without a template, or below a None in it, all comes back as it was saved."""
        kind = node["type"] if isinstance(node, dict) else None
        if kind == PER_RANK:
            return self._per_rank(node["values"], like, path)
        if isinstance(like, PerRank):
            return self._mismatch("not saved as a PerRank", path)
        template = take_apart(like := _without_idle_parameters(like, node))
        if kind in CONTAINERS and (template or like is None):
            return self._container(node, template, path)
        if node is None and template and _is_hollow(like):
            return lambda: copy.deepcopy(like)
        if kind in CONTAINERS or template:
            return self._mismatch("of another kind", path)
        if kind in (*ARRAY_TYPES, "bytes", "bytearray"):
            return self._array(node, like, path)
        value = plain_value(node, like)
        if not is_array(like):
            return lambda: value
        if value is None:
            return self._mismatch("missing from the checkpoint", path)
        if type(value) not in (bool, int, float, complex):
            return self._mismatch("of another kind", path)
        if like.shape:
            return self._mismatch("of another shape", path, f" (a scalar, not {list(like.shape)})")
        return lambda: self._leaves.convert(np.asarray(value), like)

    def read(self) -> None:
        """Raise unless all that was planned fits. Then read the arrays."""
        uri = self._checkpoint.uri
        if self._lost:
            message = f"the state refers to tensors that are gone: {name_list(self._lost)}"
            raise DataLossError(message, operation="load_state", uri=uri)
        if self._of_other_ranks:
            message = (
                f"{name_list(list(self._of_other_ranks))} was saved as a PerRank by "
                f"{max(self._of_other_ranks.values())} ranks, and this job has {self._size}. "
                "To get every rank's value as a list, put PerRank.ALL there in the template. To "
                "go on without it, pass partial=True and a template that leaves it out, such as "
                "{'model': None}"
            )
            raise FailedPreconditionError(message, operation="load_state", uri=uri)
        if self._mismatches:
            lists = (f"\n  {how}: {name_list(paths)}" for how, paths in self._mismatches.items())
            message = "the state does not fit the template" + "".join(lists)
            raise InvalidArgumentError(message, operation="load_state", uri=uri)
        self._leaves.read()

    def _per_rank(self, nodes: list[Any], like: Any, path: TreePath) -> Build:
        if like is PerRank.ALL:
            builds = [self.plan(node, None, (*path, rank)) for rank, node in enumerate(nodes)]
            return lambda: [each() for each in builds]
        if len(nodes) != self._size:
            self._of_other_ranks[name_of(path) or "the root"] = len(nodes)
            return type(None)
        if not (like is None or isinstance(like, PerRank)):
            return self.plan(nodes[self._rank], like, path)
        build = self.plan(nodes[self._rank], None if like is None else like.value, path)
        return lambda: PerRank(build())

    def _container(self, node: dict[str, Any], template: Container | None, path: TreePath) -> Build:
        kind, children = node["type"], node["values"]
        is_keyed = kind not in SEQUENCES
        keys = list(map(plain_value, node["keys"])) if is_keyed else range(len(children))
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
        # Other libraries store a key as text, and leave out empty containers.
        spelt = {str(key): key for key in saved if key not in likes}
        for key in likes:
            if key not in saved and str(key) in spelt:
                saved[key] = saved.pop(spelt.pop(str(key)))
        # An empty container, such as a new optimizer's state, is no request to leave all out.
        for key in () if self._is_partial and likes else saved:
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
        if is_dtensor(like):
            from tensorvfs.checkpoint.frameworks.torch_tensors import layout_of

            try:
                layout_of(like)
            except TypeError as error:
                return self._mismatch("a DTensor that cannot be filled", path, f" ({error})")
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


def _without_idle_parameters(like: Any, node: Any) -> Any:
    """Drop from an optimizer's template the parameters that had no state, having had no gradient.

    PyTorch's ``get_state_dict`` makes up a state for every parameter of a new optimizer.
    """
    if not (type(like) is dict and like.keys() == {"state", "param_groups"}):
        return like
    saved = dict(children_of(node))
    if not (saved.keys() == like.keys() and isinstance(like["state"], dict)):
        return like
    groups = (dict(children_of(group)) for _, group in children_of(saved["param_groups"]))
    listed = {str(name) for group in groups for _, name in children_of(group.get("params"))}
    idle = listed - {str(key) for key, _ in children_of(saved["state"])}
    return like | {"state": {k: each for k, each in like["state"].items() if str(k) not in idle}}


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
