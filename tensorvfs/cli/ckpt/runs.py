"""``tvfs ckpt log``, ``latest`` and ``gc``."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import click

from tensorvfs.base.text import counted, human_size, printable
from tensorvfs.checkpoint.runs import latest_checkpoint
from tensorvfs.cli.arguments import URI, age, json_option
from tensorvfs.cli.ckpt.shared import html_options, page_writer, plain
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

    write_page = page_writer(html, overwrite)
    found = read_log(run)
    write_page(lambda: run_page.run_page(found))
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


def _age(text: str) -> timedelta:
    try:
        return timedelta(seconds=0 if text == "0" else age(text))
    except OverflowError:
        raise ValueError(f"{text!r} is too long an age") from None


@click.command()
@click.argument("folder", type=URI)
@click.option(
    "--older-than",
    type=_age,
    default="1d",
    show_default=True,
    metavar="AGE",
    help="Spare anything newer, which a running save may own.",
)
@click.option("-r", "--recursive", is_flag=True, help="Also look in the folders below.")
@click.option(
    "--unindexed",
    is_flag=True,
    help="Also delete shards whose index is missing. They may be the only copy of some weights.",
)
@click.option("--dry-run", is_flag=True, help="Only list what would be deleted.")
@json_option
def gc(folder: str, as_json: bool, dry_run: bool, **choices: Any) -> None:
    """Delete the unused shards, temporary files and unfinished uploads that killed writers left.

    \b
    Example:
      tvfs ckpt gc s3://bucket/run --older-than 6h --dry-run
    """
    from tensorvfs.checkpoint.training.gc import collect_garbage

    found = collect_garbage(folder, dry_run=dry_run, **choices)
    if as_json:
        lists = {"leftovers": list(found), "kept": found.kept, "skipped": found.skipped}
        print_json({"dry_run": dry_run, **plain(lists)})
        return
    verb = "would delete" if dry_run else "deleted"
    for action, leftovers in ((verb, found), ("kept", found.kept)):
        for each in leftovers:
            click.echo(f"{action} {each.kind} {printable(each.uri)}")
    for reason in found.skipped:
        click.echo(f"skipped {printable(reason)}")
    click.echo(f"{verb} {_total(found, 'leftover')}")
    if found.kept:
        click.echo(
            f"kept {_total(found.kept, 'unindexed shard')}: an index may have been renamed, or "
            "still be on its way. To delete them, add --unindexed."
        )


def _total(leftovers: list[Any], noun: str) -> str:
    return f"{counted(len(leftovers), noun)}, {human_size(sum(each.size for each in leftovers))}"
