"""Where plugins come from. They are known by name, and imported only when used."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any, TypeAlias

from tensorvfs.filesystem_api import Filesystem, Options

Factory: TypeAlias = Callable[[Options], Filesystem]

ENTRY_POINT_GROUP = "tensorvfs.filesystems"
ALIASES = {"": "file", "gcs": "gs"}
EXTRAS = {"s3": "s3", "gs": "gcs"}
"""The extra of this package that a built-in scheme needs."""

_BUILT_IN = {
    "file": "tensorvfs.plugins.local:LocalFilesystem",
    "memory": "tensorvfs.plugins.memory:MemoryFilesystem",
    "s3": "tensorvfs.plugins.s3:S3Filesystem",
    "gs": "tensorvfs.plugins.gcs:GCSFilesystem",
}


@dataclass(frozen=True)
class Source:
    """A way to get a scheme's factory."""

    origin: str
    load: Callable[[], Any]
    version: str | None = None


def built_in() -> dict[str, Source]:
    """Give the schemes that ship with the package."""
    return {
        scheme: Source("built-in", partial(resolve_name, name))
        for scheme, name in _BUILT_IN.items()
    }


def installed() -> dict[str, Source]:
    """Give the schemes that installed packages offer through entry points."""
    from importlib.metadata import entry_points

    sources = {}
    for point in entry_points(group=ENTRY_POINT_GROUP):
        package, version = (point.dist.name, point.dist.version) if point.dist else ("?", None)
        sources[point.name] = Source(f"package {package} ({point.value})", point.load, version)
    return sources
