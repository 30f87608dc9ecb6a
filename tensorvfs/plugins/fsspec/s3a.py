"""``s3a://`` is s3fs, with the endpoint and the credentials of ``s3://``.

A key that s3fs would take for another is refused, never rewritten.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from fsspec.config import conf

from tensorvfs.filesystem_api import FileStatistics, Options, paths
from tensorvfs.filesystem_api.errors import (
    InvalidArgumentError,
    IsADirectory,
    NotADirectory,
    UnimplementedError,
)
from tensorvfs.plugins.fsspec.backends import CHAIN, Backend
from tensorvfs.plugins.fsspec.filesystem import FsspecFilesystem
from tensorvfs.plugins.object_store.options import checked_endpoint

_CREDENTIALS = {
    "anon": "anonymous",
    "profile": "profile",
    "key": "access_key_id",
    "secret": "secret_access_key",
    "token": "session_token",
}
_OTHER_CREDENTIALS = {"username", "password", "session", "aws_access_key_id"}

_ADVICE = "use s3:// for it"


def with_s3_settings(options: Options, s3: Options) -> Options:
    """Return the options of ``s3a://``, with what they leave open filled from those of ``s3://``.

    Its own endpoint takes none of them, and its own credentials take only the endpoint.
    """
    for name in options.keys() & s3.keys():  # Those of the layers, which it shares.
        if options.describe(name).source == "default" != s3.describe(name).source:
            options = options.updated({name: s3[name]}, "s3")
    given = {**conf.get("s3", {}), **conf.get("s3a", {}), **(options["storage_options"] or {})}
    named = {*given, *(given.get("client_kwargs") or ())}
    if "endpoint_url" in named:
        return options
    shared = {
        "endpoint_url": checked_endpoint(s3["endpoint"]),
        "requester_pays": s3["requester_pays"],
    }
    if named.isdisjoint({*_CREDENTIALS, *_OTHER_CREDENTIALS}):
        shared |= {theirs: s3[ours] for theirs, ours in _CREDENTIALS.items()}
    merged = _set(shared) | given
    nested = {
        "client_kwargs": _set({"region_name": s3["region"], "verify": s3["ca_bundle"]}),
        "config_kwargs": _set({"s3": s3["addressing"] and {"addressing_style": s3["addressing"]}}),
    }
    if not s3["verify_tls"]:
        nested["client_kwargs"]["verify"] = False
    merged |= {name: each | (given.get(name) or {}) for name, each in nested.items() if each}
    return options.updated({"storage_options": merged}, "s3") if merged != given else options


def _set(values: Mapping[str, Any]) -> dict[str, Any]:
    stripped = {k: v.strip() if isinstance(v, str) else v for k, v in values.items()}
    return {name: value for name, value in stripped.items() if value}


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
