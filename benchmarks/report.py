"""Rewrites the table and chart of docs/performance.md from ``python -m benchmarks --json FILE``."""

import json
import math
import re
import sys
from pathlib import Path
from xml.sax.saxutils import escape

from benchmarks.harness import PROJECT

PAGE, CHART = PROJECT / "docs/performance.md", PROJECT / "docs/performance.svg"
ORIGIN, DOUBLING, LINE = 530, 52, 22


def table(rows):
    lines = ["| Job | Ours | Peer | Ratio | Target | |", "|---|--:|---|---|---|---|"]
    for row in rows:
        verdict = {True: "met", False: "**missed**", None: ""}[row["met"]]
        cells = [row[column] for column in ("job", "ours", "peer", "ratio", "target")]
        lines.append(f"| {' | '.join([*cells, verdict])} |")
    return "\n".join(lines)


def chart(rows):
    """A bar for each target of being faster than a peer, on a scale of doublings."""
    rows = [row for row in rows if row["target"].startswith(">=")]
    marks = []
    for number, row in enumerate(rows, 2):
        ratio, target = (float(re.search(r"[\d.]+", row[key])[0]) for key in ("ratio", "target"))
        end, goal = (ORIGIN + DOUBLING * math.log2(each) for each in (ratio, target))
        label = escape(f"{row['job']} / {row['peer'].rsplit(' ', 2)[0]}")
        y, colour = number * LINE, "#3d76b8" if ratio >= target else "#c5372f"
        marks += [
            f'<text x="{ORIGIN - 20}" y="{y + 4}" text-anchor="end">{label}</text>',
            f'<path d="M{ORIGIN} {y}H{end:.0f}" stroke="{colour}" stroke-width="14"/>',
            f'<path d="M{goal:.0f} {y - 10}v20" stroke="#000"/>',
            f'<text x="{max(end, goal) + 6:.0f}" y="{y + 4}">{ratio:.2f}x</text>',
        ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="920" height="{(len(rows) + 2) * LINE}"'
            ' font-family="sans-serif" font-size="12">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            f'<text x="{ORIGIN}" y="18">Times as fast (log scale); | is the target</text>',
            *marks,
            "</svg>\n",
        ]
    )


def main():
    rows = [row for file in sys.argv[1:] for row in json.loads(Path(file).read_text())]
    page = re.sub(r"(?m)^\| Job .*(\n\|.*)*", lambda _: table(rows), PAGE.read_text(), count=1)
    PAGE.write_text(page)
    CHART.write_text(chart(rows))


if __name__ == "__main__":
    main()
