"""Any fsspec backend as a scheme."""

from __future__ import annotations

import fsspec
from fsspec.registry import known_implementations

from tensorvfs.plugins.fsspec.dialects import dialect_of
from tensorvfs.plugins.fsspec.filesystem import FsspecFilesystem

__all__ = ["FSSPEC_VERSION", "filesystem_class", "protocols"]

FSSPEC_VERSION: str = fsspec.__version__


def protocols() -> set[str]:
    """Return the protocols in fsspec's registry, whether or not their packages are installed."""
    return {*known_implementations, *fsspec.registry}


def filesystem_class(protocol: str) -> type[FsspecFilesystem]:
    """Return the plugin for a protocol. If its package is missing, fsspec's error names it."""
    backend = fsspec.get_filesystem_class(protocol)
    dialect = dialect_of(backend)
    base = FsspecFilesystem
    if backend.__name__ == "HfFileSystem":
        from tensorvfs.plugins.fsspec.hub import HubFilesystem as base
    elif backend.__name__ == "S3FileSystem":
        from tensorvfs.plugins.fsspec.s3a import S3fsFilesystem as base
    members = {
        "protocol": protocol,
        "backend_class": backend,
        "dialect": dialect,
        "declared_options": (*base.declared_options, *dialect.declared_options),
        "__module__": __name__,
    }
    return type(backend.__name__, (base,), members)
