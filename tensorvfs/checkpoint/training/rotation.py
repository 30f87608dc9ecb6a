"""Which checkpoints of one name a training folder lists, and which it deletes."""

from __future__ import annotations

import math
import ntpath
import re
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count

from tensorvfs.checkpoint import latest, prefixes
from tensorvfs.checkpoint.commit.protocol import Commit
from tensorvfs.checkpoint.commit.slots import CONFLICTS, discard_quietly, make_folder, staging_files
from tensorvfs.checkpoint.formats.tensorflow.layout import INDEX_SUFFIX, V2_LAYOUT
from tensorvfs.checkpoint.formats.tensorflow.remarks import Remarks
from tensorvfs.checkpoint.survey import Survey, read_manifest
from tensorvfs.checkpoint.training.history import RemarksCache
from tensorvfs.checkpoint.training.retention import (
    PERIODIC,
    ROLLBACK,
    Best,
    ranking,
    reason_of,
    rules_among,
)
from tensorvfs.checkpoint.training.state_file import Doomed, Roster, StateFile
from tensorvfs.errors import (
    AbortedError,
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
)
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics
from tensorvfs.filesystem_api.atomic import create_file

_STATE_ATTEMPTS = 10
_MARK_SUFFIX = ".unlisted"


class FolderView:
    """A folder as it was at one time."""

    def __init__(self, folder: Location) -> None:
        try:
            self.state_file = StateFile.read(folder)
            self.listing = Survey(folder, entries=prefixes.listing(folder))
        except PermissionDeniedError as denial:
            if folder.filesystem.guarantees.real_directories:
                raise
            raise PermissionDeniedError(
                "a training folder has to be listed and read, which takes s3:ListBucket and "
                f"s3:GetObject on S3, or storage.objects.list and get on GCS: {denial.message}",
                uri=folder.uri,
            ) from denial
        self.roster = roster = Roster()
        """Without the checkpoints that are gone, or lie in another folder."""
        if state := self.state_file.state:
            paths = self.state_file.paths
            times = dict(zip(paths[:-1], state.all_model_checkpoint_timestamps, strict=False))
            for written in paths:
                name = ntpath.basename(written)
                if self.index(name) and (name == written or self._leads_here(written)):
                    roster.saved_at.pop(name, None)  # The latest is last, wherever it is listed.
                    roster.saved_at[name] = times.get(written, self.modified_at(name))
            self.roster = roster = Roster.of(state, roster.saved_at)
            roster.pruning = {n: d for n, d in roster.pruning.items() if self._is_unfinished(n, d)}

    def index(self, name: str) -> FileStatistics | None:
        return self.listing.files.get(name + INDEX_SUFFIX)

    def modified_at(self, name: str) -> float:
        return self.listing.files[name + INDEX_SUFFIX].mtime_nsec / 1e9

    def files_of(self, name: str) -> dict[str, FileStatistics]:
        """Return a checkpoint's shards, of any save, and its companions."""
        saves = self.listing.saves(V2_LAYOUT).get(name, {}).values()
        return self.listing.among([*chain.from_iterable(saves), *V2_LAYOUT.companions(name)])

    def has_shards(self, name: str) -> bool:
        """Tell whether all the shards of some save of a name are there."""
        saves = self.listing.saves(V2_LAYOUT).get(name, {})
        return any(len(shards) == total for total, shards in saves.items())

    def _leads_here(self, written: str) -> bool:
        if found := latest.find_written(self.listing.folder, written):
            found.close()
        return found is not None and found.location.parent.canonical() == self.listing.folder

    def _is_unfinished(self, name: str, doomed: Doomed) -> bool:
        """Tell whether a doomed checkpoint is still there, in whole or part, and not put back."""
        if name in self.roster.saved_at:
            return False
        if not (index := self.index(name)):
            return any(map(doomed.has, self.files_of(name).values()))
        noted = self.listing.files.get(self.state_file.location.name, index)
        return doomed.has_index(index) and index.mtime_nsec <= noted.mtime_nsec


@dataclass(frozen=True)
class Rotation:
    folder: Location
    checkpoint_name: str
    max_to_keep: int | None
    keep_best: Best | None = None
    keep_every: int | None = None
    _remarks: RemarksCache = field(default_factory=RemarksCache, compare=False)

    # Looking

    def survey(self) -> FolderView:
        return FolderView(self.folder)

    def name(self, number: int) -> str:
        return f"{self.checkpoint_name}-{number}"

    def number(self, name: str) -> int:
        """Return a checkpoint's number, or -1 if it has another name."""
        match = re.fullmatch(rf"{re.escape(self.checkpoint_name)}-([0-9]+)", name)
        return int(match[1]) if match else -1

    def current(self, view: FolderView) -> list[str]:
        """Return our checkpoints that are not set aside, oldest first."""
        return self._current(view.roster) if view.state_file.state else self._unlisted(view)

    def remarks(self, view: FolderView, names: Iterable[str]) -> Mapping[str, Remarks | None]:
        return self._remarks.read(view.listing, names)

    def resumable(self) -> str | None:
        """Return the checkpoint to go on from, even if it is listed but missing."""
        view = self.survey()
        if own := self._own(map(ntpath.basename, view.state_file.paths)):
            return own[-1]
        if not view.listing.files:
            latest.require_store(self.folder)
        # The first save may have been killed just before it was listed.
        return next(reversed(self._unlisted(view)), None)

    def best(self) -> str | None:
        """Return the best checkpoint by our rule, or else by the one that the state file notes."""
        view = self.survey()
        kept, current = view.roster.kept, self.current(view)
        noted = chain.from_iterable(kept[name] for name in self._own(kept))
        rules = [self.keep_best] if self.keep_best else rules_among(noted)
        if len(rules) > 1:
            named = " and ".join(f"{each.mode} {each.metric!r}" for each in rules)
            message = f"checkpoints were kept by {named}; choose one with keep_best"
            raise InvalidArgumentError(message, uri=self.folder.uri)
        if not rules:
            return None
        remarks = self.remarks(view, current)
        # If the best is damaged, loading it should fail, and not quietly give the second best.
        unread = [n for n in current if not remarks[n] and reason_of(rules[0]) in kept.get(n, ())]
        return next(iter(unread or ranking(rules[0], remarks)), None)

    def find(self, number: int, view: FolderView) -> str:
        """Return the name of the checkpoint with a number, whether or not it is listed."""
        there = [*self._own(view.roster.saved_at), *self._unlisted(view)]
        for name in there:
            if self.number(name) == number:
                return name
        numbers = prefixes.name_list([str(n) for n in sorted(map(self.number, there))[::-1]])
        raise NotFoundError(
            f"there is no checkpoint {number}; the folder has {numbers or 'none'}",
            uri=self.folder.child(self.name(number)).uri,
        )

    def next_number(self, view: FolderView) -> int:
        # A V2 index, even a renamed one, a V1 file or a V1 shard.
        ending = r"(?:(?:\D.*)?\.index.*|-\d+-of-\d+)?"
        numbered = re.compile(rf"{re.escape(self.checkpoint_name)}-([0-9]+){ending}")
        matches = filter(None, map(numbered.fullmatch, view.listing.files))
        # Shards that the state file lists were a whole checkpoint once.
        listed = filter(view.files_of, map(ntpath.basename, view.state_file.paths))
        return 1 + max([0, *(int(match[1]) for match in matches), *map(self.number, listed)])

    # Changing

    def announce(self, name: str, before: FolderView) -> None:
        """Mark a save as ours if, were it killed before it is listed, its number would not tell."""
        reasons = before.roster.kept.get(name)
        if reasons and name in self._current(before.roster)[:-1]:
            raise FailedPreconditionError(
                f"an earlier step is kept under this number ({', '.join(sorted(reasons))}); resume "
                "from the latest, roll back to a step before it, or use another folder",
                uri=self.folder.child(name).uri,
            )
        highest, number = self._highest(before.roster), self.number(name)
        is_known_by_number = number == 1 if highest is None else number > highest
        if self.max_to_keep and not is_known_by_number and not before.index(name):
            make_folder(self.folder)
            staging = staging_files(self.folder, [name + _MARK_SUFFIX])
            mark = self.folder.child(name + _MARK_SUFFIX)
            with create_file(mark.filesystem, mark.path, replace_link=True) as file:
                file.sync()
            discard_quietly(self.folder, staging)

    def add(self, name: str, before: FolderView) -> None:
        """List a checkpoint whose save began at that view, and delete those it pushes out."""
        # The state changes first, so that it never names a deleted checkpoint.
        view, roster = self._update(partial(self._with_save, name, before))
        for old in (pruned := self._own(roster.pruning)):
            if self._delete(old, roster.pruning[old], view):
                del roster.pruning[old]
        if pruned:
            with suppress(*CONFLICTS):  # Whoever came between has looked at the files anew.
                self._forget_notes(view.state_file, roster)
        marked = (each for each in self._marked(view) if self.number(each) <= self.number(name))
        view.listing.delete(each + _MARK_SUFFIX for each in marked)
        if pruned:
            self._warn_of_absent_metric(view, roster)

    def roll_back(self, number: int) -> str:
        """Make a checkpoint the latest, set the later ones aside, and return its name."""
        view, _ = self._update(partial(self._rolled_back, number))
        return self.find(number, view)

    def _update(self, change: Callable[[FolderView], Roster]) -> tuple[FolderView, Roster]:
        for attempt in count(1):
            try:
                roster = change(view := self.survey())
                view.state_file = view.state_file.replace(roster)
                break
            except CONFLICTS:
                if attempt == _STATE_ATTEMPTS:
                    raise
        return view, roster

    def _forget_notes(self, written: StateFile, roster: Roster) -> None:
        now = written if written.version else StateFile.read(self.folder)
        if now.state == written.state:
            now.replace(roster)

    def _with_save(self, name: str, before: FolderView, now: FolderView) -> Roster:
        roster, number = deepcopy(now.roster), self.number(name)
        saved_at = roster.saved_at
        # A slow save must not push out the later ones of another process.
        later = {
            each: saved_at.pop(each)
            for each in self._current(roster)
            if self.number(each) > number and before.roster.saved_at.get(each) != saved_at[each]
        }
        self._adopt_orphans(roster, now, below=number)
        now.listing.look_at([name + INDEX_SUFFIX])
        # That process may even have pruned it already.
        is_doomed = roster.pruning.get(name) not in (None, before.roster.pruning.get(name))
        if now.index(name) and not is_doomed:
            roster.pruning.pop(name, None)
            if roster.aside.pop(name, None):
                roster.kept.pop(name, None)
            saved_at.pop(name, None)
            saved_at[name] = time.time()
        elif not later:
            message = "another process deleted this checkpoint as soon as it was saved"
            raise AbortedError(message, uri=self.folder.child(name).uri)
        saved_at |= later
        self._note_reasons(roster, now)
        self._prune(roster, now)
        return roster

    def _note_reasons(self, roster: Roster, view: FolderView) -> None:
        """Note what our settings keep. What other settings kept is not ours to release."""
        current = self._current(roster)
        for name in current:
            if self.keep_every and self.number(name) % self.keep_every == 0:
                roster.kept.setdefault(name, set()).add(PERIODIC)
        if self.keep_best:
            reason, remarks = reason_of(self.keep_best), self.remarks(view, current)
            remarks = {name: each for name, each in remarks.items() if view.has_shards(name)}
            for name in filter(remarks.get, current):  # One that cannot be read may be the best.
                roster.kept.get(name, set()).discard(reason)
            for name in ranking(self.keep_best, remarks):
                roster.kept.setdefault(name, set()).add(reason)

    def _prune(self, roster: Roster, view: FolderView) -> None:
        for name in self._own(roster.saved_at)[: -self.max_to_keep] if self.max_to_keep else ():
            if roster.kept.get(name) and name not in roster.aside:
                roster.preserved_until = max(roster.preserved_until, roster.saved_at[name])
            elif index := view.index(name):
                roster.pruning[name] = Doomed.of(index, view.files_of(name))
                del roster.saved_at[name]
        # A note outlives its checkpoint until the run is past it, for the sake of _highest.
        newest = max(map(self.number, self._current(roster)), default=-1)
        for name in self._own(roster.aside):
            if name not in roster.saved_at and self.number(name) < newest:
                del roster.aside[name]

    def _rolled_back(self, number: int, view: FolderView) -> Roster:
        name, roster = self.find(number, view), deepcopy(view.roster)
        self._require_whole(name, view)
        saved_at, aside = roster.saved_at, roster.aside
        self._adopt_orphans(roster, view)
        own = self._own(saved_at)
        later = {each for each in [*own, *self._unlisted(view)] if self.number(each) > number}
        earlier, regained = own[: own.index(name)] if name in own else own, []
        if rollback := aside.pop(name, None):  # This undoes that rollback, up to here.
            regained = [each for each in earlier if aside.get(each) == rollback]
            later.update(e for e in own if saved_at[e] > saved_at.get(name, math.inf))
            for each in regained:
                del aside[each]
        else:
            later.update(own[len(earlier) + 1 :])
        serial = next(str(n) for n in count(1) if str(n) not in view.roster.aside.values())
        for each in sorted(later, key=self.number):
            aside.setdefault(each, serial)
        saved_at.setdefault(name, view.modified_at(name))
        roster.kept.setdefault(name, set()).add(ROLLBACK)
        order = sorted(saved_at, key=lambda n: (n not in aside, n == name, n in regained))
        roster.saved_at = {each: saved_at[each] for each in order}
        return roster

    def _require_whole(self, name: str, view: FolderView) -> None:
        manifest = read_manifest(self.folder.child(name + INDEX_SUFFIX), V2_LAYOUT)
        if not (manifest and manifest.content):
            fault = "its index cannot be read"
        elif missing := sorted(set(manifest.files) - set(view.listing.among(manifest.files))):
            fault = f"it lacks {prefixes.name_list(missing)}"
        else:
            return
        raise DataLossError(fault, operation="roll_back", uri=self.folder.child(name).uri)

    def _delete(self, name: str, doomed: Doomed, view: FolderView) -> bool:
        """Delete the very files that were doomed. Return False if the name was saved again."""
        commit = Commit(self.folder, name, V2_LAYOUT, view.listing)
        if commit.old and not doomed.has_index(commit.old.statistics):
            return False
        newer = [n for n, each in view.files_of(name).items() if not doomed.has(each)]
        return commit.retire(spare=() if commit.old else newer, takes_strays=True)

    def _warn_of_absent_metric(self, view: FolderView, roster: Roster) -> None:
        """It may be misspelt, or only not measured yet, so this cannot be an error."""
        if self.keep_best:
            remarks = filter(None, self.remarks(view, self._current(roster)).values())
            given = sorted({metric for each in remarks for metric in each.metrics})
            if given and self.keep_best.metric not in given:
                warnings.warn(
                    f"keep_best keeps nothing so far: no checkpoint in {self.folder} has the "
                    f"metric {self.keep_best.metric!r}, only {prefixes.name_list(given)}",
                    stacklevel=1,
                )

    # Whose checkpoints they are

    def _own(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.number(name) >= 0]

    def _current(self, roster: Roster) -> list[str]:
        return [name for name in self._own(roster.saved_at) if name not in roster.aside]

    def _highest(self, roster: Roster) -> int | None:
        """Return the highest number that the run is known to have reached."""
        return max(map(self.number, self._own([*roster.saved_at, *roster.aside])), default=None)

    def _unlisted(self, view: FolderView) -> list[str]:
        """Return ours that are neither listed nor being deleted, in order of number."""
        whole = map(V2_LAYOUT.checkpoint_name, filter(V2_LAYOUT.is_manifest, view.listing.files))
        known = {*view.roster.saved_at, *view.roster.pruning}
        return sorted(self._own(name for name in whole if name not in known), key=self.number)

    def _marked(self, view: FolderView) -> list[str]:
        marks = (name for name in view.listing.files if name.endswith(_MARK_SUFFIX))
        return self._own(name.removesuffix(_MARK_SUFFIX) for name in marks)

    def _adopt_orphans(self, roster: Roster, view: FolderView, below: float = math.inf) -> None:
        """List the saves that were killed just before they could list themselves.

        Any other unlisted checkpoint was put here, or kept, by someone else.
        """
        unlisted = [each for each in self._unlisted(view) if self.number(each) < below]
        ours, highest = set(self._marked(view)), self._highest(view.roster)
        if highest is not None:
            ours.update(each for each in unlisted if self.number(each) > highest)
        elif set(unlisted) - ours == {self.name(1)}:
            ours.add(self.name(1))
        for each in filter(ours.__contains__, unlisted):
            roster.saved_at[each] = view.modified_at(each)
            roster.aside.pop(each, None)  # Such a note was on an earlier save of that number.
