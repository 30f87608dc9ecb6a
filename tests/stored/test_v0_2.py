"""What the second release stored, or left when it was killed, still opens and can be replaced."""

import shutil
from datetime import timedelta

import pytest

import tensorvfs as tv
from tensorvfs.checkpoint import tools
from tests.checkpoint.oracle import assert_holds
from tests.stored.write_v0_2 import FOLDER, tensors

MODELS = {
    "whole": "model.safetensors",
    "sharded": "model.safetensors",
    "aside-sharded": "model.safetensors",
    "aside": "model",
    "claimed": "model",
    "fenced": "model",
    "../blocks_v1": "model.safetensors",
}


@pytest.mark.parametrize("case", list(MODELS)[:-1])
def test_a_checkpoint_opens_and_outlasts_gc(case, tmp_path):
    folder = shutil.copytree(FOLDER / case, tmp_path / "model")
    assert_holds(tv.load_checkpoint(folder), tensors(1))
    tools.collect_garbage(folder, older_than=timedelta(0))
    assert_holds(tv.load_checkpoint(folder), tensors(1))
    assert tools.verify(folder).without_checksum == []


@pytest.mark.parametrize("limit", [None, 16])
@pytest.mark.parametrize("case", MODELS)
def test_a_checkpoint_can_be_replaced(case, limit, tmp_path):
    target = shutil.copytree(FOLDER / case, tmp_path / "model") / MODELS[case]
    tv.save_checkpoint(target, tensors(3), max_shard_size=limit)
    assert_holds(tv.load_checkpoint(target), tensors(3))


@pytest.mark.parametrize(("case", "following"), [("marked", 101), ("half-pruned", 3)])
def test_a_training_folder_goes_on_and_finishes_its_pruning(case, following, tmp_path):
    folder = tv.CheckpointDirectory(shutil.copytree(FOLDER / case, tmp_path / "run"), 1)
    assert folder.load_state()["a"][0] == 1
    folder.save(tensors(2))
    assert {file.stem for file in (tmp_path / "run").iterdir()} == {
        "checkpoint",
        f"ckpt-{following}",
    }
