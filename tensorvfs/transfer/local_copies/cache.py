"""The folder of local copies, which the processes of one user share.

    users/TOKEN                 locked for as long as its process lives
    SOURCE/lock                 held to look at or change anything in SOURCE
    SOURCE/draft/               a download, which a killed process leaves for the next
    SOURCE/ID/content/NAME      a finished copy; it never changes, and no ID is used twice
    SOURCE/ID/record.json       what it is a copy of
    SOURCE/ID/flushed           its files are on the medium, and so outlast a power cut
    SOURCE/ID/user-TOKEN        that process has been given the path

A copy appears and goes by a rename, so a kill at any moment leaves no part of one under an ID.
Copies of one source share their common files as hard links.
"""

from __future__ import annotations

import io
import json
import os
import re
import shutil
import stat
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tensorvfs.base.file_locks import release, try_lock
from tensorvfs.base.forks import ForkSafeLock
from tensorvfs.errors import PermissionDeniedError, ResourceExhaustedError

Versions = Mapping[str, str | None]
"""The version of each file in its source, or None if that cannot tell. A folder's is empty."""

_SOURCE, _ID = re.compile("[0-9a-f]{32}"), re.compile("[0-9a-f]{16}")
_CONTENT, _RECORD, _USER, _SIZE = "content", "record.json", "user-", "size"
_DRAFT, _TRASH, _FLUSHED = "draft", "trash", "flushed"
_POLL_SECONDS = 0.02
_FLUSH_AFTER_SECONDS = 5.0
"""By then the caller has had the disk to itself for a while."""
_BLOCK_BYTES = 4096
_SLACK = 0.01
"""Making room means a scan, so a process fetches this share of the limit between two."""

_lock = ForkSafeLock()
_leases: dict[Path, io.FileIO] = {}
"""By cache. A forked child keeps its parent's, since it may use the same paths."""
_unscanned_bytes: dict[Path, int] = {}


@dataclass(frozen=True)
class Copy:
    """One version of a source. Names are those below ``content``."""

    folder: Path

    @property
    def content(self) -> Path:
        return self.folder / _CONTENT

    @cached_property
    def _record(self) -> dict[str, tuple[str | None, str]]:
        with suppress(FileNotFoundError, ValueError):  # A power cut may have emptied it.
            record, booted_at = self.folder / _RECORD, time.time() - time.monotonic()
            if self.is_flushed or record.stat().st_mtime > booted_at:
                return dict(json.loads(record.read_bytes()))
        return {}

    @property
    def is_flushed(self) -> bool:
        """Until it is, a copy is trusted only if the machine has not restarted."""
        return (self.folder / _FLUSHED).exists()

    def flush(self) -> None:
        with suppress(OSError):
            for name in (name for name, found in _walk(self.content) if _mark(found)):
                with open(self.content / name, "r+b" if sys.platform == "win32" else "rb") as file:
                    os.fsync(file.fileno())
            (self.folder / _FLUSHED).touch()

    def is_of(self, versions: Versions) -> bool:
        """Tell whether it holds just these versions, and nobody has written to it since."""
        if None in versions.values() or versions != {n: v for n, (v, _) in self._record.items()}:
            return False
        marks = {name: mark for name, (_, mark) in self._record.items()}
        return marks == {name: _mark(found) for name, found in _walk(self.content)}

    def has(self, name: str) -> bool:
        """Tell whether it holds a file as that was downloaded."""
        with suppress(KeyError, OSError):
            return self._record[name][1] == _mark((self.content / name).lstat())
        return False

    def version(self, name: str) -> str | None:
        return self._record[name][0]


class Cache:
    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._users = folder / "users"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if sys.platform != "win32":
            found = folder.stat()
            if found.st_uid != os.geteuid():
                message = "another user owns this cache, and could change what is in it"
                raise PermissionDeniedError(f"{message}; set cache_dir", uri=str(folder))
            if found.st_mode & 0o077:
                folder.chmod(0o700)
        self._users.mkdir(exist_ok=True)

    @contextmanager
    def locked(self, key: str) -> Iterator[Path]:
        """Wait for a source's folder, which others hold for as long as they download."""
        source = self._folder / key
        while not (lock := _try_source(source)):
            time.sleep(_POLL_SECONDS)
        try:
            yield source
        finally:
            _release_source(source, lock)

    def copies(self, source: Path) -> list[Copy]:
        """Return a source's finished copies, the one used last first."""
        folders = (each for each in source.iterdir() if _ID.fullmatch(each.name))
        return list(map(Copy, sorted(folders, key=lambda each: -each.stat().st_mtime_ns)))

    def draft(self, source: Path) -> Copy:
        draft = Copy(source / _DRAFT)
        draft.content.mkdir(parents=True, exist_ok=True)
        return draft

    def publish(self, draft: Copy, versions: Versions) -> Copy:
        """Turn a draft into a copy, of read-only files. Windows could not delete a link of one."""
        found = dict(_walk(draft.content))
        for name in sorted(found.keys() - versions.keys(), reverse=True):
            (os.rmdir if (path := draft.content / name).is_dir() else os.unlink)(path)
        record = {name: (version, _mark(found[name])) for name, version in versions.items()}
        for name, (_, mark) in record.items():
            if mark and sys.platform != "win32":
                (draft.content / name).chmod(0o400)
        (draft.folder / _RECORD).write_text(json.dumps(record))
        (draft.folder / _SIZE).unlink(missing_ok=True)
        return Copy(draft.folder.rename(draft.folder.with_name(os.urandom(8).hex())))

    def discard(self, copy: Copy) -> None:
        trash = copy.folder.with_name(_TRASH)
        if copy.folder != trash:
            shutil.rmtree(trash, ignore_errors=True)
            copy.folder.rename(trash)
        shutil.rmtree(trash)

    def hold(self, copy: Copy) -> None:
        """Keep a copy until this process and its forked children have ended."""
        with _lock:
            lease = _leases.get(self._folder)
            while not (lease and os.path.exists(lease.name)):  # The cache may have been emptied.
                if lease := try_lock(self._users / os.urandom(8).hex()):
                    _leases[self._folder] = lease
                    self._living(os.listdir(self._users))
        self._users_of(copy)
        (copy.folder / f"{_USER}{Path(lease.name).name}").touch()
        os.utime(copy.folder, ns=(time.time_ns(),) * 2)
        if not copy.is_flushed:  # If this process ends first, the next one to use it does this.
            timer = threading.Timer(_FLUSH_AFTER_SECONDS, copy.flush)
            timer.daemon = True
            with suppress(RuntimeError):
                timer.start()

    def make_room(self, draft: Copy, total: int) -> None:
        """Evict the copies used longest ago, so that a draft can grow to so many bytes."""
        (draft.folder / _SIZE).write_text(str(total))
        needed = _promised(draft, _files(draft))
        with _lock:
            unscanned = _unscanned_bytes.get(self._folder, self._limit) + needed + _BLOCK_BYTES
            is_due = unscanned >= self._limit * _SLACK
            _unscanned_bytes[self._folder] = 0 if is_due else unscanned
        shortage = needed - shutil.disk_usage(self._folder).free
        if is_due or shortage > 0:
            shortage -= self._evict(draft, shortage)
        if shortage > 0:
            raise ResourceExhaustedError(
                f"the copy needs {shortage:,} bytes more than the disk has free; set cache_dir",
                uri=str(self._folder),
            )

    def _evict(self, draft: Copy, shortage: int) -> int:
        """Free what is over the limit, and at least the shortage. Return the bytes freed."""
        found = []
        for source in filter(_SOURCE.fullmatch, os.listdir(self._folder)):
            for copy in map(Copy, _subfolders(self._folder / source)):
                with suppress(FileNotFoundError):  # Another process has renamed it.
                    found.append((copy.folder.stat().st_mtime_ns, copy, _files(copy)))
        links = Counter(file for _, _, files in found for file in files)
        usage = sum({file: size for _, _, files in found for file, size in files.items()}.values())
        promised = {copy: _promised(copy, files) for _, copy, files in found}
        excess, freed = usage + sum(promised.values()) - self._limit, 0
        for _, copy, files in sorted(found, key=lambda each: each[0]):
            is_unwanted = freed < max(excess, shortage) or copy.folder.name == _TRASH
            is_locked = copy.folder.parent == draft.folder.parent
            if is_unwanted and copy != draft and self._try_evict(copy, is_locked):
                links.subtract(files.keys())
                freed += sum(size for file, size in files.items() if not links[file])
                excess -= promised[copy]
        return freed

    def _try_evict(self, copy: Copy, is_locked: bool) -> bool:
        source = copy.folder.parent
        lock = None if is_locked else _try_source(source)
        try:
            with suppress(OSError):  # It has gone, or Windows keeps a file that is open.
                if (is_locked or lock) and not self._users_of(copy):
                    self.discard(copy)
                    return True
            return False
        finally:
            if lock:
                _release_source(source, lock)

    def _users_of(self, copy: Copy) -> set[str]:
        """Return the living processes that have a copy's path, and forget the others."""
        tokens = {each.name.removeprefix(_USER) for each in copy.folder.glob(f"{_USER}*")}
        living = self._living(tokens)
        for token in tokens - living:
            os.unlink(copy.folder / f"{_USER}{token}")
        return living

    def _living(self, tokens: Iterable[str]) -> set[str]:
        """Return the tokens whose processes live, and delete the leases of the others."""
        living = set()
        for token in tokens:
            if lease := try_lock(self._users / token):
                release(lease)
            else:
                living.add(token)
        return living


def _try_source(source: Path) -> io.FileIO | None:
    source.mkdir(exist_ok=True)
    with suppress(FileNotFoundError):  # Its last holder has just removed the folder.
        return try_lock(source / "lock")
    return None


def _release_source(source: Path, lock: io.FileIO) -> None:
    release(lock)
    with suppress(OSError):
        source.rmdir()


def _subfolders(folder: Path) -> list[Path]:
    with suppress(FileNotFoundError):
        return [each for each in folder.iterdir() if each.is_dir()]
    return []


def _walk(top: Path) -> Iterator[tuple[str, os.stat_result]]:
    for folder, folders, files in os.walk(top):
        above = Path(folder).relative_to(top)
        for name in (*folders, *files):
            with suppress(FileNotFoundError):
                yield (above / name).as_posix(), os.lstat(os.path.join(folder, name))


def _files(copy: Copy) -> dict[int, int]:
    """Return the size of each file by its inode, so that links count once."""
    return {found.st_ino: found.st_size for _, found in _walk(copy.content) if _mark(found)}


def _promised(copy: Copy, files: Mapping[int, int]) -> int:
    """Return the bytes that a draft has yet to grow by."""
    with suppress(FileNotFoundError, ValueError):
        return max(0, int((copy.folder / _SIZE).read_text()) - sum(files.values()))
    return 0


def _mark(found: os.stat_result) -> str:
    """Return what writing or replacing a file changes, and a new link does not."""
    is_folder = stat.S_ISDIR(found.st_mode)
    return "" if is_folder else f"{found.st_ino} {found.st_size} {found.st_mtime_ns}"
