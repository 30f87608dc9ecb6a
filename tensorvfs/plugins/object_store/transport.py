"""Kept-alive HTTP connections, used on the caller's thread.

With no event loop between the socket and the caller, a body goes straight into the caller's
buffer, with the GIL released.
"""

from __future__ import annotations

import base64
import http.client
import selectors
import ssl
import threading
import time
import urllib.request
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeAlias
from urllib.parse import SplitResult, unquote, urlsplit

from tensorvfs.filesystem_api import Options
from tensorvfs.filesystem_api.errors import CancelledError, InvalidArgumentError, OpError
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.plugins.object_store.forking import PerProcess

_LONGEST_IDLE_SECONDS = 20
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Origin(NamedTuple):
    """A server. ``host`` includes the port, if that is not the usual one."""

    scheme: str
    host: str

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}"


def parse_endpoint(url: str) -> tuple[Origin, str]:
    """Split an endpoint into its server and the path that every request starts with."""
    try:
        parts = urlsplit(url.strip() if "://" in url else f"https://{url.strip()}")
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        parts.netloc.encode("idna")
    except ValueError:
        is_valid = False
    # The value is left out of the message, since it may hold a password.
    if not is_valid or "@" in url or " " in url.strip() or parts.query or parts.fragment:
        raise InvalidArgumentError(
            "option 'endpoint' must be a URL such as https://host:9000, with no user or query"
        )
    usual_port = ":443" if parts.scheme == "https" else ":80"
    return Origin(parts.scheme, parts.netloc.removesuffix(usual_port)), parts.path.rstrip("/")


_Idle: TypeAlias = dict[Origin, deque[tuple[http.client.HTTPConnection, float]]]


class NetworkFailure(Exception):
    """An exchange that broke before it was whole."""

    def __init__(self, origin: Origin, cause: Exception, *, is_connecting: bool) -> None:
        super().__init__(getattr(cause, "strerror", None) or str(cause) or type(cause).__name__)
        self.origin = origin
        self.cause = cause
        self.is_connecting = is_connecting


class Transport(PerProcess):
    """Sends single requests. It follows no redirect, repeats nothing and inflates nothing."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._idle: _Idle = defaultdict(deque)
        weakref.finalize(self, _close_all, self._idle)
        self._proxies: dict[Origin, SplitResult | None] = {}
        super().__init__()

    def _renew(self) -> None:
        self.close()  # This closes only the child's descriptors, and sends nothing.

    def close(self) -> None:
        _close_all(self._idle)

    @contextmanager
    def exchange(
        self,
        origin: Origin,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: Bytes,
        *,
        timeout: float,
        cancelled: threading.Event | None,
    ) -> Iterator[http.client.HTTPResponse]:
        """Send a request and give the response. A broken connection is ``NetworkFailure``."""
        connection = response = None
        try:
            connection = self._reuse(origin) or self._connect(origin)
            if origin.scheme == "http" and (proxy := self._proxy(origin)):
                target, headers = f"{origin}{target}", {**headers, **_proxy_headers(proxy)}
            connection.sock.settimeout(timeout)
            _send(connection, method, target, headers, body, cancelled)
            response = connection.getresponse()
            yield response
            idle = self._idle[origin]
            is_reusable = response.isclosed() and not (response.will_close or response.length)
            if is_reusable and len(idle) < 2 * self._options["parallelism"]:
                idle.append((connection, time.monotonic()))
                connection = None
        except OpError:
            raise
        except (OSError, http.client.HTTPException) as error:
            raise NetworkFailure(origin, error, is_connecting=connection is None) from error
        finally:
            if connection:
                connection.close()
            if response:
                response.close()

    def _reuse(self, origin: Origin) -> http.client.HTTPConnection | None:
        with suppress(IndexError):
            while True:
                connection, since = self._idle[origin].pop()
                if time.monotonic() - since < _LONGEST_IDLE_SECONDS and not _was_closed(connection):
                    return connection
                connection.close()
        return None

    def _connect(self, origin: Origin) -> http.client.HTTPConnection:
        proxy = self._proxy(origin)
        host = proxy.netloc.rpartition("@")[2] if proxy else origin.host
        timeout = self._options["connect_timeout"]
        if origin.scheme == "http":
            connection = http.client.HTTPConnection(host, timeout=timeout)
        else:
            connection = http.client.HTTPSConnection(host, timeout=timeout, context=self._tls)
            if proxy:
                connection.set_tunnel(origin.host, headers=_proxy_headers(proxy))
        try:
            connection.connect()
        except BaseException:
            connection.close()
            raise
        return connection

    def _proxy(self, origin: Origin) -> SplitResult | None:
        if origin not in self._proxies:
            url = urllib.request.getproxies().get(origin.scheme)
            if url and not urllib.request.proxy_bypass(origin.host):
                self._proxies[origin] = urlsplit(url if "://" in url else f"http://{url}")
            else:
                self._proxies[origin] = None
        return self._proxies[origin]

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        if bundle := self._options["ca_bundle"]:
            path = Path(bundle).expanduser()
            try:
                is_folder = path.is_dir()
                context = ssl.create_default_context(
                    cafile=None if is_folder else path, capath=path if is_folder else None
                )
            except OSError as error:
                raise InvalidArgumentError(
                    f"option 'ca_bundle': cannot load certificates from {path}: {error.strerror}"
                ) from None
        else:
            context = ssl.create_default_context()
            if not context.get_ca_certs():  # Python on macOS has none of its own.
                import certifi

                context.load_verify_locations(certifi.where())
        if not self._options["verify_tls"]:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        return context


def _close_all(connections: _Idle) -> None:
    for idle in list(connections.values()):
        with suppress(IndexError):
            while True:
                idle.pop()[0].close()


def _send(
    connection: http.client.HTTPConnection,
    method: str,
    target: str,
    headers: Mapping[str, str],
    body: Bytes,
    cancelled: threading.Event | None,
) -> None:
    if method in ("PUT", "POST", "DELETE"):
        headers = {**headers, "Content-Length": str(len(body))}
    # A server may refuse and hang up before it has the whole body. Its answer then says why.
    with suppress(BrokenPipeError, ConnectionResetError, ssl.SSLEOFError):
        connection.request(method, target, headers=headers)
        rest = memoryview(body)
        while rest:  # Not sendall, whose timeout would cover the whole body, however slow the link.
            if cancelled and cancelled.is_set():
                raise CancelledError("the upload was aborted")
            rest = rest[connection.sock.send(rest) :]


def _was_closed(connection: http.client.HTTPConnection) -> bool:
    with _Selector() as selector:
        selector.register(connection.sock, selectors.EVENT_READ)
        return bool(selector.select(0))


def _proxy_headers(proxy: SplitResult) -> dict[str, str]:
    if not proxy.username:
        return {}
    account = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
    return {"Proxy-Authorization": f"Basic {base64.b64encode(account.encode()).decode()}"}
