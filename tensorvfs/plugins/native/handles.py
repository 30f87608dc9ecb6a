"""The life of what a plugin allocates. C code crashes on what Python code would only refuse."""

from __future__ import annotations

import ctypes
import time
from typing import Any

from tensorvfs.base.forks import ForkSafeLock, Origin
from tensorvfs.filesystem_api.errors import FailedPreconditionError, UnimplementedError
from tensorvfs.plugins.native.tables import Outcome, Table

_PATIENCE_SECONDS = 5


class Handle:
    """A ``TF_Filesystem``, a file or a region, with its table.

    Its ``cleanup`` runs once, in the process that made it, after the last call into it has
    returned, and after the cleanup of all that was opened through it.
    """

    def __init__(self, table: Table, parent: Handle | None = None) -> None:
        self.table = table
        self.origin = Origin()
        self._struct = ctypes.c_void_p()
        self.address = ctypes.addressof(self._struct)
        self._parent = parent
        self._lock: ForkSafeLock = parent._lock if parent else ForkSafeLock()
        self._files: set[Handle] = set()
        self._users = 1  # Its owner, each call in flight, and each handle opened through it.
        self._calls = 0
        self._is_released = False

    def call(self, operation: str, *arguments: Any) -> Any:
        """Return an operation's result, or raise its status."""
        result, error = self.attempt(operation, *arguments)
        if error:
            raise error
        return result

    def attempt(self, operation: str, *arguments: Any) -> Outcome:
        if operation not in self.table:
            raise UnimplementedError(f"the plugin does not offer {operation}")
        root = self._parent or self
        with self._lock:
            self._add_user()
            root._calls += 1
        try:
            return self.table[operation](self.address, *arguments)
        finally:
            self._drop_user()
            with self._lock:
                root._calls -= 1

    def open(self, operation: str, name: bytes, table: Table, *, is_file: bool = True) -> Handle:
        """Call a ``new_...`` operation. Releasing the filesystem releases its files too."""
        child = Handle(table, self)
        with self._lock:
            self._add_user()
        try:
            self.call(operation, name, child.address)
        except BaseException:
            self._drop_user()
            raise
        if is_file:
            with self._lock:
                self._files.add(child)
        return child

    def release(self) -> None:
        """Refuse further calls, and clean up as soon as that is safe."""
        if not self.origin.is_here():
            return
        with self._lock:
            if self._is_released:
                return
            self._is_released = True
            files = self._files.copy()
            if self._parent:
                self._parent._files.discard(self)
        for file in files:
            file.release()
        # At exit no thread would be left to clean up later, and some plugins abort without it.
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._calls and time.monotonic() < deadline:
            time.sleep(0.005)
        self._drop_user()

    def _add_user(self) -> None:
        if self._is_released:
            raise FailedPreconditionError("the plugin has been cleaned up, or the file is closed")
        self._users += 1

    def _drop_user(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users:
                return
        self.table["cleanup"](self.address)
        if self._parent:
            self._parent._drop_user()
