import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import tensorvfs as tv
from tensorvfs import errors, metrics
from tensorvfs.base.crc32c import combine, crc32c, mask
from tensorvfs.checkpoint.formats.tensorflow import v1, v2
from tensorvfs.checkpoint.formats.tensorflow.messages import encode_shape
from tensorvfs.files.ranges.planner import MergedRead, Span, SplitRead, plan_reads
from tensorvfs.filesystem_api import ReadHints
from tests.checkpoint import crafting, samples
from tests.checkpoint.oracle import assert_holds, assert_same
from tests.checkpoint.samples import FIXTURES, TENSORS
from tests.support.minimal_plugins import ReadOnlyFilesystem, registered
from tests.support.stores import upload

GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
SAMPLES = pytest.mark.parametrize("sample", ["v1", "v1-sharded", "v2"])


def bytes_read_by(action):
    before = metrics.get("bytes_read")
    action()
    return metrics.get("bytes_read") - before


@SAMPLES
def test_reads_on_every_backend(root, sample):
    upload(FIXTURES / sample, root)
    with tv.load_checkpoint(f"{root}/model") as checkpoint:
        assert_holds(checkpoint, TENSORS)
        assert all(array.flags.writeable for array in checkpoint.read().values())
        assert_same(checkpoint["grid"][1:3, 1:], TENSORS["grid"][1:3, 1:])


@SAMPLES
def test_reads_through_a_plugin_of_three_methods(sample):
    files = {f"run/{path.name}": path.read_bytes() for path in (FIXTURES / sample).iterdir()}
    with registered("three", lambda options: ReadOnlyFilesystem(files=files)):
        assert_holds(tv.load_checkpoint("three://run"), TENSORS)


def test_the_mapping_hides_the_graph_and_tensorflows_methods_do_not():
    checkpoint = tv.load_checkpoint(FIXTURES / "object")
    assert GRAPH not in checkpoint and GRAPH not in list(checkpoint)
    assert len(checkpoint) == len(checkpoint.get_variable_to_shape_map()) - 1
    assert checkpoint.has_tensor(GRAPH.encode()) and type(checkpoint.get_tensor(GRAPH)) is bytes
    with pytest.raises(KeyError):
        checkpoint[GRAPH]
    with pytest.raises(errors.NotFoundError, match=f"did you mean 'model/bias{VALUE}'"):
        checkpoint.get_tensor(f"model/bais{VALUE}")
    assert checkpoint == checkpoint != tv.load_checkpoint(FIXTURES / "object")
    assert {checkpoint: 1}[checkpoint] == 1


def test_object_graph():
    graph = tv.load_checkpoint(FIXTURES / "object").object_graph
    assert graph.variable_names[f"model/kernel{VALUE}"] == "dense/kernel"
    assert {(slot.variable_key, slot.name) for slot in graph.slots} == {
        (f"model/{variable}{VALUE}", slot) for variable in ("kernel", "bias") for slot in "mv"
    }
    assert graph.nodes[graph.nodes[0].children["step"]].keys == (f"step{VALUE}",)
    assert tv.load_checkpoint(FIXTURES / "v2").object_graph is None


def test_variants_are_listed_and_read_only_by_name():
    checkpoint = tv.load_checkpoint(FIXTURES / "object")
    (name,) = (name for name in checkpoint if checkpoint[name].dtype.name == "variant")
    assert name not in checkpoint.read() and name not in dict(checkpoint.stream())
    assert all(b"Iterator" in message for message in checkpoint.read([name])[name])
    raw = checkpoint[name].raw_bytes()
    assert len(raw) == checkpoint[name].nbytes
    assert raw in (FIXTURES / "object/model.data-00000-of-00001").read_bytes()


def test_a_lazy_tensor_acts_like_an_array():
    checkpoint = tv.load_checkpoint(FIXTURES / "v2")
    grid = checkpoint["grid"]
    assert (grid.shape, grid.ndim, grid.size, grid.nbytes, len(grid)) == ((4, 3), 2, 12, 48, 4)
    assert grid.dtype == "float32" and grid.dtype == np.float32 and grid.dtype != np.int32
    assert_same(np.asarray(grid, np.float64), TENSORS["grid"].astype(np.float64))
    assert_same(np.stack(list(grid)), TENSORS["grid"])
    assert checkpoint.get("step") and checkpoint["step"][()] == 7


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    """One array, stored whole and as uneven slices."""
    array = np.arange(6 * 5 * 7, dtype=np.int16).reshape(6, 5, 7)
    with tv.CheckpointWriter(tmp_path_factory.mktemp("cube") / "model", num_shards=2) as writer:
        writer.add("whole", array)
        for start, index in {
            (0, 0, 0): np.s_[:2],
            (2, 0, 0): np.s_[2:, :, :3],
            (2, 0, 3): np.s_[2:, :, 3:],
        }.items():
            writer.add_slice("sliced", array[index], start=start, shape=array.shape)
    return array, tv.load_checkpoint(writer.commit())


@settings(max_examples=300)
@given(
    index=basic_indices((6, 5, 7), allow_newaxis=True), name=st.sampled_from(["whole", "sliced"])
)
def test_basic_indexing_is_numpys(cube, index, name):
    array, checkpoint = cube
    assert type(checkpoint[name][index]) is type(array[index])
    assert_same(checkpoint[name][index], array[index])


@pytest.mark.parametrize(
    "index",
    [
        [4, 0, -2, 4],
        np.array([[1, 5], [0, 1]]),
        np.arange(6) % 2 == 0,
        np.array([], int),
        np.s_[[5, 1], 2],
        np.s_[[5, 1], ::-2, 3],
        np.s_[:, [0, 2]],
        np.s_[[1, 2], [3, 4]],
    ],
    ids=str,
)
def test_advanced_indexing_is_numpys(cube, index):
    array, checkpoint = cube
    assert_same(checkpoint["sliced"][index], array[index])


@pytest.mark.parametrize("index", [6, -7, [0, 6], (0, 0, 0, 0), (..., ...), 1.5], ids=str)
def test_a_bad_index_is_an_index_error(cube, index):
    with pytest.raises(IndexError):
        cube[1]["whole"][index]


def test_slicing_reads_only_the_rows_asked_for(tmp_path, monkeypatch):
    # As TensorFlow writes it, with no blocks to verify.
    monkeypatch.setattr("tensorvfs.checkpoint.formats.tensorflow.v2_writer.BLOCK_SIZE", 1 << 40)
    array = np.arange(200 * 20_000, dtype=np.float32).reshape(200, 20_000)
    tv.save_checkpoint(tmp_path / "model", {"w": array}, max_shard_size=5 << 20)
    tensor = tv.load_checkpoint(tmp_path / "model")["w"]
    for index in (np.s_[60:70], np.s_[::50], np.s_[[3, 199]], np.s_[:, :100]):
        assert bytes_read_by(lambda index=index: tensor[index]) == array[index].nbytes
        assert_same(tensor[index], array[index])
    assert_same(tensor[:, ::7], array[:, ::7])


def test_large_column_slices(tmp_path):
    array = np.arange(2 * 9_000_000, dtype=np.int32).reshape(-1, 2)
    with tv.CheckpointWriter(tmp_path / "model") as writer:
        for column in range(2):
            writer.add_slice(
                "w", array[:, column : column + 1], start=(0, column), shape=array.shape
            )
    checkpoint = tv.load_checkpoint(tmp_path / "model")
    assert np.array_equal(checkpoint["w"], array)
    tv.save_checkpoint(tmp_path / "copy", checkpoint)
    assert np.array_equal(tv.load_variable(tmp_path / "copy", "w"), array)


def test_offsets_and_sizes_past_4_gib(tmp_path):
    size, crc = (4 << 30) + 8, 0
    zeros = crc32c(bytes(64 << 20))
    for _ in range(64):
        crc = combine(crc, zeros, 64 << 20)
    prefix = tv.save_checkpoint(tmp_path / "model", {"big": np.int64([0]), "last": np.int64([5])})
    fields = {
        "shape": encode_shape((size // 8,)),
        "size": size,
        "crc32c": mask(crc32c(b"\x09" + bytes(7), crc)),
    }
    crafting.edit_entry(prefix, b"big", crafting.setting(**fields))
    crafting.edit_entry(prefix, b"last", crafting.setting(offset=size))
    with open(f"{prefix}.data-00000-of-00001", "wb") as sparse:
        sparse.seek(4 << 30)
        sparse.write(np.int64([9, 5]).tobytes())
    checkpoint = tv.load_checkpoint(prefix)
    assert checkpoint["big"].nbytes == size
    assert checkpoint["big"][-2:].tolist() == [0, 9] and checkpoint.get_tensor("last") == 5


def test_stream_keeps_to_its_order_and_budget(tmp_path):
    tensors = {f"w{number:02d}": np.full(25_000, number, np.float32) for number in range(20)}
    checkpoint = tv.load_checkpoint(tv.save_checkpoint(tmp_path / "model", tensors))
    stream = checkpoint.stream(memory_budget=500_000)
    assert bytes_read_by(lambda: (next(stream), stream.close())) <= 500_000
    names = list(tensors)[::-1]
    streamed = list(checkpoint.stream(names, memory_budget=1))
    assert [name for name, _ in streamed] == names
    assert all(np.array_equal(array, tensors[name]) for name, array in streamed)


def test_a_missing_shard_fails_only_its_tensors(tmp_path):
    tv.save_checkpoint(tmp_path / "model", {"a": np.int8([1]), "b": np.int8([2])}, max_shard_size=1)
    (tmp_path / "model.data-00001-of-00002").unlink()
    stream = tv.load_checkpoint(tmp_path / "model").stream()
    assert next(stream)[1] == 1
    with pytest.raises(errors.NotFoundError, match=r"00001-of-00002.*'b'"):
        next(stream)


def test_threads_share_a_checkpoint_of_more_shards_than_stay_open(tmp_path):
    tensors = {f"w{number}": np.full(8, number) for number in range(80)}
    checkpoint = tv.load_checkpoint(tv.save_checkpoint(tmp_path / "m", tensors, max_shard_size=64))
    names = list(tensors) * 10
    with ThreadPoolExecutor(8) as pool:
        values = list(
            pool.map(lambda name: checkpoint[name][3] + checkpoint.get_tensor(name)[0], names)
        )
    assert values == [2 * int(name[1:]) for name in names]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    "method", sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()})
)
def test_a_checkpoint_and_its_tensors_travel_to_other_processes(method, monkeypatch, tmp_path):
    monkeypatch.chdir(FIXTURES)
    checkpoint = tv.load_checkpoint("v1-sharded")
    monkeypatch.chdir(tmp_path)
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        assert pool.submit(tv.Checkpoint.get_tensor, checkpoint, "step").result() == 7
        assert_same(pool.submit(np.asarray, checkpoint["grid"]).result(), TENSORS["grid"])


@pytest.mark.parametrize("saves", [1, 2], ids=["other shard names", "the same shard names"])
def test_a_replaced_checkpoint_is_never_read_through_the_old_index(root, saves):
    prefix = tv.save_checkpoint(f"{root}/model", {"w": np.zeros(100)})
    readers = [tv.load_checkpoint(prefix) for _ in range(2)]
    pickled = pickle.dumps(readers[0])
    for _ in range(saves):
        tv.save_checkpoint(prefix, {"w": np.ones(100)})
    for read in (readers[0]["w"].numpy, lambda: readers[1]["w"][:5], pickle.loads(pickled).read):
        with pytest.raises(errors.AbortedError, match="replaced"):
            read()


def test_load_variable_parses_once_and_is_never_stale(root, monkeypatch):
    parses, original = [], v2.V2Index.__init__
    monkeypatch.setattr(v2.V2Index, "__init__", lambda *args: parses.append(original(*args)))
    for value in range(3):
        prefix = tv.save_checkpoint(f"{root}/model", {"a": value, "b": -value})
        assert [tv.load_variable(prefix, name) for name in "abab"] == [value, -value] * 2
    assert len(parses) == 3
    tv.flush_caches()
    tv.load_variable(prefix, "a")
    assert len(parses) == 4


def test_load_variable_notices_a_v1_file_rewritten_in_place(tmp_path, monkeypatch):
    parses, original = [], v1.V1Index.__init__
    monkeypatch.setattr(v1.V1Index, "__init__", lambda *args: parses.append(original(*args)))
    prefix = samples.copy_of("v1", tmp_path)
    assert [tv.load_variable(prefix, "step") for _ in range(3)] == [7] * 3 and len(parses) == 1
    crafting.rewrite_table(prefix, per_block=1)
    assert tv.load_variable(prefix, "step") == 7 and len(parses) == 2


def test_listing_loads_no_heavy_library():
    program = (
        "import sys; from tensorvfs.cli.main import tvfs\n"
        "tvfs(['ckpt', 'ls', sys.argv[1]], standalone_mode=False)\n"
        "assert not {'numpy', 'fsspec', 'rich', 'botocore', 'tensorflow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, FIXTURES / "v2"], check=True)


@given(
    spans=st.lists(
        st.builds(Span, st.sampled_from("abc"), st.integers(0, 1 << 24), st.integers(0, 1 << 23))
    ),
    hints=st.builds(
        ReadHints, piece_size=st.integers(1 << 16, 1 << 24), max_gap=st.integers(0, 1 << 22)
    ),
)
def test_a_plan_covers_each_range_once(spans, hints):
    covered = [0] * len(spans)
    for read in plan_reads(spans, hints):
        if isinstance(read, SplitRead):
            covered[read.member] += read.size
        for member in read.members if isinstance(read, MergedRead) else ():
            span = spans[member]
            assert read.file == span.file and read.size <= hints.piece_size
            assert read.offset <= span.offset <= read.offset + read.size - span.size
            covered[member] += span.size
    assert covered == [span.size for span in spans]


@pytest.mark.parametrize(("total", "split"), [(16, 4), (128, 4), (256, 8), (400, 8), (4096, 16)])
def test_splits_grow_with_the_job_so_that_each_thread_keeps_several(total, split):
    hints = ReadHints(piece_size=1 << 20, parallelism=4)
    reads = plan_reads([Span("a", 0, total << 20)], hints)
    assert {read.size for read in reads} == {split << 20}
