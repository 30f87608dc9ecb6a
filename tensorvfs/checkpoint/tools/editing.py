"""``convert`` and ``edit``: the same tensors in another format, type, name or layout."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tensorvfs.base.secrets import hide_secrets
from tensorvfs.checkpoint.formats.tensorflow.object_graph import ObjectGraph, with_keys
from tensorvfs.checkpoint.model.names import (
    DESCRIPTIONS,
    OBJECT_GRAPH_KEY,
    STRUCTURE_NAME,
    Patterns,
    as_list,
    excluded,
    is_counter,
    matching,
    select,
)
from tensorvfs.checkpoint.tasks import Progress, Runner
from tensorvfs.checkpoint.tensor_sets import Merged, Renamed, TensorSet
from tensorvfs.checkpoint.tools.casting import Cast, float_type, quantized_tensors
from tensorvfs.checkpoint.tools.inputs import Input, Readable, open_input
from tensorvfs.checkpoint.tools.mapping_file import NameMapping
from tensorvfs.checkpoint.tools.optimizer_state import optimizer_state
from tensorvfs.checkpoint.tools.output import Output, Rewrite
from tensorvfs.checkpoint.tools.renaming import (
    graph_keys,
    new_names,
    renamed_set,
    resolve,
)
from tensorvfs.checkpoint.tools.saved_models import left_behind, require_loadable
from tensorvfs.checkpoint.writing.inputs import as_tensor_set
from tensorvfs.errors import InvalidArgumentError, UnimplementedError
from tensorvfs.filesystem_api.paths import PathLike

_NO_TENSOR = "only tensors are written, not numbers or text"


def edit(
    source: Readable,
    target: PathLike,
    *,
    rename: Mapping[str, str] | Iterable[tuple[str, str]] = (),
    mapping: NameMapping | PathLike | None = None,
    drop: Patterns = (),
    strip_optimizer: bool = False,
    include: Patterns = (),
    exclude: Patterns = (),
    dtype: Any = None,
    keep_dtype: Patterns = (),
    allow_overflow: bool = False,
    format: str | None = None,
    skip_unsupported: bool = False,
    max_shard_size: int | str | None = None,
    num_shards: int | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    executor: Any = None,
    progress: Progress | None = None,
) -> Rewrite:
    """Write a copy of a checkpoint with tensors renamed, dropped, cast or resharded.

    The target's suffix selects safetensors or npz, and any other name gives TensorFlow's V2 format.
    A target that ends in a slash becomes a model folder, with the source's config and tokenizer.
    TensorFlow's object graph is updated to match the changes.

    ``mapping`` maps old names to new ones, or is the path of a mapping file. It can permute axes
    too, as in ``{"kernel": ("weight", (1, 0))}``. ``rename`` holds regular expressions with their
    replacements, and applies after it. Patterns such as ``drop`` match the old names.

    ``dtype`` casts the floats. Step counters, a state's numpy scalars, quantized tensors and their
    scales keep their type, and so do the tensors that ``keep_dtype`` matches.
    """
    keep_dtype, drop, include, exclude = map(as_list, (keep_dtype, drop, include, exclude))
    new_type = None if dtype is None else float_type(dtype)
    if keep_dtype and not new_type:
        raise InvalidArgumentError("--keep-dtype makes exceptions to --dtype, which is not given")
    given = open_input(source)
    output = Output(target, given.handle.source, format, overwrite, max_shard_size, num_shards)
    names, graph = given.untied.specs, given.object_graph()

    warn_of_unmatched([given], exclude)
    dropped = excluded(names, drop, given.variable_names, required=True)
    if strip_optimizer:
        if not (state := optimizer_state(names, graph, given.index.optimizer_state())):
            warnings.warn(f"found no optimizer state in {hide_secrets(given.uri)}", stacklevel=2)
        dropped |= state
    kept = [name for name in chosen_with_graph(given, include, exclude) if name not in dropped]
    rules = rename.items() if isinstance(rename, Mapping) else rename
    targets = resolve(mapping, names, graph)
    renamed = new_names(kept, targets, rules)
    output.result.permuted = {
        new: list(axes)
        for old, new in renamed.items()
        if old in targets and (axes := targets[old].axes)
    }
    output.result.renamed = {old: new for old, new in renamed.items() if old != new}

    tensors = renamed_set(given.untied, renamed, targets)
    if new_type:
        spared = excluded(names, keep_dtype, given.variable_names, required=True)
        spared |= quantized_tensors(names) | (given.state.scalars if given.state else set())
        floats = [
            new
            for old, new in renamed.items()
            if names[old].dtype.is_floating
            and not (old in spared or is_counter(old, names[old].shape))
        ]
        tensors = cast = Cast(tensors, floats, new_type, allow_overflow)
        output.result.retyped = {name: new_type.name for name in floats if name in cast.changed}
    tensors = finish(given, tensors, renamed, output, skip_unsupported)
    unwanted = [*exclude, *drop, *(["param_groups", "*/param_groups"] if strip_optimizer else [])]
    output.result.skipped |= plain_values_left_out(given, tensors, include, unwanted)
    return output.write(tensors, Runner(executor, progress), dry_run)


def convert(
    source: Readable,
    target: PathLike,
    *,
    dtype: Any = None,
    keep_dtype: Patterns = (),
    allow_overflow: bool = False,
    format: str | None = None,
    skip_unsupported: bool = False,
    include: Patterns = (),
    exclude: Patterns = (),
    max_shard_size: int | str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    executor: Any = None,
    progress: Progress | None = None,
) -> Rewrite:
    """Convert a checkpoint to safetensors, npz or TensorFlow's V2, by the target's suffix.

    A tensor that the target cannot hold is an error. With ``skip_unsupported``, it is left out and
    listed in the result instead.
    """
    return edit(**locals())


def warn_of_unmatched(inputs: Sequence[Input], exclude: Sequence[str]) -> None:
    """A script may give one pattern for many checkpoints, so only ``drop`` has to match."""
    names = [name for each in inputs for name in each.untied.specs]

    def variables() -> dict[str, str]:
        return {key: name for each in inputs for key, name in each.variable_names().items()}

    for pattern in exclude:
        if not matching(names, pattern, variables, required=False):
            with suppress(UnimplementedError):  # The values are too many to be listed.
                values = (inputs[-1].state or inputs[-1]).plain_values() or ()
                if not matching([*names, *values], pattern, required=False):
                    warnings.warn(f"--exclude {pattern!r} matches nothing", stacklevel=3)


def chosen_with_graph(given: Input, include: Patterns, exclude: Patterns) -> list[str]:
    """Choose tensors to copy. The graph comes along unless it is excluded."""
    names = given.untied.specs
    graph = select([OBJECT_GRAPH_KEY] if OBJECT_GRAPH_KEY in names else [], exclude=exclude)
    chosen = select(names, include, exclude, given.variable_names, given.weights_in(include))
    return list(dict.fromkeys(chosen + graph))


def finish(
    given: Input,
    tensors: TensorSet,
    renamed: Mapping[str, str],
    output: Output,
    skip_unsupported: bool,
) -> TensorSet:
    """Leave out what the output cannot hold, and bring the descriptions in line with the rest."""
    names, result = given.untied.specs, output.result
    if not names:
        raise InvalidArgumentError("it holds no tensors", uri=given.uri)
    result.dropped = [name for name in names if name not in renamed]
    result.bytes_before = sum(map(given.tensors.nbytes, given.tensors.specs))
    output.keep_metadata(given.index.metadata)
    tensors = output.validate(tensors, skip_unsupported)
    if not tensors.specs or (
        names.keys() - DESCRIPTIONS and not tensors.specs.keys() - DESCRIPTIONS
    ):
        raise InvalidArgumentError("every tensor would be left out", uri=given.uri)
    if graph := given.object_graph():
        tensors = _with_graph(graph, names, tensors, renamed, output)
    if given.state and STRUCTURE_NAME in tensors.specs:
        is_for_others = output.format != "tensorflow"
        tensors = given.state.follow(tensors, renamed, result.permuted, with_copies=is_for_others)
    if output.format == "tensorflow":
        require_loadable(output.location, tensors, given.tensors)
    result.skipped |= left_behind(given.handle.source.location, output.location)
    return tensors


def plain_values_left_out(
    given: Input, written: TensorSet, include: Patterns, exclude: Patterns
) -> dict[str, str]:
    """Return the numbers and text that are lost, though no pattern leaves them out."""
    try:
        holder = given.state if given.state and STRUCTURE_NAME not in written.specs else given
        names = list(holder.plain_values() or ())
    except UnimplementedError:
        return {"all that is no tensor": _NO_TENSOR}
    wanted = matching(names, include, required=False) if include else set(names)
    wanted -= matching(names, exclude, required=False)
    names.sort(key=lambda name: name.count("/"))  # A message shows only the first few.
    return {name: _NO_TENSOR for name in names if name in wanted}


def _with_graph(
    graph: ObjectGraph,
    names: Iterable[str],
    tensors: TensorSet,
    renamed: Mapping[str, str],
    output: Output,
) -> TensorSet:
    if OBJECT_GRAPH_KEY not in tensors.specs:
        return tensors
    try:
        changes = graph_keys(graph, names, {o: n for o, n in renamed.items() if n in tensors.specs})
    except InvalidArgumentError:
        if output.format == "tensorflow":
            raise
        output.result.skipped[OBJECT_GRAPH_KEY] = "it cannot follow the new names"
        return Renamed(tensors, {name: name for name in tensors.specs if name != OBJECT_GRAPH_KEY})
    edited = {OBJECT_GRAPH_KEY: with_keys(graph, changes)} if changes else {}
    return Merged(tensors, as_tensor_set(edited))
