"""Checkpoints are copied onto filesystems that have no atomic writes."""

import os
from contextlib import suppress

import pytest

import tensorvfs as tv
from tensorvfs.testing.faults import Crash
from tests.commands.test_backups import COMMANDS, faulty, is_change, saved, step_in  # noqa: F401
from tests.commands.test_model_backups import model
from tests.files.support import contents, make
from tests.support.minimal_plugins import InPlaceFilesystem, registered
from tests.support.stores import read, write


@pytest.fixture(params=["a plugin", "fsspec"])
def in_place(request, local_root):
    """The one empties a file when it opens it, and the other writes at a sync."""
    with registered("plain", InPlaceFilesystem):
        yield f"{'local' if request.param == 'fsspec' else 'plain'}://{local_root}"


@pytest.fixture(params=["V2", "sharded"])
def files(request, saved):  # noqa: F811
    return model if request.param == "sharded" else lambda step: saved(step, "model")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_checkpoint_replaces_an_older_one(tvfs, in_place, memory_root, files, command):
    make(backup := f"{in_place}/backup", files(1))
    make(memory_root, files(2))
    flags = ["--checksum"] if command == "sync" else []
    tvfs(*COMMANDS[command], *flags, f"{memory_root}/.", backup)
    assert contents(backup) == files(2)


@pytest.mark.parametrize("old_step", [1, 2], ids=["an older save", "the same save"])
@pytest.mark.sweep(2)
def test_a_crash_harms_only_an_index_that_is_being_written(
    tvfs, in_place, memory_root, tmp_path, files, old_step
):
    make(memory_root, files(2))

    def attempt(number):
        make(backup := f"{in_place}/backup{number}", files(old_step))
        for old in (tmp_path / f"root/backup{number}").iterdir():
            os.utime(old, (1, 1))
        with faulty(in_place) as (injector, _):
            if number is not None:
                injector.crash(number, after=True)
            with suppress(Crash):
                seen = "faulty://" + backup.partition("://")[2]
                tvfs("cp", "-r", "-j1", f"{memory_root}/.", seen, status=None)
            operations = injector.operations
            injector.recover()
        return backup, operations

    backup, operations = attempt(None)
    assert contents(backup) == files(2)
    changes = [
        number
        for number, operation in enumerate(operations)
        if is_change(operation) and not operation[1].endswith((".index", ".json", "/checkpoint"))
    ]
    assert len(changes) > 6
    for number in changes:
        assert step_in(attempt(number)[0]) in (old_step, 2), operations[number]


def test_a_refused_state_file_leaves_the_old_one(tvfs, in_place, local_root, saved):  # noqa: F811
    make(backup := f"{in_place}/backup", old := saved(1, "ckpt-1"))
    make(source := f"{local_root}/run", saved(2, "ckpt-2"))
    write(f"{source}/ckpt-2.data-00001-of-00002", b"cut")
    assert "cut short" in tvfs("cp", "-r", f"{source}/.", backup, status=1).output
    assert read(f"{backup}/checkpoint") == old["checkpoint"]
    assert tv.load_variable(backup, "a")[0] == 1


@pytest.mark.parametrize("command", COMMANDS)
def test_a_checkpoint_outlasts_a_copy_onto_itself(tvfs, in_place, local_root, files, command):
    make(source := f"{local_root}/run", files(1))
    times = {entry.name: entry.stat().st_mtime_ns for entry in os.scandir(source)}
    tvfs(*COMMANDS[command], f"{source}/.", f"{in_place}/run", status=int(command == "mv"))
    assert contents(source) == files(1)
    assert times == {entry.name: entry.stat().st_mtime_ns for entry in os.scandir(source)}
