"""Credentials, the endpoint and connections, from gcsfs. All use of its internals is here.

Its calls are bypassed: they hide the status, and repeat writes on a schedule of their own.
"""

from __future__ import annotations

import asyncio
import os
from datetime import datetime
from typing import Any
from urllib.parse import quote

from gcsfs.core import GCSFileSystem
from gcsfs.retry import HttpError
from google.auth.exceptions import GoogleAuthError, TransportError
from google.oauth2.credentials import Credentials
from requests.utils import get_environ_proxies

from tensorvfs.filesystem_api import Options
from tensorvfs.filesystem_api.errors import (
    InvalidArgumentError,
    UnauthenticatedError,
    UnavailableError,
)
from tensorvfs.plugins.object_store import loop
from tensorvfs.plugins.object_store.options import checked_endpoint
from tensorvfs.plugins.object_store.retries import Transient
from tensorvfs.plugins.object_store.transport import Prepared, Request, Transport, encode_query

API = "/storage/v1"
HOW_TO_SIGN_IN = (
    "run `gcloud auth application-default login`, set GOOGLE_APPLICATION_CREDENTIALS or the option "
    "gs.credentials_file, or set gs.anonymous for a public bucket"
)


class _Filesystem(GCSFileSystem):  # type: ignore[misc]
    cachable = False
    root: str
    proxy: str | None

    @staticmethod
    def close_session(*arguments: object) -> None:
        """gcsfs would close it among the exit handlers, of which later ones may still write."""


class GCSTransport(Transport):
    """A request with a ``path`` goes to the JSON API, and one without to the XML API."""

    def __init__(self, options: Options) -> None:
        endpoint = checked_endpoint(options["endpoint"])
        self._endpoint = endpoint and endpoint.removesuffix(API)
        self._given_token = (options["token"] or "").strip()
        self._last_token: str | None = None
        # Credentials that were merely found are never sent in the clear, nor to an emulator.
        is_clear = (endpoint or "").startswith("http:")
        is_named = self._given_token or options["credentials_file"]
        self.is_anonymous: bool = options["anonymous"] or (is_clear and not is_named)
        super().__init__(options)

    def secrets(self) -> list[str | None]:
        return [self._last_token]

    async def _connect(self, region: str | None) -> _Filesystem:
        try:
            filesystem = await asyncio.to_thread(self._sign_in)
        except (GoogleAuthError, LookupError, OSError, TypeError, ValueError) as error:
            raise _no_credentials(error) from None
        filesystem.root = filesystem.base.removesuffix(f"{API}/")
        proxies = get_environ_proxies(filesystem.root)
        filesystem.proxy = proxies.get(filesystem.root.partition(":")[0])
        await filesystem._set_session()
        return filesystem

    def _sign_in(self) -> _Filesystem:
        token: Any = "google_default"  # Unlike None, it never ends as anonymous.
        if self.is_anonymous:
            token = "anon"
        elif self._given_token:
            token = Credentials(self._given_token)
        elif file := self.options["credentials_file"]:
            token = os.path.abspath(os.path.expanduser(file))
            os.stat(token)  # gcsfs would take a missing file's name for a token.
        return _Filesystem(
            project="",
            access="read_write",
            token=token,
            endpoint_url=self._endpoint,
            session_kwargs={"auto_decompress": False},
            asynchronous=True,
        )

    async def _disconnect(self, filesystem: _Filesystem) -> None:
        await filesystem.session.close()

    async def prepare(self, request: Request) -> Prepared:
        filesystem = await self._filesystem()
        query, headers = request.query, dict(request.headers)
        if not self.is_anonymous:
            headers["Authorization"] = f"Bearer {await self._token(filesystem.credentials)}"
        if self.options["requester_pays"]:
            payer = await self._project("gs.requester_pays")
            if request.path:
                query = query | {"userProject": payer}
            else:
                headers["x-goog-user-project"] = payer
        request.server = filesystem.root
        path = request.path or f"/{request.key.bucket}/{quote(request.key.name)}"
        url = filesystem.root + path + encode_query(query)
        return Prepared(filesystem.session, url, headers, filesystem.proxy)

    async def _token(self, account: Any) -> str:
        if not account.credentials.valid:
            try:
                await asyncio.to_thread(account.maybe_refresh)
            except (GoogleAuthError, HttpError) as error:
                cause = error.__cause__ if isinstance(error, HttpError) else error
                if isinstance(cause, TransportError) or getattr(cause, "retryable", False):
                    failure = UnavailableError(f"cannot reach the service for tokens ({cause})")
                    raise Transient(
                        failure, most_attempts=None if self._last_token else 3
                    ) from None
                raise _no_credentials(cause or error) from None
        token: str = account.credentials.token
        if not token.isprintable():
            raise UnauthenticatedError("the access token holds a line break or control character")
        self._last_token = token
        return token

    def distrust_token(self) -> bool:
        """Let a token that was refused expire, and tell whether another can be had."""
        filesystem = self._filesystems.get(None)
        if self.is_anonymous or self._given_token or not filesystem:
            return False
        filesystem.credentials.credentials.expiry = datetime(1970, 1, 2)
        return True

    def project(self, purpose: str) -> str:
        return loop.run(self._project(purpose))

    async def _project(self, purpose: str) -> str:
        if project := self.options["project"] or (await self._filesystem()).project:
            return str(project)
        raise InvalidArgumentError(f"{purpose} needs the option gs.project (GOOGLE_CLOUD_PROJECT)")


def _no_credentials(error: BaseException) -> UnauthenticatedError:
    reason = f"the key file has no {error}" if isinstance(error, KeyError) else error
    return UnauthenticatedError(f"cannot get credentials ({reason}); {HOW_TO_SIGN_IN}")
