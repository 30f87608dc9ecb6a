"""The requests of Azure Blob Storage."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress

from tensorvfs.base import checksums
from tensorvfs.filesystem_api import FileStatistics, Options, UnfinishedWrite
from tensorvfs.filesystem_api.errors import AbortedError, AlreadyExistsError, PermissionDeniedError
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.plugins.azure import attributes, blocks, listings, uploads
from tensorvfs.plugins.azure.addresses import container_of
from tensorvfs.plugins.azure.client import AzureClient
from tensorvfs.plugins.azure.listings import folder_blob, is_folder
from tensorvfs.plugins.azure.options import LIMITS
from tensorvfs.plugins.azure.uploads import BlockUpload
from tensorvfs.plugins.http.messages import Response
from tensorvfs.plugins.object_store.attributes import Attributes, parse_rfc3339
from tensorvfs.plugins.object_store.client import StoreRequest, version_of
from tensorvfs.plugins.object_store.store import (
    SMALLEST_PART,
    Condition,
    Key,
    ListedVersion,
    Page,
    Store,
    Upload,
    replaced,
)

_FULL_PAGE = 5000
_GLANCE = 50


class AzureStore(Store):
    """A version is an ETag, which is new with every write. Times are whole seconds."""

    client: AzureClient
    limits = LIMITS
    deletes_only_empty_directories = True

    def __init__(self, options: Options) -> None:
        attributes.check_options(options)
        self.client = AzureClient(options)
        self._options = options

    def checks_conditions(self, bucket: str) -> bool:
        return True

    def canonical_bucket(self, bucket: str) -> str:
        """Return the one name of a container that URIs can spell in several ways."""
        host = self.client.accounts.other_host(bucket)
        return container_of(bucket) + (host and f"@{host}")

    def buckets(self) -> list[str]:
        documents = listings.documents(self.client, Key("", ""), recursive=True)
        return [listings.name_of(each) for page in documents for each in page.iter("Container")]

    def head(self, key: Key) -> FileStatistics | None:
        return self._statistics(self.client.look(key))

    def describe(self, key: Key) -> tuple[FileStatistics, Attributes] | None:
        blob = self.client.look(key)
        if statistics := self._statistics(blob):
            return statistics, attributes.read(blob, attributes.fetch_tags(self.client, key, blob))
        return None

    def checksums(self, key: Key, pinned: FileStatistics) -> Mapping[str, str]:
        if pinned.checksums and pinned.length < SMALLEST_PART:  # It has no CRC to look for.
            return pinned.checksums
        blob = self._look_at_version(key, pinned)
        crc = blocks.crc_of(self.client, key, blob)
        return blocks.md5_of(blob) | ({"crc32c": crc} if crc else {})

    def _look_at_version(self, key: Key, pinned: FileStatistics) -> Response:
        blob = self.client.look(key)
        if version_of(blob) != pinned.version:
            raise replaced()
        return blob

    def open(self, key: Key) -> tuple[FileStatistics, bytes] | None:
        blob = self.client.first_bytes(key)
        if blob.status == 416 or (blob.is_ok and not blob.total_length):  # It is empty.
            return super().open(key)
        statistics = self._statistics(blob)
        return (statistics, blob.body) if statistics else None

    def _statistics(self, blob: Response) -> FileStatistics | None:
        if not blob.is_ok or is_folder(blob):
            return None
        time = parse_rfc3339(blob.headers.get(attributes.MTIME_HEADER))
        return self.client.statistics(blob, checksums=blocks.md5_of(blob), original_mtime_nsec=time)

    def pages(self, prefix: Key, *, recursive: bool, page_size: int = _FULL_PAGE) -> Iterator[Page]:
        has_content = False
        for page in listings.pages(self.client, prefix, recursive=recursive, page_size=page_size):
            has_content |= bool(page.objects or page.prefixes)
            # A folder's own blob lies outside its listing.
            if page.is_last and (recursive or not has_content):
                with suppress(PermissionDeniedError):
                    if (blob := folder_blob(prefix)) and is_folder(self.client.look(blob)):
                        page.objects.append((prefix.name, listings.MARKER))
            yield page

    def versions(self, prefix: Key, *, recursive: bool) -> Iterator[ListedVersion | str]:
        return listings.versions(self.client, prefix, recursive=recursive)

    def has_directory(self, key: Key) -> bool:
        # Listing the name without its slash shows the folder's blob too, and so saves a request.
        if blob := folder_blob(key.as_directory):
            with suppress(PermissionDeniedError):  # A SAS for this directory may not allow it.
                page = next(listings.pages(self.client, blob, recursive=False, page_size=_GLANCE))
                if (is_listed := key.as_directory.name in page.prefixes) or page.is_last:
                    return is_listed
        return super().has_directory(key)

    def put(self, key: Key, data: Bytes, condition: Condition) -> str:
        if key.can_be_file or len(data):
            return self._put(key, data, condition, attributes.all_headers(condition.attributes))
        self._mark(key, attributes.scope_header(condition.attributes))
        return ""

    def _mark(self, marker: Key, headers: dict[str, str]) -> None:
        """Make a folder's blob or, if a file has that name, the marker itself."""
        if blob := folder_blob(marker):
            try:
                self._put(blob, b"", Condition(absent=True), headers | listings.FOLDER_HEADERS)
                return
            except AlreadyExistsError:
                if is_folder(self.client.look(blob)):
                    return
        with suppress(AlreadyExistsError):
            self._put(marker, b"", Condition(absent=True), headers)

    def _put(self, key: Key, data: Bytes, condition: Condition, headers: dict[str, str]) -> str:
        md5 = checksums.compute("md5", data)
        headers = headers | {"Content-MD5": checksums.to_base64(md5), "x-ms-blob-type": "BlockBlob"}
        if len(data) >= SMALLEST_PART:  # An append will add blocks to it, and can extend a CRC.
            headers |= blocks.sealed(checksums.compute("crc32c", data), md5)
        request = StoreRequest("PUT", key, headers=headers, body=data)
        return uploads.commit(self.client, request, condition)

    def start_upload(
        self, key: Key, condition: Condition, base: FileStatistics | None, *, is_one_part: bool
    ) -> Upload:
        upload = BlockUpload(self.client, key, condition)
        if base:
            if crc := blocks.crc_of(self.client, key, self._look_at_version(key, base)):
                upload.base_crc = crc, base.length
            if not upload.keep_blocks(base):
                upload.copy_from(key, base)
        return upload

    def resume_upload(self, key: Key, condition: Condition, token: str) -> Upload | None:
        upload = BlockUpload(self.client, key, condition)
        return upload if upload.resume(token) else None

    def copy(self, source: Key, pinned: FileStatistics, target: Key, condition: Condition) -> None:
        blob, wanted = self._look_at_version(source, pinned), condition.attributes
        fits_one_request = (
            pinned.length <= self._options["copy_part_size"]
            and blob.headers.get("x-ms-blob-type") == "BlockBlob"
            and blob.headers.get("Content-Type") == wanted.content_type
        )
        headers = attributes.storage_headers(wanted)
        if sealed_crc := blob.headers.get(attributes.SEALED_CRC):
            headers[attributes.SEALED_CRC] = sealed_crc  # Such a copy has its source's blocks.
        if fits_one_request and uploads.copy_whole(
            self.client, source, pinned, target, condition, headers
        ):
            return
        upload = BlockUpload(self.client, target, condition)
        if md5 := blocks.md5_of(blob).get("md5"):
            upload.headers["x-ms-blob-content-md5"] = checksums.to_base64(md5)
        if crc := blocks.crc_of(self.client, source, blob):
            upload.base_crc = crc, pinned.length
        with upload.aborted_on_failure():
            upload.copy_from(source, pinned)
            upload.complete()

    def renew(self, key: Key, pinned: FileStatistics, condition: Condition) -> None:
        headers = attributes.metadata_headers(self._look_at_version(key, pinned))
        request = StoreRequest("PUT", key, {"comp": "metadata"}, headers=headers)
        uploads.commit(self.client, request, condition)

    def delete(self, key: Key, version: str | None = None) -> None:
        headers = uploads.condition_headers(Condition(version=version))
        if key.can_be_file:
            headers["x-ms-delete-snapshots"] = "include"
        elif (blob := folder_blob(key)) and (look := self.client.look(blob)).is_ok:
            is_hierarchical = "x-ms-resource-type" in look.headers
            if is_folder(look):
                headers = uploads.condition_headers(Condition(version=version_of(look)))
                self.client.call(StoreRequest("DELETE", blob, headers=headers), accept=(404, 412))
                headers = {}
            if is_hierarchical:  # There the name with a slash is the same blob.
                return
        self.client.call(StoreRequest("DELETE", key, headers=headers), accept=(404, 412))

    def open_uploads(self, directory: Key) -> list[UnfinishedWrite]:
        return blocks.unfinished_blobs(self.client, directory)

    def abort_upload(self, key: Key, upload_id: str) -> None:
        """The id is the time of the latest block that was seen."""
        latest = int(upload_id)
        if not blocks.discard(self.client, key, lambda each: 0 < (each.sent_nsec or 0) <= latest):
            raise AbortedError("someone is writing this blob again, so its blocks stay")
