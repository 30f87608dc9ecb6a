"""Whether a file is still the one that was seen before."""

from __future__ import annotations

from dataclasses import replace

from tensorvfs.filesystem_api.declarations import FileStatistics


def is_same_version(one: FileStatistics, other: FileStatistics) -> bool:
    """Tell by ``version``, and only where a filesystem has none by length and time."""
    if one.version is not None and other.version is not None:
        return one.version == other.version
    return (one.length, one.mtime_nsec) == (other.length, other.mtime_nsec)


def across_links(file: FileStatistics) -> FileStatistics:
    """Leave out a disk's version, which a rename, a link or a chmod changes too."""
    return file if file.ctime_nsec is None else replace(file, version=None)


def is_same_content(one: FileStatistics, other: FileStatistics) -> bool:
    """As ``is_same_version``, but on a disk a rename, a link or a chmod does not count."""
    return is_same_version(one if other.ctime_nsec is None else across_links(one), other)


def content_version(file: FileStatistics) -> str:
    """Return a text to store, which stays the same while ``is_same_content`` would hold."""
    version = across_links(file).version
    return f"{file.length}-{file.mtime_nsec}" if version is None else version
