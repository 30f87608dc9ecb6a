"""Tells a source that has lost files from one whose owner deleted them, for ``sync --delete``."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from contextlib import suppress

from tensorvfs.checkpoint.finding import STEP, TRAINER_STATE, deciding_file, sole_model
from tensorvfs.checkpoint.model.names import CONFIG
from tensorvfs.checkpoint.survey import read_manifest
from tensorvfs.errors import OpError
from tensorvfs.files.listing import Entry, folders_above
from tensorvfs.files.location import Location
from tensorvfs.transfer.destinations import above
from tensorvfs.transfer.plan import Plan
from tensorvfs.transfer.roles import (
    files_if_whole,
    is_resumable,
    is_weights,
    kind_of,
    manifest_layout,
    mark_format,
    may_be_data,
    numbers_in,
    pointer_layout,
    serves_resuming,
)

_SYSTEM_FILE = re.compile(r"(?:^|/)\.|^lost\+found/")
_SHARD_NUMBER = re.compile(r"[0-9]+-of-[0-9]+.*")
_NUMBERED_FILE = re.compile(r"(.*[-_=])([0-9]+)(?=\.[a-z]|$)")


def sign_of_no_disk(
    plan: Plan, source: Location, entries: Sequence[Entry], staying: Collection[str]
) -> str | None:
    if emptied := _emptied_folder(plan, entries):
        return f"{emptied} has lost its weights, like a disk that is not mounted"
    namesake = plan.target.child(source.name) if STEP.fullmatch(source.name) else None
    if any(each.location.parent == namesake and _has_weights([each]) for each in plan.extras):
        return f"{source} is one step, whose copy is {namesake}"
    sign = f"{source} looks like a disk that is not mounted"
    files = (each.name for each in entries if not each.is_directory)
    # Where --update keeps a state file, the checkpoints beside it stay too.
    kept = (to for to, step in plan.steps.items() if step.need == "keep")
    ahead = {each.parent for each in kept if pointer_layout(each.name)}
    extras = {e.name for e in plan.extras if not (e.is_directory or e.location.parent in ahead)}
    if fall := _fallen_step(files, staying, extras):
        return f"{sign}, or a job that started afresh ({fall})"
    return sign if _has_only_strays(plan, entries, staying) else None


def _emptied_folder(plan: Plan, entries: Sequence[Entry]) -> Location | None:
    """Return a folder in the source that has at most strays, if weights below its copy would go."""
    weights = [each for each in plan.extras if not each.is_directory and _has_weights([each])]
    files = [each for each in entries if weights and not each.is_directory]
    kinds, lost = {kind_of(each.name) for each in files}, Counter[str]()
    for each in weights:
        size = 0 if kind_of(each.name) in kinds else each.statistics.length
        lost.update(dict.fromkeys(folders_above(each.name), size))
    held: dict[str, list[Entry]] = defaultdict(list)
    for each in files:
        for folder in filter(lost.__contains__, folders_above(each.name)):
            if not _SYSTEM_FILE.search(each.name[len(folder) + 1 :]):
                held[folder].append(each)

    def is_emptied(folder: str) -> bool:
        is_small = 10 * sum(each.statistics.length for each in held[folder]) < lost[folder]
        return not held[folder] or (is_small and not _has_weights(held[folder]))

    folders = (each for each in entries if each.is_directory and each.name in lost)
    return next((each.location for each in folders if is_emptied(each.name)), None)


def _has_only_strays(plan: Plan, entries: Sequence[Entry], staying: Collection[str]) -> bool:
    """Tell whether a source has only the strays that gather in a mount point, if even those.

    Names count without their numbers, so that a file which took another's turn stands for it.
    """
    files = [each for each in entries if not each.is_directory]
    kinds = {kind_of(each.name) for each in files}
    extras = [each for each in plan.extras if not each.is_real_directory]
    lost = [each for each in extras if kind_of(each.name) not in kinds]
    if not (files and lost):
        return not files
    lost_bytes, source_bytes = (sum(e.statistics.length for e in each) for each in (lost, files))
    # A log that was written after the disk had gone has a namesake in the backup.
    if lost_bytes > 10 * source_bytes:
        if len(lost) > len(files) and not _has_weights(e for e in files if e.name in staying):
            return True
        if _has_weights(lost) and not _has_weights(files):
            return True
    plain = {each for each in kinds if not _SYSTEM_FILE.search(each)}
    names = [*staying, *(each.name for each in extras)]
    is_shared = plan.obstacles or not plain.isdisjoint(kind_of(each) for each in names)
    return not (is_shared or (len(plain) > 1 and source_bytes >= lost_bytes) or _has_weights(files))


def _has_weights(files: Iterable[Entry]) -> bool:
    return any(may_be_data(each.location.name) for each in files)


def _fallen_step(source: Iterable[str], staying: Iterable[str], extras: Set[str]) -> str | None:
    """Describe a series of checkpoints that shares no step with the target's, and ends lower."""
    leaves = ((name, name.rpartition("/")[2]) for name in extras)
    doomed = _steps(name for name, leaf in leaves if may_be_data(leaf) or mark_format(leaf))
    new, old = (_steps(source), _steps([*staying, *extras])) if doomed else ({}, {})
    for series, steps in doomed.items():
        is_apart = series in new and new[series].keys().isdisjoint(old[series])
        if (
            is_apart
            and max(new[series]) < max(steps)
            and max(new[series].values()) < max(steps.values())
        ):
            return f"it is at step {max(new[series])}, and the target at step {max(old[series])}"
    return None


def _steps(paths: Iterable[str]) -> dict[tuple[str, ...], dict[int, list[int]]]:
    """Return the steps that the names of folders and files tell, by folder and series.

    Each comes with all the numbers up to it, since a step may count within an epoch.
    """
    steps: dict[tuple[str, ...], dict[int, list[int]]] = defaultdict(dict)
    for path in paths:
        *folders, name = path.split("/")
        name = _SHARD_NUMBER.sub("", name)
        found = [*map(STEP.fullmatch, folders), STEP.match(name) or _NUMBERED_FILE.match(name)]
        for depth, step in enumerate(found):
            if step:
                series = steps[*folders[:depth], re.sub("[0-9]", "", step[1])]
                series[int(step[2])] = max(numbers_in(step[0]), series.get(int(step[2]), []))
    return steps


def partly_lost(
    plan: Plan, loose: Set[Location], renewed: Set[Location]
) -> Iterator[tuple[Location, set[Location]]]:
    """Yield the head and the extra files of each checkpoint of which the source has the rest.

    ``loose`` are the targets of the copied or equal files that no manifest in the source lists.
    ``renewed`` are the marks whose saves this run has replaced.
    """
    extras = {each.location for each in plan.extras if not each.is_directory}
    thinned = {folder for each in extras for folder in above(each)}
    holders = {folder for each in loose for folder in above(each)} & thinned
    for head in (each for each in (*extras, *plan.steps) if each.parent in holders):
        names = set[str]()
        if layout := manifest_layout(head.name):
            with suppress(OpError):  # One that the source has guards its files itself.
                if head not in plan.steps and (manifest := read_manifest(head, layout)):
                    names = set(manifest.files) - {layout.checkpoint_name(head.name)}
        elif (format := mark_format(head.name)) and head not in renewed:
            names = files_if_whole(head, format)
        files = {head, *map(head.parent.child, names)}
        if files & extras and files & loose:
            yield head, files & extras
    yield from _lost_from_models(plan, extras, renewed)


def _lost_from_models(
    plan: Plan, extras: Iterable[Location], renewed: Set[Location]
) -> Iterator[tuple[Location, set[Location]]]:
    """Yield the weights whose config stays, and the parts of a Trainer's step whose others do."""
    old, new = defaultdict[Location, set[str]](set), defaultdict[Location, set[str]](set)
    for file in extras:
        old[file.parent].add(file.name)
    for file in (each for each in plan.steps if old and each.parent in old):
        new[file.parent].add(file.name)
    for folder, names in new.items():
        model, state = deciding_file(old[folder]), folder.child(TRAINER_STATE)
        is_bare = names & {CONFIG, TRAINER_STATE} and not any(map(is_weights, names))
        model = model or sole_model([*old[folder], CONFIG])
        if model and is_bare and is_weights(model):
            yield folder.child(model), set(map(folder.child, filter(is_weights, old[folder])))
        is_same_save = state in plan.steps and plan.steps[state].old and state not in renewed
        if is_same_save and (lost := set(filter(serves_resuming, old[folder]))):
            yield state, set(map(folder.child, lost))
        if TRAINER_STATE in old[folder] and is_resumable(names):
            yield state, {state}
