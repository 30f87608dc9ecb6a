"""Addressing S3, and understanding its failures."""

from __future__ import annotations

import re
from urllib.parse import quote

from tensorvfs.filesystem_api import Options, errors
from tensorvfs.filesystem_api.errors import OpError
from tensorvfs.plugins.object_store.client import Client, Request, Response, encode_query
from tensorvfs.plugins.object_store.multipart import read_xml_error
from tensorvfs.plugins.object_store.retries import Transient
from tensorvfs.plugins.object_store.transport import Origin, parse_endpoint
from tensorvfs.plugins.s3.account import HOW_TO_SIGN_IN, Account, read_profile
from tensorvfs.plugins.s3.signing import sign

_HOST_LABEL = re.compile(r"[a-z0-9][a-z0-9-]{1,61}[a-z0-9]")
_REGION = re.compile(r"[A-Za-z0-9_-]+")
_BAD_CREDENTIALS = {
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "InvalidToken",
    "InvalidTokenId",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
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


class S3Client(Client):
    scheme = "s3"
    endpoint_variable = "AWS_ENDPOINT_URL"

    def __init__(self, options: Options) -> None:
        profile = read_profile(options)
        if profile.get("ca_bundle") and not options["ca_bundle"]:
            options = options.updated({"ca_bundle": profile["ca_bundle"]})
        super().__init__(options)
        self._account = Account(options)
        endpoint = options["endpoint"] or profile.get("endpoint_url")
        self._addressing = options["addressing"] or profile.get("addressing_style")
        self._endpoint = parse_endpoint(endpoint) if endpoint else None
        self._first_region = (options["region"] or profile.get("region") or "us-east-1").strip()
        if not _REGION.fullmatch(self._first_region):
            raise errors.InvalidArgumentError(
                f"option 'region' must be a name such as eu-west-1, not {self._first_region!r}"
            )
        self._regions: dict[str, str] = {}

    def secrets(self) -> list[str | None]:
        keys = self._account.last_keys
        return [keys.access_key, keys.secret_key, keys.token] if keys else []

    def prepare(self, request: Request) -> tuple[Origin, str, dict[str, str]]:
        bucket, name = request.key
        request.region = self._regions.get(bucket, self._first_region)
        origin, path = self._address(bucket, request.region)
        if name or not path:
            path += "/" + quote(name)
        target = path + encode_query(request.query)
        headers = request.headers
        if self.options["requester_pays"]:
            headers = {**headers, "x-amz-request-payer": "requester"}
        if not self.options["anonymous"]:
            keys = self._account.keys()
            headers = sign(keys, request.region, request.method, origin.host, target, headers)
        return origin, target, headers

    def _address(self, bucket: str, region: str) -> tuple[Origin, str]:
        domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
        origin, path = self._endpoint or (Origin("https", f"s3.{region}.{domain}"), "")
        if not bucket:
            return origin, path
        # Amazon's certificate covers one label, so a name with dots stays in the path.
        if self._addressing == "virtual" or (
            self._addressing != "path" and not self._endpoint and _HOST_LABEL.fullmatch(bucket)
        ):
            return Origin(origin.scheme, f"{bucket}.{origin.host}"), path
        return origin, f"{path}/{bucket}"

    def interpret(self, request: Request, response: Response) -> None:
        if response.is_ok and request.method not in ("PUT", "POST"):
            return
        document = read_xml_error(response)
        if response.is_ok:
            if document is None:
                return
            response.status = _LATE_STATUSES.get(response.code, 500)
        region = response.headers.get("x-amz-bucket-region")
        region = region or (document.findtext("Region") if document is not None else None)
        is_misdirected = response.status in (301, 307, 400) and region != request.region
        if is_misdirected and region and _REGION.fullmatch(region):
            self._regions[request.key.bucket] = region
            raise Transient(self.error(request, response))
        if response.code == "NoSuchBucket":
            bucket = request.key.bucket
            raise self.missing_bucket(bucket, self._address("", request.region)[0])
        is_race = response.code == "ConditionalRequestConflict" and request.method == "PUT"
        if response.code in _PASSING or is_race:
            raise Transient(errors.UnavailableError(self.describe(response)))

    def error(self, request: Request, response: Response) -> OpError:
        reason = self.describe(response)
        if response.code in _BAD_CREDENTIALS or response.status == 401:
            return errors.UnauthenticatedError(
                f"the credentials were refused ({reason}); {HOW_TO_SIGN_IN}"
            )
        if response.code == "RequestTimeTooSkewed":
            return errors.UnauthenticatedError(f"{reason}; set this machine's clock")
        if response.code in _NO_ROOM:
            return errors.ResourceExhaustedError(reason)
        if response.code == "AccessDenied":
            cure = (
                "the option s3.anonymous is on, so no credentials were sent"
                if self.options["anonymous"]
                else "check what these credentials may do, or set s3.profile or s3.requester_pays"
            )
            return errors.PermissionDeniedError(f"{reason}; {cure}")
        if 300 <= response.status < 400:
            return errors.FailedPreconditionError(
                f"{reason}; check the options s3.endpoint and s3.region"
            )
        return super().error(request, response)
