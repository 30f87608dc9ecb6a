"""An index that is filled tensor by tensor, for formats with views and unreadable forms."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorvfs.checkpoint.formats.contract import Index
from tensorvfs.checkpoint.formats.probe import Probe
from tensorvfs.checkpoint.formats.zips import MAX_RATIO
from tensorvfs.checkpoint.model import dtypes
from tensorvfs.checkpoint.model.boxes import Shape
from tensorvfs.checkpoint.model.chunks import Chunk, Spec
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.checkpoint.model.names import numbering
from tensorvfs.errors import UnimplementedError

_FREE_BYTES = 256 << 20


class TensorTable(Index):
    """The tensors of one file. They may share bytes, so their sum is bounded by the file's size."""

    shares_bytes = defers_checks = True

    def __init__(self, probe: Probe, ratio: int = MAX_RATIO) -> None:
        self.specs: dict[str, Spec] = {}
        self.files = [probe.name]
        self._chunks: dict[str, Sequence[Chunk]] = {}
        self._refusals: dict[str, tuple[type[Exception], str]] = {}
        self._ratio, self._room = ratio, _FREE_BYTES + ratio * probe.size
        self.unused = numbering(self.specs)

    def make_room(self, size: int) -> None:
        """Count the bytes of a further file, before its tensors are added."""
        self._room += self._ratio * size

    def add(self, name: str, spec: Spec, chunks: Sequence[Chunk]) -> None:
        self.specs[name], self._chunks[name] = spec, chunks
        self._refusals.pop(name, None)
        size = (spec.dtype.size or 1) * math.prod(spec.shape)
        if size <= self._room:
            self._room -= size
        else:
            reason = f"with it the tensors pass the limit of {self._ratio} times the file's size"
            self._refusals[name] = UnimplementedError, reason

    def add_unreadable(self, name: str, form: str, shape: Shape = ()) -> None:
        """List a tensor with its form, such as ``sparse float32``, in place of a type."""
        self.specs[name] = Spec(dtypes.foreign(form), shape)
        self._refusals[name] = UnimplementedError, f"its form, {form}, cannot be read"

    def add_damaged(self, name: str, spec: Spec, fault: str) -> None:
        self.specs[name], self._refusals[name] = spec, (Malformed, fault)

    def chunks(self, name: str) -> Sequence[Chunk]:
        if name in self._refusals:
            kind, reason = self._refusals[name]
            raise kind(reason)
        return self._chunks[name]
