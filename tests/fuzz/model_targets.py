"""The files to fuzz for Orbax, Flax, GGUF and ONNX, each made with a function that edits bytes."""

import struct
from functools import cache, partial

import cramjam

from tensorvfs.base.crc32c import crc32c
from tensorvfs.checkpoint.formats.wire import varint
from tests.weights.samples import FIXTURES

FOLDER_ITSELF = {"": None}
MANIFEST = "manifest.ocdbt"


@cache
def folder(layout):
    top = FIXTURES / "jax" / layout
    files = (file for file in sorted(top.rglob("*")) if file.is_file())
    return {file.relative_to(top).as_posix(): file.read_bytes() for file in files}


def in_folder(layout, name, edit):
    return FOLDER_ITSELF | folder(layout) | {name: edit(folder(layout)[name])}


def reframed(stored, edit):
    """Return a manifest or node without compression, and with a CRC that suits the edit."""
    body = edit(bytes(cramjam.zstd.decompress(stored[14:-4])))
    start = stored[:4] + struct.pack("<Q", len(body) + 18) + b"\0\0" + body
    return start + struct.pack("<I", crc32c(start))


def in_node(layout, edit):
    files = folder(layout)
    name = next(name for name in files if name.startswith("d/"))
    node = reframed(files[name], edit)
    sizes = (b"\0" + varint(len(each)) for each in (files[name], node))
    manifest = reframed(files[MANIFEST], lambda body: body.replace(*sizes, 1))
    return FOLDER_ITSELF | files | {name: node, MANIFEST: manifest}


def single(name, edit):
    return {name.rpartition("/")[2]: edit((FIXTURES / name).read_bytes())}


TARGETS = {
    "orbax tree": partial(in_folder, "ocdbt-2", "_METADATA"),
    "orbax step": partial(in_folder, "ocdbt-2", "_CHECKPOINT_METADATA"),
    "orbax strings": partial(in_folder, "ocdbt-2", "_strings.json"),
    "ocdbt manifest": lambda edit: in_folder("ocdbt-2", MANIFEST, partial(reframed, edit=edit)),
    "ocdbt node": partial(in_node, "ocdbt-3"),
    "zarr 2": partial(in_folder, "files-2", "params.kernel/.zarray"),
    "zarr 3": partial(in_folder, "files-3", "params.kernel/zarr.json"),
    "zarr shard": partial(in_folder, "files-3", "opt_state.0.mu/c/0"),
    "flax": partial(single, "jax/state.msgpack"),
    "gguf": partial(single, "exported/model.gguf"),
    "onnx": partial(single, "exported/model.onnx"),
}
