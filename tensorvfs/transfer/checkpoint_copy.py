"""Copying a checkpoint so that the one at the target opens at every moment.

1. Copy the data files whose names the old manifest does not use, and stage the others.
2. If there are others, link the old data to spare names, and point the old manifest at those.
3. Publish the staged files.
4. Confirm that the source is still one save, and publish its manifest. This is the commit.
5. Delete the spare names.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace

from tensorvfs.files.copying import is_native, may_be_its_source
from tensorvfs.filesystem_api import FileStatistics
from tensorvfs.filesystem_api.errors import (
    AbortedError,
    DataLossError,
    FailedPreconditionError,
    NotFoundError,
    PermissionDeniedError,
)
from tensorvfs.filesystem_api.versions import is_same_version
from tensorvfs.transfer import manifests
from tensorvfs.transfer.copier import ATTEMPTS, Copier
from tensorvfs.transfer.groups import Group
from tensorvfs.transfer.manifests import Manifest
from tensorvfs.transfer.occupants import occupant_of
from tensorvfs.transfer.plan import Step
from tensorvfs.transfer.spare_names import move_aside
from tensorvfs.transfer.staging import StagedCopy, Staging


class CheckpointCopy:
    def __init__(self, group: Group, copier: Copier) -> None:
        self.group, self._folder, self._copier = group, group.folder, copier
        self.in_use: set[str] = set()
        """The target's data files that its manifest names."""
        self.is_whole = self.has_vanished = False
        self.waiting: list[Step] = []
        """Strays that would have broken the target's checkpoint."""
        self._name = group.manifest_name
        self.copied: dict[str, FileStatistics] = {}
        self._spare_names: set[str] = set()

    def run(self) -> None:
        for attempt in range(ATTEMPTS):
            try:
                self._attempt(is_listing_fresh=not attempt)
                break
            except (AbortedError, NotFoundError):  # The source was saved again, or pruned.
                if attempt == ATTEMPTS - 1:
                    raise
        if not self.has_vanished:
            self._copier.each(self._take_other, self.group.steps)

    def _attempt(self, is_listing_fresh: bool) -> None:
        old = self._read_old()
        new = self._read_new()
        if new is None:
            return
        if not new.content:
            if self.in_use:
                raise DataLossError(
                    "it is damaged, so the checkpoint at the target stays", uri=new.location.uri
                )
            return
        listed = self._folder.steps.get(self._name)
        is_listing_fresh &= bool(listed and is_same_version(listed.source.statistics, new.version))
        steps = self._steps([*new.data_names, self._name], is_listing_fresh)
        if self._name not in steps:
            raise NotFoundError("it was deleted while it was copied", uri=new.location.uri)
        if self._copier.plan.no_clobber and self._would_clobber(steps):
            return self._leave_alone()
        commit = steps.pop(self._name)
        is_same_manifest = old is not None and old.content == new.content
        is_untouched = all(step.need == "skip" for step in (*steps.values(), commit))
        is_same_save = is_same_manifest and (new.has_checksums or is_untouched)
        pending = self._pending(steps.values(), is_doubted=bool(self.in_use) and not is_same_save)
        whole = (commit, *steps.values())
        if pending and all(may_be_its_source(step.source.location, step.target) for step in whole):
            for step in whole:  # Moving the target's data aside could move the source's.
                self._copier.take(step)
                self.copied[step.target.name] = step.source.statistics
        elif pending or not (is_same_manifest and self._copier.is_current(commit)):
            versions = {name: step.source.statistics for name, step in steps.items()}
            versions[self._name] = new.version
            if old and self.in_use:
                self._require_sound(old, new, versions)
            self._replace(old, new, pending, commit, versions)
        self.in_use, self.is_whole = set(new.data_names), True

    def _read_old(self) -> Manifest | None:
        self.in_use = set()
        try:
            old = manifests.read_manifest(self._folder.target(self._name))
        except (NotFoundError, FailedPreconditionError, PermissionDeniedError):
            return None
        paths = [self._folder.target(name).path for name in old.data_names]
        exist = old.location.filesystem.paths_exist(paths)
        self.in_use = {name for name, found in zip(old.data_names, exist, strict=True) if found}
        return old

    def _read_new(self) -> Manifest | None:
        if not self._folder.wants(self._name):
            return None
        location = self._folder.source(self._name)
        try:
            return manifests.read_manifest(location)
        except NotFoundError:
            listed = self._folder.steps.get(self._name)
            if listed and (listed.source.statistics.is_symlink or not listed.is_in_tree):
                raise
            self.has_vanished = listed is not None and self._name not in self.copied
            self.is_whole = self._name in self.copied
            return None

    def _steps(self, names: list[str], is_listing_fresh: bool) -> dict[str, Step]:
        """Give a step for each of these files that the source has."""
        found = {}

        def find(name: str) -> None:
            with suppress(NotFoundError):  # A shard that holds no tensor may be absent.
                step = self._folder.steps.get(name) if is_listing_fresh else None
                step = step or self._folder.look_again(name)
                copied = self.copied.get(name)
                is_done = copied and is_same_version(copied, step.source.statistics)
                found[name] = replace(step, need="skip") if is_done else step

        self._copier.each(find, names)
        return found

    def _would_clobber(self, steps: dict[str, Step]) -> bool:
        """Half of one save must not join half of another."""
        return any(
            step.old
            and name not in self.copied
            and (name == self._name or not self._copier.is_current(replace(step, need="compare")))
            for name, step in steps.items()
        )

    def _leave_alone(self) -> None:
        steps = self._folder.steps
        for step in self.group.steps:
            steps[step.target.name] = replace(step, need="skip")
        self.is_whole = bool(self.in_use)

    def _pending(self, steps: Iterable[Step], is_doubted: bool) -> list[Step]:
        """Two saves give shards of one name and size, so times do not decide a replacement."""
        pending = []

        def consider(step: Step) -> None:
            if is_doubted and step.need == "skip" and step.target.name not in self.copied:
                step = replace(step, need="compare")
            if self._folder.wants(step.target.name):
                if not self._copier.is_current(step):
                    pending.append(step)
            elif self.in_use and not self._copier.is_current(step):
                raise FailedPreconditionError(
                    f"without {step.target.name} it would break the checkpoint at the target",
                    uri=self._folder.source(self._name).uri,
                )

        self._copier.each(consider, steps)
        return pending

    def _require_sound(
        self, old: Manifest, new: Manifest, versions: dict[str, FileStatistics]
    ) -> None:
        """Many savers replace shards under the old index, so younger ones may not be its own."""
        is_doubted = any(
            versions[name].mtime_nsec >= new.version.mtime_nsec
            for name in new.data_names
            if name in versions
        )
        damage = new.find_damage(is_doubted=is_doubted)
        if damage and not old.find_damage(is_doubted=True):
            self._confirm(versions)
            damage.message += "; the checkpoint at the target stays"
            raise damage

    def _replace(
        self,
        old: Manifest | None,
        new: Manifest,
        pending: list[Step],
        commit: Step,
        versions: dict[str, FileStatistics],
    ) -> None:
        copier = self._copier
        staged: list[tuple[Step, StagedCopy]] = []

        def note(step: Step, version: FileStatistics) -> None:
            if not is_same_version(version, versions[step.target.name]):
                raise self._changed()
            versions[step.target.name] = version

        def start(step: Step) -> None:
            if step.target.name in self.in_use:
                copy = stack.enter_context(copier.staged(step, Staging(True, is_held=True)))
                staged.append((step, copy))
                note(step, copy.version)
            else:
                self._record(step, version := copier.copy(step, is_durable=True))
                note(step, version)

        def publish(pair: tuple[Step, StagedCopy]) -> None:
            copier.publish(*pair)
            self._record(pair[0], pair[1].version)

        with ExitStack() as stack:
            copier.each(start, pending)
            companions = [step for step in self.group.steps if self._is_companion(step)]
            copier.each(self._take_companion, companions)
            staging = Staging(True, copier.plan.no_clobber and not commit.old, is_pinned=True)
            manifest = stack.enter_context(copier.staged(commit, staging))
            note(commit, manifest.version)
            if old and staged:
                self._confirm(versions)
                is_same_save = new.has_checksums and old.content == new.content
                # These copies are made only now, so the source may have changed under them.
                is_late = any(copy.streamed_length for _, copy in staged)
                if not is_same_save or is_late or is_native(new.location, old.location):
                    reserved = {*self.group.names, *new.data_names}
                    self._spare_names.update(move_aside(old, self.in_use, reserved, copier))
                copier.each(publish, staged)
            self._confirm(versions)
            publish((commit, manifest))
        self.in_use = set(new.data_names)
        # A later save may have taken the spare names. What cannot be deleted is only litter.
        if spares := [self._folder.target(name).path for name in self._spare_names - self.in_use]:
            commit.target.filesystem.delete_files(spares)
        self._spare_names.clear()
        self._confirm({self._name: manifest.version})

    def _confirm(self, versions: dict[str, FileStatistics]) -> None:
        def confirm(name: str) -> None:
            if not is_same_version(self._folder.source(name).stat(), versions[name]):
                raise self._changed()

        self._copier.each(confirm, versions)

    def _changed(self) -> AbortedError:
        location = self._folder.source(self._name)
        return AbortedError("it kept being saved again while it was copied", uri=location.uri)

    def _record(self, step: Step, version: FileStatistics) -> None:
        self.copied[step.target.name] = version
        self._copier.record(step, version)

    def _is_companion(self, step: Step) -> bool:
        name = step.target.name
        return not (name == self._name or manifests.is_data(name) or name in self.copied)

    def _take_companion(self, step: Step) -> None:
        if not self._copier.is_current(step):
            self._record(step, self._copier.copy(step, is_durable=True))

    def _take_other(self, step: Step) -> None:
        """Take a listed file that the commit did not copy."""
        name, copier = step.target.name, self._copier
        if name in self.copied:
            return
        with copier.plan.journal.attempt(step.source.location):
            if self.is_whole and (name == self._name or name in self.in_use):
                copier.skip(step)
            elif name in self.in_use and step.need != "skip":
                doubted = replace(step, need="compare", old=occupant_of(step.target))
                if copier.is_current(doubted):
                    copier.skip(step)
                else:
                    self.waiting.append(step)
            else:
                try:
                    copier.take(step)
                except NotFoundError:  # A stray is a save's work in progress, and may be gone.
                    if not manifests.is_data(name) or occupant_of(step.source.location):
                        raise
