"""An FSDP2 job that can be killed on any rank, and resumes on any number of ranks.

    torchrun --nproc-per-node 2 examples/train_fsdp.py s3://bucket/run --steps 200

Run the same command again to go on from the last save. On the same number of ranks, it ends exactly
as if it had not been interrupted.
"""

import argparse
import hashlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tensorvfs as tv

VOCABULARY, WIDTH, SAVE_EVERY = 50, 32, 10
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(directory, steps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.GELU(), nn.Linear(WIDTH, VOCABULARY))
    fully_shard(model, mesh=init_device_mesh(DEVICE, (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    batches = torch.Generator().manual_seed(dist.get_rank())
    step = 0

    def snapshot():
        weights, moments = get_state_dict(model, optimizer)
        own = tv.PerRank(batches.get_state())
        return {"model": weights, "optimizer": moments, "batches": own, "step": step}

    with tv.CheckpointDirectory(directory, max_to_keep=2) as folder:
        # The template tells each rank which slices to read.
        if state := folder.load_state(snapshot() | {"batches": tv.PerRank.ALL}):
            weights, moments, step = state["model"], state["optimizer"], state["step"]
            set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
            if len(state["batches"]) == dist.get_world_size():
                batches.set_state(state["batches"][dist.get_rank()])
            else:
                batches.manual_seed(step * dist.get_world_size() + dist.get_rank())
        else:
            optimizer.state.clear()  # PyTorch took an empty step to make the template.
        say(f"starting after step {step}")

        while step < steps:
            tokens = torch.randint(VOCABULARY, (64,), generator=batches).to(DEVICE)
            loss = nn.functional.cross_entropy(model(tokens), (3 * tokens + 1) % VOCABULARY)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step % SAVE_EVERY == 0 or step == steps:
                folder.save_state(snapshot(), step, background=True)
                say(f"step {step}: loss {loss.item():.4f}")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", help="a folder on any scheme, which all ranks can reach")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--init-method", default="env://", help="how the ranks find each other")
    arguments = parser.parse_args()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, arguments.init_method, rank=rank, world_size=size)
    model = train(arguments.directory, arguments.steps)
    wholes = [each.detach().full_tensor().cpu().numpy().tobytes() for each in model.parameters()]
    say(f"weights {hashlib.sha256(b''.join(wholes)).hexdigest()}")
    dist.destroy_process_group()
