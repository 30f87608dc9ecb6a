"""The package's functions over the process-wide registry."""

from __future__ import annotations

from typing import Any

from tensorvfs.filesystem_api import Filesystem
from tensorvfs.filesystem_api.paths import PathLike
from tensorvfs.loader.discovery import Factory
from tensorvfs.loader.registry import default_registry


def resolve(uri: PathLike) -> tuple[Filesystem, str]:
    """Give the filesystem that serves a URI or local path, and the path within it."""
    return default_registry.resolve(uri)


def register_filesystem(scheme: str, factory: Factory, *, replace: bool = False) -> None:
    """Serve ``scheme://`` with ``factory(options)``, usually a ``Filesystem`` subclass."""
    default_registry.register(scheme, factory, replace=replace)


def unregister_filesystem(scheme: str) -> None:
    """Forget a scheme and its settings. A built-in one goes back to how it started."""
    default_registry.unregister(scheme)


def configure(target: str, /, **options: Any) -> None:
    """Set options for a scheme (``"s3"``) or one bucket (``"s3://bucket"``). None unsets one."""
    default_registry.configure(target, **options)


def flush_caches() -> None:
    """Empty the caches of every filesystem in use."""
    default_registry.flush_caches()
