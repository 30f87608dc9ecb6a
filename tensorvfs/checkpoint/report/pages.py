"""The HTML pages of ``stats`` and ``diff``, with their size maps and histograms."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement

from tensorvfs.base.secrets import hide_secrets
from tensorvfs.base.text import counted, human_size, printable
from tensorvfs.checkpoint.model.names import is_numbered, natural_order
from tensorvfs.checkpoint.report.document import (
    add,
    as_html,
    describe_difference,
    new_page,
    number,
    resource,
    short_names,
)
from tensorvfs.checkpoint.tools.comparing import Comparison
from tensorvfs.checkpoint.tools.measuring import Histogram, Statistics
from tensorvfs.checkpoint.tools.results import as_page

MOST_ROWS = 3000
_UNCOMPARED = "background:#7b5ea7"
_NORM_DECADES = range(-8, 1, 2)
"""The scale runs from float32's rounding to unrelated values."""
_LEFT, _WIDTH, _HEIGHT, _LABEL_HEIGHT = 36, 140, 26, 12


class _Rectangle(NamedTuple):
    x: float
    y: float
    width: float
    height: float


_MAP = _Rectangle(0, 0, 100, 36)


class _Cell(NamedTuple):
    text: str
    value: float | None = None
    """What it is sorted by, if not its text."""
    style: str = ""


class _Row(NamedTuple):
    name: str
    nbytes: int
    is_finding: bool
    cells: Sequence[_Cell]
    histogram: Histogram | None
    variable_name: str | None
    colours: str = ""


@as_page.register
def statistics_page(result: Statistics) -> str:
    unexamined = set(result.unexamined)
    rows = [
        _Row(
            each.name,
            each.nbytes,
            bool(each.nan or each.inf) or each.name in unexamined,
            [
                _Cell(f"{each.dtype} {each.shape}" + ", not examined" * (each.name in unexamined)),
                _Cell(human_size(each.nbytes), each.nbytes),
                *(_Cell(number(x), x) for x in (each.min, each.max, each.mean, each.std)),
                *(_Cell(f"{n:,}" if n else "", n) for n in (each.zeros, each.nan, each.inf)),
            ],
            each.histogram,
            each.variable_name,
        )
        for each in result.tensors
    ]
    columns = ("Type", "Size", "Min", "Max", "Mean", "Std", "Zeros", "NaN", "Inf", "Values")
    finding = "with NaN or Inf" + (", or not examined" if unexamined else "")
    uris = list(map(hide_secrets, result.files or [result.uri]))
    return _page(
        "Checkpoint statistics", uris, finding, columns, rows, "red for a finding", {}, result.ok
    )


@as_page.register
def comparison_page(result: Comparison) -> str:
    rows = [
        _Row(
            each.name,
            each.nbytes,
            each.status != "same",
            [
                _Cell(describe_difference(each)),
                _Cell(human_size(each.nbytes), each.nbytes),
                _Cell(number(each.relative_norm or None), each.relative_norm, colours),
                _Cell(number(each.max_error or None), each.max_error),
            ],
            each.histogram,
            each.variable_name,
            colours or (_UNCOMPARED if each.status != "same" else ""),
        )
        for each in result.tensors
        for colours in [_colours_of(each.relative_norm) if each.relative_norm else ""]
    ]
    blank = _Cell("")
    for value in result.values:
        text = f"{value.first or 'absent'} vs {value.second or 'absent'}"
        rows.append(_Row(value.name, 0, True, [_Cell(text), blank, blank, blank], None, None))
    columns = ("Difference", "Size", "Relative norm", "Largest error", "Errors")
    uris = [f"first: {hide_secrets(result.first)}", f"second: {hide_secrets(result.second)}"]
    is_partial = any(each.status == "not examined" for each in result.tensors)
    finding = "different, or not examined" if is_partial else "different"
    legend = {
        "equal": "",
        **{
            f"1e{power}" if power else "1 or more": _colours_of(10**power)
            for power in _NORM_DECADES
        },
        "other finding": _UNCOMPARED,
    }
    meaning = "colour for the relative norm of the difference"
    return _page("Checkpoint comparison", uris, finding, columns, rows, meaning, legend, result.ok)


def _add_name(parent: Element, name: str) -> None:
    """Let a long name break after each slash or dot, and not in the middle of a word."""
    parent.text, *steps = re.split("(?<=[/.])", printable(name))
    for step in steps:
        SubElement(parent, "wbr").tail = step


def _page(
    title: str,
    uris: list[str],
    finding: str,
    columns: Sequence[str],
    rows: list[_Row],
    meaning: str,
    legend: dict[str, str],
    is_ok: bool,
) -> str:
    script = resource("page.js")
    page, body = new_page(title, uris, script)
    findings = sum(row.is_finding for row in rows)
    total = sum(row.nbytes for row in rows)
    summary = add(body, "p", f"{counted(len(rows), 'tensor')}, {human_size(total)}: ")
    verdict = f"{findings or 'none'} {finding}" if findings or is_ok else "nothing was examined"
    add(summary, "strong", verdict, "good" if is_ok else "bad")

    shown = sorted(rows, key=lambda row: (not row.is_finding, -row.nbytes))[:MOST_ROWS]
    shown.sort(key=lambda row: (not row.is_finding, natural_order(row.name)))
    short = short_names(row.name for row in rows)
    add(body, "h2", "Size map")
    note = add(body, "p", f"Area stands for bytes, and {meaning}. A tile leads to its row.", "note")
    for label, colours in legend.items():
        add(note, "span", label, "swatch", style=colours)
    captions = short | {
        row.name: row.variable_name for row in shown if row.variable_name and is_numbered(row.name)
    }
    _size_map(add(body, "div", kind="map"), shown, captions, total, len(rows) - len(shown))
    add(body, "h2", "Tensors")
    if len(shown) < len(rows):
        add(body, "p", f"Showing {MOST_ROWS:,}: findings first, then the largest. --json has all.")
    controls = add(body, "p", kind="controls", hidden="")
    hint = "Filter by name or type"
    add(controls, "input", id="search", type="search", placeholder=hint, title=hint)
    add(add(controls, "label"), "input", id="findings", type="checkbox").tail = "Findings only"
    add(controls, "output", id="count")
    _table(add(add(body, "div", kind="scroll"), "table"), columns, shown, short)
    SubElement(body, "script").text = script
    return as_html(page)


def _size_map(
    parent: Element, rows: list[_Row], short: dict[str, str], total: int, hidden: int
) -> None:
    tiles = [
        (row.nbytes, f"#t{n}", row.name, row.is_finding, row.colours) for n, row in enumerate(rows)
    ]
    tiles.append((total - sum(row.nbytes for row in rows), "#", f"{hidden:,} others", False, ""))
    tiles = sorted((tile for tile in tiles if tile[0]), key=lambda tile: -tile[0])
    places = _treemap([size for size, *_ in tiles], _MAP)
    for (size, link, name, is_finding, colours), place in zip(tiles, places, strict=True):
        scale = 100 / _MAP.height
        style = (
            f"left:{place.x:.3f}%;top:{place.y * scale:.3f}%;"
            f"width:{place.width:.3f}%;height:{place.height * scale:.3f}%;{colours}"
        )
        label = f"{name} ({human_size(size)})"
        tile = add(
            parent, "a", "", "bad" if is_finding else "", href=link, title=label, style=style
        )
        if place.width > 5 and place.height > 3.5:
            caption = add(tile, "span")
            add(caption, "strong", human_size(size))
            _add_name(add(caption, "span"), short.get(name, name))


def _table(table: Element, columns: Sequence[str], rows: list[_Row], short: dict[str, str]) -> None:
    heading, body = add(add(table, "thead"), "tr"), add(table, "tbody")
    for column in ("Name", *columns[:-1]):
        add(add(heading, "th"), "button", column)
    add(heading, "th", columns[-1])
    for position, row in enumerate(rows):
        line = add(body, "tr", kind="bad" if row.is_finding else "", id=f"t{position}")
        _add_name(name := add(line, "td", title=row.name), short[row.name])
        if row.variable_name and row.variable_name != short[row.name]:
            _add_name(add(name, "div", kind="variable"), row.variable_name)
        for text, value, style in row.cells:
            cell = add(line, "td", text)
            if value is not None:
                cell.set("data-value", json.dumps(value))  # Which spells Infinity as scripts do.
            if style:
                cell.set("style", style)
        cell = add(line, "td")
        if row.histogram:
            _add_histogram(cell, row.histogram)


def _colours_of(relative_norm: float) -> str:
    """Return a style that goes from pale yellow to dark red."""
    low, high = _NORM_DECADES[0], _NORM_DECADES[-1]
    heat = (min(max(math.log10(relative_norm), low), high) - low) / (high - low)
    ink = "#fff" if heat > 0.7 else "#1d2733"
    return f"background:hsl({55 - 55 * heat:.0f} 85% {85 - 52 * heat:.0f}%);color:{ink}"


def _add_histogram(cell: Element, histogram: Histogram) -> None:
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


def _treemap(sizes: Sequence[int], area: _Rectangle) -> list[_Rectangle]:
    """Return a rectangle for each positive size, by halving the sizes across the longer side."""
    if len(sizes) < 2:
        return [area] * len(sizes)
    sums = list(accumulate(sizes))
    cut = min(range(1, len(sizes)), key=lambda n: abs(2 * sums[n - 1] - sums[-1]))
    share, (x, y, width, height) = sums[cut - 1] / sums[-1], area
    if width >= height:
        first = _Rectangle(x, y, width * share, height)
        second = _Rectangle(x + first.width, y, width - first.width, height)
    else:
        first = _Rectangle(x, y, width, height * share)
        second = _Rectangle(x, y + first.height, width, height - first.height)
    return _treemap(sizes[:cut], first) + _treemap(sizes[cut:], second)
