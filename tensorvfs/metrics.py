"""Counters of ``operations``, ``requests``, ``retries``, ``bytes_read`` and ``bytes_written``."""

from tensorvfs.filesystem_api.counters import get, reset, snapshot

__all__ = ["get", "reset", "snapshot"]
