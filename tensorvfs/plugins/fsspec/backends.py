"""Opens fsspec filesystems, and keeps them safe to share and never stale."""

from __future__ import annotations

import os
import re
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import fsspec
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.dircache import DirCache
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.tar import TarFileSystem

from tensorvfs.base.forks import ForkSafeLock, Origin
from tensorvfs.base.threads import off_main_thread
from tensorvfs.filesystem_api import paths
from tensorvfs.filesystem_api.errors import (
    TRANSLATED,
    AlreadyExistsError,
    DataLossError,
    FailedPreconditionError,
    NotFoundError,
    OpError,
    PermissionDeniedError,
    UnauthenticatedError,
    UnavailableError,
    UnknownError,
    translate,
)

Result = TypeVar("Result")

CHAIN = "::"
_MOST_KEPT = 8
_OWN_PROTOCOL = "tvfs"
_COMPRESSIONS = {"gzip": b"\x1f\x8b\x08", "bz2": b"BZh[1-9]1AY&SY", "xz": b"\xfd7zXZ\x00"}
_BY_NAME: dict[str, type[OpError]] = {
    **dict.fromkeys(
        ("BadZipFile", "BadGzipFile", "TarError", "LZMAError", "EOFError"), DataLossError
    ),
    "AuthenticationException": UnauthenticatedError,
    "NoValidConnectionsError": UnavailableError,
}
"""By name, since the backends' packages are not ours to import."""
_ABOUT_A_FILE = (NotFoundError, AlreadyExistsError, FailedPreconditionError, PermissionDeniedError)
_BY_STATUS: dict[int, type[OpError]] = {401: UnauthenticatedError, 403: PermissionDeniedError}


@dataclass
class Backend:
    """An fsspec filesystem, and the place in it where paths start."""

    fs: Any
    base: str
    lock: AbstractContextManager[object]
    """Blocking backends share a connection or an archive's cursor, so they take turns."""
    version: str | None
    """Of the archive that holds the files, if one does."""
    is_suspect: bool = False
    """It failed in a way that may have cost it its connection, which few backends make again."""
    local_archive: tuple[str, os.stat_result] | None = None
    """Its path, and how it stood when it was opened."""

    @property
    def is_overwritten(self) -> bool:
        """Whether a local archive was written in place. One that was replaced stays readable."""
        if self.local_archive:
            path, then = self.local_archive
            with suppress(FileNotFoundError):
                now = os.stat(path)
                is_changed = (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)
                return is_changed and os.path.samestat(now, then)
        return False

    def call(self, action: Callable[[Any], Result]) -> Result:
        """Act on the filesystem, and turn its own errors into ours.

        Ctrl-C inside a client would leave its connection in the middle of an answer.
        """

        def act() -> Result:
            try:
                with self.lock, _translated(is_archive=self.version is not None):
                    return action(self.fs)
            except TRANSLATED as error:
                self.is_suspect |= not isinstance(translate(error), _ABOUT_A_FILE)
                raise

        return off_main_thread(act)

    def look(self, action: Callable[[Any], Result]) -> Result:
        """As ``call``, for what must not be answered from a cache."""

        def act(fs: Any) -> Result:
            if not fs.async_impl:  # Some read back what they cache, so theirs cannot be turned off.
                fs.dircache.clear()
            try:
                return action(fs)
            except FileNotFoundError:
                fs.invalidate_cache()  # The Hub's remembers that a repository is missing.
                raise

        return self.call(act)


class Backends:
    """The few backends of one protocol that were used last."""

    def __init__(
        self,
        protocol: str,
        storage_options: Mapping[str, Any],
        connect: Callable[..., tuple[Any, str]],
    ) -> None:
        self._connect = connect
        self._protocol = protocol
        self._options = {**storage_options, "skip_instance_cache": True}
        self._lock = ForkSafeLock()
        self._kept: OrderedDict[tuple[str, str | None, Origin], Backend] = OrderedDict()
        # Archives close in __del__, which must come before the interpreter takes modules apart.
        weakref.finalize(self, self._kept.clear)

    def get(self, start: str) -> Backend:
        """Return the backend for a host or bucket, or for ``::`` and the URL of a container."""
        version = None
        with _translated(is_archive=start.startswith(CHAIN)):
            if start.startswith(CHAIN):
                links, _, container = start.rpartition(CHAIN)
                container = _through_our_plugins(container)
                start, version = links + CHAIN + container, _container_version(container)
            key = start, version, Origin()
            with self._lock:
                if key not in self._kept or self._kept[key].is_suspect:
                    self._kept[key] = self._open(start, version)
                    if len(self._kept) > _MOST_KEPT:
                        self._kept.popitem(last=False)
                self._kept.move_to_end(key)
                return self._kept[key]

    def clear(self) -> None:
        """Let go of them all. An open file keeps its own."""
        with self._lock:
            self._kept.clear()

    def _open(self, start: str, version: str | None) -> Backend:
        archive = None
        if start.startswith(CHAIN):
            outer, path = fsspec.url_to_fs(start.rpartition(CHAIN)[2])
            if version and isinstance(outer, LocalFileSystem):
                archive = path, os.stat(path)
            url, options = f"{self._protocol}://{start}", {self._protocol: self._options}
            if compression := _tar_compression(url):
                options["tar"] = {"compression": compression, **options.get("tar", {})}
            fs, base = fsspec.url_to_fs(url, **options)
            # Listing stops just short of the stream's end, where its only checksum lies.
            while compression and isinstance(fs, TarFileSystem) and fs.fo.read(1 << 20):
                pass
        else:
            fs, base = self._connect(url=f"{self._protocol}://{start}/", **self._options)
        if fs.async_impl and isinstance(fs.dircache, DirCache):
            fs.dircache.use_listings_cache = False
        if isinstance(fs, AbstractArchiveFileSystem) and fs.ls("", detail=False) == ["."]:
            base = "."  # What ``tar -C folder .`` makes.
        lock = nullcontext() if fs.async_impl else ForkSafeLock()
        return Backend(fs, base, lock, version, local_archive=archive)


def _through_our_plugins(url: str) -> str:
    """Have a container read like any other URI: with our options, schemes and read-ahead."""
    if paths.split_uri(url)[0] in ("", "file", _OWN_PROTOCOL):
        return url
    return f"{_OWN_PROTOCOL}://{url}"


def _tar_compression(url: str) -> str | None:
    """Tell it by content, since fsspec goes by the name and knows neither ``.tgz`` nor ``.txz``."""
    links = url.split(CHAIN)
    tars = [number for number, link in enumerate(links) if paths.split_uri(link)[0] == "tar"]
    if len(tars) != 1:  # fsspec would give the one answer to them all.
        return None
    with fsspec.open(CHAIN.join(links[tars[0] + 1 :])) as file:
        start = file.read(10)
    return next((name for name, mark in _COMPRESSIONS.items() if re.match(mark, start)), None)


def _container_version(url: str) -> str | None:
    fs, path = fsspec.url_to_fs(url)
    info = fs.info(path)
    if info["type"] == "directory":
        return None
    return "-".join(str(info.get(key)) for key in ("size", "version", "mtime", "ino"))


@contextmanager
def _translated(*, is_archive: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        kind = next(
            filter(None, (_BY_NAME.get(each.__name__) for each in type(error).__mro__)), None
        )
        if isinstance(error, EOFError) and not is_archive:
            raise UnavailableError("the server closed the connection") from error
        if isinstance(error, zlib.error):
            kind = DataLossError
        kind = kind or _BY_STATUS.get(getattr(getattr(error, "response", None), "status_code", 0))
        if isinstance(error, TRANSLATED) and not kind:
            raise
        raise (kind or UnknownError)(f"{type(error).__name__}: {error}") from error
