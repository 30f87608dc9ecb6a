"""When to try a request again, and when to give up."""

from __future__ import annotations

import logging
import math
import random
import threading
import time
from dataclasses import dataclass

from tensorvfs.base.exits import is_command
from tensorvfs.filesystem_api.errors import OpError, UnavailableError
from tensorvfs.plugins.http.messages import Request

_FIRST_DELAY = 0.05
_LONGEST_DELAY = 10.0
_CHECK_SECONDS = 0.1
_LONGEST_SILENT_WAIT = 10.0
_log = logging.getLogger("tensorvfs")
_jitter = random.SystemRandom()  # Leaves the user's seeded sequence alone.


@dataclass
class Transient(Exception):
    """A failure that may pass. ``error`` is what the caller gets if it does not."""

    error: OpError
    wait_at_least: float = 0
    most_attempts: float = math.inf
    is_timeout: bool = False
    is_rate_limit: bool = False
    """The server is sound, and has said when its quota is renewed."""


def first_contact_attempts(attempts: int = 3) -> float:
    """Return how often to try a server that has never answered: a program tries to the deadline."""
    return attempts if is_command.get() else math.inf


class RetryPolicy:
    """How long the requests to one service are repeated, and whether it is known to be down.

    Once a request has used up the deadline, each other gets a single attempt, so that a job of many
    files does not wait again for every one. Any answer ends that, and so does a quiet deadline.
    Waits for a rate limit do not count against the deadline, up to ``rate_limit_grace`` seconds.
    """

    def __init__(
        self, deadline: float, most_attempts: int | None, rate_limit_grace: float = 0
    ) -> None:
        self.deadline = deadline
        self.rate_limit_grace = rate_limit_grace
        self.most_attempts = most_attempts or math.inf
        self._outages: dict[str, _Outage] = {}
        self._announced_until = 0.0

    def note_answer(self, origin: str) -> None:
        self._outages.pop(origin, None)

    def check(self, origin: str) -> None:
        """Raise if even a single attempt is not worth its time."""
        outage = self._outages.get(origin)
        if outage and time.monotonic() < outage.refuses_until:
            raise UnavailableError(f"{origin} is down, so this was not tried: {outage.reason}")

    def is_down(self, origin: str) -> bool:
        outage = self._outages.get(origin)
        return bool(outage and time.monotonic() < outage.ends)

    def note_outage(self, origin: str, failure: Transient, seconds_lost: float) -> None:
        now = time.monotonic()
        # After a second request that timed out, the next ones fail at once, for as long as it took.
        pause = min(seconds_lost, self.deadline) * (failure.is_timeout and self.is_down(origin))
        self._outages[origin] = _Outage(failure.error.message, now + self.deadline, now + pause)

    def announce_wait(self, origin: str, seconds: float) -> None:
        """Explain a long wait, once for all the requests that share it."""
        now = time.monotonic()
        if seconds > _LONGEST_SILENT_WAIT and now >= self._announced_until:
            self._announced_until = now + seconds
            _log.warning("%s limits the rate of requests; waiting %.0f s", origin, seconds)


@dataclass
class _Outage:
    reason: str
    ends: float
    refuses_until: float


class Backoff:
    """The waits between the attempts at one request: growing, jittered, and up to the deadline."""

    def __init__(self, policy: RetryPolicy, request: Request) -> None:
        self._policy = policy
        self._request = request
        self.reset()

    def reset(self) -> None:
        """Start counting again, after progress."""
        self._failures = 0
        self._attempt_start = time.monotonic()
        self._first_failure = self._grace = 0.0

    def wait(self, failure: Transient) -> None:
        """Sleep until the next attempt, or raise the failure if there is to be none."""
        policy, origin, now = self._policy, self._request.origin, time.monotonic()
        self._failures += 1
        if self._failures == 1:
            self._first_failure = now
        elapsed = now - self._first_failure
        if failure.is_rate_limit:
            self._grace = min(self._grace + failure.wait_at_least, policy.rate_limit_grace)
        left = policy.deadline + self._grace - elapsed
        is_down = left <= 0 or policy.is_down(origin)
        if is_down or (failure.is_timeout and self._failures >= failure.most_attempts):
            policy.note_outage(origin, failure, now - self._attempt_start)
        most_attempts = min(policy.most_attempts, failure.most_attempts)
        if is_down or self._failures >= most_attempts or failure.wait_at_least > left:
            if self._failures > 1:
                failure.error.message += f" (tried {self._failures} times in {elapsed:.1f} s)"
            if failure.wait_at_least > max(left, 0):
                failure.error.message += (
                    f"; it asks for a wait of {failure.wait_at_least:.0f} s, which is longer than "
                    "the option retry_deadline leaves"
                )
            raise failure.error from None
        if failure.is_rate_limit:
            policy.announce_wait(origin, failure.wait_at_least)
        ceiling = min(_FIRST_DELAY * 2 ** min(self._failures - 1, 20), _LONGEST_DELAY)
        delay = max(min(_jitter.uniform(ceiling / 2, ceiling), left), failure.wait_at_least)
        steps = math.ceil(delay / _CHECK_SECONDS) if self._request.part_of else 1
        for _ in range(steps):
            (self._request.cancelled or threading.Event()).wait(delay / steps)
            self._request.check_wanted()
        self._attempt_start = time.monotonic()
