"""A strict fake of Google Cloud Storage, for what the emulators ignore.

It has generations, preconditions, paging, 416, rewrite tokens, gzip transcoding, checksums,
batches, resumable sessions and the XML API's multipart uploads. It refuses what it does not know.
"""

import gzip
import json
import re
from contextlib import contextmanager
from email import message_from_bytes
from urllib.parse import parse_qsl, unquote, urlencode

from tests.servers import fake_gcs_uploads
from tests.servers.fake_gcs_state import Call, Refusal, State, json_reply
from tests.servers.programs import BUCKET, environment
from tests.servers.web import Handler, serving

_OBJECT = r"/b/([^/]+)/o/([^/]+)"


def list_buckets(state, call):
    call.allow("project")
    return json_reply({"items": [{"name": name} for name in sorted(state.buckets)]})


def get_bucket(state, call, bucket):
    call.allow("fields")
    state.require("buckets.get")
    state.bucket(bucket)
    return json_reply({"storageClass": "STANDARD"} | state.settings)


def list_objects(state, call, bucket):
    state.require("objects.list")
    if call.query.pop("versions", "") == "true":
        return list_versions(state, call, bucket)
    call.allow("prefix", "delimiter", "maxResults", "pageToken", "fields", "prettyPrint")
    prefix, delimiter = call.query.get("prefix", ""), call.query.get("delimiter")
    state.require_inside(prefix)
    size = min(int(call.query.get("maxResults", 1000)), state.page_size)
    start = bytes.fromhex(call.query.get("pageToken", "")).decode() or prefix
    asked = re.findall(r"\w+", call.query.get("fields", ""))
    items, prefixes, page = [], [], {}
    while (name := state.first_name(bucket, start)) is not None and name.startswith(prefix):
        if len(items) + len(prefixes) == size:
            page["nextPageToken"] = name.encode().hex()
            break
        if delimiter and (end := name.find(delimiter, len(prefix))) >= 0:
            prefixes.append(name[: end + 1])
            start = name[:end] + chr(ord(delimiter) + 1)
        else:
            resource = state.find(bucket, name).resource
            items.append({k: v for k, v in resource.items() if not asked or k in asked})
            start = name + "\0"
    # Empty lists are left out, as the service leaves them out.
    page |= {name: found for name, found in [("items", items), ("prefixes", prefixes)] if found}
    return json_reply(page)


def list_versions(state, call, bucket):
    call.allow("prefix", "delimiter", "pageToken", "fields", "prettyPrint")
    prefix, delimiter = call.query.get("prefix", ""), call.query.get("delimiter")
    state.require_inside(prefix)
    asked, rows = re.findall(r"\w+", call.query["fields"]), []
    for stored in state.bucket(bucket).generations():
        if (name := stored.resource["name"]).startswith(prefix):
            if not delimiter or (end := name.find(delimiter, len(prefix))) < 0:
                rows.append(("items", {k: v for k, v in stored.resource.items() if k in asked}))
            elif ("prefixes", name[: end + 1]) not in rows[-1:]:
                rows.append(("prefixes", name[: end + 1]))
    start = int(call.query.get("pageToken", 0))
    end = start + state.page_size
    page = {"nextPageToken": str(end)} if rows[end:] else {}
    for kind, row in rows[start:end]:
        page.setdefault(kind, []).append(row)
    return json_reply(page)


def get_object(state, call, bucket, name):
    call.allow("alt", "generation")
    state.require("objects.get")
    stored = state.find(bucket, name, call.query.get("generation"))
    if call.query.get("alt") != "media":
        return json_reply(stored.resource)
    content, headers = stored.content, {"x-goog-generation": stored.resource["generation"]}
    if stored.resource.get("contentEncoding") == "gzip":
        if "gzip" not in call.headers.get("Accept-Encoding", ""):
            return 200, headers, gzip.decompress(content)
        headers["Content-Encoding"] = "gzip"
    if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", call.headers.get("Range", ""))):
        return 200, headers, content
    first, last = int(wanted[1]), min(int(wanted[2] or len(content)), len(content) - 1)
    if first > last:
        raise Refusal(416, "requestedRangeNotSatisfiable", "The range cannot be satisfied.")
    headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
    return 206, headers, memoryview(content)[first : last + 1]


def delete_object(state, call, bucket, name):
    call.allow("ifGenerationMatch")
    state.require("objects.delete")
    state.find(bucket, name)
    state.check_deletable(name)
    state.check_generation(bucket, name, call.query.get("ifGenerationMatch"))
    state.delete(bucket, name)
    return 204, {}, b""


def compose(state, call, bucket, name):
    call.allow("ifGenerationMatch", "kmsKeyName", "destinationPredefinedAcl")
    asked = json.loads(call.body)
    if not 1 <= len(asked["sourceObjects"]) <= 32:
        raise Refusal(400, "invalid", "A composition has 1 to 32 sources.")
    sources = [
        state.find(bucket, each["name"], each.get("generation")) for each in asked["sourceObjects"]
    ]
    if len({each.resource["storageClass"] for each in sources}) > 1:
        raise Refusal(400, "invalid", "The sources must have one storage class.")
    content = b"".join(each.content for each in sources)
    fields = asked["destination"] | call.attributes(acl="destinationPredefinedAcl")
    doomed = [each.resource["name"] for each in sources if asked.get("deleteSourceObjects")]
    for each in doomed:
        state.check_deletable(each)
    made = state.put(
        bucket, name, content, fields, call.query.get("ifGenerationMatch"), has_md5=False
    )
    for each in doomed:
        state.delete(bucket, each, is_hard=True)
    return json_reply(made)


def rewrite(state, call, bucket, name, target_bucket, target):
    names = "destinationKmsKeyName", "destinationPredefinedAcl"
    call.allow("sourceGeneration", "rewriteToken", "ifGenerationMatch", *names)
    source = state.find(bucket, name, call.query.get("sourceGeneration"))
    done = int(call.query.get("rewriteToken", "0"), 16) + state.rewrite_step
    if done < len(source.content):
        step = {"rewriteToken": f"{done:x}", "totalBytesRewritten": str(done)}
        return json_reply({"done": False, **step})
    never_kept = "acl", "kmsKeyName", "storageClass"
    kept = {field: value for field, value in source.resource.items() if field not in never_kept}
    fields = (json.loads(call.body) or kept) | call.attributes(*names)
    condition = call.query.get("ifGenerationMatch")
    made = state.put(
        target_bucket, target, source.content, fields, condition, has_md5="md5Hash" in kept
    )
    return json_reply({"done": True, "resource": made})


def batch(state, call):
    call.allow()
    heading = f"Content-Type: {call.headers['Content-Type']}\r\n\r\n".encode()
    parts = message_from_bytes(heading + call.body).get_payload()
    if len(parts) > 100:
        raise Refusal(400, "invalid", "A batch holds at most 100 calls.")
    answers = []
    for part in reversed(parts):  # The order is not promised.
        method, target, _ = part.get_payload().split("\r\n")[0].split(" ")
        # Each call inherits the batch's headers and query.
        target += "?" + urlencode(call.query)
        status, _, body = dispatch(state, method, target, call.headers, b"")
        answers.append(
            f"--batch\r\nContent-Type: application/http\r\n"
            f"Content-ID: <response-{part['Content-ID'][1:-1]}>\r\n\r\n"
            f"HTTP/1.1 {status} Status\r\nContent-Length: {len(body)}\r\n\r\n{body.decode()}\r\n"
        )
    headers = {"Content-Type": "multipart/mixed; boundary=batch"}
    return 200, headers, "".join([*answers, "--batch--\r\n"]).encode()


_ROUTES = [
    ("GET", "/storage/v1/b", list_buckets),
    ("GET", "/storage/v1/b/([^/]+)", get_bucket),
    ("GET", "/storage/v1/b/([^/]+)/o", list_objects),
    ("GET", f"(?:/download)?/storage/v1{_OBJECT}", get_object),
    ("DELETE", f"/storage/v1{_OBJECT}", delete_object),
    ("POST", f"/storage/v1{_OBJECT}/compose", compose),
    ("POST", f"/storage/v1{_OBJECT}/rewriteTo{_OBJECT}", rewrite),
    ("POST", "/batch/storage/v1", batch),
    *fake_gcs_uploads.ROUTES,
]


def dispatch(state, method, target, headers, body):
    path, _, query = target.partition("?")
    call = Call(dict(parse_qsl(query, keep_blank_values=True)), headers, body)
    try:
        state.admit(call)
        for wanted, pattern, serve in _ROUTES:
            if method == wanted and (match := re.fullmatch(pattern, path)):
                with state.lock:
                    return serve(state, call, *map(unquote, match.groups()))
        raise Refusal(400, "invalid", f"No such call: {method} {path}")
    except Refusal as refusal:
        return refusal.reply(as_json="/storage/v1" in path)


@contextmanager
def fake_gcs(tls=None):
    """Run the fake on a thread, and give its ``State``, whose ``endpoint`` is where it listens."""
    state = State()
    state.create_bucket(BUCKET)

    class Service(Handler):
        def answer(self, body):
            self.reply(*dispatch(state, self.command, self.path, self.headers, body))

    with serving(Service, tls) as state.endpoint, environment(STORAGE_EMULATOR_HOST=state.endpoint):
        yield state
