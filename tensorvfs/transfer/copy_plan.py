"""The plans of ``cp`` and ``mv``."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tensorvfs.files.journal import Journal
from tensorvfs.files.listing import Entry, Walker, folders_above
from tensorvfs.files.location import Location
from tensorvfs.files.matching import locate
from tensorvfs.files.patterns import Exclusions
from tensorvfs.filesystem_api import FileStatistics, paths
from tensorvfs.filesystem_api.declarations import DIRECTORY
from tensorvfs.filesystem_api.errors import FailedPreconditionError, IsADirectory
from tensorvfs.transfer.destinations import (
    Occupants,
    Pair,
    is_store,
    pair_up,
    refuse_alias,
    refuse_overlap,
    target_folder_exists,
)
from tensorvfs.transfer.overlaps import protect_sources
from tensorvfs.transfer.plan import Plan, Step
from tensorvfs.transfer.removal import refuse_root


def plan_copy(
    sources: Sequence[str],
    target: str,
    journal: Journal,
    *,
    recursive: bool = False,
    no_clobber: bool = False,
    exclude: Sequence[str] = (),
    include: Sequence[str] = (),
    preserve: bool = False,
    version_id: str | None = None,
) -> Plan:
    """Plan ``cp``. Links in the sources are followed."""
    plan = Plan(
        journal,
        locate(target),
        Exclusions(exclude, include),
        no_clobber=no_clobber,
        preserves=preserve,
    )
    occupants = Occupants(plan.target, looks_at_stores=no_clobber)
    for pair in pair_up(sources, target, journal, recursive=recursive, version_id=version_id):
        with journal.attempt(pair.source.location):
            source = pair.source
            is_judged = pair.is_one_of_several or not source.is_directory
            if is_judged and plan.exclude.cover(source.name, source.is_directory):
                plan.is_filtered = True
            elif source.is_directory:
                _add_tree(plan, pair, occupants, renames=False)
            else:
                _add_one(plan, pair, occupants, renames=False)
    plan.warn_if_emptied()
    return protect_sources(plan)


def plan_content(
    source: Location, names: Iterable[str] | None, target: Location, journal: Journal
) -> Plan:
    """Plan the copy of these files of a folder, or with None of all, to the same paths."""
    plan = Plan(journal, target)
    occupants = Occupants(target, looks_at_stores=False)
    top = Entry(source, source.stat_if_exists() or DIRECTORY, source.name)
    if names is None:
        refuse_overlap(pair := Pair(top, target))
        _add_tree(plan, pair, occupants, renames=False)
    else:  # So that another checkpoint there keeps any file that it needs.
        plan.merges, plan.folders[target] = True, top
    for name in names or ():
        file = source.child(name)
        pair = Pair(Entry(file, file.stat(), name, is_named=True), target.child(name), name)
        _add_one(plan, pair, occupants, renames=False)
    return protect_sources(plan)


def plan_move(
    sources: Sequence[str], target: str, journal: Journal, *, no_clobber: bool = False
) -> Plan:
    """Plan ``mv``: as renames where they are atomic, and otherwise as copies and deletions."""
    plan = Plan(journal, locate(target), moves=True, no_clobber=no_clobber)
    occupants = Occupants(plan.target, looks_at_stores=no_clobber)
    for pair in pair_up(sources, target, journal, recursive=True):
        source = pair.source.location
        with journal.attempt(source):
            refuse_root(source, "use cp -r or sync")
            if not journal.dry_run:
                refuse_alias(pair)
            filesystem = source.filesystem
            renames = filesystem is pair.target.filesystem and filesystem.guarantees.atomic_rename
            if renames and pair.source.is_real_directory:
                is_whole = not (occupants.find(pair.name) or pair.target in plan.steps)
            else:
                is_whole = renames or not pair.source.is_directory
            (_add_one if is_whole else _add_tree)(plan, pair, occupants, renames)
    return protect_sources(plan)


def _add_one(plan: Plan, pair: Pair, occupants: Occupants, renames: bool) -> None:
    if plan.moves and pair.source.statistics.is_special and not renames:
        raise FailedPreconditionError("a pipe or device cannot be moved; use cp")
    target = pair.target
    is_disk_like = not is_store(target.filesystem)
    old = occupants.find(pair.name) if is_disk_like or plan.no_clobber else None
    is_typed_link = is_disk_like and not pair.name and target.canonical() != target.anchored()
    if is_typed_link and not (renames or (old and old.is_special)):
        target = target.canonical()
    plan.add(Step(pair.source, target, "keep" if old and plan.no_clobber else "copy", old, renames))


def _add_tree(plan: Plan, pair: Pair, occupants: Occupants, renames: bool) -> None:
    is_disk_like = not is_store(pair.target.filesystem)
    if is_disk_like:
        occupants.find_folder(pair.name)
    exists = target_folder_exists(pair)
    plan.merges |= exists
    entries, filters = plan.list_source(pair, follow_links=not renames), plan.filters_of(pair)
    if pair.is_one_of_several and not (entries or filters.includes("", is_directory=True)):
        return
    if pair.source.statistics.is_symlink:
        entries = [replace(entry, is_behind_link=True) for entry in entries]
    taken: dict[str, FileStatistics] = {}
    if exists and plan.no_clobber and not is_disk_like:
        taken = {each.name: each.statistics for each in Walker().walk(pair.target)}
    folders: list[Entry] = [pair.source]
    blocked: set[str] = set()
    for entry in entries:
        if blocked and not blocked.isdisjoint(folders_above(entry.name)):
            continue
        is_folder = entry.is_real_directory or (entry.is_directory and not renames)
        find = occupants.find_folder if is_folder else occupants.find
        try:
            old = find(paths.join(pair.name, entry.name)) if is_disk_like else taken.get(entry.name)
        except FailedPreconditionError as error:
            plan.journal.fail(entry.location, error)
            blocked.add(entry.name)
            continue
        if is_folder:
            folders.append(entry)
        elif is_disk_like and old and old.is_directory and not (old.is_symlink or plan.no_clobber):
            place = pair.target.child(entry.name).uri
            plan.journal.fail(entry.location, IsADirectory("a folder is in the way", uri=place))
        else:
            target, is_kept = pair.target.child(entry.name), old and plan.no_clobber
            plan.add(Step(entry, target, "keep" if is_kept else "copy", old, renames, filters))
    unblocked = [each for each in entries if blocked.isdisjoint(folders_above(each.name))]
    plan.add_empty_folders(pair, unblocked, {*taken, *blocked, ""} if exists else set())
    if plan.moves:
        plan.moved_folders += [folder for folder in folders if not folder.is_behind_link]
