import json
import subprocess
import sys

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tests.runtime.conftest import TYPES, VALUES
from tests.servers.programs import free_port
from tests.support.shared import PROJECT

jax = pytest.importorskip("jax", reason="JAX is not installed")
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
read = tv.runtime.jax.read
# Half a row is more than the local disk would rather read than skip.
WEIGHTS = np.arange(16 << 16, dtype=np.float32).reshape(16, -1)


def sharded(*axes):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("x", "y"))
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes))


@pytest.fixture
def prefix(tmp_path):
    tv.save_checkpoint(tmp_path / "model", {"w": WEIGHTS})
    return str(tmp_path / "model")


@pytest.mark.parametrize("name", TYPES)
def test_each_type_arrives_with_no_copy(every_type, was_read_in_place, name):
    for array in (read(every_type, [name])[name], jax.numpy.from_dlpack(every_type[name])):
        assert array.dtype.name == name
        np.testing.assert_array_equal(array, VALUES.astype(array.dtype))
        assert was_read_in_place(array.unsafe_buffer_pointer())


@pytest.mark.parametrize("axes", [(), ("x",), (("x", "y"),), (None, "y"), ("y", "x")], ids=str)
def test_each_device_gets_its_slice_and_each_byte_is_read_once(prefix, axes):
    checkpoint = tv.load_checkpoint(prefix)
    before = tv.metrics.get("bytes_read")
    array = read(checkpoint, sharding=sharded(*axes))["w"]
    assert tv.metrics.get("bytes_read") - before == WEIGHTS.nbytes
    assert array.sharding == sharded(*axes)
    for shard in array.addressable_shards:
        np.testing.assert_array_equal(shard.data, WEIGHTS[shard.index])


def test_slices_of_rows_are_not_copied(prefix, was_read_in_place):
    for shard in read(prefix, sharding=sharded("y"))["w"].addressable_shards:
        assert was_read_in_place(shard.data.unsafe_buffer_pointer())


@pytest.mark.slow
def test_each_process_reads_only_what_its_own_devices_hold(prefix):
    command = [sys.executable, "-m", "tests.runtime.jax_process", prefix, str(free_port())]
    processes = [
        subprocess.Popen([*command, number], stdout=subprocess.PIPE, cwd=PROJECT) for number in "01"
    ]
    try:
        for process in processes:
            shares = json.loads(process.communicate(timeout=120)[0].splitlines()[-1])
            assert shares.pop("replicated") == 1
            # Its columns touch every block, and each block is verified.
            assert shares == dict.fromkeys(shares, 0.5) | {"columns": 1}
    finally:
        for process in processes:
            process.kill()


def test_a_sharded_tensor_keeps_its_checksum(prefix):
    with open(f"{prefix}.data-00000-of-00001", "r+b") as shard:
        shard.write(b"\xff")
    with pytest.raises(errors.DataLossError, match="'w'"):
        read(prefix, sharding=sharded("x", "y"))


def test_shardings_by_name_or_by_function(every_type):
    arrays = read(every_type, sharding={"int8": sharded("x"), "scalar": sharded()})
    assert list(arrays) == [name for name in every_type if name != "words"]
    assert [len(arrays[name].devices()) for name in ("int8", "scalar", "float32")] == [8, 8, 1]
    arrays = read(every_type, sharding=lambda tensor: sharded("x") if tensor.ndim else sharded())
    assert arrays["bfloat16"].addressable_shards[0].data.shape == (64, 8192)
    assert (arrays["step"].item(), arrays["empty"].shape) == (7, (0, 3))


def test_a_sharding_that_is_wrong_names_the_tensor(every_type):
    with pytest.raises(errors.NotFoundError, match="'int9'"):
        read(every_type, sharding={"int9": sharded("x")})
    for name, axes in [("step", ("x",)), ("empty", (None, "x"))]:
        with pytest.raises(errors.InvalidArgumentError, match=f"'{name}' of shape"):
            read(every_type, [name], sharding=sharded(*axes))


def test_64_bits_are_never_cut_unnoticed(tmp_path):
    tv.save_checkpoint(tmp_path / "model", {"seed": np.int64(1 << 40), "rate": np.float64(0.1)})
    with pytest.raises(errors.InvalidArgumentError, match=r"'seed'.*jax_enable_x64"):
        read(tmp_path / "model", ["seed"])
    with pytest.warns(UserWarning, match=r"'rate'.*rounded"):
        assert read(tmp_path / "model", ["rate"])["rate"].dtype == np.float32
    with jax.enable_x64():
        arrays = read(tmp_path / "model")
    assert (arrays["seed"].item(), arrays["rate"].item()) == (1 << 40, 0.1)


def test_a_float_that_would_become_infinite_is_refused(tmp_path):
    with pytest.raises(errors.InvalidArgumentError, match=r"'loss'.*jax_enable_x64"):
        read(tv.save_checkpoint(tmp_path / "model", {"loss": np.float64(1e300)}))
