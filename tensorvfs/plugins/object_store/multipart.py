"""Multipart uploads in the XML protocol that S3 defined and GCS also speaks."""

from __future__ import annotations

import re
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Self
from urllib.parse import unquote_plus
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from tensorvfs.base import checksums
from tensorvfs.base.threads import Job, check_interruptions, map_all
from tensorvfs.filesystem_api import UnfinishedWrite, counters
from tensorvfs.filesystem_api.errors import AbortedError, OpError, PermissionDeniedError
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.plugins.http.messages import Response
from tensorvfs.plugins.object_store.client import StoreClient, StoreRequest
from tensorvfs.plugins.object_store.store import Key, Upload

_CHECK_SECONDS, _GRACE_SECONDS = 0.1, 2.0

# Stores echo a key as it is, but XML cannot hold control characters even as references. While a
# document is parsed, code points that Unicode reserves for such use stand in for them.
_FORBIDDEN = re.compile(rb"&#x([0-9a-fA-F]{1,8});|&#(\d{1,8});|[\0-\x1f]|\xef\xbf[\xbe\xbf]")
_STAND_INS = {code: 0xFDD0 + code for code in range(32) if chr(code) not in "\t\n\r"}
_STAND_INS |= {0xFFFE: 0x1FFFE, 0xFFFF: 0x1FFFF}
_ORIGINALS = {stand_in: code for code, stand_in in _STAND_INS.items()}


def parse_xml(body: bytes) -> Element | None:
    """Return a document with its namespace dropped, or None if it is not XML."""
    body = body.lstrip()  # A slow answer is padded at its start.
    try:
        root = ElementTree.fromstring(body)
    except ElementTree.ParseError:
        try:
            root = ElementTree.fromstring(_FORBIDDEN.sub(_stand_in, body))
        except ElementTree.ParseError:
            return None
        for element in root.iter():
            element.text = element.text and element.text.translate(_ORIGINALS)
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root


def _stand_in(match: re.Match[bytes]) -> bytes:
    if match[1] or match[2]:
        code = int(match[1], 16) if match[1] else int(match[2])
    else:
        code = ord(match[0].decode())
    return chr(_STAND_INS[code]).encode() if code in _STAND_INS else match[0]


def read_xml(client: StoreClient, response: Response, *tags: str) -> Element:
    """Return an answer's document, which must be of one of the kinds named."""
    root = parse_xml(response.body)
    if root is None or root.tag not in tags:
        raise client.malformed(f"a {tags[0]}")
    return root


def read_xml_error(response: Response) -> Element | None:
    """Fill in the code and message of an answer, if it is an error document."""
    root = parse_xml(response.body) if b"<Error" in response.body[-8192:] else None
    if root is None or root.tag != "Error":
        return None
    response.code = root.findtext("Code", "")
    # GCS says "Access denied." in the first, and which permission is missing in the second.
    response.message = " ".join(filter(None, map(root.findtext, ("Message", "Details"))))
    return root


def write_xml(tag: str, child: str, rows: list[Mapping[str, str]], **fields: str) -> bytes:
    """Return a document with one ``child`` for each row."""
    root = Element(tag)
    for row in rows:
        element = ElementTree.SubElement(root, child)
        for name, text in row.items():
            ElementTree.SubElement(element, name).text = text
    for name, text in fields.items():
        ElementTree.SubElement(root, name).text = text
    return ElementTree.tostring(root, encoding="unicode").encode()


def name_decoder(listing: Element) -> Callable[[str], str]:
    """Return the decoder of a listing's names, which are encoded since XML cannot hold all."""
    return unquote_plus if listing.findtext("EncodingType") == "url" else str


def nanoseconds(timestamp: str) -> int:
    """Read an ISO 8601 time, to the millisecond."""
    return round(datetime.fromisoformat(timestamp).timestamp() * 1000) * 1_000_000


class MultipartUpload(Upload):
    """An open upload. A backend adds its checksum and its way to complete."""

    @property
    @abstractmethod
    def crc(self) -> str | None:
        """The CRC that parts are sent with, and that combines into a checksum of the whole."""

    def __init__(
        self, client: StoreClient, key: Key, headers: dict[str, str], upload_id: str | None = None
    ) -> None:
        super().__init__()
        self._client = client
        self._key = key
        self._parts: dict[int, dict[str, str]] = {}
        self._crcs: dict[int, tuple[str, int]] = {}
        """Each part's CRC and length."""
        self._opening: Response | None = None
        self._copied_parts = 0
        self._stored: dict[int, Element] = {}
        """What the server lists of the parts that an earlier process sent."""
        if upload_id:
            listed = _parts(client, key, upload_id)
            self._stored = {int(part.findtext("PartNumber", "0")): part for part in listed}
        else:
            request = StoreRequest("POST", key, {"uploads": ""}, headers=headers)
            self._opening, upload_id = _start(client, request)
        self._id = self.token = upload_id

    def if_resumable(self) -> Self | None:
        """Without parts it may be gone, or closed to listing, so a fresh upload is the safer."""
        if not self._stored:
            with suppress(PermissionDeniedError):
                self.abort()
        return self if self._stored else None

    @abstractmethod
    def _checksum(self, data: Bytes, crc: str | None) -> tuple[dict[str, str], dict[str, str]]:
        """Return a part's checksum as headers, and as the fields that completing repeats."""

    def _whole_crc(self) -> str | None:
        """Return the object's CRC, if that of every part is known."""
        if not self.crc or self._crcs.keys() != self._parts.keys():
            return None
        if not any(length for _, length in self._crcs.values()):
            return None  # MinIO computes none of an empty upload, and would refuse ours.
        return checksums.combine(self.crc, (self._crcs[number] for number in sorted(self._crcs)))

    def put_part(self, index: int, data: Bytes) -> None:
        number = self._copied_parts + index + 1
        algorithm = self.crc
        if crc := algorithm and checksums.compute(algorithm, data):
            self._crcs[number] = crc, len(data)
        headers, fields = self._checksum(data, crc)
        stored = self._stored.get(number)
        if stored is not None and _holds(stored, data, fields):
            tag = stored.findtext("ETag", "")
            counters.add("bytes_written", self._client.scheme, -len(data))  # The host counted them.
        else:
            tag = self._put(number, headers, data).headers.get("ETag")
        self._parts[number] = {"ETag": tag, **fields}

    def _put(self, number: int, headers: dict[str, str], data: Bytes | None = None) -> Response:
        """Send a part, or with no data, have the server copy it."""
        query = {"partNumber": str(number), "uploadId": self._id}
        request = StoreRequest(
            "PUT",
            self._key,
            query,
            headers=headers,
            body=data or b"",
            cancelled=self.cancelled,
            is_slow=data is None,
        )
        response = self._client.call(request, accept=(404,))
        if not response.is_ok:
            raise AbortedError(f"the upload cannot go on: {self._client.describe(response)}")
        return response

    def _completion(self, headers: dict[str, str]) -> StoreRequest:
        rows: list[Mapping[str, str]] = [
            {"PartNumber": str(number), **self._parts[number]} for number in sorted(self._parts)
        ]
        body = write_xml("CompleteMultipartUpload", "Part", rows)
        headers = {"Content-Type": "application/xml", **headers}
        return StoreRequest(
            "POST", self._key, {"uploadId": self._id}, headers=headers, body=body, is_slow=True
        )

    def abort(self) -> None:
        abort_upload(self._client, self._key, self._id)


def _holds(part: Element, data: Bytes, fields: Mapping[str, str]) -> bool:
    """Tell by the server's checksum, or else by the ETag, which most servers make an MD5."""
    if part.findtext("Size") != str(len(data)):
        return False
    for name, value in fields.items():
        if listed := part.findtext(name):
            return listed == value
    return part.findtext("ETag", "").strip('"') == checksums.compute("md5", data)


def _start(client: StoreClient, request: StoreRequest) -> tuple[Response, str]:
    """Start an upload. After Ctrl-C, wait a little for its id, without which it would stay open."""

    def send() -> tuple[Response, str]:
        response = client.call(request)
        answer = read_xml(client, response, "InitiateMultipartUploadResult")
        return response, answer.findtext("UploadId", "")

    covering, request.part_of, request.cancelled = request.part_of, (), threading.Event()
    job = Job(send)
    try:
        while job.is_running:
            job.wait(_CHECK_SECONDS)
            check_interruptions(covering)
        return job.result()
    except BaseException:
        job.wait(_GRACE_SECONDS)
        request.cancelled.set()
        if not (job.is_running or job.failure):
            with suppress(OpError):
                abort_upload(client, request.key, job.result()[1])
        raise


def abort_upload(client: StoreClient, key: Key, upload_id: str) -> None:
    client.call(StoreRequest("DELETE", key, {"uploadId": upload_id}), accept=(404,))


def open_uploads(client: StoreClient, directory: Key) -> list[UnfinishedWrite]:
    """Return the uploads directly in a directory, each with the time of its latest part."""

    def describe(upload: tuple[Key, str, int]) -> UnfinishedWrite:
        key, upload_id, latest = upload
        length = 0
        for part in _parts(client, key, upload_id):
            length += int(part.findtext("Size", "0"))
            latest = max(latest, nanoseconds(part.findtext("LastModified", "")))
        latest = latest or time.time_ns()  # Of unknown age, it may have only just begun.
        return UnfinishedWrite(path=str(key), mtime_nsec=latest, length=length, upload_id=upload_id)

    inside = [
        upload
        for upload in _uploads(client, directory)
        if upload[0].name.startswith(directory.name)
        and "/" not in upload[0].name[len(directory.name) :]
    ]
    return map_all(describe, inside, client.options["parallelism"])


def _uploads(client: StoreClient, prefix: Key) -> Iterator[tuple[Key, str, int]]:
    query = {"uploads": "", "encoding-type": "url"}
    query |= {"prefix": prefix.name} if prefix.name else {}
    while True:
        response = client.call(StoreRequest("GET", Key(prefix.bucket, ""), query))
        if response.headers.get("Server") == "MinIO" and "prefix" in query:
            del query["prefix"]  # It takes a prefix for a whole name.
            continue
        page = read_xml(client, response, "ListMultipartUploadsResult")
        decode = name_decoder(page)
        for upload in page.iterfind("Upload"):
            key = Key(prefix.bucket, decode(upload.findtext("Key", "")))
            started = upload.findtext("Initiated")  # SeaweedFS leaves it out.
            yield key, upload.findtext("UploadId", ""), nanoseconds(started) if started else 0
        if page.findtext("IsTruncated") != "true":
            return
        query["key-marker"] = decode(page.findtext("NextKeyMarker", ""))
        query["upload-id-marker"] = page.findtext("NextUploadIdMarker", "")


def _parts(client: StoreClient, key: Key, upload_id: str) -> Iterator[Element]:
    query = {"uploadId": upload_id}
    while (response := client.call(StoreRequest("GET", key, query), accept=(403, 404))).is_ok:
        page = read_xml(client, response, "ListPartsResult")
        yield from page.iterfind("Part")
        if page.findtext("IsTruncated") != "true":
            return
        query["part-number-marker"] = page.findtext("NextPartNumberMarker", "")
