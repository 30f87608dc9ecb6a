"""The checkpoints that a target folder holds, and the files that they need.

Such a file is replaced only together with its manifest or mark. Otherwise the folder would hold a
mix of two saves, and most formats cannot tell that from one save.
"""

from __future__ import annotations

from contextlib import closing, suppress
from fnmatch import fnmatchcase
from functools import cache, cached_property

from tensorvfs.checkpoint.commit.originals import open_at
from tensorvfs.checkpoint.engine.handle import open_source
from tensorvfs.checkpoint.engine.validating import sound_chunks, validate
from tensorvfs.checkpoint.finding import find_checkpoint
from tensorvfs.checkpoint.formats.contract import Format
from tensorvfs.checkpoint.formats.layout import Layout
from tensorvfs.checkpoint.formats.registry import commit_marks, is_claimed, layouts
from tensorvfs.checkpoint.model.chunks import has_checksum
from tensorvfs.checkpoint.survey import Survey, read_manifest
from tensorvfs.errors import (
    DataLossError,
    FailedPreconditionError,
    NotFoundError,
    OpError,
    UnimplementedError,
)
from tensorvfs.files.location import Location
from tensorvfs.transfer.roles import manifest_layout


def may_be_data(name: str) -> bool:
    """Tell whether a file is named as a checkpoint's are. No other costs a look at its folder."""
    patterns = (pattern for each in commit_marks().values() for pattern in each.data_names)
    is_owned = any(each.owner(name) for each in layouts())
    return is_owned or is_claimed(name) or any(fnmatchcase(name, each) for each in patterns)


class Residents:
    """It reads each manifest of a survey once, when that is first asked about."""

    def __init__(self, survey: Survey) -> None:
        self._survey, self._folder = survey, survey.folder
        self.files_of = cache(self._read)

    @cached_property
    def sharing_manifests(self) -> list[tuple[str, Layout]]:
        """The manifests that may list a file of any name."""
        found = ((name, manifest_layout(name)) for name in list(self._survey.files))
        return [(name, layout) for name, layout in found if layout and layout.shares_files]

    def manifest_of(self, name: str) -> str | None:
        """Return a manifest that lists a file. A single file is a model by itself."""
        candidates = list(self.sharing_manifests)
        for layout in layouts():
            if not layout.shares_files and (owner := layout.owner(name)):
                present = self._survey.among(layout.manifest_names(owner.checkpoint))
                candidates += ((each, layout) for each in present)
        for manifest, layout in candidates:
            if layout.checkpoint_name(manifest) != name and name in self.files_of(manifest, layout):
                return manifest
        return None

    def refusal(self, name: str) -> OpError | None:
        """Return why a file cannot be replaced by itself. A damaged one can be."""
        file, head = self._folder.child(name), self.manifest_of(name)
        if head and _is_damaged(file):
            return None
        head = head or next((mark for mark, files in self._marked.items() if file in files), None)
        if head in (None, name):
            return None
        return FailedPreconditionError(
            f"replacing it alone would break the checkpoint of {head}, which stays; copy the whole "
            "checkpoint, or to put this file back, delete it first",
            uri=file.uri,
        )

    @cached_property
    def _marked(self) -> dict[str, set[Location]]:
        """The files of the whole checkpoints that have a mark in place of a manifest."""
        return {
            name: files_if_whole(self._folder.child(name), format) or set()
            for pattern, format in commit_marks().items()
            for name in list(self._survey.files)
            if format.suffixes and fnmatchcase(name, pattern) and not manifest_layout(name)
        }

    def _read(self, manifest: str, layout: Layout) -> set[str]:
        found = read_manifest(self._folder.child(manifest), layout)
        return set(found.files if found else ())


def require_replaceable(file: Location) -> None:
    """Raise if a checkpoint beside a file needs it."""
    if may_be_data(file.name) and (refusal := Residents(Survey(file.parent)).refusal(file.name)):
        raise refusal


def marked_checkpoint(mark: Location, format: Format) -> Location:
    """Return what a mark stands for: itself, or its folder."""
    return mark if format.suffixes and not format.is_folder else mark.parent


def files_if_whole(mark: Location, format: Format) -> set[Location] | None:
    """Return the files of a mark's checkpoint, if it opens and they have the right lengths."""
    with suppress(OpError):
        source = open_source(find_checkpoint(marked_checkpoint(mark, format)))
        with closing(source.files):
            sound_chunks(source)
        if source.format.name == format.name:
            return set(map(mark.parent.child, source.index.files))
    return None


def _is_damaged(file: Location) -> bool:
    """A shard opens by itself or as its checkpoint, whose other files do not count here."""
    from tensorvfs.checkpoint.engine.chunk_reader import read_chunks

    try:
        source = open_at(file)
        with closing(source.files):
            chunks = (each for name in source.index.specs for each in source.chunks(name))
            own = validate(source, [each for each in chunks if each.file == file.name])
            read_chunks(source, list(filter(has_checksum, own)), {}, discard=True)
    except UnimplementedError:
        return False
    except (DataLossError, NotFoundError):
        return True
    return False
