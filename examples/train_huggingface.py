"""A Trainer job that can be killed at any moment, and ends exactly as if it had not been.

    hf download distilbert/distilgpt2 config.json model.safetensors --local-dir distilgpt2
    tvfs sync distilgpt2 s3://bucket/distilgpt2
    python examples/train_huggingface.py s3://bucket/distilgpt2 s3://bucket/run --steps 20

Run the same command again, on this machine or another, to go on from the last upload.
"""

import argparse
import hashlib
import tempfile

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, set_seed

import tensorvfs as tv

LENGTH, SAVE_EVERY = 8, 2


def counting(starts):
    """Return sequences of tokens that count upwards, in place of a real data set."""
    rows = (torch.arange(start, start + LENGTH) for start in starts)
    return [{"input_ids": row, "labels": row} for row in rows]


def train(model, run, steps, scratch):
    set_seed(0)
    checkpoints = tv.runtime.huggingface.Checkpoints(run)
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(tv.local_copy(model)),
        TrainingArguments(
            scratch,
            max_steps=steps,
            per_device_train_batch_size=2,
            eval_strategy="steps",
            eval_steps=SAVE_EVERY,
            save_steps=SAVE_EVERY,
            save_total_limit=2,
            load_best_model_at_end=True,
            disable_tqdm=True,
        ),
        train_dataset=counting(range(0, 20, 2)),
        eval_dataset=counting([1, 3]),
        callbacks=[checkpoints],
    )
    latest = checkpoints.latest()
    print(f"resuming from {latest}", flush=True)
    trainer.train(resume_from_checkpoint=latest)
    return trainer.model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="the folder of a causal language model, on any scheme")
    parser.add_argument("run", help="a folder for the checkpoints, on any scheme")
    parser.add_argument("--steps", type=int, default=20)
    with tempfile.TemporaryDirectory() as scratch:
        weights = train(**vars(parser.parse_args()), scratch=scratch).state_dict().values()
    digest = hashlib.sha256()
    for tensor in weights:
        digest.update(tensor.cpu().contiguous().view(torch.uint8).numpy())
    print("weights", digest.hexdigest())
