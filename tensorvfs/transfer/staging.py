"""A copy that is made but not yet visible, so that its source can be checked first."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from tensorvfs.files.copying import copy_details, copy_natively, is_native, refuse_existing
from tensorvfs.files.location import Location
from tensorvfs.files.ranges.streaming import stream
from tensorvfs.filesystem_api import FileStatistics, Filesystem, WritableFile, paths
from tensorvfs.filesystem_api.atomic import RenamedFile, create_file
from tensorvfs.filesystem_api.errors import OpError
from tensorvfs.transfer.freshness import own_mtime
from tensorvfs.transfer.plan import Step
from tensorvfs.transfer.resumption import ResumeRecord

OnBytes = Callable[[int], None]
"""Called with the bytes of one file that are done. It may raise to stop the work."""


@dataclass(frozen=True)
class StagedCopy:
    version: FileStatistics
    """The source as it was when the copy began."""
    publish: Callable[[], None]
    discard: Callable[[], None] = lambda: None
    """Harmless after ``publish``. It spares what a ``ResumeRecord`` has a token for."""
    streamed_length: int = 0
    """The bytes that pass through us only in ``publish``."""


@dataclass(frozen=True)
class Staging:
    """The ways to stage a copy, of which ``stage`` takes the cheapest."""

    is_durable: bool = False
    if_absent: bool = False
    is_held: bool = False
    """It will wait for others, so it does now all that stays unseen, and keeps no buffers."""
    is_pinned: bool = False
    """It is small, and must be of the very version that it names, as a later copy may not be."""
    preserves: bool = False
    """A store is to keep the source's own time."""

    def stage(self, step: Step, on_bytes: OnBytes, record: ResumeRecord) -> StagedCopy:
        source, target = step.source.location, step.target
        is_device = step.old is not None and step.old.is_special and not step.old.is_symlink
        if step.is_rename:
            # A link changes a file's version, but neither its length nor its time.
            version = replace(source.stat(), version=None)
            link = partial(source.filesystem.link_file, source.path)
            return self._hide(target, version, link, is_link=True)
        if is_native(source, target) and not (is_device or step.source.statistics.is_special):

            def copy(path: str) -> None:
                copy_natively(source, target.at(path), step.source.statistics.length, on_bytes)

            if target.filesystem.guarantees.atomic_rename:
                return self._hide(target, source.stat(), copy)
            if not (self.is_pinned or _is_link(step.old)):
                return StagedCopy(step.source.statistics, partial(self._publish, target, copy))
        # Without atomic writes, the first byte that is written replaces the old file.
        if self.is_pinned and not target.filesystem.guarantees.atomic_writes:
            return self._remember(step, record)
        if self.is_held and not target.filesystem.guarantees.atomic_writes:
            return self._postpone(step, on_bytes, record)
        return self._stream(step, on_bytes, record)

    def _hide(
        self,
        target: Location,
        version: FileStatistics,
        create: Callable[[str], None],
        is_link: bool = False,
    ) -> StagedCopy:
        filesystem, hidden = target.filesystem, paths.staging_path(target.path)

        is_gone = False

        def discard() -> None:
            with suppress(OpError):
                if not is_gone:
                    filesystem.delete_file(hidden)

        def rename(path: str) -> None:
            nonlocal is_gone
            filesystem.rename_file(hidden, path)
            is_gone = not is_link  # A rename onto another name of the same file does nothing.

        with _undone_by(discard):
            try:
                create(hidden)
            except OpError as error:
                error.message = error.message.replace(paths.split(hidden)[1], target.name)
                raise
        return StagedCopy(version, partial(self._publish, target, rename), discard)

    def _publish(self, target: Location, create: Callable[[str], None]) -> None:
        if self.if_absent:
            refuse_existing(target)
        create(target.path)

    def _remember(self, step: Step, record: ResumeRecord) -> StagedCopy:
        with step.source.open() as reader:
            version, hints = reader.stat(), step.source.location.filesystem.read_hints
            content = b"".join(map(bytes, stream(reader, hints)))

        def publish() -> None:
            with self._start(step, version, record) as writer:
                writer.append(content)
                if self.is_durable:
                    writer.sync()
            record.forget()

        return StagedCopy(version, publish)

    def _postpone(self, step: Step, on_bytes: OnBytes, record: ResumeRecord) -> StagedCopy:
        def publish() -> None:
            replace(self, is_held=False)._stream(step, on_bytes, record).publish()

        version = step.source.statistics
        return StagedCopy(version, publish, streamed_length=version.length)

    def _stream(self, step: Step, on_bytes: OnBytes, record: ResumeRecord) -> StagedCopy:
        source = step.source.location
        with step.source.open() as reader:
            version = reader.stat()
            writer = self._start(step, version, record)
            with _undone_by(writer.abort):
                done = writer.tell() if record.token else 0
                # What a growing file gains meanwhile is left out, so the next sync sees it short.
                hints, stop = source.filesystem.read_hints, version.length or None
                with closing(stream(reader, hints, done, stop)) as pieces:
                    for piece in pieces:
                        writer.append(piece)
                        on_bytes(done := done + len(piece))
                if version.is_special:
                    version = replace(version, length=done)
                if self.is_held:
                    writer.stage()
                elif self.is_durable:
                    writer.sync()

        def publish() -> None:
            writer.close()
            record.forget()

        return StagedCopy(version, publish, writer.abort)

    def _start(self, step: Step, version: FileStatistics, record: ResumeRecord) -> WritableFile:
        target = step.target
        time = (own_mtime(version) or None) if self.preserves else None
        details = copy_details(step.source.location, target, if_absent=self.if_absent)
        details = replace(details, original_mtime_nsec=time)
        if not _is_link(step.old) and record.open(step.source.location, version, details):
            details = replace(details, token=record.token, on_token=record.save)
        elif _is_link(step.old) or (time is None and not details.attributes):
            return start_file(target, step.old, if_absent=self.if_absent)
        return target.filesystem.start_copy(target.path, details)


def start_file(
    target: Location, old: FileStatistics | None, *, if_absent: bool = False
) -> WritableFile:
    """Start an atomic file that replaces a link of any kind, and never writes through it."""
    filesystem = target.filesystem
    if _is_link(old) and not if_absent:
        if filesystem.guarantees.atomic_rename:
            return RenamedFile(filesystem, target.path)
        filesystem.delete_file(target.path)
    return create_file(filesystem, target.path, if_absent=if_absent)


def make_room(target: Location) -> None:
    """Create the folders above a new file, unless the file alone brings them about."""
    filesystem = target.filesystem
    if target.parent.path and has_folders(filesystem) and not is_store(filesystem):
        filesystem.recursively_create_dir(target.parent.path)


def is_store(filesystem: Filesystem) -> bool:
    """Tell one where a name is only a key, so that nothing can be in a file's way."""
    return filesystem.guarantees.atomic_put and not filesystem.guarantees.real_directories


def has_folders(filesystem: Filesystem) -> bool:
    return filesystem.implements("create_dir") or filesystem.implements("recursively_create_dir")


def _is_link(statistics: FileStatistics | None) -> bool:
    return statistics is not None and statistics.is_symlink


@contextmanager
def _undone_by(undo: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        undo()
        raise
