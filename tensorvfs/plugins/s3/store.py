"""The requests of S3."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from xml.etree.ElementTree import Element

from tensorvfs.base.checksums import DIGEST_SIZES, from_base64
from tensorvfs.filesystem_api import FileStatistics, FileVersion, Options, UnfinishedWrite
from tensorvfs.filesystem_api.errors import PermissionDeniedError
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.plugins.http.messages import Response
from tensorvfs.plugins.object_store import multipart
from tensorvfs.plugins.object_store.attributes import Attributes, parse_seconds
from tensorvfs.plugins.object_store.client import (
    StoreRequest,
    listing_query,
    md5_header,
    version_of,
)
from tensorvfs.plugins.object_store.multipart import read_xml
from tensorvfs.plugins.object_store.store import (
    UNVERSIONED,
    Condition,
    Key,
    ListedVersion,
    Page,
    Store,
    Upload,
    equal_part_size,
    replaced,
)
from tensorvfs.plugins.s3 import attributes, uploads
from tensorvfs.plugins.s3.client import CHECKSUM_TYPE, S3Client
from tensorvfs.plugins.s3.uploads import S3Upload

_LARGEST_COPY = 5 * 10**9
_SECOND = 10**9
_MD5 = re.compile("[0-9a-f]{32}")


class S3Store(Store):
    """A version is an ETag. Times are whole seconds, since only listings tell more."""

    client: S3Client
    delete_batch_size = 1000

    def __init__(self, options: Options) -> None:
        self.client = S3Client(options)
        self._options = options

    def checks_conditions(self, bucket: str) -> bool:
        return self.client.is_amazon(bucket)

    def keeps_emptied_directories(self) -> bool:
        return self.client.server.startswith("SeaweedFS")

    def needs_equal_parts(self, bucket: str) -> bool:
        return self.client.is_cloudflare

    def buckets(self) -> list[str]:
        response = self.client.call(StoreRequest("GET", Key("", "")))
        answer = read_xml(self.client, response, "ListAllMyBucketsResult")
        return [each.findtext("Name", "") for each in answer.iterfind("Buckets/Bucket")]

    def head(self, key: Key) -> FileStatistics | None:
        response = self._look(key)
        return self._statistics(key, response) if response else None

    def describe(self, key: Key) -> tuple[FileStatistics, Attributes] | None:
        if not (response := self._look(key)):
            return None
        statistics = self._statistics(key, response)
        # Not every store counts the tags here. A copy in one request keeps them unseen.
        has_tags = response.headers.get("x-amz-tagging-count", "0") != "0"
        needs_tags = has_tags or statistics.length > self._options["copy_part_size"]
        tags = attributes.fetch_tags(self.client, key, is_tagged=has_tags) if needs_tags else {}
        found = attributes.read(response, tags)
        if found.server_side_encryption == "AES256" and self.client.is_amazon(key.bucket):
            # There every object has at least this. Asking for it would overrule a bucket's own key.
            found = replace(found, server_side_encryption=None)
        return statistics, found

    def _look(self, key: Key) -> Response | None:
        response = self.client.call(StoreRequest("HEAD", key), accept=(400, 403, 404))
        if response.status in (400, 403):
            # The answer to a HEAD has no body, so only a GET can say what is wrong.
            if not self._first_bytes(key):
                return None
            response = self.client.look(key)
        return response if response.is_ok else None

    def open(self, key: Key) -> tuple[FileStatistics, bytes] | None:
        if not (response := self._first_bytes(key)):
            return None
        if response.status == 416 or response.total_length is None:
            return super().open(key)
        return self._statistics(key, response), response.body

    def _first_bytes(self, key: Key) -> Response | None:
        try:
            response = self.client.first_bytes(key)
        except PermissionDeniedError:
            # Whoever may list only a prefix can get this answer for a missing key in it too.
            with suppress(PermissionDeniedError):
                if not (key.version_id or self.is_listed(key)):
                    return None
            raise
        return None if response.status == 404 else response

    def _statistics(self, key: Key, response: Response) -> FileStatistics:
        return self.client.statistics(
            response,
            checksums=self._md5_in_etag(key, response),
            original_mtime_nsec=parse_seconds(response.headers.get(attributes.MTIME_HEADER)),
        )

    def _md5_in_etag(self, key: Key, response: Response) -> dict[str, str]:
        """Return the ETag as an MD5 where it is one for certain.

        It is not after an upload in parts or most kinds of encryption, nor on every store.
        """
        headers, is_amazon = response.headers, self.client.is_amazon(key.bucket)
        is_ceph = headers.get("x-rgw-object-type") == "Normal"
        is_known = is_amazon or is_ceph or headers.get("Server") == "MinIO"
        encryption = {text for name, text in headers.items() if "server-side-encryption" in name}
        is_plain = encryption <= ({"AES256"} if is_amazon else set())
        version = version_of(response)
        return {"md5": version} if is_known and is_plain and _MD5.fullmatch(version) else {}

    def checksums(self, key: Key, pinned: FileStatistics) -> Mapping[str, str]:
        # Under a KMS key this takes the right to decrypt, which is why not every look asks.
        request = StoreRequest("HEAD", key, headers={"x-amz-checksum-mode": "ENABLED"})
        response = self.client.call(request, accept=(400, 403, 404, 501))
        if response.status in (400, 403, 501):
            return super().checksums(key, pinned)
        if not response.is_ok or version_of(response) != pinned.version:
            raise replaced()
        spelt = {name: response.headers.get(f"x-amz-checksum-{name}") for name in DIGEST_SIZES}
        # A checksum of the parts' checksums ends in their count, but not on every store.
        kind = response.headers.get(CHECKSUM_TYPE)
        is_whole = kind == "FULL_OBJECT" if kind else "-" not in version_of(response)
        return self._md5_in_etag(key, response) | (from_base64(**spelt) if is_whole else {})

    def pages(self, prefix: Key, *, recursive: bool, page_size: int = 1000) -> Iterator[Page]:
        def position(page: Element) -> dict[str, str]:
            return {"continuation-token": page.findtext("NextContinuationToken", "")}

        query = {"list-type": "2", "max-keys": str(page_size)}
        query |= listing_query(prefix, recursive=recursive)
        for page in self._listing(prefix.bucket, query, "ListBucketResult", position):
            decode = multipart.name_decoder(page)
            objects, groups = page.findall("Contents"), page.findall("CommonPrefixes")
            yield Page(
                [(decode(each.findtext("Key", "")), _listed(each)) for each in objects],
                [decode(each.findtext("Prefix", "")) for each in groups],
                _is_last(page),
            )

    def has_directory(self, key: Key) -> bool:
        # With a delimiter, MinIO also lists the folders in which only deleted versions are left.
        if key.name and not self.client.is_amazon(key.bucket):
            with suppress(PermissionDeniedError):  # A policy may demand the delimiter.
                pages = self.pages(key.as_directory, recursive=True, page_size=1)
                return any(page.objects for page in pages)
        return super().has_directory(key)

    def versions(self, prefix: Key, *, recursive: bool) -> Iterator[ListedVersion | str]:
        def position(page: Element) -> dict[str, str]:
            key = {"key-marker": multipart.name_decoder(page)(page.findtext("NextKeyMarker", ""))}
            version_id = page.findtext("NextVersionIdMarker")
            return key | {"version-id-marker": version_id} if version_id else key

        query = {"versions": ""} | listing_query(prefix, recursive=recursive)
        for page in self._listing(prefix.bucket, query, "ListVersionsResult", position):
            decode = multipart.name_decoder(page)
            for each in page:
                if each.tag == "CommonPrefixes":
                    yield decode(each.findtext("Prefix", ""))
                elif each.tag in ("Version", "DeleteMarker"):
                    name = decode(each.findtext("Key", ""))
                    yield ListedVersion(name, _version(each), each.findtext("IsLatest") == "true")

    def _listing(
        self,
        bucket: str,
        query: dict[str, str],
        tag: str,
        position: Callable[[Element], dict[str, str]],
    ) -> Iterator[Element]:
        return self.client.paginate(
            StoreRequest("GET", Key(bucket, ""), query | {"encoding-type": "url"}),
            lambda response: read_xml(self.client, response, tag),
            lambda page: None if _is_last(page) else position(page),
        )

    def put(self, key: Key, data: Bytes, condition: Condition) -> str:
        headers = attributes.all_headers(condition.attributes)
        headers |= uploads.checksum_headers(self.client.checksum, data)
        if condition:
            headers[attributes.WRITE_ID] = condition.write_id
        return uploads.commit(
            self.client, StoreRequest("PUT", key, headers=headers, body=data), condition
        )

    def start_upload(
        self, key: Key, condition: Condition, base: FileStatistics | None, *, is_one_part: bool
    ) -> Upload:
        if base:
            size = self._options["copy_part_size"]
            if self.needs_equal_parts(key.bucket):
                size = equal_part_size(self._options["part_size"], base.length)
            ranges = uploads.copy_ranges(base.length, size, is_extended=True)
            return self._start_from(key, base, ranges, key, condition)
        return S3Upload(self.client, key, condition, self.client.checksum)

    def resume_upload(self, key: Key, condition: Condition, token: str) -> Upload | None:
        return S3Upload(self.client, key, condition, self.client.checksum, token).if_resumable()

    def _start_from(
        self,
        source: Key,
        pinned: FileStatistics,
        ranges: list[tuple[int, int]],
        target: Key,
        condition: Condition,
    ) -> Upload:
        checksum = self.client.checksum
        if not self.client.is_amazon(target.bucket):  # Others fail to give a copied part a CRC.
            checksum = checksum.replace("crc32", "md5")
        upload = S3Upload(self.client, target, condition, checksum)
        with upload.aborted_on_failure():
            upload.copy_from(source, pinned, ranges)
            if not self.checks_conditions(source.bucket):
                uploads.require_version(self.client, source, pinned)
        return upload

    def copy(self, source: Key, pinned: FileStatistics, target: Key, condition: Condition) -> None:
        size = self._options["copy_part_size"]
        # Many stores ignore the condition of a copy, and honour that of a completion.
        if not condition and (
            pinned.length <= size or self._keeps_checksum_only_whole(source, pinned)
        ):
            self._copy_whole(source, pinned, target, condition.attributes)
        elif not pinned.length:
            self.put(target, b"", condition)
        else:
            ranges = uploads.copy_ranges(pinned.length, size, is_extended=False)
            upload = self._start_from(source, pinned, ranges, target, condition)
            with upload.aborted_on_failure():
                self.look_first(target, condition)
                upload.complete()

    def _copy_whole(
        self, source: Key, pinned: FileStatistics, target: Key, wanted: Attributes
    ) -> None:
        headers = uploads.source_headers(source, pinned) | attributes.storage_headers(wanted)
        if self._options["content_type"] or self._options["metadata"]:
            headers |= attributes.content_headers(wanted) | {"x-amz-metadata-directive": "REPLACE"}
        request = StoreRequest("PUT", target, headers=headers, is_slow=True)
        response = self.client.call(request, accept=(404, 412))
        if response.status == 412 and not self.checks_conditions(source.bucket):
            uploads.unpin(self.client, request.headers, source, pinned)
            response = self.client.call(request, accept=(404,))
            uploads.require_version(self.client, source, pinned)
        if not response.is_ok:
            raise replaced()
        read_xml(self.client, response, "CopyObjectResult")

    def _keeps_checksum_only_whole(self, source: Key, pinned: FileStatistics) -> bool:
        """Tell whether a copy in parts would lose a checksum that one request can keep."""
        is_size_chosen = self._options.describe("copy_part_size").source != "default"
        if is_size_chosen or pinned.length > _LARGEST_COPY or self.client.is_amazon(source.bucket):
            return False
        return bool(self.checksums(source, pinned))

    def delete(self, key: Key, version: str | None = None) -> None:
        self.client.call_if(StoreRequest("DELETE", key), Condition(version=version))

    def delete_batch(self, bucket: str, names: Sequence[str]) -> list[str]:
        # XML cannot hold every name, and some servers trim the ones it can.
        plain = [name for name in names if name.isprintable() and name == name.strip()]
        deleted = set()
        if plain:
            body = multipart.write_xml("Delete", "Object", [{"Key": name} for name in plain])
            headers = {"Content-Type": "application/xml", **md5_header(body)}
            request = StoreRequest(
                "POST", Key(bucket, ""), {"delete": ""}, headers=headers, body=body
            )
            response = self.client.call(request, accept=(400, 405, 501))
            if response.is_ok:
                answer = read_xml(self.client, response, "DeleteResult")
                deleted = {each.findtext("Key") for each in answer.findall("Deleted")}
        return [name for name in names if name not in deleted]

    def open_uploads(self, directory: Key) -> list[UnfinishedWrite]:
        return multipart.open_uploads(self.client, directory)

    def abort_upload(self, key: Key, upload_id: str) -> None:
        multipart.abort_upload(self.client, key, upload_id)


def _is_last(page: Element) -> bool:
    return page.findtext("IsTruncated") != "true"


def _listed(entry: Element) -> FileStatistics:
    return FileStatistics(
        length=int(entry.findtext("Size", "0")),
        mtime_nsec=multipart.nanoseconds(entry.findtext("LastModified", "")) // _SECOND * _SECOND,
        is_directory=False,
        version=entry.findtext("ETag", "").strip('"'),
    )


def _version(entry: Element) -> FileVersion:
    return FileVersion(
        id=entry.findtext("VersionId") or UNVERSIONED,
        time_nsec=multipart.nanoseconds(entry.findtext("LastModified", "")),
        statistics=_listed(entry) if entry.tag == "Version" else None,
    )
