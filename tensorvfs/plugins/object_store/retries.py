"""When to try a request again, and when to give up."""

from __future__ import annotations

import math
import random
import threading
import time

from tensorvfs.filesystem_api import Options, counters
from tensorvfs.filesystem_api.errors import CancelledError, OpError

_FIRST_DELAY = 0.05
_LONGEST_DELAY = 10.0
_jitter = random.SystemRandom()  # Leaves the user's seeded sequence alone.


class Transient(Exception):
    """A failure that may pass. ``error`` is what the caller gets if it does not."""

    def __init__(
        self, error: OpError, *, wait_at_least: float = 0, most_attempts: int | None = None
    ) -> None:
        self.error = error
        self.wait_at_least = wait_at_least
        self.most_attempts = most_attempts


class Backoff:
    """The waits between the attempts at one request: growing, jittered, and up to a deadline."""

    def __init__(
        self, scheme: str, options: Options, cancelled: threading.Event | None = None
    ) -> None:
        self._scheme = scheme
        self._options = options
        self._cancelled = cancelled
        self.reset()

    def reset(self) -> None:
        """Start counting again, after progress."""
        self._failures = 0
        self._first_failure = 0.0

    def wait(self, failure: Transient) -> None:
        """Sleep until the next attempt, or raise the failure if there is to be none."""
        self._failures += 1
        if self._failures == 1:
            self._first_failure = time.monotonic()
        ceiling = min(_FIRST_DELAY * 2 ** min(self._failures - 1, 20), _LONGEST_DELAY)
        delay = max(_jitter.uniform(ceiling / 2, ceiling), failure.wait_at_least)
        elapsed = time.monotonic() - self._first_failure
        most_attempts = min(self._options["max_attempts"], failure.most_attempts or math.inf)
        if self._failures >= most_attempts or elapsed + delay > self._options["retry_deadline"]:
            if self._failures > 1:
                failure.error.message += f" (tried {self._failures} times in {elapsed:.1f} s)"
            raise failure.error from None
        if (self._cancelled or threading.Event()).wait(delay):
            raise CancelledError("the upload was aborted")
        counters.add("retries", self._scheme)
