"""From a tree to its structure and its named arrays."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np

from tensorvfs.checkpoint.frameworks.holdings import Holding, Trust
from tensorvfs.checkpoint.model.arrays import Array
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.model.names import DESCRIPTIONS
from tensorvfs.checkpoint.training.nested.leaves import ARRAY_TYPES, is_dtensor, is_spread_jax_array
from tensorvfs.checkpoint.training.nested.structure import (
    PER_RANK,
    SEQUENCES,
    Container,
    PerRank,
    TreePath,
    class_name,
    key_node,
    name_of,
    plain_node,
    plain_value,
    take_apart,
)
from tensorvfs.checkpoint.writing.inputs import as_array, check_name, declared_type
from tensorvfs.errors import InvalidArgumentError

MAX_DEPTH = 100
_STEP_COUNTERS = ("step", "global_step", "train_step", "iteration", "_step_count")


def spans_ranks(tree: Any) -> bool:
    """Tell whether a tree or a template holds something that one process cannot have whole."""
    pending, seen = [tree], {}
    while pending:
        value = pending.pop()
        if isinstance(value, PerRank) or is_dtensor(value) or is_spread_jax_array(value):
            return True
        if id(value) not in seen and (container := take_apart(value)):
            seen[id(value)] = value  # It may contain itself.
            pending += container.values
    return False


class Flattener:
    """Takes apart the tree of one rank among so many."""

    def __init__(self, tree: Any, rank: int = 0, size: int = 1) -> None:
        self.holdings: dict[str, Holding] = {}
        self.outline: dict[str, str] = {}
        """What has to be alike in the tree of every rank, by path."""
        self.steps: dict[str, Any] = {}
        """The step counters, by path."""
        self.per_rank: list[tuple[dict[str, Any], TreePath, Any]] = []
        """The node of each ``PerRank``, whose values are still to be filled in."""
        self._rank, self._size, self._is_own = rank, size, False
        self._grids: dict[int, Array] = {}
        self._stored: dict[Hashable, tuple[str, list[int], Any]] = {}
        """By what makes two leaves one: its name, its axes' order, and a leaf that keeps it so."""
        self._ancestors: list[int] = []
        self.root = self._node(tree, ())
        # These come last, so that all other arrays get the same names on every rank.
        self._stored, self._is_own = {}, True
        self.own = [self._node(value, (*path, rank)) for _, path, value in self.per_rank]
        """This rank's node for each of ``per_rank``."""

    def _node(self, value: Any, path: TreePath) -> Any:
        """Describe a value in JSON's types, and note the arrays in it."""
        if container := take_apart(value):
            return self._container(value, container, path)
        if self._size > 1 and path and not self._is_own and _is_step_counter(path[-1], value):
            self.steps[name_of(path)] = value if type(value) is int else value.item()
        try:
            return self._leaf(value, path)
        except (TypeError, ValueError, RuntimeError, InvalidArgumentError) as error:
            raise _refusal(path, error.__cause__ or error) from error

    def _note(self, path: TreePath, what: str, spec: Spec | None = None) -> None:
        if self._size > 1 and not self._is_own:
            self.outline[name_of(path)] = (
                f"{what} {spec.dtype} {list(spec.shape)}" if spec else what
            )

    def _container(self, value: Any, container: Container, path: TreePath) -> Any:
        if id(value) in self._ancestors:
            raise _refusal(path, "it contains itself")
        if len(path) >= MAX_DEPTH:
            raise _refusal(path, f"it is nested more than {MAX_DEPTH} deep, the limit")
        self._ancestors.append(id(value))
        node: dict[str, Any] = {"type": container.kind}
        if container.kind not in SEQUENCES:
            node["keys"] = [_key(key, path) for key in container.keys]
        keys = list(map(plain_value, node["keys"])) if "keys" in node else container.keys
        children = zip(keys, container.values, strict=True)
        node["values"] = [self._node(child, (*path, key)) for key, child in children]
        # Lists of plain values, such as a history of losses, may differ in length between ranks.
        for key, child in zip(keys, node["values"], strict=True) if "keys" in node else ():
            if self._size > 1 and not _is_noted(child):
                self._note((*path, key), "a plain value or container")
        if container.kind in ("namedtuple", "dataclass"):
            node["class"] = class_name(type(value))
        if container.kind == "OrderedDict" and hasattr(value, "_metadata"):
            # PyTorch's modules read the versions of their layouts from there.
            node["metadata"] = self._node(value._metadata, (*path, "_metadata"))
        self._ancestors.pop()
        return node

    def _leaf(self, value: Any, path: TreePath) -> Any:
        torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
        if isinstance(value, np.ndarray | np.generic):
            return self._numpy(value, path)
        if is_dtensor(value):
            return self._dtensor(torch, value, path)
        if torch and isinstance(value, torch.Tensor):
            return self._torch(torch, value, path)
        if jax and isinstance(value, jax.Array):
            return self._jax(jax, value, path)
        if isinstance(value, bytes | bytearray):
            kind = "bytes" if isinstance(value, bytes) else "bytearray"
            array = np.frombuffer(value, np.uint8)
            return {"type": kind, "tensor": self._add(self._plain(array, is_text=True), path)}
        if isinstance(value, PerRank):
            if self._is_own:
                raise TypeError("it is a PerRank inside of another")
            self._note(path, "a PerRank")
            self.per_rank.append(({"type": PER_RANK, "values": []}, path, value.value))
            return self.per_rank[-1][0]
        return plain_node(value)

    def _numpy(self, value: Any, path: TreePath) -> Any:
        is_bytes = value.dtype == object and all(isinstance(each, bytes) for each in value.flat)
        if (value.dtype.kind in "OT" and not is_bytes) or value.dtype.names:
            raise TypeError(f"it is an array of the type {value.dtype}")
        node = {"type": "numpy" if isinstance(value, np.ndarray) else "numpy.scalar"}
        if value.dtype.kind in "SU":
            node["strings"] = "str" if value.dtype.kind == "U" else "bytes"
        holding = self._plain(np.asarray(value) if isinstance(value, np.generic) else value)
        self._note(path, "an array of", holding.spec)
        if isinstance(value, np.generic):
            return node | {"tensor": self._add(holding, path)}
        memory = value.__array_interface__["data"][0], value.dtype
        return node | self._tied(holding, memory, value.strides, path)

    def _torch(self, torch: Any, value: Any, path: TreePath) -> Any:
        if hasattr(value, "local_shards"):
            raise TypeError("it is a ShardedTensor; make the state dict with DTensors instead")
        node, holding = _torch_node(torch, value), self._plain(value)
        self._note(path, "an array of", holding.spec)
        return node | self._tied(holding, _memory_of(value), value.stride(), path)

    def _dtensor(self, torch: Any, value: Any, path: TreePath) -> Any:
        from tensorvfs.checkpoint.frameworks import torch_tensors

        spec = Spec(declared_type(value), tuple(value.shape))
        node, holding = (
            _torch_node(torch, value),
            torch_tensors.holding_of(value, spec, self._grids),
        )
        self._note_spread(path, holding, is_whole=value.device_mesh.size() == 1)
        if self._is_own:
            return self._torch(torch, torch_tensors.local_of(value), path) | node
        # Ranks have to agree on what is tied, and one with no piece cannot tell.
        if holding.trust is not Trust.SOLE or not (holding.parts and value.numel()):
            return node | {"tensor": self._add(holding, path)}
        local = holding.parts[0].values
        identity = _memory_of(local), local.stride(), holding.spec, value.placements
        return node | {"tensor": self._once((*identity, id(value.device_mesh)), holding, path)}

    def _jax(self, jax: Any, value: Any, path: TreePath) -> Any:
        if isinstance(value, jax.core.Tracer):
            raise TypeError("it is being traced; save outside of jit")
        if value.is_deleted():
            raise TypeError("it has been deleted, perhaps by a jit that it was donated to")
        node: dict[str, Any] = {"type": "jax"}
        data = value
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            node = {"type": "jax.key", "impl": str(jax.random.key_impl(value))}
            data = jax.random.key_data(value)
        elif value.weak_type:
            node["weak"] = True
        is_alone = self._is_own or self._size == 1
        if data.is_fully_addressable or (is_alone and data.is_fully_replicated):
            holding = self._plain(data)
            self._note(path, "an array of", holding.spec)
        else:
            from tensorvfs.checkpoint.frameworks.jax_arrays import holding_of

            spec = Spec(declared_type(data), data.shape)
            holding = holding_of(data, spec)
            self._note_spread(path, holding, is_whole=False)
        return node | {"tensor": self._once(id(value), holding, path, keep=value)}

    def _note_spread(self, path: TreePath, holding: Holding, *, is_whole: bool) -> None:
        if self._is_own and not is_whole:
            raise TypeError("it is spread over several ranks, and so cannot be in a PerRank")
        if self._size == 1 and not is_whole:
            raise TypeError("it is spread over several ranks, so all have to save it together")
        self._note(path, "a distributed array of", holding.spec)

    def _plain(self, value: Any, *, is_text: bool = False) -> Holding:
        """Describe an array that this process has whole. It stays on its device for now."""
        is_numpy = isinstance(value, np.ndarray)
        dtype = as_array("", value)[0] if is_numpy else declared_type(value)
        spec = Spec(dtype, tuple(value.shape))
        if self._is_own or is_text or self._size == 1 or not dtype.size:
            return Holding.whole(spec, value, (self._rank if self._is_own else 0,))
        return Holding.whole(spec, value, range(self._size), Trust.FIRST)

    def _once(self, identity: Hashable, holding: Holding, path: TreePath, keep: Any = None) -> str:
        if identity not in self._stored:
            self._stored[identity] = self._add(holding, path), [], keep
        return self._stored[identity][0]

    def _tied(
        self, holding: Holding, memory: Hashable, strides: Any, path: TreePath
    ) -> dict[str, Any]:
        """Store an array unless one on the same memory is stored, be it transposed."""
        if 0 in holding.spec.shape:
            return {"tensor": self._add(holding, path)}
        axes = list(zip(strides, holding.spec.shape, strict=True))
        order = sorted(range(len(axes)), key=axes.__getitem__)
        identity = memory, *sorted(axes)
        if identity not in self._stored:
            self._stored[identity] = self._add(holding, path), order, None
        name, stored_order, _ = self._stored[identity]
        if order == stored_order:
            return {"tensor": name}
        return {"tensor": name, "axes": [stored_order[order.index(n)] for n in range(len(order))]}

    def _add(self, holding: Holding, path: TreePath) -> str:
        name = readable = name_of(path) or "value"
        tries = 1
        while name in self.holdings or name in DESCRIPTIONS:
            name = f"{readable}~{(tries := tries + 1)}"
        check_name(name)
        if tries > 1:  # Which array gets which name depends on the order of the keys.
            self._note((name,), f"the array at {path!r}")
        self.holdings[name] = holding
        return name


def _is_step_counter(key: Any, value: Any) -> bool:
    is_at_hand = getattr(value, "shape", None) == () and not getattr(value, "is_cuda", False)
    is_number = type(value) is int or (is_at_hand and not is_dtensor(value))
    return is_number and key in _STEP_COUNTERS


def _is_noted(node: Any) -> bool:
    kind = node["type"] if isinstance(node, dict) else None
    return kind in ARRAY_TYPES or kind == PER_RANK


def _torch_node(torch: Any, value: Any) -> dict[str, Any]:
    if value.layout != torch.strided or value.is_meta or value.is_quantized or value.is_nested:
        raise TypeError("it is a sparse, quantized, nested or meta tensor, not a dense one")
    node = {"type": "torch.Parameter" if isinstance(value, torch.nn.Parameter) else "torch"}
    return node | ({"requires_grad": True} if value.requires_grad else {})


def _memory_of(tensor: Any) -> Hashable:
    with suppress(RuntimeError):
        if tensor.untyped_storage().data_ptr():
            return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return id(tensor)  # XLA's tensors, and subclasses that wrap others, all have the address 0.


def _key(key: Any, path: TreePath) -> Any:
    try:
        return key_node(key)
    except TypeError as error:
        raise _refusal(path, f"its key {key!r} is no plain value: {error}") from error


def _refusal(path: TreePath, reason: object) -> InvalidArgumentError:
    where = repr(name_of(path)) if path else "the state"
    return InvalidArgumentError(f"{where} cannot be saved: {reason}", operation="save_state")
