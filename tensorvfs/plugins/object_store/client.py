"""Requests to one service: sent, retried, checked, and explained when they fail."""

from __future__ import annotations

import http.client
import re
import ssl
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Container, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar, TypeVar

from aiohttp import ClientResponse

from tensorvfs.filesystem_api import counters, errors
from tensorvfs.filesystem_api.errors import OpError
from tensorvfs.plugins.object_store.receiving import receive_into
from tensorvfs.plugins.object_store.retries import Backoff, Transient
from tensorvfs.plugins.object_store.store import replaced
from tensorvfs.plugins.object_store.transport import NetworkFailure, Request, Transport, Watchdog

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


@dataclass
class Response:
    """A whole answer. ``code`` and ``message`` are the service's own words for a failure."""

    status: int
    headers: Mapping[str, str]
    body: bytes = field(repr=False)
    code: str = ""
    message: str = ""

    @property
    def is_ok(self) -> bool:
        return 200 <= self.status < 300


class Client(ABC):
    """The one layer of retries. A backend says what its service's failures mean."""

    scheme: ClassVar[str]
    endpoint_variable: ClassVar[str]

    def __init__(self, transport: Transport) -> None:
        self.options = transport.options
        self._transport = transport
        self._was_answered = False

    @abstractmethod
    def interpret(self, request: Request, response: Response) -> None:
        """Fill in a failure's code and message. Raise ``Transient`` if a new attempt cures it."""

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
        response = self._exchange(request, partial(_read, most=most))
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
        filled, last = 0, offset + len(buffer) - 1

        async def receive(raw: ClientResponse, watchdog: Watchdog) -> Response | None:
            def advance(count: int) -> None:
                nonlocal filled
                filled += count
                watchdog.feed()
                backoff.reset()

            if raw.status not in (200, 206):
                return await _read(raw, watchdog)
            if raw.headers.get(*version).strip('"') != version[1]:
                raise replaced()
            _check_range(raw, offset + filled, last, length)
            await receive_into(raw, buffer[filled:], advance)
            return None

        def attempt() -> None:
            request.headers["Range"] = f"bytes={offset + filled}-{last}"
            if refusal := self._exchange(request, receive):
                self._judge(request, refusal, accept=(404, 412, 416))
                raise replaced()

        self.retry(attempt, backoff)

    def error(self, request: Request, response: Response) -> OpError:
        """Give the error that stands for a failed answer."""
        return _ERRORS.get(response.status, errors.UnknownError)(self.describe(response))

    def describe(self, response: Response) -> str:
        """Give the server's reason, fit to print."""
        reason = http.client.responses.get(response.status, "")
        text = f"{response.code or reason}: {response.message}".removesuffix(": ")
        for secret in filter(None, self._transport.secrets()):
            text = text.replace(secret, "<hidden>")
        text = "".join(each if each.isprintable() else " " for each in text[:400])
        return f"the server answered {response.status} {text.rstrip('. ')}"

    def missing_bucket(self, request: Request) -> OpError:
        return errors.NotFoundError(
            f"the bucket {request.key.bucket!r} does not exist at {request.server}; check its "
            f"name, and the option {self.scheme}.endpoint ({self.endpoint_variable})"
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

    def _exchange(
        self, request: Request, receive: Callable[[ClientResponse, Watchdog], Awaitable[_T]]
    ) -> _T:
        request.attempts += 1
        counters.add("requests", self.scheme)
        try:
            result = self._transport.exchange(request, receive)
        except NetworkFailure as failure:
            raise self._explain(request.server, failure) from None
        self._was_answered = True
        return result

    def _explain(self, origin: str, failure: NetworkFailure) -> Exception:
        scheme = self.scheme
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
            attempts = 1 if failure.is_timeout else 3
            return Transient(error, most_attempts=None if self._was_answered else attempts)
        if failure.is_timeout:
            return Transient(
                errors.DeadlineExceededError(
                    f"{origin} was silent for longer than {scheme}.request_timeout allows"
                )
            )
        return Transient(errors.UnavailableError(f"the connection to {origin} broke ({failure})"))


async def _read(raw: ClientResponse, watchdog: Watchdog, most: int | None = None) -> Response:
    body = bytearray()
    async for chunk in raw.content.iter_any():
        body += chunk
        watchdog.feed()
        if most and raw.status < 300 and len(body) > most:
            del body[most:]
            break
    return Response(raw.status, raw.headers, bytes(body))


def _check_range(raw: ClientResponse, first: int, last: int, length: int) -> None:
    if raw.status == 200:  # The whole object serves a read from its start.
        is_right = first == 0 and raw.content_length == length
        sent = "the whole object" if raw.content_length == length else "a body of another length"
    else:
        sent = raw.headers.get("Content-Range", "no range")
        match = _CONTENT_RANGE.fullmatch(sent)
        is_right = bool(match and tuple(map(int, match.groups())) == (first, last, length))
        is_right &= raw.content_length in (None, last + 1 - first)
    if not is_right:
        raise errors.InternalError(
            f"asked for bytes {first}-{last}/{length}, the server sent {sent!r}"
        )
