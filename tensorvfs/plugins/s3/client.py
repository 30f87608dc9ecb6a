"""What the failures of S3 mean."""

from __future__ import annotations

import re

from tensorvfs.filesystem_api import Options, errors
from tensorvfs.filesystem_api.errors import OpError
from tensorvfs.plugins.object_store.client import Client, Response
from tensorvfs.plugins.object_store.multipart import read_xml_error
from tensorvfs.plugins.object_store.retries import Transient
from tensorvfs.plugins.object_store.transport import Request
from tensorvfs.plugins.s3.transport import HOW_TO_SIGN_IN, S3Transport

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
        transport = S3Transport(options)
        self._regions = transport.regions
        super().__init__(transport)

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
            raise self.missing_bucket(request)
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
