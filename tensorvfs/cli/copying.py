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
from tensorvfs.cli.output import counted, print_json, printable
from tensorvfs.cli.progress import byte_progress
from tensorvfs.cli.reporting import changing, looking, reporting_options
from tensorvfs.errors import FailedPreconditionError
from tensorvfs.files.copying import write_file
from tensorvfs.files.journal import Change, Journal
from tensorvfs.files.location import Location
from tensorvfs.transfer.destinations import look_at, make_room, names_folder

_STDIN_CHUNK_BYTES = 1 << 20

_names = click.argument("names", nargs=-1, required=True, type=URI, metavar="SOURCE... TARGET")
_no_clobber = click.option("-n", "--no-clobber", is_flag=True, help="Keep targets that exist.")
_preserve = click.option(
    "--preserve", is_flag=True, help="Carry each file's own time, in a store as rclone does."
)
_checksum = click.option(
    "-c",
    "--checksum",
    is_flag=True,
    help="Compare every file anew, and download those that have no stored checksum.",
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
@recursive_option("Copy folders and all that they hold.")
@_no_clobber
@_preserve
@version_option
@include_option
@exclude_option
@jobs_option
@reporting_options
def cp(names: tuple[str, ...], **flags: Any) -> None:
    """Copy files and folders between any two places.

    Sources go into the target if it is a folder or ends in a slash. FOLDER/. stands for a
    folder's content, and - for standard input or output. A target appears whole or not at all.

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
        from tensorvfs.transfer.residents import require_replaceable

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

    A source is deleted only once its copy is checked and durable, and only if it is unchanged.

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
@click.option("--delete", is_flag=True, help="Delete from the target what the source lacks.")
@click.option(
    "--max-delete",
    type=click.IntRange(0),
    metavar="N",
    help="Change nothing if more than N files would be deleted. An empty source needs it.",
)
@click.option("-u", "--update", is_flag=True, help="Keep targets that are newer than their source.")
@_checksum
@_preserve
@include_option
@exclude_option
@jobs_option
@reporting_options
def sync(source: str, target: str, **flags: Any) -> None:
    """Make one folder hold what another does.

    A file is skipped only if an earlier run found these very versions equal, or if their checksums
    agree. --delete spares what is excluded, and waits for a run with no failure. It refuses a
    source with no files, such as a disk that is not mounted, unless --max-delete allows that.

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
    """Compare two folders, or two files, on any schemes.

    It goes by stored checksums where there are any, and reads the rest. The exit status is 1 if
    anything differs or is missing, and 3 if some file could not be compared.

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
