"""Reading a file from a web server, with ranges or without."""

from __future__ import annotations

import tempfile
import threading
from functools import partial
from urllib.parse import urlsplit

from tensorvfs.base.forks import PerProcess, when_dropped
from tensorvfs.base.threads import Job, cancellations, check_interruptions
from tensorvfs.filesystem_api import FileStatistics, RandomAccessFile
from tensorvfs.filesystem_api.declarations import DIRECTORY
from tensorvfs.filesystem_api.errors import AbortedError, InternalError, UnavailableError
from tensorvfs.plugins.http.messages import Response
from tensorvfs.plugins.http.retries import Backoff, Transient
from tensorvfs.plugins.web.client import FILE_STATUSES, WebClient, WebRequest, decode


def probe(client: WebClient, request: WebRequest) -> tuple[FileStatistics, bool]:
    """Describe what is at a URL, and tell if it has ranges. A signed URL would refuse a HEAD."""
    request.headers["Range"] = "bytes=0-0"
    response = client.call(request, accept=(403, 404, 410, 416), most=1)
    asked, answered = (decode(urlsplit(url).path) for url in (request.url, request.hop.url))
    if answered == f"{asked}/":  # That is how servers mark a directory.
        return DIRECTORY, False
    if response.status == 416 and response.total_length == 0:
        return _describe(response, 0), True
    if not response.is_ok and response.status != 416:
        raise client.error(request, response)
    if response.is_ok and response.total_length is not None:
        return _describe(response, response.total_length), response.status != 200
    del request.headers["Range"]  # The length is known only at the end.
    response = client.retry(request, lambda _: client.attempt(request, receiver=lambda *_: True))
    return _describe(response, response.received), False


def _describe(response: Response, length: int) -> FileStatistics:
    """Return the statistics of the file that a response comes from."""
    modified = response.headers.get("Last-Modified")
    return FileStatistics(
        length=length,
        mtime_nsec=int(response.headers.time("Last-Modified") or 0) * 10**9,
        is_directory=False,
        version=response.headers.get("ETag") or (f"{modified} {length}" if modified else None),
    )


def _require_unchanged(opened: FileStatistics, response: Response) -> None:
    is_same = response.is_ok and _describe(response, opened.length).version == opened.version
    if not is_same or response.total_length not in (None, opened.length):
        raise AbortedError("the file has changed since it was opened")


def _require_stored_bytes(response: Response) -> None:
    """Tell a range of a compressed file, which has the range's length, from a compressed range."""
    encoding, sent = response.headers.get("Content-Encoding").lower(), response.range
    is_encoded = response.status == 206 and encoding not in ("", "identity")
    if is_encoded and sent and response.headers.get("Content-Length") != str(sent[1] + 1 - sent[0]):
        raise InternalError(f"the server compresses ranges unasked (Content-Encoding {encoding!r})")


class _RangeIgnored(Exception):
    """Some servers and proxies honour ranges only now and then."""


class WebReader(RandomAccessFile, PerProcess):
    """Asks for each range, or spools the file if it must. A change gives ``AbortedError``."""

    def __init__(
        self, client: WebClient, opening: WebRequest, statistics: FileStatistics, has_ranges: bool
    ) -> None:
        self._client = client
        self._url, self._hop = opening.url, opening.hop
        self._statistics = statistics
        self._has_ranges = has_ranges
        super().__init__()

    def _renew(self) -> None:
        self._lock = threading.Lock()
        self._spool: _Spool | None = None

    def read_into(self, offset: int, buffer: memoryview) -> int:
        count = max(0, min(len(buffer), self._statistics.length - offset))
        if count and self._has_ranges:
            request = WebRequest.of(self._url, self._hop)
            try:
                self._client.download(
                    request, offset, buffer[:count], partial(self._check, request)
                )
                self._hop = request.hop
                return count
            except _RangeIgnored:
                self._has_ranges = False
        if count:
            with self._lock:
                if not self._spool or self._spool.failure:
                    request = WebRequest.of(self._url, self._hop)
                    self._spool = _Spool(self._client, request, self._statistics)
                    when_dropped(self, self._spool.close).atexit = False
                spool = self._spool
            spool.read_into(offset, buffer[:count])
        return count

    def stat(self) -> FileStatistics:
        return self._statistics

    def close(self) -> None:
        if self._spool:
            self._spool.close()

    def _check(self, request: WebRequest, response: Response) -> None:
        if response.status == 404:
            raise self._client.error(request, response)
        _require_unchanged(self._statistics, response)
        _require_stored_bytes(response)
        is_from_start = request.headers["Range"].startswith("bytes=0-")
        if response.status == 200 and not (is_from_start and response.range):
            raise _RangeIgnored


class _Spool:
    """One download to a temporary file, which goes on only as far as reads need it."""

    def __init__(self, client: WebClient, request: WebRequest, opened: FileStatistics) -> None:
        self._client, self._request, self._opened = client, request, opened
        self._closed = request.cancelled = threading.Event()
        request.part_of = ()  # It serves every reader of the file.
        self._changed = threading.Condition()
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._stored = self._position = 0
        self._has_ended = False
        self.failure: BaseException | None = None
        self._wanted = opened.length  # If no thread can start, the download must not wait for us.
        Job(self._download)
        self._wanted = 0

    def read_into(self, offset: int, buffer: memoryview) -> None:
        end = offset + len(buffer)
        with self._changed:
            self._wanted = max(self._wanted, end)
            self._changed.notify_all()
            while not self._changed.wait_for(lambda: self._has(end) or self.failure, 0.1):
                check_interruptions(cancellations())
            if self.failure and not self._has(end):
                raise self.failure
            self._file.seek(offset)
            while buffer:
                buffer = buffer[self._file.readinto(buffer) :]

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._file.close()
            self._changed.notify_all()

    def _has(self, end: int) -> bool:
        """The last byte waits for the answer's end, since the length may be that of a cut one."""
        return self._stored >= end and (end < self._opened.length or self._has_ended)

    def _download(self) -> None:
        try:
            self._client.retry(self._request, self._attempt)
        except BaseException as error:
            with self._changed:
                self.failure = error
                self._changed.notify_all()

    def _attempt(self, _: Backoff) -> None:
        self._position = 0
        self._client.attempt(self._request, receiver=self._store)
        if self._stored < self._opened.length:
            raise Transient(UnavailableError("the server's answer was cut short"))
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def _store(self, response: Response, chunk: bytes) -> bool:
        if response.status not in FILE_STATUSES:
            return False
        if not self._position:
            _require_unchanged(self._opened, response)
            if response.range and response.range[0]:
                raise InternalError("asked for the whole file, the server sent a later part")
        new = memoryview(chunk)[max(0, self._stored - self._position) :]
        self._position += len(chunk)
        if self._position > self._opened.length:
            raise AbortedError("the file has grown since it was opened, or was cut short then")
        with self._changed:
            if new:
                self._changed.wait_for(lambda: self._stored < self._wanted or self._closed.is_set())
            if self._closed.is_set():
                return False
            self._file.seek(self._stored)
            while new:
                written = self._file.write(new)
                new, self._stored = new[written:], self._stored + written
            if self._stored >= self._wanted:
                self._changed.notify_all()
        return True
