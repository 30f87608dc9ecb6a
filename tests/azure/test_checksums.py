"""Checksums of whole blobs: Azure's MD5, and our sealed CRC for those in blocks."""

import pytest
from azure.storage.blob import ContentSettings

from tests.azure.conftest import publishes
from tests.cloud.conftest import LARGE, PART
from tests.cloud.test_checksums import stored
from tests.servers.dialects import repeat
from tests.servers.programs import BUCKET


@pytest.mark.parametrize(
    ("content", "expected"),
    [(b"", {"md5"}), (b"small", {"md5"}), (LARGE[:PART], {"md5", "crc32c"}), (LARGE, {"crc32c"})],
    ids=["empty", "small", "one request", "blocks"],
)
@pytest.mark.parametrize("copy_part_size", ["1MiB", "256MiB"])
def test_uploads_copies_and_appends_all_leave_a_checksum(cloud, content, expected, copy_part_size):
    cloud.configure(copy_part_size=copy_part_size)
    cloud.write("a", content)
    assert stored(cloud, "a") == expected
    cloud.fs.copy_file(cloud.path("a"), cloud.path("b"))
    assert stored(cloud, "b") == expected
    with cloud.fs.new_appendable_file(cloud.path("b")) as file:
        for piece in (b"more", b"and more"):
            file.append(piece)
            file.sync()
            assert stored(cloud, "b")


def test_so_does_an_upload_whose_first_block_goes_last(cloud):
    with cloud.fs.new_atomic_file(cloud.path("a")) as file:
        assert file.hold_start(4)
        file.append(LARGE)
        file.rewrite_start(b"head")
    assert stored(cloud, "a") == {"crc32c"}


@pytest.mark.parametrize("length", [PART, len(LARGE)])
@pytest.mark.parametrize("in_blocks", [False, True])
def test_metadata_that_is_carried_over_to_other_content_does_not_count(cloud, length, in_blocks):
    cloud.write("a", LARGE[:length])
    blob = cloud.server.blob(BUCKET, cloud.key("a"))
    metadata, other = blob.get_blob_properties().metadata, LARGE[:length][::-1]
    assert "tensorvfs_crc32c" in metadata
    if in_blocks:
        blob.stage_block("x" * 36, other)
        blob.commit_block_list(["x" * 36], metadata=metadata)
    else:
        blob.upload_blob(other, overwrite=True, metadata=metadata)
    assert "crc32c" not in stored(cloud, "a")
    with cloud.fs.new_appendable_file(cloud.path("a")) as file:
        file.append(b"more")
    assert stored(cloud, "a") == set()


@pytest.mark.parametrize("content", [b"small", LARGE], ids=["small", "large"])
def test_a_write_that_a_proxy_repeats_is_known_as_ours(cloud, content):
    cloud.proxy.inject(repeat, publishes)
    cloud.write("a", content, if_absent=True)
    cloud.write("a", content + b"1", if_version=cloud.fs.stat(cloud.path("a")).version)
    assert cloud.read("a") == content + b"1"


@pytest.mark.parametrize("copy_part_size", ["1MiB", "256MiB"])
def test_a_link_takes_only_a_free_name_and_keeps_the_checksum(cloud, copy_part_size):
    cloud.configure(copy_part_size=copy_part_size)
    cloud.write("a", LARGE)
    cloud.put("b", b"theirs")
    with pytest.raises(FileExistsError):
        cloud.fs.link_file(cloud.path("a"), cloud.path("b"))
    cloud.proxy.inject(repeat, publishes)
    cloud.fs.link_file(cloud.path("a"), cloud.path("c"))
    assert (cloud.read("b"), stored(cloud, "c")) == (b"theirs", {"crc32c"})


def test_the_stored_form_of_the_crc_is_read_for_good(cloud):
    blob = cloud.server.blob(BUCKET, cloud.key("a"))
    blob.stage_block("a", b"1234")
    blob.stage_block("b", b"56789")
    seal = "187ef4436122d1cc2f40dc2b92f0eba0"  # The MD5 of "ab".
    blob.commit_block_list(["a", "b"], metadata={"tensorvfs_crc32c": f"e3069283:{seal}"})
    assert stored(cloud, "a") == {"crc32c"}


def test_an_append_blob_keeps_an_old_md5_which_does_not_count(cloud):
    blob = cloud.server.blob(BUCKET, cloud.key("log"))
    blob.create_append_blob(content_settings=ContentSettings(content_md5=bytearray(16)))
    assert cloud.fs.list_unfinished_writes(cloud.folder) == []  # It has no list of blocks.
    blob.append_block(b"line")
    assert stored(cloud, "log") == set()
