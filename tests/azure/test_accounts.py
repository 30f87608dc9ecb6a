"""Signing in. Nothing here runs a credential of azure-identity: fakes stand in for them."""

import logging
import time
from urllib.parse import parse_qs, unquote, urlsplit

import azure.identity
import fsspec.config
import numpy as np
import pytest
from azure.core.credentials import AccessToken, AzureNamedKeyCredential, AzureSasCredential
from azure.core.exceptions import ClientAuthenticationError, ServiceRequestError

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tools
from tensorvfs.loader.configuration import OptionScope
from tensorvfs.loader.registry import Registry, default_registry
from tensorvfs.plugins.azure import credentials
from tensorvfs.plugins.azure.accounts import Accounts
from tensorvfs.plugins.azure.options import with_storage_options
from tensorvfs.plugins.memory import MemoryFilesystem
from tests.servers import proxy as faults
from tests.servers.azure import ACCOUNT, ACCOUNT_KEY, sas
from tests.servers.programs import BUCKET
from tests.support.stores import read, write

WRONG_KEY = "d3Jvbmcga2V5"


class FakeCredential:
    """Gives the tokens t1, t2 and so on, or raises what is in ``failures``."""

    def __init__(self, *arguments, **keywords):
        self.made_with = arguments, keywords
        self.count, self.life, self.failures = 0, 3600, []

    def get_token(self, scope):
        assert scope == "https://storage.azure.com/.default"
        if self.failures:
            raise self.failures.pop()
        self.count += 1
        return AccessToken(f"t{self.count}", int(time.time()) + self.life)


class AsyncCredential(FakeCredential):
    async def get_token(self, scope):
        return super().get_token(scope)


@pytest.fixture(autouse=True)
def made(azure_server, monkeypatch):
    """The fakes that were made in place of azure-identity's. No variable names an account."""
    for name in ("ACCOUNT", "SAS_TOKEN"):
        monkeypatch.delenv(f"AZURE_STORAGE_{name}", raising=False)
    fakes = []
    for name in ("DefaultAzureCredential", "ClientSecretCredential"):
        monkeypatch.setattr(
            azure.identity, name, lambda *a, **k: fakes.append(FakeCredential(*a, **k)) or fakes[-1]
        )
    return fakes


@pytest.fixture
def tokens(proxy):
    """The tokens that were presented. The proxy lets each in, as Azure would a valid one."""
    seen, signature = [], sas()

    def let_in(exchange):
        seen.append(exchange.headers["Authorization"].removeprefix("Bearer "))
        del exchange.headers["Authorization"]
        exchange.target += ("&" if "?" in exchange.target else "?") + signature
        faults.pass_on(exchange)

    proxy.inject(let_in, lambda each: "Authorization" in each.headers)
    tv.configure("az", endpoint=proxy.endpoint)
    return seen


def works(root):
    write(f"{root}/a", b"content")
    tv.gfile.rename(f"{root}/a", f"{root}/b", overwrite=True)
    return read(f"{root}/b") == b"content"


def account_of(bucket):
    """Work out where requests would go, and send none."""
    return Accounts(with_storage_options(default_registry.options(OptionScope("az")))).of(bucket)


WAYS = {
    "connection string": lambda server: {"connection_string": f"{server.connection_string};\n"},
    "string with a SAS": lambda server: {
        "connection_string": f"BlobEndpoint={server.endpoint};SharedAccessSignature={sas()}"
    },
    "key": lambda _: {"account_name": ACCOUNT, "account_key": f"{ACCOUNT_KEY}\n"},
    "SAS": lambda _: {"sas_token": f"?{sas(container=BUCKET)}"},
    "SAS in a URL": lambda server: {"sas_token": f"{server.endpoint}/{BUCKET}?{sas()} "},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("source", ["options", "storage_options", "variables", "fsspec"])
def test_each_way_in_from_each_source(azure_root, azure_server, monkeypatch, way, source):
    settings = WAYS[way](azure_server)
    if source == "options":
        tv.configure("az", **settings)
    elif source == "storage_options":
        tv.configure("az", storage_options={**settings, "blocksize": 4096}, atomic_put=True)
    elif source == "fsspec":
        monkeypatch.setitem(fsspec.config.conf, "abfs", settings)
    else:
        for name, value in settings.items():
            monkeypatch.setenv(f"AZURE_STORAGE_{name.upper()}", value)
    assert works(azure_root)


def test_the_sdks_credential_objects(azure_root):
    for credential in (
        sas(),
        AzureSasCredential(sas()),
        AzureNamedKeyCredential(ACCOUNT, ACCOUNT_KEY),
        {"account_name": ACCOUNT, "account_key": ACCOUNT_KEY},
    ):
        tv.configure("az", storage_options={"credential": credential})
        assert works(azure_root)


def test_what_is_set_for_tensorvfs_beats_other_tools_variables(azure_root, monkeypatch):
    elsewhere = f"AccountName=other;AccountKey={WRONG_KEY};BlobEndpoint=http://127.0.0.1:9/other"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", elsewhere)
    monkeypatch.setenv("AZURE_STORAGE_KEY", WRONG_KEY)
    tv.configure("az", account_name=ACCOUNT, sas_token=sas())
    assert works(azure_root)


def test_a_synonym_has_the_settings_of_az_and_its_own(azure_root):
    tv.configure("az", account_name=ACCOUNT, account_key=WRONG_KEY)
    tv.configure("abfs", storage_options={"anon": False}, account_key=ACCOUNT_KEY)
    root = azure_root.replace("az:", "abfs:")
    prefix = tv.save_checkpoint(f"{root}/model", {"w": np.ones(2)})
    assert prefix.startswith("abfs://") and tv.list_variables(prefix) == [("w", [2])]
    with pytest.raises((errors.UnauthenticatedError, errors.PermissionDeniedError)):
        read(f"{azure_root}/model.index")


def test_a_plugin_can_still_take_each_scheme():
    registry = Registry()
    registry.register("az", MemoryFilesystem)
    assert "AzureFilesystem" in repr(registry.resolve("abfs://a")[0])
    registry.register("abfs", MemoryFilesystem)
    assert "MemoryFilesystem" in repr(registry.resolve("abfs://a")[0])


def test_a_key_stays_with_its_account_and_a_uri_can_name_another(monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_SERVICE_ENDPOINT")
    with pytest.raises(errors.InvalidArgumentError, match=r"az\.account_name"):
        account_of("data")
    tv.configure("az", account_key=ACCOUNT_KEY)
    named = account_of("data@first.dfs.core.windows.net")
    assert named.endpoint == "https://first.blob.core.windows.net"
    assert isinstance(named.credential, credentials.AccountKey)
    tv.configure("az", account_name="first")
    assert account_of("data").endpoint == named.endpoint
    other = account_of("data@Second.dfs.core.chinacloudapi.cn")
    assert other.endpoint == "https://second.blob.core.chinacloudapi.cn"
    assert isinstance(other.credential, credentials.TokenSource)
    with pytest.raises(errors.InvalidArgumentError, match="not a storage account's host"):
        account_of("data@first.dfs.core.windows.net.example")
    tv.configure("az", storage_options={"account_host": "first.dfs.core.usgovcloudapi.net"})
    assert account_of("data").endpoint == "https://first.blob.core.usgovcloudapi.net"


def test_the_default_credential_is_asked_once_for_many_requests(azure_root, tokens, made, proxy):
    tv.configure("az", storage_options={"exclude_cli_credential": True, "version_aware": False})
    assert works(azure_root)
    assert set(tokens) == {"t1"}
    assert [each.made_with for each in made] == [((), {"exclude_cli_credential": True})]
    [copy] = [each for each in proxy.seen if "x-ms-copy-source" in each.headers]
    assert copy.headers["x-ms-copy-source-authorization"] == "Bearer t1"


def test_a_service_principal(azure_root, tokens, made):
    tv.configure("az", client_id="client", client_secret="secret")
    with pytest.raises(errors.InvalidArgumentError, match="go together"):
        works(azure_root)
    tv.configure("az", tenant_id="tenant")
    assert works(azure_root)
    assert made[0].made_with == (("tenant", "client", "secret"), {})


@pytest.mark.parametrize("kind", [FakeCredential, AsyncCredential])
def test_a_token_is_renewed_through_an_outage(azure_root, tokens, kind):
    credential = kind()
    credential.life = 0
    tv.configure("az", storage_options={"credential": credential})
    file = tv.open(f"{azure_root}/a", "wb")
    file.write(b"content")
    credential.failures = [ClientAuthenticationError("down"), ServiceRequestError("down")] * 3
    file.close()
    assert len(set(tokens)) == len(tokens) > 1
    assert read(f"{azure_root}/a") == b"content"


def test_no_credentials_is_an_error_that_is_not_remembered(azure_root, tokens):
    credential = FakeCredential()
    credential.failures = [ClientAuthenticationError("nobody is signed in")]
    tv.configure("az", storage_options={"credential": credential})
    with pytest.raises(errors.UnauthenticatedError, match=r"nobody is signed in.*az login"):
        read(f"{azure_root}/a")
    assert works(azure_root)


def test_a_token_is_never_sent_in_the_clear(azure_root, made):
    with pytest.raises(errors.UnauthenticatedError, match="credentials are needed"):
        read(f"{azure_root}/a")
    tv.configure("az", storage_options={"credential": FakeCredential()})
    with pytest.raises(errors.InvalidArgumentError, match="https only"):
        read(f"{azure_root}/a")
    assert not made


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("public1", {"anonymous": True, "sas_token": "sig=unused"}),
        ("public2", {"storage_options": {"anon": True}}),
    ],
)
def test_a_public_container(azure_server, tokens, name, settings):
    azure_server.client.create_container(name, public_access="container")
    azure_server.put(name, "folder/a", b"content")
    tv.configure(f"az://{name}", **settings)
    assert read(f"az://{name}/folder/a") == b"content"
    assert (tv.gfile.listdir(f"az://{name}/folder"), tokens) == (["a"], [])


def test_the_signature_of_a_key_is_short_lived_and_renewed(azure_root, proxy, monkeypatch):
    monkeypatch.setattr(credentials, "_RENEWAL_SECONDS", 0)
    tv.configure("az", endpoint=proxy.endpoint, account_name=ACCOUNT, account_key=ACCOUNT_KEY)
    tv.gfile.exists(azure_root)
    monkeypatch.setattr(credentials, "_SAS_LIFE", credentials._SAS_LIFE * 2)
    tv.gfile.exists(azure_root)
    first, last = proxy.seen[0].query, proxy.seen[-1].query
    assert first["sr"] == "c" and first["se"] < last["se"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"connection_string": f"AccountKey={ACCOUNT_KEY}"}, "malformed"),
        ({"connection_string": ACCOUNT_KEY}, "malformed"),
        ({"account_key": ACCOUNT_KEY}, "account_name"),
        ({"account_name": ACCOUNT, "account_key": ACCOUNT_KEY[:-3]}, "Base64"),
        ({"account_name": ACCOUNT, "account_key": WRONG_KEY}, "key"),
        ({"sas_token": "sv=2024-01-01"}, "sig="),
        ({"storage_options": {"credential": 5}}, "none of Azure's"),
    ],
)
def test_a_mistake_is_named_and_its_secret_is_not(azure_root, settings, cause):
    tv.configure("az", **settings)
    with pytest.raises(errors.OpError, match=cause) as raised:
        read(f"{azure_root}/a")
    assert ACCOUNT_KEY[:-3] not in str(raised.value)


def test_a_signature_reaches_no_log_or_message(azure_root, proxy, caplog):
    def echo(exchange):
        body = f"<Error><Code>No</Code><Message>Not {exchange.query['sig']}</Message></Error>"
        exchange.reply(403, {}, body.encode())

    signature = sas()
    secret = parse_qs(signature)["sig"][0]
    tv.configure("az", endpoint=proxy.endpoint, sas_token=signature)
    proxy.inject(echo)
    with caplog.at_level(logging.DEBUG, "tensorvfs"), pytest.raises(PermissionError) as raised:
        read(f"{azure_root}/a")
    assert "GET https://" in caplog.text
    assert secret not in unquote(caplog.text) + str(raised.value)


def train(folder):
    run = tv.CheckpointDirectory(folder, max_to_keep=1)
    assert tv.latest_checkpoint(folder) is None
    for step in range(2):
        run.save({"w": np.full(3, step)})
    assert tv.load_checkpoint(tv.latest_checkpoint(folder)).get_tensor("w").tolist() == [1, 1, 1]
    assert tools.collect_garbage(folder).skipped == []


def test_the_permissions_that_the_manual_lists_suffice(azure_root):
    tv.configure("az", sas_token=sas("rwdl", BUCKET))
    train(f"{azure_root}/run")
    latest = tv.latest_checkpoint(f"{azure_root}/run")
    tv.configure("az", sas_token=sas("r", BUCKET))
    assert tv.load_checkpoint(latest).get_tensor("w").tolist() == [1, 1, 1]
    with pytest.raises(errors.PermissionDeniedError, match="SAS"):
        tv.open(f"{azure_root}/a", "wb").close()


def test_a_sas_for_one_directory(azure_root, azure_server, proxy):
    """Azurite has no directories to scope a SAS to, so the proxy applies Azure's rule."""
    team = f"{azure_root}/team".split("/", 3)[3]

    def is_outside(exchange):
        name = unquote(urlsplit(exchange.target).path).removeprefix(f"/{ACCOUNT}/{BUCKET}/")
        if exchange.query.get("comp") == "list":
            return not exchange.query.get("prefix", "").startswith(f"{team}/")
        return not f"{name}/".startswith(f"{team}/")

    def let_in(exchange):
        exchange.target = exchange.target.replace(confined, signature)
        faults.pass_on(exchange)

    confined, signature = "sr=d&sdd=2&sig=team", sas("rwdl", BUCKET)
    tv.configure("az", endpoint=proxy.endpoint, sas_token=confined)
    refuse = faults.answer(403, "AuthenticationFailed", {"x-ms-error-code": "AuthenticationFailed"})
    proxy.choose = lambda exchange: refuse if is_outside(exchange) else let_in
    azure_server.put(BUCKET, team, b"", metadata={"hdi_isfolder": "true"})
    train(f"{azure_root}/team")
    train(f"{azure_root}/team/new/run")
    assert "new" in tv.gfile.listdir(f"{azure_root}/team")
    with pytest.raises(errors.PermissionDeniedError):
        tv.gfile.listdir(azure_root)


@pytest.mark.parametrize("how", ["on the filesystem", "unset by configure"])
def test_setting_an_option_to_its_value_changes_nothing(azure_server, azure_root, monkeypatch, how):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azure_server.connection_string)
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", "sig=wrong")
    for name in ("ACCOUNT", "SERVICE_ENDPOINT"):
        monkeypatch.delenv(f"AZURE_STORAGE_{name}", raising=False)
    if how == "unset by configure":
        tv.configure("az", account_name=None, endpoint=None)
    filesystem, folder = tv.resolve(azure_root)
    before = filesystem.get_filesystem_configuration()
    filesystem.set_filesystem_configuration(dict(filesystem.options))
    assert filesystem.get_filesystem_configuration() == before
    assert filesystem.get_children(folder) == []
