"""A parsed pickle as dicts, lists and plain values. No object that it names is made."""

from __future__ import annotations

import posixpath
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

from tensorvfs.checkpoint.formats.contract import Leaf
from tensorvfs.checkpoint.formats.torch import naming
from tensorvfs.checkpoint.formats.torch.pickles import Global, Record
from tensorvfs.checkpoint.formats.torch.tensors import PickledArray
from tensorvfs.errors import UnimplementedError

MAX_DEPTH = 100
_DICTS: dict[str, type[dict[Any, Any]]] = {"OrderedDict": OrderedDict, "Counter": Counter}


def tree_of(root: Any, find: Callable[[str, naming.Tensor], Any]) -> Any:
    """``find`` gets a tensor and its name, and returns what a ``Leaf`` holds of it."""
    named, graph = naming.name_tensors(root), naming.Graph(root, with_values=True)
    leaves: dict[naming.Tensor, Leaf] = {}  # Equal views are tied weights, and get one leaf.
    objects: dict[int, Any] = {}
    entered: set[int] = set()
    steps = 0

    def visit(value: Any, depth: int) -> Any:
        nonlocal steps
        if (steps := steps + 1) > naming.MAX_STEPS + graph.references or depth > MAX_DEPTH:
            raise UnimplementedError(f"its values are too many, or nested over {MAX_DEPTH} deep")
        if (name := named.names.get(id(value))) is not None:
            if (tensor := named.tensors[name]) not in leaves:
                is_numpy = isinstance(tensor, PickledArray)
                leaves[tensor] = Leaf(find(name, tensor), "numpy" if is_numpy else "torch")
            return leaves[tensor]
        if id(value) in objects:
            return objects[id(value)]
        if id(value) in entered:
            return None  # It contains itself.
        if (plain := _plain(value, graph)) is not value or id(value) not in graph.nodes:
            return objects.setdefault(id(value), plain)
        node = graph.nodes[id(value)]
        entered.add(id(value))
        pairs = [(key, visit(child, depth + 1)) for key, child in node.children]
        if not node.is_opaque:  # Objects refer to each other freely, so each is given only once.
            entered.remove(id(value))
        return _state_dict(pairs) if node.divider == "." else _container(value, pairs, graph)

    return visit(root, 0)


def _plain(value: Any, graph: naming.Graph) -> Any:
    """Return the plain value that a name or call stands for, or else the same."""
    match value:
        case Record(maker=Global(_, "complex"), arguments=(float(real), float(imaginary))):
            return complex(real, imaginary)
        case Record(maker=Global("pathlib" | "pathlib._local", _), arguments=parts):
            if 0 < len(parts) <= MAX_DEPTH and all(isinstance(part, str) for part in parts):
                return posixpath.join(*parts)
    return graph.literal(value)


def _container(saved: Any, pairs: list[tuple[Any, Any]], graph: naming.Graph) -> Any:
    values = [value for _, value in pairs]
    if not isinstance(saved, Record):
        return type(saved)(values)
    name = saved.maker.name if isinstance(saved.maker, Global) else ""
    if saved.maker is None or saved.pairs or name in (*_DICTS, "defaultdict"):
        if name == "defaultdict" and not saved.pairs:
            return {}
        keyed = {_key(key, place, graph): value for place, (key, value) in enumerate(pairs)}
        if naming.has_versions(saved) and "_metadata" in keyed:
            versions = keyed.pop("_metadata")  # PyTorch's modules read their layout from there.
            vars(keyed := OrderedDict(keyed))["_metadata"] = versions
            return keyed
        return _DICTS.get(name, dict)(keyed)
    if saved.elements or name == "deque":
        return values[: len(saved.elements)]
    if saved.state is not None:
        return {_key(key, place, graph): value for place, (key, value) in enumerate(pairs)}
    if name in ("set", "frozenset") and all(map(_is_key, values)):
        return set(values)
    is_wrapper = len(saved.arguments) == 1 and type(saved.arguments[0]) not in (list, tuple)
    return values[0] if is_wrapper and values else tuple(values)


def _state_dict(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for place, (given, child) in enumerate(pairs):
        key = naming.spelt(given, place)
        if isinstance(child, dict):
            flat |= {f"{key}.{inner}": value for inner, value in child.items()}
        elif child is not None:
            flat[key] = child
    return flat


def _is_key(key: Any) -> bool:
    """Large integers can be chosen to share one hash, which would make a dict slow."""
    parts = key if type(key) is tuple and len(key) <= 8 else (key,)
    return all(
        isinstance(part, str | bytes | float | None)
        or (isinstance(part, int) and not abs(part) >> 64)
        for part in parts
    )


def _key(key: Any, place: int, graph: naming.Graph) -> Any:
    return plain if _is_key(plain := _plain(key, graph)) else naming.spelt(key, place)
