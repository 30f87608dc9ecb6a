"""A run's log in words, and as a page with a chart for each metric."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from itertools import groupby
from xml.etree.ElementTree import Element

from tensorvfs.base.secrets import hide_secrets
from tensorvfs.base.text import counted, human_size
from tensorvfs.checkpoint.prefixes import name_list
from tensorvfs.checkpoint.report.document import add, as_html, new_page, short_names
from tensorvfs.checkpoint.training.retention import ROLLBACK, rules_among
from tensorvfs.checkpoint.training.run_log import RunLog, Step

_LEFT, _RIGHT, _TOP, _BOTTOM, _WIDTH, _HEIGHT = 64, 580, 24, 204, 600, 230
_MARGIN = 12
"""Between the axes and the outermost points."""
_MOST_CHARTS, _MOST_NAMES = 60, 3
_LOGARITHMIC_RATIO = 1000
_COLOURS = ("var(--blue)", "#c77d1a", "#7b5ea7", "var(--green)")

# Words


def columns(log: RunLog) -> list[str]:
    return ["Step", "Time", "Size", *log.metric_names, "Tensors", "Notes"]


def rows(log: RunLog) -> list[list[str]]:
    """Return the cells of each step."""
    names, has_several = log.metric_names, len({step.series for step in log.steps}) > 1
    return [
        [
            step.name if has_several or step.number is None else str(step.number),
            f"{time.astimezone():%Y-%m-%d %H:%M:%S}" if (time := time_of(step)) else "-",
            "-" if step.nbytes is None else human_size(step.nbytes),
            *(_figure(step.metrics[name]) if name in step.metrics else "-" for name in names),
            "NaN" if step.nan else "Inf" if step.inf else "finite" if step.is_finite else "unknown",
            ", ".join(_notes(step)),
        ]
        for step in log.steps
    ]


def verdict(log: RunLog) -> str:
    """Say where NaN or Inf first shows, and which step to go back to."""
    unknown = sum(step.is_finite is None for step in log.steps)
    if not (bad := log.first_bad):
        if not unknown:
            return "no NaN or Inf"
        return f"{unknown:,} with no record of NaN or Inf, which 'tvfs ckpt stats' looks for"
    text = f"first NaN or Inf at {bad.name}, in {_places(bad)}"
    if bad.is_bad and bad.usual_inf:
        text += f", apart from the Inf that every step has in {name_list(bad.usual_inf)}"
    if bad.is_set_aside:
        return f"{text}; a rollback has set it aside"
    earlier = reversed(log.steps[: log.steps.index(bad)])
    sound = (s for s in earlier if s.is_finite is not None and not s.is_bad)
    last = next(
        (s for s in sound if s.series == bad.series and not (s.is_set_aside or s.fault)), None
    )
    return text + (f"; the last sound step before it is {last.name}" if last else "")


def time_of(step: Step) -> datetime | None:
    try:
        return datetime.fromtimestamp(step.time, UTC) if step.time else None
    except (OverflowError, OSError, ValueError):
        return None


def _figure(value: float) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Inf" if value > 0 else "-Inf"
    return f"{value:.0f}" if value == int(value) and abs(value) < 1e15 else f"{value:.5g}"


def _places(step: Step) -> str:
    metrics = [f"the metric {n}" for n, value in step.metrics.items() if not math.isfinite(value)]
    places = [
        *metrics,
        *short_names([*step.nan, *(step.new_inf if step.is_bad else step.inf)]).values(),
    ]
    more = len(places) - _MOST_NAMES
    return ", ".join(places[:_MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def _notes(step: Step) -> list[str]:
    reasons = [f"best {rule.metric}" for rule in rules_among(step.kept)]
    reasons += (
        "rolled back to" if each == ROLLBACK else each for each in step.kept if ":" not in each
    )
    notes = ["latest"] * step.is_latest + (["set aside"] if step.is_set_aside else reasons)
    return notes + ["unlisted"] * step.is_unlisted + ([step.fault] if step.fault else [])


# The page


def run_page(log: RunLog) -> str:
    page, body = new_page("Training run", [hide_secrets(log.uri)])
    body.set("class", "run")
    total = human_size(sum(step.nbytes or 0 for step in log.steps))
    summary = add(body, "p", f"{counted(len(log.steps), 'step')}, {total}: ")
    is_sound = all(step.is_finite for step in log.steps)
    add(summary, "strong", verdict(log), "bad" if log.first_bad else "good" if is_sound else "")

    numbered = [step for step in log.steps if step.number is not None]
    names = [name for name in log.metric_names if any(name in step.metrics for step in numbered)]
    add(body, "h2", "Metrics")
    note = add(body, "p", kind="note")
    note.text = (
        "A red point is a step with NaN or Inf, a cross is a metric that is one of those, and a "
        "hollow point was set aside by a rollback. A point leads to its row."
        if names
        else "No step has any. A CheckpointDirectory's save takes them as metrics={...}."
    )
    if names[_MOST_CHARTS:]:
        note.text += f" Only the first {_MOST_CHARTS} metrics are drawn."
    series = list(dict.fromkeys(step.series for step in numbered))
    colours = {name: _COLOURS[n % len(_COLOURS)] for n, name in enumerate(series)}
    for name in series if names and series[1:] else ():
        add(note, "span", name.rstrip("-"), "swatch", style=f"background:{colours[name]}")
    charts, links = add(body, "div", kind="charts"), {id(s): n for n, s in enumerate(log.steps)}
    for name in names[:_MOST_CHARTS]:
        _chart(add(charts, "figure"), name, numbered, log.first_bad, colours, links)

    add(body, "h2", "Steps")
    table = add(add(body, "div", kind="scroll"), "table")
    heading, lines = add(add(table, "thead"), "tr"), add(table, "tbody")
    for column in columns(log):
        add(heading, "th", column)
    for place, (step, cells) in enumerate(zip(log.steps, rows(log), strict=True)):
        kinds = ["bad"] * (step.is_bad or bool(step.fault)) + ["aside"] * step.is_set_aside
        line = add(lines, "tr", kind=" ".join(kinds), id=f"t{place}")
        for cell in cells:
            add(line, "td", hide_secrets(cell))
        line[1].set("title", str(time_of(step) or ""))
        line[-2].set("title", _places(step))
    return as_html(page)


def _chart(
    figure: Element,
    metric: str,
    steps: Sequence[Step],
    first_bad: Step | None,
    colours: dict[str, str],
    links: dict[int, int],
) -> None:
    measured = [step for step in steps if metric in step.metrics]
    values = [value for step in measured if math.isfinite(value := step.metrics[metric])]
    low, high = min(values, default=0.0), max(values, default=0.0)
    # A loss that explodes would flatten all that came before it.
    is_logarithmic = 0 < low < high / _LOGARITHMIC_RATIO
    warp: Callable[[float], float] = math.log10 if is_logarithmic else float
    first, last = steps[0].number or 0, steps[-1].number or 0
    x_of = _scale(first, last, _LEFT + _MARGIN, _RIGHT - _MARGIN)
    y_of = _scale(warp(low), warp(high), _BOTTOM - _MARGIN, _TOP + 2 * _MARGIN)

    caption = add(figure, "figcaption", metric)
    add(caption, "span", " (logarithmic)" * is_logarithmic, "variable")
    chart = add(figure, "svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img")
    chart.set("aria-label", f"{caption.text} over the steps")
    for tick in _ticks(warp(low), warp(high), is_whole=is_logarithmic) if values else ():
        add(chart, "path", kind="grid", d=f"M{_LEFT} {y_of(tick):.1f}H{_RIGHT}")
        label = f"{10**tick:g}" if is_logarithmic else f"{tick:.6g}"
        _label(chart, label, _LEFT - 6, y_of(tick) + 4, "end")
    for tick in _ticks(first, last, is_whole=True):
        add(chart, "path", kind="axis", d=f"M{x_of(tick):.1f} {_BOTTOM}v4")
        _label(chart, f"{tick:,.0f}", x_of(tick), _BOTTOM + 17, "middle")
    add(chart, "path", kind="axis", d=f"M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}")
    if first_bad and first_bad.number is not None:
        x = x_of(first_bad.number)
        add(chart, "path", kind="first-bad", d=f"M{x:.1f} {_TOP - 6}V{_BOTTOM}")
        anchor = "end" if x > _WIDTH / 2 else "start"
        text = f"first NaN or Inf: step {first_bad.number}"
        _label(chart, text, x, _TOP - 10, anchor).set("class", "bad")

    def point(step: Step) -> tuple[float, float]:
        value = step.metrics[metric]
        return x_of(step.number or 0), y_of(warp(value)) if math.isfinite(value) else _TOP + 6

    for series, colour in colours.items():
        for is_aside in (False, True):
            line = (s for s in measured if (s.series, s.is_set_aside) == (series, is_aside))
            for is_finite, stretch in groupby(line, lambda s: math.isfinite(s.metrics[metric])):
                if is_finite:
                    path = "M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in map(point, stretch))
                    kind = "line aside" if is_aside else "line"
                    add(chart, "path", kind=kind, d=path, style=f"color:{colour}")
    radius = "3.5" if len(measured) < 80 else "1.5"
    for step in measured:
        (x, y), value = point(step), step.metrics[metric]
        colour = "var(--red)" if step.is_bad else colours[step.series]
        link = add(chart, "a", href=f"#t{links[id(step)]}", style=f"color:{colour}")
        add(link, "title", f"{step.name}: {_figure(value)}")
        if math.isfinite(value):
            kind = "aside" * step.is_set_aside
            add(link, "circle", kind=kind, cx=f"{x:.1f}", cy=f"{y:.1f}", r=radius)
        else:
            add(link, "path", kind="line", d=f"M{x - 4:.1f} {y - 4:.1f}l8 8m0 -8l-8 8")


def _label(chart: Element, text: str, x: float, y: float, anchor: str) -> Element:
    return add(chart, "text", text, x=f"{x:.1f}", y=f"{y:.1f}", style=f"text-anchor:{anchor}")


def _scale(low: float, high: float, start: float, stop: float) -> Callable[[float], float]:
    half = high / 2 - low / 2  # The whole range may overflow.
    return lambda value: start + (stop - start) * ((value / 2 - low / 2) / half if half else 0.5)


def _ticks(low: float, high: float, *, is_whole: bool) -> list[float]:
    """Return a few round values in a range."""
    least = high / 6 - low / 6
    if least <= max(abs(low), abs(high)) * 1e-6 or least < 1e-300:  # Labels would look alike.
        return sorted({low, high}) if is_whole else [low]
    decade = 10.0 ** math.floor(math.log10(least))
    step = max(next(decade * n for n in (1, 2, 5, 10) if decade * n >= least), float(is_whole))
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
