"""A progress bar on standard error. In a pipe it is silent and loads nothing."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tensorvfs.cli.output import printable

_LONGEST_LABEL = 32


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
    from rich.console import Console

    label = printable(label)
    if len(label) > _LONGEST_LABEL:
        label = "..." + label[3 - _LONGEST_LABEL :]
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=24),
        progress.TaskProgressColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # Otherwise it would leave its pipe for the terminal.
    ) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
