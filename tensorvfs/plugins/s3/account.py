"""Who is asking: profiles and credentials. All use of botocore is here."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from botocore import configloader
from botocore.exceptions import BotoCoreError, ClientError, ConfigNotFound

from tensorvfs.filesystem_api import Options
from tensorvfs.filesystem_api.errors import InvalidArgumentError, UnauthenticatedError
from tensorvfs.filesystem_api.locks import ForkSafeLock
from tensorvfs.plugins.object_store.forking import PerProcess
from tensorvfs.plugins.s3.signing import Keys

HOW_TO_SIGN_IN = (
    "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or the option s3.profile, or s3.anonymous "
    "for a public bucket"
)
_KEY_OPTIONS = ("access_key_id", "secret_access_key", "session_token")


def read_profile(options: Options) -> dict[str, Any]:
    """Give the settings of the profile in use, with those for S3 on top."""
    variables = os.environ
    name = (
        options["profile"] or variables.get("AWS_DEFAULT_PROFILE") or variables.get("AWS_PROFILE")
    )
    config, accounts = {}, {}
    try:
        with suppress(ConfigNotFound):
            config = configloader.load_config(variables.get("AWS_CONFIG_FILE", "~/.aws/config"))
        with suppress(ConfigNotFound):
            file = variables.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
            accounts = configloader.raw_config_parse(file)
    except BotoCoreError as error:
        raise InvalidArgumentError(str(error)) from None
    profiles = config.get("profiles", {})
    if name and name not in profiles | accounts:
        known = ", ".join(sorted(profiles | accounts)) or "none"
        raise InvalidArgumentError(
            f"the AWS config files have no profile {name!r} (they have: {known}); check the option "
            "s3.profile (AWS_PROFILE)"
        )
    profile = profiles.get(name or "default", {}) | accounts.get(name or "default", {})
    services = config.get("services", {}).get(profile.get("services"), {})
    return {**profile, **(profile.get("s3") or {}), **(services.get("s3") or {})}


class Account(PerProcess):
    """Keys from the options, or else from wherever the AWS tools would find them."""

    def __init__(self, options: Options) -> None:
        if bool(options["access_key_id"]) != bool(options["secret_access_key"]):
            raise InvalidArgumentError(
                "options 'access_key_id' and 'secret_access_key' go together"
            )
        self._options = options
        self._lock = ForkSafeLock()
        self.last_keys: Keys | None = None
        super().__init__()

    def _renew(self) -> None:
        self._credentials: Any = None

    def keys(self) -> Keys:
        """Give the keys to sign with now. Temporary ones are renewed before they expire."""
        found = self._plain_keys() or self._search()
        access_key, secret_key, token = ((each or "").strip() for each in found)
        # Otherwise http.client would refuse the header, and print it.
        if not all(each.isascii() and each.isprintable() for each in (access_key, token)):
            raise UnauthenticatedError("the access key or token holds characters that none has")
        self.last_keys = keys = Keys(access_key, secret_key, token or None)
        return keys

    def _plain_keys(self) -> list[str | None] | None:
        """Give the keys that botocore would choose first, without the wait for its import."""
        if self._options["access_key_id"]:
            return [self._options[name] for name in _KEY_OPTIONS]
        found = [os.environ.get(f"AWS_{name.upper()}") for name in _KEY_OPTIONS]
        return found if found[0] and found[1] and not self._options["profile"] else None

    def _search(self) -> list[str | None]:
        import botocore.session

        try:
            with self._lock:
                if self._credentials is None:
                    session = botocore.session.Session(profile=self._options["profile"])
                    self._credentials = session.get_credentials()
            if self._credentials is None:
                raise UnauthenticatedError(f"no credentials were found; {HOW_TO_SIGN_IN}")
            keys = self._credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError, RuntimeError, ValueError) as error:
            raise UnauthenticatedError(
                f"cannot get credentials ({error}); {HOW_TO_SIGN_IN}"
            ) from None
        return [keys.access_key, keys.secret_key, keys.token]
