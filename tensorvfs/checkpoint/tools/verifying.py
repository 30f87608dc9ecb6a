"""``verify``: every checksum, and what kind of damage each failure is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

from tensorvfs.base.batches import batches
from tensorvfs.checkpoint.engine.chunk_reader import read_chunks
from tensorvfs.checkpoint.engine.handle import SourceHandle
from tensorvfs.checkpoint.engine.source import Source
from tensorvfs.checkpoint.engine.validating import as_bytes_if_foreign, validate
from tensorvfs.checkpoint.formats.contract import Index
from tensorvfs.checkpoint.model.chunks import Chunk, has_checksum
from tensorvfs.checkpoint.model.faults import Altered, CutShort, Foreign, UnknownFormat
from tensorvfs.checkpoint.model.names import Patterns, as_list
from tensorvfs.checkpoint.tasks import Advance, Progress, Runner, Task, in_groups
from tensorvfs.checkpoint.tools.inputs import Input, Readable, open_contents
from tensorvfs.checkpoint.tools.results import repr_without_secrets
from tensorvfs.errors import DataLossError, NotFoundError, OpError, UnimplementedError

_BYTES_AT_ONCE = 128 << 20
_KINDS: dict[type, str] = {
    Altered: "flipped bits",
    CutShort: "truncated",
    Foreign: "foreign shard",
    UnknownFormat: "unknown format",
}


@dataclass(frozen=True)
class Damage:
    """One fault that ``verify`` found.

    Its tensor and offset are None if the checkpoint's tensors could not even be listed.
    """

    kind: str
    """``missing shard``, ``truncated``, ``flipped bits``, ``foreign shard`` or ``bad index``.

    Two more say only that nothing could be checked: ``unknown format`` and ``not examined``.
    """
    file: str
    detail: str
    tensor: str | None = None
    offset: int | None = None

    __repr__ = repr_without_secrets


_Outcome: TypeAlias = tuple[int, list[Damage], list[str]]
"""The bytes that a task has checked, the damage, and the tensors that have no checksum."""


@dataclass
class Verification:
    """The result of ``verify``."""

    uri: str
    tensors: int = 0
    nbytes: int = 0
    damage: list[Damage] = field(default_factory=list)
    without_checksum: list[str] = field(default_factory=list)
    """The tensors that are all there, but have no checksum to prove their values."""
    has_stale_checksums: bool = False
    """Whether another program saved a file with checksums of earlier values. That is no damage."""
    files: list[str] = field(default_factory=list)
    """The checkpoints that were read: several for a folder that holds more than a model."""

    __repr__ = repr_without_secrets

    @property
    def ok(self) -> bool:
        """Whether there are tensors, all of them could be read, and no checksum failed."""
        return bool(self.tensors) and not self.damage


def verify(
    source: Readable,
    *,
    include: Patterns = (),
    exclude: Patterns = (),
    executor: Any = None,
    progress: Progress | None = None,
) -> Verification:
    """Check every tensor against its checksum, and report all the damage.

    Given a folder, it reads every weights file there. A tensor outside the model is named after its
    file, as in ``optimizer.pt/state/0/exp_avg``.
    """
    given = open_contents(source, may_be_damaged=True)
    include, exclude = as_list(include), as_list(exclude)
    if any(part.error and not part.scope for part in given.parts):
        include = exclude = []  # They may mean tensors of the model, which cannot be listed.
    chosen = set(given.select(include, exclude))
    result = Verification(given.uri)
    tasks: list[Task[_Outcome]] = []
    examined = []
    for part in given.covered(chosen, is_everything=not (include or exclude)):
        if part.error:
            result.damage.append(_damage(part.error, part.uri))
        elif opened := part.opened:
            names = [name for name in opened.tensors.specs if part.named(name) in chosen]
            check = partial(partial, _check, opened.handle)
            tasks += (own := in_groups(names, opened.handle.source.footprint, check))
            examined.append((part, opened, set(names), len(own)))
            result.damage += () if include or exclude else _damage_to_values(opened)
            result.files.append(part.uri)
            result.tensors += len(names)
            result.has_stale_checksums |= opened.index.has_stale_checksums
    outcomes = iter(Runner(executor, progress).run(tasks))
    for part, opened, checked, count in examined:
        found = []
        for size, damage, without_checksum in islice(outcomes, count):
            found += damage
            result.nbytes += size
            result.without_checksum += map(part.named, without_checksum)
        foreign = _foreign_shards(opened.handle.source, checked, found)
        for each in found:
            kind = "foreign shard" if each.file in foreign else each.kind
            result.damage.append(replace(each, kind=kind, tensor=part.named(each.tensor or "")))
    result.damage.sort(key=lambda each: (each.file, each.offset or 0))
    return result


def _damage_to_values(opened: Input) -> list[Damage]:
    """A format may store plain values, such as the step, with checksums of their own."""
    try:
        with suppress(UnimplementedError):
            opened.plain_values()
    except (DataLossError, NotFoundError) as error:
        return [_damage(error, opened.uri)]
    return []


def _damage(error: OpError, uri: str, name: str | None = None, offset: int | None = None) -> Damage:
    if isinstance(error, NotFoundError):
        kind = "missing shard"
    elif isinstance(error, UnimplementedError):
        kind = "not examined"
    else:
        kind = _KINDS.get(type(error.__cause__), "bad index")
    return Damage(kind, error.uri or uri, error.message, name, offset)


def _check(handle: SourceHandle, names: list[str], advance: Advance) -> _Outcome:
    source, damage = handle.source, []

    def on_fault(chunk: Chunk, error: OpError) -> None:
        damage.append(_damage(error, "", chunk.name, chunk.offset))

    chunks: list[Chunk] = []
    for name in names:
        try:
            chunks += map(as_bytes_if_foreign, source.chunks(name))
        except (DataLossError, UnimplementedError) as error:
            damage.append(_damage(error, "", name))
    chunks = validate(source, chunks, on_fault)
    for batch in batches(chunks, lambda chunk: chunk.nbytes, _BYTES_AT_ONCE):
        with source.allocating():
            read_chunks(source, batch, {}, on_fault, discard=True)
        advance(sum(chunk.nbytes for chunk in batch))
    source.files.close()  # A folder may have more files than can stay open.
    unproven = dict.fromkeys(chunk.name for chunk in chunks if not has_checksum(chunk))
    return sum(chunk.nbytes for chunk in chunks), damage, list(unproven)


def _foreign_shards(source: Source, checked: set[str], damage: list[Damage]) -> set[str]:
    """Return the URIs of the files that seem to be another save's. One that lists itself cannot.

    Nor can one that holds its own headers and checksums, which have to be located.
    """
    index = source.index
    if not damage or index.listing is None or type(index).locate is not Index.locate:
        return set()
    stored: dict[str, list[Chunk]] = defaultdict(list)
    for name in source.index.specs:
        with suppress(DataLossError, UnimplementedError):  # Reported already, if it was asked for.
            for chunk in source.chunks(name):
                stored[chunk.file].append(chunk)
    failed: dict[str, set[tuple[str | None, int | None]]] = defaultdict(set)
    for each in damage:
        failed[each.file].add((each.tensor, each.offset))
    uris = {file: uri for file in stored if (uri := source.files.locate(file).uri) in failed}
    return {
        uris[file]
        for file, length in source.lengths(uris).items()
        if length is not None and _is_foreign(length, stored[file], checked, failed[uris[file]])
    }


def _is_foreign(
    length: int, chunks: list[Chunk], checked: set[str], failed: Container[object]
) -> bool:
    """Bit rot strikes a few tensors. A shard of another save fails in most, or has another size."""
    within = [c for c in chunks if c.size and c.offset + c.size <= length and c.name in checked]
    bad = sum((chunk.name, chunk.offset) in failed for chunk in within)
    expected = max(chunk.offset + chunk.size for chunk in chunks)
    if length > expected + 4096 or (length != expected and bad == len(within)):  # Past any padding.
        return bad > 0
    return bad > 1 and (bad == len(within) or bad > max(2, len(within) // 2))
