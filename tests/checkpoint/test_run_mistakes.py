"""What people do to a training folder by mistake must not cost them checkpoints."""

import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint.training.rotation import Rotation
from tensorvfs.checkpoint.training.run_log import read_log
from tests.checkpoint.test_runs import LOSS, NAN, numbers, on_disk, train


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("metrics", [None, {"rate": 3}])
def test_the_latest_step_keeps_its_metrics_when_it_is_saved_again(tmp_path, metrics, background):
    train(tv.CheckpointDirectory(tmp_path, 1, keep_best=LOSS), {1: 5, 2: 1})
    folder = tv.CheckpointDirectory(tmp_path, 1, keep_best=LOSS)
    folder.save({"w": 1}, 2, metrics=metrics, background=background)
    assert folder.history()[-1].metrics == {"loss": 1} | (metrics or {})
    assert numbers(train(folder, {3: 7})) == [2, 3]


def test_a_step_does_not_inherit_the_metrics_of_one_that_was_set_aside(tmp_path):
    folder = train(tv.CheckpointDirectory(tmp_path), {1: 5, 2: 1})
    folder.roll_back(1)
    folder.save({"w": 9}, 2)
    assert folder.history()[-1].metrics == {}


def test_a_job_that_forgot_to_resume_does_not_prune_the_run(tmp_path):
    train(tv.CheckpointDirectory(tmp_path, 2), {9000: 1, 9100: 1})
    with pytest.warns(UserWarning, match="ckpt-100 is saved after ckpt-9100") as warned:
        folder = train(tv.CheckpointDirectory(tmp_path, 2), {100: 9, 200: 9, 300: 9})
    assert len(warned) == 1 and on_disk(tmp_path) == [200, 300, 9000, 9100]
    folder.roll_back(9100)
    assert folder.load_state()["step"] == 9100
    assert numbers(train(folder, {9200: 1})) == on_disk(tmp_path) == [9100, 9200]


def test_higher_steps_are_pruned_once_the_run_has_passed_them(tmp_path):
    with pytest.warns(UserWarning):
        folder = train(tv.CheckpointDirectory(tmp_path, 1), {30: 1, 10: 1, 20: 1})
    assert on_disk(tmp_path) == [20, 30]
    assert numbers(train(folder, {40: 1})) == on_disk(tmp_path) == [40]


@pytest.mark.parametrize("has_saved", [True, False])
def test_a_job_that_is_still_running_does_not_undo_a_rollback(tmp_path, has_saved):
    job = train(tv.CheckpointDirectory(tmp_path, 3), {1: 1, 2: NAN, 3: NAN})
    if not has_saved:
        (job := tv.CheckpointDirectory(tmp_path, 3)).load_state()
    tv.CheckpointDirectory(tmp_path).roll_back(1)
    for step in (4, 3):
        with pytest.raises(errors.FailedPreconditionError, match="has set aside ckpt-3"):
            train(job, {step: NAN})
    assert numbers(job) == [1] and on_disk(tmp_path) == [1, 2, 3]
    assert job.load_state()["step"] == 1
    assert numbers(train(job, {2: 1})) == [1, 2]


def test_a_rollback_during_a_save_sets_that_save_aside_too(tmp_path, monkeypatch):
    job, announce = train(tv.CheckpointDirectory(tmp_path), {1: 1, 2: 2}), Rotation.announce

    def then_roll_back(*arguments):
        announce(*arguments)
        tv.CheckpointDirectory(tmp_path).roll_back(1)

    with monkeypatch.context() as patch, pytest.raises(errors.FailedPreconditionError):
        patch.setattr(Rotation, "announce", then_roll_back)
        train(job, {3: 3})
    assert numbers(job) == [1] and tv.load_state(tmp_path)["step"] == 1
    job.roll_back(3)
    assert numbers(train(job, {4: 4})) == [1, 2, 3, 4]


def test_the_log_marks_the_step_that_best_checkpoint_names(tmp_path):
    folder = train(tv.CheckpointDirectory(tmp_path, 2, keep_best=LOSS), {1: 1, 2: 2, 3: 3, 4: 4})
    for damage in (
        lambda: (tmp_path / "ckpt-1.index").write_bytes(b"damaged"),
        lambda: tv.save_state(tmp_path / "ckpt-1", {"w": NAN}),
    ):
        damage()
        marked = [step.prefix for step in read_log(tmp_path).steps if "best:min:loss" in step.kept]
        assert marked == [folder.best_checkpoint]
    assert marked == [f"{tmp_path}/ckpt-3"]
