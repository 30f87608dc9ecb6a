"""What the file commands print of their work, and the exit status that follows from it."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from tensorvfs.cli.arguments import Command, json_option
from tensorvfs.cli.outcome import exit_status
from tensorvfs.cli.output import counted, human_size, print_error, print_json, printable
from tensorvfs.errors import OpError
from tensorvfs.files.journal import Change, Failure, Journal

_PAST = {
    "copy": "copied",
    "move": "moved",
    "restore": "restored",
    "delete": "deleted",
    "create": "created",
}
_MOST_NAMED_FAILURES = 10


def reporting_options(command: Command) -> Command:
    """Add the options that ``changing`` takes."""
    for option in (
        json_option,
        click.option("-q", "--quiet", is_flag=True, help="Print only errors."),
        click.option("-v", "--verbose", is_flag=True, help="Print a line for each file."),
        click.option(
            "--dry-run",
            "--dryrun",
            is_flag=True,
            help="Show what would change, without changing anything.",
        ),
    ):
        command = option(command)
    return command


@contextmanager
def looking() -> Iterator[Journal]:
    """Yield a journal that prints each failure. After any, the command fails."""
    journal = Journal(listener=_print_trouble)
    yield journal
    if journal.failures:
        raise click.exceptions.Exit(exit_status(each.error for each in journal.failures))


@contextmanager
def changing(
    subject: str,
    actions: Sequence[str] = ("copy", "move", "delete", "create"),
    /,
    *,
    dry_run: bool,
    verbose: bool,
    quiet: bool,
    as_json: bool,
) -> Iterator[Journal]:
    """As ``looking``, for a command that changes files: it ends with a summary.

    Its JSON has a list for each of the ``actions``.
    """

    def listen(event: Change | Failure | str) -> None:
        if isinstance(event, Failure):  # A missing bucket need not be reported for every file.
            repeats[event.error.message] += 1
            if repeats[event.error.message] <= _MOST_NAMED_FAILURES or verbose:
                _print_trouble(event)
        elif isinstance(event, str):
            _print_trouble(event)
        elif (verbose or dry_run) and not (quiet or as_json):
            arrow = f" -> {event.target}" if event.target else ""
            arrow += f" to version {event.version_id}" if event.version_id else ""
            verb = f"would {event.action}" if dry_run else _PAST[event.action]
            print(printable(f"{verb} {event.subject}{arrow}"), flush=not dry_run)

    repeats: Counter[str] = Counter()
    journal = Journal(dry_run, listen, keeps_changes=as_json)
    start = time.monotonic()
    try:
        yield journal
    except OpError as error:
        journal.fail(subject, error)
    if as_json:
        print_json(_as_json(journal, actions))
    elif not quiet and (journal.totals or journal.skipped or not journal.failures):
        click.echo(_summary(journal, time.monotonic() - start))
    if journal.failures:
        if len(journal.failures) > 1 or journal.totals or journal.skipped:
            print_error(_name_failures(journal.failures))
        raise click.exceptions.Exit(exit_status(each.error for each in journal.failures))


def _print_trouble(event: Change | Failure | str) -> None:
    if isinstance(event, str):
        print_error(event, "warning")
    elif isinstance(event, Failure):
        error = event.error
        print_error(f"{error.uri or event.subject}: {error.message}")


def _summary(journal: Journal, seconds: float) -> str:
    parts = []
    for action, past in _PAST.items():
        files, size, folders = (
            journal.totals[action, each] for each in ("files", "bytes", "folders")
        )
        things = [f"{counted(files, 'file')} ({human_size(size)})"] if files else []
        if folders:
            things.append(counted(folders, "folder"))
        if things:
            parts.append(f"{f'would {action}' if journal.dry_run else past} {' and '.join(things)}")
    text = ", ".join(parts) or ("nothing changed" if journal.failures else "nothing to do")
    if parts and not journal.dry_run:
        text += f" in {seconds:.1f} s"
    if journal.skipped:
        text += f"; {counted(journal.skipped, 'file')} skipped"
    return text[0].upper() + text[1:]


def _name_failures(failures: list[Failure]) -> str:
    names = sorted(str(failure.subject) for failure in failures)
    more = len(names) - _MOST_NAMED_FAILURES
    listed = ", ".join(names[:_MOST_NAMED_FAILURES]) + (
        f" and {more:,} more (see -v)" if more > 0 else ""
    )
    return f"{len(names):,} failed: {listed}"


def _as_json(journal: Journal, actions: Sequence[str]) -> dict[str, Any]:
    def describe(change: Change) -> dict[str, Any]:
        target = {"target": str(change.target)} if change.target else {}
        version = {"version_id": change.version_id} if change.version_id else {}
        return {"uri": str(change.subject), **target, **version, "size": change.length}

    changes = sorted(journal.changes, key=lambda change: str(change.subject))
    return {
        "dry_run": journal.dry_run,
        **{
            _PAST[action]: [describe(change) for change in changes if change.action == action]
            for action in actions
        },
        "skipped": journal.skipped,
        "failed": [
            {
                "uri": str(failure.subject),
                "error": type(failure.error).__name__,
                "message": failure.error.message,
            }
            for failure in journal.failures
        ],
        "warnings": journal.warnings,
    }
