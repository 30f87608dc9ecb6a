"""The requests of GCS on one whole object, and what every way to publish one shares."""

from __future__ import annotations

import json
from contextlib import AbstractContextManager, suppress
from typing import Any

from tensorvfs.base import checksums
from tensorvfs.filesystem_api import FileStatistics, paths
from tensorvfs.filesystem_api.errors import AbortedError, OpError, PermissionDeniedError
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.plugins.gcs import attributes
from tensorvfs.plugins.gcs.client import API, GCSClient, resource
from tensorvfs.plugins.http.messages import Response
from tensorvfs.plugins.object_store.attributes import Attributes
from tensorvfs.plugins.object_store.client import StoreRequest
from tensorvfs.plugins.object_store.store import Condition, Key

JSON = {"Content-Type": "application/json; charset=UTF-8"}

_BILLED_FOR_MONTHS = "NEARLINE", "COLDLINE", "ARCHIVE"
_UNTOLD = 400, 403, 404, 405, 501


def describe(client: GCSClient, key: Key) -> dict[str, Any] | None:
    """Return an object's resource, or None if it is missing."""
    if key.version_id and not key.version_id.isdecimal():
        return None
    query = {"generation": key.version_id} if key.version_id else {}
    response = client.call(StoreRequest("GET", key, query, API + resource(key)), accept=(404,))
    if not response.is_ok:
        return None
    found = client.read_json(response, "size", "generation", "updated")
    # An emulator may ignore the generation.
    return found if key.version_id in ("", str(found["generation"])) else None


def delete(client: GCSClient, key: Key, version: str | None = None) -> None:
    query = {"ifGenerationMatch": version} if version else {}
    request = StoreRequest("DELETE", key, query, API + resource(key))
    client.call(request, accept=(404, 412) if version else (404,))


def put(client: GCSClient, key: Key, data: Bytes, condition: Condition) -> str:
    """Write an object in one request."""
    fields = new_object(key, condition) | {
        "crc32c": checksums.to_base64(checksums.compute("crc32c", data))
    }
    boundary = condition.write_id  # Random, so no content holds it.
    opening = (
        f"--{boundary}\r\nContent-Type: {JSON['Content-Type']}\r\n\r\n{json.dumps(fields)}\r\n"
        f"--{boundary}\r\nContent-Type: {condition.attributes.content_type}\r\n\r\n"
    )
    request = StoreRequest(
        "POST",
        Key(key.bucket, ""),
        {"uploadType": "multipart", **parameters(condition)},
        headers={"Content-Type": f"multipart/related; boundary={boundary}"},
        body=b"".join([opening.encode(), data, f"\r\n--{boundary}--".encode()]),
        path=f"/upload{API}/b/{key.bucket}/o",
    )
    return outcome(client, key, condition, client.call(request, accept=(412,)))


def hash_header(crc: str | None) -> dict[str, str]:
    return {"x-goog-hash": f"crc32c={checksums.to_base64(crc)}"} if crc else {}


def new_object(key: Key, condition: Condition) -> dict[str, Any]:
    write_id = condition.write_id if condition else None
    return {"name": key.name, **attributes.resource_fields(condition.attributes, write_id)}


def parameters(condition: Condition, **names: str) -> dict[str, str]:
    return _preconditions(condition) | attributes.parameters(condition.attributes, **names)


def _preconditions(condition: Condition) -> dict[str, str]:
    if condition.version is None:
        return {"ifGenerationMatch": "0"} if condition.absent else {}
    if not condition.version.isdecimal() or not int(condition.version):
        raise condition.failure()  # No object has such a version, and 0 would mean "absent".
    return {"ifGenerationMatch": condition.version}


def outcome(client: GCSClient, key: Key, condition: Condition, response: Response) -> str:
    """Return the version that a publishing request made, or raise why it made none."""
    if response.is_ok:
        return str(client.read_json(response, "generation")["generation"])
    with suppress(PermissionDeniedError):  # A retry, ours or a proxy's, may have met its own work.
        if version := version_if_ours(client, key, condition.write_id):
            return version
    if response.status == 412 and condition:
        raise condition.failure()
    raise AbortedError(f"the upload cannot be finished: {client.describe(response)}")


def version_if_ours(client: GCSClient, key: Key, write_id: str) -> str | None:
    stored = describe(client, key)
    if stored and (stored.get("metadata") or {}).get(attributes.WRITE_ID) == write_id:
        return str(stored["generation"])
    return None


# Staging objects: composing the real one from them, and whether a bucket makes that free


def is_free(client: GCSClient, beside: Key, condition: Condition) -> bool:
    """Tell whether a staging object can be deleted, and is then billed no further."""
    if (condition.attributes.storage_class or "").upper() in _BILLED_FOR_MONTHS:
        return False
    if beside.bucket not in client.may_stage:
        client.may_stage[beside.bucket] = _ask(client, beside)
    return client.may_stage[beside.bucket]


def _ask(client: GCSClient, beside: Key) -> bool:
    """Find out without writing, since an object that cannot be deleted would stay."""
    query = {"fields": "retentionPolicy,defaultEventBasedHold,storageClass"}
    request = StoreRequest("GET", Key(beside.bucket, ""), query, f"{API}/b/{beside.bucket}")
    response = client.call(request, accept=_UNTOLD)
    bucket = client.read_json(response) if response.is_ok else {}
    if bucket.get("retentionPolicy") or bucket.get("defaultEventBasedHold"):
        return False
    if bucket.get("storageClass") in _BILLED_FOR_MONTHS:
        return False
    unused = beside.parent.plus(paths.staging_path(""))
    request = StoreRequest("DELETE", unused, path=API + resource(unused))
    return client.call(request, accept=_UNTOLD).status != 403


class Composition(AbstractContextManager[object]):
    """The step from a staging object to the real one, after ``base`` if there is one.

    Leaving its ``with`` block deletes the staging object.
    """

    def __init__(
        self,
        client: GCSClient,
        key: Key,
        condition: Condition,
        base: FileStatistics | None,
        staging: str = "",
    ) -> None:
        self._client = client
        self._key = key
        self._condition = condition
        self._base = base
        self.staging = key.parent.plus(staging or paths.staging_path(""))
        self.staging_attributes = Attributes(
            content_type="application/octet-stream",
            kms_key_id=condition.attributes.kms_key_id,
            storage_class=condition.attributes.storage_class,  # All sources need the same.
        )

    def compose(self) -> str:
        if not self._base:  # The base would count as a source to delete.
            # Deleted so, the staging object skips soft delete, which would bill it for a week.
            with suppress(PermissionDeniedError):
                return self._compose(deleteSourceObjects=True)
            self._client.may_stage[self._key.bucket] = False  # This one will have to stay.
        return self._compose()

    def _compose(self, **asked: object) -> str:
        key, condition = self._key, self._condition
        sources = [{"name": self.staging.name}]
        if self._base:
            sources.insert(0, {"name": key.name, "generation": self._base.version or ""})
        asked |= {"sourceObjects": sources, "destination": new_object(key, condition)}
        body, path = json.dumps(asked).encode(), f"{API}{resource(key)}/compose"
        query = parameters(condition, acl="destinationPredefinedAcl")
        request = StoreRequest("POST", key, query, path, headers=JSON, body=body, is_slow=True)
        response = self._client.call(request, accept=(404, 412))
        if response.status == 404 and self._base:  # That version of it is gone.
            response.status = 412
        return outcome(self._client, key, condition, response)

    def __exit__(self, *exception: object) -> None:
        with suppress(OpError):  # Left behind, it is listed as an unfinished write.
            delete(self._client, self.staging)
