"""How many bytes and files a tree holds."""

from __future__ import annotations

from dataclasses import dataclass

from tensorvfs.files.listing import Entry, OnError, Walker
from tensorvfs.files.location import Location


@dataclass
class Usage:
    location: Location
    length: int = 0
    files: int = 0


def measure(top: Entry, max_depth: int, on_error: OnError) -> list[Usage]:
    """Return the folders down to a depth, each after its content, so the whole comes last."""
    if not top.is_directory:
        return [Usage(top.location, top.statistics.length, 1)]
    folders: dict[tuple[str, ...], Usage] = {(): Usage(top.location)}
    for entry in Walker(on_error).walk(top.location):
        if entry.statistics.is_symlink:
            continue
        names = tuple(entry.name.removesuffix("/").split("/"))
        if entry.is_directory:
            if len(names) <= max_depth:
                folders[names] = Usage(entry.location)
            continue
        for depth in range(min(len(names) - 1, max_depth) + 1):
            if usage := folders.get(names[:depth]):
                usage.length += entry.statistics.length
                usage.files += 1
    # The highest character sorts a folder after all that it holds.
    return [folders[names] for names in sorted(folders, key=lambda names: (*names, "\U0010ffff"))]
