"""Recognises the files that people mistake for a TensorFlow checkpoint."""

from __future__ import annotations

import re

HEAD_SIZE = 4096

_SIGNATURES = (
    (
        rb"version https://(git-lfs|hawser)\.",
        "a Git LFS pointer, not the file itself; run 'git lfs pull'",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--|error>)",
        "an HTML or XML page, probably an error page saved by a failed download",
    ),
    (rb"\x89HDF\r\n\x1a\n", "an HDF5 (.h5) file; open it with Keras or h5py"),
    (
        rb"PK\x03\x04.{26}(metadata\.json|config\.json|model\.weights\.h5)",
        "a Keras (.keras) archive; open it with Keras",
    ),
    (
        rb"PK\x03\x04.{26}[^\0]{0,255}?/(data\.pkl|byteorder|version|\.format_version)",
        "a PyTorch file; open it with torch.load",
    ),
    (rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0al\xfc\x9cF", "a PyTorch file; open it with torch.load"),
    (rb"PK\x03\x04.{26}[^\0]{1,1000}?\.npy", "a numpy .npz archive; 'tvfs ckpt convert' reads it"),
    (rb"PK\x03\x04", "a zip archive; unpack it first"),
    (rb".{4}\0{4}\{\s*[\"}]", "a safetensors file; 'tvfs ckpt convert' reads it"),
    (rb"\x93NUMPY", "a numpy .npy file"),
    (rb"\x1f\x8b\x08", "a gzip file; unpack it first"),
    (rb".{257}ustar", "a tar archive; unpack it first"),
    (rb"GGUF[\x01-\x09]\0\0\0", "a GGUF file"),
    (rb".{4}TFL3", "a TensorFlow Lite model"),
    (rb"\x80[\x04\x05]\x95|\x80[\x02\x03][c}\]\(]", "a Python pickle, perhaps from PyTorch"),
)
_SUFFIXES = {
    ".keras": "a Keras (.keras) archive; open it with Keras",
    **dict.fromkeys((".pt", ".pth"), "a PyTorch file; open it with torch.load"),
}


def identify(name: str, head: bytes) -> str | None:
    """Say what a file is, from its name and first bytes, if it is a known kind."""
    if not head:
        return "empty"
    if head.startswith(b"PK"):
        for suffix, description in _SUFFIXES.items():
            if name.endswith(suffix):
                return description
    found = (text for signature, text in _SIGNATURES if re.match(signature, head, re.DOTALL))
    return next(found, None)
