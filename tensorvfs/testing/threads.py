"""Runs work in threads that really overlap.

Python seldom switches threads within a few lines, so a plain race between them shows only by
luck. Here a thread pauses at each function call, which lets the others into every gap.
"""

from __future__ import annotations

import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tensorvfs.base.threads import Job, map_all

T = TypeVar("T")

_PAUSE_SECONDS = 1e-5
_MOST_PAUSES = 300  # A network client makes a great many calls, and has gaps enough of its own.
_setting = threading.Lock()


def together(count: int, work: Callable[[int], T]) -> list[T]:
    """Call ``work(number)`` in ``count`` threads that start at once."""
    start = threading.Barrier(count)

    def run(number: int) -> T:
        start.wait()
        with _dawdling():
            return work(number)

    return map_all(run, range(count), count)


def while_watching(look: Callable[[], None], change: Callable[[], None]) -> None:
    """Call ``change``, and have another thread ``look`` in each of its gaps."""
    done, has_looked = threading.Event(), threading.Event()

    def keep_looking() -> None:
        while not done.is_set():
            look()
            has_looked.set()
            time.sleep(_PAUSE_SECONDS)

    def await_a_look() -> None:
        has_looked.clear()
        has_looked.wait(0.002)  # No longer, since the change may rightly hold a lock.

    looking = Job(keep_looking)
    has_looked.wait(0.1)  # It may take a moment to start.
    try:
        with _dawdling(await_a_look):
            change()
    finally:
        done.set()
        looking.wait()
    looking.result()


@contextmanager
def _dawdling(pause: Callable[[], None] = lambda: time.sleep(_PAUSE_SECONDS)) -> Iterator[None]:
    pauses = itertools.count()
    profiler = sys.getprofile()

    def on_event(frame: object, event: str, argument: object) -> None:
        if event.endswith("call") and next(pauses) < _MOST_PAUSES:
            pause()

    if profiler is None:
        _set_profile(on_event)
    try:
        yield
    finally:
        if profiler is None:
            _set_profile(None)


def _set_profile(function: Callable[[object, str, object], None] | None) -> None:
    with _setting:  # Python 3.11 refuses two at once if an audit hook is installed.
        sys.setprofile(function)
