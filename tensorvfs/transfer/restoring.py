"""Bringing back earlier versions.

This module only chooses them. They are then copied as ``sync`` would copy them from a folder, so
data comes before manifests and marks, and no checkpoint is ever a mix of two saves.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Set
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from tensorvfs.base.text import counted
from tensorvfs.checkpoint.model.names import UNLISTED_SUFFIX
from tensorvfs.checkpoint.prefixes import name_list
from tensorvfs.checkpoint.training.gc import MARK_SUFFIX
from tensorvfs.files.copying import OnProgress, ignore_progress, write_file
from tensorvfs.files.history import Found, Histories, Snapshot, find_histories, histories_in
from tensorvfs.files.journal import Change, Failure, Journal
from tensorvfs.files.listing import Entry, folders_above
from tensorvfs.files.location import Location
from tensorvfs.files.patterns import Exclusions
from tensorvfs.filesystem_api import paths
from tensorvfs.filesystem_api.declarations import DIRECTORY
from tensorvfs.filesystem_api.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
)
from tensorvfs.filesystem_api.globbing import escape
from tensorvfs.filesystem_api.versions import is_same_version
from tensorvfs.transfer import proofs, roles
from tensorvfs.transfer.executor import carry_out
from tensorvfs.transfer.past_saves import (
    Versions,
    as_of,
    leftovers,
    outdated_parts,
    save_at,
    time_of,
    with_its_save,
)
from tensorvfs.transfer.plan import Need, Plan, Step
from tensorvfs.transfer.removal import delete_entries
from tensorvfs.transfer.roles import may_be_data


def restore(
    text: str,
    journal: Journal,
    *,
    at_nsec: int | None = None,
    version_id: str | None = None,
    delete: bool = False,
    jobs: int | None = None,
    on_progress: OnProgress = ignore_progress,
) -> None:
    """Do what ``tvfs restore`` does."""
    found = _find(text, at_nsec)
    if not found.is_file:
        found = replace(found, histories=_without_marks(found.histories))
    folder, histories = found.folder, found.histories
    if at_nsec is not None and at_nsec > _now(histories):
        raise InvalidArgumentError(
            "that time is in the future; one without a zone is read as this machine's local time",
            uri=text,
        )
    if found.is_file:
        histories, wanted = _for_file(found, at_nsec, version_id)
    elif version_id is not None:
        raise InvalidArgumentError("a version id is one file's; give a folder --at", uri=text)
    elif at_nsec is None:
        deleted = _last_deleted(histories)
        gone = {name for name, each in histories.items() if each and not each[0].statistics}
        gone -= leftovers(folder, gone, deleted | _present(histories))
        wanted = {name: each for name, each in deleted.items() if name in gone}
        if rewritten := _rewritten(folder, deleted, histories):
            journal.warn(
                f"{text}: passed over {counted(len(rewritten), 'file')} written again "
                f"since the deletion ({name_list(rewritten)}); to get the folder back as it was "
                "before that, add --at"
            )
        if earlier := len(gone - wanted.keys()):
            journal.warn(
                f"{text}: {counted(earlier, 'file')} had been deleted before the last write to it; "
                "to bring such files back, add --at"
            )
        elif not (wanted or rewritten):
            journal.warn(f"{text}: nothing in it was deleted; to undo other changes, add --at")
    elif not (wanted := as_of(histories, at_nsec)):
        raise NotFoundError("it has no version as old as that; see 'tvfs ls --versions'", uri=text)
    if not found.is_file:
        wanted = _without_doubtful_models(wanted, found, at_nsec is None, journal)

    def report(event: Change | Failure | str) -> None:
        if isinstance(event, Change) and event.target:
            name = event.target.path.removeprefix(paths.join(folder.path, ""))
            journal.record(Change("restore", event.target, None, event.length, wanted[name].id))
        elif isinstance(event, Change):
            journal.record(event)
        elif isinstance(event, Failure):
            journal.fail(event.subject, event.error)
        else:
            journal.warn(event)

    own_journal = Journal(journal.dry_run, report, keeps_changes=False)
    plan = Plan(own_journal, folder, mirrors=True, may_wind_back=True)
    is_tree = at_nsec is not None and not (found.is_file or found.is_pattern)
    _add_steps(plan, wanted, histories, is_tree=is_tree, is_file=found.is_file)
    if at_nsec is not None and not found.is_file:
        _add_newer_files(plan, wanted, histories, delete)
    changed = [each.target for each in plan.steps.values() if each.writes]
    changed += (each.location for each in plan.extras)
    if changed and not journal.dry_run:
        _require_versioning(changed[0])
    carry_out(plan, jobs=jobs, on_progress=on_progress)
    journal.skipped += plan.journal.skipped
    # An emptied folder may have a marker left. One that still holds something stays, unreported.
    emptied = _folders_of(each.name for each in plan.extras) - _folders_of(wanted)
    folders = [Entry(folder.child(name), DIRECTORY, name) for name in emptied]
    delete_entries(folders, Journal(journal.dry_run))


# Choosing versions


def _find(text: str, at_nsec: int | None) -> Found:
    """Look up a name. Where no file or folder had it, a checkpoint's stands for its manifest."""
    try:
        found = find_histories(text, recursive=True)
    except NotFoundError:
        if manifest := _find_manifest(text, at_nsec):
            return manifest
        raise
    if found.is_file and at_nsec is not None and not as_of(found.histories, at_nsec):
        return _find_manifest(text, at_nsec) or found  # A model of one file had shards then.
    return found


def _find_manifest(text: str, at_nsec: int | None) -> Found | None:
    if text.endswith(("/", "/.")):
        return None
    checkpoint = Location.of(text)
    folder, name = checkpoint.parent, checkpoint.name
    manifests = {}
    with suppress(NotFoundError, PermissionDeniedError):
        for file, history in histories_in(folder, prefix=name.partition(".")[0]).items():
            if (layout := roles.manifest_layout(file)) and layout.checkpoint_name(file) == name:
                manifests[file] = history
    standing = {} if at_nsec is None else as_of(manifests, at_nsec)
    chosen = max(standing or manifests, key=lambda each: time_of(manifests[each][0]), default=None)
    return Found(folder, {chosen: manifests[chosen]}, is_file=True) if chosen else None


def _without_marks(histories: Histories) -> Histories:
    """Leave out the marks of saves. One that came back would have its step pruned again."""
    return {
        name: history
        for name, history in histories.items()
        if not name.endswith((MARK_SUFFIX, UNLISTED_SUFFIX))
        or any(each.statistics and each.statistics.length for each in history)
    }


def _now(histories: Histories) -> int:
    """Return the present time. A store's clock may be ahead of ours."""
    return max([time.time_ns(), *(v.time_nsec or 0 for each in histories.values() for v in each)])


def _present(histories: Histories) -> Versions:
    return {name: each[0] for name, each in histories.items() if each and each[0].statistics}


def _last_deleted(histories: Histories) -> Versions:
    """Return what the latest run of deletions took: all of them since the write before."""
    steps = [each for history in histories.values() for each in history]
    end = max((time_of(each) for each in steps if not each.statistics), default=0)
    start = max((time_of(v) for v in steps if v.statistics and time_of(v) <= end), default=0)
    wanted: Versions = {}
    for name, history in histories.items():
        for after, before in pairwise(history):
            if before.statistics and not after.statistics and time_of(after) >= start:
                wanted.setdefault(name, before)
    return wanted


def _rewritten(folder: Location, deleted: Versions, histories: Histories) -> list[str]:
    """Return the deleted files that are there again, with other content."""
    present = {name: histories[name][0] for name in deleted if histories[name][0].statistics}
    then, now = Snapshot(folder, deleted), Snapshot(folder, present)
    return [name for name in sorted(present) if not _are_equal(then.entry(name), now.entry(name))]


def _for_file(
    found: Found, at_nsec: int | None, version_id: str | None
) -> tuple[Histories, Versions]:
    """Choose a file's version, and those of the other files of its checkpoint."""
    ((name, history),) = found.histories.items()
    file = found.folder.child(name)
    if version_id is not None:
        candidates, lack = [v for v in history if v.id == version_id], f"no version {version_id!r}"
    elif at_nsec is not None:
        candidates, lack = [*as_of(found.histories, at_nsec).values()], "no version of that time"
    else:
        candidates, lack = history[1:], "no earlier version"
    candidates = [each for each in candidates if each.statistics]
    is_manifest = bool(roles.manifest_layout(name))
    if not (is_manifest or roles.pointer_layout(name) or may_be_data(name)):
        histories, choices = found.histories, ({name: each} for each in candidates)
    else:
        histories = histories_in(found.folder)
        if candidates and version_id is None and at_nsec is not None:
            return histories, save_at(found.folder, histories, name, at_nsec)
        choices = (with_its_save(found.folder, histories, name, each) for each in candidates)
    if is_manifest and history[0].statistics and version_id is None:
        # A copy or a fence leaves several versions of a manifest for one and the same checkpoint.
        now = with_its_save(found.folder, histories, name, history[0])
        choices = (each for each in choices if not _has_same_data(found.folder, name, each, now))
    if (chosen := next(choices, None)) is None:
        raise NotFoundError(f"it has {lack}; see 'tvfs ls --versions'", uri=file.uri)
    return histories, chosen


def _has_same_data(folder: Location, manifest: str, one: Versions, other: Versions) -> bool:
    def data(versions: Versions) -> list[Entry]:
        entries = map(Snapshot(folder, versions).entry, sorted(versions.keys() - {manifest}))
        return [each for each in entries if each.statistics.length]

    ours, theirs = data(one), data(other)
    return 0 < len(ours) == len(theirs) and all(map(_are_equal, ours, theirs))


def _are_equal(one: Entry, other: Entry) -> bool:
    is_as_long = one.statistics.length == other.statistics.length
    return is_as_long and bool(proofs.are_equal(one, other, lambda count: None, may_download=True))


def _without_doubtful_models(
    wanted: Versions, found: Found, joins_present: bool, journal: Journal
) -> Versions:
    """Warn of deletions that have no time, and leave out the files that a later save replaced."""
    histories = found.histories
    undated = {name for name in wanted if histories[name][0].time_nsec is None}
    if undated:
        journal.warn(
            f"{found.folder}: the service does not record when a file was deleted, so files that "
            "were deleted earlier come back too"
        )
    present = _present(histories)
    standing = (present if joins_present else {}) | wanted

    def was_replaced(older: str, newer: str) -> bool:
        """Tell whether the older form went when the newer was saved, and not when that went."""
        if older in undated or not joins_present:
            return older in undated
        gone, saved = time_of(histories[older][0]), time_of(standing[newer])
        return newer in present or gone - saved <= time_of(histories[newer][0]) - gone

    superseded = set()
    for name in standing:
        above, bare = paths.split(name)
        if (layout := roles.manifest_layout(bare)) and layout.has_single_file:
            single = paths.join(above, layout.checkpoint_name(bare))
            if single in standing and single != name:
                older, newer = sorted((name, single), key=lambda each: time_of(standing[each]))
                if older in wanted and was_replaced(older, newer):
                    superseded.add(older)
    for name, state in outdated_parts(histories) if joins_present else ():
        is_gone = name in wanted and state in standing
        if is_gone and (state in present or (name not in undated and was_replaced(name, state))):
            superseded.add(name)
            journal.warn(
                f"{found.folder.child(name)}: passed over, since its step was saved again without "
                "it; to get the earlier step back, add --at"
            )
    return {name: each for name, each in wanted.items() if name not in superseded}


# Planning


def _add_steps(
    plan: Plan, wanted: Versions, histories: Histories, *, is_tree: bool, is_file: bool
) -> None:
    snapshot = Snapshot(plan.target, wanted)
    filters = plan.exclude if is_tree else _hiding_files(wanted, histories) if is_file else None
    for name in sorted(wanted):
        source, current = snapshot.entry(name), histories[name][0].statistics
        need: Need = "copy"
        if current and is_same_version(current, source.statistics):
            need = "skip"
        elif current and current.length == source.statistics.length:
            need = "compare"
        plan.add(Step(source, plan.target.child(name), need, current, filters=filters))
    for name in {"", *_folders_of(wanted)} if is_tree else ():
        plan.folders[plan.target.child(name) if name else plan.target] = snapshot.entry(name)


def _hiding_files(wanted: Versions, histories: Histories) -> Exclusions | None:
    """Return filters that ask for a one-file model which would hide its shards, to retire it."""
    names = (
        layout.checkpoint_name(name)
        for name in wanted
        if (layout := roles.manifest_layout(name)) and layout.has_single_file
    )
    present = [name for name in names if name in histories and histories[name][0].statistics]
    return Exclusions(include=[f"/{escape(name)}" for name in present]) if present else None


def _add_newer_files(plan: Plan, wanted: Versions, histories: Histories, delete: bool) -> None:
    newer = {
        n: found for n, h in histories.items() if n not in wanted and (found := h[0].statistics)
    }
    plan.unmatched = [Entry(plan.target.child(n), each, n) for n, each in sorted(newer.items())]
    if delete:
        plan.extras = list(plan.unmatched)
    elif newer:
        plan.journal.warn(
            f"{plan.target}: {counted(len(newer), 'file')} did not exist at that time; "
            "add --delete to delete such files"
        )


def _folders_of(names: Iterable[str]) -> Set[str]:
    return {folder for name in names for folder in folders_above(name)}


def _require_versioning(file: Location) -> None:
    """Raise unless what is replaced stays as a version. Not every service lets a writer ask."""
    probe = file.at(paths.staging_path(file.path))
    write_file(probe, [])
    probe.filesystem.delete_file(probe.path)
    listing = probe.filesystem.scan_versions(probe.parent.path, prefix=probe.name)
    if not any(each.statistics for _, history in listing for each in history):
        raise FailedPreconditionError(
            "versioning is off, so restoring could destroy what it replaces; turn it on, or copy "
            "a version elsewhere with 'tvfs cp --version-id'",
            uri=file.parent.uri,
        )
