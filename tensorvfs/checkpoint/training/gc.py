"""Finds what killed writers left behind, and deletes what is provably that.

Shards without an index may be the only copy of someone's weights, so they need a proof that they
are litter. A save from many ranks gives one: the empty file ``NAME.tvfs-unfinished`` exists while
it runs.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

from tensorvfs.checkpoint.commit.protocol import Commit
from tensorvfs.checkpoint.commit.slots import discard_quietly, make_folder
from tensorvfs.checkpoint.formats import registry
from tensorvfs.checkpoint.formats.layout import Layout
from tensorvfs.checkpoint.formats.tensorflow.layout import V2_LAYOUT
from tensorvfs.checkpoint.model.names import UNLISTED_SUFFIX
from tensorvfs.checkpoint.survey import Survey
from tensorvfs.errors import InvalidArgumentError, NotFoundError, OpError, PermissionDeniedError
from tensorvfs.files.copying import write_file
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics, Filesystem, UnfinishedWrite, paths
from tensorvfs.filesystem_api.paths import PathLike

MARK_SUFFIX = ".tvfs-unfinished"
_UNINDEXED = "unindexed shard"


@dataclass(frozen=True)
class Leftover:
    """A file or upload that no checkpoint uses."""

    uri: str
    kind: str
    """``shard``, ``unindexed shard``, ``staging file`` or ``open upload``."""
    size: int


class Garbage(list[Leftover]):
    """The leftovers that were deleted, or would be in a dry run."""

    def __init__(self) -> None:
        super().__init__()
        self.kept: list[Leftover] = []
        """Unindexed shards, which may be the only copy of someone's weights."""
        self.skipped: list[str] = []
        """What could not be examined, and why."""


def collect_garbage(
    directory: PathLike,
    *,
    older_than: timedelta = timedelta(days=1),
    recursive: bool = False,
    dry_run: bool = False,
    unindexed: bool = False,
) -> Garbage:
    """Delete what killed writers left in a folder, and return a list of it.

    That is staging files, open uploads, and shards that their index does not use. Anything newer
    than ``older_than`` is spared, since a running save may own it. If a running save does lose its
    files, it fails and the old checkpoint stays.

    Shards whose index is missing, or seems to have been renamed, are deleted only with
    ``unindexed``.
    """
    if not isinstance(older_than, timedelta) or older_than < timedelta(0):
        message = f"older_than must be a timedelta that is not negative, not {older_than!r}"
        raise InvalidArgumentError(message)
    cutoff = time.time_ns() - int(older_than.total_seconds() * 1e9)
    collector = _Collector(cutoff, dry_run, unindexed)
    folders = [Location.of(directory)]
    for folder in folders:  # Grows as it is read.
        subfolders = collector.collect(folder)
        folders += map(folder.child, subfolders if recursive else ())
    return collector.garbage


class _Collector:
    def __init__(self, cutoff: int, dry_run: bool, unindexed: bool) -> None:
        self._cutoff, self._dry_run, self._unindexed = cutoff, dry_run, unindexed
        self.garbage = Garbage()

    def collect(self, folder: Location) -> list[str]:
        """Clean one folder, and return the names of those in it."""
        writes = self._unfinished_writes(folder)
        try:
            entries = dict(folder.filesystem.scan(folder.path))
        except FileNotFoundError:
            if not writes:
                raise
            entries = {}  # A bucket's folder may hold nothing but uploads.
        survey = Survey(folder, entries=entries)
        uploading = [folder.at(each.path).name for each in writes if each.mtime_nsec > self._cutoff]
        young = [name for name, each in survey.files.items() if self._is_young(each)]
        for layout in registry.layouts():
            self._collect_shards(survey, layout, {*young, *uploading})
        for write in writes:
            if write.mtime_nsec <= self._cutoff:
                with suppress(NotFoundError):  # Its writer has finished meanwhile.
                    if not self._dry_run:
                        folder.filesystem.discard_unfinished_write(write)
                    kind = "open upload" if write.upload_id else "staging file"
                    self.garbage.append(Leftover(folder.at(write.path).uri, kind, write.length))
        return sorted(n for n, each in entries.items() if each.is_directory and not each.is_symlink)

    def _unfinished_writes(self, folder: Location) -> list[UnfinishedWrite]:
        try:
            return folder.filesystem.list_unfinished_writes(folder.path)
        except PermissionDeniedError as denial:
            # Listing uploads takes a permission of its own. The default finds the staging files.
            plugin = getattr(folder.filesystem, "inner", folder.filesystem)
            try:
                writes = Filesystem.list_unfinished_writes(plugin, folder.path)
            except PermissionError:
                raise denial from None
            self.garbage.skipped.append(
                f"open uploads in {folder.uri}, since listing them is denied; that takes "
                "s3:ListBucketMultipartUploads on S3 and storage.multipartUploads.list on GCS"
            )
            return writes

    def _collect_shards(self, survey: Survey, layout: Layout, young: set[str]) -> None:
        def leftover(name: str, kind: str) -> Leftover:
            return Leftover(survey.folder.child(name).uri, kind, survey.files[name].length)

        live = set(map(layout.owner, young))
        marks = [name + MARK_SUFFIX for name in marked(survey)] if layout is V2_LAYOUT else []
        old_marks = set(marks) - young
        listed_by_renamed = cache(lambda: survey.listed_by_renamed(layout))
        for name, saves in survey.saves(layout).items():
            old = [
                file for save, each in saves.items() if (name, save) not in live for file in each
            ]
            commit = Commit(survey.folder, name, layout, survey) if old else None
            if not commit or (commit.manifest.name in survey.files and not commit.is_sound):
                continue  # A damaged manifest, or a broken link to one, may yet be restored.
            used = set(commit.old.files if commit.old else ())
            strays = [file for file in old if file not in used]
            needed = {file for file in strays if file in listed_by_renamed()}
            if layout.shares_files:  # That manifest names the very files, which leaves no doubt.
                strays = [file for file in strays if file not in needed]
            is_whole = commit.single or (commit.old and survey.files.keys() >= used)
            is_killed = name + MARK_SUFFIX in old_marks
            doubtful = needed.intersection(strays) if is_whole or is_killed else set(strays)
            if not self._unindexed:
                self.garbage.kept += (leftover(file, _UNINDEXED) for file in sorted(doubtful))
                strays = [file for file in strays if file not in doubtful]
            if strays and not self._dry_run:
                needs_manifest = not (commit.single or is_killed or self._unindexed)
                strays = commit.collect(strays, needs_manifest=needs_manifest)
            if len(strays) == sum(map(len, saves.values())):
                old_marks.update(survey.among([name + UNLISTED_SUFFIX]))
            for file in sorted(strays):
                self.garbage.append(leftover(file, _UNINDEXED if file in doubtful else "shard"))
        finished = sorted(old_marks - {each.checkpoint + MARK_SUFFIX for each in live if each})
        survey.delete(() if self._dry_run else finished)
        self.garbage += (leftover(mark, "staging file") for mark in finished)
        for name in survey.files.keys() - young if layout.has_single_file else ():
            single = layout.checkpoint_name(name) if layout.is_manifest(name) else name
            if single != name and single in survey.files:
                commit = Commit(survey.folder, single, layout, survey, name)
                if commit.is_placeholder and (self._dry_run or commit.retire()):
                    self.garbage.append(leftover(name, "staging file"))

    def _is_young(self, statistics: FileStatistics) -> bool:
        # A copy can keep an old time, and its index may still be on its way.
        return max(statistics.mtime_nsec, statistics.ctime_nsec or 0) > self._cutoff


class Attempt:
    """The mark of a save that is running."""

    def __init__(self, commit: Commit) -> None:
        self._commit, self.mark = commit, commit.folder.child(commit.name + MARK_SUFFIX)
        self._is_inherited = self.mark.name in commit.survey.files
        if not self._is_inherited:
            make_folder(commit.folder)
            write_file(self.mark, ())

    def give_up(self) -> None:
        """Follow the commit's abort, and drop the uploads of any rank that has died."""
        with suppress(OpError):
            _discard_writes(self.mark.parent, [slot.location.name for slot in self._commit.slots])
            left = Survey(self.mark.parent, self._commit.name).files
            is_clean = not any(slot.location.name in left for slot in self._commit.slots)
            if is_clean and not self._is_inherited:
                self.mark.filesystem.delete_file(self.mark.path)


def marked(survey: Survey, suffix: str = MARK_SUFFIX) -> list[str]:
    """Return the names of the checkpoints that have such a mark."""
    return [name.removesuffix(suffix) for name in survey.files if name.endswith(suffix)]


def clear_killed(before: Survey, names: Iterable[str], own: Attempt | None = None) -> None:
    """After a save, delete the leftovers under these names that were marked before it began."""
    folder, killed = before.folder, set(marked(before)).intersection(names)
    with suppress(OpError):  # The save has succeeded, and the marks stay for the next one.
        now = Survey(folder) if killed else before
        for name in killed:
            shards = [file for each in now.saves(V2_LAYOUT).get(name, {}).values() for file in each]
            needed = now.listed_by_renamed(V2_LAYOUT)
            commit = Commit(folder, name, V2_LAYOUT, now)
            commit.collect((file for file in shards if file not in needed), needs_manifest=False)
            counts = before.saves(V2_LAYOUT).get(name, {})
            _discard_writes(folder, {f for count in counts for f in V2_LAYOUT.names(name, count)})
        marks = {name + MARK_SUFFIX for name in killed} | ({own.mark.name} if own else set())
        if marks:
            folder.filesystem.delete_files([folder.child(mark).path for mark in marks])


def _discard_writes(folder: Location, names: Collection[str]) -> None:
    """Discard the staging files and the open uploads of these names, if that is allowed."""
    tags, wanted = set(map(paths.staging_tag, names)), set(names)
    with suppress(OpError):
        for write in folder.filesystem.list_unfinished_writes(folder.path):
            name, tag = folder.at(write.path).name, paths.staging_tag(write.path)
            if name in wanted if write.upload_id else tag in tags:
                discard_quietly(folder, [write])
