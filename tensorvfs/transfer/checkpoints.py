"""Copies folders that may hold checkpoints: data, then manifests, then pointers and marks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import chain

from tensorvfs.checkpoint.finding import SAVED_MODEL_FILES, VARIABLES
from tensorvfs.checkpoint.formats.probe import look
from tensorvfs.checkpoint.formats.registry import layouts
from tensorvfs.checkpoint.model.names import UNLISTED_SUFFIX
from tensorvfs.errors import (
    AbortedError,
    NotFoundError,
)
from tensorvfs.files.journal import Change
from tensorvfs.files.location import Location
from tensorvfs.transfer import roles
from tensorvfs.transfer.copier import Copier, bytes_to_move
from tensorvfs.transfer.extras import delete_extras, may_delete_extras
from tensorvfs.transfer.folders import (
    FolderPair,
    Group,
    other_heads,
    sort_by_folder,
)
from tensorvfs.transfer.marks import Marks
from tensorvfs.transfer.mirror import Mirror, Mirrors, replace_file
from tensorvfs.transfer.plan import Step
from tensorvfs.transfer.pointers import PointerCopy, examine_pointers
from tensorvfs.transfer.removal import delete_entries
from tensorvfs.transfer.rivals import refuse_rivals
from tensorvfs.transfer.roles import Residents, alone, is_damaged

Task = tuple[int, Callable[[], None]]
"""The bytes that some work moves, and the work."""


def rehearse(copier: Copier) -> None:
    """Note what would be done, and what can be seen to fail."""
    plan, journal, steps = copier.plan, copier.plan.journal, list[Step]()

    def take(step: Step) -> None:
        with journal.attempt(step.source.location):
            copier.take(step)

    refuse_rivals(copier)
    for folder in sort_by_folder(plan, []):
        with journal.attempt(folder.source):
            if is_due := folder.is_due():
                examine_pointers(folder, copier)
            groups = folder.groups() if is_due and not plan.no_clobber else []
            for group in (each for each in groups if folder.steps[each.head].need != "keep"):
                for name, old in folder.before.among(folder.other_form(group)).items():
                    if name not in folder.doomed:
                        journal.record(
                            Change("delete", folder.target.child(name), length=old.length)
                        )
            steps += folder.steps.values()
    copier.each(take, steps)
    if may_delete_extras(plan):
        delete_entries(plan.extras, journal)


class CheckpointSteps:
    def __init__(self, copier: Copier) -> None:
        self._copier, self._plan, self._journal = copier, copier.plan, copier.plan.journal
        self._mirrors = Mirrors(copier)
        self._pointers: list[PointerCopy] = []
        self._waiting: list[tuple[FolderPair, Step]] = []
        """Files that would have broken a checkpoint at the target."""
        self._graphs: list[tuple[FolderPair, Step]] = []
        """They follow their variables."""
        self._grouped: set[Location] = set()
        """The targets of the files that a manifest in the source lists."""

    def run(self) -> set[Location]:
        """Take all steps, and return the sources that a move has to keep."""
        refuse_rivals(self._copier)
        copier, heads, tasks = self._copier, other_heads(self._copier), list[Task]()

        def sort(folder: FolderPair) -> None:
            with self._journal.attempt(folder.source):
                tasks.extend(list(self._tasks_in(folder)))

        marks = Marks(copier, heads)
        marks.withdraw()
        copier.each(sort, sort_by_folder(self._plan, heads))
        # The largest go first, so that none is left to run alone at the end.
        copier.each(lambda task: task[1](), sorted(tasks, key=lambda task: -task[0]))
        copier.each(self._take_pointer, self._pointers)
        copier.each(lambda graph: self._take_graph(*graph), self._graphs)
        if not self._waiting:
            marks.publish()
        if may_delete_extras(self._plan, self._mirrors.has_gaps):
            loose = self._plan.steps.keys() - self._grouped - {s.target for _, s in self._waiting}
            followed = {each.target.parent: each.heads for each in self._pointers}
            delete_extras(self._mirrors, loose, marks.withdrawn, followed)
        if self._waiting:
            self._take_waiting_steps()
            marks.publish()
        return marks.split_sources() | self._mirrors.split_sources() if self._plan.moves else set()

    def _take_pointer(self, pointer: PointerCopy) -> None:
        with self._journal.attempt(pointer.source):
            pointer.run()

    def _take_graph(self, folder: FolderPair, step: Step) -> None:
        variables = folder.source.child(VARIABLES)
        failed = (each.subject for each in list(self._journal.failures))
        if any(variables in (each, each.parent) for each in failed if isinstance(each, Location)):
            return self._leave_out([step], "its variables were not copied")
        self._take_plain(folder, step)

    def _leave_out(self, steps: list[Step], reason: str) -> None:
        for step in steps:
            if step.writes and not self._copier.is_equal(step):
                self._journal.warn(f"{step.source.location}: left out, since {reason}")
            self._copier.skip(step)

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

    def _tasks_in(self, folder: FolderPair) -> Iterator[Task]:
        rest = dict(folder.steps)
        self._graphs += [(folder, rest.pop(name)) for name in SAVED_MODEL_FILES if name in rest]
        if folder.is_due():
            examine_pointers(folder, self._copier)
            for name in folder.pointers:
                self._pointers.append(PointerCopy(folder, name, self._mirrors))
                del rest[name]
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
                    if has_model and n not in grouped and roles.follows_model(n)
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
            # Outside a run, the source has lost that manifest, or is saving it again.
            is_unfinished = old and head in folder.doomed and not folder.is_run
            if head and folder.is_tree and (old or head in folder.doomed) and not is_unfinished:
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
        handled, other, has_failed = set[str](), None, False
        for group in groups:
            names = [*group.members, group.head]
            rivals = {group.name, *group.layout.manifest_names(group.name)} & folder.unmatched
            is_settled = all(folder.steps[name].need == "skip" for name in names) and not rivals
            if group.has_gaps or not is_settled:
                handled.update(names)  # After a failure, none of them is taken as a plain file.
                mirror, is_done = Mirror(folder, group, self._copier), False
                with self._journal.attempt(folder.source.child(group.head)):
                    self._mirrors.run(mirror)
                    handled, is_done = handled.difference(names) | mirror.handled, True
                if group.head == folder.model or all(g.head != folder.model for g in groups):
                    has_failed |= not is_done
                    other = group.name if mirror.leaves_other_save else other
        for name in dict.fromkeys(n for each in groups for n in (*each.members, each.head)):
            step = folder.steps[name]
            # A stray is a save's work in progress, and may be gone.
            if name not in handled and (not step.writes or look(step.source.location)):
                self._take_plain(folder, step)
        if not (other or has_failed):
            return self._copier.each(partial(self._take_plain, folder), beside)
        kept = f"the target keeps its own {other}, which is newer or could not be replaced"
        self._leave_out(beside, kept if other else "its model was not copied")


def _marks_a_save(step: Step) -> bool:
    """Left behind in a copy, such a mark would have its step pruned there."""
    is_empty = not step.source.statistics.length
    return step.is_in_tree and is_empty and step.target.name.endswith(UNLISTED_SUFFIX)


def _overlapping(groups: list[Group]) -> list[list[Group]]:
    """Bundle the checkpoints that share a file, since those cannot be copied at once."""
    bundles: dict[str, list[Group]] = {}
    for group in groups:
        others = {id(b): b for n in (group.name, *group.members) if (b := bundles.get(n))}
        bundle = [*chain.from_iterable(others.values()), group]
        for each in bundle:
            bundles.update(dict.fromkeys([each.head, *each.members], bundle))
    return list({id(each): each for each in bundles.values()}.values())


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
