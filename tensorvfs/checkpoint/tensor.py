"""A tensor of an open checkpoint, read only when its values are asked for."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from tensorvfs.checkpoint.engine.handle import SourceHandle
from tensorvfs.checkpoint.formats.tensorflow import payloads
from tensorvfs.checkpoint.model.arrays import Array, in_step
from tensorvfs.checkpoint.model.boxes import Shape
from tensorvfs.checkpoint.model.dtypes import DType

_DLPACK_CPU = (1, 0)
_ROW_BATCH_BYTES = 8 << 20


class Tensor:
    """A lazy tensor: ``t.numpy()`` reads it whole, and ``t[100:200]`` just those rows."""

    def __init__(self, handle: SourceHandle, name: str) -> None:
        self._handle = handle
        spec = handle.source.index.specs[name]
        self.name = name
        self.dtype: DType = spec.dtype
        self.shape: Shape = spec.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of the array; for strings and variants, the bytes stored."""
        return self._handle.nbytes(self.name)

    @property
    def quantization(self) -> str | None:
        """How a quantized tensor is stored, such as ``Q4_K``, or None. It is read as float32."""
        return self._handle.source.index.quantization(self.name)

    def numpy(self) -> Array:
        """Read the whole tensor into a new, writable array, verifying its checksum.

        The elements of a string tensor are ``bytes``, and those of a variant its messages.
        """
        return self._handle.read(self.name)

    def raw_bytes(self) -> bytes:
        """Return the checked bytes as a little-endian V2 checkpoint stores them, for any type."""
        array = self.numpy()
        return array.tobytes() if self.dtype.size else payloads.encode(self.dtype, array)[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = self.numpy()
        return array if dtype is None else array.astype(dtype, copy=False)

    def __getitem__(self, index: Any) -> Any:
        """Index as numpy does, reading little more than the elements that are selected.

        Every checksum whose bytes are all read is verified.
        """
        from tensorvfs.checkpoint.engine.slicing import read_index

        return read_index(self._handle.source, self.name, index)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self.name!r} is a scalar, which has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        """Yield the rows, in bounded memory. Any damage raises an error before the last row."""
        from tensorvfs.checkpoint.engine.assembling import flat_arrays

        rows, nbytes = len(self), self.size * self.dtype.size
        if nbytes <= _ROW_BATCH_BYTES:
            yield from self.numpy()
            return
        step = max(1, _ROW_BATCH_BYTES * rows // nbytes) * (self.size // rows)
        window = max(step * self.dtype.size, _ROW_BATCH_BYTES // 2)
        for (batch,) in in_step(
            [flat_arrays(self._handle.source, self.name, window)], self.size, step
        ):
            yield from batch.reshape(-1, *self.shape[1:])

    def __reversed__(self) -> Iterator[Any]:
        """Verify first, since single rows have no checksum."""
        for _ in self:
            pass
        for row in reversed(range(len(self))):
            yield self[row]

    def __bool__(self) -> bool:
        return True  # Not its length: ``if tensor := checkpoint.get(name)`` must work for scalars.

    def __dlpack__(self, **options: Any) -> Any:
        from tensorvfs.checkpoint.engine.dlpack import export

        return export(self.numpy(), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r} {self.dtype.name} {list(self.shape)}>"
