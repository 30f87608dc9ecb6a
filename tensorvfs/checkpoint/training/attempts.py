"""Clears away what a killed save from many ranks has left.

Shards without an index may be the only copy of someone's weights, so they need a proof that they
are litter. It is an empty file, ``NAME.tvfs-unfinished``, that exists while such a save runs.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress

from tensorvfs.checkpoint.commit.protocol import Commit
from tensorvfs.checkpoint.commit.slots import discard_quietly, make_folder
from tensorvfs.checkpoint.formats.tensorflow.layout import V2_LAYOUT
from tensorvfs.checkpoint.survey import Survey
from tensorvfs.errors import OpError
from tensorvfs.files.copying import write_file
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import paths

MARK_SUFFIX = ".tvfs-unfinished"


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


def marked(survey: Survey) -> list[str]:
    return [name.removesuffix(MARK_SUFFIX) for name in survey.files if name.endswith(MARK_SUFFIX)]


def clear(before: Survey, names: Iterable[str], own: Attempt | None = None) -> None:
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
        writes = folder.filesystem.list_unfinished_writes(folder.path)
        discard_quietly(
            folder,
            (
                write
                for write in writes
                if (
                    folder.at(write.path).name in wanted
                    if write.upload_id
                    else paths.staging_tag(write.path) in tags
                )
            ),
        )
