"""The record of a command over many files, in which one failure does not stop the rest."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from tensorvfs.files.location import Location
from tensorvfs.filesystem_api.errors import OpError


@dataclass(frozen=True, slots=True)
class Change:
    """Something done, or in a dry run something that would be."""

    action: Literal["copy", "move", "delete", "create", "restore"]
    subject: Location | str
    target: Location | None = None
    length: int | None = None
    """None for a folder."""
    version_id: str | None = None
    """The version that was restored."""


@dataclass(frozen=True, slots=True)
class Failure:
    subject: Location | str
    error: OpError


@dataclass
class Journal:
    """Collects what happens, from any thread, and passes each event on as it comes."""

    dry_run: bool = False
    listener: Callable[[Change | Failure | str], None] = lambda event: None
    keeps_changes: bool = True
    """Otherwise only their totals are kept, in memory that does not grow."""
    changes: list[Change] = field(default_factory=list)
    totals: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By action, the number of ``files``, ``bytes`` and ``folders``."""
    failures: list[Failure] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    skipped: int = 0
    """How many files needed no copy."""
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def record(self, change: Change) -> None:
        with self._lock:
            if self.keeps_changes:
                self.changes.append(change)
            self.totals[change.action, "folders" if change.length is None else "files"] += 1
            self.totals[change.action, "bytes"] += change.length or 0
            self.listener(change)

    def fail(self, subject: Location | str, error: OpError) -> None:
        with self._lock:
            self.failures.append(Failure(subject, error))
            self.listener(self.failures[-1])

    def warn(self, message: str) -> None:
        with self._lock:
            self.warnings.append(message)
            self.listener(message)

    def skip(self) -> None:
        with self._lock:
            self.skipped += 1

    @contextmanager
    def attempt(self, subject: Location | str) -> Iterator[None]:
        """Note a failure within the block, and go on after it."""
        try:
            yield
        except OpError as error:
            self.fail(subject, error)
