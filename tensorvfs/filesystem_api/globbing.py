"""TensorFlow's glob dialect, and the one search for its matches.

``*`` and ``?`` stop at ``/`` and match dotfiles. ``[a-z]`` is a class, ``[^a]`` or ``[!a]`` its
opposite. A backslash makes the next character ordinary, and so is a ``[`` that nothing closes.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, takewhile
from typing import TYPE_CHECKING, TypeAlias

from tensorvfs.base.threads import map_all
from tensorvfs.filesystem_api import paths
from tensorvfs.filesystem_api.declarations import FileStatistics
from tensorvfs.filesystem_api.errors import (
    TRANSLATED,
    FailedPreconditionError,
    NotFoundError,
    OpError,
    translate,
)

if TYPE_CHECKING:
    from tensorvfs.filesystem_api.filesystem import Filesystem

Match: TypeAlias = tuple[str, FileStatistics | None]

_TOKEN = re.compile(r"\*+|\[[!^]?+\]?+(?:\\.|[^\]\\])*+\]|\\?.", re.DOTALL)
_CLASS_MEMBER = re.compile(r"\\?(.)(?:-\\?(.))?", re.DOTALL)


def escape(text: str) -> str:
    """Return the pattern that matches just this text."""
    return re.sub(r"[*?[\\]", r"\\\g<0>", text)


def has_wildcard(pattern: str) -> bool:
    """Tell whether a pattern can match more than one name."""
    return not all(NamePattern(name).is_literal for name in pattern.split("/"))


def _is_ordinary(token: str) -> bool:
    return token == "[" or token[0] not in "*?["


def _expression(token: str) -> str:
    if _is_ordinary(token):
        return re.escape(token[-1])
    if token == "?":
        return "."
    negated = token[1] in "!^"
    members = "".join(
        f"{re.escape(low)}-{re.escape(high or low)}"
        for low, high in _CLASS_MEMBER.findall(token[1 + negated : -1])
        if low <= (high or low)
    )
    if not members:
        return "." if negated else "(?!)"
    return f"[{'^' * negated}{members}]"


class NamePattern:
    """A pattern for one name, with no ``/`` in it."""

    def __init__(self, pattern: str) -> None:
        tokens = _TOKEN.findall(pattern)
        self.is_literal = all(map(_is_ordinary, tokens))
        self.prefix = "".join(token[-1] for token in takewhile(_is_ordinary, tokens))
        """What every match starts with."""
        runs = [""]
        for token in tokens:
            if token[0] == "*":
                runs.append("")
            else:
                runs[-1] += _expression(token)
        # Atomic groups take the first fit between two stars, so matching never goes exponential.
        middle = "".join(f"(?>.*?{run})" for run in runs[1:-1])
        tail = f".*{runs[-1]}" if len(runs) > 1 else ""
        self._expression = re.compile(runs[0] + middle + tail, re.DOTALL)

    def matches(self, name: str) -> bool:
        """Tell whether the whole name fits."""
        return self._expression.fullmatch(name) is not None


def matching_paths(filesystem: Filesystem, pattern: str) -> list[str]:
    """Return the sorted paths that match a pattern."""
    start, levels = "", pattern.rstrip("/").split("/")
    if pattern.startswith("/"):
        start, levels = "/", levels[1:]
    return sorted({path for path, _ in search(filesystem, start, levels)})


def _raise(directory: str, error: OpError) -> None:
    raise error


def search(
    filesystem: Filesystem,
    start: str,
    levels: Sequence[str],
    *,
    describes: bool = False,
    on_error: Callable[[str, OpError], None] = _raise,
) -> list[Match]:
    """Match each level's pattern below the last one's matches, listing directories in parallel.

    Only with ``describes`` is each match sure to come with its statistics. ``on_error`` hears of
    the directories that exist but cannot be listed.
    """

    def look(level: NamePattern, is_last: bool, directory: str) -> list[Match]:
        listing: Iterable[Match]
        try:
            if level.is_literal and not describes:
                path = paths.join(directory, level.prefix)
                return [(path, None)] if filesystem.path_exists(path) else []
            if describes or filesystem.implements("scan"):
                listing = filesystem.scan(directory, prefix=level.prefix)
            else:  # The default scan would stat every name.
                listing = ((name, None) for name in filesystem.get_children(directory))
            return [
                (paths.join(directory, name), statistics)
                for name, statistics in listing
                if level.matches(name) and (is_last or not statistics or statistics.is_directory)
            ]
        except TRANSLATED as error:
            if not isinstance(failure := translate(error), NotFoundError | FailedPreconditionError):
                on_error(directory, failure)
            return []

    found: list[Match] = [(start, None)]
    for depth, level in enumerate(map(NamePattern, levels), 1):
        directories, is_last = [path for path, _ in found], depth == len(levels)
        if level.is_literal and not is_last:
            found = [(paths.join(each, level.prefix or "/"), None) for each in directories]
        else:
            threads = filesystem.read_hints.parallelism
            found = list(chain(*map_all(partial(look, level, is_last), directories, threads)))
    return found
