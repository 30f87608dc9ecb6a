"""``stats``: what the values of each tensor look like."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from tensorvfs.checkpoint.model.arrays import Array, in_step
from tensorvfs.checkpoint.model.dtypes import hides_numbers
from tensorvfs.checkpoint.model.names import DESCRIPTIONS, Patterns, as_list
from tensorvfs.checkpoint.tasks import Advance, Progress, Runner, in_groups
from tensorvfs.checkpoint.tensor_sets import FlatArrays, TensorSet
from tensorvfs.checkpoint.tools.inputs import Readable, open_contents
from tensorvfs.checkpoint.tools.results import as_page, repr_without_secrets

_MOST_BINS = 32
_SMALLEST_EXPONENT = -1000
STEP = 128 << 10
"""Elements at a time: few enough for the cache, and the same wherever the task runs."""


@dataclass(frozen=True)
class Histogram:
    """Counts in bins of equal width. The first holds ``start <= x < start + width``."""

    start: float
    width: float
    counts: list[int]


class Moments:
    """Takes finite float64 values.

    Bins are a power of two wide, so they merge exactly when the range grows. Sums are kept in
    that unit too, where they can neither overflow nor vanish.
    """

    def __init__(self) -> None:
        self.count = 0
        self._low, self._high = math.inf, -math.inf
        self._exponent = _SMALLEST_EXPONENT
        self._first_bin = 0
        self._counts: Array = np.zeros(0, np.int64)
        self._mean = self._squares = 0.0

    def add(self, values: Array, low: float, high: float) -> None:
        """Add values, with their least and greatest. The array is used up."""
        self._widen(min(low, self._low), max(high, self._high))
        values *= math.ldexp(1.0, -self._exponent)
        bins = np.floor(values).astype(np.int64)
        bins -= self._first_bin
        self._counts += np.bincount(bins, minlength=len(self._counts))

        mean = float(values.mean())
        values -= mean
        total, shift = self.count + len(values), mean - self._mean
        self._squares += float(np.einsum("i,i", values, values))
        self._squares += shift * shift * self.count * len(values) / total
        self._mean += shift * (len(values) / total)
        self.count = total

    @property
    def mean(self) -> float:
        return min(max(self._mean * 2.0**self._exponent, self._low), self._high)

    @property
    def deviation(self) -> float:
        spread = math.sqrt(self._squares / self.count) * 2.0**self._exponent
        return spread if self._low < self._high else 0.0

    @property
    def histogram(self) -> Histogram:
        width = 2.0**self._exponent
        start = max(self._first_bin * width, -sys.float_info.max)
        return Histogram(start, width, self._counts.tolist())

    def _widen(self, low: float, high: float) -> None:
        self._low, self._high = low, high
        exponent = self._exponent
        if low or high:
            exponent = max(exponent, math.frexp(max(-low, high))[1] - 52)
        if half_range := high / 2 - low / 2:
            exponent = max(exponent, math.frexp(half_range)[1] - 6)
        while _bin(high, exponent) - _bin(low, exponent) >= _MOST_BINS:
            exponent += 1
        shift, first = exponent - self._exponent, _bin(low, exponent)
        counts = np.zeros(_bin(high, exponent) - first + 1, np.int64)
        if shift or first != self._first_bin or len(counts) != len(self._counts):
            for number, count in enumerate(self._counts.tolist(), self._first_bin):
                counts[min(max((number >> shift) - first, 0), len(counts) - 1)] += count
            self._exponent, self._first_bin, self._counts = exponent, first, counts
            self._mean = math.ldexp(self._mean, -shift)
            self._squares = math.ldexp(self._squares, -2 * shift)


def _bin(value: float, exponent: int) -> int:
    return math.floor(value * math.ldexp(1.0, -exponent))


@dataclass
class TensorStatistics:
    """The statistics of one tensor.

    The range, mean, deviation and histogram cover the finite values, and are None if there are
    none. Complex numbers count by their magnitude. Strings and variants have no statistics.
    """

    name: str
    dtype: str
    shape: list[int]
    nbytes: int
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    zeros: int = 0
    nan: int = 0
    inf: int = 0
    histogram: Histogram | None = None
    variable_name: str | None = None
    """From the object graph."""


@dataclass
class Statistics:
    """The result of ``stats``."""

    uri: str
    tensors: list[TensorStatistics]
    unexamined: list[str] = field(default_factory=list)
    """The tensors that may hold numbers, and the files of a folder, that cannot be read."""
    files: list[str] = field(default_factory=list)
    """The checkpoints that were read: several for a folder that holds more than a model."""

    @property
    def examined(self) -> int:
        """The number of tensors whose values were examined."""
        return sum(bool(each.histogram or each.nan or each.inf) for each in self.tensors)

    @property
    def ok(self) -> bool:
        """Whether there are numbers, all of them were examined, and none is NaN or Inf."""
        is_finite = not any(each.nan or each.inf for each in self.tensors)
        return bool(self.examined) and not self.unexamined and is_finite

    def to_html(self) -> str:
        """Return one self-contained page with a size map and histograms."""
        return as_page(self)

    __repr__ = repr_without_secrets


def stats(
    source: Readable,
    *,
    include: Patterns = (),
    exclude: Patterns = (),
    executor: Any = None,
    progress: Progress | None = None,
) -> Statistics:
    """Return each tensor's range, mean, deviation, histogram, and counts of zeros, NaN and Inf.

    Given a folder, it reads every weights file there. A tensor outside the model is named after its
    file, as in ``optimizer.pt/state/0/exp_avg``.
    """
    given, include, exclude = open_contents(source), as_list(include), as_list(exclude)
    tensors, variables = given.tensors, given.model.variable_names() if given.model else {}
    results = {}
    for name in given.select(include, exclude):
        dtype, shape = tensors.specs[name]
        results[name] = TensorStatistics(
            name, dtype.name, list(shape), tensors.nbytes(name), variable_name=variables.get(name)
        )
    numeric = [n for n in results if tensors.specs[n].dtype.size and n not in DESCRIPTIONS]
    tasks = in_groups(
        numeric,
        tensors.nbytes,
        lambda group: partial(_measure_all, tensors.subset(group), [results[n] for n in group]),
    )
    results |= {each.name: each for done in Runner(executor, progress).run(tasks) for each in done}
    unexamined = [name for name in results if hides_numbers(tensors.specs[name].dtype)]
    files = given.report(results, is_everything=not (include or exclude))
    return Statistics(given.uri, list(results.values()), unexamined, files)


def _measure_all(
    tensors: TensorSet, blanks: list[TensorStatistics], advance: Advance
) -> list[TensorStatistics]:
    pairs = zip(blanks, tensors.stream([each.name for each in blanks]), strict=True)
    with np.errstate(all="ignore"):
        return [_measure(replace(blank), arrays, advance) for blank, arrays in pairs]


def _measure(result: TensorStatistics, arrays: FlatArrays, advance: Advance) -> TensorStatistics:
    moments = Moments()
    for (stored,) in in_step([arrays], math.prod(result.shape), STEP):
        values = (
            np.abs(stored.astype(np.complex128)) if stored.dtype.kind == "c" else native(stored)
        )
        low, high = values.min().item(), values.max().item()
        if not (math.isfinite(low) and math.isfinite(high)):
            is_nan = np.isnan(stored if stored.dtype.kind == "c" else values)
            is_finite = np.isfinite(values)
            result.nan += int(is_nan.sum())
            result.inf += int((~is_finite & ~is_nan).sum())
            values = values[is_finite]
            low, high = (values.min().item(), values.max().item()) if len(values) else (0, 0)
        if len(values):
            result.min = low if result.min is None else min(low, result.min)
            result.max = high if result.max is None else max(high, result.max)
            result.zeros += int(np.count_nonzero(values == 0))
            moments.add(values.astype(np.float64), float(low), float(high))
        advance(stored.nbytes)
    if moments.count:
        result.mean, result.std = moments.mean, moments.deviation
        result.histogram = moments.histogram
    return result


def native(values: Array) -> Array:
    """Widen booleans, and the small types that numpy has no arithmetic of its own for."""
    if values.dtype.kind in "iuc" or values.itemsize >= 4:
        return values
    return values.astype(np.float32 if "float" in values.dtype.name else np.int8)
