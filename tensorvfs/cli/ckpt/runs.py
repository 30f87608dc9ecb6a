"""``tvfs ckpt latest`` and ``log``."""

from __future__ import annotations

import click

from tensorvfs.base.text import counted, human_size, printable
from tensorvfs.checkpoint.runs import latest_checkpoint
from tensorvfs.cli.arguments import URI, json_option
from tensorvfs.cli.ckpt.shared import html_options, page_target, plain
from tensorvfs.cli.output import print_json, print_table
from tensorvfs.errors import NotFoundError


@click.command()
@click.argument("run", type=URI)
@json_option
@html_options("Also write a page that draws the metrics over the steps.")
def log(run: str, as_json: bool, html: str | None, overwrite: bool) -> None:
    """List a run's steps with their time, size and metrics, and where NaN or Inf first shows.

    It reads no weights. A CheckpointDirectory records NaN and Inf as it saves; for the checkpoints
    of other writers that is unknown.

    \b
    Examples:
      tvfs ckpt log s3://bucket/run
      tvfs ckpt log run --html run.html
    """
    from tensorvfs.checkpoint.report import run_page
    from tensorvfs.checkpoint.training.run_log import read_log
    from tensorvfs.files.copying import write_file

    page = page_target(html, overwrite)
    found = read_log(run)
    if page:
        write_file(page, [run_page.run_page(found).encode()], if_absent=not overwrite)
    bad = found.first_bad
    if as_json:
        print_json({**plain(found), "first_bad": bad and bad.number})
        return
    step, time, size, *metrics, tensors, notes = run_page.columns(found)
    header = [*map(str.upper, (step, time, size)), *map(printable, metrics)]
    right = {0, *range(2, len(header))}
    print_table([*header, tensors.upper(), notes.upper()], run_page.rows(found), right=right)
    total = human_size(sum(each.nbytes or 0 for each in found.steps))
    summary = f"{counted(len(found.steps), 'step')}, {total}: {run_page.verdict(found)}"
    click.secho(f"\n{printable(summary)}", fg="red" if bad else None)


@click.command()
@click.argument("folder", type=URI)
@json_option
def latest(folder: str, as_json: bool) -> None:
    """Print a run's latest checkpoint: what its state file names, or its last finished step.

    \b
    Example:
      tvfs ckpt latest s3://bucket/run
    """
    prefix = latest_checkpoint(folder)
    if prefix is None:
        raise NotFoundError(
            "there is no state file or finished step, so no checkpoint is the latest", uri=folder
        )
    if as_json:
        print_json({"latest": prefix})
    else:
        click.echo(printable(prefix))
