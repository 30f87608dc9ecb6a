"""Edits sound files, makes their checksums right again, and reads them in every way."""

import io
import struct
import zipfile
from contextlib import contextmanager, suppress
from functools import cache, partial

import numpy as np

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.base.crc32c import crc32c, mask
from tensorvfs.checkpoint import tools
from tensorvfs.checkpoint.formats.tensorflow import table
from tensorvfs.checkpoint.formats.tensorflow.messages import MESSAGES
from tests.checkpoint import crafting
from tests.checkpoint.samples import FIXTURES, TENSORS
from tests.fuzz import model_targets
from tests.support.stores import read, write
from tests.weights.samples import FIXTURES as WEIGHTS

FOLDER = "memory://fuzz"
SHARD = "model.data-00000-of-00001"
OURS = (
    errors.DataLossError,
    errors.InvalidArgumentError,
    errors.NotFoundError,
    errors.UnimplementedError,
)


def edited(content, edits):
    """Each three bytes of the edits are a place and its new value."""
    content = bytearray(content)
    for place, value in struct.iter_unpack("<HB", edits[: len(edits) // 3 * 3]):
        content[place % len(content)] = value
    return content


@cache
def sample(name):
    return (FIXTURES / name).read_bytes()


def with_sound_blocks(original, edits):
    content = edited(original, edits)
    _, handles = table.read_directory(lambda at, size: original[at : at + size], len(original))
    index, _ = table._handle(original[-48:], table._handle(original[-48:], 0)[1])
    for block in [*handles, index]:
        crc = mask(crc32c(content[block.offset : block.stop - 4]))
        content[block.stop - 4 : block.stop] = crc.to_bytes(4, "little")
    return content


def entries_of(name):
    return list(zip(*table.read_table(sample(name)), strict=True))


def v2_index(edits, **layout):
    index = crafting.encode_table(entries_of("v2/model.index"), **layout)
    return {"model.index": with_sound_blocks(index, edits), SHARD: sample(f"v2/{SHARD}")}


def v2_payloads(edits):
    """Strings and variants are parsed before their checksums can be known."""
    data, entries = edited(sample(f"object/{SHARD}"), edits), dict(entries_of("object/model.index"))
    for key in list(entries)[1:]:
        entry = MESSAGES["Entry"].FromString(entries[key])
        stored = data[entry.offset : entry.offset + entry.size]
        if key == b"_CHECKPOINTABLE_OBJECT_GRAPH":
            stored = struct.pack("<I", entry.size - 6) + stored[2:]
        if entry.dtype != 21:
            entry.crc32c = mask(crc32c(stored))
        entries[key] = entry.SerializeToString()
    return {"model.index": crafting.encode_table(list(entries.items())), SHARD: data}


@cache
def other_format(suffix):
    if suffix == "npz":
        np.savez(buffer := io.BytesIO(), **{n: a for n, a in TENSORS.items() if n != "words"})
        return buffer.getvalue()
    if suffix == "deflated":
        words, grid = np.array(["é", "word"]), np.asfortranarray(TENSORS["grid"], ">f4")
        np.savez_compressed(buffer := io.BytesIO(), words=words, grid=grid, bias=TENSORS["bias"])
        return buffer.getvalue()
    target = f"{FOLDER}-seed/seed.{suffix}"
    tools.convert(FIXTURES / "v2", target, skip_unsupported=True, overwrite=True)
    return read(target)


@cache
def weights(name):
    return (WEIGHTS / name).read_bytes()


def torch_pickle(name, edits):
    """The archive is made anew, so that the edited pickle passes its CRC."""
    with (
        zipfile.ZipFile(io.BytesIO(weights(name))) as old,
        zipfile.ZipFile(buffer := io.BytesIO(), "w") as new,
    ):
        for member in old.namelist():
            content = old.read(member)
            new.writestr(member, edited(content, edits) if member.endswith(".pkl") else content)
    return {"m.pt": buffer.getvalue()}


def shard_listing(edits):
    name, shards = "model.safetensors.index.json", sorted(WEIGHTS.glob("hub/*.safetensors"))
    return {name: edited(weights(f"hub/{name}"), edits)} | {s.name: weights(s) for s in shards}


STATE = b'model_checkpoint_path: "a\\303\\251/model"\nall_model_checkpoint_timestamps: 1.5\n'
TARGETS = {
    "v1": lambda edits: {"model": with_sound_blocks(sample("v1/model"), edits)},
    "v2 index": v2_index,
    "v2 snappy": lambda edits: v2_index(edits, per_block=4, snappy=True),
    "v2 payloads": v2_payloads,
    "state": lambda edits: {"checkpoint": edited(STATE, edits), **v2_index(b"")},
    "safetensors": lambda edits: {"m.safetensors": edited(other_format("safetensors"), edits)},
    "npz": lambda edits: {"m.npz": edited(other_format("npz"), edits)},
    "torch zip": lambda edits: {"m.pt": edited(weights("training.pt"), edits)},
    "torch pickle": lambda edits: torch_pickle("training.pt", edits),
    "torch module": lambda edits: torch_pickle("module.pt", edits),
    "torch legacy": lambda edits: {"m.pt": edited(weights("legacy.pt"), edits)},
    "shard listing": shard_listing,
    "npz deflated": lambda edits: {"m.npz": edited(other_format("deflated"), edits)},
}
TARGETS |= {
    name: lambda edits, make=make: make(partial(edited, edits=edits))
    for name, make in model_targets.TARGETS.items()
}


@contextmanager
def stored(files):
    """Put files in a folder, and yield the URI of the first. The empty name is the folder's."""
    for name, content in files.items():
        if name:
            write(f"{FOLDER}/{name}", content)
    try:
        yield f"{FOLDER}/{next(iter(files))}"
    finally:
        filesystem, folder = tv.resolve(FOLDER)
        filesystem.delete_recursively(folder)


def run(target, edits):
    """Return "read" or "refused". Any error that is not one of ours passes through."""
    with stored(TARGETS[target](edits)) as path, suppress(*OURS):
        tools.verify(path)
        with tv.load_checkpoint(path) as checkpoint:
            checkpoint.debug_string()
            for tensor in checkpoint.values():
                assert tensor.numpy().shape == tensor.shape
                if tensor.ndim:
                    tensor[1::2]
        tools.tree(path)
        tools.stats(path)
        tools.edit(path, f"{FOLDER}/out/model", strip_optimizer=True)
        assert tools.verify(f"{FOLDER}/out/model").ok
        return "read"
    return "refused"
