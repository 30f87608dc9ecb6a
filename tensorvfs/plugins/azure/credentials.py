"""The ways to sign in. Microsoft's libraries make every signature and token, and load late."""

from __future__ import annotations

import inspect
import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import parse_qs, quote, unquote
from xml.etree.ElementTree import Element

from tensorvfs.base.forks import ForkSafeLock, PerProcess
from tensorvfs.filesystem_api import errors
from tensorvfs.plugins.azure.addresses import container_of, split_version
from tensorvfs.plugins.http.retries import Transient, first_contact_attempts
from tensorvfs.plugins.object_store.store import Key

HOW_TO_SIGN_IN = (
    "run `az login`, set AZURE_STORAGE_CONNECTION_STRING or the option az.account_key or "
    "az.sas_token, or set az.anonymous for a public container"
)
_SCOPE = "https://storage.azure.com/.default"
CLOCK_SKEW = timedelta(minutes=15)
_SAS_LIFE = timedelta(minutes=45)
_RENEWAL_SECONDS = 300

Period: TypeAlias = tuple[datetime, datetime]
"""When a signature starts and ends to be good."""


class Grant(NamedTuple):
    """What a request carries to be let in."""

    sas: str = ""
    token: str = ""

    @property
    def secrets(self) -> list[str]:
        signatures = re.findall(r"sig=([^&]+)", self.sas)
        return [self.token, *signatures, *map(unquote, signatures)]


class Credential:
    """The credential of the public, which has none."""

    is_anonymous = True
    is_confined = False
    """Whether it is good for one directory or blob alone."""

    def grant(self, bucket: str) -> Grant:
        """Give access to a container or, with no name, to the list of them."""
        return Grant()

    def grant_reading(self, key: Key) -> Grant:
        """Return what the server shows when it fetches a blob for a copy."""
        return self.grant(key.bucket)

    def grant_download(self, key: Key, period: Period) -> Grant:
        """Return what lets anyone read one blob for a while."""
        return Grant()

    def distrust(self) -> bool:
        """Forget a grant that was refused, and tell whether another can be had."""
        return False


class SharedAccessSignature(Credential):
    is_anonymous = False

    def __init__(self, text: str) -> None:
        query = text.strip().rpartition("?")[2]  # The portal also offers it as a whole URL.
        terms = parse_qs(query)
        if "sig" not in terms:
            raise errors.InvalidArgumentError("the SAS has no signature: its sig= part is missing")
        self.is_confined = terms.get("sr") in (["d"], ["b"])
        self._grant = Grant(quote(query, safe="%&=:,/"))

    def grant(self, bucket: str) -> Grant:
        return self._grant

    def grant_download(self, key: Key, period: Period) -> Grant:
        raise errors.UnimplementedError(
            "a SAS cannot sign a URL, and passing it on would give away all that it allows; set "
            "az.account_key, or sign in with `az login`"
        )


class AccountKey(Credential):
    """Requests carry a short-lived SAS: in no other way does the SDK sign for another client."""

    is_anonymous = False

    def __init__(self, account: str, key: str) -> None:
        self._account, self._key = account, key.strip()
        self._grants: dict[str, tuple[Grant, float]] = {}

    def grant(self, bucket: str) -> Grant:
        grant, renewal = self._grants.get(bucket, (Grant(), 0))
        if time.time() >= renewal:
            with needing_the_extra():
                from azure.storage.blob import generate_account_sas, generate_container_sas
            grant = (
                self._sign(generate_container_sas, "racwdlt", container_name=container_of(bucket))
                if bucket
                else self._sign(generate_account_sas, "l", resource_types="s")
            )
            self._grants[bucket] = grant, time.time() + _RENEWAL_SECONDS
        return grant

    def grant_reading(self, key: Key) -> Grant:
        return self._sign(_for_blob(key), "r")

    def grant_download(self, key: Key, period: Period) -> Grant:
        return self._sign(_for_blob(key), "r", period)

    def _sign(
        self,
        generate: Callable[..., str],
        permission: str,
        period: Period | None = None,
        **resource: str,
    ) -> Grant:
        now = datetime.now(UTC)
        start, expiry = period or (now - CLOCK_SKEW, now + _SAS_LIFE)
        terms = {"permission": permission, "start": start, "expiry": expiry}
        try:
            return Grant(generate(self._account, account_key=self._key, **terms, **resource))
        except ValueError:
            raise errors.UnauthenticatedError(
                "the account key is not Base64; it may have been cut short"
            ) from None


class TokenSource(Credential, PerProcess):
    """Microsoft Entra ID, through a credential of azure-identity's kind."""

    is_anonymous = False

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make
        self._lock = ForkSafeLock()
        self._grant, self._renewal, self._expiry = Grant(), 0.0, 0.0
        super().__init__()

    def _renew(self) -> None:
        self._credential: Any = None  # It holds locks and connections.

    def grant(self, bucket: str) -> Grant:
        with self._lock:
            if time.time() >= self._renewal:
                try:
                    self._fetch()
                except Transient:
                    if time.time() >= self._expiry:
                        raise
                # Near its end, a credential may hand out the same token again.
                self._renewal = min(
                    max(self._expiry - _RENEWAL_SECONDS, time.time() + 30), self._expiry
                )
            return self._grant

    def distrust(self) -> bool:
        self._renewal = 0
        return True

    def _fetch(self) -> None:
        with needing_the_extra():
            from azure.core.exceptions import AzureError, ClientAuthenticationError
        try:
            self._credential = self._credential or self._make()
            token = _awaited(self._credential.get_token(_SCOPE))
        except (AzureError, OSError, TypeError, ValueError) as error:
            is_refusal = isinstance(error, ClientAuthenticationError | TypeError | ValueError)
            if is_refusal and not self._grant.token:
                self._credential = None
                raise errors.UnauthenticatedError(
                    f"cannot get credentials ({error}); {HOW_TO_SIGN_IN}"
                ) from None
            # azure-identity reports an outage as a refusal, so one that has worked is retried.
            kind = errors.UnauthenticatedError if is_refusal else errors.UnavailableError
            attempts = math.inf if self._grant.token else first_contact_attempts()
            raise Transient(kind(f"cannot get a token ({error})"), most_attempts=attempts) from None
        self._grant, self._expiry = Grant(token=token.token), token.expires_on


def delegated_download(account: str, key: Key, period: Period, delegation: Element) -> Grant:
    """As ``grant_download``, with the user delegation key that the service gave for a token."""
    with needing_the_extra():
        from azure.storage.blob import UserDelegationKey
    signer = UserDelegationKey()
    for field in delegation:  # SignedOid is signed_oid.
        setattr(signer, re.sub("(?<=.)(?=[A-Z])", "_", field.tag).lower(), field.text)
    terms = {"permission": "r", "start": period[0], "expiry": period[1]}
    return Grant(_for_blob(key)(account, user_delegation_key=signer, **terms))


def _for_blob(key: Key) -> Callable[..., str]:
    """Return the function that makes a SAS for one blob."""
    with needing_the_extra():
        from azure.storage.blob import generate_blob_sas
    name, version = split_version(key)
    container = container_of(key.bucket)
    return partial(generate_blob_sas, container_name=container, blob_name=name, version_id=version)


def _awaited(result: Any) -> Any:
    """Finish a call of an asynchronous credential, on the loop where adlfs would have run it."""
    if not inspect.isawaitable(result):
        return result
    from fsspec.asyn import get_loop, sync

    return sync(get_loop(), lambda: result)


@contextmanager
def needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise errors.UnimplementedError(
            f"az:// needs the extra tensorvfs[azure] ({error})"
        ) from None
