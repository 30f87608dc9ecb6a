"""What a pickle's calls of numpy's rebuilders stand for, in every protocol and version."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

from tensorvfs.checkpoint.formats.torch.pickles import Global, OldString, Record
from tensorvfs.checkpoint.formats.torch.tensors import counts
from tensorvfs.checkpoint.model.boxes import Shape
from tensorvfs.checkpoint.model.chunks import Chunk, Codec, Spec
from tensorvfs.checkpoint.model.dtypes import DType, dtype_named
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.filesystem_api.files import Bytes

if TYPE_CHECKING:
    from tensorvfs.checkpoint.model.arrays import Array

_Content: TypeAlias = bytes | bytearray | str
_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}


class PickledArray(Codec):
    """An array of numbers whose bytes lie in the pickle, and so were read with the index."""

    def __init__(self, spec: Spec, content: _Content, axes: Shape, is_big_endian: bool) -> None:
        self.spec, self.expansion = spec, len(content) + 1
        self._content, self._is_big_endian = content, is_big_endian
        self._axes = axes
        """The axes in the order in which they are stored."""

    def decode(self, chunk: Chunk, stored: Iterator[Bytes]) -> Iterator[Array]:
        yield self.values()

    def values(self) -> Array:
        """Return a new flat array, in C order."""
        import numpy as np

        from tensorvfs.checkpoint.model.arrays import swap_bytes

        (dtype, shape), content = self.spec, self._content
        try:
            content = content.encode("latin-1") if isinstance(content, str) else content
            array = np.frombuffer(content, dtype.dtype).reshape([shape[n] for n in self._axes])
        except ValueError as error:
            raise Malformed(f"is not a sound numpy array: {error}") from error
        array = array.transpose(list(map(self._axes.index, range(array.ndim)))).flatten()
        if self._is_big_endian:
            swap_bytes(array)
        return array


def array_of(record: Record) -> PickledArray | None:
    """Return the array that a call would make, if it would make one of numbers."""
    match _numpy_name(record.maker), record.arguments, record.state:
        case "_reconstruct", _, (*_, shape, dtype, is_fortran, content):
            return _array(content, dtype, shape, "F" if is_fortran else "C")
        case "_frombuffer", (content, dtype, shape, "C" | "F" as order, *_), _:
            return _array(content, dtype, shape, order)
        case "_frombuffer", (content, dtype, shape, "K", order), _:
            stored, order = counts(shape), counts(order)
            if sorted(order) == list(range(len(stored))):
                axes = tuple(map(order.index, range(len(order))))
                return _array(content, dtype, [stored[n] for n in order], axes)
    return None


def scalar_of(record: Record) -> Any:
    """Return the Python number for a call that would make a numpy scalar, or else None."""
    match _numpy_name(record.maker), record.arguments:
        case "scalar", (dtype, content) if array := _array(content, dtype, (), "C"):
            return array.values().item()
    return None


def content_of(value: Any) -> _Content | None:
    """Return pickled bytes. Old protocols spell them as Latin-1 text, which is left as it is."""
    match value:
        case OldString():
            return value.stored
        case bytes() | bytearray() | str():
            return value
        case Record(maker=Global("_codecs", "encode"), arguments=(str(text), "latin1")):
            return text
        case Record(maker=Global("__builtin__" | "builtins", "bytes"), arguments=()):
            return b""
    return None


def _array(content: Any, dtype: Any, shape: Any, order: str | Shape) -> PickledArray | None:
    if not isinstance(dtype, Record) or (element := _number_type(dtype)) is None:
        return None
    spec, content = Spec(element, counts(shape)), content_of(content)
    if content is None or len(content) != element.size * math.prod(spec.shape):
        raise Malformed("a numpy array's bytes do not fit its shape")
    if isinstance(order, str):
        order = tuple(range(len(spec.shape)))[:: -1 if order == "F" else 1]
    is_big_endian = isinstance(dtype.state, tuple) and dtype.state[1:2] == (">",)
    return PickledArray(spec, content, order, is_big_endian)


def _number_type(record: Record) -> DType | None:
    match _numpy_name(record.maker), record.arguments[:1]:
        case "dtype", ("b1",):
            name = "bool"
        case "dtype", (str(code),) if re.fullmatch(r"[fiuc]\d\d?", code):
            name = f"{_KINDS[code[0]]}{8 * int(code[1:])}"
        case "dtype", (Global("ml_dtypes", name),):
            pass
        case _:
            return None
    return dtype if (dtype := dtype_named(name[:100])).size else None


def _numpy_name(maker: object) -> str:
    if isinstance(maker, Global) and maker.module[:6] in ("numpy", "numpy."):
        return maker.name
    return ""
