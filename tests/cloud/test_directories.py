import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorvfs import errors
from tensorvfs.filesystem_api import paths
from tensorvfs.plugins.object_store import session
from tests.cloud.conftest import everywhere, on
from tests.servers import proxy
from tests.servers.programs import BUCKET

ODD_KEYS = ["../up", "a/./b", "a//b", "/lead", "tab\t", "esc\x1b[0m", " pad ", "p+q%2F", "<&>\"'"]


def walk(filesystem, path):
    for name, statistics in filesystem.scan(path):
        child = paths.join(path, name)
        yield from walk(filesystem, child) if statistics.is_directory else [child]


def test_markers_are_hidden_count_as_directories_and_go_with_the_tree(cloud):
    for name in ("top/", "top/empty/", "top/implied/a"):
        cloud.put(name)
    listing = [
        (name, each.is_directory) for name, each in cloud.fs.scan(cloud.folder, recursive=True)
    ]
    assert listing == [
        ("top", True),
        ("top/empty", True),
        ("top/implied", True),
        ("top/implied/a", False),
    ]
    assert cloud.fs.is_directory(cloud.path("top/empty"))
    assert cloud.fs.get_children(cloud.path("top/empty/")) == []
    cloud.fs.rename_dir(cloud.path("top"), cloud.path("moved"))
    assert cloud.names() == ["moved/", "moved/empty/", "moved/implied/a"]
    cloud.put("moved-not")
    cloud.fs.delete_recursively(cloud.path("moved"))
    assert cloud.names() == ["moved-not"]


@pytest.mark.parametrize(
    ("cloud", "keys"),
    # Each server refuses some of them.
    [("s3", ODD_KEYS), ("gcs", ODD_KEYS), ("minio", ["line\r\nbreak", *ODD_KEYS[4:]])],
    indirect=["cloud"],
)
def test_odd_keys_are_listed_read_and_deleted_as_they_are(cloud, keys):
    for key in keys:
        cloud.write(key, key.encode())
    assert cloud.names() == sorted(keys)
    scanned = cloud.fs.scan(cloud.folder, recursive=True)
    assert sorted(name for name, each in scanned if not each.is_directory) == sorted(keys)
    assert sorted(walk(cloud.fs, cloud.folder)) == sorted(map(cloud.path, keys))
    assert [cloud.read(key).decode() for key in keys] == keys
    cloud.fs.delete_recursively(cloud.folder)
    assert cloud.server.keys(BUCKET, cloud.key("")) == []


@everywhere
def test_a_name_is_never_taken_for_a_pattern_or_a_version(cloud):
    for name in ("k1", "k[1]", "k*", "k1?versionId=2"):
        cloud.put(name)
    cloud.fs.delete_file(cloud.path("k1?versionId=2"))
    assert cloud.fs.delete_files([cloud.path("k[1]"), cloud.path("k*")]) == {}
    assert cloud.names() == ["k1"]


def test_a_file_and_a_directory_with_one_name(cloud):
    cloud.put("a", b"file")
    cloud.put("a/b")
    listing = sorted((name, each.is_directory) for name, each in cloud.fs.scan(cloud.folder))
    assert listing == [("a", False), ("a", True)]
    assert cloud.fs.get_children(cloud.folder) == ["a"]
    assert cloud.fs.get_children(cloud.path("a")) == ["b"]
    assert [cloud.fs.is_directory(cloud.path(name)) for name in ("a", "a/")] == [False, True]
    cloud.write("a", b"new")
    cloud.fs.delete_recursively(cloud.path("a/"))
    assert (cloud.names(), cloud.read("a")) == (["a"], b"new")


@on("gcs")
def test_a_large_folder_costs_a_request_a_page(cloud):
    names = [f"d{number % 7}/{number}" for number in range(2500)]
    for name in names:
        cloud.put(name)
    with cloud.requests() as made:
        listing = list(cloud.fs.scan(cloud.folder, recursive=True))
    assert sorted(name for name, each in listing if not each.is_directory) == sorted(names)
    assert (len(listing), len(made)) == (2507, 3)
    with cloud.requests() as made:
        cloud.fs.delete_recursively(cloud.folder)
    assert len(made) <= 30
    assert not cloud.fs.path_exists(cloud.folder)


@on("s3")
def test_s3_listings_are_followed_to_their_end(cloud):
    def two_a_page(exchange):
        exchange.target = re.sub(r"max-keys=\d+", "max-keys=2", exchange.target)
        proxy.pass_on(exchange)

    names = ["a", "b +", "c/1", "c/2", "d", "e/1"]
    for name in names:
        cloud.put(name)
    cloud.proxy.inject(two_a_page)
    assert cloud.fs.get_children(cloud.folder) == ["a", "b +", "c", "d", "e"]
    assert len(cloud.proxy.seen) == 3


@pytest.mark.parametrize(("pattern", "found"), [("ckpt-*", ["ckpt-1", "ckpt-2"]), ("none-*", [])])
def test_a_glob_is_one_listing_from_its_literal_prefix(cloud, pattern, found):
    for name in ("ckpt-1", "ckpt-2/deep/a", "other"):
        cloud.put(name)
    with cloud.requests() as made:
        assert cloud.fs.get_matching_paths(cloud.path(pattern)) == list(map(cloud.path, found))
    assert [(each.query["prefix"], each.query["delimiter"]) for each in made] == [
        (cloud.key(pattern[:-1]), "/")
    ]


@on("gcs")
def test_each_failed_delete_is_reported(cloud, monkeypatch):
    for name in ("a", "keep/", "keep/held", "keep/b", "lose/", "lose/c"):
        cloud.put(name)
    monkeypatch.setattr(cloud.server, "held", {cloud.key("keep/held")})
    failures = cloud.fs.delete_files(map(cloud.path, ["a", "keep/held", "missing"]))
    assert {path: type(error) for path, error in failures.items()} == {
        cloud.path("keep/held"): errors.PermissionDeniedError
    }
    with pytest.raises(errors.PermissionDeniedError, match=r"keep/held.*under a hold") as caught:
        cloud.fs.delete_recursively(cloud.folder)
    assert (caught.value.undeleted_files, caught.value.undeleted_dirs) == (1, 2)
    assert cloud.names() == ["keep/", "keep/held"]


@on("s3")
def test_a_failure_inside_a_successful_batch_is_reported(cloud):
    def hold_b(exchange):
        if exchange.method == "POST":
            body = (
                f"<DeleteResult><Deleted><Key>{cloud.key('a')}</Key></Deleted><Error><Key>"
                f"{cloud.key('b')}</Key><Code>AccessDenied</Code></Error></DeleteResult>"
            )
            exchange.reply(200, {}, body.encode())
        else:
            proxy.answer(403, "AccessDenied")(exchange)

    cloud.proxy.inject(hold_b)
    failures = cloud.fs.delete_files(map(cloud.path, "ab"))
    assert list(failures) == [cloud.path("b")]
    assert isinstance(failures[cloud.path("b")], errors.PermissionDeniedError)


@everywhere
@pytest.mark.parametrize("has_batches", [True, False])
def test_deleting_with_and_without_batches(cloud, has_batches):
    for name in "abc":
        cloud.put(name)
    if not has_batches:
        cloud.proxy.inject(proxy.answer(501, "NotImplemented"), lambda each: each.method == "POST")
    with cloud.requests() as made:
        assert cloud.fs.delete_files(map(cloud.path, "abc")) == {}
    assert (len(made), cloud.names()) == (1 if has_batches else 4, [])


@everywhere
def test_no_bucket_is_created_or_deleted(cloud):
    filesystem, bucket = cloud.fs, cloud.key("")[:-1]
    for create in (filesystem.create_dir, filesystem.recursively_create_dir):
        for path in (bucket, f"{bucket}/a/b"):
            with pytest.raises(errors.NotFoundError, match=f"the bucket '{bucket}' does not exist"):
                create(path)
    cloud.server.create_bucket(bucket)
    assert [filesystem.is_root(each) for each in (bucket, f"{bucket}/", f"{bucket}/a")] == [1, 1, 0]
    filesystem.recursively_create_dir(f"{bucket}/a/b")
    filesystem.delete_recursively(bucket)
    with pytest.raises(errors.FailedPreconditionError, match="never deletes"):
        filesystem.delete_dir(bucket)
    assert filesystem.get_children(bucket) == []
    if cloud.scheme == "gs":
        cloud.configure(project="any")
    assert {bucket, BUCKET} <= set(cloud.fs.get_children(""))


@on("gcs")
def test_threads_that_write_into_one_folder_share_the_check_for_directories(cloud):
    def write(name):
        try:
            cloud.write(name, b"")
        except IsADirectoryError:
            return name

    cloud.put("theirs/a")
    names = [*map(str, range(100)), "theirs"]
    cloud.proxy.inject(lambda each: (time.sleep(0.2), proxy.pass_on(each)), times=1)
    with cloud.requests() as made, ThreadPoolExecutor(8) as pool:
        assert list(filter(None, pool.map(write, names))) == ["theirs"]
    assert len(made) <= len(names) + 4
    cloud.write("ours/deep/a", b"")
    assert write("ours") == "ours"


def test_credentials_that_may_write_but_not_list(cloud):
    cloud.proxy.inject(proxy.answer(403, "AccessDenied"), lambda each: "prefix" in each.query)
    cloud.write("a", b"content")
    assert cloud.read("a") == b"content"
    with pytest.raises(errors.PermissionDeniedError):
        cloud.fs.path_exists(cloud.path("b"))


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("/key", "bucket name"),
        ("host:80/key", "bucket name"),
        ("bucket/" + "é" * 513, "at most 1024 bytes"),
        ("bucket/\udc80", "Unicode"),
    ],
)
@on("gcs")
def test_what_no_store_could_hold_is_refused_without_a_request(cloud, path, reason):
    with pytest.raises(errors.InvalidArgumentError, match=reason):
        cloud.fs.stat(path)
    assert not cloud.proxy.seen


@on("gcs")
def test_a_prefix_that_was_just_listed_is_not_asked_about_again(cloud, monkeypatch):
    monkeypatch.setattr(session, "_LISTING_SECONDS", 60)
    cloud.configure(parallelism=2)
    cloud.put("other/a")
    assert list(cloud.fs.scan(cloud.folder, prefix="model")) == []
    with cloud.requests() as made:
        cloud.write("model.index", b"")
    assert len(made) == 1
    cloud.write("model.d/a", b"")
    assert len(list(cloud.fs.scan(cloud.folder, prefix="other"))) == 1
    for name in ("model.d", "other"):
        with pytest.raises(IsADirectoryError):
            cloud.write(name, b"")
