"""Trees for Orbax and Flax. Running this module writes the fixtures anew, with those libraries."""

import shutil

import ml_dtypes
import numpy as np

from tests.weights.samples import FIXTURES

JAX = FIXTURES / "jax"
LAYOUTS = {"ocdbt-2": (True, False), "ocdbt-3": (True, True), "files-2": (False, False)}
LAYOUTS |= {"files-3": (False, True)}
KERNEL = np.random.default_rng(0).standard_normal((24, 32), np.float32)
TENSORS = {
    "opt_state/0/mu": np.arange(6).astype(ml_dtypes.bfloat16),
    "params/kernel": KERNEL,
    "step": np.array(7),
}


def tree():
    return {
        "params": {"kernel": KERNEL},
        "opt_state": [{"mu": TENSORS["opt_state/0/mu"]}, None],
        "step": 7,
        "note": "é",
    }


def save(folder, state, layout, chunk_bytes=None):
    import jax
    import orbax.checkpoint as ocp

    use_ocdbt, use_zarr3 = LAYOUTS[layout]
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)
    options = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=chunk_bytes), state)
    ocp.Checkpointer(handler).save(folder, args=ocp.args.PyTreeSave(state, save_args=options))


if __name__ == "__main__":
    import flax.serialization

    shutil.rmtree(JAX, ignore_errors=True)
    for name in LAYOUTS:
        save(JAX / name, tree(), name, chunk_bytes=2048)
    (JAX / "state.msgpack").write_bytes(flax.serialization.to_bytes(tree()))
