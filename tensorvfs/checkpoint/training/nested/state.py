"""``save_state`` and ``load_state``."""

from __future__ import annotations

from functools import cache
from importlib.util import find_spec
from typing import Any

from tensorvfs.checkpoint.checkpoint import load_checkpoint
from tensorvfs.checkpoint.engine.source import Source
from tensorvfs.checkpoint.formats.contract import Leaf
from tensorvfs.checkpoint.formats.registry import V2
from tensorvfs.checkpoint.model.faults import Malformed, data_loss
from tensorvfs.checkpoint.model.names import STRUCTURE_NAME
from tensorvfs.checkpoint.tensor_sets import TensorSet
from tensorvfs.checkpoint.training.nested.flattening import Flattener
from tensorvfs.checkpoint.training.nested.restoring import Restorer
from tensorvfs.checkpoint.training.nested.structure import (
    encode_structure,
    reading_structure,
    take_apart,
)
from tensorvfs.checkpoint.writing.inputs import Snapshot, as_tensor_set
from tensorvfs.checkpoint.writing.saving import save
from tensorvfs.checkpoint.writing.targets import Target
from tensorvfs.filesystem_api.paths import PathLike
from tensorvfs.loader.uris import uri_text


def save_state(
    prefix: PathLike, tree: Any, *, max_shard_size: int | str | None = None, overwrite: bool = True
) -> str:
    """Save nested training state as a V2 checkpoint, as ``save_checkpoint`` does. Gives the prefix.

    The tree holds dicts, lists, tuples, JAX pytrees, arrays of numpy, PyTorch and JAX, None,
    numbers, text and bytes. Anything else is an ``InvalidArgumentError`` that names its path.
    """
    tensors = state_tensors(tree)
    save(Target(prefix, V2.name, overwrite=overwrite, max_shard_size=max_shard_size), tensors)
    return uri_text(prefix)


def load_state(path: PathLike, like: Any = None) -> Any:
    """Read the nested state of a checkpoint. A format that has none gives a flat dict of arrays.

    Leaves come back as the kind they were saved as, on the default device. With ``like``, the
    result has that template's containers, frameworks, devices and shardings; if the two do not fit,
    an ``InvalidArgumentError`` lists where.
    """
    with load_checkpoint(path) as checkpoint:
        restorer = Restorer(checkpoint)
        if STRUCTURE_NAME not in checkpoint:
            tree = _foreign_structure(checkpoint._handle.source)
            return restorer.restore(restorer.plan(tree, like))
        with reading_structure(checkpoint[STRUCTURE_NAME].numpy(), checkpoint.uri) as tree:
            build = restorer.plan(tree, like)
        return restorer.restore(build)


def state_tensors(tree: Any, *, snapshot: Snapshot | None = None) -> TensorSet:
    flattener = Flattener()
    structure = encode_structure(flattener.node(tree))
    return as_tensor_set(flattener.arrays | {STRUCTURE_NAME: structure}, snapshot=snapshot)


def _foreign_structure(source: Source) -> Any:
    """Describe the tree of a checkpoint that another library wrote."""
    try:
        return _node(source.index.tree(source.read_ranges))
    except Malformed as fault:
        raise data_loss(str(fault), fault, "load_state", source.location.uri)  # noqa: B904


def _node(value: Any) -> Any:
    if isinstance(value, Leaf):
        # The weights of a PyTorch job can be read where PyTorch is not installed.
        kind = "numpy" if value.kind == "torch" and not _has_torch() else value.kind
        return {"type": kind, "tensor": value.tensor, "impl": value.impl}
    if not (isinstance(value, dict | list | tuple) and (container := take_apart(value))):
        return value
    children = list(map(_node, container.values))
    node = {"type": container.kind, "keys": container.keys, "values": children}
    if hasattr(value, "_metadata"):
        node["metadata"] = _node(value._metadata)
    return node


@cache
def _has_torch() -> bool:
    return find_spec("torch") is not None
