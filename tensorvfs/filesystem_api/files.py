"""The three file tables: random-access file, writable file and read-only memory region."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Self, TypeAlias

from tensorvfs.filesystem_api.declarations import FileStatistics
from tensorvfs.filesystem_api.errors import (
    InvalidArgumentError,
    OutOfRangeError,
    UnimplementedError,
)

Bytes: TypeAlias = bytes | bytearray | memoryview

_LARGEST_UNPROBED_READ = 64 << 20


class _Closing:
    def close(self) -> None:
        """Release what this holds. Closing twice is harmless."""

    def cleanup(self) -> None:
        """TensorFlow's name for ``close``."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class RandomAccessFile(_Closing, ABC):
    """A file that is read by position, so threads share it with no cursor."""

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> int:
        """Fill a flat byte buffer from ``offset``, and return the number of bytes read.

        This must be thread-safe. The count is short only at the end of the file, and 0 at or past
        it.
        """

    def read(self, offset: int, n: int) -> bytes:
        """Return exactly ``n`` bytes, or raise ``OutOfRangeError`` if the file ends too soon."""
        if offset < 0 or n < 0:
            raise InvalidArgumentError(f"cannot read {n} bytes at offset {offset}")
        # A length taken from a damaged file must not be allocated before it is known to exist.
        if n <= _LARGEST_UNPROBED_READ or self.read_into(offset + n - 1, memoryview(bytearray(1))):
            buffer = bytearray(n)
            if self.read_into(offset, memoryview(buffer)) == n:
                return bytes(buffer)
        raise OutOfRangeError(f"the file ends before the {n} bytes at offset {offset} do")

    def stat(self) -> FileStatistics:
        """Describe the version that is open. If you omit this, tensorvfs stats the path instead."""
        raise UnimplementedError("this file has no statistics of its own")


class WritableFile(ABC):
    """A file that grows at its end, used by one thread at a time.

    As a context manager it closes on success and aborts on an exception. Dropping it never
    publishes anything.
    """

    published: FileStatistics | None = None
    """After ``close``: the length and version of what this very file stored, if the filesystem
    knows them without asking. A ``stat`` could by then describe another writer's file."""

    @abstractmethod
    def append(self, data: Bytes) -> None:
        """Add all of ``data``, which is flat bytes. The caller may reuse it afterwards."""

    @abstractmethod
    def close(self) -> None:
        """Finish the file and make it visible. Closing twice is harmless.

        If this fails, the file is left as ``abort`` would leave it.
        """

    def tell(self) -> int:
        """Return the length of the file so far. If you omit this, tensorvfs counts the bytes."""
        raise UnimplementedError("this file cannot tell its position")

    def hold_start(self, size: int) -> bool:
        """Ask a new atomic file to let its first ``size`` bytes be rewritten later.

        Return False if it cannot. This is called before the first ``append``, for a header that
        depends on the data after it.
        """
        return False

    def rewrite_start(self, data: Bytes) -> None:
        """Replace the bytes that ``hold_start`` agreed to, once, after the last ``append``."""
        raise UnimplementedError("this file cannot rewrite its start")

    def flush(self) -> None:  # noqa: B027
        """Pass buffered bytes to the storage. On an object store, they need not become visible."""

    def sync(self) -> None:
        """Make the bytes so far durable and visible.

        An atomic file stays invisible; syncing it makes its ``close`` survive a power cut.
        """
        self.flush()

    def stage(self) -> None:
        """Store all of an atomic file's data, but do not publish it yet.

        The next call is ``close`` or ``abort``.
        """
        self.sync()

    def abort(self) -> None:  # noqa: B027
        """Release the file and publish nothing more. After ``close`` this does nothing."""

    def cleanup(self) -> None:
        """TensorFlow's name for releasing a file, closed or not."""
        self.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()


class ReadOnlyMemoryRegion(_Closing):
    """A whole file as read-only memory."""

    def __init__(self, content: Bytes) -> None:
        self._view = memoryview(content).toreadonly()

    def data(self) -> memoryview:
        """Return the bytes. A view that is still held keeps them alive after ``close``."""
        return self._view[:]

    def length(self) -> int:
        """Return the number of bytes."""
        return len(self._view)

    def close(self) -> None:
        """Let go of the memory."""
        self._view.release()
