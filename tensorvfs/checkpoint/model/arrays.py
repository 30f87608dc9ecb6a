"""numpy arrays as stored bytes, and streams of flat arrays. numpy loads only once one is made."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from tensorvfs.base.buffers import allocate
from tensorvfs.checkpoint.model.boxes import Shape
from tensorvfs.checkpoint.model.dtypes import STRING, DType

if TYPE_CHECKING:
    from numpy.typing import NDArray

Array: TypeAlias = "NDArray[Any]"


def new_array(dtype: DType, shape: Shape) -> Array:
    import numpy as np

    if not dtype.size:
        return np.empty(shape, object)
    return np.ndarray(shape, dtype.dtype, allocate(dtype.size * math.prod(shape)))


def byte_view(array: Array) -> memoryview:
    """View a C-contiguous array as flat bytes, also where its type has no buffer format."""
    return array.reshape(-1).view("u1").data


def swap_bytes(array: Array) -> None:
    """Reverse each element's bytes in place; in a complex number, each component's."""
    width = array.itemsize // (2 if array.dtype.kind == "c" else 1)
    array.reshape(-1).view(f"u{width}").byteswap(inplace=True)


def object_array(elements: Sequence[bytes]) -> Array:
    array = new_array(STRING, (len(elements),))
    array[:] = elements
    return array


class Cursor:
    """Hands out elements in order, whatever the sizes of the arrays that they come in."""

    def __init__(self, arrays: Iterable[Array]) -> None:
        self._arrays = iter(arrays)
        self._left: Array | None = None

    def pieces(self, count: int) -> Iterator[Array]:
        """Yield the next elements as they lie, with no copy."""
        while count:
            array = next(self._arrays) if self._left is None else self._left
            self._left = array[count:] if count < len(array) else None
            piece = array[:count]
            count -= len(piece)
            del array  # So that it is freed before the next is read.
            yield piece
            del piece

    def take(self, count: int) -> Array:
        """Return the next elements, at least one, as one array."""
        import numpy as np

        pieces = list(self.pieces(count))
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def in_step(streams: Iterable[Iterable[Array]], total: int, step: int) -> Iterator[list[Array]]:
    """Yield the same ``step`` elements of each stream at a time."""
    cursors = [Cursor(stream) for stream in streams]
    for done in range(0, total, step):
        yield [cursor.take(min(step, total - done)) for cursor in cursors]
