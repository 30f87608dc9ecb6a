"""``tree``: sizes and parameter counts, rolled up by scope."""

from __future__ import annotations

import math
import re
import warnings
from dataclasses import dataclass, field

from tensorvfs.checkpoint.model.names import (
    DESCRIPTIONS,
    VALUE_SUFFIX,
    Patterns,
    natural_order,
    scopes_of,
    select,
)
from tensorvfs.checkpoint.tools.inputs import Readable, open_input
from tensorvfs.checkpoint.tools.optimizer_state import optimizer_state
from tensorvfs.errors import DataLossError, NotFoundError

_DEEPEST_SCOPE = 64
_BOOKKEEPING = re.compile(r"global_step|save_counter/\.ATTRIBUTES/VARIABLE_VALUE")


@dataclass
class Scope:
    """A group of tensors, with their total size. If it is a single tensor, it has a ``key``."""

    name: str
    parameters: int = 0
    nbytes: int = 0
    tensors: int = 0
    key: str | None = None
    dtype: str | None = None
    shape: list[int] | None = None
    variable_name: str | None = None
    """From the object graph."""
    children: list[Scope] = field(default_factory=list)


def tree(source: Readable, *, include: Patterns = (), exclude: Patterns = ()) -> list[Scope]:
    """Group a checkpoint's tensors by scope, and add up their sizes.

    There are up to three trees, named ``weights``, ``optimizer state`` and ``other``.
    """
    given = open_input(source)
    try:
        graph = given.object_graph()
    except (NotFoundError, DataLossError) as error:
        warnings.warn(f"going by names alone, since {error}", stacklevel=2)
        graph = None
    specs = given.index.listed()
    state = optimizer_state(specs, graph, given.index.optimizer_state())
    roots = {title: Scope(title) for title in ("weights", "optimizer state", "other")}
    below: dict[tuple[int, str], Scope] = {}
    dividers: dict[int, str] = {}
    for key in sorted(select(specs, include, exclude, given.variable_names), key=natural_order):
        dtype, shape = specs[key]
        has_parameters = dtype.size and key not in DESCRIPTIONS
        is_other = not has_parameters or _BOOKKEEPING.fullmatch(key)
        path = [roots["optimizer state" if key in state else "other" if is_other else "weights"]]
        steps = scopes_of(key.removesuffix(VALUE_SUFFIX), _DEEPEST_SCOPE)
        for depth, (divider, step) in enumerate(steps, 1):
            child = below.get((id(path[-1]), step))
            if child is None or (depth == len(steps) and child.key):
                child = below[id(path[-1]), step] = Scope(step)
                path[-1].children.append(child)
                dividers[id(child)] = divider
            path.append(child)
        size = given.tensors.nbytes(key)
        for scope in path:
            scope.parameters += math.prod(shape) if has_parameters else 0
            scope.nbytes += size
            scope.tensors += 1
        leaf = path[-1]
        leaf.key, leaf.dtype, leaf.shape = key, dtype.name, list(shape)
        leaf.variable_name = graph.variable_names.get(key) if graph else None
    for root in roots.values():
        root.children = [_collapsed(child, dividers) for child in root.children]
    return [root for root in roots.values() if root.tensors]


def _collapsed(scope: Scope, dividers: dict[int, str]) -> Scope:
    """Join a scope to its only child."""
    while scope.key is None and len(scope.children) == 1:
        (child,) = scope.children
        child.name, scope = f"{scope.name}{dividers[id(child)]}{child.name}", child
    scope.children = [_collapsed(child, dividers) for child in scope.children]
    return scope
