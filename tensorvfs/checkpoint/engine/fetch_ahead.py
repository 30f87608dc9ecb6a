"""Prefetches tensors for a loop that asks for one at a time.

The guess is that the loop will next want the unread tensors that are listed after the last one
that it had to wait for. Prefetching starts small and grows with what the loop has read, so reading
a few tensors stays cheap. A tensor that is not held, for whatever reason, is read on the spot, and
only that read raises.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import islice

from tensorvfs.base.forks import PerProcess, when_dropped
from tensorvfs.base.threads import Job
from tensorvfs.checkpoint.engine.source import Source
from tensorvfs.checkpoint.model.arrays import Array
from tensorvfs.checkpoint.model.dtypes import VARIANT, DType
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.checkpoint.model.names import OBJECT_GRAPH_KEY
from tensorvfs.errors import DataLossError, InvalidArgumentError, UnimplementedError
from tensorvfs.filesystem_api.options import parse_size
from tensorvfs.filesystem_api.splitting import reads_are_cheap

DEFAULT_BUDGET = 256 << 20
BUDGET_VARIABLE = "TENSORVFS_FETCH_AHEAD"

_GROWTH = 4
"""Prefetching costs at most this many times what the loop would have cost without it."""
_BATCHES_PER_BUDGET = 4
_SHORT_STEP = 8
"""A loop that moves forward by up to this many names is taken to go in order."""
_REPEATS_OF_A_NEW_PASS = 4
"""Fewer repeated names in a row may be tied weights, or a scale that every layer shares."""
_NEIGHBOURHOOD = 64
_SMALL_TENSOR = 4 << 10
_PATIENCE_SECONDS = 1.0
_SWEEP_SECONDS = 10.0


def budget_of(setting: int | str | None) -> int:
    """Return the bytes that an argument stands for; for None, the environment's or the default."""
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
    """Starts at the second tensor that is read. Threads share it; a forked child starts anew."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        super().__init__()

    def _renew(self) -> None:
        self._lock = threading.Lock()
        self._loop: _Loop | None = None
        self._first: str | None = None
        self._readers = 0
        self._is_idle = False

    def read(self, source: Source, name: str) -> Array:
        """Return an array that no other call gets."""
        with self._lock:
            self._is_idle = False
            loop = self._loop or self._begin_at_second(source, name)
            batch = loop.take(name) if loop else None
            if batch and (array := batch.arrays.pop(name, None)) is not None:
                return array
            self._readers += 1
        try:
            from tensorvfs.checkpoint.engine.assembling import read_tensors

            if batch:
                batch.done.wait()
                if (array := batch.arrays.pop(name, None)) is not None:
                    return array
            return read_tensors(source, [name])[name]
        except DataLossError:
            if source.index.defers_checks:  # What is held may lie under the checksum that failed.
                self.close()
            raise
        finally:
            with self._lock:
                self._readers -= 1
                self._is_idle = False

    def release_files(self) -> None:
        """Have the reads under way close the files that they leave open."""
        if loop := self._loop:
            for batch in list(loop.running):
                batch.closes_files = True

    def close(self) -> None:
        """Free all that is held. A later read begins anew."""
        with self._lock:
            loop, self._loop, self._first = self._loop, None, None
        if loop:
            loop.abandon()

    def close_if_idle(self) -> bool:
        """Close unless a tensor was read since the last call. Return whether nothing is held."""
        with self._lock:
            was_idle, self._is_idle = self._is_idle and not self._readers, True
        if was_idle:
            self.close()
        return self._loop is None

    def _begin_at_second(self, source: Source, name: str) -> _Loop | None:
        if not self.budget or name in (OBJECT_GRAPH_KEY, self._first):
            return None
        if self._first is None:
            self._first = name
        else:
            self._loop = _Loop(source, self.budget, self._first)
            sweeper.watch(self)
        return self._loop


class _Loop:
    """The tensors that are held for one loop. Its owner holds a lock around every use."""

    def __init__(self, source: Source, budget: int, first: str) -> None:
        self._names, self._places = list(source.index.specs), source.places
        self._source, self._budget = copy(source), budget
        self._is_local = reads_are_cheap(source.hints)
        self._call_cost = _SMALL_TENSOR if self._is_local else source.hints.max_gap
        """What a read of its own costs besides its bytes, in bytes."""
        self.running: set[_Batch] = set()
        self.abandon = when_dropped(self, partial(_abandon, self._source, self.running))
        self._held: dict[str, _Batch] = {}
        self._held_bytes = self._low_water = 0
        self._begin_pass()
        self._missed(first)

    def take(self, name: str) -> _Batch | None:
        """Return the batch that has a tensor or is reading it, and prefetch more if it is time."""
        if batch := self._held.pop(name, None):
            size = batch.sizes[name]
            self._held_bytes -= size
            self._credit += _GROWTH * (size + self._call_cost)
            if self._repeats:
                self._repeats.clear()
            if self._held_bytes > self._low_water and name in batch.arrays:
                return batch
        elif self._is_wanted[self._places[name]]:
            self._missed(name)
        else:
            self._repeated(name)
        self._top_up()
        return batch

    def _begin_pass(self) -> None:
        self._is_wanted = bytearray(b"\1") * len(self._names)
        """By place in the listing: whether a tensor is neither read in this pass nor held."""
        for name in self._held:
            self._is_wanted[self._places[name]] = False
        self._wanted = len(self._names) - len(self._held)
        self._repeats: dict[str, None] = {}
        self._credit = self._next = self._short_steps = 0
        self._last_miss = len(self._names)

    def _repeated(self, name: str) -> None:
        self._repeats[name] = None
        # A new pass looks at all that is held, so the more that is, the more calls share the work.
        if len(self._repeats) >= _REPEATS_OF_A_NEW_PASS + len(self._held) // 256:
            names = list(self._repeats)
            self._begin_pass()
            for each in names:
                self._missed(each)

    def _missed(self, name: str) -> None:
        place = self._places[name]
        self._repeats.clear()
        self._is_wanted[place] = False
        self._wanted -= 1
        size = self._source.footprint(name)
        self._credit += _GROWTH * (size + self._call_cost)
        is_short = 0 < place - self._last_miss <= _SHORT_STEP
        self._short_steps = self._short_steps + 1 if is_short else 0
        self._last_miss, self._next = place, place + 1
        room = self._budget - self._held_bytes
        is_crowded_out = size <= self._budget and room < max(size, self._batch_limit)
        if self._short_steps > 1 and is_crowded_out and not self.running:
            self._drop_held()  # The loop goes in order, and has passed these by.

    def _drop_held(self) -> None:
        for name in self._held:
            self._is_wanted[self._places[name]] = True
        self._wanted += len(self._held)
        self._held.clear()
        self._held_bytes = 0

    @property
    def _batch_limit(self) -> int:
        return self._budget // _BATCHES_PER_BUDGET

    def _top_up(self) -> None:
        if self._budget - self._held_bytes >= self._batch_limit // 2:
            while sizes := self._next_batch():
                if not self._is_local:
                    self._add_neighbours(sizes)
                total = sum(sizes.values())
                # Small tensors on a disk cost only Python's time, which a second thread adds to.
                is_inline = self._is_local and total < _SMALL_TENSOR * len(sizes)
                batch = _Batch(self._source, sizes, self.running, is_inline=is_inline)
                self._held.update(dict.fromkeys(sizes, batch))
                self._held_bytes += total
                self._credit -= total
        self._low_water = self._held_bytes - self._held_bytes // _BATCHES_PER_BUDGET

    def _next_batch(self) -> dict[str, int]:
        """Claim as many of the next wanted tensors as the credit and the budget allow."""
        room = min(self._budget - self._held_bytes, self._credit)
        limit, total = min(room, self._batch_limit), 0
        sizes: dict[str, int] = {}
        specs, is_wanted, place = self._source.index.specs, self._is_wanted, self._next
        measured, size = None, 0  # Neighbours often share a spec, and then a size.
        for _ in range(self._wanted):
            if (place := is_wanted.find(True, place)) < 0:
                if self._short_steps:  # A loop in order will not come back to the start.
                    place = len(is_wanted)
                    break
                place = is_wanted.find(True)
            name = self._names[place]
            if (spec := specs[name]) is not measured:
                measured, size = spec if spec.dtype.size else None, self._source.footprint(name)
            if size <= self._budget and spec.dtype is not VARIANT and name != OBJECT_GRAPH_KEY:
                if (total := total + size) > (limit if sizes else room):
                    break
                sizes[name] = size
            is_wanted[place] = False
            self._wanted -= 1
        self._next = place
        return sizes

    def _add_neighbours(self, sizes: dict[str, int]) -> None:
        """Claim small tensors that are wanted soon, if one request gets them with the batch's."""
        source, gap = self._source, self._call_cost
        room = min(self._budget - self._held_bytes - sum(sizes.values()), gap)

        def regions(name: str) -> set[tuple[str, int]]:
            return {(chunk.file, chunk.offset // gap) for chunk in source.index.chunks(name)[:1]}

        with suppress(Malformed, UnimplementedError):
            last = (name for name in islice(reversed(sizes), _NEIGHBOURHOOD) if sizes[name] < gap)
            requested = set().union(*map(regions, last))
            for place in range(self._next, min(self._next + _NEIGHBOURHOOD, len(self._names))):
                name = self._names[place]
                is_small = self._is_wanted[place] and (size := source.footprint(name)) <= room
                if is_small and source.index.specs[name].dtype.size and regions(name) & requested:
                    sizes[name], room = size, room - size
                    self._is_wanted[place] = False
                    self._wanted -= 1


class _Batch:
    """Starts reading at once, and raises nothing: a tensor that cannot be read is left out."""

    def __init__(
        self, source: Source, sizes: dict[str, int], running: set[_Batch], *, is_inline: bool
    ) -> None:
        # The caller does all importing, since a fork in the midst of one leaves its lock held.
        from tensorvfs.checkpoint.engine.assembling import read_tensors

        names = list(sizes)
        for dtype in _distinct_types(source, names):
            with suppress(UnimplementedError):
                _ = dtype.dtype  # The first use of some imports ml_dtypes.
        self.sizes = sizes
        self.arrays: dict[str, Array] = {}
        self.closes_files = False
        self.done = threading.Event()

        def read() -> None:
            try:
                with suppress(Exception):  # Whoever asks for a tensor reads it again, and is told.
                    self.arrays = read_tensors(source, names, lambda name, error: None)
                running.discard(self)
                if self.closes_files:
                    source.files.close()
            finally:
                self.done.set()

        running.add(self)
        if is_inline:
            read()
        else:
            Job(read)


def _distinct_types(source: Source, names: Sequence[str]) -> list[DType]:
    specs = source.index.specs
    return list({id(dtype := specs[name].dtype): dtype for name in names}.values())


def _abandon(source: Source, running: set[_Batch]) -> None:
    """Start no more requests, and wait for those under way, unless they stall."""
    batches = list(running)
    for batch in batches:
        batch.closes_files = True
    source.is_abandoned = True
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for batch in batches:
        batch.done.wait(max(deadline - time.monotonic(), 0))


class _Sweeper(PerProcess):
    """Frees what is held for loops that have ended. Its thread runs only while there are any."""

    def _renew(self) -> None:
        self._lock = threading.Lock()
        self._watched: weakref.WeakSet[FetchAhead] = weakref.WeakSet()
        self._is_running = False

    def watch(self, ahead: FetchAhead) -> None:
        with self._lock:
            self._watched.add(ahead)
            was_running, self._is_running = self._is_running, True
        if not was_running:
            Job(partial(self._run, threading.get_ident()))

    def sweep(self) -> bool:
        """Return whether anything is left to watch."""
        with self._lock:
            watched, self._watched = self._watched, weakref.WeakSet()
        holding = [ahead for ahead in watched if not ahead.close_if_idle()]
        with self._lock:
            self._watched.update(holding)
            self._is_running = bool(self._watched)
            return self._is_running

    def _run(self, starter: int) -> None:
        if threading.get_ident() == starter:  # No thread could be started.
            self._is_running = False
            return
        time.sleep(_SWEEP_SECONDS)
        while self.sweep():
            time.sleep(_SWEEP_SECONDS)


sweeper = _Sweeper()
