"""The end of the program: work that has to come last, and failures that no caller has seen."""

from __future__ import annotations

import atexit
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TextIO

from tensorvfs.base.forks import after_fork, when_dropped
from tensorvfs.base.secrets import hide_secrets
from tensorvfs.base.text import printable
from tensorvfs.base.threads import Job

_first_actions: list[Callable[[], None]] = []
_last_actions: list[Callable[[], None]] = []
_child_statuses: list[int] = []
_unseen_failures: dict[object, str] = {}
after_fork(_unseen_failures.clear)
after_fork(_child_statuses.clear)

is_command: ContextVar[bool] = ContextVar("is_command", default=False)
"""A command may give up early on a server that has never answered, since its address is probably
mistyped and the command can be run again. A program, which may swallow the error, must not."""

_PATIENCE_SECONDS = 5.0
_overdue: list[Job[object]] = []


def after_exit_handlers(action: Callable[[], None], *, first: bool = False) -> None:
    """Run something once every exit handler has run, as one of those may still write a file.

    Actions run in the order given. One that is ``first`` can still use what the others shut down,
    and also runs at the end of a multiprocessing child that has no exit handlers.
    """
    (_first_actions if first else _last_actions).append(action)


def is_program_failing() -> bool:
    """At the exit, tell whether an exception has ended the program."""
    has_raised = hasattr(sys, "last_value") and not hasattr(sys, "ps1")  # A prompt outlives errors.
    return any(_child_statuses) if _child_statuses else has_raised


def is_past_waiting() -> bool:
    """Tell whether Python has already waited for its threads, as it has in an exit handler."""
    main = threading.main_thread()
    return threading.current_thread() is main and not main.is_alive()


def is_pool_worker() -> bool:
    """Tell whether a pool runs this process. It may end it at any time, and ignores its status."""
    if not _is_multiprocessing_child():
        return False
    process = sys.modules["multiprocessing"].current_process()
    target = getattr(getattr(process, "_target", None), "__name__", None)
    return process.daemon or target == "_process_worker"  # That is ProcessPoolExecutor's.


def fail_at_exit(message: str) -> Callable[[], object]:
    """Make the program end with this message and a failing status, which is normally 120.

    This is for a failure that has no caller to be raised to, such as that of a background save.
    Return a function that withdraws it, to be called if the failure is raised after all.
    """
    key = object()
    _unseen_failures[key] = message
    _watch_end_of_child()
    return lambda: _unseen_failures.pop(key, None)


class _LastHandler:
    """``atexit`` drops its handlers after the last has run, while daemon threads still live."""

    _is_exiting = False

    def __call__(self) -> None:
        self._is_exiting = True

    def __del__(self) -> None:
        # One that another handler has registered is never called. multiprocessing also drops the
        # handlers unrun, as a child starts, but then there is a caller.
        if self._is_exiting or not sys._getframe().f_back:
            _run(_first_actions)
            _run(_last_actions)
            if _unseen_failures:
                _watch_last_flush()


def _run(actions: list[Callable[[], None]]) -> None:
    for action in list(actions):
        try:
            action()
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)


class _FailingStderr:
    """Standard error, whose last flush reports the unseen failures and then fails itself.

    Python documents that it then exits with 120. ``os._exit`` could set a status too, but would
    lose what the program's other files still hold in their buffers. That flush is also the last
    step of a multiprocessing child.
    """

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @property
    def closed(self) -> bool:
        return False  # Python does not flush a closed stream.

    def flush(self) -> None:
        messages = []
        is_last = sys.is_finalizing() or _end_child()
        while _unseen_failures and is_last:
            messages.append(_unseen_failures.pop(next(iter(_unseen_failures))))
        if self._stream and not getattr(self._stream, "closed", False):
            with suppress(*((OSError, ValueError) if messages else ())):
                for message in messages:
                    self._stream.write(f"tensorvfs: error: {printable(hide_secrets(message))}\n")
                self._stream.flush()
        if messages:
            raise OSError("the program could not store all that it wrote")


def _watch_last_flush() -> None:
    if not isinstance(sys.stderr, _FailingStderr):
        sys.stderr = _FailingStderr(sys.stderr)


def _watch_end_of_child() -> None:
    if _is_multiprocessing_child():
        _watch_last_flush()


def _end_child() -> bool:
    """Tell whether a multiprocessing child is at its end. The first time, do what comes last."""
    if not (_is_multiprocessing_child() and is_past_waiting()):
        return False
    if not _child_statuses:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        start = next((each for each in frames if each.f_code.co_name == "_bootstrap"), None)
        _child_statuses.append(start.f_locals.get("exitcode", 0) if start else 0)
        if sys.modules["multiprocessing"].get_start_method(allow_none=True) != "spawn":
            _run(_first_actions)
    return True


def _is_multiprocessing_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


atexit.register(_LastHandler())
with suppress(RuntimeError):  # It is exiting already. No public hook reaches a forked child.
    threading._register_atexit(_watch_end_of_child)  # type: ignore[attr-defined]


# A write that was dropped unfinished. The garbage collector runs on any thread. That one may hold a
# lock that the work needs, and must not sit out a store's outage. So the work gets a thread of its
# own, and is waited for only briefly.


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
