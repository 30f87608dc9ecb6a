"""What the fake GCS holds, and the rules for changing it."""

import base64
import bisect
import hashlib
import itertools
import json
import threading
from dataclasses import dataclass, field
from datetime import UTC, datetime

import google_crc32c

_SETTABLE = (
    *("cacheControl", "contentDisposition", "contentEncoding", "contentLanguage", "contentType"),
    *("acl", "kmsKeyName", "metadata", "storageClass"),
)
_ACLS = "bucketOwnerFullControl", "bucketOwnerRead", "private", "projectPrivate", "publicRead"


def now():
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def json_reply(document, status=200):
    return status, {"Content-Type": "application/json"}, json.dumps(document).encode()


def crc_of(content):
    return base64.b64encode(google_crc32c.value(bytes(content)).to_bytes(4)).decode()


def check_crc(claimed, content):
    actual = crc_of(content)
    if claimed not in (None, actual):
        message = f'Provided CRC32C "{claimed}" doesn\'t match calculated CRC32C "{actual}".'
        raise Refusal(400, "invalid", message, "BadDigest")


class Refusal(Exception):
    def __init__(self, status, reason, message, xml_code=None):
        self.status, self.reason, self.message, self.xml_code = status, reason, message, xml_code

    def reply(self, as_json):
        if as_json:
            error = {
                "code": self.status,
                "message": self.message,
                "errors": [{"reason": self.reason}],
            }
            return json_reply({"error": error}, self.status)
        fields = f"<Code>{self.xml_code or self.reason}</Code><Message>{self.message}</Message>"
        if self.status == 403:
            fields = "<Code>AccessDenied</Code><Message>Access denied.</Message>"
            fields += f"<Details>{self.message}</Details>"
        return self.status, {"Content-Type": "application/xml"}, f"<Error>{fields}</Error>".encode()


@dataclass
class Call:
    query: dict
    headers: object
    body: bytes

    def allow(self, *names):
        if unknown := set(self.query) - {"userProject", *names}:
            raise Refusal(400, "invalid", f"Unknown parameters: {sorted(unknown)}")

    def attributes(self, key="kmsKeyName", acl="predefinedAcl"):
        """Give the fields that a call sets through its query, under its own names for them."""
        names = {"kmsKeyName": key, "acl": acl}
        return {field: self.query[name] for field, name in names.items() if name in self.query}


@dataclass
class Stored:
    content: bytes
    resource: dict


@dataclass
class Bucket:
    objects: dict = field(default_factory=dict)
    names: list = field(default_factory=list)
    is_versioned: bool = False
    noncurrent: list = field(default_factory=list)

    def retire(self, stored, time):
        if self.is_versioned:
            self.noncurrent.append(Stored(stored.content, stored.resource | {"timeDeleted": time}))

    def generations(self):
        every = [*self.noncurrent, *self.objects.values()]
        return sorted(every, key=lambda each: (each.resource["name"], each.resource["generation"]))


class State:
    """Tests may read and set all of this."""

    def __init__(self):
        self.endpoint = None
        self.lock = threading.RLock()
        self.buckets = {}
        self.sessions = {}
        self.uploads = {}
        self.page_size = 1000
        self.rewrite_step = 4 << 20
        self.most_kept_of_a_chunk = None
        self.has_xml_api = True
        self.tokens = None
        """The access tokens that are let in; anyone is, if None."""
        self.payer = None
        """The project that requests must offer to bill."""
        self.held = set()
        """Names that cannot be deleted."""
        self.denied = set()
        """The permissions that the caller lacks, such as ``objects.delete``."""
        self.folder = ""
        """The managed folder that the caller's rights are confined to."""
        self.settings = {}
        """Of the buckets, such as ``retentionPolicy``, under which no object may go."""
        self.soft_deleted = []
        """The size of each object that was deleted or replaced, and is billed for another week."""
        self.demanded_key = None
        """The KMS key that every write must name."""
        self._generations = itertools.count(1_700_000_000_000_000)

    def admit(self, call):
        token = call.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.tokens is not None and token not in self.tokens:
            raise Refusal(401, "authError", f"Invalid Credentials {token}")
        offered = call.query.get("userProject") or call.headers.get("x-goog-user-project")
        if self.payer and offered != self.payer:
            raise Refusal(400, "required", "Bucket is a requester pays bucket but no user project")

    def require(self, *permissions):
        for each in self.denied.intersection(permissions):
            raise Refusal(403, "forbidden", f"The caller does not have storage.{each} access.")

    def require_inside(self, name):
        if not name.startswith(self.folder):
            raise Refusal(403, "forbidden", "The caller has no access outside its folder.")

    def create_bucket(self, name):
        self.buckets.setdefault(name, Bucket())

    def bucket(self, name):
        if name not in self.buckets:
            raise Refusal(404, "notFound", "The specified bucket does not exist.", "NoSuchBucket")
        return self.buckets[name]

    def first_name(self, bucket, start):
        names = self.bucket(bucket).names
        index = bisect.bisect_left(names, start)
        return names[index] if index < len(names) else None

    def find(self, bucket, name, generation=None):
        self.require_inside(name)
        stored = self.bucket(bucket).objects.get(name)
        if stored and generation in (None, stored.resource["generation"]):
            return stored
        for each in self.bucket(bucket).noncurrent:
            if (each.resource["name"], each.resource["generation"]) == (name, generation):
                return each
        raise Refusal(404, "notFound", "No such object.")

    def check_generation(self, bucket, name, wanted):
        stored = self.bucket(bucket).objects.get(name)
        if wanted not in (None, stored.resource["generation"] if stored else "0"):
            raise Refusal(412, "conditionNotMet", "A precondition did not hold.")

    def put(self, bucket, name, content, fields=None, if_generation=None, *, has_md5=True):
        if not 0 < len(name.encode()) <= 1024 or name in (".", "..") or {"\r", "\n"} & set(name):
            raise Refusal(400, "invalid", "The specified object name is not valid.")
        self.require_inside(name)
        with self.lock:
            self.check_generation(bucket, name, if_generation)
            resource = {key: value for key, value in (fields or {}).items() if key in _SETTABLE}
            self._settle_attributes(resource)
            resource |= {"name": name, "size": str(len(content)), "updated": now()}
            resource["timeCreated"] = resource["updated"]
            resource["generation"] = str(next(self._generations))
            resource["crc32c"] = crc_of(content)
            if has_md5:
                resource["md5Hash"] = base64.b64encode(hashlib.md5(content).digest()).decode()
            place = self.bucket(bucket)
            if name not in place.objects:
                bisect.insort(place.names, name)
            else:
                self.check_deletable(name)
                self.soft_deleted.append(len(place.objects[name].content))
                place.retire(place.objects[name], resource["timeCreated"])
            place.objects[name] = Stored(bytes(content), resource)
            return resource

    def _settle_attributes(self, resource):
        key = resource.get("kmsKeyName")
        if self.demanded_key not in (None, key):
            raise Refusal(412, "conditionNotMet", "The bucket's policy demands another key.")
        if key and "/cryptoKeyVersions/" in key:
            raise Refusal(400, "invalid", "A request names a key, not a version of one.")
        if key:
            resource["kmsKeyName"] += "/cryptoKeyVersions/1"
        if resource.get("acl", "private") not in _ACLS:
            raise Refusal(400, "invalid", "There is no such predefined ACL.")
        resource.setdefault("storageClass", "STANDARD")

    def check_deletable(self, name):
        self.require("objects.delete")
        if "retentionPolicy" in self.settings:
            raise Refusal(403, "retentionPolicyNotMet", f"{name} is subject to retention.")

    def delete(self, bucket, name, *, is_hard=False):
        stored = self.find(bucket, name)
        if name in self.held:
            raise Refusal(403, "forbidden", "The object is under a hold.")
        self.soft_deleted += [] if is_hard else [len(stored.content)]
        place = self.bucket(bucket)
        place.retire(stored, now())
        del place.objects[name], place.names[bisect.bisect_left(place.names, name)]

    def keys(self, bucket, prefix):
        """Give the keys below a prefix, relative to it."""
        names = self.bucket(bucket).names
        return [name[len(prefix) :] for name in names if name.startswith(prefix) and name != prefix]

    def delete_all(self, bucket, prefix):
        with self.lock:
            for name in self.keys(bucket, prefix):
                self.held.discard(prefix + name)
                self.delete(bucket, prefix + name)
