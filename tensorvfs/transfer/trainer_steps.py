"""What may be copied into a finished step folder of Hugging Face's Trainer.

Only a whole step replaces it, and a part that it lacks comes only from the same save.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse

from tensorvfs.checkpoint.finding import TRAINER_STATE, deciding_file
from tensorvfs.checkpoint.formats.probe import look
from tensorvfs.checkpoint.model.names import describes_model
from tensorvfs.checkpoint.survey import Survey, read_manifest
from tensorvfs.errors import FailedPreconditionError, NotFoundError
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics
from tensorvfs.transfer.copier import Copier
from tensorvfs.transfer.plan import Step
from tensorvfs.transfer.roles import (
    alone,
    is_damaged,
    is_resumable,
    manifest_layout,
    may_be_data,
    serves_resuming,
)


def is_part_of_step(name: str) -> bool:
    is_known = may_be_data(name) or manifest_layout(name) or describes_model(name)
    return "/" not in name and bool(is_known or name == TRAINER_STATE)


def is_sound_state(file: Location) -> bool:
    try:
        return isinstance(json.loads(file.read_bytes()), dict)
    except (ValueError, RecursionError, NotFoundError):
        return False


@dataclass
class StepCopy:
    copier: Copier
    steps: Mapping[str, Step]
    """Those of the step's parts."""
    source: Location
    target: Location
    doomed: Container[Location]
    """What ``--delete`` is to delete."""

    @cached_property
    def _present(self) -> dict[str, FileStatistics]:
        return {n: each for n, each in Survey(self.target).files.items() if is_part_of_step(n)}

    def is_of_a_step(self) -> bool:
        return is_resumable(self.steps) or is_resumable(self._present)

    def reason_to_keep(self, changing: Collection[str]) -> str | None:
        """Say why ``--update`` or ``-n`` keeps all of the step, having kept a part."""
        plan = self.copier.plan
        if not self._is_touched(changing):
            return None
        for name, step in self.steps.items():
            if step.need != "keep" or describes_model(name):
                continue
            # All saves may have the same manifest, so its time has to tell.
            is_dated = changing and manifest_layout(name) and not plan.preserves
            if is_dated or self.copier.differs(step.source.location, step.target):
                return f"its {name} is {'newer' if plan.updates else 'of another save'}"
        return None

    def replaces_step(self, changing: Collection[str]) -> bool:
        """Tell whether another save takes the step's place. Raise if only part of one would."""
        if TRAINER_STATE not in self.steps:
            self._require_same_save(changing)
        elif not all(map(describes_model, changing)):
            self._require_whole(changing)
            return True
        return False

    def require_no_remains(self, is_changing: Callable[[Step], bool]) -> None:
        """Raise if an unfinished folder has an optimizer or the like that another save has left.

        One that the source lacks may be another node's part of this save, if nothing is replaced.
        """
        for name in sorted(self._staying() - self.steps.keys()):
            theirs = self.source.child(name)
            if self.copier.differs(theirs, self.target.child(name)) or (
                not look(theirs) and any(map(is_changing, self.steps.values()))
            ):
                message = (
                    f"it is of another save than {self.source}, which was not copied; delete it"
                )
                raise FailedPreconditionError(message, uri=self.target.child(name).uri)

    def _staying(self) -> set[str]:
        """Return the target's files for resuming that ``--delete`` leaves."""
        names = filter(serves_resuming, self._present)
        return {name for name in names if self.target.child(name) not in self.doomed}

    def _is_touched(self, changing: Collection[str]) -> bool:
        new = (
            name for name, step in self.steps.items() if step.writes and name not in self._present
        )
        return not all(map(describes_model, [*changing, *new]))

    def _require_same_save(self, changing: Collection[str]) -> None:
        """Two saves may have the same state file, so the other parts are compared too."""
        copier, present = self.copier, {*filterfalse(describes_model, self._present)}
        differing = {
            n for n in present & {*changing} if not copier.holds(self.steps[n], self._present[n])
        }
        is_named = not any(step.is_in_tree for step in self.steps.values())
        is_addition = is_named and deciding_file(present) and not is_resumable(self.steps)
        if not differing and (is_addition or not self._is_touched(())):
            return
        sound = [n for n in differing if not (may_be_data(n) and is_damaged(self.target.child(n)))]
        if sound and is_named:
            raise alone(self.target.child(min(sound)), TRAINER_STATE)
        if sound or not (is_named or look(self.source.child(TRAINER_STATE))):
            raise self._refusal(f"its {TRAINER_STATE} is missing or left out")
        for name in sorted(present - differing, key=lambda each: self._present[each].length):
            ours = self.target.child(name)
            if copier.differs(self.source.child(name), ours) and not (
                may_be_data(name) and is_damaged(ours)
            ):
                raise self._refusal(f"its {name} is of another save")

    def _require_whole(self, changing: Collection[str]) -> None:
        """This reads the files that are changing."""
        plan, listed = self.copier.plan, set[str]()
        for name in self.steps:
            layout = manifest_layout(name)
            if found := layout and read_manifest(self.source.child(name), layout):
                listed.update(found.files)
        needed = listed | self._staying()
        if (model := deciding_file(self._present)) and not deciding_file(self.steps):
            needed.add(model)
        if lacking := [name for name in needed if self.target.child(name) not in plan.steps]:
            raise self._refusal(f"its {min(lacking)} is missing or left out")
        for name in sorted(listed.union(changing)):
            is_bad = _is_damaged(self.source.child(name))
            if is_bad and (name in listed or not _is_damaged(self.target.child(name))):
                raise self._refusal(f"its {name} is damaged")

    def _refusal(self, flaw: str) -> FailedPreconditionError:
        message = (
            f"{flaw}, so it would break the step at the target, which stays; to replace that, copy "
            "the whole step with sync --delete"
        )
        return FailedPreconditionError(message, uri=self.source.uri)


def _is_damaged(part: Location) -> bool:
    return not is_sound_state(part) if part.name == TRAINER_STATE else is_damaged(part)
