"""``convert`` and ``edit``: the same tensors in another format, type, name or layout."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from tensorvfs.base.secrets import hide_secrets
from tensorvfs.checkpoint.formats.tensorflow.object_graph import ObjectGraph, with_keys
from tensorvfs.checkpoint.model.names import (
    DESCRIPTIONS,
    OBJECT_GRAPH_KEY,
    STRUCTURE_NAME,
    Patterns,
    matching,
    select,
)
from tensorvfs.checkpoint.prefixes import name_list
from tensorvfs.checkpoint.tasks import Progress, Runner
from tensorvfs.checkpoint.tensor_sets import Merged, Renamed, TensorSet
from tensorvfs.checkpoint.tools.casting import Cast, float_type
from tensorvfs.checkpoint.tools.inputs import Input, Readable, open_input
from tensorvfs.checkpoint.tools.mapping_file import NameMapping
from tensorvfs.checkpoint.tools.optimizer_state import optimizer_state, weights_under_optimizer
from tensorvfs.checkpoint.tools.output import Output, Rewrite
from tensorvfs.checkpoint.tools.renaming import (
    ATTRIBUTES,
    graph_keys,
    new_names,
    renamed_set,
    resolve,
)
from tensorvfs.checkpoint.tools.saved_models import left_behind, require_loadable
from tensorvfs.checkpoint.training.nested import structure
from tensorvfs.checkpoint.training.nested.containers import name_of
from tensorvfs.checkpoint.writing.inputs import as_tensor_set
from tensorvfs.errors import InvalidArgumentError
from tensorvfs.filesystem_api.paths import PathLike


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
    """Write a changed copy of a checkpoint, whose object graph stays valid.

    ``rename`` holds regular expressions and their replacements; ``mapping`` holds exact names, or
    is a file of them. It can permute axes too: ``{"kernel": ("weight", (1, 0))}``. Patterns go by
    the old names. ``dtype`` casts floats. The target's suffix chooses safetensors or npz over V2.
    """
    output = Output(target, format, overwrite, max_shard_size, num_shards)
    new_type = None if dtype is None else float_type(dtype)
    given = open_input(source)
    names, graph = given.tensors.specs, given.object_graph()

    dropped = matching(names, drop, given.variable_names, required=True)
    if strip_optimizer:
        if not (state := optimizer_state(names, graph, given.stored.optimizer_state())):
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

    tensors = renamed_set(given.tensors, renamed, targets)
    if new_type:
        cast = Cast(tensors, new_type, allow_overflow)
        changed = (name for name, spec in cast.specs.items() if spec != tensors.specs[name])
        output.result.retyped = dict.fromkeys(changed, new_type.name)
        tensors = cast
    tensors = finish(given, graph, tensors, renamed, output, skip_unsupported)
    return output.write(tensors, Runner(executor, progress), dry_run)


def convert(
    source: Readable,
    target: PathLike,
    *,
    dtype: Any = None,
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
    """Write a checkpoint of any format as V2, safetensors or npz, as the target's suffix says.

    A tensor that the target cannot hold is an error, unless ``skip_unsupported`` lets it be
    listed in the result instead.
    """
    return edit(**locals())


def chosen_with_graph(given: Input, include: Patterns, exclude: Patterns) -> list[str]:
    """Choose tensors to copy. The graph comes along unless it is excluded."""
    names = given.tensors.specs
    graph = select([OBJECT_GRAPH_KEY] if OBJECT_GRAPH_KEY in names else [], exclude=exclude)
    return list(dict.fromkeys(select(names, include, exclude, given.variable_names) + graph))


def finish(
    given: Input,
    graph: ObjectGraph | None,
    tensors: TensorSet,
    renamed: Mapping[str, str],
    output: Output,
    skip_unsupported: bool,
) -> TensorSet:
    """Leave out what the output cannot hold, and bring the descriptions in line with the rest."""
    names, result = given.tensors.specs, output.result
    if names.keys() - DESCRIPTIONS and not renamed.keys() - DESCRIPTIONS:
        raise InvalidArgumentError("every tensor would be left out", uri=given.uri)
    result.dropped = [name for name in names if name not in renamed]
    result.bytes_before = sum(map(given.tensors.nbytes, names))
    output.keep_metadata(given.stored.metadata)
    tensors = output.validate(tensors, skip_unsupported)
    if graph:
        _warn_of_lost_weights(graph, set(result.dropped))
        tensors = _with_graph(graph, names, tensors, renamed, output)
    if STRUCTURE_NAME in names:
        tensors = _with_structure(given, tensors, renamed)
    if output.format == "v2":
        require_loadable(output.location, tensors, given.tensors)
    result.skipped |= left_behind(given.tensors.handle.source.location, output.location)
    return tensors


def _warn_of_lost_weights(graph: ObjectGraph, dropped: set[str]) -> None:
    for keys in weights_under_optimizer(graph):
        if keys and dropped.issuperset(keys):
            variables = name_list([graph.variable_names.get(key, key) for key in keys])
            warnings.warn(
                f"this leaves out the model's own weights ({variables}), which Keras stored under "
                f"{keys[0].partition(ATTRIBUTES)[0].rpartition('/')[0]}; to leave out only the "
                "optimizer's state, use --strip-optimizer (strip_optimizer=True)",
                stacklevel=4,
            )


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
        if output.format == "v2":
            raise
        output.result.skipped[OBJECT_GRAPH_KEY] = "it cannot follow the new names"
        return Renamed(tensors, {name: name for name in tensors.specs if name != OBJECT_GRAPH_KEY})
    edited = {OBJECT_GRAPH_KEY: with_keys(graph, changes)} if changes else {}
    return Merged(tensors, as_tensor_set(edited))


def _with_structure(given: Input, tensors: TensorSet, renamed: Mapping[str, str]) -> TensorSet:
    kept = {old: new for old, new in renamed.items() if new in tensors.specs}
    if all(kept.get(name) == name for name in given.tensors.specs):
        return tensors
    with structure.reading_structure(given.tensors.whole(STRUCTURE_NAME), given.uri) as tree:
        _warn_of_lost_ties(tree, kept)
        if STRUCTURE_NAME not in kept:
            return tensors
        edited = structure.encode_structure(structure.with_tensors(tree, kept))
    if any(old != new for old, new in kept.items()):
        warnings.warn(
            "load_state still gives the keys that were saved; for a flat dict by the new names, "
            f"drop {STRUCTURE_NAME}",
            stacklevel=4,
        )
    return Merged(tensors, as_tensor_set({STRUCTURE_NAME: edited}))


def _warn_of_lost_ties(tree: Any, kept: Mapping[str, str]) -> None:
    """A tied array is stored under its first name alone, so nobody chose to lose the others."""
    seen, lost = set(), []
    for path, name in structure.tensors_by_path(tree):
        if name in seen and not (name in kept and STRUCTURE_NAME in kept):
            lost.append(f"{name_of(path)} (stored as {name})")
        seen.add(name)
    if lost:
        warnings.warn(f"this leaves out the tied {name_list(lost)}", stacklevel=5)
