import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import ml_dtypes
import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tools
from tests.checkpoint import crafting, samples
from tests.checkpoint.oracle import assert_holds, assert_same
from tests.checkpoint.samples import FIXTURES, TENSORS
from tests.support.minimal_plugins import PutFilesystem, RenameFilesystem, registered
from tests.support.stores import read, upload, write

NOW = timedelta(seconds=0)


def names_in(root):
    """Every name in a folder, unfinished writes too."""
    filesystem, path = tv.resolve(root)
    unfinished = [each.path for each in filesystem.list_unfinished_writes(path)]
    return sorted(filesystem.get_children(path)) + unfinished


def files_of(count, prefix="model"):
    return [*(f"{prefix}.data-{n:05d}-of-{count:05d}" for n in range(count)), f"{prefix}.index"]


def test_replacing_changes_the_shard_count_and_leaves_nothing_else(root):
    for count in (1, 2, 1):
        tensors = TENSORS | {"step": np.int32(count)}
        assert tv.save_checkpoint(f"{root}/model", tensors) == f"{root}/model"
        assert names_in(root) == files_of(count)
        assert all(read(f"{root}/{name}") for name in files_of(count))
        assert_holds(tv.load_checkpoint(root), tensors)


@pytest.mark.parametrize("plugin", [PutFilesystem, RenameFilesystem])
def test_saving_through_a_minimal_plugin(plugin, tmp_path):
    run = f"mini://{tmp_path}/run" if plugin is RenameFilesystem else "mini://run"
    with registered("mini", plugin):
        folder = tv.CheckpointDirectory(run, max_to_keep=1)
        for number in (None, None, 2):
            folder.save(TENSORS, number)
        assert names_in(run) == ["checkpoint", *files_of(2, "ckpt-2")]
        assert_holds(tv.load_checkpoint(run), TENSORS)


def test_equal_tensors_give_equal_files_in_any_order(tmp_path):
    tv.save_checkpoint(tmp_path / "a/model", TENSORS, max_shard_size=30)
    tv.save_checkpoint(tmp_path / "b/model", dict(reversed(TENSORS.items())), max_shard_size=30)
    first, second = ({p.name: p.read_bytes() for p in (tmp_path / n).iterdir()} for n in "ab")
    assert first == second and len(first) > 3


GRID = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (GRID.T, GRID.T.copy()),
        (GRID[::-1, ::2], GRID[::-1, ::2].copy()),
        (GRID.astype(">f4"), GRID),
        (np.array(1 + 2j, ">c8"), np.complex64(1 + 2j)),
        (np.broadcast_to(np.int8(3), (2, 2)), np.full((2, 2), 3, np.int8)),
        (3, np.int64(3)),
        ([0.5], np.float64([0.5])),
        (b"nul\0", b"nul\0"),
        (["é", b"\0"], np.array(["é".encode(), b"\0"], object)),
        (np.array([["a"], ["é"]]), np.array([[b"a"], ["é".encode()]], object)),
    ],
    ids=range(10),
)
def test_values_of_every_kind(memory_root, value, expected):
    prefix = tv.save_checkpoint(f"{memory_root}/model", {"v": value})
    assert_same(tv.load_variable(prefix, "v"), expected)


def test_tensors_of_pytorch_and_jax(memory_root):
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    weight = torch.tensor(GRID, requires_grad=True)
    tensors = {
        "grad": weight,
        "half": weight.bfloat16().T,
        "tiny": torch.tensor(2.0).to(torch.float8_e4m3fn),
        "jax": jnp.asarray(GRID, jnp.bfloat16),
    }
    half = GRID.astype(ml_dtypes.bfloat16)
    expected = {"grad": GRID, "half": half.T, "tiny": ml_dtypes.float8_e4m3fn(2), "jax": half}
    assert_holds(tv.load_checkpoint(tv.save_checkpoint(f"{memory_root}/m", tensors)), expected)


def test_lazy_tensors_can_be_saved_over_their_own_checkpoint(tmp_path):
    prefix = samples.copy_of("v2", tmp_path)
    old = tv.load_checkpoint(prefix)
    tv.save_checkpoint(prefix, {**old, "step": np.int32(8)}, max_shard_size=16)
    assert_holds(tv.load_checkpoint(prefix), TENSORS | {"step": np.int32(8)})


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"": 1}, "empty"),
        ({5: 1}, "must be a str"),
        ({"\0w": 1}, "null"),
        ({"w": np.array(["2020"], "datetime64[Y]")}, "'w'.*datetime64"),
        ({"w": np.longdouble(1)}, "'w'.*no type for"),
        ({"w": {"nested": 1}}, "'w'.*dict"),
        ({"w": [[1], [1, 2]]}, "'w' cannot be saved"),
        ({"w": ["a", 1]}, "'w'.*int"),
        ({"w": np.ma.array([1], mask=[True])}, "mask"),
        ([1], "mapping"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_input_leaves_the_old_checkpoint_and_no_litter(tmp_path, tensors, cause):
    prefix = tv.save_checkpoint(tmp_path / "model", TENSORS)
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        tv.save_checkpoint(prefix, tensors)
    assert sorted(os.listdir(tmp_path)) == files_of(1)


def test_a_folder_is_no_prefix_and_overwrite_can_be_refused(root):
    with pytest.raises(errors.InvalidArgumentError, match="needs a name"):
        tv.save_checkpoint(f"{root}/", TENSORS)
    tv.save_checkpoint(f"{root}/model", TENSORS)
    with pytest.raises(errors.AlreadyExistsError):
        tv.save_checkpoint(f"{root}/model", {}, overwrite=False)


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_a_write_that_the_system_refuses_leaves_the_old_checkpoint(tmp_path):
    prefix = tv.save_checkpoint(tmp_path / "model", TENSORS)
    program = """if True:
        import resource, sys, numpy, tensorvfs as tv
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        try:
            tv.save_checkpoint(sys.argv[1], {"w": numpy.zeros(1 << 20)})
        except tv.errors.ResourceExhaustedError:
            sys.exit(42)
    """
    assert subprocess.run([sys.executable, "-c", program, prefix]).returncode == 42
    assert sorted(os.listdir(tmp_path)) == files_of(1)
    assert_holds(tv.load_checkpoint(prefix), TENSORS)


@pytest.mark.parametrize("layout", [{}, {"num_shards": 3}, {"max_shard_size": 16}], ids=str)
def test_streaming(root, layout):
    for _ in range(2):
        with tv.CheckpointWriter(f"{root}/model", **layout) as writer:
            for index in samples.GRID_SLICES:
                start = [axis.start for axis in index]
                writer.add_slice("grid", TENSORS["grid"][index], start=start, shape=(4, 3))
            for name in TENSORS.keys() - {"grid"}:
                writer.add(name, TENSORS[name])
        checkpoint = tv.load_checkpoint(root)
        assert_holds(checkpoint, TENSORS)
        assert names_in(root) == files_of(checkpoint.num_shards)


MISTAKES = {
    "duplicate": lambda writer: writer.add("a", 1),
    "duplicate:": lambda writer: writer.add_slice("a", [1], start=[0], shape=[2]),
    "does not fit": lambda writer: writer.add_slice("b", [1, 2], start=[1], shape=[2]),
    r"no slice covers \[1:2\]": lambda writer: writer.add_slice("b", [1], start=[0], shape=[2]),
    "earlier one": lambda writer: [
        writer.add_slice("b", [v], start=[int(v)], shape=[2]) for v in (0, 1.0)
    ],
}


@pytest.mark.parametrize("layout", [{}, {"max_shard_size": 8}], ids=str)
@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_while_streaming_leaves_the_old_checkpoint(tmp_path, layout, cause):
    prefix = tv.save_checkpoint(tmp_path / "model", TENSORS)
    with (
        pytest.raises(errors.InvalidArgumentError, match=cause),
        tv.CheckpointWriter(prefix, **layout) as writer,
    ):
        writer.add("a", np.zeros(4))
        MISTAKES[cause](writer)
    assert sorted(os.listdir(tmp_path)) == files_of(1)


def test_a_dropped_writer_publishes_nothing(root):
    write(f"{root}/keep", b"")
    tv.CheckpointWriter(f"{root}/model").add("w", 1)
    gc.collect()
    assert names_in(root) == ["keep"]


def test_a_swallowed_failure_cannot_be_committed(tmp_path):
    source = samples.copy_of("v2", tmp_path / "source")
    crafting.flip(f"{source}.data-00000-of-00001", 0)
    with (
        pytest.raises(errors.FailedPreconditionError, match="aborted"),
        tv.CheckpointWriter(tmp_path / "model") as writer,
        pytest.raises(errors.DataLossError),
    ):
        writer.add("bias", tv.load_checkpoint(source)["bias"])
    assert os.listdir(tmp_path) == ["source"]


def write_row(writer, row):
    with writer:
        writer.add_slice("w", GRID[row : row + 1], start=(row, 0), shape=GRID.shape)
        writer.add(f"rank{row}", row)
    return writer.close()


@pytest.mark.slow
def test_several_processes_write_one_checkpoint(shared_root):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for count in (4, 5):
            with tv.CheckpointCoordinator(f"{shared_root}/model", 4) as coordinator:
                records = list(pool.map(write_row, coordinator.shard_writers, range(4)))
                before = tv.metrics.get("bytes_written")
                coordinator.commit(records)
            # On S3, an index that is replaced gets a stamp first, and the empty shard a nonce.
            writes, nonce = (2, 8) if count == 5 and shared_root.startswith("s3:") else (1, 0)
            index = read(f"{shared_root}/model.index")
            assert tv.metrics.get("bytes_written") - before == writes * len(index) + nonce
            assert names_in(shared_root) == files_of(count)
            assert_same(tv.load_variable(shared_root, "w"), GRID)


def test_a_coordinator_needs_every_shard(memory_root):
    coordinator = tv.CheckpointCoordinator(f"{memory_root}/model", 2)
    with pytest.raises(errors.InvalidArgumentError, match=r"shards \[1\] have no record"):
        coordinator.commit([coordinator.shard_writers[0].close()])
    with (
        pytest.raises(errors.FailedPreconditionError, match="commit was not called"),
        tv.CheckpointCoordinator(f"{memory_root}/model", 2),
    ):
        pass
    assert names_in(memory_root) == []


def test_a_repeated_task_passes_and_a_late_one_harms_nobody(root):
    abandoned = tv.CheckpointCoordinator(f"{root}/model", 4)
    late = pickle.loads(pickle.dumps(abandoned.shard_writers))
    abandoned.abort()
    with tv.CheckpointCoordinator(f"{root}/model", 4) as coordinator:
        repeats = pickle.loads(pickle.dumps(coordinator.shard_writers))
        list(map(write_row, coordinator.shard_writers, range(4)))
        coordinator.commit(map(write_row, repeats, range(4)))
    for writer in late[:2]:
        with pytest.raises(errors.AbortedError, match="claim"):
            write_row(writer, 3)
    assert_same(tv.load_variable(root, "w"), GRID)


@pytest.mark.parametrize("is_fresh", [True, False])
def test_of_two_racing_writers_the_first_to_commit_stands(root, is_fresh):
    if not is_fresh:
        tv.save_checkpoint(f"{root}/model", {"v": 0})
    first, second = (tv.CheckpointWriter(f"{root}/model") for _ in range(2))
    first.add("v", 1), second.add("v", 2)
    second.commit()
    with pytest.raises(errors.AbortedError, match="another writer"):
        first.commit()
    assert tv.load_variable(root, "v") == 2
    assert names_in(root) == files_of(1 if is_fresh else 2)


@pytest.mark.sweep(2)
def test_a_reader_among_racing_writers_sees_whole_checkpoints(root):
    def tensors(value):
        return {name: np.full(500, value) for name in "abc"}

    prefix, done = tv.save_checkpoint(f"{root}/model", tensors(0)), threading.Event()

    def keep_saving(values):
        for value in values:
            with suppress(errors.AbortedError):
                tv.save_checkpoint(prefix, tensors(value))

    def keep_reading():
        while not done.is_set():
            with suppress(errors.AbortedError):
                checkpoint = tv.load_checkpoint(prefix)
                values = [checkpoint["a"][:9], checkpoint["c"][9:], checkpoint.get_tensor("b")]
                assert len(set(np.concatenate(values))) == 1

    with ThreadPoolExecutor(3) as pool:
        reader = pool.submit(keep_reading)
        try:
            list(pool.map(keep_saving, [range(1, 8), range(11, 18)]))
        finally:
            done.set()
        reader.result()
    assert tools.verify(prefix).ok
    assert names_in(root) == files_of(tv.load_checkpoint(prefix).num_shards)


def test_a_directory_rotates_and_goes_on_after_a_restart(root):
    for step in range(1, 5):
        prefix = tv.CheckpointDirectory(f"{root}/[run]", max_to_keep=2).save({"step": step})
        assert prefix == tv.latest_checkpoint(f"{root}/[run]") == f"{root}/[run]/ckpt-{step}"
    assert names_in(f"{root}/[run]") == [
        "checkpoint",
        *files_of(1, "ckpt-3"),
        *files_of(1, "ckpt-4"),
    ]
    assert read(f"{root}/[run]/checkpoint").startswith(b'model_checkpoint_path: "ckpt-4"\n')


def test_a_background_save_takes_a_snapshot_and_reports_its_failure(tmp_path):
    weights = np.zeros(1000)
    with tv.CheckpointDirectory(tmp_path / "run") as folder:
        for step in (10, 20):
            weights[:] = step
            folder.save({"w": weights}, step, background=True)
            weights[:] = -1
    assert [set(tv.load_variable(each, "w")) for each in folder.checkpoints] == [{10}, {20}]

    (tmp_path / "run/ckpt-20.data-00000-of-00001").unlink()
    folder.save(tv.load_checkpoint(folder.latest_checkpoint), background=True)
    with pytest.raises(errors.NotFoundError):
        folder.wait()
    assert folder.latest_checkpoint.endswith("ckpt-20")


def test_a_directory_deletes_only_in_its_own_folder(tmp_path):
    spared = ["other/ckpt-1", "other/ckpt-2", "run/sub/ckpt-3", "run/ckpt-2"]
    for prefix in (*spared, "run/ckpt-4"):
        tv.save_checkpoint(tmp_path / prefix, {"v": 1})
    listed = [tmp_path / "other/ckpt-1", "../other/ckpt-2", "sub/ckpt-3", "*", "/moved/ckpt-4"]
    lines = [f'all_model_checkpoint_paths: "{path}"' for path in listed]
    (tmp_path / "run/checkpoint").write_text("\n".join(['model_checkpoint_path: "*"', *lines]))
    tv.CheckpointDirectory(tmp_path / "run", max_to_keep=1).save({"v": 2})
    left = {str(path.relative_to(tmp_path).with_suffix("")) for path in tmp_path.rglob("*.index")}
    assert left == {*spared, "run/ckpt-5"}


def test_gc_takes_only_old_leftovers(root):
    tv.save_checkpoint(f"{root}/model", TENSORS)
    write(f"{root}/broken.index", b"damaged")
    for name in (
        "broken.data-00000-of-00001",
        "model.data-00001-of-00003",
        "sub/lost.data-00000-of-00001",
    ):
        write(f"{root}/{name}", b"bytes")
    filesystem, path = tv.resolve(root)
    before = names_in(root)
    unfinished = filesystem.new_atomic_file(f"{path}/model.data-00000-of-00003")
    unfinished.append(bytes(9 << 20))
    unfinished.stage()
    has_trace = len(names_in(root)) - len(before)

    assert tools.collect_garbage(root, older_than=timedelta(days=9000), recursive=True) == []
    planned = tools.collect_garbage(root, older_than=NOW, dry_run=True)
    assert len(planned) == 1 + has_trace and len(names_in(root)) == len(before) + has_trace
    assert tools.collect_garbage(root, older_than=NOW) == planned
    assert names_in(root) == [name for name in before if "00003" not in name]
    (below,) = tools.collect_garbage(root, older_than=NOW, recursive=True, unindexed=True)
    assert below.uri == f"{root}/sub/lost.data-00000-of-00001"
    unfinished.abort()


def test_a_writer_that_gc_overtook_commits_nothing(root):
    tv.save_checkpoint(f"{root}/model", {"v": 1})
    coordinator = tv.CheckpointCoordinator(f"{root}/model", 2)
    records = [writer.close() for writer in coordinator.shard_writers]
    tools.collect_garbage(root, older_than=NOW)
    with pytest.raises(errors.AbortedError, match="missing"):
        coordinator.commit(records)
    assert tv.load_variable(root, "v") == 1


@pytest.mark.parametrize("sample", ["v1", "v1-sharded", "v2"])
def test_a_copy_to_a_fresh_prefix_has_the_same_bytes(root, tmp_path, sample):
    samples.copy_of(sample, tmp_path / "source")
    (tmp_path / "source/model.meta").write_bytes(b"graph")
    assert tools.copy_checkpoint(tmp_path / "source", f"{root}/a/") == f"{root}/a/model"
    tools.copy_checkpoint(f"{root}/a", f"{root}/b/best")
    for file in (tmp_path / "source").iterdir():
        assert read(f"{root}/b/{file.name.replace('model', 'best')}") == file.read_bytes()


@pytest.mark.parametrize(("sample", "file"), [("v1", "model"), ("v2", "model.data-00000-of-00001")])
def test_a_copy_replaces_a_checkpoint_only_with_a_sound_one(root, tmp_path, sample, file):
    upload(FIXTURES / sample, root)
    source = samples.copy_of(sample, tmp_path / "source")
    tools.copy_checkpoint(source, root)
    with pytest.raises(errors.AlreadyExistsError):
        tools.copy_checkpoint(source, root, overwrite=False)
    crafting.flip(source.with_name(file), 5)
    with pytest.raises(errors.DataLossError):
        tools.copy_checkpoint(source, root)
    with pytest.raises(errors.FailedPreconditionError, match="in one step"):
        tools.copy_checkpoint(FIXTURES / "v1-sharded", root)
    assert_holds(tv.load_checkpoint(root), TENSORS)
