"""Where the requests of GCS go, and what its answers mean."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

from tensorvfs.filesystem_api import FileStatistics, Options, errors
from tensorvfs.filesystem_api.errors import OpError
from tensorvfs.plugins.gcs.account import HOW_TO_SIGN_IN, GCSAccount
from tensorvfs.plugins.http.messages import Response
from tensorvfs.plugins.http.retries import Transient
from tensorvfs.plugins.object_store.client import StoreClient, StoreRequest
from tensorvfs.plugins.object_store.multipart import read_xml_error
from tensorvfs.plugins.object_store.options import checked_endpoint
from tensorvfs.plugins.object_store.store import Key

API = "/storage/v1"


def resource(key: Key) -> str:
    """Return the path of an object below the API's, or of a bucket's collection of objects."""
    return f"/b/{key.bucket}/o" + (f"/{quote(key.name, safe='')}" if key.name else "")


class GCSClient(StoreClient):
    """A request with a ``path`` goes to the JSON API, and one without to the XML API."""

    endpoint_variable = "STORAGE_EMULATOR_HOST"
    version_header = "x-goog-generation"

    def __init__(self, options: Options) -> None:
        super().__init__("gs", options)
        universe = os.environ.get("GOOGLE_CLOUD_UNIVERSE_DOMAIN") or "googleapis.com"
        endpoint = checked_endpoint(options["endpoint"]) or f"https://storage.{universe}"
        self._endpoint = endpoint.removesuffix(API)
        self.account = GCSAccount(options, endpoint)
        self.may_stage: dict[str, bool] = {}
        """By bucket, whether a staging object can come and go at no cost."""

    def prepare(self, request: StoreRequest) -> tuple[str, dict[str, str]]:
        headers = dict(request.headers)
        if not self.account.is_anonymous:
            request.secret = self.account.token()
            headers["Authorization"] = f"Bearer {request.secret}"
        if self.options["requester_pays"]:
            payer = self.account.project("gs.requester_pays")
            if request.path:
                request.query = request.query | {"userProject": payer}
            else:
                headers["x-goog-user-project"] = payer
        path = request.path or f"/{request.key.bucket}/{quote(request.key.name)}"
        return self._endpoint + path + request.encoded_query, headers

    def presign(self, key: Key, seconds: int) -> str:
        if self.account.is_anonymous:
            return f"{self._endpoint}/{key.bucket}/{quote(key.name)}"
        is_paid = self.options["requester_pays"]
        query = {"userProject": self.account.project("gs.requester_pays")} if is_paid else {}
        return self.account.presign(self._endpoint, key, seconds, query)

    def _pinned_request(self, key: Key, pinned: FileStatistics) -> StoreRequest:
        query = {"alt": "media", "generation": pinned.version or ""}
        # Unless gzip is accepted, an object stored with it is inflated and its range ignored.
        headers = {"Accept-Encoding": "gzip"}
        return StoreRequest("GET", key, query, f"/download{API}{resource(key)}", headers=headers)

    def secrets(self) -> Iterable[str | None]:
        return [self.account.last_token]

    def read_json(self, response: Response, *required: str) -> dict[str, Any]:
        try:
            document = json.loads(response.body)
        except ValueError:
            document = None
        if not (isinstance(document, dict) and all(name in document for name in required)):
            raise self.malformed("that of the storage API")
        return document

    def interpret(self, request: StoreRequest, response: Response) -> None:
        super().interpret(request, response)
        if response.is_ok:
            return
        if read_xml_error(response) is None:
            try:
                failure = json.loads(response.body)["error"]
                response.message = str(failure["message"])
                response.code = str(failure["errors"][0]["reason"])
            except (ValueError, LookupError, TypeError):
                if response.headers.get("Content-Type").startswith("text/plain"):
                    response.message = response.message or response.body.decode(errors="replace")
        if response.code == "NoSuchBucket":
            raise self.missing_bucket(request)
        if (
            response.status == 401
            and not request.was_refused
            and self.account.distrust(request.secret)
        ):
            request.was_refused = True
            raise Transient(self.error(request, response))
        if response.code == "BadDigest" or "doesn't match calculated" in response.message:
            raise Transient(errors.DataLossError(self.describe(response)))

    def error(self, request: StoreRequest, response: Response) -> OpError:
        reason = self.describe(response)
        if response.status == 401:
            what = (
                "credentials are needed"
                if self.account.is_anonymous
                else "the credentials were refused"
            )
            return errors.UnauthenticatedError(f"{what} ({reason}); {HOW_TO_SIGN_IN}")
        if response.status == 403:
            return errors.PermissionDeniedError(
                f"{reason}; check what these credentials may do, or set gs.credentials_file"
            )
        if response.status == 400 and "requester pays" in response.message.lower():
            return errors.PermissionDeniedError(
                f"{reason}; set the options gs.requester_pays and gs.project"
            )
        if response.status == 404 and not request.key.name:
            return self.missing_bucket(request)
        return super().error(request, response)
