"""Copies a whole checkpoint, which appears at its target in one step."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from tensorvfs.checkpoint import prefixes
from tensorvfs.checkpoint.commit.originals import Original
from tensorvfs.checkpoint.commit.protocol import Commit
from tensorvfs.checkpoint.commit.slots import Slot
from tensorvfs.checkpoint.engine.handle import SourceHandle, open_source
from tensorvfs.checkpoint.engine.source import Source
from tensorvfs.checkpoint.finding import ends_in_slash, find_checkpoint
from tensorvfs.checkpoint.formats.layout import Layout, can_rename
from tensorvfs.checkpoint.formats.registry import V1, V2
from tensorvfs.checkpoint.formats.tensorflow import v1
from tensorvfs.checkpoint.formats.tensorflow.layout import META_SUFFIX, v1_shard_names
from tensorvfs.checkpoint.model.faults import MissingShardError
from tensorvfs.checkpoint.survey import Survey
from tensorvfs.checkpoint.tasks import Advance, Progress, Runner
from tensorvfs.checkpoint.tensor_sets import StoredTensors
from tensorvfs.checkpoint.tools.model_folders import ModelFiles
from tensorvfs.checkpoint.tools.saved_models import left_behind, require_loadable
from tensorvfs.checkpoint.writing import targets
from tensorvfs.errors import AlreadyExistsError, FailedPreconditionError, NotFoundError
from tensorvfs.files.copying import CopyOptions, copy_file, is_on_server
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api.atomic import is_link
from tensorvfs.filesystem_api.paths import PathLike
from tensorvfs.filesystem_api.permissions import no_wider_than

_MOST_ABSENT_SHARDS = 256
_POLL_SECONDS = 0.05


def copy_checkpoint(
    source: PathLike, target: PathLike, *, overwrite: bool = True, progress: Progress | None = None
) -> str:
    """Copy a checkpoint between any schemes, to a new name or into a folder. Returns its new URI.

    The files are copied as they are, and verified on the way. Into a folder, a Hugging Face model
    takes its config and tokenizer along. Only a copy to a fresh name within
    one store stays on the server, unverified. ``AbortedError`` if a writer replaces the source.
    """
    handle = SourceHandle.of(open_source(find_checkpoint(source)))
    try:
        origin = handle.source
        is_tree = origin.format.commit_marks and not origin.format.suffixes
        if is_tree or any("/" in file for file in origin.index.files):
            message = "its files are a tree of folders; copy it with 'tvfs cp -r' or 'tvfs sync'"
            raise FailedPreconditionError(message, uri=origin.location.uri)
        layout = origin.format.layout if origin.index.listing is not None else None
        name = _name_of(origin, layout)
        place, is_into_folder = _target(target, name, origin, layout)
        if place == (own_place := origin.files.folder.child(name)):
            raise FailedPreconditionError("the source and the target are the same", uri=place.uri)
        if place.name != name:
            targets.require_fitting_suffix(place, origin.format)
        require_loadable(place, StoredTensors(handle), StoredTensors(handle))
        for file, remark in left_behind(own_place, place).items():
            warnings.warn(f"left out {file}: {remark}", stacklevel=2)
        extras = ModelFiles(origin, place.parent, overwrite) if is_into_folder else None
        copy = _Copy(origin, name, place, Runner(progress=progress), overwrite, is_into_folder)
        copied = copy.with_manifest(layout) if layout else copy.without_manifest()
        if extras:
            extras.write()
        if origin.format in (V1, V2):
            _copy_companion(origin, own_place.plus(META_SUFFIX), place.plus(META_SUFFIX))
        return (copied.parent if origin.format.is_folder else copied).uri
    finally:
        handle.close()


def _name_of(source: Source, layout: Layout | None) -> str:
    if layout:
        return layout.checkpoint_name(source.index.files[-1])
    sharded = v1.parse_pattern(source.name) if source.format is V1 else None
    return sharded[0] if sharded else source.name or source.index.files[-1]


def _target(
    target: PathLike, name: str, source: Source, layout: Layout | None
) -> tuple[Location, bool]:
    location = Location.of(target)
    is_folder = source.format.is_folder or ends_in_slash(target)
    if is_folder or ((statistics := prefixes.look(location)) and statistics.is_directory):
        # The empty prefix can be read but not written, and is refused as a folder's name is.
        place = location.child(name) if name else location.child("").uri
        return targets.target_location(place), True
    if layout and layout.is_manifest(source.name) and layout.is_manifest(location.name):
        location = location.parent.child(layout.checkpoint_name(location.name))
    return targets.target_location(location), False


def _copy_companion(source: Source, file: Location, copy: Location) -> None:
    if listed := prefixes.look(file):
        options = CopyOptions(durable=True, replace_link=is_link(copy.filesystem, copy.path))
        try:
            copy_file(file, copy, options, listed)
        except NotFoundError:
            source.confirm()
            raise


class _Copy:
    def __init__(
        self,
        source: Source,
        name: str,
        place: Location,
        runner: Runner,
        overwrite: bool,
        is_into_folder: bool,
    ) -> None:
        self._source, self._name, self._place = source, name, place
        self._runner, self._overwrite, self._is_into_folder = runner, overwrite, is_into_folder
        present = {name: source.files.statistics(name) for name in _present_files(source)}
        self._original = Original(source.files.folder, present, source)

    def with_manifest(self, layout: Layout) -> Location:
        source, is_renamed = self._source, self._place.name != self._name
        names: Sequence[str] | None = source.data_files
        if is_renamed:
            targets.require_shardable(source.format, self._place)
            names = layout.names(self._place.name, len(source.data_files))
        if names is None or (is_renamed and not can_rename(layout)):
            raise self._cannot_rename()
        commit = targets.begin(self._place, source.format, layout, overwrite=self._overwrite)
        if commit.exists and source.format.is_folder:
            message = "its checkpoint cannot be replaced in one step; use a new folder, or sync"
            raise FailedPreconditionError(message, uri=commit.folder.uri)
        if not (commit.old or is_renamed):
            commit.register.location = commit.folder.child(source.index.files[-1])
        self._prepare(commit, [*names, commit.manifest.name])
        try:
            slots = commit.choose_slots(names)
            self._fill(slots, source.data_files)
            for name in layout.companions(self._name) if source.format.is_folder else ():
                _copy_companion(source, source.files.locate(name), commit.folder.child(name))
            source.confirm()
            manifest, new = source.index.listing or b"", [slot.location.name for slot in slots]
            if new != list(source.data_files):
                manifest = layout.renamed(manifest, source.data_files, new)
        except BaseException:
            commit.abort()
            raise
        with no_wider_than(source.indexed.get(source.index.files[-1])):
            commit.publish(manifest)
        return commit.manifest if source.name == source.index.files[-1] else self._place

    def without_manifest(self) -> Location:
        """Files that have no manifest can replace others in one step only if they are one."""
        source, place = self._source, self._place
        files, layout = source.index.files, source.format.layout
        if list(files) == [source.name]:
            names = [place.name]
            layout = layout if layout and layout.has_single_file else None
            commit = targets.begin(place, source.format, layout, overwrite=self._overwrite)
        else:
            if source.format is not V1 and place.name != self._name:
                raise self._cannot_rename()
            names = v1_shard_names(place.name, len(files)) if source.format is V1 else list(files)
            commit = Commit(place.parent, names[-1], None, Survey(place.parent, place.name))
            self._require_fresh(commit, names)
        self._prepare(commit, names)
        try:
            self._fill(commit.claim(names[:-1]) if names[1:] else [], files[:-1])
        except BaseException:
            commit.abort()
            raise
        commit.publish_file(lambda slot: self._fill([slot], files[-1:]))
        return place

    def _prepare(self, commit: Commit, names: list[str]) -> None:
        if self._is_into_folder:
            targets.require_opens_as(commit, names)
        is_displacing = commit.exists or commit.survey.files.keys() - {commit.manifest.name}
        if is_displacing and is_on_server(self._source.files.folder, commit.folder):
            self._original.verify()  # A damaged source must not replace a sound checkpoint.

    def _fill(self, slots: Sequence[Slot], names: Sequence[str]) -> None:
        first = threading.Event()
        tasks = [
            _FillSlot(self._original, slot, names[n] if n < len(names) else "", first, not n)
            for n, slot in enumerate(slots)
        ]
        if tasks:
            self._runner.run(tasks)

    def _require_fresh(self, commit: Commit, names: list[str]) -> None:
        if old := prefixes.find_at_prefix(self._place):
            old.close()
        if old or commit.survey.among(names):
            if not self._overwrite:
                raise AlreadyExistsError("a checkpoint is there already", uri=self._place.uri)
            raise FailedPreconditionError(
                "these files have no index, so they cannot replace the checkpoint there in one "
                "step; copy to a fresh name, or convert them",
                uri=self._place.uri,
            )

    def _cannot_rename(self) -> FailedPreconditionError:
        message = "this checkpoint's files name each other; copy it into a folder"
        return FailedPreconditionError(message, uri=self._place.uri)


@dataclass
class _FillSlot:
    original: Original
    slot: Slot
    name: str
    """If the source has no such file, the slot stays empty."""
    first: threading.Event
    is_first: bool

    @property
    def size(self) -> int:
        version = self.original.versions.get(self.name)
        return version.length if version else 0

    def run(self, advance: Advance) -> None:
        reported = 0

        def report(done: int, total: int) -> None:
            nonlocal reported
            advance(max(0, done - reported))
            reported = max(done, reported)

        while not (self.is_first or self.first.wait(_POLL_SECONDS)):
            advance(0)  # It raises if the copy has failed.
        if self.name in self.original.versions:
            self.original.fill(self.slot, self.name, CopyOptions(report=report))
        else:
            self.slot.write()
        self.first.set()


def _present_files(source: Source) -> list[str]:
    """A shard that holds no tensor may be absent, but a copy will not make up thousands."""
    names, present = source.data_files, list[str]()
    for start in range(0, len(names), _MOST_ABSENT_SHARDS):
        lengths = source.lengths(names[start : start + _MOST_ABSENT_SHARDS])
        present += (name for name, length in lengths.items() if length is not None)
        if start + len(lengths) - len(present) > _MOST_ABSENT_SHARDS:
            raise MissingShardError(
                f"its index declares {len(names):,} shards, and more than {_MOST_ABSENT_SHARDS} of "
                "them are missing; 'tvfs ckpt convert' writes just its tensors",
                operation="copy",
                uri=source.location.uri,
            )
    return present
