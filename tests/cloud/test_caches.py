import time

import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.plugins.object_store.session import Cache
from tests.cloud.conftest import LARGE, on

pytestmark = on("gcs")
CONTENT = LARGE[:1000]


def length(cloud):
    return cloud.fs.stat(cloud.path("a")).length


def test_nothing_is_cached_until_asked_for(cloud):
    cloud.put("a", CONTENT)
    with cloud.requests() as made:
        assert (length(cloud), cloud.read("a")) == (length(cloud), cloud.read("a"))
    assert len(made) == 6


def test_statistics_are_kept_until_flushed_or_changed_here(cloud):
    cloud.configure(stat_cache_seconds=60)
    assert not cloud.fs.path_exists(cloud.path("a"))
    cloud.put("a", b"1")
    assert length(cloud) == 1
    cloud.put("a", b"22")
    assert length(cloud) == 1
    tv.flush_caches()
    assert length(cloud) == 2
    cloud.write("a", b"333")
    assert length(cloud) == 3
    cloud.fs.delete_recursively(cloud.folder)
    assert not cloud.fs.path_exists(cloud.path("a"))


def test_statistics_expire(cloud):
    cloud.configure(stat_cache_seconds=0.02)
    cloud.put("a", b"1")
    assert length(cloud) == 1
    cloud.put("a", b"22")
    time.sleep(0.03)
    assert length(cloud) == 2


def test_stale_statistics_cost_one_error_and_never_wrong_bytes(cloud):
    cloud.configure(stat_cache_seconds=60)
    cloud.put("a", b"old")
    assert cloud.read("a") == b"old"
    cloud.put("a", b"newer")
    with pytest.raises(errors.AbortedError):
        cloud.read("a")
    assert cloud.read("a") == b"newer"


def test_blocks_are_shared_bounded_and_never_stale(cloud):
    def requests_to_read(offset, count):
        file = cloud.open("a")
        with cloud.requests() as made:
            assert file.read(offset, count) == CONTENT[offset : offset + count]
        return len(made)

    cloud.configure(block_cache_size=300, block_size=100)
    cloud.put("a", CONTENT)
    assert requests_to_read(50, 200) == 3
    assert requests_to_read(0, 300) == 0
    assert requests_to_read(750, 250) == 3
    assert requests_to_read(0, 1) == 1
    tv.flush_caches()
    assert requests_to_read(0, 1) == 1
    cloud.put("a", CONTENT[::-1])
    assert cloud.read("a") == CONTENT[::-1]


def test_a_value_fetched_before_a_change_is_not_kept(cloud):
    cache = Cache(10)
    epoch = cache.epoch
    cache.forget("a")
    cache.put("a", "stale", epoch)
    assert cache.get("a") is None
