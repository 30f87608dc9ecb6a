"""A listed file or folder as text and as JSON."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import click

from tensorvfs.cli.output import human_size, printable
from tensorvfs.files.listing import Entry


def kind(entry: Entry) -> str:
    """Return ``file`` or ``directory``. A link has the kind of what it leads to."""
    return "directory" if entry.is_directory else "file"


def modified(entry: Entry) -> datetime | None:
    """Return the time of the last change. A store's folders have none."""
    try:
        seconds = entry.statistics.mtime_nsec / 1e9
        return datetime.fromtimestamp(seconds, UTC) if seconds else None
    except (OverflowError, OSError, ValueError):
        return None


def as_record(entry: Entry, name: str | None = None) -> dict[str, Any]:
    """Return what ``--json`` prints of an entry."""
    time = modified(entry)
    return {
        "uri": entry.location.uri,
        "name": name or entry.location.name,
        "type": kind(entry),
        "size": None if entry.is_directory else entry.statistics.length,
        "modified": time and time.isoformat(),
        "version": entry.statistics.version,
        "symlink": entry.statistics.is_symlink,
    }


def size_text(length: int, human: bool) -> str:
    return human_size(length) if human else str(length)


def label(entry: Entry, name: str) -> str:
    """Return a name as it is shown: a folder's ends in a slash, and a terminal gets colours."""
    text = printable(name) + ("/" if entry.is_directory and not name.endswith("/") else "")
    if (entry.is_directory or entry.statistics.is_symlink) and wants_colour():
        return click.style(text, fg="cyan" if entry.statistics.is_symlink else "blue", bold=True)
    return text


def wants_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def print_records(records: Iterable[dict[str, Any]]) -> None:
    """Print what ``print_json`` would of a list, without holding it."""
    is_indented, opening = sys.stdout.isatty(), "["
    for record in records:
        text = json.dumps([record], indent=2 if is_indented else None)
        sys.stdout.write(opening + text[1:-1].rstrip())
        opening = "," if is_indented else ", "
    click.echo("[]" if opening == "[" else "\n]" if is_indented else "]")


def print_lines(lines: Iterable[str]) -> None:
    """Print many lines, without the flush that ``click.echo`` gives each."""
    sys.stdout.writelines(f"{line}\n" for line in lines)
