"""The protobuf messages of both checkpoint versions, and what they share.

Shapes stay bytes inside their entries: a model has few distinct ones, so each is parsed once.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

from google.protobuf.message import DecodeError

from tensorvfs.base.protos import message_classes
from tensorvfs.checkpoint.model import dtypes
from tensorvfs.checkpoint.model.boxes import Shape
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.errors import UnimplementedError
from tensorvfs.filesystem_api.files import Bytes

FORMAT_VERSION = 1
MAX_RANK = 254  # TensorFlow's own limit.

MESSAGES = message_classes(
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


def parse(message: str, data: Bytes) -> Any:
    """Parse one of ``MESSAGES``."""
    try:
        return MESSAGES[message].FromString(bytes(data))
    except DecodeError as error:
        raise Malformed(f"a {message} message cannot be parsed") from error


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
