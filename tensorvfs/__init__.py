"""Filesystem plugins after TensorFlow's tables, and checkpoint I/O that needs no TensorFlow."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

# All else imports its inner modules, and threads that were the first to do so would deadlock.
from tensorvfs import filesystem_api

if TYPE_CHECKING:
    from tensorvfs import errors, format_api, gfile, metrics, records, runtime, transfer
    from tensorvfs.checkpoint.checkpoint import Checkpoint, load_checkpoint
    from tensorvfs.checkpoint.compat import list_variables, load_variable
    from tensorvfs.checkpoint.formats.registry import register_format
    from tensorvfs.checkpoint.latest import get_checkpoint_state
    from tensorvfs.checkpoint.runs import checkpoints_iterator, latest_checkpoint
    from tensorvfs.checkpoint.tensor import Tensor
    from tensorvfs.checkpoint.training.directory import CheckpointDirectory
    from tensorvfs.checkpoint.training.nested.state import load_state, save_state
    from tensorvfs.checkpoint.training.nested.structure import PerRank
    from tensorvfs.checkpoint.training.retention import Best
    from tensorvfs.checkpoint.writing.saving import save_checkpoint
    from tensorvfs.checkpoint.writing.streaming import CheckpointCoordinator, CheckpointWriter
    from tensorvfs.files.opening import open
    from tensorvfs.files.transaction import transaction
    from tensorvfs.loader.default import (
        configure,
        flush_caches,
        layered,
        load_plugin,
        register_filesystem,
        resolve,
        unregister_filesystem,
    )
    from tensorvfs.transfer.local_copies.fetching import local_copy

__version__ = "0.2.0"

__all__ = [
    "Best",
    "Checkpoint",
    "CheckpointCoordinator",
    "CheckpointDirectory",
    "CheckpointWriter",
    "PerRank",
    "Tensor",
    "checkpoints_iterator",
    "configure",
    "errors",
    "filesystem_api",
    "flush_caches",
    "format_api",
    "get_checkpoint_state",
    "gfile",
    "latest_checkpoint",
    "layered",
    "list_variables",
    "load_checkpoint",
    "load_plugin",
    "load_state",
    "load_variable",
    "local_copy",
    "metrics",
    "open",
    "records",
    "register_filesystem",
    "register_format",
    "resolve",
    "runtime",
    "save_checkpoint",
    "save_state",
    "transaction",
    "transfer",
    "unregister_filesystem",
]

# Each name is imported on first use, so that a program pays only for what it calls.
_HOMES = {
    "checkpoint.compat": "list_variables load_variable",
    "checkpoint.writing.streaming": "CheckpointCoordinator CheckpointWriter",
    "checkpoint.training.directory": "CheckpointDirectory",
    "checkpoint.training.nested.state": "load_state save_state",
    "checkpoint.training.retention": "Best",
    "checkpoint.training.nested.structure": "PerRank",
    "checkpoint.latest": "get_checkpoint_state",
    "checkpoint.runs": "checkpoints_iterator latest_checkpoint",
    "checkpoint.checkpoint": "Checkpoint load_checkpoint",
    "checkpoint.formats.registry": "register_format",
    "checkpoint.tensor": "Tensor",
    "checkpoint.writing.saving": "save_checkpoint",
    "files.opening": "open",
    "files.transaction": "transaction",
    "loader.default": """configure flush_caches layered load_plugin register_filesystem resolve
        unregister_filesystem""",
    "transfer.local_copies.fetching": "local_copy",
}
_SUBMODULES = (
    "checkpoint",
    "errors",
    "filesystem_api",
    "format_api",
    "gfile",
    "metrics",
    "records",
    "runtime",
    "transfer",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return import_module(f"{__name__}.{name}")
        for module, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBMODULES, "__version__"})
