"""Writes checkpoints. The old one at a prefix stays whole until the new one replaces it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

from tensorvfs.base.drops import abort_when_dropped
from tensorvfs.checkpoint.checkpoint import Checkpoint
from tensorvfs.checkpoint.formats.shard_names import LISTING_SUFFIX
from tensorvfs.checkpoint.model.arrays import Cursor
from tensorvfs.checkpoint.model.boxes import Box
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.tasks import Runner
from tensorvfs.checkpoint.tensor_sets import TensorSet
from tensorvfs.checkpoint.writing import npz_file
from tensorvfs.checkpoint.writing.destinations import (
    ClaimedShards,
    Destination,
    GrowingShards,
    Spool,
)
from tensorvfs.checkpoint.writing.inputs import as_tensor_set
from tensorvfs.checkpoint.writing.layout import shard_size_limit
from tensorvfs.checkpoint.writing.output_formats import choose_format, require_storable
from tensorvfs.checkpoint.writing.safetensors_set import save_safetensors, share_out
from tensorvfs.checkpoint.writing.saving import save
from tensorvfs.checkpoint.writing.shard_writer import Contents, TensorSink, write_box
from tensorvfs.checkpoint.writing.single_files import look_at_target, save_file
from tensorvfs.checkpoint.writing.targets import target_prefix
from tensorvfs.errors import FailedPreconditionError, InvalidArgumentError
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api.paths import PathLike

_CHOSEN_BY_SUFFIX = ("safetensors",)


def save_checkpoint(
    prefix: PathLike,
    tensors: Mapping[str, Any],
    *,
    max_shard_size: int | str | None = None,
    overwrite: bool = True,
    format: str | None = None,
) -> str:
    """Save tensors durably, replacing any old checkpoint atomically. Gives the prefix.

    Values are arrays, CPU tensors of any framework, lazy tensors, numbers or strings. A whole
    ``Checkpoint`` keeps its object graph. ``format`` is ``tensorflow`` (V2), ``safetensors`` or
    ``npz``. Without it, a name that ends in ``.safetensors`` gives that, and any other V2.
    """
    target, limit = target_prefix(prefix), shard_size_limit(max_shard_size)
    format = choose_format(target, format, bool(limit), _CHOSEN_BY_SUFFIX)
    if format == "v2":
        save(target, as_tensor_set(tensors), Runner(), limit=limit, overwrite=overwrite)
    else:
        _save_as(format, target, tensors, limit=limit, least_shards=1, overwrite=overwrite)
    return os.fsdecode(prefix)


def _save_as(
    format: str,
    target: Location,
    given: Mapping[str, Any],
    *,
    limit: int | None,
    least_shards: int,
    overwrite: bool,
) -> None:
    require_storable(format, tensors := as_tensor_set(given))
    if format == "npz":
        save_file(target, npz_file.write, tensors, Runner(), overwrite)
    else:
        groups = share_out(tensors, limit, least_shards)
        metadata = given.metadata if isinstance(given, Checkpoint) else {}
        save_safetensors(
            target,
            tensors,
            groups,
            Runner(),
            metadata=metadata,
            overwrite=overwrite,
            may_change=not isinstance(given, Checkpoint),
        )


class CheckpointWriter(TensorSink):
    """Takes one tensor or slice at a time, so the checkpoint can be larger than memory.

    As a context manager it commits on success and aborts on an exception. It is for one thread.
    Formats other than V2 start with a list of their tensors, so they go through a temporary file.
    """

    def __init__(
        self,
        prefix: PathLike,
        *,
        max_shard_size: int | str | None = None,
        num_shards: int | None = None,
        overwrite: bool = True,
        format: str | None = None,
    ) -> None:
        location, limit = target_prefix(prefix), shard_size_limit(max_shard_size)
        if limit and num_shards is not None:
            raise InvalidArgumentError("max_shard_size and num_shards exclude each other")
        self._prefix = os.fsdecode(prefix)
        self._contents = Contents()
        self._is_committed = self._was_abandoned = False
        count = 1 if num_shards is None else num_shards
        self._format = choose_format(location, format, bool(limit) or count > 1, _CHOSEN_BY_SUFFIX)
        self._shards: Destination
        if self._format != "v2":
            if count < 1:
                raise InvalidArgumentError(f"num_shards must be positive, not {count}")
            for old in (location, location.plus(LISTING_SUFFIX)):
                look_at_target(old, overwrite)
            publish = partial(_save_as, self._format, location)
            self._shards = Spool(
                partial(publish, limit=limit, least_shards=count, overwrite=overwrite)
            )
        elif limit:
            self._shards = GrowingShards(location, limit, overwrite)
        else:
            self._shards = ClaimedShards(location, count, overwrite)
        self._give_up = abort_when_dropped(self, self._shards.abort)

    def commit(self) -> str:
        """Publish the checkpoint, and give its prefix. Calling it again is harmless."""
        if not self._is_committed:
            self._require_open()
            with self._aborting_on_failure():
                self._contents.require_complete()
                self._shards.commit()
            self._give_up.detach()
            self._is_committed = True
        return self._prefix

    def abort(self) -> None:
        """Drop all that was written, unless it is committed."""
        self._was_abandoned = True
        self._give_up()

    def _add(self, tensors: TensorSet, name: str, spec: Spec, box: Box) -> None:
        self._require_open()
        if self._format != "v2":
            require_storable(self._format, tensors)
        self._contents.add(name, spec, box)
        with self._aborting_on_failure():
            chunks = next(tensors.stream([name]))
            cursor = Cursor(chunks)
            for writer, local in self._shards.place(
                name, tensors.specs[name], tensors.nbytes(name)
            ):
                portion = Box(tuple(map(int.__add__, box.start, local.start)), local.shape)
                write_box(
                    writer,
                    name,
                    spec,
                    portion,
                    chunks if portion == box else cursor.pieces(portion.size),
                )

    @contextmanager
    def _aborting_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._give_up()  # Not abort(): if the caller goes on, the commit has to fail too.
            raise

    def _require_open(self) -> None:
        if not self._give_up.alive:
            state = "committed" if self._is_committed else "aborted"
            raise FailedPreconditionError(f"the writer was {state}", uri=self._prefix)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is None and not self._was_abandoned:
            self.commit()
        else:
            self.abort()
