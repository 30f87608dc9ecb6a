"""Holds what an index declares against the files, before anything is allocated."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

from tensorvfs.checkpoint.engine.source import OnFault, Source, fail
from tensorvfs.checkpoint.formats.contract import Index
from tensorvfs.checkpoint.model.chunks import Chunk, Spec
from tensorvfs.checkpoint.model.dtypes import BY_NAME, is_readable, is_tensorflows
from tensorvfs.checkpoint.model.faults import CutShort, Malformed, data_loss
from tensorvfs.errors import OpError, UnimplementedError


def validate(source: Source, chunks: Sequence[Chunk], on_fault: OnFault = fail) -> list[Chunk]:
    """Return the chunks that their files can hold, made exact, and report the others.

    Together they get no more room than the files have, so entries that repeat the same bytes
    cannot multiply the memory. Views of shared storage are exempt.
    """
    lengths = source.lengths({chunk.file for chunk in chunks})
    ends = {file: -1 if length is None else length for file, length in lengths.items()}
    chunks = _located(source, chunks, ends)
    room, shares_bytes, valid = dict(ends), source.index.shares_bytes, []
    for chunk in chunks:
        _, spec, file, offset, size, box, _, _, strides, _, codec = chunk
        dtype, elements = spec.dtype, math.prod(box.shape if box else spec.shape)
        if codec:
            least = elements // codec.expansion
            cost = least if shares_bytes else size
            is_well_sized = is_readable(dtype) and (shares_bytes or least <= max(size, 1))
        else:
            cost = 0 if shares_bytes else size
            needed = _extent(chunk) if strides and elements else elements * dtype.size
            is_well_sized = dtype.size > 0 and size == needed
        if is_well_sized and size >= 0 and 0 <= offset <= ends[file] - size and cost <= room[file]:
            room[file] -= cost
            valid.append(chunk)
        else:
            on_fault(chunk, _refusal(source, chunk, lengths[file], is_well_sized and size >= 0))
    return valid


def sound_chunks(source: Source) -> list[Chunk]:
    """Hold an index against its files' lengths. A form that cannot be read is left out."""
    chunks: list[Chunk] = []
    for name in source.index.specs:
        with suppress(UnimplementedError):
            chunks += map(as_bytes_if_foreign, source.chunks(name))
    return validate(source, chunks)


def _located(source: Source, chunks: Sequence[Chunk], ends: Mapping[str, int]) -> Sequence[Chunk]:
    """Make exact the chunks that lie within their files. One lost file must not fail the others."""
    if type(source.index).locate is Index.locate:
        return chunks
    inside = {n: c for n, c in enumerate(chunks) if c.offset + c.size <= ends[c.file]}
    try:
        located = source.index.locate(list(inside.values()), source.read_ranges)
    except Malformed as error:
        raise data_loss(str(error), error, "read", source.location.uri)  # noqa: B904
    return list((dict(enumerate(chunks)) | dict(zip(inside, located, strict=True))).values())


def as_bytes_if_foreign(chunk: Chunk) -> Chunk:
    """Take a chunk of a type that we lack as plain bytes, which can still be checked and copied."""
    if chunk.codec or is_readable(dtype := chunk.spec.dtype) or is_tensorflows(dtype):
        return chunk
    return chunk._replace(spec=Spec(BY_NAME["uint8"], (chunk.size,)), box=None, strides=None)


def _extent(chunk: Chunk) -> int | None:
    """Return the bytes from a strided chunk's first element to the end of its last."""
    strides = chunk.strides or ()
    if len(strides) != len(chunk.shape) or min(strides) < 0:
        return None
    steps = ((count - 1) * stride for count, stride in zip(chunk.shape, strides, strict=True))
    return sum(steps) + chunk.spec.dtype.size


def _refusal(source: Source, chunk: Chunk, length: int | None, is_well_sized: bool) -> OpError:
    dtype = chunk.spec.dtype
    if not is_readable(dtype):
        return source.unreadable(
            f"tensor {chunk.name!r} has the type {dtype}, whose values cannot be read"
        )
    if length is None:
        message = f"the shard that holds tensor {chunk.name!r} is missing"
        return source.missing(chunk.file, message)
    if is_well_sized and chunk.offset >= 0 and chunk.offset + chunk.size > length:
        cut = CutShort(f"needs {chunk.size} bytes, but the file is cut short at {length}")
        return source.mismatch(chunk, cut)
    if is_well_sized and chunk.offset >= 0 and not source.index.shares_bytes:
        return source.damage(chunk, Malformed("shares its bytes with other tensors"))
    fault = f"has {chunk.size} bytes for {math.prod(chunk.shape)} {dtype} elements"
    return source.damage(chunk, Malformed(fault))
