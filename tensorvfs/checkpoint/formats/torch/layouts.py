"""Where the pickle and the storages lie, in the zip layout and in the legacy one."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorvfs.checkpoint.formats import foreign, zips
from tensorvfs.checkpoint.formats.probe import Probe
from tensorvfs.checkpoint.formats.torch import pickles
from tensorvfs.checkpoint.formats.torch.pickles import MAX_PICKLE_BYTES
from tensorvfs.checkpoint.formats.torch.tensors import Storage, storage_of
from tensorvfs.checkpoint.model.faults import CutShort, Malformed
from tensorvfs.filesystem_api.files import Bytes

if TYPE_CHECKING:
    from zipfile import ZipInfo

_TOO_LARGE = f"its pickle passes the limit of {MAX_PICKLE_BYTES >> 20} MiB"
_TORCHS_MEMBERS = ("data.pkl", "byteorder", "archive_format")
_FIRST_READ = 256 << 10
_COUNT_SIZE = 8
_ALIGNMENT = 64
_HAS_DESCRIPTOR = 8
_DESCRIPTOR_SIZES = (16, 24)  # Without zip64, and with it.


class Place(NamedTuple):
    """Where a storage lies."""

    offset: int
    size: int
    member: ZipInfo | None = None


class Archive(NamedTuple):
    root: Any
    """The parsed pickle."""
    places: dict[str, Place]
    """By the storages' keys."""
    is_big_endian: bool = False
    is_pickle_checked: bool = False


def read_zip(probe: Probe) -> Archive:
    listed = sorted(zips.members(probe), key=lambda member: member.header_offset)
    names = [each.filename for each in listed]
    # An archive that holds a PyTorch file uncompressed bears that file's marks too.
    is_torchs = any(name.partition("/")[2] in _TORCHS_MEMBERS for name in names)
    if not is_torchs and (fault := foreign.zip_of_weights(probe, names)):
        raise fault
    if not listed or (listed[0].header_offset and not zips.starts_with_folder(probe)):
        raise foreign.not_read("several archives in a row, as torch.distributed.checkpoint writes")
    folder = listed[0].filename.partition("/")[0] + "/"
    members = {each.filename.removeprefix(folder): each for each in listed}
    if len(members) < len(listed):
        raise Malformed("it has two members of one name")
    if "constants.pkl" in members or "code/__torch__.py" in members:
        raise foreign.not_read("a TorchScript archive; save torch.jit.load(path).state_dict()")
    if "data.pkl" not in members:
        raise foreign.not_read("a zip archive with no data.pkl, such as torch.export writes")
    offsets = _offsets_by_alignment(probe, listed) or zips.data_offsets(probe, listed)
    return parse_archive(members, dict(zip(members, offsets, strict=True)), probe.read_many)


def parse_archive(
    members: Mapping[str, ZipInfo],
    starts: Mapping[str, int],
    read_many: Callable[[Sequence[tuple[int, int]]], Sequence[Bytes]],
) -> Archive:
    """Parse a zip, given each member and its data's offset by its name within their folder."""
    names = [name for name in ("data.pkl", "byteorder") if name in members]
    wanted = [members[name] for name in names]
    if any(max(each.file_size, each.compress_size) > MAX_PICKLE_BYTES for each in wanted):
        raise Malformed(_TOO_LARGE)
    stored = read_many([(starts[name], members[name].compress_size) for name in names])
    content, *order = map(zips.whole_content, wanted, stored)
    if order not in ([], [b"little"], [b"big"]):
        raise Malformed("its byte order is neither little nor big")
    places = {
        name.removeprefix("data/"): Place(starts[name], each.file_size, each)
        for name, each in members.items()
        if name.startswith("data/")
    }
    root = pickles.parse(io.BytesIO(content), storage_of)
    return Archive(root, places, order == [b"big"], zips.has_crc(members["data.pkl"]))


def _offsets_by_alignment(probe: Probe, members: Sequence[ZipInfo]) -> list[int] | None:
    """Spare a request for each member's header, if the archive is as PyTorch's writer leaves it.

    That aligns each member, and follows it with a descriptor and then the next header. The last
    member has no next one, but is seldom needed.
    """
    # "FB" is the id of the extra field that PyTorch pads with.
    padding = zips.LOCAL_HEADER.size + len(members[0].filename.encode())
    if members[0].header_offset or probe.head[padding : padding + 2] != b"FB":
        return None
    offsets = []
    for member, following in pairwise(members):
        earliest = member.header_offset + zips.LOCAL_HEADER.size + len(member.filename.encode())
        is_wide = max(member.header_offset, member.compress_size) >= 0xFFFF_FFFF
        descriptor = _DESCRIPTOR_SIZES[is_wide] if member.flag_bits & _HAS_DESCRIPTOR else 0
        offset = following.header_offset - descriptor - member.compress_size
        if offset % _ALIGNMENT or not 0 < offset - earliest < 2 * _ALIGNMENT:
            return None
        offsets.append(offset)
    is_needed = re.search(r"/(data/|data\.pkl|byteorder)", members[-1].filename)
    return [*offsets, *(zips.data_offsets(probe, members[-1:]) if is_needed else [-1])]


def read_legacy(probe: Probe) -> Archive:
    """Five pickles, then each storage after its count. Only parsing tells where the pickles end."""
    sizes: dict[str, int] = {}

    def note(persistent_id: Any) -> object:
        storage = storage_of(persistent_id)
        if isinstance(storage, Storage):
            sizes.setdefault(storage.key, storage.size)
        return storage

    content = b""
    while True:
        stop = min(max(8 * len(content), _FIRST_READ), MAX_PICKLE_BYTES, probe.size)
        content += probe.read(len(content), stop - len(content))
        file = io.BytesIO(content)
        try:
            _, version, _, root, keys = (pickles.parse(file, note) for _ in range(5))
            break
        except CutShort as error:
            if stop == probe.size:
                raise
            if stop == MAX_PICKLE_BYTES:
                raise Malformed(_TOO_LARGE) from error
    if version != 1001 or not isinstance(keys, list):
        raise Malformed("it has an unknown version, or no list of storages")
    places, offset = {}, file.tell()
    for key in keys:
        if not isinstance(key, str) or key not in sizes:
            raise Malformed("it lists a storage that no tensor uses")
        places[key] = Place(offset + _COUNT_SIZE, sizes[key])
        offset += _COUNT_SIZE + sizes[key]
    # With no checksums, a wrong size shows only here, and would shift all the later storages.
    if offset != probe.size:
        kind = CutShort if offset > probe.size else Malformed
        raise kind(f"its storages end at offset {offset}, and the file at {probe.size}")
    return Archive(root, places)
