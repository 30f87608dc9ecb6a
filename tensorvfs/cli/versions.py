"""``tvfs restore`` and ``ls --versions``."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

import click

from tensorvfs.cli.arguments import URI, jobs_option, moment
from tensorvfs.cli.entries import print_lines, print_records, size_text
from tensorvfs.cli.output import byte_progress, printable
from tensorvfs.cli.reporting import changing, looking, reporting_options
from tensorvfs.files.history import find_histories
from tensorvfs.files.journal import Journal
from tensorvfs.filesystem_api import FileVersion


@click.command()
@click.argument("uri", type=URI)
@click.option(
    "--at",
    type=moment,
    metavar="TIME",
    help="Go back to this time, as in '2025-03-01 14:30', or by this long, as in 2h. A time "
    "without a zone is local.",
)
@click.option("--version-id", metavar="ID", help="Go back to this version of a file.")
@click.option("--delete", is_flag=True, help="With --at, delete the files that did not exist then.")
@jobs_option
@reporting_options
def restore(
    uri: str,
    at: int | None,
    version_id: str | None,
    delete: bool,
    jobs: int | None,
    **reporting: bool,
) -> None:
    """Bring back deleted or overwritten files from a bucket's versions.

    With --at, a file, a folder or the matches of a pattern get the content that they had at that
    time. Without it, a file gets its previous version, and a folder gets back the files that were
    deleted last. A checkpoint is restored whole, whether you name its prefix or one of its files.
    For an overwritten step of Hugging Face's Trainer, name its folder and a time.

    The old content is copied to a new version. No version is deleted, so another restore can undo
    this one. `tvfs ls --versions` shows what there is to restore.

    \b
    Examples:
      tvfs restore s3://bucket/config.json
      tvfs restore s3://bucket/runs/7 --dry-run
      tvfs restore gs://bucket/runs/7 --at '2025-03-01 14:30' --delete
    """
    from tensorvfs.transfer import restoring

    if at is not None and version_id is not None:
        raise click.UsageError("Give --at or --version-id, and not both.")
    if delete and at is None:
        raise click.UsageError("--delete needs --at.")
    is_shown = not (reporting["quiet"] or reporting["dry_run"])
    with (
        changing(uri, ("restore", "delete"), **reporting) as journal,
        byte_progress("Restoring", is_shown) as report,
    ):
        restoring.restore(
            uri,
            journal,
            at_nsec=at,
            version_id=version_id,
            delete=delete,
            jobs=jobs,
            on_progress=report,
        )


def list_versions(uris: tuple[str, ...], *, recursive: bool, human: bool, as_json: bool) -> None:
    """Print the history of each file, newest first."""
    with looking() as journal:
        records = _records(uris, recursive, journal)
        if as_json:
            print_records(records)
        else:
            print_lines(_lines(list(records), human))


def _records(uris: tuple[str, ...], recursive: bool, journal: Journal) -> Iterator[dict[str, Any]]:
    for uri in uris:
        with journal.attempt(uri):
            found = find_histories(uri, recursive=recursive)
            is_bare = len(uris) == 1 and not (found.is_file or found.is_pattern)
            for name, history in sorted(found.histories.items()):
                whole = found.folder.child(name).uri
                names = {"uri": whole, "name": name if is_bare else whole}
                if not history:
                    unknown = dict.fromkeys(("size", "modified", "version_id"))
                    yield names | {"type": "directory", **unknown, "current": False}
                for place, version in enumerate(history):
                    yield names | _details(version) | {"current": not place}


def _details(version: FileVersion) -> dict[str, Any]:
    time = None
    if version.time_nsec is not None:
        time = datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=version.time_nsec // 10**6)
    return {
        "type": "file" if version.statistics else "deletion",
        "size": version.statistics.length if version.statistics else None,
        "modified": time and time.isoformat(timespec="milliseconds"),
        "version_id": version.id or None,
    }


def _lines(records: list[dict[str, Any]], human: bool) -> Iterator[str]:
    sizes = ["-" if each["size"] is None else size_text(each["size"], human) for each in records]
    ids = [printable(each["version_id"] or "-") for each in records]
    size_width, id_width = (max(map(len, column), default=0) for column in (sizes, ids))
    for each, size, id in zip(records, sizes, ids, strict=True):
        time = each["modified"] and datetime.fromisoformat(each["modified"]).astimezone()
        # One word with its zone, so that it can be pasted into --at on any machine.
        when = time.isoformat(timespec="milliseconds") if time else "-"
        states = {"file": "current" if each["current"] else "old", "deletion": "deleted"}
        state, name = states.get(each["type"], "-"), printable(each["name"])
        yield f"{size:>{size_width}}  {when:<29}  {id:<{id_width}}  {state:<7}  {name}"
