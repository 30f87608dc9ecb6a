"""The last stage of ``sync --delete``: what the source lacks goes, unless a checkpoint needs it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Mapping, Set

from tensorvfs.checkpoint.commit.protocol import Commit
from tensorvfs.checkpoint.finding import deciding_file
from tensorvfs.checkpoint.formats.layout import Layout
from tensorvfs.checkpoint.formats.registry import is_claimed, layouts
from tensorvfs.checkpoint.survey import Survey, read_manifest
from tensorvfs.files.listing import Entry
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import paths
from tensorvfs.filesystem_api.versions import is_same_version
from tensorvfs.transfer import roles
from tensorvfs.transfer.destinations import above, is_store
from tensorvfs.transfer.folders import names_by_folder
from tensorvfs.transfer.losses import partly_lost
from tensorvfs.transfer.mirror import Mirrors
from tensorvfs.transfer.plan import Plan
from tensorvfs.transfer.removal import delete_entries, deletion
from tensorvfs.transfer.successors import step_without_successor


def may_delete_extras(plan: Plan, has_gaps: bool = False) -> bool:
    """Tell whether there are any that may go, and warn if they all have to stay."""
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


def delete_extras(
    mirrors: Mirrors,
    loose: Set[Location],
    renewed: Set[Location],
    followed: Mapping[Location, Set[str]],
) -> None:
    """Delete them. Files that a writer may yet commit go through its fence.

    ``loose`` and ``renewed`` are as for ``partly_lost``. ``followed`` has the target's folders
    whose pointers were copied as they stand now, each with the manifests that those list.
    """
    plan, journal = mirrors.copier.plan, mirrors.copier.plan.journal
    kept = mirrors.not_extra()
    for head, lost in partly_lost(plan, loose, renewed):
        kept |= lost
        journal.warn(
            f"{head}: its checkpoint stays, since the source's is not whole without "
            f"{min(each.name for each in lost)}"
        )
    claimed: dict[tuple[Location, str, Layout], list[Entry]] = defaultdict(list)
    heads = names_by_folder(Entry(to, s.source.statistics, "") for to, s in plan.steps.items())
    unmatched = names_by_folder(plan.unmatched)
    doomed = names_by_folder(each for each in plan.extras if each.location not in kept)
    for folder, entries in doomed.items():
        named = entries.keys() & followed.get(folder, ())
        if why := _why_run_stays(plan, folder, entries, heads[folder]):
            named = {name for name, each in entries.items() if roles.rank(each) < 2}
        if named:
            why = why or f"the source has lost {min(named)}, which its state file lists"
            journal.warn(f"{folder}: its checkpoints stay, as {why}")
            staying = list(map(folder.child, named))
            kept.update(staying, roles.files_that_go_with(staying, []))
            entries = {name: each for name, each in entries.items() if each.location not in kept}
        if folder not in followed and _has_moved_on(plan, folder, entries):
            return journal.warn("extra files are kept, since the source has moved on")
        for name, layout, entry in _claims(entries, [*heads[folder], *unmatched[folder]]):
            claimed[folder, name, layout].append(entry)
    extras = [each for each in plan.extras if each.location not in kept]
    data = {entry.location for entries in claimed.values() for entry in entries}
    files = [each for each in extras if not (each.location in data or each.is_real_directory)]
    # On a disk that ignores case, an extra name may lead to a file that was just copied.
    delete_entries(files, journal, as_listed=not is_store(plan.target.filesystem))
    mirrors.copier.each(lambda item: _collect(plan, *item[0], item[1]), claimed.items())
    holders = {folder for each in kept for folder in above(each)}
    folders = [each for each in extras if each.is_real_directory and each.location not in holders]
    delete_entries(folders, journal)


def _why_run_stays(
    plan: Plan, folder: Location, extras: Container[str], copied: Collection[str]
) -> str | None:
    """Say why a folder's pointer stays as it is, and with it all the checkpoints there."""
    for layout in layouts():
        if layout.pointer:
            step = plan.steps.get(folder.child(layout.pointer))
            if step and step.need == "keep":
                return "its state file is newer"
            parts = (name for name in copied if layout.is_manifest(name) or layout.owner(name))
            if layout.pointer in extras and any(plan.steps[folder.child(n)].old for n in parts):
                return f"the source has no state file; to let them go, delete {layout.pointer}"
    return None


def _has_moved_on(plan: Plan, target: Location, extras: dict[str, Entry]) -> bool:
    """A listing can miss both a trainer's new checkpoint and the one that it then deleted."""
    source = plan.folders.get(target)
    if not (source and any(map(roles.manifest_layout, extras))):
        return False
    below = target.path.removeprefix(plan.target.path).strip("/")
    return any(
        roles.manifest_layout(name)
        and target.child(name) not in plan.steps
        and not plan.exclude.cover(paths.join(below, name), is_directory=False)
        for name in Survey(source.location).files
    )


def _claims(extras: dict[str, Entry], names: list[str]) -> Iterator[tuple[str, Layout, Entry]]:
    """Yield the extra files that are named like a checkpoint's data, each with that checkpoint."""
    sharing = {
        layout.checkpoint_name(name): layout
        for name in names
        if (layout := roles.manifest_layout(name)) and layout.shares_files
    }
    model = deciding_file(names)
    for each in layouts():
        if model and each.has_single_file and is_claimed(model):
            sharing.setdefault(model, each)  # Another writer may be turning it into shards.
    for name, entry in extras.items():
        owners = ((each.owner(name), each) for each in layouts())
        claims = [(owner.checkpoint, layout) for owner, layout in owners if owner]
        claims += (
            each for each in sharing.items() if name.startswith(each[1].common_start(each[0]))
        )
        if claims and roles.rank(entry) == 2:
            yield *claims[0], entry


def _collect(plan: Plan, folder: Location, name: str, layout: Layout, entries: list[Entry]) -> None:
    with plan.journal.attempt(entries[0].location):
        commit = Commit(folder, name, layout)
        listed = {each.location.name: each for each in entries}
        now = commit.survey.among(listed)
        same = [n for n, each in now.items() if is_same_version(each, listed[n].statistics)]
        head = plan.steps.get(commit.manifest)
        source = head and read_manifest(head.source.location, layout)
        deleted = commit.collect(same, mirrored=source.content if source else b"")
        for each in sorted(listed.keys() - now.keys() | {*deleted}):
            plan.journal.record(deletion(listed[each]))
