"""One of two JAX processes with four devices each: ``NUMBER PORT FOLDER``."""

import sys

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import tensorvfs as tv

number, port, folder = int(sys.argv[1]), *sys.argv[2:]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_cpu_collectives_implementation", None)  # We must need none.
address = f"127.0.0.1:{port}"
jax.distributed.initialize(
    address, 2, number, cluster_detection_method="deactivate", coordinator_bind_address=address
)
mesh = Mesh(np.reshape(jax.devices(), (2, 4)), ("host", "chip"))
whole = np.random.default_rng(0).random((1024, 1024), np.float32)
layouts = [[("host", "chip")], [("chip", "host")], ["host"], ["chip"], [None, "host"], []]
shardings = [NamedSharding(mesh, PartitionSpec(*each)) for each in layouts]


def spread(values, sharding):
    return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)


tree = {
    "arrays": [spread(whole + n, each) for n, each in enumerate(shardings)],
    "keys": jax.random.wrap_key_data(spread(np.arange(16, dtype="u4").reshape(8, 2), shardings[0])),
    "own": tv.PerRank(jax.random.key(number)),
}
tv.metrics.reset()
prefix = tv.save_state(f"{folder}/state", tree)
assert tv.metrics.get("bytes_written") == pytest.approx(3 * whole.nbytes, rel=0.01)

like = tree | {
    "arrays": [jax.ShapeDtypeStruct(whole.shape, "f4", sharding=s) for s in shardings[::-1]]
}
back = tv.load_state(prefix, like)
for n, array in enumerate(back["arrays"]):
    assert array.sharding == shardings[-1 - n]
    for shard in array.addressable_shards:
        np.testing.assert_array_equal(shard.data, whole[shard.index] + n)
assert back["own"].value == tree["own"].value
keys = jax.random.key_data(back["keys"]).addressable_shards
assert [shard.data.tolist() for shard in keys] == [
    [[n, n + 1]] for n in range(8 * number, 8 * number + 8, 2)
]
with pytest.raises(tv.errors.InvalidArgumentError, match="rank 1 brings another tree"):
    tv.save_state(prefix, tree["arrays"][: number + 1])
