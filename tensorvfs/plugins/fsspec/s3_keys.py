"""S3's keys through s3fs. One that would be taken for another is refused, never rewritten."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tensorvfs.filesystem_api import FileStatistics, paths
from tensorvfs.filesystem_api.errors import (
    InvalidArgumentError,
    IsADirectory,
    NotADirectory,
    UnimplementedError,
)
from tensorvfs.plugins.fsspec.backends import CHAIN, Backend
from tensorvfs.plugins.fsspec.filesystem import FsspecFilesystem

_ADVICE = "use s3:// for it"


class S3fsFilesystem(FsspecFilesystem):
    """As on ``s3://``, a path keeps its last slash, and then never stands for a file."""

    def translate_name(self, uri: str) -> str:
        key = paths.split_uri(uri)[1].partition("/")[2]
        _require_addressable(key)
        return super().translate_name(uri) + "/" * key.endswith("/")

    def canonical_path(self, path: str) -> str:
        return path.removesuffix("/")

    def stat(self, path: str) -> FileStatistics:
        statistics = super().stat(path)
        if path.endswith("/") and not statistics.is_directory:
            raise NotADirectory("it is a file, not a folder")
        return statistics

    def _by_name(
        self, directory: str, entries: list[dict[str, Any]], prefix: str
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        seen = set()
        for info in entries:
            name = info["name"].rpartition("/")[2]
            is_marker = not name and info["type"] == "file"
            if is_marker or not name.startswith(prefix):
                continue
            if name in seen or _is_misread(name):
                what = "a file and a folder" if name in seen else "something"
                raise UnimplementedError(
                    f"it holds {what} named {name!r}, which s3fs cannot address; {_ADVICE}"
                )
            seen.add(name)
            yield name, info

    def _make_room(self, path: str) -> tuple[Backend, str]:
        if path.endswith("/"):
            raise IsADirectory("a name that ends in '/' is a directory")
        return super()._make_room(path)

    def _locate(self, path: str) -> tuple[Backend, str]:
        _require_addressable(paths.unfold(path)[1])  # The host joins names to what was typed.
        return super()._locate(path.removesuffix("/"))


def _is_misread(name: str) -> bool:
    return name in ("", ".", "..") or "?versionId=" in name or CHAIN in name


def _require_addressable(key: str) -> None:
    if key and any(map(_is_misread, key.removesuffix("/").split("/"))):
        raise InvalidArgumentError(f"s3fs cannot address the key {key!r}; {_ADVICE}")
