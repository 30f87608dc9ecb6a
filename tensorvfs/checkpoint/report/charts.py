"""The colour scale and the histograms of the pages."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement

from tensorvfs.checkpoint.report.wording import number
from tensorvfs.checkpoint.tools.measuring import Histogram

NORM_DECADES = range(-8, 1, 2)
"""The scale runs from float32's rounding to unrelated values."""
_LEFT, _WIDTH, _HEIGHT, _LABEL_HEIGHT = 36, 140, 26, 12


def colours_of(relative_norm: float) -> str:
    """Return a style that goes from pale yellow to dark red."""
    low, high = NORM_DECADES[0], NORM_DECADES[-1]
    heat = (min(max(math.log10(relative_norm), low), high) - low) / (high - low)
    ink = "#fff" if heat > 0.7 else "#1d2733"
    return f"background:hsl({55 - 55 * heat:.0f} 85% {85 - 52 * heat:.0f}%);color:{ink}"


def add_histogram(cell: Element, histogram: Histogram) -> None:
    """Draw bars over an axis of values, with the tallest's count on the other."""
    counts, tallest = histogram.counts, max(histogram.counts)
    start, stop = histogram.start, histogram.start + histogram.width * len(counts)
    if len(counts) == 1:  # All values are alike, so the bar's width means nothing.
        stop = start
    right = _LEFT + _WIDTH
    chart = SubElement(cell, "svg", viewBox=f"0 0 {right + 1} {_HEIGHT + _LABEL_HEIGHT}")
    SubElement(chart, "title").text = f"{number(start)} to {number(stop)}, up to {tallest:,} a bar"
    step = _WIDTH / len(counts)
    bars = (
        f"M{_LEFT + n * step:.1f} {_HEIGHT}h{step - 0.5:.1f}"
        f"v-{max(count / tallest, 0.04) * _HEIGHT:.1f}h-{step - 0.5:.1f}z"
        for n, count in enumerate(counts)
        if count
    )
    SubElement(chart, "path", d="".join(bars))
    axes = f"M{_LEFT - 3} .5h3V{_HEIGHT + 3}m-3 -3H{right}v3"
    if start < 0 < stop:
        axes += f"M{_LEFT + _WIDTH / (1 - stop / start):.1f} {_HEIGHT}v3"
    SubElement(chart, "path", {"class": "axis"}, d=axes)
    bottom = _HEIGHT + _LABEL_HEIGHT - 1
    for text, x, y, anchor in (
        (_brief(tallest), _LEFT - 5, 8, "end"),
        ("0", _LEFT - 5, _HEIGHT + 1, "end"),
        (number(start), _LEFT, bottom, "start"),
        (number(stop), right, bottom, "end"),
    ):
        SubElement(chart, "text", {"text-anchor": anchor}, x=str(x), y=str(y)).text = text


def _brief(count: int) -> str:
    thousands = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**thousands:.3g}{' kMGT'[thousands].strip()}"


class Rectangle(NamedTuple):
    x: float
    y: float
    width: float
    height: float


def squarify(sizes: Sequence[int], area: Rectangle) -> Iterator[Rectangle]:
    """Yield a rectangle for each of the positive sizes, which come largest first."""
    left, start = sum(sizes), 0
    while start < len(sizes):
        short, long = sorted((area.width, area.height))
        stop, total, best = start, 0, float("inf")
        while stop < len(sizes):
            wider = total + sizes[stop]
            thickness = max(long * wider / left, 1e-12)
            lengths = [max(short * sizes[n] / wider, 1e-12) for n in (start, stop)]
            ratio = max(max(length / thickness, thickness / length) for length in lengths)
            if ratio > best:
                break
            stop, total, best = stop + 1, wider, ratio
        thickness, position = long * total / left, 0.0
        is_column = area.width >= area.height
        for size in sizes[start:stop]:
            length = short * size / total
            yield (
                Rectangle(area.x, area.y + position, thickness, length)
                if is_column
                else Rectangle(area.x + position, area.y, length, thickness)
            )
            position += length
        if is_column:
            area = area._replace(x=area.x + thickness, width=area.width - thickness)
        else:
            area = area._replace(y=area.y + thickness, height=area.height - thickness)
        left, start = left - total, stop
