"""Where the requests of S3 go, and what its failures mean."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from urllib.parse import quote

from tensorvfs.filesystem_api import Options, errors
from tensorvfs.filesystem_api.errors import OpError
from tensorvfs.plugins.http.client import Redirected, retry_after
from tensorvfs.plugins.http.messages import Response
from tensorvfs.plugins.http.retries import Transient
from tensorvfs.plugins.object_store.client import (
    StoreClient,
    StoreRequest,
    md5_header,
    quoted,
    version_of,
)
from tensorvfs.plugins.object_store.multipart import read_xml_error
from tensorvfs.plugins.object_store.store import UNVERSIONED, Condition, Key, no_such_version
from tensorvfs.plugins.s3.account import Address, S3Account, presign, sign

CHECKSUM_TYPE = "x-amz-checksum-type"

_REGION = re.compile(r"[A-Za-z0-9_-]+")
_EXPIRED = {"ExpiredToken", "TokenRefreshRequired"}
_BAD_CREDENTIALS = {
    *_EXPIRED,
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "InvalidToken",
    "InvalidTokenId",
    "SignatureDoesNotMatch",
}
_PASSING = {
    "BadDigest",
    "IncompleteBody",
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
    "XAmzContentChecksumMismatch",
}
_NO_ROOM = {"EntityTooLarge", "QuotaExceeded", "XMinioAdminBucketQuotaExceeded"}
_LATE_STATUSES = {
    "AccessDenied": 403,
    "ConditionalRequestConflict": 409,
    "EntityTooSmall": 400,
    "InvalidPart": 400,
    "NoSuchKey": 404,
    "NoSuchUpload": 404,
    "PreconditionFailed": 412,
}
"""A slow copy or completion starts its answer with 200, and may then fail."""


class S3Client(StoreClient):
    endpoint_variable = "AWS_ENDPOINT_URL"

    def __init__(self, options: Options) -> None:
        super().__init__("s3", options)
        self._account = S3Account(options)
        self._regions: dict[str, str] = {}
        """Of the buckets that turned out to be elsewhere."""
        self.is_cloudflare = ".r2.cloudflarestorage.com" in (options["endpoint"] or "")
        """Known by the endpoint's name, or else from the first answer on."""
        self.server = ""
        """What the store calls itself, from its first answer on."""
        self._checksum: str | None = options["checksum"]
        self._wants_bare_etags = False
        self._refused_conditions: set[tuple[str, str]] = set()
        """The methods and headers that the store has answered with 501."""

    @property
    def checksum(self) -> str:
        """What uploads are checked against. Every store knows MD5."""
        if self._checksum is None:
            asked = self._account.setting("request_checksum_calculation") or ""
            self._checksum = "md5" if asked.lower() == "when_required" else "crc32"
        return self._checksum

    def call_if(self, request: StoreRequest, condition: Condition) -> Response:
        """Send a write or a delete, with its condition in the form that the store takes.

        Backblaze refuses any, and there the caller's look has to do. Ceph compares ``If-Match``
        with the bare ETag, so a quoted one never holds. Both are learnt from the first refusal.
        """
        name = "If-None-Match" if condition.absent else "If-Match"

        def send(value: str | None, *accepted: int) -> Response:
            headers = request.headers | ({name: value} if value else {})
            return self.call(replace(request, headers=headers), accept=(404, 412, *accepted))

        if not condition or (request.method, name) in self._refused_conditions:
            return send(None)
        value = "*" if condition.absent else quoted(condition.version)
        bare = value.strip('"') or value
        if self.is_amazon(request.key.bucket) and request.method != "DELETE":
            return send(value)  # Nobody has looked, so the condition must not be dropped.
        response = send(bare if self._wants_bare_etags else value, 501)
        if response.status == 501:
            if (response := send(None)).is_ok:
                self._refused_conditions.add((request.method, name))
        elif response.status == 412 and value != bare and not self._wants_bare_etags:
            stored = self.look(request.key)
            if stored.is_ok and version_of(stored) == condition.version:
                response = send(bare)
                self._wants_bare_etags |= response.is_ok
        return response

    def presign(self, key: Key, seconds: int) -> str:
        payer = {"x-amz-request-payer": "requester"} if self.options["requester_pays"] else {}
        address, url = self._locate(StoreRequest("GET", key, payer))
        if self.options["anonymous"]:
            return url
        try:
            return presign(self._account.keys(), address, url, seconds)
        except Transient as failure:
            raise failure.error from None

    def _locate(self, request: StoreRequest) -> tuple[Address, str]:
        bucket, name, version_id = request.key
        address = self._account.address(bucket, self._regions.get(bucket))
        has_path = address.url.count("/") > 2
        url = address.url + (f"/{quote(name)}" if name or not has_path else "")
        if version_id:
            request = replace(request, query=request.query | {"versionId": version_id})
        return address, url + request.encoded_query

    def prepare(self, request: StoreRequest) -> tuple[str, dict[str, str]]:
        address, url = self._locate(request)
        request.region = address.region
        headers = dict(request.headers)
        if self.options["requester_pays"]:
            headers["x-amz-request-payer"] = "requester"
        if not self.options["anonymous"]:
            keys = self._account.keys()
            request.secret = keys.token or keys.secret_key
            unsigned = {"Accept-Encoding": headers.pop("Accept-Encoding", "")}  # Proxies change it.
            headers = sign(keys, address, request.method, url, headers)
            headers |= {name: value for name, value in unsigned.items() if value}
        return url, headers

    def is_amazon(self, bucket: str) -> bool:
        host = self._account.address(bucket, self._regions.get(bucket)).url.split("/")[2]
        return host.removesuffix(".cn").endswith(".amazonaws.com") and "s3" in host

    def secrets(self) -> Iterable[str | None]:
        return self._account.secrets

    def ca_bundle(self) -> str | None:
        return super().ca_bundle() or self._account.setting("ca_bundle")

    def interpret(self, request: StoreRequest, response: Response) -> None:
        super().interpret(request, response)
        self._account.has_worked |= response.is_ok
        self.server = response.headers.get("Server") or self.server
        self.is_cloudflare |= self.server == "cloudflare"
        if request.key.version_id and not request.query and _lacks_version(request, response):
            raise no_such_version(request.key)
        if response.is_ok and request.method not in ("PUT", "POST"):
            self._refuse_inflated(request, response)
            return
        document = read_xml_error(response)
        if response.is_ok:
            if document is None:
                return
            response.status = _LATE_STATUSES.get(response.code, 500)
        region = response.headers.get("x-amz-bucket-region")
        region = region or (document.findtext("Region", "") if document is not None else "")
        is_misdirected = response.status in (301, 307, 400) and region != request.region
        if is_misdirected and region and _REGION.fullmatch(region):
            self._regions[request.key.bucket] = region
            raise Redirected
        if response.code == "NoSuchBucket":
            raise self.missing_bucket(request)
        is_expired = response.code in _EXPIRED
        if response.code in _BAD_CREDENTIALS and self._account.renew(request.secret, is_expired):
            raise Transient(self.error(request, response))
        if response.status in (400, 501) and response.code not in _PASSING:
            self._ask_less(request, response)
        is_race = response.code == "ConditionalRequestConflict" and request.method == "PUT"
        if response.code in _PASSING or is_race:
            raise Transient(errors.UnavailableError(self.describe(response)), retry_after(response))

    def _ask_less(self, request: StoreRequest, response: Response) -> None:
        """Ask again with an older kind of checksum, if the store may have refused the newer."""
        if "uploads" in request.query and request.headers.pop(CHECKSUM_TYPE, ""):
            raise Redirected  # Cloudflare, for one, keeps no CRC-32 of a whole upload.
        if _refuses_checksum(request, response) and not self.options["checksum"]:
            self._checksum = "md5"
            kept = {
                name: text for name, text in request.headers.items() if "-checksum-" not in name
            }
            request.headers = kept | (md5_header(request.body) if request.method == "PUT" else {})
            raise Redirected

    def _refuse_inflated(self, request: StoreRequest, response: Response) -> None:
        """Ask again for an object that is stored with gzip, if it came inflated.

        Accepting gzip from the start would have Cloudflare compress the other objects instead.
        """
        is_object = request.key.name and not request.query and request.method != "DELETE"
        lost_range = self.is_cloudflare and response.status == 200 and "Range" in request.headers
        is_changed = response.total_length is None or response.headers.get("ETag")[:2] == "W/"
        if is_object and (is_changed or lost_range) and "Accept-Encoding" not in request.headers:
            request.headers["Accept-Encoding"] = "gzip"
            raise Redirected

    def error(self, request: StoreRequest, response: Response) -> OpError:
        reason = self.describe(response)
        if response.code in _BAD_CREDENTIALS or response.status == 401:
            return errors.UnauthenticatedError(
                f"the credentials were refused ({reason}); {self._account.advice}"
            )
        if response.code == "RequestTimeTooSkewed":
            return errors.UnauthenticatedError(f"{reason}; set this machine's clock")
        if response.code in _NO_ROOM:
            return errors.ResourceExhaustedError(reason)
        if response.code == "AccessDenied":
            cure = (
                "the option s3.anonymous is on, so no credentials were sent"
                if self.options["anonymous"]
                else f"this takes {_permission(request)}. Check what these credentials may do, or "
                "set s3.profile or s3.requester_pays"
            )
            return errors.PermissionDeniedError(f"{reason}; {cure}")
        if response.status in (400, 501) and _refuses_checksum(request, response):
            return errors.InvalidArgumentError(f"{reason}; set the option s3.checksum to md5")
        if 300 <= response.status < 400:
            return errors.FailedPreconditionError(
                f"{reason}; check the options s3.endpoint and s3.region"
            )
        if response.status == 400 and not response.code and request.origin.startswith("http:"):
            return errors.InvalidArgumentError(f"{reason}; s3.endpoint may need https://")
        return super().error(request, response)


def _lacks_version(request: StoreRequest, response: Response) -> bool:
    """Tell the answer for an id that is malformed, is a delete marker's, or was ignored."""
    if response.is_ok:
        return response.headers.get("x-amz-version-id", UNVERSIONED) != request.key.version_id
    read_xml_error(response)
    return response.status == 405 or response.code == "InvalidArgument"


def _refuses_checksum(request: StoreRequest, response: Response) -> bool:
    is_sent = any(name.startswith("x-amz-checksum-") for name in request.headers)
    return is_sent and "checksum" in f"{response.code} {response.message}".lower()


def _permission(request: StoreRequest) -> str:
    """Name what a policy must allow for a request."""
    if request.method == "DELETE" or "delete" in request.query:
        return "s3:AbortMultipartUpload" if "uploadId" in request.query else "s3:DeleteObject"
    if request.method in ("PUT", "POST"):
        needs = {"x-amz-acl": "s3:PutObjectAcl", "x-amz-tagging": "s3:PutObjectTagging"}
        needs["x-amz-copy-source"] = "s3:GetObject on the source"
        named = ["s3:PutObject", *(needs[name] for name in needs if name in request.headers)]
        return f"{', '.join(named)}, and s3.server_side_encryption if the bucket demands it"
    if "tagging" in request.query:
        return "s3:GetObjectTagging"
    if request.key.version_id:
        return "s3:GetObjectVersion"
    if "versions" in request.query:
        return "s3:ListBucketVersions"
    if request.key.name:
        return "s3:GetObject, and s3:ListBucket to be told that a key is missing"
    if "uploads" in request.query:
        return "s3:ListBucketMultipartUploads"
    return "s3:ListBucket" if request.key.bucket else "s3:ListAllMyBuckets"
