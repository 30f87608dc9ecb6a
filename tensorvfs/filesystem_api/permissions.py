"""How a copy or a save keeps private files private, through any wrappers above the disk.

It works like a umask, but holds only for one block and for the jobs that the block starts.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tensorvfs.filesystem_api.declarations import FileStatistics

_ceiling: ContextVar[int] = ContextVar("permission_ceiling", default=0o777)


@contextmanager
def no_wider_than(*models: FileStatistics | None) -> Iterator[None]:
    """Keep the files and folders created in the block as private as each of these is."""
    ceiling = _ceiling.get()
    for model in models:
        if model and model.permissions is not None:
            ceiling = within(ceiling, model.permissions)
    token = _ceiling.set(ceiling)
    try:
        yield
    finally:
        _ceiling.reset(token)


def limited(mode: int) -> int:
    """Return the mode with which a plugin may create what would otherwise get this one."""
    return mode & _ceiling.get()


def within(mode: int, model: int) -> int:
    """Take from group and others what the model denies them. Whoever may read may also execute."""
    return mode & (0o700 | model & 0o077 | (model & 0o044) >> 2)
