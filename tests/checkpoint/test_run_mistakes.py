"""What people do to a training folder by mistake must not cost them checkpoints."""

import random

import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import checkpoint
from tensorvfs.checkpoint.runs import last_checkpoints
from tensorvfs.checkpoint.training.rotation import Rotation
from tensorvfs.checkpoint.training.run_log import read_log
from tests.checkpoint.test_runs import LOSS, NAN, numbers, on_disk, train

RESUMES = {
    "folder": lambda folder: folder.load_state(),
    "number": lambda folder: folder.load_state(number=2),
    "prefix": lambda folder: tv.load_state(folder.latest_checkpoint),
    "path": lambda folder: tv.load_state(folder.directory),
    "tensors": lambda folder: tv.load_checkpoint(tv.latest_checkpoint(folder.directory)).read(),
}


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(checkpoint, "_opened", set(), raising=False)


@pytest.mark.parametrize("resume", RESUMES)
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("metrics", [None, {"rate": 3}])
def test_the_latest_step_keeps_its_metrics_when_it_is_saved_again(
    tmp_path, metrics, background, resume
):
    train(tv.CheckpointDirectory(tmp_path, 1, keep_best=LOSS), {1: 5, 2: 1})
    folder = tv.CheckpointDirectory(tmp_path, 1, keep_best=LOSS)
    RESUMES[resume](folder)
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


@pytest.mark.parametrize("start", ["saved", "resumed", "new run"])
def test_a_job_that_was_paused_does_not_wind_the_run_back(tmp_path, start):
    paused = tv.CheckpointDirectory(tmp_path, 2, keep_every=5)
    if start != "new run":
        train(paused if start == "saved" else tv.CheckpointDirectory(tmp_path), {1: 1})
    if start != "saved":
        paused.load_state()
    train(tv.CheckpointDirectory(tmp_path, 2, keep_every=5), dict.fromkeys(range(2, 11), 1))
    for step in (2, 5, 9):
        with pytest.raises(errors.AbortedError, match="has taken the run on to ckpt-10"):
            train(paused, {step: 7})
    assert on_disk(tmp_path) == [5, 9, 10] and paused.load_state()["step"] == 10
    assert numbers(train(paused, {11: 1})) == [5, 10, 11]


@pytest.mark.parametrize("number", [None, 3])
@pytest.mark.parametrize("loads", [True, False])
def test_a_job_that_was_paused_does_not_go_on_top_of_a_later_one(tmp_path, number, loads):
    paused, other = (tv.CheckpointDirectory(tmp_path, 1) for _ in range(2))
    for job, steps in ((paused, [1]), (other, [2, 3])):
        if loads:
            job.load_state()
        for step in steps:
            job.save_state({"step": step})
    with pytest.raises(errors.AbortedError, match="has taken the run on to ckpt-3"):
        paused.save_state({"step": 2}, number)
    assert paused.load_state() == {"step": 3}
    assert paused.save_state({"step": 4}).endswith("ckpt-4")


def test_a_reader_is_not_told_that_a_live_run_is_missing(tmp_path):
    trainer, steps = train(tv.CheckpointDirectory(tmp_path, 1), {1: 1}), [3, 2]
    reader = tv.CheckpointDirectory(tmp_path)

    def look_just_before_a_save():
        del reader._rotation.roster
        seen = reader._rotation.roster()
        train(trainer, {steps.pop(): 1})
        return seen

    reader._rotation.roster = look_just_before_a_save
    with pytest.raises(errors.AbortedError, match="load again"):
        reader.load_state()
    reader._rotation.roster = look_just_before_a_save
    assert reader.latest_checkpoint.endswith("ckpt-3")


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
    job, admit = train(tv.CheckpointDirectory(tmp_path), {1: 1, 2: 2}), Rotation.admit

    def then_roll_back(*arguments):
        admit(*arguments)
        tv.CheckpointDirectory(tmp_path).roll_back(1)

    with monkeypatch.context() as patch, pytest.raises(errors.FailedPreconditionError):
        patch.setattr(Rotation, "admit", then_roll_back)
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


def test_a_job_may_save_its_own_best_step_again(tmp_path):
    folder = train(tv.CheckpointDirectory(tmp_path, keep_best=LOSS), {1: 1})
    folder.save({"w": 1}, 1)
    assert folder.history()[-1].metrics == {"loss": 1}


@pytest.mark.parametrize("settings", [{"keep_best": LOSS}, {"keep_every": 2}])
def test_a_job_that_forgot_to_resume_cannot_replace_a_kept_latest_step(tmp_path, settings):
    train(tv.CheckpointDirectory(tmp_path, **settings), {1: 5, 2: 1})
    folder = tv.CheckpointDirectory(tmp_path, **settings)
    assert folder.latest_checkpoint and folder.history() and folder.load_state(number=1)
    with pytest.raises(errors.FailedPreconditionError, match="kept under this number"):
        folder.save({"w": 9}, 2)
    assert list(folder.load_state()["w"]) == [1, 1]


def test_a_job_that_forgot_to_resume_inherits_no_metrics(tmp_path):
    train(tv.CheckpointDirectory(tmp_path), {1: 1})
    (folder := tv.CheckpointDirectory(tmp_path, keep_best=LOSS)).save({"w": 9}, 1)
    assert folder.history()[-1].metrics == {} and folder.best_checkpoint is None


def test_two_rollbacks_are_undone_at_once(tmp_path):
    folder = train(tv.CheckpointDirectory(tmp_path, 2, keep_every=1), {1: 5, 2: 1, 3: 6, 4: 7})
    for step in (2, 1, 4):
        folder.roll_back(step)
    assert numbers(train(folder, {5: 8})) == on_disk(tmp_path) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("max_to_keep", [None, 6])
@pytest.mark.parametrize("seed", range(4))
def test_the_run_is_always_the_latest_step_and_its_ancestors(tmp_path, seed, max_to_keep):
    folder, rng = tv.CheckpointDirectory(tmp_path, max_to_keep), random.Random(seed)
    lineages, lineage = {}, []  # A save is its step and its turn, since numbers are used again.
    for turn in range(30):
        if lineage and rng.random() < 0.5:
            folder.roll_back(step := rng.choice(on_disk(tmp_path)))
            lineage = lineages[step]
        else:
            folder.save({"w": turn}, step := (lineage[-1][0] if lineage else 0) + rng.randint(1, 3))
            lineage = lineages[step] = [*lineage, (step, turn)]
        there = {lineages[step][-1] for step in on_disk(tmp_path)}
        assert numbers(folder) == [save[0] for save in lineage if save in there]


def test_undoing_a_rollback_to_an_unlisted_step_keeps_it(tmp_path):
    folder = train(tv.CheckpointDirectory(tmp_path), {3: 1, 4: 1})
    for step in (1, 2):
        tv.save_state(tmp_path / f"ckpt-{step}", {"w": 1})
    for step in (1, 2, 4):
        folder.roll_back(step)
    assert numbers(folder) == [1, 2, 3, 4]


@pytest.mark.parametrize("steps", [(2, 3), (2, 3, 4), (5, 6, 7)], ids=str)
def test_a_rolled_back_job_stays_stopped_whatever_the_new_one_saves(tmp_path, steps):
    old = train(tv.CheckpointDirectory(tmp_path, 3), {1: 1, 2: NAN, 3: NAN})
    (new := tv.CheckpointDirectory(tmp_path, 3)).roll_back(1)
    before = numbers(train(new, dict.fromkeys(steps, 1)))
    with pytest.raises(errors.FailedPreconditionError, match="ckpt-3, which this job goes on"):
        train(old, {8: NAN})
    assert numbers(new) == before


def test_a_running_job_goes_on_only_while_rollbacks_end_at_its_step(tmp_path):
    job, other = (tv.CheckpointDirectory(tmp_path) for _ in range(2))
    train(job, {1: 1, 2: 1})
    other.roll_back(1), other.roll_back(2)
    train(job, {3: 1}).roll_back(1)
    other.roll_back(3)
    with pytest.raises(errors.FailedPreconditionError, match="away from ckpt-1"):
        train(job, {2: 9})


def test_an_average_takes_no_steps_from_before_a_job_began_anew(tmp_path):
    with pytest.warns(UserWarning):
        folder = train(tv.CheckpointDirectory(tmp_path), {2000: 1, 3000: 1, 10: 9})
    for count in (2, 3):
        with pytest.raises(errors.InvalidArgumentError, match=f"{count - 1} checkpoints, not"):
            last_checkpoints(tmp_path, count)
        train(folder, {4000: 9})
    assert last_checkpoints(tmp_path, 2) == folder.checkpoints[-2:]


@pytest.mark.parametrize("metrics", [None, {"loss": NAN}])
def test_nan_does_not_replace_the_best_step(tmp_path, metrics):
    folder = train(tv.CheckpointDirectory(tmp_path, 1, keep_best=LOSS), {1: 5, 2: 1})
    files = sorted(tmp_path.iterdir())
    with pytest.raises(errors.FailedPreconditionError, match="'w' now holds NaN or Inf"):
        folder.save({"w": NAN}, 2, metrics=metrics)
    assert list(folder.load_state()["w"]) == [1, 1] and sorted(tmp_path.iterdir()) == files


def test_a_look_at_a_step_does_not_get_a_job_past_a_rollback(tmp_path):
    job = train(tv.CheckpointDirectory(tmp_path), {1: 1, 2: 9})
    tv.CheckpointDirectory(tmp_path).roll_back(1)
    job.load_state(number=1)
    with pytest.raises(errors.FailedPreconditionError, match="rollback"):
        train(job, {3: 9})
    job.load_state()
    assert numbers(train(job, {2: 1})) == [1, 2]
