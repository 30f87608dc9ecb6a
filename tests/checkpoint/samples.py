"""Small checkpoints that TensorFlow wrote, for the tests that run without it.

``python -m tests.checkpoint.samples`` writes them again.
"""

import shutil
from pathlib import Path

import numpy as np

from tests.checkpoint import oracle

FIXTURES = Path(__file__).with_name("fixtures")
TENSORS = {
    "bias": np.array([0.5, -1.5, 2.0], np.float32),
    "counts": np.array([[-1, 300], [7, -(2**40)]], np.int64),
    "empty": np.zeros((0, 2), np.float32),
    "grid": np.arange(12, dtype=np.float32).reshape(4, 3),
    "step": np.array(7, np.int32),
    "words": np.array([b"alpha", b"", b"nul\0"], object),
}
GRID_SLICES = [np.s_[2:4, 0:3], np.s_[0:2, 0:1], np.s_[0:2, 1:3]]


def copy_of(name, folder):
    """Copy a sample into a folder, and give its prefix."""
    shutil.copytree(FIXTURES / name, folder, dirs_exist_ok=True)
    return folder / "model"


def build_model(tf):
    """A module, and an optimizer that records slots."""
    model = tf.Module()
    model.kernel = tf.Variable(np.arange(6, dtype=np.float32).reshape(2, 3), name="dense/kernel")
    model.bias = tf.Variable([1.0, 2.0, 3.0], name="dense/bias")
    optimizer = tf.compat.v1.train.AdamOptimizer()
    return tf.train.Checkpoint(model=model, optimizer=optimizer, step=tf.Variable(3, name="step"))


def main():
    import tensorflow as tf

    shutil.rmtree(FIXTURES, ignore_errors=True)
    for name in ("v1", "v1-sharded", "v2", "object"):
        (FIXTURES / name).mkdir(parents=True)
    for version in (1, 2):
        oracle.save(tf, version, FIXTURES / f"v{version}/model", TENSORS, {"grid": GRID_SLICES})
    for shard, names in enumerate((list(TENSORS)[:4], list(TENSORS)[3:])):
        slices = {"grid": GRID_SLICES[1:] if shard else GRID_SLICES[:1]}
        tensors = {name: TENSORS[name] for name in names}
        oracle.save(tf, 1, FIXTURES / f"v1-sharded/model-0000{shard}-of-00002", tensors, slices)

    saved = build_model(tf)
    weights = [saved.model.kernel, saved.model.bias]
    saved.optimizer.apply_gradients([(tf.ones_like(each), each) for each in weights])
    saved.iterator = iter(tf.data.Dataset.range(5))
    next(saved.iterator)
    saved.write(str(FIXTURES / "object/model"))


if __name__ == "__main__":
    main()
