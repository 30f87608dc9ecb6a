"""Finds TFRecord files and opens them in turn, fetching the next ones while one is read."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Generator, Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeAlias

from tensorvfs.base.forks import Origin
from tensorvfs.base.threads import Cancellation, Job
from tensorvfs.files.location import Location
from tensorvfs.files.matching import expand
from tensorvfs.files.ranges.read_ahead import open_for_streaming, with_read_ahead
from tensorvfs.filesystem_api import FileStatistics, RandomAccessFile
from tensorvfs.filesystem_api.errors import NotFoundError, OpError
from tensorvfs.filesystem_api.globbing import has_wildcard
from tensorvfs.filesystem_api.paths import PathLike
from tensorvfs.filesystem_api.splitting import reads_are_cheap

Sources: TypeAlias = PathLike | Location | Iterable[PathLike]

_SMALL_FILE = 4 << 20
"""A file up to this size is fetched whole. Of a larger one, only so much is fetched ahead."""
_MOST_BYTES_AHEAD = 32 << 20
_GROWTH = 4
"""Beyond one file, at most this many times what has been read is fetched ahead."""


class RecordFile(NamedTuple):
    location: Location
    listed: FileStatistics | None = None
    """What a pattern's listing said of it, which saves the request to open it."""


def find_files(uris: Sources) -> list[Location]:
    return [each.location for each in _find(uris)]


def open_in_turn(uris: Sources) -> Generator[tuple[Location, RandomAccessFile], None, None]:
    """Yield each file open, until the next is asked for. A file's failure is raised in its turn."""
    waiting = deque(_find(uris))
    ahead: deque[tuple[Location, int, Job[_Started] | None]] = deque()
    cancellation, bytes_read, usual_length = Cancellation(), 0, _SMALL_FILE
    origin = Origin()
    try:
        while waiting or ahead:
            room = min(_SMALL_FILE + _GROWTH * bytes_read, _MOST_BYTES_AHEAD)
            room -= sum(size for _, size, _ in ahead)
            while waiting:
                location, listed = waiting[0]
                hints = location.filesystem.read_hints
                size = min(listed.length if listed else usual_length, _SMALL_FILE)
                is_far = hints.parallelism > 1 and not reads_are_cheap(hints)
                has_room = len(ahead) < 2 or (size <= room and len(ahead) < hints.parallelism)
                if ahead and not (is_far and has_room):
                    break
                start = partial(cancellation.cover, partial(_Started, waiting.popleft()))
                ahead.append((location, size, Job(start) if is_far else None))
                room -= size
            location, _, job = ahead[0]
            file = _result_of(job) or open_for_streaming(location)
            ahead.popleft()
            with file:
                yield location, file
            if isinstance(file, _Started):
                bytes_read += (usual_length := file.stat().length)
    finally:
        cancellation.interrupt()
        for _, _, job in ahead:
            if job and origin.is_here() and not sys.is_finalizing():
                job.wait()
                if not (job.is_running or job.failure):
                    job.result().close()


def _find(uris: Sources) -> list[RecordFile]:
    """Expand patterns. The name of a file that exists is never taken for one."""
    is_one = isinstance(uris, str | bytes | Location) or not isinstance(uris, Iterable)
    found = []
    for uri in [uris] if is_one else uris:  # type: ignore[union-attr]
        location = Location.of(uri)  # type: ignore[arg-type]
        if isinstance(uri, Location) or not has_wildcard(location.path):
            found.append(RecordFile(location))
            continue
        files = [each for each in expand(location.uri).entries if not each.is_directory]
        if not files:
            raise NotFoundError("only folders match", operation="read_records", uri=location.uri)
        found += [RecordFile(each.location, each.statistics) for each in files]
    return found


def _result_of(job: Job[_Started] | None) -> _Started | None:
    """Return None after a failure. The file may have been replaced since it was listed."""
    with suppress(OpError):
        return job.result() if job else None
    return None


class _Started(RandomAccessFile):
    """A file whose first bytes have been fetched."""

    def __init__(self, wanted: RecordFile) -> None:
        (location, listed), filesystem = wanted, wanted.location.filesystem
        if listed:
            file = filesystem.open_listed_file(location.path, listed)
        else:
            file = filesystem.new_random_access_file(location.path)
        try:
            self._statistics = file.stat()
            start = memoryview(bytearray(min(self._statistics.length, _SMALL_FILE) + 1))
            self._start = start[: file.read_into(0, start)]
        except BaseException:
            file.close()
            raise
        self._is_whole = len(self._start) < len(start)
        self._file = file if self._is_whole else with_read_ahead(file, filesystem.read_hints)

    def stat(self) -> FileStatistics:
        return self._statistics

    def read_into(self, offset: int, buffer: memoryview) -> int:
        count = len(known := self._start[offset : offset + len(buffer)])
        buffer[:count] = known
        if count == len(buffer) or self._is_whole:
            return count
        return count + self._file.read_into(offset + count, buffer[count:])

    def close(self) -> None:
        self._file.close()
