"""Which account a container is in, and how to sign in to it."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from tensorvfs.filesystem_api import Options
from tensorvfs.filesystem_api.errors import InvalidArgumentError
from tensorvfs.plugins.azure.addresses import ACCOUNT_HOST, account_at
from tensorvfs.plugins.azure.credentials import (
    AccountKey,
    Credential,
    SharedAccessSignature,
    TokenSource,
    needing_the_extra,
)
from tensorvfs.plugins.azure.options import (
    default_credential_arguments,
    falls_back_to_anonymous,
    is_chosen,
)
from tensorvfs.plugins.object_store.options import checked_endpoint


class Account(NamedTuple):
    endpoint: str
    credential: Credential


class _Settings(NamedTuple):
    """The configured account. Each part may be unknown."""

    name: str | None = None
    endpoint: str | None = None
    key: str | None = None
    sas: str | None = None


class Accounts:
    """Finds nothing before it is first asked."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._endpoint = checked_endpoint(options["endpoint"])
        self._given: Any = options["storage_options"].get("credential")
        self._accounts: dict[str, Account] = {}

    def of(self, bucket: str) -> Account:
        """Return the account of ``container`` or ``container@host``."""
        host = self.other_host(bucket)
        if host not in self._accounts:
            self._accounts.setdefault(host, self._at(host) if host else self._configured())
        return self._accounts[host]

    def name_of(self, bucket: str) -> str:
        """Return the name of a container's account."""
        host = self.other_host(bucket)
        if name := account_at(host)[0] if host else self._settings.name:
            return name
        raise InvalidArgumentError("signing a URL needs the option az.account_name")

    def other_host(self, bucket: str) -> str:
        """Return the host that a bucket names, in one spelling; none for the configured account."""
        if "@" not in bucket:
            return ""
        name, endpoint = account_at(bucket.partition("@")[2])
        home = self._settings
        is_home = name == home.name if home.name else bool(home.endpoint)
        is_elsewhere = not home.endpoint and not endpoint.endswith(".core.windows.net")
        return "" if is_home and not is_elsewhere else urlsplit(endpoint).netloc

    def _configured(self) -> Account:
        home = self._settings
        if not (home.endpoint or home.name):
            raise InvalidArgumentError(
                "no storage account is named; set the option az.account_name "
                "(AZURE_STORAGE_ACCOUNT_NAME) or az.connection_string, or write "
                "container@account.dfs.core.windows.net"
            )
        endpoint = home.endpoint or account_at(f"{home.name}.blob.core.windows.net")[1]
        return Account(endpoint, self._credential(home._replace(endpoint=endpoint)))

    def _at(self, host: str) -> Account:
        name, endpoint = account_at(host)
        # A key or SAS stays with the account that it was set for.
        home = self._settings if self._settings.name in (None, name) else _Settings()
        return Account(endpoint, self._credential(home._replace(name=name, endpoint=endpoint)))

    @cached_property
    def _connection(self) -> _Settings | None:
        """What the connection string says, unless a variable has it for some other account."""
        options = self._options
        if not options["connection_string"]:
            return None
        found = _parse_connection_string(options["connection_string"])
        is_other = is_chosen(options, "account_name") and options["account_name"] != found.name
        return None if is_other and not is_chosen(options, "connection_string") else found

    @cached_property
    def _way(self) -> str | None:
        """The setting that signs in. What was set for tensorvfs beats other tools' variables."""
        if self._given:
            return "credential"
        ways = ["connection_string"] if self._connection else []
        ways += filter(self._options.get, ("account_key", "sas_token", "client_id"))
        return min(ways, key=lambda name: not is_chosen(self._options, name), default=None)

    @cached_property
    def _settings(self) -> _Settings:
        options, connection = self._options, self._connection or _Settings()
        name, endpoint = connection.name or options["account_name"], self._endpoint
        if connection.endpoint and not is_chosen(options, "endpoint"):
            endpoint = connection.endpoint
        if host := ACCOUNT_HOST.fullmatch(urlsplit(endpoint or "").netloc):
            name, endpoint = name or host["account"], account_at(host[0])[1]
        match self._way:
            case "connection_string":
                return _Settings(name, endpoint, connection.key, connection.sas)
            case "account_key":
                return _Settings(name, endpoint, key=options["account_key"])
            case "sas_token":
                return _Settings(name, endpoint, sas=options["sas_token"])
            case "credential":
                return _with_given(_Settings(name, endpoint), self._given)
        return _Settings(name, endpoint)

    def _credential(self, account: _Settings) -> Credential:
        if self._options["anonymous"]:
            return Credential()
        if account.key:
            if not account.name:
                raise InvalidArgumentError("an account key needs the option az.account_name")
            return AccountKey(account.name, account.key)
        if account.sas:
            return SharedAccessSignature(account.sas)
        is_named = hasattr(self._given, "get_token") or self._way == "client_id"
        is_clear = (account.endpoint or "").startswith("http:")
        if is_named and is_clear:
            raise InvalidArgumentError("a token is sent over https only; check az.endpoint")
        if not is_named and (is_clear or falls_back_to_anonymous(self._options)):
            return Credential()
        return self._tokens

    @cached_property
    def _tokens(self) -> TokenSource:
        """One serves every account."""
        if hasattr(self._given, "get_token"):
            return TokenSource(lambda: self._given)
        with needing_the_extra():
            from azure.identity import ClientSecretCredential, DefaultAzureCredential
        if self._way != "client_id":
            arguments = default_credential_arguments(self._options)
            return TokenSource(partial(DefaultAzureCredential, **arguments))
        principal = [self._options[name] for name in ("tenant_id", "client_id", "client_secret")]
        if not all(principal):
            raise InvalidArgumentError(
                "options 'tenant_id', 'client_id' and 'client_secret' go together"
            )
        return TokenSource(partial(ClientSecretCredential, *principal))


def _parse_connection_string(text: str) -> _Settings:
    with needing_the_extra():
        from azure.storage.blob import BlobServiceClient
    try:
        service = BlobServiceClient.from_connection_string(text.strip())
    except ValueError:  # Its message may quote the secret.
        raise InvalidArgumentError(
            "the connection string is malformed: it needs AccountName or BlobEndpoint, as in "
            "AccountName=...;AccountKey=...;EndpointSuffix=core.windows.net"
        ) from None
    url, _, sas = service.url.partition("?")
    key = getattr(service.credential, "account_key", None)
    return _Settings(service.account_name, checked_endpoint(url), key, sas or None)


def _with_given(account: _Settings, credential: Any) -> _Settings:
    """Take the key or SAS out of one of the SDK's other kinds of credential."""
    if isinstance(credential, dict) and {"account_name", "account_key"} <= set(credential):
        return account._replace(name=credential["account_name"], key=credential["account_key"])
    if hasattr(credential, "named_key"):
        return account._replace(name=credential.named_key.name, key=credential.named_key.key)
    if hasattr(credential, "signature"):
        return account._replace(sas=credential.signature)
    if not hasattr(credential, "get_token"):
        raise InvalidArgumentError(
            f"the credential in storage_options, a {type(credential).__name__}, is none of Azure's"
        )
    return account
