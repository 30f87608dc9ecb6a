"""A JAX job of several processes that can be killed on any, and resumes on any number of them.

    python examples/train_jax_sharded.py s3://bucket/run --processes 2 --process 0 &
    python examples/train_jax_sharded.py s3://bucket/run --processes 2 --process 1

Run the same commands again to go on from the last save. It needs optax.
"""

import argparse
import hashlib

import jax
import jax.numpy as jnp
import optax
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import tensorvfs as tv

WIDTH, SAVE_EVERY = 48, 10
OPTIMIZER = optax.adamw(optax.exponential_decay(0.01, 100, 0.5))


def say(text):
    if jax.process_index() == 0:
        print(text, flush=True)


def initial_state():
    key, first, second = jax.random.split(jax.random.key(0), 3)
    params = {
        "hidden": jax.random.normal(first, (WIDTH, 1)),
        "head": jax.random.normal(second, (WIDTH, 1)) / WIDTH,
    }
    return {"params": params, "optimizer": OPTIMIZER.init(params), "key": key, "step": jnp.int32(0)}


def loss_of(params, inputs):
    outputs = jnp.tanh(inputs @ params["hidden"].T) @ params["head"]
    return jnp.mean((outputs - jnp.sin(3 * inputs)) ** 2)


def train_step(state):
    key, batch = jax.random.split(state["key"])
    loss, grads = jax.value_and_grad(loss_of)(state["params"], jax.random.normal(batch, (64, 1)))
    updates, optimizer = OPTIMIZER.update(grads, state["optimizer"], state["params"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "optimizer": optimizer, "key": key, "step": state["step"] + 1}, loss


def train(directory, steps):
    mesh = Mesh(jax.devices(), ("rows",))
    rows, replicated = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["rows"], []))
    shardings = jax.tree.map(
        lambda x: rows if x.ndim else replicated, jax.eval_shape(initial_state)
    )
    initial = jax.jit(initial_state, out_shardings=shardings)()
    take_step = jax.jit(train_step, out_shardings=(shardings, replicated), donate_argnums=0)

    with tv.CheckpointDirectory(directory, max_to_keep=2) as folder:
        # The template tells each process which slices to read.
        state = folder.load_state(like=initial) or initial
        say(f"starting after step {state['step']}")
        for step in range(int(state["step"]) + 1, steps + 1):
            state, loss = take_step(state)
            if step % SAVE_EVERY == 0 or step == steps:
                folder.save_state(state, step, background=True)
                say(f"step {step}: loss {float(loss):.4f}")
    return state["params"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", help="a folder on any scheme, which all processes can reach")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--coordinator", default="127.0.0.1:12355", help="process 0's address")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--process", type=int, default=0, help="the number of this one")
    arguments = parser.parse_args()
    jax.distributed.initialize(arguments.coordinator, arguments.processes, arguments.process)
    weights = process_allgather(train(arguments.directory, arguments.steps), tiled=True)
    content = b"".join(each.tobytes() for each in jax.tree.leaves(weights))
    say(f"weights {hashlib.sha256(content).hexdigest()}")
