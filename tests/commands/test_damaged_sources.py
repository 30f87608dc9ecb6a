"""A source that has lost files, or its disk, does not take the backup with it."""

import numpy as np
import pytest

import tensorvfs as tv
from tests.files.support import contents, make

TENSORS = {"a": np.ones(4), "b": np.ones(4)}


def save(folder, name):
    """Save a checkpoint of two shards, and return its index and its last shard."""
    before = set(folder.rglob("*"))
    tv.save_checkpoint(folder / name, TENSORS, max_shard_size=32)
    files = sorted(each for each in set(folder.rglob("*")) - before if each.is_file())
    return next(f for f in files if "index" in f.name), [f for f in files if "-of-" in f.name][-1]


@pytest.mark.parametrize(
    "name",
    [
        "ckpt-{}.data-00000-of-00001",
        "run7/model-{}.data-00000-of-00002",
        "checkpoint-{}/optimizer.pt",
        "{}/state/_METADATA",
        "model_step{}_loss0.5.pt",
    ],
)
def test_a_job_that_started_afresh_is_no_rotation(tvfs, tmp_path, memory_root, name):
    make(memory_root, backup := {name.format(step): b"old" for step in (50, 900, 1000)})
    make(str(tmp_path), {name.format(100): b"new"})
    command = ("sync", tmp_path, memory_root, "--delete")
    refusal = tvfs(*command, status=1).stderr
    assert "step 100," in refusal and "pass --max-delete 3" in refusal
    assert contents(memory_root) == backup
    make(str(tmp_path), {name.format(900): b"old"})  # A rollback shares a step.
    tvfs(*command)
    assert name.format(1000) not in contents(memory_root)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("m-00003-of-00003.bin", "m-00002-of-00002.bin"),
        ("loss=2.35.pt", "loss=1.21.pt"),
        ("objects/17/a", "objects/03/a"),
    ],
)
def test_other_numbers_may_fall(tvfs, tmp_path, memory_root, old, new):
    make(memory_root, {old: b"old"})
    make(str(tmp_path), {new: b"new"})
    tvfs("sync", tmp_path, memory_root, "--delete")
    assert old not in contents(memory_root)


@pytest.mark.parametrize("lost", ["ckpt-2.index", "ckpt-2.*"])
def test_the_checkpoint_that_the_state_file_names_stays(tvfs, tmp_path, memory_root, lost):
    save(tmp_path, "ckpt-1"), save(tmp_path, "ckpt-2")
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "ckpt-2"\n')
    tvfs(*(command := ("sync", tmp_path, memory_root, "--delete")))
    backup = contents(memory_root)
    for file in list(tmp_path.glob(lost)):
        file.unlink()
    assert "ckpt-2.index" in tvfs(*command, status=1).stderr
    assert contents(memory_root) == backup


@pytest.mark.parametrize("name", ["ckpt-2", "7/model.safetensors"])
@pytest.mark.parametrize("lost", [0, 1], ids=["index", "shard"])
def test_a_checkpoint_is_not_deleted_in_part(tvfs, tmp_path, memory_root, name, lost):
    file = save(tmp_path, name)[lost]
    tvfs(*(command := ("sync", tmp_path, memory_root, "--delete")))
    backup = contents(memory_root)
    file.unlink()
    for _ in range(2):
        warning = tvfs(*command).stderr
        assert "not whole" in warning and file.name in warning
        assert contents(memory_root) == backup


@pytest.mark.parametrize("name", ["ckpt-{}", "checkpoint-{}/model.safetensors"])
def test_nor_does_a_part_take_the_turn_of_a_whole_one(tvfs, tmp_path, memory_root, name):
    save(tmp_path / "before", name.format(1))
    tvfs("sync", tmp_path / "before", memory_root)
    save(tmp_path / "now", name.format(2))[1].unlink()
    for _ in range(2):
        assert "not whole" in tvfs("sync", tmp_path / "now", memory_root, "--delete").stderr
        assert tv.load_checkpoint(f"{memory_root}/{name.format(1)}").read().keys() == {"a", "b"}


def test_a_checkpoint_sent_in_two_goes_is_not_whole_after_the_first(tvfs, tmp_path, memory_root):
    _, shard = save(tmp_path, "ckpt-1")
    warning = tvfs("sync", tmp_path, memory_root, "--exclude", shard.name).stderr
    assert "not whole" in warning and shard.name in warning
    assert not tvfs("sync", tmp_path, memory_root).stderr
    tvfs("ckpt", "verify", f"{memory_root}/ckpt-1")


@pytest.mark.parametrize("damaged", [b"", bytes(200), b'model_checkpoint_path: "ck'])
def test_a_damaged_state_file_does_not_replace_a_sound_one(tvfs, tmp_path, memory_root, damaged):
    tv.CheckpointDirectory(tmp_path).save(TENSORS)
    tvfs(*(command := ("sync", tmp_path, memory_root, "--delete")))
    backup = contents(memory_root)
    (tmp_path / "checkpoint").write_bytes(damaged)
    assert "the one at the target stays" in tvfs(*command, status=1).stderr
    assert contents(memory_root) == backup


def test_a_changed_byte_beside_plain_values_is_called_damage(tvfs, tmp_path):
    tv.save_state(tmp_path / "run/m", {"name": "x" * 200, "w": np.ones(4)})
    (shard,) = tmp_path.glob("run/m.data*")
    shard.write_bytes(shard.read_bytes().replace(b"xx", b"xy", 1))
    assert "checksum" in tvfs("sync", tmp_path / "run", tmp_path / "backup", status=1).stderr
