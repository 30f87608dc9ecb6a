"""Writers that take one tensor or slice at a time, in one process or in several."""

from __future__ import annotations

import operator
import os
import pickle
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any, Self

from tensorvfs.base.exits import abort_when_dropped
from tensorvfs.checkpoint.checkpoint import load_checkpoint
from tensorvfs.checkpoint.commit.protocol import Commit
from tensorvfs.checkpoint.commit.slots import Slot, SlotFile, make_folder
from tensorvfs.checkpoint.formats.registry import V2
from tensorvfs.checkpoint.formats.tensorflow.layout import V2_LAYOUT
from tensorvfs.checkpoint.formats.tensorflow.v2_writer import Entry, V2Writer
from tensorvfs.checkpoint.formats.writer import Packer, Piece, Writer
from tensorvfs.checkpoint.model.arrays import Cursor
from tensorvfs.checkpoint.model.boxes import Box, cover_fault
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.survey import Survey
from tensorvfs.checkpoint.writing.inputs import as_tensor_set
from tensorvfs.checkpoint.writing.saving import cut, save, storable, whole_pieces
from tensorvfs.checkpoint.writing.targets import Target
from tensorvfs.errors import FailedPreconditionError, InvalidArgumentError, OpError
from tensorvfs.files.unclosed import warn_if_unexpected
from tensorvfs.filesystem_api import FileStatistics, paths
from tensorvfs.filesystem_api.paths import PathLike
from tensorvfs.loader.uris import uri_text

_MOST_OPEN_SHARDS = 8
_V2_WRITER = V2Writer()
"""Only a V2 shard has no header, so only that can be written before its tensors are known."""


class Coverage:
    """The tensors of a checkpoint so far, kept consistent as they are added."""

    def __init__(self) -> None:
        self._specs: dict[str, Spec] = {}
        self._slices: dict[str, dict[Box, None]] = {}

    def add(self, name: str, spec: Spec, box: Box) -> None:
        known = self._specs.get(name)
        is_whole = box.shape == spec.shape
        if known and (is_whole or name not in self._slices or box in self._slices[name]):
            raise InvalidArgumentError(f"the name {name!r} is a duplicate: it was added before")
        if known and known != spec:
            raise InvalidArgumentError(
                f"a slice says that {name!r} is {spec.dtype} {list(spec.shape)}, and an earlier "
                f"one that it is {known.dtype} {list(known.shape)}"
            )
        self._specs[name] = spec
        if not is_whole:
            self._slices.setdefault(name, {})[box] = None

    def require_complete(self) -> None:
        fault_of = cache(cover_fault)  # A model's layers are cut alike.
        for name, boxes in self._slices.items():
            if fault := fault_of(self._specs[name].shape, tuple(boxes)):
                raise InvalidArgumentError(f"tensor {name!r}: {fault}")


class TensorSink:
    """The two ways to add a value, for whatever can store one."""

    _writer: Writer = _V2_WRITER

    def add(self, name: str, value: Any) -> None:
        """Write a tensor: an array, a CPU tensor of any framework, a lazy tensor, or strings."""
        for piece in self._pieces(name, value):
            self._add(piece)

    def add_slice(
        self, name: str, value: Any, *, start: Sequence[int], shape: Sequence[int]
    ) -> None:
        """Write the part of a tensor of the full ``shape`` that begins at the index ``start``."""
        for piece in self._pieces(name, value):
            spec = Spec(piece.spec.dtype, tuple(map(operator.index, shape)))
            box = Box(tuple(map(operator.index, start)), piece.spec.shape)
            if not box.fits(spec.shape):
                raise InvalidArgumentError(
                    f"a slice of shape {list(box.shape)} at {list(box.start)} does not fit in "
                    f"{name!r}, of shape {list(spec.shape)}"
                )
            if box.size or box.shape == spec.shape:
                self._add(piece._replace(spec=spec, box=box))

    def _pieces(self, name: str, value: Any) -> Iterator[Piece]:
        tensors = storable(self._writer, as_tensor_set({name: value}))
        return whole_pieces(tensors, tensors.specs)

    def _add(self, piece: Piece) -> None:
        raise NotImplementedError


@dataclass
class ShardRecord:
    """What a finished shard holds. It is small, and goes back to the coordinator."""

    uri: str
    filled: FileStatistics | None = field(repr=False)
    entries: list[Entry] = field(repr=False)


class ShardWriter(TensorSink):
    """Writes one shard under its final name. It can be pickled until its first write.

    As a context manager it closes on success and aborts on an exception.
    """

    def __init__(self, slot: Slot | bytes) -> None:
        self._given = slot
        self._coverage = Coverage()
        self._entries: list[Entry] = []
        self._file: SlotFile | None = None
        self._record: ShardRecord | None = None
        self._is_aborted = False

    @cached_property
    def _slot(self) -> Slot:
        # A worker may register its plugins only after it has received this.
        return pickle.loads(self._given) if isinstance(self._given, bytes) else self._given

    def close(self) -> ShardRecord:
        """Make the shard durable, and return the record to commit. Calling it again is harmless."""
        if not self._record:
            with self._writing() as file:
                file.close()
            self._record = ShardRecord(self._slot.location.uri, self._slot.filled, self._entries)
        return self._record

    def abort(self) -> None:
        """Discard the shard, unless it has been closed."""
        if not self._record:
            self._is_aborted = True
            if self._file:
                self._file.abort()

    def _add(self, piece: Piece) -> None:
        self._coverage.add(piece.name, piece.spec, piece.box)
        with self._writing() as file:
            self._entries += _V2_WRITER.write(file, [piece], {})

    @contextmanager
    def _writing(self) -> Iterator[SlotFile]:
        if self._record or self._is_aborted:
            state = "closed" if self._record else "aborted"
            raise FailedPreconditionError(f"the shard was {state}", uri=self._slot.location.uri)
        try:
            self._file = self._file or self._slot.create()
            yield self._file
        except BaseException:
            self.abort()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._file:
            raise TypeError("a used ShardWriter cannot be pickled; send what its close() returns")
        given = self._given
        return ShardWriter, (given if isinstance(given, bytes) else pickle.dumps(given),)


def publish_shards(commit: Commit, records: Iterable[ShardRecord]) -> None:
    """Commit the V2 shards that these records describe, and empty ones in any further slots."""
    by_uri, coverage = {record.uri: record for record in records}, Coverage()
    files: dict[str, list[Entry]] = {}
    for slot in commit.slots:
        record = by_uri.get(slot.location.uri) or ShardWriter(slot).close()
        slot.filled, files[slot.location.name] = record.filled, record.entries
        for entry in record.entries:
            coverage.add(entry.name, entry.spec, entry.box)
    coverage.require_complete()
    commit.publish(_V2_WRITER.manifest(files))


class CheckpointCoordinator:
    """Saves one checkpoint from several workers, each of which writes one shard.

    Send each worker one of ``shard_writers``, which can be pickled. Collect what the writers'
    ``close()`` calls return, and pass that to ``commit``. As a context manager, it aborts unless
    ``commit`` was called.
    """

    def __init__(self, prefix: PathLike, num_shards: int, *, overwrite: bool = True) -> None:
        self._prefix = uri_text(prefix)
        target = Target(prefix, V2.name, overwrite=overwrite, num_shards=num_shards)
        self._commit = commit = target.commit
        self._give_up = abort_when_dropped(self, commit.abort)
        slots = commit.choose_slots(V2_LAYOUT.names(commit.name, num_shards), is_remote=True)
        self.shard_writers = [ShardWriter(slot) for slot in slots[:num_shards]]
        """One for each worker."""

    def commit(self, records: Iterable[ShardRecord]) -> str:
        """Publish the checkpoint from every writer's record, and return its prefix."""
        if not self._give_up.alive:
            raise FailedPreconditionError(
                "the checkpoint was committed or aborted", uri=self._prefix
            )
        try:
            given = list(records)
            self._require_each_shard(given)
            publish_shards(self._commit, given)
        finally:
            self.abort()
        return self._prefix

    def abort(self) -> None:
        """Delete the shards, unless they are committed."""
        self._give_up()

    def _require_each_shard(self, records: list[ShardRecord]) -> None:
        if not all(isinstance(record, ShardRecord) for record in records):
            raise InvalidArgumentError("commit takes what each shard writer's close() returned")
        expected = [slot.location.uri for slot in self._commit.slots[: len(self.shard_writers)]]
        given = {record.uri for record in records}
        if sorted(record.uri for record in records) != expected:
            missing = [number for number, uri in enumerate(expected) if uri not in given]
            fault = (
                f"shards {missing} have no record" if missing else "some are foreign or repeated"
            )
            raise InvalidArgumentError(
                f"commit needs one record for each shard: {fault}", uri=self._prefix
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        was_open = self._give_up.alive
        self.abort()
        if was_open:
            warn_if_unexpected(self._prefix, error)
        if was_open and kind is None:
            raise FailedPreconditionError(
                "nothing was saved: commit was not called", uri=self._prefix
            )


class CheckpointWriter(TensorSink):
    """Saves a checkpoint one tensor or slice at a time, so that it can be larger than memory.

    As a context manager it commits on success and aborts on an exception. Use it from one thread.
    Formats other than V2 start with a list of their tensors, so they go through a temporary file.
    """

    def __init__(
        self,
        prefix: PathLike,
        *,
        max_shard_size: int | str | None = None,
        num_shards: int | None = None,
        overwrite: bool = True,
        format: str | None = None,
    ) -> None:
        target = Target(
            prefix,
            format,
            overwrite=overwrite,
            max_shard_size=max_shard_size,
            num_shards=num_shards,
        )
        self._prefix, self._writer = uri_text(prefix), target.writer
        self._coverage = Coverage()
        self._is_committed = self._was_abandoned = False
        kind = _GrowingShards if target.limit else _FixedShards
        self._shards = kind(target) if isinstance(target.writer, V2Writer) else _Spool(target)
        self._give_up = abort_when_dropped(self, self._shards.abort)

    def commit(self) -> str:
        """Publish the checkpoint, and return its prefix. Calling it again is harmless."""
        if not self._is_committed:
            self._require_open()
            with self._aborting_on_failure():
                self._coverage.require_complete()
                self._shards.commit()
            self._give_up.detach()
            self._is_committed = True
        return self._prefix

    def abort(self) -> None:
        """Drop all that was written, unless it is committed."""
        self._was_abandoned = True
        self._give_up()

    def _add(self, piece: Piece) -> None:
        self._require_open()
        self._coverage.add(piece.name, piece.spec, piece.box)
        with self._aborting_on_failure():
            self._shards.add(piece)

    @contextmanager
    def _aborting_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._give_up()  # Not abort(): if the caller goes on, the commit has to fail too.
            raise

    def _require_open(self) -> None:
        if not self._give_up.alive:
            state = "committed" if self._is_committed else "aborted"
            raise FailedPreconditionError(f"the writer was {state}", uri=self._prefix)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is None and not self._was_abandoned:
            self.commit()
        elif self._give_up.alive:
            self.abort()
            warn_if_unexpected(self._prefix, error)


class _FixedShards:
    """A fixed number of shards under their final names. Each piece goes to the emptiest."""

    def __init__(self, target: Target) -> None:
        self._commit, count = target.commit, target.num_shards or 1
        slots = self._commit.choose_slots(V2_LAYOUT.names(self._commit.name, count))
        self._writers = list(map(ShardWriter, slots))
        self._filled: dict[ShardWriter, int] = {}
        self._unused = self._writers[::-1]
        self._most_open = max(count, _MOST_OPEN_SHARDS)

    def add(self, piece: Piece) -> None:
        filled = self._filled
        if self._unused and len(filled) == self._most_open:  # Leftovers can push the count up far.
            first = self._writers[0]  # It has to appear before the others.
            done = first if first in filled else max(filled, key=filled.__getitem__)
            del filled[done]
            done.close()
        writer = self._unused.pop() if self._unused else min(filled, key=filled.__getitem__)
        filled[writer] = filled.get(writer, 0) + piece.size
        writer._add(piece)

    def commit(self) -> None:
        publish_shards(self._commit, [writer.close() for writer in self._writers])

    def abort(self) -> None:
        for writer in self._writers:
            writer.abort()
        self._commit.abort()


class _GrowingShards:
    """Shards of a bounded size. Their names hold their count, so they get them at the commit."""

    def __init__(self, target: Target) -> None:
        self._commit, self._limit = target.commit, target.limit
        self._packer = Packer(target.limit)
        self._staged: list[ShardWriter] = []
        make_folder(self._commit.folder)

    def add(self, piece: Piece) -> None:
        cursor = Cursor(piece.arrays())
        for part in cut(_V2_WRITER, piece, self._limit):
            if self._packer.place(part) == len(self._staged):
                for full in self._staged[-1:]:
                    full.close()
                staging = paths.split(paths.staging_path(self._commit.manifest.path))[1]
                self._staged.append(ShardWriter(self._commit.slot(staging)))
            arrays = part.arrays if part is piece else partial(cursor.pieces, part.box.size)
            self._staged[-1]._add(part._replace(arrays=arrays))

    def commit(self) -> None:
        commit, records = self._commit, [writer.close() for writer in self._staged]
        commit.survey = Survey(commit.folder, commit.name)  # The first may be hours old.
        slots = commit.choose_slots(V2_LAYOUT.names(commit.name, len(records) or 1))
        for slot, writer, record in zip(slots, self._staged, records, strict=False):
            slot.link(writer._slot.location, may_take=True)
            record.uri, record.filled = slot.location.uri, slot.filled
        self._delete_staged()
        publish_shards(commit, records)

    def abort(self) -> None:
        for writer in self._staged:
            writer.abort()
        self._delete_staged()
        self._commit.abort()

    def _delete_staged(self) -> None:
        with suppress(OpError):
            staged = [writer._slot.location.path for writer in self._staged]
            self._commit.folder.filesystem.delete_files(staged)


class _Spool(_FixedShards):
    """A temporary V2 checkpoint, which the commit saves in the target's format."""

    def __init__(self, target: Target) -> None:
        self._target, self._folder = target, tempfile.mkdtemp(prefix="tensorvfs-")
        self._prefix = os.path.join(self._folder, "spool")
        super().__init__(Target(self._prefix))

    def add(self, piece: Piece) -> None:
        if why := _V2_WRITER.refusal(piece, {}):
            raise InvalidArgumentError(f"{piece.name!r} cannot go through a V2 spool file: {why}")
        super().add(piece)

    def commit(self) -> None:
        super().commit()
        with load_checkpoint(self._prefix) as spooled:
            save(self._target, as_tensor_set(spooled), {})
        shutil.rmtree(self._folder, ignore_errors=True)

    def abort(self) -> None:
        super().abort()
        shutil.rmtree(self._folder, ignore_errors=True)
