"""Requests to one service: sent, logged, retried, resumed, and explained when they fail."""

from __future__ import annotations

import logging
import math
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable
from http.client import responses
from typing import Generic, NamedTuple, TypeVar
from urllib.parse import urlsplit

from tensorvfs.base.buffers import allocate
from tensorvfs.base.secrets import HIDDEN, hide_secrets
from tensorvfs.base.threads import cancellations
from tensorvfs.filesystem_api import Option, Options, bandwidth, counters, errors
from tensorvfs.filesystem_api.errors import OpError
from tensorvfs.plugins.http.connections import Connections, NetworkFailure, Receiver
from tensorvfs.plugins.http.messages import Request, Response
from tensorvfs.plugins.http.retries import Backoff, RetryPolicy, Transient, first_contact_attempts

_R = TypeVar("_R", bound=Request)
_T = TypeVar("_T")

_log = logging.getLogger("tensorvfs")

TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
_ERRORS: dict[int, type[OpError]] = {
    400: errors.InvalidArgumentError,
    401: errors.UnauthenticatedError,
    403: errors.PermissionDeniedError,
    404: errors.NotFoundError,
    405: errors.UnimplementedError,
    409: errors.AbortedError,
    410: errors.NotFoundError,
    412: errors.AbortedError,
    413: errors.ResourceExhaustedError,
    501: errors.UnimplementedError,
    507: errors.ResourceExhaustedError,
} | dict.fromkeys(TRANSIENT_STATUSES, errors.UnavailableError)
_REQUEST_IDS = ("x-amz-request-id", "x-guploader-uploadid", "x-ms-request-id", "x-request-id")
_ROOM_FOR_ERRORS = 32 << 10
_MOST_REDIRECTS = 10
_RATE_LIMIT_GRACE = 600
"""Two of the Hugging Face Hub's windows. A ``retry_deadline`` that the user has set gets none."""

DAY = 86_400

CLIENT_OPTIONS = (
    Option("verify_tls", bool, True, "Check the server's certificate."),
    Option("ca_bundle", str, None, "A file or folder of certificates to trust instead."),
    Option("retry_deadline", float, 60.0, "Seconds to keep retrying a request.", minimum=0),
)


class UntrustedCertificate(errors.UnavailableError, errors.UnauthenticatedError):
    """No trusted authority vouches for the server. Waiting does not cure it."""


class Redirected(Exception):
    """The request is to go again at once, as ``prepare`` now addresses it. It costs no attempt."""


class Limits(NamedTuple):
    """Seconds to connect and to wait in silence, and attempts that make no progress."""

    connect_timeout: float
    request_timeout: float
    most_attempts: int | None


class Client(ABC, Generic[_R]):
    """The one layer of retries. A service addresses requests, and says what its answers mean."""

    timeout_option = "request_timeout"
    if_unreachable = "check the network"

    def __init__(self, scheme: str, options: Options, limits: Limits) -> None:
        self.scheme = scheme
        self.options = options
        self._limits = limits
        grace = _RATE_LIMIT_GRACE * (options.describe("retry_deadline").source == "default")
        self._policy = RetryPolicy(options["retry_deadline"], limits.most_attempts, grace)
        self._connections: Connections | None = None
        self._answering: set[str] = set()

    @abstractmethod
    def prepare(self, request: _R) -> tuple[str, dict[str, str]]:
        """Return the URL and headers of one attempt, signed."""

    @abstractmethod
    def interpret(self, request: _R, response: Response) -> None:
        """Fill in a failure's code and message. Raise ``Transient`` or ``Redirected`` to go on."""

    def secrets(self) -> Iterable[str | None]:
        """Return what must be cut from a server's message, should the server repeat it."""
        return ()

    def ca_bundle(self) -> str | None:
        named: str | None = self.options["ca_bundle"]
        return named

    def error(self, request: _R, response: Response) -> OpError:
        """Return the error that stands for a failed answer."""
        return _ERRORS.get(response.status, errors.UnknownError)(self.describe(response))

    def close(self) -> None:
        """Close the connections. The next request makes new ones."""
        if self._connections:
            self._connections.close()

    def call(
        self, request: _R, *, accept: Container[int] = (), most: int | None = None
    ) -> Response:
        """Return the answer to a request; raise unless it is a success or has an accepted status.

        Of a successful answer's body, only the first ``most`` bytes are read.
        """
        if most is None:
            return self.retry(request, lambda _: self.attempt(request, accept))
        buffer = allocate(most)
        response = self.retry(request, lambda _: self.attempt(request, accept, buffer))
        if response.is_ok:
            response.body = bytes(buffer[: response.received])
        return response

    def download(
        self, request: _R, offset: int, buffer: memoryview, check: Callable[[Response], None]
    ) -> None:
        """Fill a buffer from a range of a file, going on where a short or broken body ended.

        ``check`` raises unless an answer is of the right version. It sees 404, 412 and 416 too.
        """
        filled, last = 0, offset + len(buffer) - 1
        request.part_of = cancellations()  # No clean-up needs a download.
        request.is_download = True

        def fetch(backoff: Backoff) -> None:
            nonlocal filled
            request.headers["Range"] = f"bytes={offset + filled}-{last}"
            failure = None
            try:
                response = self.attempt(request, (404, 412, 416), buffer[filled:])
            except _BrokenBody as broken:
                response, failure = broken.response, Transient(broken.error)
                failure.is_timeout = broken.is_timeout
            check(response)
            promised = min(_promised(response, offset + filled, last), len(buffer) - filled)
            filled += min(response.received, promised)
            if response.received:
                backoff.reset()
            if response.received < promised:
                raise failure or Transient(
                    errors.UnavailableError("the server's answer was cut short")
                )

        while filled < len(buffer):
            self.retry(request, fetch)

    def retry(self, request: _R, attempt: Callable[[Backoff], _T]) -> _T:
        """Repeat an attempt at a request for as long as it raises ``Transient``."""
        backoff = Backoff(self._policy, request)
        while True:
            try:
                result = attempt(backoff)
            except Transient as failure:
                backoff.wait(failure)
                counters.add("retries", self.scheme)
            else:
                return result

    def attempt(
        self, request: _R, accept: Container[int] = (), receiver: Receiver = None
    ) -> Response:
        """As ``call``, but once: what may pass is raised as ``Transient``."""
        request.attempts += 1
        for _ in range(_MOST_REDIRECTS + 1):
            response = self._exchange(request, receiver)
            try:
                self.interpret(request, response)
            except Redirected:
                continue
            if response.status in TRANSIENT_STATUSES and response.status not in accept:
                raise self.transient(request, response)
            self._policy.note_answer(request.origin)
            if response.is_ok or response.status in accept:
                return response
            raise self.error(request, response)
        raise errors.UnknownError(
            f"there were more than {_MOST_REDIRECTS} redirects; {self.describe(response)}"
        )

    def transient(self, request: _R, response: Response) -> Transient:
        """Return the failure for an answer that may pass, with the wait that it asks for."""
        renewal = _quota_renewal(response)
        wait = retry_after(response) or renewal
        return Transient(self.error(request, response), wait, is_rate_limit=renewal > 0)

    def describe(self, response: Response) -> str:
        """Return the server's reason and its id for the request, fit to print."""
        text = f"{response.code or responses.get(response.status, '')}: {response.message}"
        text = self._printable(text.removesuffix(": "))[:400].rstrip(". ")
        return f"the server answered {response.status} {text}{self._request_id(response)}"

    def _request_id(self, response: Response) -> str:
        found = next(filter(None, map(response.headers.get, _REQUEST_IDS)), "")
        return found and f" (request id {self._printable(found)[:200]})"

    def _printable(self, text: str) -> str:
        for secret in filter(None, self.secrets()):
            text = text.replace(secret, HIDDEN)
        return "".join(each if each.isprintable() else " " for each in hide_secrets(text))

    def _exchange(self, request: _R, receiver: Receiver) -> Response:
        # A wait may be long, so it comes before the signature.
        expected = len(receiver) if isinstance(receiver, memoryview) and request.is_download else 0
        bandwidth.pace("up", len(request.body), is_ahead=True, check=request.check_wanted)
        bandwidth.pace("down", expected, is_ahead=True, check=request.check_wanted)
        url, headers = self.prepare(request)
        request.origin = "://".join(urlsplit(url)[:2])
        self._policy.check(request.origin)
        counters.add("requests", self.scheme)
        # A failure's explanation arrives in the same buffer.
        is_small = isinstance(receiver, memoryview) and len(receiver) < _ROOM_FOR_ERRORS
        target = memoryview(bytearray(_ROOM_FOR_ERRORS)) if is_small else receiver
        started, failure, response = time.monotonic(), None, None
        try:
            response = self._connect().send(request, url, headers, target)
        except NetworkFailure as error:
            failure, response = error.with_traceback(None), error.response
        if _log.isEnabledFor(logging.DEBUG):
            outcome = [str(response.status)] if response else []
            outcome += [f"failed ({failure.reason})"] if failure else []
            _log.debug(
                "%s %s %s, %.0f ms, attempt %d%s",
                request.method,
                self._printable(url),
                self._printable(" ".join(outcome)),
                (time.monotonic() - started) * 1000,
                request.attempts,
                self._request_id(response) if response else "",
            )
        if response is None:
            assert failure
            raise self._explain(request.origin, failure)
        self._answering.add(request.origin)
        if not (expected or callable(receiver)):
            bandwidth.pace("down", response.received, check=request.check_wanted)
        if isinstance(receiver, memoryview) and isinstance(target, memoryview):
            if not response.is_ok:
                response.body = bytes(target[: min(response.received, _ROOM_FOR_ERRORS)])
            elif is_small:
                response.received = min(response.received, len(receiver))
                receiver[: response.received] = target[: response.received]
        if failure and response.is_ok:
            raise _BrokenBody(response, self._explain(request.origin, failure))
        return response

    def _connect(self) -> Connections:
        if self._connections is None:
            self._connections = Connections(
                connect_timeout=self._limits.connect_timeout,
                request_timeout=self._limits.request_timeout,
                verify=self.options["verify_tls"],
                ca_bundle=self.ca_bundle(),
            )
        return self._connections

    def _explain(self, origin: str, failure: NetworkFailure) -> Transient:
        reason, attempts = self._printable(failure.reason), math.inf
        error: OpError
        if failure.is_untrusted:
            raise UntrustedCertificate(
                f"the certificate of {origin} is not trusted ({reason}); set the option "
                f"{self.scheme}.ca_bundle to your authority's certificates"
            )
        if failure.is_connecting:
            error = errors.UnavailableError(
                f"cannot reach the endpoint {origin} ({reason}); {self.if_unreachable}"
            )
            if origin not in self._answering:
                attempts = first_contact_attempts(2 if failure.is_timeout else 3)
        elif failure.is_timeout:
            error = errors.DeadlineExceededError(
                f"{origin} was silent for longer than {self.scheme}.{self.timeout_option} allows"
            )
        else:
            error = errors.UnavailableError(f"the connection to {origin} broke ({reason})")
        return Transient(error, most_attempts=attempts, is_timeout=failure.is_timeout)


class _BrokenBody(Transient):
    """A good answer that ended early. A download keeps what came."""

    def __init__(self, response: Response, failure: Transient) -> None:
        super().__init__(failure.error, is_timeout=failure.is_timeout)
        self.response = response


def retry_after(response: Response) -> float:
    """Return the seconds that the server asks us to wait."""
    headers = response.headers
    if (seconds := headers.get("Retry-After")).isdecimal():
        return float(seconds)
    return max(0, (headers.time("Retry-After") or 0) - (headers.time("Date") or time.time()))


def _quota_renewal(response: Response) -> float:
    """Return the seconds until a 429's spent quotas are renewed: ``RateLimit: "name";r=0;t=9``."""
    policies = response.headers.get("RateLimit").split(",") if response.status == 429 else ()
    quotas = (dict(re.findall(r";\s*([rt])=(\d+)", each)) for each in policies)
    spent = (each for each in quotas if not float(each.get("r", 0)))
    return max((float(each.get("t", 0)) for each in spent), default=0)


def _promised(response: Response, first: int, last: int) -> int:
    """Return how many bytes an answer says it holds. It may end anywhere, but not start so."""
    sent = response.range
    if not (sent and first == sent[0] <= sent[1]):
        what = "the whole object" if response.status == 200 else "no range"
        what = response.headers.get("Content-Range", what)
        raise errors.InternalError(f"asked for bytes {first}-{last}, the server sent {what!r}")
    return sent[1] + 1 - first
