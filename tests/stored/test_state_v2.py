import shutil
from datetime import timedelta

import numpy as np

import tensorvfs as tv
from tensorvfs.checkpoint.tools import collect_garbage
from tests.ranks.simulated import Job
from tests.stored.write_state_v1 import assert_same_tree
from tests.stored.write_state_v2 import FOLDER, save, shared_tree


def assert_holds(folder, step):
    for rank, back in enumerate(Job(2).run(lambda _: tv.load_state(folder))):
        assert_same_tree(back.pop("loader").value, {"order": np.arange(rank + step), "rank": rank})
        assert_same_tree(back, shared_tree())


def test_it_opens():
    assert_holds(FOLDER, 3)


def test_its_run_goes_on(tmp_path):
    run = shutil.copytree(FOLDER, tmp_path / "run")
    Job(2).run(lambda rank: save(rank, 5, run))
    assert_holds(run, 5)
    assert {file.name.partition(".")[0] for file in run.iterdir()} == {"checkpoint", "ckpt-5"}


def test_gc_knows_the_marked_shard_for_litter_once_it_is_old(tmp_path):
    run = shutil.copytree(FOLDER, tmp_path / "run")
    assert not collect_garbage(run)
    assert len(collect_garbage(run, older_than=timedelta(0))) == 2
    assert not list(run.glob("ckpt-4*"))
    assert_holds(run, 3)
