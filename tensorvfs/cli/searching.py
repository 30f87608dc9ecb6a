"""``tvfs du`` and ``find``."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator

import click

from tensorvfs.cli.arguments import URI, human_option, json_option, moment, size
from tensorvfs.cli.entries import as_record, print_lines, print_records, size_text
from tensorvfs.cli.output import print_json, printable
from tensorvfs.cli.reporting import looking
from tensorvfs.files.journal import Journal
from tensorvfs.files.listing import Entry, Walker, measure
from tensorvfs.files.matching import expand_all
from tensorvfs.files.patterns import PathPattern
from tensorvfs.filesystem_api.globbing import NamePattern

_TYPES: dict[str, Callable[[Entry], bool]] = {
    "f": lambda entry: not (entry.is_directory or entry.statistics.is_symlink),
    "d": lambda entry: entry.is_real_directory,
    "l": lambda entry: entry.statistics.is_symlink,
}


@click.command()
@click.argument("uris", nargs=-1, type=URI)
@click.option(
    "-d",
    "--max-depth",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Also show the size of each subfolder, down to N levels.",
)
@click.option("-s", "--summarize", is_flag=True, hidden=True, expose_value=False)
@click.option("-c", "--total", is_flag=True, help="Print a grand total at the end.")
@human_option
@json_option
def du(uris: tuple[str, ...], max_depth: int, total: bool, human: bool, as_json: bool) -> None:
    """Show the total size of files and folders.

    It adds up the files' lengths, not the space that they take on disk. It does not follow links.

    \b
    Examples:
      tvfs du -h s3://bucket/runs
      tvfs du -h -d 1 gs://bucket | sort -h
    """
    with looking() as journal:
        trees = [
            measure(top, max_depth, journal.fail)
            for matches in expand_all(uris or (".",), journal)
            for top in matches.outermost()
        ]
        rows = [usage for tree in trees for usage in tree]
        if as_json:
            print_json(
                [{"uri": row.location.uri, "size": row.length, "files": row.files} for row in rows]
            )
            return
        lines = [(row.length, printable(row.location.uri)) for row in rows]
        if total:
            lines.append((sum(tree[-1].length for tree in trees), "total"))
        # Without the space, sort -h understands the unit.
        print_lines(f"{size_text(n, human).replace(' ', '')}\t{name}" for n, name in lines)


@click.command()
@click.argument("uris", nargs=-1, type=URI)
@click.option(
    "--name", "-name", metavar="PATTERN", help="Its own name matches this pattern, as in '*.index'."
)
@click.option(
    "--path",
    "-path",
    metavar="PATTERN",
    help="Its path within the searched folder matches, as in 'logs/**/*.txt'.",
)
@click.option(
    "--type",
    "-type",
    "kind",
    type=click.Choice(_TYPES),
    help="It is a file (f), a folder (d) or a link (l).",
)
@click.option(
    "--min-size", type=size, metavar="SIZE", help="It is a file of at least this size, as in 10MiB."
)
@click.option("--max-size", type=size, metavar="SIZE", help="It is a file of at most this size.")
@click.option(
    "--newer-than", type=moment, metavar="TIME", help="It was last changed at this time or later."
)
@click.option(
    "--older-than", type=moment, metavar="TIME", help="It was last changed before this time."
)
@click.option(
    "--max-depth",
    "-maxdepth",
    type=click.IntRange(1),
    metavar="N",
    help="Search at most N folders deep.",
)
@click.option(
    "-0", "--print0", "-print0", is_flag=True, help="End each URI with a null byte, for `xargs -0`."
)
@json_option
def find(
    uris: tuple[str, ...],
    name: str | None,
    path: str | None,
    kind: str | None,
    min_size: int | None,
    max_size: int | None,
    newer_than: int | None,
    older_than: int | None,
    max_depth: int | None,
    print0: bool,
    as_json: bool,
) -> None:
    """Search folders, and print the URIs that meet every condition.

    A TIME is an age such as 15m, 2h or 7d, or a date such as 2025-03-01 or '2025-03-01 14:30'. A
    date is in local time, unless it ends in Z or an offset. A checkpoint's shards count as changed
    when its index was.

    \b
    Examples:
      tvfs find s3://bucket/runs --name '*.index'
      tvfs find gs://bucket --min-size 1GiB --older-than 30d
      tvfs find logs --newer-than 2025-03-01 --older-than 2025-04-01
      tvfs find logs --type f -0 | xargs -0 tvfs checksum
    """
    tests = [_TYPES[kind]] if kind else []
    if name is not None:
        name_pattern = NamePattern(name)
        tests.append(lambda entry: name_pattern.matches(entry.location.name))
    if path is not None:
        path_pattern = PathPattern(path)
        tests.append(lambda entry: path_pattern.matches(entry.name))
    if min_size is not None:
        tests.append(lambda entry: not entry.is_directory and entry.statistics.length >= min_size)
    if max_size is not None:
        tests.append(lambda entry: not entry.is_directory and entry.statistics.length <= max_size)

    with looking() as journal:
        if newer_than is not None or older_than is not None:
            tests.append(_date_test(newer_than, older_than, journal))
        entries = _candidates(uris or (".",), max_depth, journal)
        found = (entry for entry in entries if all(test(entry) for test in tests))
        if as_json:
            print_records(map(as_record, found))
        elif print0 and not sys.stdout.isatty():
            sys.stdout.buffer.writelines(os.fsencode(entry.location.uri) + b"\0" for entry in found)
        else:
            print_lines(printable(entry.location.uri) for entry in found)


def _date_test(start: int | None, end: int | None, journal: Journal) -> Callable[[Entry], bool]:
    from tensorvfs.transfer.dating import Dates

    dates = Dates(journal)

    def test(entry: Entry) -> bool:
        if not (time := dates.of(entry)):  # A store's folders have none, and so no age.
            return False
        return (start is None or time >= start) and (end is None or time < end)

    return test


def _candidates(uris: tuple[str, ...], max_depth: int | None, journal: Journal) -> Iterator[Entry]:
    walker = Walker(journal.fail, max_depth)
    for matches in expand_all(uris, journal):
        for top in matches.outermost():
            if matches.is_pattern or not top.is_directory:
                yield top
            if top.is_directory:
                yield from walker.walk(top.location)
