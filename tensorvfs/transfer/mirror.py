"""Copies a checkpoint under its own names, so that the one at the target opens at every moment.

If those names are free, or hold the same bytes already, that is one commit. Otherwise the files
are committed under fresh names first, which frees the old ones, and then linked to their own.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from tensorvfs.checkpoint.commit.originals import Original, SourceChanged, sound_chunks
from tensorvfs.checkpoint.commit.protocol import Commit
from tensorvfs.checkpoint.commit.slots import Slot, SlotLost
from tensorvfs.checkpoint.engine.handle import open_source
from tensorvfs.checkpoint.engine.source import Source
from tensorvfs.checkpoint.formats import registry
from tensorvfs.checkpoint.formats.probe import files_of, look, probe_at
from tensorvfs.checkpoint.model.faults import Foreign, MissingShardError, UnknownFormat
from tensorvfs.checkpoint.survey import Manifest, Survey, read_manifest
from tensorvfs.errors import (
    AbortedError,
    DataLossError,
    FailedPreconditionError,
    NotFoundError,
    OpError,
    UnimplementedError,
)
from tensorvfs.files.copying import ATTEMPTS, CopyOptions, copy_details, set_time
from tensorvfs.files.journal import Change
from tensorvfs.files.location import Location
from tensorvfs.files.resumption import is_interruption
from tensorvfs.filesystem_api import FileStatistics, paths
from tensorvfs.filesystem_api.permissions import no_wider_than
from tensorvfs.filesystem_api.splitting import reads_are_cheap
from tensorvfs.filesystem_api.versions import is_same_content, is_same_version
from tensorvfs.transfer.copier import Copier
from tensorvfs.transfer.folders import FolderPair, Group
from tensorvfs.transfer.plan import Step


class Mirror:
    def __init__(self, folder: FolderPair, group: Group, copier: Copier) -> None:
        self.folder, self.group, self._copier, self._plan = folder, group, copier, folder.plan
        self.handled: set[str] = set()
        """The files that were copied, or need no copy. The group's others are plain files."""
        self.retired: list[str] = []
        self.is_whole = self.has_vanished = False
        self._are_still = False
        self._steps: dict[str, Step] = {}
        self._equal: dict[str, FileStatistics] = {}
        """The source's files that the target has under their own names already."""

    def run(self) -> None:
        for attempt in range(ATTEMPTS):
            try:
                with ExitStack() as stack:
                    return self._attempt(stack, is_listing_fresh=not attempt)
            except SourceChanged:
                if attempt == ATTEMPTS - 1:
                    raise

    def _attempt(self, stack: ExitStack, is_listing_fresh: bool) -> None:
        group, folder = self.group, self.folder
        manifest_name = None if group.is_single else group.head
        commit = Commit(folder.target, group.name, group.layout, None, manifest_name)
        commit.retires_single &= group.name not in folder.steps and folder.wants(group.name)
        new = self._read_source(is_listing_fresh)
        if new is None:
            return
        if not (new.content or group.is_single):
            if commit.is_sound and opens(commit.manifest):
                message = "it is damaged, so the checkpoint at the target stays"
                raise DataLossError(message, uri=folder.source.child(group.head).uri)
            return
        present = commit.survey.among(self._steps)
        self._equal = self._equal_files({name: name for name in self._steps}, present, new, commit)
        if self._is_spared(commit, present):
            for name in filter(folder.steps.__contains__, (group.head, *group.members)):
                self._copier.skip(folder.steps[name])
                self.handled.add(name)
            return
        self._copier.refuse_alias(list(self._steps.values()))
        has_rival = commit.old if group.is_single else commit.single and commit.retires_single
        if self._equal.keys() == self._steps.keys() and not has_rival:
            self.is_whole = self._steps.keys() >= set(new.files)
            return self._finish(new, {})
        try:
            original = self._open_original(stack, commit)
            self._copier.make_folder(folder.target)
            if group.is_single:
                written = self._copy_single(commit, original)
            else:
                written = self._copy_listed(commit, original, new)
        except (DataLossError, NotFoundError, AbortedError) as error:
            self._versions(None).confirm()  # A save in the source's place explains any of these.
            if isinstance(error, DataLossError) and commit.exists:
                error.message += "; the checkpoint at the target stays"
            raise
        if has_rival:
            self._note_retired(commit)
        self._finish(new, written)

    # Looking

    def _read_source(self, is_listing_fresh: bool) -> Manifest | None:
        """Read the manifest, and find a step for it and for each file of it that the source has."""
        folder, head = self.folder, self.group.head
        location, listed = folder.source.child(head), folder.steps.get(head)
        if self.group.is_single:
            found = listed.source.statistics if listed and is_listing_fresh else look(location)
            new = Manifest(found) if found else None
        else:
            new = read_manifest(location, self.group.layout)
        if new is None:
            if listed and (listed.source.statistics.is_symlink or not listed.is_in_tree):
                raise NotFoundError("no such file", uri=location.uri)
            self.has_vanished = listed is not None
            self.handled = {head, *self.group.members}
            return None
        is_listing_fresh &= bool(
            listed and is_same_version(listed.source.statistics, new.statistics)
        )
        self._steps = {}

        def find(name: str) -> None:
            with suppress(NotFoundError):  # A shard that holds no tensor may be absent.
                step = folder.steps.get(name) if is_listing_fresh else None
                self._steps[name] = step or folder.look_again(name)

        self._copier.each(find, [*new.files, head])
        if not (head in self._steps and is_same_version(self._version(head), new.statistics)):
            raise SourceChanged("it kept being saved again while it was copied", uri=location.uri)
        self._are_still = self._copier.may_remember(self._steps.values())
        return new

    def _equal_files(
        self,
        sources: Mapping[str, str],
        present: Mapping[str, FileStatistics],
        new: Manifest | None = None,
        commit: Commit | None = None,
    ) -> dict[str, FileStatistics]:
        """Return those of the target's files that equal the source's file of the name given."""
        equal = {}

        def compare(name: str) -> None:
            step, old = self._steps[sources[name]], present[name]
            is_proven = step.need == "skip" and step.old and is_same_version(step.old, old)
            if new and new.content and name == self.group.head and commit and commit.is_sound:
                is_equal = bool(commit.old and commit.old.content == new.content)
            else:
                doubted = replace(
                    step, target=self.folder.target.child(name), need="compare", old=old
                )
                is_equal = bool(is_proven and name == sources[name]) or self._copier.is_equal(
                    doubted
                )
            if is_equal and not old.is_symlink:
                equal[name] = old

        self._copier.each(compare, [name for name in present if sources.get(name) in self._steps])
        return equal

    def _is_spared(self, commit: Commit, present: Mapping[str, FileStatistics]) -> bool:
        """Tell whether the user's flags keep the target. Half a save must not join another."""
        heads = filter(None, (commit.single, commit.old and commit.old.statistics))
        if self._plan.updates:
            return any(
                each.mtime_nsec > self._version(self.group.head).mtime_nsec for each in heads
            )
        return self._plan.no_clobber and (commit.exists or present.keys() != self._equal.keys())

    def _open_original(self, stack: ExitStack, commit: Commit) -> Original:
        """A source that lacks a part is copied as it is, unless it would replace a whole one."""
        head, flaw = self.folder.source.child(self.group.head), None
        left_out = [n for n in self._steps if not (self.folder.wants(n) or n in self._equal)]
        try:
            source = None if left_out else _open(head)
            if source:
                stack.callback(source.files.close)
            original = self._versions(source)
        except (MissingShardError, DataLossError) as error:
            if not isinstance(error, MissingShardError) and not isinstance(
                error.__cause__, UnknownFormat | Foreign
            ):
                raise
            flaw, original = f"{error.uri}: {error.message}", self._versions(None)
        if left_out:
            flaw = f"the filters leave out {left_out[0]}"
        elif flaw is None and not source and self.group.is_single and not _is_known(head):
            flaw = "it is of no known format"
        self.is_whole = flaw is None
        if flaw:
            original.confirm()
            if commit.exists and opens(self.folder.target.child(self.group.name)):
                raise FailedPreconditionError(
                    f"it is not whole ({flaw}), and would break the checkpoint at the target, "
                    "which stays",
                    uri=head.uri,
                )
        for name in left_out:
            del self._steps[name]
        return original

    def _versions(self, source: Source | None) -> Original:
        versions = {name: self._version(name) for name in self._steps}
        if self._steps[self.group.head].is_rename:  # A link changes a version, and not a time.
            versions = {name: replace(each, version=None) for name, each in versions.items()}
        return Original(self.folder.source, versions, source)

    def _version(self, name: str) -> FileStatistics:
        return self._steps[name].source.statistics

    # Copying

    def _copy_single(self, commit: Commit, original: Original) -> dict[str, FileStatistics]:
        name, written = self.group.head, {}

        def fill(slot: Slot) -> None:
            if self._steps[name].is_rename:  # A link cannot replace a file.
                self._copier.take(replace(self._steps.pop(name), need="copy"))
                self.handled.add(name)
                return
            self._copy(original, slot, name)
            written[name] = slot.filled or self._version(name)

        self._verify_unseen(commit, original, is_early=True)
        commit.publish_file(fill)
        return written

    def _copy_listed(
        self, commit: Commit, original: Original, new: Manifest
    ) -> dict[str, FileStatistics]:
        layout, head = self.group.layout, self.group.head
        names = [name for name in new.files if name in self._steps]
        in_the_way = commit.survey.among(new.files).keys() - self._equal.keys()
        self._verify_unseen(commit, original, is_early=True)
        for name in layout.companions(self.group.name):
            if name in self.folder.steps:
                self._copier.take(self.folder.steps[name], is_durable=True)
                self.handled.add(name)
        with no_wider_than(new.statistics):
            if in_the_way:
                commit, nearby = self._make_way(commit, original, new, in_the_way)
            else:
                nearby = {}
                options = CopyOptions(mtime_nsec=self._copier.time_for(self._steps[head]))
                commit.details = copy_details(
                    self._steps[head].source.location, commit.manifest, options
                )
            try:
                self._fill(
                    commit, original, dict(zip(names, names, strict=True)), self._equal, nearby
                )
                if not in_the_way:
                    self._require_sound(commit, original)
                commit.publish(new.content, is_exact=True, clear=self._temporary(nearby))
            finally:
                hidden = [
                    self.folder.target.child(n).path for n in nearby.values() if paths.is_staging(n)
                ]
                if hidden:
                    self.folder.target.filesystem.delete_files(hidden)
        return {slot.location.name: slot.filled for slot in commit.slots if slot.filled}

    def _make_way(
        self, commit: Commit, original: Original, new: Manifest, in_the_way: set[str]
    ) -> tuple[Commit, dict[str, str]]:
        """Free the checkpoint's own names. Return the next commit, and where each file now is."""
        layout, folder = self.group.layout, self.folder
        seed = ascii(
            [
                (n, self._version(n).version or self._version(n).mtime_nsec)
                for n in new.files
                if n in self._steps
            ]
        )
        for fresh in layout.fresh_names(commit.name, new.files, seed.encode()):
            sources = dict(
                zip(fresh, [*new.files, *[""] * (len(fresh) - len(new.files))], strict=True)
            )
            present = commit.survey.among(fresh)
            kept = self._equal_files(sources, present)
            kept |= {n: each for n, each in present.items() if not (sources[n] or each.length)}
            used = set(commit.old.files if commit.old else ())
            if present.keys() == kept.keys() and (used.isdisjoint(fresh) or used <= kept.keys()):
                break
        else:
            return self._withdraw(commit, original, new, in_the_way)
        # A file that the source lacks stays absent, and one that the names demand stays empty.
        sources = {n: each for n, each in sources.items() if not each or each in self._steps}
        self._fill(commit, original, sources, kept, {name: name for name in self._equal})
        self._require_sound(commit, original)
        manifest = layout.renamed(new.content, new.files, fresh)
        commit.publish(manifest, clear=in_the_way, spare=self._equal)
        following = Commit(folder.target, commit.name, layout, None, self.group.head)
        following.retires_single = commit.retires_single
        if not following.follows(commit):
            raise AbortedError("another writer has replaced its copy", uri=commit.manifest.uri)
        present = following.survey.among(self._equal)
        self._equal = {
            n: each for n, each in present.items() if is_same_content(each, self._equal[n])
        }
        return following, {each or name: name for name, each in sources.items()}

    def _withdraw(
        self, commit: Commit, original: Original, new: Manifest, in_the_way: set[str]
    ) -> tuple[Commit, dict[str, str]]:
        """Without fresh names, the target has no checkpoint between the old one and the new."""
        target = self.folder.target
        pending = [name for name in new.files if name in self._steps and name not in self._equal]
        staged = {name: paths.split(paths.staging_path(name))[1] for name in pending}
        try:
            self._copier.each(lambda n: self._copy(original, commit.slot(staged[n]), n), staged)
            self._require_sound(commit, original)
            if not commit.retire(spare=self._equal):
                raise AbortedError("another writer has replaced it", uri=commit.manifest.uri)
            commit.survey.delete(in_the_way)
        except BaseException:
            target.filesystem.delete_files([target.child(name).path for name in staged.values()])
            raise
        return Commit(target, commit.name, commit.layout, None, self.group.head), staged

    def _fill(
        self,
        commit: Commit,
        original: Original,
        sources: Mapping[str, str],
        kept: Mapping[str, FileStatistics],
        nearby: Mapping[str, str],
    ) -> None:
        """Link or copy each source's bytes to its name, unless they are kept there already."""

        def fill(slot: Slot) -> None:
            name = sources[slot.location.name]
            try:
                if not name:
                    return slot.write()
                if name in nearby:
                    with suppress(FailedPreconditionError):  # An archived object cannot be linked.
                        return slot.link(self.folder.target.child(nearby[name]))
                if self._steps[name].is_rename:
                    return slot.link(self._steps[name].source.location)
                self._copy(original, slot, name)
            except SlotLost:  # Another copy of the same checkpoint may have been faster.
                found = Survey(commit.folder, is_listed=False).among([slot.location.name])
                if not (same := self._equal_files(sources, found)):
                    raise
                slot.filled = same[slot.location.name]

        try:
            for slot in commit.claim(list(sources)):
                slot.filled = kept.get(slot.location.name)
            pending = [slot for slot in commit.slots if not slot.filled]
            self._copier.each(fill, pending[:1])  # It decides between two copies at once.
            self._copier.each(fill, pending[1:])
        except BaseException as error:
            self._give_up(commit, error)
            raise

    def _copy(self, original: Original, slot: Slot, name: str) -> None:
        with self._copier.copying(self._steps[name], slot.location) as options:
            original.fill(slot, name, options)

    def _require_sound(self, commit: Commit, original: Original) -> None:
        try:
            self._verify_unseen(commit, original, is_early=False)
            original.confirm()
        except BaseException as error:
            self._give_up(commit, error)
            raise

    def _verify_unseen(self, commit: Commit, original: Original, is_early: bool) -> None:
        """Before it replaces a checkpoint, verify what did not, or will not, pass through us.

        From afar that is worth a download only if a file is no older than the manifest, since many
        savers replace shards under the old index.
        """
        head = self._steps[self.group.head]
        is_near = reads_are_cheap(head.source.location.filesystem.read_hints)
        # A link changes a file's version, so what is to be linked is read before.
        if not commit.exists or is_early != head.is_rename:
            return
        saved = head.source.statistics.mtime_nsec
        original.verify(lambda name: is_near or self._version(name).mtime_nsec >= saved)

    @staticmethod
    def _give_up(commit: Commit, error: BaseException) -> None:
        """Keep the files for the next run, or for another copy that has taken them over."""
        if is_interruption(error) or isinstance(error, AbortedError) or not commit.exists:
            commit.leave()
        commit.abort()

    def _temporary(self, nearby: Mapping[str, str]) -> Sequence[str]:
        return [name for name in nearby.values() if not paths.is_staging(name)]

    # Afterwards

    def _finish(self, new: Manifest, written: Mapping[str, FileStatistics]) -> None:
        """Report each file, and put on record that it now equals its source."""
        copier, head = self._copier, self.group.head
        now = Survey(self.folder.target, is_listed=False)
        if new.content and head in self._steps:
            settle(self._steps[head], new.content, head not in self._equal, copier)
        if self._are_still:
            for name, found in now.among(written).items():
                if is_same_content(found, written[name]):
                    copier.remember(self._steps[name], self._version(name), found)
        for name, step in self._steps.items():
            if not self.folder.wants(name):
                continue
            if name in self._equal and self._plan.mirrors:
                copier.skip(step)
            else:
                version = self._version(name)
                copier.note(step, replace(version, version=None) if step.is_rename else version)
        self.handled |= self._steps.keys()

    def _note_retired(self, commit: Commit) -> None:
        """Report the other form of the model. What has its names by now is another writer's."""
        names = [self.group.name]
        if self.group.is_single and commit.old:
            names = [commit.manifest.name, *set(commit.old.files).difference(names)]
        self.retired = names
        for name, old in commit.survey.among(names).items():
            if not look(file := commit.folder.child(name)):
                self._plan.journal.record(Change("delete", file, length=old.length))


def settle(step: Step, content: bytes, is_new: bool, copier: Copier) -> None:
    """Give a small file that was written from memory its source's time, and put it on record."""
    with suppress(OpError):  # The copy is good without either.
        if is_new:
            set_time(step.target, copier.time_for(step))
        if copier.may_remember([step]):
            with step.target.filesystem.new_random_access_file(step.target.path) as file:
                found = file.stat()
                if found.length == len(content) and file.read(0, len(content)) == content:
                    copier.remember(step, step.source.statistics, found)


def opens(location: Location) -> bool:
    """Tell whether a checkpoint has this name, and all of its files have the right lengths."""
    try:
        if source := _open(location):
            with ExitStack() as stack:
                stack.callback(source.files.close)
                sound_chunks(source)
        return bool(source) or _is_known(location)
    except (DataLossError, NotFoundError):
        return False


def _open(location: Location) -> Source | None:
    probe = probe_at(location, is_likely=True)
    try:
        with suppress(UnimplementedError):  # Such as Keras's without h5py. It is copied unchecked.
            if found := registry.detect(probe):
                return open_source(found)
    except BaseException:
        files_of(probe).close()
        raise
    files_of(probe).close()
    return None


def _is_known(location: Location) -> bool:
    probe = probe_at(location, is_likely=True)
    try:
        return bool(registry.detect(probe))
    finally:
        files_of(probe).close()
