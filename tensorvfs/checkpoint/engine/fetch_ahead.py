"""Serves a loop that asks for one tensor at a time, by fetching ahead of it within a budget."""

from __future__ import annotations

import os
import threading
from functools import partial
from typing import TYPE_CHECKING

from tensorvfs.base.forks import PerProcess, when_dropped
from tensorvfs.checkpoint.engine.background import Batch, abandon
from tensorvfs.checkpoint.engine.loop import Loop
from tensorvfs.checkpoint.engine.source import Source
from tensorvfs.checkpoint.engine.sweeper import sweeper
from tensorvfs.checkpoint.model.names import OBJECT_GRAPH_KEY
from tensorvfs.errors import InvalidArgumentError
from tensorvfs.filesystem_api.options import parse_size

if TYPE_CHECKING:
    from tensorvfs.checkpoint.model.arrays import Array

DEFAULT_BUDGET = 256 << 20
BUDGET_VARIABLE = "TENSORVFS_FETCH_AHEAD"


def budget_of(setting: int | str | None) -> int:
    """Give the bytes that an argument stands for; for None, the environment's or the default."""
    name = "fetch_ahead"
    if setting is None:
        name, setting = BUDGET_VARIABLE, os.environ.get(BUDGET_VARIABLE) or DEFAULT_BUDGET
    try:
        budget = parse_size(setting) if isinstance(setting, str) else setting
    except ValueError as error:
        raise InvalidArgumentError(f"{name}: {error}") from error
    if budget is True or budget < 0:
        raise InvalidArgumentError(f"{name} must be a size in bytes, or 0 for none, not {budget}")
    return int(budget)


class FetchAhead(PerProcess):
    """Starts at the second tensor that is asked for. Threads share it; a forked child starts anew.

    An array is handed out once. A tensor that is not held, for whatever reason, is read on the
    spot, and only that read raises.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        super().__init__()

    def _renew(self) -> None:
        self._lock = threading.Lock()
        self._loop: Loop | None = None
        self._running: list[Batch] = []
        self._stops_when_dropped = False
        self._previous: str | None = None
        """The last name that began no loop, or that the loop had been given before."""
        self._readers = 0
        self._is_idle = False

    def read(self, source: Source, name: str) -> Array:
        with self._lock:
            self._is_idle = False
            loop = self._loop
            if loop and (batch := loop.held.pop(name, None)):
                loop.forecast.asked[name] = self._previous = None
                loop.held_bytes -= loop.sizes.pop(name)
                if loop.held_bytes <= loop.low_water or not batch.is_done:
                    loop.top_up(self.budget)
                if (array := batch.arrays.pop(name, None)) is not None:
                    return array
            else:
                batch = None
                self._note_miss(source, name)
            self._readers += 1
        try:
            return _finish(source, name, batch)
        finally:
            with self._lock:
                self._readers -= 1
                self._is_idle = False

    def release_files(self) -> None:
        """Have the reads under way close the files that they leave open."""
        for batch in list(self._running):
            batch.closes_files = True

    def close(self) -> None:
        """Let go of all that is held. A later read begins anew."""
        with self._lock:
            self._loop = self._previous = None
            running, self._running[:] = list(self._running), []
        abandon(running)

    def close_if_idle(self) -> bool:
        """Close unless a tensor was read since the last call; tell whether nothing is held."""
        with self._lock:
            was_idle, self._is_idle = self._is_idle and not self._readers, True
        if was_idle:
            self.close()
        return self._loop is None

    def _note_miss(self, source: Source, name: str) -> None:
        if not self.budget or name == OBJECT_GRAPH_KEY:
            return
        loop, previous, self._previous = self._loop, self._previous, None
        if loop is None or name in loop.forecast.asked:
            # It takes two names to begin a loop, or a second pass. One may be a tied weight.
            if previous is None or previous == name:
                self._previous = name
                return
            loop = self._begin(source, previous)
        loop.missed(name)
        loop.top_up(self.budget)

    def _begin(self, source: Source, first: str) -> Loop:
        if self._loop:
            self._loop.restart()
        else:
            self._loop = Loop(source, self._running)
            sweeper.watch(self)
        if not self._stops_when_dropped:
            self._stops_when_dropped = True
            when_dropped(self, partial(abandon, self._running))
        self._loop.missed(first)
        return self._loop


def _finish(source: Source, name: str, batch: Batch | None) -> Array:
    from tensorvfs.checkpoint.engine.assembling import read_tensors

    if batch:
        batch.wait()
        if (array := batch.arrays.pop(name, None)) is not None:
            return array
    return read_tensors(source, [name])[name]
