"""What a file is to a checkpoint, as the formats tell: a manifest, a mark, a pointer, or data.

Most formats cannot tell a mix of two saves from one save. So a sound file is replaced only together
with its manifest or mark, and a lost or damaged one does not come from a folder that holds another
save.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from fnmatch import fnmatchcase
from functools import cache, cached_property

from tensorvfs.checkpoint.commit.originals import open_at
from tensorvfs.checkpoint.engine.handle import open_source
from tensorvfs.checkpoint.engine.validating import sound_chunks, validate
from tensorvfs.checkpoint.finding import TRAINER_ARGUMENTS, TRAINER_STATE, find_checkpoint
from tensorvfs.checkpoint.formats.contract import Format
from tensorvfs.checkpoint.formats.layout import NO_STAMP, Layout
from tensorvfs.checkpoint.formats.registry import commit_marks, layouts, may_be_checkpoint
from tensorvfs.checkpoint.formats.weight_map import is_numbered_shard
from tensorvfs.checkpoint.model.chunks import has_checksum
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.checkpoint.model.names import describes_model, is_training_file
from tensorvfs.checkpoint.survey import Survey, read_manifest
from tensorvfs.errors import (
    DataLossError,
    FailedPreconditionError,
    NotFoundError,
    OpError,
    UnimplementedError,
)
from tensorvfs.files.listing import Entry
from tensorvfs.files.location import Location
from tensorvfs.transfer.copier import Copier
from tensorvfs.transfer.destinations import heads_around

_MAX_POINTER_BYTES = 16 << 20
_NUMBER = re.compile(r"[0-9]+")


def manifest_layout(name: str) -> Layout | None:
    return next((each for each in layouts() if each.is_manifest(name)), None)


def pointer_layout(name: str) -> Layout | None:
    return next((each for each in layouts() if each.pointer == name), None)


def rank(file: Entry) -> int:
    """Return a file's turn in a deletion: pointers and marks, manifests, then all else."""
    name = file.location.name
    if manifest_layout(name):
        return 1
    return 0 if mark_format(name) or pointer_layout(name) else 2


def read_pointer(file: Location) -> bytes:
    return file.read_bytes(_MAX_POINTER_BYTES + 1)


def latest_of(pointer: Location, layout: Layout) -> str | None:
    """Return the checkpoint that a pointer names, or None if it is none or cannot be read."""
    with suppress(Malformed, OpError):
        return layout.latest(read_pointer(pointer))
    return None


def files_that_go_with(staying: Sequence[Location], others: Sequence[Location]) -> set[Location]:
    """Return all files of the checkpoints that the staying files point at, or are part of.

    The manifests are looked for among both lists.
    """
    kept = set(staying)
    for file in staying:
        if layout := pointer_layout(file.name):
            with suppress(Malformed, OpError):
                listed = layout.kept(read_pointer(file))
                kept.update(file.parent.child(layout.manifest_names(n)[0]) for n in listed)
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


def may_be_data(name: str) -> bool:
    """Tell whether a file is named as a checkpoint's usually are."""
    patterns = (pattern for each in commit_marks().values() for pattern in each.data_names)
    is_owned = any(each.owner(name) for each in layouts())
    return is_owned or may_be_checkpoint(name) or any(fnmatchcase(name, each) for each in patterns)


def is_weights(name: str) -> bool:
    """Tell whether a file is named as a model's data or manifest, and not as an optimizer's."""
    return bool(may_be_data(name) or manifest_layout(name)) and not is_training_file(name)


def is_shard(name: str) -> bool:
    """Tell whether a file is named as one of several that make a checkpoint."""
    return is_numbered_shard(name) or any(each.owner(name) for each in layouts())


def follows_model(name: str) -> bool:
    """Tell whether a file is named as one that suits only the weights that it was saved with."""
    return describes_model(name) or is_training_file(name) or name == TRAINER_STATE


def serves_resuming(name: str) -> bool:
    """Tell whether a file is named as a trainer's optimizer, scheduler or random state."""
    return is_training_file(name) and name != TRAINER_ARGUMENTS


def is_resumable(names: Iterable[str]) -> bool:
    """An exported model may have a Trainer's state file too, but nothing else to resume from."""
    return any(map(serves_resuming, names))


def kind_of(path: str) -> str:
    """Return a path without its numbers, which the files of a rotating series have in common."""
    return _NUMBER.sub("0", path)


def numbers_in(name: str) -> list[int]:
    return list(map(int, _NUMBER.findall(name)))


class Residents:
    """It reads each manifest of a survey once, when that is first asked about."""

    def __init__(self, survey: Survey) -> None:
        self._survey, self._folder = survey, survey.folder
        self.files_of = cache(self._read)

    @cached_property
    def sharing_manifests(self) -> list[str]:
        """The manifests that may list a file of any name."""
        names = list(self._survey.files)
        return [name for name in names if (layout := manifest_layout(name)) and layout.shares_files]

    def manifest_of(self, name: str) -> str | None:
        """Return a manifest that lists a file."""
        candidates = list(self.sharing_manifests)
        for layout in layouts():
            if not layout.shares_files and (owner := layout.owner(name)):
                candidates += self._survey.among(layout.manifest_names(owner.checkpoint))
        return next((each for each in candidates if name in self.files_of(each)), None)

    def _read(self, manifest: str) -> set[str]:
        """A single file is a model by itself, even if a manifest lists it."""
        layout = manifest_layout(manifest)
        if layout and (found := read_manifest(self._folder.child(manifest), layout)):
            return set(found.files) - {layout.checkpoint_name(manifest)}
        return set()


def tree_marks() -> list[str]:
    """Return the innermost mark of each format that is a tree of folders."""
    return [each.commit_marks[0] for each in {*commit_marks().values()} if not each.suffixes]


def mark_format(name: str) -> Format | None:
    return next((each for key, each in commit_marks().items() if fnmatchcase(name, key)), None)


def require_replaceable(file: Location) -> None:
    """Raise if a checkpoint needs a file that is sound."""
    file = file.anchored()
    for head in heads_around([(None, file)], may_be_data, tree_marks()):
        format = None if manifest_layout(head.name) else mark_format(head.name)
        files = map(head.parent.child, files_if_whole(head, format) if format else ())
        if head != file and file in files and not is_damaged(file, head):
            raise alone(file, head.name)
    if may_be_data(file.name):
        survey = Survey(file.parent)
        is_step = TRAINER_STATE in survey.files and is_resumable(survey.files)
        owner = TRAINER_STATE if is_step else Residents(survey).manifest_of(file.name)
        if owner and not is_damaged(file):
            raise alone(file, owner)


def alone(file: Location, head: str) -> OpError:
    return FailedPreconditionError(
        f"replacing it alone would break the checkpoint of {head}, which stays; copy the whole "
        "checkpoint, or to put this file back, delete it first",
        uri=file.uri,
    )


def require_one_save(
    copier: Copier, source: Location, target: Location, head: str, staying: Iterable[str]
) -> None:
    """Raise if a checkpoint's files that stay at the target differ from those in the source folder.

    The head alone would not tell: all saves of a safetensors or ONNX model may have the same.
    """
    layout = manifest_layout(head)

    def unstamped(folder: Location) -> bytes:
        with suppress(OpError):
            if layout and (found := read_manifest(folder.child(head), layout)) and found.content:
                return layout.stamped(found.content, NO_STAMP)
        return b""

    def compare(name: str) -> None:
        if layout and name == head:
            differs = len({unstamped(source), unstamped(target)} - {b""}) > 1
        else:
            differs = copier.differs(source.child(name), target.child(name))
            differs = differs and not (layout and is_damaged(target.child(name)))
        if differs:
            raise FailedPreconditionError(
                f"its {name} differs from the one in {source}, and a file of another save would "
                "break it; copy the whole checkpoint",
                uri=target.child(head).uri,
            )

    copier.each(compare, sorted(staying))


def marked_checkpoint(mark: Location, format: Format) -> Location:
    """Return what a mark stands for: itself, or its folder."""
    return mark if format.suffixes and not format.is_folder else mark.parent


def files_if_whole(mark: Location, format: Format) -> set[str]:
    """Return the files of a mark's checkpoint, if it opens and they have the right lengths."""
    with suppress(OpError):
        source = open_source(find_checkpoint(marked_checkpoint(mark, format)))
        with closing(source.files):
            sound_chunks(source)
        if source.format.name == format.name:
            return set(source.index.files)
    return set()


def is_damaged(file: Location, mark: Location | None = None) -> bool:
    """Tell whether a shard is cut short or fails a checksum. Its neighbours do not count."""
    from tensorvfs.checkpoint.engine.chunk_reader import read_chunks

    try:
        if mark and (format := mark_format(mark.name)):
            source = open_source(find_checkpoint(marked_checkpoint(mark, format)))
        else:
            source = open_at(file)
        name = file.anchored().path.removeprefix((mark or file).parent.canonical().path).lstrip("/")
        with closing(source.files):
            chunks = (each for tensor in source.index.specs for each in source.chunks(tensor))
            own = validate(source, [each for each in chunks if each.file == name])
            read_chunks(source, [c for c in own if c.codec or has_checksum(c)], {}, discard=True)
    except UnimplementedError:
        return False
    except (DataLossError, NotFoundError):
        return True
    return False
