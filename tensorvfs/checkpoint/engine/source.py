"""One version of one checkpoint: its index, its open files, and errors that say where."""

from __future__ import annotations

import math
import traceback
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import count
from typing import NoReturn, TypeAlias

from tensorvfs.base.crc32c import CRCS, crc32c
from tensorvfs.base.forks import ForkSafeLock
from tensorvfs.base.threads import run_all
from tensorvfs.checkpoint.formats import foreign
from tensorvfs.checkpoint.formats.contract import Format, Index
from tensorvfs.checkpoint.formats.probe import are_back, broken_link, look, require_unencoded
from tensorvfs.checkpoint.model.boxes import cover_fault
from tensorvfs.checkpoint.model.chunks import Checksum, Chunk, describe, has_checksum
from tensorvfs.checkpoint.model.faults import (
    Altered,
    Foreign,
    Malformed,
    MissingShardError,
    data_loss,
)
from tensorvfs.checkpoint.model.names import STRUCTURE_NAME
from tensorvfs.errors import (
    AbortedError,
    CancelledError,
    DataLossError,
    NotFoundError,
    OpError,
    ResourceExhaustedError,
    UnimplementedError,
)
from tensorvfs.files.location import Location
from tensorvfs.files.ranges.fetcher import Fetch
from tensorvfs.files.ranges.open_files import OpenFile, OpenFiles
from tensorvfs.files.ranges.planner import Range, Span
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.filesystem_api.versions import is_same_content, is_same_version

OnFault: TypeAlias = Callable[[Chunk, OpError], None]
"""Told of each chunk that cannot be read. Reading goes on unless it raises."""

_TELLING_HEAD = 64
_TENSOR_OVERHEAD = 512
_ELEMENT_OVERHEAD = 48  # A pointer, and the head of a bytes object.


def fail(what: object, error: OpError) -> NoReturn:
    raise error


def _checksum_start(chunk: Chunk) -> tuple[str, int]:
    """Views of one storage share their checksum."""
    return chunk.file, next(iter(chunk.checksums), chunk).offset


class Source:
    """What the engine reads from. Threads share it."""

    def __init__(
        self, format: Format, index: Index, files: OpenFiles, location: Location, name: str
    ) -> None:
        self.format, self.index, self.files, self.name = format, index, files, name
        self.location = location
        if index.has_linked_files:
            files.is_same = is_same_content
        self.hints = files.folder.filesystem.read_hints
        self.indexed = dict(files.versions)
        """The files that the index was read from. Any other is opened when it is first needed."""
        self.partly_read: dict[tuple[str, Checksum], dict[Span, int] | None] = {}
        """For a checksum around several reads, the CRCs of its pieces so far; None once it held."""
        self.finishing = ForkSafeLock()
        """Held while the rest of such a unit is read, so that threads do not each read it."""
        self.failed: set[tuple[str, int]] = set()
        """Where each failed checksum starts, so that no slice is cut from its bytes unchecked."""
        self.is_abandoned = False
        """Set on a copy, it ends that copy's reads before their next request."""
        self._heads: dict[str, bytes] = {}
        self._broken_links: dict[str, OpError | None] = {}

    @property
    def data_files(self) -> Sequence[str]:
        return self.index.files if self.index.listing is None else self.index.files[:-1]

    @cached_property
    def places(self) -> dict[str, int]:
        """Each tensor's place in ``index.specs``."""
        return dict(zip(self.index.specs, count()))

    def fingerprint(self) -> tuple[int, ...] | None:
        """Return a small value that is equal for the same listing, wherever it is stored."""
        if self.index.listing is None:
            return None
        listing = self.index.significant(self.index.listing)
        return len(listing), crc32c(listing), zlib.crc32(listing)

    def chunks(self, name: str) -> Sequence[Chunk]:
        """Return the chunks of a tensor, which are sure to cover it exactly."""
        try:
            chunks = self.index.chunks(name)
            if len(chunks) == 1 and chunks[0].box is None:
                return chunks
            if fault := cover_fault(self.index.specs[name].shape, [c.region for c in chunks]):
                raise Malformed(fault)
        except Malformed as error:
            raise data_loss(f"tensor {name!r}: {error}", error, "read", self.location.uri)  # noqa: B904
        except UnimplementedError as error:
            raise self.unreadable(f"tensor {name!r}: {error.message}") from error
        return [chunks[0]._replace(box=None)] if len(chunks) == 1 else chunks

    def footprint(self, name: str) -> int:
        """Return about the memory that a tensor takes once it is read, without reading it."""
        dtype, shape = self.index.specs[name]
        if dtype.size:
            return dtype.size * math.prod(shape) + _TENSOR_OVERHEAD
        try:
            stored = self.index.stored_size(name)
            if stored is None:
                stored = sum(max(chunk.size, 0) for chunk in self.index.chunks(name))
        except (Malformed, UnimplementedError):
            return _TENSOR_OVERHEAD  # Reading will report it, in its turn.
        return stored + _ELEMENT_OVERHEAD * math.prod(shape) + _TENSOR_OVERHEAD

    def confirm(self, opened: OpenFile | None = None) -> None:
        """Raise ``AbortedError`` if the index was replaced, or was before this file was opened."""
        listing = self.index.listing
        if opened and (opened.is_confirmed or listing is None):
            return
        for name in self.indexed if listing is None else self.index.files[-1:]:
            file = self.files.locate(name)
            now = look(file)
            # A listing is compared by content too, and so need not be trusted by length and time.
            is_same = bool(now and is_same_version(self.indexed[name], now))
            if now and listing is not None and not (is_same and now.version):
                try:
                    content = file.read_bytes(len(listing) + 1)
                    is_same = self.index.significant(content) == self.index.significant(listing)
                except NotFoundError:
                    is_same = False
            if not is_same:
                raise self.replaced()
        if opened:
            opened.is_confirmed = True

    def require_current(self, name: str) -> None:
        """Raise ``AbortedError`` if a tensor may have changed, though the index has not.

        That takes a file which the index was not read from, and has no checksums for.
        """
        files = {chunk.file for chunk in self.chunks(name) if not has_checksum(chunk)}
        for file in (files & self.files.versions.keys()) - self.indexed.keys():
            now = look(self.files.locate(file))
            if not (now and now.version and is_same_version(self.files.versions[file], now)):
                raise self.replaced()

    def has_replaced_file(self) -> bool:
        """Return whether a file is no longer the version that was first opened."""
        for name, then in list(self.files.versions.items()):
            if not ((now := look(self.files.locate(name))) and self.files.is_same(then, now)):
                return True
        return False

    def fetch(
        self,
        ranges: Sequence[Range],
        into: Mapping[int, memoryview] | None = None,
        *,
        is_checked: bool = True,
    ) -> Fetch:
        """Read byte ranges. Where no checksum will vouch for them, versions have to."""
        crc = CRCS[self.index.crc] if self.index.crc else None

        def before_read(opened: OpenFile) -> None:
            if self.is_abandoned:
                raise CancelledError("nobody waits for this read any more")
            if not is_checked:
                self.confirm(opened)

        try:
            fetched = Fetch(self.files, ranges, into, crc, before_read)
            for name in () if is_checked else {each.file for each in ranges} & self.indexed.keys():
                self.files.require_unwritten(name)
        except NotFoundError:
            self._confirm_loss({each.file for each in ranges})
            raise
        except DataLossError:
            self.confirm()
            raise
        return fetched

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> Sequence[Bytes]:
        """Read for the index. What it learns from a data file has to be of the listing's save."""
        spans = [Span(*each) for each in ranges]
        return self.fetch(spans, is_checked=self.index.listing is None).buffers

    def lengths(self, names: Iterable[str]) -> dict[str, int | None]:
        """Return each file's length, or None if it is missing."""
        lengths: dict[str, int | None] = dict.fromkeys(names)

        def measure(name: str) -> None:
            with suppress(NotFoundError):
                self.files.statistics(name)

        if unseen := [name for name in lengths if name not in self.files.versions]:
            run_all(measure, unseen, self.hints.parallelism)
        for name in lengths:
            if seen := self.files.versions.get(name):
                require_unencoded(self.files, name)
                lengths[name] = seen.length
        if missing := [name for name, length in lengths.items() if length is None]:
            self._confirm_loss(missing[:1])
        return lengths

    def _confirm_loss(self, names: Iterable[str]) -> None:
        """Raise ``AbortedError`` unless one of these files is missing under the same index."""
        self.confirm()
        if are_back(map(self.files.locate, names), self.hints.parallelism):
            raise self.replaced()

    def mismatch(self, chunk: Chunk, fault: Malformed) -> DataLossError:
        """Explain why a file disagrees with the index: either may have been replaced."""
        if isinstance(fault, Altered):
            self.failed.add(_checksum_start(chunk))
        if chunk.file in self.indexed:
            self.files.require_unwritten(chunk.file)
            return self.damage(chunk, fault)
        with self.files.use(chunk.file) as opened:
            self.confirm(opened)
            if chunk.file not in self._heads:
                size = min(opened.statistics.length, _TELLING_HEAD)
                self._heads[chunk.file] = opened.file.read(0, size)
        head = self._heads[chunk.file]
        # Tensor bytes can look like anything, so only kinds that are text are named. A state's
        # plain values are JSON, so that is named only in another file that is too short.
        is_text = head and head.isascii() and b"\0" not in head
        may_be_state = isinstance(fault, Altered) or STRUCTURE_NAME in self.index.specs
        is_state = head.startswith((b"{", b"[")) and may_be_state
        if is_text and not is_state and (kind := foreign.identify("", head)):
            fault = Foreign(f"cannot be read: the file is {kind}")
        return self.damage(chunk, fault)

    def has_failed(self, chunk: Chunk) -> bool:
        return bool(self.failed) and _checksum_start(chunk) in self.failed

    def missing(self, file: str, message: str) -> MissingShardError:
        location = self.files.locate(file)
        if file not in self._broken_links:
            self._broken_links[file] = broken_link(location)
        cause = f": {link.message}" if (link := self._broken_links[file]) else ""
        return MissingShardError(message + cause, operation="read", uri=location.uri)

    def damage(self, chunk: Chunk, fault: Malformed) -> DataLossError:
        uri = self.files.locate(chunk.file).uri
        return data_loss(f"{describe(chunk)} {fault}", fault, "read", uri)

    def unreadable(self, message: str) -> UnimplementedError:
        return UnimplementedError(message, operation="read", uri=self.location.uri)

    def replaced(self) -> AbortedError:
        message = "the checkpoint was replaced or deleted after it was opened; open it again"
        return AbortedError(message, operation="read", uri=self.location.uri)

    @contextmanager
    def allocating(self) -> Iterator[None]:
        """Turn a lack of memory into one of our errors, and let no failure hold the arrays."""
        try:
            yield
        except (OpError, KeyboardInterrupt) as error:
            traceback.clear_frames(error.__traceback__)
            raise
        except MemoryError as error:
            traceback.clear_frames(error.__traceback__)
            message = str(error) or "there is no memory left"
            raise ResourceExhaustedError(
                message, operation="read", uri=self.location.uri
            ) from error
