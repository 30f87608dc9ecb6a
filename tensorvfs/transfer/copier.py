"""Taking single steps, from many threads, within one allowance of memory and one progress bar."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from tensorvfs.base.threads import Cancellation, run_all
from tensorvfs.files.allowances import StreamingMemory
from tensorvfs.files.copying import OnProgress, is_native, is_same, may_be_its_source
from tensorvfs.files.journal import Change
from tensorvfs.files.listing import Entry
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics
from tensorvfs.filesystem_api.errors import (
    AbortedError,
    AlreadyExistsError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
)
from tensorvfs.filesystem_api.splitting import reads_are_cheap
from tensorvfs.filesystem_api.versions import is_same_version
from tensorvfs.transfer.checksums import checksum
from tensorvfs.transfer.freshness import BRIEF_COPY_SECONDS, own_mtime
from tensorvfs.transfer.plan import Plan, Step
from tensorvfs.transfer.resumption import ResumeRecord, is_interruption
from tensorvfs.transfer.staging import StagedCopy, Staging, make_room

Item = TypeVar("Item")

ATTEMPTS = 3
"""How often a source that changes under its copy is tried."""


class Copier:
    def __init__(self, plan: Plan, threads: int, on_progress: OnProgress) -> None:
        self.plan = plan
        self.copied: dict[Location, Entry] = {}
        """The versions of the sources that now have a copy."""
        self._threads = threads
        self._slots = threading.Semaphore(threads)
        self._cancellation, self._memory = Cancellation(), StreamingMemory()
        self._prepared: set[Location] = set()
        self._on_progress = on_progress
        self._lock = threading.Lock()
        self._shown: dict[Location, int] = {}
        self._done, self._total = 0, sum(map(bytes_to_move, plan.steps.values()))
        on_progress(0, self._total)

    def each(self, work: Callable[[Item], object], items: Iterable[Item]) -> None:
        """Work on items at once. A failure keeps the rest of these from starting, and no others."""
        failures: list[OpError] = []

        def attempt(item: Item) -> None:
            try:
                if not failures:
                    work(item)
            except OpError as error:
                failures.append(error)

        run_all(attempt, items, self._threads, self._cancellation)
        if failures:
            raise failures[0]

    def take(self, step: Step, *, is_durable: bool = False) -> None:
        """Do what a step needs, and note it."""
        if self.is_current(step):
            self.skip(step)
        elif self.plan.journal.dry_run:
            self.record(step)
        elif step.is_rename:
            self._make_room(step.target)
            filesystem, is_tree = step.target.filesystem, step.source.is_real_directory
            rename = filesystem.rename_dir if is_tree else filesystem.rename_file
            rename(step.source.location.path, step.target.path)
            self.record(step)
        elif not self.plan.no_clobber and may_be_its_source(step.source.location, step.target):
            if self.plan.moves:
                raise InvalidArgumentError(
                    f"{step.target} has its time and bytes, and may be another name for it",
                    uri=step.source.location.uri,
                )
            self.record(step, step.source.statistics)
        else:
            try:
                self.record(step, self.copy(step, is_durable=is_durable))
            except AlreadyExistsError:
                if not self.plan.no_clobber:
                    raise
                self.skip(step)

    def is_current(self, step: Step) -> bool:
        """Tell whether a target can stay, reading both sides if need be."""
        if step.need != "compare" or step.old is None:
            return step.need == "skip"
        source = step.source.statistics
        if source.length != step.old.length or step.old.is_special:
            return False
        # An error means that one has changed since it was listed.
        with self._working(source.length), suppress(NotFoundError, AbortedError):
            ours, theirs = (
                checksum(entry, on_bytes=lambda _: self._cancellation.check())
                for entry in (step.source, Entry(step.target, step.old, step.source.name))
            )
            if ours == theirs and not (self.plan.journal.dry_run or self.plan.no_clobber):
                self._set_time(step, source)
            return ours == theirs
        return False

    def copy(self, step: Step, *, is_durable: bool = False) -> FileStatistics:
        """Copy a file until the copy is of its present version, and give that version."""
        staging = Staging(is_durable or self.plan.moves, self.plan.no_clobber)
        source, lengths = step.source.location, []
        for attempts_left in reversed(range(ATTEMPTS)):
            started = time.monotonic()
            try:
                with self.staged(step, staging) as copy:
                    if step.source.statistics.is_special:  # A pipe cannot be read again.
                        self.publish(step, copy)
                        return copy.version
                    lengths.append(copy.version.length)
                    newer = _newer_version(source, copy.version, started)
                    if newer and not attempts_left and _only_grows([*lengths, newer.length]):
                        self.plan.journal.warn(f"{source}: it is growing, so its copy is shorter")
                        self.publish(step, copy)
                        return copy.version
                    if not newer:
                        self.publish(step, copy)
                        staging = replace(staging, if_absent=False)
                        newer = _newer_version(source, copy.version, started)
                    if not newer or is_same(source, step.target):  # A link may now lead to it.
                        return copy.version
            except AbortedError:  # The listing was old, or the source changed under a read.
                if not attempts_left:
                    raise
                newer = source.stat()
            step = replace(step, source=replace(step.source, statistics=newer))
        raise AbortedError("it kept changing while it was copied", uri=source.uri)

    @contextmanager
    def staged(self, step: Step, staging: Staging) -> Iterator[StagedCopy]:
        """Yield a copy that is discarded unless the block publishes it."""
        copy, record, is_interrupted = None, ResumeRecord(step.target), False
        staging = replace(staging, preserves=self.plan.preserves)
        try:
            length = step.source.statistics.length
            with self._working(0 if is_native(step.source.location, step.target) else length):
                self._make_room(step.target)
                copy = staging.stage(step, partial(self._show, step), record)
            yield copy
        except BaseException as error:
            is_interrupted = is_interruption(error)
            raise
        finally:
            if copy:
                copy.discard()
            record.close(keep=is_interrupted)
            if record.token:
                self.plan.journal.warn(
                    f"{step.target}: the part that was copied is kept; run the command again to "
                    "resume, or 'tvfs ckpt gc --older-than 0s' to remove it"
                )

    def publish(self, step: Step, copy: StagedCopy) -> None:
        with self._working(copy.streamed_length):
            copy.publish()
        self._set_time(step, copy.version)

    def record(self, step: Step, copied: FileStatistics | None = None) -> None:
        """Note a step as done. ``copied`` is the source's version, unless it was renamed."""
        if copied:
            self.copied[step.source.location] = replace(step.source, statistics=copied)
        length = None if step.source.is_directory else (copied or step.source.statistics).length
        self.plan.journal.record(
            Change("move" if self.plan.moves else "copy", step.source.location, step.target, length)
        )
        self._show(step, bytes_to_move(step))

    def skip(self, step: Step) -> None:
        self.plan.journal.skip()
        self.plan.left_behind.append(step.source.location)
        self._show(step, bytes_to_move(step))

    def _set_time(self, step: Step, source: FileStatistics) -> None:
        """Give a copy its source's time. Only ``cp`` within a filesystem does not, as GNU's."""
        filesystem = step.target.filesystem
        is_plain_cp = not (self.plan.mirrors or self.plan.moves or self.plan.preserves)
        if (is_plain_cp and filesystem is step.source.location.filesystem) or (
            step.old and step.old.is_special
        ):
            return
        mtime = own_mtime(source) if self.plan.preserves else source.mtime_nsec
        if mtime and filesystem.implements("set_mtime"):
            with suppress(OpError):  # Some mounts refuse, and the copy is good without it.
                filesystem.set_mtime(step.target.path, mtime)

    @contextmanager
    def _working(self, streamed_length: int) -> Iterator[None]:
        with self._slots, self._memory.held_for(streamed_length):
            self._cancellation.check()
            yield

    def _make_room(self, target: Location) -> None:
        if target.parent not in self._prepared:
            make_room(target)
            self._prepared.add(target.parent)

    def _show(self, step: Step, done: int) -> None:
        self._cancellation.check()
        if done := min(done, bytes_to_move(step)):
            with self._lock:
                self._done += done - self._shown.get(step.target, 0)
                self._shown[step.target] = done
                self._on_progress(self._done, max(self._done, self._total))


def bytes_to_move(step: Step) -> int:
    return 0 if step.is_rename or step.need == "skip" else step.source.statistics.length


def _newer_version(
    source: Location, copied: FileStatistics, started: float
) -> FileStatistics | None:
    """Describe a source if it has been changed or replaced."""
    filesystem = source.filesystem
    # A store serves one whole version, so a look after each small file would only cost a request.
    is_store = filesystem.guarantees.pinned_reads and not reads_are_cheap(filesystem.read_hints)
    if is_store and time.monotonic() - started < BRIEF_COPY_SECONDS:
        return None
    now = source.stat_if_exists()
    return None if now is None or is_same_version(now, copied) else now


def _only_grows(lengths: list[int]) -> bool:
    """Tell a log, which would never be copied if it had to stand still."""
    return lengths == sorted(lengths) and lengths[-1] > lengths[-2] and lengths[-2] > lengths[0]
