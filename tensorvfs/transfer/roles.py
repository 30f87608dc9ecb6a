"""What a file is to a checkpoint, as the formats' layouts tell: a manifest, a pointer, or data."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from tensorvfs.checkpoint.formats.layout import Layout
from tensorvfs.checkpoint.formats.registry import commit_marks, layouts
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.checkpoint.survey import read_manifest
from tensorvfs.errors import OpError
from tensorvfs.files.listing import Entry
from tensorvfs.files.location import Location
from tensorvfs.files.patterns import Exclusions
from tensorvfs.filesystem_api import paths

MAX_POINTER_BYTES = 16 << 20


def manifest_layout(name: str) -> Layout | None:
    return next((each for each in layouts() if each.is_manifest(name)), None)


def pointer_layout(name: str) -> Layout | None:
    return next((each for each in layouts() if each.pointer == name), None)


def rank(file: Entry) -> int:
    """Return a file's turn in a deletion: pointers and marks, manifests, then all else."""
    name = file.location.name
    if manifest_layout(name):
        return 1
    is_mark = any(fnmatchcase(name, pattern) for pattern in commit_marks())
    return 0 if is_mark or pointer_layout(name) else 2


def latest_of(pointer: Location, layout: Layout) -> str | None:
    """Return the checkpoint that a pointer names, or None if it is none or cannot be read."""
    with suppress(Malformed, OpError):
        return layout.latest(pointer.read_bytes(MAX_POINTER_BYTES + 1))
    return None


def excluded_by_name(files: Iterable[Entry], filters: Exclusions) -> list[Location]:
    """Return the manifests of the checkpoints whose own names are excluded, such as ``ckpt-3``."""
    manifests = []
    for file in files:
        folder, name = paths.split(file.name)
        layout = manifest_layout(name)
        if layout and filters.excludes(paths.join(folder, layout.checkpoint_name(name)), False):
            manifests.append(file.location)
    return manifests


def files_that_go_with(staying: Sequence[Location], others: Sequence[Location]) -> set[Location]:
    """Return all files of the checkpoints that the staying files point at, or are part of.

    The manifests are looked for among both lists.
    """
    kept = set(staying)
    for file in staying:
        if (layout := pointer_layout(file.name)) and (latest := latest_of(file, layout)):
            kept.add(file.parent.child(layout.manifest_names(latest)[0]))
    together: set[Location] = set()
    for file in {*kept, *others}:
        if layout := manifest_layout(file.name):
            with suppress(OpError):
                manifest = read_manifest(file, layout)
                files = set(map(file.parent.child, manifest.files if manifest else ()))
                if file in kept or not kept.isdisjoint(files):
                    companions = layout.companions(layout.checkpoint_name(file.name))
                    together |= {file, *files, *map(file.parent.child, companions)}
    return together
