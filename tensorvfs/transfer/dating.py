"""The time by which ``find`` selects a file, so that it takes a checkpoint whole or not at all.

A shard can be much older than its checkpoint, since an incremental save links earlier ones.
"""

from __future__ import annotations

from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint.formats.registry import layouts
from tensorvfs.checkpoint.survey import read_manifest
from tensorvfs.files.journal import Journal
from tensorvfs.files.listing import Entry
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import paths
from tensorvfs.transfer.roles import manifest_layout, may_be_data


class Dates:
    """It remembers only the folders on the way to the last file that it was asked about."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._companions = tuple(name for each in layouts() for name in each.companions(""))
        self._folders: dict[Location, dict[str, int] | None] = {}

    def of(self, entry: Entry) -> int | None:
        """Return the time of the newest manifest that lists a file, or else the file's own.

        If a manifest beside it cannot be read, that is a failure, and the result is None.
        """
        own, name, folder = entry.statistics.mtime_nsec, entry.location.name, entry.location.parent
        if folder not in self._folders:
            if entry.is_directory or not self._may_be_part(name):
                return own
            self._folders = {
                above: times
                for above, times in self._folders.items()
                if paths.is_within(folder.path, above.path)
            }
            self._folders[folder] = None
            with self._journal.attempt(folder):
                self._folders[folder] = _times_of_listed_files(folder)
        times = self._folders[folder]
        return None if times is None else times.get(name, own)

    def _may_be_part(self, name: str) -> bool:
        return bool(may_be_data(name) or manifest_layout(name) or name.endswith(self._companions))


def _times_of_listed_files(folder: Location) -> dict[str, int]:
    def read(name: str) -> tuple[int, list[str]]:
        layout = manifest_layout(name)
        if not (layout and (found := read_manifest(folder.child(name), layout))):
            return 0, []
        companions = layout.companions(layout.checkpoint_name(name))
        return found.statistics.mtime_nsec, [*found.files, *companions]

    filesystem = folder.filesystem
    manifests = [name for name, _ in filesystem.scan(folder.path) if manifest_layout(name)]
    listed = sorted(map_all(read, manifests, filesystem.read_hints.parallelism))
    return {file: time for time, files in listed for file in files}
