"""Credentials, settings, addresses and signatures, from botocore, where s3fs gets them too.

Its requests are bypassed: they add a layer of retries, and need the GIL for every few bytes.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import botocore.session
from botocore import exceptions
from botocore.auth import S3SigV4Auth, S3SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials, ReadOnlyCredentials

from tensorvfs.base.forks import ForkSafeLock, PerProcess
from tensorvfs.filesystem_api import Options
from tensorvfs.filesystem_api.errors import InvalidArgumentError, OpError, UnauthenticatedError
from tensorvfs.plugins.http.retries import Transient
from tensorvfs.plugins.object_store.options import checked_endpoint

_HOW_TO_SIGN_IN = (
    "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or the option s3.profile, or s3.anonymous "
    "for a public bucket"
)
_UNSIGNED_BODY = Config(s3={"payload_signing_enabled": False})  # TLS and a checksum protect it.
_PLAIN_BUCKET = re.compile(r"(?=.{3,63}$)[a-z0-9]+(-[a-z0-9]+)*")  # Special kinds have "--".
_PLAIN_REGION = re.compile(r"(af|ap|ca|eu|il|me|mx|sa|us)-[a-z]+-[0-9]+")


class Address(NamedTuple):
    """Where a bucket is, and what its requests are signed for."""

    url: str
    region: str
    service: str


class _Resolved(Exception):
    """Stops a call of botocore's once its address is known."""


class S3Account(PerProcess):
    """Finds nothing before it is first asked."""

    def __init__(self, options: Options) -> None:
        if bool(options["access_key_id"]) != bool(options["secret_access_key"]):
            raise InvalidArgumentError(
                "options 'access_key_id' and 'secret_access_key' go together"
            )
        self._options = options
        self.advice = _HOW_TO_SIGN_IN
        """What to do if signing in fails. A profile that is named beats the variables."""
        if options["profile"] and not (options["access_key_id"] or options["anonymous"]):
            self.advice = f"check the credentials of the profile {options['profile']!r}"
        self._endpoint = checked_endpoint(options["endpoint"])
        self._lock = ForkSafeLock()
        self._addresses: dict[tuple[str, str | None], Address] = {}
        self.secrets: tuple[str | None, ...] = ()
        """The keys that were used last."""
        self.has_worked = False
        """Whether a request went through. Until then, waiting is unlikely to cure a refusal."""
        super().__init__()

    def _renew(self) -> None:
        self._session: Any = None
        self._credentials: Any = None  # What renews them holds a lock, and connections.
        self._resolvers: dict[str | None, Any] = {}

    def address(self, bucket: str, region: str | None = None) -> Address:
        """Return a bucket's address, in the region given or else the configured one."""
        if (bucket, region) not in self._addresses:
            with self._lock, self._afresh_after_failure(), _explained(self.advice):
                found = self._plain_address(bucket, region) or self._resolve(bucket, region)
                self._addresses[bucket, region] = found
        return self._addresses[bucket, region]

    def keys(self) -> ReadOnlyCredentials:
        """Return keys that have not expired, as far as is known."""
        try:
            with _explained(self.advice):
                keys = (self._credentials or self._find_credentials()).get_frozen_credentials()
        except UnauthenticatedError as error:
            if self.has_worked:  # What renews them may be back in a moment.
                raise Transient(error) from None
            raise
        self.secrets = keys.access_key, keys.secret_key, keys.token
        if not all(each.isprintable() for each in self.secrets if each):
            raise UnauthenticatedError("a key or token holds a line break or control character")
        return keys

    def renew(self, refused: str | None, is_expired: bool) -> bool:
        """Read the keys again after a refusal, and tell whether another attempt is worthwhile."""
        if not self._credentials or self._options["access_key_id"]:
            return False
        with self._lock:
            old, new = self._credentials, None
            with suppress(OpError), _explained(self.advice):
                if _secret(old) == refused:
                    self._session = None
                    new = self._settings().get_credentials()
                    # Another source would be another identity.
                    self._credentials = new if new and new.method == old.method else old
                if _secret(self._credentials) != refused:
                    return self.has_worked or is_expired
        is_half_written = not new and old.method in ("shared-credentials-file", "config-file")
        return (is_expired or is_half_written) and self.has_worked and bool(old.method != "env")

    def setting(self, name: str) -> str | None:
        """Return a setting of the AWS tools, from its variable or the profile."""
        with self._lock, self._afresh_after_failure(), _explained(self.advice):
            value: str | None = self._settings().get_config_variable(name)
        return value

    def _settings(self) -> Any:
        if self._session is None:
            self._session = botocore.session.Session(profile=self._options["profile"])
        return self._session

    @contextmanager
    def _afresh_after_failure(self) -> Iterator[None]:
        """A profile or keys that are missing may be there next time, unseen by this session."""
        try:
            yield
        except BaseException:
            self._session = None
            raise

    def _find_credentials(self) -> Any:
        key, secret, token = (
            (self._options[name] or "").strip() or None
            for name in ("access_key_id", "secret_access_key", "session_token")
        )
        with self._lock, self._afresh_after_failure():
            if not self._credentials:
                self._credentials = (
                    Credentials(key, secret, token) if key else self._settings().get_credentials()
                )
            if not self._credentials:
                raise UnauthenticatedError(f"no credentials were found; {self.advice}")
        return self._credentials

    def _plain_address(self, bucket: str, region: str | None) -> Address | None:
        """Return the address if no setting or name is unusual. Asking botocore takes 0.1 s."""
        settings, setting = self._settings(), self._settings().get_config_variable
        if (
            not _PLAIN_BUCKET.fullmatch(bucket)
            or self._options["addressing"] == ("virtual" if self._endpoint else "path")
            or any(map(setting, ("s3", "use_fips_endpoint", "use_dualstack_endpoint")))
            or setting("defaults_mode") != "legacy"
        ):
            return None
        region = region or self._options["region"] or setting("region") or None
        if self._endpoint:
            is_plain = not region or _PLAIN_REGION.fullmatch(region) or region == "auto"
            url = f"{self._endpoint}/{bucket}"
        else:
            is_elsewhere = {"endpoint_url", "services"} & settings.get_scoped_config().keys()
            is_elsewhere |= {"AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"} & os.environ.keys()
            is_plain = not is_elsewhere and (not region or _PLAIN_REGION.fullmatch(region))
            host = "s3" if region in (None, "us-east-1") else f"s3.{region}"
            url = f"https://{bucket}.{host}.amazonaws.com"
        return Address(url, region or "us-east-1", "s3") if is_plain else None

    def _resolve(self, bucket: str, region: str | None) -> Address:
        client = self._resolvers.get(region) or self._make_resolver(region)
        try:
            client.head_bucket(Bucket=bucket) if bucket else client.list_buckets()
        except _Resolved as resolved:
            url, context = resolved.args
        if context.get("auth_type") not in (None, "v4", "s3v4", "none"):
            raise InvalidArgumentError(
                f"{bucket} is a directory bucket or another unsupported kind"
            )
        signing = context.get("signing", {})
        return Address(
            url.rstrip("/"),
            signing.get("region") or client.meta.region_name,
            signing.get("signing_name", "s3"),
        )

    def _make_resolver(self, region: str | None) -> Any:
        """Return a client that works out where a call would go, and sends nothing."""

        def stop(params: dict[str, Any], context: dict[str, Any], **_: object) -> None:
            raise _Resolved(params["url"], context)

        style = self._options["addressing"]
        client = self._resolvers[region] = self._settings().create_client(
            "s3",
            region_name=region or self._options["region"],
            endpoint_url=self._endpoint,
            verify=True,  # Or it would refuse an empty AWS_CA_BUNDLE.
            aws_access_key_id="unused",
            aws_secret_access_key="unused",
            config=Config(s3={"addressing_style": style} if style else None),
        )
        client.meta.events.register("before-call.s3", stop)
        return client


def sign(
    keys: ReadOnlyCredentials, address: Address, method: str, url: str, headers: dict[str, str]
) -> dict[str, str]:
    """Return the headers with a signature."""
    request = AWSRequest(method, url, headers)
    request.context["client_config"] = _UNSIGNED_BODY
    S3SigV4Auth(keys, address.service, address.region).add_auth(request)
    return dict(request.headers.items())


def presign(keys: ReadOnlyCredentials, address: Address, url: str, seconds: int) -> str:
    """Return the URL with a signature for downloads."""
    request = AWSRequest("GET", url)
    S3SigV4QueryAuth(keys, address.service, address.region, seconds).add_auth(request)
    return str(request.url)


def _secret(credentials: Credentials) -> str:
    keys = credentials.get_frozen_credentials()
    return str(keys.token or keys.secret_key)


@contextmanager
def _explained(advice: str) -> Iterator[None]:
    try:
        yield
    except OpError:
        raise
    except (exceptions.ProfileNotFound, exceptions.ConfigParseError) as error:
        raise InvalidArgumentError(f"{error}; check s3.profile (AWS_PROFILE)") from None
    except (exceptions.InvalidRegionError, exceptions.ParamValidationError) as error:
        raise InvalidArgumentError(str(error)) from None
    except (
        exceptions.BotoCoreError,
        exceptions.ClientError,
        OSError,
        RuntimeError,
        ValueError,
    ) as error:
        raise UnauthenticatedError(f"cannot sign in ({error}); {advice}") from None
