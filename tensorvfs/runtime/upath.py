"""``UPath("tvfs://s3/bucket/key")``, for ``universal_pathlib``, which finds it by entry point."""

from __future__ import annotations

from upath import UPath


class TensorVFSPath(UPath):  # type: ignore[misc]
    """A path on any scheme. Without a class of its own, ``UPath`` warns at each use."""

    __slots__ = ()
