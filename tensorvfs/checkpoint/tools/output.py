"""Writes a tool's result in any format that has a writer: whole or not at all."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorvfs.checkpoint.finding import ends_in_slash
from tensorvfs.checkpoint.formats.safetensors import DEFAULT_METADATA
from tensorvfs.checkpoint.formats.tensorflow.object_graph import ObjectGraph, with_keys
from tensorvfs.checkpoint.model.names import (
    DESCRIPTIONS,
    OBJECT_GRAPH_KEY,
    STRUCTURE_NAME,
    Patterns,
    matching,
)
from tensorvfs.checkpoint.prefixes import name_list
from tensorvfs.checkpoint.tasks import Runner
from tensorvfs.checkpoint.tensor_sets import Merged, TensorSet
from tensorvfs.checkpoint.tools.inputs import Input
from tensorvfs.checkpoint.tools.model_folders import (
    NEEDS_OVERWRITE,
    ModelFiles,
    left_behind,
    main_float_type,
    require_loadable,
    weights_name,
)
from tensorvfs.checkpoint.tools.renaming import graph_keys
from tensorvfs.checkpoint.tools.results import repr_without_secrets
from tensorvfs.checkpoint.writing import saving
from tensorvfs.checkpoint.writing.inputs import as_tensor_set
from tensorvfs.checkpoint.writing.targets import Target, require_fitting_suffix, require_opens_as
from tensorvfs.errors import AlreadyExistsError, InvalidArgumentError, UnimplementedError
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api.paths import PathLike

_NO_TENSOR = "only tensors are written, not numbers or text"


@dataclass
class Rewrite:
    """What ``convert``, ``edit`` or ``average`` wrote, or would write in a dry run."""

    uri: str
    format: str
    tensors: int = 0
    bytes_before: int = 0
    bytes_after: int = 0
    num_shards: int | None = None
    """None for a single file. Replacing a checkpoint may take more than were planned."""
    renamed: dict[str, str] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    """Left out as asked."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Left out because the target cannot hold them, each with the reason."""
    retyped: dict[str, str] = field(default_factory=dict)
    """The new type of each tensor that has one."""
    permuted: dict[str, list[int]] = field(default_factory=dict)
    """The order in which the axes were taken, by the new name."""
    carried: list[str] = field(default_factory=list)
    """The files, such as a config, that went into a model folder beside the weights."""

    __repr__ = repr_without_secrets


class Output:
    """A checked target for what is made of an input. Making one fails before any tensor is read."""

    def __init__(
        self,
        given: Input,
        target: PathLike,
        format: str | None,
        overwrite: bool,
        max_shard_size: int | str | None,
        num_shards: int | None,
    ) -> None:
        self._given, self._source, self._overwrite = given, given.handle.source, overwrite
        self._is_folder = ends_in_slash(target) and format in (None, "safetensors")
        path = Location.of(target).child(weights_name(self._source)) if self._is_folder else target
        try:
            self._target = place = Target(
                path,
                format,
                overwrite=overwrite,
                max_shard_size=max_shard_size,
                num_shards=num_shards,
            )
        except AlreadyExistsError as error:
            error.message = NEEDS_OVERWRITE
            raise
        if self._is_folder:
            require_opens_as(place.commit, [place.location.name])
        if format is None and not place.commit.exists:
            require_fitting_suffix(place.location, place.format)
        self._is_tensorflow = place.format.name == "tensorflow"
        self.result = Rewrite(place.location.uri, place.format.name)

    def fit(
        self,
        tensors: TensorSet,
        renamed: Mapping[str, str],
        include: Patterns,
        exclude: Patterns,
        skip_unsupported: bool,
    ) -> TensorSet:
        """Leave out what the format cannot hold, and bring the descriptions in line with the rest.

        The result notes all that is lost, though the patterns do not leave it out.
        """
        given, result, names = self._given, self.result, self._given.untied.specs
        if not names:
            raise InvalidArgumentError("it holds no tensors", uri=given.uri)
        result.dropped = [name for name in names if name not in renamed]
        result.bytes_before = sum(map(given.tensors.nbytes, given.tensors.specs))
        metadata = given.index.metadata
        if metadata and metadata != DEFAULT_METADATA and not self._target.writer.keeps_metadata:
            fields = name_list(list(metadata))
            result.skipped["__metadata__"] = f"only safetensors has a place for it ({fields})"
        tensors = self._storable(tensors, skip_unsupported)
        if not (
            tensors.specs.keys() - DESCRIPTIONS if names.keys() - DESCRIPTIONS else tensors.specs
        ):
            raise InvalidArgumentError("every tensor would be left out", uri=given.uri)
        if (graph := given.object_graph()) and OBJECT_GRAPH_KEY in tensors.specs:
            tensors = self._with_graph(graph, tensors, renamed)
        if given.state and STRUCTURE_NAME in tensors.specs:
            for_others = not self._is_tensorflow
            tensors = given.state.follow(tensors, renamed, result.permuted, with_copies=for_others)
        if self._is_tensorflow:
            require_loadable(self._target.location, tensors, given.tensors)
        result.skipped |= left_behind(self._source.location, self._target.location)
        result.skipped |= _plain_values_left_out(given, tensors, include, exclude)
        return tensors

    def write(self, tensors: TensorSet, runner: Runner, dry_run: bool) -> Rewrite:
        result, target, extras = self.result, self._target, None
        result.tensors = len(tensors.specs)
        result.bytes_after = sum(map(tensors.nbytes, tensors.specs))
        if self._is_folder:
            dtype = main_float_type(tensors) if result.retyped else None
            extras = ModelFiles(self._source, target.location.parent, self._overwrite, dtype)
            result.carried = extras.names
        metadata = self._given.index.metadata if target.writer.keeps_metadata else {}
        result.num_shards = saving.write(
            target, tensors, metadata, runner, file_size=target.writer.task_size, dry_run=dry_run
        )
        if extras and not dry_run:
            extras.write()
        return result

    def _storable(self, tensors: TensorSet, skip_unsupported: bool) -> TensorSet:
        writer = self._target.writer
        refused = saving.refusals(writer, tensors)
        lost = [f"{name!r} ({why})" for name, why in refused.items() if name != OBJECT_GRAPH_KEY]
        if lost and not skip_unsupported:
            has_floats = any(tensors.specs[name].dtype.is_floating for name in refused)
            advice = "Cast floats with --dtype, or leave" if has_floats else "Leave"
            raise InvalidArgumentError(
                f"it cannot hold {name_list(lost)}; nothing was written. {advice} these out with "
                "--exclude or --skip-unsupported",
                uri=self.result.uri,
            )
        self.result.skipped |= refused
        kept = tensors.only(name for name in tensors.specs if name not in refused)
        for name, (dtype, _) in kept.specs.items():
            if (stored := writer.stored_type(dtype)) != dtype.name:
                self.result.retyped[name] = stored
        return kept

    def _with_graph(
        self, graph: ObjectGraph, tensors: TensorSet, renamed: Mapping[str, str]
    ) -> TensorSet:
        kept = {old: new for old, new in renamed.items() if new in tensors.specs}
        try:
            changes = graph_keys(graph, self._given.untied.specs, kept)
        except InvalidArgumentError:
            if self._is_tensorflow:
                raise
            self.result.skipped[OBJECT_GRAPH_KEY] = "it cannot follow the new names"
            return tensors.only(name for name in tensors.specs if name != OBJECT_GRAPH_KEY)
        edited = {OBJECT_GRAPH_KEY: with_keys(graph, changes)} if changes else {}
        return Merged(tensors, as_tensor_set(edited))


def _plain_values_left_out(
    given: Input, written: TensorSet, include: Patterns, exclude: Patterns
) -> dict[str, str]:
    try:
        holder = given.state if given.state and STRUCTURE_NAME not in written.specs else given
        names = list(holder.plain_values() or ())
    except UnimplementedError:
        return {"all that is no tensor": _NO_TENSOR}
    wanted = matching(names, include, required=False) if include else set(names)
    wanted -= matching(names, exclude, required=False)
    names.sort(key=lambda name: name.count("/"))  # A message shows only the first few.
    return {name: _NO_TENSOR for name in names if name in wanted}
