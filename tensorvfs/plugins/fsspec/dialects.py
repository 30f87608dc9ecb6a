"""The calls in which fsspec's SFTP and FTP backends hide a failure or a link."""

from __future__ import annotations

import ftplib
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fsspec.callbacks import Callback

from tensorvfs.filesystem_api import paths
from tensorvfs.filesystem_api.errors import (
    DataLossError,
    PermissionDeniedError,
    UnavailableError,
    UnimplementedError,
)

_SFTP_PIECE = 256 << 10


class Dialect:
    """What serves for any other backend."""

    def list_directory(self, fs: Any, directory: str) -> list[dict[str, Any]]:
        return list(fs.ls(directory, detail=True))

    def describe(self, fs: Any, name: str) -> dict[str, Any]:
        info = dict(fs.info(name))
        return info | {"islink": True} if self.is_link(fs, name) else info

    def is_link(self, fs: Any, name: str) -> bool:
        """Tell a link that ``info`` passes off as its target."""
        return False

    def require_followable(self, fs: Any, link: str) -> None:
        """Raise if reading a link would not give all of its target."""

    def delete_file(self, fs: Any, name: str) -> None:
        fs.rm_file(name)

    def put(self, fs: Any, local_path: str, name: str, between_blocks: Callable[[], None]) -> None:
        hooks = {"between_blocks": lambda *_, **__: between_blocks()}
        fs.put_file(local_path, name, callback=Callback(hooks=hooks))


class _Sftp(Dialect):
    def is_link(self, fs: Any, name: str) -> bool:
        with suppress(FileNotFoundError):
            return stat.S_ISLNK(fs.ftp.lstat(name).st_mode)
        return False

    def delete_file(self, fs: Any, name: str) -> None:
        fs.ftp.remove(name)  # fsspec takes a link to a directory for one.

    def put(self, fs: Any, local_path: str, name: str, between_blocks: Callable[[], None]) -> None:
        """paramiko's own put ignores the answers to its last writes, so a refusal leaves a hole.

        A write that is not pipelined reads the answers to all before it, so the last is not.
        """
        length = os.path.getsize(local_path)
        with open(local_path, "rb") as source, fs.open(name, "wb") as target:
            target.set_pipelined(True)
            while (left := length - 1 - source.tell()) > 0:
                between_blocks()
                target.write(source.read(min(left, _SFTP_PIECE)))
            target.set_pipelined(False)
            target.write(source.read())
        if (stored := fs.size(name)) != length:  # It ignores the answer to a close too.
            raise DataLossError(f"the server stored {stored} of {length} bytes")


class _Ftp(Dialect):
    """fsspec lists by MLSD, which shows no links, and takes a failure for an empty directory."""

    def list_directory(self, fs: Any, directory: str) -> list[dict[str, Any]]:
        entries = super().list_directory(fs, directory)
        try:
            is_link = _ftp_names(fs, directory)
        except ftplib.error_perm as error:
            if not entries:
                raise PermissionDeniedError(f"the server refuses to list it: {error}") from error
            return entries
        if is_link and not entries and not all(is_link.values()):  # MLSD omits dangling links.
            raise UnavailableError("the server's listing failed")
        return [each | {"islink": is_link.get(paths.split(each["name"])[1])} for each in entries]

    def describe(self, fs: Any, name: str) -> dict[str, Any]:
        try:
            return super().describe(fs, name)
        except FileNotFoundError:  # That only means that its directory's listing lacks it.
            with suppress(ftplib.error_perm, ftplib.error_temp):  # Either can mean "missing".
                fs.ftp.voidcmd("TYPE I")
                size, time = fs.ftp.size(name), fs.ftp.voidcmd(f"MDTM {name}")[4:]
                return {"type": "file", "size": size, "modify": time}
            raise

    def require_followable(self, fs: Any, link: str) -> None:
        info = fs.info(link)
        if info.get("unix.mode", "").startswith("l") or "link" in info["type"]:
            raise UnimplementedError("the server gives no length for a link; name its target")

    def is_link(self, fs: Any, name: str) -> bool:
        directory, bare = paths.split(name)
        with suppress(ftplib.error_perm):
            return _ftp_names(fs, directory).get(bare, False)
        return False


def _ftp_names(fs: Any, directory: str) -> dict[str, bool]:
    """Tell for each name whether it is a link, from a LIST in the style of ``ls -l``."""
    lines: list[str] = []
    fs.ftp.dir(directory, lines.append)
    names = {}
    for fields in (line.split(maxsplit=8) for line in lines):
        if len(fields) == 9 and fields[8] not in (".", ".."):
            is_link = fields[0].startswith("l")
            names[fields[8].partition(" -> ")[0] if is_link else fields[8]] = is_link
    return names


def dialect_of(backend_class: type) -> Dialect:
    """Tell it by name, since paramiko is not ours to import."""
    known = {"SFTPFileSystem": _Sftp, "FTPFileSystem": _Ftp}
    names = (each.__name__ for each in backend_class.__mro__)
    return next((known[name] for name in names if name in known), Dialect)()
