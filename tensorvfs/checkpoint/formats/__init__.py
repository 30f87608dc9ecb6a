"""The format contract, and the formats that ship. A format says where bytes lie."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from functools import cache

ENTRY_POINT_GROUP = "tensorvfs.formats"

TREE_MARK = "_METADATA"
"""The first commit mark of the one built-in format that is a tree of folders."""

# These tell what a file is not, without the time that loading the formats takes.
_BUILT_IN_DATA = re.compile(
    r"\.(?:safetensors|sft|bin|pth?|keras|h5|hdf5|npz|msgpack|gguf|onnx|distcp|data)", re.IGNORECASE
)
_BUILT_IN_HEADS = re.compile(
    r"index|metadata|trainer_state|\.weights\.json|\.onnx$|-00001-", re.IGNORECASE
)


def is_ordinary(name: str) -> bool:
    """Tell whether no format keeps data under such a name as a rule."""
    return not (_has_plugins() or _BUILT_IN_DATA.search(name))


def possible_heads(names: Iterable[str]) -> list[str]:
    """Return those of these names that could be a manifest's or a commit mark's."""
    return list(names if _has_plugins() else filter(_BUILT_IN_HEADS.search, names))


def _has_plugins() -> bool:
    registry = sys.modules.get(f"{__name__}.registry")
    return bool(getattr(registry, "_registered", None)) or _has_entry_points()


@cache
def _has_entry_points() -> bool:
    from importlib.metadata import entry_points

    return bool(entry_points(group=ENTRY_POINT_GROUP))
