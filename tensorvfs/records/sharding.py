"""Which records each of several readers gets, in which order, and how it finds its place again.

Each epoch the files are put in order and dealt out to the ranks, and by each rank to its workers.
A reader takes its files a group at a time, and shuffles the group's records block by block. No
block depends on an earlier one, so two numbers say where in an epoch a reader is. Users store those
numbers, so the order that they refer to must never change.
"""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple, TypeVar

import numpy as np

from tensorvfs.files.location import Location
from tensorvfs.filesystem_api.errors import InvalidArgumentError
from tensorvfs.records.reader import read_records

Item = TypeVar("Item")

_FILES_MIXED = 8


class Position(NamedTuple):
    """Where a reader goes on: in which group of its files, after how many of their records."""

    epoch: int
    group: int = 0
    records: int = 0


class _Share(NamedTuple):
    """The records ``[start::step]`` of a file."""

    uri: str
    start: int = 0
    step: int = 1


@dataclass(frozen=True)
class Sharding:
    """One rank's view of a dataset. A ``shuffle_buffer`` of 0 keeps files and records in order."""

    uris: tuple[str, ...]
    shuffle_buffer: int
    seed: int
    rank: int
    world_size: int
    repeat: bool
    salvage: bool

    def read(
        self, worker: int, workers: int, start: Position
    ) -> Generator[tuple[bytes, Position], None, None]:
        """Yield a worker's records, each with the position that follows it."""
        while True:
            is_empty = start == Position(start.epoch)
            for each in self._read_epoch(worker, workers, start):
                is_empty = False
                yield each
            if not self.repeat:
                return
            if is_empty:
                raise InvalidArgumentError(
                    f"worker {worker} of rank {self.rank} has no records to repeat: a file is "
                    "empty, or there are more readers than records"
                )
            start = Position(start.epoch + 1)

    def _read_epoch(
        self, worker: int, workers: int, start: Position
    ) -> Iterator[tuple[bytes, Position]]:
        epoch, first_group, done = start
        shares = self._shuffled([_Share(uri) for uri in self.uris], epoch)
        shares = _deal(_deal(shares, self.rank, self.world_size), worker, workers)
        size = _FILES_MIXED if self.shuffle_buffer else 1
        groups = [shares[first : first + size] for first in range(0, len(shares), size)]
        for group in range(first_group, len(groups)):
            with closing(self._read_in_turn(groups[group])) as records:
                rest = self._shuffled_after(done, records, epoch, self.rank, worker, group)
                for number, record in enumerate(rest, done + 1):
                    yield record, Position(epoch, group, number)
            done = 0

    def _read_in_turn(self, shares: Iterable[_Share]) -> Generator[bytes, None, None]:
        with ExitStack() as opened:
            turns: deque[Iterator[bytes]] = deque()
            for uri, start, step in shares:
                records = read_records(Location.of(uri), salvage=self.salvage)
                turns.append(islice(opened.enter_context(closing(records)), start, None, step))
            while turns:
                if (record := next(turns[0], None)) is None:
                    turns.popleft()
                else:
                    yield record
                    turns.rotate(-1)

    def _shuffled_after(self, done: int, records: Iterator[bytes], *key: int) -> Iterator[bytes]:
        """Shuffle block by block, leaving out the first ``done`` records of the result."""
        if not self.shuffle_buffer:
            _require_reached(done, sum(1 for _ in islice(records, done)))
            yield from records
            return
        first_block, within = divmod(done, self.shuffle_buffer)
        _require_reached(done - within, sum(1 for _ in islice(records, done - within)))
        for number in count(first_block):
            block = list(islice(records, self.shuffle_buffer))
            _require_reached(within, len(block))
            if not block:
                return
            yield from self._shuffled(block, *key, number)[within:]
            del block  # Or two would be held while the next is read.
            within = 0

    def _shuffled(self, items: list[Item], *key: int) -> list[Item]:
        if not self.shuffle_buffer:
            return items
        digest = hashlib.sha256(repr((self.seed, *key)).encode()).digest()
        # numpy promises that this generator, unlike its newer ones, gives the same for ever.
        order = np.random.RandomState(np.frombuffer(digest, "<u4")).permutation(len(items))
        return [items[index] for index in order.tolist()]


def _require_reached(wanted: int, found: int) -> None:
    if found < wanted:
        raise InvalidArgumentError(
            "the files hold fewer records than had been read when the state was taken, so they "
            "have changed since"
        )


def _deal(shares: Sequence[_Share], reader: int, readers: int) -> list[_Share]:
    """Return a reader's part: whole shares while they go round, then a part of one left over."""
    dealt = len(shares) - len(shares) % readers
    mine = list(shares[reader:dealt:readers])
    if left_over := shares[dealt:]:
        turn, index = divmod(reader, len(left_over))
        sharers = len(range(index, readers, len(left_over)))
        uri, start, step = left_over[index]
        mine.append(_Share(uri, start + turn * step, step * sharers))
    return mine
