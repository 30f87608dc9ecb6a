import gzip
import threading
import time
import tracemalloc

import pytest

import tensorvfs as tv
from tensorvfs import errors, gfile
from tensorvfs.files.location import Location
from tests.cloud.conftest import LARGE, MIB, everywhere, on
from tests.servers import proxy
from tests.servers.programs import BUCKET
from tests.support.stores import read

CONTENT = LARGE[:MIB]
LATE = 500_000  # Past what opening a file brings along.


def is_read(exchange):
    return exchange.is_read


def test_only_fetching_bytes_costs_a_request(cloud):
    cloud.put("a", CONTENT)
    [(_, listed)] = cloud.fs.scan(cloud.folder)
    with cloud.requests() as made:
        file = cloud.fs.open_listed_file(cloud.path("a"), listed)
        assert file.stat() == listed
        assert file.read_into(MIB, memoryview(bytearray(10))) == 0
        assert file.read_into(0, memoryview(bytearray(2 * MIB))) == MIB
    assert len(made) == 1
    assert cloud.fs.stat(cloud.path("a")) == cloud.open("a").stat() == listed


@on("gcs")
def test_one_connection_serves_read_after_read(cloud):
    cloud.put("a", LARGE)
    file = cloud.open("a")
    for offset in range(3):
        assert file.read(offset, 4 * MIB) == LARGE[offset : offset + 4 * MIB]
    assert len({each.client for each in cloud.proxy.seen}) == 1


@on("gcs")
def test_a_body_that_stalls_halfway_is_resumed(cloud):
    def stall_halfway(exchange):
        proxy.cut_short(exchange)
        proxy.stall(exchange)

    cloud.put("a", LARGE)
    cloud.configure(request_timeout=0.5, read_size="1GiB")
    cloud.proxy.inject(stall_halfway, is_read, times=1)
    assert cloud.read("a") == LARGE
    assert cloud.proxy.seen[-1].headers["Range"].startswith(f"bytes={len(LARGE) // 2}-")


@on("s3", "minio")
def test_a_small_object_comes_with_the_request_that_opens_it(cloud):
    cloud.put("a", b"small")
    with cloud.requests() as made:
        assert cloud.read("a") == b"small"
    assert len(made) == 1


@on("gcs")
@pytest.mark.parametrize("way", ["read", "read_bytes", "region", "gfile", "cached"])
def test_a_large_read_is_split(cloud, way, tmp_path, request):
    cloud.put("a", LARGE)
    cloud.configure(
        read_size="1MiB",
    )
    uri = f"{cloud.uri}/a"
    if way == "cached":
        tv.register_filesystem("cached", tv.layered(cloud.uri, "cache"))
        request.addfinalizer(lambda: tv.unregister_filesystem("cached"))
        tv.configure("cached", cache_dir=tmp_path)
    two_at_once = threading.Barrier(2, timeout=30)
    cloud.proxy.inject(lambda each: (two_at_once.wait(), proxy.pass_on(each)), is_read, times=2)
    ways = {
        "read": lambda: cloud.read("a"),
        "cached": lambda: read("cached://a"),
        "read_bytes": Location.of(uri).read_bytes,
        "region": lambda: cloud.fs.new_read_only_memory_region_from_file(cloud.path("a")).data(),
        "gfile": lambda: gfile.GFile(uri, "rb").read(),
    }
    assert ways[way]() == LARGE
    assert not two_at_once.broken
    assert way != "read" or sum(map(is_read, cloud.proxy.seen)) == 11


def test_a_body_goes_straight_into_the_buffer(s3_root, s3_server):
    filesystem, folder = tv.resolve(s3_root)
    s3_server.put(BUCKET, f"{folder.partition('/')[2]}/a", LARGE)
    file, buffer = filesystem.new_random_access_file(f"{folder}/a"), bytearray(len(LARGE))
    tracemalloc.start()
    try:
        file.read_into(0, memoryview(buffer))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert buffer == LARGE
    assert peak < len(LARGE) // 3


@everywhere
@pytest.mark.parametrize(
    "replacement", [CONTENT[::-1], b"short", None], ids=["same", "short", "gone"]
)
def test_a_replaced_object_is_an_error(cloud, replacement):
    cloud.put("a", CONTENT)
    file = cloud.open("a")
    assert file.read(0, LATE) == CONTENT[:LATE]
    if replacement:
        cloud.put("a", replacement)
    else:
        cloud.fs.delete_file(cloud.path("a"))
    with pytest.raises(errors.AbortedError, match="replaced or deleted"):
        file.read(LATE, 100)


def test_an_object_replaced_while_its_body_is_broken(cloud):
    def cut_and_replace(exchange):
        proxy.cut_short(exchange)
        cloud.put("a", CONTENT[::-1])

    cloud.put("a", CONTENT)
    cloud.proxy.inject(cut_and_replace, is_read, times=1)
    with pytest.raises(errors.AbortedError):
        cloud.read("a")


def test_a_server_that_ignores_the_pin_is_caught(cloud):
    def unpin(exchange):
        exchange.target = exchange.target.partition("&generation")[0]
        proxy.without_header("If-Match")(exchange)

    cloud.put("a", CONTENT)
    file = cloud.open("a")
    cloud.put("a", CONTENT[::-1])
    cloud.proxy.inject(unpin)
    with pytest.raises(errors.AbortedError):
        file.read(LATE, 100)


def test_a_broken_body_is_resumed_for_as_long_as_it_makes_progress(cloud):
    cloud.put("a", CONTENT)
    cloud.configure(max_attempts=2)
    file = cloud.open("a")
    # The wait lets the client take what came, before it learns that no more will.
    cloud.proxy.inject(lambda each: (proxy.cut_short(each), time.sleep(0.2)), times=3)
    with cloud.requests() as made:
        assert file.read(LATE, 80_000) == CONTENT[LATE : LATE + 80_000]
    starts = [LATE, LATE + 40_000, LATE + 60_000, LATE + 70_000]
    assert [each.headers["Range"] for each in made] == [f"bytes={n}-579999" for n in starts]


def test_a_server_that_ignores_ranges_serves_only_reads_from_the_start(cloud):
    cloud.put("a", CONTENT)
    cloud.proxy.inject(proxy.without_header("Range"))
    file = cloud.open("a")
    assert file.stat().length == MIB
    assert file.read(0, 100) == CONTENT[:100]
    with pytest.raises(errors.InternalError, match="the whole object"):
        file.read(LATE, 100)


@pytest.mark.parametrize("sent", ["bytes=500001-500100", "bytes=500000-500050"])
def test_a_wrong_range_is_refused(cloud, sent):
    def shift(exchange):
        exchange.headers.replace_header("Range", sent)
        proxy.pass_on(exchange)

    cloud.put("a", CONTENT)
    cloud.proxy.inject(shift, is_read)
    with pytest.raises(errors.InternalError, match=r"asked for bytes 5000\d\d-500099"):
        cloud.open("a").read(LATE, 100)


@everywhere
def test_an_object_stored_with_gzip_encoding_gives_its_stored_bytes(cloud):
    stored = gzip.compress(CONTENT.hex().encode(), 1)
    if cloud.scheme == "gs":
        cloud.server.put(BUCKET, cloud.key("a"), stored, {"contentEncoding": "gzip"})
    else:
        client = cloud.server.client
        client.put_object(Bucket=BUCKET, Key=cloud.key("a"), Body=stored, ContentEncoding="gzip")
    assert cloud.read("a") == stored
    assert cloud.open("a").read(LATE, 100) == stored[LATE : LATE + 100]


@on("gcs")
def test_an_object_that_is_inflated_on_the_way_is_refused(cloud):
    cloud.server.put(BUCKET, cloud.key("a"), gzip.compress(bytes(MIB)), {"contentEncoding": "gzip"})
    cloud.proxy.inject(proxy.without_header("Accept-Encoding"))
    with pytest.raises(errors.InternalError, match="another length"):
        cloud.read("a")
