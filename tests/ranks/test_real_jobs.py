"""Jobs of several processes, on gloo and on JAX's runtime."""

import importlib.util
import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs.checkpoint import tools
from tests.servers.programs import free_port
from tests.support.shared import PROJECT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
KILLS = 10 if os.environ.get("STRESS") else 2
# JAX has no setting for the address that its collectives listen on.
ON_LOOPBACK = """
import functools, runpy, sys, jax, jaxlib._jax as native
native.make_gloo_tcp_collectives = functools.partial(
    native.make_gloo_tcp_collectives, hostname="127.0.0.1")
jax.distributed.initialize = functools.partial(
    jax.distributed.initialize, coordinator_bind_address=sys.argv[3],
    cluster_detection_method="deactivate")
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def require(module):
    if not importlib.util.find_spec(module):
        pytest.skip(f"{module} is not installed")


@contextmanager
def started(commands):
    """Run a process for each pair of arguments and variables."""
    interface = "lo0" if sys.platform == "darwin" else "lo"
    loopback = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
    common = os.environ | loopback | {"JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"}
    with ExitStack() as running:
        processes = []
        for arguments, variables in commands:
            command = [sys.executable, *map(str, arguments)]
            options = {"cwd": PROJECT, "env": common | variables, "stdout": subprocess.PIPE}
            processes.append(running.enter_context(subprocess.Popen(command, text=True, **options)))
            running.callback(processes[-1].kill)
        yield processes


def finish(processes):
    """Return the lines of rank 0, once all ranks have succeeded."""
    while None in (codes := [each.poll() for each in processes]) and not any(codes):
        time.sleep(0.1)
    assert codes == [0] * len(processes)
    return [line for line in processes[0].stdout if not line.startswith("[Gloo]")]


@pytest.mark.parametrize(("framework", "size"), [("torch", 4), ("jax", 2)])
def test_every_placement(framework, size, tmp_path):
    require(framework)
    module, port = f"tests.ranks.{framework}_job", free_port()
    with started((["-m", module, rank, port, tmp_path], {}) for rank in range(size)) as processes:
        finish(processes)
    indexes = list(tmp_path.glob("*.index"))
    assert indexes and all(tools.verify(index).ok for index in indexes)
    if framework == "jax" and importlib.util.find_spec("tensorflow"):
        from tensorflow.python.training.py_checkpoint_reader import NewCheckpointReader

        theirs, ours = NewCheckpointReader(f"{tmp_path}/state"), tv.load_checkpoint(indexes[0])
        for name in (f"arrays/{number}" for number in range(6)):
            np.testing.assert_array_equal(theirs.get_tensor(name), ours[name])


def fsdp_job(folder, steps, size, scratch):
    meeting = f"file://{scratch}/meet-{os.urandom(4).hex()}"
    arguments = ["examples/train_fsdp.py", folder, "--steps", steps, "--init-method", meeting]
    return started((arguments, {"RANK": str(r), "WORLD_SIZE": str(size)}) for r in range(size))


def jax_job(folder, steps, size, _):
    script = ["-c", ON_LOOPBACK, "examples/train_jax_sharded.py"]
    job = ["--coordinator", f"127.0.0.1:{free_port()}", "--processes", size]
    return started(
        ([*script, *job, "--process", rank, folder, "--steps", steps], {}) for rank in range(size)
    )


@pytest.mark.parametrize(("start", "needs"), [(fsdp_job, "torch"), (jax_job, "optax")])
def test_a_killed_job_ends_as_an_uninterrupted_one(start, needs, minio_root, tmp_path):
    require(needs)
    chance = random.Random(needs)
    for kill in range(KILLS):
        with start(minio_root, 10**9, 2, tmp_path) as doomed:
            saves = (line for line in doomed[0].stdout if line.startswith("step "))
            assert len([next(saves) for _ in range(2)]) == 2
            time.sleep(chance.uniform(0, 0.15))
            doomed[kill % 2].kill()
            time.sleep(chance.uniform(0, 0.3))  # The other rank goes on until its launcher ends it.
    saved = int(tv.latest_checkpoint(minio_root).rpartition("-")[2])
    steps, whole = saved + 25, tmp_path / "whole"
    with (
        start(minio_root, steps, 2, tmp_path) as resumed,
        start(whole, steps, 2, tmp_path) as other,
    ):
        ours, theirs = finish(resumed), finish(other)
    assert ours[0] == f"starting after step {saved}\n" and ours[-1].startswith("weights")
    assert ours[1:] == theirs[-len(ours) + 1 :] and tools.diff(minio_root, whole).ok

    kept = [tv.load_checkpoint(each) for each in tv.CheckpointDirectory(minio_root).checkpoints]
    files = [name for each in kept for name in each._handle.source.index.files]
    assert len(kept) == 2 and sorted(tv.gfile.listdir(minio_root)) == sorted(["checkpoint", *files])

    with (
        start(minio_root, steps, 1, tmp_path) as one,
        start(minio_root, steps, 3, tmp_path) as three,
    ):
        assert finish(one) == finish(three) == [f"starting after step {steps}\n", ours[-1]]
