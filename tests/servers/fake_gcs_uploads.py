"""The fake GCS's three kinds of upload."""

import hashlib
import json
import re
import uuid
from dataclasses import dataclass, field
from urllib.parse import quote
from xml.etree import ElementTree

from tests.servers.fake_gcs_state import Refusal, check_crc, json_reply, now

_CHUNK_UNIT = 256 << 10
_SMALLEST_PART = 5 << 20
_FIELDS = {
    "Cache-Control": "cacheControl",
    "Content-Type": "contentType",
    "x-goog-encryption-kms-key-name": "kmsKeyName",
    "x-goog-storage-class": "storageClass",
}


@dataclass
class Session:
    bucket: str
    fields: dict
    condition: str | None
    content: bytearray = field(default_factory=bytearray)
    result: dict | None = None


@dataclass
class Multipart:
    bucket: str
    name: str
    fields: dict
    started: str = field(default_factory=now)
    parts: dict = field(default_factory=dict)


def _claimed_crc(call):
    return call.headers.get("x-goog-hash", "").removeprefix("crc32c=") or None


def insert(state, call, bucket):
    call.allow("uploadType", "ifGenerationMatch", "kmsKeyName", "predefinedAcl")
    condition = call.query.get("ifGenerationMatch")
    if call.query["uploadType"] == "resumable":
        session = Session(bucket, json.loads(call.body) | call.attributes(), condition)
        state.check_generation(bucket, session.fields["name"], condition)
        state.sessions[name := uuid.uuid4().hex] = session
        path = f"/upload/storage/v1/b/{bucket}/o?uploadType=resumable&upload_id={name}"
        return 200, {"Location": state.endpoint + path}, b""
    delimiter = b"\r\n--" + call.headers.get_boundary().encode()
    _, fields, content, end = (b"\r\n" + call.body).split(delimiter)
    assert end.strip() == b"--"
    fields, content = json.loads(fields.split(b"\r\n\r\n", 1)[1]), content.split(b"\r\n\r\n", 1)[1]
    check_crc(fields.get("crc32c"), content)
    fields |= call.attributes()
    return json_reply(state.put(bucket, fields["name"], content, fields, condition))


def _session(state, call):
    call.allow("uploadType", "upload_id")
    if call.query["upload_id"] not in state.sessions:
        raise Refusal(404, "notFound", "No such upload.")
    return state.sessions[call.query["upload_id"]]


def put_chunk(state, call, bucket):
    session = _session(state, call)
    if session.result:
        return json_reply(session.result)
    content = session.content
    sent = re.fullmatch(r"bytes (?:\*|(\d+)-(\d+))/(\*|\d+)", call.headers["Content-Range"])
    first = int(sent[1] or len(content))
    if first > len(content) or (sent[1] and int(sent[2]) + 1 - first != len(call.body)):
        raise Refusal(400, "invalid", "The chunk does not fit its range.")
    if sent[3] == "*" and len(call.body) % _CHUNK_UNIT:
        raise Refusal(400, "invalid", "A chunk before the last is a multiple of 256 KiB.")
    content += call.body[len(content) - first :][: state.most_kept_of_a_chunk]
    if sent[3] != str(len(content)):
        return 308, {"Range": f"bytes=0-{len(content) - 1}"} if content else {}, b""
    check_crc(_claimed_crc(call), content)
    fields = session.fields
    session.result = state.put(bucket, fields["name"], content, fields, session.condition)
    content.clear()
    return json_reply(session.result)


def cancel_session(state, call, bucket):
    _session(state, call)
    del state.sessions[call.query["upload_id"]]
    return 499, {}, b""


def _xml(tag, inside):
    namespace = "http://s3.amazonaws.com/doc/2006-03-01/"
    return 200, {}, f'<{tag} xmlns="{namespace}">{inside}</{tag}>'.encode()


def _enter_xml_api(state, call, bucket, *allowed):
    if not state.has_xml_api:
        raise Refusal(501, "NotImplemented", "There is no XML API here.")
    if any(name.lower().startswith(("if-", "x-goog-if-")) for name in call.headers):
        raise Refusal(400, "NotImplemented", "Multipart uploads take no preconditions.")
    call.allow(*allowed)
    state.bucket(bucket)


def _multipart(state, call, bucket, name, *allowed):
    _enter_xml_api(state, call, bucket, "uploadId", *allowed)
    upload = state.uploads.get(call.query["uploadId"])
    if upload is None or (upload.bucket, upload.name) != (bucket, name):
        raise Refusal(404, "NoSuchUpload", "The requested upload was not found.")
    return upload


def start_or_complete(state, call, bucket, name):
    if "uploads" not in call.query:
        return _complete(state, call, bucket, name)
    _enter_xml_api(state, call, bucket, "uploads")
    state.require("multipartUploads.create")
    metadata = {
        header.removeprefix("x-goog-meta-"): value
        for header, value in call.headers.items()
        if header.startswith("x-goog-meta-")
    }
    fields = {k: call.headers[name] for name, k in _FIELDS.items() if name in call.headers}
    fields["metadata"] = metadata
    if acl := call.headers.get("x-goog-acl"):
        if acl != acl.lower():
            raise Refusal(400, "InvalidArgument", "This API spells an ACL with hyphens.")
        fields["acl"] = re.sub("-(.)", lambda match: match[1].upper(), acl)
    state.uploads[upload_id := uuid.uuid4().hex] = Multipart(bucket, name, fields)
    return _xml("InitiateMultipartUploadResult", f"<UploadId>{upload_id}</UploadId>")


def put_part(state, call, bucket, name):
    upload = _multipart(state, call, bucket, name, "partNumber")
    if not 1 <= (number := int(call.query["partNumber"])) <= 10_000:
        raise Refusal(400, "InvalidArgument", "Parts are numbered from 1 to 10000.")
    check_crc(_claimed_crc(call), call.body)
    upload.parts[number] = etag, _, _ = f'"{hashlib.md5(call.body).hexdigest()}"', call.body, now()
    return 200, {"ETag": etag}, b""


def _complete(state, call, bucket, name):
    upload = _multipart(state, call, bucket, name)
    named = [
        (int(part.findtext("PartNumber")), part.findtext("ETag"))
        for part in ElementTree.fromstring(call.body)
    ]
    if not named or named != sorted(named):
        raise Refusal(400, "InvalidPartOrder", "The parts must be in ascending order.")
    if any(upload.parts.get(number, [None])[0] != etag for number, etag in named):
        raise Refusal(400, "InvalidPart", "A part was not found.")
    contents = [upload.parts[number][1] for number, _ in named]
    if any(len(content) < _SMALLEST_PART for content in contents[:-1]):
        raise Refusal(400, "EntityTooSmall", "A part before the last is under 5 MiB.")
    content = b"".join(contents)
    check_crc(_claimed_crc(call), content)
    made = state.put(bucket, name, content, upload.fields, has_md5=False)
    del state.uploads[call.query["uploadId"]]
    status, _, body = _xml("CompleteMultipartUploadResult", "")
    return status, {"x-goog-generation": made["generation"]}, body


def abort(state, call, bucket, name):
    _multipart(state, call, bucket, name)
    del state.uploads[call.query["uploadId"]]
    return 204, {}, b""


def list_parts(state, call, bucket, name):
    if "uploadId" not in call.query:  # A presigned download, whose signature a test checks.
        return 200, {}, state.find(bucket, name).content
    upload = _multipart(state, call, bucket, name, "part-number-marker")
    left = sorted(
        each for each in upload.parts if each > int(call.query.get("part-number-marker", 0))
    )
    page = left[: state.page_size]
    inside = "".join(
        f"<Part><PartNumber>{number}</PartNumber><ETag>{etag}</ETag><Size>{len(content)}</Size>"
        f"<LastModified>{time}</LastModified></Part>"
        for number, (etag, content, time) in zip(page, map(upload.parts.get, page), strict=True)
    )
    if page != left:
        inside += "<IsTruncated>true</IsTruncated>"
        inside += f"<NextPartNumberMarker>{page[-1]}</NextPartNumberMarker>"
    return _xml("ListPartsResult", inside)


def list_uploads(state, call, bucket):
    state.require("multipartUploads.list")
    markers = "key-marker", "upload-id-marker"
    _enter_xml_api(state, call, bucket, "uploads", "prefix", "encoding-type", *markers)
    left = sorted(
        (upload.name, upload_id, upload.started)
        for upload_id, upload in state.uploads.items()
        if upload.bucket == bucket
        and upload.name.startswith(call.query.get("prefix", ""))
        and (upload.name, upload_id) > tuple(call.query.get(each, "") for each in markers)
    )
    page = left[: state.page_size]
    inside = "<EncodingType>url</EncodingType>" + "".join(
        f"<Upload><Key>{quote(name)}</Key><UploadId>{upload_id}</UploadId>"
        f"<Initiated>{started}</Initiated></Upload>"
        for name, upload_id, started in page
    )
    if page != left:
        inside += (
            f"<IsTruncated>true</IsTruncated><NextKeyMarker>{quote(page[-1][0])}</NextKeyMarker>"
            f"<NextUploadIdMarker>{page[-1][1]}</NextUploadIdMarker>"
        )
    return _xml("ListMultipartUploadsResult", inside)


_UPLOAD, _XML_OBJECT = "/upload/storage/v1/b/([^/]+)/o", "/([^/]+)/(.+)"
ROUTES = [
    ("POST", _UPLOAD, insert),
    ("PUT", _UPLOAD, put_chunk),
    ("DELETE", _UPLOAD, cancel_session),
    ("GET", "/([^/]+)/", list_uploads),
    ("POST", _XML_OBJECT, start_or_complete),
    ("PUT", _XML_OBJECT, put_part),
    ("GET", _XML_OBJECT, list_parts),
    ("DELETE", _XML_OBJECT, abort),
]
