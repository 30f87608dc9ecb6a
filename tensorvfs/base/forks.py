"""Surviving ``fork``: what a child makes again, what stays its parent's, and what a fork waits for.

A child has none of its parent's other threads, so a lock that one of them held is never released.
Our own locks are made again. For other people's, which a first use takes, the fork waits: those of
imports, of cached properties, and of native libraries.
"""

from __future__ import annotations

# Before a fork, logging and the thread pool take locks that an import may need. Since they are
# imported here, they do so only after our wait.
import _imp
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import sys
import threading
import time
import traceback
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import dropwhile
from types import FrameType

from tensorvfs.base.collector import pauses

gate = threading.RLock()
"""Closed while a fork waits. Start behind it whatever a fork has to wait for."""

_PATIENCE_SECONDS = 30.0
"""An import may in turn be waiting for the thread that forks."""
_UNSAFE_CALLS = {
    "Popen.__init__",  # A child would keep its pipes open, and so the parent waiting.
    # These lock the resolver or OpenSSL, as when a cloud's library fetches a token.
    "getaddrinfo",
    "create_default_context",
    "create_urllib3_context",
    "SSLContext.__new__",
    "SSLContext.load_default_certs",
    "SSLSocket._create",
    "ssl_wrap_socket",
    "SSLSocket.do_handshake",
}
_conditions: list[Callable[[], bool]] = []
_forking = threading.local()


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


# Waiting for a safe moment


def delay_forks_while(is_unsafe: Callable[[], bool]) -> None:
    """Have each fork wait while another thread may hold a lock inside a library."""
    _conditions.append(is_unsafe)


def _our_calls() -> list[FrameType]:
    """Return the frames of other threads that run our code, or code that ours has called."""
    tops = sys._current_frames()
    del tops[threading.get_ident()]
    stacks = ([frame for frame, _ in traceback.walk_stack(top)] for top in tops.values())
    return [frame for stack in stacks for frame in dropwhile(_is_foreign, reversed(stack))]


def _is_foreign(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] != "tensorvfs"


def _must_end_first(frame: FrameType) -> bool:
    files = [each.f_code.co_filename for each in (frame, frame.f_back) if each]
    return "<frozen importlib._bootstrap>" in files or frame.f_code.co_qualname in _UNSAFE_CALLS


def _await_safe_moment() -> None:
    """Return with the gate and the interpreter's import lock, so that the moment lasts."""
    held = _forking.held = ExitStack()
    # h5py takes its lock before a fork too, and its holder may be waiting for us to read a file.
    held.enter_context(getattr(sys.modules.get("h5py._objects"), "phil", nullcontext()))
    held.enter_context(gate)
    # Python 3.11 crashes if a collection lets a thread run on while its stack is being read.
    pauses.hold(held)
    held.callback(pauses.release, held)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while _our_calls() and time.monotonic() < deadline:
        with ExitStack() as attempt:
            _imp.acquire_lock()
            attempt.callback(_imp.release_lock)
            if not any(map(_must_end_first, _our_calls())) and not any(c() for c in _conditions):
                held.push(attempt.pop_all())
                return
        time.sleep(0.005)


def _go_on() -> None:
    vars(_forking).pop("held", ExitStack()).close()


def _renew_property_locks() -> None:
    """Before Python 3.12, each ``cached_property`` holds a lock while it computes a value."""
    name = f"lock_in_{os.getpid()}"
    cached_property.lock = property(  # type: ignore[attr-defined]
        lambda each: vars(each).setdefault(name, threading.RLock()), lambda each, lock: None
    )


after_fork(pauses.forget_other_threads)  # It comes first, since `_go_on` takes their lock.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_await_safe_moment, after_in_parent=_go_on, after_in_child=_go_on)
    if sys.version_info < (3, 12):
        os.register_at_fork(after_in_child=_renew_property_locks)
after_fork(_renew_all)
