"""``average``: the mean of several checkpoints of one model."""

from __future__ import annotations

import math
import ntpath
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensorvfs.checkpoint.checkpoint import Checkpoint
from tensorvfs.checkpoint.latest import get_checkpoint_state
from tensorvfs.checkpoint.model.arrays import in_step
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.model.names import DESCRIPTIONS, STRUCTURE_NAME, Patterns, select
from tensorvfs.checkpoint.tasks import Progress, Runner
from tensorvfs.checkpoint.tensor_sets import LARGEST_WINDOW, FlatArrays, Merged, Renamed, TensorSet
from tensorvfs.checkpoint.tools.editing import chosen_with_graph, finish
from tensorvfs.checkpoint.tools.inputs import Input, Readable, open_input
from tensorvfs.checkpoint.tools.output import Output, Rewrite
from tensorvfs.errors import InvalidArgumentError, NotFoundError
from tensorvfs.filesystem_api.paths import PathLike

_STEP = 128 << 10
_COUNTER = re.compile(
    r"(?:^|/)_?(?:global_step|step|iter|iterations|epoch|save_counter|beta[12]_power)(?:_\d+)?"
    r"(?:/\.ATTRIBUTES/VARIABLE_VALUE)?$"
)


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
) -> Rewrite:
    """Average checkpoints, or the ``last`` few that one folder's state file lists.

    Floats are summed in wide precision and keep their type. Integers, strings, step counters,
    lookup tables, the object graph and a state's structure come from the final checkpoint.
    """
    output = Output(target, None, overwrite, max_shard_size, None)
    inputs = [open_input(each) for each in _listed(sources, last)]
    final = inputs[-1]
    names = chosen_with_graph(final, include, exclude)
    for other in inputs[:-1]:
        _require_alike(
            other, final, names, select(other.tensors.specs, include, exclude, other.variable_names)
        )
    specs = final.tensors.specs
    floats = [name for name in names if _is_averaged(name, specs)]
    same = {name: name for name in names}
    tensors: TensorSet = Merged(
        Renamed(final.tensors, same), _Mean([each.tensors for each in inputs], floats)
    )
    tensors = finish(final, final.object_graph(), tensors, same, output, skip_unsupported)
    return output.write(tensors, Runner(executor, progress), dry_run)


def _listed(sources: Readable | Iterable[Readable], last: int | None) -> list[Readable]:
    is_one = isinstance(sources, str | bytes | os.PathLike | Checkpoint)
    listed: list[Any] = [sources] if is_one else list(sources)  # type: ignore[arg-type]
    if last is None:
        if len(listed) < 2:
            raise InvalidArgumentError("give at least two checkpoints, or a folder and --last N")
        return listed
    if len(listed) != 1 or isinstance(listed[0], Checkpoint) or last < 1:
        raise InvalidArgumentError("--last takes a positive count and one training folder")
    state = get_checkpoint_state(listed[0])
    if state is None:
        raise NotFoundError("the folder has no state file", uri=os.fsdecode(listed[0]))
    paths = [*state.all_model_checkpoint_paths, state.model_checkpoint_path]
    newest_first = list(dict.fromkeys(reversed(paths)))
    if len(newest_first) < last:
        message = f"its state file lists {len(newest_first)} checkpoints, not {last}"
        raise InvalidArgumentError(message, uri=os.fsdecode(listed[0]))
    chosen = list(reversed(newest_first[:last]))
    names = [ntpath.basename(path) for path in chosen]
    if len({found[1] for name in names if (found := re.fullmatch(r"(\D+)-\d+", name))}) > 1:
        message = (
            f"its last {last} are of several series: {', '.join(names)}; name each one instead"
        )
        raise InvalidArgumentError(message, uri=os.fsdecode(listed[0]))
    return list(chosen)


def _require_alike(other: Input, final: Input, names: list[str], others: list[str]) -> None:
    def describe(given: Input, name: str) -> str:
        spec = given.tensors.specs.get(name)
        return f"{f'{spec.dtype} {list(spec.shape)}' if spec else 'absent'} in {given.uri}"

    for name in dict.fromkeys(names + others):
        one, two = other.tensors.specs.get(name), final.tensors.specs.get(name)
        # An iterator's state, a table or a state's bytes change in length from save to save.
        specs = final.tensors.specs
        is_bytes = two and STRUCTURE_NAME in specs and two.dtype.name == "uint8"
        may_grow = two and (not two.dtype.size or is_bytes or _is_in_table(name, specs))
        is_alike = one == two or (one and two and may_grow and one.dtype == two.dtype)
        if not is_alike and name not in DESCRIPTIONS:
            raise InvalidArgumentError(
                f"tensor {name!r} is {describe(other, name)}, and {describe(final, name)}"
            )


def _is_averaged(name: str, specs: Mapping[str, Spec]) -> bool:
    dtype, shape = specs[name]
    is_counter = math.prod(shape) == 1 and _COUNTER.search(name)
    return (dtype.is_floating or dtype.is_complex) and not (is_counter or _is_in_table(name, specs))


def _is_in_table(name: str, specs: Mapping[str, Spec]) -> bool:
    """A hash table saves its rows in any order, so equal places need not hold the same key."""
    table, _, part = name.rpartition("-")
    return part in ("keys", "values") and f"{table}-keys" in specs and f"{table}-values" in specs


class _Mean(TensorSet):
    def __init__(self, inputs: Sequence[TensorSet], names: Sequence[str]) -> None:
        self._inputs = inputs
        self._specs = {name: inputs[-1].specs[name] for name in names}

    @property
    def specs(self) -> Mapping[str, Spec]:
        return self._specs

    def subset(self, names: Sequence[str]) -> TensorSet:
        return _Mean([each.subset(names) for each in self._inputs], names)

    def stream(self, names: Sequence[str], window: int = LARGEST_WINDOW) -> Iterator[FlatArrays]:
        share = max(window // len(self._inputs), 1 << 20)
        streams = [each.stream(names, share) for each in self._inputs]
        for name, *sides in zip(names, *streams, strict=True):
            yield _mean(self._specs[name], sides)


def _mean(spec: Spec, inputs: Sequence[FlatArrays]) -> FlatArrays:
    dtype = spec.dtype
    if dtype.is_complex:
        wide: Any = np.clongdouble if dtype.size == 16 else np.complex128
    else:
        wide = np.longdouble if dtype.size == 8 else np.float64
    for first, *others in in_step(inputs, math.prod(spec.shape), _STEP):
        with np.errstate(all="ignore"):
            total = first.astype(wide)
            for other in others:
                total += other if other.itemsize >= 4 else other.astype(wide)
            total /= len(inputs)
            mean = total.astype(dtype.dtype)
        yield mean
