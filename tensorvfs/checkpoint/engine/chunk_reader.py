"""Whole chunks as arrays, together or window by window. Every checksum is verified here."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tensorvfs.base.batches import batches
from tensorvfs.base.threads import run_all
from tensorvfs.checkpoint.engine.checking import Checker
from tensorvfs.checkpoint.engine.source import OnFault, Source, fail
from tensorvfs.checkpoint.model.arrays import Array, Cursor, byte_view, new_array, swap_bytes
from tensorvfs.checkpoint.model.boxes import runs
from tensorvfs.checkpoint.model.chunks import Checksum, Chunk, has_checksum
from tensorvfs.checkpoint.model.faults import CHECKSUM_FAILS, Altered, Malformed
from tensorvfs.files.ranges.fetcher import DISCARD
from tensorvfs.files.ranges.planner import Span
from tensorvfs.filesystem_api.files import Bytes

_HELD_BYTES = 32 << 20
"""How much may be held beside the arrays, for chunks that cannot be read in place."""
_WINDOW = _HELD_BYTES // 2
_DECODED_TOGETHER = 4 << 20
_DECODERS = min(max(os.cpu_count() or 1, 4), 16)


def read_chunks(
    source: Source,
    chunks: Sequence[Chunk],
    targets: Mapping[int, Array],
    on_fault: OnFault = fail,
    *,
    discard: bool = False,
) -> list[Array | None]:
    """Read validated chunks, each into ``targets[position]`` or a new array; None if it fails.

    With ``discard``, only check them.
    """
    heavy = {n: chunk.nbytes for n, chunk in enumerate(chunks) if _is_heavy(chunk)}
    if sum(heavy.values()) <= _DECODED_TOGETHER:
        return _read_together(source, chunks, targets, on_fault, discard)
    arrays: dict[int, Array | None] = {}

    def read(group: list[int]) -> None:
        own = {n: targets[position] for n, position in enumerate(group) if position in targets}
        found = _read_together(source, [chunks[n] for n in group], own, on_fault, discard)
        arrays.update(zip(group, found, strict=True))

    groups = list(batches(heavy, heavy.__getitem__, _DECODED_TOGETHER))
    groups.sort(key=lambda group: -heavy[group[0]])  # So that no large one runs alone at the end.
    run_all(read, [[n for n in range(len(chunks)) if n not in heavy], *groups], _DECODERS)
    return [arrays[position] for position in range(len(chunks))]


def _is_heavy(chunk: Chunk) -> bool:
    return chunk.codec is not None and chunk.codec.is_heavy


def _read_together(
    source: Source,
    chunks: Sequence[Chunk],
    targets: Mapping[int, Array],
    on_fault: OnFault,
    discard: bool,
) -> list[Array | None]:
    direct: list[int] = []
    into: dict[int, memoryview] = {}
    indirect: dict[object, list[int]] = {}
    for position, chunk in enumerate(chunks):
        if not (chunk.codec or chunk.strides or discard or position in targets):
            direct.append(position)
            continue
        target = targets.get(position)
        is_dense = not chunk.strides and (target is None or target.flags.c_contiguous)
        if chunk.codec or not (is_dense or discard):
            # Those that lie in the very same bytes get them from one read.
            indirect.setdefault((*chunk[2:5], chunk.crc, chunk.checksums), []).append(position)
            continue
        into[len(direct)] = DISCARD if target is None else byte_view(target)
        direct.append(position)

    arrays: list[Array | None] = [None] * len(chunks)

    def unpack(position: int, stored: Iterator[Bytes]) -> None:
        chunk = chunks[position]
        try:
            flat = _elements(chunk, stored)
            arrays[position] = _store(chunk, flat, targets.get(position), discard)
        except Malformed as fault:
            on_fault(chunk, source.mismatch(chunk, fault))

    held: list[list[int]] = []
    streamed: list[list[int]] = []
    for group in indirect.values():
        first = chunks[group[0]]
        is_whole = len(group) > 1 or first.strides or _is_heavy(first)
        is_streamed = first.size > _WINDOW and not is_whole
        (streamed if is_streamed else held).append(group)
    for groups in list(batches(held, lambda group: chunks[group[0]].size, _HELD_BYTES)) or [[]]:
        positions = direct + [group[0] for group in groups]
        buffers = _fetch(source, [chunks[position] for position in positions], into, discard)
        for position, buffer in zip(direct, buffers, strict=False):
            chunk = chunks[position]
            if buffer is None:
                on_fault(chunk, source.mismatch(chunk, Altered(CHECKSUM_FAILS)))
            elif not discard:
                spec, box = chunk.spec, chunk.box
                array = np.ndarray(box.shape if box else spec.shape, spec.dtype.dtype, buffer)
                if chunk.is_big_endian:
                    swap_bytes(array)
                arrays[position] = array
        for group, buffer in zip(groups, buffers[len(direct) :], strict=True):
            for position in group:
                if buffer is None:
                    chunk = chunks[position]
                    on_fault(chunk, source.mismatch(chunk, Altered(CHECKSUM_FAILS)))
                else:
                    unpack(position, iter([buffer]))
        direct, into, buffers = [], {}, []
    for (position,) in streamed:
        unpack(position, _stored(source, chunks[position], _WINDOW))
    return arrays


def windows(source: Source, chunk: Chunk, size: int) -> Iterator[Array]:
    """Yield a validated numeric chunk as flat arrays, reading about ``size`` bytes at a time.

    The checksum is verified before the last is given. A strided chunk is read whole.
    """
    try:
        yield from _elements(chunk, _stored(source, chunk, chunk.size if chunk.strides else size))
    except Malformed as fault:
        raise source.mismatch(chunk, fault) from fault


def _fetch(
    source: Source, chunks: Sequence[Chunk], into: Mapping[int, memoryview], is_thorough: bool
) -> list[Bytes | None]:
    """Return each chunk's bytes, or None where a checksum fails."""
    others = [chunk for chunk in chunks if chunk.crc is None]
    if not others:
        fetched = source.fetch(chunks, into)
        pairs = zip(chunks, fetched.buffers, fetched.crcs, strict=True)
        return [buffer if chunk.crc == crc else None for chunk, buffer, crc in pairs]
    checker = Checker(source, ((c.file, unit) for c in others for unit in c.checksums))
    fetched = checker.fetch(chunks, into, is_checked=all(map(has_checksum, others)))
    failures = checker.failures(is_thorough=is_thorough)

    def holds(chunk: Chunk, crc: int) -> bool:
        if chunk.crc is not None:
            return chunk.crc == crc
        return not any((chunk.file, unit) in failures for unit in chunk.checksums)

    results = zip(chunks, fetched.buffers, fetched.crcs, strict=True)
    return [buffer if holds(chunk, crc) else None for chunk, buffer, crc in results]


def _stored(source: Source, chunk: Chunk, size: int) -> Iterator[Bytes]:
    """Yield a chunk's bytes in pieces, the last only once all are checked."""
    units = (
        chunk.checksums if chunk.crc is None else [Checksum(chunk.offset, chunk.size, chunk.crc)]
    )
    checker = Checker(source, ((chunk.file, unit) for unit in units))
    width = chunk.spec.dtype.size or 1
    step = max(-(-size // width), 1) * width
    for start in range(0, chunk.size or 1, step):
        span = Span(chunk.file, chunk.offset + start, min(step, chunk.size - start))
        buffers = checker.fetch([span], {}, is_checked=has_checksum(chunk)).buffers
        if start + span.size == chunk.size and checker.failures():
            raise Altered(CHECKSUM_FAILS)
        yield buffers.pop()


def _elements(chunk: Chunk, stored: Iterator[Bytes]) -> Iterator[Array]:
    if chunk.codec:
        yield from _counted(chunk, chunk.codec.decode(chunk, stored), stored)
        return
    dtype = chunk.spec.dtype.dtype
    for piece in stored:
        array = (
            np.frombuffer(piece, dtype)
            if not chunk.strides
            else np.ndarray(chunk.shape, dtype, piece, strides=chunk.strides).reshape(-1)
        )
        if chunk.is_big_endian or not array.flags.c_contiguous:
            array = array.copy()  # Another chunk may lie in the same bytes.
        if chunk.is_big_endian:
            swap_bytes(array)
        del piece
        yield array
        del array


def _counted(chunk: Chunk, decoded: Iterator[Array], stored: Iterator[Bytes]) -> Iterator[Array]:
    """Pass a codec's arrays on, holding the last back until the codec has checked them all."""
    expected, seen = math.prod(chunk.shape), 0
    held = np.empty(0, chunk.spec.dtype.dtype)
    for array in decoded:
        if array.dtype != held.dtype or array.ndim != 1:
            raise TypeError(f"{type(chunk.codec).__name__} must give flat arrays of {held.dtype}")
        seen += len(array)
        if seen > expected:
            raise Malformed(f"has more values than its {expected} elements")
        if len(array):
            if len(held):
                yield held
            held = array
    for _ in stored if chunk.crc is not None or chunk.checksums else ():
        pass  # A codec that stops early must not escape the checksum.
    if seen < expected:
        raise Malformed(f"has {seen} values for {expected} elements")
    yield held


def _store(
    chunk: Chunk, flat: Iterator[Array], target: Array | None, discard: bool
) -> Array | None:
    dtype, shape = chunk.spec.dtype, chunk.shape
    if discard:
        for _ in flat:
            pass
        return None
    if _is_heavy(chunk):
        (whole,) = flat
        if target is None:
            return whole.reshape(shape)
        target[...] = whole.reshape(shape)
        return target
    if target is None and not dtype.size:  # Room for objects is not lazy, so they come first.
        return np.concatenate(list(flat)).reshape(shape)
    target = new_array(dtype, shape) if target is None else target
    if target.flags.c_contiguous:
        filled, line = 0, target.reshape(-1)
        for array in flat:
            line[filled : filled + len(array)] = array
            filled += len(array)
    else:
        cursor = Cursor(flat)
        for box in runs(shape, _WINDOW // 2 // target.itemsize):
            target[box.slices()] = cursor.take(box.size).reshape(box.shape)
    return target
