"""New names for tensors, from regular expressions or a mapping, and a graph that follows them."""

from __future__ import annotations

import operator
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from tensorvfs.checkpoint.engine.assembling import fits_numpy
from tensorvfs.checkpoint.formats.tensorflow.object_graph import ObjectGraph
from tensorvfs.checkpoint.model.arrays import Array, Cursor, new_array
from tensorvfs.checkpoint.model.boxes import Box, Shape, runs
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.model.names import DESCRIPTIONS, OBJECT_GRAPH_KEY
from tensorvfs.checkpoint.prefixes import name_list
from tensorvfs.checkpoint.tensor_sets import LARGEST_WINDOW, FlatArrays, Renamed, TensorSet
from tensorvfs.checkpoint.tools.mapping_file import NameMapping, read_mapping
from tensorvfs.checkpoint.writing.inputs import check_name
from tensorvfs.errors import InvalidArgumentError
from tensorvfs.filesystem_api.paths import PathLike

ATTRIBUTES = "/.ATTRIBUTES/"
_HELD_BYTES = 256 << 20
_STEP_BYTES = 512 << 10  # A step that stays in cache is several times faster to scatter.


class Target(NamedTuple):
    """What a mapping makes of a tensor."""

    name: str
    axes: Shape | None


def renamed_set(
    tensors: TensorSet, renamed: Mapping[str, str], targets: Mapping[str, Target]
) -> TensorSet:
    """Return the tensors that have new names, under those and with the mapping's axes."""
    axes = {old: each.axes for old, each in targets.items() if each.axes is not None}
    permuted = Permuted(tensors, axes) if axes else tensors
    return Renamed(permuted, {new: old for old, new in renamed.items()})


def new_names(
    names: Sequence[str], targets: Mapping[str, Target], rules: Iterable[tuple[str, str]] = ()
) -> dict[str, str]:
    """Return each name's new name: by the mapping, and then by each rule in turn."""
    renamed = {n: targets[n].name if n in targets else n for n in names if n not in DESCRIPTIONS}
    for pattern, replacement in rules:
        try:
            expression = re.compile(pattern)
            if not any(map(expression.search, renamed.values())):
                raise InvalidArgumentError(f"the expression {pattern!r} matches no tensor")
            renamed = {old: expression.sub(replacement, new) for old, new in renamed.items()}
        except (re.error, IndexError, OverflowError, RecursionError) as error:
            raise InvalidArgumentError(
                f"cannot replace {pattern!r} by {replacement!r}: {error}"
            ) from None
    renamed |= {name: name for name in DESCRIPTIONS if name in names}
    owners: dict[str, str] = {}
    for old, new in renamed.items():
        if new != old:
            check_name(new)
        if owners.setdefault(new, old) != old:
            raise InvalidArgumentError(f"{owners[new]!r} and {old!r} would collide, as {new!r}")
    return renamed


def _target(old: str, new: Any) -> Target:
    match new:
        case str(name):
            return Target(name, None)
        case [str(name), [*axes]] if all(isinstance(axis, Integral) for axis in axes):
            return Target(name, tuple(n + len(axes) * (n < 0) for n in map(operator.index, axes)))
    raise InvalidArgumentError(f"{old!r} should map to a name, or to (name, axes); not {new!r}")


def resolve(
    mapping: NameMapping | PathLike | None, known: Container[str], graph: ObjectGraph | None
) -> dict[str, Target]:
    """A mapping may call a tensor by its key, or by its variable's name, with or without ``:0``."""
    if not isinstance(mapping, Mapping):
        mapping = {} if mapping is None else read_mapping(mapping)
    by_variable = defaultdict(list)
    for key, variable in graph.variable_names.items() if graph else ():
        by_variable[variable].append(key)
    resolved: dict[str, Target] = {}
    unmatched = []
    for old, given in mapping.items():
        new = _target(old, given)
        bare = old if old in known else old.removesuffix(":0")
        new = new if bare == old else new._replace(name=new.name.removesuffix(":0"))
        keys = [bare] if bare in known else [key for key in by_variable[bare] if key in known]
        if len(keys) > 1:
            raise InvalidArgumentError(
                f"{old!r} is the name of several variables: {name_list(keys)}"
            )
        if not keys:
            unmatched.append(repr(old))
        elif resolved.setdefault(keys[0], new) != new:
            raise InvalidArgumentError(f"the mapping gives {keys[0]!r} two new names")
    if unmatched:
        raise InvalidArgumentError(f"the mapping names no such tensor: {name_list(unmatched)}")
    return resolved


def graph_keys(
    graph: ObjectGraph, names: Iterable[str], renamed: Mapping[str, str]
) -> dict[str, str | None]:
    """Return the graph's keys that change. A name that ``renamed`` lacks is dropped.

    ``InvalidArgumentError`` if TensorFlow could not follow the result.
    """
    ordered = sorted(names)
    all_keys = {key for node in graph.nodes for key in node.keys}
    changes: dict[str, str | None] = {}
    for key in sorted(all_keys):
        # A table or an iterator stores several tensors, whose names all start with its key.
        following = map(ordered.__getitem__, range(bisect_left(ordered, key), len(ordered)))
        members = list(takewhile(lambda name: name.startswith(key), following))  # noqa: B023
        members = [name for name in members if name == key or name not in all_keys]
        kept = [name for name in members if name in renamed]
        if members and not kept:
            changes[key] = None
        elif kept != members or any(renamed[name] != name for name in members):
            changes[key] = _new_key(key, members, renamed)
    return changes


def _new_key(key: str, members: list[str], renamed: Mapping[str, str]) -> str:
    path, _, attribute = key.rpartition(ATTRIBUTES)
    new_path = renamed.get(members[0], "").rpartition(ATTRIBUTES)[0]
    for name in members:
        if renamed.get(name) != new_path + name[len(path) :]:
            raise InvalidArgumentError(
                f"TensorFlow could not restore {name!r} any more: it needs all of an object's "
                f"tensors under one path, each with its own {ATTRIBUTES}... ending. Keep those, or "
                f"give up the graph with --drop {OBJECT_GRAPH_KEY}"
            )
    return new_path + ATTRIBUTES + attribute


class Permuted(TensorSet):
    """Axis ``n`` of a tensor is axis ``axes[n]`` of the original, as in ``numpy.transpose``.

    A tensor is put together in pieces of 256 MiB, and the original is read once for each.
    """

    def __init__(self, inner: TensorSet, axes: Mapping[str, Shape]) -> None:
        self._inner, self._specs = inner, (specs := dict(inner.specs))
        self._axes = {name: order for name, order in axes.items() if name in self._specs}
        for name, order in self._axes.items():
            dtype, shape = self._specs[name]
            if sorted(order) != list(range(len(shape))) or not fits_numpy(shape):
                raise InvalidArgumentError(
                    f"the axes {list(order)} do not permute {name!r}, of shape {list(shape)}: "
                    "give each of its axes once, counted from 0"
                )
            specs[name] = Spec(dtype, _picked(shape, order))

    def nbytes(self, name: str) -> int:
        return self._inner.nbytes(name)

    def subset(self, names: Sequence[str]) -> TensorSet:
        axes = {name: self._axes[name] for name in names if name in self._axes}
        return Permuted(self._inner.subset(names), axes)

    def stream(self, names: Sequence[str], window: int = LARGEST_WINDOW) -> Iterator[FlatArrays]:
        for name, arrays in zip(names, self._inner.stream(names, window), strict=True):
            is_moved = name in self._axes and 0 not in self._specs[name].shape
            yield self._permuted(name, arrays, window) if is_moved else arrays

    def _permuted(self, name: str, arrays: FlatArrays, window: int) -> FlatArrays:
        (dtype, shape), axes = self._inner.specs[name], self._axes[name]
        if not dtype.size:
            yield next(arrays).reshape(shape).transpose(axes).flatten()
            return
        for number, wanted in enumerate(runs(self._specs[name].shape, _HELD_BYTES // dtype.size)):
            stream = iter([arrays]) if number == 0 else self._inner.stream([name], window)
            yield _collected(Spec(dtype, shape), Cursor(next(stream)), axes, wanted)


def _collected(spec: Spec, cursor: Cursor, axes: Shape, wanted: Box) -> Array:
    """Pick one box of the result out of a whole pass, which is what checks the original."""
    result = new_array(spec.dtype, wanted.shape)
    for box in runs(spec.shape, _STEP_BYTES // spec.dtype.size):
        values = np.transpose(cursor.take(box.size).reshape(box.shape), axes)
        moved = Box(_picked(box.start, axes), values.shape)
        if both := moved.intersect(wanted):
            result[both.slices(wanted)] = values[both.slices(moved)]
    return result.reshape(-1)


def _picked(values: Shape, axes: Shape) -> Shape:
    return tuple(values[axis] for axis in axes)
