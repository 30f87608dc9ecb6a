"""What a forked child must know: which state to make again, and what still is its parent's."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import tensorvfs.base.fork_barrier  # noqa: F401


def after_fork(action: Callable[[], object]) -> None:
    """Call this in every forked child, before it runs anything else."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


@dataclass(frozen=True, slots=True)
class Origin:
    """The process that made something. A child leaves its parent's files and sockets alone."""

    _process: int = field(default_factory=os.getpid)

    # The default keeps this working in a finalizer that runs after the module is torn down.
    def is_here(self, getpid: Callable[[], int] = os.getpid) -> bool:
        return self._process == getpid()


def when_dropped(owner: object, action: Callable[[], object]) -> weakref.finalize[[], object]:
    """Act once: when called, when the owner is dropped, or at exit. Never in a forked child."""
    origin = Origin()
    is_too_late = sys.is_finalizing  # If first used in an exit handler, weakref misses the exit.
    return weakref.finalize(
        owner, lambda: action() if origin.is_here() and not is_too_late() else None
    )


class PerProcess(ABC):
    """An object whose threads, locks or sockets are made again in a forked child."""

    def __init__(self) -> None:
        self._renew()
        _ALL.add(self)

    @abstractmethod
    def _renew(self) -> None:
        """Set up the state of this process, without touching the parent's locks."""


class ForkSafeLock(PerProcess):
    """A re-entrant lock that is free again in a child, where its holder no longer exists."""

    def _renew(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


_ALL: weakref.WeakSet[PerProcess] = weakref.WeakSet()


def _renew_all() -> None:
    for each in list(_ALL):
        each._renew()


after_fork(_renew_all)
