"""Copies the files that mark a folder as a finished checkpoint, after all that they vouch for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby

from tensorvfs.checkpoint.formats.probe import look
from tensorvfs.checkpoint.formats.registry import commit_marks
from tensorvfs.errors import AbortedError, FailedPreconditionError
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics
from tensorvfs.filesystem_api.versions import is_same_version
from tensorvfs.transfer.copier import Copier
from tensorvfs.transfer.plan import Step


class Marks:
    """Takes the marks out of a plan's steps, until ``publish``."""

    def __init__(self, copier: Copier) -> None:
        self._copier, self._plan, self._journal = copier, copier.plan, copier.plan.journal
        self._names = commit_marks()
        self._marks = [
            step
            for step in self._plan.steps.values()
            if step.target.name in self._names and step.is_in_tree and not step.source.is_directory
        ]
        self._marks.sort(key=self._turn)
        self._below: dict[Location, list[Step]] = defaultdict(list)
        """The steps in each marked folder of the target, at any depth."""
        folders = {mark.target.parent for mark in self._marks}
        for step in self._plan.steps.values() if folders else ():
            for folder in folders.intersection(_above(step.target)):
                self._below[folder].append(step)
        for mark in self._marks:
            del self._plan.steps[mark.target]
        self._withdrawn: set[Location] = set()

    def withdraw(self) -> None:
        """Unmark the target's checkpoints that are about to change, so that none is read mixed."""
        if self._journal.dry_run or self._plan.no_clobber:
            return
        changing: dict[Location, bool] = {}

        def withdraw(mark: Step) -> None:
            folder = mark.target.parent
            with self._journal.attempt(mark.source.location):
                old = look(mark.target) if mark.need != "keep" else None
                if old and not _may_be_one_file(old, mark.source.statistics):
                    if folder not in changing:
                        changing[folder] = any(map(self._replaces_data, self._below[folder]))
                    if changing[folder]:
                        mark.target.filesystem.delete_file(mark.target.path)
                        self._withdrawn.add(mark.target)

        for _, marks in groupby(reversed(self._marks), self._turn):
            self._copier.each(withdraw, [each for each in marks if self._may_change(each)])

    def publish(self) -> None:
        for _, marks in groupby(self._marks, self._turn):
            self._copier.each(partial(self._publish, self._failed_folders()), list(marks))
        self._plan.steps |= {mark.target: mark for mark in self._marks}

    def split_sources(self) -> set[Location]:
        """Return the sources that a move has to keep, since their checkpoint did not all arrive."""
        failed = self._failed_folders()
        stuck = (mark for mark in self._marks if mark.source.location.parent in failed)
        return {step.source.location for mark in stuck for step in self._below[mark.target.parent]}

    def _publish(self, failed: set[Location], mark: Step) -> None:
        source = mark.source.location
        if mark.target in self._withdrawn:
            mark = replace(mark, need="copy", old=None)
        with self._journal.attempt(source):
            if mark.writes and not self._journal.dry_run:
                if source.parent in failed:
                    message = "it is left out, since not all of its checkpoint was copied"
                    raise FailedPreconditionError(message, uri=source.uri)
                if not is_same_version(source.stat(), mark.source.statistics):
                    message = "its checkpoint was saved during the copy; copy it again"
                    raise AbortedError(message, uri=source.uri)
            self._copier.take(mark)

    def _may_change(self, mark: Step) -> bool:
        return any(step.writes for step in self._below[mark.target.parent])

    def _replaces_data(self, listed: Step) -> bool:
        step = self._plan.steps.get(listed.target)
        if not (step and step.writes):
            return False
        if step.need == "compare":  # The verdict is kept, so that it is not worked out twice.
            is_equal = self._copier.is_equal(step)
            self._plan.steps[step.target] = replace(step, need="skip" if is_equal else "copy")
            return not is_equal
        return bool(step.old or look(step.target))

    def _failed_folders(self) -> set[Location]:
        subjects = (each.subject for each in self._journal.failures)
        failed = [each for each in subjects if isinstance(each, Location)]
        return {folder for each in failed for folder in (each, *_above(each))}

    def _turn(self, mark: Step) -> tuple[int, int]:
        """Marks go in their format's order, and those of one name from the deepest up."""
        return self._names.index(mark.target.name), -mark.target.path.count("/")


def _may_be_one_file(one: FileStatistics, other: FileStatistics) -> bool:
    """Two schemes may lead to the same folder, and a source has to keep its marks."""
    return one.length == other.length and one.mtime_nsec // 10**9 == other.mtime_nsec // 10**9


def _above(file: Location) -> Iterator[Location]:
    while file.parent != file and file.name:
        yield (file := file.parent)
