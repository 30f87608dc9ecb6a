"""The filesystem table for web servers."""

from __future__ import annotations

import html
import re
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urljoin, urlsplit

from tensorvfs.filesystem_api import (
    FileStatistics,
    Filesystem,
    Option,
    RandomAccessFile,
    ReadHints,
    paths,
)
from tensorvfs.filesystem_api.errors import (
    InvalidArgumentError,
    IsADirectory,
    NotADirectory,
    NotFoundError,
    PermissionDeniedError,
    UnavailableError,
    UnimplementedError,
)
from tensorvfs.plugins.web.client import Client
from tensorvfs.plugins.web.files import RangedReader, SpooledReader, describe, total_length

_DIRECTORY = FileStatistics(length=0, mtime_nsec=0, is_directory=True)
_URL = re.compile(r"([^/?#]*)([^?#]*)(\?[^#]*)?")
_ESCAPED_SLASH = "\uf02f"  # Stands for %2F, which is part of a name. Cygwin and Samba do likewise.
_LISTING_TITLE = re.compile(r"<title>\s*(Index of|Directory listing)", re.IGNORECASE)
_LINK = re.compile(r"""<a\s[^<>]*?href=(?:"([^"]*)"|'([^']*)')""", re.IGNORECASE)
_LARGEST_LISTING = 64 << 20


class HTTPFilesystem(Filesystem):
    """A URI is a URL, with its escapes and query. Names derived from it keep the query."""

    scheme: ClassVar[str] = "http"

    read_hints = ReadHints(piece_size=16 << 20, max_gap=1 << 20, parallelism=8)
    declared_options = (
        Option(
            "headers", dict, None, "Sent with each request, but not on a redirect.", secret=True
        ),
        Option("timeout", float, 60.0, "Seconds to wait for the server.", minimum=0.001),
        Option("retries", int, 4, "How often a request that failed is repeated.", minimum=0),
    )

    def init(self) -> None:
        self._client = Client(self.scheme, self.options)

    def set_filesystem_configuration(self, values: Mapping[str, Any]) -> None:
        super().set_filesystem_configuration(values)
        self.init()

    def translate_name(self, uri: str) -> str:
        match = _URL.match(paths.split_uri(uri)[1])
        if not match or not match[1]:
            raise InvalidArgumentError("the URL names no host")
        return paths.fold(match[1] + (match[3] or ""), _decode(match[2]))

    def format_uri(self, scheme: str, path: str) -> str:
        return _url(scheme, path)

    def is_root(self, path: str) -> bool:
        return "/" not in path

    def stat(self, path: str) -> FileStatistics:
        return self._client.retrying(partial(self._probe, path))[0]

    def new_random_access_file(self, path: str) -> RandomAccessFile:
        statistics, has_ranges = self._client.retrying(partial(self._probe, path))
        if statistics.is_directory:
            raise IsADirectory("it is a directory")
        reader = RangedReader if has_ranges else SpooledReader
        return reader(self._client, _url(self.scheme, path), statistics)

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

    def _probe(self, path: str) -> tuple[FileStatistics, bool]:
        """Describe a path, and tell if it has ranges. A signed URL would refuse a HEAD."""
        if not path:
            raise NotFoundError("there is nothing above a host")
        if self.is_root(path):
            return _DIRECTORY, False
        url = _url(self.scheme, path)
        try:
            response = self._client.get(url, 0, 0)
        except (NotFoundError, PermissionDeniedError) as error:
            if isinstance(error.__cause__, HTTPError) and _gained_slash(url, error.__cause__.url):
                return _DIRECTORY, False
            raise
        with response:
            if _gained_slash(url, response.url):
                return _DIRECTORY, False
            if (length := total_length(response)) is not None:
                return describe(response, length), response.status != 200
        with self._client.get(url) as response:  # The length is known only at the end.
            length = sum(map(len, iter(partial(response.read, 1 << 20), b"")))
            return describe(response, length), False

    def _listing(self, path: str) -> list[str] | None:
        """Give the names that a directory's page links to, if it has such a page."""
        if not path:
            return None
        try:
            page, url = self._client.retrying(partial(self._page, path))
        except (NotFoundError, PermissionDeniedError):
            return None
        directory, names = urlsplit(url), set()
        for link in _LINK.finditer(page):
            target = urlsplit(urljoin(url, html.unescape(link[1] or link[2] or "")))
            parent, _, name = _decode(target.path).removesuffix("/").rpartition("/")
            if (target.netloc, f"{parent}/") == (directory.netloc, _decode(directory.path)):
                names.add(name)
        names -= {"", ".", ".."}
        return sorted(names) if names or _LISTING_TITLE.search(page) else None

    def _page(self, path: str) -> tuple[str, str]:
        with self._client.get(_url(self.scheme, path, "/")) as response:
            if response.headers.get_content_type() != "text/html":
                return "", response.url
            page = response.read(_LARGEST_LISTING + 1)
            if len(page) > _LARGEST_LISTING:
                raise UnimplementedError("the directory's page is larger than 64 MiB, the limit")
            if response.length:
                raise UnavailableError("the server's answer was cut short")
            return page.decode(errors="replace"), response.url


class HTTPSFilesystem(HTTPFilesystem):
    """As ``http://``, with the server's certificate checked."""

    scheme = "https"


def _decode(url_path: str) -> str:
    return unquote(re.sub("%2[fF]", _ESCAPED_SLASH, url_path), errors="surrogateescape")


def _url(scheme: str, path: str, suffix: str = "") -> str:
    start, name = paths.unfold(path)
    host, mark, query = start.partition("?")
    encoded = quote(name, safe="/:@,=!$&'()*;", errors="surrogateescape")
    encoded = encoded.replace(quote(_ESCAPED_SLASH), "%2F")
    return f"{scheme}://{host}/{encoded}{suffix if name else ''}{mark}{query}"


def _gained_slash(asked: str, answered: str) -> bool:
    """Tell whether the server redirected in the way that marks a directory."""
    return _decode(urlsplit(answered).path) == _decode(urlsplit(asked).path) + "/"
