"""Holds Python's signal handlers back while TensorFlow is inside a plugin.

Their exceptions, such as ``KeyboardInterrupt``, cannot pass through TensorFlow, and would leave a
write half done. With TensorFlow's own filesystems, too, a handler runs once the call is over.
"""

from __future__ import annotations

import sys
import threading
from importlib import import_module
from typing import Any

# The public module wraps each call in enum look-ups that cost more than a small append does.
_signal = import_module("_signal")
_SIGNALS = [
    getattr(_signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2")
    if hasattr(_signal, name)
]


class HeldSignals:
    """Runs the handlers of the signals that came during the block when it ends."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._arrived: list[int] = []
        self._is_holding = False

    def __enter__(self) -> None:
        if threading.get_ident() == threading.main_thread().ident:
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    _signal.signal(number, self._on_signal)
            self._is_holding = True

    def __exit__(self, *exception: object) -> None:
        self._is_holding = False
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)
        for number in self._arrived:
            self._handlers[number](number, sys._getframe())

    def _on_signal(self, number: int, frame: object) -> None:
        if self._is_holding:
            self._arrived.append(number)
        else:
            self._handlers[number](number, frame)
