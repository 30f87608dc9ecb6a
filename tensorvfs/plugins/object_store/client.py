"""What the clients of all object stores share."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar
from urllib.parse import quote

from tensorvfs.base import checksums
from tensorvfs.filesystem_api import FileStatistics, Options, errors
from tensorvfs.filesystem_api.errors import OpError
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.plugins.http.client import Client, Limits
from tensorvfs.plugins.http.messages import Request, Response
from tensorvfs.plugins.http.retries import Transient
from tensorvfs.plugins.object_store.store import Key, replaced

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
    version_header: ClassVar[str]

    def __init__(self, scheme: str, options: Options) -> None:
        limits = options["connect_timeout"], options["request_timeout"], options["max_attempts"]
        super().__init__(scheme, options, Limits(*limits))
        self._endpoint_option = f"the option {scheme}.endpoint ({self.endpoint_variable})"
        self.if_unreachable = f"check the network, and {self._endpoint_option}"

    def interpret(self, request: StoreRequest, response: Response) -> None:
        is_document = response.status == 200 and (response.body or request.is_slow)
        if is_document and _is_cut_short(response.body):
            raise Transient(errors.UnavailableError(f"{self.describe(response)}, but cut short"))

    def read_into(
        self, request: StoreRequest, pinned: FileStatistics, offset: int, buffer: memoryview
    ) -> None:
        """Fill a buffer by a request that pins a version, also if the server ignores the pin."""
        self.download(request, offset, buffer, partial(self._check_version, pinned))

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


def md5_header(data: Bytes) -> dict[str, str]:
    return {"Content-MD5": checksums.to_base64(checksums.compute("md5", data))}


def _is_cut_short(body: bytes) -> bool:
    """Tell whether XML ends early. A slow answer is padded at its start, and may end there."""
    if root := _XML_ROOT.match(body):
        return not (root[2] or body.rstrip().endswith(b"</%s>" % root[1]))
    return _XML_OPENING.fullmatch(body) is not None
