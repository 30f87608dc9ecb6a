"""``save_state`` and ``load_state``, for one process or for all ranks of a job."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from importlib.util import find_spec
from typing import Any

from tensorvfs.base.secrets import hide_secrets
from tensorvfs.checkpoint.checkpoint import Checkpoint, load_checkpoint
from tensorvfs.checkpoint.engine.fetch_ahead import budget_of
from tensorvfs.checkpoint.engine.handle import SourceHandle, open_source
from tensorvfs.checkpoint.engine.source import Source
from tensorvfs.checkpoint.finding import find_checkpoint
from tensorvfs.checkpoint.formats.contract import Leaf
from tensorvfs.checkpoint.formats.probe import location_of
from tensorvfs.checkpoint.formats.registry import V2
from tensorvfs.checkpoint.formats.tensorflow.v2_writer import V2Writer
from tensorvfs.checkpoint.model.faults import Malformed, data_loss
from tensorvfs.checkpoint.model.names import STRUCTURE_NAME
from tensorvfs.checkpoint.tensor_sets import Merged
from tensorvfs.checkpoint.training.nested.flattening import Flattener, spans_ranks
from tensorvfs.checkpoint.training.nested.restoring import Restorer
from tensorvfs.checkpoint.training.nested.structure import (
    encode_structure,
    reading_structure,
    take_apart,
)
from tensorvfs.checkpoint.training.ranks import (
    ALONE,
    DEFAULT_TIMEOUT,
    Meeting,
    World,
    checked_timeout,
    current_world,
)
from tensorvfs.checkpoint.training.saving import Destination, save_together
from tensorvfs.checkpoint.training.shares import Share, take_share
from tensorvfs.checkpoint.writing.inputs import Snapshot, as_tensor_set
from tensorvfs.checkpoint.writing.targets import Target, shard_size_limit, target_location
from tensorvfs.errors import AbortedError, InvalidArgumentError
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api.paths import PathLike
from tensorvfs.loader.uris import uri_text


def save_state(
    prefix: PathLike,
    tree: Any,
    *,
    max_shard_size: int | str | None = None,
    overwrite: bool = True,
    collective: bool | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> str:
    """Save nested training state as a V2 checkpoint, atomically, and return the prefix.

    The tree holds containers, dataclasses, plain values, and arrays of numpy, PyTorch and JAX.
    Anything else is an ``InvalidArgumentError`` that names its path.

    If it holds a DTensor, a JAX array that is sharded over processes, or a ``PerRank``, or with
    ``collective=True``, every rank has to make this call, and each writes its share. They all raise
    if one of them fails, or makes no progress for ``timeout`` seconds.
    """
    location = target_location(prefix)
    world = world_for(tree, collective)
    with Meeting(world, f"save {location.uri}", checked_timeout(timeout)) as meeting:
        destination = Destination(
            location,
            V2Writer(),
            shard_size_limit(max_shard_size),
            lambda: Target(location, V2.name, overwrite=overwrite).commit,
        )
        save_together(meeting, take_state(tree, meeting)(), destination)
    return uri_text(prefix)


def load_state(
    path: PathLike,
    like: Any = None,
    *,
    partial: bool = False,
    collective: bool | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Any:
    """Read the nested state of a checkpoint. A format that has none gives a flat dict of arrays.

    Leaves come back as the kind they were saved as, on the default device. With ``like``, the
    result has that template's containers, frameworks, devices and shardings; if the two do not fit,
    an ``InvalidArgumentError`` lists where. With ``partial=True``, the template may leave out parts
    of the checkpoint, and those are not read.

    A template that spans ranks, as a tree does for ``save_state``, makes the call collective.
    Every rank then gets the same checkpoint, and reads only its own slices.
    """
    subject = f"load {Location.of(path).anchored().uri}"
    with Meeting(world_for(like, collective), subject, checked_timeout(timeout)) as meeting:
        return load_together(meeting, _open_together(meeting, path), like, partial)


def world_for(tree: Any, collective: bool | None) -> World:
    """Return the ranks that take part in saving a tree, or in filling a template."""
    world = current_world()
    if collective is None:
        collective = world is not ALONE and spans_ranks(tree)
    return world if collective else ALONE


def take_state(
    tree: Any, meeting: Meeting, snapshot: Snapshot | None = None
) -> Callable[[], Share]:
    """Take this rank's values out of a tree. What this returns waits for the other ranks."""
    flat = Flattener(tree, meeting.rank, meeting.size)
    share = take_share(flat.holdings, meeting.rank, snapshot)
    root, outline, own = flat.root, flat.outline, flat.own
    if snapshot:  # In the background the ranks do not meet, and might be at different steps.
        outline |= {name: f"the step {step}" for name, step in flat.steps.items()}
    per_rank = {path: node for node, path, _ in flat.per_rank}
    own_nodes = dict(zip(map(repr, per_rank), own, strict=True))

    def compare(messages: list[tuple[dict[str, str], dict[str, Any]]]) -> list[None]:
        for rank, (other, nodes) in enumerate(messages):
            _require_alike(outline, other, rank)
            for path, node in per_rank.items():
                node["values"].append(nodes[repr(path)])
        return [None] * len(messages)

    def complete() -> Share:
        meeting.ask((outline, own_nodes), compare)
        if meeting.rank:
            return share
        structure = as_tensor_set({STRUCTURE_NAME: encode_structure(root)})
        return share._replace(tensors=Merged(share.tensors, structure))

    return complete


def load_together(meeting: Meeting, checkpoint: Checkpoint, like: Any, is_partial: bool) -> Any:
    world, source = current_world(), checkpoint._handle.source
    with checkpoint:
        restorer = Restorer(checkpoint, world.rank, world.size, is_partial)
        if STRUCTURE_NAME in checkpoint:
            with reading_structure(checkpoint[STRUCTURE_NAME].numpy(), checkpoint.uri) as tree:
                build = restorer.plan(tree, like)
        else:
            build = restorer.plan(_foreign_structure(source), like)
        restorer.read()

    def compare(versions: list[Any]) -> list[None]:
        if differing := [rank for rank, each in enumerate(versions) if each != versions[0]]:
            message = f"rank {differing[0]} has read another checkpoint than rank 0; load it again"
            raise AbortedError(message, operation="load_state", uri=checkpoint.uri)
        return [None] * len(versions)

    if meeting.size > 1:
        lengths = {name: each.length for name, each in source.indexed.items()}
        meeting.ask(source.fingerprint() or lengths, compare)
    return build()


def _open_together(meeting: Meeting, path: PathLike) -> Checkpoint:
    """Open what rank 0 finds, since a folder's latest checkpoint may change between two looks."""
    if meeting.size == 1:
        return load_checkpoint(path)
    found = None if meeting.rank else find_checkpoint(path)
    uri = location_of(found.match.probe).uri if found else ""
    # A URI that holds a secret is not sent around. Each rank then has to find its own way.
    uri = meeting.from_leader(lambda: uri if hide_secrets(uri) == uri else "")
    source = open_source(found or find_checkpoint(uri or path))
    return Checkpoint(SourceHandle.of(source, budget_of(None)))


def _require_alike(first: Mapping[str, str], other: Mapping[str, str], rank: int) -> None:
    if first != other:
        name = min(name for name in {*first, *other} if first.get(name) != other.get(name))
        raise InvalidArgumentError(
            f"rank {rank} brings another tree than rank 0: at {name!r} it has "
            f"{other.get(name, 'nothing')}, and rank 0 has {first.get(name, 'nothing')}. What "
            "differs between ranks belongs in a tensorvfs.PerRank",
            operation="save_state",
        )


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
