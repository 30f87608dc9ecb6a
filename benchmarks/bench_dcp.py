"""``torch.distributed.checkpoint``: loading on two ranks from afar, and converting on disk."""

import os
import shutil
import tempfile
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import tensorvfs as tv
from benchmarks import workloads
from benchmarks.far_link import far_link
from benchmarks.harness import MIB, TVFS, faster, memory, run_process, run_python

ROUNDS = 3
_DCP_TO_TORCH = (
    "import sys; from torch.distributed.checkpoint.format_utils import dcp_to_torch_save; "
    "dcp_to_torch_save(*sys.argv[1:])"
)


def on_two_ranks(job, *arguments):
    """Run ``job(state, *arguments)`` where gpt2 is sharded by rows. Return the first's result."""
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (f"file://{folder}/meet", results, job, arguments), 2)
    return results.get()


def _rank(rank, rendezvous, results, job, arguments):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)  # As torchrun does.
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    state = {
        name: distribute_tensor(torch.from_numpy(each), mesh, [Shard(0)], src_data_rank=None)
        for name, each in workloads.gpt2_tensors().items()
    }
    result = job(state, *arguments)
    if not rank:
        results.put(result)
    dist.destroy_process_group()


def _save(state, folder, copies):
    dcp.save({f"copy{number}": state for number in range(copies)}, checkpoint_id=folder)


def connector(uri, *, writes=False):
    """Return the reader or writer of Amazon's connector."""
    from s3torchconnector import S3ClientConfig
    from s3torchconnector._s3client import S3Client
    from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

    storage = (S3StorageWriter if writes else S3StorageReader)("us-east-1", uri)
    config = S3ClientConfig(force_path_style=True)
    endpoint = os.environ["AWS_ENDPOINT_URL"]  # The reader has no argument for it.
    storage.fs._client = S3Client("us-east-1", endpoint=endpoint, s3client_config=config)
    return storage


def _load(state, uri):
    expected = {name: each.to_local().clone() for name, each in state.items()}
    readers, best = (
        (lambda: tv.runtime.torch.StorageReader(uri), lambda: connector(uri)),
        [float("inf")] * 2,
    )
    for _ in range(ROUNDS):
        for number, reader in enumerate(readers):
            for each in state.values():
                each.to_local().zero_()
            dist.barrier()
            start = time.perf_counter()
            dcp.load({"copy0": state}, storage_reader=reader())
            best[number] = min(best[number], time.perf_counter() - start)
            assert all(torch.equal(state[name].to_local(), expected[name]) for name in state)
    return best


def saved(copies):
    return workloads.cached(f"gpt2-dcp-{copies}", lambda to: on_two_ranks(_save, to, copies))


def load():
    with far_link() as link:
        for file in saved(1).iterdir():
            link.upload(file, f"step/{file.name}")
        ours, theirs = on_two_ranks(_load, f"s3://{link.bucket}/step")
    yield faster("dcp.load gpt2 on two ranks, far link", ours, "s3torchconnector", theirs, 1.5)


def convert():
    def measure(run, *command, name):
        folder = tempfile.mkdtemp(dir=saved(1).parent)
        try:
            return run(*command, f"{folder}/{name}")
        finally:
            shutil.rmtree(folder)

    def ours(copies):
        return measure(run_process, TVFS, "ckpt", "convert", saved(copies), name="m.safetensors")

    rounds = [
        (ours(1), measure(run_python, _DCP_TO_TORCH, saved(1), name="m.pt")) for _ in range(ROUNDS)
    ]
    (seconds, peak), (theirs, their_peak) = map(min, zip(*rounds, strict=True))
    yield faster("gpt2 from DCP to safetensors, whole process", seconds, "dcp_to_torch", theirs, 2)
    yield memory("The same, peak memory", peak, 300 * MIB, f"dcp_to_torch {their_peak // MIB} MiB")
    yield memory("The same at ten times the size", ours(10)[1], 300 * MIB)


def run():
    yield from load()
    yield from convert()
