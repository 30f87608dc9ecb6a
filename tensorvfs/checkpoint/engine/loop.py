"""The tensors that are held for a loop: how many to fetch, and which to give up."""

from __future__ import annotations

from contextlib import suppress
from itertools import filterfalse, islice

from tensorvfs.checkpoint.engine.background import Batch
from tensorvfs.checkpoint.engine.forecast import Forecast
from tensorvfs.checkpoint.engine.source import Source
from tensorvfs.checkpoint.model.dtypes import VARIANT
from tensorvfs.checkpoint.model.names import OBJECT_GRAPH_KEY
from tensorvfs.errors import DataLossError, UnimplementedError
from tensorvfs.filesystem_api.splitting import reads_are_cheap

_GROWTH = 4
"""What is fetched ahead is at most this many times what the loop has cost, which bounds waste."""
_BATCHES_PER_BUDGET = 4
_NEIGHBOURHOOD = 256
_SMALL = 4 << 10


class Loop:
    """Its owner takes tensors out, and holds a lock around every use."""

    def __init__(self, source: Source, running: list[Batch]) -> None:
        self.forecast = Forecast(source.index.specs)
        self.held: dict[str, Batch] = {}
        self.sizes: dict[str, int] = {}
        """Those of the held tensors."""
        self.held_bytes = 0
        self.low_water = 0
        """When no more than this is held, it is time to fetch again."""
        self._source, self._running = source, running
        self._credit = 0
        self._settled_calls = self._settled_bytes = 0

    def restart(self) -> None:
        """Begin another pass, which has to earn its own credit."""
        self.forecast.asked.clear()
        self._credit = self._settled_calls = 0
        self._settled_bytes = self.held_bytes

    def missed(self, name: str) -> None:
        """Take note of a tensor that the caller reads itself."""
        self.forecast.asked[name] = None
        self.forecast.missed(name)
        self._credit += _GROWTH * self._source.footprint(name)

    def top_up(self, budget: int) -> None:
        """Start on as many of the upcoming tensors as the credit and the budget allow."""
        self._settle()
        if budget - self.held_bytes < min(self._credit, budget // 2):
            self._drop_strays()
        if budget - self.held_bytes >= budget // (2 * _BATCHES_PER_BUDGET):
            self._running[:] = [batch for batch in self._running if not batch.is_done]
            while sizes := self._choose(budget):
                self._add_neighbours(sizes, budget)
                fetched = sum(sizes.values())
                # Small tensors on a disk cost only Python's time, which a second thread adds to.
                is_inline = reads_are_cheap(self._source.hints) and fetched < _SMALL * len(sizes)
                self._running.append(Batch(self._source, list(sizes), is_inline=is_inline))
                self.held.update(dict.fromkeys(sizes, self._running[-1]))
                self.sizes.update(sizes)
                self.held_bytes += fetched
                self._credit -= fetched
        self._settled_bytes = self.held_bytes
        self.low_water = self.held_bytes - self.held_bytes // _BATCHES_PER_BUDGET

    def _settle(self) -> None:
        """Earn credit for the calls since the last time. Each would have cost a read of its own."""
        calls = len(self.forecast.asked) - self._settled_calls
        taken = self._settled_bytes - self.held_bytes
        self._credit += _GROWTH * (taken + calls * self._source.hints.max_gap)
        self._settled_calls += calls

    def _drop_strays(self) -> None:
        passed, far = self.forecast.astray(self.held)
        small = self._source.hints.max_gap  # Fetching these again would cost more than they hold.
        for name in passed + [name for name in far if self.sizes[name] > small]:
            if self.held[name].is_done:
                self.held.pop(name).arrays.pop(name, None)
                self.held_bytes -= (size := self.sizes.pop(name))
                self._credit -= size

    def _choose(self, budget: int) -> dict[str, int]:
        """Give the next batch, with the sizes of its tensors."""
        room, total = min(budget - self.held_bytes, self._credit), 0
        limit = min(room, budget // _BATCHES_PER_BUDGET)
        sizes: dict[str, int] = {}
        specs, footprint = self._source.index.specs, self._source.footprint
        measured, size = None, 0  # Neighbours often share a spec, and then a size.
        for name in self.forecast.upcoming(self.held):
            if (spec := specs[name]) is not measured:
                measured, size = None, footprint(name)
                if size > budget or spec.dtype is VARIANT or name == OBJECT_GRAPH_KEY:
                    continue
                measured = spec if spec.dtype.size else None
            if (total := total + size) > (limit if sizes else room):
                break
            sizes[name] = size
        return sizes

    def _add_neighbours(self, sizes: dict[str, int], budget: int) -> None:
        """Take along small tensors that come soon, if they lie beside those of a batch.

        Names and bytes may be in different orders, and these cost no request of their own now.
        """
        source, gap = self._source, self._source.hints.max_gap
        if reads_are_cheap(source.hints):
            return
        room = min(budget - self.held_bytes - sum(sizes.values()), gap)
        following = filterfalse(sizes.__contains__, self.forecast.upcoming(self.held))
        with suppress(DataLossError, UnimplementedError):
            last = [name for name in islice(reversed(sizes), _NEIGHBOURHOOD) if sizes[name] < gap]
            beside = [chunk for name in last for chunk in source.chunks(name)[:1]]
            for name in list(islice(following, _NEIGHBOURHOOD)):
                size = source.footprint(name)
                if (
                    size <= room
                    and name != OBJECT_GRAPH_KEY
                    and any(
                        one.file == other.file and abs(one.offset - other.offset) <= gap
                        for one in source.chunks(name)[:1]
                        for other in beside
                    )
                ):
                    sizes[name], room = size, room - size
