"""One of four gloo ranks: ``RANK PORT FOLDER``. Rank 0 holds the store, on loopback."""

import socket
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tensorvfs as tv

rank, port, folder = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
listener = None if rank else socket.create_server(("127.0.0.1", port)).detach()
store = dist.TCPStore("127.0.0.1", port, 4, not rank, master_listen_fd=listener)
dist.init_process_group("gloo", store=store, rank=rank, world_size=4)
square, line = (
    init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")),
    DeviceMesh("cpu", range(4)),
)
torch.manual_seed(0)


def spread(whole, mesh, *placements):
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


def check_placements():
    large = torch.rand(1001, 1200)
    wholes = {
        "uneven": torch.rand(7, 5).bfloat16(),
        "few rows": torch.rand(1, 3).half(),
        "blocks": torch.arange(35).reshape(7, 5),
        "hybrid": large,
        "replicated": large + 1,
        "scalar": torch.tensor(3.0),
        "empty": torch.ones(0, 2),
        "on each half": large[:500] + 2,
        "also on each half": large[500:] + 2,
        "on two ranks": torch.rand(5),
    }
    homes = {
        "uneven": (line, Shard(0)),
        "few rows": (line, Shard(0)),
        "blocks": (square, Shard(1), Shard(0)),
        "hybrid": (square, Replicate(), Shard(1)),
        "replicated": (line, Replicate()),
        "scalar": (line, Replicate()),
        "empty": (line, Shard(1)),
        "on each half": (square["tp"], Shard(0)),
        "also on each half": (square["tp"], Shard(1)),
        "on two ranks": (DeviceMesh("cpu", [1, 3]), Shard(0)),
    }
    tree = {name: spread(whole, *homes[name]) for name, whole in wholes.items()}
    for name in ("hybrid", "few rows"):
        tree[f"tied {name}"], wholes[f"tied {name}"] = tree[name].detach(), wholes[name]
    prefix = tv.save_state(f"{folder}/placements", tree, max_shard_size="3MB")
    torch.testing.assert_close(tv.load_state(prefix), wholes, rtol=0, atol=0)
    assert not any(name.startswith("tied") for name in tv.load_checkpoint(prefix))
    for name, back in tv.load_state(prefix, tree).items():
        assert torch.equal(back.to_local(), tree[name].to_local()), name
    like = {
        n: spread(w * 0, line, Shard(w.ndim - 1)) for n, w in wholes.items() if w.ndim and w.numel()
    }
    for name, back in tv.load_state(prefix, like, partial=True).items():
        assert torch.equal(back.full_tensor(), wholes[name]), name

    tv.metrics.reset()
    tv.save_state(f"{folder}/balance", tree)
    assert tv.metrics.get("bytes_written") == pytest.approx(3 * large.nbytes / 4, rel=0.05)

    experts = DTensor.from_local(torch.full((2,), rank), square["tp"], [Shard(0)])
    with pytest.raises(tv.errors.InvalidArgumentError, match="ranks 0 and 2 have different values"):
        tv.save_state(f"{folder}/experts", {"w": experts})
    with pytest.raises(tv.errors.InvalidArgumentError, match="do not make whole tensors"):
        tv.save_state(f"{folder}/crossed", {"w": spread(large, line, Shard(rank % 2))})


def job(is_two_dimensional):
    model = nn.Sequential(nn.Linear(5, 12), nn.ReLU(), nn.Linear(12, 3))
    if is_two_dimensional:
        parallelize_module(model, square["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    model.register_parameter("unused", nn.Parameter(torch.ones(4)))
    fully_shard(model, mesh=square["dp"] if is_two_dimensional else line)
    return model, torch.optim.AdamW(model.parameters(), lr=0.1)


def step(model, optimizer):
    model(torch.ones(2, 5)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return [each.full_tensor() for each in model.parameters()]


def check_fsdp_with_tensor_parallelism():
    first, run = job(True), tv.CheckpointDirectory(f"{folder}/run")
    step(*first)
    run.save_state(get_state_dict(*first), background=True)
    expected = step(*first)
    for is_two_dimensional, tolerance in ((True, 0), (False, 1e-5)):
        fresh = job(is_two_dimensional)
        weights, moments = run.load_state(get_state_dict(*fresh))
        lenient = StateDictOptions(strict=False)
        set_state_dict(*fresh, model_state_dict=weights, optim_state_dict=moments, options=lenient)
        torch.testing.assert_close(step(*fresh), expected, rtol=tolerance, atol=tolerance)


check_placements()
check_fsdp_with_tensor_parallelism()
if rank != 2:
    with pytest.raises(tv.errors.DeadlineExceededError, match="rank 2 made no progress for 5 s"):
        tv.save_state(f"{folder}/deserted", tv.PerRank(rank), timeout=5)
