"""AWS Signature Version 4, for the requests that this plugin makes.

botocore's signer takes a quarter of a second to import and as much CPU as the rest of a request.
The tests hold this one to the same results.
"""

from __future__ import annotations

import hashlib
import hmac
import time
from dataclasses import dataclass
from functools import lru_cache

_ALGORITHM = "AWS4-HMAC-SHA256"
_PAYLOAD = "UNSIGNED-PAYLOAD"  # TLS and the upload's checksum protect the body.


@dataclass(frozen=True, repr=False)
class Keys:
    access_key: str
    secret_key: str
    token: str | None


def sign(
    keys: Keys, region: str, method: str, host: str, target: str, headers: dict[str, str]
) -> dict[str, str]:
    """Give the headers with a signature. ``target`` is an encoded path and query."""
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    headers = {**headers, "Host": host, "X-Amz-Date": now, "X-Amz-Content-SHA256": _PAYLOAD}
    if keys.token:
        headers["X-Amz-Security-Token"] = keys.token
    path, _, query = target.partition("?")
    parameters = sorted(pair.partition("=") for pair in query.split("&") if pair)
    signed = sorted((name.lower(), " ".join(value.split())) for name, value in headers.items())
    names = ";".join(name for name, _ in signed)
    request = (
        method,
        path,
        "&".join(f"{name}={value}" for name, _, value in parameters),
        "".join(f"{name}:{value}\n" for name, value in signed),
        names,
        _PAYLOAD,
    )
    scope = f"{now[:8]}/{region}/s3/aws4_request"
    digest = hashlib.sha256("\n".join(request).encode()).hexdigest()
    text = f"{_ALGORITHM}\n{now}\n{scope}\n{digest}"
    signature = hmac.new(_signing_key(keys, scope), text.encode(), "sha256").hexdigest()
    headers["Authorization"] = (
        f"{_ALGORITHM} Credential={keys.access_key}/{scope}, "
        f"SignedHeaders={names}, Signature={signature}"
    )
    return headers


@lru_cache(maxsize=16)
def _signing_key(keys: Keys, scope: str) -> bytes:
    key = f"AWS4{keys.secret_key}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key
