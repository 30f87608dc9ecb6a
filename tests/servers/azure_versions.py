"""Blob versioning, which Azurite lacks, as a proxy in front of it.

It follows the service's description: a write makes a version whose id is its time, and a deletion
only leaves the blob without a current version.
"""

import re
from datetime import UTC, datetime
from email.utils import format_datetime
from typing import NamedTuple
from urllib.parse import unquote, urlsplit
from xml.sax.saxutils import escape

from tests.servers import proxy

_PAGE = 3


class Version(NamedTuple):
    id: str
    content: bytes
    headers: dict


class Versioning:
    """Inject it into a proxy as the fault for every exchange."""

    def __init__(self, server):
        self.server, self.is_on = server, True
        self.versions, self.current = {}, {}

    def __call__(self, exchange):
        container, _, name = unquote(urlsplit(exchange.target).path).split("/", 2)[2].partition("/")
        if "versions" in exchange.query.get("include", ""):
            return self._list(exchange)
        if "versionid" in exchange.query:
            return self._read(exchange, name)
        if "x-ms-copy-source" in exchange.headers:  # Azurite cannot fetch it from here.
            return proxy.answer(403, "CannotVerifyCopySource")(exchange)
        status, headers, body = exchange.forward()
        if status == 202 and exchange.method == "DELETE":
            self.current.pop(name, None)
        elif status == 201 and exchange.query.get("comp") != "block" and self.is_on:
            self._keep(container, name)
        exchange.reply(status, headers, body)

    def _keep(self, container, name):
        blob = self.server.blob(container, name).download_blob()
        headers = {f"x-ms-meta-{k}": v for k, v in blob.properties.metadata.items()} | {
            "ETag": blob.properties.etag,
            "Last-Modified": format_datetime(blob.properties.last_modified.astimezone(UTC), True),
            "x-ms-blob-type": "BlockBlob",
        }
        self.current[name] = id = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%f}0Z"
        self.versions.setdefault(name, []).append(Version(id, blob.readall(), headers))

    def _read(self, exchange, name):
        found = [v for v in self.versions.get(name, ()) if v.id == exchange.query["versionid"]]
        if not found:
            return proxy.answer(404, "BlobNotFound")(exchange)
        ((id, content, headers),) = found
        headers = headers | {"x-ms-version-id": id}
        if exchange.query.get("comp") == "blocklist":
            return exchange.reply(200, headers, b"<BlockList><CommittedBlocks/></BlockList>")
        if exchange.method == "HEAD":
            return exchange.reply(200, headers | {"Content-Length": len(content)})
        first, last = map(int, re.findall(r"\d+", exchange.headers["Range"]))
        headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
        exchange.reply(206, headers, content[first : last + 1])

    def _list(self, exchange):
        prefix, rows = exchange.query.get("prefix", ""), []
        for name in sorted(each for each in self.versions if each.startswith(prefix)):
            if "delimiter" in exchange.query and (end := name.find("/", len(prefix))) >= 0:
                rows.append(f"<BlobPrefix><Name>{escape(name[: end + 1])}</Name></BlobPrefix>")
            else:
                rows += (self._row(name, each) for each in self.versions[name])
        rows = list(dict.fromkeys(rows))
        end = int(exchange.query.get("marker", 0)) + _PAGE
        page = f"<Blobs>{''.join(rows[end - _PAGE : end])}</Blobs>"
        page += f"<NextMarker>{end if rows[end:] else ''}</NextMarker>"
        headers = {"Content-Type": "application/xml"}
        exchange.reply(200, headers, f"<EnumerationResults>{page}</EnumerationResults>".encode())

    def _row(self, name, version):
        current = "<IsCurrentVersion>true</IsCurrentVersion>" * (
            self.current.get(name) == version.id
        )
        folder = "<hdi_isfolder>true</hdi_isfolder>" * ("x-ms-meta-hdi_isfolder" in version.headers)
        return (
            f"<Blob><Name>{escape(name)}</Name><VersionId>{version.id}</VersionId>{current}"
            f"<Properties><Last-Modified>{version.headers['Last-Modified']}</Last-Modified>"
            f"<Etag>{version.headers['ETag'][1:-1]}</Etag>"
            f"<Content-Length>{len(version.content)}</Content-Length></Properties>"
            f"<Metadata>{folder}</Metadata></Blob>"
        )
