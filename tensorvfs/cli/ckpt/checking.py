"""``tvfs ckpt verify``, ``stats`` and ``diff``. A finding exits with 1, and no answer with 3."""

from __future__ import annotations

import math
import sys
from itertools import groupby
from typing import Any, NoReturn

import click

from tensorvfs.base.text import counted, human_size, printable
from tensorvfs.checkpoint import tools
from tensorvfs.checkpoint.prefixes import name_list
from tensorvfs.checkpoint.report.document import describe_difference, number
from tensorvfs.checkpoint.tools.inputs import folder_of
from tensorvfs.cli.arguments import URI
from tensorvfs.cli.ckpt.shared import (
    html_options,
    job,
    job_options,
    page_writer,
    print_by_name,
    print_result,
)
from tensorvfs.cli.outcome import NO, UNKNOWN
from tensorvfs.cli.output import print_table, prints_unicode

_SPARK_WIDTH = 16
_MEANINGS = {
    "missing shard": "the file is not there",
    "truncated": "the file is cut short; copy or download it again",
    "flipped bits": "the stored bytes have changed",
    "foreign shard": "the file does not belong to this index",
    "bad index": "the index is damaged",
    "unknown format": "nothing was checked",
    "not examined": "what cannot be read was not checked",
}

_NOT_CHECKED = ("unknown format", "not examined")

_html_options = html_options("Also write a page with a size map and histograms.")


@click.command()
@click.argument("path", type=URI)
@job_options
def verify(path: str, scheduler: str | None, as_json: bool, **selection: Any) -> None:
    """Test every checksum of a checkpoint, and report all the damage.

    Given a model's folder, it checks every weights file there, such as optimizer.pt beside the
    model. Given a training run, it checks only the latest step. The exit status is 1 if anything is
    damaged.

    \b
    Example:
      tvfs ckpt verify s3://bucket/run/ckpt-7
    """
    with job("verify", scheduler) as running:
        result = tools.verify(path, **selection, **running)
    is_damaged = any(each.kind not in _NOT_CHECKED for each in result.damage)
    if not as_json:
        for (file, kind), found in groupby(result.damage, lambda each: (each.file, each.kind)):
            click.echo(f"{printable(file)}: {click.style(kind, fg='red')}: {_MEANINGS[kind]}")
            for each in found:
                click.echo(f"  {printable(each.detail)}")
    total = counted(result.tensors, "tensor")
    if result.ok:
        verdict = f"ok: {total}, {human_size(result.nbytes)}, {_proof(result)}"
    elif result.damage:
        tensors = len({each.tensor for each in result.damage} - {None})
        files = sum(each.tensor is None for each in result.damage)
        amounts = [f"{tensors:,} of {total}"] if tensors else []
        amounts += [counted(files, "file")] if files else []
        verdict = f"{'damaged' if is_damaged else 'not examined'}: {', and '.join(amounts)}"
    else:
        verdict = "nothing was checked: there are no tensors"
    _conclude(result, verdict, [path], is_finding=is_damaged, as_json=as_json)


def _proof(result: tools.Verification) -> str:
    if not (unproven := len(result.without_checksum)):
        return "every checksum holds"
    if result.has_stale_checksums:
        return (
            f"all there; {unproven:,} have stale checksums, since another program saved them "
            "under old metadata, so their values are not verified"
        )
    if unproven == result.tensors:
        return "all there; it has no checksums, so the values are not verified"
    return f"all there; {unproven:,} have no checksum, so their values are not verified"


@click.command()
@click.argument("path", type=URI)
@job_options
@_html_options
def stats(
    path: str,
    scheduler: str | None,
    as_json: bool,
    html: str | None,
    overwrite: bool,
    **selection: Any,
) -> None:
    """Print each tensor's range, mean, deviation and histogram, and look for NaN and Inf.

    The exit status is 1 if a tensor holds NaN or Inf.

    \b
    Examples:
      tvfs ckpt stats run --include '*/kernel*'
      tvfs ckpt stats run --html stats.html
    """
    write_page = page_writer(html, overwrite)
    with job("stats", scheduler) as running:
        result = tools.stats(path, **selection, **running)
    write_page(result.to_html)
    bad = [each.name for each in result.tensors if each.nan or each.inf]
    if result.tensors and not as_json:
        counts = ("zeros", "nan", "inf") if bad else ("zeros",)
        rows = [
            (
                each.name,
                *map(number, (each.min, each.max, each.mean, each.std)),
                *(f"{getattr(each, kind):,}" if getattr(each, kind) else "-" for kind in counts),
                _sparkline(each.histogram),
            )
            for each in result.tensors
        ]
        header = ("NAME", "MIN", "MAX", "MEAN", "STD", *map(str.upper, counts), "HISTOGRAM")
        print_by_name(header, rows, right=range(1, len(header) - 1))
        click.echo()
    facts = [f"NaN or Inf in {len(bad):,}, first in {bad[0]}"] if bad else []
    if unread := result.unexamined:
        facts.append(f"{len(unread):,} not examined, being unreadable: {name_list(unread)}")
    verdict = "; ".join(facts) or ("no NaN or Inf" if result.ok else "no numbers to examine")
    verdict = f"{counted(len(result.tensors), 'tensor')}: {verdict}"
    _conclude(result, verdict, [path], is_finding=bool(bad), as_json=as_json)


@click.command()
@click.argument("first", type=URI)
@click.argument("second", type=URI)
@click.option("--mapping", type=URI, help="New names and axes for FIRST, as edit takes them.")
@click.option("--atol", type=click.FloatRange(0), default=0.0, help="Absolute tolerance.")
@click.option("--rtol", type=click.FloatRange(0), default=0.0, help="Tolerance relative to SECOND.")
@click.option("--ignore-dtype", is_flag=True, help="Compare numbers by their values alone.")
@job_options
@_html_options
def diff(
    scheduler: str | None, as_json: bool, html: str | None, overwrite: bool, **arguments: Any
) -> None:
    """Compare names, shapes, types and values, also between formats.

    \b
    Examples:
      tvfs ckpt diff run/ckpt-6 run/ckpt-7
      tvfs ckpt diff run half.safetensors --ignore-dtype --atol 1e-3
      tvfs ckpt diff slim/model torch.safetensors --mapping names.txt
    """
    write_page = page_writer(html, overwrite)
    with job("diff", scheduler) as running:
        result = tools.diff(**arguments, **running)
    write_page(result.to_html)
    if not as_json:
        _print_differences(result)
    unread = sum(each.status == "not examined" for each in result.tensors)
    different = len(result.differences) - unread + len(result.values)
    found = {"different": different, "not examined": unread}
    verdict = ", ".join(f"{n:,} {what}" for what, n in found.items() if n)
    verdict = verdict or ("no differences" if result.ok else "nothing to compare")
    worst = max(result.tensors, key=lambda each: each.max_error, default=None)
    if worst and worst.max_error:
        verdict += f"; the largest error is {number(worst.max_error)}, in {worst.name}"
    total = counted(len(result.tensors), "tensor")
    if result.values_compared:
        total += f" and {counted(result.values_compared, 'other value')}"
    given = [arguments["first"], arguments["second"]]
    _conclude(result, f"{total}: {verdict}", given, is_finding=bool(different), as_json=as_json)


def _print_differences(result: tools.Comparison) -> None:
    rows = [
        (
            each.name,
            describe_difference(each),
            number(each.relative_norm or None),
            number(each.max_error or None),
            str(each.max_error_at or ""),
        )
        for each in result.differences
    ]
    if rows:
        print_by_name(
            ("NAME", "DIFFERENCE", "REL. NORM", "LARGEST ERROR", "AT"), rows, right={2, 3}
        )
        click.echo()
    if result.values:
        cells = ((each.name, each.first or "-", each.second or "-") for each in result.values)
        print_table(("VALUE", "FIRST", "SECOND"), cells)
        click.echo()


def _conclude(
    result: tools.Verification | tools.Statistics | tools.Comparison,
    verdict: str,
    given: list[str],
    *,
    is_finding: bool,
    as_json: bool,
) -> NoReturn:
    """Say what was read, where the arguments do not show it, and what came of it. Then exit."""
    if as_json:
        print_result(result, ok=result.ok)
    else:
        for uri in result.files if any(map(folder_of, given)) else ():
            click.echo(f"read {printable(uri)}")
        click.secho(printable(verdict), fg="green" if result.ok else "red")
    sys.exit(0 if result.ok else NO if is_finding else UNKNOWN)


def _sparkline(histogram: tools.Histogram | None) -> str:
    if histogram is None:
        return ""
    levels = " ▁▂▃▄▅▆▇█" if prints_unicode() else " .:-=+*#@"
    step = math.ceil(len(histogram.counts) / _SPARK_WIDTH)
    counts = [sum(histogram.counts[n : n + step]) for n in range(0, len(histogram.counts), step)]
    return "".join(levels[math.ceil(count * (len(levels) - 1) / max(counts))] for count in counts)
