"""Keeps ``sync --delete`` from trading a run's last whole step for one that is not.

Names that differ only in their numbers make a series. A new step is held against the old one, so
data that is no checkpoint needs no successor.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from heapq import nlargest

from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint.commit.originals import opens
from tensorvfs.checkpoint.finding import STEP, TRAINER_STATE, flaw_of_step
from tensorvfs.checkpoint.formats.registry import is_claimed, layouts
from tensorvfs.errors import FailedPreconditionError, PermissionDeniedError
from tensorvfs.files.allowances import files_at_once
from tensorvfs.files.location import Location
from tensorvfs.transfer.destinations import above
from tensorvfs.transfer.plan import Plan
from tensorvfs.transfer.roles import is_resumable, is_weights, kind_of, may_be_data, numbers_in
from tensorvfs.transfer.trainer_steps import is_sound_state

_UNCLAIMED_SUFFIXES = (".ckpt", ".pt.tar", ".pth.tar")
"""PyTorch's files often have these, and so do others."""
_STEPS_TRIED = 3


def step_without_successor(plan: Plan) -> Location | None:
    """Return a step among the extra files that none of the last copied ones can stand for."""
    extras = _series((each.name, each.location) for each in plan.extras if not each.is_directory)
    doomed = {series: [s for s in steps if s.has_data] for series, steps in extras.items()}
    if not any(doomed.values()):
        return None
    copies = _series(
        (step.source.name, step.source.location if plan.journal.dry_run else target)
        for target, step in plan.steps.items()
        if not step.source.is_directory
    )
    for series in sorted(doomed.keys() & copies.keys()):
        last = nlargest(_STEPS_TRIED, copies[series], key=lambda s: (s.has_data, s.numbers))
        for old in sorted(doomed[series], key=lambda step: step.numbers, reverse=True):
            if not any(new.stands_for(old) for new in last):
                return old.place
    return None


@dataclass
class _Step:
    place: Location
    files: dict[str, Location] = field(default_factory=dict)
    """By their paths from its folder. A step that is one file has the empty path."""

    def stands_for(self, old: _Step) -> bool:
        if old._has_weights and not self._has_weights:
            return False
        if not (self._is_marked or "" in self.files):
            lacks_optimizer = is_resumable(old.files) and not is_resumable(self.files)
            if old._is_marked or lacks_optimizer or (not self._opens and old._opens):
                return False
        return not self._unreadable or self._unreadable.isdisjoint(old._kinds - old._unreadable)

    @property
    def numbers(self) -> list[int]:
        return numbers_in(self.place.name)

    @cached_property
    def has_data(self) -> bool:
        return any(_may_open(each.name) or may_be_data(each.name) for each in self.files.values())

    @cached_property
    def _has_weights(self) -> bool:
        names = (each.name for each in self.files.values())
        return any(is_weights(name) or name.endswith(_UNCLAIMED_SUFFIXES) for name in names)

    @cached_property
    def _is_marked(self) -> bool:
        return TRAINER_STATE in self.files and _holds(is_sound_state, self.files[TRAINER_STATE])

    @cached_property
    def _opens(self) -> bool:
        return _holds(lambda folder: not flaw_of_step(folder), self.place)

    @cached_property
    def _checkpoints(self) -> dict[str, Location]:
        return {name: file for name, file in self.files.items() if _may_open(file.name)}

    @cached_property
    def _kinds(self) -> set[str]:
        return set(map(kind_of, self._checkpoints))

    @cached_property
    def _unreadable(self) -> set[str]:
        """The kinds of its files of which one is cut short, or is no checkpoint at all."""
        files, threads = self._checkpoints, files_at_once(self.place.filesystem)
        verdicts = map_all(partial(_holds, opens), list(files.values()), threads)
        return {
            kind_of(name) for name, is_whole in zip(files, verdicts, strict=True) if not is_whole
        }


def _series(files: Iterable[tuple[str, Location]]) -> dict[str, list[_Step]]:
    steps: dict[str, dict[str, _Step]] = defaultdict(dict)
    for path, file in files:
        parts = path.split("/")
        for depth, name in enumerate(parts):
            below = parts[depth + 1 :]
            if STEP.fullmatch(name) if below else numbers_in(name) and _may_open(name):
                series = steps["/".join([*parts[:depth], kind_of(name)])]
                if name not in series:
                    series[name] = _Step([file, *above(file)][len(below)])
                series[name].files["/".join(below)] = file
    return {series: list(each.values()) for series, each in steps.items()}


def _may_open(name: str) -> bool:
    """Tell whether a file is named as a checkpoint by itself. A manifest guards its shards."""
    is_named = is_claimed(name) or name.endswith(_UNCLAIMED_SUFFIXES)
    return is_named and not any(each.owner(name) for each in layouts())


def _holds(test: Callable[[Location], bool], place: Location) -> bool:
    with suppress(PermissionDeniedError, FailedPreconditionError):  # It may be archived.
        return test(place)
    return True
