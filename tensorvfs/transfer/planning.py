"""From the listings of both ends to the plan of ``cp``, ``mv`` or ``sync``."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace

from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint.formats import is_ordinary
from tensorvfs.files.allowances import files_at_once
from tensorvfs.files.journal import Journal
from tensorvfs.files.listing import Entry, Walker, folders_above
from tensorvfs.files.location import Location
from tensorvfs.files.matching import locate
from tensorvfs.files.patterns import Exclusions
from tensorvfs.filesystem_api import FileStatistics, paths
from tensorvfs.filesystem_api.declarations import DIRECTORY
from tensorvfs.filesystem_api.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    IsADirectory,
    NotADirectory,
)
from tensorvfs.transfer.destinations import (
    Occupants,
    Pair,
    is_store,
    leads_nowhere,
    lies_within,
    look_at,
    pair_up,
    refuse_alias,
    refuse_overlap,
    target_folder_exists,
)
from tensorvfs.transfer.filtering import list_filtered, name_checkpoints
from tensorvfs.transfer.overlaps import protect_sources
from tensorvfs.transfer.plan import Need, Plan, Step
from tensorvfs.transfer.removal import refuse_full_paths, refuse_root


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
    pairs = list(pair_up(sources, target, journal, recursive=recursive, version_id=version_id))
    name_checkpoints(plan.exclude, (each.source for each in pairs))
    return _add_pairs(plan, pairs)


def plan_move(
    sources: Sequence[str], target: str, journal: Journal, *, no_clobber: bool = False
) -> Plan:
    """Plan ``mv``: as renames where they are atomic, and otherwise as copies and deletions."""
    plan = Plan(journal, locate(target), moves=True, no_clobber=no_clobber)
    return _add_pairs(plan, pair_up(sources, target, journal, recursive=True))


def plan_content(source: Location, names: Iterable[str] | None, target: Location) -> Plan:
    """Plan the copy of these files of a folder, or with None of all, to the same paths."""
    plan = Plan(Journal(), target)
    top = Entry(source, source.stat_if_exists() or DIRECTORY, source.name)
    if names is None:
        refuse_overlap(pair := Pair(top, target))
        return _add_pairs(plan, [pair])
    plan.merges, plan.folders[target] = True, top  # Another checkpoint there keeps what it needs.
    files = (Entry(source.child(n), source.child(n).stat(), n, is_named=True) for n in names)
    return _add_pairs(plan, [Pair(each, target.child(each.name), each.name) for each in files])


def _add_pairs(plan: Plan, pairs: Iterable[Pair]) -> Plan:
    occupants = Occupants(plan.target, looks_at_stores=plan.no_clobber)
    for pair in pairs:
        source, filesystem = pair.source, pair.source.location.filesystem
        is_judged = pair.is_one_of_several or not source.is_directory
        if is_judged and plan.exclude.cover(source.name, source.is_directory):
            plan.is_filtered = True
            continue
        with plan.journal.attempt(source.location):
            if plan.moves:
                refuse_root(source.location, "use cp -r or sync")
            if plan.moves and not plan.journal.dry_run:
                refuse_alias(pair)
            can_rename = (
                filesystem is pair.target.filesystem and filesystem.guarantees.atomic_rename
            )
            renames = plan.moves and can_rename
            if renames and source.is_real_directory:
                is_whole = not (occupants.find(pair.name) or pair.target in plan.steps)
            else:
                is_whole = renames or not source.is_directory
            (_add_one if is_whole else _add_tree)(plan, pair, occupants, renames)
    plan.warn_if_emptied()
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
    is_kept = plan.no_clobber and (old or _is_in_shards(target))
    plan.add(Step(pair.source, target, "keep" if is_kept else "copy", old, renames))


def _is_in_shards(model: Location) -> bool:
    """Tell whether a file of this name would hide a model that has several."""
    if is_ordinary(model.name):
        return False
    from tensorvfs.checkpoint.formats.registry import layouts

    heads = (
        n for each in layouts() if each.has_single_file for n in each.manifest_names(model.name)
    )
    return any(look_at(model.parent.child(name)) for name in heads)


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


def plan_sync(
    source: str,
    target: str,
    journal: Journal,
    *,
    delete: bool = False,
    max_delete: int | None = None,
    by_checksum: bool = False,
    update: bool = False,
    exclude: Sequence[str] = (),
    include: Sequence[str] = (),
    preserve: bool = False,
    listed: Sequence[Entry] = (),
) -> Plan:
    """Plan ``sync``. What is excluded is neither copied nor deleted.

    A caller who has listed the source gives its entry, followed by those below it, as ``listed``.
    """
    if max_delete is not None and (max_delete < 0 or not delete):
        raise InvalidArgumentError("--max-delete needs --delete, and a number of at least 0")
    folder = locate(source)
    top = listed[0] if listed else Entry(folder, folder.stat(), folder.name)
    pair = _checked_pair(top, locate(target), delete)
    plan = Plan(
        journal,
        pair.target,
        Exclusions(exclude, include),
        mirrors=True,
        compares_content=by_checksum,
        updates=update,
        preserves=preserve,
    )
    exists = target_folder_exists(pair)
    entries = plan.add_source(pair, [*listed[1:]]) if listed else plan.list_source(pair)
    # What looks extra may be the only copy that is left, as of a disk that is not mounted.
    link = next(filter(leads_nowhere, entries), None) if delete else None
    if link or (delete and journal.failures):
        why = "the source could not all be listed"
        if link:
            why = f"{link.location} is a link to nothing, as to a disk that is not mounted"
        journal.warn(f"nothing is deleted, since {why}")
        delete = False
    walker = Walker(journal.fail, exclude=plan.exclude)
    present = _by_name(list_filtered(walker, pair.target), entries) if exists else {}
    wanted = {entry.name for entry in entries}
    plan.unmatched = [old for name, old in present.items() if name not in wanted]
    plan.excluded = list(map(pair.target.child, walker.excluded))

    clashes = set()
    for entry in entries:
        if (old := present.get(entry.name)) and entry.is_directory != old.is_real_directory:
            if old.statistics.is_symlink:
                plan.obstacles.append(present.pop(entry.name))
            else:
                clashes.add(entry.name)
    if delete:
        refuse_full_paths(exclude, pair.target)
        protected = _protected(plan, present, walker.excluded)
        for name, old in list(present.items()):
            if name not in protected and old.name not in protected:
                if _is_among(name, clashes):
                    plan.obstacles.append(present.pop(name))
                elif name not in wanted:
                    plan.extras.append(present.pop(name))
    stuck = clashes & present.keys()
    for name in sorted(stuck):
        kind = "folder" if present[name].is_directory else "file"
        advice = "" if delete else "; --delete would replace it"
        error = FailedPreconditionError(
            f"a {kind} is in the way{advice}", uri=present[name].location.uri
        )
        journal.fail(present[name].location, error)

    files = [each for each in entries if not (each.is_directory or _is_among(each.name, stuck))]
    threads = files_at_once(folder.filesystem, pair.target.filesystem) if update and preserve else 1
    for step in map_all(
        lambda each: _step(plan, pair, each, present.get(each.name)), files, threads
    ):
        plan.add(step)

    lasting = {*present, ""} if exists else set()
    if not pair.target.filesystem.guarantees.real_directories:
        for extra in plan.extras:  # A folder that is only a prefix goes with its last key.
            lasting -= {"", *folders_above(extra.name)}
    lasting |= {entry.name for entry in entries if _is_among(entry.name, stuck)}
    plan.add_empty_folders(pair, entries, lasting)
    plan.warn_if_emptied()
    extras = len(plan.extras)
    protect_sources(plan)
    is_mounted = len(plan.extras) < extras  # It leads to files of the target.
    count = sum(not each.is_real_directory for each in (*plan.extras, *plan.obstacles))
    reason = None
    if max_delete is not None:
        reason = f"that is more than {max_delete:,}" if delete and count > max_delete else None
    elif delete and count and not is_mounted:
        from tensorvfs.transfer.losses import sign_of_no_disk

        reason = sign_of_no_disk(plan, folder, entries, present)
    if reason:
        raise FailedPreconditionError(
            f"{count:,} of its files would be deleted, and {reason}; nothing was changed. To allow "
            f"that, pass --max-delete {count}",
            uri=plan.target.uri,
        )
    return plan


def _checked_pair(top: Entry, target: Location, delete: bool) -> Pair:
    pair, source = Pair(top, target), top.location
    if not pair.source.is_directory:
        raise NotADirectory("sync takes folders; use cp for a file", uri=source.uri)
    refuse_overlap(pair)
    if delete and lies_within(source, target):
        raise InvalidArgumentError(
            f"--delete would delete the source, which lies in {target}", uri=source.uri
        )
    return pair


def _by_name(present: Sequence[Entry], sources: Sequence[Entry]) -> dict[str, Entry]:
    """Of a store's file and folder of one name, what the source lacks gets a key of its own."""
    counts = Counter(each.name for each in present)
    wanted = {(each.name, each.is_directory) for each in sources if counts[each.name] > 1}

    def key(old: Entry) -> str:
        is_extra_twin = counts[old.name] > 1 and (old.name, old.is_directory) not in wanted
        return f"{old.name}\0{old.is_directory}" if is_extra_twin else old.name

    return {key(old): old for old in present}


def _protected(plan: Plan, present: dict[str, Entry], excluded: list[str]) -> set[str]:
    """Return the names at the target that the filters keep from being deleted."""
    files = (name for name, old in present.items() if not old.is_directory)
    holders = {folder for name in files for folder in folders_above(name)}
    kept = _needed_by_excluded(plan)
    for name, old in present.items():  # An empty folder that was not asked for stays too.
        is_holder = old.is_directory and old.name in holders
        if not (is_holder or plan.exclude.includes(old.name, old.is_directory)):
            kept.add(name)
    return kept.union(*map(folders_above, (*excluded, *kept)))


def _needed_by_excluded(plan: Plan) -> set[str]:
    """Return the extra files without which an excluded part of a checkpoint would be useless."""
    if not (plan.unmatched and plan.excluded):
        return set()
    from tensorvfs.transfer.roles import files_that_go_with

    staying = files_that_go_with(plan.excluded, [each.location for each in plan.unmatched])
    needed = [each for each in plan.unmatched if each.location in staying]
    for each in needed:
        plan.journal.warn(f"{each.location}: not deleted, since a file that is left out needs it")
    return {each.name for each in needed}


def _is_among(name: str, names: Set[str]) -> bool:
    """Tell whether a name, or a folder above it, is one of these."""
    return bool(names) and not names.isdisjoint([name, *folders_above(name)])


def _step(plan: Plan, pair: Pair, entry: Entry, old: Entry | None) -> Step:
    need: Need = "compare"
    if old is None or old.statistics.is_symlink:  # What a link leads to is not the target's own.
        need = "copy"
    elif plan.updates and plan.is_newer(old, entry):
        need = "keep"
    elif entry.statistics.length != old.statistics.length and not entry.statistics.content_encoding:
        need = "copy"
    target = pair.target.child(entry.name)
    return Step(entry, target, need, old.statistics if old else None, filters=plan.exclude)
