"""A model in shards is backed up as one checkpoint: the backup never mixes two saves."""

import itertools
import json
import os
from contextlib import suppress

import numpy as np
import pytest
from safetensors.numpy import save

import tensorvfs as tv
from tensorvfs.files.location import Location
from tensorvfs.testing.faults import Crash
from tensorvfs.transfer import checkpoints
from tensorvfs.transfer.roles import require_replaceable
from tests.commands.test_backups import COMMANDS, faulty, is_change, step_in, tensors
from tests.files.support import contents, hooked, make
from tests.support.stores import read
from tests.weights.samples import FIXTURES


def model(step):
    """Every step has the same index, byte for byte, and shards of the same sizes."""
    homes = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate("ab", 1)}
    shards = {homes[name]: save({name: value}) for name, value in tensors(step).items()}
    return shards | {"model.safetensors.index.json": json.dumps({"weight_map": homes}).encode()}


@pytest.mark.parametrize(
    ("command", "store"), [("sync", "local"), ("cp", "memory"), ("mv", "memory")]
)
@pytest.mark.sweep(1)
def test_a_crash_at_any_operation(tvfs, request, command, store):
    root = request.getfixturevalue(f"{store}_root")

    def attempt(number):
        source, backup = f"{root}/run{number}", f"{root}/backup{number}"
        make(backup, model(1))
        make(source, model(2))
        with faulty(root) as (injector, view):
            if number is not None:
                injector.crash(number, after=True)
            with suppress(Crash):
                tvfs(*COMMANDS[command], "-j1", f"{view(source)}/.", view(backup), status=None)
            operations = injector.operations
            injector.recover()
        assert step_in(backup) == 2 or (step_in(backup), step_in(source)) == (1, 2), operations
        return source, backup, operations

    _, backup, operations = attempt(None)
    assert contents(backup) == model(2)
    for number in np.flatnonzero(list(map(is_change, operations))).tolist():
        source, backup, _ = attempt(number)
        if command == "sync":  # The next run mends whatever this one left.
            tvfs("sync", "--delete", source, backup)
            assert {name: read(f"{backup}/{name}") for name in tv.gfile.listdir(backup)} == model(2)


def test_a_half_written_model_does_not_replace_the_backup(tvfs, local_root):
    make(backup := f"{local_root}/backup", model(1))
    make(source := f"{local_root}/run", model(2) | {"model-00002-of-00002.safetensors": b"\x38"})
    assert "stays" in tvfs("sync", source, backup, status=1).output
    assert contents(backup) == model(1)


@pytest.mark.parametrize("name", ["hub", "keras-shards"])
def test_every_kind_of_shard_is_copied_over_itself(tvfs, memory_root, name):
    for _ in range(2):
        tvfs("cp", "-r", f"{FIXTURES / name}/.", memory_root)
        assert contents(memory_root) == contents(str(FIXTURES / name))


def test_a_backup_that_is_broken_too_is_replaced(tvfs, local_root):
    half = {"model-00002-of-00002.safetensors": b"\x38"}
    make(backup := f"{local_root}/backup", model(1) | half)
    make(source := f"{local_root}/run", model(2) | half)
    tvfs("cp", "-r", f"{source}/.", backup)
    assert contents(backup) == model(2) | half


FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"


def without(files, *names):
    return {name: content for name, content in files.items() if name not in names}


@pytest.mark.parametrize("command", ["sync", "cp", "mv"])
def test_a_model_is_sent_in_two_goes(tvfs, local_root, memory_root, command):
    for target in (f"{local_root}/target", memory_root):
        make(target, {"notes": b""})
        for number, lacking in enumerate([SECOND, FIRST]):
            make(source := f"{local_root}/go{number}", without(model(1), lacking))
            tvfs(*COMMANDS[command][:1], *["-r"] * (command == "cp"), f"{source}/.", target)
        assert contents(target) == model(1) | {"notes": b""}


@pytest.mark.parametrize("flags", [("sync", "--update"), ("cp", "-rn")])
def test_a_missing_shard_is_restored_where_nothing_may_be_replaced(tvfs, local_root, flags):
    make(source := f"{local_root}/run", model(1))
    make(backup := f"{local_root}/backup", without(model(1), SECOND))
    tvfs(*flags, f"{source}/.", backup)
    assert contents(backup) == model(1)


def test_shards_that_another_index_lists_are_not_replaced(tvfs, local_root):
    best = without(model(1), INDEX) | {"best.safetensors.index.json": model(1)[INDEX]}
    make(backup := f"{local_root}/backup", best)
    make(source := f"{local_root}/run", model(2))
    assert "best.safetensors.index.json needs" in tvfs("sync", source, backup, status=1).output
    assert contents(backup) == best
    tvfs("sync", "--delete", source, backup)
    assert contents(backup) == model(2)


def test_named_shards_are_not_copied_behind_a_single_file(tvfs, local_root):
    make(backup := f"{local_root}/backup", {"model.safetensors": save(tensors(1))})
    make(source := f"{local_root}/run", model(2))
    assert "in its place" in tvfs("mv", f"{source}/*", backup, status=1).output
    assert contents(source) == model(2)


def test_the_other_form_of_a_model_goes_only_as_announced(tvfs, local_root):
    make(backup := f"{local_root}/backup", model(1))
    make(source := f"{local_root}/run", single := {"model.safetensors": save(tensors(2))})
    assert tvfs("sync", "--dry-run", source, backup).output.count("would delete " + backup) == 3
    tvfs("sync", source, backup, "--exclude", "*-of-*")
    assert contents(backup) == model(1) | single


@pytest.mark.parametrize("name", ["model.fp16.safetensors", "adapter_model.safetensors"])
def test_a_variant_or_an_adapter_joins_a_model(tvfs, local_root, name):
    make(base := f"{local_root}/base", model(1))
    make(source := f"{local_root}/more", addition := {name: save(tensors(2))})
    tvfs("cp", "-r", f"{source}/.", base)
    assert contents(base) == model(1) | addition


@pytest.mark.parametrize("name", ["a.npz", "a.safetensors"])
@pytest.mark.parametrize("is_cut", [True, False])
def test_a_damaged_file_does_not_replace_a_checkpoint(tvfs, local_root, name, is_cut):
    weights = np.arange(1000, dtype="f")
    tv.save_checkpoint(good := f"{local_root}/backup/{name}", {"w": weights})
    damaged = bytearray(before := read(good))
    damaged[2000] ^= 1
    make(source := f"{local_root}/run", {name: bytes(damaged[: 3000 if is_cut else None])})
    tvfs("sync", source, f"{local_root}/backup", status=1)
    assert read(good) == before


def test_a_stale_folder_does_not_take_the_checkpoints_of_a_newer_one(tvfs, local_root):
    stale, backup = f"{local_root}/stale", f"{local_root}/backup"
    for folder, step in ((stale, 1), (backup, 2)):
        with tv.CheckpointDirectory(folder) as run:
            run.save(tensors(step), step)
    os.utime(f"{stale}/checkpoint", (1000, 1000))
    tvfs("sync", "--update", "--delete", stale, backup)
    assert step_in(backup) == 2


def test_update_does_not_take_a_fenced_checkpoint_for_a_newer_one(tvfs, local_root):
    source, backup = f"{local_root}/run", f"{local_root}/backup"
    for folder, step in ((backup, 1), (source, 2)):
        tv.save_checkpoint(f"{folder}/model", tensors(step))
        for name in os.listdir(folder):
            os.utime(f"{folder}/{name}", (1000 * step, 1000 * step))
    make(backup, {"model.data-00000-of-00002": b"a killed save's"})
    tvfs("ckpt", "gc", backup, "--older-than", "0s")
    assert os.path.getmtime(f"{backup}/model.index") > os.path.getmtime(f"{source}/model.index")
    tvfs("sync", "--update", source, backup)
    assert step_in(backup) == 2


def test_a_sharded_variant_has_the_index_that_transformers_looks_for(local_root):
    tv.save_checkpoint(f"{local_root}/model.fp16.safetensors", tensors(1), max_shard_size=1)
    assert "model.safetensors.index.fp16.json" in contents(local_root)


@pytest.mark.parametrize("saves", range(2, 9))
def test_a_trainer_that_outruns_the_copy_leaves_the_backup_whole(local_root, memory_root, saves):
    run, left = tv.CheckpointDirectory(local_root, max_to_keep=1), list(range(saves))
    run.save(tensors(1))
    tv.transfer.sync(local_root, memory_root)
    run.save(tensors(2))

    def save_again(operation, path):
        if operation == "close" and left:
            run.save(tensors(3 + left.pop()))

    with hooked(save_again) as view, suppress(tv.errors.AbortedError):
        tv.transfer.sync(local_root, view(memory_root), delete=True)
    assert step_in(memory_root) >= 1


def train(folder, steps, best, **choices):
    run = tv.CheckpointDirectory(folder, 2, keep_best=tv.Best("loss", mode="min"), **choices)
    for step in steps:
        frozen = {"frozen": np.zeros(1 << 16)} if choices.get("incremental") else {}
        run.save(tensors(step) | frozen, step, metrics={"loss": abs(step - best)})


def steps_of(folder):
    return [each.number for each in tv.CheckpointDirectory(folder).history()]


@pytest.mark.parametrize("delete", [False, True])
def test_a_backup_gets_every_step_that_was_saved_while_it_ran(local_root, memory_root, delete):
    train(local_root, [1, 2, 3], 6)
    left = [range(4, 10)]

    def save_again(operation, path):
        if operation == "close" and left:
            train(local_root, left.pop(), 6)

    with hooked(save_again) as view:
        tv.transfer.sync(local_root, view(memory_root), delete=delete, jobs=1)
    assert steps_of(memory_root) == [6, 8, 9]
    assert step_in(tv.CheckpointDirectory(memory_root).best_checkpoint) == 6


def test_an_old_best_stays_while_each_new_one_is_gone_too_soon(tvfs, local_root, memory_root):
    train(local_root, [1, 2, 3], 1)
    tv.transfer.sync(local_root, memory_root)
    run = tv.CheckpointDirectory(local_root, 1, keep_best=tv.Best("loss", mode="min"))
    numbers = itertools.count(4)

    def outrun(operation="close", path=".index"):
        if operation == "close" and path.endswith(".index"):
            for best, step in zip((True, False), numbers, strict=False):
                run.save(tensors(step), step, metrics={"loss": -step * best})

    outrun()
    with hooked(outrun) as view:
        said = tvfs("sync", "--delete", "-j1", local_root, view(memory_root)).stderr
    assert step_in(f"{memory_root}/ckpt-1") == 1
    assert "deleted before it was copied" in said and "extra files are kept" in said


def test_new_links_to_a_shard_do_not_fail_the_copy_of_its_step(local_root, memory_root):
    train(local_root, [1, 2, 3, 4], 3, incremental=True, keep_every=1)
    numbers = itertools.count(5)

    def save_again(operation, path):
        if operation == "append" and "ckpt-3.data" in path:
            train(local_root, [next(numbers)], 3, incremental=True, keep_every=1)

    with hooked(save_again) as view:
        tv.transfer.sync(local_root, view(memory_root), jobs=1)
    assert steps_of(memory_root) == steps_of(local_root) != [1, 2, 3, 4]


def test_delete_spares_a_stray_shard_that_another_copy_has_committed_since(
    monkeypatch, tmp_path, gcs_root
):
    for folder, files in (("one", {"model.safetensors": save(tensors(2))}), ("two", model(3))):
        make(f"{tmp_path}/{folder}", files)
    tv.save_checkpoint(f"{gcs_root}/model.safetensors", tensors(1))
    make(gcs_root, {FIRST: model(3)[FIRST]})
    delete_extras = checkpoints.delete_extras

    def after_another_copy(*arguments):
        tv.transfer.sync(tmp_path / "two", gcs_root)
        delete_extras(*arguments)

    monkeypatch.setattr(checkpoints, "delete_extras", after_another_copy)
    tv.transfer.sync(tmp_path / "one", gcs_root, delete=True)
    assert step_in(gcs_root) == 3


@pytest.mark.parametrize("name", ["model.safetensors", "other.safetensors"])
def test_no_clobber_does_not_hide_shards_behind_a_single_file(tvfs, tmp_path, memory_root, name):
    make(memory_root, model(1))
    tv.save_checkpoint(tmp_path / name, tensors(2))
    tvfs("cp", "-n", tmp_path / name, f"{memory_root}/model.safetensors")
    assert contents(memory_root) == model(1)


def with_config(step):
    return model(step) | {"config.json": b'{"layers": %d}' % step}


def trainers_step(step):
    optimizer = {"optimizer.safetensors": save(tensors(step))}
    return with_config(step) | optimizer | {"trainer_state.json": b'{"step": %d}' % step}


@pytest.mark.parametrize(
    ("folder", "damage"),
    [
        (with_config, {SECOND: b"\x38"}),
        (trainers_step, {SECOND: b"\x38"}),
        (trainers_step, {SECOND: None}),
        (trainers_step, {"optimizer.safetensors": b"\x38"}),
        (trainers_step, {"optimizer.safetensors": None}),
    ],
)
def test_a_folder_stays_whole_if_part_of_its_successor_is_bad(
    tvfs, local_root, memory_root, folder, damage
):
    make(memory_root, folder(1))
    make(local_root, {name: each for name, each in (folder(2) | damage).items() if each})
    assert "stays" in tvfs("sync", local_root, memory_root, status=1).stderr
    assert contents(memory_root) == folder(1)


@pytest.mark.parametrize(
    ("folder", "newer"),
    [(with_config, INDEX), (trainers_step, INDEX), (trainers_step, "optimizer.safetensors")],
)
def test_update_keeps_a_folder_whole(tvfs, tmp_path, folder, newer):
    make(f"{tmp_path}/backup", folder(1))
    make(f"{tmp_path}/run", folder(2))
    for file in tmp_path.glob("*/*"):
        age = 2000 if file.parent.name == "run" else 3000 if file.name == newer else 1000
        os.utime(file, (age, age))
    assert "newer" in tvfs("sync", "--update", tmp_path / "run", tmp_path / "backup").stderr
    assert contents(f"{tmp_path}/backup") == folder(1)


@pytest.mark.parametrize("folder", [with_config, trainers_step])
def test_update_copies_an_edited_config(tvfs, local_root, memory_root, folder):
    make(local_root, folder(1))
    tvfs(*(command := ("sync", "--update", local_root, memory_root)))
    make(local_root, edited := {"config.json": b"{}"})
    os.utime(f"{local_root}/config.json", (2**32, 2**32))
    tvfs(*command)
    assert contents(memory_root) == folder(1) | edited


def is_unfinished_or_one_save(folder):
    names = tv.gfile.listdir(folder)
    if "trainer_state.json" not in names:
        return True
    return contents(folder) in (trainers_step(step) for step in (1, 2, 3))


@pytest.mark.parametrize("command", ["sync", "cp"])
def test_a_trainers_step_is_never_finished_and_mixed(tvfs, local_root, memory_root, command):
    make(memory_root, trainers_step(1))
    make(local_root, trainers_step(2))
    seen = set()
    with hooked(lambda *_: seen.add(is_unfinished_or_one_save(memory_root))) as view:
        tvfs(*COMMANDS[command], "-j1", f"{local_root}/.", view(memory_root))
    assert seen == {True} and contents(memory_root) == trainers_step(2)


@pytest.mark.parametrize("during", [FIRST[:11], "optimizer", "config", "trainer_state"])
def test_two_copies_do_not_finish_a_mixed_step(tvfs, tmp_path, memory_root, during):
    make(memory_root, trainers_step(1))
    for step in (2, 3):
        make(f"{tmp_path}/{step}", trainers_step(step))
    rivals = [tmp_path / "3"]

    def overtake(operation, path):
        if operation == "close" and during in path and rivals:
            with suppress(tv.errors.AbortedError):
                tv.transfer.sync(rivals.pop(), memory_root)

    with hooked(overtake) as view:
        tvfs("sync", "-j1", tmp_path / "2", view(memory_root), status=None)
    assert not rivals and is_unfinished_or_one_save(memory_root)
    tvfs("sync", "--delete", tmp_path / "2", memory_root)
    assert contents(memory_root) == trainers_step(2)


STATE, OPTIMIZER = "trainer_state.json", "optimizer.safetensors"


@pytest.mark.parametrize("command", ["sync", "sync --delete --max-delete 9", "cp -r"])
@pytest.mark.parametrize(
    "lacking", [(STATE, OPTIMIZER), (STATE,), (INDEX,), (INDEX, FIRST, SECOND)], ids=str
)
def test_part_of_a_step_does_not_join_another(tvfs, local_root, memory_root, command, lacking):
    make(memory_root, trainers_step(1))
    make(local_root, without(trainers_step(2), *lacking))
    assert "stays" in tvfs(*command.split(), f"{local_root}/.", memory_root, status=1).stderr
    assert contents(memory_root) == trainers_step(1)


@pytest.mark.parametrize("flag", ["--include", "--exclude"])
@pytest.mark.parametrize("pattern", ["model.safetensors", OPTIMIZER, STATE])
def test_a_filter_does_not_mix_two_steps(tvfs, local_root, memory_root, flag, pattern):
    make(memory_root, trainers_step(1))
    make(local_root, trainers_step(2))
    tvfs("sync", local_root, memory_root, flag, pattern, status=1)
    assert contents(memory_root) == trainers_step(1)


@pytest.mark.parametrize("command", ["cp -rn", "mv -n", f"sync --include {OPTIMIZER}"])
@pytest.mark.parametrize("step", [1, 2])
def test_a_lost_part_comes_only_from_the_same_step(tvfs, local_root, memory_root, command, step):
    make(memory_root, rest := without(trainers_step(1), OPTIMIZER))
    make(local_root, trainers_step(step))
    tvfs(*command.split(), f"{local_root}/.", memory_root, status=None)
    assert contents(memory_root) == (trainers_step(1) if step == 1 else rest)


@pytest.mark.parametrize("lost", ["model.safetensors", STATE, OPTIMIZER])
def test_delete_spares_what_a_step_has_lost(tvfs, local_root, memory_root, lost):
    make(memory_root, step := one_file_step(1) | {"scheduler.pt": b"1"})
    make(local_root, without(step, lost))
    assert f"not whole without {lost}" in tvfs("sync", "--delete", local_root, memory_root).stderr
    assert contents(memory_root) == step


def test_an_old_optimizer_does_not_outlive_its_step(tvfs, local_root, memory_root):
    make(memory_root, trainers_step(1) | {"scheduler.pt": b"1"})
    make(local_root, step := without(trainers_step(2), OPTIMIZER) | {"scheduler.pt": b"2"})
    tvfs("sync", "--delete", local_root, memory_root)
    assert contents(memory_root) == step


def test_a_damaged_step_does_not_unmark_the_folder_above(tvfs, local_root, memory_root):
    for root, step in ((memory_root, 1), (local_root, 2)):
        make(root, without(trainers_step(step), OPTIMIZER))
        make(f"{root}/checkpoint-1", trainers_step(step))
    make(f"{local_root}/checkpoint-1", {FIRST: b"\x38"})
    tvfs("sync", local_root, memory_root, status=1)
    assert contents(memory_root).items() >= without(trainers_step(2), OPTIMIZER).items()


def in_step(number, files):
    return {f"checkpoint-{number}/{name}": content for name, content in files.items()}


TORCH_FILE = (FIXTURES / "training.pt").read_bytes()
OLD_STEP, NEW_STEP = in_step(1, trainers_step(1)), trainers_step(2)
MARK, WITH_OPTIMIZER = {STATE: b"{}"}, without(trainers_step(1), STATE)


TEMPORARY_NAMES = [
    "tmp-checkpoint-2",
    "checkpoint-2.tmp",
    "checkpoint-2_temp",
    "checkpoint-2.partial",
    "checkpoint-2.orbax-checkpoint-tmp-7",
]
TEMPORARY_FILES = [
    "epoch2.pt.tmp",
    "epoch2.tmp",
    "epoch2.pt.part",
    "epoch2.pt~",
    ".epoch2.pt.Ab3xQz",
]


def whole(*names):
    return dict.fromkeys(names, TORCH_FILE)


def deepspeed(step, content=TORCH_FILE):
    return {f"global_step{step}/rank_0_optim_states.pt": content}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (OLD_STEP, in_step(2, without(NEW_STEP, STATE))),
        (in_step(1, model(1)), in_step(2, without(model(2), INDEX))),
        (
            {"epoch1.pt": TORCH_FILE, "epoch2.pt": TORCH_FILE},
            {"epoch3.pt": TORCH_FILE[:900], "epoch4.pt": b""},
        ),
        (OLD_STEP, in_step(2, NEW_STEP | {STATE: b""})),
        (OLD_STEP, in_step(2, without(NEW_STEP, INDEX, FIRST, SECOND))),
        (in_step(1, WITH_OPTIMIZER), in_step(2, model(2))),
        (in_step(1, deepspeed(1) | MARK), in_step(2, deepspeed(2))),
        (in_step(1, deepspeed(1) | MARK), in_step(2, deepspeed(2, TORCH_FILE[:900]) | MARK)),
        ({"epoch=1-step=9.ckpt": TORCH_FILE}, {"epoch=2-step=5.ckpt": TORCH_FILE[:900]}),
        ({"m1.pth.tar": TORCH_FILE}, {"m2.pth.tar": b""}),
        (OLD_STEP, in_step(2, without(NEW_STEP, INDEX))),
        (in_step(1, {"model.pt": TORCH_FILE} | MARK), in_step(2, without(NEW_STEP, INDEX, FIRST))),
        *((in_step(1, model(1)), {f"{name}/{FIRST}": model(2)[FIRST]}) for name in TEMPORARY_NAMES),
        *((whole("epoch1.pt"), whole(name, "other.pt")) for name in TEMPORARY_FILES),
    ],
    ids=[
        "unfinished",
        "no index",
        "files",
        "empty state",
        "no weights",
        "no optimizer",
        "nested",
        "nested and cut",
        "lightning",
        "tar",
        "marked, with no index",
        "marked, with one shard",
        *TEMPORARY_NAMES,
        *TEMPORARY_FILES,
    ],
)
def test_delete_waits_for_a_whole_successor(tvfs, local_root, memory_root, old, new):
    make(memory_root, old)
    make(local_root, new)
    for flags in (["--dry-run"], [], []):
        assert "no whole step" in tvfs("sync", "--delete", local_root, memory_root, *flags).stderr
    assert contents(memory_root) == old | new
    files = dict.fromkeys(["epoch5.pt", "epoch=3-step=1.ckpt", "m3.pth.tar"], TORCH_FILE)
    make(local_root, last := in_step(3, deepspeed(3) | MARK) | files)
    tvfs("sync", "--delete", local_root, memory_root)
    assert contents(memory_root) == new | last


RENAMED = [
    ("epoch=9-loss=0.12.ckpt", "epoch=10-loss=nan.ckpt"),
    ("epoch=9-reward=-0.50.ckpt", "epoch=10-reward=0.50.ckpt"),
    ("epoch=3-step=100.ckpt", "epoch=4-step=200-v1.ckpt"),
    ("version_0/epoch=3.ckpt", "version_1/epoch=4.ckpt"),
]
CONFIGURED = NEW_STEP | {"config.json": b"{}"}


@pytest.mark.parametrize(
    ("old", "new", "rest"),
    [
        *((whole(old), {new: TORCH_FILE[:900]}, whole(new)) for old, new in RENAMED),
        (whole("model_9.pt", "optim_9.pt"), whole("optim_10.pt"), whole("model_10.pt")),
        (whole("model_9.pt", "optim_9.pt"), whole("model_10.pt"), whole("optim_10.pt")),
        (whole("m9_rank0.pt", "m9_rank1.pt"), whole("m10_rank0.pt"), whole("m10_rank1.pt")),
        (whole("rank0_s9.pt", "rank1_s9.pt"), whole("rank0_s10.pt"), whole("rank1_s10.pt")),
        (
            whole("m9_rank0.pt", "m9_rank1.pt"),
            whole("m10_rank0.pt") | {"m10_rank1.pt": TORCH_FILE[:900]},
            whole("m10_rank1.pt"),
        ),
        (whole("m9_loss0.5.pt", "optim9.pt"), whole("m10_loss0.4.pt"), whole("optim10.pt")),
        (whole("rank0/m9.pt", "rank1/m9.pt"), whole("rank0/m10.pt"), whole("rank1/m10.pt")),
        (whole("m9_shard0.pt", "m9_shard1.pt"), whole("m10_shard0.pt"), whole("m10_shard1.pt")),
        (whole("m9_1-of-2.pt", "m9_2-of-2.pt"), whole("m10_1-of-2.pt"), whole("m10_2-of-2.pt")),
        (whole("step9/r0.pt", "step9/r1.pt"), whole("step10/r0.pt"), whole("step10/r1.pt")),
        (
            in_step(1, CONFIGURED),
            in_step(2, CONFIGURED | {"config.json": b""}),
            in_step(2, CONFIGURED),
        ),
    ],
    ids=lambda files: min(files),
)
def test_delete_waits_until_the_new_step_is_finished(tvfs, local_root, memory_root, old, new, rest):
    new = new | {"log": b"x" * 200}
    make(memory_root, old | {"log": b""})
    make(local_root, new)
    assert "no whole step" in tvfs("sync", "--delete", local_root, memory_root).stderr
    assert contents(memory_root) == old | new
    make(local_root, rest)
    tvfs("sync", "--delete", local_root, memory_root)
    assert contents(memory_root) == new | rest


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((whole(old), whole(new)) for old, new in RENAMED[:3]),
        (whole("part-1.pt", "part-2.pt", "part-3.pt"), whole("part-1.pt")),
        (whole("best_9.pt", "model_9.pt"), whole("best_10.pt", "model_11.pt")),
        (whole("ema_8.pt", "model_8.pt", "model_9.pt"), whole("model_10.pt")),
        (whole("step9/ema.pt", "step9/m.pt", "step10/m.pt"), whole("step9/m.pt", "step10/m.pt")),
        (whole("step8/rank0.pt", "step8/rank1.pt", "step9/rank0.pt"), whole("step10/rank0.pt")),
        (whole("step9/m.pt", "step10/m.pt", "step10/ema.pt"), whole("step9/m.pt")),
    ],
    ids=lambda files: min(files),
)
def test_delete_follows_a_run_whose_files_change(tvfs, local_root, memory_root, old, new):
    make(memory_root, old)
    make(local_root, new)
    tvfs("sync", "--delete", local_root, memory_root)
    assert contents(memory_root) == new


@pytest.mark.parametrize("old", ["last.pt", "step_100.pt"])
@pytest.mark.parametrize("new", ["last.pt.tmp", "tmp.pt", "tmpa8x_k2q1", "tmpa8xk2q1q.pt"])
def test_a_folders_last_checkpoint_outlasts_a_temporary_file(
    tvfs, local_root, memory_root, old, new
):
    make(memory_root, whole(old) | {"log": b""})
    make(local_root, {new: TORCH_FILE[:2000], "log": b"x" * 200})
    assert "no whole step" in tvfs("sync", "--delete", local_root, memory_root).stderr
    assert contents(memory_root)[old] == TORCH_FILE
    make(local_root, whole("final.pt"))
    tvfs("sync", "--delete", local_root, memory_root)
    assert contents(memory_root) == contents(local_root)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("model_300/model.pt", "model_400/model.pt"),
        ("snapshot-3/model.pt", "snapshot-4/model.pt.tmp"),
        ("latest/model.pt", "latest.tmp/model.pt"),
        ("checkpoint-100/model.pt", "tmp/checkpoint-200/model.pt"),
        ("epoch3.pt", "final.pt"),
        ("last.pt", "last-v1.pt"),
    ],
)
def test_the_last_whole_checkpoint_outlasts_a_cut_one_of_any_name(
    tvfs, local_root, memory_root, old, new
):
    beside = whole("other/model.pt") | {"run/log": b""}
    make(memory_root, whole(f"run/{old}") | beside)
    make(local_root, {f"run/{new}": TORCH_FILE[:-9]} | beside)
    assert "no whole step" in tvfs("sync", "--delete", local_root, memory_root).stderr
    assert contents(memory_root)[f"run/{old}"] == TORCH_FILE
    tvfs("rm", "-r", f"{local_root}/run")
    make(local_root, whole(f"run/{new}".replace(".tmp", "")) | beside)
    tvfs("sync", "--delete", local_root, memory_root)
    assert contents(memory_root) == contents(local_root)


@pytest.mark.parametrize("name", ["last.ckpt", "checkpoint.pth.tar", "snapshot", "state.pkl"])
@pytest.mark.parametrize("content", [b"", TORCH_FILE[:900]], ids=len)
def test_a_cut_checkpoint_of_any_name_replaces_no_whole_one(
    tvfs, local_root, memory_root, name, content
):
    make(memory_root, {name: TORCH_FILE, "notes": b"a longer text"})
    make(local_root, new := {name: content, "notes": b"shorter"})
    assert "at the target stays" in tvfs("sync", local_root, memory_root, status=1).stderr
    assert contents(memory_root) == new | whole(name)


def test_the_last_whole_step_outlasts_any_number_of_others(tvfs, local_root, memory_root):
    make(memory_root, {"epoch1.pt": TORCH_FILE} | {f"epoch{n}.pt": b"" for n in range(2, 9)})
    make(local_root, {"epoch9.pt": b""})
    assert "epoch1.pt" in tvfs("sync", "--delete", local_root, memory_root).stderr
    assert contents(memory_root)["epoch1.pt"] == TORCH_FILE


def test_an_empty_state_file_does_not_replace_a_steps_own(tvfs, local_root, memory_root):
    make(memory_root, NEW_STEP)
    make(local_root, NEW_STEP | {STATE: b""})
    tvfs("sync", local_root, memory_root, status=1)
    assert contents(memory_root) == NEW_STEP


def test_a_new_epoch_may_start_at_a_lower_step(tvfs, local_root, memory_root):
    make(memory_root, {"epoch1_step900.pt": TORCH_FILE})
    make(local_root, new := {"epoch2_step100.pt": TORCH_FILE})
    tvfs("sync", "--delete", local_root, memory_root)
    assert contents(memory_root) == new


def test_delete_takes_what_is_numbered_but_is_no_step(tvfs, local_root, memory_root):
    make(memory_root, {"1/data.bin": b"1", "part-1.bin": b"1", "run1/model.pt": TORCH_FILE})
    make(local_root, new := {"2/data.bin": b"2", "part-2.bin": b"2", "run2/log": b""})
    tvfs("sync", "--delete", local_root, memory_root)
    assert contents(memory_root) == new


@pytest.mark.parametrize("content", [b"", TORCH_FILE[:900], TORCH_FILE[:-1]], ids=len)
def test_a_new_step_with_a_damaged_optimizer_is_reported(tvfs, local_root, memory_root, content):
    make(memory_root, OLD_STEP)
    make(local_root, in_step(2, without(NEW_STEP, OPTIMIZER) | {"optimizer.pt": content}))
    assert "optimizer.pt" in tvfs("sync", "--delete", local_root, memory_root, status=1).stderr
    assert contents(memory_root) == OLD_STEP | in_step(2, without(NEW_STEP, OPTIMIZER, STATE))


def test_delete_refuses_one_step_for_its_run(tvfs, local_root, memory_root):
    for root in (local_root, memory_root):
        make(root, run := OLD_STEP | in_step(2, NEW_STEP))
    tvfs("sync", "--delete", f"{local_root}/checkpoint-2", memory_root, status=1)
    assert contents(memory_root) == run


def test_delete_spares_the_only_optimizer_of_a_step(tvfs, local_root, memory_root):
    make(memory_root, NEW_STEP)
    make(local_root, without(NEW_STEP, OPTIMIZER))
    assert OPTIMIZER in tvfs("sync", "--delete", local_root, memory_root).stderr
    assert contents(memory_root) == NEW_STEP


@pytest.mark.parametrize("left", [1, 2])
def test_a_step_does_not_join_the_optimizer_of_another(tvfs, local_root, memory_root, left):
    make(memory_root, remains := {OPTIMIZER: trainers_step(left)[OPTIMIZER]})
    make(local_root, NEW_STEP)
    tvfs("sync", local_root, memory_root, "--exclude", OPTIMIZER, status=2 - left)
    assert contents(memory_root) == (remains if left == 1 else NEW_STEP)


@pytest.mark.parametrize("left", [1, 2])
def test_a_step_joins_only_its_own_unfinished_copy(tvfs, local_root, memory_root, left):
    make(memory_root, remains := without(trainers_step(left), STATE) | {"rng_state_1.pth": b"1"})
    make(local_root, NEW_STEP)
    tvfs("sync", local_root, memory_root, status=2 - left)
    assert contents(memory_root) == (remains if left == 1 else remains | NEW_STEP)


@pytest.mark.parametrize("left", [1, 2])
def test_no_clobber_finishes_only_a_copy_of_the_same_step(tvfs, local_root, memory_root, left):
    make(memory_root, remains := without(trainers_step(left), STATE))
    make(local_root, NEW_STEP)
    tvfs("cp", "-rn", f"{local_root}/.", memory_root)
    assert contents(memory_root) == (remains if left == 1 else NEW_STEP)


def one_file_step(step):
    return without(trainers_step(step), INDEX, FIRST, SECOND) | {
        "model.safetensors": model(step)[FIRST]
    }


@pytest.mark.parametrize("name", ["model.safetensors", OPTIMIZER])
def test_a_named_file_does_not_mix_two_steps(tvfs, tmp_path, memory_root, name):
    make(memory_root, old := one_file_step(1))
    for step in (1, 2):  # Before its first log line, every run has the same state file.
        make(f"{tmp_path}/{step}", one_file_step(step) | {STATE: old[STATE]})
    assert "delete it first" in tvfs("cp", tmp_path / f"2/{name}", memory_root, status=1).stderr
    with pytest.raises(tv.errors.FailedPreconditionError):
        require_replaceable(Location.of(f"{memory_root}/{name}"))
    tvfs("rm", f"{memory_root}/{name}")
    tvfs("cp", tmp_path / f"2/{name}", memory_root, status=1)
    tvfs("sync", tmp_path / "2", memory_root, "--include", name, status=1)
    tvfs("cp", tmp_path / f"1/{name}", memory_root)
    assert contents(memory_root) == old


def test_a_step_takes_a_named_config_and_further_files(tvfs, local_root, memory_root):
    make(memory_root, one_file_step(1))
    added = {"config.json": b"{}", "ema.safetensors": model(2)[FIRST]}
    make(local_root, one_file_step(2) | added)
    tvfs("cp", *(f"{local_root}/{name}" for name in added), memory_root)
    assert contents(memory_root) == one_file_step(1) | added


def test_a_step_is_replaced_without_its_arguments(tvfs, local_root, memory_root):
    for root, step in ((memory_root, 1), (local_root, 2)):
        make(root, trainers_step(step) | {"training_args.bin": b"1"})
    tvfs("sync", local_root, memory_root, "--exclude", "training_args.bin")
    assert contents(memory_root) == NEW_STEP | {"training_args.bin": b"1"}
