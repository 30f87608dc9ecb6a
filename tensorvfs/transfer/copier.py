"""Taking single steps, from many threads, within one allowance of memory and one progress bar."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TypeVar

from tensorvfs.base.threads import Cancellation, run_all
from tensorvfs.files.allowances import StreamingMemory
from tensorvfs.files.copying import (
    ATTEMPTS,
    Copied,
    CopyOptions,
    Inspect,
    OnProgress,
    copy_file,
    is_native,
    is_near,
    is_same,
    may_be_its_source,
    own_mtime,
    set_time,
)
from tensorvfs.files.journal import Change
from tensorvfs.files.listing import Entry
from tensorvfs.files.location import Location
from tensorvfs.files.resumption import ResumeRecord, is_interruption
from tensorvfs.filesystem_api import FileStatistics, paths
from tensorvfs.filesystem_api.errors import (
    AbortedError,
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    PermissionDeniedError,
    UnauthenticatedError,
)
from tensorvfs.filesystem_api.permissions import no_wider_than
from tensorvfs.filesystem_api.versions import across_links, is_same_version
from tensorvfs.transfer import proofs
from tensorvfs.transfer.destinations import broken_link, is_store, leads_nowhere, make_room
from tensorvfs.transfer.fences import Fence
from tensorvfs.transfer.plan import Plan, Step

Item = TypeVar("Item")

_BRIEF_COPY_SECONDS = 1.0


class Copier:
    def __init__(self, plan: Plan, threads: int, on_progress: OnProgress) -> None:
        self.plan = plan
        self.copied: dict[Location, Entry] = {}
        """The versions of the sources that now have a copy."""
        self.fences: dict[Location, Fence] = {}
        """For the targets that are part of a checkpoint with commit marks."""
        self._record = proofs.Record("with times" if plan.preserves else "")
        is_tree = any(step.is_in_tree for step in plan.steps.values())
        self._keeps_record = is_tree and not (plan.moves or plan.journal.dry_run)
        self._threads = threads
        self._slots = threading.Semaphore(threads)
        self._cancellation, self._memory = Cancellation(), StreamingMemory()
        self._prepared: set[Location] = set()
        self._on_progress = on_progress
        self._lock = threading.Lock()
        self._shown: dict[Location, int] = {}
        for target, step in plan.steps.items():
            if step.need == "compare" and self._is_on_record(step):
                plan.steps[target] = replace(step, need="skip")
        self._done, self._total = 0, sum(map(bytes_to_move, plan.steps.values()))
        on_progress(0, self._total)

    def close(self) -> None:
        self._record.close()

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

    def take(self, step: Step, *, is_durable: bool = False, inspect: Inspect | None = None) -> None:
        """Do what a step needs, and note it."""
        if step.need == "keep" or self.is_equal(step):
            self.skip(step)
        elif self.plan.journal.dry_run:
            self.note(step)
        elif step.is_rename and (fence := self.fences.get(step.target)):
            self._link(step, fence)
        elif step.is_rename:
            self.make_folder(step.target.parent)
            filesystem, is_tree = step.target.filesystem, step.source.is_real_directory
            rename = filesystem.rename_dir if is_tree else filesystem.rename_file
            rename(step.source.location.path, step.target.path)
            self.note(step)
        else:
            self.refuse_alias([step])
            try:
                self.note(step, self._copy(step, is_durable, inspect))
            except AlreadyExistsError:
                if not self.plan.no_clobber:
                    raise
                self.skip(step)

    def is_equal(self, step: Step) -> bool:
        """Tell whether there is proof that a step's target equals its source."""
        if step.need != "compare" or step.old is None or step.old.is_special:
            return step.need == "skip"
        if self._is_on_record(step):
            return True
        source, target = step.source, Entry(step.target, step.old, step.source.name)
        are_still = self.may_remember([step]) and proofs.stands_still(target)
        # An error means that one has changed since it was listed, or that we may only write.
        unknowable = (NotFoundError, AbortedError, PermissionDeniedError, FailedPreconditionError)
        with self._working(source.statistics.length), suppress(*unknowable):
            may_download = self.plan.compares_content
            is_equal = proofs.are_equal(source, target, self._heed, may_download=may_download)
            if is_equal is None:
                is_equal = may_be_its_source(source.location, step.target)
            if not is_equal:
                return False
            if self.plan.preserves and not self._has_time(step):
                return False
            if are_still:
                self.remember(step, source.statistics, step.old)
            return True
        return False

    def holds(self, step: Step, found: FileStatistics | None) -> bool:
        """Tell whether a file that was found at a step's target equals its source."""
        return self.is_equal(replace(step, need="compare", old=found))

    def equal_among(
        self, folder: Location, steps: Mapping[str, Step], present: Mapping[str, FileStatistics]
    ) -> dict[str, FileStatistics]:
        """Return those of a folder's files that equal the source of the step under their name."""
        equal = {}

        def compare(name: str) -> None:
            step, target, old = steps[name], folder.child(name), present[name]
            was_proven = step.need == "skip" and step.target == target and step.old
            is_equal = (step.old and was_proven and is_same_version(step.old, old)) or (
                self.holds(replace(step, target=target), old)
            )
            if is_equal and not old.is_symlink:
                equal[name] = old

        self.each(compare, steps.keys() & present.keys())
        return equal

    def differs(self, source: Location, target: Location) -> bool:
        """Tell whether two files, which are no step's, both exist and have different bytes."""
        self._keeps_record = not self.plan.moves  # Files that are sent in turn are read once.
        ends = []
        for file in (target, source):
            try:
                ends.append(Entry(file, file.stat(), file.name))
            except OpError as error:  # A signed URL, for one, gives access to no other file.
                if is_interruption(error) and not isinstance(error, UnauthenticatedError):
                    raise
                return False
        with self._working(ends[0].statistics.length):
            return not (
                is_same(source, target) or self._record.compare(ends[0], ends[1], self._heed)
            )

    def refuse_alias(self, steps: Sequence[Step]) -> None:
        """Raise if a move would delete files that may be their own targets."""
        if self.plan.moves and all(may_be_its_source(s.source.location, s.target) for s in steps):
            raise InvalidArgumentError(
                f"{steps[0].target} has its time and bytes, and may be another name for it",
                uri=steps[0].source.location.uri,
            )

    def may_remember(self, steps: Iterable[Step]) -> bool:
        """Tell whether these sources, if they are read from now on, can be put on record."""
        return self._keeps_record and all(proofs.stands_still(step.source) for step in steps)

    @contextmanager
    def copying(self, step: Step, target: Location) -> Iterator[CopyOptions]:
        """Wait for a turn to copy a step's file to a target, and yield the options for that."""
        resume, is_interrupted = ResumeRecord(target), False
        length = 0 if is_native(step.source.location, target) else step.source.statistics.length
        step.source.require_readable()
        try:
            with self._working(length):
                self.make_folder(target.parent)
                yield CopyOptions(
                    durable=self.plan.moves,
                    mtime_nsec=self.time_for(step),
                    report=lambda done, total: self._show(step, done),
                    resume=resume,
                )
        except BaseException as error:
            is_interrupted = is_interruption(error)
            if isinstance(error, NotFoundError) and leads_nowhere(step.source):
                raise broken_link(step.source) from error
            raise
        finally:
            resume.close(keep=is_interrupted)
            if resume.token:
                self.plan.journal.warn(
                    f"{step.target}: the part that was copied is kept; run the command again to "
                    "resume, or 'tvfs ckpt gc --older-than 0s' to remove it"
                )

    def time_for(self, step: Step) -> int | None:
        """Return the time that a copy is to bear. ``cp`` within a disk gives none, as GNU's."""
        plan, source, filesystem = self.plan, step.source, step.target.filesystem
        if step.old and step.old.is_special:
            return None
        if plan.preserves:
            is_complete = source.is_named or not is_store(source.location.filesystem)
            return own_mtime(source.statistics if is_complete else source.location.stat()) or None
        is_plain_cp = not (plan.mirrors or plan.moves) and filesystem is source.location.filesystem
        if is_plain_cp or not filesystem.implements("set_mtime"):
            return None
        return source.statistics.mtime_nsec or None

    def make_folder(self, folder: Location) -> None:
        """Create a folder and those above it, each as private as its source."""
        if folder not in self._prepared:
            source = self.plan.folders.get(folder)
            if source and folder.parent != folder:
                self.make_folder(folder.parent)
            with no_wider_than(source.statistics if source else None):
                make_room(folder.child("file"))
            self._prepared.add(folder)

    def note(self, step: Step, copied: FileStatistics | None = None) -> None:
        """Note a step as done. ``copied`` is the source's version, unless it was renamed."""
        if copied:
            copied = replace(copied, is_symlink=step.source.statistics.is_symlink)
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

    def remember(self, step: Step, source: FileStatistics, target: FileStatistics) -> None:
        """Put on record for the next sync that these versions of a step's files are equal."""
        self._record.add(Entry(step.source.location, source, ""), Entry(step.target, target, ""))

    def _link(self, step: Step, fence: Fence) -> None:
        """Do a rename's first half, since the source has to stay until its checkpoint has moved."""
        filesystem, target = step.target.filesystem, step.target
        staging = target.at(paths.staging_path(target.path))
        self.make_folder(target.parent)
        try:
            filesystem.link_file(step.source.location.path, staging.path)
            set_time(staging, self.time_for(step))
            fence.before_write(target)
            filesystem.rename_file(staging.path, target.path)
        except BaseException:
            with suppress(OpError):
                filesystem.delete_file(staging.path)
            raise
        fence.after_write(target, None)
        self.note(step, across_links(step.source.statistics))

    def _copy(self, step: Step, is_durable: bool, inspect: Inspect | None) -> FileStatistics:
        """Copy a file until the copy is of its present version, and return that version."""
        plan, source, target = self.plan, step.source.location, step.target
        is_link, if_absent = bool(step.old and step.old.is_symlink), plan.no_clobber
        if is_link and not (if_absent or target.filesystem.guarantees.atomic_rename):
            target.filesystem.delete_file(target.path)
        is_device = step.old and step.old.is_special and not is_link
        # A copy on the server is of whatever version was there by then.
        is_unpinned = is_native(source, target) and (plan.mirrors or plan.moves)
        lengths: list[int] = []
        is_cut, fence = False, self.fences.get(target)

        def confirm(version: FileStatistics) -> None:
            nonlocal is_cut
            lengths.append(version.length)
            if newer := _newer_version(source, version, started):
                if attempts_left or not _only_grows([*lengths, newer.length]):
                    raise kept_changing(source)
                self._require_continuation(step, newer)
                plan.journal.warn(f"{source}: it is growing, so its copy is shorter")
                is_cut = True
            if fence:
                fence.before_write(target)

        for attempts_left in reversed(range(ATTEMPTS)):
            if fence and fence.is_overtaken:
                raise fence.overtaken()
            started, is_still = time.monotonic(), self.may_remember([step])
            try:
                with self.copying(step, target) as options:
                    options = replace(
                        options,
                        durable=options.durable or is_durable,
                        if_absent=if_absent,
                        replace_link=is_link,
                        inspect=inspect,
                        confirm=None if is_device else confirm,
                    )
                    copied = copy_file(source, target, options, step.source.statistics)
            except AbortedError:  # The listing was old, or the source changed under the copy.
                if not attempts_left:
                    raise
                step = replace(step, source=replace(step.source, statistics=source.stat()))
                continue
            if fence:
                fence.after_write(target, copied.target)
            if is_cut or copied.source.is_special or is_same(source, target):
                return copied.source
            if not (newer := _newer_version(source, copied.source, 0 if is_unpinned else started)):
                if is_still and is_same_version(copied.source, step.source.statistics):
                    self._remember_copy(step, copied)
                return copied.source
            step, if_absent = replace(step, source=replace(step.source, statistics=newer)), False
        raise kept_changing(source)

    def _remember_copy(self, step: Step, copied: Copied) -> None:
        if self.plan.mirrors or copied.target:  # Only a sync spends a request on it.
            with suppress(OpError):  # The copy is good without it.
                self.remember(step, copied.source, copied.target or step.target.stat())

    def _require_continuation(self, step: Step, source: FileStatistics) -> None:
        """A log grows from its copy. A file that is being written anew would leave a fragment."""
        if old := step.target.stat_if_exists():
            ends = replace(step.source, statistics=source), Entry(step.target, old, "")
            if not proofs.are_equal(*ends, self._heed, may_download=True, is_prefix=True):
                raise FailedPreconditionError(
                    "it is still being written, and does not continue its old copy, which stays",
                    uri=step.source.location.uri,
                )

    def _is_on_record(self, step: Step) -> bool:
        if not step.old or self.plan.compares_content:
            return False
        return self._record.has(step.source, Entry(step.target, step.old, ""))

    def _has_time(self, step: Step) -> bool:
        """For ``--preserve``, tell whether an equal target has its source's time, or can get it."""
        time, target = self.time_for(step), step.target
        if not time or (is_native(step.source.location, target) and is_store(target.filesystem)):
            return True  # A copy on the server would only keep the metadata that there is.
        if not target.filesystem.implements("set_mtime"):
            found = target.stat().original_mtime_nsec
            return not target.filesystem.implements("start_copy") or (
                found is not None and abs(found - time) < 1000
            )
        if step.old and step.old.mtime_nsec != time and not self.plan.journal.dry_run:
            set_time(target, time)
        return True

    @contextmanager
    def _working(self, streamed_length: int) -> Iterator[None]:
        with self._slots, self._memory.held_for(streamed_length):
            self._cancellation.check()
            yield

    def _heed(self, count: int) -> None:
        self._cancellation.check()

    def _show(self, step: Step, done: int) -> None:
        self._cancellation.check()
        if done := min(done, bytes_to_move(step)):
            with self._lock:
                self._done += done - self._shown.get(step.target, 0)
                self._shown[step.target] = done
                self._on_progress(self._done, max(self._done, self._total))


def bytes_to_move(step: Step) -> int:
    return step.source.statistics.length if step.writes and not step.is_rename else 0


def kept_changing(source: Location) -> AbortedError:
    return AbortedError("it kept changing while it was copied", uri=source.uri)


def _newer_version(
    source: Location, copied: FileStatistics, started: float
) -> FileStatistics | None:
    """Describe a source if it has been changed or replaced."""
    # A store serves one whole version, so a look after each small file would only cost a request.
    is_pinned = source.filesystem.guarantees.pinned_reads and not is_near(source)
    if is_pinned and time.monotonic() - started < _BRIEF_COPY_SECONDS:
        return None
    now = source.stat_if_exists()
    return None if now is None or is_same_version(now, copied) else now


def _only_grows(lengths: list[int]) -> bool:
    """Tell a log, which would never be copied if it had to stand still."""
    is_rising = lengths == sorted(lengths) and len(lengths) > 2
    return is_rising and lengths[-1] > lengths[-2] > lengths[0]
