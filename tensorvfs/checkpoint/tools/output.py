"""Writes a tool's result as V2, safetensors or npz: whole or not at all."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorvfs.checkpoint import prefixes
from tensorvfs.checkpoint.formats.shard_names import LISTING_SUFFIX
from tensorvfs.checkpoint.formats.tensorflow.file_names import INDEX_SUFFIX, MAX_SHARDS
from tensorvfs.checkpoint.model.names import OBJECT_GRAPH_KEY
from tensorvfs.checkpoint.tasks import Runner
from tensorvfs.checkpoint.tensor_sets import Renamed, TensorSet
from tensorvfs.checkpoint.tools.results import repr_without_secrets
from tensorvfs.checkpoint.writing import npz_file
from tensorvfs.checkpoint.writing.layout import lay_out, shard_size_limit
from tensorvfs.checkpoint.writing.output_formats import choose_format, refusal
from tensorvfs.checkpoint.writing.safetensors_file import DEFAULT_METADATA
from tensorvfs.checkpoint.writing.safetensors_set import save_safetensors, share_out
from tensorvfs.checkpoint.writing.saving import save
from tensorvfs.checkpoint.writing.single_files import save_file
from tensorvfs.checkpoint.writing.targets import require_replaceable, target_prefix
from tensorvfs.errors import AlreadyExistsError, InvalidArgumentError
from tensorvfs.filesystem_api.paths import PathLike

_TASK_SHARD_BYTES = 1 << 30
"""Unless told otherwise, so that a large output is several tasks."""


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

    __repr__ = repr_without_secrets


class Output:
    """A checked target. Making one fails early, before any input is read."""

    def __init__(
        self,
        target: PathLike,
        format: str | None,
        overwrite: bool,
        max_shard_size: int | str | None,
        num_shards: int | None,
    ) -> None:
        self.location = target_prefix(target)
        self._overwrite, self._num_shards = overwrite, num_shards
        self._limit = shard_size_limit(max_shard_size)
        self.format = choose_format(self.location, format, bool(self._limit or num_shards))
        is_new_v2 = self.format == "v2" and not prefixes.look(self.location.plus(INDEX_SUFFIX))
        if format is None and is_new_v2:
            prefixes.require_plain_name(self.location)
        if num_shards is not None and (self._limit or num_shards < 1):
            raise InvalidArgumentError("give a positive num_shards or max_shard_size, not both")
        if num_shards is not None and num_shards > MAX_SHARDS:
            raise InvalidArgumentError(f"there are at most {MAX_SHARDS:,} shards, not {num_shards}")
        if self._exists():
            if not overwrite:
                message = "it exists; replacing it needs --overwrite (overwrite=True)"
                raise AlreadyExistsError(message, uri=self.location.uri)
            require_replaceable(self.location)
        self.result = Rewrite(self.location.uri, self.format)
        self._metadata: Mapping[str, str] = {}

    def keep_metadata(self, metadata: Mapping[str, str]) -> None:
        """Carry a safetensors file's free text over, or report that the format cannot."""
        if self.format == "safetensors":
            self._metadata = metadata
        elif metadata and metadata != DEFAULT_METADATA:
            fields = prefixes.name_list(list(metadata))
            self.result.skipped["__metadata__"] = f"only safetensors has a place for it ({fields})"

    def validate(self, tensors: TensorSet, skip_unsupported: bool) -> TensorSet:
        """Give the tensors that the format can hold, refusing to lose others unless told to."""
        refused = {
            name: why for name in tensors.specs if (why := refusal(self.format, tensors, name))
        }
        if self.format == "npz" and OBJECT_GRAPH_KEY in tensors.specs:
            refused[OBJECT_GRAPH_KEY] = "npz has no place for an object graph"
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
            if dtype.is_quantized and self.format != "v2":
                self.result.retyped[name] = dtype.name.removeprefix("q")
        return kept

    def write(self, tensors: TensorSet, runner: Runner, dry_run: bool = False) -> Rewrite:
        self.result.tensors = len(tensors.specs)
        self.result.bytes_after = sum(map(tensors.nbytes, tensors.specs))
        if self.format == "v2":
            self.result.num_shards = self._write_v2(tensors, runner, dry_run)
        elif self.format == "safetensors":
            self.result.num_shards = self._write_safetensors(tensors, runner, dry_run)
        elif not dry_run:
            save_file(self.location, npz_file.write, tensors, runner, self._overwrite)
        return self.result

    def _write_safetensors(self, tensors: TensorSet, runner: Runner, dry_run: bool) -> int | None:
        groups = share_out(tensors, self._limit, self._num_shards or 1)
        if not dry_run:
            metadata, overwrite = self._metadata, self._overwrite
            save_safetensors(
                self.location, tensors, groups, runner, metadata=metadata, overwrite=overwrite
            )
        return len(groups) if groups[1:] else None

    def _write_v2(self, tensors: TensorSet, runner: Runner, dry_run: bool) -> int:
        limit = None if self._num_shards else self._limit or _TASK_SHARD_BYTES
        may_cut, least = bool(self._limit), self._num_shards or 1
        if dry_run:
            return max(len(lay_out(tensors, limit, may_cut=may_cut)), least)
        return save(
            self.location,
            tensors,
            runner,
            limit=limit,
            may_cut=may_cut,
            least_shards=least,
            overwrite=self._overwrite,
        )

    def _exists(self) -> bool:
        if self.format == "v2" and (found := prefixes.find_at_prefix(self.location)):
            found.close()
            return True
        statistics = prefixes.look(self.location)
        if statistics and statistics.is_directory:
            # A prefix would land beside the folder, and from then on be opened in its place.
            example = self.location.child(
                "model" if self.format == "v2" else f"model.{self.format}"
            )
            raise InvalidArgumentError(
                f"this is a folder; name the output, such as {example}", uri=self.location.uri
            )
        if self.format == "safetensors" and prefixes.look(self.location.plus(LISTING_SUFFIX)):
            return True
        return self.format != "v2" and statistics is not None
