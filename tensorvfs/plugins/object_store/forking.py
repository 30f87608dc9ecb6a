"""State that a forked child must not share with its parent."""

from __future__ import annotations

import os
import weakref
from abc import ABC, abstractmethod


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
