"""Orbax: a folder that holds one tree, or a step with a folder for each of its items."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import closing, suppress
from copy import copy
from functools import cached_property
from typing import Any

from tensorvfs.checkpoint.formats.codecs import ZSTD_RATIO
from tensorvfs.checkpoint.formats.contract import Format, Index, Leaf, Match, nested
from tensorvfs.checkpoint.formats.orbax import flax, ocdbt
from tensorvfs.checkpoint.formats.orbax.flax import MAX_DEPTH, KeyPath, TreeIndex
from tensorvfs.checkpoint.formats.orbax.zarr import Store, read_json
from tensorvfs.checkpoint.formats.probe import Probe, files_of, inside, probe_in
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.errors import PermissionDeniedError

TREE, STEP, COMMIT = "_METADATA", "_CHECKPOINT_METADATA", "commit_success.txt"
_AGGREGATE, _STRINGS, _ARRAY_NOTES = "checkpoint", "_strings.json", "array_metadatas/process_0"
_UNNAMED_ITEM = "default"
_JSON_ITEMS = ("metadata", "data.json")
_TEMPORARY = ".orbax-checkpoint-tmp"
_TREE_HANDLER = re.compile(r"\.(?:Base)?(?:PyTree|Standard)\w*Handler\Z")
_SEQUENCE = 1
_EMPTY: Mapping[str, Any] = {"None": None, "NamedTuple": None, "Dict": {}, "List": [], "Tuple": ()}
_KINDS: Mapping[str, Any] = {"scalar": "number", "jax.Array": "jax"}


class OrbaxFormat(Format):
    name = "orbax"
    commit_marks = (TREE, STEP, COMMIT)

    def detect(self, probe: Probe) -> Match | None:
        if probe.name:
            return None
        with suppress(PermissionDeniedError):  # As a bucket may answer for a missing name.
            if probe.sibling(TREE).is_file or probe.sibling(STEP).is_file:
                return Match(probe)
            if probe.is_folder and (_is_item(probe, "") or _is_item(probe, f"{_UNNAMED_ITEM}/")):
                return Match(probe)
        return None

    def open(self, match: Match) -> Index:
        try:
            return _read_index(match.probe)
        except (LookupError, TypeError, AttributeError) as error:
            raise Malformed(f"its metadata is damaged: {error!r}") from error


def _is_item(probe: Probe, folder: str) -> bool:
    """Tell whether a folder bears an item's marks, though it may lack its tree."""
    return _has_tree(probe, folder) or probe.sibling(folder + ocdbt.MANIFEST).is_file


def _has_tree(probe: Probe, folder: str) -> bool:
    aggregate = probe.sibling(folder + _AGGREGATE)
    return probe.sibling(folder + TREE).is_file or flax.starts_a_tree(aggregate.head)


def _require_finished(probe: Probe) -> None:
    """Orbax commits by a rename, or on GCS by a file. An item is finished when its step is."""
    folder = files_of(probe).folder.canonical()
    if _TEMPORARY in folder.name or _TEMPORARY in folder.parent.name:
        raise _unfinished("the folder still has its temporary name")
    is_finished = _verdict(probe)
    if not probe.sibling(STEP).is_file:
        step = probe_in(folder.parent, None)
        with suppress(PermissionDeniedError), closing(files_of(step)):
            if step.sibling(STEP).is_file:
                is_finished = _verdict(step)
            elif is_finished is None and folder.uri.startswith("gs://"):
                is_finished = _verdict(step) or False
    if is_finished is False:
        raise _unfinished(f"it has neither {COMMIT} nor a time of commit in {STEP}")


def _verdict(folder: Probe) -> bool | None:
    """Tell whether a folder is marked as committed; None if it is too old to have marks."""
    if folder.sibling(COMMIT).is_file:
        return True
    step = folder.sibling(STEP)
    return bool(read_json(step).get("commit_timestamp_nsecs")) if step.is_file else None


def _unfinished(reason: str) -> Malformed:
    return Malformed(f"this Orbax save was not finished: {reason}")


def _read_index(probe: Probe) -> Index:
    _require_finished(probe)
    index = TreeIndex(probe, ratio=ZSTD_RATIO)
    step = read_json(probe.sibling(STEP)) if probe.sibling(STEP).is_file else {}
    notes = {"custom_metadata": step.get("custom_metadata")}
    if _is_item(probe, ""):
        folders = {"": ""}
    else:
        folders, others = _sort_items(probe, step.get("item_handlers"))
        notes |= others
    is_alone = len(folders) == 1
    items = {
        name: _Item(index, probe, folder, () if is_alone else (name,))
        for name, folder in folders.items()
    }
    trees = {name: item.read() for name, item in items.items()}
    index.root = next(iter(trees.values())) if is_alone else trees
    index.files = sorted({file for item in items.values() for file in item.files})
    for name, item in items.items():
        if custom := item.description.get("custom_metadata"):
            notes["custom_metadata" if is_alone else f"{name}/custom_metadata"] = custom
    index.metadata = {name: json.dumps(value) for name, value in notes.items() if value}
    return index


def _sort_items(probe: Probe, handlers: Any) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the folders of a step's items that are trees, and what to say of the others."""
    if not isinstance(handlers, dict):
        names = probe.siblings() or [_UNNAMED_ITEM]
        handlers = {name: "" for name in names if name not in (STEP, COMMIT)}
    folders, others = {}, {}
    for item, handler in sorted(handlers.items()):
        folder = f"{inside(item)}/"
        files = (f for name in _JSON_ITEMS if (f := probe.sibling(folder + name)).is_file)
        if _TREE_HANDLER.search(handler or "") or _has_tree(probe, folder):
            folders[item] = folder
        elif "Json" in (handler or "Json") and (file := next(files, None)):
            others[item] = read_json(file)
        elif handler:
            others[item] = {"not read": handler}
    if not folders:
        raise Malformed("this Orbax step holds no tree of arrays")
    return folders, others


class _Item:
    """One saved tree. Its leaves are spread over zarr, a file of strings and the aggregate."""

    def __init__(self, index: TreeIndex, probe: Probe, folder: str, scope: KeyPath) -> None:
        if not _has_tree(probe, folder):
            raise _unfinished(f"{folder}{TREE} is missing")
        self._index, self._probe, self._folder, self._scope = index, probe, folder, scope
        self._zarr_keys: dict[str, str] = {}
        self.files: set[str] = set()
        self._is_described = probe.sibling(folder + TREE).is_file
        self.description = read_json(self._file(TREE)) if self._is_described else {}

    def read(self) -> Any:
        """Add the item's tensors to the index, and return its tree."""
        if self._is_described:
            tree = nested(map(self._leaf, self.description["tree_metadata"].values()))
        else:
            tree = flax.adopt(self._index, self._aggregate, self._scope, self._from_zarr)
        anchor = self._folder + (TREE if self._is_described else _AGGREGATE)
        store, index, keys = Store(self._probe, self._folder, anchor), self._index, self._zarr_keys
        may_omit = not self.description.get("store_array_data_equal_to_fill_value")
        arrays, uses = store.arrays(keys, may_omit), Counter(keys.values())
        self.files |= store.files
        index.make_room(store.size)
        for name, (spec, chunks, fault) in arrays.items():
            if uses[keys[name]] > 1:
                fault = f"Orbax saved it and another array under the one name {keys[name]!r}"
            if fault:
                index.add_damaged(name, spec, fault)
            else:
                index.add(name, spec, chunks)
        return tree

    def _leaf(self, entry: Any) -> tuple[KeyPath, Any]:
        """Return a leaf's path, in which positions are numbers, and its value."""
        path = tuple(
            _position(each["key"]) if each["key_type"] == _SEQUENCE else str(each["key"])
            for each in entry["key_metadata"]
        )
        if len(path) > MAX_DEPTH:
            raise Malformed(f"it passes the limit of {MAX_DEPTH} levels")
        key, named = ".".join(map(str, path)), (*self._scope, *path)
        kind = entry["value_metadata"]["value_type"]
        if kind in _EMPTY:
            return path, copy(_EMPTY[kind])
        if entry["value_metadata"]["skip_deserialize"]:
            node = self._aggregate
            for part in path:
                node = node[str(part) if isinstance(node, dict) else part]
            return path, flax.adopt(self._index, node, named, self._from_zarr)
        if kind == "string":
            return path, self._string(key)
        leaf = self._from_zarr(named, key)._replace(kind=_KINDS.get(kind, "numpy"))
        if kind == "jax.Array" and key in self._generators:
            leaf = leaf._replace(kind="jax.key", impl=self._generators[key])
        return path, leaf

    def _from_zarr(self, path: KeyPath, key: str) -> Leaf:
        name = self._index.name_for(path)
        self._zarr_keys[name] = key
        self._index.add_unreadable(name, "unknown")  # This keeps its place until it is found.
        return Leaf(name)

    def _string(self, key: str) -> str:
        node = self._strings
        for part in key.split("/"):  # Orbax takes the name for a JSON pointer.
            node = node[part.replace("~1", "/").replace("~0", "~")]
        return str(node)

    @cached_property
    def _strings(self) -> Any:
        return read_json(self._file(_STRINGS))

    @cached_property
    def _aggregate(self) -> Any:
        file = self._file(_AGGREGATE).required()
        self._index.make_room(file.size)
        return flax.read_tree(file)

    @cached_property
    def _generators(self) -> dict[str, str]:
        """The generator of each array that is a random key."""
        if not self._probe.sibling(self._folder + _ARRAY_NOTES).is_file:
            return {}
        notes = read_json(self._file(_ARRAY_NOTES))["array_metadatas"]
        return {
            array["param_name"]: str(generator)
            for array in (each["array_metadata"] for each in notes)
            if (generator := (array.get("ext_metadata") or {}).get("random_key_impl"))
        }

    def _file(self, name: str) -> Probe:
        self.files.add(self._folder + name)
        return self._probe.sibling(self._folder + name)


def _position(key: Any) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", str(key)):
        raise Malformed(f"its metadata is damaged: {key!r} is no position in a list")
    return int(key)
