"""GET requests to web servers, through their redirects.

This is not left to fsspec's HTTP backend, which reports a denied or failed request as a missing
file, and answers a range with the whole file when the server has no ranges.
"""

from __future__ import annotations

import base64
import string
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import SplitResult, quote, unquote_to_bytes, urldefrag, urljoin, urlsplit

from tensorvfs.filesystem_api import Options
from tensorvfs.filesystem_api.errors import InvalidArgumentError, UnavailableError
from tensorvfs.plugins.http.client import (
    TRANSIENT_STATUSES,
    Client,
    Limits,
    Redirected,
    retry_after,
)
from tensorvfs.plugins.http.connections import Receiver
from tensorvfs.plugins.http.messages import Request, Response
from tensorvfs.plugins.http.retries import Transient

NOT_READY = 202
"""It counts as a success, but its body only says that the file is being prepared."""
_REDIRECTS = (301, 302, 303, 307, 308)
_PORTS = {"http": 80, "https": 443}


class Hop(NamedTuple):
    """Where redirects have led."""

    url: str
    has_left_origin: bool = False


@dataclass
class WebRequest(Request):
    """A request for ``url``. It starts at ``hop``, and asks ``url`` again if that has expired."""

    url: str
    hop: Hop
    is_hop_reused: bool = False

    @classmethod
    def of(cls, url: str, hop: Hop | None = None) -> WebRequest:
        return cls("GET", url, hop or Hop(url), is_hop_reused=hop not in (None, Hop(url)))

    def start_over(self) -> None:
        self.hop, self.is_hop_reused = Hop(self.url), False


class WebClient(Client[WebRequest]):
    timeout_option = "timeout"

    def __init__(self, scheme: str, options: Options) -> None:
        attempts = None if options["retries"] is None else options["retries"] + 1
        super().__init__(scheme, options, Limits(options["timeout"], options["timeout"], attempts))
        # A token read from a file often ends in a newline.
        self._private = {name: str(v).strip() for name, v in (options["headers"] or {}).items()}

    def secrets(self) -> Iterable[str | None]:
        return (value for value in self._private.values() if len(value) >= 8)

    def attempt(
        self, request: WebRequest, accept: Container[int] = (), receiver: Receiver = None
    ) -> Response:
        if request.attempts:  # The origin may know a better place by now.
            request.start_over()
        return super().attempt(request, accept, receiver)

    def prepare(self, request: WebRequest) -> tuple[str, dict[str, str]]:
        scheme, _, rest = request.hop.url.partition("://")
        authority = _split(request.hop.url).netloc
        login, _, host = authority.rpartition("@")
        headers = {}
        if not request.hop.has_left_origin:
            headers = dict(self._private)
            login = login or _split(request.url).netloc.rpartition("@")[0]
        if login:
            headers = {name: v for name, v in headers.items() if name.lower() != "authorization"}
            headers["Authorization"] = f"Basic {base64.b64encode(unquote_to_bytes(login)).decode()}"
        if not host.isascii():
            host = host.encode("idna").decode()
        return f"{scheme}://{host}{rest.removeprefix(authority)}", headers | request.headers

    def interpret(self, request: WebRequest, response: Response) -> None:
        if response.status in _REDIRECTS and (location := response.headers.get("Location")):
            location = quote(location, safe=string.punctuation, errors="surrogateescape")
            url = urldefrag(urljoin(request.hop.url, location)).url
            if _split(url).scheme not in _PORTS:
                raise InvalidArgumentError("the server redirects to a URL that is not http(s)")
            has_left = request.hop.has_left_origin or _origin(url) != _origin(request.url)
            request.hop = Hop(url, has_left)
            raise Redirected
        if response.status == NOT_READY:
            raise Transient(UnavailableError(self.describe(response)), retry_after(response))
        if request.is_hop_reused and not (response.is_ok or response.status in TRANSIENT_STATUSES):
            request.start_over()
            raise Redirected


def _split(url: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        raise InvalidArgumentError("the URL has no valid host and port") from None
    return parts


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = _split(url)
    return parts.scheme, parts.hostname, parts.port or _PORTS[parts.scheme]
