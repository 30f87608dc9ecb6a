"""Random trees, chunkings and shardings, as Orbax, TensorStore and Flax write and read them."""

import json
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tests.weights.jax_samples import JAX, LAYOUTS, save

pytestmark = pytest.mark.slow
DTYPES = [
    *("bool", "int8", "uint16", "int32", "uint64", "float16", "float32", "float64", "complex64"),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4),
]


@pytest.fixture(scope="module")
def ocp():
    return pytest.importorskip("orbax.checkpoint")


def random_array(random):
    shape = random.integers(1, 24, random.integers(0, 4))
    return np.asarray(random.integers(-8, 8, shape)).astype(DTYPES[random.integers(len(DTYPES))])


def random_tree(random, depth=0):
    kind = random.choice(["dict", "list", "array", "array", "plain"][2 * (depth > 2) :])
    if kind == "dict" or not depth:
        keys = random.choice(["w", "é", "x y", "0", "k.1", "p/q"], 4, replace=False).tolist()
        return {key: random_tree(random, depth + 1) for key in sorted(keys)}
    if kind == "list":
        return [random_tree(random, depth + 1) for _ in range(random.integers(1, 3))]
    plain = [None, 3, 0.25, "text", {}, []]
    return random_array(random) if kind == "array" else plain[random.integers(len(plain))]


def described(tree):
    if isinstance(tree, dict):
        return {key: described(each) for key, each in tree.items()}
    if isinstance(tree, list):
        return list(map(described, tree))
    if hasattr(tree, "dtype"):
        return tree.dtype.name, tree.shape, np.asarray(tree).tolist()
    return type(tree), tree


def assert_slices_agree(path):
    checkpoint = tv.load_checkpoint(path)
    for name, whole in checkpoint.read().items():
        if whole.ndim:
            np.testing.assert_array_equal(checkpoint[name][..., 1::3], whole[..., 1::3])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_random_tree_is_what_orbax_restores(ocp, layout, seed, tmp_path):
    random = np.random.default_rng([seed, list(LAYOUTS).index(layout)])
    tree = {"first": random_array(random), **random_tree(random)}
    save(tmp_path / "model", tree, layout, chunk_bytes=[None, 1024][seed])
    theirs = ocp.PyTreeCheckpointer().restore(tmp_path / "model")
    assert described(tv.load_state(tmp_path / "model")) == described(theirs)
    assert_slices_agree(tmp_path / "model")


def test_two_arrays_that_orbax_saves_under_one_name_are_refused(ocp, tmp_path):
    save(tmp_path / "m", {"a.b": np.ones(2), "a": {"b": np.zeros(2)}, "c": np.ones(1)}, "ocdbt-2")
    checkpoint = tv.load_checkpoint(tmp_path / "m")
    assert checkpoint["c"][0] == 1
    with pytest.raises(errors.DataLossError, match=r"under the one name 'a\.b'"):
        checkpoint.read(["a/b"])


@pytest.mark.parametrize("version", [2, 3])
def test_a_tall_tree_with_edges_inner_chunks_and_gaps(version, tmp_path):
    tensorstore = pytest.importorskip("tensorstore")
    config = {"max_decoded_node_bytes": 200, "max_inline_value_bytes": 60}
    store = {"driver": "ocdbt", "base": tmp_path.as_uri() + "/", "path": "step/", "config": config}
    layout = tensorstore.ChunkLayout(
        write_chunk_shape=[4, 6], read_chunk_shape=[2, 3] if version == 3 else None
    )
    array = np.random.default_rng(version).standard_normal((37, 29))
    array[6:21, 3:20] = 0
    spec = {"driver": {2: "zarr", 3: "zarr3"}[version], "kvstore": store}
    spec["metadata"] = {"compressor": None, "fill_value": 0, "dtype": "<f8"} if version == 2 else {}
    options = {"dtype": array.dtype, "shape": array.shape, "chunk_layout": layout}
    tensorstore.open(spec, create=True, **options).result().write(array).result()
    entry = json.loads((JAX / "ocdbt-2/_METADATA").read_text())["tree_metadata"]["('step',)"]
    (tmp_path / "_METADATA").write_text(json.dumps({"tree_metadata": {"": entry}}))
    np.testing.assert_array_equal(tv.load_variable(tmp_path, "step"), array)
    assert_slices_agree(tmp_path)


SHARDED_RUN = """
import sys, jax, numpy as np, orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
values = np.arange(4 * 8 * 12, dtype=np.float32).reshape(4, 8, 12)
specs = [(), ("x",), (None, "y"), ("y", None, "x"), (None, None, ("x", "y"))]
arrays = [jax.device_put(values, NamedSharding(mesh, PartitionSpec(*each))) for each in specs]
state = ocp.args.StandardSave({"arrays": arrays, "key": jax.random.key(5)})
with ocp.CheckpointManager(sys.argv[1]) as manager:
    manager.save(3, args=ocp.args.Composite(state=state, data=ocp.args.JsonSave({"epoch": 2})))
"""


def test_a_step_saved_on_a_mesh_opens_without_one(ocp, tmp_path):
    import jax

    devices = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}
    subprocess.run(
        [sys.executable, "-c", SHARDED_RUN, tmp_path], check=True, env=os.environ | devices
    )
    assert tv.load_checkpoint(tmp_path / "3").metadata == {"data": '{"epoch": 2}'}
    state = tv.load_state(tmp_path / "3")
    assert state["key"] == jax.random.key(5) and len(state["arrays"]) == 5
    for array in state["arrays"]:
        assert isinstance(array, jax.Array)
        np.testing.assert_array_equal(array, np.arange(4 * 8 * 12).reshape(4, 8, 12))


@pytest.mark.parametrize("seed", range(20))
def test_a_random_tree_is_what_flax_restores(seed, tmp_path, monkeypatch):
    serialization = pytest.importorskip("flax.serialization")
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", [1 << 30, 1000][seed % 2])
    tree = {**random_tree(np.random.default_rng(seed)), "z": 1 + 2j, "scalar": np.float32(3)}
    (tmp_path / "m.msgpack").write_bytes(content := serialization.to_bytes(tree))
    theirs = serialization.msgpack_restore(content)
    assert described(tv.load_state(tmp_path / "m.msgpack")) == described(theirs)
    assert_slices_agree(tmp_path / "m.msgpack")
