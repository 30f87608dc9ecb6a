"""Incremental saves send only what has changed, and each checkpoint stays whole."""

import random
from datetime import timedelta

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs.checkpoint import tools
from tensorvfs.checkpoint.commit.slots import Slot
from tensorvfs.checkpoint.training.gc import collect_garbage
from tests.ranks.simulated import Job
from tests.stored.write_state_v1 import assert_same_tree
from tests.support.command import tvfs
from tests.support.stores import read, write

FROZEN = np.random.default_rng(0).random((900, 1000), np.float32)
CHANGED_BYTES = 400_000


def tree_of(step):
    tuned = np.full(CHANGED_BYTES // 4, step, np.float32)
    return {"frozen": FROZEN, "bias": FROZEN[0].copy(), "tuned": tuned, "step": step}


def sent(save, *arguments):
    tv.metrics.reset()
    save(*arguments)
    return tv.metrics.get("bytes_written")


def files_of(prefix):
    with tv.load_checkpoint(prefix) as checkpoint:
        return list(checkpoint._handle.source.index.files)


def largest_shard(root, number):
    uris = [f"{root}/{name}" for name in files_of(f"{root}/ckpt-{number}")]
    return max(uris, key=lambda uri: tv.gfile.stat(uri).length)


def assert_tidy(root):
    used = [name for each in tv.CheckpointDirectory(root).checkpoints for name in files_of(each)]
    assert sorted(tv.gfile.listdir(str(root))) == sorted(["checkpoint", *used])


@pytest.mark.parametrize("max_shard_size", [None, "1MB"])
@pytest.mark.sweep(2)
def test_from_the_third_save_on_only_the_changes_are_sent(root, max_shard_size):
    def save(step):  # Each is a job that has just started.
        folder = tv.CheckpointDirectory(root, 2, incremental=True, max_shard_size=max_shard_size)
        folder.save_state(tree_of(step), step)

    sizes = [sent(save, step) for step in range(1, 6)]
    assert sizes[0] > FROZEN.nbytes and max(sizes[2:]) < 1.02 * CHANGED_BYTES
    assert_tidy(root)
    for name in files_of(f"{root}/ckpt-4"):
        tv.gfile.remove(f"{root}/{name}")
    assert_same_tree(tv.load_state(root), tree_of(5))
    assert tools.verify(root).ok


def test_a_disk_holds_the_unchanged_values_once(tmp_path):
    folder = tv.CheckpointDirectory(tmp_path, incremental=True)
    for step in range(1, 5):
        folder.save_state(tree_of(step), background=True)
    folder.wait()
    sizes = {file.stat().st_ino: file.stat().st_size for file in tmp_path.iterdir()}
    assert sum(sizes.values()) == pytest.approx(2 * FROZEN.nbytes + 4 * CHANGED_BYTES, rel=0.01)


def test_a_change_that_keeps_the_crc_is_seen(tmp_path):
    changed = FROZEN.copy()
    changed.reshape(-1).view(np.uint8)[:5] ^= np.frombuffer(bytes.fromhex("f176ec0501"), np.uint8)
    folder = tv.CheckpointDirectory(tmp_path, incremental=True)
    for values in (FROZEN, FROZEN, changed):
        prefix = folder.save({"w": values})
    crcs = {tv.load_checkpoint(p)._handle.source.chunks("w")[0].crc for p in folder.checkpoints}
    assert len(crcs) == 1 and tv.load_variable(prefix, "w").tobytes() == changed.tobytes()


@pytest.mark.parametrize("when", ["before", "meanwhile"])
@pytest.mark.parametrize("harm", ["gone", "changed"])
def test_an_earlier_shard_that_is_not_as_written_is_not_used(root, monkeypatch, harm, when):
    folder, link = tv.CheckpointDirectory(root, incremental=True), Slot.link
    for step in (1, 2):
        folder.save_state(tree_of(step))
    shard = largest_shard(root, 2)

    def do_harm():
        tv.gfile.remove(shard) if harm == "gone" else write(shard, read(shard)[::-1])

    def harm_and_link(slot, source):
        if source.uri == shard:
            do_harm()
        link(slot, source)

    do_harm() if when == "before" else monkeypatch.setattr(Slot, "link", harm_and_link)
    assert_same_tree(tv.load_state(folder.save_state(tree_of(3))), tree_of(3))
    assert sent(folder.save_state, tree_of(4)) < 1.02 * CHANGED_BYTES


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.sweep(1)
def test_any_sequence_of_changes_restarts_and_rollbacks(tmp_path, seed):
    chance, values, saved = random.Random(seed), {}, {}
    limit, size = chance.choice([None, 300_000]), 1 + seed % 3
    for number in range(1, 13):
        for name in chance.sample("abcdefg", chance.choice([0, 1, 1, 7])):
            shape = (10, 20_000 if name < "e" else 3)
            values[name] = np.cumsum(np.full(shape, chance.randrange(2), np.float32), axis=0)
        if "a" in values and chance.random() < 0.3:
            values["a"] = values["a"].copy()
            values["a"][chance.randrange(10)] += 1
        number = chance.choice([number, number, number, *list(saved)[-1:]])
        saved[number], keep = dict(sorted(values.items())), chance.randint(1, 4)

        def save(_, number=number, keep=keep):
            folder = tv.CheckpointDirectory(tmp_path, keep, incremental=True, max_shard_size=limit)
            folder.save_state(saved[number], number, collective=True)

        Job(size).run(save)
        history = tv.CheckpointDirectory(tmp_path).history()
        for each in history:
            assert_same_tree(tv.load_state(each.prefix), saved[each.number])
        if chance.random() < 0.2:
            tv.CheckpointDirectory(tmp_path).roll_back(history[0].number)
    assert not collect_garbage(tmp_path, older_than=timedelta(0)).kept


@pytest.mark.sweep(2)
def test_many_ranks(root):
    job = Job(3)

    def save(step):
        def work(rank):
            own = tv.PerRank(FROZEN[rank * 100 :][:100] + 1)
            tv.CheckpointDirectory(root, 1, incremental=True).save_state([tree_of(step), own])

        job.run(work)

    assert max([sent(save, step) for step in range(4)][2:]) < 1.03 * CHANGED_BYTES
    tree, own = tv.load_state(root, [None, tv.PerRank.ALL])
    assert_same_tree([tree, np.concatenate(own)], [tree_of(3), FROZEN[:300] + 1])
    assert_tidy(root)


def test_nan_in_a_shard_that_is_taken_over_is_still_known(tmp_path):
    folder = tv.CheckpointDirectory(tmp_path, incremental=True)
    for step in range(4):
        folder.save_state(tree_of(step) | {"frozen": FROZEN * np.nan})
    assert [each.is_finite for each in folder.history()] == [False] * 4


@pytest.mark.slow
def test_links_on_a_disk_disturb_no_reader_and_no_command(tmp_path, s3_root):
    run = tmp_path / "run"
    folder = tv.CheckpointDirectory(run, incremental=True)
    for step in range(1, 4):
        folder.save_state(tree_of(step))
    with tv.load_checkpoint(run) as reader:
        reader.read()
    for step in range(4, 7):
        folder.save_state(tree_of(step))
    assert np.array_equal(reader["frozen"].numpy(), FROZEN)  # It opens its shard again.
    tv.CheckpointDirectory(run, 3, incremental=True).save_state(tree_of(7))
    assert_tidy(run)
    for command, target in (("sync", "mirror"), ("mv", "moved")):
        tvfs(command, *["-r"] * (command == "mv"), run, f"{s3_root}/{target}", check=0)
        assert_same_tree(tv.load_state(f"{s3_root}/{target}"), tree_of(7))
    assert not run.exists()


def test_tensorflow_reads_it(tmp_path, tf):
    folder = tv.CheckpointDirectory(tmp_path, incremental=True)
    for step in range(3):
        folder.save_state(tree_of(step))
    assert np.array_equal(tf.train.load_variable(str(tmp_path), "frozen"), FROZEN)
