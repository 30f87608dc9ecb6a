"""Takes over the shards of the last save whose values have not changed.

The index of an incremental save has a digest of each piece, and the version of each shard. Pieces
that were the same in the last save go into shards of their own. The next save links such a shard,
or has the store copy it, if all its pieces are still the same and it is the version written.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

from tensorvfs.checkpoint.commit.slots import Slot
from tensorvfs.checkpoint.formats.tensorflow.layout import INDEX_SUFFIX, V2_LAYOUT
from tensorvfs.checkpoint.formats.tensorflow.v2_writer import Entry, read_shards
from tensorvfs.checkpoint.formats.writer import pack
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.checkpoint.survey import Survey, read_manifest
from tensorvfs.checkpoint.training.shares import Offer
from tensorvfs.errors import OpError
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api.versions import content_version

_STEADY_SHARD_BYTES = 256 << 20
"""If one piece of a shard changes after all, the rest is sent again."""
_SMALL_BYTES = 64 << 10
"""Smaller pieces are kept apart, since counters and best losses change after standing still."""


class EarlierShard(NamedTuple):
    name: str
    entries: list[Entry]
    version: str | None
    """None if it is gone or has changed, or the filesystem cannot copy it in place."""


def earlier_shards(listing: Survey, name: str | None) -> list[EarlierShard]:
    """Describe a checkpoint's shards. There are none unless it is sound, and was incremental."""
    filesystem = listing.folder.filesystem
    can_link = filesystem.implements("link_file") or filesystem.implements("copy_file")
    index = read_manifest(listing.folder.child(name + INDEX_SUFFIX), V2_LAYOUT) if name else None
    with suppress(Malformed):
        if index and index.content and can_link:
            found = {
                file: content_version(each) for file, each in listing.among(index.files).items()
            }
            return [
                EarlierShard(file, entries, version if found.get(file) == version else None)
                for file, (version, entries) in zip(
                    index.files, read_shards(index.content), strict=False
                )
            ]
    return []


def arrange(
    pieces: Sequence[Sequence[Offer]], earlier: Sequence[EarlierShard], limit: int | None
) -> tuple[list[list[Offer]], list[tuple[list[Offer], EarlierShard]]]:
    """Share each rank's pieces out among files: those to write, and those to take over.

    The first to write is that of rank 0, even if it is empty.
    """
    offered = {_identity(each): each for own in pieces for each in own} if earlier else {}
    steady, taken, reused = set[Offer](), set[Offer](), []
    for shard in earlier:
        found = (offered.get(_identity(entry)) for entry in shard.entries if entry.digest)
        same = sorted(filter(None, found), key=attrgetter("number"))
        steady.update(same)
        is_unchanged = len(same) == len(shard.entries) and len({each.rank for each in same}) == 1
        if shard.version and is_unchanged and len(pack(same, limit)) == 1:
            reused.append((same, shard))
            taken.update(same)
    fresh: list[list[Offer]] = []
    steady_limit = min(limit or _STEADY_SHARD_BYTES, _STEADY_SHARD_BYTES)
    for own in pieces:
        changing = [each for each in own if each not in steady] if steady else own
        rest = [each for each in own if each in steady and each not in taken] if steady else []
        fresh += pack(changing, limit) if changing or not fresh else []
        for is_small in (True, False):
            kind = (each for each in rest if (each.size < _SMALL_BYTES) is is_small)
            fresh += filter(None, pack(kind, steady_limit))
    return fresh, reused


def link(slot: Slot, folder: Location, name: str, version: str) -> bool:
    """Fill a slot from an earlier shard. If that is not the version meant, the slot stays open."""
    try:
        slot.link(source := folder.child(name))
        if (now := source.stat_if_exists()) and content_version(now) == version:
            return True
    except OpError:
        pass  # It is gone or archived, or copying is denied. Writing will tell of any real fault.
    slot.replaces, slot.filled = slot.filled, None
    return False


def _identity(piece: Offer | Entry) -> tuple[object, ...]:
    return piece.name, piece.spec, piece.box, piece.digest
