"""Writing an object: one request if it is small, else parts in parallel."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from tensorvfs.base.exits import after_exit_handlers, finish_dropped
from tensorvfs.base.forks import Origin
from tensorvfs.base.threads import Job
from tensorvfs.filesystem_api import CopyDetails, FileStatistics, WritableFile
from tensorvfs.filesystem_api.errors import (
    CancelledError,
    FailedPreconditionError,
    OpError,
    ResourceExhaustedError,
)
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.plugins.object_store.attributes import Attributes
from tensorvfs.plugins.object_store.budget import PartBuffer
from tensorvfs.plugins.object_store.reader import ObjectReader
from tensorvfs.plugins.object_store.session import StoreSession
from tensorvfs.plugins.object_store.store import (
    SMALLEST_PART,
    Condition,
    Key,
    PartLimits,
    Store,
    Upload,
    equal_part_size,
    replaced,
)

_PARTS_PER_DOUBLING = 800

_UPLOADING: weakref.WeakSet[WritableFile] = weakref.WeakSet()
"""The files that may have an upload open."""


def part_size(first: int, index: int, limits: PartLimits) -> int:
    """Return a part's size. It grows so that 5 TiB fit within the limit on parts."""
    if index >= limits.most_parts - limits.most_base_parts:
        raise ResourceExhaustedError(
            "the file has more parts than an object can; raise the option part_size"
        )
    return min(first << index // _PARTS_PER_DOUBLING, limits.largest_part)


class AtomicObjectWriter(WritableFile):
    """An object that appears at ``close``. After any failure the old one stays, and no upload."""

    def __init__(self, session: StoreSession, key: Key, condition: Condition) -> None:
        self._session = session
        self._key = key
        self._condition = replace(
            condition, attributes=session.attributes(key, condition.attributes)
        )
        self._origin = Origin()
        self._base: FileStatistics | None = None
        """The stored version that the parts follow."""
        self._upload: Upload | None = None
        self._part_count = 0
        self._has_equal_parts = session.store.needs_equal_parts(key.bucket)
        self._in_flight: list[Job[None]] = []
        self._part = self._new_part()
        self._holds_start = False
        self._first_part: PartBuffer | None = None
        """Kept back for ``rewrite_start``."""
        self._length = 0
        self._is_staged = self._is_finished = False

    def tell(self) -> int:
        return self._length

    def append(self, data: Bytes) -> None:
        with self._writing():
            if self._is_staged:
                raise FailedPreconditionError("the file is staged, and takes no more bytes")
            rest = memoryview(data)
            while rest:
                # A full first part waits for one more byte, as it may yet go in one request.
                if self._part.is_full:
                    self._send_part(is_last=False)
                count = self._part.fill(rest)
                self._length += count
                rest = rest[count:]
            if self._upload and self._part.is_full:
                self._send_part(is_last=False)

    def hold_start(self, size: int) -> bool:
        with self._writing():
            if self._length or self._upload or size > self._session.options["part_size"]:
                return False
            self._upload = self._start_upload(is_one_part=False)
            _UPLOADING.add(self)
            self._holds_start = self._upload.is_parallel
        return self._holds_start

    def rewrite_start(self, data: Bytes) -> None:
        with self._writing():
            if not self._holds_start:
                raise FailedPreconditionError("the start of the file was not held")
            (self._first_part or self._part).rewrite_start(memoryview(data))
            self._send_first_part()

    def _send_first_part(self) -> None:
        part, self._first_part, self._holds_start = self._first_part, None, False
        if part and self._upload:
            part.mark_sending()
            self._in_flight.append(Job(partial(_send, self._upload, 0, part)))

    def stage(self) -> None:
        with self._writing():
            self._send_rest()
            self._is_staged = True

    def close(self) -> None:
        if not self._is_finished:
            with self._writing():
                self._part.mark_sending()
                version = self._publish()
            self._is_finished = True
            self.published = self._statistics(version) if version else None
            self._part.release()

    def abort(self) -> None:
        # In a forked child, the upload is still the parent's.
        if self._is_finished or not self._origin.is_here():
            return
        self._is_finished, self._first_part = True, None
        self._part.release()
        if upload := self._upload:
            upload.cancelled.set()
            try:
                for sent in self._in_flight:  # A part that lands after the abort could outlive it.
                    sent.wait()
            finally:
                with suppress(OpError):  # It must not hide the failure that led here.
                    self._discard(upload)

    def _statistics(self, version: str) -> FileStatistics:
        return FileStatistics(
            length=self._length, mtime_nsec=0, is_directory=False, version=version
        )

    def _discard(self, upload: Upload) -> None:
        upload.abort()

    def __del__(self) -> None:
        if not self._is_finished and self._origin.is_here():
            finish_dropped(self.abort)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        if self._is_finished:
            raise FailedPreconditionError("the file is closed")
        if not self._origin.is_here():
            raise FailedPreconditionError("the file was opened by another process")
        try:
            yield
        except BaseException:
            self.abort()
            raise

    def _publish(self) -> str:
        with self._session.changing(self._key):
            upload = self._send_rest() if self._upload or self._base else None
            self._session.store.look_first(self._key, self._condition)
            if upload is None:
                return self._session.store.put(self._key, self._part.content(), self._condition)
            version = upload.complete()
            self._upload = None
            return version

    def _send_rest(self) -> Upload:
        self._send_first_part()
        if self._part or not self._upload:
            self._send_part(is_last=True)
        self._settle(0)
        assert self._upload
        return self._upload

    def _settle(self, most_in_flight: int) -> None:
        """Wait until few enough parts are on their way, and raise if one has failed."""
        if self._in_flight and sys.is_finalizing():
            raise CancelledError("the program ended before the file was closed")
        while True:
            ended = [sent for sent in self._in_flight if not sent.is_running]
            for sent in ended:
                # The part that failed has cancelled the others, and may still be unwinding.
                if not isinstance(sent.failure, CancelledError):
                    sent.result()
                    self._in_flight.remove(sent)
            running = [sent for sent in self._in_flight if sent not in ended]
            if len(self._in_flight) <= most_in_flight:
                return
            if not running:
                raise CancelledError("the upload was aborted")
            running[0].wait()

    def _send_part(self, *, is_last: bool) -> None:
        if self._holds_start and not self._part_count:
            self._part_count = 1
            self._first_part, self._part = self._part, self._new_part()
            return
        self._settle(self._session.parallelism - 1)
        self._part.mark_sending()
        if self._upload is None:
            self._upload = self._start_upload(is_one_part=is_last)
            _UPLOADING.add(self)
        upload, index, part = self._upload, self._part_count, self._part
        self._part_count += 1
        following = self._new_part()
        if is_last or not upload.is_parallel:
            try:
                upload.put_part(index, part.content())
            except CancelledError:
                self._settle(0)  # Raises the failure of the part that cancelled this one.
                raise
            self._part = following
            part.release()
        else:
            self._part = following
            self._in_flight.append(Job(partial(_send, upload, index, part)))

    def _start_upload(self, *, is_one_part: bool) -> Upload:
        return self._session.store.start_upload(
            self._key, self._condition, self._base, is_one_part=is_one_part
        )

    def _new_part(self) -> PartBuffer:
        first, limits = self._session.options["part_size"], self._session.store.limits
        size = part_size(first, self._part_count, limits)
        if self._has_equal_parts:
            size = equal_part_size(first, self._base.length if self._base else 0)
        return PartBuffer(self._session.budget, size)


def _send(upload: Upload, index: int, part: PartBuffer) -> None:
    try:
        upload.put_part(index, part.content())
    except BaseException:
        upload.cancelled.set()
        raise
    finally:
        part.release()


class ObjectWriter(AtomicObjectWriter):
    """An object that ``sync`` publishes too. Writing then goes on by extending what is stored."""

    def __init__(self, session: StoreSession, key: Key) -> None:
        super().__init__(session, key, Condition())
        self._published_length: int | None = None
        self._unreused: ObjectReader | None = None
        """The stored version, until its end past the base is taken up to be sent again."""

    def extend(self, existing: ObjectReader | None) -> None:
        """Start from the stored content, and never replace any but that."""
        if existing is None:
            self._condition = replace(self._condition, absent=True)
            return
        stored = existing.stat()
        self._condition = Condition(version=stored.version, attributes=self._kept_attributes())
        self._length = self._published_length = stored.length
        self._follow(existing)
        self.append(b"")

    def append(self, data: Bytes) -> None:
        if stored := self._unreused:
            self._unreused = None
            with self._writing():
                self._length = self._base.length if self._base else 0
                super().append(stored.read(self._length, stored.stat().length - self._length))
        super().append(data)

    def _reusable_length(self) -> int:
        """Return how much of what is stored can be parts that the server copies."""
        if self._has_equal_parts:
            size = equal_part_size(self._session.options["part_size"], self._length)
            return self._length // size * size
        return self._length if self._length >= SMALLEST_PART else 0

    def _follow(self, stored: ObjectReader) -> None:
        reused = self._reusable_length()
        self._base = replace(stored.stat(), length=reused) if reused else None
        self._unreused = stored if reused < self._length else None
        self._part.release()
        self._part_count = 0
        self._part = self._new_part()

    def _kept_attributes(self) -> Attributes:
        if not (described := self._session.store.describe(self._key)):
            raise replaced()
        kept = described[1].unarchived().without_file_time()
        wanted = self._session.attributes(self._key, kept)
        # GCS joins objects only within one class.
        return replace(wanted, storage_class=kept.storage_class or wanted.storage_class)

    def sync(self) -> None:
        with self._writing():
            self._publish()

    def stage(self) -> None:
        self.flush()

    def _publish(self) -> str:
        if self._length == self._published_length:
            return ""
        version = super()._publish()
        self._published_length = self._length
        if self._reusable_length():
            self._follow(ObjectReader(self._session, self._key, self._statistics(version)))
        if self._condition or self._base:
            self._condition = Condition(version=version, attributes=self._condition.attributes)
        return version


class CopyWriter(AtomicObjectWriter):
    """A copy of a file from elsewhere, which keeps its attributes and may be resumed.

    Its token is the write id, a space, and the upload's own token.
    """

    def __init__(self, session: StoreSession, key: Key, details: CopyDetails) -> None:
        self._details = details
        kept = Attributes.of_copy(details)
        super().__init__(session, key, Condition(details.if_absent, attributes=kept))

    def _start_upload(self, *, is_one_part: bool) -> Upload:
        upload = None
        if self._details.token:
            write_id, _, token = self._details.token.partition(" ")
            self._condition = replace(self._condition, write_id=write_id)
            upload = self._session.store.resume_upload(self._key, self._condition, token)
        upload = upload or super()._start_upload(is_one_part=is_one_part)
        if self._details.on_token and upload.token:
            self._details.on_token(f"{self._condition.write_id} {upload.token}")
        return upload

    def _publish(self) -> str:
        if self._details.token and not self._upload:  # With larger parts, it is one request now.
            discard_copy(self._session.store, self._key, self._details.token)
        return super()._publish()

    def _discard(self, upload: Upload) -> None:
        if not (self._details.on_token and upload.token):
            upload.abort()


def discard_copy(store: Store, key: Key, token: str) -> None:
    if upload := store.resume_upload(key, Condition(), token.partition(" ")[2]):
        upload.abort()


def _abort_open_uploads() -> None:
    for file in list(_UPLOADING):
        file.abort()


after_exit_handlers(_abort_open_uploads)
