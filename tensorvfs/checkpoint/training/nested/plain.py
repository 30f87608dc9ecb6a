"""Values that the structure holds itself: numbers, text, paths, enums, sets and a dict's keys.

A class is only ever looked up among the modules that the program has imported, and none of its
code is run.
"""

from __future__ import annotations

import enum
import json
import math
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from tensorvfs.errors import InvalidArgumentError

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


def imported_class(name: str) -> Any:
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
    cls, name, value = cls or imported_class(node["class"]), node["name"], node["value"]
    if not (cls and issubclass(cls, enum.Enum)):
        return _stand_in(node["class"], node.get("base"), name or str(value), plain_value(value))
    if name in cls.__members__:
        return cls.__members__[name]
    if issubclass(cls, enum.Flag) and isinstance(value, int):  # Several flags, or none.
        return vars(enum.Flag)["_missing_"].__func__(cls, value)
    raise InvalidArgumentError(
        f"the state holds {shown_value(node)}, but {cls.__qualname__} has no such member now",
        operation="load_state",
    )


@cache
def _stand_in(full_name: str, base: str | None, name: str, value: Any) -> Any:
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
