"""A training folder's backup opens, whatever befalls the command and whatever the trainer does."""

import itertools
import os
import subprocess
import sys
import threading
from contextlib import contextmanager, nullcontext, suppress

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs.filesystem_api import FilesystemWrapper
from tensorvfs.testing import FaultyFilesystem
from tensorvfs.testing.faults import Crash
from tests.files.support import contents, hooked, make
from tests.support.minimal_plugins import registered
from tests.support.stores import read, write

COMMANDS = {"sync": ["sync", "--delete"], "cp": ["cp", "-r"], "mv": ["mv"]}
IS_STRESS = bool(os.environ.get("STRESS"))
_folders = itertools.count()


def tensors(step):
    return {name: np.full(4, step, "f") for name in "ab"}


def step_in(uri):
    """Read a whole checkpoint, and give the step at which it was saved."""
    with tv.load_checkpoint(uri) as checkpoint:
        (step,) = {float(each) for value in checkpoint.read().values() for each in value}
    return step


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives the files of a training folder at a step. Every step uses the same two shard names."""

    def files(step, name):
        folder = tmp_path_factory.mktemp("saved")
        tv.save_checkpoint(folder / name, tensors(step), max_shard_size=16)
        found = dict(sorted(contents(str(folder)).items()))
        assert f"{name}.data-00001-of-00002" in found
        return found | {"checkpoint": f'model_checkpoint_path: "{name}"\n'.encode()}

    cache = {}
    return lambda *key: cache.get(key) or cache.setdefault(key, files(*key))


@contextmanager
def faulty(root):
    """Yield the fault injector, and a function that spells a URI as seen through it."""
    injector = FaultyFilesystem(tv.resolve(root)[0])
    with registered("faulty", lambda options: injector):
        yield injector, lambda uri: f"faulty://{tv.resolve(uri)[1]}"


def is_change(operation):
    return operation[0] in {*tv.filesystem_api.WRITING_OPERATIONS, "append", "stage", "close"}


REPLACED, NEXT = ("model", "model"), ("ckpt-1", "ckpt-2")


@pytest.mark.parametrize(
    ("command", "names", "source_on", "backup_on"),
    itertools.product(COMMANDS, (REPLACED, NEXT), *[("local", "memory", "gcs")] * 2)
    if IS_STRESS
    else [
        ("sync", REPLACED, "local", "local"),
        ("sync", NEXT, "memory", "memory"),
        ("cp", REPLACED, "memory", "gcs"),
        ("mv", REPLACED, "gcs", "gcs"),
        ("mv", REPLACED, "local", "local"),
        ("mv", NEXT, "memory", "local"),
    ],
)
@pytest.mark.slow
def test_a_fault_at_any_operation(tvfs, request, saved, command, names, source_on, backup_on):
    source_root, backup_root = (
        request.getfixturevalue(f"{each}_root") for each in (source_on, backup_on)
    )
    old, new = saved(1, names[0]), saved(2, names[1])

    def attempt(strike):
        number = next(_folders)
        source, backup = f"{source_root}/run{number}", f"{backup_root}/backup{number}"
        make(backup, old)
        make(source, new)
        with faulty(backup_root) as (injector, view):
            strike(injector)
            seen = view(source) if source_on == backup_on else source
            with suppress(Crash):
                tvfs(*COMMANDS[command], "-j1", f"{seen}/.", view(backup), status=None)
            operations = injector.operations
            injector.recover()
        step = step_in(backup)
        assert step == 2 or (step == 1 and step_in(source) == 2), operations
        return source, backup, operations

    _, backup, operations = attempt(lambda injector: None)
    assert contents(backup) == (new if command == "sync" else old | new)
    for number, operation in enumerate(operations):
        if is_change(operation) or (IS_STRESS or backup_on == "memory"):
            attempt(lambda injector, n=number: injector.fail(n))
        if is_change(operation):
            source, backup, _ = attempt(lambda injector, n=number: injector.crash(n, after=True))
            if command == "sync":  # The next run mends whatever this one left.
                tvfs("sync", "--delete", source, backup)
                assert {name: read(f"{backup}/{name}") for name in tv.gfile.listdir(backup)} == new
        if is_change(operation) and IS_STRESS:
            attempt(lambda injector, n=number: injector.fail(n, after=True))


def resave_as_tensorflow_does(saved, source):
    """Shards are renamed over the old ones, and the index is then written in place."""
    for step in (3, 4):
        for name, content in saved(step, "ckpt-2").items():
            if name.endswith(".index"):
                write(f"{source}/{name}", b"")
                yield
                write(f"{source}/{name}", content)
            else:
                write(f"{source}/next", content)
                os.replace(f"{source}/next", f"{source}/{name}")
            yield


def resave(saved, source):
    for step in (3, 4):
        tv.save_checkpoint(f"{source}/ckpt-2", tensors(step), max_shard_size=16)
        yield


def save_and_prune(saved, source):
    for step in (3, 4):
        for name, content in saved(step, f"ckpt-{step}").items():
            write(f"{source}/{name}", content)
        yield
        for name in reversed(saved(step - 1, f"ckpt-{step - 1}")):
            if name != "checkpoint":
                os.remove(f"{source}/{name}")
        yield


@pytest.mark.parametrize("command", ["sync", "cp"] if IS_STRESS else ["sync"])
@pytest.mark.parametrize(
    ("trainer", "old_name"),
    [(resave_as_tensorflow_does, "ckpt-2"), (resave, "ckpt-2"), (save_and_prune, "ckpt-1")],
)
@pytest.mark.slow
def test_beside_a_live_writer(tvfs, tmp_path, memory_root, saved, command, trainer, old_name):
    """The trainer takes some steps before each operation on the source in turn."""
    for moment, burst in itertools.product(range(1000), (1, 2, 3, 9) if IS_STRESS else (1, 9)):
        number = next(_folders)
        source, backup = f"{tmp_path}/run{number}", f"{memory_root}/backup{number}"
        make(backup, saved(1, old_name))
        make(source, saved(2, "ckpt-2"))
        steps, count = trainer(saved, source), itertools.count()

        class Watched(FilesystemWrapper):
            scan = tv.filesystem_api.Filesystem.scan  # So that a listing is many operations.
            lock = threading.Lock()

            def around(self, operation, *paths, due=(count, moment, steps, burst, backup)):
                with self.lock:
                    if next(due[0]) == due[1]:
                        list(itertools.islice(due[2], due[3]))
                    step_in(due[4])
                return nullcontext()

        with registered("live", lambda options: Watched(tv.resolve(source)[0])):  # noqa: B023
            result = tvfs(*COMMANDS[command], "-j1", f"live://{source}/.", backup, status=None)
        assert step_in(backup) >= (2 if result.exit_code == 0 else 1), result.output
        assert result.exit_code == 0 or trainer is resave_as_tensorflow_does, result.output
        list(steps)
        tvfs("sync", "--delete", source, backup)
        assert contents(backup) == contents(source)
        if next(count) <= moment:
            break
    assert moment > 10


def test_a_shard_of_an_unfinished_save_spares_the_backup(tvfs, root, tmp_path, saved):
    source = f"{tmp_path}/run"
    make(root, saved(1, "model"))
    make(source, {"model.data-00000-of-00002": b"half written"})
    for command in (["sync"], ["cp", "-r"], ["mv"]):
        assert "would break" in tvfs(*command, f"{source}/.", root, status=1).stderr
        assert contents(root) == saved(1, "model")
    assert "no state file" in tvfs("sync", "--delete", source, root, status=1).stderr
    assert contents(root) == saved(1, "model")
    tvfs("rm", f"{root}/checkpoint")
    assert "not whole" in tvfs("sync", "--delete", source, root, status=1).stderr
    assert step_in(root) == 1
    tvfs("rm", f"{root}/model.index")
    tvfs("sync", "--delete", source, root)
    assert contents(root) == contents(source)


@pytest.mark.parametrize(
    ("name", "content", "status"),
    [("old.data-00000-of-00001", b"1", 0), ("ckpt-2.unlisted", b"", 0), ("notes", b"1", 1)],
)
def test_only_a_trainers_litter_may_vanish(tvfs, tmp_path, memory_root, name, content, status):
    make(str(tmp_path), {name: content, "large": bytes(100)})

    def delete(operation, path):
        if operation == "append":
            (tmp_path / name).unlink()

    with hooked(delete) as view:
        tvfs("sync", "-j1", tmp_path, view(memory_root), status=status)
    assert list(contents(memory_root)) == ["large"]


@pytest.mark.parametrize("command", [["sync"], ["cp", "-r"]], ids=" ".join)
def test_training_on_in_a_backup_spares_a_step_that_was_copied_while_saving(
    tvfs, tmp_path, command
):
    run, backup = tv.CheckpointDirectory(tmp_path / "run", 1), tmp_path / "backup"
    for step in (1, 2):
        run.save(tensors(step), step)
        (mark := tmp_path / f"run/ckpt-{step}.unlisted").touch()
        tvfs(*command, f"{tmp_path}/run/.", backup)
        mark.unlink()
    tv.CheckpointDirectory(backup, 1).save(tensors(3), 3)
    assert step_in(backup / "ckpt-1") == 1


def test_a_lone_shard_that_is_named_mends_a_checkpoint(tvfs, tmp_path, saved):
    shard = "model.data-00000-of-00002"
    make(f"{tmp_path}/good", saved(1, "model"))
    make(f"{tmp_path}/bad", saved(1, "model") | {shard: b"rotten"})
    tvfs("cp", tmp_path / "good" / shard, tmp_path / "bad")
    assert step_in(tmp_path / "bad") == 1


@pytest.mark.parametrize("missing", ["model.data-00001-of-00002", "model.index"])
@pytest.mark.parametrize("how", ["excluded", "cut short"])
def test_part_of_a_checkpoint_replaces_none(tvfs, tmp_path, saved, missing, how):
    make(f"{tmp_path}/backup", saved(1, "model"))
    make(f"{tmp_path}/run", saved(2, "model"))
    options = ["--exclude", missing] if how == "excluded" else []
    if not options:
        os.truncate(tmp_path / "run" / missing, 3)
    tvfs("cp", "-r", *options, f"{tmp_path}/run/.", tmp_path / "backup", status=1)
    assert contents(f"{tmp_path}/backup") == saved(1, "model")


@pytest.mark.parametrize("names", [REPLACED, NEXT])
@pytest.mark.parametrize(
    ("damage", "source_on", "backup_on"),
    [
        (bytes(16), "local", "gcs"),
        (b"cut", "local", "local"),
        (b"cut", "gcs", "gcs"),
        (None, "gcs", "local"),
    ],
)
def test_damage_older_than_its_index_displaces_no_whole_checkpoint(
    tvfs, request, saved, names, damage, source_on, backup_on
):
    source = request.getfixturevalue(f"{source_on}_root") + "/run"
    backup = request.getfixturevalue(f"{backup_on}_root") + "/backup"
    make(backup, saved(1, names[0]))
    files = saved(2, names[1]) | {f"{names[1]}.data-00001-of-00002": damage}
    for name, content in files.items():
        if content is not None:
            write(f"{source}/{name}", content)
            if source_on == "local" and ".data" in name:
                os.utime(f"{source}/{name}", (1, 1))
    for _ in range(2):
        tvfs("sync", "--delete", "--checksum", source, backup, status=1)
        assert step_in(backup) == 1
    make(source, saved(2, names[1]))
    tvfs("sync", "--delete", "--checksum", source, backup)
    assert contents(backup) == saved(2, names[1])


@pytest.mark.parametrize("command", ["cp -rn", "mv -n"])
@pytest.mark.parametrize("present", ["model.index", "model.data-00001-of-00002"])
def test_no_clobber_does_not_mix_two_saves(tvfs, tmp_path, saved, command, present):
    there = {name: saved(1, "model")[name] for name in (present, "checkpoint")}
    make(f"{tmp_path}/backup", there)
    make(f"{tmp_path}/run", saved(2, "model"))
    tvfs(*command.split(), f"{tmp_path}/run/.", tmp_path / "backup")
    assert contents(f"{tmp_path}/backup") == there
    assert contents(f"{tmp_path}/run") == saved(2, "model")


def test_a_backup_made_of_links_leaves_what_they_lead_to(tvfs, tmp_path, saved):
    make(f"{tmp_path}/blobs", saved(1, "model"))
    make(f"{tmp_path}/run", saved(2, "model"))
    (tmp_path / "backup").mkdir()
    for name in saved(1, "model"):
        os.symlink(f"../blobs/{name}", tmp_path / "backup" / name)
    tvfs("sync", tmp_path / "run", tmp_path / "backup")
    assert contents(f"{tmp_path}/blobs") == saved(1, "model")
    assert contents(f"{tmp_path}/backup") == saved(2, "model")


def test_files_that_only_have_such_names_are_plain(tvfs, root, tmp_path):
    for content in (b"one", b"other"):
        files = dict.fromkeys(["faiss.index", "checkpoint", "x.data-00000-of-00001"], content)
        make(f"{tmp_path}/s", files)
        assert len(tvfs("sync", tmp_path / "s", root, "--json").json["copied"]) == 3
        assert contents(root) == files


def test_copying_a_checkpoint_loads_no_numpy(tmp_path, saved):
    make(f"{tmp_path}/run", saved(1, "model"))
    command = [sys.executable, "-X", "importtime", "-m", "tensorvfs", "sync", "run", "backup"]
    imports = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "numpy" not in imports.stderr
    assert step_in(tmp_path / "backup") == 1


@pytest.mark.parametrize("command", [["sync", "--delete"], ["sync"], ["cp", "-r"]], ids=" ".join)
@pytest.mark.parametrize(
    "filters",
    [
        "--exclude *.data-*",
        "--exclude *-00001-of-*",
        "--exclude *.index",
        "--exclude checkpoint",
        "--exclude ckpt-2*",
        "--include *.index",
        "--include ckpt-*",
        "--include checkpoint",
    ],
)
def test_no_filter_breaks_a_backup(tvfs, tmp_path, memory_root, saved, command, filters):
    make(f"{tmp_path}/run", saved(2, "ckpt-2"))
    make(memory_root, saved(1, "ckpt-1"))
    result = tvfs(*command, f"{tmp_path}/run/.", memory_root, *filters.split(), status=None)
    assert step_in(memory_root) == 1
    assert ("the filters leave out" in result.stderr) == bool(result.exit_code)


def test_a_mirror_of_only_the_indexes_moves_on(tvfs, tmp_path, memory_root, saved):
    for step in (1, 22):
        make(f"{tmp_path}/{step}", files := saved(step, f"ckpt-{step}"))
        tvfs("sync", "--delete", tmp_path / str(step), memory_root, "--exclude", "*.data-*")
        assert contents(memory_root) == {n: each for n, each in files.items() if ".data" not in n}
