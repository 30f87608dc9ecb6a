"""Copies folders that may hold checkpoints: data, then manifests, then pointers and marks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial

from tensorvfs.checkpoint.commit.originals import opens
from tensorvfs.checkpoint.commit.protocol import Commit
from tensorvfs.checkpoint.commit.slots import Slot, SlotLost
from tensorvfs.checkpoint.finding import TRAINER_STATE
from tensorvfs.checkpoint.formats.layout import Layout
from tensorvfs.checkpoint.formats.probe import look
from tensorvfs.checkpoint.formats.registry import layouts
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.checkpoint.model.names import UNLISTED_SUFFIX, describes_model, is_training_file
from tensorvfs.checkpoint.survey import Survey, read_manifest
from tensorvfs.errors import (
    AbortedError,
    DataLossError,
    FailedPreconditionError,
    NotFoundError,
    OpError,
)
from tensorvfs.files.copying import ATTEMPTS
from tensorvfs.files.journal import Change
from tensorvfs.files.listing import Entry
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics, paths
from tensorvfs.filesystem_api.versions import is_same_version
from tensorvfs.transfer import roles
from tensorvfs.transfer.copier import Copier, bytes_to_move, kept_changing
from tensorvfs.transfer.destinations import above, is_store
from tensorvfs.transfer.folders import (
    FolderPair,
    Group,
    names_by_folder,
    other_heads,
    refuse_hidden,
    sort_by_folder,
)
from tensorvfs.transfer.losses import partly_lost
from tensorvfs.transfer.marks import Marks
from tensorvfs.transfer.mirror import Mirror, replace_file, settle
from tensorvfs.transfer.plan import Plan, Step
from tensorvfs.transfer.removal import changed_since_listed, delete_entries, deletion
from tensorvfs.transfer.roles import Residents, alone, is_damaged
from tensorvfs.transfer.successors import step_without_successor

Task = tuple[int, Callable[[], None]]
"""The bytes that some work moves, and the work."""


def rehearse(copier: Copier) -> None:
    """Note what would be done, and what can be seen to fail."""
    plan, journal, steps = copier.plan, copier.plan.journal, list[Step]()

    def take(step: Step) -> None:
        with journal.attempt(step.source.location):
            copier.take(step)

    refuse_hidden(copier)
    for folder in sort_by_folder(plan, []):
        with journal.attempt(folder.source):
            groups = folder.groups() if folder.examine() and not plan.no_clobber else []
            for group in (each for each in groups if folder.steps[each.head].need != "keep"):
                for name, old in folder.before.among(folder.other_form(group)).items():
                    if name not in folder.doomed:
                        journal.record(
                            Change("delete", folder.target.child(name), length=old.length)
                        )
            steps += folder.steps.values()
    copier.each(take, steps)
    if _may_delete_extras(plan):
        delete_entries(plan.extras, journal)


def _may_delete_extras(plan: Plan, has_gaps: bool = False) -> bool:
    journal, reason = plan.journal, "not everything was copied"
    if not plan.extras:
        return False
    if not (journal.failures or has_gaps):
        with journal.attempt(plan.target):
            if not (step := step_without_successor(plan)):
                return True
            reason = f"the source has no whole step to take the place of {step}"
            reason += "; if that may go, delete it with rm"
    journal.warn(f"extra files are kept, since {reason}")
    return False


class CheckpointSteps:
    def __init__(self, copier: Copier) -> None:
        self._copier, self._plan, self._journal = copier, copier.plan, copier.plan.journal
        self._folders: list[FolderPair] = []
        self._mirrors: list[Mirror] = []
        self._whole: set[Location] = set()
        """The manifests at the target that are known to be good."""
        self._waiting: list[tuple[FolderPair, Step]] = []
        """Files that would have broken a checkpoint at the target."""
        self._grouped: set[Location] = set()
        """The targets of the files that a manifest in the source lists."""
        self._has_gaps = False
        """The successor of an extra checkpoint may have been missed, or is not whole."""

    def run(self) -> set[Location]:
        """Take all steps, and return the sources that a move has to keep."""
        refuse_hidden(self._copier)
        copier, heads, tasks = self._copier, other_heads(self._copier), list[Task]()

        def sort(folder: FolderPair) -> None:
            with self._journal.attempt(folder.source):
                tasks.extend(list(self._tasks_in(folder)))

        marks = Marks(copier, heads)
        marks.withdraw()
        copier.each(sort, sort_by_folder(self._plan, heads))
        # The largest go first, so that none is left to run alone at the end.
        copier.each(lambda task: task[1](), sorted(tasks, key=lambda task: -task[0]))
        copier.each(self._take_pointers, self._folders)
        if not self._waiting:
            marks.publish()
        if _may_delete_extras(self._plan, self._has_gaps):
            self._delete_extras(marks.withdrawn)
        if self._waiting:
            self._take_waiting_steps()
            marks.publish()
        return marks.split_sources() | self._split_sources() if self._plan.moves else set()

    def _take_waiting_steps(self) -> None:
        """Shards without a manifest may take their place once the checkpoint there is deleted."""
        residents = cache(Residents)
        for folder, step in self._waiting:
            with self._journal.attempt(step.source.location):
                manifest = residents(folder.before).manifest_of(step.target.name)
                if manifest in folder.doomed and folder.pointers:
                    raise AbortedError(
                        f"left out, since the source has not finished saving {manifest} again; "
                        "the earlier save stays at the target",
                        uri=step.source.location.uri,
                    )
                if manifest:
                    raise alone(step.target, manifest)
                self._copier.take(replace(step, need="copy"))

    def _delete_extras(self, renewed: set[Location]) -> None:
        """Delete what the source lacks. Files that a writer may yet commit go through its fence."""
        kept = {
            mirror.folder.target.child(name)
            for mirror in self._mirrors
            for name in (*mirror.not_extra, *(mirror.handled if mirror.is_whole else ()))
        }
        loose = self._plan.steps.keys() - self._grouped - {s.target for _, s in self._waiting}
        for head, lost in partly_lost(self._plan, loose, renewed):
            kept |= lost
            self._journal.warn(
                f"{head}: its checkpoint stays, since the source's is not whole without "
                f"{min(each.name for each in lost)}"
            )
        extras = [each for each in self._plan.extras if each.location not in kept]
        claimed: dict[tuple[Location, str, Layout], list[Entry]] = defaultdict(list)
        heads = names_by_folder(
            Entry(to, s.source.statistics, "") for to, s in self._plan.steps.items()
        )
        for folder, entries in names_by_folder(extras).items():
            if self._is_ahead(folder):
                staying = roles.files_that_go_with(
                    [each.location for each in entries.values() if roles.rank(each) == 1], []
                )
                extras = [each for each in extras if each.location not in staying]
                entries = {n: each for n, each in entries.items() if each.location not in staying}
                if staying:
                    self._journal.warn(
                        f"{folder}: its checkpoints stay, as its state file is newer"
                    )
            if self._has_moved_on(folder, entries):
                return self._journal.warn("extra files are kept, since the source has moved on")
            for name, layout, entry in _claims(entries, [*heads[folder], *entries]):
                claimed[folder, name, layout].append(entry)
        data = {entry.location for entries in claimed.values() for entry in entries}
        files = [each for each in extras if not (each.location in data or each.is_real_directory)]
        # On a disk that ignores case, an extra name may lead to a file that was just copied.
        delete_entries(files, self._journal, as_listed=not is_store(self._plan.target.filesystem))
        self._copier.each(lambda item: self._collect(*item[0], item[1]), claimed.items())
        holders = {folder for each in kept for folder in above(each)}
        folders = [e for e in extras if e.is_real_directory and e.location not in holders]
        delete_entries(folders, self._journal)

    def _split_sources(self) -> set[Location]:
        """Return the sources that a move has to keep, so that their checkpoints stay whole."""
        failed = {each.subject for each in self._journal.failures}
        kept: set[Location] = set()
        for mirror in self._mirrors:
            source, group = mirror.folder.source, mirror.group
            files = set(map(source.child, (group.head, *group.members, *mirror.handled)))
            copied = filter(None, map(self._copier.copied.get, files))
            for entry in copied:
                now = look(entry.location)
                if now and not is_same_version(now, entry.statistics):
                    self._journal.fail(entry.location, changed_since_listed())
                    failed.add(entry.location)
            if not failed.isdisjoint([*files, *map(source.child, mirror.folder.pointers)]):
                kept |= files
        return kept

    def _tasks_in(self, folder: FolderPair) -> Iterator[Task]:
        is_examined, rest = folder.examine(), dict(folder.steps)
        if is_examined:
            for name in folder.pointers:
                folder.before.get(name)  # Its version is noted before any checkpoint is copied.
                del rest[name]
            self._folders.append(folder)
            bundles = _overlapping(folder.groups())
            grouped = {
                n for groups in bundles for each in groups for n in (each.head, *each.members)
            }
            for groups in bundles:
                names = {name for each in groups for name in (each.head, *each.members)}
                self._grouped.update(map(folder.target.child, names))
                steps = [rest.pop(name) for name in sorted(names) if name in rest]
                has_model = folder.model in names
                beside = [
                    rest.pop(n)
                    for n in list(rest)
                    if has_model and n not in grouped and _follows_model(n)
                ]
                size = sum(map(bytes_to_move, (*steps, *beside)))
                yield size, partial(self._take_groups, folder, groups, beside)
        for step in rest.values():
            yield bytes_to_move(step), partial(self._take_plain, folder, step)

    def _take_plain(self, folder: FolderPair, step: Step) -> None:
        copier, name = self._copier, step.target.name
        if _marks_a_save(step) and not self._plan.moves:
            return copier.skip(step)
        with self._journal.attempt(step.source.location), _excusing_litter(step):
            is_in_step = step.target in copier.fences and roles.serves_resuming(name)
            if is_in_step and step.need == "copy" and not step.old:
                return replace_file(step, copier, is_new=True)
            if not (step.writes and folder.may_touch_checkpoint(name)):
                # A file of any name may be a checkpoint that is being written again.
                is_shorter = step.old and step.source.statistics.length < step.old.length
                is_checked = is_shorter and step.writes and step.is_in_tree
                return replace_file(step, copier) if is_checked else copier.take(step)
            old, head = folder.before.get(name), folder.residents.manifest_of(name)
            if copier.holds(step, old) if head else copier.is_equal(step):
                is_skipped = folder.is_tree and not self._plan.moves
                return copier.skip(step) if is_skipped else copier.take(step)
            if head and folder.is_tree and (old or head in folder.doomed):
                return self._waiting.append((folder, step))
            if head and old and not is_damaged(step.target):
                raise alone(step.target, head)
            if head:
                folder.require_one_save(head, copier)
            if old and folder.is_tree:
                return replace_file(replace(step, need="copy"), copier)
            copier.take(step)

    def _take_groups(self, folder: FolderPair, groups: list[Group], beside: list[Step]) -> None:
        """Copy checkpoints, and then the files beside them that only suit that very save."""
        handled, other = set[str](), None
        for group in groups:
            names = [*group.members, group.head]
            rivals = {group.name, *group.layout.manifest_names(group.name)} & folder.unmatched
            is_settled = all(folder.steps[name].need == "skip" for name in names) and not rivals
            if group.has_gaps or not is_settled:
                handled.update(names)  # After a failure, none of them is taken as a plain file.
                mirror = Mirror(folder, group, self._copier)
                with self._journal.attempt(folder.source.child(group.head)):
                    self._run(mirror)
                    handled = handled.difference(names) | mirror.handled
                other = group.name if mirror.leaves_other_save else other
        for name in dict.fromkeys(n for each in groups for n in (*each.members, each.head)):
            step = folder.steps[name]
            # A stray is a save's work in progress, and may be gone.
            if name not in handled and (not step.writes or look(step.source.location)):
                self._take_plain(folder, step)
        if not other:
            return self._copier.each(partial(self._take_plain, folder), beside)
        for step in beside:
            if step.writes and not self._copier.is_equal(step):
                self._journal.warn(
                    f"{step.source.location}: left out, since the target keeps its own {other}, "
                    "which is newer or could not be replaced"
                )
            self._copier.skip(step)

    def _run(self, mirror: Mirror) -> None:
        folder, group = mirror.folder, mirror.group
        self._mirrors.append(mirror)
        mirror.run()
        if mirror.is_whole:
            self._whole.add(folder.target.child(group.head))
        elif mirror.warn_of_gaps() and group.name not in folder.steps:  # Or that hides it.
            self._has_gaps |= folder.succeeds_step or any(map(roles.may_be_data, folder.doomed))
        if mirror.has_vanished:
            self._journal.warn(f"{folder.source.child(group.head)}: deleted since it was listed")
            self._has_gaps |= not folder.pointers  # Else that leads to its successor.

    # Pointers

    def _take_pointers(self, folder: FolderPair) -> None:
        for name in folder.pointers:
            with self._journal.attempt(folder.source.child(name)):
                self._copy_pointer(folder, name)

    def _copy_pointer(self, folder: FolderPair, name: str) -> None:
        """A live writer may have saved since the listing, so this copies what is named by now."""
        copier, listed, layout = self._copier, folder.steps[name], roles.pointer_layout(name)
        assert layout
        if listed.need == "keep":
            return copier.skip(listed)
        old, is_published, missed = folder.before.get(name), False, list[str]()
        for _ in range(ATTEMPTS):
            step = folder.look_again(name)
            content = step.source.location.read_bytes(roles.MAX_POINTER_BYTES + 1)
            try:
                *earlier, latest = layout.kept(content)
            except Malformed as fault:
                if old and roles.latest_of(step.target, layout):
                    message = "it is damaged, so the one at the target stays"
                    raise DataLossError(message, uri=step.source.location.uri) from fault
                return copier.take(listed)
            self._require_no_failure(folder, latest, step.source.location)
            is_whole = not _has_changed(step) and self._catch_up(folder, layout, latest)
            # Unless it has changed, one that names nothing does so in the source too.
            if not is_whole and _has_changed(step):
                continue
            if not is_whole:
                _require_not_lost(folder, step, layout.manifest_names(latest)[0])
            missed = self._take_unlisted(folder, layout, earlier)
            is_new = not _holds(step.target, old, content)
            if is_new:
                if old and not is_whole:
                    _require_sound_successor(folder, step, layout, latest)
                _replace(step, old, content, copier)
            settle(step, content, is_new, copier)
            old = look(step.target) if is_new else old
            if is_new or not (self._plan.mirrors or is_published):
                copier.note(step, step.source.statistics)
            elif not is_published:
                copier.skip(step)
            is_published = True
            if not _has_changed(step):  # So the source itself lacks any that were missed.
                return
        if not is_published:
            raise kept_changing(listed.source.location)
        if missed:
            self._has_gaps = True  # It may have been the best, so the former best has to stay.
            self._journal.warn(f"{folder.source.child(missed[0])}: deleted before it was copied")

    def _take_unlisted(self, folder: FolderPair, layout: Layout, names: list[str]) -> list[str]:
        """Copy those checkpoints that came after the listing, and return the ones that are gone."""
        missed = []

        def take(name: str) -> None:
            head = layout.manifest_names(name)[0]
            if head not in folder.steps and folder.target.child(head) not in self._whole:
                with self._journal.attempt(folder.source.child(head)):
                    if not self._catch_up(folder, layout, name) and folder.wants(head):
                        missed.append(name)

        self._copier.each(take, dict.fromkeys(names))
        return missed

    def _catch_up(self, folder: FolderPair, layout: Layout, latest: str) -> bool:
        head = layout.manifest_names(latest)[0]
        is_new = head not in folder.steps or _has_changed(folder.steps[head])
        if is_new and "/" not in head and folder.wants(head):
            self._run(Mirror(folder, Group(layout, head), self._copier))
        return folder.target.child(head) in self._whole

    def _require_no_failure(self, folder: FolderPair, latest: str, pointer: Location) -> None:
        for failure in list(self._journal.failures):
            failed = failure.subject
            if isinstance(failed, Location) and paths.is_within(failed.path, folder.source.path):
                rest = failed.name.removeprefix(paths.split(latest)[1])
                if rest != failed.name and rest[:1] in ("", ".", "-"):
                    raise FailedPreconditionError(
                        f"not copied, since it names {failed.name}, which failed", uri=pointer.uri
                    )

    # Deleting

    def _is_ahead(self, target: Location) -> bool:
        """Tell whether ``--update`` has kept a folder's pointer, which needs what it points at."""
        steps = (self._plan.steps.get(target.child(each.pointer or "")) for each in layouts())
        return any(step and step.need == "keep" for step in steps)

    def _has_moved_on(self, target: Location, extras: dict[str, Entry]) -> bool:
        """A listing can miss both a trainer's new checkpoint and the one that it then deleted."""
        source = self._plan.folders.get(target)
        if not (source and any(map(roles.manifest_layout, extras))):
            return False
        if any(each.target == target and each.pointers for each in self._folders):
            return False
        below = target.path.removeprefix(self._plan.target.path).strip("/")
        return any(
            roles.manifest_layout(name)
            and target.child(name) not in self._plan.steps
            and not self._plan.exclude.cover(paths.join(below, name), is_directory=False)
            for name in Survey(source.location).files
        )

    def _collect(self, folder: Location, name: str, layout: Layout, entries: list[Entry]) -> None:
        with self._journal.attempt(entries[0].location):
            commit = Commit(folder, name, layout)
            listed = {each.location.name: each for each in entries}
            now = commit.survey.among(listed)
            same = [n for n, each in now.items() if is_same_version(each, listed[n].statistics)]
            head = self._plan.steps.get(commit.manifest)
            source = head and read_manifest(head.source.location, layout)
            deleted = commit.collect(same, mirrored=source.content if source else b"")
            gone = listed.keys() - now.keys() | {*deleted}
            for each in sorted(gone):
                self._journal.record(deletion(listed[each]))


def _marks_a_save(step: Step) -> bool:
    """Left behind in a copy, such a mark would have its step pruned there."""
    is_empty = not step.source.statistics.length
    return step.is_in_tree and is_empty and step.target.name.endswith(UNLISTED_SUFFIX)


def _follows_model(name: str) -> bool:
    return describes_model(name) or is_training_file(name) or name == TRAINER_STATE


def _overlapping(groups: list[Group]) -> list[list[Group]]:
    """Bundle the checkpoints that share a file, since those cannot be copied at once."""
    bundles: dict[str, list[Group]] = {}
    for group in groups:
        bundle = [group]
        for other in {id(b): b for n in group.members if (b := bundles.get(n))}.values():
            bundle += other
        for each in bundle:
            bundles.update(dict.fromkeys([each.head, *each.members], bundle))
    return list({id(each): each for each in bundles.values()}.values())


def _claims(extras: dict[str, Entry], names: list[str]) -> Iterator[tuple[str, Layout, Entry]]:
    """Yield the extra files that are named like a checkpoint's data, each with that checkpoint."""
    sharing = {
        layout.checkpoint_name(name): layout
        for name in names
        if (layout := roles.manifest_layout(name)) and layout.shares_files
    }
    for name, entry in extras.items():
        owners = ((each.owner(name), each) for each in layouts())
        claims = [(owner.checkpoint, layout) for owner, layout in owners if owner]
        claims += (
            each for each in sharing.items() if name.startswith(each[1].common_start(each[0]))
        )
        if claims and roles.rank(entry) == 2:
            yield *claims[0], entry


@contextmanager
def _excusing_litter(step: Step) -> Iterator[None]:
    """A live trainer deletes shards that no index lists, and empty files that mark its work."""
    try:
        yield
    except NotFoundError:
        source = step.source
        is_shard = any(each.owner(source.location.name) for each in layouts())
        is_litter = not source.statistics.is_symlink and (is_shard or not source.statistics.length)
        if not (step.is_in_tree and is_litter) or look(source.location):
            raise


def _has_changed(step: Step) -> bool:
    now = look(step.source.location)
    return not (now and is_same_version(now, step.source.statistics))


def _holds(file: Location, found: FileStatistics | None, content: bytes) -> bool:
    with suppress(OpError):  # It is archived, or we may only write.
        if found and found.length == len(content) and not found.is_symlink:
            return file.read_bytes(len(content) + 1) == content
    return False


def _replace(step: Step, old: FileStatistics | None, content: bytes, copier: Copier) -> None:
    copier.make_folder(step.target.parent)
    if old and old.is_symlink and not look(step.target):
        old = None  # A link that leads nowhere has no version to go by.
    try:
        Slot(step.target, old, (step.source.statistics,)).write(content)
    except SlotLost as error:
        if not _holds(step.target, look(step.target), content):
            message = "another writer has changed it meanwhile, so it was not replaced"
            raise AbortedError(message, uri=step.target.uri) from error


def _require_not_lost(folder: FolderPair, pointer: Step, head: str) -> None:
    """Raise if ``--delete`` would take the last whole copy of what a pointer names."""
    if head in folder.doomed and opens(folder.target.child(head)):
        raise FailedPreconditionError(
            f"it names a checkpoint that has lost its {head}; the one at the target stays",
            uri=pointer.source.location.uri,
        )


def _require_sound_successor(folder: FolderPair, step: Step, layout: Layout, latest: str) -> None:
    """Raise if the target's pointer would leave a whole checkpoint for one that is not."""
    former = roles.latest_of(step.target, layout)
    if former in (None, latest) or opens(folder.target.child(latest)):
        return
    if former and opens(folder.target.child(former)):
        why = "; the filters leave out part of it" if folder.plan.exclude else ""
        raise FailedPreconditionError(
            f"not copied, since it names {latest}, which is missing or damaged{why}",
            uri=step.source.location.uri,
        )
