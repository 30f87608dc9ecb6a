"""Refuses a copy after which a folder would open as the wrong model, or as none."""

from __future__ import annotations

from collections.abc import Iterable

from tensorvfs.checkpoint.commit.originals import flaw_of, opens
from tensorvfs.checkpoint.finding import first_models, hiding_file, is_addition, is_model
from tensorvfs.checkpoint.formats.probe import look
from tensorvfs.checkpoint.model.names import CONFIG
from tensorvfs.checkpoint.survey import Survey
from tensorvfs.errors import FailedPreconditionError, OpError
from tensorvfs.files.listing import Entry
from tensorvfs.files.location import Location
from tensorvfs.transfer.copier import Copier
from tensorvfs.transfer.destinations import above
from tensorvfs.transfer.folders import FolderPair, sort_by_folder
from tensorvfs.transfer.plan import Step
from tensorvfs.transfer.proofs import are_equal
from tensorvfs.transfer.roles import (
    follows_model,
    is_shard,
    is_weights,
    kind_of,
    manifest_layout,
    pointer_layout,
)


def refuse_rivals(copier: Copier) -> None:
    """Take out of the plan each folder whose checkpoint an older one would hide, and all in it.

    Of a folder whose model is not whole, only that model is taken out.
    """
    plan, refused = copier.plan, set[tuple[Location, Location]]()

    def check(folder: FolderPair) -> None:
        try:
            _require_unhidden(folder, copier)
        except OpError as error:
            if folder.is_tree:
                refused.add((folder.source, folder.target))
            return refuse(folder, error, folder.steps)
        try:
            _require_successor(folder, copier)
        except OpError as error:
            refuse(folder, error, [n for n in folder.steps if is_weights(n) or follows_model(n)])

    def refuse(folder: FolderPair, error: OpError, names: Iterable[str]) -> None:
        plan.journal.fail(folder.source, error)
        for name in names:
            take_out(folder.steps[name])

    def take_out(step: Step) -> None:
        del plan.steps[step.target]
        plan.left_behind.append(step.source.location)

    # A sync has listed its target, and the others know whether theirs is new.
    crowded = {each.parent for each in plan.excluded}
    may_be_hidden = (
        folder
        for folder in sort_by_folder(plan, [])
        if plan.merges or folder.unmatched or folder.target in crowded or not folder.is_tree
    )
    copier.each(check, list(may_be_hidden))
    for step in list(plan.steps.values()) if refused else ():
        folders = zip(above(step.source.location), above(step.target), strict=False)
        if not refused.isdisjoint(folders):
            take_out(step)


def _require_unhidden(folder: FolderPair, copier: Copier) -> None:
    """Raise if the target would go on opening as an older checkpoint than the one copied.

    Files that were named are held only against the same model in one file. A variant or an
    adapter may join a model, unless it would give that model another config.
    """
    plan, new = folder.plan, {name: folder.source.child(name) for name in folder.steps}
    if folder.is_alone or plan.no_clobber or not any(s.writes for s in folder.steps.values()):
        return
    singles = {
        layout.checkpoint_name(name)
        for name in folder.steps
        if (layout := manifest_layout(name)) and layout.has_single_file
    }
    if not folder.is_tree:
        for single in filter(look, map(folder.target.child, singles - new.keys())):
            raise FailedPreconditionError(
                f"nothing was copied, since the {single.name} at the target would be opened in "
                "its place; delete that, or copy the whole folder",
                uri=folder.source.uri,
            )
        return
    models = first_models(new)
    joins = bool(models) and is_addition(models[0])
    if not models or (joins and not _replaces_config(folder, copier)):
        return
    going = folder.doomed | set(filter(folder.wants, singles))  # The commit retires those.
    old = {name: folder.target.child(name) for name in folder.before.files.keys() - going}
    hider = hiding_file(old, new)
    if not hider or _is_left_out(folder, hider, is_same_model=hider in singles):
        return
    if joins:
        raise FailedPreconditionError(
            f"nothing was copied, since {models[0]} comes with another {CONFIG} than that of "
            f"the {hider} here; sync with --delete to replace that model, or leave out "
            f"{CONFIG} to keep both",
            uri=folder.target.uri,
        )
    if any(is_model(new[name]) for name in models):
        raise FailedPreconditionError(
            f"nothing was copied, since this folder would go on opening as what its {hider} "
            f"stands for, and not as {models[0]}; delete that, sync with --delete, or name the "
            "files to keep both",
            uri=folder.target.uri,
        )


def _replaces_config(folder: FolderPair, copier: Copier) -> bool:
    step = folder.steps.get(CONFIG)
    return bool(step and step.writes and copier.differs(step.source.location, step.target))


def _require_successor(folder: FolderPair, copier: Copier) -> None:
    """Raise if a model that is not whole would join or succeed a whole one of another kind.

    Shards without an index count as such a model. Within a series of steps, ``--delete`` waits
    instead, and under one name the commit refuses.
    """
    weights = [name for name in folder.steps if is_weights(name)]
    writing = [folder.steps[name] for name in weights if folder.steps[name].writes]
    has_model = is_weights(folder.model) if folder.model else all(map(is_shard, weights))
    if not (folder.is_tree and writing and has_model) or folder.pointers:
        return
    old = next(filter(is_weights, _first_models(folder.before)), None)
    if not old or _series(old) == _series(folder.model or ""):
        return
    if folder.model:
        flaw = flaw_of(folder.source.child(folder.model))
    else:  # The filters may have left the index out.
        flaw = None if _first_models(Survey(folder.source)) else "its index is missing"
    if flaw and opens(folder.target.child(old)) and not all(map(copier.is_equal, writing)):
        raise FailedPreconditionError(
            f"its model is not whole ({flaw}), and would break the {old} at the target, which "
            "stays",
            uri=folder.source.uri,
        )


def _is_left_out(folder: FolderPair, name: str, *, is_same_model: bool) -> bool:
    """Tell whether the filters leave out a pointer, or a file that both folders have.

    If the model that is copied is another form of it, the two must not differ.
    """
    if folder.wants(name) or pointer_layout(name):
        return not folder.wants(name)
    files = folder.source.child(name), folder.target.child(name)
    ends = [Entry(file, found, name) for file in files if (found := look(file))]
    if len(ends) < 2 or not is_same_model:
        return len(ends) == 2
    return are_equal(ends[0], ends[1], lambda count: None, may_download=False) is not False


def _first_models(survey: Survey) -> list[str]:
    return first_models({name: survey.folder.child(name) for name in survey.files})


def _series(file: str) -> str:
    layout = manifest_layout(file)
    return kind_of(layout.checkpoint_name(file) if layout else file)
