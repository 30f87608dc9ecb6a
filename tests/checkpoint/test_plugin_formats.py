"""A plugin's format of several files is saved, copied and replaced as the built-in ones are."""

import json
import zlib

import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tools
from tensorvfs.checkpoint.formats import registry
from tensorvfs.format_api import (
    Chunk,
    Format,
    Index,
    Layout,
    Malformed,
    Match,
    Spec,
    Writer,
    dtype_named,
)
from tests.checkpoint.interleaving import tensors, value_at
from tests.files.support import contents, hooked, make


class ListedParts(Layout):
    def is_manifest(self, name):
        return name.endswith(".parts")

    def files(self, checkpoint, manifest):
        try:
            return list(json.loads(manifest)["parts"])
        except (ValueError, KeyError) as error:
            raise Malformed("it lists no parts") from error

    def names(self, checkpoint, count):
        return [f"{checkpoint}.{number}" for number in range(count)]


class RenamedParts(ListedParts):
    def fresh_names(self, checkpoint, files, seed):
        yield [f"{name}.{zlib.crc32(seed):x}" for name in files]

    def renamed(self, manifest, old, new):
        parts = json.loads(manifest)["parts"]
        return json.dumps({"parts": {b: parts[a] for a, b in zip(old, new, strict=True)}}).encode()


class PartsWriter(Writer):
    def refusal(self, piece, names):
        return None if piece.spec.dtype.size else "parts hold only numbers"

    def write(self, file, pieces, metadata):
        entries = {}
        for piece in reversed(pieces):  # Any order is right, if not the fastest.
            offset, content = file.tell(), b"".join(each.tobytes() for each in piece.arrays())
            file.append(content)
            dtype, shape = piece.spec
            entries[piece.name] = [dtype.name, shape, offset, len(content), zlib.crc32(content)]
        return entries

    def manifest(self, files):
        return json.dumps({"parts": files}).encode()


class PartsIndex(Index):
    crc = "crc32"

    def __init__(self, probe):
        self.listing = probe.read(0, probe.size)
        parts = json.loads(self.listing)["parts"]
        self.files, self._chunks = [*parts, probe.name], {}
        for file, entries in parts.items():
            for name, (dtype, shape, offset, size, crc) in entries.items():
                spec = Spec(dtype_named(dtype), tuple(shape))
                self._chunks[name] = Chunk(name, spec, file, offset, size, crc=crc)
        self.specs = {name: chunk.spec for name, chunk in self._chunks.items()}

    def chunks(self, name):
        return [self._chunks[name]]


class Parts(Format):
    name, suffixes = "parts", (".parts",)

    def detect(self, probe):
        return Match(probe) if probe.head.startswith(b'{"parts"') else None

    def open(self, match):
        return PartsIndex(match.probe)

    def writer(self):
        return PartsWriter()


@pytest.fixture
def parts(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    format = Parts()
    format.layout = RenamedParts()
    tv.register_format(format)
    return format


def test_it_is_written_by_its_suffix_or_name_and_replaced(parts, root):
    for value, limit in enumerate([None, 32, 32, None]):
        saved = tv.save_checkpoint(f"{root}/m.parts", tensors(value), max_shard_size=limit)
        assert tv.load_checkpoint(saved).format == "parts" and value_at(root) == value
        assert len(contents(root)) == (3 if limit else 2)
    assert tools.convert(saved, f"{root}/m2.parts", format="parts").num_shards == 1
    with pytest.raises(errors.InvalidArgumentError, match="only numbers"):
        tv.save_checkpoint(saved, {"words": ["a"]})


@pytest.mark.parametrize("layout", [RenamedParts, ListedParts])
def test_a_copy_never_shows_a_mix(parts, tmp_path, memory_root, layout):
    for value in (1, 2):
        tv.save_checkpoint(tmp_path / f"{value}/m.parts", tensors(value), max_shard_size=32)
    parts.layout, seen = layout(), []
    make(memory_root, contents(f"{tmp_path}/1"))

    def look(operation, path):
        exists = tv.gfile.exists(f"{memory_root}/m.parts")
        seen.append(value_at(f"{memory_root}/m.parts") if exists else None)

    with hooked(look) as view:
        tv.transfer.sync(tmp_path / "2", view(memory_root), jobs=1)
    assert contents(memory_root) == contents(f"{tmp_path}/2")
    assert list(dict.fromkeys(seen)) == ([1, 2] if layout is RenamedParts else [1, None, 2])
