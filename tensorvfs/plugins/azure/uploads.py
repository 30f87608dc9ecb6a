"""Writing to Azure: conditions, copies, uploads in blocks, and append blobs."""

from __future__ import annotations

import base64
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

from tensorvfs.base import checksums
from tensorvfs.base.buffers import allocate
from tensorvfs.base.forks import Origin
from tensorvfs.base.threads import run_all
from tensorvfs.filesystem_api import FileStatistics, WritableFile, progress
from tensorvfs.filesystem_api.errors import (
    AbortedError,
    FailedPreconditionError,
    PermissionDeniedError,
)
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.plugins.azure import attributes, blocks, uploads
from tensorvfs.plugins.azure.attributes import WRITE_ID
from tensorvfs.plugins.azure.client import AzureClient, CopyRequest
from tensorvfs.plugins.azure.options import LIMITS
from tensorvfs.plugins.http.messages import Response
from tensorvfs.plugins.object_store.client import StoreRequest, md5_header, quoted, version_of
from tensorvfs.plugins.object_store.store import Condition, Key, Upload, replaced

_COPY_FAILURES = (400, 401, 403, 404, 409, 412, 501)

_BLOCK_SIZE = 4 << 20


def condition_headers(condition: Condition) -> dict[str, str]:
    if condition.version is not None:
        return {"If-Match": quoted(condition.version)}
    return {"If-None-Match": "*"} if condition.absent else {}


def commit(client: AzureClient, request: StoreRequest, condition: Condition) -> str:
    """Send the request that publishes a blob, and give the blob's version."""
    request.headers |= condition_headers(condition)
    if condition or request.query:
        request.headers[WRITE_ID] = condition.write_id
    response = client.call(request, accept=(400, 404, 409, 412))
    if response.is_ok:
        return version_of(response)
    lacks_blocks = response.code == "InvalidBlockList"
    is_unmet = response.status in (404, 412) or response.code.endswith("AlreadyExists")
    if lacks_blocks or is_unmet:  # A retry, ours or a proxy's, may have met its own work.
        with suppress(PermissionDeniedError):
            stored = client.look(request.key)
            if stored.headers.get(WRITE_ID) == condition.write_id:
                return version_of(stored)
            is_unmet |= (
                stored.is_ok if condition.absent else version_of(stored) != condition.version
            )
    if condition and is_unmet:
        raise condition.failure()
    if lacks_blocks:
        raise AbortedError(
            "someone else wrote or deleted this blob meanwhile, so Azure discarded the upload"
        )
    raise client.error(request, response)


def copy_whole(
    client: AzureClient,
    source: Key,
    pinned: FileStatistics,
    target: Key,
    condition: Condition,
    headers: dict[str, str],
) -> bool:
    """Ask for a copy in one request, and tell whether it was made."""
    headers = headers | {
        "x-ms-source-if-match": quoted(pinned.version),
        "x-ms-requires-sync": "true",  # Otherwise the target is empty until the server catches up.
    }
    if condition:
        headers |= condition_headers(condition) | {WRITE_ID: condition.write_id}
    request = CopyRequest("PUT", target, headers=headers, is_slow=True, source=source)
    response = client.call(request, accept=_COPY_FAILURES)
    if condition and response.status in (409, 412) and (stored := client.look(target)).is_ok:
        if stored.headers.get(WRITE_ID) != condition.write_id:
            raise condition.failure()
        return True
    return _was_copied(client, request, response)


def _was_copied(client: AzureClient, request: CopyRequest, response: Response) -> bool:
    """Tell whether the server copied. False if it cannot fetch the source, but we may."""
    if response.is_ok:
        return True
    if response.status in (404, 412):
        raise replaced()
    if response.status == 501 or response.code == "CannotVerifyCopySource":
        return False
    raise client.error(request, response)


class BlockUpload(Upload):
    """Blocks that become a blob. Starting one sends nothing."""

    def __init__(self, client: AzureClient, key: Key, condition: Condition) -> None:
        super().__init__()
        self._client, self._key, self._condition = client, key, condition
        self.headers = attributes.all_headers(condition.attributes)
        """Of the commit."""
        self.token: str = os.urandom(10).hex()
        self._sent_before: dict[int, blocks.Block] = {}
        self._id_length = blocks.ID_LENGTH
        self._ids: dict[int, bytes] = {}
        self._first_part = 0
        self.base_crc: tuple[str, int] | None = None
        """The CRC and length of what the blob begins with, before the parts."""
        self._part_crcs: dict[int, tuple[str, int]] = {}

    def put_part(self, index: int, data: Bytes) -> None:
        if len(data):  # Azure takes no empty block.
            self._put(self._first_part + index, data)
            self._part_crcs[index] = checksums.compute("crc32c", data), len(data)

    def resume(self, token: str) -> bool:
        """Take over the blocks that an earlier process sent, and tell whether there are any."""
        left, _ = blocks.block_list(self._client, self._key, "uncommitted")
        self.token = token
        self._sent_before = {each.number: each for each in left if self._is_ours(each)}
        return bool(self._sent_before)

    def _is_ours(self, block: blocks.Block) -> bool:
        return len(block.id) >= blocks.SHORTEST_ID and self.token.startswith(block.writer.hex())

    def keep_blocks(self, base: FileStatistics) -> bool:
        """Begin with the blob's own blocks, if it has some to which ours can be added."""
        stored, version = blocks.block_list(self._client, self._key, "committed")
        if version != base.version:
            raise replaced()
        is_whole = sum(each.length for each in stored) == base.length
        if not (is_whole and 0 < len(stored) <= LIMITS.most_base_parts):
            return False
        if len(stored[0].id) < blocks.SHORTEST_ID:
            return False
        self._ids = {number: each.id for number, each in enumerate(stored)}
        self._first_part, self._id_length = len(stored), len(stored[0].id)
        return True

    def copy_from(self, source: Key, pinned: FileStatistics) -> None:
        """Begin with a version of a blob, which the server copies if it can."""
        options, reporting = self._client.options, threading.Lock()

        def in_blocks(size: int, copy: Callable[[int, int, int], bool], parallelism: int) -> bool:
            size = max(size, -(-pinned.length // LIMITS.most_base_parts))
            starts = range(0, pinned.length, size)
            refusals: list[int] = []

            def copy_block(number: int) -> None:
                length = min(size, pinned.length - starts[number])
                if refusals or not copy(number, starts[number], length):
                    refusals.append(number)
                    return
                with reporting:
                    progress.copied(length)

            self._ids, self._first_part = {}, len(starts)
            run_all(copy_block, range(len(starts)), parallelism)
            return not refusals

        def on_the_server(number: int, start: int, length: int) -> bool:
            headers = {
                "x-ms-source-if-match": quoted(pinned.version),
                "x-ms-source-range": f"bytes={start}-{start + length - 1}",
            }
            request = CopyRequest("PUT", self._key, headers=headers, is_slow=True, source=source)
            return _was_copied(self._client, request, self._send(number, request, _COPY_FAILURES))

        def through_us(number: int, start: int, length: int) -> bool:
            buffer = allocate(length)
            self._client.read_into(source, pinned, start, buffer)
            self._put(number, buffer)
            return True

        if not in_blocks(options["copy_part_size"], on_the_server, options["parallelism"]):
            fitting = max(1, options["upload_memory"] // options["part_size"])
            in_blocks(options["part_size"], through_us, min(fitting, options["parallelism"]))

    def complete(self) -> str:
        listed = "".join(
            f"<Latest>{blocks.encoded(self._ids[number])}</Latest>" for number in sorted(self._ids)
        )
        body = f'<?xml version="1.0" encoding="utf-8"?><BlockList>{listed}</BlockList>'.encode()
        headers = self.headers | self._crc_header() | md5_header(body)
        headers["Content-Type"] = "application/xml"
        request = StoreRequest(
            "PUT", self._key, {"comp": "blocklist"}, headers=headers, body=body, is_slow=True
        )
        return commit(self._client, request, self._condition)

    def _crc_header(self) -> dict[str, str]:
        if self._first_part and not self.base_crc:
            return {}
        ranges = [self.base_crc] if self.base_crc else []
        ranges += (self._part_crcs[index] for index in sorted(self._part_crcs))
        seal = blocks.seal_of(self._ids[number] for number in sorted(self._ids))
        return blocks.sealed(checksums.combine("crc32c", ranges), seal)

    def abort(self) -> None:
        blocks.discard(self._client, self._key, self._is_ours)

    def _put(self, number: int, data: Bytes) -> None:
        request = StoreRequest("PUT", self._key, headers=md5_header(data), body=data)
        digest = base64.b64decode(request.headers["Content-MD5"])
        if (sent := self._sent_before.get(number)) and sent.holds(len(data), digest):
            self._ids[number] = sent.id
        elif not (response := self._send(number, request, (400,), digest)).is_ok:
            raise self._client.error(request, response)

    def _send(
        self, number: int, request: StoreRequest, accept: tuple[int, ...], digest: bytes = b""
    ) -> Response:
        """Send a block, with an id as long as those of any blocks that another program left."""
        request.cancelled = self.cancelled
        request.headers |= attributes.scope_header(self._condition.attributes)
        for _ in range(2):
            block_id = blocks.new_id(number, bytes.fromhex(self.token), digest, self._id_length)
            request.query = {"comp": "block", "blockid": blocks.encoded(block_id)}
            response = self._client.call(request, accept=accept)
            if response.is_ok:
                self._ids[number] = block_id
            if response.code != "InvalidBlobOrBlock":
                return response
            left, _ = blocks.block_list(self._client, self._key, "uncommitted")
            lengths = {len(each) for each in [*(each.id for each in left), *self._ids.values()]}
            if len(lengths) != 1 or min(lengths) < blocks.SHORTEST_ID:
                break
            self._id_length = min(lengths)
        raise FailedPreconditionError(
            f"{self._client.describe(response)}; another program's blocks are in the way. Writing "
            "a small file to this name, or deleting it, discards them"
        )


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
