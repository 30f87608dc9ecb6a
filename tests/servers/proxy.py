"""An HTTP proxy that records requests, and breaks the ones that a test picks.

A fault is a function of an ``Exchange``, which it answers in some wrong way.
"""

import http.client
import socket
import struct
import threading
from contextlib import closing, contextmanager
from urllib.parse import parse_qsl, urlsplit

from tests.servers.web import Handler, serving

_HOP_HEADERS = {"connection", "transfer-encoding", "content-length"}


class Exchange:
    def __init__(self, handler, body, proxy):
        self._handler, self.proxy = handler, proxy
        self.method, self.target, self.body = handler.command, handler.path, body
        self.headers, self.client = handler.headers, handler.client_address
        self.query = dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))

    @property
    def is_part(self):
        return "partNumber" in self.query

    @property
    def is_read(self):
        """Whether it asks for bytes of a version that is open."""
        return self.method == "GET" and ("If-Match" in self.headers or "generation" in self.query)

    @property
    def publishes(self):
        """Whether it makes an object appear, on either service."""
        if self.method == "PUT":
            is_last_chunk = not self.headers.get("Content-Range", "").endswith("*")
            return not self.is_part and is_last_chunk
        return self.method == "POST" and (
            "uploadId" in self.query
            or self.query.get("uploadType") == "multipart"
            or "/compose" in self.target
        )

    def forward(self):
        """Give the real server's status, headers and body."""
        host = urlsplit(self.proxy.upstream).netloc
        with closing(http.client.HTTPConnection(host, timeout=60)) as connection:
            target = self.target.removeprefix(f"http://{self.headers['Host']}")
            connection.request(self.method, target, self.body or None, dict(self.headers))
            response = connection.getresponse()
            dropped = _HOP_HEADERS - ({"content-length"} if self.method == "HEAD" else set())
            headers = {k.title(): v for k, v in response.getheaders() if k.lower() not in dropped}
            return response.status, headers, response.read()

    def reply(self, status, headers=None, body=b""):
        self._handler.reply(status, headers or {}, body)

    def hang_up(self, *, with_reset=False):
        self._handler.close_connection = True
        if with_reset:
            linger = struct.pack("ii", 1, 0)
            self._handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            self._handler.rfile.close()
            self._handler.connection.close()


def pass_on(exchange):
    exchange.reply(*exchange.forward())


def reset(exchange):
    exchange.hang_up(with_reset=True)


def lose_answer(exchange):
    exchange.forward()
    reset(exchange)


def cut_short(exchange):
    status, headers, body = exchange.forward()
    exchange.reply(status, {"Content-Length": len(body)} | headers, body[: len(body) // 2])
    exchange.hang_up()


def stall(exchange):
    exchange.proxy.is_stopping.wait(60)
    exchange.hang_up()


def answer(status, code="", headers=None, message="On purpose"):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
    return lambda exchange: exchange.reply(status, headers, body)


def without_header(name):
    def fault(exchange):
        del exchange.headers[name]
        pass_on(exchange)

    return fault


class Proxy:
    def __init__(self, upstream):
        self.upstream = upstream
        self.endpoint = None
        self.seen = []
        self.choose = lambda exchange: None
        """Gives the fault for an exchange, or None."""
        self.is_stopping = threading.Event()

    def inject(self, fault, when=lambda exchange: True, times=None):
        """Break the exchanges that fit: all of them, or the first few."""
        left = None if times is None else iter(range(1, times + 1))
        self.choose = lambda each: fault if when(each) and (not left or next(left, 0)) else None

    def heal(self):
        self.choose = lambda exchange: None


@contextmanager
def faulty_proxy(upstream, tls=None):
    proxy = Proxy(upstream)

    class Service(Handler):
        def answer(self, body):
            proxy.seen.append(exchange := Exchange(self, body, proxy))
            (proxy.choose(exchange) or pass_on)(exchange)

    with serving(Service, tls) as proxy.endpoint:
        try:
            yield proxy
        finally:
            proxy.is_stopping.set()
