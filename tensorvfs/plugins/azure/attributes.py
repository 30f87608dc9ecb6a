"""A blob's attributes in the headers of Azure."""

from __future__ import annotations

from urllib.parse import quote, urlencode

from tensorvfs.filesystem_api import Options
from tensorvfs.filesystem_api.errors import InvalidArgumentError
from tensorvfs.plugins.http.messages import Response
from tensorvfs.plugins.object_store.attributes import HEADERS, MTIME, Attributes, format_rfc3339
from tensorvfs.plugins.object_store.client import StoreClient, StoreRequest
from tensorvfs.plugins.object_store.multipart import read_xml
from tensorvfs.plugins.object_store.store import Key

_METADATA = "x-ms-meta-"
_TIER = "x-ms-access-tier"
_SCOPE = "x-ms-encryption-scope"

MTIME_HEADER = _METADATA + MTIME
WRITE_ID = f"{_METADATA}tensorvfs_write"
SEALED_CRC = f"{_METADATA}tensorvfs_crc32c"


def check_options(options: Options) -> None:
    """Refuse now what Azure would refuse only at the end of an upload."""
    for name in options["metadata"] or ():
        if not str(name).isidentifier():
            raise InvalidArgumentError(
                "on Azure, a name in option 'metadata' has only letters, digits and _, and starts "
                f"with no digit, unlike {name!r}"
            )


def read(blob: Response, tags: dict[str, str]) -> Attributes:
    headers = blob.headers
    is_the_accounts_tier = headers.get(f"{_TIER}-inferred") == "true"
    return Attributes(
        content_type=headers.get("Content-Type") or None,
        kms_key_id=headers.get(_SCOPE) or None,
        storage_class=None if is_the_accounts_tier else headers.get(_TIER) or None,
        headers={name: headers[name] for name in HEADERS if name != "expires" and name in headers},
        metadata={
            name[len(_METADATA) :]: headers[name]
            for name in headers.as_spelt()
            if name.lower().startswith(_METADATA) and name.lower() not in (WRITE_ID, SEALED_CRC)
        },
        tags=tags,
    )


def fetch_tags(client: StoreClient, key: Key, blob: Response) -> dict[str, str]:
    """Tags that are known to be there, but may not be read, are an error rather than lost."""
    if blob.headers.get("x-ms-tag-count", "0") == "0":
        return {}
    answer = read_xml(client, client.call(StoreRequest("GET", key, {"comp": "tags"})), "Tags")
    return {tag.findtext("Key", ""): tag.findtext("Value", "") for tag in answer.iter("Tag")}


def metadata_headers(blob: Response) -> dict[str, str]:
    """Return the headers that set a blob's metadata to what it is, but for the write's id."""
    return {
        name: blob.headers[name]
        for name in blob.headers.as_spelt()
        if name.lower().startswith((_METADATA, _SCOPE)) and name.lower() != WRITE_ID
    }


def scope_header(attributes: Attributes) -> dict[str, str]:
    """Return the encryption scope, which each block has to name too."""
    return {_SCOPE: attributes.kms_key_id} if attributes.kms_key_id else {}


def storage_headers(attributes: Attributes) -> dict[str, str]:
    """Return all but the content's headers, which a copy takes over from its source."""
    metadata = dict(attributes.metadata)
    if attributes.original_mtime_nsec is not None:
        metadata[MTIME] = format_rfc3339(attributes.original_mtime_nsec)
    # Azure keeps the case of a name, but takes two that differ only in it for one.
    distinct = {name.lower(): (_METADATA + name, value) for name, value in metadata.items()}
    headers = dict(distinct.values()) | scope_header(attributes)
    if attributes.storage_class:
        headers[_TIER] = attributes.storage_class.title()
    if attributes.tags:
        headers["x-ms-tags"] = urlencode(attributes.tags, quote_via=quote)
    return headers


def all_headers(attributes: Attributes) -> dict[str, str]:
    content = {"content-type": attributes.content_type, **attributes.headers}
    named = {f"x-ms-blob-{name}": value for name, value in content.items() if value}
    return storage_headers(attributes) | named
