"""Copies one checkpoint of a tree: looks at both ends, has it committed, and reports its files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

from tensorvfs.checkpoint.commit.originals import Original, SourceChanged, open_at, opens
from tensorvfs.checkpoint.commit.protocol import Commit
from tensorvfs.checkpoint.engine.source import Source
from tensorvfs.checkpoint.formats.foreign import HEAD_SIZE
from tensorvfs.checkpoint.formats.probe import look
from tensorvfs.checkpoint.model.faults import Foreign, MissingShardError, UnknownFormat
from tensorvfs.checkpoint.survey import Manifest, Survey, read_manifest
from tensorvfs.errors import (
    AbortedError,
    DataLossError,
    FailedPreconditionError,
    NotFoundError,
    OpError,
    PermissionDeniedError,
    UnimplementedError,
)
from tensorvfs.files import signatures
from tensorvfs.files.copying import ATTEMPTS, is_on_server, set_time
from tensorvfs.files.journal import Change
from tensorvfs.files.listing import Entry
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics
from tensorvfs.filesystem_api.permissions import no_wider_than
from tensorvfs.filesystem_api.versions import across_links, is_same_content, is_same_version
from tensorvfs.transfer.copier import Copier
from tensorvfs.transfer.destinations import broken_link
from tensorvfs.transfer.folders import FolderPair, Group
from tensorvfs.transfer.mirror_commits import MirrorCommits, Unsettled, overtaken
from tensorvfs.transfer.plan import Plan, Step
from tensorvfs.transfer.removal import changed_since_listed
from tensorvfs.transfer.roles import may_be_data


class Mirror:
    def __init__(self, folder: FolderPair, group: Group, copier: Copier) -> None:
        self.folder, self.group, self._copier, self._plan = folder, group, copier, folder.plan
        self.handled: set[str] = set()
        """The files that were copied, or need no copy. The group's others are plain files."""
        self.not_extra: list[str] = []
        """The target's files that were retired or spared, and so are not for ``--delete``."""
        self.is_whole = self.has_vanished = False
        self.leaves_other_save = False
        """Whether the target has a checkpoint of this name that is not the source's."""
        self._listed: Sequence[str] = ()
        self._are_still = False
        self._steps: dict[str, Step] = {}
        self._equal: dict[str, FileStatistics] = {}
        """The source's files that the target has under their own names already."""
        self._unsettled: Commit | None = None
        """A commit under fresh names, which is then all that another attempt may replace."""

    def run(self) -> None:
        for attempt in range(ATTEMPTS):
            try:
                with ExitStack() as stack:
                    return self._attempt(stack, is_listing_fresh=not attempt)
            except (SourceChanged, Unsettled):
                if attempt == ATTEMPTS - 1:
                    raise

    def warn_of_gaps(self) -> bool:
        """Say which end lacks a file. Tell whether neither has a whole checkpoint."""
        folder, head = self.folder, self.group.head
        source, target = folder.source.child(head), folder.target.child(head)
        if missing := next((name for name in self._listed if name not in self._steps), None):
            with suppress(OpError):  # We may only write there.
                is_source_whole, is_target_whole = opens(source), opens(target)
                if not is_source_whole:
                    rest = "; the one at the target is whole" if is_target_whole else ""
                    self._plan.journal.warn(f"{source}: it is not whole without {missing}{rest}")
                elif not is_target_whole:
                    self._plan.journal.warn(f"{target}: it is not whole, as {missing} is left out")
                return not (is_source_whole or is_target_whole)
        return False

    def _attempt(self, stack: ExitStack, is_listing_fresh: bool) -> None:
        group, folder, self.is_whole, self._listed = self.group, self.folder, False, ()
        manifest_name = None if group.is_single else group.head
        # What the filters leave out is not retired, and a single file hides it anyway.
        is_whole_model = not group.is_single or bool(folder.other_form(group))
        commit = Commit(
            folder.target, group.name, group.layout if is_whole_model else None, None, manifest_name
        )
        if self._unsettled and not commit.follows(self._unsettled):
            raise overtaken(commit.manifest)
        self.leaves_other_save = commit.exists
        commit.retires_single &= group.name not in folder.steps and folder.wants(group.name)
        new = self._read_source(is_listing_fresh)
        if new is None:
            return
        if not (new.content or group.is_single):
            return self._refuse_if_damaged(commit)
        present = commit.survey.among(self._steps)
        data = {name: step for name, step in self._steps.items() if name != group.head}
        self._equal = self._copier.equal_among(
            folder.target, data if commit.is_sound and new.content else self._steps, present
        )
        if (
            commit.old
            and new.content == commit.old.content != b""
            and not present[group.head].is_symlink
        ):
            self._equal[group.head] = commit.old.statistics
        if self._is_spared(commit, present):
            for name in filter(folder.steps.__contains__, (group.head, *group.members)):
                self._copier.skip(folder.steps[name])
                self.handled.add(name)
            self.leaves_other_save &= self._equal.keys() != self._steps.keys()
            self.not_extra = [
                group.name,
                commit.manifest.name,
                *(commit.old.files if commit.old else ()),
            ]
            if not commit.exists:
                self._plan.journal.warn(
                    f"{folder.source.child(group.head)}: left out, since the target has files of "
                    "another save under its names"
                )
            return
        if commit.single and not commit.retires_single and group.name not in folder.steps:
            raise FailedPreconditionError(
                f"not copied, since the {group.name} at the target would be opened in its place; "
                "delete that, or copy the whole folder",
                uri=folder.source.child(group.head).uri,
            )
        self._copier.refuse_alias(list(self._steps.values()))
        has_rival = (
            is_whole_model and commit.old
            if group.is_single
            else commit.single and commit.retires_single
        )
        if self._equal.keys() == self._steps.keys() and not has_rival:
            self.is_whole = self._steps.keys() >= set(new.files)
            return self._finish(new, {})
        try:
            original = self._open_original(stack, commit)
            self._copier.make_folder(folder.target)
            written = self._commit(commit, original, new)
        except (DataLossError, NotFoundError, AbortedError) as error:
            if isinstance(error, Unsettled):
                self._unsettled = commit
            self._versions(None).confirm()  # A save in the source's place explains any of these.
            if isinstance(error, DataLossError) and commit.exists:
                error.message += "; the checkpoint at the target stays"
            raise
        if has_rival:
            self._note_retired(commit)
        self._finish(new, written)

    def _commit(
        self, commit: Commit, original: Original, new: Manifest
    ) -> dict[str, FileStatistics]:
        folder, head = self.folder, self._steps[self.group.head]
        data = {name: self._steps[name] for name in new.files if name in self._steps}
        equal = {name: each for name, each in self._equal.items() if name in data}
        commits = MirrorCommits(commit, original, folder, self._copier, head, data, equal)
        if self.group.is_single:
            if head.is_rename:  # It is reported as it is renamed.
                self.handled.add(head.target.name)
            return commits.copy_single()
        names = list(filter(folder.steps.__contains__, commit.layout.companions(commit.name)))
        self.handled.update(names)
        with no_wider_than(new.statistics):
            return commits.copy_listed(new, self.is_whole, [folder.steps[name] for name in names])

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
            if listed and listed.source.statistics.is_symlink:
                raise broken_link(listed.source)
            if listed and not listed.is_in_tree:
                raise NotFoundError("no such file", uri=location.uri)
            self.has_vanished = listed is not None
            self.handled = {head, *self.group.members}
            return None
        is_listing_fresh &= bool(
            listed and is_same_version(listed.source.statistics, new.statistics)
        )
        self._steps, self._listed = {}, new.files

        def find(name: str) -> None:
            with suppress(NotFoundError):  # A shard that holds no tensor may be absent.
                step = folder.steps.get(name) if is_listing_fresh else None
                self._steps[name] = step or folder.look_again(name)

        self._copier.each(find, [*new.files, head])
        if not (head in self._steps and is_same_version(self._version(head), new.statistics)):
            raise SourceChanged("it kept being saved again while it was copied", uri=location.uri)
        self._are_still = self._copier.may_remember(self._steps.values())
        return new

    def _refuse_if_damaged(self, commit: Commit) -> None:
        """Raise for a manifest that cannot be read, unless nothing but its name says it is one."""
        head = self.folder.source.child(self.group.head)
        is_rival = commit.is_sound and opens(commit.manifest)
        if commit.single and commit.retires_single:
            is_rival = opens(commit.folder.child(commit.name))
        if is_rival or set(self.group.members).difference(commit.layout.companions(commit.name)):
            kind = signatures.identify(head.read_bytes(HEAD_SIZE))
            cause = f" (the file is {kind})" if kind else ""
            outcome = "the checkpoint at the target stays" if is_rival else "it is not copied"
            raise DataLossError(f"it is damaged{cause}, so {outcome}", uri=head.uri)

    def _is_spared(self, commit: Commit, present: Mapping[str, FileStatistics]) -> bool:
        """Tell whether the user's flags keep the target. Half a save must not join another."""
        is_other = commit.single or (commit.exists and self.group.head not in self._equal)
        if present.keys() == self._equal.keys() != self._steps.keys() and not is_other:
            return False  # Only files that it lacks would be written.
        if self._plan.updates:
            saved, files = self._steps[self.group.head].source, _dating_files(commit, self._plan)
            return any(self._plan.is_newer(each, saved) for each in files)
        return self._plan.no_clobber

    def _open_original(self, stack: ExitStack, commit: Commit) -> Original:
        """A source that lacks a part is copied as it is, unless it would replace a whole one."""
        head, flaw, is_foreign = self.folder.source.child(self.group.head), None, False
        left_out = [n for n in self._steps if not (self.folder.wants(n) or n in self._equal)]
        original = self._versions(None)
        try:
            if left_out:
                flaw = f"{left_out[0]} is left out"
            else:
                stack.callback((source := open_at(head)).files.close)
                original = self._versions(source)
        except UnimplementedError:
            pass  # Such as Keras's without h5py. It is copied unchecked.
        except (MissingShardError, DataLossError) as error:
            if _is_damage(error):
                raise
            flaw = f"{error.uri}: {error.message}"
            is_foreign = not isinstance(error, MissingShardError)
        self.is_whole = flaw is None
        if flaw:
            original.confirm()
            model = self.folder.target.child(self.group.name)
            # A save in one file may leave its old index behind, which then matters to nobody.
            is_stale = model.name != head.name and model.name in self.folder.steps and look(model)
            if commit.exists and not is_stale and opens(model):
                raise FailedPreconditionError(
                    f"it is not whole ({flaw}), and would break the checkpoint at the target, "
                    "which stays",
                    uri=head.uri,
                )
        if is_foreign:
            self._plan.journal.warn(f"{head}: it is copied as it is, but does not open ({flaw})")
        for name in left_out:
            del self._steps[name]
        return original

    def _versions(self, source: Source | None) -> Original:
        versions = {name: self._version(name) for name in self._steps}
        for name, each in versions.items():
            # A move links its files, and a commit renews a target that is a link to its source.
            if self._steps[self.group.head].is_rename or self._equal.get(name) == each:
                versions[name] = across_links(each)
        return Original(self.folder.source, versions, source)

    def _version(self, name: str) -> FileStatistics:
        return self._steps[name].source.statistics

    # Afterwards

    def _finish(self, new: Manifest, written: Mapping[str, FileStatistics]) -> None:
        """Report each file, and put on record that it now equals its source."""
        copier, head = self._copier, self.group.head
        now, self.leaves_other_save = Survey(self.folder.target, is_listed=False), False
        for name, found in written.items():
            if fence := copier.fences.get(file := self.folder.target.child(name)):
                fence.after_write(file, found)
        if new.content and head in self._steps:
            settle(self._steps[head], new.content, bool(written) or head not in self._equal, copier)
        if self._are_still:
            for name, found in now.among(written).items():
                if is_same_content(found, written[name]):
                    copier.remember(self._steps[name], self._version(name), found)
        for name, step in self._steps.items():
            if name in self.handled or not self.folder.wants(name):
                continue
            if name in self._equal and self._plan.mirrors:
                copier.skip(step)
            else:
                version = self._version(name)
                copier.note(step, across_links(version) if step.is_rename else version)
        self.handled |= self._steps.keys()

    def _note_retired(self, commit: Commit) -> None:
        """Report the other form of the model. What has its names by now is another writer's."""
        names = [self.group.name]
        if self.group.is_single and commit.old:
            names = [commit.manifest.name, *set(commit.old.files).difference(names)]
        self.not_extra = names
        for name, old in commit.survey.among(names).items():
            if not look(file := commit.folder.child(name)):
                self._plan.journal.record(Change("delete", file, length=old.length))


class Mirrors:
    """The checkpoints that one command copies, and what that means for its deletions."""

    def __init__(self, copier: Copier) -> None:
        self.copier, self._journal = copier, copier.plan.journal
        self.whole: set[Location] = set()
        """The manifests at the target that are known to be good."""
        self.has_gaps = False
        """The successor of an extra checkpoint may have been missed, or is not whole."""
        self._all: list[Mirror] = []

    def run(self, mirror: Mirror) -> None:
        folder, group = mirror.folder, mirror.group
        self._all.append(mirror)
        mirror.run()
        if mirror.is_whole:
            self.whole.add(folder.target.child(group.head))
        elif mirror.warn_of_gaps():
            is_hidden = group.name in folder.steps
            if not is_hidden and (folder.succeeds_step or any(map(may_be_data, folder.doomed))):
                self.has_gaps = True
        if mirror.has_vanished:
            self._journal.warn(f"{folder.source.child(group.head)}: deleted since it was listed")
            if not folder.pointers:  # Else that leads to its successor.
                self.has_gaps = True

    def not_extra(self) -> set[Location]:
        """Return the target's files that ``--delete`` has to leave, whatever the listing said."""
        return {
            mirror.folder.target.child(name)
            for mirror in self._all
            for name in (*mirror.not_extra, *(mirror.handled if mirror.is_whole else ()))
        }

    def split_sources(self) -> set[Location]:
        """Return the sources that a move has to keep, so that their checkpoints stay whole."""
        failed = {each.subject for each in self._journal.failures}
        kept: set[Location] = set()
        for mirror in self._all:
            source, group = mirror.folder.source, mirror.group
            files = set(map(source.child, (group.head, *group.members, *mirror.handled)))
            for entry in filter(None, map(self.copier.copied.get, files)):
                now = look(entry.location)
                if now and not is_same_version(now, entry.statistics):
                    self._journal.fail(entry.location, changed_since_listed())
                    failed.add(entry.location)
            if not failed.isdisjoint([*files, *map(source.child, mirror.folder.pointers)]):
                kept |= files
        return kept


def _dating_files(commit: Commit, plan: Plan) -> list[Entry]:
    """Return the files that tell when a checkpoint was saved.

    A manifest does not if it has a stamp, which may be later, or if times are preserved, which for
    it they are not.
    """
    files = {commit.name: commit.single} if commit.single else {}
    if old := commit.old:
        is_later = plan.preserves or (old.content and any(commit.layout.stamp(old.content)))
        data = commit.survey.among(old.files if is_later else ())
        files |= data or {commit.manifest.name: old.statistics}
    return [Entry(commit.folder.child(name), each, name) for name, each in files.items()]


def _is_damage(error: OpError) -> bool:
    is_foreign = isinstance(error.__cause__, UnknownFormat | Foreign)
    return not (is_foreign or isinstance(error, MissingShardError))


def replace_file(step: Step, copier: Copier, *, is_new: bool = False) -> None:
    """Copy a file that may be a checkpoint by itself. A damaged one leaves a sound one be.

    If it ``is_new``, a damaged one is not copied at all.
    """
    file, inspect = step.source.location, None
    with ExitStack() as stack:
        try:
            stack.callback((source := open_at(file)).files.close)
            original = Original(file.parent, {file.name: step.source.statistics}, source)
            if not is_new and (step.is_rename or is_on_server(file, step.target)):
                original.verify(file.name.__eq__)
            inspect = original.inspector(file.name)
        except (DataLossError, MissingShardError) as error:
            if _is_known_to_open(step):
                error.message += "; the checkpoint at the target stays"
                raise
            if is_new and _is_damage(error):
                raise
        except OpError:
            pass  # It is no checkpoint by itself, or its copy will meet the same error.
        copier.take(step, inspect=inspect)


def _is_known_to_open(step: Step) -> bool:
    try:
        return opens(step.target)
    except (
        PermissionDeniedError,
        FailedPreconditionError,
    ):  # It is write-only, or archived.
        if may_be_data(step.target.name):
            raise
        return False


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
