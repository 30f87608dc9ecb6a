"""The blocks of a blob: their ids, their lists, and those that were never committed.

Azure has no upload id. All writers of a blob share one pool of uncommitted blocks, and any commit,
write or deletion empties it. So an id says whose block it is: then no two uploads can mix, and the
one whose blocks are gone fails to commit. It also says when the block was sent, as Azure does not,
and holds its digest, by which a resumed upload knows what it need not send again.
"""

from __future__ import annotations

import base64
import time
from collections.abc import Callable, Iterable
from email.utils import formatdate
from typing import NamedTuple

from tensorvfs.base import checksums
from tensorvfs.base.threads import map_all
from tensorvfs.filesystem_api import UnfinishedWrite
from tensorvfs.plugins.azure import blocks, listings
from tensorvfs.plugins.azure.attributes import SEALED_CRC
from tensorvfs.plugins.azure.client import AzureClient
from tensorvfs.plugins.http.messages import Response
from tensorvfs.plugins.object_store.client import StoreRequest, version_of
from tensorvfs.plugins.object_store.multipart import read_xml
from tensorvfs.plugins.object_store.store import Key, replaced

ID_LENGTH = 36
"""As AzCopy's and Storage Explorer's, since all the ids of a blob must be of one length."""
SHORTEST_ID = 8
_NUMBER, _WRITER, _MILLISECONDS, _MARK = slice(2), slice(2, 12), slice(12, 18), slice(18, 22)
_DIGEST = slice(22, ID_LENGTH)


class Block(NamedTuple):
    id: bytes
    length: int

    @property
    def writer(self) -> bytes:
        return self.id[_WRITER]

    @property
    def sent_nsec(self) -> int | None:
        """None for another program's block."""
        is_ours = self.id[_MARK] == b"tvfs"
        return int.from_bytes(self.id[_MILLISECONDS]) * 10**6 if is_ours else None

    @property
    def number(self) -> int:
        return int.from_bytes(self.id[_NUMBER])

    def holds(self, length: int, digest: bytes) -> bool:
        is_whole_id = len(self.id) >= ID_LENGTH
        return is_whole_id and self.length == length and digest.startswith(self.id[_DIGEST])


def new_id(number: int, writer: bytes, digest: bytes, length: int) -> bytes:
    """Make an id. Cut short, it still holds its number and enough of its writer."""
    milliseconds = time.time_ns() // 10**6
    whole = number.to_bytes(2) + writer + milliseconds.to_bytes(6) + b"tvfs" + digest
    return whole.ljust(length, b"\0")[:length]


def encoded(block_id: bytes) -> str:
    return base64.b64encode(block_id).decode()


def block_list(client: AzureClient, key: Key, kind: str) -> tuple[list[Block], str]:
    """Return the ``committed`` or the ``uncommitted`` blocks, and the version of the blob."""
    request = StoreRequest("GET", key, {"comp": "blocklist", "blocklisttype": kind})
    response = client.call(request, accept=(404,))
    if not response.is_ok:
        return [], ""
    listed = read_xml(client, response, "BlockList").iterfind(f"{kind.title()}Blocks/Block")
    blocks = [
        Block(base64.b64decode(each.findtext("Name", "")), int(each.findtext("Size", "0")))
        for each in listed
    ]
    return blocks, version_of(response)


def unfinished_blobs(client: AzureClient, directory: Key) -> list[UnfinishedWrite]:
    """Return the blobs in a directory that consist of our uncommitted blocks alone."""

    def describe(key: Key) -> UnfinishedWrite | None:
        blocks, _ = block_list(client, key, "uncommitted")
        times = [each.sent_nsec or 0 for each in blocks]
        if not (blocks and all(times)) or client.look(key).is_ok:
            return None
        length = sum(each.length for each in blocks)
        return UnfinishedWrite(
            path=str(key), mtime_nsec=max(times), length=length, upload_id=str(max(times))
        )

    pages = listings.documents(client, directory, recursive=False, include="uncommittedblobs")
    empty = [
        Key(directory.bucket, listings.name_of(blob))
        for document in pages
        for blob in document.iterfind("Blobs/Blob")
        if not listings.length_of(blob) and listings.is_block_blob(blob)
    ]
    files = [key for key in empty if key.can_be_file]
    return list(filter(None, map_all(describe, files, client.options["parallelism"])))


def discard(client: AzureClient, key: Key, may_go: Callable[[Block], bool]) -> bool:
    """Drop a blob's uncommitted blocks if all of them may go, and tell whether they went.

    That takes deleting the blob. Beside stored content they stay, until Azure drops them in a week.
    """
    look = client.look(key)
    seen_at = look.headers.time("Date")
    if look.is_ok or not seen_at or not all(map(may_go, block_list(client, key, "uncommitted")[0])):
        return False
    # Whatever is committed after the look fails this condition.
    headers = {"If-Unmodified-Since": formatdate(seen_at - 2, usegmt=True)}
    response = client.call(StoreRequest("DELETE", key, headers=headers), accept=(404, 412))
    return response.status != 412


# Azure keeps an MD5 of a blob that came in one request, and nothing of one that came in blocks. An
# MD5 of our own could be neither computed in parallel nor extended by an append, so a large blob
# gets a CRC in its metadata. Other programs may carry metadata over to new content. The entry
# therefore has a seal, the MD5 of the blob's list of blocks or of the blob itself, and counts only
# if it fits.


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
