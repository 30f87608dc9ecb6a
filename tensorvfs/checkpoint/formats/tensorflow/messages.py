"""The protobuf messages of both checkpoint versions, and the keys of names and slices.

Shapes stay bytes inside their entries: a model has few distinct ones, so each is parsed once.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from tensorvfs.checkpoint.model import dtypes
from tensorvfs.checkpoint.model.boxes import Box, Shape
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.errors import UnimplementedError
from tensorvfs.filesystem_api.files import Bytes

FORMAT_VERSION = 1
MAX_SHARDS = 99_999
MAX_RANK = 254  # TensorFlow's own limit.

Extents: TypeAlias = Sequence[tuple[int, int]]
"""A slice's start and length on each axis. (0, size) and (0, WHOLE) give different keys."""
WHOLE = -1


class Messages(dict[str, Any]):
    """Message classes by name. They are built late, since other formats need no protobuf."""

    def __init__(self, package: str, schema: Mapping[str, str]) -> None:
        self._package, self._schema = package, schema

    def __missing__(self, name: str) -> Any:
        from google.protobuf.message import DecodeError

        from tensorvfs.base.protos import message_classes

        self._error = DecodeError
        self.update(classes := message_classes(self._package, self._schema))
        return classes[name]

    def parse(self, name: str, data: Bytes) -> Any:
        message_class = self[name]
        try:
            return message_class.FromString(bytes(data))
        except self._error as error:
            raise Malformed(f"a {name} message cannot be parsed") from error


MESSAGES = Messages(
    "tensorvfs.checkpoint",
    {
        "Dim": "int64 size = 1",
        "Shape": "repeated Dim dim = 2; bool unknown_rank = 3",
        "Extent": "int64 start = 1; int64 length = 2",
        "Slice": "repeated Extent extent = 1",
        "Version": "int32 producer = 1; int32 min_consumer = 2; packed int32 bad_consumers = 3",
        # Fields from 1000 up are our own, as are the messages in them.
        "Header": """int32 num_shards = 1; int32 endianness = 2; Version version = 3;
            bytes remarks = 1000; repeated bytes shard_versions = 1001""",
        "Remarks": "repeated Metric metric = 1; fixed32 seal = 2",
        "Metric": "bytes name = 1; double value = 2",
        "Entry": """int32 dtype = 1; bytes shape = 2; int32 shard_id = 3; int64 offset = 4;
            int64 size = 5; fixed32 crc32c = 6; repeated Slice slices = 7;
            uint32 block_size = 1000; bytes block_crcs = 1001; uint32 finiteness = 1002;
            bytes digest = 1003""",
        "Entries": "repeated Entry entry = 1",
        "V1Tensor": "bytes name = 1; bytes shape = 2; int32 type = 3; repeated Slice slice = 4",
        "V1Meta": "repeated V1Tensor tensor = 1; Version versions = 2",
        "V1Value": "V1Meta meta = 1",
    },
)
parse = MESSAGES.parse


def parse_header(keys: Sequence[bytes], values: Sequence[bytes]) -> Any:
    """Return the header among the entries of a V2 index."""
    if not keys or keys[0]:
        raise Malformed("it has no header")
    if values[0].startswith(b"\n"):
        raise Malformed("it is a V1 checkpoint under the name of a V2 index; rename it")
    header = parse("Header", values[0])
    if not 0 < header.num_shards <= MAX_SHARDS:
        raise Malformed(f"it claims {header.num_shards} shards; the limit is {MAX_SHARDS:,}")
    if header.endianness not in (0, 1):
        raise Malformed(f"it has the unknown byte order {header.endianness}")
    return header


@lru_cache(maxsize=4096)
def parse_spec(dtype: int, encoded_shape: bytes) -> Spec:
    message = parse("Shape", encoded_shape)
    shape = tuple(dim.size for dim in message.dim)
    if message.unknown_rank or len(shape) > MAX_RANK or min(shape, default=0) < 0:
        raise Malformed(f"{list(shape[:8])} is not the shape of a stored tensor")
    if math.prod(filter(None, shape)) >> 58:
        raise Malformed(f"the shape {list(shape[:8])} has too many elements to address")
    return Spec(dtypes.from_number(dtype), shape)


@lru_cache(maxsize=4096)
def encode_shape(shape: Shape) -> bytes:
    dims = [{"size": size} if size else {} for size in shape]
    return bytes(MESSAGES["Shape"](dim=dims).SerializeToString())


def check_version(version: Any) -> None:
    """Refuse what TensorFlow refuses: a writer that said readers of our version will misread."""
    if version.producer < 0:
        raise Malformed(f"its producer version is {version.producer}")
    if version.min_consumer > FORMAT_VERSION or FORMAT_VERSION in version.bad_consumers:
        raise UnimplementedError(
            f"the checkpoint needs a reader newer than format version {FORMAT_VERSION}"
        )


def decode_name(name: bytes) -> str:
    """Names are bytes to TensorFlow. Those that are not UTF-8 survive the round trip."""
    return name.decode(errors="surrogateescape")


def encode_name(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def read_extents(message: Any) -> Extents:
    return [
        (each.start, each.length if each.HasField("length") else WHOLE) for each in message.extent
    ]


def extents_message(extents: Extents) -> dict[str, Any]:
    return {
        "extent": [
            {"start": start or None, "length": None if length == WHOLE else length}
            for start, length in extents
        ]
    }


def box_of(extents: Extents, shape: Shape) -> Box:
    if len(extents) != len(shape):
        raise Malformed(f"a slice has {len(extents)} axes, and the tensor {len(shape)}")
    axes = zip(extents, shape, strict=True)
    lengths = tuple(size if length == WHOLE else length for (_, length), size in axes)
    return Box(tuple(start for start, _ in extents), lengths)


def extents_of(box: Box, shape: Shape) -> Extents:
    axes = zip(box.start, box.shape, shape, strict=True)
    return [(start, WHOLE if length == size else length) for start, length, size in axes]


def slice_key(name: bytes, extents: Extents) -> bytes:
    """Return the key of a slice. Keys sort by name and then by position, ahead of plain names."""
    escaped = b"\0\xff".join(run.replace(b"\xff", b"\xff\0") for run in name.split(b"\0"))
    rank = len(extents).to_bytes((len(extents).bit_length() + 7) // 8, "big")
    numbers = b"".join(_ordered(number) for extent in extents for number in extent)
    return b"\0" + escaped + b"\0\1" + bytes([len(rank)]) + rank + numbers


@lru_cache(maxsize=1 << 16)
def _ordered(number: int) -> bytes:
    """Encode a signed number so that bytes sort as numbers do."""
    width = (~number if number < 0 else number).bit_length() // 7 + 1
    top_bits = ((1 << width) - 1) << 7 * width
    return (number % (1 << 8 * width) ^ top_bits).to_bytes(width, "big")
