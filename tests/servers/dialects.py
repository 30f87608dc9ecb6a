"""Proxy faults that give a server the rules of another service."""

import gzip
import re
from collections import defaultdict

from tests.servers.proxy import answer, pass_on


def hide_missing_keys(exchange):
    """Amazon denies a missing key to whoever may not list the bucket."""
    status, headers, body = exchange.forward()
    if status == 404 and not exchange.query and exchange.method in ("GET", "HEAD"):
        return answer(403, "AccessDenied")(exchange)
    return exchange.reply(status, headers, body)


def ceph(exchange):
    """Ceph and DigitalOcean Spaces compare a change's ``If-Match`` with the bare ETag."""
    wanted = exchange.headers.get("If-Match")
    if wanted and exchange.method not in ("GET", "HEAD"):
        if wanted.startswith('"'):
            return answer(412, "PreconditionFailed")(exchange)
        exchange.headers.replace_header("If-Match", f'"{wanted}"')
    return pass_on(exchange)


def backblaze(exchange):
    """B2 refuses a condition on any change."""
    is_conditional = "If-Match" in exchange.headers or "If-None-Match" in exchange.headers
    is_refused = is_conditional and exchange.method not in ("GET", "HEAD")
    return (answer(501, "NotImplemented") if is_refused else pass_on)(exchange)


def knows_no_crc(exchange):
    """Stores from before 2025 refuse the headers of the newer checksums."""
    for name in exchange.headers:
        if name.lower().startswith("x-amz-checksum-"):
            message = f"Unsupported header '{name}' received for this API call."
            return answer(400, "InvalidArgument", message=message)(exchange)
    return pass_on(exchange)


def repeat(exchange):
    """A load balancer that retries: the server gets a request twice, and we its second answer."""
    exchange.forward()
    pass_on(exchange)


class R2:
    """Cloudflare's store: parts of one size, no pin on a copied part, and gzip on the way out."""

    def __init__(self):
        self._sizes = defaultdict(dict)

    def __call__(self, exchange):
        if refusal := self._refusal(exchange):
            return answer(*refusal, {"Server": "cloudflare"})(exchange)
        status, headers, body = exchange.forward()
        headers["Server"] = "cloudflare"
        if status < 300 and exchange.method in ("GET", "HEAD") and not exchange.query:
            is_stored_so = headers.get("Content-Encoding") == "gzip"
            if is_stored_so != ("gzip" in exchange.headers.get("Accept-Encoding", "")):
                return self._transcode(exchange, is_stored_so)
        return exchange.reply(status, headers, body)

    def _refusal(self, exchange):
        sizes = self._sizes[exchange.query.get("uploadId")]
        if "accept-encoding" in exchange.headers.get("Authorization", ""):
            return 403, "SignatureDoesNotMatch"
        if exchange.headers["x-amz-checksum-type"] == "FULL_OBJECT":  # It has that for CRC-64 only.
            return 501, "NotImplemented"
        if exchange.is_part:
            if "x-amz-copy-source-if-match" in exchange.headers:
                return 501, "NotImplemented"
            copied = re.findall(r"\d+", exchange.headers.get("x-amz-copy-source-range", ""))
            size = int(copied[1]) + 1 - int(copied[0]) if copied else len(exchange.body)
            sizes[int(exchange.query["partNumber"])] = size
        elif exchange.method == "POST" and sizes:
            *others, last = (sizes[number] for number in sorted(sizes))
            if others and (len(set(others)) > 1 or last > others[0]):
                return 400, "InvalidPart"
        return None

    def _transcode(self, exchange, is_stored_so):
        """Send the whole object in the other form. The server behind must not check signatures."""
        del exchange.headers["Range"]
        _, headers, body = exchange.forward()
        kept = {name: headers[name] for name in ("Last-Modified", "Content-Type")}
        kept |= {"Server": "cloudflare", "ETag": f"W/{headers['Etag']}"}
        body = body and (gzip.decompress if is_stored_so else gzip.compress)(body)
        exchange.reply(200, kept | ({} if is_stored_so else {"Content-Encoding": "gzip"}), body)
