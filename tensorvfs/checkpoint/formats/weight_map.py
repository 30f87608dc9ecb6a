"""A model that is one file, or shards that a JSON ``weight_map`` lists, as in Hugging Face's.

A stamp is a last line of 128 spaces and tabs, which means nothing to any JSON parser.
"""

from __future__ import annotations

import json
import os
import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint.formats import foreign
from tensorvfs.checkpoint.formats.contract import Format, Index, Leaf, Match, ReadRanges
from tensorvfs.checkpoint.formats.layout import (
    MAX_MANIFEST_BYTES,
    NO_STAMP,
    STAMP_SIZE,
    Layout,
    Owner,
    fresh_tags,
)
from tensorvfs.checkpoint.formats.probe import (
    Probe,
    are_back,
    files_of,
    hints_of,
    location_of,
    look,
    overtaken,
    require_file,
)
from tensorvfs.checkpoint.model.chunks import Chunk, HasPlainValues
from tensorvfs.checkpoint.model.faults import Malformed, MissingShardError
from tensorvfs.errors import PermissionDeniedError
from tensorvfs.filesystem_api.versions import is_same_version

_WEIGHTS = r"\.(?:safetensors|sft|bin|pt|pth|h5|hdf5|msgpack)"
_ANY_INDEX = re.compile(r"(?:.*[._-])?index(?:[._-].*)?\.json|.+\.weights\.json", re.I | re.S)
_SPELLINGS = [
    (re.compile(rf"(.+{_WEIGHTS})\.index\.json", re.S), r"\1"),
    (re.compile(rf"(.+)({_WEIGHTS})\.index(\.[^.]+)\.json", re.S), r"\1\3\2"),
    (re.compile(rf"(.+)({_WEIGHTS})(\.[^.]+)\.index\.json", re.S), r"\1\3\2"),
    (re.compile(r"(.+\.weights)\.json", re.S), r"\1.h5"),
]
"""From an index's name to its model's. The middle two are those of a variant, such as fp16."""
_TAGGED = re.compile(r"(.+)-\d+-of-\d+-(?!\d{8})([0-9a-f]{8})(\.\w+)?", re.S)
_NUMBERED = re.compile(rf".+[-_.]\d+-of-\d+.*{_WEIGHTS}|.+_\d{{5}}\.weights\.h5", re.S)
_STAMP = re.compile(rb"\n([ \t]{%d})\n\Z" % (8 * STAMP_SIZE))
_TO_BITS, _FROM_BITS = bytes.maketrans(b" \t", b"01"), bytes.maketrans(b"01", b" \t")
_VARIANT_BASES = ("model", "pytorch_model", "diffusion_pytorch_model")


def _parse(content: bytes) -> dict[str, list[str]]:
    """Return the shards of each key."""
    try:
        weight_map: dict[str, Any] = json.loads(content.decode("utf-8-sig"))["weight_map"]
        homes = {key: [at] if isinstance(at, str) else [*at] for key, at in weight_map.items()}
        shards = _shards_in(homes)
        outside = [
            name for name in shards if name in ("", ".", "..") or re.search(r"[/\\\0]", name)
        ]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise Malformed(f"not a sound index of shards: {error!r}") from error
    if outside:
        raise Malformed(f"its shard {outside[0]!r} is not the name of a file beside it")
    return homes


def _shards_in(homes: Mapping[str, list[str]]) -> list[str]:
    return sorted({name for names in homes.values() for name in names})


def encode_weight_map(homes: Mapping[str, str], total_size: int) -> bytes:
    index = {"metadata": {"total_size": total_size}, "weight_map": homes}
    return json.dumps(index, indent=2).encode() + b"\n"


def is_numbered_shard(name: str) -> bool:
    """Tell whether a file is named as one of several, and so is no model by itself."""
    return bool(_NUMBERED.fullmatch(name))


def shards_named_for(model: str, names: Iterable[str]) -> list[str]:
    """Guess a model's shards, for when its index cannot be read."""
    stem, suffix = os.path.splitext(model)
    named = (name for name in names if name.startswith(f"{stem}-") and name.endswith(suffix))
    return list(filter(is_numbered_shard, named))


class WeightMapLayout(Layout):
    has_single_file = True

    def is_manifest(self, name: str) -> bool:
        return name.endswith(".json") and bool(_ANY_INDEX.fullmatch(name))

    def files(self, checkpoint: str, manifest: bytes) -> list[str]:
        return _shards_in(_parse(manifest))

    def checkpoint_name(self, manifest: str) -> str:
        matches = ((pattern.fullmatch(manifest), name) for pattern, name in _SPELLINGS)
        return next((match.expand(name) for match, name in matches if match), manifest)

    def manifest_names(self, checkpoint: str) -> list[str]:
        if checkpoint.endswith(".json"):
            return [checkpoint]
        stem, suffix = os.path.splitext(checkpoint)
        names = [f"{stem}.json"] if checkpoint.endswith(".weights.h5") else []
        names.append(f"{checkpoint}.index.json")
        base, variant = os.path.splitext(stem)
        if variant:
            names += [f"{base}{suffix}.index{variant}.json", f"{base}{suffix}{variant}.index.json"]
        if variant and base in _VARIANT_BASES and not checkpoint.endswith(".h5"):
            names.insert(0, names.pop(1))  # The only spelling that Hugging Face's loaders try.
        return names

    def common_start(self, checkpoint: str) -> str:
        return os.path.splitext(os.path.splitext(checkpoint)[0])[0]

    def names(self, checkpoint: str, count: int) -> list[str] | None:
        if checkpoint.endswith(".json"):
            return None
        if checkpoint.endswith(ending := ".weights.h5"):
            return [f"{checkpoint.removesuffix(ending)}_{n:05}{ending}" for n in range(count)]
        stem, suffix = os.path.splitext(checkpoint)
        return [f"{stem}-{n:05}-of-{count:05}{suffix}" for n in range(1, count + 1)]

    def fresh_names(
        self, checkpoint: str, files: Sequence[str], seed: bytes
    ) -> Iterable[list[str]]:
        is_odd = checkpoint.endswith(".json")
        stem, suffix = (checkpoint, "") if is_odd else os.path.splitext(checkpoint)
        for tag in fresh_tags(seed):
            yield [
                f"{stem}-{n:05}-of-{len(files):05}-{tag}{suffix or os.path.splitext(name)[1]}"
                for n, name in enumerate(files, 1)
            ]

    def renamed(self, manifest: bytes, old: Sequence[str], new: Sequence[str]) -> bytes:
        if list(old) == list(new):
            return manifest
        content, names = json.loads(manifest), dict(zip(old, new, strict=True))
        content["weight_map"] = {
            key: names[at] if isinstance(at, str) else [names[each] for each in at]
            for key, at in content["weight_map"].items()
        }
        return json.dumps(content, indent=2).encode() + b"\n"

    def manifest_for(self, single: str, size: int, tensors: Collection[str]) -> bytes:
        """List the file's tensors too, since some libraries prefer an index to the file."""
        return encode_weight_map(dict.fromkeys(tensors or [""], single), size)

    def owner(self, name: str) -> Owner | None:
        if not (tagged := _TAGGED.fullmatch(name)):
            return None
        stem, tag, suffix = tagged.groups("")
        if not (self.is_manifest(stem) or re.fullmatch(_WEIGHTS, suffix)):
            return None
        return Owner(stem if self.is_manifest(stem) else stem + suffix, int(tag, 16))

    def stamp(self, manifest: bytes) -> bytes:
        line = _STAMP.search(manifest[-10 * STAMP_SIZE :])
        return int(line[1].translate(_TO_BITS), 2).to_bytes(STAMP_SIZE) if line else NO_STAMP

    def stamped(self, manifest: bytes, stamp: bytes) -> bytes:
        if self.stamp(manifest) != NO_STAMP:
            manifest = manifest[: -8 * STAMP_SIZE - 2]
        bits = f"{int.from_bytes(stamp):0{8 * STAMP_SIZE}b}".encode()
        return (
            manifest if stamp == NO_STAMP else b"%s\n%s\n" % (manifest, bits.translate(_FROM_BITS))
        )

    def listed_by_renamed(
        self, names: Collection[str], read: Callable[[str], bytes]
    ) -> Container[str]:
        """An index may have been renamed or copied, as to ``best.json`` or ``x.index.json.bak``."""
        listed: set[str] = set()
        for name in names:
            if ".json" in name and not self.owner(name):
                with suppress(Malformed):
                    listed.update(self.files(name, read(name)))
        return listed


WEIGHT_MAP = WeightMapLayout()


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
        homes = _parse(content)
        names = _shards_in(homes)
        probes, threads = list(map(probe.sibling, names)), hints_of(probe).parallelism
        try:
            indexes = map_all(self._open_shard, probes, threads)
        except MissingShardError:
            _require_unchanged(probe)
            if are_back(map(location_of, probes), threads):
                raise overtaken(location_of(probe)) from None
            raise
        if not all(map(_TAGGED.fullmatch, names)):  # A copy may have reused any other name.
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
        require_file(shard, "this shard of the model is missing")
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
        self.unlisted = {
            tensor for tensor, shard in self._owners.items() if tensor in shard.unlisted
        } - homes.keys()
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
