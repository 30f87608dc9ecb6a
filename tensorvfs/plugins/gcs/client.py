"""What the answers of GCS mean."""

from __future__ import annotations

import json
from typing import Any
from urllib.parse import quote

from tensorvfs.filesystem_api import Options, errors
from tensorvfs.filesystem_api.errors import OpError
from tensorvfs.plugins.gcs.transport import HOW_TO_SIGN_IN, GCSTransport
from tensorvfs.plugins.object_store.client import Client, Response
from tensorvfs.plugins.object_store.multipart import read_xml_error
from tensorvfs.plugins.object_store.retries import Transient
from tensorvfs.plugins.object_store.store import Key
from tensorvfs.plugins.object_store.transport import Request


def resource(key: Key) -> str:
    """Give the path of an object below the API's, or of a bucket's collection of objects."""
    return f"/b/{key.bucket}/o" + (f"/{quote(key.name, safe='')}" if key.name else "")


class GCSClient(Client):
    scheme = "gs"
    endpoint_variable = "STORAGE_EMULATOR_HOST"

    def __init__(self, options: Options) -> None:
        self.transport = GCSTransport(options)
        super().__init__(self.transport)

    def read_json(self, response: Response, *required: str) -> dict[str, Any]:
        try:
            document = json.loads(response.body)
        except ValueError:
            document = None
        if not (isinstance(document, dict) and all(name in document for name in required)):
            raise self.malformed("that of the storage API")
        return document

    def interpret(self, request: Request, response: Response) -> None:
        if response.is_ok:
            return
        if read_xml_error(response) is None:
            try:
                failure = json.loads(response.body)["error"]
                response.message = str(failure["message"])
                response.code = str(failure["errors"][0]["reason"])
            except (ValueError, LookupError, TypeError):
                if response.headers.get("Content-Type", "").startswith("text/plain"):
                    response.message = response.message or response.body.decode(errors="replace")
        if response.code == "NoSuchBucket":
            raise self.missing_bucket(request)
        if response.status == 401 and request.attempts == 1 and self.transport.distrust_token():
            raise Transient(self.error(request, response))
        if response.code == "BadDigest" or "doesn't match calculated" in response.message:
            raise Transient(errors.DataLossError(self.describe(response)))

    def error(self, request: Request, response: Response) -> OpError:
        reason = self.describe(response)
        if response.status == 401:
            what = (
                "credentials are needed"
                if self.transport.is_anonymous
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
