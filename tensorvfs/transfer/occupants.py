"""What already stands where ``cp`` or ``mv`` is going to write."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from tensorvfs.files.location import Location
from tensorvfs.files.matching import describe
from tensorvfs.filesystem_api import FileStatistics
from tensorvfs.filesystem_api.errors import (
    FailedPreconditionError,
    NotFoundError,
    PermissionDeniedError,
    UnimplementedError,
)
from tensorvfs.transfer.destinations import look_at
from tensorvfs.transfer.staging import is_store


class Occupants:
    """Looks below the target that was typed. That may be a link; nothing under it is followed."""

    def __init__(self, top: Location, *, looks_at_stores: bool) -> None:
        self._top = top
        self._looks_at_stores = looks_at_stores
        self._children: dict[str, set[str] | None] = {}

    def find(self, name: str) -> FileStatistics | None:
        """Describe what has a relative name, or for "" the top. Raises if a link lies above it."""
        if not name:
            found = look_at(self._top)
            return found and replace(found, is_symlink=False)
        if is_store(self._top.filesystem) and not self._looks_at_stores:
            return None
        folder, _, bare = name.rpartition("/")
        if folder not in self._children:
            self._children[folder] = self._list(folder)
        children = self._children[folder]
        return occupant_of(self._top.child(name)) if children is None or bare in children else None

    def find_folder(self, name: str) -> FileStatistics | None:
        """As ``find``, for a name under which files are to go, and so cannot be a link's."""
        found = self.find(name)
        if found and found.is_symlink:
            raise FailedPreconditionError(
                "a link is in the way of a folder; to write through it, name it as the target",
                uri=self._top.child(name).uri,
            )
        return found

    def _list(self, name: str) -> set[str] | None:
        """Give None if the names cannot be had at once."""
        folder = self._top.child(name) if name else self._top
        if is_store(folder.filesystem):
            return None
        if not ((found := self.find_folder(name)) and found.is_directory):
            return set()
        try:
            return set(folder.filesystem.get_children(folder.path))
        except (PermissionDeniedError, UnimplementedError):
            return None


def occupant_of(target: Location) -> FileStatistics | None:
    """Describe a target as itself, even if it is a link that leads nowhere."""
    with suppress(NotFoundError, PermissionDeniedError):
        return describe(target)
    return None
