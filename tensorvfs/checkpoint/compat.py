"""The one-call readers of ``tf.train``."""

from __future__ import annotations

from typing import Any

from tensorvfs.base.forks import ForkSafeLock
from tensorvfs.checkpoint.checkpoint import Checkpoint, entry
from tensorvfs.checkpoint.engine.fetch_ahead import budget_of
from tensorvfs.checkpoint.engine.handle import SourceHandle, open_source
from tensorvfs.checkpoint.engine.source import Source
from tensorvfs.checkpoint.finding import find_checkpoint
from tensorvfs.errors import AbortedError, DataLossError
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api.paths import PathLike
from tensorvfs.filesystem_api.versions import is_same_version
from tensorvfs.loader.registry import default_registry

_KEPT_CHECKPOINTS = 4

_kept: dict[Location, Checkpoint] = {}
"""Those that ``load_variable`` read last, with what was fetched ahead, and no file open."""
_lock = ForkSafeLock()
default_registry.on_flush(_kept.clear)


def list_variables(ckpt_dir_or_file: PathLike) -> list[tuple[str, list[int]]]:
    """Return the name and shape of every entry, sorted by name."""
    source = open_source(find_checkpoint(ckpt_dir_or_file))
    source.files.close()
    return [(name, list(spec.shape)) for name, spec in source.index.listed().items()]


def load_variable(
    ckpt_dir_or_file: PathLike, name: str, *, fetch_ahead: int | str | None = None
) -> Any:
    """Read one tensor by its name, ignoring a final ``:0``.

    This is cheap to call in a loop. As long as the checkpoint has not changed, its index is not
    parsed again, and the next tensors are prefetched.
    """
    budget = budget_of(fetch_ahead)
    source = open_source(find_checkpoint(ckpt_dir_or_file), use_cache=True)
    kept = _kept.get(source.location)
    if kept and _is_unchanged(kept._handle.source, source):
        # Checksums around several tensors are verified from the pieces that earlier calls read.
        source.partly_read = kept._handle.source.partly_read
    # The cache gives the very same index for as long as the files that it came from are the same.
    if kept and kept._handle.source.index is source.index and kept._handle.ahead.budget == budget:
        source.files.close()
        try:
            return _read(kept, name, is_kept=True)
        except (AbortedError, DataLossError) as error:
            # A shard may be new under the same index. Otherwise damage is just that.
            if isinstance(error, DataLossError) and not kept._handle.source.has_replaced_file():
                raise
            source.partly_read = {}
    return _read(_keep(source, budget), name, is_kept=False)


def _is_unchanged(then: Source, now: Source) -> bool:
    return then.indexed.keys() == now.indexed.keys() and all(
        is_same_version(seen, now.indexed[name]) for name, seen in then.indexed.items()
    )


def _keep(source: Source, budget: int) -> Checkpoint:
    checkpoint = Checkpoint(SourceHandle.of(source, budget))
    with _lock:
        _kept.pop(source.location, None)
        _kept[source.location] = checkpoint
        for oldest in list(_kept)[:-_KEPT_CHECKPOINTS]:
            _kept.pop(oldest, None)
    return checkpoint


def _read(checkpoint: Checkpoint, name: str, *, is_kept: bool) -> Any:
    handle = checkpoint._handle
    try:
        key = entry(checkpoint, name).name
        if is_kept:
            handle.source.require_current(key)
        return checkpoint.get_tensor(key)
    finally:
        handle.ahead.release_files()
        handle.source.files.close()
