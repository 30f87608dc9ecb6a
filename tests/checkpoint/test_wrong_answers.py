"""Ways in which a read could give a wrong answer, hang or abort without a word."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors, metrics
from tensorvfs.checkpoint import tools
from tensorvfs.checkpoint.formats.tensorflow import table
from tensorvfs.checkpoint.model import dtypes
from tensorvfs.files.ranges import fetcher
from tests.checkpoint import crafting, oracle, samples
from tests.checkpoint.oracle import assert_same
from tests.checkpoint.samples import FIXTURES
from tests.support.stores import upload, write

SHARD = "m.data-00000-of-00001"


@pytest.mark.parametrize("rows", [8, 3000], ids=["small", "larger than a batch of rows"])
@pytest.mark.parametrize(
    "read",
    [
        list,
        lambda t: t[np.arange(len(t))[::-1]],
        lambda t: t[np.ones(len(t), bool)],
        lambda t: t[::-1],
        lambda t: list(reversed(t)),
    ],
    ids=["iteration", "all rows", "a full mask", "reversed", "iteration in reverse"],
)
@pytest.mark.sweep(5)
def test_reading_every_element_verifies(tmp_path, rows, read):
    array = np.arange(rows * 1000, dtype=np.float32).reshape(rows, -1)
    prefix = tv.save_checkpoint(tmp_path / "m", {"w": array})
    assert_same(np.asarray(read(tv.load_checkpoint(prefix)["w"])), np.asarray(read(array)))
    crafting.flip(tmp_path / SHARD, 3)
    with pytest.raises(errors.DataLossError, match="checksum"):
        read(tv.load_checkpoint(prefix)["w"])


def test_a_slice_verifies_each_small_stored_slice_that_it_touches(tmp_path):
    with tv.CheckpointWriter(tmp_path / "m") as writer:
        for row in (0, 4, 8):
            writer.add_slice("w", np.ones((4, 4)), start=(row, 0), shape=(12, 4))
    crafting.flip(tmp_path / SHARD, 3)
    tensor = tv.load_checkpoint(tmp_path / "m")["w"]
    assert tensor[4:].min() == 1
    for index in (np.s_[1:], np.s_[:4], np.s_[:6], [3, 1, 0, 2, 11]):
        with pytest.raises(errors.DataLossError, match=r"slice \[0:4, 0:4\]"):
            tensor[index]


@pytest.mark.xdist_group("oracle")
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("per_block", [2, 4], ids=["after the list", "in the list's block"])
@pytest.mark.sweep(1)
def test_every_value_of_a_large_v1_block_is_verified(tf, tmp_path, dtype, per_block):
    sizes = {"a": 1, "b": 3, "c": 5_000_000}
    tensors = {name: np.arange(size, dtype=dtype) for name, size in sizes.items()}
    oracle.save(tf, 1, tmp_path / "m", tensors, {})
    crafting.rewrite_table(tmp_path / "m", per_block=per_block)
    checkpoint = tv.load_checkpoint(tmp_path / "m")
    oracle.assert_holds(checkpoint, tensors)
    assert_same(checkpoint["c"][7:9], tensors["c"][7:9])
    crafting.flip(tmp_path / "m", 3_000_000)
    for name in "bc":
        with pytest.raises(errors.DataLossError, match="checksum"):
            tv.load_variable(tmp_path / "m", name)


@pytest.mark.parametrize("written", [None, "", ".", "./", "/home/me/weights/", "weights/", "gone"])
def test_the_empty_prefix_opens_by_every_spelling(root, written):
    for file in (FIXTURES / "v2").iterdir():
        write(f"{root}/weights/{file.name.removeprefix('model')}", file.read_bytes())
    if written is not None:
        write(f"{root}/weights/checkpoint", f'model_checkpoint_path: "{written}"'.encode())
        assert tv.load_variable(tv.latest_checkpoint(f"{root}/weights"), "step") == 7
    for ending in ("", "/", "/.index", "/.data-00000-of-00001"):
        assert tv.load_variable(f"{root}/weights{ending}", "step") == 7


def test_the_empty_prefix_is_copied_to_a_name(tmp_path):
    (tmp_path / "weights").mkdir()
    for file in (FIXTURES / "v2").iterdir():
        (tmp_path / "weights" / file.name.removeprefix("model")).write_bytes(file.read_bytes())
    with pytest.raises(errors.InvalidArgumentError, match="needs a name"):
        tools.copy_checkpoint(tmp_path / "weights", f"{tmp_path}/out/")
    assert tools.diff(
        tools.copy_checkpoint(tmp_path / "weights", tmp_path / "out/m"), FIXTURES / "v2"
    ).ok


@pytest.mark.parametrize("name", ["graph.pbtxt", "m.index", "train-00000-of-00001", "m.npz"])
def test_a_sound_file_of_another_kind_is_not_called_damaged(tmp_path, name):
    with tv.records.RecordWriter(tmp_path / name) as writer:
        writer.write(b"a record" * 20)
    assert [each.kind for each in tools.verify(tmp_path / name).damage] == ["unknown format"]


@pytest.mark.parametrize("saves", [1, 2], ids=["other shard names", "the same shard names"])
@pytest.mark.parametrize("name", ["m", "m.safetensors", "m.npz"])
def test_a_copy_that_races_a_writer_is_aborted(root, name, saves):
    values = [tv.save_checkpoint(f"{root}/v{n}", {"w": np.full(4, n)}) for n in range(2)]
    tools.convert(values[0], f"{root}/{name}")
    pending = [values[1]] * saves

    def replace(done, total):
        while pending:
            tools.convert(pending.pop(), f"{root}/{name}", overwrite=True)

    with pytest.raises(errors.AbortedError):
        tools.copy_checkpoint(f"{root}/{name}", f"{root}/out/{name}", progress=replace)
    assert not tv.gfile.glob(f"{root}/out/*")


def test_a_copy_does_not_make_up_thousands_of_shards(tmp_path, memory_root):
    prefix = tv.save_checkpoint(tmp_path / "m", {"w": 1})
    crafting.edit_entry(prefix, b"", crafting.setting(num_shards=99_999))
    (tmp_path / SHARD).rename(tmp_path / "m.data-00000-of-99999")
    upload(tmp_path, memory_root)
    before = metrics.get("operations")
    with pytest.raises(errors.NotFoundError, match="declares 99,999 shards"):
        tools.copy_checkpoint(f"{memory_root}/m", f"{memory_root}/out/m")
    assert 0 < metrics.get("operations") - before < 1000
    assert tv.load_variable(f"{memory_root}/m", "w") == 1


def test_a_snappy_index_is_bounded_by_what_it_unpacks_to(tmp_path, monkeypatch):
    prefix = tv.save_checkpoint(tmp_path / "m", {f"{n}{'w' * 5000}": n for n in range(9)})
    crafting.rewrite_table(f"{prefix}.index", per_block=2, snappy=True)
    monkeypatch.setattr(table, "MAX_INDEX_BYTES", 30_000)
    with pytest.raises(errors.DataLossError, match="unpacks to more than the limit"):
        tv.load_checkpoint(prefix)


def test_verify_names_a_type_that_it_cannot_check(tmp_path):
    prefix = samples.copy_of("v2", tmp_path)
    crafting.edit_entry(prefix, b"bias", crafting.setting(dtype=99))
    assert [(e.kind, e.tensor) for e in tools.verify(prefix).damage] == [("not examined", "bias")]
    assert tools.stats(prefix).unexamined == ["bias"]


def test_the_padding_of_an_index_may_change_under_a_reader(tmp_path):
    prefix = tv.save_checkpoint(tmp_path / "m", {"w": np.arange(9)})
    checkpoint = tv.load_checkpoint(prefix)
    pickled = pickle.dumps(checkpoint)
    crafting.flip(f"{prefix}.index", os.path.getsize(f"{prefix}.index") - 9)
    assert checkpoint["w"][3] == pickle.loads(pickled)["w"][3] == 3


def test_a_type_hashes_as_it_compares():
    float32 = dtypes.dtype_named("float32")
    assert float32 in {"float32"} and {float32: 1}["float32"] == 1
    unknown = [
        dtypes.foreign("F4"),
        dtypes.foreign("F6"),
        dtypes.from_number(98),
        dtypes.from_number(99),
    ]
    assert len({*unknown, dtypes.foreign("F4"), dtypes.from_number(98)}) == 4
    assert unknown[0] != unknown[1] and dtypes.foreign("float32") != float32


@pytest.mark.parametrize("read", [np.asarray, list, lambda tensor: tensor[:, ::2]])
def test_a_lack_of_memory_is_one_of_our_errors(tmp_path, monkeypatch, read):
    def refuse(sizes):
        raise MemoryError(f"there is no memory for {sizes} bytes")

    tensor = tv.load_checkpoint(tv.save_checkpoint(tmp_path / "m", {"w": np.ones((2000, 1000))}))[
        "w"
    ]
    monkeypatch.setattr(fetcher, "allocate", refuse)
    monkeypatch.setattr(fetcher, "allocate_together", refuse)
    with pytest.raises(errors.ResourceExhaustedError, match="no memory for"):
        read(tensor)


@pytest.mark.xdist_group("oracle")
def test_tensorflow_computes_on_small_tensors_through_dlpack(tf, tmp_path):
    tensors = {f"w{size}": np.arange(size, dtype=np.float32) for size in range(1, 40)}
    checkpoint = tv.load_checkpoint(tv.save_checkpoint(tmp_path / "m", tensors))
    for name, tensor in checkpoint.items():
        # Asked first, since on other memory TensorFlow would abort this process.
        assert np.from_dlpack(tensor).ctypes.data % 64 == 0
        shared = tf.experimental.dlpack.from_dlpack(tensor.__dlpack__())
        assert_same((shared + 1).numpy(), tensors[name] + 1)


@pytest.mark.parametrize(
    "ending",
    [
        pytest.param(
            "if not os.fork(): signal.alarm(30); finish(); os._exit(0)\nos.wait()",
            marks=pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
            id="in a forked child",
        ),
        pytest.param(
            "threading.Thread(target=lambda: (threading.main_thread().join(), finish())).start()",
            id="after the main thread",
        ),
    ],
)
def test_a_stream_goes_on(tmp_path, ending):
    prefix = tv.save_checkpoint(tmp_path / "m", {f"w{n}": np.full(100_000, n) for n in range(8)})
    program = (
        "import os, signal, sys, threading, tensorvfs as tv\n"
        "stream = tv.load_checkpoint(sys.argv[1]).stream(memory_budget=2_000_000)\n"
        "next(stream)\n"
        "def finish(): print([int(array[-1]) for _, array in stream], flush=True)\n"
    )
    command = [sys.executable, "-W", "ignore", "-c", program + ending, prefix]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ran.stdout, ran.stderr) == (f"{list(range(1, 8))}\n", "")
