"""Ends the transfers that stall or are no longer wanted, as their own threads are in libcurl."""

from __future__ import annotations

import math
import threading
import time
from dataclasses import dataclass

from tensorvfs.base import fork_barrier
from tensorvfs.base.forks import PerProcess
from tensorvfs.base.threads import Job
from tensorvfs.plugins.http.handles import CurlHandle
from tensorvfs.plugins.http.messages import Request

_TICK_SECONDS = 0.05
_IDLE_TICKS = 40
_HANDSHAKE_SECONDS = 2.0
"""A connection that takes longer is waiting for the network, and holds no lock meanwhile."""


@dataclass(eq=False)
class WatchedTransfer:
    """One transfer."""

    handle: CurlHandle
    request: Request
    patience: float
    """Seconds that it may make no progress."""
    is_paused: bool = False
    """It is waiting for us, and not for the server."""
    progress: int = 0
    deadline: float = math.inf
    started: float = 0.0

    @property
    def is_connecting(self) -> bool:
        """Whether it may hold locks of the resolver or of OpenSSL, which a child would need."""
        return not self.handle.progress() and time.monotonic() < self.started + _HANDSHAKE_SECONDS

    def is_overdue(self) -> bool:
        progress, now = self.handle.progress(), time.monotonic()
        if progress != self.progress or self.is_paused:
            self.progress, self.deadline = progress, now + self.patience
        return now > self.deadline or not self.request.is_wanted


class Watchdog(PerProcess):
    """One thread for all transfers, which ends when there have been none for a while."""

    def _renew(self) -> None:
        self.watches: dict[WatchedTransfer, bool] = {}
        self._on_duty = threading.Lock()

    def add(self, watch: WatchedTransfer) -> None:
        with fork_barrier.gate:
            watch.started, self.watches[watch] = time.monotonic(), True
        if self._on_duty.acquire(blocking=False):
            caller = threading.get_ident()
            Job(lambda: self._patrol(caller))

    def is_any_connecting(self) -> bool:
        return any(watch.is_connecting for watch in list(self.watches))

    def remove(self, watch: WatchedTransfer) -> bool:
        """Stop watching. False if that was done before, as for an interrupted transfer."""
        return self.watches.pop(watch, False)

    def interrupt(self, watch: WatchedTransfer) -> None:
        if self.remove(watch):
            watch.handle.interrupt()

    def _patrol(self, caller: int) -> None:
        if caller == threading.get_ident():  # No thread can start, as at exit.
            self._on_duty.release()
            return
        while True:
            idle = 0
            while idle < _IDLE_TICKS:
                threading.Event().wait(_TICK_SECONDS)
                idle = 0 if self.watches else idle + 1
                for watch in list(self.watches):
                    if watch.is_overdue():
                        self.interrupt(watch)
            self._on_duty.release()
            if not (self.watches and self._on_duty.acquire(blocking=False)):
                return
