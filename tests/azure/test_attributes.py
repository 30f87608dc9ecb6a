import pytest
from azure.storage.blob import ContentSettings, StandardBlobTier

import tensorvfs as tv
from tensorvfs import errors
from tests.azure.conftest import is_block
from tests.cloud.conftest import LARGE, MIB, PART
from tests.servers import proxy
from tests.servers.azure import sas
from tests.servers.programs import BUCKET

SIZES = pytest.mark.parametrize("content", [b"small", LARGE[: PART + 1]], ids=["small", "large"])
METADATA, TAGS = {"RunName": "first try"}, {"team name": "a+b/c=d"}
SCOPE = "x-ms-encryption-scope"


def stored(cloud, name):
    """Give what Microsoft's client sees."""
    blob = cloud.server.blob(BUCKET, cloud.key(name))
    found = blob.get_blob_properties()
    for ours in ("tensorvfs_write", "tensorvfs_crc32c"):
        found.metadata.pop(ours, None)
    settings = found.content_settings
    kinds = settings.content_type, settings.cache_control, found.blob_tier
    return *kinds, found.metadata, blob.get_blob_tags()


def put_with_attributes(cloud, name, content):
    cloud.server.put(
        BUCKET,
        cloud.key(name),
        content,
        content_settings=ContentSettings("text/x-test", cache_control="no-store"),
        standard_blob_tier=StandardBlobTier.COOL,
        metadata=METADATA,
        tags=TAGS,
    )


@SIZES
def test_new_blobs_get_the_options_and_a_type_by_name(cloud, content):
    cloud.configure(storage_class="cool", metadata={"step": 5})
    cloud.write("a.json", content)
    assert stored(cloud, "a.json") == ("application/json", None, "Cool", {"step": "5"}, {})
    cloud.configure(content_type="text/x-test")
    cloud.fs.copy_file(cloud.path("a.json"), cloud.path("b"))
    assert stored(cloud, "b")[0] == "text/x-test"


@SIZES
def test_copy_move_append_and_renewal_keep_them(cloud, content):
    # The proxy would change the case of the metadata's names.
    cloud.configure(endpoint=cloud.server.endpoint, copy_part_size=MIB)
    put_with_attributes(cloud, "folder/a", content)
    cloud.fs.copy_file(cloud.path("folder/a"), cloud.path("folder/b"))
    cloud.fs.rename_dir(cloud.path("folder"), cloud.path("moved"))
    cloud.fs.rename_file(cloud.path("moved/b"), cloud.path("c"))
    with cloud.fs.new_appendable_file(cloud.path("c")) as file:
        file.append(b"one")
        file.sync()
        file.append(b"two")
    old = cloud.fs.stat(cloud.path("c"))
    cloud.fs.renew_version(cloud.path("c"), old.version)
    new = cloud.fs.stat(cloud.path("c"))
    assert (new.version != old.version, new.checksums) == (True, old.checksums)
    assert cloud.read("c") == content + b"onetwo"
    assert stored(cloud, "c") == ("text/x-test", "no-store", "Cool", METADATA, TAGS)
    assert cloud.fs.get_attributes(cloud.path("c")) == {
        "content_type": "text/x-test",
        "cache_control": "no-store",
        "storage_class": "Cool",
        "metadata": METADATA,
        "tags": TAGS,
    }


def test_a_move_that_may_not_read_the_tags_does_not_drop_them(cloud):
    put_with_attributes(cloud, "a", b"content")
    cloud.configure(account_key=None, sas_token=sas("rwdl", BUCKET))
    with pytest.raises(errors.PermissionDeniedError):
        cloud.fs.rename_file(cloud.path("a"), cloud.path("b"))
    assert cloud.names() == ["a"]


@SIZES
def test_every_write_names_the_encryption_scope(cloud, content):
    def as_azure_does(exchange):
        """Azurite has no scopes. Here every blob is in one, which a write has to name."""
        if exchange.method == "PUT" and exchange.headers[SCOPE] != "secret":
            return proxy.answer(403, "RequestForbiddenByContainerEncryptionPolicy")(exchange)
        del exchange.headers[SCOPE]
        status, headers, body = exchange.forward()
        return exchange.reply(status, headers | {SCOPE: "secret"}, body)

    cloud.proxy.inject(as_azure_does)
    cloud.configure(kms_key_id="secret", copy_part_size=MIB)
    cloud.fs.create_dir(cloud.path("folder"))
    cloud.write("a", content)
    cloud.configure(kms_key_id=None)
    cloud.fs.rename_file(cloud.path("a"), cloud.path("b"))
    with cloud.fs.new_appendable_file(cloud.path("b")) as file:
        file.append(b"more")
    assert cloud.read("b") == content + b"more"
    assert any(map(is_block, cloud.proxy.seen)) == (len(content) > PART)


def test_a_metadata_name_that_azure_refuses_is_refused_at_once(azure_root):
    tv.configure("az", metadata={"run-name": "a"})
    with pytest.raises(errors.InvalidArgumentError, match="'run-name'"):
        tv.open(f"{azure_root}/a", "wb")
    tv.configure("az", metadata=None)
