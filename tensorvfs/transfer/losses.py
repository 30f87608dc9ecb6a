"""Tells a source that has lost files from one whose owner deleted them, for ``sync --delete``."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress

from tensorvfs.checkpoint.finding import STEP
from tensorvfs.checkpoint.survey import read_manifest
from tensorvfs.errors import OpError
from tensorvfs.files.location import Location
from tensorvfs.transfer.destinations import above
from tensorvfs.transfer.plan import Plan
from tensorvfs.transfer.roles import files_if_whole, manifest_layout, mark_format, may_be_data

_SHARD_NUMBER = re.compile(r"[0-9]+-of-[0-9]+.*")
_NUMBERED_FILE = re.compile(r"(.*[-_=])([0-9]+)(?=\.[a-z]|$)")


def fallen_step(source: Iterable[str], staying: Iterable[str], extras: Set[str]) -> str | None:
    """Describe a series of checkpoints that shares no step with the target's, and ends lower."""
    leaves = ((name, name.rpartition("/")[2]) for name in extras)
    doomed = _steps(name for name, leaf in leaves if may_be_data(leaf) or mark_format(leaf))
    new, old = (_steps(source), _steps([*staying, *extras])) if doomed else ({}, {})
    for series, steps in doomed.items():
        if series in new and new[series].isdisjoint(old[series]) and max(new[series]) < max(steps):
            return f"it is at step {max(new[series])}, and the target at step {max(old[series])}"
    return None


def _steps(paths: Iterable[str]) -> dict[tuple[str, ...], set[int]]:
    """Return the steps that the names of folders and files tell, by folder and series."""
    steps = defaultdict(set)
    for path in paths:
        *folders, name = path.split("/")
        name = _SHARD_NUMBER.sub("", name)
        found = [*map(STEP.fullmatch, folders), STEP.match(name) or _NUMBERED_FILE.match(name)]
        for depth, step in enumerate(found):
            if step:
                steps[*folders[:depth], re.sub("[0-9]", "", step[1])].add(int(step[2]))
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
