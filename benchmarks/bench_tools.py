"""Each tool as a whole process on 0.5 GB and on 5 GB. Half of each checkpoint is one tensor."""

import os
import shutil
import tempfile

import numpy as np

import tensorvfs as tv
from benchmarks import workloads
from benchmarks.harness import (
    DATA,
    MIB,
    TVFS,
    best_times,
    faster,
    memory,
    run_process,
    run_python,
    within,
)
from tensorvfs.checkpoint import tools

CONVERT_WITH_TENSORFLOW = """
import sys, safetensors.numpy, tensorflow as tf
reader = tf.train.load_checkpoint(sys.argv[1])
tensors = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
safetensors.numpy.save_file(tensors, sys.argv[2])
"""


def checkpoint(tenths_of_5_gb, seed):
    def make(folder):
        block = np.random.default_rng(seed).standard_normal((6250, 1000), np.float32)
        count = 10 * tenths_of_5_gb
        tensors = {f"layer{number}/kernel": block for number in range(count)}
        tensors["embedding"] = np.broadcast_to(block, (count, *block.shape))
        tv.save_checkpoint(folder / "model", tensors)

    return str(workloads.cached(f"tools-{tenths_of_5_gb}-{seed}", make) / "model")


def jobs(one, other, out):
    return {
        "verify": ["verify", one],
        "stats": ["stats", one],
        "diff": ["diff", one, other, "--atol", "100"],
        "convert": ["convert", one, f"{out}/model.safetensors", "--dtype", "bfloat16"],
        "convert to npz": ["convert", one, f"{out}/model.npz"],
        "edit": ["edit", one, f"{out}/model", "--rename", "layer", "l", "--max-shard-size", "1GB"],
        "average": ["average", one, other, f"{out}/model"],
    }


def warm(*arguments):
    """Read the checkpoints among the arguments, which may have left the page cache."""
    for argument in arguments:
        if argument.startswith(str(DATA)) and os.path.exists(f"{argument}.index"):
            tools.verify(argument)


def run():
    gpt2, out = workloads.gpt2(), tempfile.mkdtemp(dir=DATA)

    def timed(measure, *arguments):
        os.sync()
        warm(*arguments)
        result = measure(*arguments)
        shutil.rmtree(out)
        os.mkdir(out)
        return result

    checking, reading = best_times(
        lambda: tools.verify(gpt2), lambda: tv.load_checkpoint(gpt2).read()
    )
    yield within("verify gpt2", checking, "read()", reading, 1)
    target = f"{out}/gpt2.safetensors"
    ours = min(timed(run_process, TVFS, "ckpt", "convert", gpt2, target)[0] for _ in range(3))
    theirs = min(timed(run_python, CONVERT_WITH_TENSORFLOW, gpt2, target)[0] for _ in range(3))
    yield faster("gpt2 to safetensors, whole process", ours, "TensorFlow script", theirs, 4)

    small, large = (jobs(checkpoint(size, 0), checkpoint(size, 1), out) for size in (1, 10))
    for name in small:
        base = min(timed(run_process, TVFS, "ckpt", *small[name])[0] for _ in range(2))
        seconds, peak = timed(run_process, TVFS, "ckpt", *large[name])
        yield within(f"{name}, 5 GB", seconds, "0.5 GB", base, 12)
        yield memory(f"{name}, 5 GB, memory", peak, 600 * MIB)
    shutil.rmtree(out)
