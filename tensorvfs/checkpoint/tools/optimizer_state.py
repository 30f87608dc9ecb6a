"""Tells an optimizer's state from a model's weights."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from tensorvfs.checkpoint.formats.tensorflow.object_graph import Node, ObjectGraph
from tensorvfs.checkpoint.model.names import KERAS_STATE, TORCH_STATE, TRAINED, Patterns, matching

_OPTIMIZER = (
    r"(?:Adam|AdamW|Adamax|Nadam|LazyAdam|AdamWeightDecayOptimizer|LAMB|LARS|Adagrad|AdagradDA"
    r"|ProximalAdagrad|Adadelta|Adafactor|Ftrl|Momentum|RMSProp|RMSprop|SGD)(?:_\d+)?"
)
_SLOT = re.compile(rf"(.+?)(?:/{_OPTIMIZER}|/adam_[mv]|/lamb_[mv]|_slot_(?:m|v|vr|vc))", re.DOTALL)
_OWN_STATE = re.compile(rf"(?:.*/)?beta[12]_power(?:_\d+)?|(?:training(?:_\d+)?/)?{_OPTIMIZER}/.+")
_LONGEST_PATH = 1000
_KERAS_ATTRIBUTES = ({"iter", "decay"}, {"_iterations", "_variables"}, {"iterations", "_variables"})


def optimizer_state(
    names: Collection[str], graph: ObjectGraph | None, declared: Collection[str] | None = None
) -> set[str]:
    """Return the optimizer's tensors: as the format declares, by the graph, or by naming.

    ``global_step`` and moving averages of weights are not counted as such.
    """
    if declared is not None:
        return set(declared)
    return _by_graph(names, graph) if graph else _by_naming(names)


def weights_in_scopes(graph: ObjectGraph, patterns: Patterns) -> set[str]:
    """Return the weights of the matching objects that Keras 3 stored under their optimizer."""
    nodes = graph.nodes
    optimizers = {number for number, node in enumerate(nodes) if number and _is_optimizer(node)}
    paths, pending = {0: ""}, [0] if nodes else []
    for number in pending:
        for name, child in nodes[number].children.items():
            if child not in paths and child not in optimizers:
                paths[child] = f"{paths[number]}/{name}"[:_LONGEST_PATH].removeprefix("/")
                pending.append(child)
    matched = matching(paths.values(), patterns, required=False)
    starts = (number for number, path in paths.items() if number and path in matched)
    keys = (key for each in _reachable(nodes, starts, optimizers) for key in nodes[each].keys)
    return {key for key in keys if f"/{TRAINED}/" in key}


def _by_naming(names: Collection[str]) -> set[str]:
    def is_slot(name: str) -> bool:
        # The optimizer may have put a scope of its own before the variable's name.
        match = _SLOT.fullmatch(name)
        steps = match[1].split("/") if match else []
        return any("/".join(steps[depth:]) in names for depth in range(len(steps)))

    customs = (_OWN_STATE, KERAS_STATE, TORCH_STATE)
    return {n for n in names if any(each.fullmatch(n) for each in customs) or is_slot(n)}


def _by_graph(names: Collection[str], graph: ObjectGraph) -> set[str]:
    nodes = graph.nodes
    optimizers = {number for number, node in enumerate(nodes) if number and _is_optimizer(node)}
    trained = [nodes[each].children.get(TRAINED, 0) for each in optimizers]
    model = _reachable(nodes, [0, *trained] if nodes else [], avoiding=optimizers)
    keys = {
        key
        for number in _reachable(nodes, optimizers, avoiding=model)
        for key in nodes[number].keys
    }
    return (keys | {slot.key for slot in graph.slots}) & set(names)


def _is_optimizer(node: Node) -> bool:
    """Since Keras 2.11 an optimizer records no slots, and is known by its attributes.

    A step counter and a learning rate are not enough: a trainer has those, and the model too.
    """
    return node.has_slots or any(each <= node.children.keys() for each in _KERAS_ATTRIBUTES)


def _reachable(nodes: list[Node], starts: Iterable[int], avoiding: set[int]) -> set[int]:
    seen = set(starts)
    pending = list(seen)
    while pending:
        fresh = set(nodes[pending.pop()].children.values()) - seen - avoiding
        seen |= fresh
        pending += fresh
    return seen
