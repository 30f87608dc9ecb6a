"""The base of a plugin whose URIs start with a host."""

from __future__ import annotations

from tensorvfs.filesystem_api import paths
from tensorvfs.filesystem_api.filesystem import Filesystem


class RemoteFilesystem(Filesystem):
    """Subclass this for ``scheme://host/path``, where the host may also be a bucket or a share.

    Each host is a root: ``rm -r`` refuses it, and ``..`` stops at it, as in any URL. Each
    also gets an instance of its own, so the two paths of a copy or a rename are on one host.
    """

    @staticmethod
    def split_host(path: str) -> tuple[str, str]:
        """Return the host, with any user and port as typed, and the absolute path on it."""
        host, name = paths.unfold(path)
        return host, f"/{name}"

    def translate_name(self, uri: str) -> str:
        host, slash, name = paths.split_uri(uri)[1].partition("/")
        return paths.fold(host, name) or slash

    def format_uri(self, scheme: str, path: str) -> str:
        host, name = self.split_host(path)
        return super().format_uri(scheme, host + name if "/" in path else host)

    def is_root(self, path: str) -> bool:
        return "/" not in path.rstrip("/")
