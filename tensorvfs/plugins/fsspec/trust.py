"""Checks who an SFTP or FTP server is before it gets a password. fsspec trusts any server."""

from __future__ import annotations

import ftplib
import inspect
import os
import re
import ssl
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

from fsspec.config import conf

from tensorvfs.filesystem_api import Options
from tensorvfs.filesystem_api.errors import InvalidArgumentError, UnauthenticatedError

_KNOWN_HOSTS = ("~/.ssh/known_hosts", "/etc/ssh/ssh_known_hosts")
_SSH_PORT = 22
_FOR_ANY_BACKEND = {
    "skip_instance_cache",
    "use_listings_cache",
    "listings_expiry_time",
    "max_paths",
}


def checking_host_keys(backend: Any, options: Options) -> type:
    """Return a subclass of the SFTP backend that connects only to a server in ``known_hosts``."""
    paramiko: Any = import_module("paramiko")  # It is optional, and has no types.

    files = [options["known_hosts"]] if options["known_hosts"] else _KNOWN_HOSTS
    policy = (options["storage_options"] or {}).get("host_key_policy")  # fsspec's own setting.
    accepts_unknown = policy in ("auto_add", "warning")

    class Transport(paramiko.Transport):  # type: ignore[misc]
        _is_closing = False

        def close(self) -> None:
            self._is_closing = True
            super().close()

        def stop_thread(self) -> None:
            if self._is_closing:  # paramiko calls it at exit, before we store the open files.
                super().stop_thread()

    class KnownHost(paramiko.MissingHostKeyPolicy):  # type: ignore[misc]
        """The client is given no keys, so it asks about each server before it logs in."""

        def __init__(self, host: str, port: int) -> None:
            name = host if port == _SSH_PORT else f"[{host}]:{port}"
            self._entries = [each for file in files for each in _entries(file, name)]
            self._advice = f"connect once with `ssh -p {port} {host}` to check and record it"

        def make_transport(self, *arguments: Any, **settings: Any) -> Transport:
            """Ask for a kind of key that is on record, since a server has several."""
            transport = Transport(*arguments, **settings)
            known = {kind for marker, kind, _ in self._entries if not marker}
            security = transport.get_security_options()
            security.key_types = sorted(
                security.key_types, key=lambda kind: re.sub("^rsa-.*", "ssh-rsa", kind) not in known
            )
            return transport

        def missing_host_key(self, client: Any, hostname: str, key: Any) -> None:
            markers = {marker for marker, _, text in self._entries if text == key.get_base64()}
            shown = f"the host key of {hostname} ({key.get_name()} {key.fingerprint})"
            if "@revoked" in markers:
                raise UnauthenticatedError(f"{shown} is revoked in {files[0]}")
            if "" in markers:
                return
            if any(not marker for marker, _, _ in self._entries):
                raise UnauthenticatedError(
                    f"{shown} is not the one in {files[0]}, so this may be another server; if its "
                    f"key has really changed, remove the old one with `ssh-keygen -R '{hostname}'`"
                )
            if not accepts_unknown:
                raise UnauthenticatedError(f"{shown} is not in {files[0]}; {self._advice}")

    class Checking(backend):  # type: ignore[misc]
        def _connect(self) -> None:
            known = KnownHost(self.host, int(self.ssh_kwargs.get("port", _SSH_PORT)))
            self.client = paramiko.SSHClient()
            self.client.set_missing_host_key_policy(known)
            try:
                self.client.connect(
                    self.host, transport_factory=known.make_transport, **self.ssh_kwargs
                )
                self.ftp = self.client.open_sftp()
            except BaseException:
                self.client.close()
                raise

    return Checking


def _entries(file: str, host: str) -> Iterator[tuple[str, str, str]]:
    """Yield the marker, kind and key of each line for a host.

    paramiko's reader knows neither patterns nor markers, and fails on a file that has one.
    """
    lines = []
    with suppress(FileNotFoundError), open(os.path.expanduser(file), "rb") as stream:
        lines = stream.read().decode("utf-8-sig", "replace").splitlines()
    for fields in map(str.split, lines):
        marker = fields.pop(0) if fields and fields[0].startswith("@") else ""
        if len(fields) >= 3 and not fields[0].startswith("#"):
            matching = [each for each in fields[0].split(",") if _matches(each.lstrip("!"), host)]
            if matching and not any(each.startswith("!") for each in matching):
                yield marker, fields[1], fields[2]


def _matches(pattern: str, host: str) -> bool:
    if pattern.startswith("|1|"):
        hash_host = import_module("paramiko").HostKeys.hash_host
        with suppress(ValueError, AssertionError):  # A damaged line names no host.
            return bool(hash_host(host.lower(), pattern) == pattern)
    wild = re.escape(pattern).replace(r"\*", ".*").replace(r"\?", ".")
    return re.fullmatch(wild, host, re.IGNORECASE) is not None


def ftp_settings(backend: Any, options: Options, given: dict[str, Any]) -> dict[str, Any]:
    """Return the FTP backend's arguments, so that whoever meant TLS never logs in without it."""
    known = inspect.signature(backend.__init__).parameters
    if unknown := given.keys() - {*known, *_FOR_ANY_BACKEND}:  # fsspec would ignore them.
        raise InvalidArgumentError(
            f"storage_options of FTP has no {', '.join(sorted(unknown))}; to encrypt, set tls"
        )
    means_tls = any(options[each] is not None for each in ("verify_tls", "ca_bundle"))
    return {"tls": means_tls, **conf.get("ftp", {}), **given}


def checking_certificates(backend: Any, options: Options) -> type:
    """Return a subclass of the FTP backend that, with TLS, verifies the server's certificate."""

    class Checking(backend):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            if name == "ftp" and self.tls:  # fsspec makes the client, and logs in with it at once.
                value.context = _tls_context(self.host, options)
            super().__setattr__(name, value)

        def _connect(self) -> None:
            try:
                super()._connect()
            except ssl.SSLCertVerificationError as error:
                raise UnauthenticatedError(
                    f"the server's certificate is not trusted: {error.verify_message}; if it is "
                    "your own, name it or its authority in the option ca_bundle"
                ) from error
            except ftplib.error_perm as error:
                if self.tls and not isinstance(self.ftp.sock, ssl.SSLSocket):
                    raise UnauthenticatedError(f"the server offers no TLS: {error}") from error
                raise
            if self.tls:  # fsspec leaves the data unencrypted under implicit TLS, and on a retry.
                self.ftp.prot_p()

    return Checking


def _tls_context(host: str, options: Options) -> ssl.SSLContext:
    class Context(ssl.SSLContext):
        def wrap_socket(self, *arguments: Any, **settings: Any) -> ssl.SSLSocket:
            return super().wrap_socket(*arguments, **{"server_hostname": host, **settings})

    context = Context(ssl.PROTOCOL_TLS_CLIENT)  # Under implicit TLS fsspec names no host.
    if options["verify_tls"] is False:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif path := os.path.expanduser(options["ca_bundle"] or ""):
        try:
            context.load_verify_locations(*((None, path) if os.path.isdir(path) else (path,)))
        except OSError as error:
            problem = f"option 'ca_bundle': cannot load certificates from {path}: {error.strerror}"
            raise InvalidArgumentError(problem) from None
    else:
        context.load_default_certs()
    return context
