"""Who is asking: OAuth tokens. All use of google-auth is here."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

from tensorvfs.filesystem_api import Options
from tensorvfs.filesystem_api.errors import (
    UnauthenticatedError,
    UnavailableError,
    UnimplementedError,
)
from tensorvfs.filesystem_api.locks import ForkSafeLock
from tensorvfs.plugins.object_store.retries import Transient

HOW_TO_SIGN_IN = (
    "run `gcloud auth application-default login`, set GOOGLE_APPLICATION_CREDENTIALS or the option "
    "gs.credentials_file, or set gs.anonymous for a public bucket"
)
_SCOPES = ["https://www.googleapis.com/auth/devstorage.read_write"]


class Account:
    """A token from the options, or else from Google's application default credentials."""

    def __init__(self, options: Options, *, is_encrypted: bool) -> None:
        self._options = options
        self._lock = ForkSafeLock()
        self._credentials: Any = None
        self._project: str | None = None
        self.token: str | None = (options["token"] or "").strip() or None
        """The one sent last."""
        is_named = bool(self.token or options["credentials_file"])
        # Credentials that were merely found are never sent in the clear, nor to an emulator.
        self.is_anonymous: bool = options["anonymous"] or not (is_named or is_encrypted)
        self._is_refreshable = not (self.is_anonymous or self.token)

    def headers(self) -> dict[str, str]:
        """Give the headers that prove who is asking."""
        if self.is_anonymous:
            return {}
        if self._is_refreshable:
            self._refresh()
        # Otherwise http.client would refuse the header, and print it.
        if not (self.token and self.token.isascii() and self.token.isprintable()):
            raise UnauthenticatedError("the access token holds characters that no token has")
        return {"Authorization": f"Bearer {self.token}"}

    def project(self) -> str | None:
        if self._is_refreshable and not self._options["project"]:
            self._refresh()
        return self._options["project"] or self._project

    def distrust_token(self) -> bool:
        """Drop a token that was refused, and tell whether another can be had."""
        with self._lock:
            if self._credentials:
                self._credentials.token = None
        return self._is_refreshable

    def _refresh(self) -> None:
        with self._lock:
            if not (self._credentials and self._credentials.valid):
                self._fetch_token()
            self.token = self._credentials.token

    def _fetch_token(self) -> None:
        try:
            import google.auth
            from google.auth.transport.requests import Request
        except ImportError as error:
            raise UnimplementedError(
                f"signing in needs the extra tensorvfs[gcs] ({error})"
            ) from None
        try:
            self._credentials = self._credentials or self._find()
            self._credentials.refresh(partial(Request(), timeout=self._options["request_timeout"]))
        except google.auth.exceptions.GoogleAuthError as error:
            reason = error.args[0] if error.args else type(error).__name__
            if error.retryable or isinstance(error, google.auth.exceptions.TransportError):
                failure = UnavailableError(f"cannot reach the service for tokens ({reason})")
                raise Transient(failure, most_attempts=None if self.token else 3) from None
            raise UnauthenticatedError(
                f"cannot get credentials ({reason}); {HOW_TO_SIGN_IN}"
            ) from None

    def _find(self) -> Any:
        import google.auth

        try:
            if file := self._options["credentials_file"]:
                found = google.auth.load_credentials_from_file(os.path.expanduser(file), _SCOPES)
            else:
                found = google.auth.default(_SCOPES)
        except (AttributeError, OSError) as error:  # The file is unreadable, or holds no object.
            raise google.auth.exceptions.DefaultCredentialsError(f"bad key file: {error}") from None
        credentials, project = found
        self._project = credentials.quota_project_id or project
        return credentials
