"""Copies the files without which a checkpoint does not open, after all that they vouch for.

This is for formats that have no one manifest to commit. Their replacement cannot be atomic, but the
target is never a mix of two saves, and only a whole source may replace a whole target.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import groupby

from tensorvfs.checkpoint.finding import TRAINER_STATE
from tensorvfs.checkpoint.formats.contract import Format
from tensorvfs.checkpoint.formats.probe import look
from tensorvfs.checkpoint.formats.registry import commit_marks
from tensorvfs.checkpoint.survey import Survey
from tensorvfs.errors import AbortedError, FailedPreconditionError, OpError
from tensorvfs.files.listing import Entry
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics
from tensorvfs.filesystem_api.versions import is_same_version
from tensorvfs.transfer.copier import Copier
from tensorvfs.transfer.mirror import replace_file
from tensorvfs.transfer.plan import Step
from tensorvfs.transfer.removal import delete_entries
from tensorvfs.transfer.residents import files_if_whole, marked_checkpoint
from tensorvfs.transfer.roles import manifest_layout


class Marks:
    """``withdraw`` takes the marks out of a plan's steps, until ``publish``."""

    def __init__(self, copier: Copier) -> None:
        self._copier, self._plan, self._journal = copier, copier.plan, copier.plan.journal
        self._formats: dict[str, Format | None] = {**commit_marks(), TRAINER_STATE: None}
        self._marks = sorted(self._find(), key=self._turn)
        self._below: dict[Location, list[Step]] = defaultdict(list)
        """The steps in each marked folder of the target, at any depth."""
        self._unmatched = [each for each in self._only_at_target() if self._pattern(each)]
        """The marks that only the target has."""
        folders = {each.parent for each in (*self._unmatched, *(m.target for m in self._marks))}
        for step in self._plan.steps.values() if folders else ():
            for folder in folders.intersection(_above(step.target)):
                self._below[folder].append(step)
        self._withdrawn: set[Location] = set()
        self._replaced: set[Location] = set()
        """The files of the trees that lost their marks."""

    def withdraw(self) -> None:
        """Unmark the target's checkpoints that are about to change, so that none is read mixed."""
        owned: dict[tuple[Location, Format], list[Step]] = defaultdict(list)
        for mark in [] if self._journal.dry_run or self._plan.no_clobber else self._marks:
            if (format := self._format(mark.target)) and mark.need != "keep":
                owned[marked_checkpoint(mark.target, format), format].append(mark)
        for lone in self._unmatched:
            format = self._format(lone)
            is_replaced = format and (marked_checkpoint(lone, format), format) in owned
            if format and not (is_replaced or manifest_layout(lone.name)):
                self._spare(lone, format)
        # An outer folder's marks vouch for those within it, and so go first.
        for _, level in groupby(sorted(owned, key=_depth), _depth):
            self._copier.each(lambda key: self._withdraw(key[1], owned[key]), list(level))
        self._clear()
        steps = self._plan.steps
        self._marks = [steps.pop(mark.target) for mark in self._marks if mark.target in steps]

    def publish(self) -> None:
        for _, marks in groupby(self._marks, self._turn):
            self._copier.each(partial(self._publish, self._failed_folders()), list(marks))
        self._plan.steps |= {mark.target: mark for mark in self._marks}

    def split_sources(self) -> set[Location]:
        """Return the sources that a move has to keep, since their checkpoint did not all arrive."""
        failed = self._failed_folders()
        stuck = (mark for mark in self._marks if mark.source.location.parent in failed)
        return {step.source.location for mark in stuck for step in self._below[mark.target.parent]}

    def _find(self) -> list[Step]:
        """Where a format's files have a manifest after all, that commits them."""
        files = [step for step in self._plan.steps.values() if not step.source.is_directory]
        marks = {step.target: step for step in files if self._pattern(step.target)}
        others = (step.target for step in files if marks and step.target not in marks)
        listed = {each.parent for each in others if manifest_layout(each.name)}

        def is_listed(mark: Step) -> bool:
            format = self._format(mark.target)
            return bool(format and format.layout and mark.target.parent in listed)

        return [mark for mark in marks.values() if not is_listed(mark)]

    def _only_at_target(self) -> list[Location]:
        """A sync has listed its target. The others list the folders that they write to here."""
        plan = self._plan
        found = [each.location for each in plan.unmatched if not each.is_directory]

        def list_below(folder: Location) -> None:
            with self._journal.attempt(folder):
                survey = Survey(folder)
                found.extend(set(map(folder.child, survey.files)).difference(plan.steps))
                pending.extend(inner.intersection(map(folder.child, survey.folders)))

        # From the top down, since a folder that the target lacks needs no listing.
        inner = {each for each in plan.folders if each.name and each.parent in plan.folders}
        pending = list(plan.folders.keys() - inner)
        while pending and plan.merges and not (plan.no_clobber or self._journal.dry_run):
            level, pending = pending, []
            self._copier.each(list_below, level)
        return found

    def _withdraw(self, format: Format, marks: list[Step]) -> None:
        source, folder = marks[0].source.location, marks[0].target.parent
        with self._journal.attempt(source):
            if not any(step.writes for step in self._below[folder]):
                return
            present = [mark.target for mark in reversed(marks) if look(mark.target)]
            old = files_if_whole(present[0], format) if present else None
            if not present or old == {present[0]}:
                return
            steps = self._below[folder]
            if old and format.suffixes:
                steps = [step for step in steps if step.target in old]
            if not any(map(self._replaces_data, steps)):
                return
            if old and (flaw := self._flaw(source, format, old)):
                raise self._refusal([*steps, *marks], flaw, source)
            for mark in present:
                mark.filesystem.delete_file(mark.path)
                self._withdrawn.add(mark)
            if old and not format.suffixes:
                self._replaced.update(old)

    def _clear(self) -> None:
        """Delete what is left of a replaced tree, which a reader could take for part of the new.

        Another checkpoint within it stays.
        """
        left = self._replaced - self._plan.steps.keys() - self._withdrawn
        others = {file.parent for file in left if self._pattern(file)}
        stale = [
            Entry(file, found, file.name)
            for file in sorted(left, key=lambda file: file.path)
            if others.isdisjoint(_above(file)) and (found := look(file))
        ]
        delete_entries(stale, self._journal)
        gone = {each.location for each in stale}
        self._plan.extras = [each for each in self._plan.extras if each.location not in gone]

    def _spare(self, mark: Location, format: Format) -> None:
        """Keep a source that has no such mark from changing the checkpoint that this one marks."""
        steps = self._below[mark.parent]
        if self._journal.dry_run or not any(step.writes for step in steps):
            return
        with self._journal.attempt(mark):
            if old := files_if_whole(mark, format):
                steps = [step for step in steps if step.target in old or not format.suffixes]
                if changed := next(filter(self._replaces_data, steps), None):
                    source = changed.source.location  # Its failure holds its own marks back.
                    self._journal.fail(
                        source, self._refusal(steps, f"it has no {mark.name}", source)
                    )

    def _refusal(self, steps: list[Step], flaw: str, source: Location) -> OpError:
        """Take these steps out of the plan, and return the error that says why."""
        for step in steps:
            self._plan.steps.pop(step.target, None)
            self._plan.left_behind.append(step.source.location)
        message = f"{flaw}, so it would break the checkpoint at the target, which stays"
        return FailedPreconditionError(message, uri=source.uri)

    def _flaw(self, source: Location, format: Format, old: set[Location]) -> str | None:
        """Say why a source cannot replace the checkpoint that has these files."""
        if not (new := files_if_whole(source, format)):
            return "it is not whole"
        sent = {step.source.location for step in self._plan.steps.values()}
        if lacking := new - sent:
            return f"{min(each.name for each in lacking)} is left out"
        # Where any file of the right name is part of a checkpoint, an old one would join the new.
        staying = old - self._plan.steps.keys() - {each.location for each in self._plan.extras}
        if format.is_folder and format.suffixes and staying:
            return f"it has no {min(each.name for each in staying)}"
        return None

    def _publish(self, failed: set[Location], mark: Step) -> None:
        source = mark.source.location
        is_withdrawn = mark.target in self._withdrawn
        mark = replace(mark, need="copy", old=None) if is_withdrawn else mark
        with self._journal.attempt(source):
            if self._journal.dry_run or mark.need == "keep" or self._copier.is_equal(mark):
                return self._copier.take(mark)
            if source.parent in failed:
                message = "it is left out, since not all of its checkpoint was copied"
                raise FailedPreconditionError(message, uri=source.uri)
            if not is_same_version(source.stat(), mark.source.statistics):
                message = "its checkpoint was saved during the copy; copy it again"
                raise AbortedError(message, uri=source.uri)
            format, mark = self._format(mark.target), replace(mark, need="copy")
            if format and format.suffixes and not is_withdrawn and look(mark.target):
                return replace_file(mark, self._copier)
            self._copier.take(mark)

    def _replaces_data(self, listed: Step) -> bool:
        step = self._plan.steps.get(listed.target)
        if not (step and step.writes):
            return False
        if step.need == "compare":  # The verdict is kept, so that it is not worked out twice.
            is_equal = self._copier.is_equal(step)
            self._plan.steps[step.target] = replace(step, need="skip" if is_equal else "copy")
            return not is_equal
        old = step.old or look(step.target)
        if old and _may_be_one_file(old, step.source.statistics):
            return not self._copier.is_equal(replace(step, need="compare", old=old))
        return bool(old)

    def _failed_folders(self) -> set[Location]:
        subjects = (each.subject for each in self._journal.failures)
        failed = [each for each in subjects if isinstance(each, Location)]
        return {folder for each in failed for folder in (each, *_above(each))}

    def _pattern(self, file: Location) -> str:
        return next((each for each in self._formats if fnmatchcase(file.name, each)), "")

    def _format(self, mark: Location) -> Format | None:
        return self._formats[self._pattern(mark)]

    def _turn(self, mark: Step) -> tuple[int, int]:
        """Marks go in their format's order, and those of one name from the deepest up."""
        return [*self._formats].index(self._pattern(mark.target)), -mark.target.path.count("/")


def _depth(key: tuple[Location, Format]) -> int:
    return key[0].path.count("/")


def _may_be_one_file(one: FileStatistics, other: FileStatistics) -> bool:
    """Two schemes may lead to the same folder, and a source has to keep its marks."""
    return one.length == other.length and one.mtime_nsec // 10**9 == other.mtime_nsec // 10**9


def _above(file: Location) -> Iterator[Location]:
    while file.parent != file and file.name:
        yield (file := file.parent)
