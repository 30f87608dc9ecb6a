"""Tells from its first bytes that a file is a stand-in for the one that was meant, or a wrapper."""

from __future__ import annotations

import re

ZIP = "a zip archive; unpack it, or reach into it with zip://PATH::ARCHIVE"
_OR_CHAIN = "unpack it, or reach into an archive with tar://PATH::ARCHIVE"
_SNAPPY = "compressed with Snappy; decompress it first"
_LARGEST_SNAPPY_BLOCK = 64 << 20

_SIGNATURES = (
    (
        rb"version https://(git-lfs|hawser)\.",
        "a Git LFS pointer, not the file itself; run 'git lfs pull'",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--|error>)",
        "an HTML or XML page, probably an error page saved by a failed download",
    ),
    (rb"PK\x03\x04", ZIP),
    (rb"\x1f\x8b\x08", f"a gzip file; {_OR_CHAIN}"),
    (rb".{257}ustar", f"a tar archive; {_OR_CHAIN}"),
    (rb"\x28\xb5\x2f\xfd", "compressed with Zstandard; decompress it first"),
    (rb"BZh[1-9]1AY&SY", "compressed with bzip2; decompress it first"),
    (rb"\xfd7zXZ\0", "compressed with xz; decompress it first"),
    (rb"\x04\x22\x4d\x18", "compressed with LZ4; decompress it first"),
    (rb"\xff\x06\0\0sNaPpY|\x82SNAPPY\0", _SNAPPY),
    (rb"PAR1\x15", "a Parquet file"),
    (rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f", "an ArrayRecord or Riegeli file"),
)


def identify(head: bytes) -> str | None:
    """Return what a file is, in words that follow "the file is", if it is a known kind."""
    found = (text for signature, text in _SIGNATURES if re.match(signature, head, re.DOTALL))
    # Hadoop's Snappy codec and TensorFlow's have no signature, but start with the sizes of a block.
    return next(found, _SNAPPY if _is_snappy_block(head[4:]) or _is_snappy_block(head) else None)


def _is_snappy_block(head: bytes) -> bool:
    """Check for a compressed size, a varint of a plain size that fits it, and then a literal."""
    if not (found := re.match(rb"(....)([\x80-\xff]{0,3}[\x01-\x7f])(.)", head, re.DOTALL)):
        return False
    stored = int.from_bytes(found[1])
    plain = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(found[2]))
    fits = plain // 22 < stored <= 32 + plain + plain // 6
    return fits and 16 <= plain <= _LARGEST_SNAPPY_BLOCK and not found[3][0] & 3
