"""Walks an HDF5 file's groups. No link is followed but a hard one, so no other file is opened."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py

from tensorvfs.checkpoint.formats.keras.datasets import Stretch, add_dataset
from tensorvfs.checkpoint.formats.probe import Probe, ProbeFile
from tensorvfs.checkpoint.formats.tensor_table import TensorTable
from tensorvfs.checkpoint.model.chunks import Checksum
from tensorvfs.checkpoint.model.faults import CutShort, Malformed
from tensorvfs.checkpoint.model.names import natural_order
from tensorvfs.errors import OpError

MAX_DEPTH = 200
_SMALL_FILE_BLOCKS = 16
_HEADER_SIZE = 4096  # A group's tree and names mostly follow its header within this.
_LINKS_AT_ONCE = 128


class _Link(NamedTuple):
    group: Any
    key: bytes
    name: str
    kind: int
    address: int


def list_datasets(
    table: TensorTable, probe: Probe, start: int, size: int, checksums: tuple[Checksum, ...]
) -> None:
    """Add every dataset of the HDF5 file that lies in this stretch."""
    file = ProbeFile(probe, start, size)
    if size <= _SMALL_FILE_BLOCKS * file.block_size:
        file.prefetch([(0, size)])
    try:
        with h5py.File(file, "r") as root:
            _walk(table, root["/"].id, file, Stretch(probe.name, start, size, checksums))
    except OpError:  # The filesystem's, which came through h5py.
        raise
    except (OSError, RuntimeError, ValueError, TypeError, LookupError, OverflowError) as error:
        raise (CutShort if "truncated file" in str(error) else Malformed)(error) from error
    table.specs = {name: table.specs[name] for name in sorted(table.specs, key=natural_order)}


def _walk(table: TensorTable, root: Any, file: ProbeFile, stretch: Stretch) -> None:
    """Go level by level, fetching a level's headers together: they lie between the tensors."""
    links, entered = list(_links(root, "")), {h5py.h5o.get_info(root).addr}
    datasets: dict[str, _Link] = {}
    soft: list[_Link] = []
    for _ in range(MAX_DEPTH):
        below: list[_Link] = []
        for place, link in enumerate(links):
            if not place % _LINKS_AT_ONCE:
                batch = links[place : place + _LINKS_AT_ONCE]
                file.prefetch((each.address, _HEADER_SIZE) for each in batch)
            if link.kind == h5py.h5l.TYPE_SOFT:
                soft.append(link)
            elif link.kind != h5py.h5l.TYPE_HARD:
                table.add_unreadable(link.name, "external link")
            elif isinstance(item := h5py.h5o.open(link.group, link.key), h5py.h5d.DatasetID):
                add_dataset(table, link.name, item, stretch)
                datasets[link.name] = link
            elif isinstance(item, h5py.h5g.GroupID):
                if link.address in entered:
                    table.add_unreadable(link.name, "link to a group")
                else:
                    entered.add(link.address)
                    below += _links(item, f"{link.name}/")
        if not (links := below):
            break
    else:
        raise Malformed(f"its groups pass the limit of {MAX_DEPTH} levels")
    for link in soft:  # By name alone: the library's own way may lead through an external link.
        path = posixpath.join(f"/{link.name}", "..", _text(link.group.links.get_val(link.key)))
        if target := datasets.get(posixpath.normpath(path).lstrip("/")):
            add_dataset(table, link.name, h5py.h5o.open(target.group, target.key), stretch)
        else:
            table.add_unreadable(link.name, "soft link")


def _links(group: Any, prefix: str) -> Iterator[_Link]:
    keys: list[bytes] = []
    group.links.iterate(keys.append)
    for key in keys:
        if b"/" in key:  # It would be taken as a path.
            raise Malformed(f"the name {_text(key)!r} has a slash")
        link = group.links.get_info(key)
        address = link.u if link.type == h5py.h5l.TYPE_HARD else 0
        yield _Link(group, key, prefix + _text(key), link.type, address)


def _text(key: bytes) -> str:
    return key.decode(errors="backslashreplace")
