"""Names that may be written to: afterwards, opening such a name gives what was written."""

from __future__ import annotations

import math
import re
from contextlib import suppress

from tensorvfs.checkpoint import prefixes
from tensorvfs.checkpoint.commit.protocol import Commit
from tensorvfs.checkpoint.finding import ends_in_slash, hiding_file
from tensorvfs.checkpoint.formats import registry
from tensorvfs.checkpoint.formats.contract import Format
from tensorvfs.checkpoint.formats.layout import Layout
from tensorvfs.checkpoint.formats.probe import probe_at
from tensorvfs.checkpoint.formats.tensorflow.layout import STATE_NAME
from tensorvfs.checkpoint.formats.writer import MAX_FILES
from tensorvfs.checkpoint.latest import find_latest
from tensorvfs.checkpoint.survey import Survey
from tensorvfs.errors import (
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
    PermissionDeniedError,
    UnimplementedError,
)
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api.options import parse_size
from tensorvfs.filesystem_api.paths import PathLike

_OTHER_KIND = re.compile(
    r"\.(?:safetensors|npz|npy|h5|hdf5|keras|pt|pth|bin|onnx|pb|tflite|gguf|pkl)\Z", re.IGNORECASE
)


class Target:
    """Where a save goes, and in which form. Making one checks that, and changes nothing.

    Without a ``format``, the name's suffix decides, and V2 is the default.
    """

    def __init__(
        self,
        path: PathLike | Location,
        format: str | None = None,
        *,
        overwrite: bool = True,
        max_shard_size: int | str | None = None,
        num_shards: int | None = None,
    ) -> None:
        self.location = location = target_location(path)
        self.limit, self.num_shards = shard_size_limit(max_shard_size), num_shards
        if num_shards is not None and self.limit:
            raise InvalidArgumentError("max_shard_size and num_shards exclude each other")
        if num_shards is not None and not 0 < num_shards <= MAX_FILES:
            raise InvalidArgumentError(
                f"a checkpoint has 1 to {MAX_FILES:,} shards, not {num_shards}"
            )
        named = registry.writable_named(format) if format else registry.writable_for(location.name)
        self.format = named or registry.V2
        writer = self.format.writer()
        assert writer
        self.writer = writer
        if self.limit or (num_shards or 1) > 1:
            require_shardable(self.format, location)
        self.commit = begin(location, self.format, self.format.layout, overwrite=overwrite)


def target_location(path: PathLike | Location) -> Location:
    """Resolve a name to write to, so that it no longer depends on the working directory."""
    location = Location.of(path)
    if (
        ends_in_slash(path)
        or location.name in ("", ".", "..")
        or location.filesystem.is_root(location.path)
    ):
        example = location.child("model").uri
        raise InvalidArgumentError(
            f"a prefix needs a name after its folder, such as {example}", uri=location.uri
        )
    return location.anchored()


def shard_size_limit(max_shard_size: int | str | None) -> int | None:
    """Check the argument, which may be text such as ``"2GB"``."""
    try:
        limit = parse_size(max_shard_size) if isinstance(max_shard_size, str) else max_shard_size
    except ValueError as error:
        raise InvalidArgumentError(f"max_shard_size: {error}") from None
    if limit is not None and not 1 <= limit < math.inf:
        raise InvalidArgumentError(f"max_shard_size must be positive and finite, not {limit}")
    return None if limit is None else int(limit)  # People write 2e9.


def begin(target: Location, format: Format, layout: Layout | None, *, overwrite: bool) -> Commit:
    """Start a commit at a name, unless loading takes that name for something else."""
    _require_own_name(target)
    commit = Commit(target.parent, target.name, layout)
    survey = commit.survey
    if target.name in survey.folders and not commit.exists:
        # A prefix would land beside the folder, and from then on be opened in its place.
        example = target.child("".join(["model", *format.suffixes[:1]]))
        raise InvalidArgumentError(
            f"this is a folder; name the checkpoint in it, such as {example}", uri=target.uri
        )
    if survey.files or not survey.is_listed:
        _require_unhidden(target, format, survey)
        if not (commit.exists or overwrite):  # A V1 checkpoint counts, since a new index hides it.
            with suppress(PermissionDeniedError):
                if found := prefixes.find_at_prefix(target):
                    found.close()
                    raise AlreadyExistsError("a checkpoint is there already", uri=target.uri)
    require_replaceable(commit, overwrite)
    return commit


def require_replaceable(commit: Commit, overwrite: bool) -> None:
    uri = commit.folder.child(commit.name).uri
    if commit.exists and not overwrite:
        raise AlreadyExistsError("a checkpoint is there already", uri=uri)
    if commit.exists and not commit.folder.filesystem.guarantees.atomic_writes:
        raise UnimplementedError(
            "this filesystem cannot replace a checkpoint safely, having no atomic rename or "
            "put; save under another name",
            uri=uri,
        )


def require_opens_as(
    commit: Commit, names: list[str], home: Location | None = None, *, has_name: bool = True
) -> None:
    """Refuse to write into a folder that would go on opening as another checkpoint.

    ``home`` is the folder that the files are copied from. Without ``has_name``, the new checkpoint
    can be opened only by its folder.
    """
    folder = commit.folder
    others = Survey(folder).files.keys() - {commit.name, commit.manifest.name}
    new = {name: (home or folder).child(name) for name in names}
    hider = hiding_file({name: folder.child(name) for name in others}, new) if others else None
    if hider == STATE_NAME and (latest := find_latest(folder, STATE_NAME)):
        latest.close()
        hider = None if latest.location.name == commit.name else hider
    if hider:
        advice = f"to put the new one beside that, name it in full: {folder.child(commit.name)}"
        raise FailedPreconditionError(
            f"this folder would go on opening as the checkpoint that its file {hider!r} stands "
            f"for; {advice if has_name else 'delete that, or choose another folder'}",
            uri=folder.uri,
        )


def require_fitting_suffix(target: Location, format: Format) -> None:
    """Refuse a new name that promises another kind of file than it would be."""
    match = _OTHER_KIND.search(target.name)
    if match and not target.name.lower().endswith(format.suffixes):
        raise InvalidArgumentError(
            f"a {format.name} checkpoint's name should not end in {match[0]}: leave that out, or "
            "for another format use 'tvfs ckpt convert', which writes .safetensors and .npz",
            uri=target.uri,
        )


def require_shardable(format: Format, target: Location) -> None:
    if format.layout is None:
        raise InvalidArgumentError(f"{format.name} is one file, and cannot have shards")
    if format.layout.has_single_file and not target.name.endswith(format.suffixes):
        raise InvalidArgumentError(
            f"a sharded model's name must end in {format.suffixes[0]}", uri=target.uri
        )


def _require_own_name(target: Location) -> None:
    """Refuse a name that stands for one file of another checkpoint, such as ``m.index``."""
    name, stem = target.name, target.name.rpartition(".")[0]
    for layout in registry.layouts(installed=False):
        if owner := layout.owner(name):
            other = owner.checkpoint
        elif layout.is_manifest(name):
            other = layout.checkpoint_name(name)
        else:
            other = stem if name in layout.companions(stem) else name
        if other != name:
            ending = name.removeprefix(other)
            raise InvalidArgumentError(
                f"a checkpoint's name should not end in {ending}: leave that out, since it stands "
                f"for one file of the checkpoint {other!r}",
                uri=target.uri,
            )


def _require_unhidden(target: Location, format: Format, survey: Survey) -> None:
    """Refuse a name that is another format's checkpoint, or one shard of a model."""
    for layout in registry.layouts(installed=False):
        if layout.shares_files and survey.get(target.name) and registry.is_claimed(target.name):
            lists = Survey(target.parent).listed_by_manifests(layout, but="")
            manifest = lists.get(target.name)
            if manifest and layout.checkpoint_name(manifest) != target.name:
                raise FailedPreconditionError(
                    f"this is one shard of the model that {manifest} lists, which would no longer "
                    "open; name the whole model",
                    uri=target.uri,
                )
    rival = None
    if format.layout and not format.layout.has_single_file:
        # A prefix is no file, and readers try a file first only if its name is that of a format.
        if registry.is_claimed(target.name):
            with suppress(PermissionDeniedError):
                if found := registry.detect(probe_at(target, is_likely=True)):
                    found.close()
                    rival = found.format if found.format.name != format.name else None
    elif registry.V2.layout and survey.among(registry.V2.layout.manifest_names(target.name)):
        rival = registry.V2
    if rival:
        raise FailedPreconditionError(
            f"a checkpoint in the {rival.name} format has this name, and would still be opened; "
            "delete it, or choose another name or format",
            uri=target.uri,
        )
