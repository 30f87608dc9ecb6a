"""A tree's containers and plain values, and the JSON that describes them.

Plain values are numbers, text, paths, enums, sets and a dict's keys. A class is only ever looked up
among the modules that the program has imported, and none of its code is run.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
import json
import math
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, namedtuple
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from tensorvfs.checkpoint.model.arrays import Array
from tensorvfs.checkpoint.model.names import STRUCTURE_NAME
from tensorvfs.errors import DataLossError, InvalidArgumentError, OpError, UnimplementedError

Value = TypeVar("Value")
TreeKey: TypeAlias = Hashable
TreePath: TypeAlias = tuple[TreeKey, ...]

SEQUENCES = ("list", "tuple", "torch.Size")
PER_RANK = "PerRank"
_DICTS: dict[str, type[dict[Any, Any]]] = {"OrderedDict": OrderedDict, "Counter": Counter}
_NAMESPACES = {"Namespace": Namespace, "SimpleNamespace": SimpleNamespace}
_VERSION_1_TYPES = {
    *(*SEQUENCES, *_DICTS, "dict", "namedtuple", "int", "float", "complex", "bytes", "bytearray"),
    *("numpy", "numpy.scalar", "torch", "torch.Parameter", "jax", "jax.key"),
}
CONTAINERS = (*SEQUENCES, *_DICTS, *_NAMESPACES, "dict", "namedtuple", "dataclass")
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "int": lambda text: int(text, 16),
    "float": float,
    "complex": complex,
    "hex": bytes.fromhex,
    "Path": Path,
    "PurePosixPath": PurePosixPath,
    "PureWindowsPath": PureWindowsPath,
}
_FROM_ITEMS = {"set": set, "frozenset": frozenset, "items": tuple}
_ENUM_BASES: dict[str, Any] = {"int": enum.IntEnum, "str": enum.StrEnum}
_NATIVE_PATH = type(Path())


@dataclasses.dataclass(frozen=True)
class PerRank(Generic[Value]):
    """A value that each rank saves for itself, such as the state of its data loader.

    It comes back as a ``PerRank``, with this rank's ``value``. In a template, ``PerRank.ALL``
    asks for a list of every rank's value, which works on any number of ranks.
    """

    value: Value
    ALL: ClassVar[Any] = Ellipsis


def encode_structure(tree: Any) -> Array:
    """As bytes and not as a string, which safetensors and npz have no place for."""
    version = 1 if _fits_version_1(tree) else 2  # The lowest, so that most releases can read it.
    text = json.dumps({"version": version, "tree": tree}, separators=(",", ":"))
    return np.frombuffer(text.encode(), np.uint8)


def _fits_version_1(node: Any) -> bool:
    return not isinstance(node, dict) or (
        node["type"] in _VERSION_1_TYPES
        and all(type(key) in (str, int) for key in node.get("keys", ()))
        and all(map(_fits_version_1, [*node.get("values", ()), node.get("metadata")]))
    )


@contextmanager
def reading_structure(stored: Array, uri: str) -> Iterator[Any]:
    """Yield the root node. What the block then trips over in it is reported as damage."""
    try:
        document = json.loads(stored.tobytes())
        if (version := document["version"]) not in (1, 2):
            message = f"the state has the layout version {version!r}; upgrade tensorvfs"
            raise UnimplementedError(message, uri=uri)
        yield document["tree"]
    except OpError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        message = f"the structure of the state, in {STRUCTURE_NAME}, is damaged: {error!r}"
        raise DataLossError(message, uri=uri) from error


def is_plain(node: Any) -> bool:
    return not (isinstance(node, dict) and ("values" in node or "tensor" in node))


def children_of(node: Any) -> list[tuple[TreeKey, Any]]:
    """Return the keys and nodes in a container's node, and none for any other."""
    values = node.get("values", ()) if isinstance(node, dict) else ()
    if not values:
        return []
    keys = map(plain_value, node["keys"]) if "keys" in node else range(len(values))
    return list(zip(keys, values, strict=True))


def plain_values_in(node: Any, path: TreePath = ()) -> Iterator[tuple[str, Any]]:
    """Yield the numbers and text below a node, by name. A list of those is one value."""
    if is_plain(node):
        yield name_of(path) or "value", shown_value(node)
    elif node["type"] in SEQUENCES and all(map(is_plain, node["values"])):
        yield name_of(path) or "value", list(map(shown_value, node["values"]))
    else:
        for key, child in children_of(node):
            yield from plain_values_in(child, (*path, key))


def name_of(path: TreePath) -> str:
    return "/".join(map(str, path))


class Container(NamedTuple):
    kind: str
    keys: Sequence[Any]
    values: Sequence[Any]
    refill: Callable[[list[Any]], Any]
    """Returns a container like this one, with other values."""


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
    if value is None or isinstance(value, PerRank):
        return None
    return _pytree_node(value) or _record(value)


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


def _record(value: Any) -> Container | None:
    """Take apart a namespace or a dataclass, with what its ``__post_init__`` has added."""
    cls = type(value)
    kind = next((name for name, each in _NAMESPACES.items() if isinstance(value, each)), None)
    if not (kind or dataclasses.is_dataclass(cls)):
        return None
    names = [*_field_names(cls), *getattr(value, "__dict__", ())]
    attributes = {
        name: getattr(value, name)
        for name in names
        if not (name.startswith("__") or isinstance(getattr(cls, name, None), cached_property))
        if hasattr(value, name)
    }
    keys = list(attributes)
    return Container(kind or "dataclass", keys, [*attributes.values()], partial(_made, cls, keys))


def _field_names(cls: Any) -> list[str]:
    return [each.name for each in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []


def _made(cls: Any, keys: Sequence[Any], values: list[Any]) -> Any:
    """Make an object with these attributes. No constructor or property of its class runs."""
    base: Any = SimpleNamespace if issubclass(cls, SimpleNamespace) else object
    made = base.__new__(cls)
    for key, value in zip(keys, values, strict=True):
        if isinstance(slot := _class_attribute(cls, key), MemberDescriptorType):
            slot.__set__(made, value)
        else:
            object.__getattribute__(made, "__dict__")[key] = value
    return made


def _class_attribute(cls: type, name: Any) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


def put_together(kind: str, keys: Sequence[TreeKey], values: list[Any], class_name: str) -> Any:
    if kind == "namedtuple":
        return tuple.__new__(_named_tuple(class_name, tuple(map(str, keys))), values)
    if kind == "dataclass" or kind in _NAMESPACES:
        return _made(_NAMESPACES.get(kind) or _dataclass(class_name, keys), keys, values)
    if kind == "torch.Size":
        import torch

        return torch.Size(values)
    if kind in SEQUENCES:
        return values if kind == "list" else tuple(values)
    return _DICTS.get(kind, dict)(dict(zip(keys, values, strict=True)))


def _dataclass(class_name: str, keys: Sequence[TreeKey]) -> Any:
    """Return the class if these attributes make a whole object of it, else a plain namespace."""
    cls = _imported_class(class_name)
    if not cls or _class_attribute(cls, "__dataclass_fields__") is None:
        return SimpleNamespace
    fields = set(_field_names(cls))
    has_room = fields >= set(keys) or _class_attribute(cls, "__dict__")
    is_ordinary = _class_attribute(cls, "__new__") is object.__new__
    is_inert = not any(_class_attribute(cls, name) for name in ("__del__", "__abstractmethods__"))
    fits = fields <= set(keys) and has_room and is_ordinary and is_inert
    return cls if fits else SimpleNamespace


def _named_tuple(class_name: str, fields: tuple[str, ...]) -> Any:
    """Return the class if the program has imported it, else one like it."""
    cls = _imported_class(class_name)
    if cls and issubclass(cls, tuple) and getattr(cls, "_fields", None) == fields:
        return cls
    return _named_tuple_like(class_name, fields)


@cache
def _named_tuple_like(class_name: str, fields: tuple[str, ...]) -> Any:
    """One class for each name, since JAX tells trees apart by their classes."""
    module, _, qualified = class_name.partition(":")
    made = namedtuple(qualified.rpartition(".")[2], fields, rename=True, module=module)  # type: ignore[misc]
    made.__qualname__ = qualified
    return made


def plain_node(value: Any) -> Any:
    """Describe a value in JSON's types. Raise ``TypeError`` if it is of no kind that we know."""
    kind, torch = type(value), sys.modules.get("torch")
    if isinstance(value, enum.Enum):
        return _enum_node(value)
    if kind is complex or (kind is float and not math.isfinite(value)):
        return {"type": kind.__name__, "text": repr(value)}
    if kind is int and abs(value) > 1 << 53:  # Other readers of JSON would round it.
        return {"type": "int", "text": hex(value)}
    if value is None or kind in (bool, int, float):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if kind in (_NATIVE_PATH, PurePosixPath, PureWindowsPath):
        return {"type": "Path" if kind is _NATIVE_PATH else kind.__name__, "text": value.as_posix()}
    if kind in (set, frozenset):  # Sorted, so that equal states give equal files.
        return {"type": kind.__name__, "items": sorted(map(key_node, value), key=json.dumps)}
    if torch and kind in (torch.dtype, torch.device):
        return {"type": f"torch.{kind.__name__}", "text": str(value).removeprefix("torch.")}
    advice = "; save its state_dict()" if hasattr(value, "state_dict") else ""
    raise TypeError(f"it is of the type {kind.__module__}.{kind.__qualname__}{advice}")


def key_node(key: Any) -> Any:
    """Describe a dict's key or a set's element, as a value that is equal to it."""
    if isinstance(key, np.integer | np.floating | np.bool_):
        key = key.item()
    if type(key) is int:
        return key
    if type(key) is bytes:
        return {"type": "hex", "text": key.hex()}
    if isinstance(key, tuple) and not isinstance(key, enum.Enum):
        return {"type": "items", "items": list(map(key_node, key))}
    return plain_node(key)


def plain_value(node: Any, like: Any = None) -> Any:
    """Return the value of a node. An enum is of the template's class, if that is one."""
    if not isinstance(node, dict):
        return node
    kind = node["type"]
    if kind in _FROM_ITEMS:
        return _FROM_ITEMS[kind](map(plain_value, node["items"]))
    if kind == "enum":
        return _member(node, type(like) if isinstance(like, enum.Enum) else None)
    if kind in ("torch.dtype", "torch.device"):
        return _torch_value(kind, node["text"])
    return _FROM_TEXT[kind](node["text"])


def shown_value(node: Any) -> Any:
    """Return a node's value as a number, text or a list of those. No framework is imported."""
    if not isinstance(node, dict) or node["type"] in ("int", "float", "complex"):
        return plain_value(node)
    if "items" in node:
        return list(map(shown_value, node["items"]))
    if node["type"] == "enum":
        return f"{node['class'].partition(':')[2].rpartition('.')[2]}.{node['name']}"
    return "torch." * (node["type"] == "torch.dtype") + node["text"]


def class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _imported_class(name: str) -> Any:
    """Return the class of a ``class_name``, or None unless the program has imported it."""
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for step in qualified.split("."):
        is_scope = issubclass(type(found), type | type(sys))
        found = object.__getattribute__(found, "__dict__").get(step) if is_scope else None
    return found if issubclass(type(found), type) else None


def _enum_node(member: enum.Enum) -> Any:
    node = {"type": "enum", "class": class_name(type(member)), "name": member.name}
    try:
        node["value"] = key_node(member.value)
    except TypeError:  # Its name finds it.
        node["value"] = member.name
    if isinstance(member, int | str):
        node["base"] = "int" if isinstance(member, int) else "str"
    return node


def _member(node: dict[str, Any], cls: Any) -> Any:
    cls, name, value = cls or _imported_class(node["class"]), node["name"], node["value"]
    if not (cls and issubclass(cls, enum.Enum)):
        return _enum_like(node["class"], node.get("base"), name or str(value), plain_value(value))
    if name in cls.__members__:
        return cls.__members__[name]
    if issubclass(cls, enum.Flag) and isinstance(value, int):  # Several flags, or none.
        return vars(enum.Flag)["_missing_"].__func__(cls, value)
    raise InvalidArgumentError(
        f"the state holds {shown_value(node)}, but {cls.__qualname__} has no such member now",
        operation="load_state",
    )


@cache
def _enum_like(full_name: str, base: str | None, name: str, value: Any) -> Any:
    module, _, qualified = full_name.partition(":")
    make = _ENUM_BASES.get(base or "", enum.Enum)
    short = qualified.rpartition(".")[2]
    return make(short, {name: value}, module=module, qualname=qualified)[name]


def _torch_value(kind: str, text: str) -> Any:
    try:
        import torch
    except ImportError:
        return shown_value({"type": kind, "text": text})
    if kind == "torch.device":
        return torch.device(text)
    if not isinstance(dtype := vars(torch).get(text), torch.dtype):
        raise InvalidArgumentError(f"this PyTorch has no type {text!r}", operation="load_state")
    return dtype
