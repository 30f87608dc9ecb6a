"""Ending a write that was dropped unfinished.

The garbage collector runs on any thread. That one may hold a lock that the work needs, and must
not sit out a store's outage. So the work gets a thread of its own, and is waited for only briefly.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

from tensorvfs.base.exits import after_exit_handlers
from tensorvfs.base.forks import when_dropped
from tensorvfs.base.threads import Job

_PATIENCE_SECONDS = 5.0
_overdue: list[Job[object]] = []


def finish_dropped(finish: Callable[[], object]) -> None:
    """Abort or close for a finalizer. If that takes long it goes on alone, and the exit waits."""
    job = Job(finish)
    job.wait(_PATIENCE_SECONDS)
    if job.is_running:
        _overdue.append(job)
    elif job.failure:
        raise job.failure


def abort_when_dropped(owner: object, abort: Callable[[], object]) -> weakref.finalize[[], object]:
    """As ``when_dropped``. While the owner lives, a call is an ordinary one, and waits."""
    living = weakref.ref(owner)
    return when_dropped(owner, lambda: finish_dropped(abort) if living() is None else abort())


def finish_aborts() -> None:
    while _overdue:
        _overdue.pop().wait()


after_exit_handlers(finish_aborts)
