"""Patterns over relative paths: TensorFlow's dialect for a name, and ``**`` for any depth."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from copy import copy
from typing import TYPE_CHECKING, NamedTuple

from tensorvfs.filesystem_api.errors import InvalidArgumentError
from tensorvfs.filesystem_api.globbing import NamePattern

if TYPE_CHECKING:
    from pathspec import Pattern

_END = "\0"
"""A last name for patterns and paths alike. Without it a line would also match all below its match,
and ``!logs`` would bring back ``logs/a.tmp``, which in git it does not."""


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
    """What ``--exclude`` and ``--include`` leave out. Each is a list of ``.gitignore`` lines.

    The last line that matches decides, and ``!`` reverses one. An excluded folder takes its content
    with it. If there is anything to include, only the files that match it are left.
    """

    def __init__(self, patterns: Iterable[str] = (), include: Sequence[str] = ()) -> None:
        if not all(include):  # An unset variable must not pass for no filter.
            raise InvalidArgumentError("a pattern to include is empty")
        self._exclude, self._include = _compile(patterns), _compile(include)
        self._top, self._judges_files = "", True
        self._other_names: dict[tuple[str, str], list[str]] = {}
        self._excluded_folders: dict[str, bool] = {}

    def within(self, top: str) -> Exclusions:
        """Return the rules for paths below a folder, which a line may name or leave unsaid."""
        view = copy(self)
        view._top, view._excluded_folders = top, {}
        return view

    def for_folders(self) -> Exclusions:
        """Return rules that leave a file out only with its folder."""
        view = copy(self)
        view._judges_files = False
        return view

    def add_name(self, file: str, other: str) -> None:
        """Let a line match a file by another path too."""
        self._other_names.setdefault((self._top, file), []).append(other)

    def mentions(self, file: str) -> bool:
        """Tell whether any line matches this very path."""
        return self._last_match([*self._exclude, *self._include], file, False) is not None

    def __bool__(self) -> bool:
        return bool(self._exclude or self._include)

    def cover(self, path: str, is_directory: bool) -> bool:
        """Tell whether a path is left out. Any folder may hold something to include."""
        if self._exclude:
            folder = path.rpartition("/")[0]
            if folder and folder not in self._excluded_folders:
                self._excluded_folders[folder] = self.cover(folder, is_directory=True)
            if self._excluded_folders.get(folder):
                return True
        if not (is_directory or self._judges_files):
            return False
        is_excluded = bool(self._exclude and self._last_match(self._exclude, path, is_directory))
        return is_excluded or not (is_directory or self.includes(path, is_directory))

    def includes(self, path: str, is_directory: bool) -> bool:
        """Tell whether a path, or the nearest folder above it that has a line, is asked for."""
        while path and self._include:
            if (is_included := self._last_match(self._include, path, is_directory)) is not None:
                return is_included
            path, is_directory = path.rpartition("/")[0], True
        return self.within("").includes(self._top, True) if self._top else not self._include

    def _last_match(self, lines: list[_Line], path: str, is_directory: bool) -> bool | None:
        names = [path, *self._other_names.get((self._top, path), ())]
        tops = ["", f"{self._top}/"] if self._top else [""]
        spellings = [f"{top}{name}/{_END}" for name in names for top in tops]
        for pattern, only_folders in reversed(lines):
            if (is_directory or not only_folders) and any(map(pattern.match_file, spellings)):
                return pattern.include
        return None


class _Line(NamedTuple):
    pattern: Pattern
    only_folders: bool


def _compile(texts: Iterable[str]) -> list[_Line]:
    lines = []
    for text in texts:
        from pathspec import GitIgnoreSpec

        sign, body = ("!", text[1:]) if text.startswith("!") else ("", text)
        if not (names := body.rstrip("/")):
            continue
        names = f"/{names.removeprefix('./').lstrip('/')}" if "/" in names else f"**/{names}"
        names = re.sub(r"(?<=/)\*\*+(?=[^/*])", "**/*", names)  # As PathPattern reads **.txt.
        names = re.sub(r"(?<!\\)\[(?![^/]*\])", r"\\[", names)  # And a [ that nothing closes.
        if names.endswith("/**"):
            names += "/*"
        try:
            (pattern,) = GitIgnoreSpec.from_lines([f"{sign}{names}/{_END}"]).patterns
        except (ValueError, re.error) as error:
            raise InvalidArgumentError(f"{text!r} is not a valid pattern") from error
        lines.append(_Line(pattern, body.endswith("/")))
    return lines
