"""A copy of an Orbax checkpoint never looks finished before it is."""

import os
import shutil
from functools import partial

import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.transfer import copy, move, sync
from tensorvfs.transfer.copier import Copier
from tests.commands.test_backups import faulty
from tests.files.support import contents, make
from tests.weights.jax_samples import JAX

MARKS = ["_METADATA", "_CHECKPOINT_METADATA", "commit_success.txt"]
COMMANDS = {"cp": lambda *ends: copy(*ends, recursive=True), "sync": sync, "mv": move}


@pytest.fixture
def source(tmp_path):
    folder = shutil.copytree(JAX / "files-2", tmp_path / "source/model")
    set_times(folder, 1000)
    return folder


def set_times(folder, seconds):
    for file in folder.rglob("*"):
        os.utime(file, (seconds, seconds))


def before_each_copy(monkeypatch, act):
    take = Copier.take

    def watched(self, step, **options):
        if step.writes:
            act(step)
        take(self, step, **options)

    monkeypatch.setattr(Copier, "take", watched)


def opens(path):
    try:
        tv.load_checkpoint(path).close()
    except (errors.NotFoundError, errors.DataLossError):
        return False
    return True


@pytest.mark.parametrize("command", COMMANDS)
def test_marks_go_last(command, source, memory_root, monkeypatch):
    order = []
    before_each_copy(monkeypatch, lambda step: order.append(step.target.name))
    COMMANDS[command](source, f"{memory_root}/model")
    assert order[-3:] == MARKS and len(order) == 11
    assert tv.load_state(f"{memory_root}/model")["step"] == 7


@pytest.mark.parametrize("command", COMMANDS)
def test_after_a_failure_there_is_no_mark_and_the_source_is_whole(
    command, source, memory_root, monkeypatch
):
    def fail(step):
        if step.target.name == "0.1":
            raise errors.PermissionDeniedError("not this one")

    before_each_copy(monkeypatch, fail)
    with pytest.raises(errors.OpError):
        COMMANDS[command](source, f"{memory_root}/model")
    assert not any(tv.gfile.exists(f"{memory_root}/model/{name}") for name in MARKS)
    assert len(tv.load_checkpoint(source).read()) == 3


def test_a_checkpoint_that_is_being_replaced_does_not_open(source, tmp_path, monkeypatch):
    sync(source, target := tmp_path / "target")
    shutil.copy(source / "params.kernel/0.0", source / "params.kernel/0.1")
    set_times(source, 2000)
    seen = {}
    before_each_copy(monkeypatch, lambda step: seen.update({step.target.name: opens(target)}))
    sync(source, target)
    assert seen["0.1"] is False
    kernel = tv.load_variable(target, "params/kernel")
    assert (kernel[:, :16] == kernel[:, 16:]).all() and all((target / n).exists() for n in MARKS)


def test_a_further_file_leaves_the_marks_alone(source, memory_root):
    sync(source, memory_root)
    (source / "scores.json").write_text("{}")
    assert [each.uri for each in sync(source, memory_root).copied] == [str(source / "scores.json")]


def test_a_save_that_ends_during_the_copy_is_not_marked(source, memory_root, monkeypatch):
    before_each_copy(monkeypatch, lambda step: os.utime(source / "_CHECKPOINT_METADATA"))
    with pytest.raises(errors.OpError, match="saved during the copy"):
        sync(source, memory_root)
    assert not tv.gfile.exists(f"{memory_root}/commit_success.txt")


@pytest.mark.parametrize("command", [*COMMANDS.values(), partial(sync, delete=True)])
def test_an_unmarked_source_does_not_change_a_finished_checkpoint(source, memory_root, command):
    sync(source, memory_root)
    before = contents(memory_root)
    shutil.copy(source / "params.kernel/0.0", source / "params.kernel/0.1")
    for name in MARKS:
        (source / name).unlink()
    with pytest.raises(errors.FailedPreconditionError, match="stays"):
        command(f"{source}/.", memory_root)
    assert contents(memory_root) == before and (source / "params.kernel/0.1").exists()


@pytest.mark.parametrize("command", COMMANDS)
def test_nothing_of_a_replaced_save_joins_the_new_one(command, source, memory_root):
    """An OCDBT that stayed would be read in place of the plain files."""
    sync(JAX / "ocdbt-2", memory_root)
    make(memory_root, {"notes.txt": b"mine"})
    shutil.copy(source / "params.kernel/0.0", source / "params.kernel/0.1")
    COMMANDS[command](f"{source}/.", memory_root)
    kernel = tv.load_variable(memory_root, "params/kernel")
    assert (kernel[:, :16] == kernel[:, 16:]).all()
    assert contents(memory_root)["notes.txt"] == b"mine"


def test_a_filter_does_not_mix_two_saves(source, memory_root):
    sync(source, memory_root)
    before = contents(memory_root)
    shutil.copy(source / "params.kernel/0.0", source / "params.kernel/0.1")
    with pytest.raises(errors.FailedPreconditionError, match="is left out"):
        sync(source, memory_root, exclude="opt_state*")
    assert contents(memory_root) == before


def test_only_the_folders_that_the_target_has_are_listed(source, memory_root):
    sync(source, f"{memory_root}/run/model")
    for name in MARKS:
        (source / name).unlink()
    shutil.copy(source / "params.kernel/0.0", source / "params.kernel/0.1")
    make(str(source.parent), {f"logs/{n}/a": b"" for n in range(3)})
    with faulty(memory_root) as (injector, view), pytest.raises(errors.OpError, match="stays"):
        copy(f"{source.parent}/.", view(f"{memory_root}/run"), recursive=True)
    listed = [path for operation, path in injector.operations if operation == "scan"]
    assert listed and not any("logs" in path for path in listed)
