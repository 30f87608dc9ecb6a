"""Text for terminals and pipes. Names from storage never reach a terminal raw."""

from __future__ import annotations

import io
import json
import os
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import click

from tensorvfs.base.secrets import hide_secrets
from tensorvfs.base.text import counted, human_size, printable

__all__ = ["counted", "human_size", "print_error", "print_json", "print_table", "printable"]


def prepare_streams() -> None:
    """Let the standard streams take any text. What an encoding lacks is spelt as an escape.

    Windows would give a pipe its legacy code page and CRLF; it gets what other systems give.
    """
    for stream in (sys.stdout, sys.stderr):
        if not isinstance(stream, io.TextIOWrapper):
            continue
        if os.name == "nt" and not stream.isatty():
            encoding = stream.encoding if os.environ.get("PYTHONIOENCODING") else "utf-8"
            stream.reconfigure(encoding=encoding, errors=stream.errors, newline="\n")
        if stream.errors == "strict" or not stream.encoding.lower().startswith("utf"):
            stream.reconfigure(errors="backslashreplace")


def prints_unicode() -> bool:
    """Tell whether standard output can take box-drawing characters."""
    return (sys.stdout.encoding or "").lower().startswith("utf")


def print_json(value: Any) -> None:
    """Print one JSON document, in ASCII."""
    click.echo(json.dumps(value, indent=2 if sys.stdout.isatty() else None, allow_nan=False))


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], *, right: Collection[int] = ()
) -> None:
    """Print aligned columns; those numbered in ``right`` align to the right."""
    lines = [header, *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    layout = "  ".join(
        f"{{:{'>' if column in right else '<'}{width}}}" for column, width in enumerate(widths)
    )
    text = [layout.format(*line).rstrip() for line in lines]
    click.echo("\n".join([click.style(text[0], bold=True), *text[1:]]))


def print_error(message: object, label: str = "error") -> None:
    """Print one message on standard error."""
    colour = "red" if label == "error" else "yellow"
    prefix = click.style(f"tvfs: {label}:", fg=colour, bold=True)
    # Naming the stream lets a progress bar, which stands in for it, print this above itself.
    click.echo(f"{prefix} {printable(hide_secrets(str(message)))}", file=sys.stderr)
