"""The local disk."""

from tensorvfs.plugins.local.filesystem import LocalFilesystem

__all__ = ["LocalFilesystem"]
