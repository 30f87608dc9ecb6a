"""``convert`` and ``edit``: the same tensors in another format, type, name or layout."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from tensorvfs.base.secrets import hide_secrets
from tensorvfs.checkpoint.model.names import (
    Patterns,
    as_list,
    excluded,
    is_counter,
)
from tensorvfs.checkpoint.tasks import Progress, Runner
from tensorvfs.checkpoint.tools.casting import Cast, float_type, quantized_tensors
from tensorvfs.checkpoint.tools.inputs import Readable, open_input, warn_of_unmatched
from tensorvfs.checkpoint.tools.mapping_file import NameMapping
from tensorvfs.checkpoint.tools.optimizer_state import optimizer_state
from tensorvfs.checkpoint.tools.output import Output, Rewrite
from tensorvfs.checkpoint.tools.renaming import new_names, renamed_set, resolve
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
    output = Output(given, target, format, overwrite, max_shard_size, num_shards)
    names, graph = given.untied.specs, given.object_graph()

    warn_of_unmatched([given], exclude)
    dropped = excluded(names, drop, given.variable_names, required=True)
    if strip_optimizer:
        if not (state := optimizer_state(names, graph, given.index.optimizer_state())):
            warnings.warn(f"found no optimizer state in {hide_secrets(given.uri)}", stacklevel=2)
        dropped |= state
    kept = [name for name in given.to_copy(include, exclude) if name not in dropped]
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
    unwanted = [*exclude, *drop, *(["param_groups", "*/param_groups"] if strip_optimizer else [])]
    tensors = output.fit(tensors, renamed, include, unwanted, skip_unsupported)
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
