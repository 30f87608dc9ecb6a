"""What fsspec's SFTP and FTP backends leave out: links, failures, and replacing a file safely."""

from __future__ import annotations

import ftplib
import io
import os
import posixpath
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, NamedTuple

import fsspec
from fsspec.callbacks import Callback
from fsspec.utils import infer_storage_options

from tensorvfs.filesystem_api import Option, Options, paths
from tensorvfs.filesystem_api.errors import (
    DataLossError,
    FailedPreconditionError,
    PermissionDeniedError,
    UnavailableError,
    UnimplementedError,
)
from tensorvfs.plugins.fsspec import trust

TIME_KEYS = ("mtime", "LastModified", "last_modified", "updated", "modified", "modify", "created")
_SFTP_PIECE = 256 << 10
_MOST_LINKS = 8


class Stamp(NamedTuple):
    length: int
    rest: str


class _Entry(NamedTuple):
    mode: int
    link_target: str | None


class Dialect:
    """What serves for any other backend."""

    declared_options: ClassVar[tuple[Option, ...]] = ()
    renames: ClassVar[bool] = False
    """Whether servers of this kind can, as a rule, rename a file over another in one step."""

    def connect(
        self, backend: type, url: str, options: Options, **settings: Any
    ) -> tuple[Any, str]:
        """Return the fsspec filesystem for the URL of a host, and the path where it starts."""
        fs, base = fsspec.url_to_fs(url, **settings)
        return fs, base

    def list_directory(self, fs: Any, directory: str) -> list[dict[str, Any]]:
        return list(fs.ls(directory, detail=True))

    def describe(self, fs: Any, name: str) -> dict[str, Any]:
        info = dict(fs.info(name))
        return info | {"islink": True} if self.is_link(fs, name) else info

    def stamp(self, fs: Any, name: str) -> Stamp | None:
        """Return what changes with a file that has no version. None if opening it holds it."""
        info = fs.info(name)
        return Stamp(int(info["size"] or 0), str([info.get(key) for key in TIME_KEYS]))

    def is_link(self, fs: Any, name: str) -> bool:
        """Tell a link that ``info`` passes off as its target."""
        entry = self._entry(fs, name)
        return entry is not None and entry.link_target is not None

    def require_followable(self, fs: Any, link: str) -> None:
        """Raise if reading a link would not give all of its target."""

    def delete_file(self, fs: Any, name: str) -> None:
        fs.rm_file(name)

    def put(self, fs: Any, local_path: str, name: str, between_blocks: Callable[[], None]) -> None:
        hooks = {"between_blocks": lambda *_, **__: between_blocks()}
        fs.put_file(local_path, name, callback=Callback(hooks=hooks))

    def rename(self, fs: Any, old: str, new: str) -> None:
        """Rename a file. ``UnimplementedError`` if the server declines, and nothing has changed."""
        fs.mv(old, new)

    def replace(
        self,
        fs: Any,
        path: str,
        name: str,
        between_blocks: Callable[[], None],
        *,
        follows_links: bool,
    ) -> None:
        """Put a local file under a hidden name and rename it, so a failure leaves the old one."""
        name, old = self._follow_links(fs, name) if follows_links else (name, self._entry(fs, name))
        mode = old.mode if old and old.link_target is None else None
        staging = paths.staging_path(name)
        try:
            self._put_or_delete(fs, path, staging, between_blocks, mode)
            with self._deleted_on_failure(fs, staging):
                between_blocks()
                self.rename(fs, staging, name)
        except (UnimplementedError, PermissionError, ftplib.error_perm) as refusal:
            fs.dircache.clear()
            with suppress(FileNotFoundError):
                self.describe(fs, name)
                raise FailedPreconditionError(
                    f"the server does not let a new file be renamed over this one ({refusal}), so "
                    "it is left as it is; delete it first, or set the option atomic_rename to false"
                ) from refusal
            self._put_or_delete(fs, path, name, between_blocks, None)  # There is nothing to lose.

    def _put_or_delete(
        self, fs: Any, path: str, name: str, between_blocks: Callable[[], None], mode: int | None
    ) -> None:
        with self._deleted_on_failure(fs, name):
            if mode is not None:  # A private file's new content is never open to others.
                self._create(fs, name, mode)
            self.put(fs, path, name, between_blocks)

    @contextmanager
    def _deleted_on_failure(self, fs: Any, name: str) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with suppress(Exception):
                self.delete_file(fs, name)
            raise

    def _follow_links(self, fs: Any, name: str) -> tuple[str, _Entry | None]:
        for _ in range(_MOST_LINKS):
            entry = self._entry(fs, name)
            if not (entry and entry.link_target):
                return name, entry
            name = paths.clean(posixpath.join(paths.split(name)[0], entry.link_target))
        raise FailedPreconditionError("it is a loop of links")

    def _entry(self, fs: Any, name: str) -> _Entry | None:
        return None

    def _create(self, fs: Any, name: str, mode: int) -> None:
        raise NotImplementedError


class _Sftp(Dialect):
    declared_options = (
        Option("known_hosts", str, None, "A file of trusted host keys, in place of ssh's own."),
    )
    renames = True

    def connect(
        self, backend: type, url: str, options: Options, **settings: Any
    ) -> tuple[Any, str]:
        return trust.checking_host_keys(backend, options)(**settings | _login(url)), "/"

    def stamp(self, fs: Any, name: str) -> None:
        return None

    def rename(self, fs: Any, old: str, new: str) -> None:
        for rename in (fs.ftp.posix_rename, fs.ftp.rename):  # The first is OpenSSH's extension.
            try:
                return rename(old, new)  # type: ignore[no-any-return]
            except OSError as error:
                if type(error) not in (OSError, PermissionError):  # Not the server's refusal.
                    raise
                refusal = error
        raise UnimplementedError(str(refusal)) from refusal

    def _entry(self, fs: Any, name: str) -> _Entry | None:
        with suppress(FileNotFoundError):
            mode = fs.ftp.lstat(name).st_mode
            return _Entry(stat.S_IMODE(mode), fs.ftp.readlink(name) if stat.S_ISLNK(mode) else None)
        return None

    def _create(self, fs: Any, name: str, mode: int) -> None:
        with fs.open(name, "wb") as file, suppress(OSError):  # Not every server has permissions.
            file.chmod(mode)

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

    declared_options = (
        Option("verify_tls", bool, None, "Use TLS. With false, accept any certificate."),
        Option("ca_bundle", str, None, "Use TLS, and trust this file or folder of certificates."),
    )
    renames = True

    def connect(
        self, backend: type, url: str, options: Options, **settings: Any
    ) -> tuple[Any, str]:
        settings = trust.ftp_settings(backend, options, settings)
        return trust.checking_certificates(backend, options)(**settings | _login(url)), "/"

    def stamp(self, fs: Any, name: str) -> Stamp | None:
        """Ask without a listing. MLST also tells apart two files of one length and second."""
        for command in ("MLST", "MDTM"):
            with suppress(ftplib.error_perm):
                fs.ftp.voidcmd("TYPE I")
                return Stamp(fs.ftp.size(name), fs.ftp.sendcmd(f"{command} {name}"))
        return super().stamp(fs, name)

    def rename(self, fs: Any, old: str, new: str) -> None:
        try:
            fs.mv(old, new)
        except ftplib.error_perm as refusal:
            raise UnimplementedError(str(refusal)) from refusal

    def _create(self, fs: Any, name: str, mode: int) -> None:
        fs.ftp.storbinary(f"STOR {name}", io.BytesIO())
        with suppress(ftplib.error_perm):  # Not every server has permissions.
            fs.ftp.voidcmd(f"SITE CHMOD {mode:o} {name}")

    def list_directory(self, fs: Any, directory: str) -> list[dict[str, Any]]:
        entries = super().list_directory(fs, directory)
        try:
            listed = _ftp_entries(fs, directory)
        except ftplib.error_perm as error:
            if not entries:
                raise PermissionDeniedError(f"the server refuses to list it: {error}") from error
            return entries
        is_link = {name: each.link_target is not None for name, each in listed.items()}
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

    def _entry(self, fs: Any, name: str) -> _Entry | None:
        directory, bare = paths.split(name)
        with suppress(ftplib.error_perm):
            return _ftp_entries(fs, directory).get(bare)
        return None


def _ftp_entries(fs: Any, directory: str) -> dict[str, _Entry]:
    """Read a LIST in the style of ``ls -l``."""
    lines: list[str] = []
    fs.ftp.dir(directory, lines.append)
    entries = {}
    for fields in (line.split(maxsplit=8) for line in lines):
        if len(fields) == 9 and fields[8] not in (".", ".."):
            flags, name, target = fields[0], fields[8], None
            if flags.startswith("l"):
                name, _, target = name.partition(" -> ")
            mode = sum(0o400 >> n for n, flag in enumerate(flags[1:10]) if flag.islower())
            entries[name] = _Entry(mode, target)
    return entries


def _login(url: str) -> dict[str, Any]:
    found = infer_storage_options(url)
    return {name: found[name] for name in ("host", "port", "username", "password") if name in found}


def dialect_of(backend_class: type) -> Dialect:
    """Tell it by name, since paramiko is not ours to import."""
    known = {"SFTPFileSystem": _Sftp, "FTPFileSystem": _Ftp}
    names = (each.__name__ for each in backend_class.__mro__)
    return next((known[name] for name in names if name in known), Dialect)()
