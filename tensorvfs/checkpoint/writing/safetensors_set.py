"""Saves safetensors as one file, or as shards and an index, and replaces either in one step.

1. Write the shards, under names that no earlier save has used.
2. Replace the index, if it is still the one noted at the start. This is the commit.
3. Delete the shards that the old index named.

Readers prefer one whole file to an index beside it. So where shards replace such a file, deleting
it is the commit; and where it replaces them, writing it is.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint import prefixes
from tensorvfs.checkpoint.formats import shard_names
from tensorvfs.checkpoint.formats.shards import MAX_LISTING_BYTES, Listing
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.checkpoint.model.names import OBJECT_GRAPH_KEY
from tensorvfs.checkpoint.tasks import Advance, Runner
from tensorvfs.checkpoint.tensor_sets import Renamed, TensorSet
from tensorvfs.checkpoint.writing import layout, safetensors_file
from tensorvfs.checkpoint.writing.single_files import Write, WriteFile, look_at_target, save_file
from tensorvfs.checkpoint.writing.targets import CONFLICTS, create_target, make_folder
from tensorvfs.errors import AbortedError, NotFoundError, OpError
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics
from tensorvfs.filesystem_api.versions import is_same_version


def share_out(tensors: TensorSet, limit: int | None, least_shards: int = 1) -> list[list[str]]:
    """Give the tensors of each file. None is cut, and no file is empty."""
    numeric = Renamed(tensors, {n: n for n, spec in tensors.specs.items() if spec.dtype.size})
    shards = layout.spread(layout.lay_out(numeric, limit, may_cut=False), least_shards)
    groups = [[portion.name for portion in shard] for shard in shards if shard] or [[]]
    if len(numeric.specs) < len(tensors.specs):
        groups[0].append(OBJECT_GRAPH_KEY)
    return groups


def save_safetensors(
    target: Location,
    tensors: TensorSet,
    groups: Sequence[list[str]],
    runner: Runner,
    *,
    metadata: Mapping[str, str],
    overwrite: bool,
    may_change: bool = False,
) -> None:
    """Write what ``share_out`` has planned: with one group, just the target.

    ``may_change`` says that the tensors are the caller's own arrays.
    """
    write = partial(safetensors_file.write, metadata=metadata, may_change=may_change)
    index = target.plus(shard_names.LISTING_SUFFIX)
    old_index = look_at_target(index, overwrite)
    old_shards = listed_shards(index) if old_index else None
    if len(groups) == 1:
        save_file(target, write, tensors, runner, overwrite)
        if not _delete_if_unchanged(index, old_index):
            return
    else:
        old_file = look_at_target(target, overwrite)
        make_folder(target.parent)
        # A task on a cluster may run twice, and so cannot claim a name by creating it.
        is_first = not (old_file or old_index) and runner.executor is None
        _NewShards(target, len(groups), is_first).save(write, tensors, groups, runner, old_index)
        _delete_if_unchanged(target, old_file)
    _delete(target.parent, [n for n in old_shards or () if shard_names.listing_of(n) == index.name])


def listed_shards(index: Location) -> list[str] | None:
    """Give the shards that a model's index names; None if that is missing or damaged."""
    try:
        return Listing.parse(index.read_bytes(MAX_LISTING_BYTES)).shards
    except (NotFoundError, Malformed):
        return None


class _NewShards:
    """The first save takes the customary names. Any other adds a random tag to them."""

    def __init__(self, target: Location, count: int, is_first: bool) -> None:
        self._target, self._folder = target, target.parent
        self._listing = target.plus(shard_names.LISTING_SUFFIX)
        self._names = shard_names.safetensors_names(target.name, count)
        self._is_customary = (
            is_first and target.filesystem.guarantees.conditional_writes and not any(self._look())
        )
        if not self._is_customary:
            self._names = shard_names.safetensors_names(target.name, count, shard_names.new_tag())

    def save(
        self,
        write: Write,
        tensors: TensorSet,
        groups: Sequence[list[str]],
        runner: Runner,
        old_index: FileStatistics | None,
    ) -> None:
        ours = [] if self._is_customary else list(self._names)
        tasks = [
            _WriteShard(write, _part(tensors, group), shard, self._is_customary, ours)
            for shard, group in zip(map(self._folder.child, self._names), groups, strict=True)
        ]
        may_be_committed = False
        try:
            written = runner.run(tasks)
            for name, then, now in zip(self._names, written, self._look(), strict=True):
                if now is None or now.length != then.length:
                    message = "this shard was deleted, or its writer does not share the storage"
                    raise self._aborted(message, self._folder.child(name))
            with create_target(
                self._listing,
                if_absent=old_index is None,
                if_version=old_index.version if old_index else None,
            ) as file:
                file.append(self._index(tensors, groups))
                file.sync()
                may_be_committed = True
        except BaseException as error:
            is_conflict = isinstance(error, CONFLICTS)
            # A commit can take effect and still fail, or be repeated and collide with itself.
            if may_be_committed and is_conflict and listed_shards(self._listing) == self._names:
                return
            if is_conflict or not may_be_committed:
                _delete(self._folder, ours)
            if is_conflict and (may_be_committed or isinstance(error, FileExistsError)):
                raise self._aborted("another save got there first", self._target) from error
            raise

    def _index(self, tensors: TensorSet, groups: Sequence[list[str]]) -> bytes:
        homes = {
            name: shard
            for shard, group in zip(self._names, groups, strict=True)
            for name in group
            if tensors.specs[name].dtype.size
        }
        total = sum(safetensors_file.stored_size(tensors.specs[name]) for name in homes)
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        return json.dumps(index, indent=2).encode() + b"\n"

    def _look(self) -> list[FileStatistics | None]:
        shards = list(map(self._folder.child, self._names))
        return map_all(prefixes.look, shards, self._folder.filesystem.read_hints.parallelism)

    @staticmethod
    def _aborted(message: str, location: Location) -> AbortedError:
        return AbortedError(message, operation="save_checkpoint", uri=location.uri)


@dataclass
class _WriteShard(WriteFile):
    ours: list[str]
    """Gains a name that another save could have taken, once this one has it."""

    def run(self, advance: Advance) -> FileStatistics:
        written = super().run(advance)
        if self.if_absent:
            self.ours.append(self.location.name)
        return written


def _part(tensors: TensorSet, names: list[str]) -> TensorSet:
    return Renamed(tensors.subset(names), {name: name for name in names})


def _delete_if_unchanged(file: Location, then: FileStatistics | None) -> bool:
    """Spare a file that another save has written since this one began."""
    if not (then and (now := prefixes.look(file)) and is_same_version(then, now)):
        return False
    with suppress(NotFoundError):
        file.filesystem.delete_file(file.path)
    return True


def _delete(folder: Location, names: Sequence[str]) -> None:
    with suppress(OpError):  # What stays is in no index, and gc collects it.
        folder.filesystem.delete_files([folder.child(name).path for name in names])
