"""An object's attributes in the JSON and XML APIs of GCS."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from tensorvfs.plugins.object_store.attributes import (
    GSUTIL_MTIME,
    MTIME,
    Attributes,
    format_rfc3339,
    parse_rfc3339,
    parse_seconds,
)

WRITE_ID = "tensorvfs-write"

_HEADER_FIELDS = {
    "cache-control": "cacheControl",
    "content-disposition": "contentDisposition",
    "content-encoding": "contentEncoding",
    "content-language": "contentLanguage",
}
_OLD_NAMES_OF_STANDARD = "MULTI_REGIONAL", "REGIONAL"  # Each is refused in the other's buckets.


def read(resource: Mapping[str, Any]) -> Attributes:
    kind = resource.get("storageClass")
    return Attributes(
        content_type=resource.get("contentType"),
        # A resource names the key's version too, which a request must not.
        kms_key_id=resource.get("kmsKeyName", "").partition("/cryptoKeyVersions/")[0] or None,
        storage_class="STANDARD" if kind in _OLD_NAMES_OF_STANDARD else kind,
        headers={
            name: resource[field] for name, field in _HEADER_FIELDS.items() if resource.get(field)
        },
        metadata={k: v for k, v in (resource.get("metadata") or {}).items() if k != WRITE_ID},
    )


def original_mtime(metadata: Mapping[str, str]) -> int | None:
    """Return the time that we, rclone or Google's tools stored for the file."""
    precise = parse_rfc3339(metadata.get(MTIME, ""))
    coarse = parse_seconds(metadata.get(GSUTIL_MTIME, ""))
    return coarse if precise is None else precise


def resource_fields(attributes: Attributes, write_id: str | None = None) -> dict[str, Any]:
    """Return what a request of the JSON API holds in its body."""
    fields = {
        "contentType": attributes.content_type,
        "storageClass": attributes.storage_class,
        "metadata": _metadata(attributes, write_id),
        **{field: attributes.headers.get(name) for name, field in _HEADER_FIELDS.items()},
    }
    return {name: value for name, value in fields.items() if value}


def parameters(
    attributes: Attributes, key: str = "kmsKeyName", acl: str = "predefinedAcl"
) -> dict[str, str]:
    """Return what such a request holds in its query, under the names that its kind has for them."""
    in_camel_case = re.sub(r"-(\w)", lambda match: match[1].upper(), attributes.acl or "")
    query = {key: attributes.kms_key_id, acl: in_camel_case}
    return {name: value for name, value in query.items() if value}


def xml_headers(attributes: Attributes, write_id: str) -> dict[str, str]:
    headers = {
        "Content-Type": attributes.content_type,
        "x-goog-encryption-kms-key-name": attributes.kms_key_id,
        "x-goog-storage-class": attributes.storage_class,
        "x-goog-acl": re.sub(r"(?<=[a-z])(?=[A-Z])", "-", attributes.acl or "").lower(),
        **attributes.headers,
    }
    metadata = {f"x-goog-meta-{k}": v for k, v in _metadata(attributes, write_id).items()}
    return {name: value for name, value in headers.items() if value} | metadata


def _metadata(attributes: Attributes, write_id: str | None) -> dict[str, str]:
    metadata = dict(attributes.metadata)
    if (time := attributes.original_mtime_nsec) is not None:
        metadata[MTIME] = format_rfc3339(time)
        metadata[GSUTIL_MTIME] = str(time // 10**9)
    return metadata | ({WRITE_ID: write_id} if write_id else {})
