"""Tells the three kinds of folder apart. Any file of one stands for all of it.

Usually one ``.metadata`` lists the data files. A save without collectives leaves a
``__RANK.metadata`` for each rank. The writer for Hugging Face leaves only safetensors files.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from tensorvfs.checkpoint.formats.contract import Format, Index, Match
from tensorvfs.checkpoint.formats.layout import NO_STAMP, STAMP_SIZE, Layout, Owner, fresh_tags
from tensorvfs.checkpoint.formats.probe import Probe, location_of
from tensorvfs.checkpoint.model.faults import MissingShardError
from tensorvfs.errors import PermissionDeniedError

METADATA = ".metadata"
RANK_METADATA = re.compile(r"__(\d{1,9})\.metadata")
DATA_FILE = re.compile(r"__(\d{1,9})_\d+\.distcp")
PIECES_FILE = re.compile(r"shard-(\d{5})-model-\d{5}-of-\d{5}\.safetensors")

_MARKS = re.compile(rb"\x80[\x02-\x05].*(torch\.distributed\.|state_dict_metadata)", re.DOTALL)
_TAGGED = re.compile(r"__\d+-(?!\d{8})([0-9a-f]{8})\.distcp")
_STAMP_MARK = b"tvfs"
_EXPORTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")


class DcpLayout(Layout):
    """The metadata gives its data files' names, which may be any. A stamp follows its pickle."""

    needs_companions = True

    def is_manifest(self, name: str) -> bool:
        return name == METADATA or bool(RANK_METADATA.fullmatch(name))

    def files(self, checkpoint: str, manifest: bytes) -> Sequence[str]:
        from tensorvfs.checkpoint.formats.dcp.metadata import parse_metadata

        return parse_metadata(manifest).files()

    def common_start(self, checkpoint: str) -> str:
        return "__"

    def companions(self, checkpoint: str) -> Sequence[str]:
        """Megatron and Lightning keep what is not sharded in files of their own."""
        return ("common.pt", "metadata.json", "meta.pt") if checkpoint == METADATA else ()

    def fresh_names(
        self, checkpoint: str, files: Sequence[str], seed: bytes
    ) -> Iterable[list[str]]:
        # ``renamed`` goes by the text alone, so these must be names that no tensor would have.
        is_usual = checkpoint == METADATA and all(name.endswith(".distcp") for name in files)
        for tag in fresh_tags(seed) if is_usual else ():
            yield [f"__{number}-{tag}.distcp" for number in range(len(files))]

    def renamed(self, manifest: bytes, old: Sequence[str], new: Sequence[str]) -> bytes:
        from tensorvfs.checkpoint.formats.dcp.metadata import with_file_names

        return with_file_names(manifest, dict(zip(old, new, strict=True)))

    def owner(self, name: str) -> Owner | None:
        tagged = _TAGGED.fullmatch(name)
        return Owner(METADATA, int(tagged[1], 16)) if tagged else None

    def stamp(self, manifest: bytes) -> bytes:
        return (
            manifest[-STAMP_SIZE - len(_STAMP_MARK) : -len(_STAMP_MARK)]
            if manifest.endswith(_STAMP_MARK)
            else NO_STAMP
        )

    def stamped(self, manifest: bytes, stamp: bytes) -> bytes:
        if manifest.endswith(_STAMP_MARK):  # A pickle itself ends in a full stop.
            manifest = manifest[: -STAMP_SIZE - len(_STAMP_MARK)]
        return manifest if stamp == NO_STAMP else manifest + stamp + _STAMP_MARK


class DcpFormat(Format):
    name = "dcp"
    suffixes = (".distcp", ".safetensors")
    layout = DcpLayout()
    is_folder = True
    commit_marks = ("__*.metadata", "shard-00001-model-*.safetensors")

    def detect(self, probe: Probe) -> Match | None:
        if not probe.name:
            # A folder that its model was exported to stands for that model.
            is_exported = any(name in (probe.listed or ()) for name in _EXPORTS)
            return None if is_exported else _in_folder(probe)
        if PIECES_FILE.fullmatch(probe.name):
            return Match(probe.sibling("")) if _has_pieces(probe) else None
        if probe.name.endswith(".distcp"):
            return _in_folder(probe.sibling("")) if probe.is_file else None
        return Match(probe) if probe.name.endswith(METADATA) and _MARKS.match(probe.head) else None

    def open(self, match: Match) -> Index:
        from tensorvfs.checkpoint.formats.dcp import index

        if (probe := match.probe).name:
            return index.open_listed(probe, self.layout, bool(RANK_METADATA.fullmatch(probe.name)))
        names = _names_in(probe)
        if not (listings := _by_rank(RANK_METADATA, names)):
            pieces = _by_rank(PIECES_FILE, names)
            found = index.PiecesIndex(probe, [name for _, name in pieces])
            if {rank for rank, _ in pieces} == {1}:
                warnings.warn(
                    f"{location_of(probe)} holds only the first rank's files; if more ranks took "
                    "part in the save, its tensors are only pieces",
                    stacklevel=2,
                )
            return found
        finished = {rank for rank, _ in listings}
        for rank, _ in _by_rank(DATA_FILE, names):
            if rank not in finished:
                raise _unfinished(probe, f"__{rank}{METADATA}")
        return index.open_merged([probe.sibling(name) for _, name in listings], self.layout)


def deciding_files(names: Collection[str]) -> list[str]:
    """Tell by names alone which files make a folder open in this format."""
    if any(name in names for name in _EXPORTS):
        return []
    if METADATA in names and any(name.endswith(".distcp") for name in names):
        return [METADATA]
    return [name for _, name in _by_rank(RANK_METADATA, names) or _by_rank(PIECES_FILE, names)]


def _by_rank(pattern: re.Pattern[str], names: Collection[str]) -> list[tuple[int, str]]:
    return sorted((int(match[1]), match[0]) for match in map(pattern.fullmatch, names) if match)


def _in_folder(folder: Probe) -> Match | None:
    metadata = folder.sibling(METADATA)
    with suppress(PermissionDeniedError):  # As a bucket may answer for a missing name.
        if _MARKS.match(metadata.head):
            return Match(metadata)
    names = _names_in(folder)
    has_data = any(name.endswith(".distcp") for name in names)
    if has_data and METADATA in names:
        return Match(metadata)  # It is damaged, as opening it will tell.
    if _by_rank(RANK_METADATA, names):
        return Match(folder)
    if has_data:
        raise _unfinished(folder, METADATA)
    pieces = _by_rank(PIECES_FILE, names)
    return Match(folder) if pieces and _has_pieces(folder.sibling(pieces[0][1])) else None


def _names_in(folder: Probe) -> Collection[str]:
    with suppress(PermissionDeniedError):
        return folder.siblings() if folder.listed is None else folder.listed
    return ()


def _has_pieces(file: Probe) -> bool:
    """Tell whether a file with a rank's name is one. An index beside it makes it a plain shard."""
    return file.is_file and not file.sibling(_EXPORTS[1]).is_file


def _unfinished(folder: Probe, name: str) -> MissingShardError:
    return MissingShardError(
        f"this save of torch.distributed.checkpoint has not finished, or has lost its {name}",
        operation="load_checkpoint",
        uri=location_of(folder).uri,
    )
