"""Listings, and the blobs that stand for folders.

A hierarchical account shows a folder as an empty blob with the metadata ``hdi_isfolder``, and makes
one of such a blob. Hadoop, blobfuse and AzCopy use the same form in flat accounts. The core knows
it as the marker ``name/``.
"""

from __future__ import annotations

from collections.abc import Iterator
from email.utils import parsedate_to_datetime
from heapq import heappop, heappush
from urllib.parse import unquote
from xml.etree.ElementTree import Element

from tensorvfs.base.checksums import from_base64
from tensorvfs.filesystem_api import FileStatistics, FileVersion
from tensorvfs.plugins.http.messages import Response
from tensorvfs.plugins.object_store.attributes import parse_rfc3339
from tensorvfs.plugins.object_store.client import StoreClient, StoreRequest, listing_query
from tensorvfs.plugins.object_store.multipart import read_xml
from tensorvfs.plugins.object_store.store import UNVERSIONED, Key, ListedVersion, Page

_FOLDER = "x-ms-meta-hdi_isfolder"
FOLDER_HEADERS = {_FOLDER: "true"}
MARKER = FileStatistics(length=0, mtime_nsec=0, is_directory=False)


def is_folder(blob: Response) -> bool:
    is_marked = blob.headers.get(_FOLDER).lower() == "true" and not blob.total_length
    return is_marked or blob.headers.get("x-ms-resource-type") == "directory"


def folder_blob(marker: Key) -> Key | None:
    """Return the blob that can stand for a marker. A folder with an empty name has none."""
    blob = Key(marker.bucket, marker.name.removesuffix("/"))
    return blob if blob.can_be_file and blob != marker else None


def documents(
    client: StoreClient, prefix: Key, *, recursive: bool, **query: str
) -> Iterator[Element]:
    """Return the pages of a list of blobs or, with no bucket, of containers."""
    query |= {"comp": "list"} | listing_query(prefix, recursive=recursive)
    query |= {"restype": "container"} if prefix.bucket else {}
    return client.paginate(
        StoreRequest("GET", Key(prefix.bucket, ""), query),
        lambda response: read_xml(client, response, "EnumerationResults"),
        lambda page: {"marker": marker} if (marker := page.findtext("NextMarker")) else None,
    )


def pages(client: StoreClient, prefix: Key, *, recursive: bool, page_size: int) -> Iterator[Page]:
    query = {"include": "metadata", "maxresults": str(page_size)}
    early: list[str] = []  # A folder's blob ``a`` is listed before ``a.txt``, and ``a/`` after it.
    for document in documents(client, prefix, recursive=recursive, **query):
        prefixes = [name_of(each) for each in document.iterfind("Blobs/BlobPrefix")]
        objects = []
        for blob in document.iterfind("Blobs/Blob"):
            name = name_of(blob)
            while early and early[0] <= name:
                objects.append((heappop(early), MARKER))
            if name.endswith("/") or not _is_listed_folder(blob):
                objects.append((name, _statistics(blob)))
            elif recursive:
                heappush(early, name + "/")
            else:
                prefixes.append(name + "/")
        if is_last := not document.findtext("NextMarker"):
            objects += ((name, MARKER) for name in sorted(early))
        yield Page(objects, prefixes, is_last)


def versions(client: StoreClient, prefix: Key, *, recursive: bool) -> Iterator[ListedVersion | str]:
    """A version's id is the time when it was made. No deletion's time is recorded."""
    for document in documents(client, prefix, recursive=recursive, include="metadata,versions"):
        yield from map(name_of, document.iterfind("Blobs/BlobPrefix"))
        for blob in document.iterfind("Blobs/Blob"):
            if not _is_listed_folder(blob):
                id, statistics = blob.findtext("VersionId") or UNVERSIONED, _statistics(blob)
                time = parse_rfc3339(id) or statistics.mtime_nsec
                version = FileVersion(id=id, time_nsec=time, statistics=statistics)
                is_current = id == UNVERSIONED or blob.findtext("IsCurrentVersion") == "true"
                yield ListedVersion(name_of(blob), version, is_current)


def name_of(entry: Element) -> str:
    """A name comes encoded if XML cannot hold it."""
    encoded = entry.findtext("Name[@Encoded='true']")
    return unquote(encoded) if encoded else entry.findtext("Name", "")


def length_of(blob: Element) -> int:
    return int(blob.findtext("Properties/Content-Length") or 0)


def is_block_blob(blob: Element) -> bool:
    return (blob.findtext("Properties/BlobType") or "BlockBlob") == "BlockBlob"


def _is_listed_folder(blob: Element) -> bool:
    metadata = {each.tag.lower(): each.text or "" for each in blob.iterfind("Metadata/*")}
    is_marked = metadata.get("hdi_isfolder", "").lower() == "true" and not length_of(blob)
    return is_marked or blob.findtext("Properties/ResourceType") == "directory"


def _statistics(blob: Element) -> FileStatistics:
    modified = parsedate_to_datetime(blob.findtext("Properties/Last-Modified", ""))
    return FileStatistics(
        length=length_of(blob),
        mtime_nsec=int(modified.timestamp()) * 10**9,
        is_directory=False,
        version=blob.findtext("Properties/Etag", "").strip('"'),
        checksums=from_base64(
            md5=is_block_blob(blob) * blob.findtext("Properties/Content-MD5", "")
        ),
    )
