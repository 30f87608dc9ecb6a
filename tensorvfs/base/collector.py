"""Pauses the garbage collector, for as long as any thread needs that.

h5py holds one lock while it reads a Python file, and needs that lock to free any of its objects. A
collection that starts on the thread which does the reading would therefore never end.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_YOUNG_LIMIT = 10_000

is_paused_here: ContextVar[bool] = ContextVar("is_collector_paused", default=False)
"""A job that is started under a pause holds one of its own."""


class _Pauses:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holders: set[object] = set()
        self._was_enabled = False

    def hold(self, holder: object) -> None:
        with self._lock:
            self._holders.add(holder)
            self._was_enabled |= gc.isenabled()
            gc.disable()

    def release(self, holder: object) -> None:
        with self._lock:
            self._holders.discard(holder)
            if self._was_enabled and not self._holders:
                self._was_enabled = False
                gc.enable()

    def catch_up(self) -> None:
        """Collect here, where h5py's lock can be had. Read-ahead may keep a pause up for hours."""
        if self._was_enabled and gc.get_count()[0] > _YOUNG_LIMIT:
            gc.collect(1)

    def forget_other_threads(self) -> None:
        self._lock, self._holders = threading.RLock(), set()
        self.release(None)


pauses = _Pauses()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause automatic collection until this block, and every job that it starts, has ended."""
    pauses.catch_up()
    token = is_paused_here.set(True)
    try:
        pauses.hold(id(token))
        yield
    finally:
        pauses.release(id(token))
        is_paused_here.reset(token)
