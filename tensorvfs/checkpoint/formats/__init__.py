"""The format contract, and the formats that ship. A format says where bytes lie."""

from __future__ import annotations

import re
import sys

ENTRY_POINT_GROUP = "tensorvfs.formats"

_BUILT_IN_DATA = re.compile(
    r"\.(?:safetensors|sft|bin|pth?|keras|h5|hdf5|npz|msgpack|gguf|onnx|distcp|data)", re.IGNORECASE
)


def is_ordinary(name: str) -> bool:
    """Tell, without the time that loading the formats takes, that none keeps data under a name."""
    from importlib.metadata import entry_points

    may_have_plugins = f"{__name__}.registry" in sys.modules or entry_points(
        group=ENTRY_POINT_GROUP
    )
    return not (may_have_plugins or _BUILT_IN_DATA.search(name))
