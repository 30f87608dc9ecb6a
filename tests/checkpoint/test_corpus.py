"""Real public checkpoints, and those that TensorFlow wrote to reach the formats' corners."""

import numpy as np
import pytest

import tensorvfs as tv
from tests.support.expected import assert_matches, digest
from tests.support.shared import cases
from tests.support.stores import upload

CHECKPOINTS = pytest.mark.parametrize(("folder", "expected"), cases("v1", "v2"))


@CHECKPOINTS
def test_from_local_disk(folder, expected):
    assert_matches(folder / expected["open"], expected)


@CHECKPOINTS
def test_from_memory(folder, expected, memory_root):
    upload(folder, memory_root)
    assert_matches(f"{memory_root}/{expected['open']}", expected)


@CHECKPOINTS
def test_the_folder_and_each_of_its_files_open_the_same_checkpoint(folder, expected):
    wanted = tv.load_checkpoint(folder / expected["open"]).uri
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != "expected.json"]
    assert {tv.load_checkpoint(path).uri for path in [folder, *files]} == {wanted}


@CHECKPOINTS
def test_one_by_one_and_by_rows(folder, expected):
    checkpoint = tv.load_checkpoint(folder / expected["open"])
    for name, each in list(expected["tensors"].items())[:200]:
        if each["sha256"]:
            whole = checkpoint.get_tensor(name)
            assert digest(whole) == each["sha256"], name
            if each["shape"]:
                assert digest(checkpoint[name][1::2]) == digest(np.asarray(whole)[1::2]), name


@pytest.mark.parametrize(("folder", "expected"), cases("state"))
def test_state_files(folder, expected, memory_root):
    written = expected["model_checkpoint_path"]
    state = tv.get_checkpoint_state(folder)
    assert state.model_checkpoint_path in (written, f"{folder}/{written}")
    assert len(state.all_model_checkpoint_paths) == len(expected["all_model_checkpoint_paths"])
    timestamps = expected.get("all_model_checkpoint_timestamps", [])
    assert state.all_model_checkpoint_timestamps == timestamps
    with pytest.raises(tv.errors.NotFoundError, match="which is not there"):
        tv.latest_checkpoint(folder)

    upload(folder, memory_root)
    name = written.replace("\\", "/").rpartition("/")[2]
    stored = name.replace("?????", "00000") if "?" in name else f"{name}.index"
    with tv.open(f"{memory_root}/{stored}", "wb"):
        pass
    assert tv.latest_checkpoint(memory_root) == f"{memory_root}/{name}"
