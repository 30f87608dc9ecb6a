"""Builds what TensorFlow can read but will not write, and what nothing should write."""

import struct
from pathlib import Path

import cramjam

from tensorvfs.base.crc32c import crc32c, mask
from tensorvfs.checkpoint.formats.tensorflow import table
from tensorvfs.checkpoint.formats.tensorflow.messages import MESSAGES
from tensorvfs.checkpoint.formats.wire import varint


def encode_table(entries, per_block=1000, snappy=False):
    content = bytearray()

    def add_block(pairs):
        block, restarts = b"", []
        for key, value in pairs:
            restarts.append(len(block))
            block += b"\0" + varint(len(key)) + varint(len(value)) + key + value
        restarts = restarts or [0]
        block += struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))
        stored = bytes(cramjam.snappy.compress_raw(block)) + b"\1" if snappy else block + b"\0"
        handle = varint(len(content)) + varint(len(stored) - 1)
        content.extend(stored + struct.pack("<I", mask(crc32c(stored))))
        return handle

    blocks = [entries[start : start + per_block] for start in range(0, len(entries), per_block)]
    index = [(block[-1][0], add_block(block)) for block in blocks]
    handles = add_block([]) + add_block(index)
    return bytes(content + handles.ljust(40, b"\0") + table.MAGIC)


def rewrite_table(path, change=lambda entries: None, **layout):
    """Let ``change`` edit a table as a dict, and store it with sound checksums."""
    entries = dict(zip(*table.read_table(Path(path).read_bytes()), strict=True))
    change(entries)
    Path(path).write_bytes(encode_table(sorted(entries.items()), **layout))


def edit_entry(prefix, key, change):
    """Let ``change`` edit the message of one entry of a V2 index."""

    def edit(entries):
        message = MESSAGES["Entry" if key else "Header"].FromString(entries[key])
        change(message)
        entries[key] = message.SerializeToString()

    rewrite_table(f"{prefix}.index", edit)


def setting(**fields):
    def change(message):
        for name, value in fields.items():
            setattr(message, name, value)

    return change


def flip(path, offset, bits=1):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ bits]))
