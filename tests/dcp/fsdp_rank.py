"""One of two gloo ranks that train a small Llama under FSDP2: ``RANK FOLDER URI``."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import tensorvfs as tv

rank, folder, uri = sys.argv[1:]
dist.init_process_group("gloo", f"file://{folder}/meet", rank=int(rank), world_size=2)
torch.manual_seed(0)
sizes = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 45}  # Odd ones cut unevenly.
model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4))
for part in (*model.model.layers, model):
    fully_shard(part)
optimizer, tokens = torch.optim.AdamW(model.parameters(), lr=0.01), torch.arange(20)[None]
model(tokens, labels=tokens).loss.backward()
optimizer.step()

state = dict(zip(("net", "adam"), get_state_dict(model, optimizer), strict=True))
dcp.save(state, checkpoint_id=f"tvfs://{uri}")
for weight in state["net"].values():
    weight.zero_()
dcp.load(state, storage_reader=tv.runtime.torch.StorageReader(uri))
with torch.no_grad():
    logits = model(tokens).logits
if rank == "0":
    model.config.save_pretrained(f"{folder}/hub")
    torch.save(logits, f"{folder}/logits.pt")
dist.destroy_process_group()
