"""Addressing GCS, and understanding its answers."""

from __future__ import annotations

import json
from typing import Any
from urllib.parse import quote

from tensorvfs.filesystem_api import Options, errors
from tensorvfs.filesystem_api.errors import OpError
from tensorvfs.plugins.gcs.account import HOW_TO_SIGN_IN, Account
from tensorvfs.plugins.object_store.client import Client, Request, Response, encode_query
from tensorvfs.plugins.object_store.multipart import read_xml_error
from tensorvfs.plugins.object_store.retries import Transient
from tensorvfs.plugins.object_store.store import Key
from tensorvfs.plugins.object_store.transport import Origin, parse_endpoint

API = "/storage/v1"


def resource(key: Key) -> str:
    """Give the path of an object below the API's, or of a bucket's collection of objects."""
    return f"/b/{key.bucket}/o" + (f"/{quote(key.name, safe='')}" if key.name else "")


class GCSClient(Client):
    """A request with a ``path`` goes to the JSON API, and one without to the XML API."""

    scheme = "gs"
    endpoint_variable = "STORAGE_EMULATOR_HOST"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.origin, root = parse_endpoint(options["endpoint"])
        self._root = root.removesuffix(API)
        self._account = Account(options, is_encrypted=self.origin.scheme == "https")

    def secrets(self) -> list[str | None]:
        return [self._account.token]

    def project(self, purpose: str) -> str:
        if project := self.retry(self._account.project, self.backoff()):
            return project
        raise errors.InvalidArgumentError(
            f"{purpose} needs the option gs.project (GOOGLE_CLOUD_PROJECT)"
        )

    def billing(self) -> dict[str, str]:
        """Give the query that names who pays."""
        if not self.options["requester_pays"]:
            return {}
        return {"userProject": self.project("gs.requester_pays")}

    def prepare(self, request: Request) -> tuple[Origin, str, dict[str, str]]:
        query, headers = request.query, request.headers | self._account.headers()
        if request.path:
            query = query | self.billing()
        elif billing := self.billing():
            headers["x-goog-user-project"] = billing["userProject"]
        path = request.path or f"/{request.key.bucket}/{quote(request.key.name)}"
        return self.origin, self._root + path + encode_query(query), headers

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
                if response.headers.get_content_type() == "text/plain":
                    response.message = response.message or response.body.decode(errors="replace")
        if response.code == "NoSuchBucket":
            raise self.missing_bucket(request.key.bucket, self.origin)
        if response.status == 401 and request.attempts == 1 and self._account.distrust_token():
            raise Transient(self.error(request, response))
        if response.code == "BadDigest" or "doesn't match calculated" in response.message:
            raise Transient(errors.DataLossError(self.describe(response)))

    def error(self, request: Request, response: Response) -> OpError:
        reason = self.describe(response)
        if response.status == 401:
            what = (
                "credentials are needed"
                if self._account.is_anonymous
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
            return self.missing_bucket(request.key.bucket, self.origin)
        return super().error(request, response)
