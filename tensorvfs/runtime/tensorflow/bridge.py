"""Joins ``Operations`` to the shim: builds the tables, turns errors into statuses, and exits."""

from __future__ import annotations

import atexit
import ctypes
import gc
import sys
import threading
import time
from contextlib import suppress
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from importlib import import_module
from inspect import signature
from pathlib import Path
from types import ModuleType
from typing import Any

from tensorvfs.base import filesystem_abi as abi
from tensorvfs.base.forks import after_fork
from tensorvfs.filesystem_api.errors import (
    TRANSLATED,
    InternalError,
    OpError,
    ResourceExhaustedError,
    UnimplementedError,
    translate,
)
from tensorvfs.runtime.tensorflow.guards import (
    guard_against_local_folders,
    warn_of_local_folder,
)
from tensorvfs.runtime.tensorflow.operations import Operations

_STATUS_LIBRARIES = ("libtensorflow_framework.*", "python/_pywrap_tensorflow_internal.pyd")
_Outcome = ctypes.c_uint64 * 2
"""The shim's struct: the result, and whether the work is done."""
# The public module wraps each call in enum look-ups that cost more than a small append does.
_signal = import_module("_signal")
_SIGNALS = [
    getattr(_signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2")
    if hasattr(_signal, name)
]


class Bridge:
    """The process's one plugin. TensorFlow never unloads a plugin, so it lives for good."""

    def __init__(self, shim: ModuleType, tensorflow: ModuleType) -> None:
        self._shim = shim
        self._tf = tensorflow
        self._set_status = _find_set_status(Path(self._tf.sysconfig.get_lib()))
        self._operations = Operations(self._hand_over)
        self._served: list[str] = []
        self._next_scheme = ""

        named = {name for table in abi.TABLES for name in table if hasattr(Operations, name)}
        names = ["init_plugin", *sorted(named)]  # The shim's TF_InitPlugin enters by slot 0.
        self._methods = [self._init_plugin, *(getattr(self._operations, n) for n in names[1:])]
        self._arities = [len(signature(method).parameters) for method in self._methods]
        self._status_positions = bytes(
            0 if name in abi.WITHOUT_STATUS else arity + 1
            for name, arity in zip(names, self._arities, strict=True)
        )
        slots, translate_name, self._malloc, self._free = self._shim.open_door(
            self._serve, self._status_positions, ctypes.cast(self._set_status, c_void_p).value
        )
        self._allocate = ctypes.PYFUNCTYPE(c_void_p, c_size_t)(self._malloc)
        self._addresses: dict[str | None, int] = {
            **dict(zip(names, (c_void_p * len(names)).from_address(slots), strict=True)),
            "translate_name": translate_name,
        }
        atexit.register(self._stop)
        after_fork(self._shim.forget_callers)
        guard_against_local_folders(self._served)

    def served(self) -> tuple[str, ...]:
        return tuple(sorted(self._served))

    def taken(self) -> list[str]:
        """Give every scheme that TensorFlow has now."""
        return list(self._tf.io.gfile.get_registered_schemes())

    def register(self, scheme: str) -> None:
        """Add one scheme. TensorFlow calls ``TF_InitPlugin`` anew each time it is asked."""
        self._next_scheme = scheme
        self._tf.experimental.register_filesystem_plugin(self._shim.__file__)
        self._served.append(scheme)
        warn_of_local_folder(scheme)

    def _init_plugin(self, info: int) -> None:
        ops = abi.PluginOps(self._hand_over(self._next_scheme.encode() + b"\0"))
        for table, names in zip(ops.tables, abi.TABLES, strict=True):
            slots = bytes((c_void_p * len(names))(*map(self._addresses.get, names)))
            table.size, table.slots = len(slots), self._hand_over(slots)
        filled = abi.PluginInfo(1, self._hand_over(bytes(ops)), self._malloc, self._free)
        ctypes.memmove(info, bytes(filled), ctypes.sizeof(filled))

    def _hand_over(self, content: bytes) -> int:
        """Copy bytes to memory that TensorFlow will free."""
        address: int | None = self._allocate(len(content) or 1)
        if not address:
            raise MemoryError
        ctypes.memmove(address, content, len(content))
        return address

    def _serve(self, outcome: int, slot: int, *words: int) -> None:
        with _HeldSignals():
            _Outcome.from_address(outcome)[:] = [self._carry_out(slot, words), True]

    def _carry_out(self, slot: int, words: tuple[int, ...]) -> int:
        try:
            answer = self._methods[slot](*words[: self._arities[slot]])
            if not isinstance(answer, tuple):
                return answer or 0
            result, failure = answer
        except BaseException as error:
            result, failure = 0, _as_op_error(error)
        if position := self._status_positions[slot]:
            message = str(failure).encode(errors="backslashreplace")
            self._set_status(words[position - 1], failure.error_code, message)
        return int(result)

    def _stop(self) -> None:
        """Finish all I/O while Python still runs. TensorFlow's threads outlive it."""
        try:
            if self._operations.has_open_writers():
                self._empty_tensorflow_buffers()
        finally:
            while self._shim.close_door():
                time.sleep(0.005)
            self._operations.close_files()

    def _empty_tensorflow_buffers(self) -> None:
        """Do now what these writers do when they are collected, which would be too late."""
        finishers = {self._tf.summary.SummaryWriter: "flush", self._tf.io.TFRecordWriter: "close"}
        for candidate in gc.get_objects():
            for kind, method in finishers.items():
                if kind in type(candidate).__mro__:  # isinstance would wake lazy proxies.
                    with suppress(self._tf.errors.OpError, RuntimeError):  # Closed already.
                        getattr(candidate, method)()


class _HeldSignals:
    """Holds Python's signal handlers back while TensorFlow is inside a plugin, and then runs them.

    Their exceptions, such as ``KeyboardInterrupt``, cannot pass through TensorFlow, and would leave
    a write half done. With TensorFlow's own filesystems, too, a handler runs after the call.
    """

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


def _find_set_status(folder: Path) -> Any:
    for pattern in _STATUS_LIBRARIES:
        for library in folder.glob(pattern):
            prototype = ctypes.PYFUNCTYPE(None, c_void_p, c_int, c_char_p)
            return prototype(("TF_SetStatus", ctypes.CDLL(str(library))))
    raise UnimplementedError(f"TensorFlow's framework library is not in {folder}")


def _as_op_error(error: BaseException) -> OpError:
    if isinstance(error, TRANSLATED):
        return translate(error)
    if isinstance(error, MemoryError):
        return ResourceExhaustedError("out of memory")
    return InternalError(f"the plugin raised {type(error).__name__}: {error}")
