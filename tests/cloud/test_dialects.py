"""Stores that differ from Amazon's work with no tuning, and still refuse a lost update."""

import re

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs.errors import AbortedError, AlreadyExistsError, InvalidArgumentError
from tensorvfs.filesystem_api.errors import NoSuchBucket
from tensorvfs.plugins.object_store.multipart import parse_xml
from tests.cloud.conftest import LARGE, everywhere, on
from tests.servers import dialects
from tests.servers.proxy import pass_on

SIZES = pytest.mark.parametrize("content", [b"small", LARGE], ids=["small", "large"])
DIALECTS = pytest.mark.parametrize(
    ("cloud", "dialect"),
    [
        *(("s3", each) for each in (dialects.ceph, dialects.backblaze, dialects.knows_no_crc)),
        ("seaweedfs", pass_on),
    ],
    indirect=["cloud"],
)


@SIZES
@DIALECTS
@pytest.mark.sweep(1)
def test_saves_and_training_folders_work(cloud, dialect, content):
    cloud.proxy.inject(dialect)
    weights = np.frombuffer(content, np.uint8)
    folder = tv.CheckpointDirectory(f"{cloud.uri}/run", 1)
    for step in (1, 2, 3):
        folder.save({"w": weights + step}, step)
        for name in ("model", "model.safetensors"):
            tv.save_checkpoint(f"{cloud.uri}/{name}", {"w": weights + step})
    for name in ("run", "model", "model.safetensors"):
        assert np.array_equal(tv.load_variable(f"{cloud.uri}/{name}", "w"), weights + 3)
    assert len(cloud.fs.get_children(cloud.path("run"))) == 3
    assert not cloud.fs.list_unfinished_writes(cloud.path("run"))


@SIZES
@DIALECTS
@pytest.mark.sweep(1)
def test_conditions_still_hold(cloud, dialect, content):
    cloud.proxy.inject(dialect)
    path = cloud.path("a")
    cloud.write("a", b"first", if_absent=True)
    first = cloud.fs.stat(path)
    cloud.write("a", content, if_version=first.version)
    with pytest.raises(AlreadyExistsError):
        cloud.write("a", content[1:], if_absent=True)
    with pytest.raises(AbortedError):
        cloud.write("a", content[1:], if_version=first.version)
    assert not cloud.fs.delete_unchanged_files({path: first})
    with cloud.fs.new_appendable_file(path) as file:
        file.append(b"!")
    assert cloud.read("a") == content + b"!"
    cloud.fs.rename_file(path, cloud.path("b"))
    assert cloud.names() == ["b"]


@on("s3")
def test_ceph_deletes_a_version_before_any_write_has_taught_us(cloud):
    cloud.put("a", b"x")
    cloud.proxy.inject(dialects.ceph)
    assert not cloud.fs.delete_unchanged_files({cloud.path("a"): cloud.fs.stat(cloud.path("a"))})
    assert cloud.names() == []


@on("s3")
def test_on_ceph_the_server_still_decides_a_race(cloud):
    def write_first(exchange):
        if exchange.method == "PUT" and exchange.headers["If-Match"][0] != '"':
            cloud.put("a", b"theirs")
        dialects.ceph(exchange)

    cloud.put("a", b"old")
    cloud.proxy.inject(write_first)
    with pytest.raises(AbortedError):
        cloud.write("a", b"ours", if_version=cloud.fs.stat(cloud.path("a")).version)
    assert cloud.read("a") == b"theirs"


@pytest.mark.parametrize("dialect", [dialects.ceph, dialects.backblaze, dialects.knows_no_crc])
@on("s3")
def test_a_dialect_is_learnt_once(cloud, dialect):
    cloud.put("a", b"0")
    cloud.proxy.inject(dialect)
    for content, puts in (b"1", 2), (b"2", 1):
        with cloud.requests() as made:
            cloud.write("a", content, if_version=cloud.fs.stat(cloud.path("a")).version)
        assert sum(each.method == "PUT" for each in made) == puts


@SIZES
@pytest.mark.parametrize("where", ["variable", "profile"])
@on("s3")
def test_checksums_only_when_required_means_no_crc(cloud, content, where, monkeypatch, tmp_path):
    if where == "variable":
        monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "WHEN_REQUIRED")
    else:
        (tmp_path / "config").write_text("[default]\nrequest_checksum_calculation = when_required")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    with cloud.requests() as made:
        cloud.write("a", content)
    assert not [name for each in made for name in each.headers if "checksum" in name.lower()]
    assert all("Content-MD5" in each.headers for each in made if each.method == "PUT")


@on("s3")
def test_a_chosen_checksum_is_not_given_up_and_the_error_names_it(cloud):
    cloud.configure(checksum="crc32")
    cloud.proxy.inject(dialects.knows_no_crc)
    with pytest.raises(InvalidArgumentError, match=r"s3\.checksum"):
        cloud.write("a", b"x")


@SIZES
@everywhere
def test_a_write_that_a_proxy_repeats_is_known_as_ours(cloud, content):
    cloud.proxy.inject(dialects.repeat, lambda each: each.publishes)
    cloud.write("a", content, if_absent=True)
    cloud.write("a", content + b"1", if_version=cloud.fs.stat(cloud.path("a")).version)
    cloud.write("b", content)
    with pytest.raises(AlreadyExistsError):
        cloud.write("b", content, if_absent=True)
    assert (cloud.read("a"), cloud.names()) == (content + b"1", ["a", "b"])


@pytest.mark.parametrize("content", [b"", b"small", LARGE], ids=["empty", "small", "large"])
@on("s3", "minio", "gcs", "seaweedfs")
def test_a_link_loses_a_race_for_its_name_and_knows_its_own_success(cloud, content):
    def publishes(exchange):
        return exchange.publishes or "rewriteTo" in exchange.target

    def write_first(exchange):
        cloud.put("b", b"theirs")
        pass_on(exchange)

    cloud.put("a", content)
    cloud.proxy.inject(write_first, publishes)
    with pytest.raises(AlreadyExistsError):
        cloud.fs.link_file(cloud.path("a"), cloud.path("b"))
    cloud.proxy.inject(dialects.repeat, publishes)
    cloud.fs.link_file(cloud.path("a"), cloud.path("c"))
    assert (cloud.read("b"), cloud.read("c")) == (b"theirs", content)
    assert cloud.names() == ["a", "b", "c"]


@pytest.mark.parametrize("spelling", ["&#x{:x};", "&#{};", "{:c}"])
def test_an_answer_may_hold_any_character_of_a_key(spelling):
    codes = [*range(1, 13), *range(14, 33), 0xFFFE, 0xFFFF]
    key = "".join(map(spelling.format, codes))
    document = parse_xml(f"<Result><Key>{key}&#x26;#x8;</Key></Result>".encode())
    assert document.findtext("Key") == "".join(map(chr, codes)) + "&#x8;"


@on("minio")
def test_a_large_upload_to_a_key_with_a_control_character(cloud):
    def as_amazon(exchange):
        status, headers, body = exchange.forward()
        exchange.reply(status, headers, re.sub("\ufffd".encode(), b"&#x8;", body))

    cloud.proxy.inject(as_amazon, lambda each: each.method == "POST")
    cloud.write("scan\x08.bin", LARGE)
    assert cloud.read("scan\x08.bin") == LARGE


@pytest.mark.parametrize("how", ["file", "folder"])
@everywhere
def test_a_move_spares_what_is_written_to_its_source_meanwhile(cloud, how):
    def write_again(exchange):
        answer = exchange.forward()
        cloud.put("from/a", b"new")
        exchange.reply(*answer)

    cloud.put("from/a", b"old")
    cloud.proxy.inject(
        write_again, lambda each: "x-amz-copy-source" in each.headers or "rewriteTo" in each.target
    )
    if how == "file":
        cloud.fs.rename_file(cloud.path("from/a"), cloud.path("to/a"))
    else:
        cloud.fs.rename_dir(cloud.path("from"), cloud.path("to"))
    assert (cloud.read("from/a"), cloud.read("to/a")) == (b"new", b"old")


@pytest.mark.parametrize("store", ["s3", "minio", "gcs", "azure"])
def test_a_missing_bucket_is_told_from_a_missing_key(store, request):
    filesystem, folder = tv.resolve(request.getfixturevalue(f"{store}_root"))
    for operation in (
        "stat",
        "get_children",
        "new_random_access_file",
        "delete_file",
        "delete_recursively",
    ):
        with pytest.raises(NoSuchBucket):
            getattr(filesystem, operation)("mistyped/a")
        with pytest.raises(FileNotFoundError) as caught:
            getattr(filesystem, operation)(f"{folder}/a")
        assert not isinstance(caught.value, NoSuchBucket)
