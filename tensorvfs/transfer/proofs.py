"""Proof that two files are equal: an earlier run found these very versions so, or checksums agree.

Times prove nothing. The record of earlier runs is an SQLite file in the user's state folder. It
holds only digests, and losing it costs only time.
"""

from __future__ import annotations

import hashlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING

from tensorvfs.base import checksums
from tensorvfs.base.threads import Cancellation, run_all
from tensorvfs.files.allowances import StreamingMemory, files_at_once
from tensorvfs.files.copying import OnProgress, Pieces, inflated, is_inflated, is_near
from tensorvfs.files.journal import Journal
from tensorvfs.files.listing import Entry, Walker
from tensorvfs.files.location import Location
from tensorvfs.files.patterns import Exclusions
from tensorvfs.files.ranges.streaming import stream
from tensorvfs.files.resumption import state_folder
from tensorvfs.filesystem_api.errors import AbortedError, InvalidArgumentError
from tensorvfs.filesystem_api.versions import is_same_version
from tensorvfs.filesystem_api.wrapper import may_change_bytes
from tensorvfs.transfer.filtering import list_filtered

if TYPE_CHECKING:
    import sqlite3

_SECOND = 10**9
_TICK = _SECOND // 50
_FLUSHED = 120 * _SECOND
_SMALL_BYTES = 16 << 20
_BATCH = 1000
_MOST_RECORDS = 20_000_000

OnBytes = Callable[[int], None]


class Record:
    """The pairs of versions that were found equal. Threads share it, and it never raises."""

    def __init__(self, purpose: str = "") -> None:
        self._purpose = purpose
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None
        self._is_usable = True
        self._new: list[tuple[bytes, bytes]] = []
        self._canonical = cache(Location.canonical)

    def has(self, one: Entry, other: Entry) -> bool:
        names, versions = self._row(one, other)
        with self._using() as database:
            query = "SELECT 1 FROM equal WHERE names = ? AND versions = ?"
            return bool(database and database.execute(query, (names, versions)).fetchone())
        return False

    def add(self, one: Entry, other: Entry) -> None:
        """Note two versions as equal. Check each that was read with ``stands_still`` first."""
        if all(each.statistics.version or each.statistics.mtime_nsec for each in (one, other)):
            self._new.append(self._row(one, other))
            if len(self._new) >= _BATCH:
                self._flush()

    def compare(self, one: Entry, other: Entry, on_bytes: OnBytes, is_trusted: bool = True) -> bool:
        """Tell whether two files are equal, even if that takes a download, and note it."""
        if is_trusted and self.has(one, other):
            return True
        are_still = stands_still(one) and stands_still(other)
        is_equal = are_equal(one, other, on_bytes, may_download=True)
        if is_equal and are_still:
            self.add(one, other)
        return bool(is_equal)

    def close(self) -> None:
        self._flush()
        if self._database:
            self._database.close()

    def _row(self, one: Entry, other: Entry) -> tuple[bytes, bytes]:
        sides = sorted(
            (self._canonical(each.location.parent).child(each.location.name).uri, _version(each))
            for each in (one, other)
        )
        names, versions = zip(*sides, strict=True)
        return _digest(self._purpose, names), _digest(versions)

    def _flush(self) -> None:
        if self._new:
            with self._using() as database:
                rows = [self._new.pop() for _ in range(len(self._new))]
                if database:
                    with database:
                        database.executemany("REPLACE INTO equal VALUES (?, ?)", rows)
                        oldest = f"(SELECT max(rowid) - {_MOST_RECORDS} FROM equal)"
                        database.execute(f"DELETE FROM equal WHERE rowid < {oldest}")

    @contextmanager
    def _using(self) -> Iterator[sqlite3.Connection | None]:
        import sqlite3

        with self._lock:
            path = os.path.join(state_folder(), "equal-files.sqlite") if self._is_usable else ""
            try:
                if self._is_usable and not self._database:
                    with suppress(OSError, sqlite3.OperationalError):
                        self._database = self._open(path)
                    self._is_usable = bool(self._database)
                yield self._database if self._is_usable else None
            except sqlite3.OperationalError:  # It is locked for long, or the disk is full.
                self._is_usable = False
            except sqlite3.DatabaseError:  # It is damaged, so the next run starts another.
                self._is_usable = False
                with suppress(OSError):
                    os.unlink(path)

    @staticmethod
    def _open(path: str) -> sqlite3.Connection:
        import sqlite3

        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        for is_last in (False, True):
            database = sqlite3.connect(path, check_same_thread=False)
            try:
                # A lost record costs only a comparison, and a flush would wait for all the copies.
                database.execute("PRAGMA synchronous = OFF")
                database.execute("CREATE TABLE IF NOT EXISTS equal (names BLOB UNIQUE, versions)")
                break
            except sqlite3.DatabaseError as error:
                database.close()
                if is_last or isinstance(error, sqlite3.OperationalError):
                    raise sqlite3.OperationalError from error
                os.unlink(path)
        return database


def stands_still(file: Entry) -> bool:
    """Tell whether any change to a file from now on will show in its version.

    A version that is made of times stays the same through a change in the same tick of the clock.
    If the tick is short, this waits for its end. It also stays the same through writes to a memory
    map, until the system has flushed the pages.
    """
    found = file.statistics
    if (
        found.version
        and found.ctime_nsec is None
        and file.location.filesystem.guarantees.pinned_reads
    ):
        return True
    changed = found.ctime_nsec or found.mtime_nsec
    age = abs(time.time_ns() - changed)
    if not changed % _SECOND:
        return age > 2 * _SECOND
    if age < _TICK:
        time.sleep((_TICK - age) / _SECOND)
    return not (found.ctime_nsec and age < _FLUSHED and _is_open_for_writing(file.location.path))


def are_equal(
    source: Entry, target: Entry, on_bytes: OnBytes, *, may_download: bool, is_prefix: bool = False
) -> bool | None:
    """Compare by stored checksums, and by reading what is near. None if that cannot tell.

    With ``is_prefix``, tell whether the target equals the start of the source.
    """
    length, ends = target.statistics.length, (source, target)
    is_packed = [is_inflated(a.statistics, b.location) for a, b in (ends, ends[::-1])]
    is_readable = [may_download or is_near(each.location) for each in ends]
    if any(is_packed):
        return _have_same_bytes(source, target, is_packed, on_bytes) if may_download else None
    if source.statistics.length < length or (source.statistics.length > length and not is_prefix):
        return False
    if not length:
        return True
    for near, far in (ends, ends[::-1]):
        # The version of a small object is often its MD5, which saves a request.
        version, is_small = _possible_md5(far), length <= _SMALL_BYTES
        could_be = len(version) == 32 and is_small and not far.statistics.checksums
        if (
            could_be
            and is_near(near.location)
            and checksum(near, "md5", on_bytes, length) == version
        ):
            return True
    stored = [{} if is_prefix else _stored_checksums(source), _stored_checksums(target)]
    for ours, other in zip(stored, ends[::-1], strict=True):
        if not is_prefix and ours.get("md5", "none") == _possible_md5(other):
            return True
    if algorithm := _best(stored[0].keys() & stored[1].keys(), length):
        return stored[0][algorithm] == stored[1][algorithm]
    for side in sorted((0, 1), key=lambda side: not is_near(ends[side].location)):
        if is_readable[side] and (algorithm := _best(stored[1 - side], length)):
            return checksum(ends[side], algorithm, on_bytes, length) == stored[1 - side][algorithm]
    return _have_same_bytes(source, target, is_packed, on_bytes) if all(is_readable) else None


def checksum(
    file: Entry, algorithm: str, on_bytes: OnBytes = lambda count: None, stop: int | None = None
) -> str:
    """Read a file, up to ``stop``, and return its checksum in hexadecimal."""
    running = checksums.Checksum(algorithm)
    for piece in _read(file, on_bytes, stop):
        running.update(piece)
    return running.hexdigest()


def _best(algorithms: Mapping[str, str] | set[str], length: int) -> str | None:
    """A CRC is cheap, but a file that ends in its own CRC always has the same one."""
    hashes = set(algorithms) - checksums.CRCS if length <= _SMALL_BYTES else ()
    return checksums.cheapest(hashes or algorithms)


def _possible_md5(file: Entry) -> str:
    """Return a file's version, unless that is of stored bytes which a layer changes."""
    return "" if may_change_bytes(file.location.filesystem) else file.statistics.version or ""


def _stored_checksums(file: Entry) -> Mapping[str, str]:
    filesystem = file.location.filesystem
    if not filesystem.implements("get_checksums"):
        return file.statistics.checksums
    return filesystem.get_checksums(file.location.path, file.statistics)


def _have_same_bytes(one: Entry, other: Entry, is_packed: list[bool], on_bytes: OnBytes) -> bool:
    stop = None if any(is_packed) else other.statistics.length
    with closing(_read(one, on_bytes, stop)) as ours, closing(_read(other, on_bytes)) as theirs:
        left: Pieces = inflated(ours, one.location) if is_packed[0] else ours
        right: Pieces = inflated(theirs, other.location) if is_packed[1] else theirs
        held = bytearray()
        for piece in left:
            while len(held) < len(piece) and (more := next(right, None)) is not None:
                held += more
            if not held.startswith(piece):
                return False
            del held[: len(piece)]
        return not (held or any(map(len, right)))


def _read(
    file: Entry, on_bytes: OnBytes, stop: int | None = None
) -> Generator[memoryview, None, None]:
    with file.open() as opened:
        seen = opened.stat()
        is_whole = stop in (None, file.statistics.length)
        if is_whole and not (seen.is_special or is_same_version(seen, file.statistics)):
            raise AbortedError("it has changed since it was listed", uri=file.location.uri)
        with closing(stream(opened, file.location.filesystem.read_hints, 0, stop)) as pieces:
            for piece in pieces:
                on_bytes(len(piece))
                yield piece


def _is_open_for_writing(path: str) -> bool:
    """Linux refuses a read lease on such a file. Where there is no asking, the answer is no."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError), ExitStack() as stack:
            stack.callback(os.close, file := os.open(path, os.O_RDONLY | os.O_NONBLOCK))
            # A writer who comes meanwhile is announced by a signal, by default a deadly one.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            try:
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            except BlockingIOError:
                return True
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False


def _version(file: Entry) -> str:
    found = file.statistics
    return f"{found.length} {found.version or found.mtime_nsec}"


def _digest(*parts: object) -> bytes:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).digest()


@dataclass
class Differences:
    """The result of ``diff``. Names are relative to the two folders, and sorted."""

    different: list[str] = field(default_factory=list)
    only_in_first: list[str] = field(default_factory=list)
    only_in_second: list[str] = field(default_factory=list)
    equal: int = 0
    """How many files are equal."""

    @property
    def ok(self) -> bool:
        """Whether the two hold the same files, with the same content."""
        return not (self.different or self.only_in_first or self.only_in_second)


def compare_trees(
    first: Location,
    second: Location,
    journal: Journal,
    *,
    filters: Exclusions,
    trusts_record: bool,
    jobs: int | None,
    on_progress: OnProgress,
) -> Differences:
    """Compare two folders, or two files. A file that cannot be compared is a failure."""
    tops = [Entry(each, each.stat(), first.name, is_named=True) for each in (first, second)]
    if tops[0].is_directory != tops[1].is_directory:
        raise InvalidArgumentError(f"one is a file and the other a folder: {second}", uri=first.uri)
    ours, theirs = (_files(top, filters, journal) for top in tops)
    result = Differences(
        [], sorted(ours.keys() - theirs.keys()), sorted(theirs.keys() - ours.keys())
    )
    names = [name for name in ours if name in theirs]
    done, total = 0, sum(ours[name].statistics.length for name in names)
    lock, cancellation, memory = threading.Lock(), Cancellation(), StreamingMemory()

    def compare_one(name: str) -> None:
        nonlocal done
        pair, length = (ours[name], theirs[name]), ours[name].statistics.length
        with journal.attempt(pair[0].location), memory.held_for(length):
            is_equal = record.compare(*pair, lambda _: cancellation.check(), trusts_record)
            with lock:
                result.equal += is_equal
                result.different += [] if is_equal else [name]
                on_progress(done := done + length, total)

    with closing(Record()) as record:
        threads = jobs or files_at_once(first.filesystem, second.filesystem)
        run_all(compare_one, names, threads, cancellation)
    result.different.sort()
    return result


def _files(top: Entry, filters: Exclusions, journal: Journal) -> dict[str, Entry]:
    if not top.is_directory:
        return {top.name: top}
    walker = Walker(journal.fail, exclude=filters, follows=lambda name: True)
    return {
        each.name: each
        for each in list_filtered(walker, top.location)
        if not each.is_directory and filters.includes(each.name, is_directory=False)
    }
