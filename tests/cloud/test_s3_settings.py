"""Credentials, signatures, regions and addresses on S3."""

import json
import sys
import time
from datetime import UTC, datetime

import pytest

import tensorvfs as tv
from tensorvfs import errors, gfile
from tensorvfs.filesystem_api import Options
from tensorvfs.plugins.object_store.client import StoreRequest
from tensorvfs.plugins.object_store.store import Key
from tensorvfs.plugins.s3 import OPTIONS
from tensorvfs.plugins.s3.account import S3Account
from tensorvfs.plugins.s3.client import S3Client
from tests.cloud.conftest import MIB, on
from tests.servers import proxy
from tests.servers.programs import ACCESS_KEY, SECRET_KEY

pytestmark = pytest.mark.usefixtures("forgets_settings")


@pytest.fixture
def config(tmp_path, monkeypatch):
    """The AWS config file, with no keys or region in the environment."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return tmp_path / "config"


@pytest.mark.parametrize(
    ("bucket", "options", "url"),
    [
        ("data", {"region": "us-west-2"}, "https://data.s3.us-west-2.amazonaws.com/a%20b"),
        ("my.data", {"region": "eu-west-1"}, "https://s3.eu-west-1.amazonaws.com/my.data/a%20b"),
        ("data", {"region": "cn-north-1"}, "https://data.s3.cn-north-1.amazonaws.com.cn/a%20b"),
        ("data", {"endpoint": "localhost/"}, "https://localhost/data/a%20b"),
        ("data", {"endpoint": "http://localhost:1/s3/"}, "http://localhost:1/s3/data/a%20b"),
        (
            "data",
            {"endpoint": "localhost", "addressing": "virtual"},
            "https://data.localhost/a%20b",
        ),
    ],
)
def test_addresses(bucket, options, url, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    client = S3Client(Options(OPTIONS).updated(options))
    assert client.prepare(StoreRequest("GET", Key(bucket, "a b")))[0] == url  # It is not sent.
    assert client.is_amazon(bucket) == ("endpoint" not in options)


@pytest.mark.parametrize(
    "profile",
    [
        "",
        "region = ap-south-2",
        "defaults_mode = standard",
        "use_fips_endpoint = true",
        "use_dualstack_endpoint = true",
        "endpoint_url = http://localhost:2",
        "s3 =\n  addressing_style = virtual",
        "s3 =\n  use_accelerate_endpoint = true",
    ],
)
@pytest.mark.parametrize("endpoint", [None, "http://localhost:1/s3"])
@pytest.mark.sweep(6)
def test_a_plain_address_is_the_one_that_botocore_gives(config, monkeypatch, profile, endpoint):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    config.write_text(f"[default]\n{profile}")
    account, plain = S3Account(Options(OPTIONS).updated({"endpoint": endpoint})), 0
    for region in (None, "us-east-1", "eu-west-3", "auto", "us-gov-west-1", "fips-us-east-1"):
        for bucket in ("data-1", "ab", "Data", "my.data", "a--usw2-az1--x-s3", "a-s3alias"):
            if found := account._plain_address(bucket, region):
                assert found == account._resolve(bucket, region)
                plain += 1
    assert plain or profile


@on("s3")
def test_a_plain_start_makes_no_botocore_client(cloud, monkeypatch):
    monkeypatch.delattr(S3Account, "_make_resolver")
    assert cloud.fs.get_children(cloud.folder) == []


def test_botocores_before_call_event_tells_the_kind_of_signature(monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    client = S3Client(Options(OPTIONS).updated({"region": "us-west-2"}))
    with pytest.raises(errors.InvalidArgumentError, match="directory bucket"):
        client.prepare(StoreRequest("GET", Key("data--usw2-az1--x-s3", "a")))  # It is not sent.


@pytest.mark.parametrize(
    "endpoint", ["ftp://localhost", "http://", "http://localhost:x", "http://me:hunter2@localhost"]
)
def test_a_bad_endpoint_is_refused(endpoint):
    tv.configure("s3", endpoint=endpoint)
    with pytest.raises(errors.InvalidArgumentError, match="'endpoint' must be a URL") as caught:
        tv.resolve("s3://bucket")
    assert "hunter2" not in str(caught.value)


@on("minio")
@pytest.mark.parametrize("keys", [("stranger", "hunter2-secret"), (ACCESS_KEY, "hunter2-secret")])
def test_wrong_keys_are_named_as_the_cause_and_never_shown(cloud, keys):
    cloud.configure(access_key_id=keys[0], secret_access_key=keys[1])
    shown = [repr(cloud.fs), repr(cloud.fs.options), repr(cloud.fs.get_filesystem_configuration())]
    for operation in (cloud.fs.path_exists, cloud.fs.get_children, cloud.fs.new_writable_file):
        with pytest.raises(errors.UnauthenticatedError, match=r"refused.*AWS_ACCESS_KEY") as caught:
            operation(cloud.path("a"))
        shown.append(repr(caught.value))
    assert "hunter2" not in "".join(shown)
    assert len(cloud.proxy.seen) == 4


@on("s3")
def test_a_token_that_the_server_repeats_or_that_is_malformed_is_not_shown(cloud):
    cloud.configure(access_key_id="some-id", secret_access_key="some-key", session_token="hunter2")
    cloud.proxy.inject(proxy.answer(400, "Bad hunter2"))
    with pytest.raises(errors.InvalidArgumentError, match="Bad <hidden>"):
        cloud.open("a")
    cloud.configure(session_token="hunter\n2")
    with pytest.raises(errors.UnauthenticatedError, match="holds a line break"):
        cloud.open("a")


@on("minio")
def test_keys_pasted_with_a_line_end(cloud):
    cloud.configure(access_key_id=ACCESS_KEY, secret_access_key=f"{SECRET_KEY}\r\n")
    assert cloud.fs.is_directory(cloud.folder)


@on("minio")
def test_no_credentials_and_anonymous(cloud, config):
    with pytest.raises(errors.UnauthenticatedError, match=r"no credentials.*s3\.anonymous"):
        cloud.open("a")
    cloud.configure(anonymous=True)
    with pytest.raises(errors.PermissionDeniedError, match=r"s3\.anonymous is on"):
        cloud.open("a")
    assert {"Authorization" in each.headers for each in cloud.proxy.seen} == {False}


@on("minio")
def test_a_profile_gives_the_endpoint_and_keys_that_are_renewed(cloud, config, monkeypatch):
    soon = datetime.fromtimestamp(time.time() + 60, UTC).isoformat()
    keys = {"Version": 1, "AccessKeyId": ACCESS_KEY, "SecretAccessKey": SECRET_KEY}
    program = config.with_name("keys.py")
    printed = json.dumps(keys | {"Expiration": soon})
    program.write_text(f"open(__file__ + '.runs', 'a').write('x')\nprint({printed!r})")
    config.write_text(
        f"[profile lab]\ncredential_process = {sys.executable} -S {program}\nservices = lab\n"
        f"[services lab]\ns3 =\n  endpoint_url = {cloud.proxy.endpoint}\n"
    )
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "loses-to-the-profile")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "loses-too")
    cloud.configure(endpoint=None, profile="lab")
    assert cloud.fs.is_directory(cloud.folder)
    assert len(config.with_name("keys.py.runs").read_text()) > 1
    cloud.configure(profile="lob", endpoint=cloud.proxy.endpoint)
    with pytest.raises(
        errors.InvalidArgumentError, match=r"\(lob\) could not be found.*s3\.profile"
    ):
        cloud.open("a")


@on("s3")
def test_a_bucket_is_followed_to_its_region_once(cloud):
    moved = proxy.answer(301, "PermanentRedirect", {"x-amz-bucket-region": "eu-west-2"})
    cloud.put("a")
    cloud.proxy.inject(moved, lambda each: "/eu-west-2/" not in each.headers["Authorization"])
    assert cloud.fs.paths_exist([cloud.path("a")]) == cloud.fs.paths_exist([cloud.path("a")]) == [1]
    assert len(cloud.proxy.seen) == 3


@on("minio")
def test_requester_pays(cloud):
    cloud.configure(requester_pays=True)
    cloud.write("a", b"")
    assert {each.headers["x-amz-request-payer"] for each in cloud.proxy.seen} == {"requester"}


def test_two_stores_in_one_process(s3_root, minio_server):
    minio_server.create_bucket("elsewhere")
    tv.configure("s3://elsewhere", endpoint=minio_server.endpoint)
    with tv.open(f"{s3_root}/a", "w") as file:
        file.write("content")
    gfile.copy(f"{s3_root}/a", "s3://elsewhere/a")
    assert minio_server.client.get_object(Bucket="elsewhere", Key="a")["Body"].read() == b"content"


def test_tensorflows_variables(monkeypatch):
    variables = {
        "S3_ENDPOINT": ("localhost:9", "endpoint", "http://localhost:9"),
        "S3_REGION": ("eu-west-3", "region", "eu-west-3"),
        "S3_VERIFY_SSL": ("0", "verify_tls", False),
        "S3_CA_FILE": ("ca.pem", "ca_bundle", "ca.pem"),
        "S3_CONNECT_TIMEOUT_MSEC": ("1500", "connect_timeout", 1.5),
        "S3_REQUEST_TIMEOUT_MSEC": ("300000", "request_timeout", 300),
        "S3_EXECUTOR_POOL_SIZE": ("25", "parallelism", 25),
        "S3_MULTI_PART_UPLOAD_CHUNK_SIZE": ("52428800", "part_size", 50 * MIB),
        "S3_MULTI_PART_DOWNLOAD_CHUNK_SIZE": ("2097152", "read_size", 2 * MIB),
    }
    monkeypatch.setenv("S3_USE_HTTPS", "0")
    for variable, (text, _, _) in variables.items():
        monkeypatch.setenv(variable, text)
    filesystem, _ = tv.resolve("s3://bucket")
    wanted = {option: value for _, option, value in variables.values()}
    assert {option: filesystem.options[option] for option in wanted} == wanted
    assert (filesystem.read_hints.piece_size, filesystem.read_hints.parallelism) == (2 * MIB, 25)


@on("s3")
def test_changing_an_option_of_a_live_filesystem(cloud):
    cloud.fs.set_filesystem_configuration({"endpoint": cloud.server.endpoint})
    with pytest.raises(errors.InvalidArgumentError):
        cloud.fs.set_filesystem_configuration({"endpoint": "ftp://localhost"})
    assert cloud.fs.is_directory(cloud.folder)
    assert not cloud.proxy.seen
