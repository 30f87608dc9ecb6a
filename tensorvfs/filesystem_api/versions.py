"""Whether a file is still the one that was seen before."""

from __future__ import annotations

from tensorvfs.filesystem_api.declarations import FileStatistics


def is_same_version(one: FileStatistics, other: FileStatistics) -> bool:
    """Tell by ``version``, and only where a filesystem has none by length and time."""
    if one.version is not None and other.version is not None:
        return one.version == other.version
    return (one.length, one.mtime_nsec) == (other.length, other.mtime_nsec)


def is_same_content(one: FileStatistics, other: FileStatistics) -> bool:
    """As ``is_same_version``, but on a disk a rename, a link or a chmod does not count."""
    if one.ctime_nsec is None or other.ctime_nsec is None:
        return is_same_version(one, other)
    return (one.length, one.mtime_nsec) == (other.length, other.mtime_nsec)


def content_version(file: FileStatistics) -> str:
    """Return a text to store, which stays the same while ``is_same_content`` would hold."""
    has_own = file.version is not None and file.ctime_nsec is None
    return str(file.version) if has_own else f"{file.length}-{file.mtime_nsec}"
