"""The index of a saved PyTree, whose tensors are named by the keys on the way to them."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeAlias

from tensorvfs.checkpoint.formats.contract import Leaf, ReadRanges
from tensorvfs.checkpoint.formats.tensor_table import TensorTable
from tensorvfs.checkpoint.model.chunks import HasMetadataValues, HasPlainValues
from tensorvfs.checkpoint.model.faults import Malformed

KeyPath: TypeAlias = tuple[Any, ...]
MAX_DEPTH = 100
MAX_NAME_BYTES = 100_000_000
_OPTAX_STATE = re.compile(r"(?:.*/)?opt_state/")


class TreeIndex(TensorTable, HasPlainValues, HasMetadataValues):
    root: Any = None
    """Containers and plain values, with a ``Leaf`` for each array."""
    _letters = 0

    def name_for(self, path: KeyPath) -> str:
        name = "/".join(map(str, path)) if path else "tensor"
        self._letters += len(name)
        _require_short(self._letters)
        return self.unused(name)

    def tree(self, read: ReadRanges) -> Any:
        return copy.deepcopy(self.root)

    def plain_values(self, read: ReadRanges) -> Mapping[str, Any]:
        return _named_values(self.root)

    def metadata_values(self) -> Mapping[str, Any]:
        return _named_values({name: json.loads(text) for name, text in self.metadata.items()})

    def optimizer_state(self) -> Collection[str]:
        return set(filter(_OPTAX_STATE.match, self.specs))


def _named_values(root: Any) -> dict[str, Any]:
    values, letters = {}, 0
    for path, value in _leaves(root):
        if not isinstance(value, Leaf | None):
            values[name := "/".join(map(str, path)) or "value"] = value
            _require_short(letters := letters + len(name))
    return values


def _require_short(letters: int) -> None:
    if letters > MAX_NAME_BYTES:
        raise Malformed("its names pass the limit of 100 MB")


def _leaves(node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if len(path) > 2 * MAX_DEPTH:  # Only JSON can get here.
        raise Malformed(f"a value passes the limit of {2 * MAX_DEPTH} levels")
    if type(node) in (dict, list, tuple):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _leaves(child, (*path, key))
    else:
        yield path, node
