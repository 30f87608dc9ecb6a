"""One of two JAX processes with four devices each: ``PREFIX PORT NUMBER``."""

import json
import sys

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import tensorvfs as tv

prefix, port, number = sys.argv[1:]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_cpu_collectives_implementation", None)  # Restoring needs none.
address = f"127.0.0.1:{port}"
jax.distributed.initialize(
    address, 2, int(number), cluster_detection_method="deactivate", coordinator_bind_address=address
)
mesh = Mesh(np.reshape(jax.devices(), (2, 4)), ("host", "chip"))
layouts = {
    "rows": PartitionSpec(("host", "chip")),
    "interleaved rows": PartitionSpec(("chip", "host")),
    "rows, replicated within a host": PartitionSpec("host"),
    "columns": PartitionSpec(None, ("host", "chip")),
    "blocks": PartitionSpec("host", "chip"),
    "replicated": PartitionSpec(),
}
checkpoint = tv.load_checkpoint(prefix)
expected = checkpoint["w"].numpy()
shares = {}
for name, layout in layouts.items():
    tv.metrics.reset()
    array = tv.runtime.jax.read(checkpoint, sharding=NamedSharding(mesh, layout))["w"]
    shares[name] = round(tv.metrics.get("bytes_read") / expected.nbytes, 3)
    assert len(array.addressable_shards) == 4
    for shard in array.addressable_shards:
        np.testing.assert_array_equal(shard.data, expected[shard.index])
    if not array.is_fully_replicated:
        with pytest.raises(tv.errors.InvalidArgumentError, match=r"'w'.*save it together"):
            tv.save_state(f"memory://{name}", {"w": array}, collective=False)
    else:
        tv.save_state("memory://whole", {"w": array})
        assert tv.load_state("memory://whole", {"w": array})["w"].sharding == array.sharding
print(json.dumps(shares))
