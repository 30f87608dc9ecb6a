"""What a ``.metadata`` says. It is a pickle, of which nothing is run."""

from __future__ import annotations

import io
import pickle
import pickletools
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from tensorvfs.checkpoint.formats.torch import pickles
from tensorvfs.checkpoint.formats.torch.pickles import Global, Record
from tensorvfs.checkpoint.formats.torch.tensors import counts
from tensorvfs.checkpoint.model import dtypes
from tensorvfs.checkpoint.model.boxes import Box, Shape
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.files.ranges.open_files import stays_inside

MAX_OPCODES = 25_000_000  # A chunk takes about 70.
MAX_DEPTH = 100
_LONGEST_NAME = 4096
_MOST_FIELDS = 64


class Item(NamedTuple):
    """Where one chunk, or one value that is no tensor, was written."""

    file: str
    offset: int
    size: int
    transforms: tuple[str, ...] = ()


class Metadata(NamedTuple):
    specs: dict[str, Spec]
    chunks: dict[str, dict[Box, Item]]
    values: dict[str, Item]
    paths: dict[str, tuple[str | int, ...]]
    """The way to each tensor and value in the nested state, in the order of saving."""

    def files(self) -> list[str]:
        chunks = (item for each in self.chunks.values() for item in each.values())
        return sorted({item.file for item in (*chunks, *self.values.values())})


def parse_metadata(content: bytes) -> Metadata:
    try:
        return _metadata(_fields(pickles.parse(io.BytesIO(content), max_opcodes=MAX_OPCODES)))
    except (KeyError, TypeError, AttributeError) as error:
        raise Malformed(f"not sound torch.distributed.checkpoint metadata: {error!r}") from error


def with_file_names(content: bytes, names: Mapping[str, str]) -> bytes:
    """Return the same pickle with other names for its data files.

    It is left without frames, which hold lengths and are optional.
    """
    parts: list[bytes] = []
    for (opcode, text, start), (_, _, stop) in pairwise(pickletools.genops(content)):
        if "UNICODE" in opcode.name and isinstance(text, str) and text in names:
            name = names[text].encode()
            parts += (pickle.BINUNICODE, len(name).to_bytes(4, "little"), name)
        elif opcode.name != "FRAME":
            parts.append(content[start:stop])
    return b"".join([*parts, pickle.STOP])


def _metadata(root: dict[str, Any]) -> Metadata:
    items = {_key(index): _item(info) for index, info in root["storage_data"].pairs}
    # Other planners keep other things there.
    planned = getattr(root.get("planner_data"), "pairs", ())
    paths = {name: path for name, path in planned if isinstance(name, str)}
    metadata = Metadata({}, {}, {}, {})
    for name, entry in root["state_dict_metadata"].pairs:
        if _name(name) in metadata.paths:
            raise Malformed(f"it lists {name!r} twice")
        metadata.paths[name] = _path(paths.get(name)) or (name,)
        if "chunks" not in (fields := _fields(entry)):
            metadata.values[name] = _take(items, name, None)
            continue
        metadata.specs[name] = Spec(_dtype(fields["properties"]), counts(fields["size"]))
        boxes = (
            Box(counts(c["offsets"]), counts(c["sizes"])) for c in map(_fields, fields["chunks"])
        )
        # An empty chunk may start where another does, and then shares its key.
        filled = dict.fromkeys(box for box in boxes if box.size)
        metadata.chunks[name] = {box: _take(items, name, box.start) for box in filled}
    return metadata


def _fields(record: Record) -> dict[str, Any]:
    pairs = record.state.pairs[:_MOST_FIELDS] if record.state is not None else ()
    return {key: value for key, value in pairs if isinstance(key, str)}


def _name(value: Any) -> str:
    if not isinstance(value, str) or len(value) > _LONGEST_NAME:
        raise Malformed(f"it has a name that is no text of up to {_LONGEST_NAME} characters")
    return value


def _key(index: Record) -> tuple[str, Shape | None]:
    fields = _fields(index)
    return _name(fields["fqn"]), None if fields.get("offset") is None else counts(fields["offset"])


def _item(info: Record) -> Item:
    fields = _fields(info)
    file = _name(fields["relative_path"])
    if "/" in file or not stays_inside(file):
        raise Malformed(f"its data file {file!r} is not the name of a file beside it")
    offset, size = counts((fields["offset"], fields["length"]))
    transforms = (fields.get("transform_descriptors") or ())[:_MOST_FIELDS]
    return Item(file, offset, size, tuple(map(_name, transforms)))


def _take(items: dict[tuple[str, Shape | None], Item], name: str, start: Shape | None) -> Item:
    if (name, start) not in items:
        chunk = "" if start is None else f"the chunk at {list(start)} of "
        raise Malformed(f"it does not say where {chunk}{name!r} is stored")
    return items.pop((name, start))


def _path(path: Any) -> tuple[str | int, ...] | None:
    is_path = type(path) is tuple and 0 < len(path) <= MAX_DEPTH and isinstance(path[0], str)
    is_plain = is_path and all(isinstance(k, str) or (type(k) is int and k >= 0) for k in path)
    return path if is_plain else None


def _dtype(properties: Record) -> dtypes.DType:
    """Before PyTorch 2.2 the properties were another class's, with the same state."""
    state = properties.state
    match state if isinstance(state, tuple) else (_fields(properties)["dtype"],):
        case (Global("torch", name), *_):
            dtype = dtypes.dtype_named(name[:100])
            return dtype if dtype.size and not name.startswith("q") else dtypes.foreign(name[:100])
    raise Malformed("a tensor has no type")
