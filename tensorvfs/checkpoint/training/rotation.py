"""Which checkpoints of one name a training folder lists, and which it deletes."""

from __future__ import annotations

import ntpath
import re
import time
from dataclasses import dataclass
from itertools import chain

from tensorvfs.checkpoint import latest, prefixes
from tensorvfs.checkpoint.commit.protocol import Commit
from tensorvfs.checkpoint.commit.slots import CONFLICTS, discard_quietly, make_folder, staging_files
from tensorvfs.checkpoint.formats.tensorflow.layout import INDEX_SUFFIX, V2_LAYOUT
from tensorvfs.checkpoint.formats.tensorflow.state import CheckpointState
from tensorvfs.checkpoint.survey import Survey
from tensorvfs.checkpoint.training.state_file import Doomed, StateFile
from tensorvfs.errors import PermissionDeniedError
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics
from tensorvfs.filesystem_api.atomic import create_file

_STATE_ATTEMPTS = 10
_MARK_SUFFIX = ".unlisted"


@dataclass
class FolderView:
    """A folder as it was at one time."""

    state_file: StateFile
    listing: Survey
    saved_at: dict[str, float]
    """The listed checkpoints of any name that lie in this very folder, oldest first."""

    @property
    def files(self) -> dict[str, FileStatistics]:
        return self.listing.files

    def files_of(self, name: str) -> dict[str, FileStatistics]:
        """Return a checkpoint's shards, of any save, and its companions."""
        saves = self.listing.saves(V2_LAYOUT).get(name, {}).values()
        return self.listing.among([*chain.from_iterable(saves), *V2_LAYOUT.companions(name)])


@dataclass(frozen=True)
class Rotation:
    folder: Location
    checkpoint_name: str
    max_to_keep: int | None

    def survey(self) -> FolderView:
        try:
            state_file = StateFile.read(self.folder)
            files, saved_at = prefixes.listing(self.folder), {}
        except PermissionDeniedError as denial:
            if self.folder.filesystem.guarantees.real_directories:
                raise
            raise PermissionDeniedError(
                "a training folder has to be listed and read, which takes s3:ListBucket and "
                f"s3:GetObject on S3, or storage.objects.list and get on GCS: {denial.message}",
                uri=self.folder.uri,
            ) from denial
        if state := state_file.state:
            listed = state.all_model_checkpoint_paths
            times = dict(zip(listed, state.all_model_checkpoint_timestamps, strict=False))
            for written in (*listed, state.model_checkpoint_path):
                name = ntpath.basename(written)
                index = files.get(name + INDEX_SUFFIX)
                if index and (name == written or self._leads_here(written)):
                    saved_at[name] = times.get(written, index.mtime_nsec / 1e9)
        return FolderView(state_file, Survey(self.folder, entries=files), saved_at)

    def is_own(self, name: str) -> bool:
        return self._number(name) >= 0

    def own(self, survey: FolderView) -> list[str]:
        return list(filter(self.is_own, survey.saved_at))

    def resumable(self) -> str | None:
        """Give the checkpoint to go on from. One that is listed but missing is given too."""
        survey = self.survey()
        state = survey.state_file.state
        listed = [*state.all_model_checkpoint_paths, state.model_checkpoint_path] if state else []
        if own := list(filter(self.is_own, map(ntpath.basename, listed))):
            return own[-1]
        if not survey.files:
            latest.require_store(self.folder)
        # The first save may have been killed just before it was listed.
        return next(reversed(self.unlisted(survey)), None)

    def unlisted(self, survey: FolderView) -> list[str]:
        """Return the checkpoints of our name that no state file lists, in order of number."""
        whole = (V2_LAYOUT.checkpoint_name(n) for n in survey.files if V2_LAYOUT.is_manifest(n))
        own = (each for each in whole if self.is_own(each) and each not in survey.saved_at)
        return sorted(own, key=self._number)

    def next_number(self, survey: FolderView) -> int:
        # A V2 index, even a renamed one, a V1 file or a V1 shard.
        ending = r"(?:(?:\D.*)?\.index.*|-\d+-of-\d+)?"
        numbered = re.compile(rf"{re.escape(self.checkpoint_name)}-([0-9]+){ending}")
        matches = filter(None, map(numbered.fullmatch, survey.files))
        numbers = [int(match[1]) for match in matches]
        if state := survey.state_file.state:  # Shards that it lists were a whole checkpoint once.
            listed = [*state.all_model_checkpoint_paths, state.model_checkpoint_path]
            present = filter(survey.files_of, map(ntpath.basename, listed))
            numbers += map(self._number, present)
        return 1 + max([0, *numbers])

    def announce(self, name: str, before: FolderView) -> None:
        """Mark a first save as ours, since no state file can tell that if it is killed."""
        is_known_by_number = self.own(before) or self._number(name) == 1
        if self.max_to_keep and not is_known_by_number and name + INDEX_SUFFIX not in before.files:
            make_folder(self.folder)
            staging = staging_files(self.folder, [name + _MARK_SUFFIX])
            mark = self.folder.child(name + _MARK_SUFFIX)
            with create_file(mark.filesystem, mark.path, replace_link=True) as file:
                file.sync()
            discard_quietly(self.folder, staging)

    def add(self, name: str, before: FolderView) -> None:
        """List a checkpoint whose save began at that survey, and delete those it pushes out."""
        for attempts_left in reversed(range(_STATE_ATTEMPTS)):
            try:
                survey = self.survey()
                state, pruning = self._next_state(name, before, survey)
                # The state changes first, so that it never names a deleted checkpoint.
                survey.state_file.replace(state, pruning)
                break
            except CONFLICTS:
                if not attempts_left:
                    raise
        for old in filter(self.is_own, pruning):
            self._delete(old, pruning[old], survey)
        survey.listing.delete(each + _MARK_SUFFIX for each in self._marked(survey, up_to=name))

    def _next_state(
        self, name: str, before: FolderView, now: FolderView
    ) -> tuple[CheckpointState, dict[str, Doomed]]:
        pruning = _unfinished_pruning(now)
        # A slow save must not push out the later ones of another process.
        later = {
            each: now.saved_at[each]
            for each in self.own(now)
            if self._number(each) > self._number(name)
            and before.saved_at.get(each) != now.saved_at[each]
        }
        saved_at = {each: when for each, when in now.saved_at.items() if each not in later}
        saved_at |= self._orphans(name, now, pruning)
        if not later:
            saved_at.pop(name, None)
            pruning.pop(name, None)
        if not later or (name not in pruning and name + INDEX_SUFFIX in now.files):
            saved_at.setdefault(name, time.time())
        saved_at |= later
        own = list(filter(self.is_own, saved_at))
        for dropped in own[: -self.max_to_keep] if self.max_to_keep else ():
            pruning[dropped] = Doomed.of(now.files[dropped + INDEX_SUFFIX], now.files_of(dropped))
            del saved_at[dropped]
        names, times, old = list(saved_at), list(saved_at.values()), now.state_file.state
        preserved = (old and old.last_preserved_timestamp) or min(times) - 1
        return CheckpointState(names[-1], names, times, preserved), pruning

    def _orphans(
        self, name: str, survey: FolderView, pruning: dict[str, Doomed]
    ) -> dict[str, float]:
        """Give what was committed since the state was last written, but never listed."""
        unlisted = (each for each in self.unlisted(survey) if each not in pruning)
        earlier = [each for each in unlisted if self._number(each) < self._number(name)]
        if listed := self.own(survey):
            newest = max(map(self._number, listed))
            orphans = [each for each in earlier if self._number(each) > newest]
        else:  # Anything but marked saves and a lone number 1 was put here by someone else.
            marked = self._marked(survey, up_to=name)
            unmarked = [self._number(each) for each in earlier if each not in marked]
            orphans = [each for each in earlier if each in marked or unmarked == [1]]
        return {each: survey.files[each + INDEX_SUFFIX].mtime_nsec / 1e9 for each in orphans}

    def _marked(self, survey: FolderView, up_to: str) -> list[str]:
        names = (n.removesuffix(_MARK_SUFFIX) for n in survey.files if n.endswith(_MARK_SUFFIX))
        return [each for each in names if 0 <= self._number(each) <= self._number(up_to)]

    def _delete(self, name: str, doomed: Doomed, survey: FolderView) -> None:
        """Delete the very files that were doomed, and none of a later save under that name."""
        commit = Commit(self.folder, name, V2_LAYOUT, survey.listing)
        if not commit.old or doomed.has_index(commit.old.statistics):
            newer = [n for n, each in survey.files_of(name).items() if not doomed.has(each)]
            commit.retire(spare=() if commit.old else newer, takes_strays=True)

    def _number(self, name: str) -> int:
        """Give a checkpoint's number, or -1 if it has another name."""
        match = re.fullmatch(rf"{re.escape(self.checkpoint_name)}-([0-9]+)", name)
        return int(match[1]) if match else -1

    def _leads_here(self, written: str) -> bool:
        found = latest.find_written(self.folder, written)
        if found:
            found.close()
        return found is not None and found.location.parent.canonical() == self.folder


def _unfinished_pruning(survey: FolderView) -> dict[str, Doomed]:
    """Return the notes whose checkpoints are still there, in whole or part, and not put back."""
    return {
        name: doomed
        for name, doomed in survey.state_file.pruning.items()
        if name not in survey.saved_at
        if (
            doomed.has_index(index)
            if (index := survey.files.get(name + INDEX_SUFFIX))
            else any(map(doomed.has, survey.files_of(name).values()))
        )
    }
