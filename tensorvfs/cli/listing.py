"""``tvfs ls``, ``tree`` and ``stat``."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import click

from tensorvfs.base.threads import map_all
from tensorvfs.cli.arguments import URI, human_option, json_option
from tensorvfs.cli.entries import (
    as_record,
    kind,
    label,
    modified,
    print_lines,
    print_records,
    size_text,
)
from tensorvfs.cli.output import counted, human_size, print_json, printable, prints_unicode
from tensorvfs.cli.reporting import looking
from tensorvfs.files.journal import Journal
from tensorvfs.files.listing import Entry, Walker
from tensorvfs.files.matching import expand_all
from tensorvfs.filesystem_api.errors import AbortedError, NotFoundError, PermissionDeniedError

_LOOKS_AT_ONCE = 16
_ROWS_ALIGNED_AT_ONCE = 1000


@click.command()
@click.argument("uris", nargs=-1, type=URI)
@click.option("-l", "--long", is_flag=True, help="Show sizes and times.")
@click.option("-R", "--recursive", is_flag=True, help="List the contents of subfolders too.")
@click.option("-d", "--directory", is_flag=True, help="List folders themselves, not their content.")
@click.option("-t", "order", flag_value="time", help="Sort by time, newest first.")
@click.option("-S", "order", flag_value="size", help="Sort by size, largest first.")
@click.option("-r", "--reverse", is_flag=True, help="Reverse the order.")
@click.option(
    "--versions",
    is_flag=True,
    help="List every version that the bucket keeps of each file, deleted ones too, newest first.",
)
@click.option("-a", "-A", "-1", "habit", is_flag=True, hidden=True, expose_value=False)
@human_option
@json_option
def ls(
    uris: tuple[str, ...],
    long: bool,
    recursive: bool,
    directory: bool,
    order: str | None,
    reverse: bool,
    versions: bool,
    human: bool,
    as_json: bool,
) -> None:
    """List the contents of folders, or the files that match a pattern.

    If you name one folder, its entries are shown by name. Otherwise each is shown as a whole URI.
    Names that start with a dot are always shown.

    \b
    Examples:
      tvfs ls -lh s3://bucket/runs
      tvfs ls 'gs://bucket/runs/**/*.index'
      tvfs ls -R --json data
      tvfs ls --versions s3://bucket/config.json
    """
    if versions:
        from tensorvfs.cli.versions import list_versions

        if order or reverse or directory:
            raise click.UsageError("--versions cannot be combined with -t, -S, -r or -d.")
        return list_versions(uris or (".",), recursive=recursive, human=human, as_json=as_json)
    with looking() as journal:
        rows: Iterable[tuple[Entry, str]] = _named_entries(
            uris or (".",), journal, recursive, directory
        )
        if order == "time":
            rows = sorted(rows, key=lambda row: -row[0].statistics.mtime_nsec)
        elif order == "size":
            rows = sorted(
                rows, key=lambda row: 0 if row[0].is_directory else -row[0].statistics.length
            )
        if reverse:
            rows = reversed(list(rows))
        if as_json:
            print_records(as_record(*row) for row in rows)
        elif long:
            print_lines(_long_lines(rows, human))
        else:
            print_lines(label(*row) for row in rows)


def _named_entries(
    uris: tuple[str, ...], journal: Journal, recursive: bool, directory: bool
) -> Iterator[tuple[Entry, str]]:
    walker = Walker(journal.fail, max_depth=None if recursive else 1)
    for matches in expand_all(uris, journal):
        for top in matches.outermost() if recursive else matches.entries:
            is_entered = top.is_directory and not directory
            if matches.is_pattern or not is_entered:
                yield top, top.location.uri
            if is_entered and (recursive or not matches.is_pattern):
                is_bare = len(uris) == 1 and not matches.is_pattern
                for entry in walker.walk(top.location):
                    yield entry, entry.name if is_bare else entry.location.uri


def _long_lines(rows: Iterable[tuple[Entry, str]], human: bool) -> Iterator[str]:
    rest, width = iter(rows), 0
    while batch := list(islice(rest, _ROWS_ALIGNED_AT_ONCE)):
        sizes = [
            "-" if entry.is_directory else size_text(entry.statistics.length, human)
            for entry, _ in batch
        ]
        width = max(width, *map(len, sizes))
        for size, (entry, name) in zip(sizes, batch, strict=True):
            time = modified(entry)
            when = f"{time.astimezone():%Y-%m-%d %H:%M:%S}" if time else f"{'-':<10} {'-':<8}"
            yield f"{size:>{width}}  {when}  {label(entry, name)}"


@click.command()
@click.argument("uris", nargs=-1, type=URI)
@click.option(
    "-L", "--max-depth", type=click.IntRange(1), metavar="N", help="Go at most N folders deep."
)
@click.option("-s", "-h", "--sizes", is_flag=True, help="Show the size of each file.")
@json_option
def tree(uris: tuple[str, ...], max_depth: int | None, sizes: bool, as_json: bool) -> None:
    """Show the contents of folders as a tree.

    \b
    Example:
      tvfs tree -s -L 2 s3://bucket/runs
    """
    with looking() as journal:
        walker = Walker(journal.fail, max_depth)
        documents = []
        for matches in expand_all(uris or (".",), journal):
            for top in matches.outermost():
                entries = list(walker.walk(top.location)) if top.is_directory else []
                if as_json:
                    documents.append(_nested(top, entries))
                else:
                    print_lines(_drawing(top, entries, sizes))
        if as_json:
            print_json(documents)


def _nested(top: Entry, entries: list[Entry]) -> dict[str, Any]:
    root = as_record(top)
    if top.is_directory:
        root["children"] = []
    folders = {"": root}
    for entry in entries:
        record = as_record(entry)
        folders.get(entry.name.rpartition("/")[0], root)["children"].append(record)
        if entry.is_directory:
            record["children"] = []
            folders[entry.name] = record
    return root


def _drawing(top: Entry, entries: list[Entry], sizes: bool) -> Iterator[str]:
    yield label(top, top.location.uri)
    last_in = {entry.name.rpartition("/")[0]: entry for entry in entries}
    indents = {"": ""}
    branch, last_branch, trunk = (
        ("├── ", "└── ", "│   ") if prints_unicode() else ("|-- ", "`-- ", "|   ")
    )
    for entry in entries:
        folder, _, name = entry.name.rpartition("/")
        indent, is_last = indents.get(folder, ""), last_in[folder] is entry
        indents[entry.name] = indent + ("    " if is_last else trunk)
        size = f"  {human_size(entry.statistics.length)}" * (sizes and not entry.is_directory)
        yield f"{indent}{last_branch if is_last else branch}{label(entry, name)}{size}"
    if top.is_directory:
        lengths = [entry.statistics.length for entry in entries if not entry.is_directory]
        folders = counted(len(entries) - len(lengths), "folder")
        yield f"\n{folders}, {counted(len(lengths), 'file')}, {human_size(sum(lengths))}"


@click.command()
@click.argument("uris", nargs=-1, required=True, type=URI)
@json_option
def stat(uris: tuple[str, ...], as_json: bool) -> None:
    """Show the size, time and other details of files and folders.

    For an object in a store, that includes its checksums, storage class, encryption and metadata.
    The exit status is 1 if a path does not exist, and 3 if it could not be checked, as when access
    is denied.

    \b
    Example:
      tvfs stat s3://bucket/model.bin
    """
    with looking() as journal:
        entries = [entry for matches in expand_all(uris, journal) for entry in matches.entries]
        described = list(zip(entries, map_all(_details, entries, _LOOKS_AT_ONCE), strict=True))
        if as_json:
            print_json([as_record(entry) | details for entry, details in described])
        elif entries:
            click.echo("\n\n".join(_description(*each) for each in described))


def _details(entry: Entry) -> dict[str, Any]:
    filesystem, path = entry.location.filesystem, entry.location.path
    details: dict[str, Any] = {"checksums": {}, "attributes": {}}
    if not entry.is_directory:
        # A listing showed the file, which is enough.
        with suppress(AbortedError, NotFoundError, PermissionDeniedError):
            details["attributes"] = filesystem.get_attributes(path)
            details["checksums"] = dict(filesystem.get_checksums(path, entry.statistics))
    return details


def _description(entry: Entry, details: dict[str, Any]) -> str:
    length, time = entry.statistics.length, modified(entry)
    fields = {
        "uri": entry.location.uri,
        "type": kind(entry) + " (through a link)" * entry.statistics.is_symlink,
        "size": not entry.is_directory and f"{length} ({human_size(length)})",
        "modified": time and f"{time.astimezone():%Y-%m-%d %H:%M:%S %z}",
        "version": entry.statistics.version,
    }
    lines = [f"{name + ':':<9} {printable(text)}" for name, text in fields.items() if text]
    lines += (f"{name + ':':<9} {digest}" for name, digest in details["checksums"].items())
    for name, value in details["attributes"].items():
        text = ", ".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else value
        lines.append(printable(f"  {name.replace('_', ' ')}: {text}"))
    return "\n".join(lines)
