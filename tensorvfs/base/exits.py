"""The end of the program: work that has to come last, and failures that no caller has seen."""

from __future__ import annotations

import atexit
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TextIO

from tensorvfs.base.forks import after_fork
from tensorvfs.base.secrets import hide_secrets
from tensorvfs.base.text import printable

_last_actions: list[Callable[[], None]] = []
_unseen_failures: dict[object, str] = {}
after_fork(_unseen_failures.clear)


def after_exit_handlers(action: Callable[[], None], *, first: bool = False) -> None:
    """Run something once every exit handler has run, as one of those may still write a file.

    Actions run in the order given. One that is ``first`` can still use what the others shut down.
    """
    _last_actions.insert(0 if first else len(_last_actions), action)


def fail_at_exit(message: str) -> Callable[[], object]:
    """Make the program end with this message and a failing status, which is normally 120.

    This is for a failure that has no caller to be raised to, such as that of a background save.
    Return a function that withdraws it, to be called if the failure is raised after all.
    """
    key = object()
    _unseen_failures[key] = message
    if _is_multiprocessing_child():  # It may run no exit handlers.
        _fail_last_flush()
    return lambda: _unseen_failures.pop(key, None)


class _LastHandler:
    """``atexit`` drops its handlers after the last has run, while daemon threads still live."""

    _is_exiting = False

    def __call__(self) -> None:
        self._is_exiting = True

    def __del__(self) -> None:
        if not self._is_exiting:  # multiprocessing also drops the handlers, in a child, unrun.
            return
        for action in list(_last_actions):
            try:
                action()
            except Exception as error:
                sys.excepthook(type(error), error, error.__traceback__)
        if _unseen_failures:
            _fail_last_flush()


class _FailingStderr:
    """Standard error, whose last flush reports the unseen failures and then fails itself.

    Python documents that it then exits with 120. ``os._exit`` could set a status too, but would
    lose what the program's other files still hold in their buffers.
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
        while _unseen_failures and _is_last_flush():
            messages.append(_unseen_failures.pop(next(iter(_unseen_failures))))
        if self._stream:
            with suppress(*((OSError, ValueError) if messages else ())):
                for message in messages:
                    self._stream.write(f"tensorvfs: error: {printable(hide_secrets(message))}\n")
                self._stream.flush()
        if messages:
            raise OSError("the program could not store all that it wrote")


def _fail_last_flush() -> None:
    if not isinstance(sys.stderr, _FailingStderr):
        sys.stderr = _FailingStderr(sys.stderr)


def _is_last_flush() -> bool:
    if sys.is_finalizing():
        return True
    main = threading.main_thread()
    has_ended = threading.current_thread() is main and not main.is_alive()
    return has_ended and _is_multiprocessing_child()


def _is_multiprocessing_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


atexit.register(_LastHandler())
