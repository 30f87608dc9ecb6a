"""Some files below one folder: opened lazily, a few at a time, and each in one version only."""

from __future__ import annotations

import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from tensorvfs.base.forks import ForkSafeLock
from tensorvfs.base.threads import Job
from tensorvfs.errors import AbortedError, InvalidArgumentError
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics, RandomAccessFile
from tensorvfs.filesystem_api.splitting import reads_are_cheap
from tensorvfs.filesystem_api.versions import is_same_content, is_same_version

MAX_OPEN_FILES = 32
_LEADS_ELSEWHERE = re.compile(r"(?:^|/)\.{0,2}(?:/|\Z)|[\\\0]|::|^[A-Za-z]:")


def stays_inside(path: str) -> bool:
    """Tell whether a path names a file below a folder, on every system and scheme."""
    return not _LEADS_ELSEWHERE.search(path)


@dataclass
class OpenFile:
    file: RandomAccessFile
    statistics: FileStatistics
    users: int = 0
    is_confirmed: bool = False
    """Whatever describes this file was seen unchanged after it was opened."""


class OpenFiles:
    """Lends open files to threads by name, and closes those that have been idle longest."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.versions: dict[str, FileStatistics] = {}
        """Each file as it was first opened. No other version of it is accepted."""
        self.is_same: Callable[[FileStatistics, FileStatistics], bool] = _is_same
        self._lock = ForkSafeLock()
        self._opening: defaultdict[str, ForkSafeLock] = defaultdict(ForkSafeLock)
        self._open: dict[str, OpenFile] = {}
        is_near = reads_are_cheap(folder.filesystem.read_hints)
        weakref.finalize(self, _close_dropped, self._open, is_near).atexit = False

    def locate(self, name: str) -> Location:
        if "/" in name and not stays_inside(name):  # Names come from files.
            message = f"{name!r} is not the name of a file in this folder"
            raise InvalidArgumentError(message, uri=self.folder.uri)
        return self.folder.child(name)

    def statistics(self, name: str) -> FileStatistics:
        if name not in self.versions:
            with self.use(name):
                pass
        return self.versions[name]

    @contextmanager
    def use(self, name: str) -> Iterator[OpenFile]:
        with self._lock:
            opening = self._opening[name]
        with opening:
            with self._lock:
                if opened := self._open.pop(name, None):
                    self._lend(name, opened)
            if not opened:
                opened = self._open_file(name)
                with self._lock:
                    self._lend(name, opened)
        try:
            yield opened
        finally:
            with self._lock:
                opened.users -= 1
                _close_idle(self._open, MAX_OPEN_FILES)

    def require_unwritten(self, name: str) -> None:
        """Raise ``AbortedError`` if an open file was written in place, so that reads may mix."""
        with self.use(name) as opened:
            # A version also changes when the file only loses its name, and keeps its bytes.
            self._require_same(name, replace(opened.file.stat(), version=None))

    def close(self) -> None:
        with self._lock:
            _close_idle(self._open, 0)

    def _lend(self, name: str, opened: OpenFile) -> None:
        opened.users += 1
        self._open[name] = opened

    def _open_file(self, name: str) -> OpenFile:
        location = self.locate(name)
        if seen := self.versions.get(name):
            file = location.filesystem.open_listed_file(location.path, seen)
        else:
            file = location.filesystem.new_random_access_file(location.path)
        try:
            self._require_same(name, statistics := file.stat())
        except BaseException:
            file.close()
            raise
        return OpenFile(file, statistics)

    def _require_same(self, name: str, statistics: FileStatistics) -> None:
        if not self.is_same(self.versions.setdefault(name, statistics), statistics):
            message = "the file was replaced or changed after it was opened; open it again"
            raise AbortedError(message, operation="read", uri=self.locate(name).uri)


def _is_same(then: FileStatistics, now: FileStatistics) -> bool:
    """A cache links its read-only files into further copies, which changes their versions."""
    is_read_only = all(
        each.permissions is not None and not each.permissions & 0o222 for each in (then, now)
    )
    return (is_same_content if is_read_only else is_same_version)(then, now)


def _close_dropped(files: dict[str, OpenFile], is_near: bool) -> None:
    """The collector may have stopped a thread that holds the connection, or that serves it."""
    if is_near:
        _close_idle(files, 0)
    elif files:
        Job(partial(_close_idle, files, 0))


def _close_idle(files: dict[str, OpenFile], keep: int) -> None:
    if len(files) > keep:
        idle = [name for name, opened in files.items() if not opened.users]
        for name in idle[: len(files) - keep]:
            files.pop(name).file.close()
