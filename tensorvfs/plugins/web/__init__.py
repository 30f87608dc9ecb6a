"""``http://`` and ``https://``: files on web servers, read-only."""

from __future__ import annotations

import html
import re
from collections.abc import Mapping
from typing import Any, ClassVar
from urllib.parse import urljoin, urlsplit

from tensorvfs.filesystem_api import (
    FileStatistics,
    Filesystem,
    Option,
    RandomAccessFile,
    ReadHints,
    paths,
)
from tensorvfs.filesystem_api.declarations import DIRECTORY
from tensorvfs.filesystem_api.errors import (
    IsADirectory,
    NotADirectory,
    NotFoundError,
    PermissionDeniedError,
    UnimplementedError,
)
from tensorvfs.plugins.http.messages import Response
from tensorvfs.plugins.web.client import WEB_OPTIONS, WebClient, WebRequest, decode, to_path, to_url
from tensorvfs.plugins.web.files import WebReader, probe

_LISTING_TITLE = re.compile(r"<title>\s*(Index of|Directory listing)", re.IGNORECASE)
_LINK = re.compile(r"""<a\s[^<>]*?href=(?:"([^"]*)"|'([^']*)')""", re.IGNORECASE)
_LARGEST_LISTING = 64 << 20


class HTTPFilesystem(Filesystem):
    """A URI is a URL, with its escapes and query. Names derived from it keep the query."""

    scheme: ClassVar[str] = "http"

    limits_bandwidth = True
    read_hints = ReadHints(piece_size=16 << 20, max_gap=1 << 20, parallelism=8)
    declared_options = (
        Option("headers", dict, None, "Sent with each request to the URL's origin.", secret=True),
        *WEB_OPTIONS,
    )

    def init(self) -> None:
        # A token read from a file often ends in a newline.
        headers = {name: str(v).strip() for name, v in (self.options["headers"] or {}).items()}
        self._client = WebClient(self.scheme, self.options, headers.copy)

    def cleanup(self) -> None:
        self._client.close()

    def set_filesystem_configuration(self, values: Mapping[str, Any]) -> None:
        super().set_filesystem_configuration(values)
        self.init()

    def translate_name(self, uri: str) -> str:
        return to_path(uri)

    def format_uri(self, scheme: str, path: str) -> str:
        return to_url(scheme, path)

    def is_root(self, path: str) -> bool:
        return "/" not in path

    def stat(self, path: str) -> FileStatistics:
        return self._probe(WebRequest.of(to_url(self.scheme, path)), path)[0]

    def new_random_access_file(self, path: str) -> RandomAccessFile:
        request = WebRequest.of(to_url(self.scheme, path))
        statistics, has_ranges = self._probe(request, path)
        if statistics.is_directory:
            raise IsADirectory("it is a directory")
        return WebReader(self._client, request, statistics, has_ranges)

    def get_children(self, path: str) -> list[str]:
        if (names := self._listing(path)) is not None:
            return names
        try:
            if not self.is_directory(path):
                raise NotADirectory("it is a file")
        except NotFoundError:
            # Without listings, a directory that is full of files answers 404 too.
            if self._listing(paths.split(path)[0]) is not None:
                raise
        raise UnimplementedError("the server does not list this directory")

    def _probe(self, request: WebRequest, path: str) -> tuple[FileStatistics, bool]:
        if not path:
            raise NotFoundError("there is nothing above a host")
        if self.is_root(path):
            return DIRECTORY, False
        return probe(self._client, request)

    def _listing(self, path: str) -> list[str] | None:
        """Return the names that a directory's page links to, if it has such a page."""
        if not path:
            return None
        try:
            page, url = self._page(path)
        except (NotFoundError, PermissionDeniedError):
            return None
        directory, names = urlsplit(url), set()
        for link in _LINK.finditer(page):
            target = urlsplit(urljoin(url, html.unescape(link[1] or link[2] or "")))
            parent, _, name = decode(target.path).removesuffix("/").rpartition("/")
            if (target.netloc, f"{parent}/") == (directory.netloc, decode(directory.path)):
                names.add(name)
        names -= {"", ".", ".."}
        return sorted(names) if names or _LISTING_TITLE.search(page) else None

    def _page(self, path: str) -> tuple[str, str]:
        request = WebRequest.of(to_url(self.scheme, path, "/"))
        page = bytearray()

        def keep(response: Response, chunk: bytes) -> bool:
            if not response.headers.get("Content-Type").lower().startswith("text/html"):
                return False
            page.extend(chunk)
            if len(page) > _LARGEST_LISTING:
                raise UnimplementedError("the directory's page is larger than 64 MiB, the limit")
            return True

        def attempt(_: object) -> None:
            page.clear()
            self._client.attempt(request, receiver=keep)

        self._client.retry(request, attempt)
        return page.decode(errors="replace"), request.hop.url


class HTTPSFilesystem(HTTPFilesystem):
    """As ``http://``, with the server's certificate checked."""

    scheme = "https"
