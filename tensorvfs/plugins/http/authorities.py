"""Whose certificates are trusted."""

from __future__ import annotations

import os
import ssl
import sys
from contextlib import suppress
from pathlib import Path

import certifi

from tensorvfs.filesystem_api.errors import InvalidArgumentError
from tensorvfs.plugins.http.handles import Settings
from tensorvfs.plugins.http.loading import pycurl

_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")


def authorities(named: str | None) -> list[Settings]:
    """Return the settings to try in turn: those for the bundle named, or for the usual ones.

    A folder comes before the system's file, since each connection would parse all of a file.
    """
    if named:
        path = os.path.expanduser(named)
        try:
            if not os.path.isdir(path):
                ssl.create_default_context(cafile=path)
        except OSError as error:
            raise InvalidArgumentError(
                f"option 'ca_bundle': cannot load certificates from {path}: {error.strerror}"
            ) from None
        return [_trusting(path)]
    system = ssl.get_default_verify_paths()  # SSL_CERT_FILE and SSL_CERT_DIR replace these.
    usual = dict.fromkeys((*map(os.environ.get, _VARIABLES), system.capath, system.cafile))
    found = [_trusting(path) for path in usual if path and os.path.exists(path)]
    if sys.platform == "win32":
        found.append(_on_windows(pycurl.SSLOPT_NATIVE_CA))
    return [*found, _trusting(certifi.where())]


def _trusting(path: str) -> Settings:
    if sys.platform == "win32":  # Its TLS takes no folder, and we need not spell a name for it.
        certificates = _read(Path(path))
        blobs = dict.fromkeys((pycurl.CAINFO_BLOB, pycurl.PROXY_CAINFO_BLOB), certificates)
        return {**_on_windows(0), **blobs}
    file, folder = (None, os.fsencode(path)) if os.path.isdir(path) else (os.fsencode(path), None)
    return {
        pycurl.CAINFO: file,
        pycurl.CAPATH: folder,
        pycurl.PROXY_CAINFO: file,
        pycurl.PROXY_CAPATH: folder,
    }


def _on_windows(flags: int) -> Settings:
    """As on other systems, ask for no revocation list, which a private authority seldom has."""
    flags |= pycurl.SSLOPT_NO_REVOKE
    return dict.fromkeys((pycurl.SSL_OPTIONS, pycurl.PROXY_SSL_OPTIONS), flags)


def _read(path: Path) -> bytes:
    """Return a file's certificates, or a folder's. Never empty, which would mean the system's."""
    contents = set()
    for each in path.iterdir() if path.is_dir() else [path]:
        with suppress(OSError):
            contents.add(each.read_bytes())
    return b"\n".join(sorted(contents)) + b"\n"
