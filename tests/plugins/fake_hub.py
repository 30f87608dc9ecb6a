"""The part of Hugging Face's Hub that its own client needs in order to list and read a model."""

import hashlib
import json
import re
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

from tests.servers.web import Handler, serving

_ROUTE = re.compile(
    r"/(?:api/models/)?(?P<repo>[^/]+/[^/]+)(?:/(?P<verb>\w+)/(?P<revision>[^/]+)/?(?P<name>.*))?"
)


@contextmanager
def hub(folder, seen=None, limits=None):
    """Serve each ``owner/model`` below a folder at ``main``. One named ``gated`` wants a token.

    A file lies on another server, at an address that is signed for the range that came with the
    request, if one did. ``seen`` gets each request's kind and headers. Each of ``limits`` is the
    ``RateLimit`` with which one request is refused.
    """
    seen = [] if seen is None else seen

    class Cdn(Handler):
        def answer(self, body):
            seen.append(("cdn", self.headers))
            name, _, signed = self.path.partition("?")
            if signed not in ("", self.headers["Range"]):
                return self.reply(403, {}, b"")
            if not (file := folder / unquote(name[1:])).is_file():
                return self.reply(404, {}, b"")
            content = file.read_bytes()
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            part = content[first : last + 1]
            span = f"{first}-{first + len(part) - 1}" if part else "*"
            headers = {"Content-Range": f"bytes {span}/{len(content)}"}
            if file.name != "untagged":
                headers["ETag"] = f'"{hashlib.sha256(content).hexdigest()}"'
            return self.reply(206 if part else 416, headers, part)

    class Hub(Handler):
        def answer(self, body):
            if limits:
                return self.reply(429, {"RateLimit": limits.pop()}, b"{}")
            route = _ROUTE.fullmatch(urlsplit(self.path).path)
            if not route or not (repo := folder / route["repo"]).is_dir():
                return self.refuse(404, "RepoNotFound")
            seen.append((route["verb"], self.headers))
            if route["revision"] not in (None, "main"):
                return self.refuse(404, "RevisionNotFound")
            place = repo / unquote(route["name"] or "")
            if route["verb"] in (None, "revision"):
                return self.reply(200, {}, json.dumps({"id": route["repo"]}).encode())
            if route["verb"] == "tree" and place.is_dir():
                entries = [_describe(each, repo) for each in place.iterdir()]
                return self.reply(200, {}, json.dumps(entries).encode())
            if route["verb"] != "resolve" or not place.is_file():
                return self.refuse(404, "EntryNotFound")
            if repo.name == "gated" and self.headers["Authorization"] != "Bearer sesame-token":
                return self.refuse(403, "GatedRepo")
            target = f"{cdn}/{route['repo']}/{route['name']}?{self.headers.get('Range', '')}"
            return self.reply(302, {"Location": target}, b"")

        def refuse(self, status, code):
            self.reply(status, {"X-Error-Code": code}, b"{}")

    with serving(Cdn) as cdn, serving(Hub) as endpoint:
        yield endpoint


def _describe(path, repo):
    content = path.read_bytes() if path.is_file() else b""
    return {
        "type": "file" if path.is_file() else "directory",
        "path": path.relative_to(repo).as_posix(),
        "size": len(content),
        "oid": hashlib.sha1(content).hexdigest(),
    }
