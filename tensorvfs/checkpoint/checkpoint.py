"""``load_checkpoint`` and the mapping that it gives."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

from tensorvfs.base.secrets import hide_secrets
from tensorvfs.checkpoint.engine.fetch_ahead import budget_of
from tensorvfs.checkpoint.engine.handle import SourceHandle, open_source
from tensorvfs.checkpoint.finding import find_checkpoint
from tensorvfs.checkpoint.formats.registry import V1
from tensorvfs.checkpoint.formats.tensorflow.messages import decode_name, encode_name
from tensorvfs.checkpoint.formats.tensorflow.v1 import FIELDS
from tensorvfs.checkpoint.model import dtypes
from tensorvfs.checkpoint.model.arrays import Array
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.model.names import OBJECT_GRAPH_KEY, find_key
from tensorvfs.checkpoint.tensor import Tensor
from tensorvfs.errors import DataLossError, InvalidArgumentError, NotFoundError
from tensorvfs.filesystem_api.paths import PathLike

if TYPE_CHECKING:
    from tensorvfs.checkpoint.formats.tensorflow.object_graph import ObjectGraph


_opened: set[tuple[int, ...] | None] = set()
"""The fingerprints of the checkpoints that this process has opened."""


class _UnknownTensorError(NotFoundError, KeyError):
    """Caught both as TensorFlow's error and as a mapping's."""


def load_checkpoint(
    ckpt_dir_or_file: PathLike, *, fetch_ahead: int | str | None = None
) -> Checkpoint:
    """Open a checkpoint of any format, reading only its index.

    The path may be a checkpoint's file, a model's folder, the index of its shards, or a training
    folder, which stands for its latest checkpoint. For TensorFlow it may also be a prefix, a state
    file or a SavedModel. The content decides the format, not the name.

    If you read tensors one after another, the next ones are prefetched, using up to ``fetch_ahead``
    bytes. The default is ``TENSORVFS_FETCH_AHEAD``, or else 256 MiB. Pass 0 to turn prefetching
    off.
    """
    budget = budget_of(fetch_ahead)
    return Checkpoint(SourceHandle.of(open_source(find_checkpoint(ckpt_dir_or_file)), budget))


def was_opened(prefix: PathLike) -> bool:
    """Tell whether this process has opened the V2 checkpoint that is there now, or a copy of it."""
    with suppress(DataLossError, NotFoundError):
        source = open_source(find_checkpoint(prefix))
        with closing(source.files):
            return source.fingerprint() in _opened
    return False


class Checkpoint(Mapping[str, Tensor]):
    """A read-only mapping from names to lazy tensors. It is thread-safe, and can be pickled.

    You can look up a TensorFlow 2 tensor by its key or by its variable's name, but iteration and
    ``in`` know only the keys. The mapping leaves out the object graph, whereas the methods with
    TensorFlow's names, such as ``get_tensor``, see every entry.
    """

    def __init__(self, handle: SourceHandle) -> None:
        self._handle = handle
        if handle.is_open:
            _opened.add(handle.source.fingerprint())

    @property
    def uri(self) -> str:
        """The prefix or file that was opened; for V1 shards, their pattern."""
        return self._handle.uri

    @property
    def format(self) -> str:
        """The name of the format, such as ``tensorflow``, ``safetensors``, ``torch`` or ``dcp``."""
        return self._handle.source.format.name

    @property
    def format_version(self) -> int:
        """1 or 2 for a TensorFlow checkpoint, and 1 for a format that has no versions."""
        return self._handle.source.index.version

    @property
    def metadata(self) -> Mapping[str, str]:
        """The free text stored with the tensors; empty if the format has no place for any."""
        return dict(self._handle.source.index.metadata)

    @property
    def num_shards(self) -> int:
        """The number of data files."""
        return len(self._handle.source.data_files)

    @cached_property
    def object_graph(self) -> ObjectGraph | None:
        """The variable names and optimizer slots that TensorFlow 2 recorded, if it did."""
        from tensorvfs.checkpoint.formats.tensorflow.object_graph import parse_graph

        if OBJECT_GRAPH_KEY not in self._specs:
            return None
        return parse_graph(self.get_tensor(OBJECT_GRAPH_KEY), self.uri)

    def read(self, names: Iterable[str] | None = None) -> dict[str, Array]:
        """Read tensors in parallel, verify their checksums, and return a dict of writable arrays.

        Without ``names``, it reads every tensor except TensorFlow's variants and object graph.
        """
        from tensorvfs.checkpoint.engine.assembling import read_tensors

        keys = self._chosen(names)
        arrays = read_tensors(self._handle.source, list(keys))
        return arrays if names is None else {keys[key]: array for key, array in arrays.items()}

    def stream(
        self, names: Iterable[str] | None = None, *, memory_budget: int = 256 << 20
    ) -> Iterator[tuple[str, Array]]:
        """Yield each tensor's name and array, reading ahead by at most ``memory_budget`` bytes.

        It covers the same tensors as ``read``. A tensor larger than the budget is read by itself.
        """
        from tensorvfs.checkpoint.engine.assembling import stream

        if memory_budget < 1:
            raise InvalidArgumentError(f"memory_budget must be positive, not {memory_budget}")
        keys = self._chosen(names)
        arrays = stream(self._handle.source, list(keys), memory_budget)
        return arrays if names is None else _under_names(arrays, keys)

    def close(self) -> None:
        """Close the files and free the prefetched tensors. A later read opens the files again."""
        self._handle.close()

    def get_tensor(self, tensor_str: str | bytes) -> Any:
        """Read one tensor. A scalar comes as a numpy scalar, and a scalar string as ``bytes``."""
        handle, name = self._handle, tensor_str
        source = handle.source
        if not isinstance(name, str) or name not in source.index.specs:
            name = self._key(_text(name))
        array = handle.ahead.read(source, name)
        return array if array.ndim else array[()]

    def has_tensor(self, tensor_str: str | bytes) -> bool:
        """Return whether there is an entry of this name."""
        return _text(tensor_str) in self._specs

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        """Return every entry's shape."""
        return {name: list(spec.shape) for name, spec in self._specs.items()}

    def get_variable_to_dtype_map(self) -> dict[str, dtypes.DType]:
        """Return every entry's type."""
        return {name: spec.dtype for name, spec in self._specs.items()}

    def debug_string(self) -> bytes:
        """Return a line for each entry, such as ``w (DT_FLOAT) [4,3]``."""
        lines, is_v1 = [], self._handle.source.format is V1
        for name, (dtype, shape) in self._specs.items():
            count = len(self._handle.source.chunks(name)) if is_v1 and dtype.name in FIELDS else 1
            slices = f", {count} slices" if count > 1 else ""
            lines.append(f"{name} ({dtypes.label(dtype)}) [{','.join(map(str, shape))}]{slices}\n")
        # JSON and pickles can spell half of a surrogate pair, which no bytes stand for.
        text = re.sub("[\ud800-\udc7f\udd00-\udfff]", "\ufffd", "".join(lines))
        return encode_name(text)

    @cached_property
    def _specs(self) -> Mapping[str, Spec]:
        return self._handle.source.index.listed()

    def _chosen(self, names: Iterable[str] | None) -> dict[str, str]:
        """Return the keys to read, each with the name that it was asked for by."""
        specs = self._specs
        if names is None:
            return {
                name: name
                for name, spec in specs.items()
                if spec.dtype is not dtypes.VARIANT and name != OBJECT_GRAPH_KEY
            }
        chosen: dict[str, str] = {}
        for name in [names] if isinstance(names, str) else names:
            if (first := chosen.setdefault(self._key(name), name)) != name:
                raise InvalidArgumentError(f"{first!r} and {name!r} are the same tensor")
        return chosen

    def _key(self, name: str) -> str:
        if (key := self._find(name)) is None:
            raise _unknown(self, name)
        return key

    def _find(self, name: object) -> str | None:
        if not isinstance(name, str):
            return None
        return find_key(name, self._specs, partial(variable_names, self))

    def __getitem__(self, name: str) -> Tensor:
        if (key := self._find(name)) is None or key == OBJECT_GRAPH_KEY:
            raise KeyError(name)
        return Tensor(self._handle, key)

    def __contains__(self, name: object) -> bool:
        return name in self._specs and name != OBJECT_GRAPH_KEY

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._specs if name != OBJECT_GRAPH_KEY)

    def __len__(self) -> int:
        return len(self._specs) - (OBJECT_GRAPH_KEY in self._specs)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self._handle,)

    def __repr__(self) -> str:
        return f"<Checkpoint {hide_secrets(self.uri)!r}: {format_label(self)}, {len(self)} tensors>"


def format_label(checkpoint: Checkpoint) -> str:
    return f"V{checkpoint.format_version}" if checkpoint.format == V1.name else checkpoint.format


def listed_metadata(checkpoint: Checkpoint) -> Mapping[str, str]:
    return checkpoint.metadata if checkpoint._handle.source.index.lists_metadata else {}


def entry(checkpoint: Checkpoint, name: str | bytes) -> Tensor:
    """Return any entry, the object graph included."""
    return Tensor(checkpoint._handle, checkpoint._key(_text(name)))


def entries(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return every entry, the object graph included."""
    return {name: Tensor(checkpoint._handle, name) for name in checkpoint._specs}


def variable_names(checkpoint: Checkpoint) -> Mapping[str, str]:
    """Return each variable's name by its key; none if the graph is lost, so that keys serve."""
    try:
        return checkpoint.object_graph.variable_names if checkpoint.object_graph else {}
    except (NotFoundError, DataLossError):
        return {}


def _under_names(
    arrays: Iterator[tuple[str, Array]], names: Mapping[str, str]
) -> Iterator[tuple[str, Array]]:
    for key, array in arrays:
        yield names[key], array
        del array  # The next one is read within the budget only if this one can go.


def _text(name: str | bytes) -> str:
    return decode_name(name) if isinstance(name, bytes) else name


def _unknown(checkpoint: Checkpoint, name: object) -> NotFoundError:
    import difflib
    from itertools import islice

    text, names = str(name), checkpoint._specs
    close = list(islice((each for each in names if text in each), 3))
    close = close or difflib.get_close_matches(text, islice(names, 2000))
    hint = f"; did you mean {' or '.join(map(repr, close))}?" if close else ""
    return _UnknownTensorError(
        f"no tensor is named {name!r}{hint}", operation="read", uri=checkpoint.uri
    )
