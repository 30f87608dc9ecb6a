"""TFRecord files as a PyTorch dataset that can be stopped and resumed."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from operator import index
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from tensorvfs.base.threads import map_all
from tensorvfs.errors import FailedPreconditionError, InvalidArgumentError
from tensorvfs.files.allowances import files_at_once
from tensorvfs.files.location import Location
from tensorvfs.files.opening import anchored
from tensorvfs.loader.registry import default_registry
from tensorvfs.records.opening import Sources, find_files
from tensorvfs.records.sharding import Position, Sharding

_STATE_VERSION = 1
_WORKERS_ADVICE = (
    "a DataLoader's workers read copies of the dataset; iterate over dataset.batches(...), or use "
    "torchdata's StatefulDataLoader"
)


@dataclass
class _Progress:
    """Each worker's position, and whose batch is next."""

    epoch: int
    positions: list[Position]
    next_worker: int = 0


class RecordDataset(IterableDataset):  # type: ignore[misc]
    """An ``IterableDataset`` of TFRecord files that can resume in the middle of an epoch.

    In each epoch, each record goes to exactly one worker of one rank, which calls ``transform`` on
    it. ``rank`` and ``world_size`` default to those of ``torch.distributed``.

    With a ``shuffle_buffer``, that many records are shuffled at a time, in an order set by ``seed``
    and the epoch. With ``repeat``, one epoch follows another without end.
    """

    def __init__(
        self,
        uris: Sources,
        transform: Callable[[bytes], Any] | None = None,
        *,
        shuffle_buffer: int = 0,
        seed: int = 0,
        repeat: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        salvage: bool = False,
    ) -> None:
        if isinstance(shuffle_buffer, bool) or shuffle_buffer < 0:
            raise InvalidArgumentError(f"shuffle_buffer counts records; not {shuffle_buffer!r}")
        if not (files := find_files(uris)):
            raise InvalidArgumentError("a dataset needs at least one file")
        self._transform = transform
        self._sharding = Sharding(
            tuple(anchored(file).uri for file in files),
            index(shuffle_buffer),
            index(seed),
            *_place_among_ranks(rank, world_size),
            repeat,
            salvage,
        )
        names = "\0".join(file.name for file in files)  # Not their folder, which may move.
        self._fingerprint = hashlib.sha256(names.encode(errors="surrogateescape")).hexdigest()[:16]
        # Shared, because a persistent worker outlives an epoch, and cannot answer but with data.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        self._was_read_elsewhere = torch.zeros((), dtype=torch.bool).share_memory_()
        self._progress = _Progress(0, [])
        self._resumes = False
        self._was_loaded_in_worker = False

    @property
    def epoch(self) -> int:
        """The epoch that was set, or that the loaded state is from."""
        return int(self._epoch)

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch, which decides the order of the next pass.

        If a state from this same epoch has been loaded, the pass still resumes from it.
        """
        self._epoch.fill_(epoch)
        if epoch != self._progress.epoch:
            self._progress = _Progress(epoch, [])
            self._was_read_elsewhere.fill_(False)

    def __iter__(self) -> Iterator[Any]:
        """Yield the records of this rank or, in a worker, of that worker."""
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        if info and self._has_state_to_resume() and not self._was_loaded_in_worker:
            # Its original would never learn that the state is used up, and skip in every pass.
            raise FailedPreconditionError(f"the loaded state cannot be resumed: {_WORKERS_ADVICE}")
        positions = self._begin(workers).positions
        self._was_read_elsewhere.fill_(info is not None)
        return self._read(worker, positions)

    def batches(
        self,
        batch_size: int,
        *,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] = default_collate,
        drop_last: bool = False,
        **loader_options: Any,
    ) -> Iterator[Any]:
        """Yield what a ``DataLoader`` with these arguments would, keeping ``state_dict`` exact.

        Workers read ahead, so each sends its position along with each batch.
        """
        if batch_size < 1:
            raise InvalidArgumentError(f"batch_size must be at least 1, not {batch_size}")
        progress = self._begin(max(1, num_workers))
        self._was_read_elsewhere.fill_(False)
        source = _Batches(self, progress, batch_size, collate_fn, drop_last)
        # Left to itself a loader draws from the global generator, once more in a resumed run.
        seed = self._sharding.seed + self.epoch * self._sharding.world_size + self._sharding.rank
        loader_options.setdefault("generator", torch.Generator().manual_seed(seed % 2**63))
        for worker, position, batch in DataLoader(
            source, batch_size=None, num_workers=num_workers, collate_fn=tuple, **loader_options
        ):
            progress.positions[worker] = Position(*position)
            progress.next_worker = (worker + 1) % len(progress.positions)
            yield batch

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last record or batch that was yielded, as plain values."""
        if self._was_read_elsewhere and not get_worker_info():
            raise FailedPreconditionError(f"the position is not known: {_WORKERS_ADVICE}")
        return {
            **self._identity(),
            "lengths": self._lengths,
            "epoch": self._progress.epoch,
            "positions": list(map(list, self._progress.positions)),
            "next_worker": self._progress.next_worker,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a ``state_dict`` of the same dataset, on the same rank."""
        for name, value in self._identity().items():
            if state.get(name) != value:
                raise InvalidArgumentError(
                    f"the state is of another dataset: it has {name} = {state.get(name)!r}, "
                    f"and this one {value!r}"
                )
        if "lengths" in state and state["lengths"] != self._lengths:
            raise InvalidArgumentError("the dataset's files have changed since the state was taken")
        positions = [Position(*map(int, position)) for position in state["positions"]]
        self._progress = _Progress(int(state["epoch"]), positions, int(state["next_worker"]))
        self._resumes = True
        self._epoch.fill_(self._progress.epoch)
        self._was_loaded_in_worker = get_worker_info() is not None
        if not self._was_loaded_in_worker:
            self._was_read_elsewhere.fill_(False)

    @cached_property
    def _lengths(self) -> str:
        """A digest of the files' lengths, which unlike their versions survive a move."""
        files = list(map(Location.of, self._sharding.uris))
        found = map_all(Location.stat, files, files_at_once(files[0].filesystem))
        return hashlib.sha256(repr([each.length for each in found]).encode()).hexdigest()[:16]

    def _identity(self) -> dict[str, Any]:
        names = ("shuffle_buffer", "seed", "rank", "world_size")
        return {
            "version": _STATE_VERSION,
            "files": f"{len(self._sharding.uris)}, named {self._fingerprint}",
            **{name: getattr(self._sharding, name) for name in names},
        }

    def _has_state_to_resume(self) -> bool:
        loaded = self._progress
        return self._resumes and bool(loaded.positions) and loaded.epoch == self.epoch

    def _begin(self, workers: int) -> _Progress:
        """Start a pass: from a state that was just loaded, or else from the epoch's beginning."""
        loaded = self._progress
        if not self._has_state_to_resume():
            self._progress = _Progress(self.epoch, [Position(self.epoch)] * workers)
        elif len(loaded.positions) != workers:
            raise InvalidArgumentError(
                f"the state was taken with {len(loaded.positions)} worker(s), and cannot be "
                f"resumed with {workers}: each has records of its own"
            )
        self._resumes = False
        return self._progress

    def _read(self, worker: int, positions: list[Position]) -> Iterator[Any]:
        with closing(self._sharding.read(worker, len(positions), positions[worker])) as records:
            for record, positions[worker] in records:
                yield self._transform(record) if self._transform else record

    def __getstate__(self) -> tuple[Any, ...]:
        """A worker that is spawned, not forked, needs our plugins and options too."""
        return default_registry.settings(), vars(self)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        settings, attributes = state
        default_registry.adopt(settings)
        self.__dict__.update(attributes)


@dataclass
class _Batches(IterableDataset):  # type: ignore[misc]
    """Yields ``(worker, its position, batch)``."""

    dataset: RecordDataset
    start: _Progress
    size: int
    collate: Callable[[list[Any]], Any]
    drop_last: bool

    def __iter__(self) -> Iterator[tuple[int, Position, Any]]:
        info = get_worker_info()
        positions = list(self.start.positions)
        # A loader always asks its first process first, which so plays the worker that is next.
        worker = (self.start.next_worker + (info.id if info else 0)) % len(positions)
        items = self.dataset._read(worker, positions)
        while batch := list(islice(items, self.size)):
            if len(batch) == self.size or not self.drop_last:
                yield worker, positions[worker], self.collate(batch)


def _place_among_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        if int(os.environ.get("WORLD_SIZE") or 1) > 1:
            raise FailedPreconditionError(
                "WORLD_SIZE is set, but torch.distributed is not started, so every rank would get "
                "the same records; call init_process_group first, or give rank and world_size"
            )
        return 0, 1
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise InvalidArgumentError(f"rank {rank} is not within a world_size of {world_size}")
    return index(rank), index(world_size)
