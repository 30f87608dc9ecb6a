"""Names the tensors and plain values of a parsed pickle by the keys on the way to them."""

from __future__ import annotations

import reprlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from tensorvfs.checkpoint.formats.torch.pickles import Global, Record
from tensorvfs.checkpoint.formats.torch.tensors import (
    PickledArray,
    Unreadable,
    View,
    array_of,
    content_of,
    scalar_of,
    tensor_of,
)
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.checkpoint.model.names import numbering
from tensorvfs.errors import UnimplementedError

BARE_NAME, BARE_VALUE = "tensor", "value"
MAX_DEPTH = 200
MAX_STEPS = 1_000_000
"""A pickle can refer to one list many times, so a few bytes could stand for endless names."""
MAX_NAME_BYTES = 100_000_000

_Pairs: TypeAlias = Iterable[tuple[Any, Any]]
Tensor: TypeAlias = View | PickledArray | Unreadable
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_UNSAVED_BUFFERS = "_non_persistent_buffers_set"
_CONTAINER_MODULES = ("builtins", "__builtin__", "collections")
_NOT_PLAIN = object()
_MOST_REFERENCES = 10_000_000


class Named(NamedTuple):
    tensors: dict[str, Tensor]
    optimizer_state: set[str]
    names: dict[int, str]
    """The first name of each tensor, by the ``id`` of its record."""
    unlisted: set[str]
    """The tensors that a module holds outside its ``state_dict``."""


class _Node(NamedTuple):
    children: list[tuple[Any, Any]]
    divider: str = "/"
    """What follows a child's key."""
    is_optimizer: bool = False
    is_opaque: bool = False
    """An object of some class. These refer to each other freely, so each is entered only once."""


def name_tensors(root: Any) -> Named:
    graph = Graph(root)
    named = Named({}, set(), {}, set())
    entered: set[int] = set()
    unused = numbering(named.tensors)  # As for the keys 1 and "1".
    steps = letters = 0

    def visit(value: Any, name: str | None, divider: str, depth: int, is_state: bool) -> None:
        nonlocal steps, letters
        steps, letters = steps + 1, letters + len(name or "")
        if steps > MAX_STEPS or letters > MAX_NAME_BYTES:
            raise Malformed(f"its names pass the limit of {MAX_STEPS:,}, or of 100 MB")
        if tensor := graph.tensors.get(id(value)):
            named.tensors[unique := unused(BARE_NAME if name is None else name)] = tensor
            named.names.setdefault(id(value), unique)
            if is_state:
                named.optimizer_state.add(unique)
        elif id(value) not in entered:
            if depth == MAX_DEPTH:
                raise Malformed(f"a tensor lies deeper than the limit of {MAX_DEPTH} levels")
            node = graph.nodes[id(value)]
            entered.add(id(value))
            for place, (given, child) in enumerate(node.children):
                key = spelt(given, place)
                step = key if name is None else f"{name}{divider}{key}"
                visit(child, step, node.divider, depth + 1, is_state or node.is_optimizer)
            if not node.is_opaque:
                entered.remove(id(value))

    if id(root) in graph.tensors or id(root) in graph.nodes:
        visit(root, None, "/", 0, False)
    _mark_placeholders(root, named.tensors)
    if graph.has_modules:
        _name_unlisted(root, named)
    return named


def _name_unlisted(root: Any, named: Named) -> None:
    """Attributes lead all over a model, so each tensor gets one name: the shortest."""
    graph, letters = Graph(root, with_attributes=True), 0
    unused = numbering(named.tensors)
    pending, seen = deque([(root, "", "/")] if id(root) in graph.nodes else []), {id(root)}
    while pending:
        value, scope, divider = pending.popleft()
        node = graph.nodes[id(value)]
        for place, (given, child) in enumerate(node.children):
            if id(child) in seen or id(child) in named.names:
                continue
            seen.add(id(child))
            name = f"{scope}{divider if scope else ''}{spelt(given, place)}"
            if (letters := letters + len(name)) > MAX_NAME_BYTES:
                raise Malformed("its names pass the limit of 100 MB")
            if tensor := graph.tensors.get(id(child)):
                named.tensors[name := unused(name)] = tensor
                named.unlisted.add(name)
            else:
                pending.append((child, name, node.divider))


def _mark_placeholders(root: Any, tensors: dict[str, Tensor]) -> None:
    """At ZeRO's stage 3, DeepSpeed saves an empty tensor in the place of each parameter."""
    keys = {key for key, _ in getattr(root, "pairs", ()) if isinstance(key, str)}
    if {"module", "param_shapes"} <= keys:
        for name, tensor in tensors.items():
            if name.startswith("module/") and isinstance(tensor, View) and tensor.shape == (0,):
                tensors[name] = Unreadable("DeepSpeed ZeRO placeholder", tensor.shape)


def name_values(root: Any) -> dict[str, Any]:
    """Return all that is no tensor, such as numbers and text. A list of those is one value."""
    graph = Graph(root, with_values=True, with_attributes=True)
    values: dict[str, Any] = {}
    entered: dict[int, str] = {}
    leaves: dict[int, Any] = {}
    unused = numbering(values)
    steps = letters = 0

    def visit(value: Any, name: str | None, divider: str, depth: int) -> None:
        nonlocal steps, letters
        steps, letters = steps + 1, letters + len(name or "")
        if steps > MAX_STEPS + graph.references or letters > MAX_NAME_BYTES or depth > MAX_DEPTH:
            raise UnimplementedError("its plain values are too many, or too deep, to be listed")
        if id(value) in graph.tensors:
            return
        if id(value) not in leaves:
            leaves[id(value)] = _plain(value, graph)
        if (plain := entered.get(id(value), leaves[id(value)])) is not _NOT_PLAIN:
            values[unused(BARE_VALUE if name is None else name)] = plain
            return
        node = graph.nodes[id(value)]
        entered[id(value)] = f"the same as {name or 'the whole'}"
        for place, (given, child) in enumerate([*node.children, *_class_of(value)]):
            if (key := spelt(given, place)) != "_metadata" or not has_versions(value):
                step = key if name is None else f"{name}{divider}{key}"
                visit(child, step, node.divider, depth + 1)
        if not node.is_opaque:
            del entered[id(value)]

    visit(root, None, "/", 0)
    return values


def has_versions(value: Any) -> bool:
    """Tell whether ``_metadata`` is no key of this, but a ``state_dict``'s own attribute."""
    maker = getattr(value, "maker", None)
    return isinstance(maker, Global) and maker.name == "OrderedDict" and value.state is not None


def _class_of(value: Any) -> _Pairs:
    """Python's own containers count by their content alone."""
    if isinstance(maker := getattr(value, "maker", None), Global):
        return [] if maker.module in _CONTAINER_MODULES else [("__class__", maker)]
    return []


def _plain(value: Any, graph: Graph) -> Any:
    match value:
        case int() if value.bit_length() > 1024:  # Python refuses to print one in decimal.
            return f"an integer of {value.bit_length()} bits, with the hash {hash(value)}"
        case Record(maker=Global(_, "set" | "frozenset"), arguments=(list(items),)):
            items = _plain(items, graph)  # Their order changes from run to run.
            return items if items is _NOT_PLAIN else sorted(items, key=reprlib.repr)
        case Record() | Global():
            return _NOT_PLAIN if (plain := graph.literal(value)) is value else plain
        case list() | tuple() if any(map(_is_container, value)):
            return _NOT_PLAIN
        case list() | tuple():
            return [_plain(each, graph) for each in value]
    return value


class Graph:
    """The tensors and the containers, by their ``id``.

    Unless ``with_values``, it keeps only the containers from which a tensor can be reached.
    Unless ``with_attributes``, a module holds only what its ``state_dict`` would.
    """

    def __init__(
        self, root: Any, *, with_values: bool = False, with_attributes: bool = False
    ) -> None:
        self._with_attributes, self.has_modules = with_attributes, False
        self.tensors: dict[int, Tensor] = {}
        self.references = 0
        self._encoded = cache(lambda text: text.encode("latin-1", "replace"))  # Often shared.
        nodes: dict[int, _Node] = {}
        parents: dict[int, list[int]] = defaultdict(list)
        pending = [root]
        while pending:
            value = pending.pop()
            if not _is_container(value) or id(value) in nodes or id(value) in self.tensors:
                continue
            if isinstance(value, Record) and (tensor := tensor_of(value) or array_of(value)):
                self.tensors[id(value)] = tensor
                continue
            node = self._node(value)
            inner = [pair for pair in node.children if _is_container(pair[1])]
            nodes[id(value)] = node if with_values else node._replace(children=inner)
            for _, child in inner:
                parents[id(child)].append(id(value))
                pending.append(child)

        self.nodes = nodes
        if with_values:
            return
        fruitful, reached = set(self.tensors), list(self.tensors)
        while reached:
            reached += (fresh := set(parents[reached.pop()]) - fruitful)
            fruitful |= fresh
        self.nodes = {
            number: node._replace(children=[c for c in node.children if id(c[1]) in fruitful])
            for number, node in nodes.items()
            if number in fruitful
        }

    def literal(self, value: Any) -> Any:
        """Return the text, bytes or number that a name or call stands for, or else the same."""
        match value:
            case Global(module, name):
                return f"{module[:100]}.{name[:100]}"
            case Record() if (content := content_of(value)) is not None:
                return self._encoded(content) if isinstance(content, str) else content
            case Record() if (number := scalar_of(value)) is not None:
                return number
        return value

    def _node(self, value: Any) -> _Node:
        if not isinstance(value, Record):
            return _Node(self._counted(enumerate(value)))
        attributes = self._attributes(value.state)
        fields = {key: each for key, each in attributes if isinstance(key, str)}
        if all(isinstance(fields.get(part), Record) for part in _MODULE_PARTS):
            self.has_modules = True
            return _Node(self._counted(self._module(fields)), ".", is_opaque=self._with_attributes)
        items = self._counted(_items(value))
        is_optimizer = {"state", "param_groups"} <= {
            key for key, _ in (*items, *attributes) if isinstance(key, str)
        }
        if items or value.elements:
            children = [*items, *enumerate(value.elements), *attributes]
        else:
            children = [*enumerate(_unwrapped(value)), *attributes]
        is_opaque = value.state is not None and not items
        return _Node(self._counted(children), "/", is_optimizer, is_opaque)

    def _module(self, fields: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
        unsaved = fields.get(_UNSAVED_BUFFERS, ())
        unsaved = _unwrapped(unsaved) if isinstance(unsaved, Record) else unsaved
        pairs = self._counted(enumerate(unsaved if _is_container(unsaved) else ()))
        skipped = {name for _, name in pairs if isinstance(name, str)}
        for part in _MODULE_PARTS:
            for key, child in _items(fields[part]):
                is_unsaved = part == "_buffers" and isinstance(key, str) and key in skipped
                if self._with_attributes or not is_unsaved:
                    yield key, child
        if self._with_attributes:
            others = fields | {_UNSAVED_BUFFERS: sorted(skipped)}
            yield from ((key, each) for key, each in others.items() if key not in _MODULE_PARTS)

    def _attributes(self, state: Any) -> list[tuple[Any, Any]]:
        """A state is a dict, a dict with one of slots, or whatever ``__getstate__`` gave."""
        match state:
            case Record(maker=None):
                return self._counted(state.pairs)
            case (Record(maker=None) | None as first, Record(maker=None) as slots):
                return self._counted([*(first.pairs if first else ()), *slots.pairs])
        return [] if state is None else [("state", state)]

    def _counted(self, pairs: _Pairs) -> list[tuple[Any, Any]]:
        """Many objects may share one long state or list of arguments."""
        listed = list(pairs)
        self.references += len(listed)
        if self.references > _MOST_REFERENCES:
            raise Malformed(f"its pickle passes the limit of {_MOST_REFERENCES:,} references")
        return listed


def _is_container(value: object) -> bool:
    return type(value) in (Record, list, tuple)


def _items(record: Record) -> Iterator[tuple[Any, Any]]:
    """Python 2 gave an ``OrderedDict`` its items as a list of pairs."""
    match record.maker, record.arguments:
        case Global(_, "OrderedDict"), (list(pairs),):
            for place, pair in enumerate(pairs):
                is_pair = type(pair) in (list, tuple) and len(pair) == 2
                yield (pair[0], pair[1]) if is_pair else (place, pair)
        case _, (Record(maker=None) as given,):
            yield from given.pairs
    yield from record.pairs


def _unwrapped(record: Record) -> Any:
    """Return a call's arguments; for such as ``set([...])``, the elements of the only one."""
    is_wrapper = len(record.arguments) == 1 and type(record.arguments[0]) in (list, tuple)
    return record.arguments[0] if is_wrapper else record.arguments


def spelt(key: Any, place: int) -> str:
    """A key that is no text, number or short tuple of those gives way to its position."""
    if isinstance(key, str):
        return str(key)
    parts = key if type(key) is tuple and len(key) <= 8 else (key,)
    is_plain = all(
        (isinstance(part, str | bytes) and len(part) <= 256)
        or (isinstance(part, int) and part.bit_length() <= 256)
        or isinstance(part, float | None)
        for part in parts
    )
    return str(key if is_plain else place)
