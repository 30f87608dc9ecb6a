"""The one way to copy a file: checked from end to end, and visible whole or not at all."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple, TypeAlias

from tensorvfs.base import checksums
from tensorvfs.files.location import Location
from tensorvfs.files.ranges.streaming import stream
from tensorvfs.files.resumption import ResumeRecord
from tensorvfs.filesystem_api import (
    CopyDetails,
    FileStatistics,
    WritableFile,
    bandwidth,
    paths,
    progress,
)
from tensorvfs.filesystem_api.atomic import (
    RenamedFile,
    create_file,
    may_overwrite_itself,
    require_version,
)
from tensorvfs.filesystem_api.errors import (
    AlreadyExistsError,
    DataLossError,
    OpError,
)
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.filesystem_api.permissions import no_wider_than
from tensorvfs.filesystem_api.splitting import reads_are_cheap
from tensorvfs.filesystem_api.versions import is_same_content

OnProgress: TypeAlias = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all. It may raise to stop the work."""
Pieces: TypeAlias = Iterator[Bytes]
Inspect = Callable[[Pieces], Pieces]

ATTEMPTS = 3
"""How often a copy is tried whose source changes, or whose bytes arrive damaged."""
_SMALL_BYTES = 1 << 20
_INFLATED_BYTES = 4 << 20


def ignore_progress(done: int, total: int) -> None:
    """The ``OnProgress`` of a caller who is not watching."""


class Copied(NamedTuple):
    source: FileStatistics
    """The version that was copied."""
    target: FileStatistics | None = None
    """The version that was written, if the filesystem told it."""


@dataclass(frozen=True, kw_only=True)
class CopyOptions:
    """How ``copy_file`` writes its target, and who hears of it."""

    durable: bool = False
    if_absent: bool = False
    if_version: str | None = None
    replace_link: bool = False
    """The target is a link, which is to be replaced and not written through."""
    mtime_nsec: int | None = None
    """The time that the copy is to bear. A store keeps it in the object's metadata."""
    report: OnProgress = ignore_progress
    inspect: Inspect | None = None
    """Passes on the source's bytes, and raises ``DataLossError`` if they are damaged."""
    confirm: Callable[[FileStatistics], None] | None = None
    """Called with the source's version just before the copy appears. It may raise to stop that."""
    resume: ResumeRecord | None = None
    create: Callable[[str], WritableFile] | None = None
    """Starts the target, for a caller who publishes it, as a transaction does."""


def copy_file(
    source: Location,
    target: Location,
    options: CopyOptions | None = None,
    listed: FileStatistics | None = None,
) -> Copied:
    """Copy a file: within one filesystem by its own means, and otherwise by parallel reads.

    The target's folder must exist. ``listed`` is the source's statistics if the caller has them,
    which saves a request. If that version is gone, the copy may raise ``AbortedError``.
    """
    options = options or CopyOptions()
    listed = listed or source.stat()
    if not options.create and (is_same(source, target) or may_be_its_source(source, target)):
        source.filesystem.get_file_size(source.path)
        if options.if_absent:
            refuse_existing(target)
        return Copied(listed)
    if bandwidth.limit and is_near(source) and is_near(target):
        options = replace(options, report=_paced(options.report))  # A disk may be a mount.
    with no_wider_than(listed):
        needs_bytes = options.create or listed.is_special or (options.inspect and is_near(source))
        if is_native(source, target) and not needs_bytes:
            return Copied(listed, _copy_natively(source, target, options, listed))
        for _ in range(0 if is_near(source) else ATTEMPTS - 1):
            try:
                return _stream_copy(source, target, options, listed)
            except DataLossError:  # The bytes may have been damaged in transit.
                if options.resume:
                    options.resume.discard()
        return _stream_copy(source, target, options, listed)


def _paced(report: OnProgress) -> OnProgress:
    before = 0

    def pace(done: int, total: int) -> None:
        nonlocal before
        report(done, total)
        count, before = max(0, done - before), done
        bandwidth.pace("up", count)

    return pace


def is_same(one: Location, other: Location) -> bool:
    """Tell whether two names lead to one file or folder."""
    return one.filesystem is other.filesystem and one.canonical() == other.canonical()


def may_be_its_source(source: Location, target: Location) -> bool:
    """Tell whether a target has the bytes already, and writing it could empty the source."""
    return may_overwrite_itself(source.filesystem, source.path, target.filesystem, target.path)


def is_native(source: Location, target: Location) -> bool:
    """Tell whether one filesystem does the copy itself, so that no byte passes through us."""
    origin = getattr(source.filesystem, "origin", source.filesystem)  # That of a ``Snapshot``.
    return origin is target.filesystem and source.filesystem.implements("copy_file")


def is_near(place: Location) -> bool:
    """Tell whether reading there costs next to nothing, as on a disk."""
    return reads_are_cheap(place.filesystem.read_hints)


def is_on_server(source: Location, target: Location) -> bool:
    """Tell whether a copy is made far away, where we could look at its bytes only at a cost."""
    return is_native(source, target) and not is_near(source)


def is_inflated(source: FileStatistics, target: Location) -> bool:
    """Tell whether a copy undoes the source's gzip encoding, since the target cannot keep it."""
    return source.content_encoding == "gzip" and not target.filesystem.implements("get_attributes")


def own_mtime(file: FileStatistics) -> int:
    """Return the time of the file that an object was made of, if it is known."""
    return file.mtime_nsec if file.original_mtime_nsec is None else file.original_mtime_nsec


def _copy_natively(
    source: Location, target: Location, options: CopyOptions, listed: FileStatistics
) -> FileStatistics | None:
    filesystem, done, written = target.filesystem, 0, None

    def advance(count: int) -> None:
        nonlocal done
        done += count
        options.report(done, max(done, listed.length))

    is_conditional = options.if_absent or options.if_version is not None
    needs_staging = is_conditional or options.replace_link or options.confirm
    advance(0)
    with progress.watching(advance):
        if filesystem.guarantees.atomic_rename and needs_staging:
            staging = paths.staging_path(target.path)
            try:
                source.filesystem.copy_file(source.path, staging)
                set_time(target.at(staging), options.mtime_nsec)
                staged = filesystem.stat(staging)
                if options.confirm:
                    options.confirm(listed)
                if is_conditional:
                    filesystem.rename_file_if(staging, target.path, version=options.if_version)
                else:
                    filesystem.rename_file(staging, target.path)
            except BaseException as error:
                with suppress(OpError):
                    filesystem.delete_file(staging)
                if isinstance(error, OpError):
                    error.message = error.message.replace(paths.split(staging)[1], target.name)
                raise
            if (now := target.stat_if_exists()) and is_same_content(now, staged):
                written = now
        else:
            if options.confirm:
                options.confirm(listed)
            if options.if_version is not None:
                require_version(filesystem, target.path, options.if_version)
            # A store's link is a copy that is made only if the name is free.
            copy = source.filesystem.link_file if options.if_absent else source.filesystem.copy_file
            copy(source.path, target.path)
            set_time(target, options.mtime_nsec)
    advance(max(0, listed.length - done))
    return written


def _stream_copy(
    source: Location, target: Location, options: CopyOptions, listed: FileStatistics
) -> Copied:
    with ExitStack() as stack:
        reader = stack.enter_context(source.filesystem.open_listed_file(source.path, listed))
        version = reader.stat()
        writer = stack.enter_context(_start(source, target, options, version))
        kept = writer.tell() if options.resume and options.resume.token else 0
        # What a growing file gains meanwhile is left out, so the copy is of one version.
        hints, stop = source.filesystem.read_hints, version.length or None
        pieces: Pieces = stack.enter_context(closing(stream(reader, hints, kept, stop)))
        if kept and options.resume:  # It passes through the checks too.
            start = stack.enter_context(options.resume.open_kept_part() or reader)
            pieces = chain(stream(start, target.filesystem.read_hints, 0, kept), pieces)
        pieces = checked(pieces, source, version)
        if options.inspect:
            pieces = options.inspect(pieces)
        if is_inflated(version, target):
            pieces = inflated(pieces, source)
        done = 0
        options.report(0, version.length)
        for piece in pieces:
            if (done := done + len(piece)) > kept:
                writer.append(piece)
                options.report(done, max(done, version.length))
        if options.durable:
            writer.sync()
        if version.is_special:
            version = replace(version, length=done)
        elif options.confirm:
            options.confirm(version)
    if options.resume:
        options.resume.forget()
    written = writer.published
    if not (written and written.mtime_nsec == options.mtime_nsec) and not options.create:
        written = None if set_time(target, options.mtime_nsec) else written
    return Copied(version, written)


def _start(
    source: Location, target: Location, options: CopyOptions, version: FileStatistics
) -> WritableFile:
    filesystem, path = target.filesystem, target.path
    if options.create:
        return options.create(path)
    if options.replace_link and filesystem.guarantees.atomic_rename:
        if options.if_absent:
            require_version(filesystem, path, None)
        return RenamedFile(filesystem, path, options.if_version)
    if options.if_version is not None:
        return create_file(filesystem, path, if_version=options.if_version)
    details = copy_details(source, target, options)
    record = None if is_inflated(version, target) else options.resume
    if record and record.open(source, version, details):
        details = replace(details, token=record.token, on_token=record.save)
    elif options.mtime_nsec is None and not details.attributes:
        return create_file(filesystem, path, if_absent=options.if_absent)
    return filesystem.start_copy(path, details)


def copy_details(source: Location, target: Location, options: CopyOptions) -> CopyDetails:
    """Return what a copy through us takes along, which costs a request between two stores."""
    details = CopyDetails(
        if_absent=options.if_absent,
        will_sync=options.durable,
        original_mtime_nsec=options.mtime_nsec,
    )
    ends = source.filesystem, target.filesystem
    if not all(each.implements("get_attributes") for each in ends):
        return details
    endpoints = {each.options.get("endpoint") for each in ends}
    return replace(
        details,
        attributes=source.filesystem.get_attributes(source.path),
        is_same_service=source.scheme == target.scheme and len(endpoints) == 1,
    )


def set_time(file: Location, mtime_nsec: int | None) -> bool:
    """Give a file a time, where that can be done, and tell whether it was."""
    if mtime_nsec and file.filesystem.implements("set_mtime"):
        with suppress(OpError):  # Some mounts refuse, and the copy is good without it.
            file.filesystem.set_mtime(file.path, mtime_nsec)
            return True
    return False


def checked(pieces: Pieces, source: Location, version: FileStatistics) -> Pieces:
    """Pass a file's bytes on, and raise at their end unless they have its stored checksum."""
    stored = version.checksums
    if not stored and source.filesystem.implements("get_checksums"):
        if version.length <= _SMALL_BYTES:
            content = b"".join(map(bytes, pieces))
            pieces = iter([content])
            # The version of a small object is often its MD5, which saves the request.
            if checksums.compute("md5", content) == version.version:
                yield content
                return
        stored = source.filesystem.get_checksums(source.path, version)
    elif version.length > _SMALL_BYTES and checksums.CRCS.isdisjoint(stored):
        stored = source.filesystem.get_checksums(source.path, version)
    algorithm = checksums.cheapest(stored)
    if algorithm is None:
        yield from pieces
        return
    checksum = checksums.Checksum(algorithm)
    for piece in pieces:
        checksum.update(piece)
        yield piece
    if checksum.hexdigest() != stored[algorithm]:
        message = f"its bytes do not have the {algorithm} checksum that is stored with it"
        raise DataLossError(message, operation="copy", uri=source.uri)


def inflated(pieces: Pieces, source: Location) -> Pieces:
    """Undo a gzip encoding, in bounded memory."""
    inflater = None
    try:
        for rest in pieces:
            while rest or (inflater and inflater.unconsumed_tail):
                if inflater is None or inflater.eof:  # Several gzip members make one file.
                    inflater = zlib.decompressobj(16 + zlib.MAX_WBITS)
                yield inflater.decompress(rest, _INFLATED_BYTES)
                rest = inflater.unused_data or inflater.unconsumed_tail
        if inflater:
            yield inflater.flush()
            if not inflater.eof:
                raise zlib.error("it is cut short")
    except zlib.error as error:
        message = f"it is marked as gzip-encoded, but cannot be unpacked: {error}"
        raise DataLossError(message, operation="copy", uri=source.uri) from error


def write_file(target: Location, pieces: Iterable[Bytes], *, if_absent: bool = False) -> None:
    """Store pieces as one file, atomically where the filesystem can."""
    with create_file(target.filesystem, target.path, if_absent=if_absent) as file:
        for piece in pieces:
            file.append(piece)


def refuse_existing(target: Location) -> None:
    """Raise ``AlreadyExistsError`` if the name is taken."""
    if target.filesystem.path_exists(target.path):
        raise AlreadyExistsError("it exists already", uri=target.uri)
