"""Where the requests of Azure go, and what its failures mean."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from email.utils import formatdate
from xml.etree.ElementTree import Element

from tensorvfs.filesystem_api import Options, errors
from tensorvfs.filesystem_api.errors import OpError
from tensorvfs.plugins.azure.accounts import Accounts
from tensorvfs.plugins.azure.addresses import container_of, split_version, url_target
from tensorvfs.plugins.azure.credentials import (
    CLOCK_SKEW,
    HOW_TO_SIGN_IN,
    Credential,
    Grant,
    Period,
    TokenSource,
    delegated_download,
)
from tensorvfs.plugins.http.messages import Response
from tensorvfs.plugins.http.retries import Transient
from tensorvfs.plugins.object_store.client import StoreClient, StoreRequest
from tensorvfs.plugins.object_store.multipart import read_xml, read_xml_error, write_xml
from tensorvfs.plugins.object_store.store import UNVERSIONED, Key, no_such_version

_API_VERSION = "2023-11-03"
_NOT_SIGNED_IN = {"AuthenticationFailed", "PublicAccessNotPermitted"}
_NO_ROOM = {"BlockCountExceedsLimit", "BlockListTooLong", "RequestBodyTooLarge"}
_BLOB_STATES = ("Lease", "BlobArchived", "BlobBeingRehydrated", "BlobImmutable", "InvalidBlobType")
"""Conflicts that are not with another version, and that no retry cures."""


@dataclass
class CopyRequest(StoreRequest):
    """A request for which the server reads ``source`` itself."""

    source: Key = field(kw_only=True)


class AzureClient(StoreClient):
    endpoint_variable = "AZURE_STORAGE_SERVICE_ENDPOINT"

    def __init__(self, options: Options) -> None:
        super().__init__("az", options)
        self.accounts = Accounts(options)
        self.if_unreachable = f"check the account's name, the network, and {self._endpoint_option}"
        self._last_grant = Grant()

    def prepare(self, request: StoreRequest) -> tuple[str, dict[str, str]]:
        if request.method not in ("GET", "HEAD") and split_version(request.key)[1]:
            raise errors.InvalidArgumentError("a version of a blob can only be read")
        account = self.accounts.of(request.key.bucket)
        url = account.endpoint + url_target(request.key, request.encoded_query)
        grant = self._last_grant = account.credential.grant(request.key.bucket)
        headers = {"x-ms-version": _API_VERSION, "x-ms-date": formatdate(usegmt=True)}
        if grant.token:
            headers["Authorization"] = f"Bearer {grant.token}"
        if isinstance(request, CopyRequest):
            headers |= self._source_headers(request.source)
        return _signed(url, grant), headers | request.headers

    def _source_headers(self, source: Key) -> dict[str, str]:
        account = self.accounts.of(source.bucket)
        grant = account.credential.grant_reading(source)
        headers = {"x-ms-copy-source": _signed(account.endpoint + url_target(source), grant)}
        if grant.token:
            headers["x-ms-copy-source-authorization"] = f"Bearer {grant.token}"
        return headers

    def presign(self, key: Key, seconds: int) -> str:
        account, now = self.accounts.of(key.bucket), datetime.now(UTC)
        period = now - CLOCK_SKEW, now + timedelta(seconds=seconds)
        credential = account.credential
        if isinstance(credential, TokenSource):
            name = self.accounts.name_of(key.bucket)
            grant = delegated_download(name, key, period, self._delegation_key(key.bucket, period))
        else:
            grant = credential.grant_download(key, period)
        return _signed(account.endpoint + url_target(key), grant)

    def _delegation_key(self, bucket: str, period: Period) -> Element:
        """Fetch the key with which the holder of a token signs."""
        start, expiry = (f"{each:%Y-%m-%dT%H:%M:%SZ}" for each in period)
        request = StoreRequest(
            "POST",
            Key("@".join(["", *bucket.split("@")[1:]]), ""),  # The account, and no container.
            {"restype": "service", "comp": "userdelegationkey"},
            headers={"Content-Type": "application/xml"},
            body=write_xml("KeyInfo", "", [], Start=start, Expiry=expiry),
        )
        return read_xml(self, self.call(request), "UserDelegationKey")

    def secrets(self) -> Iterable[str | None]:
        return self._last_grant.secrets

    def interpret(self, request: StoreRequest, response: Response) -> None:
        super().interpret(request, response)
        if request.key.version_id and not request.query:
            # An id that is malformed gets 400, and an emulator ignores it.
            served = response.headers.get("x-ms-version-id", UNVERSIONED)
            if response.status == 400 or (response.is_ok and served != request.key.version_id):
                raise no_such_version(request.key)
        if response.is_ok:
            return
        document = read_xml_error(response)
        response.code = response.code or response.headers.get("x-ms-error-code")
        response.message = response.message.partition("\nRequestId:")[0]
        if document is not None and (detail := document.findtext("AuthenticationErrorDetail")):
            response.message = detail
        if response.code == "ContainerNotFound":
            raise self.missing_bucket(request)
        if response.code == "ResourceNotFound" and self._credential(request).is_anonymous:
            raise self.missing_bucket(request)  # The public is not told which containers exist.
        if response.code.startswith(_BLOB_STATES):
            raise errors.FailedPreconditionError(self.describe(response))
        if response.code == "Md5Mismatch" or "contentMD5 doesn't match" in response.message:
            raise Transient(errors.DataLossError(self.describe(response)))
        is_refused = response.status == 401 and request.attempts == 1
        if is_refused and self._credential(request).distrust():
            raise Transient(self.error(request, response))

    def missing_bucket(self, request: StoreRequest) -> OpError:
        state = "is not public, or " if self._credential(request).is_anonymous else ""
        endpoint = self.accounts.of(request.key.bucket).endpoint
        return errors.NoSuchBucket(
            f"the container {container_of(request.key.bucket)!r} {state}does not exist at "
            f"{endpoint}; check its name and the account's"
        )

    def error(self, request: StoreRequest, response: Response) -> OpError:
        reason = self.describe(response)
        is_denied = response.status in (401, 403) or response.code in _NOT_SIGNED_IN
        if is_denied and self._credential(request).is_anonymous:
            return errors.UnauthenticatedError(
                f"credentials are needed ({reason}); {HOW_TO_SIGN_IN}"
            )
        # A signature covers its directory's name, so outside that it looks like a wrong one.
        is_confined = self._credential(request).is_confined
        if response.status == 401 or (response.code in _NOT_SIGNED_IN and not is_confined):
            return errors.UnauthenticatedError(
                f"the credentials were refused ({reason}); {HOW_TO_SIGN_IN}"
            )
        if is_denied:
            cure = (
                "check for a Storage Blob Data role, which Owner does not include"
                if self._last_grant.token
                else "check the key, or the permissions, scope and expiry of the SAS"
            )
            return errors.PermissionDeniedError(f"{reason}; {cure}; and the account's firewall")
        if response.code in _NO_ROOM:
            return errors.ResourceExhaustedError(reason)
        return super().error(request, response)

    def _credential(self, request: StoreRequest) -> Credential:
        return self.accounts.of(request.key.bucket).credential


def _signed(url: str, grant: Grant) -> str:
    return f"{url}{'&' if '?' in url else '?'}{grant.sas}" if grant.sas else url
