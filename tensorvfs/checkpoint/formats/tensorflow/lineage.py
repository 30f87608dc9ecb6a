"""Whether one state file can have come of another, and so may replace it in a copy."""

from __future__ import annotations

import math
import ntpath
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from tensorvfs.checkpoint.formats.tensorflow.state import ROLLED_BACK, SETS_ASIDE, CheckpointState

_STEP = re.compile(r"(.*)-([0-9]{1,30})", re.DOTALL)


def listed_names(state: CheckpointState) -> list[str]:
    """Return the checkpoints that a state lists, and then its latest again."""
    written = [*state.all_model_checkpoint_paths, state.model_checkpoint_path]
    paths = (each.replace("\\", "/") for each in written)
    return [ntpath.basename(each) if re.match(r"/|.*:|\.\.?/", each) else each for each in paths]


def later_steps(state: CheckpointState, other: CheckpointState) -> dict[str, str]:
    """Return the steps that another state cannot have come after, each with what shows that."""
    theirs = _series(other)
    absent = _Series(newest=max((each.newest for each in theirs.values()), default=0))
    return {
        step: reason
        for name, ours in _series(state).items()
        if ours.saves
        for step, reason in ours.ahead_of(theirs.get(name, absent), bool(other._notes))
    }


@dataclass
class _Series:
    saves: dict[str, tuple[int, float]] = field(default_factory=dict)
    """The number and time of each step that is not set aside, with the latest last."""
    aside: dict[int, int] = field(default_factory=dict)
    """The rollback that has set each number aside."""
    rollback: int = 0
    """The serial number of the last."""
    newest: float = 0

    def ahead_of(self, other: _Series, has_notes: bool) -> Iterator[tuple[str, str]]:
        latest, save = next(reversed(self.saves.items()))
        reached = [number for number, _ in list(other.saves.values())[-1:]]
        reached += (number for number, serial in other.aside.items() if serial > self.rollback)
        reach = max(reached, default=math.inf)
        # Clocks differ, so they decide nothing if the other has seen the very same save.
        is_newer = other.saves.get(latest) != save and save[1] > other.newest > 0
        # TensorFlow drops our notes, rollbacks and all, when it saves.
        may_have_forgotten = not has_notes and other.newest > self.newest
        for name, (number, time) in self.saves.items():
            if number > reach and name not in other.saves:
                yield name, "by its number"
            elif is_newer and time > other.newest:
                yield name, "by the clocks of the machines that saved them"
            elif name == latest and self.rollback > other.rollback and not may_have_forgotten:
                yield name, "by a rollback"


def _series(state: CheckpointState) -> dict[str, _Series]:
    names, aside = listed_names(state), state._notes.get(SETS_ASIDE, {})
    times = dict(zip(names[:-1], state.all_model_checkpoint_timestamps, strict=False))
    found: dict[str, _Series] = defaultdict(_Series)
    for step in filter(None, map(_STEP.fullmatch, [*names, *aside])):
        series, name, number, time = found[step[1]], step[0], int(step[2]), times.get(step[0], 0)
        series.newest = max(series.newest, time)
        series.saves.pop(name, None)
        if name in aside:
            series.aside[number] = _serial(aside[name])
        else:
            series.saves[name] = number, time
    for name, words in state._notes.get(ROLLED_BACK, {}).items():
        found[name].rollback = _serial(words)
    return found


def _serial(words: list[str]) -> int:
    return int(words[0][:30]) if words[0].isdecimal() else 0
