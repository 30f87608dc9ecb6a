"""Credentials and the default project, from gcsfs, which is imported only if they are needed."""

from __future__ import annotations

import json
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tensorvfs.base.forks import ForkSafeLock, PerProcess
from tensorvfs.filesystem_api import Options
from tensorvfs.filesystem_api.errors import (
    InvalidArgumentError,
    PermissionDeniedError,
    UnauthenticatedError,
    UnavailableError,
    UnimplementedError,
)
from tensorvfs.plugins.http.retries import Transient, first_contact_attempts
from tensorvfs.plugins.object_store.store import Key

if not find_spec("gcsfs"):  # Raised now, the host names the extra to install.
    raise ModuleNotFoundError("No module named 'gcsfs'")

HOW_TO_SIGN_IN = (
    "run `gcloud auth application-default login`, set GOOGLE_APPLICATION_CREDENTIALS or the option "
    "gs.credentials_file, or set gs.anonymous for a public bucket"
)
_SCOPE = "https://www.googleapis.com/auth/devstorage."
_BAD_KEY_FILE = AttributeError, LookupError, OSError, TypeError, ValueError
_FEDERATED = "external_account", "external_account_authorized_user", "impersonated_service_account"
"""The kinds of file that gcsfs cannot read by name."""


class GCSAccount(PerProcess):
    """Finds nothing before it is first asked."""

    def __init__(self, options: Options, endpoint: str) -> None:
        self._options = options
        self._lock = ForkSafeLock()
        self._given_token = (options["token"] or "").strip()
        self.last_token: str | None = None
        self._access = "full_control" if options["acl"] else "read_write"
        # Credentials that were merely found are never sent in the clear, nor to an emulator.
        is_named = self._given_token or options["credentials_file"]
        is_clear = endpoint.startswith("http:")
        self.is_anonymous: bool = options["anonymous"] or (is_clear and not is_named)
        super().__init__()

    def _renew(self) -> None:
        self._found: Any = None  # It holds a lock.

    def token(self) -> str:
        """Return an access token that has not expired."""
        token = self._given_token or self._fresh_token()
        if not token.isprintable():
            raise UnauthenticatedError("the access token holds a line break or control character")
        self.last_token = token
        return token

    def distrust(self, token: str | None) -> bool:
        """Start afresh after a token was refused, and tell whether another can be had."""
        with self._lock:
            if self._found and self._found.credentials.token == token:
                self._found = None  # The file may hold another key by now.
        return not (self.is_anonymous or self._given_token)

    def project(self, purpose: str) -> str:
        can_find = not (self.is_anonymous or self._given_token)
        if project := self._options["project"] or (can_find and self._credentials().project):
            return str(project)
        raise InvalidArgumentError(f"{purpose} needs the option gs.project (GOOGLE_CLOUD_PROJECT)")

    def presign(self, endpoint: str, key: Key, seconds: int, query: dict[str, str]) -> str:
        """Sign with the service account's key, or have IAM sign for an account that has none."""
        from google.auth.credentials import Signing
        from google.auth.exceptions import GoogleAuthError
        from google.cloud.storage import Client

        credentials: Any = None if self._given_token else self._credentials().credentials
        through_iam = {}
        if not isinstance(credentials, Signing):
            if not (email := getattr(credentials, "service_account_email", None)):
                raise UnimplementedError(
                    "GCS signs URLs only for a service account, and these credentials are not "
                    "one's; set gs.credentials_file to its key, or to a file that impersonates it"
                )
            through_iam = {"service_account_email": email, "access_token": credentials.token}
        blob = Client(project=None, credentials=credentials).bucket(key.bucket).blob(key.name)
        terms = {"api_access_endpoint": endpoint, "version": "v4", "query_parameters": query}
        try:
            return str(blob.generate_signed_url(seconds, **terms, **through_iam))
        except GoogleAuthError as error:
            raise PermissionDeniedError(
                f"IAM did not sign the URL ({error}); that takes the role Service Account Token "
                "Creator on the service account"
            ) from None

    def _credentials(self) -> Any:
        with self._lock:
            self._found = self._found or self._find()
            return self._found

    def _find(self) -> Any:
        from gcsfs.credentials import GoogleCredentials
        from google.auth.exceptions import GoogleAuthError

        try:
            file = self._options["credentials_file"]
            source = self._read(file) if file else "google_default"  # None may end as anonymous.
            return GoogleCredentials(project="", access=self._access, token=source)
        except (GoogleAuthError, *_BAD_KEY_FILE) as error:
            raise _no_credentials(error) from None

    def _read(self, file: str) -> Any:
        import google.auth
        from google.auth.credentials import with_scopes_if_required

        content = json.loads(Path(file).expanduser().read_bytes())
        if content.get("type") not in _FEDERATED:
            return content
        # It warns of files from strangers. Given scopes, it would look the project up too.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            loaded, _ = google.auth.load_credentials_from_dict(content)
        return with_scopes_if_required(loaded, [_SCOPE + self._access])

    def _fresh_token(self) -> str:
        try:
            found = self._found or self._credentials()
            if not found.credentials.valid:
                self._refresh(found)
        except (UnauthenticatedError, UnavailableError) as error:
            self._found = None
            if self.last_token:  # What gave one before may be back in a moment.
                raise Transient(error) from None
            if isinstance(error, UnavailableError):
                raise Transient(error, most_attempts=first_contact_attempts()) from None
            raise
        return str(found.credentials.token)

    def _refresh(self, found: Any) -> None:
        from gcsfs.retry import HttpError
        from google.auth.exceptions import GoogleAuthError, TransportError

        try:
            found.maybe_refresh()
        except (GoogleAuthError, HttpError, OSError, ValueError) as error:
            cause = error.__cause__ if isinstance(error, HttpError) else error
            if isinstance(cause, TransportError) or getattr(cause, "retryable", False):
                raise UnavailableError(f"cannot reach the service for tokens ({cause})") from None
            raise _no_credentials(cause or error) from None


def _no_credentials(error: BaseException) -> UnauthenticatedError:
    reason = f"the key file has no {error}" if isinstance(error, KeyError) else error
    return UnauthenticatedError(f"cannot get credentials ({reason}); {HOW_TO_SIGN_IN}")
