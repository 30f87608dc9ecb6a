"""Runs work in threads that really overlap."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_RACE_SECONDS = 0.1


def together(count: int, work: Callable[[int], T]) -> list[T]:
    """Call ``work(number)`` in ``count`` threads that start at once and take turns often."""
    start = threading.Barrier(count)

    def run(number: int) -> T:
        start.wait()
        return work(number)

    usual_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(run, range(count)))
    finally:
        sys.setswitchinterval(usual_interval)


def rounds(at_least: int) -> Iterator[int]:
    """Count for a moment: thousands of rounds in memory, and only a few over a network."""
    deadline = time.monotonic() + _RACE_SECONDS
    number = 0
    while number < at_least or time.monotonic() < deadline:
        yield number
        number += 1


def watch(change: Callable[[int], None], look: Callable[[], None]) -> None:
    """Call ``look`` again and again, while another thread makes numbered changes."""
    done = threading.Event()

    def play(thread: int) -> None:
        try:
            if thread:
                for number in rounds(at_least=3):
                    change(number + 1)
            else:
                while not done.is_set():
                    look()
        finally:
            done.set()

    together(2, play)
