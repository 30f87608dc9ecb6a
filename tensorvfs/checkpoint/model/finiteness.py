"""Finds NaN and Inf fast enough for a save to look at every value that it writes."""

from __future__ import annotations

from enum import IntEnum

from tensorvfs.base import native
from tensorvfs.checkpoint.model.dtypes import DType


class Finiteness(IntEnum):
    """The worst of some values, so that ``max`` combines two. The numbers are stored."""

    FINITE = 0
    INF = 1
    NAN = 2


def _lanes(bits: int, least_non_finite: int) -> tuple[int, int]:
    ones, sign = ((1 << 64) - 1) // ((1 << bits) - 1), 1 << bits - 1
    return sign * ones, (sign - least_non_finite) * ones


_LANES = {
    "float8_e4m3fn": _lanes(8, 0x7F),
    "float8_e5m2": _lanes(8, 0x7C),
    "float16": _lanes(16, 0x7C00),
    "bfloat16": _lanes(16, 0x7F80),
    **dict.fromkeys(("float32", "complex64"), _lanes(32, 0x7F80 << 16)),
    **dict.fromkeys(("float64", "complex128"), _lanes(64, 0x7FF0 << 48)),
}
"""For a word of such values: their sign bits, and what carries a non-finite one into its sign."""


def finiteness(dtype: DType, data: memoryview) -> Finiteness:
    """Return the worst of the values in these bytes."""
    if not (dtype.is_floating or dtype.is_complex):
        return Finiteness.FINITE
    lanes, carries = _LANES.get(dtype.name), getattr(native.kernels, "carries", None)
    if lanes and carries and not carries(data, *lanes):
        return Finiteness.FINITE
    import numpy as np

    values = np.frombuffer(data, dtype.dtype)
    with np.errstate(invalid="ignore"):
        if np.isfinite(values).all():
            return Finiteness.FINITE
        return Finiteness.NAN if np.isnan(values).any() else Finiteness.INF
