"""Writing a large object to GCS: in parallel parts, or through a resumable session."""

from __future__ import annotations

import json
from contextlib import nullcontext
from typing import Self
from urllib.parse import parse_qsl, urlsplit

from tensorvfs.base.checksums import Checksum
from tensorvfs.filesystem_api import FileStatistics, paths
from tensorvfs.filesystem_api.errors import AbortedError, UnavailableError
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.plugins.gcs import attributes
from tensorvfs.plugins.gcs.client import API, GCSClient
from tensorvfs.plugins.gcs.objects import (
    JSON,
    Composition,
    hash_header,
    new_object,
    outcome,
    parameters,
    version_if_ours,
)
from tensorvfs.plugins.http.messages import Response
from tensorvfs.plugins.http.retries import Backoff, Transient
from tensorvfs.plugins.object_store.client import StoreRequest
from tensorvfs.plugins.object_store.multipart import MultipartUpload
from tensorvfs.plugins.object_store.store import Condition, Key, Upload

SESSION = "session"
"""The first word of a resumable session's token."""

_CHUNK_UNIT = 256 << 10


class ParallelUpload(MultipartUpload):
    """The XML API's multipart upload, the one way to send parts at once and invisibly.

    It takes no condition and copies no part. With either, it goes to a staging name, from which
    the server composes the object without moving the bytes again.
    """

    crc = "crc32c"

    def __init__(
        self,
        client: GCSClient,
        key: Key,
        condition: Condition,
        base: FileStatistics | None,
        token: str = "",
    ) -> None:
        staging, _, upload_id = token.partition(" ")
        is_staged = bool(staging if token else condition)
        self._composition = (
            Composition(client, key, condition, base, staging) if is_staged else None
        )
        self._write_id = condition.write_id
        self._gcs = client
        uploaded, kept = key, condition.attributes
        if self._composition:
            uploaded, kept = self._composition.staging, self._composition.staging_attributes
        headers = attributes.xml_headers(kept, condition.write_id)
        super().__init__(client, uploaded, headers, upload_id)
        self.token = f"{paths.split(uploaded.name)[1] if is_staged else ''} {self._id}"

    def _checksum(self, data: Bytes, crc: str | None) -> tuple[dict[str, str], dict[str, str]]:
        return hash_header(crc), {}

    def complete(self) -> str:
        with self._composition or nullcontext():
            request = self._completion(hash_header(self._whole_crc()))
            response = self._client.call(request, accept=(404,))
            version = response.headers.get("x-goog-generation") if response.is_ok else None
            version = version or version_if_ours(self._gcs, self._key, self._write_id)
            if not (version or response.is_ok):
                raise AbortedError("someone else discarded the upload")
            return self._composition.compose() if self._composition else version or ""


class ResumableUpload(Upload):
    """A session that takes bytes in order. Emulators have it, and it takes a condition."""

    is_parallel = False

    def __init__(
        self,
        client: GCSClient,
        key: Key,
        condition: Condition,
        base: FileStatistics | None,
        session: str = "",
    ) -> None:
        super().__init__()
        self._composition = Composition(client, key, condition, base) if base else None
        if self._composition:
            key = self._composition.staging
            condition = Condition(attributes=self._composition.staging_attributes)
        self._client = client
        self._key = key
        self._condition = condition
        self._unsent = bytearray()
        self._stored = self._taken = 0
        self._crc = Checksum("crc32c")
        self._path = f"/upload{API}/b/{key.bucket}/o"
        session = session or self._start_session()
        self._session = dict(parse_qsl(session))
        if "upload_id" not in self._session:
            raise client.malformed("an upload session")
        self.token = f"{SESSION} {session}"

    def _start_session(self) -> str:
        key, condition = self._key, self._condition
        query = {"uploadType": "resumable", **parameters(condition)}
        body = json.dumps(new_object(key, condition)).encode()
        request = StoreRequest(
            "POST", Key(key.bucket, ""), query, self._path, headers=JSON, body=body
        )
        response = self._client.call(request, accept=(412,))
        if not response.is_ok:
            raise condition.failure()
        # Only the query is taken, so that the token goes to no server but the endpoint.
        return urlsplit(response.headers.get("Location")).query

    def if_resumable(self) -> Self | None:
        """Ask how much the server has. The CRC of the whole, at the end, checks those bytes too."""
        headers = {"Content-Range": "bytes */*"}
        request = StoreRequest("PUT", self._key, self._session, self._path, headers=headers)
        response = self._client.call(request, accept=(308, 400, 404, 410, 499))
        self._stored = _kept_bytes(response)
        return self if response.status == 308 else None

    def put_part(self, index: int, data: Bytes) -> None:
        self._unsent += memoryview(data)[max(0, self._stored - self._taken) :]
        self._taken += len(data)
        self._crc.update(data)
        # The last chunk is what publishes, so at least a byte is kept for it.
        while len(self._unsent) > _CHUNK_UNIT:
            self._send((len(self._unsent) - 1) // _CHUNK_UNIT * _CHUNK_UNIT, None)

    def complete(self) -> str:
        with self._composition or nullcontext():
            total = self._stored + len(self._unsent)
            response = self._send(len(self._unsent), total)
            while response.status == 308:
                response = self._send(len(self._unsent), total)
            version = outcome(self._client, self._key, self._condition, response)
            return self._composition.compose() if self._composition else version

    def _send(self, count: int, total: int | None) -> Response:
        """Send a chunk and drop what the server kept of it. It ignores bytes that it has."""
        first = self._stored
        sent = f"{first}-{first + count - 1}" if count else "*"
        headers = {"Content-Range": f"bytes {sent}/{'*' if total is None else total}"}
        if total is not None:
            headers |= hash_header(self._crc.hexdigest())
        body = self._unsent[:count]
        request = StoreRequest(
            "PUT",
            self._key,
            self._session,
            self._path,
            headers=headers,
            body=body,
            cancelled=self.cancelled,
        )

        def attempt(_: Backoff) -> Response:
            response = self._client.attempt(request, accept=(308, 404, 410, 412))
            if response.status == 308:
                self._stored = _kept_bytes(response)
                if not first <= self._stored <= first + count:
                    raise AbortedError("the server lost track of the upload")
                if self._stored == first:
                    raise Transient(UnavailableError("the server takes no more of the upload"))
            elif total is None:
                raise AbortedError(f"the upload cannot go on: {self._client.describe(response)}")
            return response

        response = self._client.retry(request, attempt)
        del self._unsent[: self._stored - first]
        return response

    def abort(self) -> None:
        request = StoreRequest("DELETE", self._key, self._session, path=self._path)
        self._client.call(request, accept=(404, 410, 499))


def _kept_bytes(response: Response) -> int:
    last = response.headers.get("Range").rpartition("-")[2]
    return int(last) + 1 if last.isdecimal() else 0
