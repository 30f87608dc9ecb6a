import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.base import exits
from tensorvfs.filesystem_api import progress
from tensorvfs.plugins.gcs.store import GCSStore
from tensorvfs.plugins.object_store import budget
from tensorvfs.plugins.object_store.store import (
    LARGEST_PART,
    MOST_BASE_PARTS,
    MOST_PARTS,
    PartLimits,
)
from tensorvfs.plugins.object_store.writer import part_size
from tensorvfs.plugins.s3.uploads import copy_ranges
from tests.cloud.conftest import LARGE, MIB, PART, everywhere, on
from tests.servers import proxy
from tests.servers.programs import BUCKET

SIZES = pytest.mark.parametrize("content", [b"small", LARGE], ids=["small", "large"])
LARGEST_OBJECT = 5 << 40


def is_part(exchange):
    return exchange.is_part


def publishes(exchange):
    return exchange.publishes


@pytest.mark.parametrize(("length", "parts"), [(0, 0), (PART, 0), (PART + 1, 2), (2 * PART, 2)])
def test_a_file_within_one_part_is_one_write(cloud, length, parts):
    with cloud.requests() as made, cloud.fs.new_atomic_file(cloud.path("a")) as file:
        for start in range(0, length, 200_000):
            file.append(LARGE[start : min(start + 200_000, length)])
    assert sum(map(is_part, made)) == parts
    assert sum(each.method != "GET" for each in made) == (parts + 2 if parts else 1)
    assert cloud.read("a") == LARGE[:length]


def test_parts_travel_at_the_same_time(cloud):
    all_three = threading.Barrier(3, timeout=30)
    cloud.proxy.inject(lambda each: (all_three.wait(), proxy.pass_on(each)), is_part)
    cloud.write("a", LARGE, if_absent=True)
    assert not all_three.broken
    assert cloud.read("a") == LARGE
    assert cloud.names() == ["a"]


@on("gcs")
def test_writers_share_one_bound_on_memory(cloud, monkeypatch):
    blocks, new_block = [], budget.allocate
    monkeypatch.setattr(budget, "allocate", lambda size: blocks.append(size) or new_block(size))
    cloud.configure(upload_memory=3 * PART)
    files = [cloud.fs.new_atomic_file(cloud.path(name)) for name in "ab"]
    for file in files * 3:
        file.append(LARGE)
    assert len(blocks) <= 3
    for file in files:
        file.close()
    assert cloud.read("a") == cloud.read("b") == LARGE * 3


@on("gcs")
def test_one_thread_can_fill_more_files_than_the_bound_allows(cloud):
    cloud.configure(upload_memory=0)
    files = [cloud.fs.new_atomic_file(cloud.path(name)) for name in "abc"]
    for file in files * 2:
        file.append(LARGE[: 3 * MIB])
    for file in files:
        file.close()
    assert cloud.read("c") == LARGE[: 3 * MIB] * 2


def test_parts_grow_so_that_the_largest_object_fits():
    sizes = [part_size(PART, index, PartLimits()) for index in range(MOST_PARTS - MOST_BASE_PARTS)]
    assert sum(sizes) >= LARGEST_OBJECT
    assert max(sizes) <= LARGEST_PART
    with pytest.raises(errors.ResourceExhaustedError):
        part_size(PART, len(sizes), PartLimits())


@pytest.mark.parametrize("wanted", [PART, 256 * MIB, LARGEST_PART])
@pytest.mark.parametrize("length", [PART, 2 * PART - 1, LARGEST_PART + 1, LARGEST_OBJECT])
def test_copied_parts_are_within_the_limits(length, wanted):
    ranges = copy_ranges(length, wanted, is_extended=True)
    assert [first for first, _ in ranges] + [length] == [0] + [last + 1 for _, last in ranges]
    assert all(PART <= last + 1 - first <= LARGEST_PART for first, last in ranges)
    assert len(ranges) <= MOST_BASE_PARTS


@everywhere
@pytest.mark.parametrize("step", [is_part, publishes])
def test_a_failure_leaves_the_old_object_and_no_upload(cloud, step):
    cloud.put("a", b"old")
    cloud.proxy.inject(proxy.answer(403, "AccessDenied"), step, times=1)
    with pytest.raises(errors.PermissionDeniedError):
        cloud.write("a", LARGE)
    assert (cloud.read("a"), cloud.names()) == (b"old", ["a"])


def test_a_part_that_is_refused_is_the_error_and_not_the_parts_that_it_cancels(cloud):
    last_is_on_its_way = threading.Event()

    def refuse_the_first(exchange):
        if exchange.query["partNumber"] == "1":
            last_is_on_its_way.wait(30)
            proxy.answer(403, "AccessDenied")(exchange)
            return
        if exchange.query["partNumber"] == "3":
            last_is_on_its_way.set()
        proxy.stall(exchange)

    cloud.proxy.inject(refuse_the_first, is_part)
    with pytest.raises(errors.PermissionDeniedError):
        cloud.write("a", LARGE)
    assert cloud.names() == []


def half_written_stream(uri):
    file = tv.open(uri, "wb", atomic=True)
    file.write(LARGE)
    return file


def half_written_file(uri):
    filesystem, path = tv.resolve(uri)
    file = filesystem.new_writable_file(path)
    file.append(LARGE)
    return file


def half_written_checkpoint(uri):
    writer = tv.CheckpointWriter(uri)
    writer.add("w", np.frombuffer(LARGE, np.uint8))
    return writer


def claimed_prefix(uri):
    return tv.CheckpointCoordinator(uri, 1)


@on("gcs")
@pytest.mark.filterwarnings("ignore:.*never closed")
@pytest.mark.parametrize("in_a_cycle", [False, True])
@pytest.mark.parametrize(
    "start", [half_written_stream, half_written_file, half_written_checkpoint, claimed_prefix]
)
def test_a_store_that_hangs_does_not_hold_up_the_thread_that_drops_a_write(
    cloud, monkeypatch, start, in_a_cycle
):
    monkeypatch.setattr(exits, "_PATIENCE_SECONDS", 0.05)
    is_back, answered = threading.Event(), []

    def hang(exchange):
        answered.append(is_back.wait(10))
        proxy.pass_on(exchange)

    held = [start(f"{cloud.uri}/a")]
    held += [held] * in_a_cycle
    cloud.proxy.inject(hang, lambda each: each.method == "DELETE")
    del held
    gc.collect()
    is_back.set()
    exits.finish_aborts()
    assert answered and all(answered)
    assert cloud.names() == []


def test_a_dropped_file_leaves_nothing(cloud):
    file = cloud.fs.new_writable_file(cloud.path("a"))
    file.append(LARGE)
    assert cloud.fs.list_unfinished_writes(cloud.folder)
    del file
    gc.collect()
    assert cloud.names() == []


@on("minio", "gcs")
@SIZES
def test_bytes_damaged_on_the_way_are_sent_again(cloud, content):
    def damage(exchange):
        exchange.body = exchange.body.replace(content[:5], b"wrong", 1)
        proxy.pass_on(exchange)

    tv.metrics.reset()
    cloud.proxy.inject(damage, lambda each: content[:5] in each.body[:1000], times=1)
    cloud.write("a", content)
    assert cloud.read("a") == content
    assert tv.metrics.get("retries") == 1


@on("minio")
@pytest.mark.parametrize("checksum", ["md5", "none"])
def test_stores_that_know_no_crc(cloud, checksum):
    cloud.configure(checksum=checksum)
    with cloud.requests() as made:
        cloud.write("a", LARGE)
    assert not [name for each in made for name in each.headers if "checksum" in name]
    assert any("Content-MD5" in each.headers for each in made) == (checksum == "md5")
    assert cloud.read("a") == LARGE


@everywhere
@SIZES
def test_a_write_whose_answer_is_lost_recognises_its_own_success(cloud, content):
    lost = set()

    def once_each(exchange):
        is_first = exchange.publishes and exchange.target not in lost
        lost.add(exchange.target)
        return is_first

    cloud.proxy.inject(proxy.lose_answer, once_each)
    cloud.write("a", content, if_absent=True)
    lost.clear()
    cloud.write("a", content + b"!", if_version=cloud.open("a").stat().version)
    assert cloud.read("a") == content + b"!"
    assert cloud.names() == ["a"]


@on("minio", "gcs")
@SIZES
@pytest.mark.parametrize("exists", [False, True])
def test_a_retried_write_does_not_take_a_rivals_for_its_own(cloud, content, exists):
    def let_rival_win(exchange):
        cloud.put("a", content)
        proxy.reset(exchange)

    condition, error = {"if_absent": True}, errors.AlreadyExistsError
    if exists:
        cloud.put("a", b"old")
        condition, error = {"if_version": cloud.open("a").stat().version}, errors.AbortedError
    cloud.proxy.inject(let_rival_win, publishes, times=1)
    with pytest.raises(error):
        cloud.write("a", content, **condition)
    assert cloud.names() == ["a"]


@on("minio", "gcs")
def test_one_of_many_creators_wins(cloud):
    def create(number):
        try:
            cloud.write("a", b"%d" % number, if_absent=True)
            return [b"%d" % number]
        except FileExistsError:
            return []

    with ThreadPoolExecutor(8) as pool:
        winners = [each for won in pool.map(create, range(8)) for each in won]
    assert winners == [cloud.read("a")]


@on("s3")
def test_an_error_inside_a_successful_answer_is_seen(cloud):
    cloud.proxy.inject(proxy.answer(200, "InternalError"), publishes, times=1)
    cloud.write("a", LARGE)
    assert cloud.read("a") == LARGE
    cloud.proxy.inject(proxy.answer(200, "AccessDenied"), publishes)
    with pytest.raises(errors.PermissionDeniedError):
        cloud.fs.rename_file(cloud.path("a"), cloud.path("b"))
    assert cloud.names() == ["a"]


@everywhere
def test_appending_to_a_large_object_moves_only_the_new_bytes(cloud):
    cloud.put("a", LARGE)
    with cloud.requests() as made, cloud.fs.new_appendable_file(cloud.path("a")) as file:
        assert file.tell() == len(LARGE)
        file.append(b"one")
        file.sync()
        assert cloud.fs.get_file_size(cloud.path("a")) == len(LARGE) + 3
        file.append(b"two")
    assert not any(each.is_read or len(each.body) > 1000 for each in made)
    assert (cloud.read("a"), cloud.names()) == (LARGE + b"onetwo", ["a"])


@on("minio", "gcs")
def test_writing_goes_on_after_each_sync(cloud):
    ends = [10, 20, PART + 5, PART + 6, len(LARGE)]
    with cloud.fs.new_writable_file(cloud.path("a")) as file:
        for end in ends:
            file.append(LARGE[file.tell() : end])
            file.sync()
            assert cloud.read("a") == LARGE[:end]
        with cloud.requests() as made:
            file.close()
    assert not made


@on("minio", "gcs")
@SIZES
def test_an_append_never_overwrites_a_rivals(cloud, content):
    cloud.put("a", content)
    file = cloud.fs.new_appendable_file(cloud.path("a"))
    file.append(b"ours")
    cloud.put("a", content + b"theirs")
    with pytest.raises(errors.AbortedError):
        file.close()
    assert (cloud.read("a"), cloud.names()) == (content + b"theirs", ["a"])


@everywhere
def test_a_staged_file_is_invisible_and_its_bytes_move_once(cloud):
    file = cloud.fs.new_atomic_file(cloud.path("new/a"), if_absent=True)
    file.append(LARGE)
    file.stage()
    assert cloud.names() == []
    with cloud.requests() as made:
        file.close()
    assert sum(len(each.body) for each in made) < 2000
    assert cloud.read("new/a") == LARGE


@everywhere
def test_an_upload_left_open_is_listed_and_discarded(cloud):
    files = [cloud.fs.new_atomic_file(cloud.path(name)) for name in ("new/a b", "new/deeper/b")]
    for file in files:
        file.append(b"12345")
        file.stage()
    [left] = cloud.fs.list_unfinished_writes(cloud.path("new"))
    assert (left.path, left.length) == (cloud.path("new/a b"), 5)
    assert abs(left.mtime_nsec - time.time_ns()) < 60e9
    cloud.fs.discard_unfinished_write(left)
    files[1].close()
    assert cloud.fs.list_unfinished_writes(cloud.path("new")) == []
    files[0].abort()


@on("gcs")
def test_unfinished_writes_are_listed_over_several_pages(cloud, monkeypatch):
    monkeypatch.setattr(cloud.server, "page_size", 1)
    files = [cloud.fs.new_atomic_file(cloud.path(name)) for name in "aab"]
    for file in files:
        file.append(LARGE)
        file.stage()
    assert [each.length for each in cloud.fs.list_unfinished_writes(cloud.folder)] == [
        len(LARGE)
    ] * 3
    cloud.fs.discard_unfinished_write(cloud.fs.list_unfinished_writes(cloud.folder)[-1])
    with pytest.raises(errors.AbortedError, match="discarded"):
        files[2].close()
    for file in files:
        file.abort()


@on("gcs")
def test_a_session_that_keeps_less_than_it_is_sent(cloud, monkeypatch):
    monkeypatch.setattr(cloud.server, "has_xml_api", False)
    monkeypatch.setattr(cloud.server, "most_kept_of_a_chunk", 3 * MIB)
    cloud.proxy.inject(proxy.lose_answer, lambda each: each.method == "PUT", times=1)
    cloud.write("a", LARGE)
    assert cloud.read("a") == LARGE
    sessions = set(cloud.server.sessions)
    with pytest.raises(KeyError), cloud.fs.new_atomic_file(cloud.path("a")) as file:
        file.append(LARGE[::-1])
        raise KeyError
    assert (cloud.read("a"), set(cloud.server.sessions)) == (LARGE, sessions)


def put_with_type(cloud, name, content):
    if cloud.scheme == "gs":
        cloud.server.put(BUCKET, cloud.key(name), content, {"contentType": "text/x-test"})
    else:
        arguments = {"Key": cloud.key(name), "Body": content, "ContentType": "text/x-test"}
        cloud.server.client.put_object(Bucket=BUCKET, **arguments)
        cloud.configure(copy_part_size=PART)


def type_of(cloud, name):
    if cloud.scheme == "gs":
        return cloud.server.find(BUCKET, cloud.key(name)).resource["contentType"]
    return cloud.server.client.head_object(Bucket=BUCKET, Key=cloud.key(name))["ContentType"]


@everywhere
def test_a_large_copy_stays_on_the_server_and_goes_in_steps(cloud):
    put_with_type(cloud, "a +é", LARGE)
    steps = []
    with cloud.requests() as made, progress.watching(steps.append):
        cloud.fs.copy_file(cloud.path("a +é"), cloud.path("b"))
    assert not any(each.is_read or len(each.body) > 1000 for each in made)
    assert len(steps) == (2 if cloud.scheme == "gs" else 3)
    assert (cloud.read("b"), type_of(cloud, "b")) == (LARGE, "text/x-test")


@on("minio", "gcs")
def test_a_source_replaced_during_a_copy_is_an_error(cloud):
    def replace(exchange):
        cloud.put("a", LARGE[::-1])
        proxy.pass_on(exchange)

    put_with_type(cloud, "a", LARGE)
    cloud.proxy.inject(replace, lambda each: each.is_part or "rewriteToken" in each.query)
    with pytest.raises(errors.AbortedError):
        cloud.fs.copy_file(cloud.path("a"), cloud.path("b"))
    assert cloud.names() == ["a"]


def test_a_rename_that_cannot_delete_its_source_is_undone(cloud):
    cloud.put("a", b"content")
    cloud.proxy.inject(proxy.answer(403), lambda each: each.method == "DELETE", times=1)
    with pytest.raises(errors.PermissionDeniedError):
        cloud.fs.rename_file(cloud.path("a"), cloud.path("b"))
    assert cloud.names() == ["a"]


@on("minio", "gcs")
@pytest.mark.parametrize("is_trusted", [False, True])
def test_only_unchanged_files_are_deleted(cloud, is_trusted, monkeypatch):
    if is_trusted and cloud.scheme == "s3":
        pytest.skip("MinIO ignores a condition on DELETE")
    monkeypatch.setattr(GCSStore, "checks_conditions", lambda *_: is_trusted)
    for name in "abc":
        cloud.put(name, b"old")
    listed = {cloud.path(name): found for name, found in cloud.fs.scan(cloud.folder)}
    cloud.put("b", b"new")
    cloud.fs.delete_file(cloud.path("c"))
    with cloud.requests() as made:
        assert cloud.fs.delete_unchanged_files(listed) == {}
    assert cloud.names() == ["b"]
    assert len(made) == (3 if is_trusted else 4)
    deletes = [each for each in made if each.method == "DELETE"]
    assert all("If-Match" in each.headers or "ifGenerationMatch" in each.query for each in deletes)


@on("minio")
def test_a_create_only_write_needs_no_right_to_look(cloud):
    cloud.proxy.inject(proxy.answer(403, "AccessDenied"), lambda each: each.method != "PUT")
    cloud.write("a", b"content", if_absent=True)
    with pytest.raises(errors.AlreadyExistsError):
        cloud.write("a", b"other", if_absent=True)
