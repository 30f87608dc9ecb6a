"""A run that was rolled back keeps its metrics, and goes on as its notes say."""

import shutil

import tensorvfs as tv
from tensorvfs.checkpoint.training.run_log import read_log
from tests.stored.write_run_v1 import FOLDER, METRIC, save


def test_its_metrics_and_flags_are_read():
    folder = tv.CheckpointDirectory(FOLDER)
    saves = [(each.number, each.metrics[METRIC], each.is_finite) for each in folder.history()]
    assert saves == [(10, 0.25, True), (20, 2, True), (30, 1, True)]
    assert folder.best_checkpoint.endswith("ckpt-10") and folder.load_state()["w"][0] == 30
    steps = [(step.is_set_aside, step.inf, step.nan) for step in read_log(FOLDER).steps[3:]]
    assert steps == [(True, ["w"], []), (True, [], ["w"])]


def test_a_job_with_other_settings_prunes_only_what_was_set_aside(tmp_path):
    save(tv.CheckpointDirectory(shutil.copytree(FOLDER, tmp_path / "run"), 1), 31, 1)
    assert sorted(each.stem[5:] for each in tmp_path.glob("run/*.index")) == [
        "10",
        "20",
        "30",
        "31",
    ]


def test_its_rollback_can_be_undone(tmp_path):
    folder = tv.CheckpointDirectory(shutil.copytree(FOLDER, tmp_path / "run"))
    folder.roll_back(70)
    assert [each.number for each in folder.history()] == [10, 20, 30, 50, 70]
