"""Keeps ``sync --delete`` from trading a run's last whole step for one that is not.

Names that differ only in their numbers make a series. A new step is held against the old one, so
data that is no checkpoint needs no successor.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from heapq import nlargest
from posixpath import basename, splitext

from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint.commit.originals import opens
from tensorvfs.checkpoint.finding import STEP, TRAINER_STATE, deciding_file, flaw_of_step
from tensorvfs.checkpoint.formats.registry import layouts, may_be_checkpoint
from tensorvfs.checkpoint.formats.weight_map import is_numbered_shard
from tensorvfs.checkpoint.model.names import CONFIG
from tensorvfs.errors import FailedPreconditionError, PermissionDeniedError
from tensorvfs.files.allowances import files_at_once
from tensorvfs.files.listing import folders_above
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import paths
from tensorvfs.transfer.destinations import above
from tensorvfs.transfer.plan import Plan
from tensorvfs.transfer.roles import is_resumable, is_weights, kind_of, may_be_data, numbers_in
from tensorvfs.transfer.trainer_steps import is_sound_state

_RANK = re.compile(r"(?:rank|shard|part|worker)[-_=]?[0-9]+|[0-9]+-of-[0-9]+")
_METRIC = re.compile(r"[0-9]+\.[0-9]+")
_AFTER_STEM = re.compile(r"0[^/]*(?=\.\w+$)")
_TEMPORARY = re.compile(
    r"^\.?te?mp[-_.]|(?:~|\.part|[-_.](?:te?mp|partial|incomplete|orbax-checkpoint-tmp[-0-9]*))$"
    r"|^tmp\w{8}\b|^\.(.+\.\w+)\.\w{6}$",  # As tempfile and rsync name them.
    re.IGNORECASE,
)
_STEPS_TRIED = 3


def step_without_successor(plan: Plan) -> Location | None:
    """Return a step among the extra files that none of the last copied ones can stand for."""
    if not any(may_be_data(each.location.name) for each in plan.extras):
        return None
    files = {
        step.source.name: step.source.location if plan.journal.dry_run else target
        for target, step in plan.steps.items()
        if not step.source.is_directory
    }
    extras = _series((each.name, each.location) for each in plan.extras if not each.is_directory)
    doomed = {series: [s for s in steps if s.has_data] for series, steps in extras.items()}
    copies = _series(files.items() if any(doomed.values()) else ())
    families: dict[str, list[_Step]] = defaultdict(list)
    for series, steps in copies.items():
        family = _family(series)
        families[family] = _last([*families[family], *(s for s in steps if not s.is_folder)])
    for series in sorted(doomed):
        stem = series.rpartition(".")[0]  # A temporary ending may take the place of the usual one.
        steps = copies.get(series) or families[_family(series)] or copies.get(stem, [])
        last = _last(steps)
        for place, old in enumerate(sorted(doomed[series], key=lambda s: s.numbers, reverse=True)):
            # Only the newest asks for all its parts, so that a run may stop saving one.
            is_newest = not place and series in copies and _was_rotated(old, steps)
            complete = (new for new in last if not (is_newest and _lacks_part(new, old, copies)))
            if last and not any(new.stands_for(old) for new in complete):
                return old.place
    return _last_of_its_folder(plan, files)


def _last_of_its_folder(plan: Plan, copies: Mapping[str, Location]) -> Location | None:
    """Return an extra checkpoint, if around it the source has only what is still being written.

    That is below the nearest folder that the source has, however the files are named.
    """
    below: dict[str, list[str]] = defaultdict(list)
    for name in copies:
        for folder in ("", *folders_above(name)):
            below[folder].append(name.removeprefix(folder).lstrip("/"))
    doomed: dict[str, list[Location]] = defaultdict(list)
    for each in plan.extras:
        home = next(filter(below.__contains__, folders_above(each.name)), "")
        if not each.is_directory and _is_finished(each.name.removeprefix(home)):
            doomed[home].append(each.location)
    is_whole = partial(_holds, opens)
    for home, files in doomed.items():
        names = [_lasting(basename(name)) for name in below[home]]
        suffixes = {splitext(name)[1] for name in names if _may_open(name) and is_weights(name)}
        is_busy = any("/" not in name and _TEMPORARY.search(name) for name in below[home])
        has_model = is_weights(deciding_file(below[home]) or "")
        old = [f for f in files if is_busy or has_model or splitext(f.name)[1] in suffixes]
        new = (copies[paths.join(home, name)] for name in below[home] if _is_finished(name))
        if old and not any(map(is_whole, new)) and (last := next(filter(is_whole, old), None)):
            return last
    return None


def _is_finished(path: str) -> bool:
    return is_weights(basename(path)) and not any(map(_TEMPORARY.search, path.split("/")))


def _last(steps: list[_Step]) -> list[_Step]:
    return nlargest(_STEPS_TRIED, steps, key=lambda s: (s.has_data, not s.is_temporary, s.numbers))


def _family(series: str) -> str:
    """Return what is left of a file's name if a metric in it changes, or the folder's number."""
    return _AFTER_STEM.sub("", kind_of(series))


def _was_rotated(old: _Step, steps: list[_Step]) -> bool:
    numbers = [step.numbers for step in steps]
    return old.numbers not in numbers and old.numbers < max(numbers)


def _lacks_part(new: _Step, old: _Step, series: Container[str]) -> bool:
    """A part that is a series of its own, as the best steps are, need not move in step."""
    missing = old.parts - new.parts
    return not new.is_marked and any(part in new.parts or part not in series for part in missing)


@dataclass
class _Step:
    place: Location
    is_folder: bool
    numbers: list[int]
    parts: Counter[str]
    """How many checkpoint files of each kind it has, in its folder or beside it."""
    files: dict[str, Location] = field(default_factory=dict)
    """By their paths from its folder. If it is no folder, by their ranks, if they have any."""

    def stands_for(self, old: _Step) -> bool:
        if old._has_weights and not self._has_weights:
            return False
        if self.is_temporary and not old.is_temporary:
            return False
        if self.is_folder and not self.is_marked:
            lacks_optimizer = is_resumable(old.files) and not is_resumable(self.files)
            if old.is_marked or lacks_optimizer:
                return False
        if self._has_to_open and not self._opens and old._opens:
            return False
        return not self._unreadable or self._unreadable.isdisjoint(old._kinds - old._unreadable)

    @property
    def is_temporary(self) -> bool:
        return bool(_TEMPORARY.search(self.place.name))

    @property
    def _has_to_open(self) -> bool:
        """A finished step may keep its weights in folders of their own, as DeepSpeed does."""
        has_model = any("/" not in name and is_weights(name) for name in self.files)
        return self.is_folder and (has_model or not self.is_marked)

    @cached_property
    def has_data(self) -> bool:
        return any(may_be_data(each.name) for each in self.files.values())

    @cached_property
    def _has_weights(self) -> bool:
        return any(is_weights(each.name) for each in self.files.values())

    @cached_property
    def is_marked(self) -> bool:
        return TRAINER_STATE in self.files and _holds(is_sound_state, self.files[TRAINER_STATE])

    @cached_property
    def _opens(self) -> bool:
        return _holds(lambda folder: not flaw_of_step(folder), self.place)

    @cached_property
    def _checkpoints(self) -> dict[str, Location]:
        return {n: f for n, f in self.files.items() if _may_open(f.name) or n.endswith(CONFIG)}

    @cached_property
    def _kinds(self) -> set[str]:
        return set(map(kind_of, self._checkpoints))

    @cached_property
    def _unreadable(self) -> set[str]:
        """The kinds of its files of which one is cut short, or is no checkpoint at all."""
        files, threads = self._checkpoints, files_at_once(self.place.filesystem)
        verdicts = map_all(partial(_holds, _is_readable), list(files.values()), threads)
        return {
            kind_of(name) for name, is_whole in zip(files, verdicts, strict=True) if not is_whole
        }


def _series(files: Iterable[tuple[str, Location]]) -> dict[str, list[_Step]]:
    steps: dict[str, dict[str, _Step]] = defaultdict(dict)
    parts_of: dict[object, Counter[str]] = defaultdict(Counter)
    for path, file in files:
        for home, name, below in _steps_holding(path):
            series = "/".join([*home, kind_of(_lasting(name))])
            key, rank = (name, "") if below else _split_rank(name)
            if key not in steps[series]:
                number = name if below else tuple(numbers_in(_METRIC.sub("", key)))
                place = [file, *above(file)][len(below)]
                parts = parts_of[*home, number]
                steps[series][key] = _Step(place, bool(below), numbers_in(key), parts)
            step = steps[series][key]
            step.files["/".join(below) or rank] = file
            is_part = not (is_numbered_shard(file.name) if below else step.is_temporary)
            if is_part and _may_open(file.name):
                step.parts["/".join([series, *map(kind_of, below)])] += 1
    return {series: list(each.values()) for series, each in steps.items()}


def _steps_holding(path: str) -> Iterator[tuple[list[str], str, list[str]]]:
    """Split a path at each step that it is part of: the folders above, its name, and the rest."""
    *folders, name = parts = path.split("/")
    for depth, folder in enumerate(folders):
        if STEP.fullmatch(_lasting(folder)):
            yield folders[:depth], folder, parts[depth + 1 :]
    if numbers_in(name) and (_may_open(name) or _TEMPORARY.search(name)):
        if folders and _RANK.fullmatch(folders[-1]):
            name = f"{folders.pop()}_{name}"
        yield folders, name, []


def _lasting(name: str) -> str:
    """Return the name that a step gets once it is finished."""
    return _TEMPORARY.sub(r"\1", name)


def _split_rank(name: str) -> tuple[str, str]:
    """Take out what tells the files of one step apart, if a number for that step remains."""
    rest = _RANK.sub("", name)
    return (rest, "".join(_RANK.findall(name))) if numbers_in(rest) else (name, "")


def _may_open(name: str) -> bool:
    """Tell whether a file is named as a checkpoint by itself. A manifest guards its shards."""
    return may_be_checkpoint(name) and not any(each.owner(name) for each in layouts())


def _is_readable(file: Location) -> bool:
    return is_sound_state(file) if file.name.endswith(CONFIG) else opens(file)


def _holds(test: Callable[[Location], bool], place: Location) -> bool:
    with suppress(PermissionDeniedError, FailedPreconditionError):  # It may be archived.
        return test(place)
    return True
