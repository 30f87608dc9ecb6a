"""Every scheme as one fsspec filesystem, for pandas, pyarrow and the rest of that ecosystem.

``tvfs://s3/bucket/key`` is ``s3://bucket/key``. Writing ``tvfs://s3://bucket/key`` works too.
"""

from __future__ import annotations

import os
import sys
import traceback
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import IO, Any, cast

import fsspec
from fsspec.core import OpenFile
from fsspec.utils import stringify_path

from tensorvfs.errors import AlreadyExistsError, CancelledError, InvalidArgumentError, OpError
from tensorvfs.files import copying, opening, unclosed
from tensorvfs.files.location import Location
from tensorvfs.files.streams import BinaryWriter
from tensorvfs.files.transaction import transaction
from tensorvfs.filesystem_api import FileStatistics, Filesystem, paths
from tensorvfs.filesystem_api.errors import NotADirectory
from tensorvfs.loader.registry import default_registry

__all__ = ["TensorVFSFileSystem"]

_PROTOCOL = "tvfs"
_FSSPEC_OPTIONS = {"auto_mkdir", "listings_expiry_time", "max_paths", "use_listings_cache"}
"""They hold as it is: parents are always made, and no listing is cached."""


class TensorVFSFileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """The protocol ``tvfs``. Missing parents are created on writing, as on an object store.

    Its ``storage_options`` are options of the scheme that a path names, and beat all others.
    """

    protocol = _PROTOCOL

    def __init__(self, **storage_options: Any) -> None:
        super().__init__(**storage_options)
        self._options = {k: v for k, v in storage_options.items() if k not in _FSSPEC_OPTIONS}
        self._in_use: dict[str, Filesystem] = {}
        """By scheme and host. The registry does not keep a filesystem that has our options."""

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        text = stringify_path(path).removeprefix(f"{_PROTOCOL}://")
        scheme, rest = paths.split_uri(text)
        if scheme:
            text = f"{scheme}/{rest if _needs_leading_slash(scheme, rest) else rest.lstrip('/')}"
        return text.strip("/")

    def unstrip_protocol(self, name: str) -> str:
        return f"{_PROTOCOL}://{self._strip_protocol(name)}"

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        name = self._strip_protocol(path)
        if "/" not in name:
            return _scheme_info(name)
        return _info(name, self._locate(name).stat())

    def exists(self, path: str, **kwargs: Any) -> bool:
        return self._type(path) is not None

    def isdir(self, path: str) -> bool:
        return self._type(path) == "directory"

    def isfile(self, path: str) -> bool:
        return self._type(path) == "file"

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(self.info(path)["mtime"], UTC)

    def sign(self, path: str, expiration: int = 100, **kwargs: Any) -> str:
        if kwargs:  # Another backend's ``method="PUT"`` must not get a URL for downloads.
            raise InvalidArgumentError(f"sign makes URLs for downloads, and takes no {min(kwargs)}")
        location = self._locate(path)
        return location.filesystem.presign(location.path, int(expiration))

    def ls(self, path: str, detail: bool = True, **kwargs: Any) -> list[Any]:
        name = self._strip_protocol(path)
        if not name:
            entries = [_scheme_info(scheme) for scheme in default_registry.schemes()]
        else:
            location = self._locate(name)
            try:
                entries = [
                    _info(self._child_name(name, location, child), statistics)
                    for child, statistics in location.filesystem.scan(location.path)
                ]
            except NotADirectory:
                entries = [self.info(name)]
            for entry in entries:
                if entry["islink"] and entry["type"] == "directory":
                    entry["type"] = "link"  # Or fsspec's walk would enter it, and may never end.
        entries.sort(key=lambda entry: entry["name"])
        return entries if detail else [entry["name"] for entry in entries]

    def mkdir(self, path: str, create_parents: bool = True, **kwargs: Any) -> None:
        location = self._locate(path)
        if create_parents:
            _make_parents(location)
        if _keeps_directories(location):
            location.filesystem.create_dir(location.path)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        location = self._locate(path)
        if not exist_ok and self.exists(path):
            raise AlreadyExistsError("the path exists", operation="makedirs", uri=location.uri)
        if _keeps_directories(location):
            location.filesystem.recursively_create_dir(location.path)

    def rmdir(self, path: str) -> None:
        location = self._locate(path)
        location.filesystem.delete_dir(location.path)

    def rm_file(self, path: str) -> None:
        location = self._locate(path)
        location.filesystem.delete_file(location.path)

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        whole_trees = recursive and maxdepth is None
        names = self.expand_path(path, recursive and not whole_trees, maxdepth)
        for name in reversed(names):  # Each directory after its content.
            location = self._locate(name)
            if location.filesystem.is_root(location.path):
                raise InvalidArgumentError(
                    "a root is not removed", operation="rm", uri=location.uri
                )
            if whole_trees:
                location.filesystem.delete_recursively(location.path)
            elif recursive and self.isdir(name):
                self.rmdir(name)
            else:
                self.rm_file(name)

    def cp_file(self, path1: str, path2: str, **kwargs: Any) -> None:
        source, target = self._locate(path1), self._locate(path2)
        if source.stat().is_directory:
            self.makedirs(path2, exist_ok=True)
        else:
            _make_parents(target)
            copying.copy_file(source, target)

    def mv(self, path1: Any, path2: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(path1, str) and isinstance(path2, str) and not path2.endswith("/"):
            source, target = self._locate(path1), self._locate(path2)
            is_plain = self.isfile(path1) and not self.isdir(path2)
            if is_plain and source.filesystem is target.filesystem:
                _make_parents(target)
                return source.filesystem.rename_file(source.path, target.path)
        super().mv(path1, path2, *args, **kwargs)

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **kwargs: Any
    ) -> bytes:
        with opening.open(self._locate(path), "rb", buffering=0) as file:
            if start is None and end is None:
                return file.read()
            first, last, _ = slice(start, end).indices(file.seek(0, os.SEEK_END))
            file.seek(first)
            return file.read(max(0, last - first))

    def pipe_file(self, path: str, value: bytes, mode: str = "overwrite", **kwargs: Any) -> None:
        with self.open(path, "xb" if mode == "create" else "wb") as file:
            file.write(value)

    def _open(
        self, path: str, mode: str = "rb", autocommit: bool = True, **kwargs: Any
    ) -> IO[bytes]:
        location = self._locate(path)
        if "r" in mode:
            reader = opening.open(location, mode)
            cast(Any, reader).size = cast(Any, reader).raw.size()  # fsspec's helpers ask for it.
            return reader
        _make_parents(location)
        if not autocommit:
            return _deferred(location, mode)
        writer = opening.open(location, mode)
        writer.__class__ = _Writer
        return writer

    def _type(self, path: str) -> str | None:
        """Unlike fsspec's own predicates, this lets a denied or failed request raise."""
        try:
            return cast(str, self.info(path)["type"])
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _locate(self, path: str) -> Location:
        scheme, _, rest = self._strip_protocol(path).partition("/")
        if not paths.SCHEME.fullmatch(scheme):
            raise InvalidArgumentError(
                f"{path!r} must start with a scheme, as tvfs://s3/bucket does"
            )
        try:
            location = Location.of(f"{scheme}://{rest or '/'}", self._options)
        except InvalidArgumentError as refusal:
            try:  # fsspec drops the third slash of a scheme whose paths are absolute.
                location = Location.of(f"{scheme}:///{rest}", self._options)
            except InvalidArgumentError:
                raise refusal from None
        if self._options:
            self._in_use[f"{scheme}/{rest.partition('/')[0]}"] = location.filesystem
        return location

    def _child_name(self, name: str, location: Location, child: str) -> str:
        plain = f"{name}/{child}"
        if location.child(child).uri == paths.join(location.uri, child):
            return plain
        return cast(str, self._strip_protocol(location.child(child).uri))  # It needs escaping.


class _Writer(BinaryWriter):
    """``with fsspec.open(...)`` calls ``close`` even after an exception, which must abort."""

    def close(self) -> None:
        for frame, _ in islice(traceback.walk_stack(sys._getframe()), 4):
            if frame.f_code is OpenFile.__exit__.__code__ and self._raw.is_held_back:
                error = sys.exception() if any(frame.f_locals.get("args", ())) else None
                if not unclosed.ends_well(self, error):
                    return self.abort()
        super().close()


def _needs_leading_slash(scheme: str, rest: str) -> bool:
    """Tell whether ``scheme:///a`` and ``scheme://a`` are both names, of different things."""
    if not rest.startswith("/"):
        return False
    try:
        absolute = Location.of(f"{scheme}://{rest}")
        return absolute.path != Location.of(f"{scheme}://{rest.lstrip('/')}").path
    except OpError:
        return False


def _deferred(location: Location, mode: str) -> IO[bytes]:
    """Give a file for fsspec's transactions, which call its ``commit`` or ``discard``."""
    with ExitStack() as opened:
        file = opened.enter_context(transaction(location)).open(location, mode)
        opened.callback(file.close)
        staged = opened.pop_all()
    cast(Any, file).commit = staged.close
    cast(Any, file).discard = partial(staged.__exit__, CancelledError, CancelledError(), None)
    return file


def _keeps_directories(location: Location) -> bool:
    filesystem = location.filesystem
    return filesystem.implements("create_dir") or not filesystem.implements("new_writable_file")


def _make_parents(location: Location) -> None:
    if location.filesystem.guarantees.real_directories:
        location.filesystem.recursively_create_dir(location.parent.path)


def _info(name: str, statistics: FileStatistics) -> dict[str, Any]:
    return {
        "name": name,
        "size": 0 if statistics.is_directory else statistics.length,
        "type": "directory" if statistics.is_directory else "file",
        "mtime": statistics.mtime_nsec / 1e9,
        "islink": statistics.is_symlink,
        "version": statistics.version,
    }


def _scheme_info(name: str) -> dict[str, Any]:
    return _info(name, FileStatistics(length=0, mtime_nsec=0, is_directory=True))


# The package's entry point says the same, but a source tree that is not installed has none.
fsspec.register_implementation(_PROTOCOL, TensorVFSFileSystem, clobber=True)
