"""Commits a checkpoint under its own names, so that the one at the target opens at every moment.

If those names are free, or hold the same bytes already, that is one commit. Otherwise the files
are committed under fresh names first, which frees the old ones, and then linked to their own.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import zip_longest

from tensorvfs.checkpoint.commit.originals import Original
from tensorvfs.checkpoint.commit.protocol import Commit
from tensorvfs.checkpoint.commit.slots import Slot, SlotLost
from tensorvfs.checkpoint.survey import Manifest, Survey
from tensorvfs.errors import AbortedError, FailedPreconditionError
from tensorvfs.files.copying import ATTEMPTS, CopyOptions, copy_details, is_near, is_on_server
from tensorvfs.files.location import Location
from tensorvfs.files.resumption import is_interruption
from tensorvfs.filesystem_api import FileStatistics, paths
from tensorvfs.filesystem_api.versions import is_same_content
from tensorvfs.transfer.copier import Copier
from tensorvfs.transfer.folders import FolderPair
from tensorvfs.transfer.plan import Step
from tensorvfs.transfer.roles import require_one_save


class Unsettled(AbortedError):
    """The copy is committed under fresh names, but another writer kept it from its own."""


@dataclass
class MirrorCommits:
    commit: Commit
    original: Original
    folder: FolderPair
    copier: Copier
    head: Step
    steps: dict[str, Step]
    """Those of the data files that the source has."""
    equal: dict[str, FileStatistics]
    """The files that the target has under their own names already."""

    def copy_single(self) -> dict[str, FileStatistics]:
        """Commit a model in one file, and return what was written."""
        slots = []

        def fill(slot: Slot) -> None:
            if self.head.is_rename:  # A link cannot replace a file.
                return self.copier.take(replace(self.head, need="copy"))
            self._copy(slot, self.head)
            slots.append(slot)

        if self.head.is_rename or is_on_server(self.folder.source, self.folder.target):
            self._verify_unseen()
        self.commit.publish_file(fill)
        return _written(slots)

    def copy_listed(
        self, new: Manifest, is_whole: bool, companions: list[Step]
    ) -> dict[str, FileStatistics]:
        """Commit the files of a manifest, and return what was written."""
        own_names = {name: name for name in self.steps}
        in_the_way = self.commit.survey.among(new.files).keys() - self.equal.keys()
        is_same = not self.commit.old or self.commit.old.content == new.content
        lacking = set(new.files).difference(self.steps) if is_same and not is_whole else set()
        if in_the_way <= lacking:  # A checkpoint may be sent in several goes.
            source, target = self.folder.source, self.folder.target
            require_one_save(self.copier, source, target, self.head.target.name, in_the_way)
            in_the_way = set()
        if in_the_way and self.commit.layout.shares_files:
            self.folder.require_unshared(self.head.target.name, in_the_way)
        wanted = {*self.folder.steps, *lacking} - in_the_way
        if self.head.is_rename:  # A link changes a file's version, so it is read before.
            self._verify_unseen()
        is_atomic = not any(map(self._replaces_state, companions))
        if is_atomic:
            self._take(companions)
        fresh = self._fresh_names(new) if is_atomic and in_the_way else None
        if is_atomic and not in_the_way:
            options = CopyOptions(mtime_nsec=self.copier.time_for(self.head))
            details = copy_details(self.head.source.location, self.head.target, options)
            self.commit.register.details = details
            self._fill(own_names, self.equal, {}, is_last_look=True)
            self.commit.publish(new.content, is_exact=True, spare=wanted)
        elif fresh:
            sources, kept = fresh
            present = {
                name: each for name, each in sources.items() if not each or each in self.steps
            }
            self._fill(present, kept, {name: name for name in self.equal}, is_last_look=True)
            renamed = self.commit.layout.renamed(new.content, new.files, list(sources))
            self.commit.publish(renamed, clear=in_the_way, spare={*wanted, *self.equal})
            try:
                self._begin_again(follows=True)
                self._fill(own_names, self.equal, {each: n for n, each in present.items() if each})
                self.commit.publish(new.content, is_exact=True, clear=present, spare=wanted)
            except AbortedError as error:
                message = "it was copied, but another writer kept its files from their own names"
                raise Unsettled(message, uri=self.head.target.uri) from error
        else:  # The target then has no checkpoint between the old one and the new.
            with self._staged() as staged:
                if not self.commit.retire(spare={*wanted, *self.equal}):
                    raise overtaken(self.head.target)
                self.commit.survey.delete(in_the_way)
                self._take([] if is_atomic else companions)
                self._begin_again(follows=False)
                self._fill(own_names, self.equal, staged)
                self.commit.publish(new.content, is_exact=True)
        return _written(self.commit.slots)

    def _replaces_state(self, companion: Step) -> bool:
        """Tell whether a companion would join the old manifest as part of another save."""
        if not (self.commit.old and self.commit.layout.needs_companions and companion.writes):
            return False
        return not self.copier.holds(companion, self.commit.survey.get(companion.target.name))

    def _take(self, companions: list[Step]) -> None:
        for step in companions:
            self.copier.take(step, is_durable=True)

    def _fresh_names(
        self, new: Manifest
    ) -> tuple[dict[str, str | None], dict[str, FileStatistics]] | None:
        """Return each fresh name's source, and the files that an earlier run left under them."""
        commit, versions = self.commit, sorted(self.original.versions.items())
        seed = ascii([(name, each.version or each.mtime_nsec) for name, each in versions])
        used = set(commit.old.files if commit.old else ())
        for names in commit.layout.fresh_names(commit.name, new.files, seed.encode()):
            sources: dict[str, str | None] = dict(zip_longest(names, new.files))
            if self.folder.steps.keys().isdisjoint(names):
                present = commit.survey.among(names)
                kept = self._equal_among(sources, present)
                if present.keys() == kept.keys() and (
                    used <= kept.keys() or used.isdisjoint(names)
                ):
                    return sources, kept
        return None

    def _equal_among(
        self, sources: Mapping[str, str | None], present: Mapping[str, FileStatistics]
    ) -> dict[str, FileStatistics]:
        steps = {name: self.steps[n] for name in present if (n := sources[name]) in self.steps}
        empty = {name: each for name, each in present.items() if not (sources[name] or each.length)}
        return empty | self.copier.equal_among(self.folder.target, steps, present)

    def _begin_again(self, follows: bool) -> None:
        first = self.commit
        self.commit = Commit(first.folder, first.name, first.layout, None, first.manifest.name)
        self.commit.retires_single = first.retires_single
        if follows and not self.commit.follows(first):
            raise overtaken(self.head.target)
        present = self.commit.survey.among(self.equal)
        self.equal = {
            n: each for n, each in present.items() if is_same_content(each, self.equal[n])
        }

    @contextmanager
    def _staged(self) -> Iterator[dict[str, str]]:
        """Copy the files to hidden names, and yield those."""
        pending = self.steps.keys() - self.equal.keys()
        slots = {name: self.commit.slot(paths.staging_path(name)) for name in pending}
        try:
            self.copier.each(lambda name: self._copy(slots[name], self.steps[name]), slots)
            self._look_for_the_last_time()
            yield {name: slot.location.name for name, slot in slots.items()}
        finally:
            self.head.target.filesystem.delete_files([s.location.path for s in slots.values()])

    def _fill(
        self,
        sources: Mapping[str, str | None],
        kept: Mapping[str, FileStatistics],
        nearby: Mapping[str, str],
        is_last_look: bool = False,
    ) -> None:
        """Give each name its source's bytes, or none. Bytes that lie nearby are linked."""
        commit = self.commit
        commit.accepts = lambda name, found: bool(self._equal_among(sources, {name: found}))

        def create(slot: Slot) -> None:
            name = sources[slot.location.name]
            if name is None:
                return slot.write()
            if name in nearby:
                with suppress(FailedPreconditionError):  # An archived object cannot be linked.
                    return slot.link(commit.folder.child(nearby[name]))
            if self.head.is_rename:
                return slot.link(self.steps[name].source.location)
            self._copy(slot, self.steps[name])

        def fill(slot: Slot) -> None:
            name, found = slot.location.name, kept
            for _ in range(ATTEMPTS):
                with suppress(SlotLost):
                    return slot.take_over(found[name]) if name in found else create(slot)
                # Another copy of the same checkpoint may have been faster.
                found = Survey(commit.folder, is_listed=False).among([name])
                if name in found and not commit.accepts(name, found[name]):
                    break
            raise slot.lost()

        try:
            listed = set(commit.old.files if commit.old else ())
            for slot in commit.claim(list(sources)):
                if slot.location.name in listed:  # To delete it, one has to fence us first.
                    slot.filled = kept.get(slot.location.name)
            pending = [slot for slot in commit.slots if not slot.filled]
            self.copier.each(fill, pending[:1])  # It decides between two copies at once.
            self.copier.each(fill, pending[1:])
            if is_last_look:
                self._look_for_the_last_time()
        except BaseException as error:
            # The files are of use to the next run, or to another copy that has taken them over.
            if is_interruption(error) or isinstance(error, AbortedError) or not commit.exists:
                commit.leave()
            commit.abort()
            raise

    def _copy(self, slot: Slot, step: Step) -> None:
        with self.copier.copying(step, slot.location) as options:
            self.original.fill(slot, step.source.location.name, options)

    def _look_for_the_last_time(self) -> None:
        self._verify_unseen()
        self.original.confirm()

    def _verify_unseen(self) -> None:
        """Before it replaces a checkpoint, verify what has not passed through us.

        From afar that is worth a download only if a file is no older than the manifest, since many
        savers replace shards under the old index.
        """
        if self.commit.exists:
            is_cheap = is_near(self.folder.source)
            saved, versions = self.head.source.statistics.mtime_nsec, self.original.versions
            self.original.verify(lambda name: is_cheap or versions[name].mtime_nsec >= saved)


def overtaken(manifest: Location) -> AbortedError:
    return AbortedError("another writer has replaced it meanwhile", uri=manifest.uri)


def _written(slots: list[Slot]) -> dict[str, FileStatistics]:
    return {slot.location.name: slot.filled for slot in slots if slot.filled}
