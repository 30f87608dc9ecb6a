"""The field of a safetensors file's metadata that holds the checksums of its tensors.

Its value is the block size, a colon, and in base64 each tensor's CRCs, in the order of the file.

Programs load a model, change it, and save it under the metadata that it came with. The CRCs alone
cannot tell that from damage. So we spell the start of the header as no JSON encoder does, with a
tab before a colon. A header that anyone else has written lacks it, and its checksums are stale.
"""

from __future__ import annotations

import base64
from collections.abc import Mapping

from tensorvfs.checkpoint.model.block_checksums import BLOCK_SIZE, BlockChecksums, stored_length
from tensorvfs.checkpoint.model.chunks import Chunk

FIELD = "tensorvfs_block_crc32c"
_PLAIN_START = b'{"__metadata__":{"%s":' % FIELD.encode()
_SEALED_START = _PLAIN_START[:-1] + b"\t:"


def encode(stored: bytes) -> str:
    return f"{BLOCK_SIZE}:{base64.b64encode(stored).decode()}"


def seal(header: bytes) -> bytes:
    """Mark a compact header that starts with the field as ours."""
    assert header.startswith(_PLAIN_START)
    return _SEALED_START + header.removeprefix(_PLAIN_START)


def attach(chunks: Mapping[str, Chunk], value: str, header: bytes) -> dict[str, Chunk] | None:
    """Give the chunks, which are in the file's order, with their checksums; None if stale."""
    if not header.startswith(_SEALED_START):
        return None
    digits, _, encoded = value.partition(":")
    block_size, stored = int(digits), base64.b64decode(encoded, validate=True)
    if block_size < 1:
        raise ValueError(f"its checksums are of blocks of {block_size} bytes")
    if len(stored) != sum(stored_length(chunk.size, block_size) for chunk in chunks.values()):
        raise ValueError("its checksums do not fit its tensors")
    checked, stop = {}, 0
    for name, chunk in chunks.items():
        own = stored[stop : (stop := stop + stored_length(chunk.size, block_size))]
        if chunk.size > block_size:
            blocks = BlockChecksums(chunk.offset, chunk.size, block_size, own)
            checked[name] = chunk._replace(crc=blocks.crc, checksums=blocks)
        else:
            checked[name] = chunk._replace(crc=int.from_bytes(own, "little"))
    return checked
