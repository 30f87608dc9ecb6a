"""Looks at a path for all the formats, so that no request is made twice."""

from __future__ import annotations

import io
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint.model.faults import CutShort, Malformed, MissingShardError, data_loss
from tensorvfs.errors import (
    AbortedError,
    FailedPreconditionError,
    NotFoundError,
    PermissionDeniedError,
    UnimplementedError,
)
from tensorvfs.files.location import Location
from tensorvfs.files.ranges.fetcher import Fetch
from tensorvfs.files.ranges.open_files import OpenFiles, stays_inside
from tensorvfs.files.ranges.planner import Span
from tensorvfs.filesystem_api import FileStatistics, ReadHints
from tensorvfs.filesystem_api.files import Bytes

ABSENT = (NotFoundError, FailedPreconditionError)
"""What opening a file raises when nothing, or a folder, has its name."""
END_SIZE = 4096
_LARGEST_BLOCK = 128 << 10
_MOST_BLOCKS = 512


class Probe:
    """A format's view of one path: what the path is, and a way to read it.

    A probe has a name within a folder. The probe of the folder itself has the empty name.
    """

    def __init__(
        self,
        files: OpenFiles,
        name: str,
        *,
        is_likely: bool = False,
        listed: Collection[str] | None = None,
    ) -> None:
        self.name = name
        """The last part of the path."""
        self._files = files
        self._is_likely = is_likely
        self.listed = listed
        """The names in the folder, if it has been listed already."""
        self._is_file: bool | None = (
            None if listed is None or name.split("/")[0] in listed else False
        )
        self._looked: list[FileStatistics | None] = []
        self._head: bytes | None = None
        self._tail: bytes | None = None

    @property
    def is_file(self) -> bool:
        """Whether the path is a file. Later reads are pinned to the version that this found."""
        if self._is_file is None:
            # Opening is the cheapest way to look for a likely file, and the dearest for a folder.
            could_be = self.name and (self._is_likely or (self._look() and not self.is_folder))
            try:
                self._is_file = bool(could_be and self._files.statistics(self.name))
            except ABSENT:
                self._is_file = False
        return self._is_file

    @property
    def is_folder(self) -> bool:
        """Whether a folder has this name."""
        if not self.name and self.listed is not None:
            return True
        statistics = None if self._is_file else self._look()
        return bool(statistics and statistics.is_directory)

    @property
    def size(self) -> int:
        """The file's length, or 0 if there is no file."""
        return self._files.statistics(self.name).length if self.is_file else 0

    @property
    def head(self) -> bytes:
        """The file's first 4 KiB, or all that there is."""
        if self._head is None:
            self._head = self.read(0, min(self.size, END_SIZE))
        return self._head

    @property
    def tail(self) -> bytes:
        """The file's last 4 KiB, or all that there is."""
        if self._tail is None:
            self._tail = self.read(max(self.size - END_SIZE, 0), min(self.size, END_SIZE))
        return self._tail

    def read(self, offset: int, size: int) -> bytes:
        """Return ``size`` bytes from ``offset``.

        If the file is too short, raise ``Malformed`` before allocating any memory.
        """
        self._require_range(offset, size)
        for known, start in ((self._head, 0), (self._tail, max(self.size - END_SIZE, 0))):
            if known is not None and start <= offset <= start + len(known) - size:
                return known[offset - start : offset - start + size]
        return bytes(self.read_many([(offset, size)])[0]) if size else b""

    def read_many(self, ranges: Sequence[tuple[int, int]]) -> Sequence[Bytes]:
        """Read several (offset, size) ranges as ``read`` does, in parallel and in few requests."""
        for offset, size in ranges:
            self._require_range(offset, size)
        require_unencoded(self._files, self.name)
        return Fetch(self._files, [Span(self.name, *each) for each in ranges]).buffers

    def sibling(self, name: str) -> Probe:
        """Return another name of the same folder, or a path below it that ``inside`` passed."""
        if name == self.name:
            return self
        return Probe(self._files, name, is_likely=True, listed=self.listed)

    def required(self) -> Probe:
        """Return this file of a checkpoint, or raise ``NotFoundError`` if it is missing."""
        require_file(self, "this file of the checkpoint is missing")
        return self

    def siblings(self, prefix: str = "") -> list[str]:
        """List the names in the folder with this prefix, or none if the filesystem cannot list."""
        return list(listing(self._files.folder, prefix))

    @contextmanager
    def naming_faults(self) -> Iterator[None]:
        """Turn a ``Malformed`` into a ``DataLossError`` that names this file."""
        try:
            yield
        except Malformed as fault:
            raise data_loss(str(fault), fault, "load_checkpoint", location_of(self).uri) from fault
        except UnimplementedError as error:
            raise error if error.uri else error.locate("load_checkpoint", location_of(self).uri)  # noqa: B904

    def _require_range(self, offset: int, size: int) -> None:
        if offset < 0 or size < 0:
            raise Malformed(f"it refers to {size} bytes at offset {offset}")
        if offset + size > self.size:
            raise CutShort(
                f"it needs {size} bytes at offset {offset}, but is cut short at {self.size}"
            )

    def _look(self) -> FileStatistics | None:
        if not self._looked:
            self._looked.append(look(location_of(self) if self.name else self._files.folder))
        return self._looked[0]


def inside(path: str) -> str:
    """Return a relative path that a file gave, or raise ``Malformed`` if it leaves the folder."""
    if not stays_inside(path):
        raise Malformed(f"it refers to {path!r}, which is not a path inside its folder")
    return path


def probe_at(location: Location, *, is_likely: bool = False) -> Probe:
    """A path that ends in a slash, or is a root, gives the empty name in that folder."""
    is_root = location.filesystem.is_root(location.path)
    if is_root or location.path.endswith("/"):
        return Probe(OpenFiles(location if is_root else location.at(location.path.rstrip("/"))), "")
    return Probe(OpenFiles(location.parent), location.name, is_likely=is_likely)


def probe_in(folder: Location, listed: Collection[str] | None) -> Probe:
    """Return the empty name in a folder. Its listing, if known, saves looking for absent files."""
    return Probe(OpenFiles(folder), "", listed=listed)


def require_file(probe: Probe, message: str) -> None:
    """Raise ``NotFoundError`` if a file of a checkpoint is missing."""
    if not probe.is_file:
        location = location_of(probe)
        missing = MissingShardError(message, operation="load_checkpoint", uri=location.uri)
        raise broken_link(location) or missing


def require_unencoded(files: OpenFiles, name: str) -> None:
    """Refuse an opened file that its store keeps compressed, in which no offset would be right."""
    if (seen := files.versions.get(name)) and seen.content_encoding:
        raise UnimplementedError(
            f"it is stored with Content-Encoding: {seen.content_encoding}, so its parts cannot be "
            "read in place; 'tvfs cp' it to disk, which inflates it",
            uri=files.locate(name).uri,
        )


def broken_link(location: Location) -> MissingShardError | None:
    """Return the error for a name that cannot be opened, if that is as it links to nothing."""
    with suppress(PermissionDeniedError):
        entry = listing(location.parent, location.name).get(location.name)
        if entry and entry.is_symlink and not look(location):
            message = (
                "it is a symbolic link whose target is missing; if the folder was copied from "
                "a cache, copy it again and follow its links"
            )
            return MissingShardError(message, operation="load_checkpoint", uri=location.uri)
    return None


def overtaken(location: Location) -> AbortedError:
    message = "the checkpoint was replaced while it was being opened; open it again"
    return AbortedError(message, operation="load_checkpoint", uri=location.uri)


def files_of(probe: Probe) -> OpenFiles:
    return probe._files


def hints_of(probe: Probe) -> ReadHints:
    return probe._files.folder.filesystem.read_hints


def location_of(probe: Probe) -> Location:
    return probe._files.folder.child(probe.name)


def look(location: Location) -> FileStatistics | None:
    try:
        return location.stat()
    except ABSENT:
        return None


def are_back(files: Iterable[Location], threads: int) -> bool:
    """Tell whether a missing file is there after all. A copy may put back the same index too."""
    return all(each and not each.is_directory for each in map_all(look, files, threads))


def listing(folder: Location, prefix: str = "") -> dict[str, FileStatistics]:
    """Return a folder's entries; none if it is missing, or the filesystem cannot list."""
    try:
        return dict(folder.filesystem.scan(folder.path, prefix=prefix))
    except (*ABSENT, UnimplementedError):
        return {}


class SeekableFile(io.RawIOBase):
    """A file for the libraries that want one, made of reads by position."""

    size: int
    _position = 0

    @abstractmethod
    def at(self, offset: int, size: int) -> bytes:
        """Return ``size`` bytes from ``offset``, which lie within the file."""

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(offset + (0, self._position, self.size)[whence], 0)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        start, left = self._position, max(self.size - self._position, 0)
        self._position += left if size is None or size < 0 else min(size, left)
        return self.at(start, self._position - start)

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        memoryview(buffer)[: len(content)] = content
        return len(content)


class ProbeFile(SeekableFile):
    """All of a file, or a stretch of it. It reads whole blocks, and keeps the latest."""

    def __init__(self, probe: Probe, start: int = 0, size: int | None = None) -> None:
        self._probe, self._start = probe, start
        self.size = probe.size - start if size is None else size
        self.block_size = max(min(hints_of(probe).max_gap // 8, _LARGEST_BLOCK), 4096)
        self._blocks: dict[int, Bytes] = {}

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Fetch each offset and size in one round trip, as many of them as can be kept."""
        wanted = {number for each in ranges for number in self._numbers(*each)}
        self._load(sorted(wanted - self._blocks.keys())[: _MOST_BLOCKS // 2])

    def at(self, offset: int, size: int) -> bytes:
        numbers = self._numbers(offset, size)
        if len(numbers) > _MOST_BLOCKS // 2:
            return self._probe.read(self._start + offset, size)
        blocks = {number: self._blocks[number] for number in numbers if number in self._blocks}
        if len(blocks) < len(numbers):
            blocks |= self._load([number for number in numbers if number not in blocks])
        step = self.block_size
        return b"".join(
            blocks[n][max(offset - n * step, 0) : offset + size - n * step] for n in numbers
        )

    def _numbers(self, offset: int, size: int) -> range:
        start, stop = max(offset, 0), min(offset + size, self.size)
        return range(start // self.block_size, -(-stop // self.block_size) if start < stop else 0)

    def _load(self, numbers: list[int]) -> dict[int, Bytes]:
        step = self.block_size
        ranges = [(self._start + n * step, min(step, self.size - n * step)) for n in numbers]
        loaded = dict(zip(numbers, self._probe.read_many(ranges), strict=True))
        self._blocks |= loaded
        for oldest in list(self._blocks)[:-_MOST_BLOCKS]:
            del self._blocks[oldest]
        return loaded
