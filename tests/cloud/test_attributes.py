"""Encryption, class, type, metadata and tags: set by options, kept by copies, shown by stat."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import tensorvfs as tv
from tensorvfs.cli.main import tvfs
from tensorvfs.filesystem_api.errors import InvalidArgumentError, OpError
from tests.cloud.conftest import LARGE, PART, everywhere, on
from tests.servers.programs import BUCKET
from tests.servers.proxy import answer

KEY = "projects/p/locations/us/keyRings/ring/cryptoKeys/key"
SIZES = pytest.mark.parametrize("content", [b"small", LARGE], ids=["small", "large"])


def stored(cloud, name):
    """Give an object's class, key, type, metadata and tags, as others' clients see them."""
    if cloud.scheme == "gs":
        found = cloud.server.find(BUCKET, cloud.key(name)).resource
        key = found.get("kmsKeyName", "").removesuffix("/cryptoKeyVersions/1")
        kind, metadata = found["storageClass"], found.get("metadata", {})
        fields = kind, key, found["contentType"], found.get("cacheControl")
        tags = []
    else:
        place = {"Bucket": BUCKET, "Key": cloud.key(name)}
        found = cloud.server.client.head_object(**place)
        metadata = {name.lower(): value for name, value in found["Metadata"].items()}
        names = "StorageClass", "SSEKMSKeyId", "ContentType", "CacheControl"
        fields = tuple(map(found.get, names))
        tags = cloud.server.client.get_object_tagging(**place)["TagSet"]
    return *fields, {k: v for k, v in metadata.items() if k != "tensorvfs-write"}, tags


def put_decorated(cloud, name, content):
    if cloud.scheme == "gs":
        fields = {"storageClass": "NEARLINE", "kmsKeyName": KEY, "contentType": "a/b"}
        fields |= {"cacheControl": "no-cache", "metadata": {"owner": "vision"}}
        cloud.server.put(BUCKET, cloud.key(name), content, fields)
        return
    has_kms = "MinIO" not in str(cloud.server.client.list_buckets()["ResponseMetadata"])
    cloud.server.client.put_object(
        Bucket=BUCKET,
        Key=cloud.key(name),
        Body=content,
        ContentType="a/b",
        CacheControl="no-cache",
        Metadata={"owner": "vision"},
        Tagging="cost%20centre=a%2Bb",
        StorageClass="REDUCED_REDUNDANCY",
        **({"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": KEY} if has_kms else {}),
    )
    cloud.configure(copy_part_size=PART)


@SIZES
@pytest.mark.parametrize("condition", [{}, {"if_absent": True}])
def test_options_set_what_an_object_is_stored_with(cloud, content, condition):
    kind = "NEARLINE" if cloud.scheme == "gs" else "STANDARD_IA"
    metadata = '{"Owner": "vision", "run": 7}'
    cloud.configure(kms_key_id=KEY, storage_class=kind, content_type="a/b", metadata=metadata)
    cloud.write("f.json", content, **condition)
    assert stored(cloud, "f.json") == (kind, KEY, "a/b", None, {"owner": "vision", "run": "7"}, [])


@SIZES
@pytest.mark.parametrize("acl", ["bucket-owner-full-control", "bucketOwnerFullControl"])
@on("gcs")
def test_gcs_takes_an_acl_in_either_spelling(cloud, content, acl):
    cloud.configure(acl=acl)
    cloud.write("plain", content)
    cloud.write("conditional", content, if_absent=True)
    cloud.fs.copy_file(cloud.path("plain"), cloud.path("copy"))
    for name in cloud.names():
        assert (
            cloud.server.find(BUCKET, cloud.key(name)).resource["acl"] == "bucketOwnerFullControl"
        )


def test_the_type_is_guessed_from_the_name(cloud):
    other = "application/octet-stream"
    types = {
        "a.JSON": "application/json",
        "b.png": "image/png",
        "c.json.gz": other,
        "m.index": other,
    }
    for name, expected in types.items():
        cloud.write(name, b"x")
        assert stored(cloud, name)[2:4] == (expected, None)


@SIZES
@everywhere
def test_copy_move_and_append_keep_everything(cloud, content):
    put_decorated(cloud, "a.json", content)
    before = stored(cloud, "a.json")
    cloud.fs.copy_file(cloud.path("a.json"), cloud.path("b"))
    cloud.fs.rename_file(cloud.path("b"), cloud.path("one/c"))
    cloud.fs.rename_dir(cloud.path("one"), cloud.path("two"))
    assert stored(cloud, "two/c") == before
    with cloud.fs.new_appendable_file(cloud.path("two/c")) as file:
        file.append(b"1")
        file.sync()
        file.append(b"2")
    assert stored(cloud, "two/c") == before
    assert cloud.read("two/c") == content + b"12"


@SIZES
@on("gcs")
def test_a_renewed_version_keeps_everything_whatever_the_options(cloud, content):
    put_decorated(cloud, "a", content)
    before, old = stored(cloud, "a"), cloud.fs.stat(cloud.path("a"))
    cloud.configure(storage_class="COLDLINE", metadata={"run": "7"})
    cloud.fs.renew_version(cloud.path("a"), old.version)
    assert cloud.fs.stat(cloud.path("a")).version != old.version
    assert (stored(cloud, "a"), cloud.read("a")) == (before, content)


@SIZES
def test_an_option_overrules_what_a_copy_would_keep(cloud, content):
    put_decorated(cloud, "a", content)
    *_, tags = stored(cloud, "a")
    kind = "COLDLINE" if cloud.scheme == "gs" else "ONEZONE_IA"
    cloud.configure(storage_class=kind, kms_key_id=f"{KEY}2", metadata={"run": "7"})
    cloud.fs.copy_file(cloud.path("a"), cloud.path("b"))
    metadata = {"owner": "vision", "run": "7"}
    assert stored(cloud, "b") == (kind, f"{KEY}2", "a/b", "no-cache", metadata, tags)


@SIZES
@pytest.mark.parametrize("how", ["gfile", "tvfs"])
@pytest.mark.parametrize("has_own_options", [False, True])
def test_another_bucket_chooses_class_and_key_and_the_rest_is_kept(
    cloud, content, how, has_own_options
):
    put_decorated(cloud, "a", content)
    cloud.write("plain", b"x")
    expected = stored(cloud, "plain")[:2] + stored(cloud, "a")[2:]
    cloud.server.create_bucket("other")
    other = f"{cloud.scheme}://other/{cloud.key('a')}"
    if has_own_options:  # Then the bytes pass through us.
        tv.configure(f"{cloud.scheme}://other", parallelism=3)
    for source, target in [(f"{cloud.uri}/a", other), (other, f"{cloud.uri}/b")]:
        if how == "gfile":
            tv.gfile.copy(source, target)
        else:
            assert not CliRunner().invoke(tvfs, ["mv", source, target]).exit_code
    cloud.server.delete_all("other", cloud.key(""))
    assert stored(cloud, "b") == expected


@SIZES
@on("s3")
def test_a_restored_object_is_not_archived_again(cloud, content):
    place, client = {"Bucket": BUCKET, "Key": cloud.key("a")}, cloud.server.client
    client.put_object(**place, Body=content, StorageClass="DEEP_ARCHIVE")
    client.restore_object(**place, RestoreRequest={"Days": 1})
    cloud.configure(copy_part_size=PART)
    with cloud.requests() as made:
        cloud.fs.copy_file(cloud.path("a"), cloud.path("b"))
        with cloud.fs.new_appendable_file(cloud.path("a")) as file:
            file.append(b"!")
    assert not any(each.headers["x-amz-storage-class"] for each in made)
    assert cloud.read("a") == content + b"!"


@on("s3")
def test_a_copy_from_another_service_keeps_what_any_store_can_hold(cloud, gcs_root, gcs_server):
    fields = {"storageClass": "NEARLINE", "kmsKeyName": KEY, "contentType": "a/b"}
    fields |= {"cacheControl": "no-cache", "metadata": {"Owner": "vision", "note": "a\nb"}}
    gcs_server.put(BUCKET, gcs_root.rpartition("/")[2] + "/a", b"x", fields)
    tv.gfile.copy(f"{gcs_root}/a", f"{cloud.uri}/a")
    assert stored(cloud, "a") == (None, None, "a/b", "no-cache", {"owner": "vision"}, [])


@pytest.mark.sweep(1)
def test_a_bucket_that_demands_encryption_takes_every_kind_of_write(cloud, monkeypatch):
    if cloud.scheme == "gs":
        monkeypatch.setattr(cloud.server, "demanded_key", KEY)
    else:

        def lacks_header(each):
            creates = "uploads" in each.query or (each.method == "PUT" and not each.is_part)
            has_header = each.headers["x-amz-server-side-encryption"] == "aws:kms"
            return each.method != "GET" and creates and not has_header

        cloud.proxy.inject(answer(403, "AccessDenied"), lacks_header)
    with pytest.raises(OpError, match=r"AccessDenied|demands another key"):
        cloud.write("f", b"x")
    cloud.configure(kms_key_id=KEY)
    cloud.fs.recursively_create_dir(cloud.path("run/empty"))
    for _ in range(2):
        tv.save_checkpoint(f"{cloud.uri}/run/m", {"w": np.frombuffer(LARGE, np.uint8)})
    cloud.fs.rename_dir(cloud.path("run"), cloud.path("moved"))
    assert tv.load_variable(f"{cloud.uri}/moved/m", "w").tobytes() == LARGE


def test_stat_shows_them(cloud):
    put_decorated(cloud, "f", b"x")
    text = CliRunner().invoke(tvfs, ["stat", f"{cloud.uri}/f"]).output
    assert f"kms key id: {KEY}" in " ".join(text.split())
    assert "owner=vision" in text
    (record,) = json.loads(CliRunner().invoke(tvfs, ["stat", "--json", f"{cloud.uri}/*"]).output)
    assert record["attributes"]["content_type"] == "a/b"
    assert record["attributes"].get("tags") == (
        {"cost centre": "a+b"} if cloud.scheme == "s3" else None
    )


@pytest.mark.parametrize(
    "options",
    [
        {"metadata": {"a b": "c"}},
        {"metadata": {"a": "b\r\nc: d"}},
        {"metadata": {"a": ["b"]}},
        {"metadata": {"a": "é"}},
        {"acl": "private\nx: y"},
    ],
)
@on("gcs")
def test_what_no_header_can_hold_is_refused(cloud, options):
    with pytest.raises(InvalidArgumentError, match=next(iter(options))):
        cloud.configure(**options)
