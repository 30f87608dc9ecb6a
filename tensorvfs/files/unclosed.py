"""What becomes of a file that is never closed.

It ends as a ``with`` block would have ended it. As a rule it is closed, as a built-in file is. If
the program was failing, a file that appears only at its close is discarded, and the old one stays.
"""

from __future__ import annotations

import dis
import gc
import io
import sys
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from types import CodeType, FrameType, FunctionType
from typing import Any, Protocol

from tensorvfs.base.exits import (
    after_exit_handlers,
    fail_at_exit,
    finish_dropped,
    is_program_failing,
)
from tensorvfs.base.forks import ForkSafeLock, Origin
from tensorvfs.base.secrets import hide_secrets
from tensorvfs.filesystem_api.errors import TRANSLATED, CancelledError


class _Inner(Protocol):
    @property
    def has_failed(self) -> bool:
        """Whether a write has raised, so that the program knows of the loss."""

    @property
    def is_held_back(self) -> bool:
        """Whether the old content stays until the close."""


@dataclass
class _Watch:
    file: weakref.ref[Any]
    inner: _Inner
    """Held here, so that the garbage collector does not finalize it together with the file."""
    needs_close: bool
    opener: CodeType | None
    origin: Origin = field(default_factory=Origin)


_watches: dict[int, _Watch] = {}
_collected: list[tuple[Any, _Watch]] = []
_setting_trace = ForkSafeLock()
"""Python 3.11 refuses two calls of ``settrace`` at once, even on different threads."""


def watch(file: Any, inner: _Inner, *, needs_close: bool = False) -> None:
    """Finish a file at exit, or when its ``__del__`` calls ``dropped``, unless ``forget`` is first.

    The file is a context manager with a ``name`` and ``_leave_to_parent()``, for a forked child.
    With ``needs_close`` only the program's own close may publish it.
    """
    opener = _user_frame()
    _watches[id(file)] = _Watch(weakref.ref(file), inner, needs_close, opener and opener.f_code)


def forget(file: object) -> None:
    """Stop watching a file, since it is closed."""
    _watches.pop(id(file), None)


def hand_over(file: object, successor: object) -> None:
    """Watch the stream that a file was detached from, in its place."""
    if watched := _watches.pop(id(file), None):
        _watches[id(successor)] = replace(watched, file=weakref.ref(successor))


def dropped(file: Any) -> None:
    """Finish a file on behalf of its ``__del__``."""
    if not (watched := _watches.pop(id(file), None)):
        return
    if not watched.origin.is_here():  # A close could store a stale copy over the parent's file.
        file._leave_to_parent()
    elif watched.file() is None:  # The collector clears weak references before it finalizes.
        _collected.append((file, watched))
        if _finish_collected not in gc.callbacks:
            gc.callbacks.append(_finish_collected)
    elif watched.inner.is_held_back and (frame := _user_frame()) and frame.f_code is watched.opener:
        _after_instruction(frame, partial(_finish, file, watched))
    else:
        _finish(file, watched, is_failing=False)


def ends_well(file: Any, error: object) -> bool:
    """Tell whether a ``with`` block that ends with this exception, or None, publishes its file."""
    watched = _watches.get(id(file))
    if not (watched and watched.origin.is_here() and _is_no_failure(error)):
        return error is None
    if watched.needs_close:
        forget(file)
        warn_if_unexpected(file.name, error)
    return not (watched.needs_close or watched.inner.has_failed)


def warn_if_unexpected(name: object, error: object) -> None:
    """Tell of a write that is discarded by an exception which nobody will see as a failure."""
    if _is_no_failure(error):
        _warn(f"the block that writes {name} was left early, so what it wrote is discarded")


def _is_no_failure(error: object) -> bool:
    is_clean_exit = isinstance(error, SystemExit) and error.code in (None, 0)
    return is_clean_exit or isinstance(error, GeneratorExit)


def _finish(file: Any, watched: _Watch, is_failing: bool, *, may_be_wrapped: bool = False) -> None:
    if watched.inner.has_failed:
        finish_dropped(partial(_abandon, file))
    elif watched.needs_close or (is_failing and watched.inner.is_held_back):
        finish_dropped(partial(_abandon, file))
        _warn(f"{file.name} was never closed, so what was written to it is discarded")
    else:
        try:
            if may_be_wrapped:
                _close_wrappers(file, {id(file)})
            file.close()
        except BaseException as error:
            _abandon(file)
            report_loss(file.name, error)


def report_loss(name: object, error: BaseException) -> None:
    """Warn that a file which was left open could not be stored, and fail the program over it."""
    cause = getattr(error, "message", None) or repr(error)
    fail_at_exit(message := f"{name} was left open and not stored: {cause}")
    _warn(message)


def _abandon(file: Any) -> None:
    with suppress(*TRANSLATED):
        file.__exit__(CancelledError, CancelledError(), None)


def _warn(message: str) -> None:
    warnings.warn(hide_secrets(message), RuntimeWarning, stacklevel=1)


def _close_wrappers(file: object, seen: set[int]) -> None:
    """End what holds a file and may have more to write, such as a ``GzipFile`` or its owner."""
    holders = gc.get_referrers(file)
    for kinds in ((dict, list, tuple), (dict,)):  # A collection, and then an object's attributes.
        if containers := [each for each in holders if type(each) in kinds]:
            holders += gc.get_referrers(*containers)
    for holder in holders:
        kind = type(holder)
        is_stream = issubclass(kind, io.IOBase)
        is_wrapper = is_stream or isinstance(getattr(kind, "__del__", None), FunctionType)
        # A raw stream that holds a file is part of it, as in GzipFile's own buffer.
        if is_wrapper and not issubclass(kind, io.RawIOBase) and id(holder) not in seen:
            seen.add(id(holder))
            _close_wrappers(holder, seen)
            holder.close() if is_stream else _finalize(holder)


def _finalize(owner: object) -> None:
    """Run a ``__del__`` now, in such a way that Python does not run it again, and let it raise."""
    import ctypes

    failures: list[Any] = []
    hook, sys.unraisablehook = sys.unraisablehook, lambda each: failures.append(each.exc_value)
    try:
        ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(owner))
    finally:
        sys.unraisablehook = hook
    if failures:
        raise failures[0]


def _finish_collected(phase: str = "stop", details: object = None) -> None:
    """Wait for the collection's end, since a wrapper that is finalized later has more to write."""
    while phase == "stop" and _collected:
        finish_dropped(partial(_finish, *_collected.pop(), False, may_be_wrapped=True))


def _user_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("tensorvfs."):
        frame = frame.f_back
    return frame


def _after_instruction(frame: FrameType, finish: Callable[[bool], None]) -> None:
    """Call ``finish(is_failing)`` as soon as the frame has carried out its current instruction.

    ``pickle.dump(x, open(...))`` drops the file whether it returns or raises, and Python hides a
    pending exception from ``__del__``. Only a trace function gets to see which it was.
    """
    if sys.gettrace() not in (None, _trace_no_calls):  # A debugger has the one slot.
        return finish(False)
    earlier = sys.gettrace() and frame.f_trace

    def trace(frame: FrameType, event: str, argument: Any) -> None:
        with _setting_trace:
            sys.settrace(None)
        frame.f_trace, frame.f_trace_opcodes = None, False
        if earlier:  # The instruction has dropped several files.
            earlier(frame, event, argument)
        is_in_handler = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "PUSH_EXC_INFO"
        is_raising = event == "exception" and not issubclass(argument[0], StopIteration)
        finish(is_raising or is_in_handler or event == "return")

    frame.f_trace, frame.f_trace_opcodes = trace, True
    with _setting_trace:
        sys.settrace(_trace_no_calls)


def _trace_no_calls(frame: FrameType, event: str, argument: Any) -> None:
    return None


def _finish_all() -> None:
    is_failing = is_program_failing()
    _finish_collected()
    while _watches:
        watched = _watches.popitem()[1]
        if (file := watched.file()) is None:
            continue
        if watched.origin.is_here():
            _finish(file, watched, is_failing, may_be_wrapped=True)
        else:
            file._leave_to_parent()


after_exit_handlers(_finish_all, first=True)
