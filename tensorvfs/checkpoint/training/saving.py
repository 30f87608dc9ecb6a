"""One V2 checkpoint from the shares of any number of ranks, by one commit.

1. Each rank offers its pieces, without their values.
2. Rank 0 checks that they make whole tensors, starts the commit, and gives each rank its slots.
3. Each rank fills its slots, and reports the entries.
4. Rank 0 publishes the index.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import xxhash

from tensorvfs.base.threads import Cancellation, run_all
from tensorvfs.checkpoint import tasks
from tensorvfs.checkpoint.commit.protocol import Commit
from tensorvfs.checkpoint.commit.slots import Slot, SlotLost
from tensorvfs.checkpoint.formats.tensorflow.layout import V2_LAYOUT
from tensorvfs.checkpoint.formats.tensorflow.v2_writer import Entry, V2Writer
from tensorvfs.checkpoint.formats.writer import pack, spread
from tensorvfs.checkpoint.frameworks.holdings import Trust
from tensorvfs.checkpoint.model.arrays import Array, byte_view
from tensorvfs.checkpoint.model.boxes import Box
from tensorvfs.checkpoint.survey import delete_versions
from tensorvfs.checkpoint.training.gc import Attempt, clear_killed
from tensorvfs.checkpoint.training.ranks import Meeting, current_world
from tensorvfs.checkpoint.training.shares import EarlierShard, Offer, Share, arrange, choose, link
from tensorvfs.checkpoint.writing import saving
from tensorvfs.errors import AbortedError, OpError
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics
from tensorvfs.filesystem_api.versions import content_version


class Order(NamedTuple):
    """A file that a rank is to make. It is a slot less the URI, which may hold a secret."""

    name: str
    replaces: FileStatistics | None
    predecessors: tuple[FileStatistics, ...]
    nonce: bytes
    pieces: list[int]
    earlier: tuple[str, str] | None
    """The name and the version of a shard that holds just these pieces."""


Report: TypeAlias = dict[str, tuple[FileStatistics | None, list[Entry] | None]]
"""The version of each file that a rank has made, and its entries unless it is a link."""


@dataclass
class Destination:
    """Where a save goes, and how. The calls are made on rank 0 alone."""

    prefix: Location
    writer: V2Writer
    limit: int | None
    begin: Callable[[], Commit]
    finish: Callable[[], object] = lambda: None
    earlier: Callable[[Commit], list[EarlierShard]] | None = None
    """Makes the save incremental."""
    publish: Callable[[Commit, bytes], object] = Commit.publish


def save_together(meeting: Meeting, share: Share, destination: Destination) -> None:
    member = Member(meeting.rank, share, destination, meeting.beat)
    leader = Leader(destination, share.expected)
    try:
        orders = meeting.ask(member.offers(), leader.plan)
        try:
            report = member.write(orders)
            meeting.raise_failure()
        except BaseException as error:
            if meeting.rank:  # Rank 0 may have cleaned up already, before these files appeared.
                member.discard()
            if isinstance(error, SlotLost):  # That clean-up may be the cause.
                meeting.raise_failure()
            raise
        meeting.ask(report, leader.commit)
    except BaseException as error:
        meeting.fail(error)
        leader.abort(member.slots)
        if isinstance(error, AbortedError) and meeting.size < current_world().size:
            error.message += "; if every rank makes this call, pass collective=True"
        raise


class Member:
    """One rank's side of a save."""

    def __init__(
        self, rank: int, share: Share, destination: Destination, beat: Callable[[], None]
    ) -> None:
        self._rank, self._places = rank, share.places
        self._destination, self._beat = destination, beat
        self._tensors = saving.storable(destination.writer, share.tensors)
        pieces = saving.sorted_pieces(destination.writer, self._tensors, destination.limit)
        # Packing refuses too many shards before they have all been cut.
        self._pieces = [piece for file in pack(pieces, destination.limit) for piece in file]
        self._offers: list[Offer] = []
        self.slots: list[Slot] = []

    def offers(self) -> list[Offer]:
        feeder = saving.Feeder(self._tensors, sorted(self._tensors.specs), lambda _: self._beat())
        for number, (name, spec, box, size, _) in enumerate(self._pieces):
            key, inner, trust = name, box, Trust.SOLE
            if place := self._places.get(key):
                name, spec, outer, trust = place
                box = Box(tuple(map(int.__add__, outer.start, inner.start)), inner.shape)
            is_compared = trust is not Trust.SOLE or self._destination.earlier
            digest = _digest(feeder.arrays(key, inner)) if is_compared and spec.dtype.size else b""
            self._offers.append(Offer(name, spec, box, digest, size, trust, self._rank, number))
        return self._offers

    def write(self, orders: Sequence[Order]) -> Report:
        folder = self._destination.prefix.parent
        slots = {
            o.name: Slot(folder.child(o.name), o.replaces, o.predecessors, nonce=o.nonce)
            for o in orders
        }
        self.slots = list(slots.values())
        entries: dict[str, list[Entry]] = {}

        def write(orders: Sequence[Order]) -> None:
            files = [[self._pieces[number] for number in order.pieces] for order in orders]
            runner = tasks.Runner(progress=lambda done, total: self._beat())
            own = [slots[order.name] for order in orders]
            written = saving.fill(own, self._destination.writer, self._tensors, files, runner, {})
            for order, each in zip(orders, written, strict=True):
                entries[order.name] = list(map(self._placed, each, order.pieces))

        def take_over(order: Order) -> None:
            self._beat()
            assert order.earlier
            if not link(slots[order.name], folder, *order.earlier):
                write([order])

        jobs = [partial(write, [order for order in orders if not order.earlier])]
        jobs += (partial(take_over, order) for order in orders if order.earlier)
        run_all(operator.call, jobs, tasks.THREADS, Cancellation())
        return {name: (slot.filled, entries.get(name)) for name, slot in slots.items()}

    def discard(self) -> None:
        """Delete the files made. That is safe only while rank 0 has no report of them."""
        made = {slot.location.name: slot.filled for slot in self.slots if slot.filled}
        with suppress(OpError):
            delete_versions(self._destination.prefix.parent, made)

    def _placed(self, entry: Entry, number: int) -> Entry:
        """Turn the entry of one of this rank's arrays into that of a box of the whole tensor."""
        offer = self._offers[number]
        return entry._replace(name=offer.name, spec=offer.spec, box=offer.box, digest=offer.digest)


class Leader:
    """The side of rank 0, which alone lists the folder and changes the index."""

    def __init__(self, destination: Destination, expected: Sequence[str]) -> None:
        self._destination, self._expected = destination, expected
        self._commit: Commit | None = None
        self._attempt: Attempt | None = None
        self._reused: dict[str, list[Entry]] = {}

    def plan(self, offers: list[list[Offer]]) -> list[list[Order]]:
        """Return the orders for each rank."""
        destination, ranks = self._destination, len(offers)
        pieces = offers if ranks == 1 else choose(offers, self._expected)
        self._commit = commit = destination.begin()
        earlier = destination.earlier(commit) if destination.earlier else []
        fresh, reused = arrange(pieces, earlier, destination.limit)
        names = V2_LAYOUT.names(commit.name, len(fresh) + len(reused))
        if ranks > 1:
            self._attempt = Attempt(commit)
        # With a placeholder in the first slot, no file has to wait for that one.
        slots = commit.choose_slots(names, is_remote=ranks > 1 or bool(reused))
        fresh = spread(fresh, len(slots) - len(reused))
        fresh += ([] for _ in range(len(slots) - len(reused) - len(fresh)))
        orders: list[list[Order]] = [[] for _ in offers]
        for slot, (file, old) in zip(slots, [*((f, None) for f in fresh), *reused], strict=True):
            name, numbers = slot.location.name, [offer.number for offer in file]
            source = (old.name, old.version) if old and old.version else None
            order = Order(name, slot.replaces, slot.predecessors, slot.nonce, numbers, source)
            orders[file[0].rank if file else 0].append(order)
            self._reused |= {name: old.entries} if old else {}
        return orders

    def commit(self, reports: list[Report]) -> list[None]:
        commit, destination = self._commit, self._destination
        assert commit
        made = {name: each for report in reports for name, each in report.items()}
        files, versions = {}, []
        for slot in commit.slots:
            slot.filled, entries = made[name := slot.location.name]
            slot.may_be_filled, slot.is_link = True, entries is None
            files[name] = self._reused[name] if entries is None else entries
            versions.append(content_version(slot.filled) if slot.filled else "")
        before = commit.survey
        index = destination.writer.manifest(files, versions if destination.earlier else ())
        destination.publish(commit, index)
        attempt, self._attempt = self._attempt, None
        clear_killed(before, [commit.name], attempt)
        destination.finish()
        return [None] * len(reports)

    def abort(self, own: Iterable[Slot]) -> None:
        """Delete what the ranks have written, unless it is committed."""
        if commit := self._commit:
            slots = {slot.location.name: slot for slot in commit.slots}
            for slot in own:
                twin = slots[slot.location.name]
                twin.filled = slot.filled
                twin.may_be_filled |= slot.may_be_filled
            commit.abort()
        if self._attempt:
            self._attempt.give_up()


def _digest(arrays: Iterator[Array]) -> bytes:
    digest = xxhash.xxh3_128()
    for array in arrays:
        digest.update(byte_view(array))
    return digest.digest()
