"""What gc, saves and training folders delete, and what they must leave."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from datetime import timedelta
from functools import partial

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tasks, tools
from tensorvfs.filesystem_api import FilesystemWrapper
from tensorvfs.plugins.memory import MemoryFilesystem
from tensorvfs.testing import Crash, FaultyFilesystem
from tests.checkpoint import samples
from tests.checkpoint.interleaving import SAVES, tensors, value_at
from tests.checkpoint.test_faults import Unprefixed
from tests.checkpoint.test_writer import files_of, names_in
from tests.support.minimal_plugins import registered
from tests.support.stores import read, write

NOW = timedelta(0)
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs links")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    """A wrapper of the local disk, and the URI of ``tmp_path`` through it."""
    monkeypatch.setattr(tasks, "THREADS", 1)
    wrapper = FaultyFilesystem(tv.resolve(tmp_path)[0].inner)
    with registered("faulty", lambda options: Unprefixed(wrapper)):
        yield wrapper, f"faulty://{tmp_path}"


def killed(wrapper, number, work):
    wrapper.recover()
    wrapper.crash(number)
    with suppress(Crash):
        work()
    wrapper.recover()


def operations_of(wrapper, work):
    wrapper.recover()
    work()
    return list(wrapper.operations)


@pytest.mark.parametrize("new_name", ["model (1).index", "model.index.bak", "elsewhere/best.index"])
def test_gc_lists_and_keeps_the_shards_of_a_renamed_index(root, new_name):
    tv.save_checkpoint(f"{root}/model", tensors(1), max_shard_size=32)
    write(f"{root}/{new_name}", read(f"{root}/model.index"))
    tv.gfile.remove(f"{root}/model.index")
    garbage = tools.collect_garbage(root, older_than=NOW)
    shards = [f"{root}/{name}" for name in files_of(2)[:2]]
    assert garbage == [] and [each.uri for each in garbage.kept] == shards
    assert [e.uri for e in tools.collect_garbage(root, older_than=NOW, unindexed=True)] == shards
    assert names_in(root) == [new_name.split("/")[0]]


@pytest.mark.parametrize("new_name", ["model (1).index", "model.index.bak"])
def test_nor_do_later_saves_at_its_prefix_cost_them(tmp_path, new_name):
    tv.save_checkpoint(tmp_path / "model", tensors(1))
    (tmp_path / "model.index").rename(tmp_path / new_name)
    for value in (2, 3, 4):
        tv.save_checkpoint(tmp_path / "model", tensors(value))
    assert len(tools.collect_garbage(tmp_path, older_than=NOW).kept) == 1
    (tmp_path / new_name).rename(tmp_path / "model.index")
    assert value_at(tmp_path / "model") == 1


@pytest.mark.parametrize("is_fresh", [True, False])
def test_gc_spares_a_copy_in_progress_that_keeps_old_times(tmp_path, is_fresh):
    tv.save_checkpoint(tmp_path / "source/model", tensors(1), max_shard_size=32)
    (tmp_path / "target").mkdir()
    if not is_fresh:
        tv.save_checkpoint(tmp_path / "target/model", tensors(0))
    for file in sorted((tmp_path / "source").iterdir()):
        os.utime(file, (0, 0))
        shutil.copy2(file, tmp_path / "target")
        assert tools.collect_garbage(tmp_path / "target") == []
    assert value_at(tmp_path / "target/model") == 1


def test_a_commit_takes_only_the_very_shards_that_were_written(root):
    coordinator = tv.CheckpointCoordinator(f"{root}/model", 1)
    coordinator.shard_writers[0].add("v", np.int64(1))
    record = coordinator.shard_writers[0].close()
    write(record.uri, bytes(8))
    with pytest.raises(errors.AbortedError, match="changed"):
        coordinator.commit([record])


def test_a_save_that_gc_overtook_leaves_its_successor_alone(root):
    def written(value):
        coordinator = tv.CheckpointCoordinator(f"{root}/model", 2)
        for writer, item in zip(coordinator.shard_writers, tensors(value).items(), strict=True):
            writer.add(*item)
        return partial(coordinator.commit, [each.close() for each in coordinator.shard_writers])

    tv.save_checkpoint(f"{root}/model", tensors(0))
    slow = written(1)
    tools.collect_garbage(root, older_than=NOW)
    successor = written(2)
    with pytest.raises(errors.AbortedError):
        slow()
    assert value_at(successor()) == 2


def test_gc_of_other_leftovers_harms_no_running_save(root):
    tv.save_checkpoint(f"{root}/model", tensors(1))
    write(f"{root}/model.data-00000-of-00005", b"left")
    writer = tv.CheckpointWriter(f"{root}/model")
    assert len(tools.collect_garbage(root, older_than=NOW)) == 1
    for item in tensors(2).items():
        writer.add(*item)
    assert value_at(writer.commit()) == 2


def test_tensorflow_reads_an_index_with_a_nonce_and_a_fence_and_turns_leave_no_pile(tf, tmp_path):
    prefix, variable = f"{tmp_path}/model", tf.Variable([1.0])
    for turn in range(5):
        tf.train.Checkpoint(v=variable).write(prefix)
        tv.save_checkpoint(prefix, tv.load_checkpoint(prefix))
        count = tv.load_checkpoint(prefix).num_shards
        assert count <= 3 and names_in(str(tmp_path)) == files_of(count)
        write(f"{prefix}.data-00000-of-00009", b"left")
        assert tools.collect_garbage(tmp_path, older_than=NOW)
        variable.assign([-1.0])
        tf.train.Checkpoint(v=variable).read(prefix).assert_consumed()
        assert variable.assign_add([1.0]).numpy() == [turn + 2]


def test_a_manager_of_tensorflow_takes_over_a_folder_that_was_pruned(tf, tmp_path):
    for value in range(3):
        tv.CheckpointDirectory(tmp_path, max_to_keep=2).save(tensors(value))
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(), str(tmp_path), max_to_keep=2)
    assert manager.checkpoints == [f"{tmp_path}/ckpt-2", f"{tmp_path}/ckpt-3"]


@pytest.mark.parametrize("style", range(len(SAVES)))
@pytest.mark.sweep(2)
def test_kills_pile_up_neither_files_nor_shard_counts(faulty, tmp_path, style):
    wrapper, through = faulty

    def save():
        SAVES[style](f"{through}/model", 1)

    save()
    # Later saves have more to step around, so they are struck at ever later operations.
    for number in range(2 * len(operations_of(wrapper, save))):
        killed(wrapper, number // 2 + 5, save)
        assert max(int(n[-5:]) for n in os.listdir(tmp_path) if ".data-" in n) <= 6
    save()
    assert sorted(os.listdir(tmp_path)) == files_of(tv.load_checkpoint(tmp_path).num_shards)


@pytest.mark.parametrize("earlier_saves", [0, 2])
@pytest.mark.sweep(1)
def test_a_folder_in_time_prunes_whatever_a_kill_left(faulty, tmp_path, earlier_saves):
    wrapper, through = faulty

    def save(name, times=1):
        for _ in range(times):
            tv.CheckpointDirectory(f"{through}/{name}", max_to_keep=1).save(tensors(1))

    save("trial", earlier_saves)
    for number in range(len(operations_of(wrapper, lambda: save("trial")))):
        save(number, earlier_saves)
        killed(wrapper, number, lambda number=number: save(number))
        save(number, 2)
        latest = os.path.basename(tv.latest_checkpoint(tmp_path / str(number)))
        assert sorted(os.listdir(tmp_path / str(number))) == ["checkpoint", *files_of(1, latest)]


@pytest.mark.parametrize("first", [0, 100])
@pytest.mark.sweep(1)
def test_a_killed_first_save_of_any_number_is_pruned_in_time(faulty, tmp_path, first):
    wrapper, through = faulty

    def save(name):
        folder = tv.CheckpointDirectory(f"{through}/{name}", max_to_keep=1)
        step = folder.load_state()
        step = first if step is None else step + 100
        return os.path.basename(folder.save_state(step, step))

    for number in range(len(operations_of(wrapper, partial(save, "trial")))):
        killed(wrapper, number, partial(save, number))
        save(number)
        latest = save(number)
        assert sorted(os.listdir(tmp_path / str(number))) == ["checkpoint", *files_of(1, latest)]


def test_a_first_save_leaves_a_lone_checkpoint_that_was_put_there(root):
    tv.save_checkpoint(f"{root}/ckpt-100", tensors(1))
    tv.CheckpointDirectory(root, max_to_keep=1).save(tensors(2), 200)
    expected = ["checkpoint", *files_of(1, "ckpt-100"), *files_of(1, "ckpt-200")]
    assert tv.gfile.listdir(root) == expected


def test_a_folder_leaves_what_was_kept_or_put_back_on_purpose(tmp_path):
    folder = tv.CheckpointDirectory(tmp_path, max_to_keep=1)
    for number in (10, 20):
        folder.save(tensors(number), number)
    for number in (5, 10):
        tv.save_checkpoint(tmp_path / f"ckpt-{number}", tensors(-number))
    folder.save(tensors(21))
    assert {file.stem for file in tmp_path.glob("*.index")} == {"ckpt-5", "ckpt-10", "ckpt-21"}

    (tmp_path / "checkpoint").unlink()
    folder.save(tensors(22))
    assert len(list(tmp_path.glob("*.index"))) == 4


def test_two_names_share_a_folder(root):
    best = tv.CheckpointDirectory(root, max_to_keep=2, checkpoint_name="ckpt-best")
    last = tv.CheckpointDirectory(root, max_to_keep=1)
    for value in range(3):
        best.save(tensors(value))
        last.save(tensors(value))
    assert best.checkpoints == [f"{root}/ckpt-best-2", f"{root}/ckpt-best-3"]
    assert best.latest_checkpoint == f"{root}/ckpt-best-3"
    assert last.checkpoints == [last.latest_checkpoint] == [tv.latest_checkpoint(root)]
    assert len(names_in(root)) == 1 + 2 * 3


LINKED_WRITES = {
    **{f"save {n}": lambda to, save=save: save(to / "model", 8) for n, save in enumerate(SAVES)},
    "folder": lambda to: tv.CheckpointDirectory(to, 1).save(tensors(8), 1),
    "prune": lambda to: tv.CheckpointDirectory(to, 1).save(tensors(8)),
    "copy": lambda to: tools.copy_checkpoint(to.parent / "new/model", to / "model"),
    "copy V1": lambda to: tools.copy_checkpoint(samples.FIXTURES / "v1/model", to / "old"),
    **{
        name: lambda to, name=name: tools.convert(
            to.parent / "new/model", to / name, overwrite=True
        )
        for name in ("model", "model.npz", "model.safetensors")
    },
}


@posix_only
@pytest.mark.parametrize("how", LINKED_WRITES)
def test_writing_over_links_leaves_what_they_lead_to(tmp_path, how):
    real, links = tmp_path / "real", tmp_path / "links"
    for folder, value in ((real, 7), (tmp_path / "new", 8)):
        tv.save_checkpoint(folder / "model", tensors(value))
        (folder / "model.meta").write_text(str(value))
    tv.CheckpointDirectory(real).save(tensors(7))
    for name in ("model.npz", "model.safetensors", "old"):
        (real / name).write_bytes((samples.FIXTURES / "v1/model").read_bytes())
    links.mkdir()
    for file in real.iterdir():
        (links / file.name).symlink_to(file)
    before, versions = contents(real), [file.stat().st_ino for file in real.iterdir()]
    written = LINKED_WRITES[how](links)
    assert contents(real) == before and versions == [file.stat().st_ino for file in real.iterdir()]
    if how != "copy V1":
        assert value_at(getattr(written, "uri", written) or links / "model") == 8
    assert sum(file.is_symlink() for file in links.iterdir()) < len(before)


class Policy(FilesystemWrapper):
    """A bucket that denies some operations, and without listing denies each name that it lacks."""

    def __init__(self, *denied):
        super().__init__(MemoryFilesystem())
        self.guarantees = tv.filesystem_api.Guarantees(atomic_put=True, conditional_writes=True)
        self.inner.create_dir("team")
        self.denied, self.asked = denied, []

    def around(self, operation, *paths):
        self.asked.append((operation, *paths))
        is_missing = not self.inner.path_exists(paths[0]) and operation != "new_atomic_file"
        is_overwrite = operation == "new_atomic_file" and self.inner.path_exists(paths[0])
        if (
            operation in self.denied
            or not all(f"{path}/".startswith("team/") for path in paths)
            or (is_missing and "scan" in self.denied)
            or (is_overwrite and "delete_files" in self.denied)
        ):
            raise errors.PermissionDeniedError(f"{operation} is denied")
        return super().around(operation, *paths)


@pytest.mark.parametrize("denied", [["scan"], ["delete_files", "delete_file"]], ids=str)
@pytest.mark.parametrize("style", ["whole", "sharded", "streamed", "copied"])
def test_a_first_save_neither_overwrites_nor_deletes_nor_needs_to_list(denied, style, tmp_path):
    with registered("bucket", lambda options: Policy(*denied)):
        if style == "copied":
            SAVES[1](tmp_path / "model", 1)
            tools.copy_checkpoint(tmp_path / "model", "bucket://team/")
        else:
            SAVES[["whole", "sharded", "streamed"].index(style)]("bucket://team/model", 1)
        assert value_at("bucket://team/model") == 1


def test_a_training_folder_names_the_permission_that_it_lacks():
    with (
        registered("bucket", lambda options: Policy("scan")),
        pytest.raises(errors.PermissionDeniedError, match="s3:ListBucket"),
    ):
        tv.CheckpointDirectory("bucket://team").save(tensors(1))


def test_a_first_save_takes_five_steps():
    bucket = Policy()
    with registered("bucket", lambda options: bucket):
        tv.save_checkpoint("bucket://team/model", tensors(1))
    assert [each[0] for each in bucket.asked] == [*["scan", "new_atomic_file"] * 2, "scan"]


def test_gc_that_may_not_list_uploads_does_the_rest_and_says_so():
    with registered("bucket", lambda options: Policy("list_unfinished_writes")):
        tv.save_checkpoint("bucket://team/model", tensors(1))
        for name in ("model.data-00000-of-00003", ".tvfs-0123456789abcdef.tmp"):
            write(f"bucket://team/{name}", b"left")
        garbage = tools.collect_garbage("bucket://team", older_than=NOW)
    assert [each.kind for each in garbage] == ["shard", "staging file"]
    assert "ListBucketMultipartUploads" in garbage.skipped[0]


def test_a_background_save_works_in_a_thread_that_outlives_the_main_one(tmp_path):
    program = """if True:
        import sys, threading, numpy, tensorvfs as tv
        def train():
            threading.main_thread().join()
            folder = tv.CheckpointDirectory(sys.argv[1], max_to_keep=1, max_shard_size=32)
            for value in (1, 2):
                folder.save({name: numpy.full(4, value) for name in "ab"}, background=True)
        threading.Thread(target=train).start()
    """
    ran = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert (ran.stderr, value_at(tmp_path)) == ("", 2)


def test_a_training_folder_leaves_the_shards_of_a_renamed_index(tmp_path):
    folder = tv.CheckpointDirectory(tmp_path, max_to_keep=1)
    folder.save(tensors(1))
    (tmp_path / "ckpt-1.index").rename(tmp_path / "keep.index")
    for value in (2, 3, 4):
        folder.save(tensors(value))
    (tmp_path / "keep.index").rename(tmp_path / "ckpt-1.index")
    assert value_at(tmp_path / "ckpt-1") == 1
