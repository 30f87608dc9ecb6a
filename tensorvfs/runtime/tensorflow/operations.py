"""TensorFlow's operations, each as a call on the filesystem that its URI names.

Arguments are machine words, in the order of TensorFlow's header and without the closing status.
A method raises to set that status, or gives ``(result, error)`` to set both.
"""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Callable, Sequence
from ctypes import c_uint64, c_void_p
from typing import Any

from tensorvfs.base import filesystem_abi as abi
from tensorvfs.base.buffers import memory_at
from tensorvfs.files.copying import CopyOptions, copy_file
from tensorvfs.files.location import Location
from tensorvfs.files.opening import flush_is_visible
from tensorvfs.files.unclosed import report_loss
from tensorvfs.filesystem_api import WritableFile
from tensorvfs.filesystem_api.errors import (
    FailedPreconditionError,
    NotFoundError,
    OpError,
    OutOfRangeError,
)
from tensorvfs.loader.registry import default_registry
from tensorvfs.runtime.tensorflow.files import FollowingReader, GatheringWriter, Region, ShardWriter
from tensorvfs.runtime.tensorflow.guards import UnreadStateFiles, refuse_shard_map

_TEMPORARY_SHARD = re.compile(r"(.*\.(?:index|data-\d{5}-of-\d{5}))\.tempstate\d+", re.DOTALL)


def _text(uri: int) -> str:
    return os.fsdecode(ctypes.string_at(uri))


def _location(uri: int) -> Location:
    return Location.of(_text(uri))


def _needs_directories(at: Location) -> bool:
    """TensorFlow makes a folder before every save, and a plain store of keys has none to make."""
    filesystem = at.filesystem
    is_plain_store = not (
        filesystem.guarantees.real_directories or filesystem.implements("create_dir")
    )
    return not (is_plain_store and filesystem.implements("new_writable_file"))


def _writer(at: Location, file: WritableFile) -> GatheringWriter:
    return GatheringWriter(file, flush_stores=not flush_is_visible(at.filesystem))


class Operations:
    """What TensorFlow holds open is kept under the address of its handle."""

    def __init__(self, hand_over: Callable[[bytes], int]) -> None:
        self._hand_over = hand_over
        self._files: dict[int, Any] = {}
        self._unrenamed: dict[str, ShardWriter] = {}
        """By the temporary URI that TensorFlow knows them under."""
        self._states = UnreadStateFiles()

    def has_open_writers(self) -> bool:
        return any(isinstance(file, GatheringWriter) for file in list(self._files.values()))

    def close_files(self) -> None:
        for handle in list(self._files):
            self.cleanup(handle)
        while self._unrenamed:
            self._unrenamed.popitem()[1].abort()

    def _to_change(self, uri: int) -> Location:
        self._states.refuse_change(_text(uri))
        return _location(uri)

    def init(self, _: int) -> None:
        """Do nothing: the registry starts a filesystem when it is first used."""

    def cleanup(self, handle: int) -> None:
        """Release anything. TensorFlow's own files keep what was written if they are not closed."""
        if file := self._files.pop(handle, None):
            is_unseen = isinstance(file, GatheringWriter) and not file.has_failed
            try:
                file.close()
            except OpError as error:
                if is_unseen:
                    report_loss(error.uri, error)

    # Files

    def new_random_access_file(self, _: int, uri: int, handle: int) -> None:
        with self._states.watching(text := _text(uri)):
            self._files[handle] = FollowingReader(text)

    def read(self, handle: int, offset: int, n: int, buffer: int) -> int | tuple[int, OpError]:
        reader: FollowingReader = self._files[handle]
        with self._states.watching(reader.uri, is_read=True):
            count = reader.read_into(offset, memory_at(buffer, n))
        if count < n:
            return count, OutOfRangeError("the file ends", operation="read", uri=reader.uri)
        return count

    def new_writable_file(self, _: int, uri: int, handle: int) -> None:
        at = self._to_change(uri)
        refuse_shard_map(at)
        guarantees = at.filesystem.guarantees
        renames_by_copy = guarantees.atomic_put and not guarantees.atomic_rename
        if renames_by_copy and (shard := _TEMPORARY_SHARD.fullmatch(at.path)):
            self._files[handle] = self._unrenamed[_text(uri)] = ShardWriter(at.at(shard[1]))
        else:
            self._files[handle] = _writer(at, at.filesystem.new_writable_file(at.path))

    def new_appendable_file(self, _: int, uri: int, handle: int) -> None:
        at = self._to_change(uri)
        self._files[handle] = _writer(at, at.filesystem.new_appendable_file(at.path))

    def append(self, handle: int, buffer: int, n: int) -> None:
        self._files[handle].append(memory_at(buffer, n))

    def tell(self, handle: int) -> int:
        return int(self._files[handle].tell())

    def flush(self, handle: int) -> None:
        self._files[handle].flush()

    def sync(self, handle: int) -> None:
        self._files[handle].sync()

    def close(self, handle: int) -> None:
        self._files[handle].close()

    def new_read_only_memory_region_from_file(self, _: int, uri: int, handle: int) -> None:
        self._files[handle] = Region(_location(uri))

    def region_data(self, handle: int) -> int:
        return int(self._files[handle].content.ctypes.data)

    def region_length(self, handle: int) -> int:
        return len(self._files[handle].content)

    # Looking

    def path_exists(self, _: int, uri: int) -> None:
        with self._states.watching(_text(uri)):
            at = _location(uri)
            if not at.filesystem.path_exists(at.path):
                raise NotFoundError("no such file or directory", uri=at.uri)

    def stat(self, _: int, uri: int, answer: int) -> None:
        with self._states.watching(_text(uri)):
            found = _location(uri).stat()
        theirs = abi.FileStatistics.from_address(answer)
        theirs.length, theirs.mtime_nsec = found.length, found.mtime_nsec
        theirs.is_directory = found.is_directory

    def is_directory(self, _: int, uri: int) -> bool:
        at = _location(uri)
        if not at.filesystem.is_directory(at.path):
            raise FailedPreconditionError("not a directory", uri=at.uri)
        return True

    def get_file_size(self, _: int, uri: int) -> int:
        with self._states.watching(_text(uri)):
            at = _location(uri)
            return at.filesystem.get_file_size(at.path)

    def get_children(self, _: int, uri: int, answer: int) -> int:
        at = _location(uri)
        return self._give_names(at.filesystem.get_children(at.path), answer)

    def get_matching_paths(self, _: int, pattern: int, answer: int) -> int:
        at = _location(pattern)
        matches = at.filesystem.get_matching_paths(at.path)
        return self._give_names([at.at(path).uri for path in matches], answer)

    def _give_names(self, names: Sequence[str], answer: int) -> int:
        strings = [self._hand_over(os.fsencode(name) + b"\0") for name in names]
        array = b"".join(bytes(c_void_p(string)) for string in strings)
        c_void_p.from_address(answer).value = self._hand_over(array)
        return len(names)

    # Changing

    def create_dir(self, _: int, uri: int) -> None:
        at = _location(uri)
        if _needs_directories(at):
            at.filesystem.create_dir(at.path)

    def recursively_create_dir(self, _: int, uri: int) -> None:
        at = _location(uri)
        if _needs_directories(at):
            at.filesystem.recursively_create_dir(at.path)

    def delete_file(self, _: int, uri: int) -> None:
        if shard := self._unrenamed.pop(_text(uri), None):
            return shard.abort()
        at = self._to_change(uri)
        at.filesystem.delete_file(at.path)

    def delete_dir(self, _: int, uri: int) -> None:
        at = _location(uri)
        at.filesystem.delete_dir(at.path)

    def delete_recursively(self, _: int, uri: int, files: int, directories: int) -> None:
        files_left, directories_left = map(c_uint64.from_address, (files, directories))
        files_left.value = directories_left.value = 0
        try:
            at = _location(uri)
            at.filesystem.delete_recursively(at.path)
        except OpError as error:
            files_left.value, directories_left.value = error.undeleted_files, error.undeleted_dirs
            raise

    def rename_file(self, _: int, source_uri: int, target_uri: int) -> None:
        """TensorFlow moves directories with this too."""
        source, target = _location(source_uri), self._to_change(target_uri)
        if shard := self._unrenamed.get(_text(source_uri)):
            if target != shard.target:
                raise FailedPreconditionError(f"it can only become {shard.target}", uri=source.uri)
            return self._unrenamed.pop(_text(source_uri)).publish()
        filesystem = source.filesystem
        if target.filesystem is not filesystem:  # Two buckets, each with its own settings.
            copy_file(source, target, CopyOptions(durable=True))
            filesystem.delete_file(source.path)
            return
        try:
            filesystem.rename_file(source.path, target.path)
        except FailedPreconditionError:
            if not filesystem.is_directory(source.path):
                raise
            filesystem.rename_dir(source.path, target.path)

    def copy_file(self, _: int, source: int, target: int) -> None:
        copy_file(_location(source), self._to_change(target))

    def flush_caches(self, _: int) -> None:
        default_registry.flush_caches()
