"""What a training run's saves add to a V2 index, in fields that TensorFlow ignores.

The header has the metrics, and each entry that holds NaN or Inf has a flag. That no entry has a
flag proves nothing by itself, since other tools may replace entries. So the header also has the
CRC of the entries as they were written, which is called the seal.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorvfs.base.crc32c import crc32c
from tensorvfs.checkpoint.formats.tensorflow import messages
from tensorvfs.checkpoint.formats.tensorflow.table import read_table
from tensorvfs.checkpoint.model.finiteness import Finiteness


class Remarks(NamedTuple):
    metrics: Mapping[str, float]
    non_finite: Mapping[str, Finiteness] | None
    """The tensors that hold NaN or Inf, or None if that is not known."""


def encode_remarks(metrics: Mapping[str, float], entries: Sequence[bytes] | None) -> bytes:
    """Return the header's field. ``entries`` are given if all their values were examined."""
    message = messages.MESSAGES["Remarks"](
        metric=[{"name": name.encode(), "value": value} for name, value in metrics.items()],
        seal=None if entries is None else _seal(entries),
    )
    return bytes(message.SerializeToString())


def read_remarks(index: bytes) -> Remarks:
    keys, values = read_table(index)
    message = messages.parse("Remarks", messages.parse_header(keys, values).remarks)
    metrics = {each.name.decode(errors="replace"): each.value for each in message.metric}
    if not message.HasField("seal") or message.seal != _seal(values[1:]):
        return Remarks(metrics, None)
    non_finite = {
        messages.decode_name(key): Finiteness(min(flag, Finiteness.NAN))
        for key, value in zip(keys, values, strict=True)
        if key >= b"\1" and (flag := messages.parse("Entry", value).finiteness)
    }
    return Remarks(metrics, non_finite)


def _seal(entries: Sequence[bytes]) -> int:
    return crc32c(b"".join(entries))
