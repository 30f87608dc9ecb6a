"""Floats in another floating-point type, and the tensors that arithmetic would spoil."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensorvfs.checkpoint.model import dtypes
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.model.names import VALUE_SUFFIX
from tensorvfs.checkpoint.tensor_sets import LARGEST_WINDOW, FlatArrays, TensorSet
from tensorvfs.errors import InvalidArgumentError

_STEP = 256 << 10
_MOST_UNDERFLOW = 0.9
"""The share of a tensor's nonzero values that may become zero. Sound layers have dead channels."""
_NICKNAMES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"}
_SCALE = re.compile(r"(?:^|[._/])(?:scales?|absmax|SCB|min|max)(?:$|[._/])")
_WITH_A_SCALE = re.compile(r"(?:^|[._/])(?:q?zeros?|amax|quant_map|biases|offset|shift)(?:$|[._/])")
_SCOPE_AND_REST = re.compile(r"(.*[./])?(.*)", re.DOTALL)


def float_type(dtype: Any) -> dtypes.DType:
    """Read a type given by its name, as a numpy type or as TensorFlow's."""
    floats = [each for each in dtypes.BY_NAME.values() if each.is_floating]
    wanted: Any = _NICKNAMES.get(dtype, dtype) if isinstance(dtype, str) else dtype
    if wanted not in floats:
        names = ", ".join(each.name for each in floats)
        raise InvalidArgumentError(f"floats can be cast to {names}; not to {dtype!r}")
    return floats[floats.index(wanted)]


def quantized_tensors(specs: Mapping[str, Spec]) -> set[str]:
    """Return the tensors that are quantized, with the scales and zero points that go with them.

    No format marks them. Libraries store a matrix of integers or 8-bit floats, and its scale either
    beside it, as ``fc.weight_scale`` or ``fc.scales``, or below it, as ``fc.weight.absmax``.
    """
    scopes: dict[str, dict[str, str]] = defaultdict(dict)
    for name in specs if any(map(_may_be_quantized, specs.values())) else ():
        found = _SCOPE_AND_REST.match(name.removesuffix(VALUE_SUFFIX))
        assert found
        scopes[found[1] or ""][name] = found[2]
    quantized = {name for name, spec in specs.items() if spec.dtype.is_quantized}
    for scope, members in scopes.items():
        stored = {name: last for name, last in members.items() if _may_be_quantized(specs[name])}
        for name, last in stored.items():
            below = scopes.get(f"{scope}{last}.", {}) | scopes.get(f"{scope}{last}/", {})
            own = {each: "scale" for each in (f"{name}_scale", f"{name}_scales") if each in specs}
            if scales := _scales_among(below | own):
                quantized |= {name, *scales}
        # A vector of bytes is more often a random generator's state.
        if matrices := {name for name in stored if len(specs[name].shape) > 1 or name in quantized}:
            is_keras = scope.endswith("vars/")  # It only numbers a layer's variables.
            if scales := members.keys() - stored.keys() if is_keras else _scales_among(members):
                quantized |= matrices | scales
    return quantized


def _may_be_quantized(spec: Spec) -> bool:
    dtype = spec.dtype
    is_packed = (dtype.is_integer or dtype.is_quantized) and dtype.size <= 4
    return bool(spec.shape) and (is_packed or (dtype.is_floating and dtype.size == 1))


def _scales_among(last_parts: Mapping[str, str]) -> set[str]:
    scales = {name for name, last in last_parts.items() if _SCALE.search(last)}
    return scales and scales | {n for n, last in last_parts.items() if _WITH_A_SCALE.search(last)}


class Cast(TensorSet):
    """Casts the named floats, rounding to the nearest. Other tensors pass as they are."""

    def __init__(
        self, inner: TensorSet, names: Collection[str], dtype: dtypes.DType, allow_overflow: bool
    ) -> None:
        self._inner, self._dtype, self._allow_overflow = inner, dtype, allow_overflow
        self.changed = {name for name in names if inner.specs[name].dtype != dtype}
        self._specs = {
            name: Spec(dtype, spec.shape) if name in self.changed else spec
            for name, spec in inner.specs.items()
        }

    def nbytes(self, name: str) -> int:
        return super().nbytes(name) if name in self.changed else self._inner.nbytes(name)

    def subset(self, names: Sequence[str]) -> TensorSet:
        changed = self.changed.intersection(names)
        return Cast(self._inner.subset(names), changed, self._dtype, self._allow_overflow)

    def stream(self, names: Sequence[str], window: int = LARGEST_WINDOW) -> Iterator[FlatArrays]:
        for name, arrays in zip(names, self._inner.stream(names, window), strict=True):
            yield self._cast(name, arrays) if name in self.changed else arrays

    def _cast(self, name: str, arrays: FlatArrays) -> FlatArrays:
        import ml_dtypes

        limits = ml_dtypes.finfo(self._dtype.dtype)
        largest, vanishing = float(limits.max), float(limits.smallest_subnormal) / 2
        size = math.prod(self._specs[name].shape)
        seen = nonzero = kept = 0
        for array in arrays:
            for start in range(0, len(array), _STEP):
                values = array[start : start + _STEP]
                wide = values if values.itemsize >= 4 else values.astype(np.float32)
                with np.errstate(all="ignore"):
                    cast = wide.astype(self._dtype.dtype)
                    local = max(float(wide.max()), -float(wide.min()))
                seen += len(values)
                if not self._allow_overflow:
                    if not local <= largest:
                        self._require_fit(name, wide, cast, largest, float(limits.eps))
                    if kept < (1 - _MOST_UNDERFLOW) * size:  # Past that, the rest cannot matter.
                        sizes = np.abs(wide)
                        nonzero += int(np.count_nonzero(sizes != 0))
                        kept += len(sizes) - int(np.count_nonzero(sizes <= vanishing))
                    if seen == size and nonzero - kept > _MOST_UNDERFLOW * nonzero:
                        share = f"{1 - kept / nonzero:.0%} of its nonzero values"
                        raise _refusal(name, f"would have {share} become zero in {self._dtype}")
                yield cast

    def _require_fit(self, name: str, wide: Any, cast: Any, largest: float, eps: float) -> None:
        # The smallest types lack infinity or NaN, and give NaN or their largest value instead.
        half_step = math.ldexp(eps, math.frexp(largest)[1] - 2)
        with np.errstate(invalid="ignore"):
            before, after = wide.astype(np.float64), cast.astype(np.float64)
        is_lost = (np.isnan(before) != np.isnan(after)) | (np.isinf(before) != np.isinf(after))
        is_lost |= np.isfinite(before) & (np.abs(before) > largest + half_step)
        if (lost := before[is_lost]).size:
            raise _refusal(name, f"holds {lost[0]:g}, and {self._dtype} ends at {largest:g}")


def _refusal(name: str, problem: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"tensor {name!r} {problem}; nothing was written. Choose a wider type, leave it in its own "
        "with --keep-dtype, or pass --allow-overflow"
    )
