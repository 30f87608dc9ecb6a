"""Safetensors files that each hold one rank's pieces of the tensors, with their offsets."""

from __future__ import annotations

import json
import warnings
from collections.abc import Collection, Sequence

from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint.formats import zips
from tensorvfs.checkpoint.formats.contract import Index
from tensorvfs.checkpoint.formats.dcp.format import PIECES_FILE, by_rank
from tensorvfs.checkpoint.formats.probe import Probe, hints_of, location_of
from tensorvfs.checkpoint.formats.safetensors.format import SHARDING_FIELD, read_safetensors
from tensorvfs.checkpoint.formats.torch.tensors import counts
from tensorvfs.checkpoint.model.boxes import Box
from tensorvfs.checkpoint.model.chunks import Chunk, Spec
from tensorvfs.checkpoint.model.faults import Malformed


class PiecesIndex(Index):
    """No file has the tensors' shapes, so each ends where its furthest piece does."""

    def __init__(self, folder: Probe, files: Sequence[str]) -> None:
        # The first rank's file is the mark, and so comes last. Without it no tensor has a start.
        self.files, self.metadata = files[::-1], {"format": "pt"}
        self._pieces: dict[str, dict[Box, Chunk]] = {}
        for pieces in map_all(
            read_pieces, map(folder.sibling, files), hints_of(folder).parallelism
        ):
            for name, piece in pieces.items():
                self._pieces.setdefault(name, {}).setdefault(piece.region, piece)
        self.specs = {
            name: _whole(name, self._pieces[name].values()) for name in sorted(self._pieces)
        }
        if {rank for rank, _ in by_rank(PIECES_FILE, files)} == {1}:
            warnings.warn(
                f"{location_of(folder)} holds only the first rank's files; if more ranks took part "
                "in the save, its tensors are only pieces",
                stacklevel=2,
            )

    def chunks(self, name: str) -> Sequence[Chunk]:
        spec = self.specs[name]
        return [each._replace(spec=spec) for box, each in self._pieces[name].items() if box.size]

    def optimizer_state(self) -> Collection[str]:
        return optimizer_state_among(self.specs)


def read_pieces(file: Probe, start: int = 0) -> dict[str, Chunk]:
    """Return each piece with its box, from the safetensors data that begins at ``start``."""
    with file.required().naming_faults():
        if not start and file.head.startswith(zips.MAGIC):
            raise Malformed(
                "a value that is no tensor was saved ahead of its header, which makes it invalid; "
                "HuggingFaceStorageWriter takes only tensors"
            )
        index = read_safetensors(file, start)
        if SHARDING_FIELD not in index.metadata:
            raise Malformed(f"it is named as one rank's file, but has no {SHARDING_FIELD}")
        try:
            places = json.loads(index.metadata[SHARDING_FIELD])
            starts = {name: counts(places[name]["saved_offsets"]) for name in index.specs}
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise Malformed(f"its {SHARDING_FIELD} is damaged: {error!r}") from error
    return {
        name: index.chunks(name)[0]._replace(box=Box(starts[name], spec.shape), checksums=())
        for name, spec in index.specs.items()
    }


def optimizer_state_among(names: Collection[str]) -> set[str]:
    """Return the names in a ``state`` that has ``param_groups`` beside it, or in an optimizer."""
    parts = (f".{name}.".partition(".param_groups.") for name in names)
    optimizers = {before for before, found, _ in parts if found}
    starts = tuple(f"{each}.state." for each in (*optimizers, ".optimizer", ".optim"))
    return {name for name in names if f".{name}".startswith(starts)}


def _whole(name: str, pieces: Collection[Chunk]) -> Spec:
    kinds = {(each.spec.dtype, len(each.shape), len(each.region.start)) for each in pieces}
    dtype, axes, offsets = kinds.pop()
    if kinds or axes != offsets:
        raise Malformed(f"the pieces of tensor {name!r} differ in type or in their number of axes")
    stops = (each.region.stop for each in pieces)
    return Spec(dtype, tuple(map(max, zip(*stops, strict=True))))
