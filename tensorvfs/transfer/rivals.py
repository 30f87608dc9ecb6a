"""Refuses a copy after which a folder would open as the wrong model, or as none."""

from __future__ import annotations

from collections.abc import Iterable

from tensorvfs.checkpoint.finding import (
    SAVED_MODEL_FILES,
    VARIABLES,
    first_models,
    flaw_of_graph,
    flaw_of_model,
    hiding_file,
    is_addition,
    is_model,
)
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
    Residents,
    follows_model,
    is_shard,
    is_weights,
    kind_of,
    manifest_layout,
    mark_format,
    pointer_layout,
)


def refuse_rivals(copier: Copier) -> None:
    """Take out of the plan each folder whose checkpoint an older one would hide, and all in it.

    Of a folder whose model is not whole, only that model is taken out.
    """
    plan, refused = copier.plan, set[tuple[Location, Location]]()

    def check(folder: FolderPair) -> None:
        try:
            if may_be_hidden(folder):
                _require_unhidden(folder, copier)
        except OpError as error:
            if folder.is_tree:
                refused.add((folder.source, folder.target))
            return refuse(folder, error, folder.steps)
        try:
            _require_successor(folder, copier)
            _require_graph(folder, copier)
        except OpError as error:
            refuse(folder, error, filter(_is_of_model, folder.steps))

    def refuse(folder: FolderPair, error: OpError, names: Iterable[str]) -> None:
        plan.journal.fail(folder.source, error)
        for name in names:
            take_out(folder.steps[name])

    def take_out(step: Step) -> None:
        del plan.steps[step.target]
        plan.left_behind.append(step.source.location)

    # A sync has listed its target, and the others know whether theirs is new.
    crowded = {each.parent for each in plan.excluded}

    def may_be_hidden(folder: FolderPair) -> bool:
        is_crowded = plan.merges or folder.unmatched or folder.target in crowded
        return bool(is_crowded) or not folder.is_tree

    pairs = sort_by_folder(plan, [])
    copier.each(
        check, [f for f in pairs if may_be_hidden(f) or any(s.old for s in f.steps.values())]
    )
    for step in list(plan.steps.values()) if refused else ():
        folders = zip(above(step.source.location), above(step.target), strict=False)
        if not refused.isdisjoint(folders):
            take_out(step)


def _require_unhidden(folder: FolderPair, copier: Copier) -> None:
    """Raise if the target would go on opening as an older checkpoint than the one copied.

    A variant, an adapter or files that were named may join a model, unless they would give it
    another config. Named shards may not join the same model in one file.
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
    models = first_models(new) if folder.is_tree or CONFIG in new else []
    joins = bool(models) and (is_addition(models[0]) or not folder.is_tree)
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
    """Raise if a folder whose model is not whole would change one whose model is.

    Other weights under the model's own name are for its commit to refuse. Within a series of steps,
    ``--delete`` waits instead.
    """
    writing = [s for name, s in folder.steps.items() if s.writes and _is_of_model(name)]
    if not (folder.is_tree and writing) or folder.pointers:
        return
    old = next(iter(_first_models(folder.before)), "")
    shards = [name for name in folder.steps if is_shard(name)]
    has_only_shards = shards and shards == list(filter(is_weights, folder.steps))
    is_meant = folder.model or CONFIG in folder.steps or has_only_shards or mark_format(old)
    if not (is_meant and old) or pointer_layout(old):
        return
    is_same = old in folder.steps or _series(old) == _series(folder.model or "")
    harmful = [step for step in writing if not (is_same and is_weights(step.target.name))]
    if not harmful or not is_model(folder.target.child(old)):
        return
    flaw = flaw_of_model(folder.source)
    if not (flaw or is_same) and is_addition(folder.model or ""):
        source = Residents(Survey(folder.source))
        stray = next((name for name in shards if not source.manifest_of(name)), None)
        flaw = stray and f"no index lists its {stray}"
    if flaw and not flaw_of_model(folder.target) and any(_changes(s, copier) for s in harmful):
        raise _not_whole(folder, flaw, old)


def _require_graph(folder: FolderPair, copier: Copier) -> None:
    """Raise if variables whose SavedModel is not whole would replace those of one that is."""
    source, target = folder.source.parent, folder.target.parent
    writing = [step for step in folder.steps.values() if step.writes]
    if not (folder.target.name == VARIABLES and writing and target in folder.plan.folders):
        return
    graph = next(filter(look, map(target.child, SAVED_MODEL_FILES)), None)
    flaw = graph and not flaw_of_model(target) and flaw_of_graph(source)
    if graph and flaw and any(_changes(step, copier) for step in writing):
        raise _not_whole(folder, flaw, graph.name)


def _is_of_model(name: str) -> bool:
    return is_weights(name) or follows_model(name) or name in SAVED_MODEL_FILES


def _changes(step: Step, copier: Copier) -> bool:
    """Tell whether a step gives the target other bytes, or new weights that may hide the old."""
    is_new = is_weights(step.target.name) and not look(step.target)
    return is_new or copier.differs(step.source.location, step.target)


def _not_whole(folder: FolderPair, flaw: str, old: str) -> OpError:
    return FailedPreconditionError(
        f"its model is not whole ({flaw}), and would break the {old} at the target, which stays; "
        "to copy some of its files all the same, name them",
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
