"""``tvfs cp``, ``mv``, ``sync`` and ``diff``."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import click

from tensorvfs import transfer
from tensorvfs.cli.arguments import (
    URI,
    exclude_option,
    include_option,
    jobs_option,
    json_option,
    recursive_option,
    version_option,
)
from tensorvfs.cli.content import write_to_stdout
from tensorvfs.cli.outcome import NO
from tensorvfs.cli.output import byte_progress, counted, print_json, printable
from tensorvfs.cli.reporting import changing, looking, reporting_options
from tensorvfs.errors import FailedPreconditionError
from tensorvfs.files.copying import write_file
from tensorvfs.files.journal import Change, Journal
from tensorvfs.files.location import Location
from tensorvfs.transfer.destinations import look_at, make_room, names_folder

_STDIN_CHUNK_BYTES = 1 << 20

_names = click.argument("names", nargs=-1, required=True, type=URI, metavar="SOURCE... TARGET")
_no_clobber = click.option(
    "-n", "--no-clobber", is_flag=True, help="Do not overwrite files that exist."
)
_preserve = click.option(
    "--preserve",
    is_flag=True,
    help="Keep each file's modification time. A store holds it in the object's metadata, as with "
    "rclone.",
)
_checksum = click.option(
    "-c",
    "--checksum",
    is_flag=True,
    help="Compare every file by checksum, without trusting earlier runs. This downloads the "
    "objects that have no stored checksum.",
)


def _split(names: tuple[str, ...]) -> tuple[list[str], str]:
    if len(names) < 2:
        raise click.UsageError("Give a source and a target.")
    *sources, target = ("-" if name in ("/dev/stdin", "/dev/stdout") else name for name in names)
    return sources, target


@contextmanager
def _working(
    label: str, subject: str, flags: dict[str, Any]
) -> Iterator[tuple[Journal, Callable[[int, int | None], None]]]:
    """Take the flags that are about reporting out of a command's, and report as they say."""
    reporting = {name: flags.pop(name) for name in ("dry_run", "verbose", "quiet", "as_json")}
    is_shown = not (reporting["quiet"] or reporting["dry_run"])
    with changing(subject, **reporting) as journal, byte_progress(label, is_shown) as report:
        yield journal, report


@click.command()
@_names
@recursive_option("Copy folders and everything in them.")
@_no_clobber
@_preserve
@version_option
@include_option
@exclude_option
@jobs_option
@reporting_options
def cp(names: tuple[str, ...], **flags: Any) -> None:
    """Copy files and folders between any two places.

    If TARGET is a folder or ends in a slash, the sources are copied into it. Write FOLDER/. to copy
    only a folder's contents, and - for standard input or output. A copied file appears only once it
    is complete.

    \b
    Examples:
      tvfs cp model.bin s3://bucket/models/
      tvfs cp -r s3://bucket/runs/7 gs://archive/runs/
      tvfs cp 's3://bucket/runs/**/*.json' configs/
      tar cz runs | tvfs cp - s3://bucket/runs.tar.gz
    """
    sources, target = _split(names)
    if target == "-":
        if "-" in sources or flags["recursive"] or flags["dry_run"] or flags["as_json"]:
            raise click.UsageError(
                "Only files go to standard output: no -, -r, --dry-run or --json."
            )
        return write_to_stdout(sources, version_id=flags["version_id"])
    if "-" in sources and len(sources) > 1:
        raise click.UsageError("Standard input cannot be one of several sources.")
    with _working("Copying", target, flags) as (journal, report):
        if sources == ["-"]:
            _copy_stdin(target, journal, flags["no_clobber"], report)
        else:
            transfer.copy(sources, target, progress=report, _journal=journal, **flags)


def _copy_stdin(
    text: str, journal: Journal, no_clobber: bool, report: Callable[[int, int | None], None]
) -> None:
    target = Location.of(text)
    existing = look_at(target)
    if names_folder(text) or (existing and existing.is_directory):
        raise FailedPreconditionError("standard input needs a file's name, not a folder", uri=text)
    if existing and no_clobber:
        return journal.skip()
    if existing:
        from tensorvfs.transfer.roles import require_replaceable

        require_replaceable(target)
    length = 0

    def chunks() -> Iterator[bytes]:
        nonlocal length
        while chunk := sys.stdin.buffer.read(_STDIN_CHUNK_BYTES):
            length += len(chunk)
            report(length, None)
            yield chunk

    if not journal.dry_run:
        make_room(target)
        write_file(target, chunks(), if_absent=no_clobber)
    journal.record(Change("copy", "-", target, length))


@click.command()
@_names
@_no_clobber
@jobs_option
@click.option("-r", "-R", "--recursive", is_flag=True, hidden=True, expose_value=False)
@reporting_options
def mv(names: tuple[str, ...], **flags: Any) -> None:
    """Move files and folders between any two places.

    A source is deleted only after its copy has been verified and safely stored. A source that
    changes during the move is kept.

    \b
    Examples:
      tvfs mv s3://bucket/draft.txt s3://bucket/final.txt
      tvfs mv runs/7 'runs/*.log' gs://archive/runs/
    """
    sources, target = _split(names)
    if "-" in (*sources, target):
        raise click.UsageError("Standard input and output cannot be moved; use cp.")
    with _working("Moving", target, flags) as (journal, report):
        transfer.move(sources, target, progress=report, _journal=journal, **flags)


@click.command()
@click.argument("source", type=URI)
@click.argument("target", type=URI)
@click.option(
    "--delete", is_flag=True, help="Also delete the target's files that are not in the source."
)
@click.option(
    "--max-delete",
    type=click.IntRange(0),
    metavar="N",
    help="Stop before any change if --delete would delete more than N files.",
)
@click.option(
    "-u", "--update", is_flag=True, help="Do not overwrite a file that is newer than its source."
)
@_checksum
@_preserve
@include_option
@exclude_option
@jobs_option
@reporting_options
def sync(source: str, target: str, **flags: Any) -> None:
    """Copy the new and changed files of one folder to another.

    A file is skipped if its checksum matches its copy's, or if an earlier run found the two equal
    and neither has changed since. An equal size and time are not enough.

    --delete keeps the files that the filters leave out, and deletes nothing if a copy fails. It
    refuses a source that has only stray files or none, such as a disk that is not mounted, unless
    --max-delete allows that many deletions.

    \b
    Examples:
      tvfs sync runs s3://bucket/runs --exclude '*.tmp'
      tvfs sync s3://bucket/runs runs --delete --dry-run
    """
    with _working("Syncing", source, flags) as (journal, report):
        transfer.sync(source, target, progress=report, _journal=journal, **flags)


@click.command()
@click.argument("first", type=URI)
@click.argument("second", type=URI)
@_checksum
@include_option
@exclude_option
@jobs_option
@json_option
def diff(first: str, second: str, as_json: bool, **flags: Any) -> None:
    """List the files that differ between two folders, or compare two files.

    It compares stored checksums where there are any, and reads the other files. The exit status is
    1 if a file differs or is missing on one side, and 3 if a file could not be compared.

    \b
    Example:
      tvfs diff runs s3://bucket/runs --exclude '*.tmp'
    """
    with looking() as journal:
        with byte_progress("Comparing") as report:
            found = transfer.diff(first, second, progress=report, _journal=journal, **flags)
        failed = sorted(str(each.subject) for each in journal.failures)
        if as_json:
            print_json({"ok": found.ok and not failed, **asdict(found), "failed": failed})
        else:
            for label, names in (
                ("differs", found.different),
                (f"only in {first}", found.only_in_first),
                (f"only in {second}", found.only_in_second),
            ):
                for name in names:
                    print(printable(f"{label}: {name}"))
            print(f"{counted(found.equal, 'file')} equal")
    sys.exit(0 if found.ok else NO)
