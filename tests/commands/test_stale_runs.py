"""A run that is behind its backup does not wind it back, and one that is ahead is backed up."""

import os
import random
import shutil
import time

import pytest

import tensorvfs as tv
from tests.commands.test_backups import step_in, tensors
from tests.commands.test_model_backups import steps_of, train
from tests.files.support import contents, make


@pytest.mark.parametrize(
    "command", [["sync"], ["sync", "--delete", "--max-delete=99"], ["cp", "-r"], ["mv"]]
)
def test_a_stale_run_does_not_wind_back_its_backup(tvfs, local_root, memory_root, command):
    train(local_root, range(1, 5), 6, keep_every=2)
    tvfs("sync", local_root, memory_root)
    train(memory_root, range(5, 10), 6, keep_every=2)
    before = contents(memory_root)
    for flags in (["--dry-run"], []):
        said = tvfs(*command, f"{local_root}/.", memory_root, *flags, status=1).stderr
        assert "ckpt-9" in said and "ckpt-4" in said
    assert contents(memory_root) == before
    tvfs("rm", f"{memory_root}/checkpoint")
    tvfs("sync", "--delete", local_root, memory_root)
    assert contents(memory_root) == contents(local_root)


@pytest.mark.parametrize(
    ("at_target", "at_source"),
    [((-2, 3, 4), ()), ((-2, 3), ()), ((5, 6), (-2,)), ((5, 6), (-2, 3))],
    ids=str,
)
def test_a_rollback_does_not_let_a_run_replace_saves_that_it_never_had(
    tvfs, local_root, memory_root, at_target, at_source
):
    train(local_root, range(1, 5), 2)
    tvfs("sync", local_root, memory_root)
    for folder, steps in ((memory_root, at_target), (local_root, at_source)):
        for step in steps:
            tv.CheckpointDirectory(folder).roll_back(-step) if step < 0 else train(
                folder, [step], 2
            )
    before = contents(memory_root)
    assert "comes after" in tvfs("sync", local_root, memory_root, status=1).stderr
    assert contents(memory_root) == before


def test_a_backup_catches_up_with_a_rollback_past_steps_that_it_never_had(local_root, memory_root):
    train(local_root, range(1, 7), 2)
    tv.transfer.sync(local_root, memory_root)
    train(local_root, range(7, 10), 2)
    tv.CheckpointDirectory(local_root).roll_back(2)
    train(local_root, range(3, 6), 2)
    tv.transfer.sync(local_root, memory_root, delete=True)
    assert contents(memory_root) == contents(local_root)


def test_a_backup_follows_a_rollback_and_the_saves_after_it(tvfs, local_root, memory_root):
    train(local_root, range(1, 10), 2)
    tvfs("sync", local_root, memory_root)
    tv.CheckpointDirectory(local_root).roll_back(2)
    for step in (3, 4, 5):
        train(local_root, [step], 2)
        tvfs("sync", local_root, memory_root)
        assert step_in(memory_root) == step


def test_an_old_backup_replaces_a_run_that_has_lost_its_later_steps(tvfs, local_root, memory_root):
    train(local_root, [1, 2], 1)
    tvfs("sync", local_root, memory_root)
    train(local_root, [3, 4], 1)
    for step in (3, 4):
        os.remove(f"{local_root}/ckpt-{step}.data-00000-of-00001")
    tvfs("cp", "-r", f"{memory_root}/.", local_root)
    assert step_in(local_root) == 2


def test_a_pattern_does_not_wind_back_a_backup(tvfs, local_root, memory_root):
    train(memory_root, range(1, 5), 1)
    train(local_root, [1], 9)
    before = contents(memory_root)
    for sources in ("*", "checkpoint"):
        said = tvfs("cp", "-r", f"{local_root}/{sources}", memory_root, status=1).stderr
        assert "comes after" in said and contents(memory_root) == before


@pytest.mark.parametrize("flag", ["--include=ckpt-*", "--exclude=checkpoint"])
def test_a_state_file_that_is_left_out_keeps_its_steps(tvfs, local_root, memory_root, flag):
    train(local_root, [1, 2], 1)
    tvfs("sync", local_root, memory_root)
    train(memory_root, [3, 4, 5], 1)
    tvfs("sync", "--delete", flag, local_root, memory_root)
    assert steps_of(memory_root) == [1, 4, 5]

    shutil.rmtree(local_root)
    train(local_root, [1], 9)
    before = contents(memory_root)
    assert "comes after" in tvfs("sync", flag, local_root, memory_root, status=1).stderr
    assert contents(memory_root) == before


@pytest.mark.parametrize("arrived", ["ckpt-1.*", "ckpt-1.data*", "ckpt-*"])
def test_half_a_restore_takes_nothing_from_the_backup(tvfs, local_root, memory_root, arrived):
    train(memory_root, range(1, 5), 1)
    before = contents(memory_root)
    tvfs("cp", f"{memory_root}/{arrived}", local_root)
    said = tvfs("sync", "--delete", local_root, memory_root).stderr
    assert contents(memory_root) == before and "no state file" in said


def test_a_copy_from_before_a_rollback_does_not_undo_it(tvfs, local_root, memory_root):
    train(local_root, [1, 2, 3], 1)
    tvfs("sync", local_root, memory_root)
    tv.CheckpointDirectory(memory_root).roll_back(1)
    assert "rollback" in tvfs("sync", local_root, memory_root, status=1).stderr
    assert step_in(memory_root) == 1


def test_a_stale_copy_does_not_take_a_newer_series(tvfs, local_root, memory_root):
    train(local_root, [1, 2], 1)
    tvfs("sync", local_root, memory_root)
    tv.CheckpointDirectory(memory_root, checkpoint_name="best").save(tensors(2), 2)
    assert "best-2" in tvfs("sync", "--delete", local_root, memory_root, status=1).stderr
    assert step_in(f"{memory_root}/best-2") == 2


def test_a_job_that_forgot_to_resume_takes_no_higher_step(tvfs, tf, local_root, memory_root):
    def save(*steps):
        manager = tf.train.CheckpointManager(tf.train.Checkpoint(), local_root, 3)
        for step in steps:
            manager.save(step)

    save(30, 40, 50)
    tvfs("sync", local_root, memory_root)
    save(1)
    assert "ckpt-30" in tvfs("sync", "--delete", local_root, memory_root, status=1).stderr
    assert steps_of(memory_root) == [30, 40, 50]


@pytest.mark.parametrize("between_backups", [[[3], [4], [5]], [[3], [4, 5]]], ids=str)
def test_a_run_goes_on_where_the_clock_is_behind(
    monkeypatch, local_root, memory_root, between_backups
):
    train(local_root, [1, 2], 9)
    tv.transfer.sync(local_root, memory_root)
    for steps in between_backups:
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda real=time.time: real() - 3600)
            train(local_root, steps, 9)
        tv.transfer.sync(local_root, memory_root, delete=True)
        assert contents(memory_root) == contents(local_root)


def test_a_first_backup_tells_that_the_latest_step_is_lost(tvfs, local_root, memory_root):
    train(local_root, [1, 2], 1)
    os.remove(f"{local_root}/ckpt-2.index")
    assert "ckpt-2, which is missing" in tvfs("sync", local_root, memory_root).stderr
    assert contents(memory_root) == contents(local_root)


@pytest.mark.parametrize("rolls_back_again", [False, True])
def test_a_rollback_that_both_have_excuses_nothing(tvfs, local_root, memory_root, rolls_back_again):
    train(local_root, range(1, 10), 1)
    tv.CheckpointDirectory(local_root).roll_back(1)
    train(local_root, [2], 1)
    tvfs("sync", local_root, memory_root)
    train(memory_root, range(3, 9), 1)
    train(local_root, [3], 1)
    if rolls_back_again:
        tv.CheckpointDirectory(local_root).roll_back(2)
    assert "ckpt-8" in tvfs("sync", local_root, memory_root, status=1).stderr


def test_a_job_on_an_abandoned_branch_does_not_undo_a_rollback(tvfs, local_root, memory_root):
    train(local_root, [1, 2, 3], 1)
    tvfs("sync", local_root, memory_root)
    tv.CheckpointDirectory(memory_root).roll_back(1)
    train(memory_root, [2], 1)
    train(local_root, [4, 5], 1)
    assert "rollback" in tvfs("sync", local_root, memory_root, status=1).stderr


def test_rollbacks_between_tensorflows_saves_are_told_apart(tvfs, tf, local_root, memory_root):
    for steps, back in (([1, 2, 3, 4], 3), ([4], 2)):
        stale = contents(local_root)
        manager = tf.train.CheckpointManager(tf.train.Checkpoint(), local_root, 9)
        for step in steps:
            manager.save(step)
            tvfs("sync", local_root, memory_root)
        tv.CheckpointDirectory(local_root).roll_back(back)
        tvfs("sync", local_root, memory_root)
    make(local_root, stale)
    assert "comes after" in tvfs("sync", local_root, memory_root, status=1).stderr


@pytest.mark.parametrize("seed", range(8))
def test_an_honest_run_is_never_refused(local_root, memory_root, seed):
    chance, run = random.Random(seed), tv.CheckpointDirectory(local_root)
    train(local_root, [1], 1)
    for _ in range(40):
        action = chance.choice(["save", "save", "roll back", "back up"])
        if action == "save":
            train(local_root, [steps_of(local_root)[-1] + chance.randint(1, 3)], 9, keep_every=5)
        elif action == "roll back":  # To a step that is set aside, it undoes one.
            indexes = sorted(name for name in os.listdir(local_root) if name.endswith(".index"))
            run.roll_back(int(chance.choice(indexes)[len("ckpt-") : -len(".index")]))
        else:
            tv.transfer.sync(local_root, memory_root, delete=True, max_delete=99)
            assert contents(memory_root) == contents(local_root)


def test_a_step_stays_while_the_source_lists_it(tvfs, local_root, memory_root):
    train(memory_root, range(1, 5), 1)
    before = contents(memory_root)
    tvfs("cp", f"{memory_root}/checkpoint", f"{memory_root}/ckpt-4.*", local_root)
    said = tvfs("sync", "--delete", local_root, memory_root).stderr
    assert contents(memory_root) == before and "has lost ckpt-1.index" in said
