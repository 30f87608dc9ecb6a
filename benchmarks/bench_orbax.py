"""gpt2 as an Orbax checkpoint on disk, beside Orbax's own restore to numpy arrays."""

import numpy as np
import orbax.checkpoint as ocp

import tensorvfs as tv
from benchmarks import workloads
from benchmarks.harness import best_times, faster


def run():
    def save(folder):
        ocp.PyTreeCheckpointer().save(folder.absolute() / "model", workloads.gpt2_tensors())

    path = (workloads.cached("gpt2-orbax", save) / "model").absolute()
    peer = ocp.PyTreeCheckpointer()
    ours, theirs = tv.load_state(path), peer.restore(path)
    assert ours.keys() == theirs.keys()
    assert all(np.array_equal(ours[name], theirs[name]) for name in theirs)
    del ours, theirs
    ours, theirs = best_times(lambda: tv.load_state(path), lambda: peer.restore(path), rounds=3)
    yield faster("Read gpt2 from an Orbax checkpoint", ours, "Orbax's restore", theirs, 1.5)
