"""Any bytes as a file of Orbax, Flax, GGUF or ONNX: ``python -m tests.fuzz.fuzz_models``.

The first byte chooses which file of a sound checkpoint the others replace. Words before the flags
choose among the targets, as in ``fuzz_models zarr ocdbt -max_total_time=60``.
"""

import json
import random
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tensorvfs.checkpoint"]):
    import tensorvfs as tv
    from tensorvfs.checkpoint.model.faults import Malformed
    from tests.fuzz.checkpoint_targets import OURS, stored
    from tests.fuzz.model_targets import TARGETS

CAPS = ["-rss_limit_mb=1536", "-timeout=10", "-max_len=8192", "-len_control=0", "-keep_seed=1"]
WORDS = tuple(each for each in sys.argv[1:] if not each.startswith("-"))
ODD_VALUES = [
    None,
    True,
    0,
    -1,
    3,
    1 << 31,
    1 << 64,
    0.5,
    "",
    "/",
    "0",
    "\ud800",
    [],
    {},
    [[]],
    [0],
]
NAMES = [name for name in TARGETS if name.startswith(WORDS or "")]


def one_input(data):
    files = TARGETS[NAMES[data[0] % len(NAMES) if data else 0]](lambda original: data[1:])
    with stored(files) as path, suppress(*OURS), tv.load_checkpoint(path) as checkpoint:
        checkpoint.debug_string()
        dict(checkpoint.metadata)
        source = checkpoint._handle.source
        with suppress(Malformed):
            source.index.tree(source.read_ranges)
        for tensor in checkpoint.values():
            with suppress(*OURS):
                assert tensor.numpy().shape == tensor.shape
                if tensor.ndim:
                    tensor[1::2]


def mutate(data, max_size, seed):
    """Most changes of bytes only break JSON's syntax, so there one value is replaced instead."""
    chance = random.Random(seed)
    with suppress(ValueError, RecursionError):
        tree = [json.loads(data[1:])]
        places = list(places_in(tree))
        if chance.random() < 0.9:
            (container, key), (other, other_key) = chance.choices(places, k=2)
            choices = [chance.choice(ODD_VALUES), json.loads(json.dumps(other[other_key]))]
            container[key] = chance.choice(choices)
            if container is not tree and chance.random() < 0.1:
                del container[key]
            return (data[:1] + json.dumps(tree[0]).encode())[:max_size]
    return atheris.Mutate(data, max_size)


def places_in(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places_in(node[key])


def seeds_of(name, folder):
    """Return the sound content of a target, and for GGUF and ONNX one that uses more of them."""
    seeds = []
    TARGETS[name](lambda original: seeds.append(bytes(original)) or original)
    if name == "gguf":
        from tests.weights.test_gguf import write

        seeds.append(write(folder / name, word="").read_bytes())
    if name == "onnx":
        import numpy as np

        from tests.weights.test_onnx import graph_of, helper, random_tensor, with_external, write

        random = np.random.default_rng(0)
        tensors = [random_tensor(random, kind, False) for kind in (1, 7, 8, 10, 11, 14, 22)]
        nodes = [
            helper.make_node("Constant", [], ["c"], value=tensors.pop()),
            helper.make_node("If", [], [], then_branch=graph_of([tensors.pop()])),
        ]
        seeds.append(write(folder / name, tensors, nodes).read_bytes())
        seeds.append(with_external(folder / name, "model.onnx", offset=3, length=48).read_bytes())
    return seeds


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as corpus:
        for number, name in enumerate(NAMES):
            for count, seed in enumerate(seeds_of(name, Path(folder))):
                Path(corpus, f"{name}-{count}").write_bytes(bytes([number]) + seed)
        flags = [each for each in sys.argv[1:] if each not in WORDS]
        atheris.Setup([sys.argv[0], *CAPS, *flags, corpus], one_input, custom_mutator=mutate)
        atheris.Fuzz()
