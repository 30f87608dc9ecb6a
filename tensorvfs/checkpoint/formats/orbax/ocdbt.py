"""Lists an OCDBT, the B-tree in which TensorStore packs many small files into few.

The format is specified at https://google.github.io/tensorstore/kvstore/ocdbt/.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorvfs.base.crc32c import crc32c
from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint.formats.codecs import unzstd
from tensorvfs.checkpoint.formats.probe import Probe, hints_of, inside
from tensorvfs.checkpoint.formats.wire import read_varint
from tensorvfs.checkpoint.model.faults import CHECKSUM_FAILS, Altered, CutShort, Malformed
from tensorvfs.errors import UnimplementedError
from tensorvfs.filesystem_api.files import Bytes

MANIFEST = "manifest.ocdbt"
MAX_NODE_BYTES = 256 << 20
MAX_TREE_BYTES = 1 << 30
"""For all nodes once decompressed, with their keys and paths written out."""
_MANIFEST_MAGIC, _NODE_MAGIC = bytes.fromhex("0cdb3a2a"), bytes.fromhex("0cdb20de")
_STRING_OVERHEAD = 100
_EMPTY_TREE = 2**64 - 1


class Extent(NamedTuple):
    """Some bytes of one of the checkpoint's files."""

    file: str
    offset: int
    size: int


class _File(NamedTuple):
    path: str
    base: bytes
    """What the paths in a node of this file are relative to."""


class _Node(NamedTuple):
    file: _File
    offset: int
    size: int
    height: int
    prefix: bytes
    """What all keys below it start with, and leave out."""


class Tree:
    """The newest version of the database whose manifest is in ``folder``, such as ``state/``."""

    def __init__(self, probe: Probe, folder: str) -> None:
        self.values: dict[str, bytes | Extent] = {}
        """A small value lies in the tree itself."""
        self.files = {folder + MANIFEST}
        self._probe, self._folder, self._room = probe, folder, MAX_TREE_BYTES
        manifest = probe.sibling(folder + MANIFEST)
        with manifest.naming_faults():
            level = self._root(self._open(_read(manifest, 0, manifest.size), _MANIFEST_MAGIC))
        while level:
            for node in level:
                self._spend(node.size)
            stored = map_all(self._fetch, level, hints_of(probe).parallelism)
            nodes, level = level, []
            for node, content in zip(nodes, stored, strict=True):
                with probe.sibling(node.file.path).naming_faults():
                    level += self._enter(node, self._open(content, _NODE_MAGIC))

    def _fetch(self, node: _Node) -> bytes:
        self.files.add(node.file.path)
        file = self._probe.sibling(node.file.path)
        with file.naming_faults():
            return _read(file.required(), node.offset, node.size)

    def _open(self, stored: bytes, magic: bytes) -> _Reader:
        """Check the frame that manifests and nodes share, and return what is in it."""
        if not stored.startswith(magic):
            raise Malformed("it is not the part of an OCDBT that it should be")
        if int.from_bytes(stored[4:12], "little") != len(stored):
            raise CutShort("a part of the OCDBT is not as long as it says")
        if crc32c(stored[:-4]) != int.from_bytes(stored[-4:], "little"):
            raise Altered(f"a part of the OCDBT {CHECKSUM_FAILS}")
        frame = _Reader(stored[12:-4])
        version, compression = frame.numbers(2)
        if version or compression > 1:
            raise UnimplementedError(f"its OCDBT has version {version}, compression {compression}")
        body = frame.rest()
        if compression:
            body = unzstd(body, MAX_NODE_BYTES)
        self._spend(len(body))
        return _Reader(body)

    def _root(self, manifest: _Reader) -> list[_Node]:
        manifest.take(16)  # The database's identifier.
        if manifest.number():
            raise UnimplementedError("its OCDBT has numbered manifests, which Orbax does not write")
        manifest.numbers(2)  # The largest inline value and node.
        manifest.take(1)  # The arity of the tree of versions.
        manifest.take(4 if manifest.number() else 0)  # The level of compression.
        table = self._file_table(manifest, b"")
        count = manifest.number()
        manifest.numbers(count)  # Generations.
        heights = manifest.take(count)
        files, offsets, sizes = (manifest.numbers(count) for _ in range(3))
        if not count or sizes[-1] == _EMPTY_TREE:
            return []
        return [_Node(_chosen(table, files[-1]), offsets[-1], sizes[-1], heights[-1], b"")]

    def _enter(self, node: _Node, body: _Reader) -> list[_Node]:
        """Note a leaf's values, or return an interior node's children."""
        if body.take(1)[0] != node.height:
            raise Malformed("a node of the OCDBT is not at the height that it says")
        table = self._file_table(body, node.file.base)
        keys, shared = self._strings(body, node.prefix, has_lengths=node.height > 0)
        if node.height:
            columns = [body.numbers(len(keys)) for _ in range(3)]
            return [
                _Node(_chosen(table, file), offset, size, node.height - 1, key[:length])
                for key, length, file, offset, size in zip(keys, shared, *columns, strict=True)
            ]
        sizes, kinds = body.numbers(len(keys)), body.numbers(len(keys))
        outside = sum(map(bool, kinds))
        places = zip(body.numbers(outside), body.numbers(outside), strict=True)
        for key, size, is_outside in zip(keys, sizes, kinds, strict=True):
            if is_outside:
                file, offset = next(places)
                self.files.add(path := _chosen(table, file).path)
                self.values[_text(key)] = Extent(path, offset, size)
            else:
                self.values[_text(key)] = body.take(size)
        return []

    def _file_table(self, body: _Reader, base: bytes) -> list[_File]:
        paths, bases = self._strings(body, base, has_lengths=True)
        return [
            _File(self._folder + inside(_text(path)) if path else "", path[:length])
            for path, length in zip(paths, bases, strict=True)
        ]

    def _strings(
        self, body: _Reader, start: bytes, has_lengths: bool
    ) -> tuple[list[bytes], list[int]]:
        """Read strings that share prefixes, and a length for each. Both include ``start``."""
        count = body.number()
        self._spend(count * (len(start) + _STRING_OVERHEAD))
        shared, own = [0, *body.numbers(max(count - 1, 0))], body.numbers(count)
        lengths = body.numbers(count if has_lengths else 0)
        self._spend(sum(shared))
        strings, previous = [], b""
        for kept, added in zip(shared, own, strict=False):
            previous = previous[:kept] + body.take(added)
            strings.append(start + previous)
        return strings, [len(start) + length for length in lengths]

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise Malformed("its OCDBT passes the limit of 1 GiB for an index")


class _Reader:
    def __init__(self, content: Bytes) -> None:
        self._content, self._position = content, 0

    def number(self) -> int:
        value, self._position = read_varint(self._content, self._position)
        return value

    def numbers(self, count: int) -> list[int]:
        return [self.number() for _ in range(count)]

    def take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if self._position > len(self._content):
            raise Malformed("a part of the OCDBT ends too early")
        return bytes(self._content[start : self._position])

    def rest(self) -> Bytes:
        return self._content[self._position :]


def _read(file: Probe, offset: int, size: int) -> bytes:
    if size > MAX_NODE_BYTES:
        raise Malformed("it passes the limit of 256 MiB for a node of an OCDBT")
    return file.read(offset, size)


def _chosen(table: Sequence[_File], number: int) -> _File:
    if number >= len(table) or not table[number].path:
        raise Malformed("the OCDBT refers to a file that it does not name")
    return table[number]


def _text(name: bytes) -> str:
    return name.decode(errors="replace")
