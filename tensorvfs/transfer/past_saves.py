"""Which earlier versions of a checkpoint's files belong to one save.

Other tools upload the files in any order, so a manifest's time does not tell. What does is that a
save writes no file twice.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from tensorvfs.checkpoint.finding import TRAINER_STATE
from tensorvfs.checkpoint.formats.registry import layouts
from tensorvfs.files.history import Histories, Snapshot
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileVersion, paths
from tensorvfs.filesystem_api.errors import FailedPreconditionError
from tensorvfs.transfer.roles import (
    files_that_go_with,
    manifest_layout,
    may_be_data,
    pointer_layout,
    serves_resuming,
)
from tensorvfs.transfer.trainer_steps import is_part_of_step

_MILLISECOND = 10**6

Versions = dict[str, FileVersion]
"""By name below a folder. None of them is a deletion."""


def time_of(version: FileVersion) -> float:
    """A deletion with no time counts as later than all else."""
    return math.inf if version.time_nsec is None else version.time_nsec


def as_of(histories: Histories, at_nsec: float) -> Versions:
    """Return the versions that were current then."""
    end = at_nsec + _MILLISECOND  # A time is shown, and so typed, to the millisecond.
    steps = {
        name: next((each for each in history if time_of(each) < end), None)
        for name, history in histories.items()
    }
    return {name: each for name, each in steps.items() if each and each.statistics}


def save_at(folder: Location, histories: Histories, name: str, at_nsec: int) -> Versions:
    """Return a file with the rest of its checkpoint, as the last save before a time left them."""
    then = as_of(histories, at_nsec)
    if not (files := _files_with(folder, histories, then, name)):
        return {name: then[name]}
    ended = (end for end in _save_ends(files) if end < at_nsec + _MILLISECOND)
    saved = as_of(files, max(ended, default=-math.inf))
    if any(manifest_layout(each) and then.get(each) != saved.get(each) for each in files):
        raise FailedPreconditionError(
            "its checkpoint was being written at that time; choose one after its last file in "
            "'tvfs ls --versions'",
            uri=folder.child(name).uri,
        )
    return {name: then[name]} | saved


def with_its_save(
    folder: Location, histories: Histories, name: str, version: FileVersion
) -> Versions:
    """Return a version of a file, and those of the files that made a checkpoint with it."""
    start, end = time_of(version), math.inf
    times = [start]
    if not (manifest_layout(name) or pointer_layout(name)):
        # Data belongs to the last save with a manifest that ended while it was current.
        if place := histories[name].index(version):
            successor = histories[name][place - 1]
            # A save that ends in the same tick as it is deleted is still this one.
            end = time_of(successor) - bool(successor.statistics)
        manifests = (v for n, each in histories.items() if manifest_layout(n) for v in each)
        written = sorted((time_of(each) for each in manifests if each.statistics), reverse=True)
        times = [each for each in written if start <= each <= end]
        times += [each for each in written if each < start][:1]
    for moment in times:
        files = _files_with(folder, histories, as_of(histories, moment) | {name: version}, name)
        ended = next((each for each in _save_ends(files) if each >= moment), moment)
        if files and start <= ended <= end:
            return as_of(files, ended) | {name: version}
    return {name: version}


def leftovers(folder: Location, names: Iterable[str], standing: Versions) -> set[str]:
    """Return the files that are named as a standing checkpoint's data, and are no part of it."""
    top, claimants = Snapshot(folder, standing).top, {}
    for name in names:
        above, bare = paths.split(name)
        for layout in layouts():
            for head in layout.manifest_names(of.checkpoint) if (of := layout.owner(bare)) else ():
                if (path := paths.join(above, head)) in standing:
                    claimants[name] = top.child(path)
    listed = {head: files_that_go_with([head], []) for head in {*claimants.values()}}
    sound = {
        head for head, files in listed.items() if any(may_be_data(f.name) for f in files - {head})
    }
    return {
        n for n, head in claimants.items() if head in sound and top.child(n) not in listed[head]
    }


def outdated_parts(histories: Histories) -> Iterator[tuple[str, str]]:
    """Yield each optimizer and the like that the last save of its step did not write.

    It comes with the step's state file.
    """
    steps: dict[str, Histories] = defaultdict(dict)
    for name, history in histories.items():
        above, bare = paths.split(name)
        if (state := paths.join(above, TRAINER_STATE)) in histories and is_part_of_step(bare):
            steps[state][name] = history
    for state, parts in steps.items():
        for end in _save_ends(parts)[-2:-1]:
            for name in filter(serves_resuming, parts):
                if all(time_of(each) <= end for each in parts[name] if each.statistics):
                    yield name, state


def _files_with(folder: Location, histories: Histories, then: Versions, name: str) -> Histories:
    """Return the histories of the files that make a checkpoint with one, or none if it is alone."""
    top = Snapshot(folder, then).top
    together = files_that_go_with([top.child(name)], list(map(top.child, then)))
    files = {n: each for n, each in histories.items() if top.child(n) in together}
    return files if files.keys() - {name} else {}


def _save_ends(files: Histories) -> list[float]:
    """Return the time of each save's last write."""
    runs: list[list[tuple[float, str]]] = [[]]
    events = ((time_of(v), not v.statistics, name) for name in files for v in files[name])
    for time, is_deletion, name in sorted(events):
        if not is_deletion:
            runs[-1].append((time, name))
        elif runs[-1] and manifest_layout(runs[-1][-1][1]):  # It was a commit under other names.
            runs.append([])
    return sorted(end for run in runs for end in _ends_among(run))


def _ends_among(writes: Sequence[tuple[float, str]]) -> list[float]:
    """Cut the writes into as few saves as can be.

    Where that leaves a choice, since a save left some file as it was, the longest pause decides.
    """
    times, names = [time for time, _ in writes], [name for _, name in writes]
    earliest = [len(names) - cut for cut in reversed(_cuts(names[::-1]))]
    cuts = (
        max(range(first, last + 1), key=lambda cut: times[cut] - times[cut - 1])
        for first, last in zip(earliest, _cuts(names), strict=True)
    )
    return [*(times[cut - 1] for cut in cuts), *times[-1:]]


def _cuts(names: Sequence[str]) -> list[int]:
    """Return each place at which a name comes again, since the last such place."""
    cuts, seen = [], set[str]()
    for place, name in enumerate(names):
        if name in seen:
            cuts.append(place)
            seen.clear()
        seen.add(name)
    return cuts
