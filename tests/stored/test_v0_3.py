"""What the one commit stores, or leaves when it is killed, still opens and can be replaced."""

import shutil
from datetime import timedelta

import pytest

import tensorvfs as tv
from tensorvfs.checkpoint import tools
from tests.checkpoint.oracle import assert_holds
from tests.stored.write_v0_3 import FOLDER, tensors


@pytest.mark.parametrize("limit", [None, 16])
@pytest.mark.parametrize("case", ["stamped", "placeholder"])
def test_a_model_outlasts_gc_and_can_be_replaced(case, limit, tmp_path):
    folder = shutil.copytree(FOLDER / case, tmp_path / "model")
    tools.collect_garbage(folder, older_than=timedelta(0))
    with tv.load_checkpoint(folder) as stored:
        assert_holds(stored, tensors(1))
    tv.save_checkpoint(folder / "model.safetensors", tensors(3), max_shard_size=limit)
    with tv.load_checkpoint(folder) as replaced:
        assert_holds(replaced, tensors(3))


def test_a_copied_training_folder_goes_on_and_prunes_only_the_versions_noted(tmp_path):
    folder = tv.CheckpointDirectory(shutil.copytree(FOLDER / "half-pruned", tmp_path / "run"), 1)
    assert folder.load_state()["a"][0] == 1
    folder.save(tensors(2))
    assert {file.stem for file in (tmp_path / "run").iterdir()} == {
        "checkpoint",
        "ckpt-1",
        "ckpt-3",
    }
