"""Random checkpoints pass between TensorFlow and us, in both directions."""

import itertools
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorvfs as tv
from tensorvfs.base.crc32c import crc32c, mask
from tensorvfs.checkpoint.formats.tensorflow.messages import MESSAGES, encode_shape
from tensorvfs.checkpoint.formats.tensorflow.v2_writer import PARTITIONABLE
from tests.checkpoint import crafting, oracle, samples
from tests.checkpoint.oracle import assert_holds, assert_same, random_array

pytestmark = pytest.mark.xdist_group("oracle")

NAMES = st.text(st.characters(min_codepoint=1, codec="utf-8"), min_size=1, max_size=12)
SHAPES = st.lists(st.sampled_from([0, 1, 2, 3, 5, 70]), max_size=3).map(tuple)
PLAIN = [name for name in oracle.NUMERIC if not name.startswith("q")]


@st.composite
def tilings(draw, index):
    """Cut a box in two, again and again, so that the slices need not form a grid."""
    axes = [axis for axis, each in enumerate(index) if each.stop - each.start > 1]
    if not axes or draw(st.integers(0, 2)):
        return [index]
    axis = draw(st.sampled_from(axes))
    cut = draw(st.integers(index[axis].start + 1, index[axis].stop - 1))
    halves = (slice(index[axis].start, cut), slice(cut, index[axis].stop))
    return [
        box for half in halves for box in draw(tilings((*index[:axis], half, *index[axis + 1 :])))
    ]


@st.composite
def checkpoints(draw, dtypes):
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    tensors, slices = {}, {}
    for name in draw(st.lists(NAMES, min_size=1, max_size=5, unique=True)):
        dtype, shape = draw(st.sampled_from(dtypes)), draw(SHAPES)
        tensors[name] = random_array(random, dtype, shape[:2] if dtype == "string" else shape)
        if tensors[name].size and shape:
            whole = tuple(slice(0, size) for size in tensors[name].shape)
            slices[name] = draw(st.permutations(draw(tilings(whole))))
    return tensors, slices


@pytest.mark.parametrize(("version", "dtypes"), [(1, oracle.V1_NUMERIC.split()), (2, PLAIN)])
@settings(max_examples=120)
@given(data=st.data())
@pytest.mark.slow
def test_we_read_what_tensorflow_writes(tf, tmp_path_factory, version, dtypes, data):
    tensors, slices = data.draw(checkpoints([*dtypes, "string"]))
    prefix = oracle.save(tf, version, tmp_path_factory.mktemp("saved") / "model", tensors, slices)
    ours, theirs = tv.load_checkpoint(prefix), tf.train.load_checkpoint(prefix)
    if version == 1:  # Its floats pass through protobuf, which may quiet a signalling NaN.
        for name, array in tensors.items():
            if array.dtype.kind in "fc" and array.dtype != np.float16:
                np.testing.assert_array_equal(ours[name].numpy(), array)
                tensors[name] = ours[name].numpy()
    assert_holds(ours, tensors)
    assert tv.list_variables(prefix) == tf.train.list_variables(prefix)
    assert ours.get_variable_to_dtype_map() == theirs.get_variable_to_dtype_map()
    if version == 1 or all(len(each) == 1 for each in slices.values()):  # Else it prints raw keys.
        assert sorted(ours.debug_string().split(b"\n")) == sorted(
            theirs.debug_string().split(b"\n")
        )
    for name, array in tensors.items():
        index = data.draw(st.tuples(*(st.slices(size) for size in array.shape)))
        assert_same(ours[name][index], array[index])


@settings(max_examples=80)
@given(checkpoint=checkpoints([*PLAIN, "string"]))
def test_our_files_are_tensorflows_byte_for_byte(tf, tmp_path_factory, checkpoint):
    folder, tensors = tmp_path_factory.mktemp("saved"), dict(sorted(checkpoint[0].items()))
    oracle.save(tf, 2, folder / "theirs", tensors)
    tv.save_checkpoint(folder / "ours", tensors)
    for suffix in (".index", ".data-00000-of-00001"):
        assert (folder / f"ours{suffix}").read_bytes() == (folder / f"theirs{suffix}").read_bytes()


def test_an_index_of_many_blocks_is_tensorflows_byte_for_byte(tf, tmp_path):
    tensors = {f"{number * 7919:x}/{'w' * 300}": np.int32(number) for number in range(2500)}
    oracle.save(tf, 2, tmp_path / "theirs", dict(sorted(tensors.items())))
    tv.save_checkpoint(tmp_path / "ours", tensors)
    assert (tmp_path / "ours.index").stat().st_size > 2 * (256 << 10)
    assert (tmp_path / "ours.index").read_bytes() == (tmp_path / "theirs.index").read_bytes()


@pytest.mark.parametrize("dtype", [*oracle.NUMERIC, "string"])
def test_tensorflow_reads_every_type_from_small_shards(tf, tmp_path, dtype):
    array = random_array(np.random.default_rng(0), dtype, (5, 3, 4))
    tv.save_checkpoint(
        tmp_path / "model", {"w": oracle.to_tensor(tf, array, dtype)}, max_shard_size=20
    )
    checkpoint = tv.load_checkpoint(tmp_path / "model")
    assert checkpoint["w"].dtype == tf.as_dtype(dtype)
    assert (checkpoint.num_shards > 1) == (dtype in PARTITIONABLE)
    assert_same(checkpoint["w"].numpy(), array)
    assert_same(oracle.restore(tf, tmp_path / "model", "w", dtype), array)


@pytest.mark.parametrize("name", list(samples.TENSORS))
def test_get_tensor_gives_tensorflows_types(tf, name):
    prefix = str(samples.FIXTURES / "v2/model")
    ours, theirs = (
        tv.load_variable(prefix, f"{name}:0"),
        tf.train.load_variable(prefix, f"{name}:0"),
    )
    assert type(ours) is type(theirs)
    assert_same(ours, theirs)


@pytest.mark.parametrize("dtype", ["float32", "complex128", "int32", "float16", "string"])
@pytest.mark.sweep(1)
def test_large_v1_values_among_small_ones(tf, tmp_path, dtype):
    random = np.random.default_rng(0)
    tensors = {f"{letter}{n}": np.float32([n, 1]) for letter in "ac" for n in range(3)}
    for name in ("b", "d"):
        shape = (300, 100 if dtype == "string" else 2000)
        large = (
            random_array(random, dtype, shape)
            if dtype in ("string", "int32")
            else random.normal(size=shape)
        )
        tensors[name] = large.astype(object if dtype == "string" else dtype)
    prefix = oracle.save(tf, 1, tmp_path / "model", tensors)
    assert_holds(tv.load_checkpoint(prefix), tensors)
    crafting.rewrite_table(prefix, per_block=5)  # Older writers let a large value share a block.
    checkpoint = tv.load_checkpoint(prefix)
    assert_holds(checkpoint, tensors)
    for name in tensors:
        assert_same(checkpoint.get_tensor(name), tensors[name])
    assert_same(checkpoint["d"][7:250:9, 3:], tensors["d"][7:250:9, 3:])
    tv.save_checkpoint(tmp_path / "copy", checkpoint)
    assert_holds(tv.load_checkpoint(tmp_path / "copy"), tensors)

    crafting.flip(prefix, Path(prefix).stat().st_size * 3 // 4)
    damaged = tv.load_checkpoint(prefix)
    assert_same(damaged.get_tensor("b"), tensors["b"])
    for name in ("c1", "d"):  # They share a block, and so a checksum.
        with pytest.raises(tv.errors.DataLossError, match=f"tensor '{name}' at offset"):
            damaged.get_tensor(name)


@pytest.mark.parametrize(("sample", "file"), [("v1", "model"), ("v2", "model.index")])
def test_snappy_tables_of_several_blocks(tf, tmp_path, sample, file):
    prefix = samples.copy_of(sample, tmp_path)
    crafting.rewrite_table(tmp_path / file, per_block=2, snappy=True)
    assert_same(oracle.restore(tf, prefix, "grid", "float32"), samples.TENSORS["grid"])
    assert_holds(tv.load_checkpoint(prefix), samples.TENSORS)


def test_big_endian(tf, tmp_path):
    random = np.random.default_rng(0)
    dtypes = ("int16", "float32", "uint64", "complex64", "bfloat16", "int8", "string")
    tensors = {dtype: random_array(random, dtype, (4, 3)) for dtype in dtypes}
    entries, data = {b"": MESSAGES["Header"](num_shards=1, endianness=1).SerializeToString()}, b""
    for name, array in tensors.items():
        if name == "string":
            lengths = struct.pack(">12I", *map(len, array.flat))
            rest = struct.pack(">I", mask(crc32c(lengths))) + b"".join(array.flat)
            stored = b"".join(map(crafting.varint, map(len, array.flat))) + rest
            crc = crc32c(lengths + rest)
        else:
            width = 4 if name == "complex64" else array.itemsize
            stored = array.view(f"u{width}").byteswap().tobytes()
            crc = crc32c(stored)
        place = {"offset": len(data), "size": len(stored), "crc32c": mask(crc)}
        entry = MESSAGES["Entry"](
            dtype=tf.as_dtype(name).as_datatype_enum, shape=encode_shape((4, 3)), **place
        )
        entries[name.encode()], data = entry.SerializeToString(), data + stored
    (tmp_path / "model.index").write_bytes(crafting.encode_table(sorted(entries.items())))
    (tmp_path / "model.data-00000-of-00001").write_bytes(data)

    checkpoint = tv.load_checkpoint(tmp_path / "model")
    assert_holds(checkpoint, tensors)
    for name, index in itertools.product(tensors, (np.s_[1:3], np.s_[:, 1])):
        assert_same(oracle.restore(tf, tmp_path / "model", name, name), tensors[name])
        assert_same(checkpoint[name][index], tensors[name][index])


def test_a_copied_iterator_resumes_in_tensorflow(tf, tmp_path):
    tv.save_checkpoint(tmp_path / "copy", tv.load_checkpoint(samples.FIXTURES / "object"))
    iterator = iter(tf.data.Dataset.range(5))
    tf.train.Checkpoint(iterator=iterator).read(str(tmp_path / "copy")).expect_partial()
    assert int(next(iterator)) == 1


def test_tensorflow_follows_and_continues_our_folder(tf, tmp_path):
    folder = tv.CheckpointDirectory(tmp_path, max_to_keep=2)
    for step in range(3):
        folder.save({"step": step})
    assert tf.train.latest_checkpoint(str(tmp_path)) == str(tmp_path / "ckpt-3")
    assert tf.train.load_variable(str(tmp_path), "step") == 2

    manager = tf.train.CheckpointManager(tf.train.Checkpoint(), str(tmp_path), max_to_keep=2)
    assert manager.checkpoints == folder.checkpoints
    manager.save(4)
    folder.save({"step": 5})
    assert folder.checkpoints == [str(tmp_path / "ckpt-4"), str(tmp_path / "ckpt-5")]


def test_tensorflow_merges_a_replaced_checkpoint(tf, tmp_path):
    for _ in range(2):
        tv.save_checkpoint(tmp_path / "part", samples.TENSORS)
    assert tv.load_checkpoint(tmp_path / "part").num_shards == 2
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=[str(tmp_path / "part")],
        destination_prefix=str(tmp_path / "merged"),
        delete_old_dirs=False,
    )
    assert_holds(tv.load_checkpoint(tmp_path / "merged"), samples.TENSORS)
