"""A view through which nothing can be changed."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from tensorvfs.filesystem_api import WRITING_OPERATIONS, Filesystem, FilesystemWrapper, Guarantees
from tensorvfs.filesystem_api.errors import PermissionDeniedError


class ReadOnlyLayer(FilesystemWrapper):
    """Every operation that would change something raises ``PermissionDeniedError``."""

    def __init__(self, inner: Filesystem, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(inner, options)
        self.guarantees = Guarantees(
            real_directories=inner.guarantees.real_directories,
            pinned_reads=inner.guarantees.pinned_reads,
        )

    def implements(self, operation: str) -> bool:
        return operation not in WRITING_OPERATIONS and super().implements(operation)

    def around(self, operation: str, *paths: str) -> AbstractContextManager[object]:
        if operation in WRITING_OPERATIONS:
            raise PermissionDeniedError("this is a read-only view")
        return super().around(operation, *paths)
