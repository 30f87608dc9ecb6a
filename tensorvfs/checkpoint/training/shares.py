"""Which pieces each rank writes, and which need no writing.

Ranks that hold the same values divide them alike, without a word.

The index of an incremental save has a digest of each piece, and the version of each shard. Pieces
that were the same in the last save go into shards of their own. The next save links such a shard,
or has the store copy it, if all its pieces are still the same and it is the version written.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from tensorvfs.checkpoint.commit.protocol import Commit
from tensorvfs.checkpoint.commit.slots import Slot
from tensorvfs.checkpoint.formats.tensorflow.layout import INDEX_SUFFIX, V2_LAYOUT
from tensorvfs.checkpoint.formats.tensorflow.v2_writer import PARTITIONABLE, Entry, read_shards
from tensorvfs.checkpoint.formats.writer import pack
from tensorvfs.checkpoint.frameworks.holdings import Holding, Part, Trust
from tensorvfs.checkpoint.model.boxes import Box
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.checkpoint.prefixes import name_list
from tensorvfs.checkpoint.survey import read_manifest
from tensorvfs.checkpoint.tensor_sets import TensorSet
from tensorvfs.checkpoint.training.retention import ROLLBACK
from tensorvfs.checkpoint.training.roster import Roster
from tensorvfs.checkpoint.writing.inputs import Snapshot, as_tensor_set
from tensorvfs.checkpoint.writing.streaming import Coverage
from tensorvfs.errors import InvalidArgumentError, OpError
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api.versions import content_version

_SMALLEST_SHARE = 1 << 20
"""Smaller ones would save no time, and each costs every rank a request when it loads."""
_SMALLEST_CUT = 64 << 10
_STEADY_SHARD_BYTES = 256 << 20
"""If one piece of a shard changes after all, the rest is sent again."""
_SMALL_BYTES = 64 << 10
"""Smaller pieces are kept apart, since counters and best losses change after standing still."""


class Place(NamedTuple):
    """Where some of a rank's values belong in the checkpoint."""

    name: str
    spec: Spec
    box: Box
    trust: Trust = Trust.SOLE


class Share(NamedTuple):
    tensors: TensorSet
    places: Mapping[str, Place] = {}
    """By the name in ``tensors``. One that has no place is a whole tensor of that name."""
    expected: Sequence[str] = ()
    """The tensors that all ranks together have to bring."""


class Offer(NamedTuple):
    """A piece that a rank can write."""

    name: str
    spec: Spec
    box: Box
    digest: bytes
    """Empty unless its values have to be compared with others."""
    size: int
    trust: Trust
    rank: int
    number: int
    """Its place among that rank's pieces."""


def take_share(holdings: Mapping[str, Holding], rank: int, snapshot: Snapshot | None) -> Share:
    """Fetch from their devices the values that this rank may have to write, and no others."""
    groups: dict[tuple[Sequence[int], Trust, int], list[tuple[Place, Part]]] = {}
    for name, (spec, parts, own_rank, trust) in sorted(holdings.items()):
        for part in parts:
            group = part.holders, trust, rank if own_rank is None else own_rank
            groups.setdefault(group, []).append((Place(name, spec, part.box, trust), part))
    values, places = {}, {}
    for (holders, trust, me), members in groups.items():
        # Rank 0 keeps all of a plain array, in case the values of another rank differ.
        takes_all = trust is Trust.FIRST and not me
        for place, part, box, holder in _divided(members, len(holders)):
            if takes_all or holders[holder] == me:
                key = place.name if place.name not in values else f"{place.name}\0{box}"
                values[key] = _slice(part, box)
                places[key] = place._replace(box=box)
    return Share(as_tensor_set(values, snapshot=snapshot), places, list(holdings))


def _divided(
    members: Sequence[tuple[Place, Part]], holders: int
) -> Iterator[tuple[Place, Part, Box, int]]:
    """Lay the parts end to end, and give each holder one stretch of about the same length."""
    sizes = [part.box.size * place.spec.dtype.size for place, part in members]
    shares = min(holders, sum(sizes) // _SMALLEST_SHARE)
    if shares <= 1:
        yield from ((place, part, part.box, 0) for place, part in members)
        return
    length, start = math.ceil(sum(sizes) / shares), 0
    for (place, part), size in zip(members, sizes, strict=True):
        box, touched = part.box, range(start // length, (start + size - 1) // length + 1)
        # TensorFlow can read every type whole, so no tensor is cut that it could not put together.
        may_cut = place.spec.dtype.name in PARTITIONABLE or box.shape != place.spec.shape
        if len(touched) < 2 or size < _SMALLEST_CUT or not may_cut:
            yield place, part, box, min((start + size // 2) // length, shares - 1)
        else:
            is_fine = [count >= min(8 * len(touched), max(box.shape)) for count in box.shape]
            axis = is_fine.index(True)
            rows = box.shape[axis]
            edges = [0, *((n * length - start) * rows // size for n in touched[1:]), rows]
            for holder, low, high in zip(touched, edges, edges[1:], strict=False):
                if low < high:
                    yield place, part, _narrowed(box, axis, low, high), holder
        start += size


def _narrowed(box: Box, axis: int, low: int, high: int) -> Box:
    start, shape = list(box.start), list(box.shape)
    start[axis], shape[axis] = start[axis] + low, high - low
    return Box(tuple(start), tuple(shape))


def _slice(part: Part, box: Box) -> Any:
    if box == part.box:
        return part.values
    # JAX would compile a program for each slice on the device.
    values = part.values.detach() if hasattr(part.values, "detach") else np.asarray(part.values)
    return values[box.slices(within=part.box)]


def choose(offers: list[list[Offer]], expected: Sequence[str]) -> list[list[Offer]]:
    """Give each box that several ranks offer to the one of them that has the least to write."""
    chosen = [[offer for offer in each if offer.trust is Trust.SOLE] for each in offers]
    loads = [sum(offer.size for offer in each) for each in chosen]
    rivals: dict[tuple[str, Box], list[Offer]] = {}
    for offer in (offer for each in offers for offer in each if offer.trust is not Trust.SOLE):
        rivals.setdefault((offer.name, offer.box), []).append(offer)
    eligible = []
    for first, *others in rivals.values():
        differing = [other for other in others if other.digest != first.digest]
        if first.trust is Trust.EQUAL and differing:
            raise InvalidArgumentError(
                f"ranks {first.rank} and {differing[0].rank} have different values for "
                f"{first.name!r}; put it on a mesh of the whole job, or its local tensor in a "
                "PerRank"
            )
        if first.trust is Trust.EQUAL or not first.rank:
            eligible.append([each for each in (first, *others) if each.digest == first.digest])
    for candidates in sorted(eligible, key=lambda each: (len(each) > 1, -each[0].size)):
        winner = min(candidates, key=lambda offer: loads[offer.rank])
        loads[winner.rank] += winner.size
        chosen[winner.rank].append(winner)
    _require_whole(chosen, expected)
    return [sorted(each, key=lambda offer: offer.number) for each in chosen]


def _require_whole(pieces: list[list[Offer]], expected: Sequence[str]) -> None:
    coverage, names = Coverage(), set(expected)
    try:
        for offer in (offer for each in pieces for offer in each):
            coverage.add(offer.name, offer.spec, offer.box)
            names.discard(offer.name)
        coverage.require_complete()
        if names:
            raise InvalidArgumentError(f"no rank holds {name_list(sorted(names))}")
    except InvalidArgumentError as error:
        raise InvalidArgumentError(
            f"the pieces of the ranks do not make whole tensors: {error.message}; each tensor "
            "needs the same placements on every rank, and tied ones the same order in the tree"
        ) from None


class EarlierShard(NamedTuple):
    name: str
    entries: list[Entry]
    version: str | None
    """None if it is gone or has changed, or must not be copied."""


def earlier_shards(run: Roster, commit: Commit) -> list[EarlierShard]:
    """Describe the last save's shards. There are none unless it is sound, and was incremental."""
    last = next(reversed(run.current()), None)
    can_link = any(map(run.folder.filesystem.implements, ("link_file", "copy_file")))
    index = read_manifest(run.folder.child(last + INDEX_SUFFIX), V2_LAYOUT) if last else None
    with suppress(Malformed):
        if last and index and index.content and can_link:
            usable = () if _may_have_been_there(last, run, commit) else index.files
            found = {n: content_version(each) for n, each in run.listing.among(usable).items()}
            shards = zip(index.files, read_shards(index.content), strict=False)
            return [
                EarlierShard(file, entries, version if found.get(file) == version else None)
                for file, (version, entries) in shards
            ]
    return []


def _may_have_been_there(last: str, run: Roster, commit: Commit) -> bool:
    """Tell whether a copy of one of the last save's shards could be a file that is being deleted.

    A copy gets no nonce. It needs none while a shard moves on only to ever higher numbers.
    """
    if not commit.needs_nonces:
        return False
    if last == commit.name:  # Without a nonce, it is the only save that has had this number.
        return not commit.old or commit.register.has_nonce(commit.old)
    return run.number(last) > run.number(commit.name) or ROLLBACK in run.kept.get(last, ())


def arrange(
    pieces: Sequence[Sequence[Offer]], earlier: Sequence[EarlierShard], limit: int | None
) -> tuple[list[list[Offer]], list[tuple[list[Offer], EarlierShard]]]:
    """Share each rank's pieces out among files: those to write, and those to take over.

    The first to write is that of rank 0, even if it is empty.
    """
    offered = {_identity(each): each for own in pieces for each in own} if earlier else {}
    steady, taken, reused = set[Offer](), set[Offer](), []
    for shard in earlier:
        found = (offered.get(_identity(entry)) for entry in shard.entries if entry.digest)
        same = sorted(filter(None, found), key=attrgetter("number"))
        steady.update(same)
        is_unchanged = len(same) == len(shard.entries) and len({each.rank for each in same}) == 1
        if shard.version and is_unchanged and len(pack(same, limit)) == 1:
            reused.append((same, shard))
            taken.update(same)
    fresh: list[list[Offer]] = []
    steady_limit = min(limit or _STEADY_SHARD_BYTES, _STEADY_SHARD_BYTES)
    for own in pieces:
        changing = [each for each in own if each not in steady] if steady else own
        rest = [each for each in own if each in steady and each not in taken] if steady else []
        fresh += pack(changing, limit) if changing or not fresh else []
        for is_small in (True, False):
            kind = (each for each in rest if (each.size < _SMALL_BYTES) is is_small)
            fresh += filter(None, pack(kind, steady_limit))
    return fresh, reused


def link(slot: Slot, folder: Location, name: str, version: str) -> bool:
    """Fill a slot from an earlier shard. If that is not the version meant, the slot stays open."""
    # It may be gone or archived, or copying denied. Writing will tell of any real fault.
    with suppress(OpError):
        slot.link(source := folder.child(name))
        if (now := source.stat_if_exists()) and content_version(now) == version:
            return True
    slot.replaces, slot.filled = slot.filled, None
    return False


def _identity(piece: Offer | Entry) -> tuple[object, ...]:
    return piece.name, piece.spec, piece.box, piece.digest
