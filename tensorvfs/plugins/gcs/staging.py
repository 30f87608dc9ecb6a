"""Staging objects: composing the real one from them, and whether a bucket makes that free."""

from __future__ import annotations

import json
from contextlib import suppress

from tensorvfs.filesystem_api import FileStatistics, paths
from tensorvfs.filesystem_api.errors import OpError, PermissionDeniedError
from tensorvfs.plugins.gcs.client import API, GCSClient, resource
from tensorvfs.plugins.gcs.objects import JSON, delete, new_object, outcome, parameters
from tensorvfs.plugins.object_store.attributes import Attributes
from tensorvfs.plugins.object_store.client import StoreRequest
from tensorvfs.plugins.object_store.store import Condition, Key

_BILLED_FOR_MONTHS = "NEARLINE", "COLDLINE", "ARCHIVE"
_UNTOLD = 400, 403, 404, 405, 501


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


class Composition:
    """The step from a staging object to the real one, after ``base`` if there is one."""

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

    def clean_up(self) -> None:
        with suppress(OpError):  # Left behind, it is listed as an unfinished write.
            delete(self._client, self.staging)
