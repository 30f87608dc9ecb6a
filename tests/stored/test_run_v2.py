"""A stored run's notes tell its branches apart."""

import shutil

import tensorvfs as tv
from tests.stored.write_run_v2 import FOLDER


def test_each_branch_comes_back_without_the_other(tmp_path):
    folder = tv.CheckpointDirectory(shutil.copytree(FOLDER, tmp_path / "run"))
    for step, run in {30: [10, 15, 30], 40: [10, 20, 40]}.items():
        folder.roll_back(step)
        assert [save.number for save in folder.history()] == run
        assert folder.load_state()["step"] == step
