"""Retries, and what users are told when they do not help."""

import socket
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.plugins.gcs.client import GCSClient
from tensorvfs.plugins.http import retries
from tensorvfs.plugins.http.messages import Request
from tensorvfs.plugins.object_store.client import StoreRequest
from tensorvfs.plugins.object_store.store import Key
from tests.cloud.conftest import everywhere, on
from tests.servers import proxy

PASSING = {
    "reset": proxy.reset,
    "stall": proxy.stall,
    **{str(status): proxy.answer(status) for status in (408, 429, 500, 502, 503, 504)},
}


@on("gcs")
@pytest.mark.parametrize("fault", PASSING)
def test_a_passing_fault_is_retried(cloud, fault):
    cloud.put("a", b"content")
    cloud.configure(request_timeout=0.3 if fault == "stall" else None)
    cloud.proxy.inject(PASSING[fault], times=2)
    tv.metrics.reset()
    assert cloud.fs.get_file_size(cloud.path("a")) == 7
    assert tv.metrics.get("retries", "gs") == tv.metrics.get("requests", "gs") - 1 >= 2


def test_there_is_one_layer_of_retries(cloud):
    cloud.configure(max_attempts=4)
    cloud.proxy.inject(proxy.answer(503, "SlowDown"))
    with pytest.raises(errors.UnavailableError, match=r"503 SlowDown.*tried 4 times"):
        cloud.fs.path_exists(cloud.path("a") + "/")
    assert len(cloud.proxy.seen) == 4


def test_a_refusal_is_not_retried(cloud):
    cloud.proxy.inject(proxy.answer(403, "AccessDenied"))
    with pytest.raises(errors.PermissionDeniedError, match=f"set {cloud.scheme}"):
        cloud.open("a")
    assert len({each.target for each in cloud.proxy.seen}) == len(cloud.proxy.seen) <= 2


def test_stalls_end_at_the_deadline(cloud):
    cloud.configure(request_timeout=0.05, retry_deadline=0.1, max_attempts=1000)
    cloud.proxy.inject(proxy.stall)
    with pytest.raises(errors.DeadlineExceededError, match=f"{cloud.scheme}.request_timeout"):
        cloud.open("a")
    assert len(cloud.proxy.seen) <= 4


@on("gcs")
def test_a_connection_that_the_server_closed_while_idle_is_not_used(cloud):
    cloud.put("a")
    cloud.configure(max_attempts=1)
    cloud.proxy.inject(lambda each: (proxy.pass_on(each), each.hang_up()))
    for _ in range(2):
        assert cloud.fs.path_exists(cloud.path("a"))
        time.sleep(0.2)


def test_waits_grow_vary_and_heed_the_server(monkeypatch):
    class Clock(list):
        wait = list.append

        def is_set(self):
            return False

    def waits(**hint):
        clock = Clock([0])
        monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=lambda: sum(clock)))
        backoff = retries.Backoff(retries.RetryPolicy(60, None), Request("GET", cancelled=clock))
        with pytest.raises(errors.UnavailableError):
            while True:
                backoff.wait(retries.Transient(errors.UnavailableError(), **hint))
        return clock[1:]

    first = waits()
    assert sum(first) == pytest.approx(60)
    assert first[:8] == sorted(first[:8]) and first[0] < 0.1 and 5 <= max(first) <= 10
    assert first != waits()
    assert min(waits(wait_at_least=3)) == 3
    assert waits(wait_at_least=3600) == []


@everywhere
def test_a_missing_bucket_is_named_by_every_operation(cloud):
    filesystem = cloud.fs
    for operation in (
        lambda: filesystem.stat("no-such"),
        lambda: filesystem.stat("no-such/a"),
        lambda: filesystem.get_children("no-such"),
        lambda: filesystem.get_matching_paths("no-such/a*"),
        lambda: filesystem.new_random_access_file("no-such/a"),
        lambda: filesystem.new_writable_file("no-such/a").close(),
        lambda: filesystem.new_appendable_file("no-such/a").close(),
        lambda: filesystem.delete_file("no-such/a"),
        lambda: filesystem.delete_recursively("no-such/a"),
        lambda: tv.load_checkpoint(f"{cloud.scheme}://no-such/model"),
    ):
        with pytest.raises(errors.NotFoundError, match="the bucket 'no-such' does not exist"):
            operation()
    with pytest.raises(errors.NotFoundError, match="no such file"):
        filesystem.stat(cloud.path("a"))


def test_a_server_that_stops_taking_an_upload_is_a_stall(forgets_settings):
    with socket.create_server(("127.0.0.1", 0)) as never_reads:
        endpoint = f"http://127.0.0.1:{never_reads.getsockname()[1]}"
        tv.configure("gs", endpoint=endpoint, request_timeout=0.2, max_attempts=1)
        client = GCSClient(tv.resolve("gs://bucket")[0].options)
        with closing(client), pytest.raises(errors.DeadlineExceededError):
            client.call(StoreRequest("PUT", Key("bucket", "a"), body=bytes(64 << 20)))


def test_an_endpoint_that_is_some_other_server(cloud):
    cloud.proxy.inject(lambda each: each.reply(200, {}, b"<html>Welcome</html>"))
    for operation in (cloud.fs.stat, cloud.fs.get_children, cloud.fs.new_random_access_file):
        with pytest.raises(errors.InternalError, match=f"{cloud.scheme}.endpoint"):
            operation(cloud.path("a"))


@on("gcs")
def test_a_servers_words_cannot_drive_the_terminal(cloud):
    body = b'{"error": {"message": "no\\u001b[2J\\nway"}}'
    cloud.proxy.inject(lambda each: each.reply(400, {}, body))
    with pytest.raises(errors.InvalidArgumentError, match=r"no \[2J way"):
        cloud.open("a")
