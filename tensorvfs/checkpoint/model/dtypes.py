"""Element types: TensorFlow's, and a few that it lacks. Naming one needs no numpy."""

from __future__ import annotations

import re
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tensorvfs.errors import UnimplementedError

if TYPE_CHECKING:
    import numpy as np


class DType:
    """An element type, with the commonly used attributes of ``tf.DType``.

    It compares equal to its name, its numpy type and TensorFlow's ``DType``. It hashes like its
    name, so use the name to look it up in a dict or set.
    """

    def __init__(self, number: int, name: str, size: int, label: str | None = None) -> None:
        self.as_datatype_enum = number
        self.name = name
        self.size = size
        """Bytes per element; 0 where that varies or is unknown."""
        self._label = f"DT_{label or name.upper()}"
        self.is_floating = "float" in name
        self.is_complex = name.startswith("complex")
        self.is_integer = name.startswith(("int", "uint"))
        self.is_quantized = name.startswith("q")
        self.is_bool = name == "bool"

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of its arrays. Strings and variants are objects, quantized types integers."""
        import numpy as np

        if self.name in ("string", "variant"):
            return np.dtype(object)
        if not self.size:
            raise UnimplementedError(f"tensors of type {self.name} have no values to read")
        name = self.name.removeprefix("q")
        if name in _NUMPY_NAMES:
            return np.dtype(name)
        import ml_dtypes

        if not hasattr(ml_dtypes, name):
            raise UnimplementedError(f"{name} needs a newer ml_dtypes than {ml_dtypes.__version__}")
        scalar_type: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar_type)

    @property
    def as_numpy_dtype(self) -> Any:
        """The numpy scalar type."""
        return self.dtype.type

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DType) and hasattr(other, "as_datatype_enum"):
            return bool(self.as_datatype_enum == other.as_datatype_enum)
        name = other if isinstance(other, str) else getattr(other, "name", None)
        return self.name == (name or getattr(other, "__name__", None))

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        number = self.as_datatype_enum
        return (dtype_named, (self.name,)) if number < 0 else (from_number, (number,))

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<dtype: {self.name!r}>"


_NUMPY_NAMES = {
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
}
_ALL = (
    DType(1, "float32", 4, "FLOAT"),
    DType(2, "float64", 8, "DOUBLE"),
    DType(3, "int32", 4),
    DType(4, "uint8", 1),
    DType(5, "int16", 2),
    DType(6, "int8", 1),
    DType(7, "string", 0),
    DType(8, "complex64", 8),
    DType(9, "int64", 8),
    DType(10, "bool", 1),
    DType(11, "qint8", 1),
    DType(12, "quint8", 1),
    DType(13, "qint32", 4),
    DType(14, "bfloat16", 2),
    DType(15, "qint16", 2),
    DType(16, "quint16", 2),
    DType(17, "uint16", 2),
    DType(18, "complex128", 16),
    DType(19, "float16", 2, "HALF"),
    DType(20, "resource", 0),
    DType(21, "variant", 0),
    DType(22, "uint32", 4),
    DType(23, "uint64", 8),
    DType(24, "float8_e5m2", 1),
    DType(25, "float8_e4m3fn", 1),
    DType(26, "float8_e4m3fnuz", 1),
    DType(27, "float8_e4m3b11fnuz", 1),
    DType(28, "float8_e5m2fnuz", 1),
    DType(29, "int4", 1),
    DType(30, "uint4", 1),
    DType(31, "int2", 1),
    DType(32, "uint2", 1),
    DType(33, "float4_e2m1fn", 1),
)
_BY_NUMBER = {each.as_datatype_enum: each for each in _ALL}
BY_NAME = {each.name: each for each in _ALL}
"""Those that TensorFlow has."""
_KNOWN = BY_NAME | {
    name: DType(-1, name, 1) for name in ("float8_e8m0fnu", "float6_e2m3fn", "float6_e3m2fn")
}
STRING, VARIANT = BY_NAME["string"], BY_NAME["variant"]
_NARROW = {
    **dict.fromkeys(("int2", "uint2"), 2),
    **dict.fromkeys(("int4", "uint4", "float4_e2m1fn"), 4),
    **dict.fromkeys(("float6_e2m3fn", "float6_e3m2fn"), 6),
}
_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}


def from_number(number: int) -> DType:
    """Return the type for a ``DataType`` number. One newer than this release can be listed."""
    return _BY_NUMBER.get(number) or DType(number, f"unknown{number}", 0)


def foreign(name: str) -> DType:
    """Stand for a type or form of another format that we lack. It can only be listed."""
    name = str(name)
    return DType(-1, f"foreign {name}" if name in _KNOWN else name, 0)


def dtype_named(name: str) -> DType:
    """Return the type with this numpy name, or the type ``string``.

    Any other name gives a type whose tensors can be listed but not read.
    """
    return _KNOWN.get(str(name)) or foreign(name)


def name_of_code(code: str) -> str | None:
    """Return the name for numpy's code of a number, such as ``f4``, or None for any other."""
    if number := re.fullmatch(r"([fiuc])(\d\d?)", code):
        return f"{_KINDS[number[1]]}{8 * int(number[2])}"
    return "bool" if code == "b1" else None


def bits_of(dtype: DType) -> int:
    """Return the bits of an element. An array gives a whole byte to one that has fewer."""
    return _NARROW.get(dtype.name, 8 * dtype.size)


def is_readable(dtype: DType) -> bool:
    return bool(dtype.size) or dtype in (STRING, VARIANT)


def is_tensorflows(dtype: DType) -> bool:
    return dtype.as_datatype_enum >= 0


def hides_numbers(dtype: DType) -> bool:
    """Return whether a tensor of this type may hold numbers, though they cannot be read."""
    return not is_readable(dtype) and dtype.name != "resource"


def label(dtype: DType) -> str:
    """Return the name of the ``DataType`` constant, such as ``DT_FLOAT``."""
    return dtype._label
