"""The histories of objects, from a listing of the versions that a bucket keeps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from tensorvfs.filesystem_api import FileVersion
from tensorvfs.plugins.object_store.store import Key, ListedVersion, Store

_SAME_MOMENT = 10**8
"""An object that was replaced may be said to end a little before its successor begins."""


def histories(
    store: Store, key: Key, prefix: str, *, recursive: bool
) -> Iterator[tuple[str, list[FileVersion]]]:
    """As ``Filesystem.scan_versions``. The markers of directories are left out."""
    directory = key.as_directory
    start = len(directory.name)
    listed: dict[str, list[ListedVersion]] = defaultdict(list)
    for each in store.versions(directory.plus(prefix), recursive=recursive):
        if isinstance(each, str):
            listed.setdefault(each[start:], [])
        elif not each.name.endswith("/"):
            listed[each.name[start:]].append(each)
    for name, versions in listed.items():
        yield name.removesuffix("/") or name, list(_newest_first(versions))


def _newest_first(listed: list[ListedVersion]) -> Iterator[FileVersion]:
    """Sort an object's versions, and add the deletions for which the service has no marker."""
    newer = None
    for each in sorted(listed, key=lambda v: (v.is_current, v.version.time_nsec), reverse=True):
        if newer is None:
            was_deleted = not each.is_current and each.version.statistics is not None
        else:
            was_deleted = bool(each.end_nsec and each.end_nsec + _SAME_MOMENT < newer)
        if was_deleted:
            yield FileVersion(id="", time_nsec=each.end_nsec, statistics=None)
        yield each.version
        newer = each.version.time_nsec
