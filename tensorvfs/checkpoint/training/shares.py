"""What each rank writes. Ranks that hold the same values divide them alike, without a word."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorvfs.checkpoint.formats.tensorflow.v2_writer import PARTITIONABLE
from tensorvfs.checkpoint.frameworks.holdings import Holding, Part, Trust
from tensorvfs.checkpoint.model.boxes import Box
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.tensor_sets import TensorSet
from tensorvfs.checkpoint.writing.inputs import Snapshot, as_tensor_set

_SMALLEST_SHARE = 1 << 20
"""Smaller ones would save no time, and each costs every rank a request when it loads."""
_SMALLEST_CUT = 64 << 10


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
