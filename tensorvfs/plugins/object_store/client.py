"""Requests to one service: sent, retried, checked, and explained when they fail."""

from __future__ import annotations

import http.client
import re
import ssl
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar
from urllib.parse import quote

import tensorvfs
from tensorvfs.filesystem_api import Options, counters, errors
from tensorvfs.filesystem_api.errors import OpError
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.plugins.object_store.retries import Backoff, Transient
from tensorvfs.plugins.object_store.store import Key, replaced
from tensorvfs.plugins.object_store.transport import NetworkFailure, Origin, Transport

_T = TypeVar("_T")

_TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
_ERRORS: dict[int, type[OpError]] = {
    400: errors.InvalidArgumentError,
    401: errors.UnauthenticatedError,
    403: errors.PermissionDeniedError,
    404: errors.NotFoundError,
    405: errors.UnimplementedError,
    409: errors.AbortedError,
    412: errors.AbortedError,
    413: errors.ResourceExhaustedError,
    501: errors.UnimplementedError,
    507: errors.ResourceExhaustedError,
} | dict.fromkeys(_TRANSIENT_STATUSES, errors.UnavailableError)
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")
_USER_AGENT = f"tensorvfs/{tensorvfs.__version__}"
_SLOW_FACTOR = 15
_RECEIVE_SIZE = 1 << 20  # The most that a reset connection loses.


@dataclass
class Request:
    """A request on a key, or on ``path`` if that is given."""

    method: str
    key: Key
    query: dict[str, str] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)
    body: Bytes = field(default=b"", repr=False)
    path: str | None = None
    cancelled: threading.Event | None = None
    is_slow: bool = False
    """The server may work on it for minutes before it answers."""
    attempts: int = 0
    region: str = ""
    """Where the last attempt went, for a service that has regions."""

    @property
    def may_have_run_before(self) -> bool:
        """Whether an earlier attempt, whose answer was lost, may have taken effect."""
        return self.attempts > 1


@dataclass
class Response:
    """A whole answer. ``code`` and ``message`` are the service's own words for a failure."""

    status: int
    headers: http.client.HTTPMessage
    body: bytes = field(repr=False)
    code: str = ""
    message: str = ""

    @property
    def is_ok(self) -> bool:
        return 200 <= self.status < 300


def encode_query(query: dict[str, str]) -> str:
    """Give a query string with its ``?``, encoded as signatures expect it."""
    pairs = (f"{name}={quote(value, safe='')}" if value else name for name, value in query.items())
    return "?" + "&".join(pairs) if query else ""


class Client(ABC):
    """The one layer of retries. A backend says how to address, sign and understand requests."""

    scheme: ClassVar[str]
    endpoint_variable: ClassVar[str]

    def __init__(self, options: Options) -> None:
        self.options = options
        self._transport = Transport(options)
        self._reached: set[Origin] = set()

    @abstractmethod
    def prepare(self, request: Request) -> tuple[Origin, str, dict[str, str]]:
        """Give the server, the target and the headers, credentials included, for one attempt."""

    @abstractmethod
    def interpret(self, request: Request, response: Response) -> None:
        """Fill in a failure's code and message. Raise ``Transient`` if a new attempt cures it."""

    def secrets(self) -> list[str | None]:
        """Give what must be cut from a server's message, should the server repeat it."""
        return []

    def close(self) -> None:
        self._transport.close()

    def call(
        self, request: Request, *, accept: Container[int] = (), most: int | None = None
    ) -> Response:
        """Give the answer to a request; raise unless it is a success or has an accepted status.

        Of a successful answer's body, only the first ``most`` bytes are read.
        """
        backoff = self.backoff(request.cancelled)
        return self.retry(lambda: self.attempt(request, accept, most), backoff)

    def attempt(
        self, request: Request, accept: Container[int] = (), most: int | None = None
    ) -> Response:
        """As ``call``, but once: what may pass is raised as ``Transient``."""
        with self._exchange(request) as raw:
            is_long = most and raw.status < 300 and (raw.length is None or raw.length > most)
            response = Response(raw.status, raw.headers, raw.read(most if is_long else None))
        return self._judge(request, response, accept)

    def backoff(self, cancelled: threading.Event | None = None) -> Backoff:
        return Backoff(self.scheme, self.options, cancelled)

    def retry(self, attempt: Callable[[], _T], backoff: Backoff) -> _T:
        while True:
            try:
                return attempt()
            except Transient as failure:
                backoff.wait(failure)

    def download(
        self,
        request: Request,
        version: tuple[str, str],
        length: int,
        offset: int,
        buffer: memoryview,
    ) -> None:
        """Fill a buffer from an object of ``length`` bytes, going on where a broken body ended.

        The request pins a version. ``version``, a header and its value, catches a server that
        ignores the pin.
        """
        backoff = self.backoff()
        filled = 0

        def attempt() -> None:
            nonlocal filled
            first, last = offset + filled, offset + len(buffer) - 1
            request.headers["Range"] = f"bytes={first}-{last}"
            with self._exchange(request) as raw:
                if raw.status not in (200, 206):
                    response = Response(raw.status, raw.headers, raw.read())
                    self._judge(request, response, accept=(404, 412, 416))
                    raise replaced()
                if raw.headers.get(version[0], version[1]).strip('"') != version[1]:
                    raise replaced()
                _check_range(raw, first, last, length)
                while filled < len(buffer):
                    count = raw.readinto(buffer[filled : filled + _RECEIVE_SIZE])
                    if not count:
                        raise ConnectionError("the answer was cut short")
                    filled += count
                    backoff.reset()

        self.retry(attempt, backoff)

    def error(self, request: Request, response: Response) -> OpError:
        """Give the error that stands for a failed answer."""
        return _ERRORS.get(response.status, errors.UnknownError)(self.describe(response))

    def describe(self, response: Response) -> str:
        """Give the server's reason, fit to print."""
        reason = http.client.responses.get(response.status, "")
        text = f"{response.code or reason}: {response.message}".removesuffix(": ")
        for secret in filter(None, self.secrets()):
            text = text.replace(secret, "<hidden>")
        text = "".join(each if each.isprintable() else " " for each in text[:400])
        return f"the server answered {response.status} {text.rstrip('. ')}"

    def missing_bucket(self, bucket: str, origin: Origin) -> OpError:
        return errors.NotFoundError(
            f"the bucket {bucket!r} does not exist at {origin}; check its name, and the option "
            f"{self.scheme}.endpoint ({self.endpoint_variable})"
        )

    def malformed(self, what: str) -> OpError:
        """Give the error for an answer that is not the service's."""
        return errors.InternalError(
            f"the server's answer is not {what}; check the option {self.scheme}.endpoint "
            f"({self.endpoint_variable})"
        )

    def _judge(self, request: Request, response: Response, accept: Container[int]) -> Response:
        self.interpret(request, response)
        if response.is_ok or response.status in accept:
            return response
        error = self.error(request, response)
        if response.status in _TRANSIENT_STATUSES:
            after = response.headers.get("Retry-After", "")
            raise Transient(error, wait_at_least=int(after) if after.isdecimal() else 0)
        raise error

    @contextmanager
    def _exchange(self, request: Request) -> Iterator[http.client.HTTPResponse]:
        origin, target, headers = self.prepare(request)
        headers = {**headers, "Host": origin.host, "User-Agent": _USER_AGENT}
        request.attempts += 1
        counters.add("requests", self.scheme)
        timeout = self.options["request_timeout"] * (_SLOW_FACTOR if request.is_slow else 1)
        try:
            with self._transport.exchange(
                origin,
                request.method,
                target,
                headers,
                request.body,
                timeout=timeout,
                cancelled=request.cancelled,
            ) as raw:
                self._reached.add(origin)
                yield raw
        except NetworkFailure as failure:
            raise self._explain(failure) from failure.cause

    def _explain(self, failure: NetworkFailure) -> Exception:
        origin, scheme = failure.origin, self.scheme
        is_timeout = isinstance(failure.cause, TimeoutError)
        if isinstance(failure.cause, ssl.SSLCertVerificationError):
            return errors.UnavailableError(
                f"the certificate of {origin} is not trusted ({failure.cause.verify_message}); "
                f"set the option {scheme}.ca_bundle to your authority's certificates"
            )
        if failure.is_connecting:
            error = errors.UnavailableError(
                f"cannot reach the endpoint {origin} ({failure}); check the network, and the "
                f"option {scheme}.endpoint ({self.endpoint_variable})"
            )
            # A server that has never answered is more likely mistyped than restarting.
            is_known = bool(self._reached)
            return Transient(error, most_attempts=None if is_known else 1 if is_timeout else 3)
        if is_timeout:
            return Transient(
                errors.DeadlineExceededError(
                    f"{origin} was silent for longer than {scheme}.request_timeout allows"
                )
            )
        return Transient(errors.UnavailableError(f"the connection to {origin} broke ({failure})"))


def _check_range(raw: http.client.HTTPResponse, first: int, last: int, length: int) -> None:
    if raw.status == 200:  # The whole object serves a read from its start.
        is_right = first == 0 and raw.length == length
        sent = "the whole object" if raw.length == length else "a body of another length"
    else:
        sent = raw.headers.get("Content-Range", "no range")
        match = _CONTENT_RANGE.fullmatch(sent)
        is_right = bool(match and tuple(map(int, match.groups())) == (first, last, length))
        is_right &= raw.length in (None, last + 1 - first)
    if not is_right:
        raise errors.InternalError(
            f"asked for bytes {first}-{last}/{length}, the server sent {sent!r}"
        )
