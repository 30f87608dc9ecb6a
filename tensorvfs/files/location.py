"""A resolved URI, from which the names around it are derived."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorvfs.base.secrets import hide_secrets
from tensorvfs.filesystem_api import FileStatistics, Filesystem, paths
from tensorvfs.filesystem_api.errors import NotFoundError
from tensorvfs.loader.registry import default_registry
from tensorvfs.loader.uris import uri_text


@dataclass(frozen=True, slots=True)
class Location:
    """A filesystem and a path in it. It pickles as its URI.

    Derive names here and not by editing URIs: only the plugin knows where in a URI the path is.
    """

    filesystem: Filesystem
    path: str
    scheme: str = field(default="", compare=False)
    """As the user wrote it, so that names given back look like the ones given."""

    @classmethod
    def of(
        cls, uri: paths.PathLike | Location, options: Mapping[str, Any] | None = None
    ) -> Location:
        """Resolve a URI or local path, perhaps with options that beat its scheme's."""
        if isinstance(uri, Location):
            return uri
        text = uri_text(uri)
        return cls(*default_registry.resolve(text, options), paths.split_uri(text)[0])

    @property
    def uri(self) -> str:
        return self.filesystem.format_uri(self.scheme, self.path)

    @property
    def name(self) -> str:
        return paths.split(self.path)[1]

    @property
    def parent(self) -> Location:
        return self.at(paths.split(self.path)[0])

    def at(self, path: str) -> Location:
        """Return another path of the same filesystem."""
        return Location(self.filesystem, path, self.scheme)

    def child(self, name: str) -> Location:
        """Return a name, or a relative path, below this one. It is taken as it is."""
        return self.at(paths.join(self.path, name))

    def plus(self, suffix: str) -> Location:
        """Return the name with a suffix added."""
        return self.at(self.path + suffix)

    def canonical(self) -> Location:
        """Return the name that stays right when the working directory changes or a link moves."""
        return self.at(self.filesystem.canonical_path(self.path))

    def anchored(self) -> Location:
        """As ``canonical``, for the folder alone: a prefix, or a link, keeps its own name."""
        return self.parent.canonical().child(self.name)

    def stat(self) -> FileStatistics:
        return self.filesystem.stat(self.path)

    def stat_if_exists(self) -> FileStatistics | None:
        try:
            return self.stat()
        except NotFoundError:
            return None

    def read_bytes(self, limit: int | None = None) -> bytes:
        """Read one version of the whole file, or of its first ``limit`` bytes."""
        with self.filesystem.new_random_access_file(self.path) as file:
            length = file.stat().length
            buffer = bytearray(length if limit is None else min(length, limit))
            return bytes(memoryview(buffer)[: file.read_into(0, memoryview(buffer))])

    def __str__(self) -> str:
        """Return the URI for a message, without its password or signature."""
        return hide_secrets(self.uri)

    def __repr__(self) -> str:
        return f"<Location {self}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Location.of, (self.uri,)
