"""The limit on a whole process's traffic, which is the option ``bwlimit``.

The host holds every remote plugin to it, by the bytes that files read and write. A plugin that
declares ``limits_bandwidth`` calls ``pace`` itself, nearer to the network.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Literal

from tensorvfs.base.forks import ForkSafeLock
from tensorvfs.base.threads import cancellations, check_interruptions

_CHECK_SECONDS = 0.1

limit = 0
"""Bytes per second in each direction, or 0 for no limit. The loader sets it."""

_lock = ForkSafeLock()
_booked_until = {"down": 0.0, "up": 0.0}


def pace(
    direction: Literal["down", "up"],
    count: int,
    *,
    is_ahead: bool = False,
    check: Callable[[], None] = lambda: None,
) -> None:
    """Book the time that so many bytes take, after all earlier bookings, and wait for its end.

    With ``is_ahead``, wait only for its start: the caller then moves the bytes at the limit's
    speed. ``check`` is called meanwhile, and may raise to give up.
    """
    if not ((rate := limit) and count):
        return
    seconds, now = count / rate, time.monotonic()
    with _lock:
        # Bytes that have moved already took some time, which they need not wait again.
        start = max(_booked_until[direction], now if is_ahead else now - _CHECK_SECONDS)
        _booked_until[direction] = start + seconds
    try:
        while (left := start + (0 if is_ahead else seconds) - time.monotonic()) > 0:
            time.sleep(min(left, _CHECK_SECONDS))
            check_interruptions(cancellations())
            check()
    except BaseException:
        with _lock:
            _booked_until[direction] -= seconds
        raise
