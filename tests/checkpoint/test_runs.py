"""A run's metrics, the checkpoints kept beside its latest, and rolling it back."""

import math
import os
import shutil
import time

import ml_dtypes
import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.base import native
from tensorvfs.checkpoint import tools
from tensorvfs.checkpoint.formats.tensorflow import messages
from tensorvfs.checkpoint.formats.tensorflow.remarks import read_remarks
from tensorvfs.checkpoint.formats.tensorflow.table import build_table, read_table
from tensorvfs.checkpoint.model import dtypes
from tensorvfs.checkpoint.model.finiteness import Finiteness, finiteness
from tensorvfs.checkpoint.runs import last_checkpoints
from tensorvfs.checkpoint.training import retention
from tensorvfs.checkpoint.training.rotation import Rotation
from tensorvfs.checkpoint.training.run_log import read_log
from tests.support.stores import read, write

NAN, INF = math.nan, math.inf
LOSS = tv.Best("loss")


def train(folder, losses):
    """Save each step with its loss. The weights equal the loss."""
    for step, loss in losses.items():
        folder.save_state(
            {"w": np.full(2, float(loss)), "step": step}, step, metrics={"loss": loss}
        )
    return folder


def on_disk(root):
    names = tv.gfile.listdir(str(root))
    return sorted(int(name[5:-6]) for name in names if name.endswith(".index"))


def numbers(folder):
    saves = folder.history()
    assert folder.checkpoints == [each.prefix for each in saves]
    return [each.number for each in saves]


def diverged(root, max_to_keep=4, **settings):
    folder = tv.CheckpointDirectory(root, max_to_keep, **settings)
    return train(folder, {200: 3, 300: 2, 400: NAN, 500: NAN, 600: NAN})


# Metrics


@pytest.mark.parametrize("background", [False, True])
def test_history_has_each_save_with_its_metrics(root, background):
    folder, start = tv.CheckpointDirectory(root), time.time()
    assert folder.history() == [] and folder.best_checkpoint is None
    metrics = {"loss": np.array(0.25), "tokens": 2**53, 'a b\n"é': -INF}
    folder.save({"w": np.ones(2)}, 10, metrics=metrics, background=background)
    metrics["loss"][...] = 9
    folder.save({"w": np.float32([1, INF])}, background=background)
    first, second = folder.history()
    assert (first.number, first.prefix, first.is_finite) == (10, f"{root}/ckpt-10", True)
    assert first.metrics == {"loss": 0.25, "tokens": 2**53, 'a b\n"é': -INF}
    assert (second.number, second.metrics, second.is_finite) == (11, {}, False)
    assert start <= first.time <= second.time <= time.time()
    assert list(tv.load_checkpoint(first.prefix)) == ["w"]


def test_a_metric_may_be_any_frameworks_scalar(tmp_path, tf):
    torch = pytest.importorskip("torch")
    metrics = {
        "torch": torch.tensor(0.5, dtype=torch.bfloat16, requires_grad=True),
        "tf": tf.constant(0.5),
        "variable": tf.Variable([0.5]),
        "bfloat16": ml_dtypes.bfloat16(0.5),
    }
    tv.CheckpointDirectory(tmp_path).save({"w": 1}, metrics=metrics)
    assert tv.CheckpointDirectory(tmp_path).history()[0].metrics == dict.fromkeys(metrics, 0.5)


@pytest.mark.parametrize(
    "metrics",
    [0.4, [("a", 1)], {"": 1}, {1: 1}, {"\ud800": 1}]
    + [{"a": each} for each in ("0.4", None, 1j, np.ones(2), np.array("1"), {"b": 1}, 10**400)],
    ids=lambda metrics: ascii(metrics)[:30],
)
def test_bad_metrics_are_refused_before_anything_is_written(tmp_path, metrics):
    with pytest.raises(errors.InvalidArgumentError, match="metric"):
        tv.CheckpointDirectory(tmp_path).save({"w": 1}, metrics=metrics, background=True)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    "make",
    [
        lambda: tv.Best("loss", "lowest"),
        lambda: tv.Best("loss", count=0),
        lambda: tv.Best(""),
        lambda: tv.CheckpointDirectory("run", keep_best="loss"),
        lambda: tv.CheckpointDirectory("run", keep_every=0),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(errors.InvalidArgumentError):
        make()


def test_metrics_go_with_a_copy_of_the_checkpoint(tmp_path):
    train(tv.CheckpointDirectory(tmp_path / "run"), {7: 0.5})
    for _ in range(2):  # The second copy takes another shard count, and so another header.
        tools.copy_checkpoint(tmp_path / "run/ckpt-7", tmp_path / "copy/ckpt-8")
        (save,) = tv.CheckpointDirectory(tmp_path / "copy").history()
        assert (save.number, save.metrics, save.is_finite) == (8, {"loss": 0.5}, True)


# NaN and Inf

FLOATS = [each for each in dtypes.BY_NAME.values() if each.is_floating or each.is_complex]


@pytest.mark.parametrize("has_kernels", [True, False])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.sweep(8)
def test_every_kind_of_value_is_told_apart_at_every_place(dtype, has_kernels, monkeypatch):
    if not has_kernels:
        monkeypatch.setattr(native, "kernels", None)
    width = dtype.size // (2 if dtype.is_complex else 1)
    random, bits = np.random.default_rng(0), 8 * width
    tops = np.arange(1 << min(bits, 12), dtype=np.uint64) << np.uint64(max(bits - 12, 0))
    patterns = np.unique(np.concatenate([tops - np.uint64(1), tops, tops + np.uint64(1)]))
    for pattern in patterns.astype(f"u{width}"):
        words = np.zeros(2 * random.integers(1, 150), pattern.dtype)
        words[random.integers(len(words))] = pattern
        with np.errstate(all="ignore"):
            total = words.view(dtype.dtype).astype(np.complex128).sum()
        nan, inf = (test(total.real) or test(total.imag) for test in (math.isnan, math.isinf))
        assert finiteness(dtype, words.view(np.uint8).data) == (2 if nan else inf), hex(pattern)


@pytest.mark.parametrize("limit", [None, 1 << 20])
def test_a_save_records_which_tensors_hold_nan_or_inf(tmp_path, limit):
    large = np.zeros(700_000, np.float32)
    tensors = {name: large.copy() for name in ("fine", "inf", "inf first", "nan first")}
    tensors["inf"][-1], tensors["inf first"][[0, -1]] = -INF, (INF, NAN)
    tensors["nan first"][[0, -1]] = NAN, INF
    tensors |= {"ones": np.full(4, -1, np.int32), "text": "nan", "empty": np.zeros(0)}
    tensors["swapped"] = np.array([[1, NAN], [2, 3]], ">f8").T
    prefix = tv.CheckpointDirectory(tmp_path, max_shard_size=limit).save(tensors)
    expected = dict.fromkeys(("inf first", "nan first", "swapped"), Finiteness.NAN)
    assert read_remarks(read(f"{prefix}.index")).non_finite == expected | {"inf": Finiteness.INF}
    assert np.isnan(tv.load_variable(prefix, "swapped")[1, 0])


def test_values_that_another_writer_stored_are_not_called_finite(tmp_path):
    folder = train(tv.CheckpointDirectory(tmp_path), {1: 0.5, 2: 0.5})
    tv.save_checkpoint(tmp_path / "ckpt-1", {"w": NAN})
    keys, values = read_table(read(f"{tmp_path}/ckpt-2.index"))
    entry = messages.parse("Entry", values.pop())
    entry.crc32c += 1
    rows = zip(keys, [*values, entry.SerializeToString()], strict=True)
    (tmp_path / "ckpt-2.index").write_bytes(build_table(list(rows)))
    found = [(each.metrics, each.is_finite) for each in folder.history()]
    assert found == [({}, None), ({"loss": 0.5}, None)]


# Keeping


@pytest.mark.sweep(2)
def test_the_best_and_the_periodic_are_kept_across_restarts(root):
    settings = {"keep_best": tv.Best("loss", count=2), "keep_every": 4}
    for step, loss in enumerate([5, 1, 3, 9, 2, NAN, -INF, 8, 2, 7, 6], 1):
        folder = train(tv.CheckpointDirectory(root, 2, **settings), {step: loss})
    assert numbers(folder) == on_disk(root) == [2, 4, 5, 8, 10, 11]
    assert (
        folder.best_checkpoint == tv.CheckpointDirectory(root).best_checkpoint == f"{root}/ckpt-2"
    )
    assert folder.load_state(number=5)["step"] == 5 and folder.load_state()["step"] == 11
    with pytest.raises(errors.NotFoundError, match="no checkpoint 3; the folder has 11, 10, 8, 5"):
        folder.load_state(number=3)


@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_nan_is_never_the_best(tmp_path, mode):
    folder = tv.CheckpointDirectory(tmp_path, 1, keep_best=tv.Best("loss", mode))
    assert train(folder, {1: NAN, 2: INF, 3: -INF}).best_checkpoint is None
    train(folder, {4: 1, 5: NAN})
    folder.save({"w": NAN}, 6, metrics={"loss": 0 if mode == "min" else 2})
    folder.save({"w": 0.0}, 7)
    assert folder.best_checkpoint == f"{tmp_path}/ckpt-4" and on_disk(tmp_path) == [4, 7]


@pytest.mark.parametrize("constant", [NAN, -INF])
def test_a_model_that_always_holds_nan_or_inf_has_a_best(tmp_path, constant):
    folder = tv.CheckpointDirectory(tmp_path, 1, keep_best=LOSS)
    for loss in (2, 1, 3):
        folder.save({"mask": constant}, metrics={"loss": loss})
    assert on_disk(tmp_path) == [2, 3]


def test_other_settings_do_not_delete_what_earlier_ones_kept(tmp_path):
    train(tv.CheckpointDirectory(tmp_path, 1, keep_best=LOSS, keep_every=2), {1: 1, 2: 2, 3: 3})
    train(tv.CheckpointDirectory(tmp_path, 1), {4: 4, 5: 5})
    assert on_disk(tmp_path) == [1, 2, 5]
    train(tv.CheckpointDirectory(tmp_path, 1, keep_best=tv.Best("loss", "max")), {6: 9, 7: 0})
    assert on_disk(tmp_path) == [1, 2, 6, 7]
    with pytest.raises(errors.InvalidArgumentError, match="by max 'loss' and min 'loss'"):
        _ = tv.CheckpointDirectory(tmp_path).best_checkpoint
    train(tv.CheckpointDirectory(tmp_path, 1, keep_best=LOSS), {8: 8})
    assert on_disk(tmp_path) == [2, 6, 7, 8]


def test_a_rule_that_comes_later_ranks_the_earlier_saves(tmp_path):
    train(tv.CheckpointDirectory(tmp_path), {1: 3, 2: 1, 3: 2, 4: 4})
    train(tv.CheckpointDirectory(tmp_path, 1, keep_best=LOSS, keep_every=3), {5: 5})
    assert on_disk(tmp_path) == [2, 3, 5]


def test_a_best_whose_index_cannot_be_read_is_not_deleted(tmp_path):
    folder = train(tv.CheckpointDirectory(tmp_path, 1, keep_best=LOSS), {1: 1, 2: 2})
    index = (tmp_path / "ckpt-1.index").read_bytes()
    (tmp_path / "ckpt-1.index").write_bytes(index[:-1])
    assert train(folder, {3: 3}).best_checkpoint == f"{tmp_path}/ckpt-1"
    (tmp_path / "ckpt-1.index").write_bytes(index)
    assert train(folder, {4: 4}).best_checkpoint == f"{tmp_path}/ckpt-1"
    assert on_disk(tmp_path) == [1, 4]


def test_a_save_that_another_job_is_pruning_already_does_not_list_itself(tmp_path, monkeypatch):
    folder, add = train(tv.CheckpointDirectory(tmp_path), {1: 1}), Rotation.add

    def add_late(*arguments):
        monkeypatch.setattr(Rotation, "add", add)
        monkeypatch.setattr(Rotation, "_delete", lambda *arguments: None)  # It has yet to delete.
        train(tv.CheckpointDirectory(tmp_path, 1), {3: 3})
        add(*arguments)

    monkeypatch.setattr(Rotation, "add", add_late)
    assert numbers(train(folder, {2: 2})) == [3] and on_disk(tmp_path) == [1, 2, 3]
    with pytest.raises(errors.NotFoundError):
        folder.roll_back(2)


def test_a_number_that_is_saved_again_is_ranked_again(tmp_path):
    folder = train(tv.CheckpointDirectory(tmp_path, 2, keep_best=LOSS), {1: 2, 2: 1})
    train(folder, {2: 5, 3: 3, 4: 4})
    assert on_disk(tmp_path) == [1, 3, 4]


def test_a_misspelt_metric_is_told_once_checkpoints_are_deleted(tmp_path):
    folder = train(tv.CheckpointDirectory(tmp_path, 1, keep_best=tv.Best("los")), {1: 1})
    with pytest.warns(UserWarning, match="the metric 'los', only loss"):
        train(folder, {2: 2})


def test_each_index_is_read_for_its_metrics_once(tmp_path, monkeypatch):
    reads = []
    monkeypatch.setattr(
        retention, "read_remarks", lambda index: reads.append(1) or read_remarks(index)
    )
    train(
        tv.CheckpointDirectory(tmp_path, 1, keep_best=LOSS, keep_every=2),
        dict(enumerate(range(20))),
    )
    assert len(reads) == 20


# Rolling back


@pytest.mark.sweep(2)
def test_a_rollback_protects_its_step_and_pruning_takes_the_later_ones_first(root):
    assert diverged(root).roll_back(300) == f"{root}/ckpt-300"
    folder = tv.CheckpointDirectory(root, 3)
    assert folder.latest_checkpoint == tv.latest_checkpoint(root) == f"{root}/ckpt-300"
    assert folder.load_state()["step"] == 300 and folder.load_state(number=500)["step"] == 500
    assert numbers(folder) == [300] and on_disk(root) == [300, 400, 500, 600]
    train(folder, {350: 2})
    assert on_disk(root) == [300, 350, 600]
    train(folder, {450: 2, 550: 2, 650: 2})
    assert numbers(folder) == on_disk(root) == [300, 450, 550, 650]
    assert b"sets-aside" not in read(f"{root}/checkpoint")


def test_an_average_does_not_see_what_was_set_aside(tmp_path):
    folder = diverged(tmp_path, None)
    folder.roll_back(300)
    assert train(folder, {700: 1}).save_state({"w": np.zeros(2), "step": 0}).endswith("-701")
    assert [each[-3:] for each in last_checkpoints(tmp_path, 4)] == ["200", "300", "700", "701"]
    with pytest.raises(errors.InvalidArgumentError, match="set aside, it has 4 checkpoints, not 5"):
        last_checkpoints(tmp_path, 5)


def test_an_average_passes_over_a_step_that_was_deleted_by_hand(root):
    folder = train(tv.CheckpointDirectory(f"{root}/run"), {1: 1, 2: 2, 3: 9, 4: 4})
    for uri in tv.gfile.glob(f"{root}/run/ckpt-3.*"):
        tv.gfile.remove(uri)
    with pytest.warns(UserWarning, match="lists ckpt-3, which is not there"):
        assert (
            tools.average(folder.directory, f"{root}/a", last=2).sources == folder.checkpoints[1:]
        )
        with pytest.raises(errors.InvalidArgumentError, match="3 checkpoints, not 4"):
            tools.average(folder.directory, f"{root}/b", last=4)
    assert list(tv.load_variable(f"{root}/a", "w")) == [3, 3]
    tv.gfile.remove(f"{root}/run/ckpt-4.index")
    with pytest.raises(errors.NotFoundError, match="names the checkpoint 'ckpt-4', which is not"):
        tools.average(folder.directory, f"{root}/b", last=2)


def test_an_average_goes_by_the_numbers_without_a_state_file(tmp_path):
    folder = train(tv.CheckpointDirectory(tmp_path / "run"), {8: 1, 9: 2, 10: 3})
    (tmp_path / "run/checkpoint").unlink()
    assert tools.average(folder.directory, tmp_path / "a", last=2).sources == folder.checkpoints[1:]


def test_an_average_does_not_mix_two_series_whose_names_have_digits(tmp_path):
    for name in ("gpt2", "gpt2-ema"):
        train(tv.CheckpointDirectory(tmp_path / "run", checkpoint_name=name), {1: 1})
    with pytest.raises(errors.InvalidArgumentError, match="several series: gpt2-1, gpt2-ema-1"):
        tools.average(tmp_path / "run", tmp_path / "mean", last=2)


@pytest.mark.sweep(2)
def test_the_same_numbers_can_be_saved_again(root):
    folder = diverged(root, keep_best=LOSS, keep_every=500)
    folder.roll_back(300)
    train(folder, {400: 1})
    assert numbers(folder) == [300, 400] and on_disk(root) == [300, 400, 500, 600]
    train(folder, {500: 4, 600: 5, 700: 6, 800: 7, 900: 8})
    assert on_disk(root) == [300, 400, 500, 600, 700, 800, 900]
    train(folder, {1000: 0})
    assert numbers(folder) == on_disk(root) == [300, 500, 700, 800, 900, 1000]
    assert all(each.is_finite for each in folder.history())


def test_what_was_set_aside_is_neither_the_best_nor_kept(tmp_path):
    folder = tv.CheckpointDirectory(tmp_path, 2, keep_best=LOSS, keep_every=2)
    train(folder, {1: 2, 2: 1}).roll_back(1)
    assert folder.best_checkpoint == tv.CheckpointDirectory(tmp_path).best_checkpoint
    assert folder.best_checkpoint == f"{tmp_path}/ckpt-1"
    assert on_disk(train(folder, {3: 3}).directory) == [1, 3]


def test_saving_its_number_again_leaves_a_step_protected(tmp_path):
    folder = diverged(tmp_path)
    folder.roll_back(300)
    (restarted := tv.CheckpointDirectory(tmp_path, 1)).load_state()
    train(restarted, {300: 2, 301: 2})
    assert on_disk(tmp_path) == [300, 301]


def test_a_rollback_can_be_undone_without_undoing_an_earlier_one(tmp_path):
    folder = diverged(tmp_path, None, keep_every=100)
    folder.roll_back(300)
    train(folder, {700: 1, 800: 1, 900: 1}).roll_back(200)
    assert numbers(train(folder, {250: 1})) == [200, 250]
    folder.roll_back(800)
    assert numbers(folder) == [200, 300, 700, 800]
    train(tv.CheckpointDirectory(tmp_path, 1), {1001: 1})
    assert on_disk(tmp_path) == [200, 300, 700, 800, 1001]


def test_a_rollback_sets_aside_what_a_job_went_back_from_by_itself(tmp_path):
    with pytest.warns(UserWarning, match="ckpt-400 is saved after ckpt-600"):
        folder = train(diverged(tmp_path, None), {400: 1})
    folder.roll_back(400)
    assert numbers(folder) == [200, 300, 400]


def test_a_step_that_was_made_the_latest_by_hand_is_not_the_next_to_be_pruned(tmp_path):
    folder, state = diverged(tmp_path), tmp_path / "checkpoint"
    state.write_text(state.read_text().replace("ckpt-600", "ckpt-300", 1))
    assert numbers(train(folder, {350: 1, 700: 1})) == [600, 300, 350, 700]


def test_rolling_back_again_changes_nothing(tmp_path):
    diverged(tmp_path).roll_back(300)
    before = (tmp_path / "checkpoint").stat()
    tv.CheckpointDirectory(tmp_path).roll_back(300)
    assert (tmp_path / "checkpoint").stat().st_ino == before.st_ino


def test_a_rollback_waits_for_a_background_save(tmp_path):
    folder = diverged(tmp_path, None)
    folder.save({"w": np.zeros(1 << 20)}, 700, background=True)
    folder.roll_back(300)
    assert numbers(folder) == [200, 300] and on_disk(tmp_path)[-1] == 700


def test_only_a_whole_checkpoint_can_be_rolled_back_to(tmp_path):
    folder = diverged(tmp_path)
    (tmp_path / "ckpt-300.data-00000-of-00001").unlink()
    (tmp_path / "ckpt-400.index").write_bytes(b"damaged")
    before = (tmp_path / "checkpoint").read_bytes()
    for number, fault in {200: "no checkpoint", 300: "lacks ckpt-300.data", 400: "index"}.items():
        with pytest.raises(errors.OpError, match=fault):
            folder.roll_back(number)
    assert (tmp_path / "checkpoint").read_bytes() == before


def test_a_rollback_leaves_another_name_alone(tmp_path):
    other = train(tv.CheckpointDirectory(tmp_path, 2, checkpoint_name="ema"), {350: 1, 650: 1})
    diverged(tmp_path).roll_back(300)
    assert numbers(train(other, {750: 1})) == [650, 750]
    assert numbers(tv.CheckpointDirectory(tmp_path)) == [300]


def test_a_folder_without_a_state_file_can_be_rolled_back(tmp_path):
    folder = diverged(tmp_path, None)
    (tmp_path / "checkpoint").unlink()
    folder.roll_back(300)
    train(tv.CheckpointDirectory(tmp_path, 1), {550: 1, 650: 1})
    assert numbers(folder) == [300, 650] and on_disk(tmp_path) == [200, 300, 400, 500, 600, 650]


def test_an_unlisted_checkpoint_is_not_taken_for_a_killed_save_after_a_rollback(tmp_path):
    folder = diverged(tmp_path)
    tv.save_checkpoint(tmp_path / "ckpt-450", {"w": 1})
    folder.roll_back(300)
    train(tv.CheckpointDirectory(tmp_path, 1), {310: 1, 460: 1, 700: 1, 800: 1})
    assert on_disk(tmp_path) == [300, 450, 800]


@pytest.mark.parametrize("how", ["copytree", "sync", "sync --delete"])
def test_a_backup_goes_on_as_the_run_would(tmp_path, how):
    run, backup = tmp_path / "run", tmp_path / "backup"

    def back_up():
        if how == "copytree":
            shutil.copytree(run, backup, dirs_exist_ok=True)
        else:
            tv.transfer.sync(run, backup, delete="--delete" in how)

    folder = diverged(run, keep_best=LOSS)
    back_up()
    folder.roll_back(300)
    train(tv.CheckpointDirectory(run, 1, keep_best=LOSS), {400: 1})
    back_up()
    restored = tv.CheckpointDirectory(backup, 1)
    ours, theirs = (
        [(e.number, e.time, e.metrics) for e in f.history()] for f in (restored, folder)
    )
    assert ours == theirs and restored.load_state()["w"][0] == 1
    assert numbers(train(restored, {550: 2, 650: 2})) == [300, 400, 650]
    assert restored.best_checkpoint == f"{backup}/ckpt-400"


# TensorFlow


def test_tensorflows_manager_takes_over_and_spares_what_was_kept(tf, tmp_path):
    variable = tf.Variable([0.0, 0.0])
    checkpoint, run = tf.train.Checkpoint(v=variable), tmp_path / "run"
    folder = tv.CheckpointDirectory(run, 3, keep_best=LOSS, keep_every=20)
    for step, loss in {10: 1, 20: 5, 30: 4, 40: 3, 50: NAN, 70: NAN}.items():
        variable.assign([step, loss])
        written = tv.load_checkpoint(checkpoint.write(str(tmp_path / "scratch")))
        folder.save(written, step, metrics={"loss": loss})
    folder.roll_back(40)

    manager = tf.train.CheckpointManager(checkpoint, str(run), max_to_keep=2)
    assert manager.restore_or_initialize() == str(run / "ckpt-40")
    assert list(variable.numpy()) == [40, 3]
    assert np.isnan(tf.train.load_variable(str(run / "ckpt-50"), "v/.ATTRIBUTES/VARIABLE_VALUE")[1])
    manager.save(41)
    assert on_disk(run) == [10, 20, 40, 41]

    folder.save({"v": 1}, 42, metrics={"loss": 4})
    found = [(each.number, each.metrics, each.is_finite) for each in folder.history()]
    assert found == [(40, {"loss": 3}, True), (41, {}, None), (42, {"loss": 4}, True)]
    assert on_disk(run) == [10, 20, 40, 41, 42]


@pytest.mark.parametrize("is_note_left", [False, True])
def test_a_pruned_step_that_is_put_back_stays(minio_root, monkeypatch, is_note_left):
    if is_note_left:  # As by a kill, or by an earlier release.
        monkeypatch.setattr(Rotation, "_forget_notes", lambda *_: None)
    folder = tv.CheckpointDirectory(minio_root, 2)
    folder.save({"w": 1})
    files = {uri: read(uri) for uri in tv.gfile.glob(f"{minio_root}/ckpt-1.*")}
    for value in (2, 3):
        folder.save({"w": value})
    time.sleep(1.1 * is_note_left)  # A store tells a file's time in whole seconds.
    for uri, content in files.items():
        write(uri, content)
    if not is_note_left:  # As a copy of the folder does, which brings the state file last.
        write(f"{minio_root}/checkpoint", read(f"{minio_root}/checkpoint"))
    folder.save({"w": 4})
    assert tv.load_variable(folder.roll_back(1), "w") == 1


def test_a_job_that_starts_from_scratch_cannot_replace_the_best(tmp_path):
    folder = tv.CheckpointDirectory(tmp_path, 1, keep_best=LOSS)
    for step, loss in ((1, 0.1), (2, 0.5), (2, 0.6)):
        folder.save({"w": loss}, step, metrics={"loss": loss})
    with pytest.raises(errors.FailedPreconditionError, match=r"kept under this number \(best"):
        folder.save({"w": 2.0}, 1, metrics={"loss": 2.0})
    assert tv.load_variable(folder.best_checkpoint, "w") == 0.1


def test_a_best_that_has_lost_a_shard_does_not_push_out_the_next_best(tmp_path):
    folder = tv.CheckpointDirectory(tmp_path, 1, keep_best=LOSS)
    for loss in (0.1, 0.2, 0.3):
        folder.save({"w": loss}, metrics={"loss": loss})
        (tmp_path / "ckpt-1.data-00000-of-00001").unlink(missing_ok=True)
    assert numbers(folder) == [1, 2, 3]


def test_a_mask_of_inf_in_every_step_is_not_where_a_run_went_bad(tmp_path):
    folder = tv.CheckpointDirectory(tmp_path)
    for value in (1.0, 2.0, INF, NAN):
        folder.save({"w": value, "mask": -INF})
    assert read_log(tmp_path).first_bad.number == 3
