"""Finds where the chunks of an Orbax item's zarr arrays lie: in an OCDBT, or in plain files."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint.formats.orbax import ocdbt, zarr
from tensorvfs.checkpoint.formats.orbax.ocdbt import Extent
from tensorvfs.checkpoint.formats.probe import Probe, files_of, hints_of, inside
from tensorvfs.checkpoint.model.boxes import Box
from tensorvfs.checkpoint.model.chunks import Chunk, Spec
from tensorvfs.checkpoint.model.dtypes import foreign
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.errors import PermissionDeniedError, UnimplementedError

MAX_CHUNKS = 2_000_000
MAX_JSON_BYTES = 100_000_000
_LARGEST_HEADER = 1 << 20


class Found(NamedTuple):
    spec: Spec
    chunks: list[Chunk]
    fault: str | None = None


class Store:
    """zarr's keys and values in one folder, such as ``state/``."""

    def __init__(self, probe: Probe, folder: str, anchor: str) -> None:
        self.files: set[str] = set()
        """Those that values were found in."""
        self._probe, self._folder, self._anchor = probe, folder, anchor
        self._has_gaps = False
        self._values: Mapping[str, bytes | Extent] | None
        if probe.sibling(folder + ocdbt.MANIFEST).is_file:
            tree = ocdbt.Tree(probe, folder)
            self._values, self.files = tree.values, tree.files
        else:
            self._values = self._listed()

    @property
    def size(self) -> int:
        """The bytes that hold the arrays found, which bound how large those may be."""
        if self._values is None or self._has_gaps:  # No later check would bound the zeros.
            return sum(self._probe.sibling(name).size for name in self.files)
        values = self._values.values()
        return sum(each.size if isinstance(each, Extent) else len(each) for each in values)

    def arrays(self, keys: Mapping[str, str], may_omit: bool) -> dict[str, Found]:
        """Find tensors, given each one's name in the store. One that is damaged says why."""
        threads = hints_of(self._probe).parallelism
        found = map_all(lambda key: self._header(key, may_omit), keys.values(), threads)
        headers = dict(zip(keys, found, strict=True))
        if sum(each.chunk_count for each in found if isinstance(each, zarr.Zarr)) > MAX_CHUNKS:
            raise Malformed(f"its arrays pass the limit of {MAX_CHUNKS:,} chunks")
        return {
            name: Found(Spec(foreign("unknown"), ()), [], header)
            if isinstance(header, str)
            else self._array(name, keys[name], header)
            for name, header in headers.items()
        }

    def _header(self, key: str, may_omit: bool) -> zarr.Zarr | str:
        try:
            values = (self._find(f"{key}/{name}") for name in zarr.HEADERS)
            if (value := next((each for each in values if each is not None), None)) is None:
                return "its zarr header is missing"
            if isinstance(value, Extent):
                if value.size > _LARGEST_HEADER:
                    return "its zarr header passes the limit of 1 MiB"
                value = self._probe.sibling(value.file).required().read(value.offset, value.size)
            return zarr.parse_header(parse_json(value), may_omit)
        except Malformed as fault:
            return str(fault)

    def _array(self, name: str, key: str, header: zarr.Zarr) -> Found:
        def chunk(box: Box, value: bytes | Extent | None) -> Chunk:
            if isinstance(value, Extent):
                return Chunk(name, header.spec, *value, box, codec=header)
            codec = zarr.Zeros() if value is None else header.holding(value)
            return Chunk(name, header.spec, self._anchor, 0, 0, box, codec=codec)

        boxes = {f"{key}/{part}": box for part, box in header.grid()}
        values = dict(zip(boxes, self._find_all(list(boxes)), strict=True))
        lost = next((key for key, value in values.items() if value is None), None)
        if lost and not (header.may_omit and header.fills_with_zeros):
            return Found(header.spec, [], f"its chunk {lost} is missing")
        self._has_gaps |= lost is not None
        return Found(header.spec, list(map(chunk, boxes.values(), values.values())))

    def _find_all(self, keys: Sequence[str]) -> list[bytes | Extent | None]:
        threads = hints_of(self._probe).parallelism if self._values is None else 1
        return map_all(self._find, keys, threads)

    def _find(self, key: str) -> bytes | Extent | None:
        if self._values is None:
            file = self._probe.sibling(self._folder + inside(key))
            value: bytes | Extent | None = Extent(file.name, 0, file.size) if file.is_file else None
        else:
            value = self._values.get(key)
        if isinstance(value, Extent):
            self.files.add(value.file)
        return value

    def _listed(self) -> dict[str, Extent] | None:
        """List the files at once, and hold each to that version. None if each needs a look."""
        files = files_of(self._probe)
        top = files.folder.child(self._folder[:-1]) if self._folder else files.folder
        entries = {}
        with suppress(UnimplementedError, PermissionDeniedError):
            entries = dict(top.filesystem.scan(top.path, recursive=True))
        if not entries or any(each.is_symlink for each in entries.values()):
            return None
        values = {}
        for key, each in entries.items():
            if not each.is_directory:
                seen = files.versions.setdefault(self._folder + key, each)
                values[key] = Extent(self._folder + key, 0, seen.length)
        return values


def read_json(file: Probe) -> Any:
    with file.naming_faults():
        if file.required().size > MAX_JSON_BYTES:
            raise Malformed("it passes the limit of 100 MB for Orbax's metadata")
        return parse_json(file.read(0, file.size))


def parse_json(content: bytes) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise Malformed(f"its JSON is damaged: {error}") from error
