"""Writes a tool's result in any format that has a writer: whole or not at all."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorvfs.checkpoint import prefixes
from tensorvfs.checkpoint.engine.source import Source
from tensorvfs.checkpoint.finding import ends_in_slash
from tensorvfs.checkpoint.formats.safetensors import DEFAULT_METADATA
from tensorvfs.checkpoint.model.names import OBJECT_GRAPH_KEY
from tensorvfs.checkpoint.tasks import Runner
from tensorvfs.checkpoint.tensor_sets import Renamed, TensorSet
from tensorvfs.checkpoint.tools.model_folders import ModelFiles, main_float_type, weights_name
from tensorvfs.checkpoint.tools.results import repr_without_secrets
from tensorvfs.checkpoint.writing import saving
from tensorvfs.checkpoint.writing.targets import Target, require_fitting_suffix, require_opens_as
from tensorvfs.errors import AlreadyExistsError, InvalidArgumentError
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api.paths import PathLike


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
    """A checked target. Making one fails early, before any tensor is read."""

    def __init__(
        self,
        target: PathLike,
        source: Source,
        format: str | None,
        overwrite: bool,
        max_shard_size: int | str | None,
        num_shards: int | None,
    ) -> None:
        is_folder = ends_in_slash(target) and format in (None, "safetensors")
        self._source, self._overwrite, self._is_folder = source, overwrite, is_folder
        try:
            self._target = Target(
                Location.of(target).child(weights_name(source)) if is_folder else target,
                format,
                overwrite=overwrite,
                max_shard_size=max_shard_size,
                num_shards=num_shards,
            )
        except AlreadyExistsError as error:
            error.message = "it exists; replacing it needs --overwrite (overwrite=True)"
            raise
        self.location, self._writer = self._target.location, self._target.writer
        if is_folder:
            require_opens_as(self._target.commit, [self.location.name])
        if format is None and not self._target.commit.exists:
            require_fitting_suffix(self.location, self._target.format)
        self.format = self._target.format.name
        self.result = Rewrite(self.location.uri, self.format)
        self._metadata: Mapping[str, str] = {}

    def keep_metadata(self, metadata: Mapping[str, str]) -> None:
        """Carry a safetensors file's free text over, or report that the format cannot."""
        if self._writer.keeps_metadata:
            self._metadata = metadata
        elif metadata and metadata != DEFAULT_METADATA:
            fields = prefixes.name_list(list(metadata))
            self.result.skipped["__metadata__"] = f"only safetensors has a place for it ({fields})"

    def validate(self, tensors: TensorSet, skip_unsupported: bool) -> TensorSet:
        """Give the tensors that the format can hold, refusing to lose others unless told to."""
        refused = saving.refusals(self._writer, tensors)
        lost = [f"{name!r} ({why})" for name, why in refused.items() if name != OBJECT_GRAPH_KEY]
        if lost and not skip_unsupported:
            has_floats = any(tensors.specs[name].dtype.is_floating for name in refused)
            advice = "Cast floats with --dtype, or leave" if has_floats else "Leave"
            raise InvalidArgumentError(
                f"it cannot hold {prefixes.name_list(lost)}; nothing was written. {advice} these "
                "out with --exclude or --skip-unsupported",
                uri=self.location.uri,
            )
        self.result.skipped |= refused
        kept = Renamed(tensors, {name: name for name in tensors.specs if name not in refused})
        for name, (dtype, _) in kept.specs.items():
            if (stored := self._writer.stored_type(dtype)) != dtype.name:
                self.result.retyped[name] = stored
        return kept

    def write(self, tensors: TensorSet, runner: Runner, dry_run: bool = False) -> Rewrite:
        self.result.tensors = len(tensors.specs)
        self.result.bytes_after = sum(map(tensors.nbytes, tensors.specs))
        target, writer = self._target, self._writer
        limit = None if target.num_shards else target.limit or writer.task_size
        count, may_cut = target.num_shards or 1, bool(target.limit)
        files = saving.share_out(writer, tensors, limit, count, may_cut=may_cut)
        extras = None
        if self._is_folder:
            dtype = main_float_type(tensors) if self.result.retyped else None
            extras = ModelFiles(self._source, self.location.parent, self._overwrite, dtype)
            self.result.carried = extras.names
        if not dry_run:
            saving.write(target.commit, writer, tensors, files, runner, self._metadata)
            if extras:
                extras.write()
        if not saving.is_one_file(target.commit, files):
            self.result.num_shards = len(target.commit.slots or files)
        return self.result
