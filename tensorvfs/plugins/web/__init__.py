"""Files on web servers, read-only."""

from tensorvfs.plugins.web.filesystem import HTTPFilesystem, HTTPSFilesystem

__all__ = ["HTTPFilesystem", "HTTPSFilesystem"]
