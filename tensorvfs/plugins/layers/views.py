"""Views of a filesystem: of one directory, or without the right to change it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from tensorvfs.filesystem_api import (
    WRITING_OPERATIONS,
    Filesystem,
    FilesystemWrapper,
    Guarantees,
    paths,
)
from tensorvfs.filesystem_api.errors import PermissionDeniedError

_PARENT = re.compile(r"(?:^|[/\\])\.\.(?:$|[/\\])")  # Windows splits at a backslash too.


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


class RootedLayer(FilesystemWrapper):
    """Paths start at ``root``, and ``..`` cannot leave it. Links that lie in it are followed."""

    def __init__(
        self, inner: Filesystem, options: Mapping[str, Any] | None = None, *, root: str
    ) -> None:
        super().__init__(inner, options)
        self._root = root.rstrip("/") or root

    def translate_name(self, uri: str) -> str:
        return _confined(paths.split_uri(uri)[1])

    def format_uri(self, scheme: str, path: str) -> str:
        return f"{scheme}://{path}"

    def inner_path(self, path: str) -> str:
        relative = _confined(path)
        return paths.join(self._root, relative) if relative else self._root

    def outer_path(self, path: str) -> str:
        return path.removeprefix(self._root).lstrip("/")

    def canonical_path(self, path: str) -> str:
        root = self.inner.canonical_path(self._root)
        canonical = self.inner.canonical_path(self.inner_path(path))
        if not paths.is_within(canonical, root):  # A link leads out, where we have no names.
            return _confined(path)
        return canonical.removeprefix(root).lstrip("/")

    def is_root(self, path: str) -> bool:
        return not self.canonical_path(path) or super().is_root(path)


def _confined(path: str) -> str:
    cleaned = paths.clean(path.lstrip("/"))
    if _PARENT.search(cleaned):
        raise PermissionDeniedError("'..' cannot leave this view")
    return cleaned
