"""The JSON that puts a checkpoint's tensors into a tree. docs/nested-state.md has the format."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensorvfs.checkpoint.model.arrays import Array
from tensorvfs.checkpoint.model.names import STRUCTURE_NAME
from tensorvfs.checkpoint.training.nested.containers import TreePath
from tensorvfs.errors import DataLossError, OpError, UnimplementedError

_VERSION = 1
_GONE = object()


def encode_structure(tree: Any) -> Array:
    """As bytes and not as a string, which safetensors and npz have no place for."""
    text = json.dumps({"version": _VERSION, "tree": tree}, separators=(",", ":"))
    return np.frombuffer(text.encode(), np.uint8)


@contextmanager
def reading_structure(stored: Array, uri: str) -> Iterator[Any]:
    """Give the root node. What the block then trips over in it is reported as damage."""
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


def tensors_by_path(node: Any, path: TreePath = ()) -> Iterator[tuple[TreePath, str]]:
    if isinstance(node, dict):
        if "tensor" in node:
            yield path, node["tensor"]
        children = node.get("values", ())
        for key, child in zip(node.get("keys", range(len(children))), children, strict=True):
            yield from tensors_by_path(child, (*path, key))


def with_tensors(tree: Any, new_names: Mapping[str, str]) -> Any:
    """Refer to tensors by their new names, and leave out those that have none.

    A container that this empties goes too. In a sequence, None keeps the others in their places.
    """
    edited = _with_tensors(tree, new_names)
    return None if edited is _GONE else edited


def _with_tensors(node: Any, new_names: Mapping[str, str]) -> Any:
    if not isinstance(node, dict):
        return node
    if (name := node.get("tensor")) is not None:
        return node | {"tensor": new_names[name]} if name in new_names else _GONE
    if not node.get("values"):
        return node
    values = [_with_tensors(child, new_names) for child in node["values"]]
    kept = [place for place, value in enumerate(values) if value is not _GONE]
    if not kept:
        return _GONE
    if "keys" not in node or node["type"] == "namedtuple":
        return node | {"values": [None if value is _GONE else value for value in values]}
    return node | {"keys": [node["keys"][n] for n in kept], "values": [values[n] for n in kept]}
