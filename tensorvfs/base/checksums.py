"""The checksums that stores keep of whole files: computing them, and combining those of ranges.

A digest is lower-case hex, as ``md5sum`` prints it.
"""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable
from functools import cache
from typing import Any

from tensorvfs.base import crc32c

DIGEST_SIZES = {"crc32c": 4, "crc32": 4, "crc64nvme": 8, "sha256": 32, "sha1": 20, "md5": 16}
"""The known algorithms, cheapest first, with the bytes in a digest."""

CRCS = frozenset({"crc32c", "crc32", "crc64nvme"})
"""Those whose ranges can be computed apart, on any threads, and then combined."""


def cheapest(algorithms: Iterable[str]) -> str | None:
    """Return the algorithm that costs least to check, or None if none is known."""
    offered = set(algorithms)
    return next((each for each in DIGEST_SIZES if each in offered), None)


class Checksum:
    """A checksum of bytes that come in order. It frees the GIL while it reads them."""

    def __init__(self, algorithm: str) -> None:
        self.algorithm = algorithm
        self._crc = 0
        self._hash = None if algorithm in CRCS else hashlib.new(algorithm, usedforsecurity=False)

    def update(self, data: bytes | bytearray | memoryview) -> None:
        if self._hash:
            self._hash.update(data)
        elif len(data):
            self._crc = _crc(self.algorithm).of(data, self._crc)

    def hexdigest(self) -> str:
        return self._hash.hexdigest() if self._hash else _hex(self.algorithm, self._crc)


def compute(algorithm: str, data: bytes | bytearray | memoryview) -> str:
    """Return the digest of one buffer of flat bytes."""
    checksum = Checksum(algorithm)
    checksum.update(data)
    return checksum.hexdigest()


def combine(algorithm: str, ranges: Iterable[tuple[str, int]]) -> str:
    """Return the CRC of a whole from the digest and length of each of its ranges, in order."""
    whole, join = 0, _crc(algorithm).combine
    for digest, length in ranges:
        whole = join(whole, int(digest, 16), length) if length else whole
    return _hex(algorithm, whole)


def to_base64(digest: str) -> str:
    """Return a digest as the stores spell it."""
    return base64.b64encode(bytes.fromhex(digest)).decode()


def from_base64(**spelt: str | None) -> dict[str, str]:
    """Return the digests among a store's texts, by algorithm. Any other text is left out."""
    digests = {}
    for algorithm, text in spelt.items():
        try:
            digest = base64.b64decode(text or "", validate=True)
        except ValueError:  # Such as "AAAAAA==-3", which is a checksum of the parts' checksums.
            continue
        if len(digest) == DIGEST_SIZES[algorithm]:
            digests[algorithm] = digest.hex()
    return digests


class _Crc64:
    """Amazon's default, which fastcrc lacks."""

    def __init__(self) -> None:
        import anycrc

        model = anycrc.Model("CRC64-NVME")
        self.of, self.combine = model.calc, model.combine


@cache
def _crc(algorithm: str) -> Any:
    return _Crc64() if algorithm == "crc64nvme" else crc32c.CRCS[algorithm]


def _hex(algorithm: str, crc: int) -> str:
    return crc.to_bytes(DIGEST_SIZES[algorithm]).hex()
