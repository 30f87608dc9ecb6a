"""The object graph that TensorFlow 2 stores beside the tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tensorvfs.checkpoint.formats.tensorflow.messages import Messages, decode_name, encode_name
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.errors import DataLossError

# Fields that are left out here survive an edit as unknown fields.
_MESSAGES = Messages(
    "tensorvfs.graph",
    {
        "Child": "int32 node_id = 1; bytes local_name = 2",
        "Attribute": "bytes name = 1; bytes full_name = 2; bytes checkpoint_key = 3",
        "Slot": "int32 variable_node_id = 1; bytes slot_name = 2; int32 slot_node_id = 3",
        "Saver": "bytes name = 1; bytes object_name = 2",
        "Flag": "bool value = 1",
        "Node": """repeated Child children = 1; repeated Attribute attributes = 2;
            repeated Slot slots = 3; Saver registered_saver = 4; Flag has_checkpoint_values = 5""",
        "Graph": "repeated Node nodes = 1",
    },
)


@dataclass(frozen=True)
class Slot:
    """An optimizer's state for one variable. Each is named by its key in the checkpoint."""

    key: str
    name: str
    """Such as ``m`` or ``momentum``."""
    variable_key: str


@dataclass(frozen=True)
class Node:
    """One saved object."""

    children: Mapping[str, int]
    """The position in ``ObjectGraph.nodes`` of each child, by its attribute name."""
    keys: tuple[str, ...]
    """The keys of its own values. A table's or iterator's is only the start of its tensors'."""
    has_slots: bool
    """Whether it is an optimizer that recorded slots."""


class ObjectGraph:
    """Which Python objects the tensors belonged to. Node 0 is the root; there may be cycles."""

    def __init__(self, serialized: bytes) -> None:
        try:
            self._message = _MESSAGES.parse("Graph", serialized)
        except Malformed as error:
            raise Malformed("cannot be parsed") from error
        nodes = self._message.nodes
        for node in nodes:
            references = [child.node_id for child in node.children]
            for slot in node.slots:
                references += [slot.variable_node_id, slot.slot_node_id]
            if not all(0 <= each < len(nodes) for each in references):
                raise Malformed("refers to a node that it lacks")

    @cached_property
    def nodes(self) -> list[Node]:
        """Every saved object, the root first."""
        return [
            Node(
                {decode_name(child.local_name): child.node_id for child in node.children},
                tuple(decode_name(each.checkpoint_key) for each in node.attributes),
                bool(node.slots),
            )
            for node in self._message.nodes
        ]

    @cached_property
    def variable_names(self) -> dict[str, str]:
        """Each variable's own name, such as ``dense/kernel``, by its key."""
        return {
            decode_name(attribute.checkpoint_key): decode_name(attribute.full_name)
            for node in self._message.nodes
            for attribute in node.attributes
            if attribute.full_name
        }

    @cached_property
    def slots(self) -> list[Slot]:
        """Every slot that an optimizer recorded."""
        return [
            Slot(key, decode_name(slot.slot_name), variable_key)
            for node in self._message.nodes
            for slot in node.slots
            for key in self.nodes[slot.slot_node_id].keys[:1]
            for variable_key in self.nodes[slot.variable_node_id].keys[:1]
        ]


def with_keys(graph: ObjectGraph, keys: Mapping[str, str | None]) -> bytes:
    """Serialize a graph with some keys changed. None removes the value and what refers to it."""
    message = _MESSAGES.parse("Graph", graph._message.SerializeToString())
    emptied = set()
    for number, node in enumerate(message.nodes):
        for position, old in reversed(list(enumerate(graph.nodes[number].keys))):
            if (new := keys.get(old, old)) is None:
                del node.attributes[position]
            else:
                node.attributes[position].checkpoint_key = encode_name(new)
        if graph.nodes[number].keys and not node.attributes and not node.children:
            emptied.add(number)
            node.ClearField("has_checkpoint_values")
    for node in message.nodes:
        for position in reversed(range(len(node.children))):
            if node.children[position].node_id in emptied:
                del node.children[position]
        for position in reversed(range(len(node.slots))):
            if emptied & {node.slots[position].slot_node_id, node.slots[position].variable_node_id}:
                del node.slots[position]
    return bytes(message.SerializeToString())


def parse_graph(value: object, uri: str) -> ObjectGraph:
    """Parse the value of a checkpoint's graph entry."""
    try:
        if not isinstance(value, bytes):
            raise Malformed("is not a scalar string")
        return ObjectGraph(value)
    except Malformed as error:
        raise DataLossError(f"the object graph {error}", operation="read", uri=uri) from error
