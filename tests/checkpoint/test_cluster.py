"""The tools on a real cluster of worker processes, against S3."""

import multiprocessing
import os
import signal
import time
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs.checkpoint import tasks, tools
from tensorvfs.filesystem_api import FilesystemWrapper, Option
from tensorvfs.runtime.dask import as_array, connect
from tests.checkpoint.samples import FIXTURES
from tests.checkpoint.test_commands import ckpt
from tests.support.minimal_plugins import registered
from tests.support.stores import read

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.xdist_group("cluster")


class Booby(FilesystemWrapper):
    """S3 under another scheme. The first worker to reach the operation named by ``trap`` dies."""

    declared_options = (Option("trap", str, None, "A file that names an operation."),)

    def __init__(self, options):
        super().__init__(tv.resolve("s3://bucket")[0], options)

    def around(self, operation, *paths):
        trap = f"{self.options['trap']}.{operation}"
        if distributed.worker.Worker._instances and ".data-" in "".join(paths):
            try:
                os.unlink(trap)
            except FileNotFoundError:
                pass
            else:
                os.kill(os.getpid(), signal.SIGKILL)
        return super().around(operation, *paths)


@pytest.fixture(scope="module")
def client(s3_server):
    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        connect(cluster.scheduler_address) as client,
    ):
        yield client


@pytest.fixture
def pair(s3_root, monkeypatch):
    monkeypatch.setattr(tasks, "_SMALLEST_TASK", 100_000)
    random = np.random.default_rng(0)
    return [
        tv.save_checkpoint(
            f"{s3_root}/{name}", {f"w{n}": random.normal(size=(100, 100)) for n in range(6)}
        )
        for name in "ab"
    ]


def stored(prefix):
    filesystem, path = tv.resolve(prefix)
    return [read(f"s3://{each}") for each in filesystem.get_matching_paths(f"{path}*")]


JOBS = {
    "convert.safetensors": lambda pair, *to, **on: tools.convert(
        pair[0], *to, dtype="float16", **on
    ),
    "convert.npz": lambda pair, *to, **on: tools.convert(pair[0], *to, **on),
    "edit": lambda pair, *to, **on: tools.edit(
        pair[0], *to, rename={"w": "v"}, max_shard_size=50_000, **on
    ),
    "average": lambda pair, *to, **on: tools.average(pair, *to, max_shard_size=160_000, **on),
}


@pytest.mark.slow
def test_results_equal_those_of_one_machine(client, pair, s3_root):
    for job in (tools.verify, tools.stats):
        assert job(pair[0], executor=client) == job(pair[0])
    assert tools.diff(*pair, executor=client) == tools.diff(*pair)
    for name, job in JOBS.items():
        job(pair, f"{s3_root}/here/{name}")
        before = tv.metrics.get("bytes_read") + tv.metrics.get("bytes_written")
        job(pair, f"{s3_root}/there/{name}", executor=client)
        assert tv.metrics.get("bytes_read") + tv.metrics.get("bytes_written") - before < 5000
        assert stored(f"{s3_root}/there/{name}") == stored(f"{s3_root}/here/{name}") != []
    assert ckpt("stats", pair[0], "--json", "--scheduler", client.scheduler.address) == ckpt(
        "stats", pair[0], "--json"
    )


@pytest.mark.slow
def test_workers_get_our_plugin_and_settings_and_one_may_die(client, pair, s3_root, tmp_path):
    through = [each.replace("s3://", "booby://") for each in (*pair, s3_root)]
    with registered("booby", Booby):
        tv.configure("booby", trap=str(tmp_path / "trap"))
        (tmp_path / "trap.new_random_access_file").touch()
        assert tools.stats(through[0], executor=client).tensors == (tools.stats(pair[0]).tensors)
        (tmp_path / "trap.new_atomic_file").touch()
        JOBS["average"](through[:2], f"{through[2]}/there", executor=client)
        lazy = as_array(tv.load_checkpoint(through[0])["w1"], chunks=(30, 60))
        assert np.array_equal(client.compute(lazy).result(), tv.load_variable(pair[0], "w1"))
    assert os.listdir(tmp_path) == []
    JOBS["average"](pair, f"{s3_root}/here")
    assert stored(f"{s3_root}/there") == stored(f"{s3_root}/here")


@pytest.mark.slow
def test_workers_get_an_endpoint_that_only_our_environment_has(pair, monkeypatch):
    expected = tools.stats(pair[0])
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
        elsewhere.setenv("AWS_MAX_ATTEMPTS", "1")
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        assert pool.submit(os.getenv, "AWS_ENDPOINT_URL").result() == "http://127.0.0.1:9"
    with pool:
        assert tools.stats(pair[0], executor=pool) == expected


def test_a_workers_error_reaches_the_caller_and_leaves_no_output(client, pair, s3_root):
    tv.gfile.remove(f"{pair[0]}.data-00000-of-00001")
    with pytest.raises(tv.errors.NotFoundError, match="shard"):
        tools.convert(pair[0], f"{s3_root}/out", executor=client)
    assert stored(f"{s3_root}/out") == []


@dataclass
class Sleep:
    """Leaves a file when it has slept; without one, it fails as a task of ours never does."""

    mark: Path | None
    size = 1

    def run(self, advance):
        time.sleep(1 if self.mark else 0.3)
        self.mark.touch()


@pytest.mark.slow
def test_after_a_foreign_failure_the_error_is_ours_and_no_task_still_runs(client, tmp_path):
    with pytest.raises(tv.errors.UnknownError, match="could not run a task: AttributeError"):
        tasks.Runner(client).run([Sleep(None), Sleep(tmp_path / "late")])
    assert os.listdir(tmp_path) == ["late"]


def test_a_task_that_the_executor_cancels_is_our_error():
    class Cancelling(Executor):
        def submit(self, call):
            future = Future()
            future.cancel()
            future.set_running_or_notify_cancel()
            return future

    with pytest.raises(tv.errors.CancelledError, match="scheduler"):
        tools.stats(FIXTURES / "v2", executor=Cancelling())


def test_more_tasks_than_are_sent_at_once(client, tmp_path):
    prefix = tv.save_checkpoint(tmp_path / "m", {f"w{n}": n for n in range(70)})
    result = tools.edit(prefix, tmp_path / "out", num_shards=70, executor=client)
    assert result.num_shards == 70 and tools.diff(prefix, result.uri).ok


@pytest.mark.parametrize("name", ["out", "out.npz"])
def test_storage_that_workers_do_not_share_is_an_error(client, name):
    target = f"memory://unshared-{name}"  # At the root, which every process has.
    with pytest.raises(tv.errors.OpError, match=r"seen from|share"):
        tools.convert(FIXTURES / "v2", target, include="grid", executor=client)


def test_a_dask_array_reads_only_the_chunks_that_are_used(tmp_path):
    values = np.arange(40_000.0).reshape(400, 100)
    checkpoint = tv.load_checkpoint(
        tv.save_checkpoint(tmp_path / "m", {"w": values, "s": 3, "t": ["a"]})
    )
    before = tv.metrics.get("bytes_read")
    assert (
        as_array(checkpoint["w"], chunks=(50, 100))[50:100].sum().compute() == values[50:100].sum()
    )
    assert tv.metrics.get("bytes_read") - before == 256 << 10  # The block that holds those rows.
    assert [as_array(checkpoint[name]).compute().tolist() for name in "stw"] == [
        3,
        [b"a"],
        values.tolist(),
    ]


def test_no_scheduler_is_a_clear_error():
    with pytest.raises(tv.errors.UnavailableError, match="no Dask scheduler"):
        connect("tcp://127.0.0.1:9", timeout=0.2)
