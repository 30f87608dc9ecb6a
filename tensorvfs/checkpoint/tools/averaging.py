"""``average``: the mean of several checkpoints of one model."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tensorvfs.checkpoint.checkpoint import Checkpoint
from tensorvfs.checkpoint.model.arrays import Array, in_step
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.model.names import (
    DESCRIPTIONS,
    STRUCTURE_NAME,
    Patterns,
    as_list,
    is_counter,
    select,
)
from tensorvfs.checkpoint.runs import last_checkpoints
from tensorvfs.checkpoint.tasks import Progress, Runner
from tensorvfs.checkpoint.tensor_sets import LARGEST_WINDOW, FlatArrays, Merged, TensorSet
from tensorvfs.checkpoint.tools.casting import quantized_tensors
from tensorvfs.checkpoint.tools.inputs import Input, Readable, open_input, warn_of_unmatched
from tensorvfs.checkpoint.tools.output import Output, Rewrite
from tensorvfs.errors import InvalidArgumentError
from tensorvfs.filesystem_api.paths import PathLike

_STEP = 128 << 10


@dataclass(repr=False)
class Average(Rewrite):
    """What ``average`` wrote, or would write in a dry run."""

    sources: list[str] = field(default_factory=list)
    """The checkpoints that were averaged. The last one gave all that was not."""


def average(
    sources: Readable | Iterable[Readable],
    target: PathLike,
    *,
    last: int | None = None,
    include: Patterns = (),
    exclude: Patterns = (),
    max_shard_size: int | str | None = None,
    skip_unsupported: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    executor: Any = None,
    progress: Progress | None = None,
) -> Average:
    """Write the mean of several checkpoints, or of the ``last`` few of one training folder.

    Floats are summed in a wider type, and keep their own. Integers, strings, step counters, lookup
    tables, the object graph and a state's structure are copied from the last checkpoint.

    A source with NaN is refused. So are infinities and quantized weights, unless they are the same
    in every source.
    """
    include, exclude = as_list(include), as_list(exclude)
    inputs = list(map(open_input, _listed(sources, last)))
    final = inputs[-1]
    output = Output(final, target, None, overwrite, max_shard_size, None)
    warn_of_unmatched(inputs, exclude)
    names = final.to_copy(include, exclude)
    for other in inputs[:-1]:
        others = select(other.untied.specs, include, exclude, other.variable_names)
        _require_alike(other, final, names, others)
    specs = final.untied.specs
    quantized = quantized_tensors(specs)
    quantized |= {name for name, (dtype, shape) in specs.items() if dtype == "int8" and shape[1:]}
    for index in (each.index for each in inputs):
        quantized.update(filter(index.quantization, index.specs))
    combined = [name for name in names if name in quantized or _is_averaged(name, specs)]
    mean = _Mean([(each.uri, each.untied) for each in inputs], combined, quantized)
    merged, same = Merged(final.untied.only(names), mean), {name: name for name in names}
    tensors = output.fit(merged, same, include, exclude, skip_unsupported)
    written = output.write(tensors, Runner(executor, progress), dry_run)
    return Average(**vars(written), sources=[each.uri for each in inputs])


def _listed(sources: Readable | Iterable[Readable], last: int | None) -> list[Readable]:
    is_one = isinstance(sources, str | bytes | Checkpoint) or not isinstance(sources, Iterable)
    listed: list[Any] = [sources] if is_one else list(sources)  # type: ignore[arg-type]
    if last is None:
        if len(listed) < 2:
            raise InvalidArgumentError("give at least two checkpoints, or a folder and --last N")
        return listed
    if len(listed) != 1 or isinstance(listed[0], Checkpoint) or last < 1:
        raise InvalidArgumentError("--last takes a positive count and one training folder")
    return list(last_checkpoints(listed[0], last))


def _require_alike(other: Input, final: Input, names: list[str], others: list[str]) -> None:
    def describe(given: Input, name: str) -> str:
        spec = given.untied.specs.get(name)
        return f"{f'{spec.dtype} {list(spec.shape)}' if spec else 'absent'} in {given.uri}"

    specs = final.untied.specs
    for name in dict.fromkeys(names + others):
        one, two = other.untied.specs.get(name), specs.get(name)
        # An iterator's state, a table or a state's bytes change in length from save to save.
        is_bytes = two and STRUCTURE_NAME in specs and two.dtype.name == "uint8"
        may_grow = two and (not two.dtype.size or is_bytes or _is_in_table(name, specs))
        is_alike = one == two or (one and two and may_grow and one.dtype == two.dtype)
        if not is_alike and name not in DESCRIPTIONS:
            raise InvalidArgumentError(
                f"tensor {name!r} is {describe(other, name)}, and {describe(final, name)}"
            )
        view, other_view = (each.state and each.state.views.get(name) for each in (final, other))
        if view and view.stored_name != name and view != other_view:
            raise InvalidArgumentError(
                f"tensor {name!r} is tied to {view.stored_name!r} in {final.uri}, and not in "
                f"{other.uri}"
            )


def _is_averaged(name: str, specs: Mapping[str, Spec]) -> bool:
    dtype, shape = specs[name]
    is_float = dtype.is_floating or dtype.is_complex
    return is_float and not (is_counter(name, shape) or _is_in_table(name, specs))


def _is_in_table(name: str, specs: Mapping[str, Spec]) -> bool:
    """A hash table saves its rows in any order, so equal places need not hold the same key."""
    table, _, part = name.rpartition("-")
    return part in ("keys", "values") and f"{table}-keys" in specs and f"{table}-values" in specs


class _Mean(TensorSet):
    """The mean of each tensor of several sets. One that is quantized has to be the same in all."""

    def __init__(
        self, inputs: Sequence[tuple[str, TensorSet]], names: Sequence[str], quantized: set[str]
    ) -> None:
        self._inputs, self._quantized = inputs, quantized.intersection(names)
        self._specs = {name: inputs[-1][1].specs[name] for name in names}

    def subset(self, names: Sequence[str]) -> TensorSet:
        inputs = [(uri, tensors.subset(names)) for uri, tensors in self._inputs]
        return _Mean(inputs, names, self._quantized)

    def stream(self, names: Sequence[str], window: int = LARGEST_WINDOW) -> Iterator[FlatArrays]:
        share = max(window // len(self._inputs), 1 << 20)
        streams = [tensors.stream(names, share) for _, tensors in self._inputs]
        for name, *sides in zip(names, *streams, strict=True):
            steps = in_step(sides, math.prod(self._specs[name].shape), _STEP)
            yield map(partial(self._same if name in self._quantized else self._mean, name), steps)

    def _same(self, name: str, arrays: list[Array]) -> Array:
        if any(each.tobytes() != arrays[-1].tobytes() for each in arrays[:-1]):
            raise InvalidArgumentError(
                f"tensor {name!r} belongs to quantized weights, and differs between the sources; "
                "nothing was written. Average the checkpoints from before they were quantized, or "
                "leave it out with --exclude"
            )
        return arrays[-1]

    def _mean(self, name: str, arrays: list[Array]) -> Array:
        dtype = self._specs[name].dtype
        if dtype.is_complex:
            wide: Any = np.clongdouble if dtype.size == 16 else np.complex128
        else:
            wide = np.longdouble if dtype.size == 8 else np.float64
        with np.errstate(all="ignore"):
            total = arrays[0].astype(wide)
            for other in arrays[1:]:
                total += other if other.itemsize >= 4 else other.astype(wide)
            total /= len(arrays)
            if not np.isfinite(total.sum()):
                self._require_sound(name, [each.astype(wide) for each in arrays])
            return total.astype(dtype.dtype)

    def _require_sound(self, name: str, arrays: list[Array]) -> None:
        """An infinity that every source has in the same place is a mask, and no accident."""
        is_shared = np.logical_and.reduce([each == arrays[0] for each in arrays])
        for (uri, _), values in zip(self._inputs, arrays, strict=True):
            if (bad := values[~(np.isfinite(values) | is_shared)]).size:
                raise InvalidArgumentError(
                    f"tensor {name!r} holds {'NaN' if np.isnan(bad).any() else 'Inf'}; nothing was "
                    "written. Leave this checkpoint out, or the tensor with --exclude",
                    uri=uri,
                )
