"""The checksum of a whole blob.

Azure keeps an MD5 of a blob that came in one request, and nothing of one that came in blocks. An
MD5 of our own could be neither computed in parallel nor extended by an append, so a large blob gets
a CRC in its metadata. Other programs may carry metadata over to new content. The entry therefore
has a seal, the MD5 of the blob's list of blocks or of the blob itself, and counts only if it fits.
"""

from __future__ import annotations

from collections.abc import Iterable

from tensorvfs.base import checksums
from tensorvfs.plugins.azure import blocks
from tensorvfs.plugins.azure.attributes import SEALED_CRC
from tensorvfs.plugins.azure.client import AzureClient, version_of
from tensorvfs.plugins.http.messages import Response
from tensorvfs.plugins.object_store.store import Key, replaced


def md5_of(blob: Response) -> dict[str, str]:
    """Return Azure's own checksum. Blobs that change in place can keep an old one."""
    headers = blob.headers
    if headers.get("x-ms-blob-type") != "BlockBlob":
        return {}
    return checksums.from_base64(
        md5=headers.get("x-ms-blob-content-md5" if blob.status == 206 else "Content-MD5")
    )


def crc_of(client: AzureClient, key: Key, blob: Response) -> str | None:
    """Return the CRC-32C in a blob's metadata, if it is of the blob's present content."""
    crc, _, seal = blob.headers.get(SEALED_CRC).partition(":")
    if not seal or blob.headers.get("x-ms-blob-type") != "BlockBlob":
        return None
    if seal == md5_of(blob).get("md5"):
        return crc
    stored, version = blocks.block_list(client, key, "committed")
    if version != version_of(blob):
        raise replaced()
    return crc if seal == seal_of(each.id for each in stored) else None


def seal_of(block_ids: Iterable[bytes]) -> str:
    return checksums.compute("md5", b"".join(block_ids))


def sealed(crc: str, seal: str) -> dict[str, str]:
    """Return the header that stores a CRC."""
    return {SEALED_CRC: f"{crc}:{seal}"}
