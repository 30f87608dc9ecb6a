"""Keeps the tree of a checkpoint that ``save_state`` wrote in step with an edit of its tensors."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import compress, count
from typing import Any, NamedTuple

from tensorvfs.checkpoint.model.boxes import Shape
from tensorvfs.checkpoint.model.names import STRUCTURE_NAME
from tensorvfs.checkpoint.tensor_sets import Merged, Renamed, TensorSet
from tensorvfs.checkpoint.tools.renaming import Permuted
from tensorvfs.checkpoint.training.nested.structure import (
    PER_RANK,
    SEQUENCES,
    TreeKey,
    TreePath,
    children_of,
    encode_structure,
    key_node,
    name_of,
    plain_values_in,
    reading_structure,
)
from tensorvfs.checkpoint.writing.inputs import as_tensor_set
from tensorvfs.errors import InvalidArgumentError

_GONE = object()
_PLACEHOLDERS = 1 << 16
"""A list grows by at most this many None to hold a renamed tensor. Past that it becomes a dict."""


class _View(NamedTuple):
    stored_name: str
    axes: Shape


class SavedState:
    """In ``tensors``, each name of a tied array is a tensor of its own, stored as a copy or not."""

    def __init__(self, stored: TensorSet, uri: str) -> None:
        self.views: dict[str, _View] = {}
        self.scalars: set[str] = set()
        """The tensors that stand for numpy's scalars, such as a time or the best loss."""
        with reading_structure(stored.whole(STRUCTURE_NAME), uri) as self._tree:
            nodes = list(_tensor_nodes(self._tree))
            taken = {node["tensor"] for _, node in nodes}
            for path, node in nodes:
                name = stored_name = node["tensor"]
                if name in self.views:
                    spellings = (name_of(path) + f"~{n}" * (n > 1) for n in count(1))
                    taken.add(name := next(each for each in spellings if each not in taken))
                if node["type"] == "numpy.scalar":
                    self.scalars.add(name)
                axes = node.pop("axes", range(len(stored.specs[stored_name].shape)))
                node["tensor"], self.views[name] = name, _View(stored_name, tuple(axes))
            unstored = {name: view for name, view in self.views.items() if name not in stored.specs}
            origins = {name: name for name in stored.specs}
            origins |= {name: view.stored_name for name, view in unstored.items()}
            moved = {name: view.axes for name, view in unstored.items() if _moves(view.axes)}
        self.tensors: TensorSet = Permuted(Renamed(stored, origins), moved)

    def plain_values(self) -> dict[str, Any]:
        """Return the numbers and text by name. A list of those is one value."""
        return dict(plain_values_in(self._tree))

    def follow(
        self,
        edited: TensorSet,
        renamed: Mapping[str, str],
        permuted: Container[str],
        *,
        with_copies: bool,
    ) -> TensorSet:
        """Add the tree that puts the edited tensors under their new names, tied as they were.

        ``renamed`` has the new name of each tensor that is kept, and ``permuted`` has new names.
        ``with_copies`` stores a tied array under each name, for programs that do not read the tree.
        """
        references: dict[str, dict[str, Any]] = {}
        firsts: dict[object, tuple[str, Shape]] = {}
        for old, (stored_name, axes) in self.views.items():
            if old in renamed and (new := renamed[old]) in edited.specs:
                tie = new if new in permuted else (stored_name, edited.specs[new].dtype)
                first, first_axes = firsts.setdefault(tie, (new, axes))
                order = tuple(map(first_axes.index, axes))
                references[old] = {"tensor": first} | ({"axes": order} if _moves(order) else {})
        tree = _pruned(self._tree, references)
        tree = None if tree is _GONE else tree
        if any(renamed[old] != old for old in references):
            tree = _rearranged(tree, renamed)
        for _, node in _tensor_nodes(tree):
            node |= references[node["tensor"]]
        tied = {renamed[old] for old in references} - {first for first, _ in firsts.values()}
        stored = edited.only(name for name in edited.specs if with_copies or name not in tied)
        return Merged(stored, as_tensor_set({STRUCTURE_NAME: encode_structure(tree)}))


def _moves(axes: Shape) -> bool:
    return axes != tuple(range(len(axes)))


def _is_tensor(node: Any) -> bool:
    return isinstance(node, dict) and "tensor" in node


def _tensor_nodes(node: Any, path: TreePath = ()) -> Iterator[tuple[TreePath, dict[str, Any]]]:
    if _is_tensor(node):
        yield path, node
    for key, child in children_of(node):
        if isinstance(child, dict):
            yield from _tensor_nodes(child, (*path, key))


def _pruned(node: Any, kept: Container[str]) -> Any:
    """Return a copy without the other tensors, and without the containers that this empties.

    In a sequence, None keeps the others in their places.
    """
    if _is_tensor(node):
        return dict(node) if node["tensor"] in kept else _GONE
    if not (children := [(key, _pruned(child, kept)) for key, child in children_of(node)]):
        return node
    if not (left := [child for _, child in children if child is not _GONE]):
        return _GONE
    if node["type"] in (*SEQUENCES, PER_RANK, "namedtuple"):
        return node | {"values": [None if child is _GONE else child for _, child in children]}
    keys = compress(node["keys"], [child is not _GONE for _, child in children])
    return node | {"keys": list(keys), "values": left}


@dataclass
class _Branch:
    """A container of the rearranged tree."""

    children: dict[TreeKey, Any] = field(default_factory=dict)
    old: dict[str, Any] | None = None
    """The container that it was, if any."""

    def at(self, path: TreePath) -> _Branch:
        branch = self
        for depth, key in enumerate(path, 1):
            if branch.children.get(key) is None:
                branch.children[key] = _Branch()
            if not isinstance(branch := branch.children[key], _Branch):
                raise _collision(path[:depth])
        return branch

    def put(self, path: TreePath, node: Any) -> None:
        children = self.at(path[:-1]).children
        if children.get(path[-1]) is None:
            children[path[-1]] = node
        elif node is not None:
            raise _collision(path)

    def node(self) -> dict[str, Any]:
        children = {
            key: child.node() if isinstance(child, _Branch) else child
            for key, child in self.children.items()
        }
        old = self.old or {"type": "dict"}
        if old["type"] == PER_RANK:
            if children.keys() <= set(ranks := range(len(old["values"]))):
                return old | {"values": list(map(children.get, ranks))}
            old = {"type": "dict"}
        elif old["type"] in SEQUENCES:
            last = len(old["values"]) + _PLACEHOLDERS
            places = [key for key in children if isinstance(key, int) and 0 <= key < last]
            if len(places) == len(children):
                return old | {"values": [children.get(n) for n in range(max(places) + 1)]}
            old = {"type": "dict"}
        elif old["type"] == "namedtuple":
            if children.keys() <= set(old["keys"]):
                return old | {"values": [children.get(key) for key in old["keys"]]}
            old = {"type": "dict"}
        return old | {"keys": list(map(key_node, children)), "values": list(children.values())}


def _rearranged(tree: Any, renamed: Mapping[str, str]) -> Any:
    """Move each tensor to the path that its new name spells.

    A container goes along, with its scalars, if all its tensors move alike.
    """
    new_paths = {
        path: _new_path(path, new) if (new := renamed[node["tensor"]]) != node["tensor"] else path
        for path, node in _tensor_nodes(tree)
    }
    root, containers = _Branch(), []

    def place(node: Any, path: TreePath, default: TreePath) -> None:
        inside = {old: new_paths[old] for old, _ in _tensor_nodes(node, path)}
        if _is_tensor(node) or not inside:
            return root.put(inside.get(path, default), node)
        homes = {new[: max(len(new) - len(old) + len(path), 0)] for old, new in inside.items()}
        stays = all(new[: len(default)] == default != new for new in inside.values())
        home = homes.pop() if path and len(homes) == 1 and not stays else default
        containers.append((home != path, home, node))
        for key, child in children_of(node):
            place(child, (*path, key), (*home, key))

    if not new_paths:
        return tree
    place(tree, (), ())
    for _, home, node in sorted(containers, key=lambda each: each[0]):  # Those that stay go first.
        branch: Any = root
        for key in home:
            branch = branch.children.get(key) if isinstance(branch, _Branch) else None
        if isinstance(branch, _Branch):
            branch.old = branch.old or node
    return root.node()


def _new_path(old: TreePath, name: str) -> TreePath:
    """Cut a name at its slashes, keeping the old keys that it still starts and ends with."""
    head, tail = 0, len(old)
    while head < tail and name.startswith(step := f"{old[head]}/"):
        name, head = name.removeprefix(step), head + 1
    while head < tail and name.endswith(step := f"/{old[tail - 1]}"):
        name, tail = name.removesuffix(step), tail - 1
    replaced = old[head:tail]
    if len(replaced) == 1 and "/" in str(replaced[0]):  # As in Haiku's trees.
        return (*old[:head], name, *old[tail:])
    has_numbers = any(isinstance(key, int) for key in replaced)
    steps = (
        int(step) if has_numbers and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", step) else step
        for step in name.split("/")
    )
    return (*old[:head], *steps, *old[tail:])


def _collision(path: TreePath) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the new names would put two things at {name_of(path)!r} in the saved state; choose "
        f"others, or give up its tree with --drop {STRUCTURE_NAME}"
    )
