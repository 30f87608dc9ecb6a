"""What the first release stored still opens, whole."""

import json
import shutil
from datetime import timedelta

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs.checkpoint import tools
from tests.stored.write_v0_1 import (
    FEATURES,
    FOLDER,
    HALF,
    NUMBERS,
    OBJECT_CHECKPOINT,
    RECORDS,
    TENSORS,
    WORDS,
)
from tests.support.command import tvfs

CHECKPOINTS = ("fresh", "replaced", "sharded", "sliced")


def assert_holds(uri, tensors):
    with tv.load_checkpoint(uri) as checkpoint:
        arrays = checkpoint.read()
    assert arrays.keys() == tensors.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(array, tensors[name], strict=True)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_opens_outlasts_gc_and_can_be_replaced(name, tmp_path):
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    assert not tools.collect_garbage(folder, older_than=timedelta(0))
    assert_holds(folder, TENSORS)
    assert tools.verify(folder).ok
    tv.save_checkpoint(folder / "model", NUMBERS)
    assert_holds(folder, NUMBERS)
    assert len(list(folder.iterdir())) == 1 + tv.load_checkpoint(folder).num_shards


def test_a_training_folder_goes_on(tmp_path):
    folder = tv.CheckpointDirectory(shutil.copytree(FOLDER / "training", tmp_path / "run"), 2)
    assert [tv.load_variable(each, "step") for each in folder.checkpoints] == [2, 3]
    assert folder.save({"step": 4}).endswith("ckpt-4")
    assert sorted(each.stem for each in (tmp_path / "run").glob("*.index")) == ["ckpt-3", "ckpt-4"]


@pytest.mark.parametrize(
    ("name", "tensors"), [("plain.safetensors", NUMBERS | HALF), ("plain.npz", NUMBERS | WORDS)]
)
def test_a_converted_file_opens(name, tensors, tmp_path):
    tools.convert(FOLDER / name, tmp_path / "model")
    assert_holds(tmp_path / "model", tensors)


def test_safetensors_gives_its_object_graph_back(tmp_path):
    tools.convert(FOLDER / "object.safetensors", tmp_path / "model")
    back, original = tv.load_checkpoint(tmp_path / "model"), tv.load_checkpoint(OBJECT_CHECKPOINT)
    assert_holds(tmp_path / "model", original.read())
    assert back.object_graph.variable_names == original.object_graph.variable_names
    assert back.object_graph.slots == original.object_graph.slots != []


@pytest.mark.parametrize("name", ["plain", "gzip", "zlib"])
def test_records_open(name):
    *records, example = tv.records.read_records(FOLDER / f"{name}.tfrecord")
    assert records == RECORDS
    assert {key: list(each) for key, each in tv.records.parse_example(example).items()} == FEATURES


def test_the_config_file_and_its_plugin_work(monkeypatch):
    monkeypatch.setenv("TENSORVFS_CONFIG", str(FOLDER / "config.toml"))
    assert tvfs("cat", "letters://word", check=0).stdout == "stored"
    assert "dense/kernel" in tvfs("ckpt", "ls", "kept://model", check=0).stdout
    assert "read" in tvfs("mkdir", "kept://new", check=1).stderr
    options = json.loads(tvfs("options", "s3://lab-data", "--json", check=0).stdout)
    values = {each["name"]: each["value"] for each in options}
    assert (values["parallelism"], values["read_size"]) == (16, 16 << 20)
