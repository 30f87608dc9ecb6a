"""The checkpoints that the benchmarks share. TensorFlow writes them, once."""

import shutil

import numpy as np

from benchmarks.harness import DATA


def gpt2_tensors():
    """GPT-2 small's weights with random values: 498 MB of float32."""
    width = 768
    shapes = {"wte": (50257, width), "wpe": (1024, width)}
    layers = {
        "attn/c_attn": (width, 3 * width),
        "attn/c_proj": (width, width),
        "mlp/c_fc": (width, 4 * width),
        "mlp/c_proj": (4 * width, width),
    }
    for block in range(12):
        for norm in ("ln_1", "ln_2"):
            shapes[f"h{block}/{norm}/g"] = shapes[f"h{block}/{norm}/b"] = (width,)
        for layer, shape in layers.items():
            shapes[f"h{block}/{layer}/w"], shapes[f"h{block}/{layer}/b"] = shape, shape[1:]
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def many_tensors():
    """20,000 float32 tensors of 16 x 16."""
    values = np.random.default_rng(0).standard_normal((20_000, 16, 16), np.float32)
    return {f"layer_{number:05d}/kernel": value for number, value in enumerate(values)}


def cached(name, make):
    """Give the folder ``name``, calling ``make(folder)`` to fill it the first time."""
    folder = DATA / name
    if not folder.exists():
        partial = DATA / f"{name}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        make(partial)
        partial.rename(folder)
    return folder


def _checkpoint(name, make_tensors, version):
    def make(folder):
        import tensorflow as tf

        tensors, prefix = make_tensors(), str(folder / "model")
        names, values = list(tensors), list(tensors.values())
        if version == 1:
            tf.raw_ops.Save(filename=prefix, tensor_names=names, data=values)
        else:
            whole = [""] * len(names)
            tf.raw_ops.SaveV2(
                prefix=prefix, tensor_names=names, shape_and_slices=whole, tensors=values
            )

    return str(cached(name, make) / "model")


def gpt2():
    """Give the prefix of gpt2 as a V2 checkpoint."""
    return _checkpoint("gpt2", gpt2_tensors, 2)


def gpt2_v1():
    return _checkpoint("gpt2-v1", gpt2_tensors, 1)


def many():
    return _checkpoint("many", many_tensors, 2)
