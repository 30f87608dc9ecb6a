"""Append blobs, which logs often are, and which adlfs makes of a file that it appends to."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from tensorvfs.base.forks import Origin
from tensorvfs.filesystem_api import WritableFile
from tensorvfs.filesystem_api.errors import FailedPreconditionError
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.plugins.azure import attributes, uploads
from tensorvfs.plugins.azure.client import AzureClient, version_of
from tensorvfs.plugins.http.messages import Response
from tensorvfs.plugins.object_store.client import StoreRequest, md5_header
from tensorvfs.plugins.object_store.store import Condition, Key

_BLOCK_SIZE = 4 << 20


class AppendBlobWriter(WritableFile):
    """Extends a blob in place, so that each full block shows even before ``sync``."""

    def __init__(
        self,
        client: AzureClient,
        key: Key,
        blob: Response,
        changing: Callable[[Key], AbstractContextManager[None]],
    ) -> None:
        self._client, self._key, self._changing = client, key, changing
        self._version, self._stored_length = version_of(blob), blob.total_length or 0
        self._scope = attributes.scope_header(attributes.read(blob, {}))
        self._pending = bytearray()
        self._origin = Origin()
        self._is_finished = False

    def tell(self) -> int:
        return self._stored_length + len(self._pending)

    def append(self, data: Bytes) -> None:
        self._require_open()
        self._pending += memoryview(data)
        self._send(at_least=_BLOCK_SIZE)

    def sync(self) -> None:
        self._require_open()
        self._send(at_least=1)

    def close(self) -> None:
        if not self._is_finished:
            self.sync()
            self._is_finished = True

    def abort(self) -> None:
        self._is_finished = True
        self._pending.clear()

    def _require_open(self) -> None:
        if self._is_finished or not self._origin.is_here():
            raise FailedPreconditionError("the file is closed, or was opened by another process")

    def _send(self, at_least: int) -> None:
        try:
            while len(self._pending) >= at_least:
                block = bytes(self._pending[:_BLOCK_SIZE])
                with self._changing(self._key):
                    self._version = self._append_block(block)
                self._stored_length += len(block)
                del self._pending[: len(block)]
        except BaseException:
            self.abort()
            raise

    def _append_block(self, block: bytes) -> str:
        condition = Condition(version=self._version)
        headers = self._scope | md5_header(block) | uploads.condition_headers(condition)
        query = {"comp": "appendblock"}
        request = StoreRequest("PUT", self._key, query, headers=headers, body=block)
        response = self._client.call(request, accept=(404, 412))
        if response.is_ok:
            return version_of(response)
        if request.may_have_run_before:  # Then the blob ends in this block.
            tail = {"Range": f"bytes={self._stored_length}-{self._stored_length + len(block)}"}
            request = StoreRequest("GET", self._key, headers=tail)
            stored = self._client.call(request, accept=(404, 416))
            if stored.body == block:
                return version_of(stored)
        raise condition.failure()
