"""Holds the checkpoints in a finished download against their own checksums."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack

from tensorvfs.checkpoint.commit.originals import Original, open_at
from tensorvfs.checkpoint.formats.registry import may_be_checkpoint
from tensorvfs.errors import DataLossError, OpError
from tensorvfs.files.listing import Entry
from tensorvfs.files.location import Location
from tensorvfs.transfer import roles


def verify_checkpoints(fetched: Mapping[Location, Entry]) -> None:
    """Check the files that were fetched, each given with its source, which an error names.

    One that does not open as a checkpoint is a file like any other.
    """
    unchecked = dict(fetched)
    for folder in {file.parent for file in fetched}:
        names = folder.filesystem.get_children(folder.path)
        manifests = [name for name in names if roles.manifest_layout(name)]
        for name in [*manifests, *filter(may_be_checkpoint, names)]:
            if name in manifests or folder.child(name) in unchecked:
                _verify(folder.child(name), unchecked)


def _verify(head: Location, unchecked: dict[Location, Entry]) -> None:
    with ExitStack() as stack:
        try:
            stack.callback((source := open_at(head)).files.close)
            original = Original(head.parent, {}, source)
        except OpError:
            return
        for name in source.index.files:
            if entry := unchecked.pop(head.parent.child(name), None):
                try:
                    original.verify(name.__eq__)
                except DataLossError as error:
                    raise error.locate("local_copy", entry.location.uri) from None
