"""What a folder held at one time, and what its manifests said."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint.formats.layout import Layout
from tensorvfs.checkpoint.formats.probe import look
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.errors import (
    AbortedError,
    FailedPreconditionError,
    NotFoundError,
    OutOfRangeError,
    PermissionDeniedError,
    UnimplementedError,
)
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics

_STALL_SECONDS, _LATEST_ARRIVAL = 1.0, 900.0
_stalled: dict[Location, float] = {}

ATTEMPTS = 5
"""How often to read or replace a manifest that keeps changing."""


class Manifest(NamedTuple):
    statistics: FileStatistics
    content: bytes = b""
    """Empty if the file is damaged, or only has a manifest's name."""
    files: Sequence[str] = ()


def read_manifest(location: Location, layout: Layout) -> Manifest | None:
    """Read one version of a manifest, or return None if there is no such file."""
    for attempts_left in reversed(range(ATTEMPTS)):
        try:
            with location.filesystem.new_random_access_file(location.path) as file:
                statistics = file.stat()
                with suppress(Malformed, OutOfRangeError):
                    content = layout.read(file.read, statistics.length)
                    files = layout.files(layout.checkpoint_name(location.name), content)
                    return Manifest(statistics, content, files)
                return Manifest(statistics)
        except NotFoundError:
            break
        except FailedPreconditionError:  # It is a folder, or an object that is archived.
            found = look(location)
            return Manifest(found) if found and not found.is_directory else None
        except AbortedError:
            if not attempts_left:
                raise
    return None


class Survey:
    """One listing of the names in a folder that start so. Any other name is looked at, once.

    A folder may be closed to listing. A bucket then denies every name that it lacks, too.
    """

    def __init__(
        self,
        folder: Location,
        start: str = "",
        entries: Mapping[str, FileStatistics] | None = None,
        *,
        is_listed: bool = True,
    ) -> None:
        self.folder, self._start, self.is_listed = folder, start, is_listed
        entries = entries if is_listed else {}
        if entries is None:
            try:
                entries = dict(folder.filesystem.scan(folder.path, prefix=start))
            except (NotFoundError, FailedPreconditionError):
                entries = {}
            except (UnimplementedError, PermissionDeniedError):
                entries, self.is_listed = {}, False
        self.folders = {name for name, each in entries.items() if each.is_directory}
        self.files = {name: each for name, each in entries.items() if not each.is_directory}
        self._absent: set[str] = set()
        self._saves: dict[Layout, dict[str, dict[int, list[str]]]] = {}

    def get(self, name: str) -> FileStatistics | None:
        """Describe a file, if there is one."""
        return self.among([name]).get(name)

    def among(self, names: Iterable[str]) -> dict[str, FileStatistics]:
        """Describe those of these files that exist."""
        names = list(names)
        self.look_at(
            name
            for name in names
            if not (self.is_listed and name.startswith(self._start)) and name not in self._absent
        )
        return {name: self.files[name] for name in names if name in self.files}

    def look_at(self, names: Iterable[str]) -> None:
        """Ask for each of these files that the listing lacks, as it may in a store that lags."""

        def look(name: str) -> None:
            self._absent.add(name)
            with suppress(NotFoundError, FailedPreconditionError, PermissionDeniedError):
                if (found := self.folder.child(name).stat()).is_directory:
                    self.folders.add(name)
                else:
                    self.files[name] = found

        unseen = [name for name in names if name not in self.files]
        map_all(look, unseen, self.folder.filesystem.read_hints.parallelism)

    def saves(self, layout: Layout) -> Mapping[str, Mapping[int, list[str]]]:
        """Group the data files by the checkpoint and the save that their names tell."""
        if layout not in self._saves:
            saves: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
            for name in sorted(self.files):
                if owner := layout.owner(name):
                    saves[owner.checkpoint][owner.save].append(name)
            self._saves[layout] = {name: dict(each) for name, each in saves.items()}
        return self._saves[layout]

    def listed_by_manifests(self, layout: Layout, but: str) -> dict[str, str]:
        """Return the files that the folder's other manifests list, each with such a manifest."""
        manifests = [name for name in self.files if name != but and layout.is_manifest(name)]
        return {file: name for name in manifests for file in self._read(name, layout).files}

    def listed_by_renamed(self, layout: Layout, but: Container[str] = ()) -> Container[str]:
        """Return the files that a manifest may need which now has another name."""
        names = [name for name in self.files if name not in but]
        return layout.listed_by_renamed(names, lambda name: self._read(name, layout).content)

    def delete(self, names: Iterable[str]) -> None:
        """Delete files, each only if it is still the version that was seen."""
        delete_versions(
            self.folder, {name: self.files[name] for name in names if name in self.files}
        )

    def _read(self, name: str, layout: Layout) -> Manifest:
        return read_manifest(self.folder.child(name), layout) or Manifest(self.files[name])


def delete_versions(folder: Location, versions: Mapping[str, FileStatistics]) -> None:
    if by_path := {folder.child(name).path: each for name, each in versions.items()}:
        started = time.monotonic()
        try:
            for failure in folder.filesystem.delete_unchanged_files(by_path).values():
                raise failure
        finally:
            if (now := time.monotonic()) - started > _STALL_SECONDS:
                for file, until in list(_stalled.items()):
                    if until < now:
                        _stalled.pop(file, None)
                _stalled.update(dict.fromkeys(map(folder.child, versions), now + _LATEST_ARRIVAL))


def may_yet_be_deleted(file: Location) -> bool:
    """Tell whether a request to delete a file took so long that a first try may still arrive.

    Some stores ignore a delete's condition, and would then take a new file of that name.
    """
    is_remote = not file.filesystem.guarantees.atomic_rename
    return is_remote and _stalled.get(file, 0) > time.monotonic()
