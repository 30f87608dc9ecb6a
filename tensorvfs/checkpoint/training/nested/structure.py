"""A tree's containers, and the JSON that describes them. docs/nested-state.md has the format."""

from __future__ import annotations

import copy
import json
import sys
from collections import Counter, OrderedDict, namedtuple
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorvfs.checkpoint.model.arrays import Array
from tensorvfs.checkpoint.model.names import STRUCTURE_NAME
from tensorvfs.errors import DataLossError, OpError, UnimplementedError

_VERSION = 1
TreeKey: TypeAlias = str | int
TreePath: TypeAlias = tuple[TreeKey, ...]

SEQUENCES = ("list", "tuple", "torch.Size")
_SCALARS: dict[str, Callable[[str], Any]] = {
    "int": lambda text: int(text, 16),
    "float": float,
    "complex": complex,
}
_DICTS: dict[str, type[dict[Any, Any]]] = {"OrderedDict": OrderedDict, "Counter": Counter}


def encode_structure(tree: Any) -> Array:
    """As bytes and not as a string, which safetensors and npz have no place for."""
    text = json.dumps({"version": _VERSION, "tree": tree}, separators=(",", ":"))
    return np.frombuffer(text.encode(), np.uint8)


@contextmanager
def reading_structure(stored: Array, uri: str) -> Iterator[Any]:
    """Yield the root node. What the block then trips over in it is reported as damage."""
    try:
        document = json.loads(stored.tobytes())
        if (version := document["version"]) != _VERSION:
            message = f"the state has the layout version {version!r}; upgrade tensorvfs"
            raise UnimplementedError(message, uri=uri)
        yield document["tree"]
    except OpError:
        raise
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        message = f"the structure of the state, in {STRUCTURE_NAME}, is damaged: {error!r}"
        raise DataLossError(message, uri=uri) from error


class Container(NamedTuple):
    kind: str
    keys: Sequence[Any]
    values: Sequence[Any]
    refill: Callable[[list[Any]], Any]
    """Gives a container like this one, with other values."""


def scalar_of(node: Any) -> Any:
    """Return the value of a node that is no container and no array."""
    return _SCALARS[node["type"]](node["text"]) if isinstance(node, dict) else node


def name_of(path: TreePath) -> str:
    return "/".join(map(str, path))


def take_apart(value: Any) -> Container | None:
    """Return None for anything that is no container."""
    cls: Any = type(value)
    if isinstance(value, dict):
        kind = next((name for name, each in _DICTS.items() if isinstance(value, each)), "dict")
        return Container(kind, list(value), list(value.values()), lambda new: _refilled(value, new))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Container("namedtuple", value._fields, value, cls._make)
    if cls in (list, tuple):
        return Container(cls.__name__, range(len(value)), value, cls)
    if (cls.__module__, cls.__name__) == ("torch", "Size"):
        return Container("torch.Size", range(len(value)), value, cls)
    return None if value is None else _pytree_node(value)


def _refilled(template: dict[Any, Any], values: list[Any]) -> dict[Any, Any]:
    result = copy.copy(template)  # It keeps a subclass's attributes, and a default factory.
    for key, value in zip(template, values, strict=True):
        result[key] = value
    return result


def _pytree_node(value: Any) -> Container | None:
    """Take apart a class that is registered with JAX. Without JAX imported, there is none."""
    jax = sys.modules.get("jax")
    if jax is None or jax.tree_util.all_leaves([value]):
        return None
    children, structure = jax.tree_util.tree_flatten_with_path(value, lambda v: v is not value)
    keys = [_key_of(step) for (step,), _ in children]
    return Container("dict", keys, [child for _, child in children], structure.unflatten)


def _key_of(step: Any) -> Any:
    names = ("key", "name", "idx")
    return next((getattr(step, name) for name in names if hasattr(step, name)), str(step))


def put_together(kind: str, keys: Sequence[TreeKey], values: list[Any], class_name: str) -> Any:
    if kind == "namedtuple":
        return tuple.__new__(_named_tuple(class_name, tuple(map(str, keys))), values)
    if kind == "torch.Size":
        import torch

        return torch.Size(values)
    if kind in SEQUENCES:
        return values if kind == "list" else tuple(values)
    return _DICTS.get(kind, dict)(dict(zip(keys, values, strict=True)))


def _named_tuple(class_name: str, fields: tuple[str, ...]) -> Any:
    """Find the class if the program has imported it, else make its like. No code of it runs."""
    module, _, qualified = class_name.partition(":")
    found: Any = sys.modules.get(module)
    for name in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    is_tuple = isinstance(found, type) and issubclass(found, tuple)
    if is_tuple and getattr(found, "_fields", None) == fields:
        return found
    return _stand_in(module, qualified, fields)


@cache
def _stand_in(module: str, qualified: str, fields: tuple[str, ...]) -> Any:
    """One class for each name, since JAX tells trees apart by their classes."""
    made = namedtuple(qualified.rpartition(".")[2], fields, rename=True, module=module)  # type: ignore[misc]
    made.__qualname__ = qualified
    return made
