"""``RecordWriter``."""

from __future__ import annotations

import zlib
from typing import Any, Self

from tensorvfs.base.crc32c import crc32c, mask
from tensorvfs.files import unclosed
from tensorvfs.files.opening import open as open_file
from tensorvfs.filesystem_api.errors import FailedPreconditionError, InvalidArgumentError
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.filesystem_api.paths import PathLike
from tensorvfs.records.compression import WINDOW_BITS
from tensorvfs.records.framing import FOOTER, HEADER, length_checksum


class RecordWriter:
    """Writes a TFRecord file on any filesystem. ``compression`` is None, "GZIP" or "ZLIB".

    As with ``tensorvfs.open``, a real file is written in place. With ``atomic``, and always on an
    object store, the file appears only at a clean close. One thread at a time may use a writer.
    """

    _deflater: zlib._Compress | None = None

    def __init__(
        self, uri: PathLike, compression: str | None = None, *, atomic: bool = False
    ) -> None:
        if compression and str(compression).upper() not in WINDOW_BITS:
            raise InvalidArgumentError(f"compression is GZIP, ZLIB or None, not {compression!r}")
        self._file: Any = open_file(uri, "wb", atomic=atomic)
        if compression:
            self._deflater = zlib.compressobj(wbits=WINDOW_BITS[compression.upper()])

    def write(self, record: Bytes) -> None:
        """Add one record."""
        self._require_open()
        data = memoryview(record)
        data = data.cast("B") if data.c_contiguous and data.nbytes else memoryview(data.tobytes())
        header = HEADER.pack(len(data), length_checksum(len(data)))
        frame = b"".join((header, data, FOOTER.pack(mask(crc32c(data)))))
        self._file.write(self._deflater.compress(frame) if self._deflater else frame)

    def flush(self) -> None:
        """Let readers of a local file see the records so far. On an object store, use ``sync``."""
        self._require_open()
        self._drain(zlib.Z_SYNC_FLUSH)
        self._file.flush()

    def sync(self) -> None:
        """Make the records so far durable and, unless the file is atomic, visible."""
        self.flush()
        self._file.sync()

    def close(self) -> None:
        """Finish the file. Closing twice is harmless."""
        if not self._file.closed:
            with self._file:
                self._drain(zlib.Z_FINISH)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if unclosed.ends_well(self._file, error or kind):
            self.close()
        elif not self._file.closed:
            try:
                # With no trailer the file reads as cut off, and its records can be salvaged.
                self._drain(zlib.Z_SYNC_FLUSH)
            finally:
                self._file.__exit__(kind, error, traceback)

    def __del__(self) -> None:
        if self._deflater and not self._file.closed:
            self._drain(zlib.Z_FINISH)  # The file decides whether it is kept.

    def _drain(self, mode: int) -> None:
        if self._deflater:
            self._file.write(self._deflater.flush(mode))

    def _require_open(self) -> None:
        if self._file.closed:
            raise FailedPreconditionError("the writer is closed", uri=self._file.name)
