"""Floating-point tensors in another floating-point type."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensorvfs.checkpoint.model import dtypes
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.tensor_sets import LARGEST_WINDOW, FlatArrays, TensorSet
from tensorvfs.errors import InvalidArgumentError

_STEP = 256 << 10
_NICKNAMES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"}


def float_type(dtype: Any) -> dtypes.DType:
    """Read a type given by its name, as a numpy type or as TensorFlow's."""
    floats = [each for each in dtypes.BY_NAME.values() if each.is_floating]
    wanted: Any = _NICKNAMES.get(dtype, dtype) if isinstance(dtype, str) else dtype
    if wanted not in floats:
        names = ", ".join(each.name for each in floats)
        raise InvalidArgumentError(f"floats can be cast to {names}; not to {dtype!r}")
    return floats[floats.index(wanted)]


class Cast(TensorSet):
    """Casts every float, rounding to the nearest. Other tensors pass as they are."""

    def __init__(self, inner: TensorSet, dtype: dtypes.DType, allow_overflow: bool) -> None:
        self._inner, self._dtype, self._allow_overflow = inner, dtype, allow_overflow
        self._specs = {
            name: Spec(dtype, spec.shape) if spec.dtype.is_floating else spec
            for name, spec in inner.specs.items()
        }

    @property
    def specs(self) -> Mapping[str, Spec]:
        return self._specs

    def nbytes(self, name: str) -> int:
        return super().nbytes(name) if self._specs[name].dtype.size else self._inner.nbytes(name)

    def subset(self, names: Sequence[str]) -> TensorSet:
        return Cast(self._inner.subset(names), self._dtype, self._allow_overflow)

    def stream(self, names: Sequence[str], window: int = LARGEST_WINDOW) -> Iterator[FlatArrays]:
        for name, arrays in zip(names, self._inner.stream(names, window), strict=True):
            yield (
                arrays if self._specs[name] == self._inner.specs[name] else self._cast(name, arrays)
            )

    def _cast(self, name: str, arrays: FlatArrays) -> FlatArrays:
        import ml_dtypes

        limits = ml_dtypes.finfo(self._dtype.dtype)
        largest = float(limits.max)
        for array in arrays:
            for start in range(0, len(array), _STEP):
                values = array[start : start + _STEP]
                wide = values if values.itemsize >= 4 else values.astype(np.float32)
                with np.errstate(over="ignore", invalid="ignore"):
                    cast = wide.astype(self._dtype.dtype)
                    fits = -largest <= float(wide.min()) and float(wide.max()) <= largest
                if not fits and not self._allow_overflow:
                    self._require_fit(name, wide, cast, largest, float(limits.eps))
                yield cast

    def _require_fit(self, name: str, wide: Any, cast: Any, largest: float, eps: float) -> None:
        # The smallest types lack infinity or NaN, and give NaN or their largest value instead.
        half_step = math.ldexp(eps, math.frexp(largest)[1] - 2)
        with np.errstate(invalid="ignore"):
            before, after = wide.astype(np.float64), cast.astype(np.float64)
        is_lost = (np.isnan(before) != np.isnan(after)) | (np.isinf(before) != np.isinf(after))
        is_lost |= np.isfinite(before) & (np.abs(before) > largest + half_step)
        if (lost := before[is_lost]).size:
            raise InvalidArgumentError(
                f"tensor {name!r} holds {lost[0]:g}, and {self._dtype} ends at {largest:g}; "
                "nothing was written. Choose a wider type, or pass --allow-overflow"
            )
