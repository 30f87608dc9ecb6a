"""Recognises the files that people mistake for a checkpoint."""

from __future__ import annotations

import re
from collections.abc import Collection
from contextlib import suppress

from tensorvfs.checkpoint.formats import zips
from tensorvfs.checkpoint.formats.probe import Probe, location_of
from tensorvfs.checkpoint.model.faults import CutShort, Malformed, UnknownFormat
from tensorvfs.checkpoint.model.names import WEIGHTS_FILE, is_training_file
from tensorvfs.files import signatures

HEAD_SIZE = 4096
NPZ = "a numpy .npz archive"
ZIP = signatures.ZIP
_DISTRIBUTED = "part of a torch.distributed.checkpoint; open its folder"
_DEEPSPEED = (
    "a DeepSpeed ZeRO checkpoint, whose weights are spread over the ranks' optimizer states; "
    "python -m deepspeed.utils.zero_to_fp32 joins them"
)
_ORBAX = "part of an Orbax checkpoint; open its folder"
_NOT_READ = "not a format that tensorvfs reads"
_TORCH = "a PyTorch file"

_SIGNATURES = (
    (rb"\x89HDF\r\n\x1a\n", "an HDF5 file"),
    (rb"PK\x03\x04.{26}[^\0]{0,255}?/(data\.pkl|byteorder|version|\.format_version)", _TORCH),
    (rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0al\xfc\x9cF", _TORCH),
    (rb"\x80[\x02-\x05].{0,16}torch\.distributed\.checkpoint", _DISTRIBUTED),
    (rb'\x0c\xdb[\x20\x3a]|\s*\{\s*"(tree_metadata|item_handlers)"', _ORBAX),
    (rb"(\./)?(sys_info|storages|@PaxHeader)\0.{200,256}ustar", "in the tar layout of PyTorch 0.1"),
    (rb"PK\x03\x04.{26}[^\0]{1,1000}?\.npy", NPZ),
    (rb".{4}\0{4}\{\s*[\"}]", "a safetensors file"),
    (rb"\x93NUMPY", "a numpy .npy file"),
    (rb"GGUF[\x01-\x09]\0\0\0", "a GGUF file"),
    (rb".{4}TFL3", "a TensorFlow Lite model"),
    (rb"\x80[\x04\x05]\x95|\x80[\x02\x03][c}\]\(]", "a Python pickle, perhaps from PyTorch"),
    (rb'\s*\{.*"weight_map"', "the JSON index of shards in another format"),
    (rb"\s*[{\[]\s*[\"{\[]", "JSON text"),
    (rb"\s*(node|meta_graphs|meta_info_def) \{", "a TensorFlow graph in text form"),
)


def identify(name: str, head: bytes) -> str | None:
    """Say what a file is, from its name and first bytes, if it is a known kind."""
    if not head:
        return "empty"
    if name.endswith(".distcp"):
        return _DISTRIBUTED
    found = (text for signature, text in _SIGNATURES if re.match(signature, head, re.DOTALL))
    return next(found, None) or signatures.identify(head)


def identify_folder(names: Collection[str]) -> str | None:
    if "zero_to_fp32.py" in names or any("zero_pp_rank_" in name for name in names):
        return _DEEPSPEED
    return None


def not_read(kind: str) -> UnknownFormat:
    return UnknownFormat(f"{_NOT_READ}: the file is {kind}")


def refusal(probe: Probe) -> Exception:
    """Return what to raise for a file that no format knows, saying what it is instead."""
    if probe.head.startswith(zips.MAGIC):
        with suppress(Malformed):
            if fault := zip_of_weights(probe, [each.filename for each in zips.members(probe)]):
                return fault
    kind = identify(probe.name, probe.head)
    if not kind and probe.name.endswith((".pb", ".meta")):
        kind = "probably a TensorFlow graph, which holds no variables"
    message = _NOT_READ + (f": the file is {kind}" if kind else "")
    return UnknownFormat(message) if probe.head else CutShort(message)


def zip_of_weights(probe: Probe, members: Collection[str]) -> UnknownFormat | None:
    """Return a fault with the address of the weights in an archive, if it holds any."""
    files = [name for name in members if WEIGHTS_FILE.search(name) and "__MACOSX/" not in name]
    if not files:
        return None
    first = min(
        files, key=lambda name: (is_training_file(name), not name.endswith(".json"), len(name))
    )
    count = f"{len(files):,} weights files" if files[1:] else "a weights file"
    return not_read(f"a zip archive with {count}; open zip://{first}::{location_of(probe).uri}")
