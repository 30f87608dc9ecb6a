"""Copies a whole checkpoint, which appears at its target in one step."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from tensorvfs.checkpoint import prefixes
from tensorvfs.checkpoint.engine.chunk_reader import read_chunks
from tensorvfs.checkpoint.engine.handle import SourceHandle, open_source
from tensorvfs.checkpoint.engine.source import Source
from tensorvfs.checkpoint.engine.validating import as_bytes_if_foreign, validate
from tensorvfs.checkpoint.finding import find_checkpoint
from tensorvfs.checkpoint.formats.registry import V1, V2, is_claimed
from tensorvfs.checkpoint.formats.shard_names import LISTING_SUFFIX, SAFETENSORS_SUFFIX
from tensorvfs.checkpoint.formats.tensorflow import file_names, v1
from tensorvfs.checkpoint.model.chunks import Chunk
from tensorvfs.checkpoint.model.faults import MissingShardError
from tensorvfs.checkpoint.tasks import Advance, Progress, Runner
from tensorvfs.checkpoint.tensor_sets import StoredTensors
from tensorvfs.checkpoint.tools.saved_models import left_behind, require_loadable
from tensorvfs.checkpoint.writing.claim import Claim
from tensorvfs.checkpoint.writing.copied_files import copy_over, copy_shard
from tensorvfs.checkpoint.writing.output_formats import require_storable
from tensorvfs.checkpoint.writing.safetensors_set import save_safetensors, share_out
from tensorvfs.checkpoint.writing.saving import save
from tensorvfs.checkpoint.writing.targets import make_folder, require_replaceable, target_prefix
from tensorvfs.errors import (
    AlreadyExistsError,
    FailedPreconditionError,
    NotFoundError,
    UnimplementedError,
)
from tensorvfs.files.copying import is_native
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api.paths import PathLike
from tensorvfs.filesystem_api.versions import is_same_version

Result = TypeVar("Result")

_MOST_ABSENT_SHARDS = 256


@dataclass
class _CopyFile(Generic[Result]):
    """Copies the version of a file that the source has seen, or raises ``AbortedError``."""

    source: Source
    name: str
    copy: Callable[[Location, Advance], Result]

    @property
    def size(self) -> int:
        return self.source.files.statistics(self.name).length

    def run(self, advance: Advance) -> Result:
        self._require_unchanged()
        try:
            result = self.copy(self.source.files.locate(self.name), advance)
        except NotFoundError:
            self._require_unchanged()
            raise
        self._require_unchanged()
        return result

    def _require_unchanged(self) -> None:
        now = prefixes.look(self.source.files.locate(self.name))
        if not (now and is_same_version(self.source.files.statistics(self.name), now)):
            raise self.source.replaced()


def copy_checkpoint(
    source: PathLike, target: PathLike, *, overwrite: bool = True, progress: Progress | None = None
) -> str:
    """Copy a checkpoint between any schemes, to a new name or into a folder. Gives its new URI.

    To a fresh name the files are copied as they are. Over an old checkpoint the tensors are
    checked on the way, so that a damaged source cannot replace it. ``AbortedError`` if a writer
    replaces the source meanwhile.
    """
    handle = SourceHandle.of(open_source(find_checkpoint(source)))
    try:
        origin, runner = handle.source, Runner(progress=progress)
        sharded = v1.parse_pattern(origin.name) if origin.format is V1 else None
        name = sharded[0] if sharded else origin.name
        prefix, original = _target(target, name), origin.files.folder.child(name)
        if prefix.name != name and not prefix.name.lower().endswith(origin.format.suffixes):
            prefixes.require_plain_name(prefix)
        if prefix == original:
            raise FailedPreconditionError("the source and the target are the same", uri=prefix.uri)
        chunks = validate(origin, _known_chunks(origin))
        require_loadable(prefix, StoredTensors(handle), StoredTensors(handle))
        for file, remark in left_behind(original, prefix).items():
            warnings.warn(f"left out {file}: {remark}", stacklevel=2)
        if _needs_new_names(origin, prefix):
            prefix = _save_as_safetensors(handle, _model_at(prefix), runner, overwrite)
        elif origin.format is not V2:
            _copy_plainly(origin, chunks, prefix, runner, overwrite)
        elif not (_has_every_shard(origin) and _copy_v2_files(origin, prefix, runner)):
            count = len(origin.data_files)
            save(prefix, StoredTensors(handle), runner, least_shards=count, overwrite=overwrite)
        graph = original.plus(file_names.META_SUFFIX)
        if origin.format in (V1, V2) and prefixes.look(graph):
            try:
                copy_over(prefix.plus(file_names.META_SUFFIX), graph)
            except NotFoundError:
                origin.confirm()
                raise
    finally:
        handle.close()
    return prefix.uri


def _known_chunks(source: Source) -> list[Chunk]:
    """A tensor whose form cannot be read is copied with its file, unchecked."""
    chunks: list[Chunk] = []
    for name in source.index.specs:
        with suppress(UnimplementedError):
            chunks += map(as_bytes_if_foreign, source.chunks(name))
    return chunks


def _target(target: PathLike, name: str) -> Location:
    location = Location.of(target)
    is_folder = os.fsdecode(target).endswith(("/", os.sep))
    if is_folder or ((statistics := prefixes.look(location)) and statistics.is_directory):
        # The empty prefix can be read but not written, and is refused as a folder's name is.
        return target_prefix(location.child(name) if name else location.child("").uri)
    return target_prefix(location)


def _has_every_shard(source: Source) -> bool:
    """A shard that holds no tensor may be absent, but a copy will not make up thousands."""
    names, absent = source.data_files, 0
    for start in range(0, len(names), _MOST_ABSENT_SHARDS):
        absent += list(source.lengths(names[start : start + _MOST_ABSENT_SHARDS]).values()).count(
            None
        )
        if absent > _MOST_ABSENT_SHARDS:
            raise MissingShardError(
                f"its index declares {len(names):,} shards, and more than {_MOST_ABSENT_SHARDS} of "
                "them are missing; 'tvfs ckpt convert' writes just its tensors",
                operation="copy",
                uri=source.location.uri,
            )
    return not absent


def _copy_v2_files(source: Source, prefix: Location, runner: Runner) -> bool:
    """Give False, having changed nothing, unless the prefix and the same shard names are free."""
    names = source.data_files
    try:
        claim = Claim(
            prefix, len(names), overwrite=False, reserve=is_native(source.location, prefix)
        )
    except AlreadyExistsError:
        return False
    try:
        if claim.count != len(names):
            return False
        records = runner.run(
            [_CopyFile(source, name, partial(copy_shard, claim, n)) for n, name in enumerate(names)]
        )
        source.confirm()
        claim.publish(source.index.listing or b"", records)
    finally:
        claim.abort()
    return True


def _model_at(prefix: Location) -> Location:
    """Give the name that stands for a model in one file and for one in shards."""
    return prefix.parent.child(prefix.name.removesuffix(LISTING_SUFFIX))


def _layouts_at(prefix: Location) -> list[Location]:
    """Give the whole file and the index of shards, of which readers prefer the first."""
    model = _model_at(prefix)
    names = (model, model.plus(LISTING_SUFFIX)) if is_claimed(model.name) else ()
    return list(filter(prefixes.look, names))


def _needs_new_names(source: Source, prefix: Location) -> bool:
    """Tell whether sharded safetensors are renamed, replace a model, or are replaced."""
    model = _model_at(prefix)
    if source.format.name != "safetensors" or not model.name.endswith(SAFETENSORS_SUFFIX):
        return False
    old = _layouts_at(prefix)
    if source.index.listing is None:
        return any(each != prefix for each in old)
    return bool(old) or prefix.name != source.name


def _save_as_safetensors(
    handle: SourceHandle, model: Location, runner: Runner, overwrite: bool
) -> Location:
    tensors, source = StoredTensors(handle), handle.source
    require_storable("safetensors", tensors)
    groups = share_out(tensors, None, len(source.data_files))
    metadata = source.index.metadata
    save_safetensors(model, tensors, groups, runner, metadata=metadata, overwrite=overwrite)
    return model.plus(LISTING_SUFFIX) if groups[1:] else model


def _copy_plainly(
    source: Source, chunks: list[Chunk], prefix: Location, runner: Runner, overwrite: bool
) -> None:
    """Copy a format that has no commit point, and so can replace only one file by one file."""
    targets = dict(zip(source.index.files, _target_files(source, prefix), strict=True))
    is_one_file = list(targets.values()) == [prefix]
    old = prefixes.find_at_prefix(prefix)
    is_taken = bool(old or any(each != prefix for each in _layouts_at(prefix))) or (
        not is_one_file and any(map(prefixes.look, targets.values()))
    )
    if old:
        old.close()
    if is_taken:
        if not overwrite:
            raise AlreadyExistsError("a checkpoint is there already", uri=prefix.uri)
        if not (is_one_file and old and old.format is not V2 and old.location == prefix):
            raise FailedPreconditionError(
                f"{'V1' if source.format is V1 else 'these'} files cannot replace the checkpoint "
                "there in one step; copy to a fresh prefix, or convert to V2",
                uri=prefix.uri,
            )
        require_replaceable(prefix)
        # A damaged source must not replace a sound checkpoint.
        read_chunks(source, chunks, {}, discard=True)
    make_folder(prefix.parent)
    tasks = [
        _CopyFile(source, name, partial(copy_over, target)) for name, target in targets.items()
    ]
    try:
        runner.run(tasks[: len(source.data_files)])
        for task in tasks[len(source.data_files) :]:
            task.run(lambda count: None)
    except BaseException:
        if not is_taken:
            prefix.filesystem.delete_files([each.path for each in targets.values()])
        raise


def _target_files(source: Source, prefix: Location) -> list[Location]:
    names = source.index.files
    if list(names) == [source.name]:
        return [prefix]
    if source.format is V1:
        return list(map(prefix.parent.child, file_names.v1_shard_names(prefix.name, len(names))))
    if prefix.name != source.name:
        message = "this checkpoint's files name each other; copy it into a folder"
        raise FailedPreconditionError(message, uri=prefix.uri)
    return list(map(prefix.parent.child, names))
