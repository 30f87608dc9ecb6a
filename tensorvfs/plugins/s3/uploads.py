"""Writing to S3: checksums, conditions and multipart uploads."""

from __future__ import annotations

import threading
from contextlib import suppress
from itertools import pairwise
from urllib.parse import quote

from tensorvfs.base import checksums
from tensorvfs.base.threads import run_all
from tensorvfs.filesystem_api import FileStatistics, progress
from tensorvfs.filesystem_api.errors import AbortedError, PermissionDeniedError, UnimplementedError
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.plugins.object_store.client import StoreRequest, md5_header, quoted, version_of
from tensorvfs.plugins.object_store.multipart import MultipartUpload, read_xml
from tensorvfs.plugins.object_store.store import (
    LARGEST_PART,
    MOST_BASE_PARTS,
    SMALLEST_PART,
    Condition,
    Key,
    replaced,
)
from tensorvfs.plugins.s3.attributes import WRITE_ID, all_headers
from tensorvfs.plugins.s3.client import CHECKSUM_TYPE, S3Client

_SOURCE_VERSION = "x-amz-copy-source-if-match"
_CRC32 = "x-amz-checksum-crc32"
_OF_THE_WHOLE = {CHECKSUM_TYPE: "FULL_OBJECT"}


def checksum_headers(kind: str, data: Bytes) -> dict[str, str]:
    if kind == "crc32":
        crc = checksums.to_base64(checksums.compute(kind, data))
        return {_CRC32: crc, "x-amz-sdk-checksum-algorithm": "CRC32"}
    return md5_header(data) if kind == "md5" else {}


def source_headers(source: Key, pinned: FileStatistics) -> dict[str, str]:
    version = source.version_id and f"?versionId={quote(source.version_id, safe='')}"
    name = quote(f"/{source}") + version
    return {"x-amz-copy-source": name, _SOURCE_VERSION: quoted(pinned.version)}


def require_version(client: S3Client, key: Key, pinned: FileStatistics) -> None:
    if version_of(client.look(key)) != pinned.version:
        raise replaced()


def unpin(client: S3Client, headers: dict[str, str], source: Key, pinned: FileStatistics) -> None:
    """Drop a pin that was refused though it holds. The caller looks again after the copy.

    R2 takes none for a part, and SeaweedFS compares some with another ETag than it shows.
    """
    require_version(client, source, pinned)
    del headers[_SOURCE_VERSION]


def commit(client: S3Client, request: StoreRequest, condition: Condition) -> str:
    """Send the request that publishes an object, and return the object's version."""
    response = client.call_if(request, condition)
    if response.is_ok:
        if request.method == "PUT":
            return version_of(response)
        answer = read_xml(
            client, response, "CompleteMultipartUploadResult", "CompleteMultipartUploadResponse"
        )
        return answer.findtext("ETag", "").strip('"')
    with suppress(PermissionDeniedError):  # A retry, ours or a proxy's, may have met its own work.
        stored = client.look(request.key)
        if stored.headers.get(WRITE_ID) == condition.write_id:
            return version_of(stored)
    if response.code == "NoSuchUpload":
        raise AbortedError("someone else discarded the upload")
    raise condition.failure() if condition else client.error(request, response)


def copy_ranges(length: int, wanted_size: int, *, is_extended: bool) -> list[tuple[int, int]]:
    """Split an object into parts to copy: equal ones, with a last that is no larger.

    If more parts will follow, the last must be large enough for that, and may be larger.
    """
    size = min(max(wanted_size, -(-length // MOST_BASE_PARTS)), LARGEST_PART)
    starts = list(range(0, length, size))
    if is_extended and len(starts) > 1 and length - starts[-1] < SMALLEST_PART:
        starts[-1] = length - SMALLEST_PART
        if starts[-1] - starts[-2] < SMALLEST_PART:
            starts.pop()
    return [(start, end - 1) for start, end in pairwise([*starts, length])]


class S3Upload(MultipartUpload):
    def __init__(
        self,
        client: S3Client,
        key: Key,
        condition: Condition,
        checksum: str,
        upload_id: str | None = None,
    ) -> None:
        self._s3 = client
        self._condition = condition
        self._kind = checksum
        headers = all_headers(condition.attributes) | {WRITE_ID: condition.write_id}
        if checksum == "crc32":
            headers |= {"x-amz-checksum-algorithm": "CRC32", **_OF_THE_WHOLE}
        super().__init__(client, key, headers, upload_id)

    def _checksum(self, data: Bytes, crc: str | None) -> tuple[dict[str, str], dict[str, str]]:
        if crc:
            return {_CRC32: checksums.to_base64(crc)}, {"ChecksumCRC32": checksums.to_base64(crc)}
        return {} if self._kind == "none" else md5_header(data), {}

    @property
    def crc(self) -> str | None:
        """None too from the moment that the store has refused one."""
        return "crc32" if self._kind == self._s3.checksum == "crc32" else None

    def copy_from(self, source: Key, pinned: FileStatistics, ranges: list[tuple[int, int]]) -> None:
        """Have the server copy the first parts from an object."""
        reporting = threading.Lock()

        def copy_part(number: int) -> None:
            first, last = ranges[number - 1]
            headers = source_headers(source, pinned)
            headers["x-amz-copy-source-range"] = f"bytes={first}-{last}"
            try:
                try:
                    response = self._put(number, headers)
                except (AbortedError, UnimplementedError):
                    if self._s3.is_amazon(source.bucket):
                        raise
                    unpin(self._s3, headers, source, pinned)
                    response = self._put(number, headers)
            except AbortedError as error:
                raise replaced() from error
            answer = read_xml(self._client, response, "CopyPartResult")
            self._parts[number] = {"ETag": answer.findtext("ETag", "")}
            for crc in checksums.from_base64(crc32=answer.findtext("ChecksumCRC32")).values():
                self._parts[number]["ChecksumCRC32"] = checksums.to_base64(crc)
                self._crcs[number] = crc, last + 1 - first
            with reporting:
                progress.copied(last + 1 - first)

        run_all(copy_part, range(1, len(ranges) + 1), self._client.options["parallelism"])
        self._copied_parts = len(ranges)

    def complete(self) -> str:
        headers = {}
        if not self.crc:
            self._parts = {number: {"ETag": part["ETag"]} for number, part in self._parts.items()}
        elif self._is_checked_whole and (crc := self._whole_crc()):
            headers = {_CRC32: checksums.to_base64(crc), **_OF_THE_WHOLE}
        return commit(self._s3, self._completion(headers), self._condition)

    @property
    def _is_checked_whole(self) -> bool:
        """Whether the store agreed to that. Of a resumed upload it combines the parts' CRCs."""
        return bool(self._opening and self._opening.headers.get(CHECKSUM_TYPE) == "FULL_OBJECT")
