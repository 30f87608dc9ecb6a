"""The codecs that several formats share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import chain

from tensorvfs.base.buffers import allocate
from tensorvfs.checkpoint.model.arrays import Array, object_array
from tensorvfs.checkpoint.model.chunks import Chunk, Codec
from tensorvfs.checkpoint.model.dtypes import bits_of
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.filesystem_api.files import Bytes

ZSTD_RATIO = 1 << 15
"""The most that zstd can expand: four bytes stand for a block of 128 KiB."""


def unzstd(content: Bytes, limit: int) -> memoryview:
    """Decompress into memory of its own, which is touched only as far as it is filled."""
    import cramjam

    room = allocate(min(limit, ZSTD_RATIO * len(content)))
    try:
        return room[: cramjam.zstd.decompress_into(content, room)]
    except cramjam.DecompressionError as error:
        message = f"has zstd data that is damaged, or longer than {limit:,} bytes ({error})"
        raise Malformed(message) from error


def joined(stored: Iterator[Bytes]) -> Bytes:
    """Return all of a chunk's bytes, for a codec that cannot work piece by piece."""
    pieces = list(stored)
    return pieces[0] if len(pieces) == 1 else b"".join(pieces)


class Held(Codec):
    """Values that were read with the index: the bytes of numbers, or a list of strings."""

    def __init__(self, values: bytes | list[bytes]) -> None:
        self._values, self.expansion = values, len(values) + 1

    def decode(self, chunk: Chunk, stored: Iterator[Bytes]) -> Iterator[Array]:
        import numpy as np

        if isinstance(self._values, list):
            yield object_array(self._values)
        else:
            yield np.frombuffer(bytearray(self._values), chunk.spec.dtype.dtype)


class Packed(Codec):
    """Elements of fewer than 8 bits, packed from the lowest bit up. An array gives each a byte."""

    expansion = 4

    def decode(self, chunk: Chunk, stored: Iterator[Bytes]) -> Iterator[Array]:
        import numpy as np

        dtype, left = chunk.spec.dtype, math.prod(chunk.shape)
        if chunk.size != -(-left * bits_of(dtype) // 8):
            raise Malformed(f"has {chunk.size} bytes for {left} {dtype} elements")
        # The last elements may fill only a part of a word.
        pieces = (np.frombuffer(piece, np.uint8) for piece in chain(stored, [bytes(2)]))
        for array in _regrouped(pieces, 8, bits_of(dtype)):
            yield (array := array[:left].view(dtype.dtype))
            left -= len(array)


def pack(arrays: Iterable[Array], bits: int) -> Iterator[Array]:
    """Yield the bytes of flat arrays that together fill whole bytes."""
    return _regrouped((array.view("u1") for array in arrays), bits, 8)


def _regrouped(arrays: Iterable[Array], before: int, after: int) -> Iterator[Array]:
    """Cut a stream of values of ``before`` bits into values of ``after`` bits."""
    import numpy as np

    word = math.lcm(before, after)
    left = np.empty(0, np.uint8)
    for array in arrays:
        array = np.concatenate([left, array]) if len(left) else array
        whole = len(array) - len(array) % (word // before)
        rows, left = array[:whole].reshape(-1, word // before), array[whole:].copy()
        words = np.zeros(len(rows), np.min_scalar_type(2**word - 1))
        for place, column in enumerate(rows.T):
            words |= (column & (2**before - 1)).astype(words.dtype, copy=False) << place * before
        result = np.empty((len(rows), word // after), np.uint8)
        for place, column in enumerate(result.T):
            column[:] = (words >> place * after) & (2**after - 1)
        yield result.reshape(-1)
