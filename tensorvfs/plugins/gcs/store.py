"""The requests of GCS."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from tensorvfs.base.checksums import from_base64
from tensorvfs.filesystem_api import FileStatistics, FileVersion, Options, UnfinishedWrite, progress
from tensorvfs.filesystem_api.errors import NotFoundError, PermissionDeniedError, UnimplementedError
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.plugins.gcs import attributes, objects, uploads
from tensorvfs.plugins.gcs.client import API, GCSClient, resource
from tensorvfs.plugins.object_store import multipart
from tensorvfs.plugins.object_store.attributes import Attributes
from tensorvfs.plugins.object_store.client import StoreRequest, listing_query
from tensorvfs.plugins.object_store.store import (
    Condition,
    Key,
    ListedVersion,
    Page,
    Store,
    Upload,
    replaced,
)

_LISTED_FIELDS = "name,size,generation,updated,crc32c,md5Hash,contentEncoding"
_DELETED = re.compile(rb"Content-ID: <response-(\d+)>\s+HTTP/1\.1 (?:20\d|404)", re.IGNORECASE)
_NO_XML_API = NotFoundError, UnimplementedError
"""How emulators, which have only the JSON API, answer."""


class GCSStore(Store):
    """A version is a generation."""

    client: GCSClient
    delete_batch_size = 100

    def __init__(self, options: Options) -> None:
        self.client = GCSClient(options)

    def checks_conditions(self, bucket: str) -> bool:
        return not self.client.options["endpoint"]

    def buckets(self) -> list[str]:
        query = {"project": self.client.account.project("listing buckets")}
        pages = self._documents(StoreRequest("GET", Key("", ""), query, path=f"{API}/b"))
        return [bucket["name"] for page in pages for bucket in page.get("items") or ()]

    def head(self, key: Key) -> FileStatistics | None:
        found = objects.describe(self.client, key)
        return _statistics(found) if found else None

    def describe(self, key: Key) -> tuple[FileStatistics, Attributes] | None:
        found = objects.describe(self.client, key)
        return (_statistics(found), attributes.read(found)) if found else None

    def pages(self, prefix: Key, *, recursive: bool, page_size: int = 1000) -> Iterator[Page]:
        for page in self._listing(prefix, recursive, _LISTED_FIELDS, maxResults=str(page_size)):
            listed = [(item["name"], _statistics(item)) for item in page.get("items") or ()]
            yield Page(listed, page.get("prefixes") or [], not page.get("nextPageToken"))

    def versions(self, prefix: Key, *, recursive: bool) -> Iterator[ListedVersion | str]:
        fields = f"{_LISTED_FIELDS},timeCreated,timeDeleted"
        for page in self._listing(prefix, recursive, fields, versions="true"):
            yield from page.get("prefixes") or ()
            yield from map(_version, page.get("items") or ())

    def _listing(
        self, prefix: Key, recursive: bool, fields: str, **query: str
    ) -> Iterator[dict[str, Any]]:
        query |= {"fields": f"items({fields}),prefixes,nextPageToken", "prettyPrint": "false"}
        query |= listing_query(prefix, recursive=recursive)
        bucket = Key(prefix.bucket, "")
        return self._documents(StoreRequest("GET", bucket, query, path=API + resource(bucket)))

    def _documents(self, request: StoreRequest) -> Iterator[dict[str, Any]]:
        def position(page: dict[str, Any]) -> dict[str, str] | None:
            return {"pageToken": token} if (token := page.get("nextPageToken")) else None

        return self.client.paginate(request, self.client.read_json, position)

    def put(self, key: Key, data: Bytes, condition: Condition) -> str:
        return objects.put(self.client, key, data, condition)

    def start_upload(
        self, key: Key, condition: Condition, base: FileStatistics | None, *, is_one_part: bool
    ) -> Upload:
        # A session takes a condition itself, so it needs no staging object. But it is sequential.
        if condition:
            in_parts = not is_one_part and bool(
                base or objects.is_free(self.client, key, condition)
            )
        else:
            in_parts = condition.attributes.fit_headers
        if in_parts:
            with suppress(*_NO_XML_API, PermissionDeniedError):  # Parts take rights of their own.
                return uploads.ParallelUpload(self.client, key, condition, base)
        return uploads.ResumableUpload(self.client, key, condition, base)

    def resume_upload(self, key: Key, condition: Condition, token: str) -> Upload | None:
        kind, _, rest = token.partition(" ")
        if kind == uploads.SESSION:
            return uploads.ResumableUpload(self.client, key, condition, None, rest).if_resumable()
        return uploads.ParallelUpload(self.client, key, condition, None, token).if_resumable()

    def copy(self, source: Key, pinned: FileStatistics, target: Key, condition: Condition) -> None:
        query = {"sourceGeneration": pinned.version or ""}
        query |= objects.parameters(
            condition, key="destinationKmsKeyName", acl="destinationPredefinedAcl"
        )
        body = json.dumps(objects.new_object(target, condition)).encode()  # Not the source's.
        path = f"{API}{resource(source)}/rewriteTo{resource(target)}"
        done = 0
        while True:
            request = StoreRequest(
                "POST", target, query, path, headers=objects.JSON, body=body, is_slow=True
            )
            response = self.client.call(request, accept=(404, 412) if condition else (404,))
            if response.status == 404:
                raise replaced()
            if not response.is_ok:
                objects.outcome(self.client, target, condition, response)
                return
            if self.client.read_json(response, "done")["done"]:
                return
            step = self.client.read_json(response, "rewriteToken", "totalBytesRewritten")
            query["rewriteToken"] = step["rewriteToken"]
            before, done = done, int(step["totalBytesRewritten"])
            progress.copied(done - before)

    def delete(self, key: Key, version: str | None = None) -> None:
        objects.delete(self.client, key, version)

    def delete_batch(self, bucket: str, names: Sequence[str]) -> list[str]:
        boundary = os.urandom(12).hex()  # Its calls inherit the batch's credentials and query.
        calls = "".join(
            f"--{boundary}\r\nContent-Type: application/http\r\nContent-ID: <{number}>\r\n\r\n"
            f"DELETE {API}{resource(Key(bucket, name))} HTTP/1.1\r\n\r\n\r\n"
            for number, name in enumerate(names)
        )
        request = StoreRequest(
            "POST",
            Key(bucket, ""),
            headers={"Content-Type": f"multipart/mixed; boundary={boundary}"},
            body=f"{calls}--{boundary}--\r\n".encode(),
            path=f"/batch{API}",
        )
        response = self.client.call(request, accept=(400, 404, 405, 501))
        deleted = set(map(int, _DELETED.findall(response.body)))
        return [name for number, name in enumerate(names) if number not in deleted]

    def open_uploads(self, directory: Key) -> list[UnfinishedWrite]:
        with suppress(*_NO_XML_API):
            return multipart.open_uploads(self.client, directory)
        return []

    def abort_upload(self, key: Key, upload_id: str) -> None:
        multipart.abort_upload(self.client, key, upload_id)


def _statistics(item: dict[str, Any]) -> FileStatistics:
    return FileStatistics(
        length=int(item["size"]),
        mtime_nsec=multipart.nanoseconds(item["updated"]),
        is_directory=False,
        version=str(item["generation"]),
        original_mtime_nsec=attributes.original_mtime(item.get("metadata") or {}),
        checksums=from_base64(crc32c=item.get("crc32c"), md5=item.get("md5Hash")),
        content_encoding="gzip" if "gzip" in (item.get("contentEncoding") or "").lower() else None,
    )


def _version(item: dict[str, Any]) -> ListedVersion:
    start, end = multipart.nanoseconds(item["timeCreated"]), item.get("timeDeleted")
    version = FileVersion(id=str(item["generation"]), time_nsec=start, statistics=_statistics(item))
    return ListedVersion(item["name"], version, not end, end and multipart.nanoseconds(end))
