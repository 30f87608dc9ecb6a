"""Filters as all commands apply them: a checkpoint's files also go by the checkpoint's name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from tensorvfs.base.threads import run_all
from tensorvfs.checkpoint.formats import is_ordinary, possible_heads
from tensorvfs.files.allowances import files_at_once
from tensorvfs.files.listing import Entry, Walker
from tensorvfs.files.location import Location
from tensorvfs.files.patterns import Exclusions
from tensorvfs.filesystem_api import paths
from tensorvfs.filesystem_api.errors import NotFoundError

if TYPE_CHECKING:
    from tensorvfs.checkpoint.formats.layout import Layout


def list_filtered(walker: Walker, top: Location) -> list[Entry]:
    """Walk a tree. Its files are judged last, since only the whole listing shows their names."""
    if not (filters := walker.exclude):
        return list(walker.walk(top))
    entries = list(replace(walker, exclude=filters.for_folders()).walk(top))
    name_checkpoints(filters, entries)
    left_out = {e.name for e in entries if not e.is_directory and filters.cover(e.name, False)}
    walker.excluded += sorted(left_out)
    return [each for each in entries if each.is_directory or each.name not in left_out]


def name_checkpoints(filters: Exclusions, entries: Iterable[Entry]) -> None:
    """Tell the filters which files make up the checkpoints that they name, such as ``ckpt-3``."""
    files = [each for each in entries if not each.is_directory] if filters else []
    files = [e for e in files if possible_heads([e.name]) or not is_ordinary(e.location.name)]
    if not files:
        return
    from tensorvfs.checkpoint.formats.registry import layouts
    from tensorvfs.checkpoint.survey import read_manifest

    found: dict[tuple[Layout, str], list[Location]] = defaultdict(list)
    for layout in layouts():
        for file in files:
            folder, name = paths.split(file.name)
            if layout.is_manifest(name):
                found[layout, paths.join(folder, layout.checkpoint_name(name))] += [file.location]
            elif owner := layout.owner(name):
                found[layout, paths.join(folder, owner.checkpoint)] += [file.location]

    def name_files(key: tuple[Layout, str]) -> None:
        layout, (folder, checkpoint) = key[0], paths.split(key[1])
        if not checkpoint or layout.is_manifest(checkpoint):  # It has no name of its own.
            return
        manifests = [each for each in found[key] if layout.is_manifest(each.name)]
        data = {each.name for each in found[key] if each not in manifests}
        for manifest in manifests if layout.shares_files or not data else ():
            with suppress(NotFoundError):
                listed = read_manifest(manifest, layout)
                data.update(listed.files if listed else ())
        if data:  # Otherwise a file only has a manifest's name.
            for name in (*data, *layout.manifest_names(checkpoint), *layout.companions(checkpoint)):
                filters.add_name(paths.join(folder, name), key[1])

    named = [key for key in found if filters.mentions(key[1])]
    run_all(name_files, named, files_at_once(files[0].location.filesystem))
