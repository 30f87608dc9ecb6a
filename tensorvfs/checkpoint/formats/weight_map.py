"""The layout of a model whose shards a JSON ``weight_map`` lists, as Hugging Face and Keras write.

A stamp is a last line of 128 spaces and tabs, which means nothing to any JSON parser.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tensorvfs.checkpoint.formats.layout import NO_STAMP, STAMP_SIZE, Layout, Owner, fresh_tags
from tensorvfs.checkpoint.model.faults import Malformed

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


def parse_weight_map(content: bytes) -> dict[str, list[str]]:
    """Return the shards of each key."""
    try:
        weight_map: dict[str, Any] = json.loads(content.decode("utf-8-sig"))["weight_map"]
        homes = {key: [at] if isinstance(at, str) else [*at] for key, at in weight_map.items()}
        shards = shards_in(homes)
        outside = [
            name for name in shards if name in ("", ".", "..") or re.search(r"[/\\\0]", name)
        ]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise Malformed(f"not a sound index of shards: {error!r}") from error
    if outside:
        raise Malformed(f"its shard {outside[0]!r} is not the name of a file beside it")
    return homes


def shards_in(homes: Mapping[str, list[str]]) -> list[str]:
    return sorted({name for names in homes.values() for name in names})


def encode_weight_map(homes: Mapping[str, str], total_size: int) -> bytes:
    index = {"metadata": {"total_size": total_size}, "weight_map": homes}
    return json.dumps(index, indent=2).encode() + b"\n"


def is_numbered_shard(name: str) -> bool:
    """Tell whether a file is named as one of several, and so is no model by itself."""
    return bool(_NUMBERED.fullmatch(name))


def is_tagged(name: str) -> bool:
    """Tell whether a shard has a random name, which no other data will ever have."""
    return bool(_TAGGED.fullmatch(name))


class WeightMapLayout(Layout):
    has_single_file = True

    def is_manifest(self, name: str) -> bool:
        return name.endswith(".json") and bool(_ANY_INDEX.fullmatch(name))

    def files(self, checkpoint: str, manifest: bytes) -> list[str]:
        return shards_in(parse_weight_map(manifest))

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
