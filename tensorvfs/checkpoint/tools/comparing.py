"""``diff``: how two checkpoints differ in names, shapes, types and values."""

from __future__ import annotations

import json
import math
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np

from tensorvfs.checkpoint.checkpoint import Checkpoint
from tensorvfs.checkpoint.model import dtypes
from tensorvfs.checkpoint.model.arrays import Array, in_step
from tensorvfs.checkpoint.model.chunks import HasPlainValues
from tensorvfs.checkpoint.model.names import DESCRIPTIONS, STRUCTURE_NAME, Patterns, as_list, select
from tensorvfs.checkpoint.tasks import Advance, Progress, Runner, in_groups
from tensorvfs.checkpoint.tensor_sets import LARGEST_WINDOW, FlatArrays, Merged, TensorSet
from tensorvfs.checkpoint.tools.inputs import (
    Contents,
    Input,
    Part,
    Readable,
    folder_of,
    open_contents,
    open_model,
)
from tensorvfs.checkpoint.tools.mapping_file import NameMapping
from tensorvfs.checkpoint.tools.measuring import STEP, Histogram, Moments, native
from tensorvfs.checkpoint.tools.renaming import new_names, renamed_set, resolve
from tensorvfs.checkpoint.tools.results import as_page, repr_without_secrets
from tensorvfs.checkpoint.writing.inputs import as_tensor_set
from tensorvfs.errors import InvalidArgumentError
from tensorvfs.filesystem_api.paths import PathLike

_IN_MEMORY = "tensors in memory"
_ABSENT = object()
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 60
_SHORT.maxlist = 12


@dataclass
class Difference:
    """One name in two checkpoints. Each pair is (first, second), with None where it is absent."""

    name: str
    status: str
    """``same``, ``only in first``, ``only in second``, ``shape``, ``dtype``, ``values``, or
    ``not examined`` for a type whose values cannot be read."""
    dtypes: tuple[str | None, str | None]
    shapes: tuple[list[int] | None, list[int] | None]
    nbytes: int
    differing: int = 0
    """How many elements are beyond the tolerance."""
    max_error: float = 0.0
    """The largest absolute error; infinite where just one side is NaN."""
    max_error_at: list[int] | None = None
    max_relative_error: float = 0.0
    histogram: Histogram | None = None
    """Of the absolute errors that are finite and not zero."""
    variable_name: str | None = None
    """From the object graph."""
    relative_norm: float | None = None
    """``|first - second| / |second|`` in the Euclidean norm; None unless numbers were compared."""


@dataclass
class ValueDifference:
    """A number or text that differs, such as the epoch. Each side is as Python would print it."""

    name: str
    first: str | None
    """None where it is absent."""
    second: str | None


@dataclass
class Comparison:
    """The result of ``diff``."""

    first: str
    second: str
    tensors: list[Difference]
    values: list[ValueDifference] = field(default_factory=list)
    """The values that are no tensors and that differ, where both sides have a place for any."""
    values_compared: int = 0
    files: list[str] = field(default_factory=list)
    """The checkpoints that were read: more than two for folders that hold more than a model."""

    @property
    def differences(self) -> list[Difference]:
        """The tensors that are not known to be the same."""
        return [each for each in self.tensors if each.status != "same"]

    @property
    def ok(self) -> bool:
        """Whether there is anything to compare, all of it was compared, and nothing differs."""
        return bool(self.tensors or self.values_compared) and not (self.differences or self.values)

    def to_html(self) -> str:
        """Return one self-contained page with a size map and histograms of the errors."""
        return as_page(self)

    __repr__ = repr_without_secrets


def diff(
    first: Readable | Mapping[str, Any],
    second: Readable | Mapping[str, Any],
    *,
    mapping: NameMapping | PathLike | None = None,
    atol: float = 0.0,
    rtol: float = 0.0,
    ignore_dtype: bool = False,
    include: Patterns = (),
    exclude: Patterns = (),
    executor: Any = None,
    progress: Progress | None = None,
) -> Comparison:
    """Compare the names, shapes, types and values of two checkpoints or dicts of tensors.

    ``mapping`` renames and permutes the first one, as in ``edit``. Values agree if
    ``|a - b| <= atol + rtol * |b|``, and NaN equals NaN.

    Given two folders, it compares every weights file. A tensor outside the model is named after its
    file, as in ``optimizer.pt/state/0/exp_avg``.
    """
    if not (atol >= 0 and rtol >= 0):
        raise InvalidArgumentError(f"tolerances must not be negative, as in {atol} and {rtol}")
    include, exclude = as_list(include), as_list(exclude)
    contents = _open_pair(first, second, only_models=mapping is not None)
    first_uri, left, first_variables = _side_of(first, contents[0], mapping)
    second_uri, right, second_variables = _side_of(second, contents[1], None)
    names, variables = {*left.specs, *right.specs}, {**second_variables, **first_variables}
    if mapping is not None or None in contents:
        names -= set(DESCRIPTIONS)  # They describe the old names, and a dict has none.
    models = [each.model for each in contents if each and each.model]
    if sum(isinstance(each.index, HasPlainValues) for each in models) == 1:
        # The other side has no place for what a pickled module holds beside its weights.
        unpaired = left.specs.keys() ^ right.specs.keys()
        names -= {name for each in models for name in each.index.unlisted} & unpaired
    with_states = bool(select(names & {STRUCTURE_NAME}, (), exclude))
    values = _pair_values(contents[0], contents[1], with_states=with_states)
    weights = [key for each in models for key in each.weights_in(include)]
    chosen = select(sorted(names | values.keys()), include, exclude, lambda: variables, weights)
    if STRUCTURE_NAME in names and _structure_adds_nothing(models, values, left, right):
        names.remove(STRUCTURE_NAME)
    results, comparable = {}, []
    for name in filter(names.__contains__, chosen):
        one, two = left.specs.get(name), right.specs.get(name)
        if one is None or two is None:
            status = "only in first" if one else "only in second"
        elif one.shape != two.shape:
            status = "shape"
        elif one.dtype != two.dtype and not (one.dtype.size and two.dtype.size):
            status = "dtype"
        elif not (dtypes.is_readable(one.dtype) and dtypes.is_readable(two.dtype)):
            status = "not examined"
        else:
            status = "same" if ignore_dtype or one.dtype == two.dtype else "dtype"
            comparable.append(name)
        results[name] = Difference(
            name,
            status,
            (one.dtype.name if one else None, two.dtype.name if two else None),
            (list(one.shape) if one else None, list(two.shape) if two else None),
            (left if one else right).nbytes(name),
            variable_name=variables.get(name),
        )
    agree = _Agreement(atol, rtol)

    def compare(group: list[str]) -> Callable[[Advance], list[Difference]]:
        blanks = [results[name] for name in group]
        return partial(_compare_all, left.subset(group), right.subset(group), blanks, agree)

    compared = Runner(executor, progress).run(in_groups(comparable, left.nbytes, compare))
    results |= {each.name: each for group in compared for each in group}
    result = Comparison(first_uri, second_uri, list(results.values()))
    for name in filter(values.__contains__, chosen):
        result.values_compared += 1
        if not agree(*values[name]):
            result.values.append(ValueDifference(name, *_shown(*values[name], agree)))
    for each in filter(None, contents):
        result.files += each.report(results, is_everything=not (include or exclude))
    return result


def _open_pair(first: Any, second: Any, *, only_models: bool) -> list[Contents | None]:
    """Open both sides, but for a dict. A file that only one of two folders has is left closed."""
    if only_models or not (folder_of(first) and folder_of(second)):
        return [None if _is_dict(each) else open_model(each) for each in (first, second)]
    sides = [open_contents(first), open_contents(second)]
    scopes = [{part.scope for part in side.parts} for side in sides]
    shared = {"", *(scopes[0] & scopes[1])}
    return [
        Contents(
            side.uri, [p if p.scope in shared else p._replace(opened=None) for p in side.parts]
        )
        for side in sides
    ]


def _is_dict(given: object) -> bool:
    return isinstance(given, Mapping) and not isinstance(given, Checkpoint)


def _side_of(
    given: Any, opened: Contents | None, mapping: NameMapping | PathLike | None
) -> tuple[str, TensorSet, Mapping[str, str]]:
    """Return a side's URI, and its tensors and their variables' names after the mapping."""
    model = opened.model if opened else None
    uri, tensors = (opened.uri, opened.tensors) if opened else (_IN_MEMORY, as_tensor_set(given))
    tensors = Merged(tensors, model.state.tensors) if model and model.state else tensors
    variables = model.variable_names() if model else {}
    if mapping is None:
        return uri, tensors, variables
    targets = resolve(mapping, tensors.specs, model.object_graph() if model else None)
    renamed = new_names(list(tensors.specs), targets)
    variables = {renamed[key]: name for key, name in variables.items() if key in renamed}
    return uri, renamed_set(tensors, renamed, targets), variables


def _pair_values(
    first: Contents | None, second: Contents | None, *, with_states: bool
) -> dict[str, tuple[Any, Any]]:
    """Return both sides of each plain value, in the parts where both have a place for any."""

    def values_of(part: Part) -> Mapping[str, Any] | None:
        if part.opened and with_states and not part.scope and part.opened.state:
            return part.opened.state.plain_values()
        return part.opened.plain_values() if part.opened else None

    def pair(part: Part, one: Mapping[str, Any], two: Mapping[str, Any]) -> None:
        for name in {**one, **two}:
            unique = part.named(name)
            unique += f"~{len(pairs)}" if unique in pairs else ""
            pairs[unique] = one.get(name, _ABSENT), two.get(name, _ABSENT)

    others = {part.scope: part for part in second.parts} if second else {}
    pairs: dict[str, tuple[Any, Any]] = {}
    for part in first.parts if first else ():
        if not (part.opened and (other := others.get(part.scope)) and other.opened):
            continue
        if (two := values_of(other)) is not None and (one := values_of(part)) is not None:
            pair(part, one, two)
        if part.opened.handle.source.format.name == other.opened.handle.source.format.name:
            pair(part, part.opened.metadata_values(), other.opened.metadata_values())
    return pairs


def _structure_adds_nothing(
    models: list[Input], values: Mapping[str, tuple[Any, Any]], left: TensorSet, right: TensorSet
) -> bool:
    """Tell whether two saved states' trees are equal, or differ in a way that has a name."""
    if len(trees := [each.state._tree for each in models if each.state]) < 2:
        return False
    has_same_values = all(starmap(_Agreement(0, 0), values.values()))
    is_unexplained = has_same_values and left.specs.keys() == right.specs.keys()
    return not is_unexplained or json.dumps(trees[0]) == json.dumps(trees[1])


class _Agreement:
    """Tells whether two plain values agree. A file may give one long list a million names."""

    def __init__(self, atol: float, rtol: float) -> None:
        self.atol, self.rtol = atol, rtol
        self._places: dict[tuple[int, int], int | None] = {}

    def __call__(self, one: Any, two: Any) -> bool:
        if isinstance(one, list) and isinstance(two, list):
            return len(one) == len(two) and self.first_difference(one, two) is None
        if one == two or (one != one and two != two):
            return True
        is_float = isinstance(one, float | complex) and isinstance(two, float | complex)
        return is_float and abs(one - two) <= self.atol + self.rtol * abs(two) < math.inf

    def first_difference(self, one: list[Any], two: list[Any]) -> int | None:
        if (key := (id(one), id(two))) not in self._places:
            pairs = enumerate(zip(one, two, strict=False))
            self._places[key] = next((n for n, pair in pairs if not self(*pair)), None)
        return self._places[key]


def _shown(one: Any, two: Any, agree: _Agreement) -> tuple[str | None, str | None]:
    """Return short texts for two values that differ. Long lists would look alike in those."""
    if isinstance(one, list) and isinstance(two, list) and len(one) + len(two) > 12:
        if (place := agree.first_difference(one, two)) is None:
            return f"a list of {len(one):,}", f"a list of {len(two):,}"
        return f"{_SHORT.repr(one[place])} at {place}", f"{_SHORT.repr(two[place])} at {place}"
    first, second = (None if each is _ABSENT else _SHORT.repr(each) for each in (one, two))
    return first, second


def _compare_all(
    left: TensorSet, right: TensorSet, blanks: list[Difference], agree: _Agreement, advance: Advance
) -> list[Difference]:
    names = [each.name for each in blanks]
    streams = (side.stream(names, LARGEST_WINDOW // 2) for side in (left, right))
    with np.errstate(all="ignore"):
        return [
            _compare(replace(blank), sides, right, agree, advance)
            for blank, *sides in zip(blanks, *streams, strict=True)
        ]


def _compare(
    result: Difference,
    sides: list[FlatArrays],
    right: TensorSet,
    agree: _Agreement,
    advance: Advance,
) -> Difference:
    dtype, shape = right.specs[result.name]
    moments, error_norm, norm, unmeasured = Moments(), 0.0, 0.0, 0
    for number, (one, two) in enumerate(in_step(sides, math.prod(shape), STEP)):
        advance(one.nbytes)
        if one.dtype.hasobject or result.name in DESCRIPTIONS:  # Text has no tolerance.
            result.differing += int(np.count_nonzero(one != two))
        elif one.dtype != two.dtype or not np.array_equal(one.view(np.uint8), two.view(np.uint8)):
            errors, sizes = _errors(native(one), native(two))
            error_norm = math.hypot(error_norm, _norm(errors))
            if error_norm:
                norm = math.hypot(norm, _norm(sizes))
            else:
                unmeasured = number + 1
            allowed = agree.atol + agree.rtol * sizes
            result.differing += int(np.count_nonzero((errors > allowed) | np.isinf(errors)))
            worst = int(errors.argmax())
            if errors[worst] > result.max_error:
                result.max_error = float(errors[worst])
                result.max_error_at = _index_of(number * STEP + worst, shape)
            relative = np.max(errors / sizes, where=errors > 0, initial=0)
            result.max_relative_error = max(result.max_relative_error, float(relative))
            if len(counted := errors[(errors > 0) & (errors < math.inf)]):
                moments.add(counted, float(counted.min()), float(counted.max()))
        elif error_norm:
            norm = math.hypot(norm, _norm(_magnitudes(two)))
        else:
            unmeasured = number + 1
    if error_norm:
        norm = math.hypot(norm, _leading_norm(right, result.name, unmeasured))
        result.relative_norm = error_norm / norm if 0 < norm < math.inf else math.inf
    elif dtype.size:
        result.relative_norm = 0.0
    result.histogram = moments.histogram if moments.count else None
    if result.differing and result.status == "same":
        result.status = "values"
    return result


def _leading_norm(tensors: TensorSet, name: str, steps: int) -> float:
    """Go back for the equal start of a tensor, so that one which is all equal costs no norm."""
    if not steps:
        return 0.0
    stream = tensors.stream([name], LARGEST_WINDOW // 2)
    leading = in_step([next(stream)], steps * STEP, STEP)
    return math.hypot(*(_norm(_magnitudes(values)) for (values,) in leading))


def _magnitudes(values: Array) -> Array:
    wide = values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)
    return np.nan_to_num(np.abs(wide), copy=False, posinf=0)


def _norm(magnitudes: Array) -> float:
    largest = float(magnitudes.max())
    if not 0 < largest < math.inf:
        return largest
    scaled = magnitudes / largest  # Squares could overflow, or vanish.
    return largest * math.sqrt(np.einsum("i,i", scaled, scaled))


def _index_of(place: int, shape: tuple[int, ...]) -> list[int]:
    """As ``numpy.unravel_index``, which takes fewer axes than a checkpoint may have."""
    return [place // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def _errors(one: Array, two: Array) -> tuple[Array, Array]:
    """Return ``|one - two|`` and ``|two|`` as float64. Equal values, NaN too, have no error."""
    kinds = {one.dtype.kind, two.dtype.kind}
    if np.result_type(one, two).kind in "iu":
        # float64 would round 64-bit integers to equal. Unsigned wrapping gives the exact distance.
        high, low = np.maximum(one, two).astype(np.uint64), np.minimum(one, two).astype(np.uint64)
        return (high - low).astype(np.float64), np.abs(two.astype(np.float64))
    wide: Any = (
        np.complex128 if "c" in kinds else np.longdouble if kinds & {"i", "u"} else np.float64
    )
    one, two = one.astype(wide), two.astype(wide)
    errors, sizes = (np.abs(each).astype(np.float64, copy=False) for each in (one - two, two))
    if not np.isfinite(errors.max()):
        errors[np.isnan(errors)] = math.inf
        errors[(one == two) | (np.isnan(one) & np.isnan(two))] = 0
        sizes[~np.isfinite(sizes)] = 0
    return errors, sizes
