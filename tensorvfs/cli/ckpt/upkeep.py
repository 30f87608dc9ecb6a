"""``tvfs ckpt cp`` and ``gc``."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import click

from tensorvfs.base.text import counted, human_size, printable
from tensorvfs.checkpoint.tools.copying import copy_checkpoint
from tensorvfs.checkpoint.training.gc import Leftover, collect_garbage
from tensorvfs.cli.arguments import URI, age, json_option
from tensorvfs.cli.ckpt.shared import plain
from tensorvfs.cli.output import byte_progress, print_json


@click.command()
@click.argument("source", type=URI)
@click.argument("target", type=URI)
@click.option(
    "--overwrite/--no-clobber",
    " /-n",
    default=True,
    help="Replace a checkpoint at the target (the default), or refuse to.",
)
@json_option
def cp(source: str, target: str, overwrite: bool, as_json: bool) -> None:
    """Copy a whole checkpoint to a prefix or into a folder, on any scheme.

    \b
    Examples:
      tvfs ckpt cp run s3://bucket/best/model
      tvfs ckpt cp gs://bucket/run/ckpt-7 downloads/
    """
    with byte_progress("copy") as report:
        prefix = copy_checkpoint(source, target, overwrite=overwrite, progress=report)
    if as_json:
        print_json({"uri": prefix})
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


def _total(leftovers: list[Leftover], noun: str) -> str:
    return f"{counted(len(leftovers), noun)}, {human_size(sum(each.size for each in leftovers))}"
