"""Carrying out a plan: many files at once, past the ones that fail, and deleting last."""

from __future__ import annotations

from contextlib import closing, suppress

from tensorvfs.checkpoint.formats import is_ordinary, possible_heads
from tensorvfs.files.allowances import files_at_once
from tensorvfs.files.copying import OnProgress, ignore_progress
from tensorvfs.files.journal import Change
from tensorvfs.files.listing import folders_above
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api.errors import OpError
from tensorvfs.filesystem_api.permissions import no_wider_than
from tensorvfs.transfer.copier import Copier, bytes_to_move
from tensorvfs.transfer.destinations import has_folders, heads_around, look_at
from tensorvfs.transfer.plan import Plan, Step
from tensorvfs.transfer.removal import delete_entries

_LARGE_BYTES = 64 << 20
"""A file of more than this is not taken for a manifest."""


def carry_out(
    plan: Plan, *, jobs: int | None = None, on_progress: OnProgress = ignore_progress
) -> None:
    """Do all that a plan says, and note it in the plan's journal. A dry run only notes it."""
    journal, steps = plan.journal, plan.steps.values()
    filesystems = {end.filesystem for step in steps for end in (step.source.location, step.target)}
    threads = jobs or files_at_once(*filesystems)
    if journal.dry_run and not any(step.need == "compare" for step in steps):
        threads = 1  # So that it lists in order.
    _clear_obstacles(plan)
    with closing(Copier(plan, threads, on_progress)) as copier:
        kept = _take_steps(plan, copier)
        _create_empty_folders(plan, copier)
        if plan.moves and not journal.dry_run:
            _delete_moved_sources(plan, copier, kept)


def _clear_obstacles(plan: Plan) -> None:
    """Nothing goes below an obstacle that stays, since it may be a link."""
    before = len(plan.journal.failures)
    delete_entries(plan.obstacles, plan.journal)
    if stuck := tuple(f"{each.subject}/" for each in plan.journal.failures[before:]):
        plan.steps = {to: step for to, step in plan.steps.items() if not to.uri.startswith(stuck)}
        plan.empty_folders = [to for to in plan.empty_folders if not to.uri.startswith(stuck)]


def _take_steps(plan: Plan, copier: Copier) -> set[Location]:
    """Return the sources that a move has to keep, so that their checkpoints stay whole."""
    journal, steps = plan.journal, list(plan.steps.values())

    def take(step: Step) -> None:
        with journal.attempt(step.source.location):
            copier.take(step)

    if plan.is_unseen:
        copier.each(take, sorted(steps, key=bytes_to_move, reverse=True))
    elif not plan.unmatched and (_is_one_plain_file(steps) or not any(s.writes for s in steps)):
        for step in steps:  # Loading the formats would only slow the start.
            take(step)
    else:
        from tensorvfs.transfer.checkpoints import CheckpointSteps, rehearse

        if not journal.dry_run:
            return CheckpointSteps(copier).run()
        rehearse(copier)
    return set()


def _is_one_plain_file(steps: list[Step]) -> bool:
    """Tell whether the plan is for one large file, which lands in no checkpoint."""
    if len(steps) != 1 or steps[0].is_in_tree or bytes_to_move(steps[0]) <= _LARGE_BYTES:
        return False
    source, target = steps[0].source.location, steps[0].target
    with suppress(OpError):
        is_plain = is_ordinary(target.name) or not look_at(target)
        return is_plain and not (possible_heads([target.name]) or heads_around([(source, target)]))
    return False


def _create_empty_folders(plan: Plan, copier: Copier) -> None:
    for folder in plan.empty_folders:
        if has_folders(folder.filesystem):
            with plan.journal.attempt(folder):
                if not plan.journal.dry_run:
                    source = plan.folders.get(folder)
                    copier.make_folder(folder.parent)
                    with no_wider_than(source.statistics if source else None):
                        folder.filesystem.recursively_create_dir(folder.path)
                plan.journal.record(Change("create", folder))


def _delete_moved_sources(plan: Plan, copier: Copier, kept: set[Location]) -> None:
    """This waits for every copy, since a source may be a link to another."""
    copied = [each for each in copier.copied.values() if not each.is_behind_link]
    plan.left_behind += kept
    done = [each for each in copied if each.location not in kept]
    delete_entries(done, plan.journal, record=False, as_listed=True)

    failed = [each.subject for each in plan.journal.failures if isinstance(each.subject, Location)]
    if not set(failed).isdisjoint(plan.empty_folders):
        return
    needed = {
        staying.at(path)
        for staying in (*failed, *plan.left_behind)
        for path in (staying.path, *folders_above(staying.path))
    }
    emptied = [
        folder
        for folder in plan.moved_folders
        if folder.location.at(folder.location.path.rstrip("/")) not in needed
    ]
    delete_entries(emptied, plan.journal, record=False)
