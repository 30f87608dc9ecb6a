"""Which checkpoints of one name a training folder lists, and which it deletes."""

from __future__ import annotations

import math
import time
import warnings
from bisect import insort
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count

from tensorvfs.checkpoint.checkpoint import was_opened
from tensorvfs.checkpoint.commit.protocol import Commit
from tensorvfs.checkpoint.commit.slots import CONFLICTS
from tensorvfs.checkpoint.formats.tensorflow.layout import INDEX_SUFFIX, V2_LAYOUT
from tensorvfs.checkpoint.model.names import UNLISTED_SUFFIX
from tensorvfs.checkpoint.prefixes import name_list
from tensorvfs.checkpoint.survey import read_manifest
from tensorvfs.checkpoint.training.gc import marked
from tensorvfs.checkpoint.training.retention import (
    PERIODIC,
    ROLLBACK,
    Best,
    RemarksCache,
    best_among,
    ranking,
    reason_of,
    rules_among,
)
from tensorvfs.checkpoint.training.roster import Doomed, Head, Roster, read_state
from tensorvfs.errors import (
    AbortedError,
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    OpError,
)
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api.versions import is_same_version

_STATE_ATTEMPTS = 10


@dataclass
class Rotation:
    folder: Location
    checkpoint_name: str
    max_to_keep: int | None
    keep_best: Best | None
    keep_every: int | None
    remarks: RemarksCache = field(default_factory=RemarksCache)
    head: Head | None = None
    """The checkpoint that this job goes on from, having saved it, resumed or rolled back to it."""
    last_saved: str = ""

    def roster(self) -> Roster:
        return Roster(self.folder, self.checkpoint_name)

    def best(self) -> str | None:
        """Return the best checkpoint by our rule, or else by the one that the state file notes."""
        run = self.roster()
        noted = chain.from_iterable(run.kept[name] for name in run.own(run.kept))
        if not (rules := [self.keep_best] if self.keep_best else rules_among(noted)):
            return None
        if len(rules) > 1:
            named = " and ".join(f"{each.mode} {each.metric!r}" for each in rules)
            message = f"checkpoints were kept by {named}; choose one with keep_best"
            raise InvalidArgumentError(message, uri=self.folder.uri)
        remarks = self.remarks.read(run.listing, run.current())
        return next(iter(best_among(rules[0], remarks, run.kept)), None)

    def repeats(self, name: str, run: Roster) -> bool:
        """Tell whether a save would repeat the latest step, which this job has saved or loaded."""
        is_latest = run.current()[-1:] == [name]
        return is_latest and (name == self.last_saved or was_opened(self.folder.child(name).uri))

    def admit(self, name: str, before: Roster, is_repeat: bool, is_numbered: bool) -> None:
        """Check that a save may begin."""
        self._require_no_rollback(before)
        listed, number = before.listed(), before.number(name)
        is_behind = bool(listed) and number < before.number(listed[-1])
        if listed and self.head and listed[-1] not in (self.head.name, self.last_saved):
            is_ahead = is_numbered and number > before.number(listed[-1])
            if is_behind or not (is_ahead or self._may_take_turns(self.head, before)):
                raise AbortedError(
                    f"another job has taken the run on to {listed[-1]}, which this save would "
                    "undo; stop this job, or call load_state() to resume from there",
                    uri=self.folder.child(name).uri,
                )
        if (reasons := before.kept.get(name)) and name in listed and not is_repeat:
            raise FailedPreconditionError(
                f"a step is kept under this number ({', '.join(sorted(reasons))}); resume from "
                "the latest with load_state, roll back to the step that you want to go on from, "
                "or use another folder",
                uri=self.folder.child(name).uri,
            )
        if is_behind:
            warnings.warn(
                f"{name} is saved after {listed[-1]} in {self.folder}, and becomes the latest. Did "
                "the job forget to resume? Pruning spares the higher steps until it passes them; "
                "to go back on purpose, call roll_back first",
                stacklevel=1,
            )

    def _may_take_turns(self, head: Head, run: Roster) -> bool:
        """A job's own child may have made the latest save, or TensorFlow's manager for it."""
        (latest,) = self.remarks.read(run.listing, run.listed()[-1:]).values()
        return not head.origin.is_here() or bool(latest and latest.non_finite is None)

    def publish(self, commit: Commit, index: bytes, before: Roster) -> None:
        """Commit a save under a mark, by which it is known as ours if it is killed just after."""
        if not self.max_to_keep or before.index(commit.name):
            return commit.publish(index)
        try:
            mark = self.folder.child(commit.name + UNLISTED_SUFFIX)
            mark.filesystem.new_writable_file(mark.path).close()  # The commit syncs the folder.
            commit.publish(index)
        except Exception:
            commit.abort()
            with suppress(OpError):
                _clear_marks(self.roster())
            raise

    def add(self, name: str, before: Roster) -> None:
        """List a checkpoint whose save began at that roster, and delete those it pushes out."""
        self.last_saved = name
        # The state changes first, so that it never names a deleted checkpoint.
        run = self._update(partial(self._list_save, name, before))
        self._require_no_rollback(run)
        self.head = run.head(name)
        _clear_marks(run)
        for old in (pruned := run.own(run.pruning)):
            if self._delete(old, run):
                del run.pruning[old]
        if pruned:
            with suppress(*CONFLICTS):  # Whoever came between has looked at the files anew.
                self._forget_notes(run)
            self._warn_of_absent_metric(run)

    def roll_back(self, number: int) -> str:
        """Make a checkpoint the latest, set the later ones aside, and return its name."""
        self.head = self._update(partial(_roll_back, number)).head()
        return self.head.name

    def _overruling_rollback(self, run: Roster) -> str | None:
        """Return the rollback that has moved the run away from this job's step, if one has."""
        ours, now = self.head, run.head()
        if not ours or now.rollback in ("", ours.rollback):
            return None
        if (now.name, now.time) == (ours.name, ours.time):
            self.head = now
            return None
        return run.aside.get(ours.name, now.rollback)

    def _require_no_rollback(self, run: Roster) -> None:
        if self.head and self._overruling_rollback(run):
            done = "set aside" if self.head.name in run.aside else "moved the run away from"
            raise FailedPreconditionError(
                f"a rollback has {done} {self.head.name or 'the start'}, which this job goes on "
                "from; restart the job or call load_state() to resume, or roll back to that step "
                "to undo it",
                uri=self.folder.uri,
            )

    def _update(self, change: Callable[[Roster], None]) -> Roster:
        for attempt in count(1):
            try:
                change(run := self.roster())
                run.write()
                break
            except CONFLICTS:
                if attempt == _STATE_ATTEMPTS:
                    raise
        return run

    def _forget_notes(self, run: Roster) -> None:
        state, run.version = (run.state, run.version) if run.version else read_state(self.folder)
        if state == run.state:
            run.write()

    def _list_save(self, name: str, before: Roster, run: Roster) -> None:
        number, saved_at = run.number(name), run.saved_at
        if rollback := self._overruling_rollback(run):  # It came during the save, and covers it.
            if run.index(name) and name not in run.listed():
                _disown(name, run)
                run.run_before.get(rollback, []).append(name)
                run.aside[name], saved_at[name] = rollback, time.time()
                run.saved_at = dict(sorted(saved_at.items(), key=lambda e: e[0] not in run.aside))
            return
        _adopt_orphans(run, below=number)
        # A slow save must not push out the later ones of another process.
        later = {
            each: saved_at.pop(each)
            for each in run.listed()
            if run.number(each) > number and before.saved_at.get(each) != saved_at[each]
        }
        run.listing.look_at([name + INDEX_SUFFIX])
        # That process may even have pruned it already.
        is_doomed = run.pruning.get(name) not in (None, before.pruning.get(name))
        if run.index(name) and not is_doomed:
            run.pruning.pop(name, None)
            _disown(name, run)
            saved_at.pop(name, None)
            saved_at[name] = time.time()
        elif not later:
            message = "another process deleted this checkpoint as soon as it was saved"
            raise AbortedError(message, uri=self.folder.child(name).uri)
        saved_at |= later
        self._note_reasons(run)
        self._prune(run)

    def _note_reasons(self, run: Roster) -> None:
        """Note what our settings keep. What other settings kept is not ours to release."""
        for name in run.listed():
            if self.keep_every and run.number(name) % self.keep_every == 0:
                run.kept.setdefault(name, set()).add(PERIODIC)
        if self.keep_best:
            reason, remarks = (
                reason_of(self.keep_best),
                self.remarks.read(run.listing, run.listed()),
            )
            # One that cannot be read, or lacks a shard, may be the best, and keeps its note.
            sound = {name: each for name, each in remarks.items() if each and run.has_shards(name)}
            for name in sound:
                run.kept.get(name, set()).discard(reason)
            for name in ranking(self.keep_best, sound):
                run.kept.setdefault(name, set()).add(reason)

    def _prune(self, run: Roster) -> None:
        latest = run.number(run.listed()[-1])
        for name in run.own(run.saved_at)[: -self.max_to_keep] if self.max_to_keep else ():
            # A step above the latest may be the real run, which this job forgot to resume.
            if (run.kept.get(name) or run.number(name) > latest) and name not in run.aside:
                run.preserved_until = max(run.preserved_until, run.saved_at[name])
            elif index := run.index(name):
                run.pruning[name] = Doomed.of(index, run.files_of(name))
                del run.saved_at[name]
        # A note outlives its checkpoint until the run is past it, for the sake of ``highest``.
        newest = max(map(run.number, run.listed()), default=-1)
        for name in run.own(run.aside):
            if name not in run.saved_at and run.number(name) < newest:
                del run.aside[name]

    def _delete(self, name: str, run: Roster) -> bool:
        """Delete the very files that were doomed. Return False if the name was saved again."""
        commit, doomed = Commit(self.folder, name, V2_LAYOUT, run.listing), run.pruning[name]
        if commit.old and not doomed.has_index(commit.old.statistics):
            return False
        newer = [n for n, each in run.files_of(name).items() if not doomed.has(each)]
        return commit.retire(spare=() if commit.old else newer, takes_strays=True)

    def _warn_of_absent_metric(self, run: Roster) -> None:
        """It may be misspelt, or only not measured yet, so this cannot be an error."""
        if self.keep_best:
            remarks = filter(None, self.remarks.read(run.listing, run.listed()).values())
            given = sorted({metric for each in remarks for metric in each.metrics})
            if given and self.keep_best.metric not in given:
                warnings.warn(
                    f"keep_best keeps nothing so far: no checkpoint in {self.folder} has the "
                    f"metric {self.keep_best.metric!r}, only {name_list(given)}",
                    stacklevel=1,
                )


def _clear_marks(run: Roster) -> None:
    """Delete the marks of the saves that have been listed, or that can no longer commit."""
    marks, known = run.own(marked(run.listing, UNLISTED_SUFFIX)), {*run.saved_at, *run.pruning}
    with suppress(OpError):  # They stay for the next save.
        run.listing.delete(m + UNLISTED_SUFFIX for m in marks if m in known or not run.files_of(m))


def _roll_back(number: int, run: Roster) -> None:
    """Make the run consist of a checkpoint and its past, and set all else aside."""
    name, saved_at, aside = run.find(number), run.saved_at, run.aside
    _require_whole(name, run)
    _adopt_orphans(run)
    serials = filter(str.isdecimal, [*run.rolled_back.values(), *aside.values()])
    # TensorFlow drops our notes. Counting on from its last save's time, serials rise all the same.
    times = (int(each * 1000) for each in saved_at.values() if 0 < each < 1e12)
    serial = str(1 + max([0, *map(int, serials), *times]))
    old, new = run.listed(), [*run.past(name), name]
    places = {each: place for place, each in enumerate(new)}
    left = [each for each in old if each not in places]
    for each in [*left, *(each for each in run.unlisted() if run.number(each) > number)]:
        aside.setdefault(each, serial)
    for each in new:
        aside.pop(each, None)
    if new != old or serial in aside.values():
        run.rolled_back[run.checkpoint_name] = serial
        run.run_before[serial] = old
    if name not in saved_at:  # Such as TensorFlow leaves. It led to the higher steps.
        saved_at[name] = run.modified_at(name)
        for steps in filter(run.own, run.run_before.values()):
            insort(steps, name, key=run.number)
    run.kept.setdefault(name, set()).add(ROLLBACK)
    order = sorted(saved_at, key=lambda each: (each not in aside, places.get(each, -1)))
    run.saved_at = {each: saved_at[each] for each in order}


def _disown(name: str, run: Roster) -> None:
    """Drop the notes on a step that was set aside, since another save has taken its number."""
    if run.aside.pop(name, None):
        run.kept.pop(name, None)
        run.run_before = {k: [n for n in old if n != name] for k, old in run.run_before.items()}


def _require_whole(name: str, run: Roster) -> None:
    manifest = read_manifest(run.folder.child(name + INDEX_SUFFIX), V2_LAYOUT)
    if not (manifest and manifest.content):
        fault = "its index cannot be read"
    elif missing := sorted(set(manifest.files) - set(run.listing.among(manifest.files))):
        fault = f"it lacks {name_list(missing)}"
    else:
        return
    if not (
        manifest and (listed := run.index(name)) and is_same_version(manifest.statistics, listed)
    ):
        raise AbortedError("another job has saved or pruned it", uri=run.folder.child(name).uri)
    raise DataLossError(fault, operation="roll_back", uri=run.folder.child(name).uri)


def _adopt_orphans(run: Roster, below: float = math.inf) -> None:
    """List the saves that were killed just before they could list themselves.

    Any other unlisted checkpoint was put here, or kept, by someone else.
    """
    unlisted = [each for each in run.unlisted() if run.number(each) < below]
    marks, highest = set(marked(run.listing, UNLISTED_SUFFIX)), run.highest()
    is_first = highest < 0 and set(unlisted) - marks == {f"{run.checkpoint_name}-1"}
    for name in unlisted:
        if name in marks or is_first or run.number(name) > highest >= 0:
            run.saved_at[name] = run.modified_at(name)
            run.aside.pop(name, None)  # Such a note was on an earlier save of that number.
