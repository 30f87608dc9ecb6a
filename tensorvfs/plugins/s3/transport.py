"""Credentials, addresses, signatures and connections, from s3fs.

Its calls and botocore's are bypassed: they add two layers of retries, and most of a request's CPU.
All use of their internals is here.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import quote

import s3fs
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    ConfigParseError,
    InvalidRegionError,
    NoCredentialsError,
    ParamValidationError,
    ProfileNotFound,
)

from tensorvfs.filesystem_api import Options
from tensorvfs.filesystem_api.errors import InvalidArgumentError, UnauthenticatedError
from tensorvfs.plugins.object_store.options import checked_endpoint
from tensorvfs.plugins.object_store.transport import Prepared, Request, Transport, encode_query

HOW_TO_SIGN_IN = (
    "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or the option s3.profile, or s3.anonymous "
    "for a public bucket"
)
_UNSIGNED_BODY = Config(s3={"payload_signing_enabled": False})  # TLS and a checksum protect it.


class _Address(NamedTuple):
    url: str
    region: str
    signing_name: str
    proxy: str | None


@dataclass
class _Region:
    """An s3fs instance's client, and the addresses that it has resolved, by bucket."""

    client: Any
    addresses: dict[str, _Address] = field(default_factory=dict)


class S3Transport(Transport):
    def __init__(self, options: Options) -> None:
        if bool(options["access_key_id"]) != bool(options["secret_access_key"]):
            raise InvalidArgumentError(
                "options 'access_key_id' and 'secret_access_key' go together"
            )
        self._endpoint = checked_endpoint(options["endpoint"])
        self._last_keys: Any = None
        self.regions: dict[str, str] = {}
        """Of the buckets that turned out to be elsewhere."""
        super().__init__(options)

    def secrets(self) -> list[str | None]:
        keys = self._last_keys
        return [keys.access_key, keys.secret_key, keys.token] if keys else []

    async def _connect(self, region: str | None) -> _Region:
        options = self.options
        key, secret, token = (
            (options[name] or "").strip() or None
            for name in ("access_key_id", "secret_access_key", "session_token")
        )
        style = {"s3": {"addressing_style": options["addressing"]}} if options["addressing"] else {}
        filesystem = s3fs.S3FileSystem(
            anon=options["anonymous"],
            endpoint_url=self._endpoint,
            key=key,
            secret=secret,
            token=token,
            profile=options["profile"],
            client_kwargs={"region_name": region or options["region"]},
            config_kwargs={"max_pool_connections": 0, **style},  # The callers' threads bound it.
            asynchronous=True,
            skip_instance_cache=True,
        )
        return _Region(await filesystem.set_session())

    async def _disconnect(self, filesystem: _Region) -> None:
        await filesystem.client.close()

    async def prepare(self, request: Request) -> Prepared:
        bucket, name = request.key
        try:
            region = await self._filesystem(self.regions.get(bucket))
            if bucket not in region.addresses:
                region.addresses[bucket] = await _resolve(region.client, bucket)
            address = region.addresses[bucket]
            request.server, request.region = "/".join(address.url.split("/")[:3]), address.region
            path = f"/{quote(name)}" if name or address.url == request.server else ""
            url = address.url + path + encode_query(request.query)
            headers = dict(request.headers)
            if self.options["requester_pays"]:
                headers["x-amz-request-payer"] = "requester"
            if not self.options["anonymous"]:
                headers = await self._sign(region.client, address, request.method, url, headers)
        except NoCredentialsError:
            raise UnauthenticatedError(f"no credentials were found; {HOW_TO_SIGN_IN}") from None
        except (ProfileNotFound, ConfigParseError) as error:
            raise InvalidArgumentError(f"{error}; check s3.profile (AWS_PROFILE)") from None
        except (InvalidRegionError, ParamValidationError) as error:
            raise InvalidArgumentError(str(error)) from None
        except (BotoCoreError, ClientError, RuntimeError, ValueError, OSError) as error:
            raise UnauthenticatedError(f"cannot sign in ({error}); {HOW_TO_SIGN_IN}") from None
        session = await region.client._endpoint.http_session._get_session(address.proxy)
        return Prepared(session, url, headers, address.proxy)

    async def _sign(
        self, client: Any, address: _Address, method: str, url: str, headers: dict[str, str]
    ) -> dict[str, str]:
        signer = await client._request_signer.get_auth_instance(
            address.signing_name, address.region, "s3v4"
        )
        self._last_keys = signer.credentials
        if not all(each.isprintable() for each in self.secrets() if each):
            raise UnauthenticatedError("a key or token holds a line break or control character")
        signed = AWSRequest(method, url, headers)
        signed.context["client_config"] = _UNSIGNED_BODY
        signer.add_auth(signed)
        return dict(signed.headers.items())


async def _resolve(client: Any, bucket: str) -> _Address:
    operation = client.meta.service_model.operation_model("HeadBucket" if bucket else "ListBuckets")
    context: dict[str, Any] = {}
    url, *_ = await client._resolve_endpoint_ruleset(operation, {"Bucket": bucket}, context)
    if context.get("auth_type") not in (None, "v4", "s3v4", "none"):
        raise InvalidArgumentError(f"{bucket} is a directory bucket or another unsupported kind")
    signing = context.get("signing", {})
    return _Address(
        url.rstrip("/"),
        signing.get("region") or client.meta.region_name,
        signing.get("signing_name", "s3"),
        client._endpoint.http_session._proxy_config.proxy_url_for(url),
    )
