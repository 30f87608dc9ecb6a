"""Copies the files without which a checkpoint does not open, after all that they vouch for.

This is for formats that have no one manifest to commit. Their replacement cannot be atomic, but the
target is never a mix of two saves, and only a whole source may replace a whole target.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache, partial
from itertools import groupby

from tensorvfs.checkpoint.finding import STEP, TRAINER_STATE
from tensorvfs.checkpoint.formats.contract import Format
from tensorvfs.checkpoint.formats.probe import look
from tensorvfs.checkpoint.formats.registry import commit_marks
from tensorvfs.errors import AbortedError, FailedPreconditionError, OpError
from tensorvfs.files.listing import Entry
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics
from tensorvfs.filesystem_api.versions import is_same_version
from tensorvfs.transfer.copier import Copier
from tensorvfs.transfer.destinations import above
from tensorvfs.transfer.fences import Fence
from tensorvfs.transfer.mirror import replace_file
from tensorvfs.transfer.plan import Step
from tensorvfs.transfer.removal import delete_entries
from tensorvfs.transfer.roles import (
    alone,
    files_if_whole,
    is_damaged,
    manifest_layout,
    mark_format,
    marked_checkpoint,
    require_one_save,
)
from tensorvfs.transfer.trainer_steps import StepCopy, is_part_of_step


class Marks:
    """``withdraw`` takes the marks out of a plan's steps, until ``publish``."""

    def __init__(self, copier: Copier, other_heads: list[Location]) -> None:
        self._copier, self._plan, self._journal = copier, copier.plan, copier.plan.journal
        self._patterns = [*commit_marks(), TRAINER_STATE]
        self._marks = sorted(self._find(), key=self._turn)
        self._staying = [each for each in other_heads if self._pattern(each)]
        """The target's marks that no step replaces."""
        self._real = cache(Location.canonical)
        self._doomed = {each.location for each in self._plan.extras}
        marks = (*self._staying, *(mark.target for mark in self._marks))
        self._by_folder: dict[Location, dict[str, Step]] = {self._real(m.parent): {} for m in marks}
        for step in self._plan.steps.values() if marks else ():
            file = self._real(step.target.parent).child(step.target.name)
            for folder in filter(self._by_folder.__contains__, above(file)):
                self._by_folder[folder][file.path.removeprefix(folder.path).lstrip("/")] = step
        self._staying += (mark.target for mark in self._marks if mark.need == "keep")
        self.withdrawn: set[Location] = set()
        self._fences: dict[Location, Fence] = {}
        """By mark."""
        self._replaced: set[Location] = set()
        """The files of the trees that lost their marks."""
        self._kept: set[Location] = set()
        """The folders of Trainer's steps that ``--update`` or ``-n`` leaves as they are."""
        self._parts: dict[Location, set[Location]] = {}
        """By a source's mark, all that it vouches for, unless that is its whole folder."""

    def withdraw(self) -> None:
        """Unmark the target's checkpoints that are about to change, so that none is read mixed."""
        owned: dict[tuple[Location, Format], list[Step]] = defaultdict(list)
        for mark in self._marks:
            if (format := mark_format(mark.target.name)) and mark.need != "keep":
                owned[self._checkpoint(mark.target, format)].append(mark)
        marks = {*(mark.target for mark in self._marks), *self._staying}
        self._copier.each(self._withdraw_state, [m for m in marks if m.name == TRAINER_STATE])
        for lone in self._staying:
            format = mark_format(lone.name)
            is_replaced = format and self._checkpoint(lone, format) in owned
            if format and not (is_replaced or manifest_layout(lone.name)):
                self._spare(lone, format)
        # An outer folder's marks vouch for those within it, and so go first.
        for _, level in groupby(sorted(owned, key=_depth), _depth):
            self._copier.each(lambda key: self._withdraw(key[1], owned[key]), list(level))
        self._clear()
        steps = self._plan.steps
        self._marks = [steps.pop(mark.target) for mark in self._marks if mark.target in steps]

    def publish(self) -> None:
        """Write the marks of the checkpoints whose files are all this copy's, before and after."""
        self._confirm()
        for _, marks in groupby(self._marks, self._turn):
            self._copier.each(partial(self._publish, self._stuck()), list(marks))
        self._plan.steps |= {mark.target: mark for mark in self._marks}
        self._confirm()
        for fence in {*self._fences.values()}:
            if fence.is_overtaken:
                with self._journal.attempt(fence.source):
                    fence.take_back()

    def split_sources(self) -> set[Location]:
        """Return the sources that a move has to keep, since their checkpoint did not all arrive."""
        is_stuck = self._stuck()
        stuck = (mark for mark in self._marks if is_stuck(mark.source.location))
        return {step.source.location for m in stuck for step in self._below(m.target).values()}

    def _find(self) -> list[Step]:
        """Where a format's files have a manifest after all, that commits them."""
        files = [step for step in self._plan.steps.values() if not step.source.is_directory]
        marks = {step.target: step for step in files if self._pattern(step.target)}
        others = (step.target for step in files if marks and step.target not in marks)
        listed = {each.parent for each in others if manifest_layout(each.name)}

        def is_listed(mark: Step) -> bool:
            format = mark_format(mark.target.name)
            return bool(format and format.layout and mark.target.parent in listed)

        return [mark for mark in marks.values() if not is_listed(mark)]

    def _below(self, mark: Location) -> dict[str, Step]:
        """Return the steps in a mark's folder, at any depth, by their paths from there."""
        return self._by_folder[self._real(mark.parent)]

    def _checkpoint(self, mark: Location, format: Format) -> tuple[Location, Format]:
        return marked_checkpoint(self._real(mark.parent).child(mark.name), format), format

    def _withdraw(self, format: Format, marks: list[Step]) -> None:
        plan, mark, steps = self._plan, marks[0], self._below(marks[0].target)
        source = mark.source.location
        if not any(step.writes for step in steps.values()):
            return
        with self._journal.attempt(source):
            fence = Fence(source, {each.target: look(each.target) for each in marks})
            present = [file for file, found in fence.marks.items() if found and not plan.no_clobber]
            old = files_if_whole(present[-1], format) if present else set()
            is_single = bool(old) and old == {present[-1].name}
            changing = [s for n, s in steps.items() if n in old or not (old and format.suffixes)]
            is_replaced = (
                bool(present) and not is_single and any(map(self._replaces_data, changing))
            )
            folder = mark.target.parent
            if is_replaced and old and (flaw := self._flaw(mark, format, old)):
                self._take_out([*changing, *marks])
                message = f"{flaw}, so it would break the checkpoint at the target, which stays"
                raise FailedPreconditionError(message, uri=source.uri)
            files = files_if_whole(source, format) - {source.name}  # The mark may be renamed.
            if files and format.suffixes and not format.is_folder:
                parts = {source.parent.child(name) for name in (source.name, *files)}
                parts.update(step.source.location for name, step in steps.items() if name in files)
                folders = {each for part in parts for each in above(part)}
                self._parts[source] = parts | folders.difference(above(source.parent))
            own = {step.target for name, step in steps.items() if name in files}
            own |= fence.marks.keys()
            may_be_partial = mark.filters or not mark.is_in_tree or plan.no_clobber or plan.updates
            if may_be_partial and any(step and step.writes for step in map(plan.steps.get, own)):
                self._require_one_save(marks, files, source.parent, mark.target)
            if is_replaced:
                try:
                    fence.unmark()
                except OpError:
                    self._take_out([*changing, *marks])
                    raise
                self.withdrawn.update(present)
                self._replaced.update(map(folder.child, () if format.suffixes else old))
            self._fences |= dict.fromkeys(fence.marks, fence)
            self._guard(fence, own if files else ())

    def _withdraw_state(self, state: Location) -> None:
        """A Trainer's step is several checkpoints, which its state file marks as one save."""
        steps = {n: s for n, s in self._below(state).items() if is_part_of_step(n)}
        mark, writing = steps.get(TRAINER_STATE), [s for s in steps.values() if s.writes]
        if not writing:
            return
        source = (mark or writing[0]).source.location
        with self._journal.attempt(source):
            fence = Fence(source, {state: look(state)})
            copy = StepCopy(self._copier, steps, source.parent, state.parent, self._doomed)
            if not copy.is_of_a_step():
                if mark in self._marks and not STEP.fullmatch(state.parent.name):
                    self._marks.remove(mark)  # It only describes the final model of a run.
                return
            is_finished = bool(fence.marks[state])
            try:
                changing = [n for n, s in steps.items() if is_finished and self._replaces_data(s)]
                if reason := copy.reason_to_keep(changing):
                    return self._keep_step(state.parent, steps.values(), reason)
                if not is_finished:
                    copy.require_no_remains(self._replaces_data)
                elif copy.replaces_step(changing):
                    fence.unmark()
                    self.withdrawn.add(state)
            except OpError:
                self._take_out(steps.values())
                raise
            if mark:
                self._fences[state] = fence
                self._guard(fence, (step.target for step in steps.values()))

    def _keep_step(self, folder: Location, steps: Iterable[Step], reason: str) -> None:
        self._journal.warn(f"{folder}: this step stays as it is, since {reason}")
        for step in steps:
            del self._plan.steps[step.target]
            self._copier.skip(step)
        self._kept.add(folder)

    def _guard(self, fence: Fence, targets: Iterable[Location]) -> None:
        for step in filter(None, map(self._plan.steps.get, targets)):
            # A link that is moved as it is may lead nowhere from its new place.
            is_link = step.is_rename and step.source.statistics.is_symlink
            if step.need != "keep" and not is_link:
                self._copier.fences[step.target] = fence

    def _confirm(self) -> None:
        """Note a failure for each checkpoint of which another writer has replaced a file."""
        is_stuck, fences = self._stuck(), self._copier.fences

        def confirm(step: Step) -> None:
            fence = fences[step.target]
            if not (fence.is_overtaken or is_stuck(fence.source)):
                with self._journal.attempt(fence.source):
                    copied = self._copier.copied.get(step.source.location, step.source)
                    fence.confirm(replace(step, source=copied))

        self._copier.each(confirm, filter(None, map(self._plan.steps.get, fences)))

    def _clear(self) -> None:
        """Delete what is left of a replaced tree, which a reader could take for part of the new.

        Another checkpoint within it stays.
        """
        left = self._replaced - self._plan.steps.keys() - self.withdrawn
        others = {file.parent for file in left if self._pattern(file)}
        stale = [
            Entry(file, found, file.name)
            for file in sorted(left, key=lambda file: file.path)
            if others.isdisjoint(above(file)) and (found := look(file))
        ]
        delete_entries(stale, self._journal)
        gone = {each.location for each in stale}
        extras = (each for each in self._plan.extras if each.location.parent not in self._kept)
        self._plan.extras = [each for each in extras if each.location not in gone]

    def _spare(self, mark: Location, format: Format) -> None:
        """Keep sources that come without a mark from changing the checkpoint that it marks."""
        by_home: dict[Location, dict[str, Step]] = defaultdict(dict)
        for name, step in self._below(mark).items():
            if step.writes:
                homes = list(above(step.source.location.anchored())) or [step.source.location]
                by_home[homes[: name.count("/") + 1][-1]][name] = step
        old = files_if_whole(mark, format) if by_home else set()
        is_all_its_own = old and not format.suffixes and mark.parent in self._plan.folders
        for home, below in by_home.items():
            files = old | files_if_whole(home.child(mark.name), format)
            steps = [step for name, step in below.items() if is_all_its_own or name in files]
            for first in steps[:1]:  # The failure of a source holds its own marks back.
                with self._journal.attempt(first.source.location):
                    changes = [s for s in steps if not self._copier.holds(s, look(s.target))]
                    for file in (step.target for step in changes if old):
                        if look(file) and not is_damaged(file, mark):
                            self._take_out(steps)
                            raise alone(file, mark.name)
                    if changes:
                        self._require_one_save(steps, files, home, mark)

    def _require_one_save(
        self, steps: list[Step], files: set[str], home: Location, mark: Location
    ) -> None:
        """Refuse these steps and those of these files, if ``home`` holds another save."""
        sent = {n: step for n, step in self._below(mark).items() if step.need != "keep"}
        try:
            require_one_save(self._copier, home, mark.parent, mark.name, files - sent.keys())
        except OpError:
            self._take_out([*steps, *(sent[name] for name in files & sent.keys())])
            raise

    def _take_out(self, steps: Iterable[Step]) -> None:
        for step in steps:
            self._plan.steps.pop(step.target, None)
            self._plan.left_behind.append(step.source.location)

    def _flaw(self, mark: Step, format: Format, old: set[str]) -> str | None:
        """Say why a source cannot replace the checkpoint that has these files."""
        source, steps = mark.source.location, self._plan.steps
        if not (new := set(map(source.parent.child, files_if_whole(source, format)))):
            return "it is not whole"
        sent = {s.source.location for s in self._below(mark.target).values() if s.target in steps}
        if lacking := new - sent:
            return f"{min(each.name for each in lacking)} is left out"
        # Where any file of the right name is part of a checkpoint, an old one would join the new.
        files = map(mark.target.parent.child, old)
        staying = [each for each in files if each not in steps and each not in self._doomed]
        if format.is_folder and format.suffixes and staying:
            return f"it has no {min(each.name for each in staying)}"
        return None

    def _publish(self, is_stuck: Callable[[Location], bool], mark: Step) -> None:
        source = mark.source.location
        fence = self._fences.get(mark.target)
        is_absent = bool(fence and not fence.marks[mark.target])
        mark = replace(mark, need="copy", old=None) if is_absent else mark
        with self._journal.attempt(source):
            if mark.need == "keep" or self._copier.is_equal(mark):
                return self._copier.take(mark)
            if is_stuck(source):
                message = "it is left out, since not all of its checkpoint was copied"
                raise FailedPreconditionError(message, uri=source.uri)
            if not is_same_version(source.stat(), mark.source.statistics):
                message = "its checkpoint was saved during the copy; copy it again"
                raise AbortedError(message, uri=source.uri)
            format, mark = mark_format(mark.target.name), replace(mark, need="copy")
            if format and format.suffixes and not is_absent and look(mark.target):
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
            return not self._copier.holds(step, old)
        return bool(old)

    def _stuck(self) -> Callable[[Location], bool]:
        """Return a test of whether a source's mark vouches for something that has failed so far."""
        subjects = (each.subject for each in self._journal.failures)
        failed = [each for each in subjects if isinstance(each, Location)]
        folders = {folder for each in failed for folder in (each, *above(each))}
        missed = {*failed, *self._plan.left_behind}

        def is_stuck(mark: Location) -> bool:
            parts = self._parts.get(mark)
            return mark.parent in folders and not (parts and missed.isdisjoint(parts))

        return is_stuck

    def _pattern(self, file: Location) -> str:
        return next((each for each in self._patterns if fnmatchcase(file.name, each)), "")

    def _turn(self, mark: Step) -> tuple[int, int]:
        """Marks go in their format's order, and those of one name from the deepest up."""
        return self._patterns.index(self._pattern(mark.target)), -mark.target.path.count("/")


def _depth(key: tuple[Location, Format]) -> int:
    return key[0].path.count("/")


def _may_be_one_file(one: FileStatistics, other: FileStatistics) -> bool:
    """Two schemes may lead to the same folder, and a source has to keep its marks."""
    return one.length == other.length and one.mtime_nsec // 10**9 == other.mtime_nsec // 10**9
