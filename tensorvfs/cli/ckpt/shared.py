"""The options and output that the checkpoint commands share."""

from __future__ import annotations

import dataclasses
import math
import shutil
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from tensorvfs.base.text import printable
from tensorvfs.cli.arguments import URI, Command, json_option
from tensorvfs.cli.output import byte_progress, print_json, print_table
from tensorvfs.errors import AlreadyExistsError
from tensorvfs.files.location import Location

_NARROWEST_NAMES = 16
_LONGEST_INTEGER = 2048
"""In bits. Python refuses to print much longer ones in decimal."""


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Make one decorator of several."""

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


selection_options = together(
    click.option(
        "--include",
        multiple=True,
        metavar="PATTERN",
        help="Only these tensors: a name, a scope, or a pattern with * and ?. May be repeated.",
    ),
    click.option("--exclude", multiple=True, metavar="PATTERN", help="Not these tensors."),
)
job_options = together(
    selection_options,
    click.option(
        "--scheduler", metavar="ADDRESS", help="Run on this Dask cluster, not on threads."
    ),
    json_option,
)


def html_options(description: str) -> Callable[[Command], Command]:
    return together(
        click.option("--html", type=URI, help=description),
        click.option("--overwrite", is_flag=True, help="Replace that page if it exists."),
    )


def page_writer(html: str | None, overwrite: bool) -> Callable[[Callable[[], str]], None]:
    """Return what stores the page, if one is wanted. A bad target fails now, before the work."""
    if html is None:
        return lambda render: None
    from tensorvfs.files.copying import write_file

    page = Location.of(html)
    if page.filesystem.guarantees.real_directories:
        page.parent.stat()
    if not overwrite and page.stat_if_exists():
        raise AlreadyExistsError("it exists; replacing it needs --overwrite", uri=page.uri)
    return lambda render: write_file(page, [render().encode()], if_absent=not overwrite)


@contextmanager
def job(label: str, scheduler: str | None) -> Iterator[dict[str, Any]]:
    """Yield a tool's ``executor`` and ``progress`` arguments."""
    with ExitStack() as stack:
        executor = None
        if scheduler:
            import logging

            from tensorvfs.runtime.dask import connect

            # Dask logs a traceback for each failure that we then report in one line.
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.ERROR)
            executor = stack.enter_context(connect(scheduler))
        yield {"executor": executor, "progress": stack.enter_context(byte_progress(label))}


def print_by_name(
    header: Sequence[str], rows: Sequence[Sequence[str]], *, right: Collection[int] = ()
) -> None:
    """Print a table whose first column is names. In a terminal they fold, so that it fits."""
    if sys.stdout.isatty():
        from tensorvfs.checkpoint.report.document import short_names

        _, *others = zip(header, *rows, strict=True)
        taken = sum(max(map(len, column)) + 2 for column in others)
        room = max(shutil.get_terminal_size().columns - taken, _NARROWEST_NAMES)
        short, folded = short_names(row[0] for row in rows), []
        for name, *cells in rows:
            *above, last = _fold(printable(short[name]), room)
            folded += [*([line, *[""] * len(cells)] for line in above), [last, *cells]]
        rows = folded
    print_table(header, rows, right=right)


def _fold(name: str, room: int) -> Iterator[str]:
    while len(name) > room:
        cut = name.rfind("/", room // 3, room) + 1 or room
        yield name[:cut]
        name = f"  {name[cut:]}"
    yield name


def print_result(result: Any, **more: Any) -> None:
    """Print a dataclass as JSON."""
    print_json(plain(more | plain(result)))


def plain(value: Any) -> Any:
    """Return what JSON can hold. It has no NaN or infinity, so those become text."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, int) and value.bit_length() > _LONGEST_INTEGER:
        return hex(value)
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, complex):
        return plain([value.real, value.imag])
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return plain(vars(value)) if dataclasses.is_dataclass(value) else value
