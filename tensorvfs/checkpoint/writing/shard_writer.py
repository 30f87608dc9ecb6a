"""Writes tensors to one shard, and records where each went."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self

from tensorvfs.base.crc32c import mask
from tensorvfs.checkpoint.formats.tensorflow import payloads
from tensorvfs.checkpoint.formats.tensorflow.v2 import IndexEntry
from tensorvfs.checkpoint.model.arrays import Array, byte_view
from tensorvfs.checkpoint.model.block_checksums import BLOCK_SIZE, BlockSummer
from tensorvfs.checkpoint.model.boxes import Box, cover_fault
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.model.dtypes import is_tensorflows
from tensorvfs.checkpoint.tensor_sets import TensorSet
from tensorvfs.checkpoint.writing.inputs import as_tensor_set
from tensorvfs.checkpoint.writing.shard_file import ShardFile, ShardTarget
from tensorvfs.errors import FailedPreconditionError, InvalidArgumentError
from tensorvfs.filesystem_api import FileStatistics


class Contents:
    """The tensors of a checkpoint so far, kept consistent as they are added."""

    def __init__(self) -> None:
        self.specs: dict[str, Spec] = {}
        self._slices: dict[str, dict[Box, None]] = {}

    def add(self, name: str, spec: Spec, box: Box) -> None:
        known = self.specs.get(name)
        is_whole = box.shape == spec.shape
        if known and (is_whole or name not in self._slices or box in self._slices[name]):
            raise InvalidArgumentError(f"the name {name!r} is a duplicate: it was added before")
        if known and known != spec:
            raise InvalidArgumentError(
                f"a slice says that {name!r} is {spec.dtype} {list(spec.shape)}, and an earlier "
                f"one that it is {known.dtype} {list(known.shape)}"
            )
        self.specs[name] = spec
        if not is_whole:
            self._slices.setdefault(name, {})[box] = None

    def require_complete(self) -> None:
        for name, boxes in self._slices.items():
            if fault := cover_fault(self.specs[name].shape, list(boxes)):
                raise InvalidArgumentError(f"tensor {name!r}: {fault}")


@dataclass
class ShardRecord:
    """What a finished shard holds. It is small, and goes back to the coordinator."""

    number: int
    uri: str
    length: int = 0
    version: str | None = None
    entries: list[tuple[Spec, IndexEntry]] = field(default_factory=list, repr=False)

    def describes(self, statistics: FileStatistics) -> bool:
        """Tell whether a file is the very one that was written."""
        versions = {self.version, statistics.version} - {None}
        return statistics.length == self.length and len(versions) < 2


class TensorSink:
    """The two ways to add a value, for whatever can store one."""

    def add(self, name: str, value: Any) -> None:
        """Write a tensor: an array, a CPU tensor of any framework, a lazy tensor, or strings."""
        tensors = as_tensor_set({name: value})
        spec = tensors.specs[name]
        self._add(tensors, name, spec, Box.whole(spec.shape))

    def add_slice(
        self, name: str, value: Any, *, start: Sequence[int], shape: Sequence[int]
    ) -> None:
        """Write the part of a tensor of the full ``shape`` that begins at the index ``start``."""
        tensors = as_tensor_set({name: value})
        dtype, own_shape = tensors.specs[name]
        spec = Spec(dtype, tuple(map(operator.index, shape)))
        box = Box(tuple(map(operator.index, start)), own_shape)
        if not box.fits(spec.shape):
            raise InvalidArgumentError(
                f"a slice of shape {list(own_shape)} at {list(box.start)} does not fit in "
                f"{name!r}, of shape {list(spec.shape)}"
            )
        if box.size or box.shape == spec.shape:
            self._add(tensors, name, spec, box)

    def _add(self, tensors: TensorSet, name: str, spec: Spec, box: Box) -> None:
        raise NotImplementedError


class ShardWriter(TensorSink):
    """Writes one shard under its final name. It can be pickled until its first write.

    As a context manager it closes on success and aborts on an exception.
    """

    def __init__(self, target: ShardTarget) -> None:
        self._target = target
        self._record = ShardRecord(target.number, target.uri)
        self._contents = Contents()
        self._file: ShardFile | None = None
        self._is_closed = self._is_aborted = False

    def close(self) -> ShardRecord:
        """Make the shard durable, and give the record to commit. Calling it again is harmless."""
        if not self._is_closed:
            file = self._open()
            try:
                self._record.version = file.close()
            except BaseException:
                self.abort()
                raise
            self._record.length, self._is_closed, self._file = file.length, True, None
        return self._record

    def abort(self) -> None:
        """Drop what is not closed yet."""
        if not self._is_closed:
            self._is_aborted = True
            if self._file:
                self._file.abort()

    def _add(self, tensors: TensorSet, name: str, spec: Spec, box: Box) -> None:
        self._contents.add(name, spec, box)
        # Read within write_box, so that a damaged source aborts the shard as well.
        write_box(self, name, spec, box, chain.from_iterable(tensors.stream([name])))

    def _open(self) -> ShardFile:
        if self._is_closed or self._is_aborted:
            state = "closed" if self._is_closed else "aborted"
            raise FailedPreconditionError(f"the shard was {state}", uri=self._target.uri)
        self._file = self._file or ShardFile(self._target)
        return self._file

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._file or self._is_closed:
            raise TypeError("a used ShardWriter cannot be pickled; send what its close() gives")
        return ShardWriter, (self._target,)


def write_box(
    writer: ShardWriter, name: str, spec: Spec, box: Box, chunks: Iterable[Array]
) -> None:
    """Append a tensor or slice that is known to be valid. A failure aborts the shard."""
    file = writer._open()
    offset, block_crcs = file.length, b""
    try:
        if not is_tensorflows(spec.dtype):
            raise InvalidArgumentError(f"tensor {name!r} cannot be saved: V2 has no {spec.dtype}")
        if spec.dtype.size:
            summer = BlockSummer()
            for chunk in chunks:
                file.append(byte_view(chunk), summer)
                del chunk
            crc = mask(summer.crc)
            if file.length - offset > BLOCK_SIZE:
                block_crcs = summer.stored()
            assert file.length - offset == spec.dtype.size * math.prod(box.shape)
        else:
            (elements,) = chunks
            stored, crc = payloads.encode(spec.dtype, elements)
            file.append(stored)
    except BaseException:
        writer.abort()
        raise
    start = None if box.shape == spec.shape else box.start
    place = writer._target.number, offset, file.length - offset, crc, block_crcs
    writer._record.entries.append((spec, IndexEntry(name, spec.dtype, box.shape, start, *place)))
