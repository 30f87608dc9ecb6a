"""Whose certificates are trusted."""

from __future__ import annotations

import os
import ssl
import sys
from contextlib import suppress
from pathlib import Path

import certifi

from tensorvfs.filesystem_api.errors import InvalidArgumentError
from tensorvfs.plugins.http.handles import Settings, pycurl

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
        roots = (
            ssl.DER_cert_to_PEM_cert(certificate)
            for certificate, form, uses in ssl.enum_certificates("ROOT")
            if form == "x509_asn" and (uses is True or ssl.Purpose.SERVER_AUTH.oid in (uses or ()))
        )
        found.append(_on_windows("".join(roots).encode()))
    return [*found, _trusting(certifi.where())]


def _trusting(path: str) -> Settings:
    if sys.platform == "win32":
        return _on_windows(_read(Path(path)))
    file, folder = (None, os.fsencode(path)) if os.path.isdir(path) else (os.fsencode(path), None)
    return {
        pycurl.CAINFO: file,
        pycurl.CAPATH: folder,
        pycurl.PROXY_CAINFO: file,
        pycurl.PROXY_CAPATH: folder,
    }


def _on_windows(certificates: bytes) -> Settings:
    """Windows' TLS takes no folder, so it gets the certificates themselves.

    It always gets some, for otherwise it would choose, and under Wine trust anyone. As on other
    systems it asks for no revocation list, which a private authority seldom has.
    """
    return {
        pycurl.CAINFO_BLOB: certificates + b"\n",
        pycurl.PROXY_CAINFO_BLOB: certificates + b"\n",
        pycurl.SSL_OPTIONS: pycurl.SSLOPT_NO_REVOKE,
        pycurl.PROXY_SSL_OPTIONS: pycurl.SSLOPT_NO_REVOKE,
    }


def _read(path: Path) -> bytes:
    """Return the content of a file, or of the files in a folder."""
    contents = set()
    for each in path.iterdir() if path.is_dir() else [path]:
        with suppress(OSError):
            contents.add(each.read_bytes())
    return b"\n".join(sorted(contents))
