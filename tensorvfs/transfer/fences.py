"""Keeps two copies at once from mixing their saves, where a checkpoint has only commit marks.

A copy looks at the marks after each file that it writes, and at its files after it has written the
marks. So if one copy's file lands under another's marks, one of the two sees that, and takes the
marks away. The same looks beforehand let the slower copy give up without harm.
"""

from __future__ import annotations

import threading
from contextlib import suppress

from tensorvfs.files.listing import Entry
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics
from tensorvfs.filesystem_api.errors import AbortedError, NotFoundError
from tensorvfs.filesystem_api.versions import is_same_content, is_same_version
from tensorvfs.transfer import proofs
from tensorvfs.transfer.plan import Step


class Fence:
    """What one copy knows of one checkpoint at its target."""

    def __init__(self, source: Location, marks: dict[Location, FileStatistics | None]) -> None:
        self.source, self._first = source, next(iter(marks))
        self.marks = marks
        """As this copy found or left them, in the order to write them."""
        self.is_overtaken = False
        self._is_exposed = False
        """Whether something that this copy wrote is marked as finished."""
        self._proven: dict[Location, FileStatistics] = {}
        """The versions that are known to hold their sources' bytes."""
        self._presumed: dict[Location, FileStatistics | None] = {}
        """What was seen just after a write, on a filesystem that does not tell what it wrote."""
        self._lock = threading.Lock()

    def before_write(self, file: Location) -> None:
        """Raise if another copy has finished meanwhile."""
        mark = file if file in self.marks else self._first
        if self.is_overtaken or self._is_anothers(mark):
            raise self.overtaken()

    def after_write(self, file: Location, written: FileStatistics | None) -> None:
        if written:
            self._proven[file] = written
        else:
            self._presumed[file] = file.stat_if_exists()
        if file in self.marks:
            self.marks[file] = written or self._presumed[file]
        elif self._is_anothers(self._first):
            self.unmark()
        self._is_exposed |= any(self.marks.values())

    def confirm(self, step: Step) -> None:
        """Raise unless a step's target holds its source's bytes."""
        file, found = step.target, step.target.stat_if_exists()
        known = self._proven.get(file) or (None if step.need == "copy" else step.old)
        if not found:
            raise self.overtaken()
        if _is_same(found, known):
            return
        is_equal = _holds(Entry(file, found, ""), step.source)
        if is_equal:
            self._proven[file] = found
        elif is_equal is False or not _is_same(found, self._presumed.get(file, known or found)):
            raise self.overtaken()

    def unmark(self) -> None:
        """Delete the marks, whoever wrote them."""
        with self._lock:
            for mark in reversed(self.marks):
                with suppress(NotFoundError):
                    mark.filesystem.delete_file(mark.path)
                self.marks[mark] = None
            self._is_exposed = False

    def take_back(self) -> None:
        """Delete the marks that vouch for a mix, if it is this copy that made it."""
        for mark, known in reversed(self.marks.items()):
            if known and self._is_exposed:
                for error in mark.filesystem.delete_unchanged_files({mark.path: known}).values():
                    raise error

    def overtaken(self) -> AbortedError:
        self.is_overtaken = True
        message = "another writer has changed this checkpoint during the copy; copy it again"
        return AbortedError(message, uri=self._first.uri)

    def _is_anothers(self, mark: Location) -> bool:
        found = mark.stat_if_exists()
        return bool(found) and not _is_same(found, self.marks[mark])


def _is_same(one: FileStatistics | None, other: FileStatistics | None) -> bool:
    return bool(one and other and is_same_version(one, other))


def _holds(target: Entry, source: Entry) -> bool | None:
    """Compare a file with its source, or return None if that takes a download or is too late."""
    now = source.location.stat_if_exists()
    if not (now and is_same_content(now, source.statistics)):
        return None
    if now.ctime_nsec and now.version and now.version == target.statistics.version:
        return True  # They are hard links.
    with suppress(AbortedError, NotFoundError):
        source = Entry(source.location, now, "")
        return proofs.are_equal(source, target, lambda count: None, may_download=False)
    return None
