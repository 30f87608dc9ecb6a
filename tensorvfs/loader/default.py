"""The package's functions over the process-wide registry."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from tensorvfs.filesystem_api import Filesystem, paths
from tensorvfs.filesystem_api.paths import PathLike
from tensorvfs.loader.discovery import Factory
from tensorvfs.loader.layered import Layer, Layered
from tensorvfs.loader.registry import default_registry, loading
from tensorvfs.loader.uris import uri_text


def resolve(uri: PathLike) -> tuple[Filesystem, str]:
    """Return the filesystem that serves a URI or local path, and the path within it."""
    return default_registry.resolve(uri)


def register_filesystem(scheme: str, factory: Factory, *, replace: bool = False) -> None:
    """Serve ``scheme://`` with ``factory(options)``, usually a ``Filesystem`` subclass."""
    running = loading.get()
    registry = running[0] if running else default_registry
    registry.register(scheme, factory, replace=replace)


def unregister_filesystem(scheme: str) -> None:
    """Forget a scheme and its settings. A built-in one goes back to how it started."""
    default_registry.unregister(scheme)


def load_plugin(file_or_module: PathLike, *, schemes: Mapping[str, str] | None = None) -> None:
    """Run a Python file, or import a module, that calls ``register_filesystem``.

    A file is run again only if it has changed, and then replaces its own schemes.

    The file may also be a shared library that exports ``TF_InitPlugin``. Those of its schemes that
    are served already are skipped with a warning; ``schemes={"s3": "tfs3"}`` gives other names.
    """
    default_registry.load_plugin(file_or_module, schemes)


def layered(wraps: PathLike, *layers: Layer) -> Factory:
    """Return a factory for ``register_filesystem`` that serves ``wraps`` through some layers.

    ``wraps`` is a folder, which ``..`` cannot leave, or a whole scheme such as ``"s3://"``. A layer
    is ``"cache"``, ``"read_only"`` or a ``FilesystemWrapper`` subclass. The first layer is the
    closest to the storage.
    """
    uri = uri_text(wraps)
    return Layered(uri if paths.is_uri(uri) else os.path.abspath(uri), layers)


def configure(target: str | None = None, /, **options: Any) -> None:
    """Set options for a scheme (``"s3"``) or one bucket (``"s3://bucket"``). None unsets one.

    With no target, set those of the whole process, as in ``configure(bwlimit="50MiB")``.
    """
    default_registry.configure(target, **options)


def flush_caches() -> None:
    """Empty the caches of every filesystem in use."""
    default_registry.flush_caches()
