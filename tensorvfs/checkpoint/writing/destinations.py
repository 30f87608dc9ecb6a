"""The shards of a streaming writer, which cannot know its tensors in advance."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Protocol

from tensorvfs.checkpoint.checkpoint import Checkpoint, load_checkpoint
from tensorvfs.checkpoint.formats.tensorflow.file_names import INDEX_SUFFIX
from tensorvfs.checkpoint.model.boxes import Box
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.writing.claim import Claim
from tensorvfs.checkpoint.writing.copied_files import rename_to_shard
from tensorvfs.checkpoint.writing.layout import Packer
from tensorvfs.checkpoint.writing.listings import look_at
from tensorvfs.checkpoint.writing.shard_file import ShardTarget
from tensorvfs.checkpoint.writing.shard_writer import ShardWriter
from tensorvfs.checkpoint.writing.targets import make_folder
from tensorvfs.errors import OpError
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import paths

_MOST_OPEN_SHARDS = 8


class Destination(Protocol):
    def place(self, name: str, spec: Spec, size: int) -> Iterator[tuple[ShardWriter, Box]]:
        """Give a writer for each portion of a value, in C order."""

    def commit(self) -> None: ...

    def abort(self) -> None: ...


class ClaimedShards:
    """A fixed number of shards under their final names. Each value goes to the emptiest."""

    def __init__(self, prefix: Location, count: int, overwrite: bool) -> None:
        self._claim = Claim(prefix, count, overwrite=overwrite, reserve=False)
        self._writers = [ShardWriter(self._claim.target(n)) for n in range(self._claim.count)]
        self._filled: dict[ShardWriter, int] = {}
        self._unused = self._writers[::-1]
        self._most_open = max(count, _MOST_OPEN_SHARDS)

    def place(self, name: str, spec: Spec, size: int) -> Iterator[tuple[ShardWriter, Box]]:
        if self._unused:
            if len(self._filled) == self._most_open:  # Leftovers can push the count up far.
                first = self._writers[0]  # It has to appear before the others.
                done = (
                    first
                    if first in self._filled
                    else max(self._filled, key=self._filled.__getitem__)
                )
                del self._filled[done]
                done.close()
            writer = self._unused.pop()
        else:
            writer = min(self._filled, key=self._filled.__getitem__)
        self._filled[writer] = self._filled.get(writer, 0) + size
        yield writer, Box.whole(spec.shape)

    def commit(self) -> None:
        self._claim.commit([writer.close() for writer in self._writers])

    def abort(self) -> None:
        for writer in self._writers:
            writer.abort()
        self._claim.abort()


class GrowingShards:
    """Shards of a bounded size. Their names hold their count, so they get them at the commit."""

    def __init__(self, prefix: Location, limit: int, overwrite: bool) -> None:
        if not overwrite:
            look_at(prefix, overwrite=False)
        make_folder(prefix.parent)
        self._prefix, self._overwrite = prefix, overwrite
        self._packer = Packer(limit)
        self._staged: list[tuple[Location, ShardWriter]] = []
        self._claim: Claim | None = None

    def place(self, name: str, spec: Spec, size: int) -> Iterator[tuple[ShardWriter, Box]]:
        for number, portion in self._packer.place(name, spec, size):
            if number == len(self._staged):
                for _, full in self._staged[-1:]:
                    full.close()
                staging = self._prefix.at(paths.staging_path(self._prefix.path + INDEX_SUFFIX))
                target = ShardTarget(number, staging.uri, needs_version=False)
                self._staged.append((staging, ShardWriter(target)))
            yield self._staged[-1][1], portion.box

    def commit(self) -> None:
        records = [writer.close() for _, writer in self._staged]
        # Where a rename cannot be exclusive, only a placeholder can decide who holds the names.
        reserve = not self._prefix.filesystem.implements("rename_file_if")
        claim = self._claim = Claim(
            self._prefix, len(records) or 1, overwrite=self._overwrite, reserve=reserve
        )
        for (staging, _), record in zip(self._staged, records, strict=True):
            record.version = rename_to_shard(claim, record.number, staging).version
        records += [ShardWriter(claim.target(n)).close() for n in range(len(records), claim.count)]
        claim.commit(records)

    def abort(self) -> None:
        for _, writer in self._staged:
            writer.abort()
        with suppress(OpError):
            self._prefix.filesystem.delete_files([staging.path for staging, _ in self._staged])
        if self._claim:
            self._claim.abort()


class Spool:
    """A temporary V2 checkpoint, which the commit hands on whole."""

    def __init__(self, publish: Callable[[Checkpoint], None]) -> None:
        self._publish = publish
        self._folder = tempfile.mkdtemp(prefix="tensorvfs-")
        self._prefix = Location.of(self._folder).child("spool")
        self._shards = ClaimedShards(self._prefix, 1, overwrite=False)

    def place(self, name: str, spec: Spec, size: int) -> Iterator[tuple[ShardWriter, Box]]:
        return self._shards.place(name, spec, size)

    def commit(self) -> None:
        self._shards.commit()
        with load_checkpoint(self._prefix.uri) as spooled:
            self._publish(spooled)
        shutil.rmtree(self._folder, ignore_errors=True)

    def abort(self) -> None:
        self._shards.abort()
        shutil.rmtree(self._folder, ignore_errors=True)
