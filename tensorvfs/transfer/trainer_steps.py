"""Whether one step folder of Hugging Face's Trainer may replace another."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from tensorvfs.checkpoint.finding import TRAINER_STATE
from tensorvfs.checkpoint.model.names import describes_model, is_training_file
from tensorvfs.checkpoint.survey import Survey, read_manifest
from tensorvfs.errors import FailedPreconditionError
from tensorvfs.transfer.copier import Copier
from tensorvfs.transfer.plan import Plan, Step
from tensorvfs.transfer.roles import is_damaged, manifest_layout, may_be_data


def is_part_of_step(name: str) -> bool:
    """Logs and further steps may lie there too, if it is Trainer's ``output_dir``."""
    is_known = may_be_data(name) or manifest_layout(name) or describes_model(name)
    return "/" not in name and bool(is_known or name == TRAINER_STATE)


def newer_part(steps: Mapping[str, Step], copier: Copier) -> str | None:
    """Return a file that ``--update`` keeps, and that shows the target to be another save."""
    for name, step in steps.items():
        if step.need == "keep" and not describes_model(name):
            # All saves may have the same index, so only its time tells, which is not preserved.
            is_dated = manifest_layout(name) and not copier.plan.preserves
            if is_dated or not (manifest_layout(name) or copier.holds(step, step.old)):
                return name
    return None


def require_whole_step(steps: Mapping[str, Step], changing: Iterable[str], plan: Plan) -> None:
    """Raise unless all that is needed will arrive. This reads the files that are changing."""
    state = steps[TRAINER_STATE]
    source, target = state.source.location.parent, state.target.parent

    def refusal(flaw: str) -> FailedPreconditionError:
        message = f"{flaw}, so it would break the step at the target, which stays"
        return FailedPreconditionError(message, uri=source.uri)

    going = {each.location.name for each in plan.extras if each.location.parent == target}
    needed = set(filter(is_training_file, Survey(target).files)) - going
    listed = set[str]()
    for name in steps:
        if (layout := manifest_layout(name)) and (
            found := read_manifest(source.child(name), layout)
        ):
            listed.update(found.files)
    if lacking := [name for name in needed | listed if target.child(name) not in plan.steps]:
        raise refusal(f"its {min(lacking)} is missing or left out")
    for name in sorted(listed.union(changing)):
        if is_damaged(source.child(name)) and (
            name in listed or not is_damaged(target.child(name))
        ):
            raise refusal(f"its {name} is damaged")
