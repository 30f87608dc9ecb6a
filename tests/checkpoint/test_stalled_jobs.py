"""One job stalls while another works on. Most of a model may be frozen, so shards repeat."""

import itertools
import os
import random
import shutil
import time
import uuid
from datetime import timedelta
from functools import partial

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.base.threads import Job
from tensorvfs.checkpoint import tools
from tensorvfs.plugins.local import system
from tensorvfs.plugins.memory import MemoryFilesystem
from tests.checkpoint.interleaving import CHANGES, Actor, schedule, stepped
from tests.checkpoint.test_run_faults import assert_no_litter
from tests.ranks.test_incremental import CHANGED_BYTES, FROZEN, sent, tree_of
from tests.stored.write_state_v1 import assert_same_tree

pytestmark = pytest.mark.filterwarnings("ignore:ckpt-.* is saved after")


def model(value):
    return {"frozen": np.arange(4), "tuned": np.full(4, value)}


def value_of(prefix):
    with tv.load_checkpoint(prefix) as checkpoint:
        values = checkpoint.read()
    assert values["frozen"].tolist() == [0, 1, 2, 3]
    return values["tuned"][0]


def stalled_jobs(root, prepare, operations):
    """Yield a fresh folder and its job, stopped before each of these operations in turn."""
    for place in itertools.count():
        folder = f"{root}/{uuid.uuid4().hex}"
        job, passed = Actor("stalled", prepare(folder)), 0
        while job.next and (passed := passed + (job.next[0] in operations)) <= place:
            job.step()
        if not job.next:
            assert place, "it never got there"
            return
        yield folder, job


def finish(job):
    while job.next:
        job.step()
    assert isinstance(job.failure, errors.AbortedError | None), job.failure


DELETES = {each for each in CHANGES if each.startswith("delete")}


def save(target, value):
    tv.save_checkpoint(target, model(value), max_shard_size=32)


def stream(target, value, **layout):
    with tv.CheckpointWriter(target, **layout) as writer:
        for item in model(value).items():
            writer.add(*item)


def copy(how, target, value):
    folder, _, name = target.rpartition("/")
    save(source := f"{folder}-{value}/{name}", value)
    if how == "convert":
        tools.convert(source, target, max_shard_size=32, overwrite=True)
    elif how == "ckpt cp":
        tools.copy_checkpoint(source, target)
    else:
        tv.transfer.sync(f"{folder}-{value}", folder, jobs=1, delete=how == "sync --delete")


SAVES = {
    "save": save,
    "fixed shards": partial(stream, num_shards=2),
    "growing shards": partial(stream, max_shard_size=32),
    "convert": partial(copy, "convert"),
}
COPIES = {how: partial(copy, how) for how in ("ckpt cp", "sync", "sync --delete")}


@pytest.mark.parametrize("name", ["model", "model.safetensors"])
@pytest.mark.parametrize(
    ("has_etags", "second"),
    # A copy has to keep the bytes, and so the ETag.
    [*((True, each) for each in SAVES), *((False, each) for each in SAVES | COPIES)],
)
def test_a_late_delete_takes_nothing_from_a_later_checkpoint(memory_root, name, has_etags, second):
    def prepare(first, folder):
        save(f"{folder}/{name}", 0)
        return partial(first, f"{folder}/{name}", 1)

    with stepped(memory_root, has_etags=has_etags) as root:
        for first, count in itertools.product((save, COPIES["sync --delete"]), (1, 2, 3)):
            for folder, job in stalled_jobs(root, partial(prepare, first), DELETES):
                for value in range(11, 11 + count):
                    (SAVES | COPIES)[second](f"{folder}/{name}", value)
                finish(job)
                assert value_of(f"{folder}/{name}") == value


def train(folder, *steps, incremental=False):
    """A step that is run again gives the very same tensors. A negative one is rolled back to."""
    for step in steps:
        run = tv.CheckpointDirectory(folder, 2, keep_every=2000, incremental=incremental)
        run.roll_back(-step) if step < 0 else run.save(model(step), step)


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize(
    "later",
    [(2005, -2000, 2001, 2002), (2005, 2001, 2002), (2005, 2002), (2005, -2000, 2002, 2002, 2002)],
    ids=["after a rollback", "afresh", "out of turn", "repeated"],
)
def test_late_pruning_takes_nothing_from_a_step_that_is_run_again(memory_root, incremental, later):
    def prepare(folder):
        train(folder, *range(1998, 2004), incremental=incremental)
        return partial(train, folder, 2004, incremental=incremental)

    with stepped(memory_root, has_etags=True) as root:
        for folder, job in stalled_jobs(root, prepare, DELETES):
            train(folder, *later, incremental=incremental)
            finish(job)
            assert value_of(folder) == value_of(f"{folder}/ckpt-2002") == 2002


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_late_delete_takes_nothing_from_a_step_that_is_repeated(memory_root, count):
    def repeat(folder, value):
        tv.CheckpointDirectory(folder, incremental=True).save(model(value), 3)

    def prepare(folder):
        train(folder, 1, 2, 3, incremental=True)
        return partial(repeat, folder, 4)

    with stepped(memory_root, has_etags=True) as root:
        for folder, job in stalled_jobs(root, prepare, DELETES):
            for value in range(11, 11 + count):
                repeat(folder, value)
            finish(job)
            assert value_of(folder) == value


def test_a_step_that_is_overtaken_and_then_killed_is_pruned_like_any_other(memory_root):
    def prepare(folder):
        train(folder, 1, 2)
        return partial(train, folder, 3)

    with stepped(memory_root) as root:
        for folder, job in stalled_jobs(root, prepare, CHANGES):
            train(folder, 4, 5)
            while job.next:
                job.is_killed = tv.gfile.exists(f"{folder}/ckpt-3.index")
                job.step()
            train(folder, 6, 7, 8)
            assert_no_litter(folder)


def test_on_s3_only_the_first_save_after_a_rollback_is_sent_in_full(s3_root):
    run = tv.CheckpointDirectory(s3_root, incremental=True)
    for step in range(1, 6):
        run.save_state(tree_of(step), step)
    assert sent(run.save_state, tree_of(5), 5) < 1.02 * CHANGED_BYTES
    run.roll_back(2)
    first, *others = (sent(run.save_state, tree_of(step), step) for step in (3, 4, 5, 6))
    assert first > FROZEN.nbytes and max(others) < 1.02 * CHANGED_BYTES
    for step in range(1, 7):
        assert_same_tree(run.load_state(number=step), tree_of(step))


def test_a_sync_says_that_the_source_is_saving_a_step_again(tmp_path):
    run, backup = tmp_path / "run", tmp_path / "backup"
    for folder, value in ((backup, 1), (run, 2)):
        directory = tv.CheckpointDirectory(folder, max_shard_size=32)
        directory.save(model(value), 2)
        directory.save(model(0), 3)
    (run / "ckpt-2.index").unlink()
    with pytest.raises(errors.AbortedError, match="has not finished saving ckpt-2"):
        tv.transfer.sync(run, backup, delete=True)
    assert value_of(backup / "ckpt-2") == 1


def prune(folder, source):
    tv.CheckpointDirectory(folder, 1).save(model(2), 2)


def collect(folder, source):
    tools.collect_garbage(folder, older_than=timedelta(0), unindexed=True)


def lose_the_index(folder, source):
    tv.gfile.remove(f"{folder}/ckpt-1.index")
    tv.gfile.remove(f"{folder}/checkpoint")


def interrupt_a_copy(folder, source):
    """It leaves its shards under fresh names, beside another checkpoint under the usual ones."""
    tv.transfer.remove(folder, recursive=True)
    save(f"{folder}/ckpt-1", 7)
    job = Actor("interrupted", partial(bring_back, folder, source))
    while job.next != ("close", "ckpt-1.index"):
        job.step()
    job.is_killed = True
    job.step()


def links_from_fresh_names(operation, source="", *others):
    return operation == "copy_file" and source.endswith("-of-00003")


def bring_back(folder, source):
    tv.transfer.sync(source, folder, exclude=["checkpoint"], jobs=1)


@pytest.mark.parametrize(
    ("before", "deleter"), [(None, prune), (lose_the_index, collect), (interrupt_a_copy, collect)]
)
@pytest.mark.parametrize("kind", ["memory", "local", "gcs", "azure"])
def test_a_late_delete_takes_nothing_from_a_copy_that_resumes(request, kind, before, deleter):
    def prepare(folder):
        tv.CheckpointDirectory(f"{folder}-backup", max_shard_size=32).save(model(1), 1)
        tv.transfer.sync(f"{folder}-backup", folder)
        if before:
            before(folder, f"{folder}-backup")
        return partial(deleter, folder, f"{folder}-backup")

    with stepped(request.getfixturevalue(f"{kind}_root")) as root:
        resumed = 0
        for folder, job in stalled_jobs(root, prepare, DELETES):
            if ".data-" not in job.next[-1]:  # Until then, pruning may take the whole checkpoint.
                finish(job)
                continue
            copying = Actor("copying", partial(bring_back, folder, f"{folder}-backup"))
            while copying.next and not links_from_fresh_names(*copying.next):
                copying.step()
            for each in (job, copying):
                finish(each)
                assert value_of(f"{folder}/ckpt-1") == 1
            resumed += 1
        assert resumed


@pytest.mark.slow
@pytest.mark.parametrize("has_old", [False, True])
def test_of_two_copies_that_take_over_each_others_shards_one_gets_through(memory_root, has_old):
    with stepped(memory_root) as root:
        tv.save_checkpoint(f"{root}/source/m", model(1) | {"more": np.ones(4)}, max_shard_size=32)
        for seed in range(150):
            if has_old:
                save(f"{root}/{seed}/m", 0)
            work = partial(tv.transfer.sync, f"{root}/source", f"{root}/{seed}", jobs=1)
            copies = [Actor(name, work) for name in "ab"]
            for actor in schedule(copies, random.Random(seed)):
                actor.is_killed = False
                actor.step()
            assert not all(each.failure for each in copies), (seed, copies[0].failure)
            assert value_of(f"{root}/{seed}/m") == 1


def test_a_copy_resumes_where_it_may_not_renew_a_file(memory_root, monkeypatch):
    def refuse(*given):
        raise errors.PermissionDeniedError("the bucket retains its objects")

    for folder in ("source", "target"):
        save(f"{memory_root}/{folder}/m", 1)
    tv.gfile.remove(f"{memory_root}/target/m.index")
    monkeypatch.setattr(MemoryFilesystem, "renew_version", refuse)
    tv.transfer.sync(f"{memory_root}/source", f"{memory_root}/target")
    assert value_of(f"{memory_root}/target/m") == 1


def test_a_copy_resumes_from_hard_links_to_its_source(tmp_path):
    save(tmp_path / "source" / "m", 1)
    shutil.copytree(tmp_path / "source", tmp_path / "target", copy_function=os.link)
    (tmp_path / "target" / "m.index").unlink()
    tv.transfer.sync(tmp_path / "source", tmp_path / "target")
    assert value_of(tmp_path / "target" / "m") == 1


@pytest.mark.skipif(os.name == "nt", reason="There a writer gives up after a minute.")
def test_a_save_says_that_it_waits_for_a_paused_writer(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "_SILENT_WAIT_SECONDS", 0.05)
    save(tmp_path / "m", 1)
    with pytest.warns(UserWarning, match="may be paused") as said:
        with system.directory_lock(str(tmp_path)):
            job, deadline = Job(partial(save, tmp_path / "m", 2)), time.monotonic() + 5
            while not said and time.monotonic() < deadline:
                time.sleep(0.01)
        job.result()
    assert value_of(tmp_path / "m") == 2
