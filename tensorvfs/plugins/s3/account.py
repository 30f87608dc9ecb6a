"""Who is asking: profiles, credentials and signatures. All use of botocore is here."""

from __future__ import annotations

from typing import Any

import botocore.session
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.exceptions import BotoCoreError, ClientError

from tensorvfs.filesystem_api import Options
from tensorvfs.filesystem_api.errors import InvalidArgumentError, UnauthenticatedError
from tensorvfs.filesystem_api.locks import ForkSafeLock
from tensorvfs.plugins.object_store.forking import PerProcess

HOW_TO_SIGN_IN = (
    "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or the option s3.profile, or s3.anonymous "
    "for a public bucket"
)


class _Signer(SigV4Auth):  # type: ignore[misc]
    def _normalize_url_path(self, path: str) -> str:
        return path  # S3 takes keys as they are.


class Account(PerProcess):
    """Keys from the options, or else from wherever the AWS tools would find them."""

    def __init__(self, options: Options) -> None:
        if bool(options["access_key_id"]) != bool(options["secret_access_key"]):
            raise InvalidArgumentError(
                "options 'access_key_id' and 'secret_access_key' go together"
            )
        self._options = options
        self._lock = ForkSafeLock()
        self._last_used: Any = None
        super().__init__()
        try:
            profile = self._session.get_scoped_config()
            self.region: str | None = self._session.get_config_variable("region")
        except BotoCoreError as error:
            raise InvalidArgumentError(f"{error}; check the option s3.profile") from None
        services = self._session.full_config.get("services", {}).get(profile.get("services"), {})
        self.endpoint: str | None = {**profile, **services.get("s3", {})}.get("endpoint_url")
        self.ca_bundle: str | None = profile.get("ca_bundle")

    def _renew(self) -> None:
        self._session = botocore.session.Session(profile=self._options["profile"])
        self._credentials: Any = None

    def sign(self, method: str, url: str, headers: dict[str, str], region: str) -> dict[str, str]:
        """Give the headers with a signature. The body is left to TLS and its checksum."""
        if self._options["anonymous"]:
            return dict(headers)
        request = AWSRequest(method, url, {**headers, "X-Amz-Content-SHA256": "UNSIGNED-PAYLOAD"})
        _Signer(self._keys(), "s3", region).add_auth(request)
        return dict(request.headers.items())

    def secrets(self) -> list[str | None]:
        keys = self._last_used
        return [keys.access_key, keys.secret_key, keys.token] if keys else []

    def _keys(self) -> Any:
        try:
            if self._credentials is None:
                with self._lock:
                    self._credentials = self._credentials or self._find()
            self._last_used = keys = self._credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError, RuntimeError, ValueError) as error:
            raise UnauthenticatedError(
                f"cannot get credentials ({error}); {HOW_TO_SIGN_IN}"
            ) from None
        # Otherwise http.client would refuse the header, and print it.
        if not f"{keys.access_key}{keys.token}".isprintable():
            raise UnauthenticatedError("the access key or session token holds a line break")
        return keys

    def _find(self) -> Any:
        names = ("access_key_id", "secret_access_key", "session_token")
        given = [(self._options[name] or "").strip() or None for name in names]
        found = Credentials(*given) if given[0] else self._session.get_credentials()
        if found is None:
            raise UnauthenticatedError(f"no credentials were found; {HOW_TO_SIGN_IN}")
        return found
