"""Other people's readers and writers, through our plugins and over the far link.

BENCH_SEEKING picks among the parts: dcp, tensorflow, files.
"""

import importlib.util
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import tensorvfs as tv
from benchmarks import harness, workloads
from benchmarks.far_link import far_link
from benchmarks.harness import Row, best_times, within

_DATA_FILE = "gpt2/model.data-00000-of-00001"


def measured(job):
    """Return the seconds that a job takes, and the bytes that it fetches through us."""
    before, start = tv.metrics.get("bytes_read", "s3"), time.perf_counter()
    job()
    return time.perf_counter() - start, tv.metrics.get("bytes_read", "s3") - before


def bytes_row(job, fetched, size, at_most):
    texts = f"{fetched / 1e6:.0f} MB", f"stored {size / 1e6:.0f} MB", f"{fetched / size:.2f}x"
    return Row(job, *texts, f"<= {at_most}x", fetched <= at_most * size)


def in_processes(*argument_lists):
    """Run this module's jobs side by side, and return what each reports."""
    start = [sys.executable, "-m", "benchmarks.bench_seeking"]
    processes = [
        subprocess.Popen([*start, *each], stdout=subprocess.PIPE, cwd=harness.PROJECT)
        for each in argument_lists
    ]
    return [json.loads(each.communicate()[0].splitlines()[-1]) for each in processes]


def dcp_rank(rank, meeting_file, uri):
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    import tensorvfs.runtime.fsspec  # noqa: F401

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{meeting_file}", rank=int(rank), world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    saved = {
        name: distribute_tensor(torch.from_numpy(array), mesh, [Shard(0)])
        for name, array in workloads.gpt2_tensors().items()
    }
    dcp.save(saved, checkpoint_id=f"tvfs://{uri}")

    def load(checkpoint):
        state = {name: torch.zeros_like(tensor) for name, tensor in saved.items()}
        dist.barrier()
        result = measured(lambda: (dcp.load(state, checkpoint_id=checkpoint), dist.barrier()))
        assert all(torch.equal(state[name].to_local(), saved[name].to_local()) for name in saved)
        return result

    ours, peer = zip(*((load(f"tvfs://{uri}"), load(uri)) for _ in range(2)), strict=True)
    dist.destroy_process_group()
    return {"ours": min(ours), "s3fs": min(peer)[0]}


def dcp_rows(link, size):
    with tempfile.TemporaryDirectory() as folder:
        arguments = f"{folder}/meeting", f"s3://{link.bucket}/dcp"
        ranks = in_processes(*(["dcp_rank", rank, *arguments] for rank in "01"))
    job = "dcp.load through tvfs://, two ranks"
    yield within(job, ranks[0]["ours"][0], "s3fs", ranks[0]["s3fs"], 0.5)
    yield bytes_row(f"{job}, bytes", sum(rank["ours"][1] for rank in ranks), size, 1.2)


def tensorflow_jobs(root):
    import tensorflow as tf

    tv.runtime.tensorflow.install("s3")
    prefix, tensors = f"{root}/gpt2/model", workloads.gpt2_tensors()
    checkpoint = tf.train.Checkpoint(weights=[tf.Variable(each) for each in tensors.values()])

    def loop(order):
        reader = tf.train.load_checkpoint(prefix)
        return [reader.get_tensor(name) for name in order]

    shuffled = random.Random(0).sample(sorted(tensors), len(tensors))
    jobs = {
        "read": lambda: tv.load_checkpoint(prefix).read(),
        "by name": lambda: loop(sorted(tensors)),
        "shuffled": lambda: loop(shuffled),
        "save": lambda: tv.save_checkpoint(f"{root}/ours/model", tensors),
        "write": lambda: checkpoint.write(f"{root}/theirs/model"),
    }
    rounds = [{name: measured(job) for name, job in jobs.items()} for _ in range(5)]
    assert (loop(["wpe"])[0] == tensors["wpe"]).all()
    return {name: min(each[name] for each in rounds) for name in jobs}


def tensorflow_rows(link, size):
    (best,) = in_processes(["tensorflow_jobs", f"s3://{link.bucket}"])
    for order in ("by name", "shuffled"):
        job = f"TensorFlow's get_tensor loop, {order}"
        row = within(job, best[order][0], "our read()", best["read"][0], 4)
        # No guess foresees a shuffle, and only a quarter of the file fits in the window.
        yield row if order == "by name" else replace(row, target="", met=None)
        yield bytes_row(f"{job}, bytes", best[order][1], size, 1.3)
    job = "TensorFlow's Checkpoint.write of gpt2"
    yield within(job, best["write"][0], "save_checkpoint", best["save"][0], 2.3)


def file_rows(link, size):
    uri = f"s3://{link.bucket}/{_DATA_FILE}"

    def scattered():
        with tv.open(uri, "rb") as file:
            for offset in random.Random(0).sample(range(size - 2000), 50):
                file.seek(offset)
                file.read(2000)

    def in_steps(step):
        with tv.open(uri, "rb") as file:
            while file.read(step):
                pass

    fetched = measured(scattered)[1]
    yield Row(
        "50 scattered reads of 2 KB", f"{fetched / 1e6:.1f} MB", "", "", "<= 5 MB", fetched <= 5e6
    )
    whole, small, large = best_times(*(lambda n=n: in_steps(n) for n in (-1, 8 << 10, 16 << 20)))
    yield within("Read 498 MB in steps of 8 KiB", small, "one read()", whole, 2)
    yield within("Read 498 MB in steps of 16 MiB", large, "one read()", whole, 2)


def run():
    parts = {"dcp": dcp_rows, "tensorflow": tensorflow_rows, "files": file_rows}
    needs = {"dcp": ["torch", "s3fs"], "tensorflow": ["tensorflow"]}
    folder = Path(workloads.gpt2()).parent
    with far_link(harness.DATA) as link:
        for file in folder.iterdir():
            link.upload(file, f"gpt2/{file.name}")
        size = (folder.parent / _DATA_FILE).stat().st_size
        for name in os.environ.get("BENCH_SEEKING", " ".join(parts)).split():
            if missing := [
                each for each in needs.get(name, ()) if not importlib.util.find_spec(each)
            ]:
                print(f"skipped: {' and '.join(missing)} is not installed")
            else:
                yield from parts[name](link, size)


if __name__ == "__main__":
    print(
        json.dumps(
            {"dcp_rank": dcp_rank, "tensorflow_jobs": tensorflow_jobs}[sys.argv[1]](*sys.argv[2:])
        )
    )
