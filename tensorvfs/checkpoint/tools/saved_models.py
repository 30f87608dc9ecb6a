"""A SavedModel's variables are a checkpoint that its graph, which we cannot change, depends on."""

from __future__ import annotations

from collections.abc import Iterator

from tensorvfs.checkpoint import prefixes
from tensorvfs.checkpoint.checkpoint import load_checkpoint
from tensorvfs.checkpoint.finding import SAVED_MODEL_FILES, VARIABLES
from tensorvfs.checkpoint.formats.tensorflow.object_graph import ObjectGraph, parse_graph
from tensorvfs.checkpoint.model.names import OBJECT_GRAPH_KEY
from tensorvfs.checkpoint.tensor_sets import TensorSet
from tensorvfs.checkpoint.tools.inputs import open_input
from tensorvfs.errors import DataLossError, FailedPreconditionError, NotFoundError
from tensorvfs.files.location import Location
from tensorvfs.files.opening import anchored


def graph_file(prefix: Location) -> Location | None:
    """Give the ``saved_model.pb`` whose variables lie at a prefix, if there is one."""
    if prefix.name != VARIABLES:
        return None
    for folder in dict.fromkeys([prefix.parent, anchored(prefix).parent]):
        for name in SAVED_MODEL_FILES if folder.name == VARIABLES else ():
            if prefixes.look(file := folder.parent.child(name)):
                return file
    return None


def left_behind(source: Location, target: Location) -> dict[str, str]:
    """Give the file that writing a SavedModel's variables elsewhere leaves out, and a remark."""
    if not (file := graph_file(source)) or graph_file(target):
        return {}
    return {file.name: "the output holds only the variables, and is not a SavedModel"}


def require_loadable(target: Location, tensors: TensorSet, source: TensorSet) -> None:
    """Refuse to give a SavedModel tensors that its graph could not restore.

    It needs what it has now or, if its variables are missing or damaged, what the source has.
    """
    if not graph_file(target):
        return
    try:
        with load_checkpoint(target.uri) as old:
            problems = list(_misfits(open_input(old).tensors, tensors))
    except (NotFoundError, DataLossError):
        problems = list(_misfits(source, tensors))
    if problems:
        raise FailedPreconditionError(
            "these are a SavedModel's variables, and it would not load any more: its graph needs "
            f"{prefixes.name_list(problems)}. Nothing was written. Write to another prefix, or "
            "change the model in TensorFlow and export it again",
            uri=target.uri,
        )


def _misfits(needed: TensorSet, given: TensorSet) -> Iterator[str]:
    changed = [name for name, spec in needed.specs.items() if given.specs.get(name) != spec]
    for name in changed:
        dtype, shape = needed.specs[name]
        yield f"{name!r} as {dtype} {list(shape)}"
    if not changed and OBJECT_GRAPH_KEY in needed.specs:
        for key in _out_of_place(_graph(needed), _graph(given)):
            yield f"{key!r} at its old place in the object graph"


def _graph(tensors: TensorSet) -> ObjectGraph:
    return parse_graph(tensors.whole(OBJECT_GRAPH_KEY)[()], OBJECT_GRAPH_KEY)


def _out_of_place(old: ObjectGraph, new: ObjectGraph) -> list[str]:
    """TensorFlow finds a value by walking both graphs in step. Give the keys that it would miss."""
    pairs = {0: 0} if old.nodes and new.nodes else {}
    pending = list(pairs.items())
    for ours, theirs in pending:
        children = new.nodes[theirs].children
        for name, child in old.nodes[ours].children.items():
            if name in children and child not in pairs:
                pairs[child] = children[name]
                pending.append((child, children[name]))
    slots = {slot.key for slot in new.slots}  # They hang on their variables, not on a path.
    return [
        key
        for number, node in enumerate(old.nodes)
        for key in node.keys
        if key not in slots and not (number in pairs and key in new.nodes[pairs[number]].keys)
    ]
