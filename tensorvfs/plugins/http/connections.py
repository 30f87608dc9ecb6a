"""Single attempts, over connections that stay open. Nothing is followed, repeated or inflated."""

from __future__ import annotations

import logging
import math
import re
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from functools import partial
from urllib.parse import urlsplit

import tensorvfs
from tensorvfs.base.exits import after_exit_handlers
from tensorvfs.base.forks import PerProcess, delay_forks_while, gate, when_dropped
from tensorvfs.base.threads import Job, off_main_thread
from tensorvfs.filesystem_api import bandwidth
from tensorvfs.filesystem_api.errors import InvalidArgumentError, UnimplementedError
from tensorvfs.plugins.http import libcurl
from tensorvfs.plugins.http.authorities import authorities
from tensorvfs.plugins.http.handles import CallbackHandle, CurlHandle, Settings, pycurl
from tensorvfs.plugins.http.messages import Request, Response

_TICK_SECONDS = 0.05
_IDLE_TICKS = 40
_HANDSHAKE_SECONDS = 2.0
"""A connection that takes longer is waiting for the network, and holds no lock meanwhile."""

Receiver = memoryview | Callable[[Response, bytes], bool] | None
"""Where a body goes: into a buffer until that is full, to a function until that returns False, or
into the response."""

_DEFAULT_HEADERS = {
    "accept-encoding": "identity",
    "user-agent": f"tensorvfs/{tensorvfs.__version__}",
}
_UNWANTED_HEADERS = ("content-type", "expect")  # libcurl would add them to an upload.
_HEADER = re.compile(r"[!#-'*+.^-`|~\w-]+: [^\0\r\n]*", re.ASCII)
_LOWER_CASE_ESCAPE = re.compile("%[0-9A-F]?[a-f]")
_SUPPRESS_CONNECT_HEADERS = 265  # pycurl has no name for it.
_FIXED: Settings = {
    pycurl.NOSIGNAL: 1,
    pycurl.PATH_AS_IS: 1,
    pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,  # Speed comes from many connections.
    _SUPPRESS_CONNECT_HEADERS: 1,
    pycurl.TCP_KEEPALIVE: 1,
    pycurl.MAXCONNECTS: 2,
    pycurl.BUFFERSIZE: 256 << 10,
    pycurl.UPLOAD_BUFFERSIZE: 256 << 10,
}
_UNTRUSTED = (pycurl.E_PEER_FAILED_VERIFICATION, pycurl.E_SSL_CACERT_BADFILE)
_NOT_CONNECTED = (
    pycurl.E_COULDNT_RESOLVE_PROXY,
    pycurl.E_COULDNT_RESOLVE_HOST,
    pycurl.E_COULDNT_CONNECT,
    pycurl.E_OPERATION_TIMEDOUT,
    pycurl.E_SSL_CONNECT_ERROR,
)
_LACKING = (pycurl.E_NOT_BUILT_IN, pycurl.E_UNKNOWN_OPTION, pycurl.E_BAD_FUNCTION_ARGUMENT)
_SLOW_FACTOR = 15
_MOST_IDLE = 128

_log = logging.getLogger("tensorvfs")
_inherited: list[CurlHandle] = []
"""Closing these would end the TLS sessions of the parent process."""
_exiting_thread: int | None = None


@dataclass(eq=False)
class WatchedTransfer:
    """One transfer."""

    handle: CurlHandle
    request: Request
    patience: float
    """Seconds that it may make no progress."""
    is_paused: bool = False
    """It is waiting for us, and not for the server."""
    progress: int = 0
    deadline: float = math.inf
    started: float = 0.0

    @property
    def is_connecting(self) -> bool:
        """Whether it may hold locks of the resolver or of OpenSSL, which a child would need."""
        return not self.handle.progress() and time.monotonic() < self.started + _HANDSHAKE_SECONDS

    def is_overdue(self) -> bool:
        progress, now = self.handle.progress(), time.monotonic()
        if progress != self.progress or self.is_paused:
            self.progress, self.deadline = progress, now + self.patience
        return now > self.deadline or not self.request.is_wanted


class Watchdog(PerProcess):
    """Ends the transfers that stall or are no longer wanted, as their own threads are in libcurl.

    It has one thread for all transfers, which ends when there have been none for a while.
    """

    def _renew(self) -> None:
        self.watches: dict[WatchedTransfer, bool] = {}
        self._on_duty = threading.Lock()

    def add(self, watch: WatchedTransfer) -> None:
        with gate:
            watch.started, self.watches[watch] = time.monotonic(), True
        if self._on_duty.acquire(blocking=False):
            caller = threading.get_ident()
            Context().run(Job, lambda: self._patrol(caller))  # It outlives this caller's work.

    def is_any_connecting(self) -> bool:
        return any(watch.is_connecting for watch in list(self.watches))

    def remove(self, watch: WatchedTransfer) -> bool:
        """Stop watching. False if that was done before, as for an interrupted transfer."""
        return self.watches.pop(watch, False)

    def interrupt(self, watch: WatchedTransfer) -> None:
        if self.remove(watch):
            watch.handle.interrupt()

    def _patrol(self, caller: int) -> None:
        if caller == threading.get_ident():  # No thread can start, as at exit.
            self._on_duty.release()
            return
        while True:
            idle = 0
            while idle < _IDLE_TICKS:
                threading.Event().wait(_TICK_SECONDS)
                idle = 0 if self.watches else idle + 1
                for watch in list(self.watches):
                    if watch.is_overdue():
                        self.interrupt(watch)
            self._on_duty.release()
            if not (self.watches and self._on_duty.acquire(blocking=False)):
                return


_watchdog = Watchdog()
delay_forks_while(_watchdog.is_any_connecting)


@dataclass
class NetworkFailure(Exception):
    """An exchange that broke before it was whole."""

    reason: str
    response: Response | None = None
    """What came before that."""
    is_connecting: bool = False
    is_timeout: bool = False
    is_untrusted: bool = False


@dataclass
class _Route:
    """How an origin is reached."""

    proxy: str
    authority: int = 0
    """Which of the authorities vouched for it last."""


class Connections(PerProcess):
    """Each request takes a handle of its own, and runs on its caller's thread."""

    def __init__(
        self, *, connect_timeout: float, request_timeout: float, verify: bool, ca_bundle: str | None
    ) -> None:
        self._request_timeout = request_timeout
        self._settings = {
            **_FIXED,
            pycurl.CONNECTTIMEOUT_MS: math.ceil(connect_timeout * 1000),
            pycurl.SSL_VERIFYPEER: int(verify),
            pycurl.SSL_VERIFYHOST: 2 * verify,
        }
        self._trust = authorities(ca_bundle if verify else None)
        self._routes: dict[str, _Route] = {}
        self._idle: list[CurlHandle] = []
        super().__init__()
        if not libcurl.functions():
            _log.debug("libcurl is reached through callbacks, which are slower: %s", pycurl.version)

    def _renew(self) -> None:
        _inherited.extend(self._idle)
        self._idle = []
        when_dropped(self, partial(_close_all, self._idle))

    def close(self) -> None:
        """Close the connections that are not in use. The next request makes a new one."""
        _close_all(self._idle)

    def send(
        self, request: Request, url: str, headers: Mapping[str, str], receiver: Receiver = None
    ) -> Response:
        """Return the answer, whatever its status, or raise ``NetworkFailure``."""
        route = self._routes.get(request.origin) or self._route(request.origin)
        # libcurl looks up names and connects without raising Python's own events.
        sys.audit("tensorvfs.request", request.origin, route.proxy)
        patience = self._request_timeout * (_SLOW_FACTOR if request.is_slow else 1)
        settings = {
            **self._settings,
            pycurl.URL: url.encode(),
            pycurl.PROXY: route.proxy.encode(),
            pycurl.CUSTOMREQUEST: request.method.encode(),
            pycurl.HTTPHEADER: _header_lines(headers),
            # Coarser than the watchdog, but this needs no thread, and none starts at exit.
            pycurl.LOW_SPEED_LIMIT: 1,
            pycurl.LOW_SPEED_TIME: min(math.ceil(patience) + 1, 2**15 - 1),
        }
        if limit := bandwidth.limit:  # The client gives transfers turns, and this evens each out.
            settings[pycurl.MAX_SEND_SPEED_LARGE] = settings[pycurl.MAX_RECV_SPEED_LARGE] = limit
        if receiver is None:  # Or a long listing would in time fill every handle's large buffer.
            settings[pycurl.BUFFERSIZE] = 32 << 10
        if request.method == "HEAD":
            settings[pycurl.NOBODY] = 1
        if _LOWER_CASE_ESCAPE.search(url):  # libcurl would respell it, and so break a signature.
            is_relayed = route.proxy and url.startswith("http:")
            target = url if is_relayed else url.removeprefix(request.origin)
            settings[pycurl.REQUEST_TARGET] = target.encode()
        refusals, first = [], route.authority  # Another thread may change it meanwhile.
        for step in range(len(self._trust)):
            authority = (first + step) % len(self._trust)
            try:
                response = self._transfer(
                    request, {**settings, **self._trust[authority]}, patience, receiver
                )
            except NetworkFailure as failure:
                if not failure.is_untrusted:
                    raise
                refusals.append(failure)  # Nothing was sent yet.
            else:
                route.authority = authority
                return response
        raise refusals[0]

    def _route(self, origin: str) -> _Route:
        scheme, host = urlsplit(origin)[:2]
        proxy = urllib.request.getproxies().get(scheme, "")
        is_direct = not proxy or urllib.request.proxy_bypass(host)
        return self._routes.setdefault(origin, _Route("" if is_direct else proxy))

    def _transfer(
        self, request: Request, settings: Settings, patience: float, receiver: Receiver
    ) -> Response:
        _check_wanted(request)
        handle = self._take()
        watch = WatchedTransfer(handle, request, patience)
        sink = _Feeder(watch, receiver) if callable(receiver) else receiver
        body = request.body if request.method in ("POST", "PUT") else None

        def perform() -> Response:
            is_sound = False
            try:
                code, reason = handle.perform(settings, body, sink)
                response = Response.parse(handle.head)
                if response:
                    response.body, response.received = handle.body, handle.received
                handle.body, is_sound = b"", code in (0, pycurl.E_WRITE_ERROR)
            finally:
                was_interrupted = not _watchdog.remove(watch)
                if is_sound and not was_interrupted and len(self._idle) < _MOST_IDLE:
                    self._idle.append(handle)
                else:
                    handle.close()
            if isinstance(sink, _Feeder) and sink.failure:
                raise sink.failure
            if was_interrupted:
                raise NetworkFailure("timed out", response, is_timeout=True)
            if response and _is_whole(response, code, reason):
                return response
            raise _failure(code, reason, response)

        _watchdog.add(watch)
        try:
            # Python handles Ctrl-C on the main thread, and only while that is not in libcurl.
            return off_main_thread(perform)
        except NetworkFailure:
            _check_wanted(request)
            raise
        finally:
            _watchdog.interrupt(watch)

    def _take(self) -> CurlHandle:
        with suppress(IndexError):
            return self._idle.pop()
        c = libcurl.functions()
        return libcurl.NativeHandle(c) if c else CallbackHandle()


def _is_whole(response: Response, code: int, reason: str) -> bool:
    if code == pycurl.E_RECV_ERROR and re.search("unexpected (tls )?eof", reason.lower()):
        # Many servers end a body of no stated length by closing, without telling TLS.
        return response.headers.keys().isdisjoint(("content-length", "transfer-encoding"))
    return code in (0, pycurl.E_WRITE_ERROR)  # Or the receiver wants no more.


def _failure(code: int, reason: str, response: Response | None) -> Exception:
    if code == pycurl.E_URL_MALFORMAT:
        return InvalidArgumentError(f"the URL is not valid ({reason})")
    if code in _LACKING:
        return UnimplementedError(f"libcurl refuses the request ({reason}; {pycurl.version})")
    if response or not code:
        reason = "the answer was cut short"
    return NetworkFailure(
        reason or f"error {code} of libcurl",
        response,
        is_connecting=code in _NOT_CONNECTED and not response and "too slow" not in reason,
        is_timeout=code == pycurl.E_OPERATION_TIMEDOUT,
        is_untrusted=code in _UNTRUSTED,
    )


class _Feeder:
    """Hands the body of a successful answer to a function, and keeps what that raises."""

    def __init__(self, watch: WatchedTransfer, receiver: Callable[[Response, bytes], bool]) -> None:
        self._watch, self._receiver = watch, receiver
        self._response: Response | None = None
        self.failure: BaseException | None = None

    def __call__(self, chunk: bytes) -> bool:
        self._response = self._response or Response.parse(self._watch.handle.head)
        if not (self._response and self._response.is_ok):
            return False
        self._watch.is_paused = True
        try:
            bandwidth.pace("down", len(chunk), check=self._watch.request.check_wanted)
            return self._receiver(self._response, chunk)
        except BaseException as error:  # It cannot pass through libcurl.
            self.failure = error
            return False
        finally:
            self._watch.is_paused = False


def _header_lines(headers: Mapping[str, str]) -> list[bytes]:
    named = {name.lower() for name in headers}
    lines = [f"{name}:" for name in _UNWANTED_HEADERS if name not in named]
    lines += [f"{name.title()}: {v}" for name, v in _DEFAULT_HEADERS.items() if name not in named]
    for name, value in headers.items():
        if not _HEADER.fullmatch(line := f"{name}: {value}"):
            raise InvalidArgumentError(
                f"the header {name!r} holds a line break, or has no valid name"
            )
        lines.append(line if value else f"{name};")
    return [line.encode(errors="surrogateescape") for line in lines]


def _close_all(handles: list[CurlHandle]) -> None:
    with suppress(IndexError):
        while True:
            handles.pop().close()


def _check_wanted(request: Request) -> None:
    request.check_wanted()
    if request.method == "GET" and _exiting_thread not in (None, threading.get_ident()):
        raise SystemExit  # Ends a daemon thread without a traceback.


def _stop_reading() -> None:
    """At exit, OpenSSL frees what a transfer on a daemon thread would go on using."""
    global _exiting_thread
    _exiting_thread = threading.get_ident()
    for watch in list(_watchdog.watches):
        if watch.request.method == "GET":
            _watchdog.interrupt(watch)


after_exit_handlers(_stop_reading)
