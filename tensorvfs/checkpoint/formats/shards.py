"""Reads a model that is one file, or several that a JSON ``weight_map`` lists."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint.formats import foreign
from tensorvfs.checkpoint.formats.contract import Format, Index, Leaf, Match, ReadRanges
from tensorvfs.checkpoint.formats.layout import MAX_MANIFEST_BYTES
from tensorvfs.checkpoint.formats.probe import (
    Probe,
    broken_link,
    files_of,
    hints_of,
    location_of,
    look,
    overtaken,
)
from tensorvfs.checkpoint.formats.weight_map import (
    WEIGHT_MAP,
    is_tagged,
    parse_weight_map,
    shards_in,
)
from tensorvfs.checkpoint.model.chunks import Chunk, HasPlainValues
from tensorvfs.checkpoint.model.faults import Malformed, MissingShardError
from tensorvfs.errors import PermissionDeniedError
from tensorvfs.filesystem_api.versions import is_same_version


class ShardableFormat(Format):
    """A format of single files, several of which may be listed as one model."""

    layout = WEIGHT_MAP
    listing_suffixes: tuple[str, ...]
    shard_suffixes: tuple[str, ...]
    lists_tensors = True
    """Whether the keys of a ``weight_map`` are the names of tensors."""

    @property
    def suffixes(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*self.shard_suffixes, *self.listing_suffixes)

    @abstractmethod
    def is_marked(self, probe: Probe) -> bool:
        """Tell whether a single file bears the format's marks."""

    @abstractmethod
    def open_file(self, probe: Probe) -> Index:
        """Read the index of a single file."""

    def detect(self, probe: Probe) -> Match | None:
        """Know a sharded model also by the name that it would have as one file."""
        if probe.is_file:
            return Match(probe) if self.is_marked(probe) or self._is_listing(probe) else None
        is_model = probe.name.endswith(self.shard_suffixes)
        for name in WEIGHT_MAP.manifest_names(probe.name) if is_model else ():
            with suppress(PermissionDeniedError):  # As a bucket may answer for a missing name.
                if self._is_listing(listing := probe.sibling(name)):
                    return Match(listing)
        return None

    def open(self, match: Match) -> Index:
        probe = match.probe
        if self.is_marked(probe):
            return self.open_file(probe)
        if probe.size > MAX_MANIFEST_BYTES:
            raise Malformed("it passes the limit of 100 MB for an index of shards")
        content = probe.read(0, probe.size)
        homes = parse_weight_map(content)
        names = shards_in(homes)
        try:
            indexes = map_all(
                self._open_shard, map(probe.sibling, names), hints_of(probe).parallelism
            )
        except MissingShardError:
            _require_unchanged(probe)
            raise
        if not all(map(is_tagged, names)):  # A copy may have put other shards under these names.
            _require_unchanged(probe)
        shards = dict(zip(names, indexes, strict=True))
        has_values = any(isinstance(shard, HasPlainValues) for shard in indexes)
        kind = _ShardedIndexWithValues if has_values else _ShardedIndex
        return kind(probe.name, content, shards, homes if self.lists_tensors else {})

    def _is_listing(self, probe: Probe) -> bool:
        if not re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"', probe.head):
            return False
        model = WEIGHT_MAP.checkpoint_name(probe.name.lower())
        if model.endswith(self.shard_suffixes) and model != probe.name.lower():
            return True
        first = re.search(rb'"weight_map"\s*:\s*\{\s*"[^"]*"\s*:[\s\[]*"([^"]*)"', probe.head)
        return bool(
            first and first[1].lower().endswith(tuple(map(str.encode, self.shard_suffixes)))
        )

    def _open_shard(self, shard: Probe) -> Index:
        if not shard.is_file:
            message = "this shard of the model is missing"
            raise broken_link(location_of(shard)) or MissingShardError(
                message, operation="load_checkpoint", uri=location_of(shard).uri
            )
        with shard.naming_faults():
            if not self.is_marked(shard):
                raise foreign.refusal(shard)
            return self.open_file(shard)


def _require_unchanged(listing: Probe) -> None:
    then, now = files_of(listing).statistics(listing.name), look(location_of(listing))
    # Every save of a model may have the same index, and so on S3 the same version.
    if not (now and is_same_version(then, now) and then.mtime_nsec == now.mtime_nsec):
        raise overtaken(location_of(listing)) from None


class _ShardedIndex(Index):
    def __init__(
        self, name: str, listing: bytes, shards: Mapping[str, Index], homes: Mapping[str, list[str]]
    ) -> None:
        self._shards = list(shards.values())
        self._owners: dict[str, Index] = {}
        for file, shard in shards.items():
            for tensor in shard.specs:
                if self._owners.setdefault(tensor, shard) is not shard and tensor not in homes:
                    raise Malformed(f"tensor {tensor!r} is in {file} and in another shard")
        for tensor, files in homes.items():
            if len(files) != 1 or tensor not in shards[files[0]].specs:
                raise Malformed(f"{' and '.join(files)} does not hold tensor {tensor!r}")
            self._owners[tensor] = shards[files[0]]
        self.specs = {tensor: shard.specs[tensor] for tensor, shard in self._owners.items()}
        self.files, self.listing = [*shards, name], listing
        self.metadata = {
            key: value for shard in self._shards[::-1] for key, value in shard.metadata.items()
        }
        self.crc = next((shard.crc for shard in self._shards if shard.crc), None)
        self.has_stale_checksums = any(shard.has_stale_checksums for shard in self._shards)
        self.shares_bytes = any(shard.shares_bytes for shard in self._shards)
        self.defers_checks = any(shard.defers_checks for shard in self._shards)

    def chunks(self, name: str) -> Sequence[Chunk]:
        return self._owners[name].chunks(name)

    def tree(self, read: ReadRanges) -> dict[str, Leaf]:
        """Each array is of the kind that its shard alone would give."""
        trees = {id(shard): shard.tree(read) for shard in self._shards}
        flat: dict[str, Leaf] = super().tree(read)
        for name in flat:
            tree = trees[id(self._owners[name])]
            if isinstance(tree, dict) and isinstance(tree.get(name), Leaf):
                flat[name] = Leaf(name, tree[name].kind)
        return flat

    def significant(self, listing: bytes) -> bytes:
        return listing.rstrip()  # Without its stamp.

    def stored_size(self, name: str) -> int | None:
        return self._owners[name].stored_size(name)

    def optimizer_state(self) -> Collection[str] | None:
        declared = [shard.optimizer_state() for shard in self._shards]
        if all(names is None for names in declared):
            return None
        return {name for names in declared for name in names or ()}


class _ShardedIndexWithValues(_ShardedIndex, HasPlainValues):
    def plain_values(self, read: ReadRanges) -> Mapping[str, Any]:
        """A name that an earlier shard has too gets its own shard's number."""
        values: dict[str, Any] = {}
        for number, shard in enumerate(self._shards, 1):
            own = shard.plain_values(read) if isinstance(shard, HasPlainValues) else {}
            values |= {f"{name}~{number}" if name in values else name: own[name] for name in own}
        return values
