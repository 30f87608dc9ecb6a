"""All that the author of a checkpoint format needs. See docs/writing-a-format.md."""

from tensorvfs.checkpoint.formats.contract import Format, Index, Leaf, Match
from tensorvfs.checkpoint.formats.layout import Layout, Owner
from tensorvfs.checkpoint.formats.probe import Probe
from tensorvfs.checkpoint.formats.writer import Piece, Writer
from tensorvfs.checkpoint.model.boxes import Box
from tensorvfs.checkpoint.model.chunks import Checksum, Chunk, Codec, Spec
from tensorvfs.checkpoint.model.dtypes import dtype_named
from tensorvfs.checkpoint.model.faults import Malformed

__all__ = [
    "Box",
    "Checksum",
    "Chunk",
    "Codec",
    "Format",
    "Index",
    "Layout",
    "Leaf",
    "Malformed",
    "Match",
    "Owner",
    "Piece",
    "Probe",
    "Spec",
    "Writer",
    "dtype_named",
]
