"""GET requests to web servers, through their redirects.

This is not left to fsspec's HTTP backend, which reports a denied or failed request as a missing
file, and answers a range with the whole file when the server has no ranges.
"""

from __future__ import annotations

import base64
import re
import string
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import SplitResult, quote, unquote, unquote_to_bytes, urldefrag, urljoin, urlsplit

from tensorvfs.filesystem_api import Option, Options, paths
from tensorvfs.filesystem_api.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
)
from tensorvfs.plugins.http.client import (
    CLIENT_OPTIONS,
    TRANSIENT_STATUSES,
    Client,
    Limits,
    Redirected,
    retry_after,
)
from tensorvfs.plugins.http.connections import Receiver
from tensorvfs.plugins.http.messages import Request, Response
from tensorvfs.plugins.http.retries import Transient

WEB_OPTIONS = (
    Option("timeout", float, 60.0, "Seconds to wait for the server.", minimum=0.001),
    Option("retries", int, None, "A limit on retries that make no progress.", minimum=0),
    *CLIENT_OPTIONS,
)
FILE_STATUSES = (200, 206)
_NOT_READY = 202
"""It counts as a success, but its body only says that the file is being prepared."""
_REDIRECTS = (301, 302, 303, 307, 308)
_HUB_RESOLVER = "/resolve/"
"""In the Hugging Face Hub's addresses of files. Elsewhere it costs at most one more request."""
_PORTS = {"http": 80, "https": 443}

_URL = re.compile(r"([^/?#]*)([^?#]*)(\?[^#]*)?")
_ESCAPED_SLASH = "\uf02f"  # Stands for %2F, which is part of a name. Cygwin and Samba do likewise.
_UNESCAPED = "/:@,=!$&'()*;"
_LONE_PERCENT = re.compile("%(?![0-9A-Fa-f]{2})")
_SPELLING = re.compile("/+|%[0-7].|(?:%[^0-7].)+|.")
"""What spells one separator or ASCII character, or a run of others."""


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
    expects_redirect: bool = False

    @classmethod
    def of(cls, url: str, hop: Hop | None = None) -> WebRequest:
        is_direct = hop == Hop(url)
        return cls(
            "GET",
            url,
            hop or Hop(url),
            is_hop_reused=bool(hop) and not is_direct,
            expects_redirect=_HUB_RESOLVER in url and not is_direct,
        )

    @property
    def is_resolving(self) -> bool:
        """Whether to leave out the range, since a redirect may be signed for that range alone."""
        if not (self.expects_redirect and "Range" in self.headers) or self.is_hop_reused:
            return False
        is_resolver = _HUB_RESOLVER in self.hop.url and not self.hop.has_left_origin
        return is_resolver or self.hop == Hop(self.url)

    def start_over(self) -> None:
        self.hop, self.is_hop_reused = Hop(self.url), False


class WebClient(Client[WebRequest]):
    """``private_headers`` go only to the origin of the URL that was asked for."""

    timeout_option = "timeout"

    def __init__(
        self, scheme: str, options: Options, private_headers: Callable[[], Mapping[str, str]]
    ) -> None:
        attempts = None if options["retries"] is None else options["retries"] + 1
        super().__init__(scheme, options, Limits(options["timeout"], options["timeout"], attempts))
        self._private_headers = private_headers

    def secrets(self) -> Iterable[str | None]:
        return (value for value in self._private_headers().values() if len(value) >= 8)

    def attempt(
        self, request: WebRequest, accept: Container[int] = (), receiver: Receiver = None
    ) -> Response:
        try:
            response = super().attempt(request, accept, receiver)
        except Transient:
            request.start_over()  # The origin may know a better place by now.
            raise
        request.is_hop_reused = request.hop != Hop(request.url)
        return response

    def prepare(self, request: WebRequest) -> tuple[str, dict[str, str]]:
        scheme, _, rest = request.hop.url.partition("://")
        authority = _split(request.hop.url).netloc
        login, _, host = authority.rpartition("@")
        headers = {}
        if not request.hop.has_left_origin:
            headers = dict(self._private_headers())
            login = login or _split(request.url).netloc.rpartition("@")[0]
        if login:
            headers = {name: v for name, v in headers.items() if name.lower() != "authorization"}
            headers["Authorization"] = f"Basic {base64.b64encode(unquote_to_bytes(login)).decode()}"
        if not host.isascii():
            host = host.encode("idna").decode()
        headers |= request.headers
        if request.is_resolving:
            del headers["Range"]
        return f"{scheme}://{host}{rest.removeprefix(authority)}", headers

    def interpret(self, request: WebRequest, response: Response) -> None:
        if response.status in _REDIRECTS and (location := response.headers.get("Location")):
            location = quote(location, safe=string.punctuation, errors="surrogateescape")
            url = urldefrag(urljoin(request.hop.url, location)).url
            if _split(url).scheme not in _PORTS:
                raise InvalidArgumentError("the server redirects to a URL that is not http(s)")
            has_left = request.hop.has_left_origin or _origin(url) != _origin(request.url)
            request.hop = Hop(url, has_left)
            raise Redirected
        if response.status == _NOT_READY:
            raise Transient(UnavailableError(self.describe(response)), retry_after(response))
        if response.is_ok:
            if response.status not in FILE_STATUSES:
                raise FailedPreconditionError(f"{self.describe(response)}, which is not a file")
            if request.is_resolving:  # It serves the file itself, so it needs the range.
                request.expects_redirect = False
                raise Redirected
        elif request.is_hop_reused and response.status not in TRANSIENT_STATUSES:
            request.expects_redirect = True
            request.start_over()
            raise Redirected
        elif response.status == 403 and request.expects_redirect and request.hop.has_left_origin:
            request.expects_redirect = False  # Its redirects may hold only for the range named.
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


# Between URLs and paths. A path holds decoded names; its start remembers how they were typed.


def to_path(uri: str) -> str:
    match = _URL.match(paths.split_uri(uri)[1])
    if not match or not match[1]:
        raise InvalidArgumentError("the URL names no host")
    typed = _LONE_PERCENT.sub("%25", match[2])
    typed = quote(typed, safe=_UNESCAPED + "%+", errors="surrogateescape").rstrip("/")
    if re.search(r"/\.\.?(/|$)", typed):
        typed = urljoin("http://host", f"/.{typed}").removeprefix("http://host").rstrip("/")
    start, name = match[1] + (match[3] or ""), decode(typed)
    is_usual = typed == _encode(paths.clean(name or "/").rstrip("/"))
    return paths.fold(start if is_usual else f"{start}#{typed}", name)


def to_url(scheme: str, path: str, suffix: str = "") -> str:
    """Give a URL that is spelt as typed for as long as the names agree, as a signature may need."""
    start, name = paths.unfold(path)
    start, _, typed = start.partition("#")
    host, mark, query = start.partition("?")
    spelt, rest = "", f"/{name}"
    for spelling in _SPELLING.findall(typed) if name else ():
        meaning = "/" if spelling[0] == "/" else decode(spelling)
        if not rest.startswith(meaning):
            break
        spelt, rest = spelt + spelling, rest.removeprefix(meaning)
    return f"{scheme}://{host}{spelt}{_encode(rest)}{suffix if name else ''}{mark}{query}"


def decode(url_path: str) -> str:
    return unquote(re.sub("%2[fF]", _ESCAPED_SLASH, url_path), errors="surrogateescape")


def _encode(name: str) -> str:
    encoded = quote(name, safe=_UNESCAPED, errors="surrogateescape")
    return encoded.replace(quote(_ESCAPED_SLASH), "%2F")
