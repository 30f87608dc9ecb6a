"""``.weights.h5`` and legacy ``.h5`` files, and the ``.keras`` archive around one."""

from __future__ import annotations

from collections.abc import Collection
from importlib.util import find_spec

from tensorvfs.checkpoint.formats import foreign, zips
from tensorvfs.checkpoint.formats.contract import Index
from tensorvfs.checkpoint.formats.probe import Probe, location_of
from tensorvfs.checkpoint.formats.tensor_table import TensorTable
from tensorvfs.checkpoint.formats.tensorflow import table
from tensorvfs.checkpoint.formats.weight_map import ShardableFormat
from tensorvfs.checkpoint.model.chunks import Checksum
from tensorvfs.checkpoint.model.faults import Malformed, prefixing
from tensorvfs.checkpoint.model.names import KERAS_STATE
from tensorvfs.errors import UnimplementedError

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
WEIGHTS_MEMBER = "model.weights.h5"


class KerasFormat(ShardableFormat):
    name = "keras"
    shard_suffixes = (".keras", ".h5", ".hdf5")
    listing_suffixes = (".weights.json", ".h5.index.json")
    lists_tensors = False

    def is_marked(self, probe: Probe) -> bool:
        if not probe.head.startswith(zips.MAGIC):
            return _superblock(probe) is not None
        # Other archives begin with a metadata.json too. Keras's names its version at once.
        is_first = b'"keras_version"' in probe.head[:256]
        return is_first or zips.has_member(probe, r"model\.weights\.(h5|npz)")

    def open_file(self, probe: Probe) -> Index:
        if not find_spec("h5py"):
            raise UnimplementedError("Keras files need h5py: pip install 'tensorvfs[keras]'")
        from tensorvfs.checkpoint.formats.keras.hdf5 import list_datasets

        index = _KerasIndex(probe)
        with prefixing("not a sound Keras file: "):
            if (start := _superblock(probe)) is not None:
                list_datasets(index, probe, start, probe.size - start, ())
            else:
                member = _weights_member(probe)
                index.crc = "crc32"
                list_datasets(index, probe, member.offset, member.size, (member,))
        return index


class _KerasIndex(TensorTable):
    def optimizer_state(self) -> Collection[str]:
        return list(filter(KERAS_STATE.fullmatch, self.specs))


def _superblock(probe: Probe) -> int | None:
    """Return where HDF5 starts: at 0, or after a user block of 512 bytes times a power of two."""
    head = probe.head
    if head.startswith(HDF5_MAGIC):
        return 0
    if head.startswith(zips.MAGIC) or head[257:262] == b"ustar":  # A member may lie just so.
        return None
    starts = [1 << n for n in range(9, 64) if (1 << n) + len(HDF5_MAGIC) <= probe.size]
    if start := next((each for each in starts if head.startswith(HDF5_MAGIC, each)), None):
        return start
    # Looking further costs requests, which the formats that are asked later should not pay for.
    starts = [each for each in starts if each >= len(head)]
    if not starts or probe.tail.endswith(table.MAGIC):
        return None
    found = probe.read_many([(each, len(HDF5_MAGIC)) for each in starts])
    return next((at for at, mark in zip(starts, found, strict=True) if mark == HDF5_MAGIC), None)


def _weights_member(probe: Probe) -> Checksum:
    members = {member.filename: member for member in zips.members(probe)}
    if "model.weights.npz" in members:
        raise UnimplementedError("this Keras archive keeps its weights as pickles, in npz")
    if (member := members.get(WEIGHTS_MEMBER)) is None:
        # An archive that holds a Keras file uncompressed bears that file's marks too.
        raise foreign.zip_of_weights(probe, members) or Malformed(f"it has no {WEIGHTS_MEMBER}")
    if not zips.is_stored(member):
        raise UnimplementedError(
            "this Keras archive was compressed; unzip it, or open "
            f"zip://{WEIGHTS_MEMBER}::{location_of(probe).uri}"
        )
    (offset,) = zips.data_offsets(probe, [member])
    return Checksum(offset, member.file_size, member.CRC)
