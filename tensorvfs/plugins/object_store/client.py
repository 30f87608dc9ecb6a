"""What the clients of all object stores share."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, TypeVar
from urllib.parse import quote

from tensorvfs.base import checksums
from tensorvfs.filesystem_api import FileStatistics, Options, errors
from tensorvfs.filesystem_api.errors import OpError
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.plugins.http.client import Client, Limits
from tensorvfs.plugins.http.messages import Request, Response
from tensorvfs.plugins.http.retries import Transient
from tensorvfs.plugins.object_store.store import Key, replaced

_Page = TypeVar("_Page")

_OPENING_READ = 64 << 10
_XML_ROOT = re.compile(rb"\s*+(?:<\?xml[^>]*>\s*+)?<([A-Z]\w*[a-z])[^>]*?(/?)>")
_XML_OPENING = re.compile(rb"\s*+(?:<\?xml[^>]*>\s*+)?(?:<[^>]*)?")


@dataclass
class StoreRequest(Request):
    """A request on a key, or on ``path`` if that is given."""

    key: Key
    query: dict[str, str] = field(default_factory=dict)
    path: str | None = None
    region: str | None = None
    """What the last attempt was signed for."""
    secret: str | None = field(default=None, repr=False)
    """The key or token that it was signed with."""
    was_refused: bool = False
    """Whether an earlier attempt's credentials were."""

    @property
    def encoded_query(self) -> str:
        """The query string with its ``?``, encoded as signatures expect it."""
        pairs = (f"{k}={quote(value, safe='')}" if value else k for k, value in self.query.items())
        return "?" + "&".join(pairs) if self.query else ""


class StoreClient(Client[StoreRequest]):
    endpoint_variable: ClassVar[str]
    version_header: ClassVar[str] = "ETag"

    def __init__(self, scheme: str, options: Options) -> None:
        limits = options["connect_timeout"], options["request_timeout"], options["max_attempts"]
        super().__init__(scheme, options, Limits(*limits))
        self._endpoint_option = f"the option {scheme}.endpoint ({self.endpoint_variable})"
        self.if_unreachable = f"check the network, and {self._endpoint_option}"

    def interpret(self, request: StoreRequest, response: Response) -> None:
        is_document = response.status == 200 and (response.body or request.is_slow)
        if is_document and _is_cut_short(response.body):
            raise Transient(errors.UnavailableError(f"{self.describe(response)}, but cut short"))

    @abstractmethod
    def presign(self, key: Key, seconds: int) -> str:
        """Return a URL that downloads an object. Without credentials it has no signature."""

    def look(self, key: Key) -> Response:
        """Return an object's headers, or the answer that it is missing."""
        return self.call(StoreRequest("HEAD", key), accept=(404,))

    def first_bytes(self, key: Key) -> Response:
        """As ``look``, with the start of the object. An empty one may answer 416."""
        request = StoreRequest("GET", key, headers={"Range": f"bytes=0-{_OPENING_READ - 1}"})
        response = self.call(request, accept=(404, 416), most=_OPENING_READ)
        if response.is_ok and response.total_length and (not response.range or response.range[0]):
            raise self.malformed("the range that was asked for")
        return response

    def statistics(self, response: Response, **details: Any) -> FileStatistics:
        """Describe an object by its headers, which tell whole seconds."""
        length, modified = response.total_length, response.headers.time("Last-Modified")
        if length is None or modified is None or "etag" not in response.headers:
            raise self.malformed("that of an object")
        return FileStatistics(
            length=length,
            mtime_nsec=int(modified) * 10**9,
            is_directory=False,
            version=version_of(response),
            **details,
        )

    def paginate(
        self,
        request: StoreRequest,
        read: Callable[[Response], _Page],
        next_position: Callable[[_Page], dict[str, str] | None],
    ) -> Iterator[_Page]:
        """Yield a listing's pages. Each tells what to add to the query, or None if it is last."""
        position: dict[str, str] | None = {}
        while position is not None:
            yield (page := read(self.call(replace(request, query=request.query | position))))
            before, position = position, next_position(page)
            if position is not None and (position == before or not all(position.values())):
                raise self.malformed("a listing that can be continued")

    def read_into(self, key: Key, pinned: FileStatistics, offset: int, buffer: memoryview) -> None:
        """Fill a buffer from a range of one version, also if the server ignores the pin."""
        check = partial(self._check_version, pinned)
        self.download(self._pinned_request(key, pinned), offset, buffer, check)

    def _pinned_request(self, key: Key, pinned: FileStatistics) -> StoreRequest:
        return StoreRequest("GET", key, headers={"If-Match": quoted(pinned.version)})

    def _check_version(self, pinned: FileStatistics, response: Response) -> None:
        version = response.headers.get(self.version_header).strip('"')
        if not response.is_ok or version not in ("", pinned.version):
            raise replaced()
        if response.total_length != pinned.length:
            raise errors.InternalError(
                f"asked for an object of {pinned.length} bytes, the server sent another length"
            )

    def missing_bucket(self, request: StoreRequest) -> OpError:
        return errors.NoSuchBucket(
            f"the bucket {request.key.bucket!r} does not exist at {request.origin}; check its "
            f"name, and {self._endpoint_option}"
        )

    def malformed(self, what: str) -> OpError:
        """Return the error for an answer that is not the service's."""
        return errors.InternalError(
            f"the server's answer is not {what}; check {self._endpoint_option}"
        )


def version_of(response: Response) -> str:
    return response.headers.get("ETag").strip('"')


def quoted(version: str | None) -> str:
    return f'"{quote(version or "", safe="-+/=:")}"'


def listing_query(prefix: Key, *, recursive: bool) -> dict[str, str]:
    """Return what every service takes to list the keys that start with a prefix."""
    query = {"prefix": prefix.name} if prefix.name else {}
    return query if recursive else query | {"delimiter": "/"}


def md5_header(data: Bytes) -> dict[str, str]:
    return {"Content-MD5": checksums.to_base64(checksums.compute("md5", data))}


def _is_cut_short(body: bytes) -> bool:
    """Tell whether XML ends early. A slow answer is padded at its start, and may end there."""
    if root := _XML_ROOT.match(body):
        return not (root[2] or body.rstrip().endswith(b"</%s>" % root[1]))
    return _XML_OPENING.fullmatch(body) is not None
