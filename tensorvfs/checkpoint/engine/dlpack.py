"""DLPack for arrays, those of ml_dtypes included, which numpy refuses to export."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorvfs.base.buffers import ALIGNMENT, SMALLEST_ALIGNED, allocate

_TYPE_CODES = {
    "bfloat16": 4,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
"""``DLDataTypeCode`` of ``dlpack.h``."""

# Where the code lies: after a tensor's data pointer, device and ndim. A versioned capsule has its
# version, context, deleter and flags in front of the tensor.
_POINTER = ctypes.sizeof(ctypes.c_void_p)
_CODE_OFFSETS = {b"dltensor": _POINTER + 12, b"dltensor_versioned": 3 * _POINTER + 28}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def export(array: NDArray[Any], **options: Any) -> Any:
    """Return a capsule that shares the array's memory. ``BufferError`` if DLPack lacks the type."""
    if array.ctypes.data % ALIGNMENT and array.dtype != object:
        # TensorFlow aborts the process when it computes on memory that is not aligned.
        aligned = np.ndarray(
            array.shape, array.dtype, allocate(max(array.nbytes, SMALLEST_ALIGNED))
        )
        aligned[...] = array
        array = aligned
    code = _TYPE_CODES.get(array.dtype.name)
    if code is None:
        if not array.dtype.type.__module__.startswith("numpy") or array.dtype == object:
            kind = "strings or variants" if array.dtype == object else array.dtype.name
            raise BufferError(f"DLPack cannot carry {kind}")
        return array.__dlpack__(**options)
    # numpy manages the capsule's life, for integers of the same width, and we relabel them.
    capsule = array.view(f"u{array.itemsize}").__dlpack__(**options)
    name = _capsule_name(capsule)
    ctypes.c_uint8.from_address(_capsule_address(capsule, name) + _CODE_OFFSETS[name]).value = code
    return capsule
