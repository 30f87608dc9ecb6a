"""Saves a set of tensors in any format: pieces are shared out among slots, and then committed."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from tensorvfs.checkpoint import prefixes
from tensorvfs.checkpoint.checkpoint import Checkpoint
from tensorvfs.checkpoint.commit.slots import Slot
from tensorvfs.checkpoint.formats.tensorflow.messages import encode_shape, parse_spec
from tensorvfs.checkpoint.formats.writer import Piece, Writer, spread
from tensorvfs.checkpoint.model.arrays import Cursor
from tensorvfs.checkpoint.model.boxes import Box, runs
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.checkpoint.model.names import OBJECT_GRAPH_KEY
from tensorvfs.checkpoint.tasks import Advance, Runner, Task
from tensorvfs.checkpoint.tensor_sets import FlatArrays, TensorSet, counting
from tensorvfs.checkpoint.writing.inputs import as_tensor_set
from tensorvfs.checkpoint.writing.targets import Target
from tensorvfs.errors import InvalidArgumentError
from tensorvfs.filesystem_api import FileStatistics
from tensorvfs.filesystem_api.paths import PathLike
from tensorvfs.loader.uris import uri_text

_POLL_SECONDS = 0.05


def save_checkpoint(
    prefix: PathLike,
    tensors: Mapping[str, Any],
    *,
    max_shard_size: int | str | None = None,
    overwrite: bool = True,
    format: str | None = None,
) -> str:
    """Save tensors durably, replacing any old checkpoint atomically. Returns the prefix.

    Values are arrays, CPU tensors of any framework, lazy tensors, numbers or strings. A whole
    ``Checkpoint`` keeps its object graph. ``format`` is ``tensorflow`` (V2), ``safetensors``,
    ``npz`` or a registered one. Without it the name's suffix decides, and V2 is the default.
    """
    given = as_tensor_set(tensors)
    target = Target(prefix, format, overwrite=overwrite, max_shard_size=max_shard_size)
    save(target, given, tensors.metadata if isinstance(tensors, Checkpoint) else {})
    return uri_text(prefix)


def save(target: Target, tensors: TensorSet, metadata: Mapping[str, str]) -> None:
    write(target, storable(target.writer, tensors), metadata, Runner())


def refusals(writer: Writer, tensors: TensorSet) -> dict[str, str]:
    """Return the reason for each tensor that a format cannot store."""
    # Another format may declare a shape that no reader would take back.
    faults = {spec: _shape_fault(spec) for spec in set(tensors.specs.values())}
    reasons = (
        (piece.name, faults[piece.spec] or writer.refusal(piece, tensors.specs))
        for piece in whole_pieces(tensors, tensors.specs)
    )
    return {name: reason for name, reason in reasons if reason}


def storable(writer: Writer, tensors: TensorSet) -> TensorSet:
    """Raise unless the format can store the tensors. An object graph that it cannot is left out."""
    refused = refusals(writer, tensors)
    if lost := [f"{name!r} ({why})" for name, why in refused.items() if name != OBJECT_GRAPH_KEY]:
        raise InvalidArgumentError(f"cannot save {prefixes.name_list(lost)}")
    return tensors.only(n for n in tensors.specs if n not in refused) if refused else tensors


def whole_pieces(tensors: TensorSet, names: Iterable[str]) -> Iterator[Piece]:
    for name in names:
        spec, read = tensors.specs[name], partial(_read_alone, tensors, name)
        yield Piece(name, spec, Box.whole(spec.shape), tensors.nbytes(name), read)


def cut(writer: Writer, piece: Piece, limit: int | None) -> Iterator[Piece]:
    """Yield a piece in parts of at most so many bytes, in C order, if the format allows that."""
    if not (limit and piece.size > limit and writer.can_cut(piece.spec)):
        yield piece
        return
    width = piece.spec.dtype.size
    for part in runs(piece.box.shape, limit // width):
        box = Box(tuple(map(int.__add__, piece.box.start, part.start)), part.shape)
        yield piece._replace(box=box, size=box.size * width)


def sorted_pieces(writer: Writer, tensors: TensorSet, limit: int | None) -> Iterator[Piece]:
    """Return all pieces in the order of their names, so that equal input gives equal files."""
    wholes = whole_pieces(tensors, sorted(tensors.specs))
    return (part for whole in wholes for part in cut(writer, whole, limit))


def write(
    target: Target,
    tensors: TensorSet,
    metadata: Mapping[str, str],
    runner: Runner,
    *,
    file_size: int | None = None,
    dry_run: bool = False,
) -> int | None:
    """Write and commit tensors, and return the number of shards, or None for a single file.

    Unless the target says how to shard, a new file starts after ``file_size`` bytes.
    """
    commit, writer, is_remote = target.commit, target.writer, runner.executor is not None
    limit = None if target.num_shards else target.limit or file_size
    files = writer.share_out(
        sorted_pieces(writer, tensors, target.limit), limit, target.num_shards or 1
    )
    if len(files) == 1 and (commit.layout.has_single_file or not commit.layout.names("", 1)):
        if not dry_run:
            commit.publish_file(
                lambda slot: fill([slot], writer, tensors, files, runner, metadata),
                is_remote=is_remote,
            )
        return None
    if dry_run:
        return len(files)
    names = commit.layout.names(commit.name, len(files))
    assert names
    try:
        slots = commit.choose_slots(names, is_remote=is_remote)
        files = spread(files, len(slots))
        files += ([] for _ in slots[len(files) :])
        summaries = fill(slots, writer, tensors, files, runner, metadata)
        manifest = writer.manifest(
            {slot.location.name: each for slot, each in zip(slots, summaries, strict=True)}
        )
    except BaseException:
        commit.abort()
        raise
    commit.publish(manifest)
    return len(slots)


def fill(
    slots: Sequence[Slot],
    writer: Writer,
    tensors: TensorSet,
    files: Sequence[list[Piece]],
    runner: Runner,
    metadata: Mapping[str, str],
) -> list[Any]:
    """Write each file's pieces into its slot, and return what the manifest needs of each."""
    first = threading.Event() if runner.executor is None else None
    tasks = []
    for numbers in _independent_runs(files):
        plan = [(slots[n], [(p.name, p.box, p.size) for p in files[n]]) for n in numbers]
        names = list(dict.fromkeys(name for _, pieces in plan for name, _, _ in pieces))
        work = partial(_write_files, writer, tensors.subset(names), names, plan, metadata)
        size = sum(piece.size for n in numbers for piece in files[n])
        tasks.append(Task(size, partial(work, first, 0 in numbers)))
    results = [each for result in runner.run(tasks) for each in result]
    for slot, (filled, _) in zip(slots, results, strict=True):
        slot.filled = filled
    return [summary for _, summary in results]


def _independent_runs(files: Sequence[list[Piece]]) -> list[range]:
    """Group the files that share a tensor: only one pass over all of it checks its checksum."""
    starts = [n for n, each in enumerate(files) if not (n and each and any(each[0].box.start))]
    return list(map(range, starts, [*starts[1:], len(files)]))


def _write_files(
    writer: Writer,
    tensors: TensorSet,
    names: list[str],
    plan: list[tuple[Slot, list[tuple[str, Box, int]]]],
    metadata: Mapping[str, str],
    first: threading.Event | None,
    has_first: bool,
    advance: Advance,
) -> list[tuple[FileStatistics | None, Any]]:
    """Return each file's version and summary. None appears before the commit's ``first`` has."""
    feeder, results = Feeder(tensors, names, advance), []
    for slot, planned in plan:
        pieces = [
            Piece(name, tensors.specs[name], box, size, partial(feeder.arrays, name, box))
            for name, box, size in planned
        ]
        with slot.create() as file:
            summary = writer.write(file, pieces, metadata)
            while first and not (has_first or first.wait(_POLL_SECONDS)):
                advance(0)  # It raises if the save has failed.
        if first:
            first.set()
        results.append((slot.filled, summary))
    return results


class Feeder:
    """Serves pieces from one stream of their tensors, which starts again if the order is left."""

    def __init__(self, tensors: TensorSet, names: list[str], advance: Advance) -> None:
        self._tensors, self._names, self._advance = tensors, names, advance
        self._places = {name: place for place, name in enumerate(names)}
        self._stream: Iterator[FlatArrays] = iter(())
        self._next = -1
        self._cursor, self._position = Cursor(()), ("", 0)
        self._counted: set[str] = set()

    def arrays(self, name: str, box: Box) -> FlatArrays:
        """Return the values of a whole tensor, or of one of its runs in C order."""
        shape, start = self._tensors.specs[name].shape, 0
        for size, index in zip(shape, box.start, strict=True):
            start = start * size + index
        if not start or self._position[0] != name or self._position[1] > start:
            if (place := self._places[name]) != self._next:
                self._stream = self._tensors.stream(self._names[place:])
            self._next, is_new = place + 1, name not in self._counted
            self._counted.add(name)
            arrays = counting(next(self._stream), lambda size: self._advance(size * is_new))
            if box.shape == shape:
                self._position = "", 0
                return arrays
            self._cursor, self._position = Cursor(arrays), (name, 0)
        if skipped := start - self._position[1]:
            deque(self._cursor.pieces(skipped), maxlen=0)
        self._position = name, start + box.size
        return self._cursor.pieces(box.size)


def _read_alone(tensors: TensorSet, name: str) -> FlatArrays:
    stream = tensors.stream([name])  # Named, since it may hold a file open.
    yield from next(stream)


def _shape_fault(spec: Spec) -> str | None:
    try:
        parse_spec(spec.dtype.as_datatype_enum, encode_shape(spec.shape))
    except (Malformed, ValueError) as error:
        return str(error)
    return None
