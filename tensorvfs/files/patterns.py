"""Patterns over relative paths: TensorFlow's dialect for a name, and ``**`` for any depth."""

from __future__ import annotations

from collections.abc import Iterable

from tensorvfs.filesystem_api.globbing import NamePattern


class PathPattern:
    """``**/`` is any number of folders, none too. ``a/**`` is all that lies below ``a``."""

    def __init__(self, pattern: str) -> None:
        self._levels: list[NamePattern | None] = []
        for name in pattern.split("/"):
            if name.startswith("**"):
                self._levels.append(None)
            if name != "**":  # As in gsutil, **.txt is short for **/*.txt.
                self._levels.append(NamePattern(name))
        if self._levels[-1] is None:
            self._levels.append(NamePattern("*"))

    def matches(self, path: str) -> bool:
        names = path.split("/")
        reached = {0}  # How many names the levels so far can have consumed.
        for level in self._levels:
            if level is None:
                reached = set(range(min(reached), len(names) + 1))
            else:
                reached = {n + 1 for n in reached if n < len(names) and level.matches(names[n])}
            if not reached:
                return False
        return len(names) in reached


class Exclusions:
    """Patterns as in ``.gitignore``.

    One without a ``/`` matches a name at any depth, one with a ``/`` a path from the top, and one
    that ends in ``/`` only folders. An excluded folder takes its content with it.
    """

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self._patterns = []
        for text in patterns:
            body = text.rstrip("/")
            anchored = body.removeprefix("./").lstrip("/") if "/" in body else f"**/{body}"
            self._patterns.append((PathPattern(anchored), text.endswith("/")))

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def cover(self, path: str, is_directory: bool) -> bool:
        """Tell whether a path, or a folder above it, is excluded."""
        while path and self._patterns:
            for pattern, only_folders in self._patterns:
                if (is_directory or not only_folders) and pattern.matches(path):
                    return True
            path, is_directory = path.rpartition("/")[0], True
        return False
