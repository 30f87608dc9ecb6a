"""GET requests, with retries, and failures told apart.

This is not left to fsspec's HTTP backend, which reports a denied or failed request as a missing
file, and answers a range with the whole file when the server has no ranges.
"""

from __future__ import annotations

import base64
import ssl
import time
import urllib.request
from collections.abc import Callable
from http.client import HTTPException, HTTPResponse, InvalidURL
from typing import TypeVar
from urllib.error import HTTPError, URLError
from urllib.parse import unquote, urlsplit

from tensorvfs.filesystem_api import Options, counters, errors

T = TypeVar("T")

RANGE_NOT_SATISFIABLE = 416
_FIRST_PAUSE_SECONDS = 0.1
_BY_STATUS: dict[int, type[errors.OpError]] = {
    400: errors.InvalidArgumentError,
    401: errors.UnauthenticatedError,
    403: errors.PermissionDeniedError,
    404: errors.NotFoundError,
    410: errors.NotFoundError,
    **dict.fromkeys((408, 429, 500, 502, 503, 504), errors.UnavailableError),
}


class Client:
    """Holds no connection between requests, so threads and forked children share it freely."""

    def __init__(self, scheme: str, options: Options) -> None:
        self._scheme = scheme
        self._options = options
        handlers = []
        if scheme == "https":  # One context, since each new one loads every certificate again.
            handlers.append(urllib.request.HTTPSHandler(context=ssl.create_default_context()))
        self._opener = urllib.request.build_opener(*handlers)

    def get(self, url: str, first: int | None = None, last: int | None = None) -> HTTPResponse:
        """Ask once, for everything or for a range. An error status but 416 raises."""
        parts = urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        request = urllib.request.Request(
            parts._replace(netloc=host).geturl(), headers={"User-Agent": "tensorvfs"}
        )
        if first is not None:
            request.add_header("Range", f"bytes={first}-{last}")
        private = dict(self._options["headers"] or {})
        if login:
            private["Authorization"] = f"Basic {base64.b64encode(unquote(login).encode()).decode()}"
        for name, value in private.items():
            # A redirect may name another host. A token read from a file often ends in a newline.
            request.add_unredirected_header(name, str(value).strip())
        counters.add("requests", self._scheme)
        try:
            response: HTTPResponse = self._opener.open(request, timeout=self._options["timeout"])
        except HTTPError as answer:
            if answer.code == RANGE_NOT_SATISFIABLE:
                return answer  # type: ignore[return-value]  # It is a response too.
            answer.close()
            kind = _BY_STATUS.get(answer.code, errors.UnknownError)
            raise kind(f"the server answered {answer.code} {answer.reason}") from answer
        return response

    def retrying(self, attempt: Callable[[], T]) -> T:
        """Repeat a request, and the reading of its body, through passing failures."""
        tries = 0
        while True:
            try:
                return attempt()
            except (errors.OpError, OSError, HTTPException, ValueError) as error:
                failure = _classify(error)
                tries += 1
                if tries > self._options["retries"] or not isinstance(
                    failure, errors.UnavailableError | errors.DeadlineExceededError
                ):
                    raise failure from failure.__cause__
            counters.add("retries", self._scheme)
            time.sleep(_FIRST_PAUSE_SECONDS * 2 ** min(tries - 1, 6))


def _classify(error: Exception) -> errors.OpError:
    if isinstance(error, errors.OpError):
        return error
    reason = error.reason if isinstance(error, URLError) else error
    kind: type[errors.OpError]
    if isinstance(reason, ssl.SSLCertVerificationError):
        kind = errors.UnauthenticatedError
    elif isinstance(reason, InvalidURL | ValueError | str):
        kind = errors.InvalidArgumentError
    elif isinstance(reason, TimeoutError):
        kind = errors.DeadlineExceededError
    elif isinstance(error, URLError | HTTPException | ssl.SSLError):
        kind = errors.UnavailableError
    else:
        return errors.translate(error)
    failure = kind(str(reason) or type(reason).__name__)
    failure.__cause__ = error
    return failure
