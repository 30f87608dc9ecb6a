"""One of two gloo ranks: ``RANK RENDEZVOUS_FILE URI...``. Each URI is an empty folder."""

import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import tensorvfs as tv
from tensorvfs.records import RecordWriter
from tests.support.isolation import refuse_other_hosts
from tests.support.minimal_plugins import RenameFilesystem

WEIGHTS = torch.arange(1024 * 3000, dtype=torch.float32).reshape(1024, -1)


def state(mesh, weights, dimension, step):
    return {"weights": distribute_tensor(weights, mesh, [Shard(dimension)]), "step": step}


def check(mesh, root):
    uri = f"tvfs://{root}/step-1"
    dcp.save(state(mesh, -WEIGHTS, 0, 1), checkpoint_id=uri)
    with pytest.warns(UserWarning, match="overwriting"):
        dcp.async_save(state(mesh, WEIGHTS, 0, 2), checkpoint_id=uri).result()
    assert tv.gfile.listdir(f"{root}/step-1") == [".metadata", "__0_0.distcp", "__1_0.distcp"]

    loaded = state(mesh, torch.zeros_like(WEIGHTS), 1, 0)  # Saved by rows, and loaded by columns.
    dcp.load(loaded, checkpoint_id=uri)
    assert loaded["step"] == 2
    assert torch.equal(loaded["weights"].full_tensor(), WEIGHTS)
    for dimension in (0, 1):
        loaded = state(mesh, torch.zeros_like(WEIGHTS), dimension, 0)
        dcp.load(loaded, storage_reader=tv.runtime.torch.StorageReader(f"{root}/step-1"))
        assert loaded["step"] == 2
        assert torch.equal(loaded["weights"].full_tensor(), WEIGHTS)
    with pytest.raises(dcp.CheckpointException, match="absent"):
        dcp.load(loaded, checkpoint_id=f"tvfs://{root}/absent")


def check_the_dataset_knows_its_rank(root):
    if dist.get_rank() == 0:
        with RecordWriter(f"{root}/records") as writer:
            for number in range(6):
                writer.write(b"%d" % number)
    dist.barrier()
    dataset = tv.runtime.torch.RecordDataset(f"{root}/records", int)
    assert list(dataset) == list(range(dist.get_rank(), 6, 2))


def main(rank, rendezvous, *roots):
    sys.addaudithook(refuse_other_hosts)
    tv.register_filesystem("custom", RenameFilesystem)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=int(rank), world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for root in roots:
        check(mesh, root)
    check_the_dataset_knows_its_rank(roots[0])
    dist.barrier()
    dist.destroy_process_group()


main(*sys.argv[1:])
