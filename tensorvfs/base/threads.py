"""The one pool of threads.

It grows whenever no thread is idle, so a job may wait for other jobs without a deadlock; callers
bound how much they start. Unlike ``ThreadPoolExecutor`` it works in a forked child and after the
main thread has ended, and a stalled request does not hold up the exit. It takes no lock, since a
finalizer may call it from anywhere.
"""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar, copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from tensorvfs.base.collector import is_paused_here, pauses
from tensorvfs.base.forks import Origin, after_fork

Item = TypeVar("Item")
Result = TypeVar("Result")

_IDLE_SECONDS = 2.0
_SIGNAL_SECONDS = 0.25
"""A signal that comes just before a wait, or to another thread, is handled only after the wait."""
_idle_inboxes: deque[SimpleQueue[Job[Any]]] = deque()
after_fork(_idle_inboxes.clear)


class Job(Generic[Result]):
    """A call that starts at once on another thread, or here if no thread can be had.

    With ``holds_exit``, the program does not end before it does.
    """

    _result: Result

    def __init__(self, call: Callable[[], Result], *, holds_exit: bool = False) -> None:
        self._call: Callable[[], Result] | None = call
        self._context = copy_context()
        self._origin = Origin()
        self._thread: int | None = None
        self._unfinished = threading.Lock()
        self._unfinished.acquire()
        self.failure: BaseException | None = None
        """What the call raised, once it has ended."""
        self._holds_pause = is_paused_here.get()
        if self._holds_pause:
            pauses.hold(self)
        if not (
            _start_thread(self._run_alone, is_daemon=False) if holds_exit else _hand_over(self)
        ):
            self._run_alone()

    @property
    def is_running(self) -> bool:
        """False too if its thread is gone: left in the parent by a fork, or frozen at exit."""
        return self._call is not None and self._origin.is_here() and not sys.is_finalizing()

    @property
    def was_stopped(self) -> bool:
        """Whether a ``Cancellation`` ended the call."""
        return isinstance(self.failure, _Stopping)

    def wait(self, seconds: float | None = None) -> None:
        """Return once the call no longer runs in this process, or the time is up."""
        # The garbage collector may call this on the job's own thread.
        if not self.is_running or self._thread == threading.get_ident():
            return
        while not self._unfinished.acquire(timeout=_SIGNAL_SECONDS if seconds is None else seconds):
            if seconds is not None or not self.is_running:
                return
        self._unfinished.release()

    def result(self) -> Result:
        """Wait for the result. If the call's thread is gone, the call is made again here."""
        self.wait()
        if self._call is not None:
            self._context = copy_context()
            self._run()
        if self.failure:
            raise self.failure
        return self._result

    def take(self) -> Result:
        """As ``result``, for a job that is then dropped."""
        try:
            return self.result()
        finally:
            self.failure = None  # Its traceback leads back here, and would keep the call's memory.

    def _run(self) -> None:
        assert self._call is not None
        self._thread = threading.get_ident()
        try:
            self._result = self._context.run(self._call)
        except BaseException as error:
            self.failure = error
        self._call = None  # It may hold a caller's array.

    def _run_alone(self) -> None:
        self._run()
        self._finish()

    def _finish(self) -> None:
        if self._holds_pause:
            pauses.release(self)
        self._unfinished.release()


def off_main_thread(call: Callable[[], Result]) -> Result:
    """Make a call that would hold up Ctrl-C, or be harmed by it. Ctrl-C ends only the wait."""
    return Job(call).take() if _is_main_thread() else call()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _hand_over(job: Job[Any]) -> bool:
    if sys.is_finalizing():
        return False
    try:
        inbox = _idle_inboxes.pop()
    except IndexError:
        inbox = SimpleQueue()
        if not _start_thread(lambda: _serve(inbox), is_daemon=True):
            return False
    inbox.put(job)
    return True


def _start_thread(target: Callable[[], None], *, is_daemon: bool) -> bool:
    if sys.is_finalizing():
        return False
    try:
        threading.Thread(target=target, name="tensorvfs", daemon=is_daemon).start()
    except RuntimeError:  # No more threads, or the interpreter is exiting.
        return False
    return True


def _serve(inbox: SimpleQueue[Job[Any]]) -> None:
    while True:
        try:
            job = inbox.get(timeout=_IDLE_SECONDS)
        except Empty:
            try:
                _idle_inboxes.remove(inbox)
            except (ValueError, IndexError):  # Just taken, or the deque changed under the search.
                continue
            return
        job._run()
        _idle_inboxes.append(inbox)  # Before the waiter wakes, so that its next job finds us.
        job._finish()
        del job


class _Stopping(BaseException):
    """Unwinds a job, through its own clean-up, when the work as a whole has ended."""


class Cancellation:
    """Tells long jobs that the work which they are part of has failed or was interrupted."""

    cause: BaseException | None = None

    def cancel(self, cause: BaseException) -> None:
        if self.cause is None or isinstance(cause, KeyboardInterrupt):
            self.cause = cause

    def interrupt(self) -> None:
        """Cancel as Ctrl-C does."""
        self.cancel(_Stopping())

    @property
    def is_interrupted(self) -> bool:
        """Whether even a wait should end. After a mere failure, what is under way may finish."""
        return self.cause is not None and not isinstance(self.cause, Exception)

    def check(self) -> None:
        """Raise if the job should stop."""
        if self.cause:
            raise _Stopping

    def cover(self, call: Callable[[], Result]) -> Result:
        """Make a call in which, as in the jobs that it starts, this is among ``cancellations``."""
        token = _cancellations.set((*_cancellations.get(), self))
        try:
            return call()
        finally:
            _cancellations.reset(token)


_cancellations: ContextVar[tuple[Cancellation, ...]] = ContextVar("cancellations", default=())


def cancellations() -> tuple[Cancellation, ...]:
    """Return those that cover the caller. Ctrl-C reaches other threads' waits only through them."""
    return _cancellations.get()


def check_interruptions(covering: Iterable[Cancellation]) -> None:
    if any(each.is_interrupted for each in covering):
        raise _Stopping


def run_all(
    work: Callable[[Item], object],
    items: Iterable[Item],
    threads: int,
    cancellation: Cancellation | None = None,
) -> None:
    """Work through the items on up to ``threads`` threads, as a rule with this one among them.

    The first failure keeps the rest from starting, and is raised once no item is in work. Ctrl-C
    waits for that only with a ``cancellation``, which the work then has to check.
    """
    pending = deque(items)
    stop = cancellation or Cancellation()

    def drain() -> None:
        try:
            while not stop.cause:
                try:
                    item = pending.popleft()
                except IndexError:
                    return
                work(item)
        except BaseException as error:
            stop.cancel(error)

    run = partial(cancellation.cover, drain) if cancellation else drain
    helpers: list[Job[None]] = []
    threads = min(threads, len(pending))
    # Ctrl-C inside the work could leave a lock held, and the helpers would then never end.
    only_waits = cancellation is not None and threads > 1 and _is_main_thread()
    try:
        for _ in range(threads if only_waits else threads - 1):
            if pending:
                helpers.append(Job(run))
        if not only_waits:
            run()
        if stop.cause is None or isinstance(stop.cause, Exception):
            for helper in helpers:
                helper.wait()
    except BaseException as error:
        stop.cancel(error)
    if stop.cause:
        for helper in helpers if cancellation else ():
            helper.wait()
        try:
            raise stop.cause
        finally:
            if not cancellation:  # Its traceback leads back here, and would keep the work's memory.
                stop.cause = _Stopping()


def map_all(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> list[Result]:
    """As ``run_all``, giving each item's result in order."""
    numbered = list(enumerate(items))
    results: dict[int, Result] = {}
    run_all(lambda pair: results.setdefault(pair[0], work(pair[1])), numbered, threads)
    return [results[number] for number, _ in numbered]
