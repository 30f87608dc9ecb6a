"""``tensorvfs.open``."""

from __future__ import annotations

import io
import operator
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import IO, Any, BinaryIO, Literal, TextIO, cast, overload

from tensorvfs.files import unclosed
from tensorvfs.files.copying import refuse_existing
from tensorvfs.files.location import Location
from tensorvfs.files.ranges.read_ahead import open_for_streaming
from tensorvfs.files.ranges.streaming import stream
from tensorvfs.files.streams import (
    BUFFER_BYTES,
    BinaryWriter,
    RawReader,
    RawWriter,
    TextWriter,
    UnbufferedWriter,
)
from tensorvfs.filesystem_api import Filesystem, WritableFile
from tensorvfs.filesystem_api.paths import PathLike
from tensorvfs.loader.uris import uri_text


@dataclass(frozen=True)
class Mode:
    """The checked arguments of ``open``. They are checked first, so a mistake empties no file."""

    action: str
    encoding: str | None
    """None for a binary file."""
    newline: str | None
    buffering: int

    @classmethod
    def parse(
        cls, mode: str, encoding: str | None, newline: str | None, buffering: int = -1
    ) -> Mode:
        buffering = operator.index(buffering)
        if "+" in mode:
            raise io.UnsupportedOperation(
                f"mode {mode!r}: a file is open for reading or for writing, not for both"
            )
        action = mode.replace("b" if "b" in mode else "t", "", 1)
        if action not in ("r", "w", "a", "x"):
            raise ValueError(f"invalid mode {mode!r}: use r, w, a or x, with b for binary")
        if "b" in mode:
            if encoding is not None or newline is not None:
                raise ValueError("binary mode takes no encoding or newline")
            return cls(action, None, None, buffering)
        if not buffering:
            raise ValueError("text needs a buffer: buffering=0 is only for binary mode")
        encoding = encoding or "utf-8"
        io.TextIOWrapper(io.BytesIO(), encoding, newline=newline)  # Raises as the built-in would.
        return cls(action, encoding, newline, buffering)

    @property
    def _buffer_size(self) -> int:
        return self.buffering if self.buffering > 1 else BUFFER_BYTES

    def reader(self, location: Location, name: str) -> IO[Any]:
        raw = RawReader(open_for_streaming(location, reads_ahead=bool(self.buffering)), name)
        if not self.buffering:
            return cast(IO[bytes], raw)
        binary = io.BufferedReader(raw, self._buffer_size)
        if self.encoding is None:
            return binary
        return self._labelled(io.TextIOWrapper(binary, self.encoding, newline=self.newline))

    def writer(
        self, file: WritableFile, name: str, *, is_held_back: bool, atomic: bool = False
    ) -> IO[Any]:
        raw = RawWriter(file, name, f"{self.action}b", is_held_back=is_held_back)
        raw.syncs_at_close = atomic
        if self.encoding is not None:
            text = TextWriter(raw, self.encoding, self.newline, self._buffer_size)
            if self.buffering == 1:
                text.reconfigure(line_buffering=True)
            writer = self._labelled(text)
        elif self.buffering:
            writer = BinaryWriter(raw, self._buffer_size)
        else:
            writer = UnbufferedWriter(raw)
        unclosed.watch(writer, raw, needs_close=atomic)
        return writer

    def _labelled(self, text: io.TextIOWrapper[Any]) -> IO[Any]:
        cast(Any, text).mode = self.action
        return text


@overload
def open(
    uri: PathLike | Location,
    mode: Literal["r", "w", "a", "x", "rt", "wt", "at", "xt"] = "r",
    buffering: int = -1,
    *,
    encoding: str | None = None,
    newline: str | None = None,
    atomic: bool = False,
) -> TextIO: ...
@overload
def open(
    uri: PathLike | Location,
    mode: Literal["rb", "wb", "ab", "xb"],
    buffering: int = -1,
    *,
    atomic: bool = False,
) -> BinaryIO: ...
@overload
def open(
    uri: PathLike | Location,
    mode: str,
    buffering: int = -1,
    *,
    encoding: str | None = None,
    newline: str | None = None,
    atomic: bool = False,
) -> IO[Any]: ...
def open(
    uri: PathLike | Location,
    mode: str = "r",
    buffering: int = -1,
    *,
    encoding: str | None = None,
    newline: str | None = None,
    atomic: bool = False,
) -> IO[Any]:
    """Open a file on any filesystem, as the built-in ``open`` does. Text is UTF-8 by default.

    The modes are ``r``, ``w``, ``a`` and ``x``, each with ``b`` for binary. A reader can seek. A
    writer cannot, but it has the extra methods ``sync()`` and ``abort()``.

    On local disk, a writer changes the file in place. With ``atomic``, and always on an object
    store, the old content stays until you close the file, and an exception in the ``with`` block
    discards the new content.

    A file that is dropped, or is still open at a clean exit, is closed for you. An atomic file is
    the exception: it appears only if you close it, and is then durable.

    ``buffering`` is the size of the buffer, or 1 to flush each line. With 0, a reader fetches
    exactly the bytes that you ask for, and prefetches nothing.
    """
    parsed = Mode.parse(mode, encoding, newline, buffering)
    location = Location.of(uri)
    name = uri.uri if isinstance(uri, Location) else uri_text(uri)
    if parsed.action == "r":
        if atomic:
            raise ValueError("atomic applies only to writing")
        return parsed.reader(location, name)
    is_held_back = atomic or not flush_is_visible(location.filesystem)
    if parsed.action == "x":
        file = _create(location, atomic or location.filesystem.guarantees.atomic_put)
    elif parsed.action == "a":
        file = (
            append_atomically(location, location.filesystem.new_atomic_file)
            if atomic
            else _append(location)
        )
    elif atomic:
        file = location.filesystem.new_atomic_file(location.path)
    else:
        file = location.filesystem.new_writable_file(location.path)
    return parsed.writer(file, name, is_held_back=is_held_back, atomic=atomic)


def anchored(location: Location) -> Location:
    """Return a name that outlasts a change of working directory. A link keeps its own name."""
    if location.filesystem.guarantees.real_directories:
        return location.anchored()
    return location


def flush_is_visible(filesystem: Filesystem) -> bool:
    """Tell whether others can read what was flushed. Elsewhere that takes a ``sync``."""
    return filesystem.guarantees.real_directories and not filesystem.guarantees.atomic_put


def _create(location: Location, is_held_back: bool) -> WritableFile:
    refuse_existing(location)  # A store would say so only at the close.
    file = location.filesystem.new_atomic_file(location.path, if_absent=True)
    if is_held_back or not location.filesystem.implements("new_appendable_file"):
        return file
    file.close()  # The name is ours from now on, as with the built-in.
    return _append(location)


def _append(location: Location) -> WritableFile:
    return location.filesystem.new_appendable_file(location.path)


def append_atomically(location: Location, create: Callable[..., WritableFile]) -> WritableFile:
    """Start a new file with the old content. It never replaces what another writer added."""
    filesystem, path = location.filesystem, location.path
    can_check = filesystem.guarantees.conditional_writes
    try:
        old = filesystem.new_random_access_file(path)
    except FileNotFoundError:
        return create(path, if_absent=can_check)
    with old:
        file = create(path, if_version=old.stat().version if can_check else None)
        try:
            with closing(stream(old, filesystem.read_hints)) as pieces:
                for piece in pieces:
                    file.append(piece)
        except BaseException:
            file.abort()
            raise
    return file
