"""Kills a saving process at random moments: ``python -m tests.stress.kill_saves``.

After each kill the prefix must hold one whole checkpoint, no older than the last save that
returned. A name that ends in a slash is an incremental run that keeps its best.
TensorFlow reads each local survivor too.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from typing import NamedTuple

import numpy as np

import tensorvfs as tv
from tensorvfs.checkpoint.tools import collect_garbage

SAVER = """
import itertools, sys, numpy, tensorvfs
for step in itertools.count(int(sys.argv[2])):
    tensors = {f"w{n}": numpy.full(200_000, step, "int32") for n in range(8)}
    limit = "3MB" if step % 3 else None
    if sys.argv[1].endswith("/"):
        best = tensorvfs.Best("loss", "min")
        run = tensorvfs.CheckpointDirectory(sys.argv[1], 2, keep_best=best, incremental=True)
        run.save(tensors | {"frozen": numpy.arange(500_000)}, step, metrics={"loss": step})
    else:
        tensorvfs.save_checkpoint(sys.argv[1], tensors, max_shard_size=limit)
    print(step, flush=True)
"""


class Outcome(NamedTuple):
    saves: int
    leftovers: int


def run(prefix, kills, check):
    generator, step, leftovers = random.Random(0), 0, 0
    for kill in range(1, kills + 1):
        command = [sys.executable, "-c", SAVER, prefix, str(step + 1)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as saver:
            confirmed = [saver.stdout.readline()]
            start = time.monotonic()
            confirmed.append(saver.stdout.readline())
            time.sleep(generator.uniform(0, 2 * (time.monotonic() - start)))
            assert saver.poll() is None, "the saver failed by itself"
            saver.kill()
            last = int([*confirmed, *saver.stdout][-1])
        arrays = tv.load_checkpoint(prefix).read()
        if prefix.endswith("/"):
            for each in tv.CheckpointDirectory(prefix).checkpoints:
                assert np.array_equal(tv.load_variable(each, "frozen"), np.arange(500_000))
            assert tv.CheckpointDirectory(prefix).best_checkpoint.endswith("ckpt-1")
            del arrays["frozen"]
        (step,) = np.unique(np.concatenate(list(arrays.values()))).tolist()
        assert len(arrays) == 8 and step in (last, last + 1), f"saved {last}, and found {step}"
        check(prefix, step)
        if kill % 10 == 0:
            leftovers += len(collect_garbage(prefix.rpartition("/")[0], older_than=timedelta(0)))
    return Outcome(step, leftovers)


def tensorflow_agrees(prefix, step):
    import tensorflow as tf

    reader = tf.train.load_checkpoint(prefix)
    assert all((reader.get_tensor(f"w{n}") == step).all() for n in range(8))


def main():
    from tests import servers
    from tests.support.isolation import isolate

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--local", type=int, default=200, metavar="KILLS")
    parser.add_argument("--minio", type=int, default=50, metavar="KILLS")
    arguments = parser.parse_args()
    isolate()
    with tempfile.TemporaryDirectory() as folder, servers.minio():
        for name, kind, share in (("model", "one prefix", 1), ("run/", "an incremental run", 2)):
            outcome = run(f"{folder}/{name}", kills := arguments.local // share, tensorflow_agrees)
            print(f"local disk, {kind}: {kills} kills, no loss, {outcome}")
            outcome = run(
                f"s3://bucket/a/{name}", kills := arguments.minio // share, lambda *_: None
            )
            print(f"MinIO, {kind}: {kills} kills, no loss, {outcome}")


if __name__ == "__main__":
    main()
