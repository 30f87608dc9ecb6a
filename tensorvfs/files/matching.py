"""What a name typed on the command line stands for: itself, or the matches of a pattern."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from tensorvfs.base.threads import map_all
from tensorvfs.files.allowances import files_at_once
from tensorvfs.files.journal import Journal
from tensorvfs.files.listing import Entry, OnError, Walker, folders_above, raise_error
from tensorvfs.files.location import Location
from tensorvfs.files.patterns import PathPattern
from tensorvfs.filesystem_api import FileStatistics, paths
from tensorvfs.filesystem_api.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    IsADirectory,
    NoSuchBucket,
    NotADirectory,
    NotFoundError,
    OpError,
)
from tensorvfs.filesystem_api.globbing import has_wildcard, search

# A store or a system may refuse, as a name, what is fine as a pattern.
_NO_SUCH_NAME = (NotFoundError, FailedPreconditionError, InvalidArgumentError)


@dataclass(frozen=True)
class Matches:
    """The entries that one argument names. Their names start at the pattern's first wildcard."""

    text: str
    entries: list[Entry]
    is_pattern: bool

    def outermost(self) -> list[Entry]:
        """Leave out what lies in a matched folder, for work that takes folders whole."""
        folders = {entry.name for entry in self.entries if entry.is_directory}
        return [entry for entry in self.entries if folders.isdisjoint(folders_above(entry.name))]

    def selected(self, recursive: bool) -> list[Entry]:
        """Return what a command works on. Without ``recursive``, ``**`` means just the files."""
        if recursive:
            return self.outermost()
        if self.is_pattern and "**" in self.text:
            return [entry for entry in self.entries if not entry.is_directory]
        return self.entries


def expand(text: str, on_error: OnError = raise_error) -> Matches:
    """Find what a URI or pattern names; ``NotFoundError`` if nothing.

    A name that exists is taken literally. ``on_error`` hears of folders that cannot be searched.
    """
    location = locate(text)
    try:
        named = Entry(location, describe(location), location.name, is_named=True)
        lost_slash = text.endswith("/") and not location.uri.endswith("/")
        if lost_slash and not named.is_directory:
            raise NotADirectory("it is a file, not a folder", uri=text)
        return Matches(text, [named], False)
    except NoSuchBucket:
        raise
    except _NO_SUCH_NAME:
        if not has_wildcard(location.path):
            raise
    base, levels = _split_at_first_wildcard(location)
    entries = _search(base, levels, on_error)
    if text.endswith("/"):
        entries = [entry for entry in entries if entry.is_directory]
    if not entries:
        raise NotFoundError("nothing has this name or matches it", uri=text)
    return Matches(text, sorted(entries, key=lambda entry: entry.name.split("/")), True)


def expand_all(
    texts: Iterable[str], journal: Journal, version_id: str | None = None
) -> Iterator[Matches]:
    """Expand each name in turn. One that fails is noted, and does not stop the rest.

    With ``version_id`` there is one name, which stands for that version of a file.
    """
    if version_id is not None:
        from tensorvfs.files.history import version_of

        text, *others = texts
        if others:
            raise InvalidArgumentError("a version id belongs to one file, and several are named")
        yield Matches(text, [version_of(text, version_id)], False)
        return
    for text in texts:
        with journal.attempt(text):
            yield expand(text, journal.fail)


def files_named(
    texts: Iterable[str],
    journal: Journal,
    *,
    recursive: bool = False,
    version_id: str | None = None,
) -> Iterator[Entry]:
    """Return the files that names stand for, and with ``recursive`` those in the folders too."""
    walker = Walker(journal.fail, follows=lambda _: True)
    for matches in expand_all(texts, journal, version_id):
        for entry in matches.selected(recursive):
            if not entry.is_directory:
                yield entry
            elif recursive:
                yield from (each for each in walker.walk(entry.location) if not each.is_directory)
            else:
                journal.fail(entry.location, IsADirectory("it is a folder"))


def locate(text: str) -> Location:
    """Resolve a name as it was typed, in which ``folder/.`` is the folder on a store too."""
    return Location.of(text[:-1] if text.endswith("/.") else text)


def ends_in_dots(text: str) -> bool:
    """Tell ``.``, ``..`` and ``folder/.``, which resolving a name hides."""
    return text.replace(os.sep, "/").rstrip("/").rpartition("/")[2] in (".", "..")


def describe(location: Location) -> FileStatistics:
    """As ``stat``, but a link that leads nowhere is described as itself."""
    try:
        return location.stat()
    except (NotFoundError, FailedPreconditionError):
        if location.filesystem.guarantees.real_directories:
            for name, statistics in _children(location.parent, location.name):
                if name == location.name:
                    return statistics
        raise


def _split_at_first_wildcard(location: Location) -> tuple[Location, list[str]]:
    names = location.path.rstrip("/").split("/")
    count = 0
    while count < len(names) - 1:
        if has_wildcard(names[count]):
            try:
                location.at("/".join(names[: count + 1])).stat()
            except _NO_SUCH_NAME:
                break
        count += 1
    base = "/".join(names[:count]) or ("/" if location.path.startswith("/") else "")
    return location.at(base), names[count:]


def _search(base: Location, levels: list[str], on_error: OnError) -> list[Entry]:
    """Search level by level as far as the first ``**``, and walk the trees from there on."""

    def report(location: Location, error: OpError) -> None:
        if not isinstance(error, NotFoundError | FailedPreconditionError):
            on_error(location, error)

    def named(location: Location, statistics: FileStatistics) -> Entry:
        return Entry(location, statistics, location.path.removeprefix(paths.join(base.path, "")))

    depth = next((n for n, level in enumerate(levels) if level.startswith("**")), len(levels))
    found = search(
        base.filesystem,
        base.path,
        levels[:depth],
        describes=True,
        on_error=lambda path, error: report(base.at(path), error),
    )
    if depth == len(levels):
        return [named(base.at(path), statistics) for path, statistics in found if statistics]
    wanted = PathPattern("/".join(levels[depth:]))
    tops = [base.at(path) for path, each in found if each is None or each.is_directory]
    trees = map_all(
        lambda top: list(Walker(report).walk(top)), tops, files_at_once(base.filesystem)
    )
    return [
        named(each.location, each.statistics) for each in chain(*trees) if wanted.matches(each.name)
    ]


def _children(folder: Location, prefix: str) -> list[tuple[str, FileStatistics]]:
    try:
        return list(folder.filesystem.scan(folder.path, prefix=prefix))
    except (NotFoundError, FailedPreconditionError):
        return []
