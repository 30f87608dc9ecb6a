"""Ways in which a save could go wrong without a word."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tools
from tensorvfs.filesystem_api import FilesystemWrapper
from tensorvfs.testing import FaultyFilesystem
from tests.checkpoint import crafting, samples
from tests.checkpoint.oracle import assert_holds
from tests.checkpoint.samples import FIXTURES, TENSORS
from tests.checkpoint.test_faults import faulty, tensors, value_at  # noqa: F401
from tests.checkpoint.test_writer import NOW, files_of, names_in
from tests.support.minimal_plugins import registered

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and links")


def test_an_array_that_changes_during_the_save_still_matches_its_checksum(memory_root):
    weights = np.zeros(300_000)

    class Training(FaultyFilesystem):
        def around(self, operation, *paths):
            weights[:] += 1
            return super().around(operation, *paths)

    inner, path = tv.resolve(memory_root)
    with registered("training", lambda options: Training(inner.inner)):
        tv.save_checkpoint(f"training://{path}/model", {"w": weights})
    assert len(set(tv.load_variable(memory_root, "w"))) == 3  # One value for each MiB.


def test_a_commit_that_conflicts_with_its_own_first_try_has_succeeded(root, faulty):  # noqa: F811
    wrapper, through = faulty
    for name in ("trial", "run"):
        tv.save_checkpoint(f"{root}/{name}/model", tensors(1))
    tv.save_checkpoint(f"{through}/trial/model", tensors(2))
    commit = wrapper.operations.index(("close", f"{tv.resolve(root)[1]}/trial/model.index"))
    wrapper.recover()
    wrapper.fail(commit, errors.AbortedError("precondition failed"), after=True)
    tv.save_checkpoint(f"{through}/run/model", tensors(2))
    assert value_at(f"{root}/run") == 2 and names_in(f"{root}/run") == files_of(2)


@pytest.mark.parametrize("sample", ["v1", "v1-sharded"])
def test_a_v1_checkpoint_is_not_hidden_unasked_nor_by_a_damaged_copy(tmp_path, sample):
    prefix = samples.copy_of(sample, tmp_path / "old")
    damaged = samples.copy_of("v2", tmp_path / "damaged")
    crafting.flip(f"{damaged}.data-00000-of-00001", 0)
    for attempt in (
        lambda: tv.save_checkpoint(prefix, {"v": 1}, overwrite=False),
        lambda: tv.CheckpointWriter(prefix, max_shard_size=8, overwrite=False),
        lambda: tools.copy_checkpoint(FIXTURES / "object", prefix, overwrite=False),
    ):
        with pytest.raises(errors.AlreadyExistsError):
            attempt()
    with pytest.raises(errors.DataLossError):
        tools.copy_checkpoint(damaged, prefix)
    assert_holds(tv.load_checkpoint(prefix), TENSORS)


@pytest.mark.parametrize("name", ["ckpt-7", "ckpt-7-00000-of-00001"])
def test_numbering_goes_on_after_v1_checkpoints(tmp_path, name):
    samples.copy_of("v1", tmp_path).rename(tmp_path / name)
    assert tv.CheckpointDirectory(tmp_path).save({"v": 1}).endswith("ckpt-8")


@pytest.mark.parametrize("name", ["m", "m.npz", "m.safetensors"])
def test_without_atomic_writes_nothing_is_replaced(memory_root, name):
    inner, path = tv.resolve(memory_root)
    plain = FilesystemWrapper(inner.inner)
    plain.guarantees = replace(
        inner.guarantees, atomic_rename=False, atomic_put=False, conditional_writes=False
    )
    with registered("plain", lambda options: plain):
        target = f"plain://{path}/{name}"
        tools.convert(FIXTURES / "v2", target, include="grid")
        with pytest.raises(errors.UnimplementedError, match="safely"):
            tools.convert(target, target, dtype="float16", overwrite=True)
        assert tools.diff(FIXTURES / "v2", target, include="grid").ok


def test_a_shard_that_could_not_read_its_source_cannot_be_closed(tmp_path):
    source = samples.copy_of("v2", tmp_path / "source")
    crafting.flip(f"{source}.data-00000-of-00001", 0)
    coordinator = tv.CheckpointCoordinator(tmp_path / "model", 1)
    (writer,) = coordinator.shard_writers
    with pytest.raises(errors.DataLossError):
        writer.add("bias", tv.load_checkpoint(source)["bias"])
    with pytest.raises(errors.FailedPreconditionError, match="aborted"):
        writer.close()
    coordinator.abort()


@posix_only
def test_gc_spares_the_shards_of_an_index_that_is_a_broken_link(tmp_path):
    tv.save_checkpoint(tmp_path / "model", TENSORS)
    (tmp_path / "model.index").unlink()
    (tmp_path / "model.index").symlink_to("unmounted/index")
    assert tools.collect_garbage(tmp_path, older_than=NOW) == []
    assert sorted(os.listdir(tmp_path)) == files_of(1)


@posix_only
def test_a_background_failure_is_told_at_exit_and_a_forked_child_does_not_wait(tmp_path):
    program = """if True:
        import os, signal, sys, threading, tensorvfs as tv
        folder, release = tv.CheckpointDirectory(sys.argv[1]), threading.Event()
        def fail(*arguments):
            release.wait()
            raise tv.errors.ResourceExhaustedError("disk full")
        folder._rotation.__class__.admit = fail
        folder.save({"v": 1}, background=True)
        if not os.fork():
            signal.alarm(20)
            folder.wait()
            os._exit(0)
        print(os.wait()[1])
        release.set()
    """
    ran = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert ran.stdout == "0\n" and ran.stderr.count("ckpt-1 failed: disk full") == 1
    assert ran.returncode != 0


def test_a_background_failure_that_was_raised_does_not_fail_the_program(tmp_path):
    source = samples.copy_of("v2", tmp_path / "source")
    crafting.flip(f"{source}.data-00000-of-00001", 0)
    program = """if True:
        import contextlib, sys, tensorvfs as tv
        with contextlib.suppress(tv.errors.DataLossError), tv.CheckpointDirectory("run") as folder:
            folder.save(tv.load_checkpoint(sys.argv[1]), background=True)
    """
    ran = subprocess.run([sys.executable, "-c", program, source], capture_output=True, cwd=tmp_path)
    assert (ran.returncode, ran.stderr) == (0, b"")
    assert not list(tmp_path.glob("run/*.index"))


def test_counts_may_be_written_as_floats_and_must_be_whole(tmp_path):
    folder = tv.CheckpointDirectory(tmp_path, 1.0, max_shard_size=2e1)
    folder.save(TENSORS)
    assert folder.save(TENSORS, 1e3).endswith("ckpt-1000") and len(folder.checkpoints) == 1
    assert_holds(tv.load_checkpoint(tmp_path), TENSORS)
    for wrong in (1.5, -1, "last", float("nan"), float("inf")):
        with pytest.raises(errors.InvalidArgumentError, match="whole number"):
            folder.save(TENSORS, wrong)
        with pytest.raises(errors.InvalidArgumentError, match="whole number"):
            tv.CheckpointDirectory(tmp_path, wrong)


@pytest.mark.parametrize("field", [("qint32", "i1"), ("float32", "i4"), ("string", "f4")])
def test_a_record_that_only_looks_like_a_quantized_type_is_refused(memory_root, field):
    with pytest.raises(errors.InvalidArgumentError, match="no type for"):
        tv.save_checkpoint(f"{memory_root}/model", {"v": np.zeros(2, [field])})


@pytest.mark.parametrize("name", ["m.index", "m.data-00000-of-00001", "m.meta", "m.H5", "m.pb"])
@pytest.mark.parametrize("tool", [tools.copy_checkpoint, tools.convert])
def test_a_misleading_prefix_is_refused(tmp_path, tool, name):
    with pytest.raises(errors.InvalidArgumentError, match="should not end in"):
        tool(FIXTURES / "v2", tmp_path / name)
    assert os.listdir(tmp_path) == []


def test_an_output_never_hides_a_folder(root):
    tv.CheckpointDirectory(f"{root}/run").save(TENSORS)
    with pytest.raises(errors.InvalidArgumentError, match=r"is a folder.*run/model"):
        tools.edit(f"{root}/run", f"{root}/run", drop="grid", overwrite=True)
    assert_holds(tv.load_checkpoint(f"{root}/run"), TENSORS)


def test_an_edit_that_leaves_nothing_is_refused(tmp_path):
    prefix = samples.copy_of("object", tmp_path)
    with pytest.raises(errors.InvalidArgumentError, match="every tensor would be left out"):
        tools.edit(prefix, prefix, drop="*/*", overwrite=True)
    assert tools.diff(prefix, FIXTURES / "object").ok
