"""``s3a://`` goes through s3fs to the store that ``s3://`` is set up for."""

import pytest

import tensorvfs as tv
from tensorvfs.errors import OpError
from tests import servers
from tests.servers.programs import ACCESS_KEY, BUCKET, SECRET_KEY
from tests.servers.tls import certificate
from tests.support.stores import read, write

pytest.importorskip("s3fs")


@pytest.fixture(autouse=True)
def only_options(monkeypatch, forgets_settings):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    for scheme in ("s3", "gs", "s3a"):
        tv.resolve(f"{scheme}://{BUCKET}")
    yield
    tv.unregister_filesystem("s3a")


def settings(uri="s3a://bucket"):
    return tv.resolve(uri)[0].options["storage_options"]


@pytest.mark.parametrize("scope", ["s3", f"s3://{BUCKET}"])
def test_it_shares_the_endpoint_and_keys(minio_server, scope):
    keys = {"access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
    tv.configure(scope, endpoint=minio_server.endpoint, **keys)
    with tv.open(f"s3a://{BUCKET}/through-s3fs", "wb") as file:
        file.write(b"one")
    assert read(f"s3://{BUCKET}/through-s3fs") == b"one"
    write(f"s3://{BUCKET}/shared/ours", b"two")
    assert read(f"s3a://{BUCKET}/shared/ours") == b"two"
    assert SECRET_KEY not in repr(tv.resolve(f"s3a://{BUCKET}")[0].get_filesystem_configuration())
    tv.configure(scope, secret_access_key="wrong")
    with pytest.raises(OpError):
        read(f"s3a://{BUCKET}/shared/ours")


def test_it_takes_a_profile_and_what_our_client_lacks(minio_server, tmp_path, monkeypatch):
    keys = f"aws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}"
    (tmp_path / "config").write_text(f"[profile lab]\n{keys}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    tv.configure("s3", endpoint=minio_server.endpoint, profile="lab")
    tv.configure("s3a", storage_options={"s3_additional_kwargs": {"CacheControl": "no-store"}})
    with tv.open(f"s3a://{BUCKET}/uncached", "wb") as file:
        file.write(b"x")
    found = minio_server.client.head_object(Bucket=BUCKET, Key="uncached")
    assert found["CacheControl"] == "no-store"


def test_its_own_credentials_are_not_mixed_with_those():
    tv.configure("s3", endpoint="localhost:1", profile="lab", region="auto", verify_tls=False)
    tv.configure("s3a", storage_options={"anon": True, "client_kwargs": {"region_name": "own"}})
    assert settings() == {
        "anon": True,
        "endpoint_url": "https://localhost:1",
        "client_kwargs": {"region_name": "own", "verify": False},
    }


@pytest.mark.parametrize("nested", [False, True])
def test_no_key_goes_to_an_endpoint_of_its_own(nested):
    own = {"endpoint_url": "http://localhost:2"}
    own = {"client_kwargs": own} if nested else own
    tv.configure("s3", access_key_id="id", secret_access_key="secret")
    tv.configure("s3a", storage_options=own)
    assert settings() == own


@pytest.mark.slow
def test_it_brings_customer_supplied_keys_over_tls(minio_server):
    secret = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}
    with servers.minio(is_default=False, tls=True) as server:
        keys = {"access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
        tv.configure("s3", endpoint=server.endpoint, ca_bundle=certificate().public, **keys)
        tv.configure("s3a", storage_options={"s3_additional_kwargs": secret})
        tv.save_checkpoint(f"s3a://{BUCKET}/run/model", {"w": 3})
        assert tv.load_variable(f"s3a://{BUCKET}/run/model", "w") == 3
        with pytest.raises(OpError):
            read(f"s3://{BUCKET}/run/model.index")


@pytest.fixture
def keys(s3_server, s3_root):
    """Return a function that stores keys in a new folder, and lists those that are there."""
    folder = s3_root.split("/", 3)[3] + "/"

    def keys(*names):
        for name in names:
            s3_server.put(BUCKET, folder + name, name.encode())
        return s3_server.keys(BUCKET, folder)

    tv.configure("s3", endpoint=s3_server.endpoint)
    keys.uri = s3_root.replace("s3", "s3a", 1)
    return keys


@pytest.mark.parametrize("name", ["u//", "t//x", "t/a/../x", "t/./x", "t/x?versionId=1", "t/x/"])
@pytest.mark.sweep(1)
def test_a_name_never_stands_for_another_key(keys, name):
    before = keys("t/x", "t/x/1", "u/y")
    uri = f"{keys.uri}/{name}"
    for act in (
        read,
        tv.gfile.remove,
        tv.gfile.rmtree,
        lambda uri: write(uri, b"new"),
        lambda uri: tv.transfer.remove(uri, recursive=True),
        lambda uri: tv.transfer.move(uri, f"{keys.uri}/moved"),
    ):
        with pytest.raises(OpError):
            act(uri)
    assert keys() == before
    assert read(f"{keys.uri}/t/x") == b"t/x"


@pytest.mark.parametrize("odd", ["t//x", "t/../x", "t/./x", "t/a?versionId=1", "t/a/1"])
@pytest.mark.sweep(2)
def test_a_listing_reports_a_key_that_s3fs_cannot_address(keys, odd):
    keys("t/a", odd)
    with pytest.raises(OpError, match="use s3://"):
        tv.gfile.listdir(f"{keys.uri}/t")


def test_a_folder_may_be_named_with_its_slash(keys):
    keys("t/", "t/a", "t/d/b", "u")
    assert sorted(tv.gfile.listdir(f"{keys.uri}/t/")) == ["a", "d"]
    tv.gfile.makedirs(f"{keys.uri}/t/d/")
    tv.transfer.sync(f"{keys.uri}/t/d/", f"{keys.uri}/copy/")
    tv.transfer.remove(f"{keys.uri}/t/d/", recursive=True)
    assert keys() == ["copy/b", "t/", "t/a", "u"]
