"""The blocks of a blob: their ids, their lists, and those that were never committed.

Azure has no upload id. All writers of a blob share one pool of uncommitted blocks, and any commit,
write or deletion empties it. So an id says whose block it is: then no two uploads can mix, and the
one whose blocks are gone fails to commit. It also says when the block was sent, as Azure does not,
and holds its digest, by which a resumed upload knows what it need not send again.
"""

from __future__ import annotations

import base64
import time
from collections.abc import Callable
from email.utils import formatdate
from typing import NamedTuple

from tensorvfs.base.threads import map_all
from tensorvfs.filesystem_api import UnfinishedWrite
from tensorvfs.plugins.azure import listings
from tensorvfs.plugins.azure.client import AzureClient, version_of
from tensorvfs.plugins.object_store.client import StoreRequest
from tensorvfs.plugins.object_store.multipart import read_xml
from tensorvfs.plugins.object_store.store import Key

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

    query = {"include": "uncommittedblobs", "delimiter": "/"}
    empty = [
        Key(directory.bucket, listings.name_of(blob))
        for document in listings.documents(client, directory, query)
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
