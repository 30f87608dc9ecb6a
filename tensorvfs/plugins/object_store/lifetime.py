"""Forks and exits."""

from __future__ import annotations

import atexit
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable


class PerProcess(ABC):
    """An object whose threads, locks or sockets are made again in a forked child."""

    def __init__(self) -> None:
        self._renew()
        _ALL.add(self)

    @abstractmethod
    def _renew(self) -> None:
        """Set up the state of this process, without touching the parent's locks."""


_ALL: weakref.WeakSet[PerProcess] = weakref.WeakSet()


def _renew_all() -> None:
    for each in list(_ALL):
        each._renew()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)


class _Last:
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._is_exiting = False

    def __call__(self) -> None:
        self._is_exiting = True

    def __del__(self) -> None:
        if self._is_exiting:  # multiprocessing also drops the handlers, in a child, unrun.
            self._action()


def after_exit_handlers(action: Callable[[], None]) -> None:
    """Run something once every exit handler has run, as one of those may still close a file.

    ``atexit`` drops its handlers after the last of them, while daemon threads are still alive.
    """
    atexit.register(_Last(action))
