"""What is known of a run's saves without reading their weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint.formats.tensorflow.layout import INDEX_SUFFIX, V2_LAYOUT
from tensorvfs.checkpoint.formats.tensorflow.remarks import Remarks, read_remarks
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.checkpoint.survey import Survey, read_manifest
from tensorvfs.filesystem_api import FileStatistics


@dataclass(frozen=True)
class Save:
    """One checkpoint of a ``CheckpointDirectory``."""

    number: int
    prefix: str
    time: float
    """When it was saved, in seconds since 1970."""
    metrics: dict[str, float]
    is_finite: bool | None
    """Whether its tensors are free of NaN and Inf; None if its writer did not record that."""


class RemarksCache:
    """Reads each version of an index once, since every save has to rank all that are kept."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[FileStatistics, Remarks]] = {}

    def read(self, listing: Survey, names: Iterable[str]) -> Mapping[str, Remarks | None]:
        """Return each checkpoint's remarks, or None if its index is damaged, archived or gone."""
        indexes = {name: listing.files[name + INDEX_SUFFIX] for name in names}
        known = {name: each for name, each in self._known.items() if indexes.get(name) == each[0]}

        def fetch(name: str) -> None:
            manifest = read_manifest(listing.folder.child(name + INDEX_SUFFIX), V2_LAYOUT)
            with suppress(Malformed):
                known[name] = indexes[name], read_remarks(manifest.content if manifest else b"")

        unknown = [name for name in indexes if name not in known]
        map_all(fetch, unknown, listing.folder.filesystem.read_hints.parallelism)
        self._known = known
        return {name: known[name][1] if name in known else None for name in indexes}
