"""An object's attributes in the headers of S3."""

from __future__ import annotations

from urllib.parse import quote, urlencode

from tensorvfs.plugins.http.messages import Response
from tensorvfs.plugins.object_store.attributes import HEADERS, MTIME, Attributes, format_seconds
from tensorvfs.plugins.object_store.client import StoreClient, StoreRequest
from tensorvfs.plugins.object_store.multipart import read_xml
from tensorvfs.plugins.object_store.store import Key

_METADATA = "x-amz-meta-"
_ENCRYPTION = "x-amz-server-side-encryption"
_KMS_KEY = "x-amz-server-side-encryption-aws-kms-key-id"
_CLASS = "x-amz-storage-class"

MTIME_HEADER = _METADATA + MTIME
WRITE_ID = f"{_METADATA}tensorvfs-write"


def read(response: Response, tags: dict[str, str]) -> Attributes:
    headers = response.headers
    return Attributes(
        content_type=headers.get("Content-Type") or None,
        server_side_encryption=headers.get(_ENCRYPTION) or None,
        kms_key_id=headers.get(_KMS_KEY) or None,
        storage_class=headers.get(_CLASS) or None,
        headers={name: headers[name] for name in HEADERS if name in headers},
        metadata={
            name.removeprefix(_METADATA): value
            for name, value in headers.items()
            if name.startswith(_METADATA) and name != WRITE_ID
        },
        tags=tags,
    )


def fetch_tags(client: StoreClient, key: Key, *, is_tagged: bool) -> dict[str, str]:
    """Return an object's tags. Unless it is known to have some, a refusal counts as none."""
    request = StoreRequest("GET", key, {"tagging": ""})
    response = client.call(request, accept=(404,) if is_tagged else (400, 403, 404, 405, 501))
    tags = read_xml(client, response, "Tagging").iter("Tag") if response.is_ok else ()
    return {tag.findtext("Key", ""): tag.findtext("Value", "") for tag in tags}


def storage_headers(attributes: Attributes) -> dict[str, str]:
    """Return what the server never takes over from the source of a copy."""
    encryption = attributes.server_side_encryption or (attributes.kms_key_id and "aws:kms")
    headers = {
        _ENCRYPTION: encryption,
        _KMS_KEY: attributes.kms_key_id,
        _CLASS: attributes.storage_class,
        "x-amz-acl": attributes.acl,
    }
    return {name: value for name, value in headers.items() if value}


def content_headers(attributes: Attributes) -> dict[str, str]:
    """Return the type, the metadata and the like."""
    headers = {_METADATA + name: value for name, value in attributes.metadata.items()}
    if attributes.original_mtime_nsec is not None:
        headers[MTIME_HEADER] = format_seconds(attributes.original_mtime_nsec)
    return {"Content-Type": attributes.content_type or "", **attributes.headers, **headers}


def all_headers(attributes: Attributes) -> dict[str, str]:
    headers = storage_headers(attributes) | content_headers(attributes)
    if attributes.tags:
        headers["x-amz-tagging"] = urlencode(attributes.tags, quote_via=quote)
    return headers
