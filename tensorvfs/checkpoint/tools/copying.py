"""Copies a whole checkpoint. One that has a manifest, or is one file, appears in one step."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat

from tensorvfs.base.threads import Cancellation, run_all
from tensorvfs.checkpoint import prefixes
from tensorvfs.checkpoint.commit.originals import Original, open_at
from tensorvfs.checkpoint.commit.protocol import Commit
from tensorvfs.checkpoint.commit.slots import Slot
from tensorvfs.checkpoint.engine.handle import SourceHandle, open_source
from tensorvfs.checkpoint.engine.source import Source
from tensorvfs.checkpoint.finding import ends_in_slash, find_checkpoint
from tensorvfs.checkpoint.formats.layout import Layout, can_rename
from tensorvfs.checkpoint.formats.registry import V1, V2
from tensorvfs.checkpoint.formats.tensorflow import v1
from tensorvfs.checkpoint.formats.tensorflow.layout import META_SUFFIX, v1_shard_names
from tensorvfs.checkpoint.formats.torch.format import TorchFormat
from tensorvfs.checkpoint.model.faults import MissingShardError
from tensorvfs.checkpoint.survey import Survey
from tensorvfs.checkpoint.tasks import THREADS, Progress
from tensorvfs.checkpoint.tensor_sets import StoredTensors
from tensorvfs.checkpoint.tools.editing import convert
from tensorvfs.checkpoint.tools.model_folders import ModelFiles, left_behind, require_loadable
from tensorvfs.checkpoint.writing import targets
from tensorvfs.errors import (
    AlreadyExistsError,
    DataLossError,
    FailedPreconditionError,
    NotFoundError,
)
from tensorvfs.files.copying import CopyOptions, copy_file, ignore_progress, is_on_server, is_same
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api.atomic import is_link
from tensorvfs.filesystem_api.paths import PathLike
from tensorvfs.filesystem_api.permissions import no_wider_than

_MOST_ABSENT_SHARDS = 256


def copy_checkpoint(
    source: PathLike, target: PathLike, *, overwrite: bool = True, progress: Progress | None = None
) -> str:
    """Copy a checkpoint to a new name or into a folder, on any scheme, and return its new URI.

    The files are copied as they are, and verified on the way. A copy to a new name within one store
    is not verified, because it stays on the server. If a writer replaces the source meanwhile, it
    raises ``AbortedError``.

    A Hugging Face model that is copied into a folder takes its config and tokenizer along. If you
    name the model's folder as the source, PyTorch weights are converted to safetensors.
    """
    handle = SourceHandle.of(open_source(find_checkpoint(source)))
    try:
        origin = handle.source
        layout = origin.format.layout if origin.index.listing is not None else None
        name = "" if _has_folder(origin) else _name_of(origin, layout)
        place, is_into_folder = _target(target, name, origin, layout)
        own_place = origin.files.folder.child(name) if name else origin.files.folder
        if is_same(place, own_place):
            raise FailedPreconditionError("the source and the target are the same", uri=place.uri)
        if name and place.name != name:
            targets.require_fitting_suffix(place, origin.format)
        require_loadable(place, StoredTensors(handle), StoredTensors(handle))
        for file, remark in left_behind(own_place, place).items():
            warnings.warn(f"left out {file}: {remark}", stacklevel=2)
        folder = place.parent if name else place
        extras = ModelFiles(origin, folder, overwrite) if is_into_folder else None
        if extras and extras.names and _is_pickled_folder(source, origin):
            return convert(source, folder.child("").uri, overwrite=overwrite, progress=progress).uri
        copy = _Copy(origin, name, place, progress or ignore_progress, overwrite, is_into_folder)
        if origin.format.commit_marks and (origin.index.files[1:] or not name):
            copied = copy.as_files(folder)
        else:
            copied = copy.with_manifest(layout) if layout else copy.without_manifest()
        if extras:
            extras.write()
        if origin.format in (V1, V2):
            _copy_companion(origin, own_place.plus(META_SUFFIX), place.plus(META_SUFFIX))
        return copied.uri
    finally:
        handle.close()


def _has_folder(source: Source) -> bool:
    return source.format.is_folder or _is_tree(source)


def _is_tree(source: Source) -> bool:
    """Tell whether a checkpoint is all that lies below its folder."""
    return bool(source.format.commit_marks) and not source.format.suffixes


def _is_pickled_folder(path: PathLike, source: Source) -> bool:
    is_pickled = isinstance(source.format, TorchFormat)
    return is_pickled and is_same(Location.of(path), source.files.folder)


def _name_of(source: Source, layout: Layout | None) -> str:
    if layout:
        return layout.checkpoint_name(source.index.files[-1])
    sharded = v1.parse_pattern(source.name) if source.format is V1 else None
    return sharded[0] if sharded else source.name or source.index.files[-1]


def _target(
    target: PathLike, name: str, source: Source, layout: Layout | None
) -> tuple[Location, bool]:
    location = Location.of(target)
    if _has_folder(source):
        is_manifest = layout and layout.is_manifest(location.name)  # It stands for its folder.
        return (location.parent if is_manifest else location).canonical(), True
    if ends_in_slash(target) or ((found := prefixes.look(location)) and found.is_directory):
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


@dataclass
class _Copy:
    _source: Source
    _name: str
    """The source's own, or nothing if it is a folder."""
    _place: Location
    _progress: Progress
    _overwrite: bool
    _is_into_folder: bool

    def __post_init__(self) -> None:
        source = self._source
        present = {name: source.files.statistics(name) for name in _present_files(source)}
        self._original = Original(source.files.folder, present, source)

    def as_files(self, folder: Location) -> Location:
        """Copy a checkpoint of a format that has commit marks, as ``tvfs cp`` does."""
        from tensorvfs.transfer.executor import carry_out
        from tensorvfs.transfer.planning import plan_content

        source, home = self._source, self._source.files.folder
        names, layout = list(source.index.files), source.format.layout
        if self._name and self._place.name != self._name:
            raise self._cannot_rename()
        self._require_replaceable(folder, names)
        if self._is_into_folder and not _is_tree(source):  # The copy of a tree checks that itself.
            commit = Commit(folder, names[-1], None)
            targets.require_opens_as(commit, names, home, has_name=bool(self._name))
        if source.index.listing is None:  # Only the commit of a manifest verifies in passing.
            self._original.verify()
        companions = layout.companions(names[-1]) if layout else ()
        names += Survey(home, is_listed=False).among(companions)
        plan = plan_content(home, None if _is_tree(source) else names, folder)
        if not plan.journal.failures:
            carry_out(plan, on_progress=self._progress)
        for failure in plan.journal.failures:
            raise failure.error
        source.confirm()
        return self._place

    def with_manifest(self, layout: Layout) -> Location:
        source, is_renamed = self._source, self._place.name != self._name
        names: Sequence[str] | None = source.data_files
        if is_renamed:
            targets.require_shardable(source.format, self._place)
            names = layout.names(self._place.name, len(source.data_files))
        if names is None or (is_renamed and not can_rename(layout)):
            raise self._cannot_rename()
        commit = targets.begin(self._place, source.format, layout, overwrite=self._overwrite)
        if not (commit.old or is_renamed):
            commit.register.location = commit.folder.child(source.index.files[-1])
        self._prepare(commit, [*names, commit.manifest.name])
        try:
            slots = commit.choose_slots(names)
            self._fill(slots, source.data_files)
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
            targets.require_opens_as(commit, names, self._source.files.folder)
        is_displacing = commit.exists or commit.survey.files.keys() - {commit.manifest.name}
        if is_displacing and is_on_server(self._source.files.folder, commit.folder):
            self._original.verify()  # A damaged source must not replace a sound checkpoint.

    def _fill(self, slots: Sequence[Slot], names: Sequence[str]) -> None:
        """Copy each file into its slot. A slot that the source has no file for stays empty."""
        versions, lock, cancellation = self._original.versions, threading.Lock(), Cancellation()
        shown, done = dict[str, int](), 0
        total = sum(versions[name].length for name in names if name in versions)

        def report(name: str, count: int, length: int) -> None:
            nonlocal done
            cancellation.check()
            with lock:
                if count >= (before := shown.get(name, 0)):  # A second try starts from 0.
                    shown[name], done = count, done + count - before
                    self._progress(min(done, total), total)

        def fill(item: tuple[Slot, str]) -> None:
            slot, name = item
            if name in versions:
                self._original.fill(slot, name, CopyOptions(report=partial(report, name)))
            else:
                slot.write()

        items = list(zip(slots, chain(names, repeat("")), strict=False))
        for batch in (items[:1], items[1:]):  # The first decides between two copies at once.
            run_all(fill, batch, THREADS, cancellation)

    def _require_replaceable(self, folder: Location, names: list[str]) -> None:
        """A checkpoint that is at the target has to give way, which a damaged one always does."""
        place, kind = self._place, self._source.format
        old = None
        with suppress(NotFoundError, DataLossError):
            old = open_at(place if self._name else place.child(""))
            old.files.close()
        if not self._overwrite and (old or Survey(folder, is_listed=False).among(names)):
            raise AlreadyExistsError("a checkpoint is there already", uri=place.uri)
        is_kept = old and kind.is_folder and old.index.files[-1] not in names
        if old and not self._name and (is_kept or old.format.name != kind.name):
            raise FailedPreconditionError(
                "it holds a checkpoint of another kind, which would still be opened; delete that, "
                "or choose another folder",
                uri=place.uri,
            )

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
