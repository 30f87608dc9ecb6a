"""Text for terminals and pipes. Names from storage never reach a terminal raw."""

from __future__ import annotations

import io
import json
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from tensorvfs.base.secrets import hide_secrets
from tensorvfs.base.text import counted, human_size, printable

if TYPE_CHECKING:
    from rich.progress import Progress, ProgressColumn

__all__ = ["counted", "human_size", "print_error", "print_json", "print_table", "printable"]

_LONGEST_LABEL = 32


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


# A progress bar goes to standard error. In a pipe it is silent and loads nothing.


@contextmanager
def byte_progress(label: str, wanted: bool = True) -> Iterator[Callable[[int, int | None], None]]:
    """Yield ``report(done_bytes, total_bytes)``, which any thread may call.

    The total may change, or be None while unknown. The bar is gone when the block ends, and
    what is printed meanwhile appears above it.
    """
    if not (wanted and sys.stderr.isatty()):
        yield lambda done, total: None
        return

    from rich import progress

    with _bar(
        progress.TaskProgressColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    ) as bar:
        task = bar.add_task(_fitted(label), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def step_progress(verbose: bool = False) -> Iterator[Callable[[str, int, int], object]]:
    """Yield ``report(step, done, total)``. With ``verbose`` each step is a line, also in a pipe."""

    def name_step(step: str, done: int, total: int) -> None:
        if verbose:
            print(f"{done + 1}/{total} {step}", file=sys.stderr)

    if verbose or not sys.stderr.isatty():
        yield name_step
        return

    from rich import progress

    with _bar(progress.MofNCompleteColumn(), progress.TimeElapsedColumn()) as bar:
        task = bar.add_task("", total=None)
        yield lambda step, done, total: bar.update(
            task, description=_fitted(step).ljust(_LONGEST_LABEL), completed=done, total=total
        )


def _fitted(label: str) -> str:
    label = printable(label)
    return label if len(label) <= _LONGEST_LABEL else "..." + label[3 - _LONGEST_LABEL :]


def _bar(*columns: ProgressColumn) -> Progress:
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=24),
        *columns,
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # Otherwise it would leave its pipe for the terminal.
    )
