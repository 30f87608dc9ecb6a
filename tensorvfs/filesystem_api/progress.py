"""How a long ``copy_file`` tells its caller of progress, through any wrappers between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_watcher: ContextVar[Callable[[int], None] | None] = ContextVar("copy_watcher", default=None)


def copied(count: int) -> None:
    """Note more bytes copied, in the thread that called ``copy_file``. It raises to cancel."""
    if watcher := _watcher.get():
        watcher(count)


@contextmanager
def watching(watcher: Callable[[int], None]) -> Iterator[None]:
    """Have ``copied`` call this, within the block."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)
