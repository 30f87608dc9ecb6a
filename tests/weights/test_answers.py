"""``verify``, ``stats`` and ``diff`` cover all that they are given, and say when they cannot."""

import argparse
import copy
import io
import json
import os
import resource
import shutil

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tools
from tensorvfs.checkpoint.tools import ValueDifference
from tests.checkpoint import crafting
from tests.checkpoint.test_commands import ckpt
from tests.support.command import tvfs
from tests.support.stores import upload, write
from tests.weights.samples import FIXTURES

torch = pytest.importorskip("torch", reason="PyTorch writes the files")

MOMENT = "optimizer.pt/state/0/exp_avg"
FILES = ["model.safetensors.index.json", "optimizer.pt", "rng_state.pth", "scheduler.pt"]


def trainer_folder(folder, moment=1.0, epoch=7):
    weights = {"a": np.ones(100), "b": np.ones(100)}
    tv.save_checkpoint(folder / "model.safetensors", weights, max_shard_size=800)
    state = {0: {"exp_avg": torch.full((9999,), moment)}}
    torch.save({"state": state, "param_groups": [{"lr": 0.1}]}, folder / "optimizer.pt")
    torch.save({"last_epoch": epoch}, folder / "scheduler.pt")
    torch.save({"numpy": np.random.RandomState(0).get_state()}, folder / "rng_state.pth")
    (folder / "config.json").write_text("{}")
    return folder


@pytest.fixture
def folder(tmp_path):
    return trainer_folder(tmp_path / "checkpoint-500")


def names_of(uris):
    return [uri.rpartition("/")[2] for uri in uris]


@pytest.mark.sweep(2)
def test_a_folder_stands_for_every_weights_file_in_it(folder, root):
    upload(folder, root := f"{root}/checkpoint-500")
    assert names_of(tools.verify(root).files) == names_of(tools.stats(root).files) == FILES
    assert names_of(tools.diff(root, folder).files) == FILES * 2
    names = [each.name for each in tools.stats(root).tensors]
    assert names == ["a", "b", MOMENT, "rng_state.pth/numpy/1"]
    for arguments in (["verify", root], ["stats", root], ["diff", root, folder]):
        assert all(f"read {root}/{name}\n" in ckpt(*arguments) for name in FILES)


def test_findings_beside_the_model_are_findings(folder, tmp_path):
    other = trainer_folder(tmp_path / "other", moment=np.nan, epoch=9)
    assert f"first in {MOMENT}" in ckpt("stats", other, status=1)
    compared = tools.diff(folder, other)
    assert [each.name for each in compared.differences] == [MOMENT]
    assert compared.values == [ValueDifference("scheduler.pt/last_epoch", "7", "9")]
    assert "last_epoch" in compared.to_html()
    assert tools.diff(folder, other, exclude=["optimizer.pt", "scheduler.pt"]).ok
    assert tools.diff(folder, other / "model.safetensors").ok

    crafting.flip(other / "optimizer.pt", 20_000)
    (damage,) = tools.verify(other).damage
    assert (damage.kind, damage.tensor) == ("flipped bits", MOMENT)
    assert names_of(tools.verify(other, include="a").files) == FILES[:1]


@pytest.mark.filterwarnings("ignore:not examined")
def test_a_file_that_does_not_open_is_named_and_the_rest_is_read(folder):
    os.truncate(folder / "optimizer.pt", 1000)
    (damage,) = ckpt("verify", folder, "--json", status=1)["damage"]
    assert (damage["kind"], damage["file"]) == ("truncated", str(folder / "optimizer.pt"))
    assert ckpt("stats", folder, "--json", status=3)["unexamined"] == ["optimizer.pt"]
    assert "1 not examined" in ckpt("diff", folder, folder, status=3)
    for arguments in (["verify", folder], ["stats", folder], ["diff", folder, folder]):
        ckpt(*arguments, "--exclude", "optimizer.pt")


def test_damage_to_the_model_hides_no_other(folder):
    next(folder.glob("model-00002*")).unlink()
    os.truncate(folder / "optimizer.pt", 1000)
    assert [each.kind for each in tools.verify(folder).damage] == ["missing shard", "truncated"]


def test_a_file_in_only_one_folder_is_one_difference(folder, tmp_path):
    (other := shutil.copytree(folder, tmp_path / "other")).joinpath("optimizer.pt").unlink()
    (difference,) = tools.diff(folder, other).differences
    assert (difference.name, difference.status) == ("optimizer.pt", "only in first")


def test_a_pipeline_s_folders_are_covered_and_a_run_s_older_checkpoints_are_not(tmp_path):
    for name in ("unet", "vae", "checkpoint-100", ".cache"):
        tv.save_checkpoint(tmp_path / name / "model.safetensors", {"w": np.ones(2)})
    (tmp_path / "model_index.json").write_text("{}")
    names = [each.name for each in tools.stats(tmp_path).tensors]
    assert names == ["unet/model.safetensors/w", "vae/model.safetensors/w"]


def test_a_run_stands_for_all_of_its_last_step_and_for_no_other(tmp_path):
    trainer_folder(tmp_path / "step_9", moment=np.nan)
    trainer_folder(tmp_path / "step_10")
    assert tools.stats(tmp_path).files == [f"{tmp_path}/step_10/{name}" for name in FILES]
    assert MOMENT in {each.name for each in tools.stats(tmp_path).tensors}


@pytest.mark.filterwarnings("ignore:.*passed over")
@pytest.mark.parametrize("other", ["config.json", "text/_METADATA", "500/optimizer.pt"])
def test_a_folder_of_parts_needs_no_index_unless_it_holds_something_else(other, tmp_path):
    for name in ("unet", "vae"):
        tv.save_checkpoint(tmp_path / name / "model.safetensors", {"w": np.ones(2)})
    write(f"{tmp_path}/scheduler/scheduler_config.json", b"{}")
    assert ckpt("verify", tmp_path, "--json")["tensors"] == 2
    write(f"{tmp_path}/{other}", b"{}")
    assert "no TensorFlow checkpoint" in ckpt("verify", tmp_path, status=3)


@pytest.mark.filterwarnings("ignore:not examined")
@pytest.mark.parametrize(
    "left", [[], ["config.json"], ["config.json", "model-00001-of-00002.safetensors"]]
)
def test_a_pipeline_that_lacks_the_weights_of_a_part_is_not_ok(left, tmp_path, memory_root):
    parts = {name: ["diffusers", "Class"] for name in ("unet", "vae", "scheduler")}
    index = parts | {"_class_name": "Pipeline", "safety_checker": [None, None], "flag": True}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    for name in ("unet", "vae"):
        weights = {"a": np.ones(100), "b": np.ones(100)}
        tv.save_checkpoint(tmp_path / name / "model.safetensors", weights, max_shard_size=800)
        (tmp_path / name / "config.json").write_text("{}")
    write(f"{tmp_path}/scheduler/scheduler_config.json", b"{}")
    upload(tmp_path, root := f"{memory_root}/pipeline")
    assert tools.verify(root).ok

    for name in {*tv.gfile.listdir(f"{root}/unet")} - {*left}:
        tv.gfile.remove(f"{root}/unet/{name}")
    (damage,) = tools.verify(root).damage
    assert (damage.kind, damage.file) == ("missing shard", f"{root}/unet")
    assert tools.stats(root).unexamined == ["unet"]
    assert not tools.diff(root, root).ok
    assert tools.verify(root, exclude="unet").ok


@pytest.mark.parametrize("content", ['{"vae": ["diffusers", "Auto', "[]"])
def test_a_pipeline_s_damaged_index_is_a_finding(content, tmp_path):
    tv.save_checkpoint(tmp_path / "vae/model.safetensors", {"w": np.ones(2)})
    (tmp_path / "model_index.json").write_text(content)
    (damage,) = tools.verify(tmp_path).damage
    assert (damage.kind, damage.file) == ("bad index", str(tmp_path / "model_index.json"))


@pytest.mark.slow
def test_a_folder_may_have_more_files_than_can_be_open(tmp_path):
    for number in range(150):
        np.savez(tmp_path / f"{number}.npz", w=np.ones(2))

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    for arguments in (["verify", tmp_path], ["stats", tmp_path], ["diff", tmp_path, tmp_path]):
        assert "150 tensors" in tvfs("ckpt", *arguments, check=0, preexec_fn=limit).stdout


@pytest.mark.parametrize("left", [["training_args.bin"], ["training_args.bin", "optimizer.pt"]])
def test_a_folder_that_has_lost_its_model_is_not_ok(left, tmp_path):
    for name in left:
        torch.save({"moment": torch.ones(2)}, tmp_path / name)
    for tool in (tools.verify, tools.stats, lambda path: tools.diff(path, path)):
        with pytest.raises(errors.NotFoundError, match=r"no .*model.*training_args\.bin"):
            tool(tmp_path)


def test_nothing_is_never_ok(tmp_path):
    torch.save({}, empty := tmp_path / "empty.pt")
    full = FIXTURES / "training.pt"
    words = tv.save_checkpoint(tmp_path / "words", {"words": np.array([b"a"], object)})
    for arguments in (
        *(["verify", empty], ["stats", empty], ["diff", empty, empty], ["stats", words]),
        *([*each, "--exclude", "*"] for each in (["verify", full], ["diff", full, full])),
    ):
        assert ckpt(*arguments, "--json", status=3)["ok"] is False
        assert "no" in ckpt(*arguments, status=3).splitlines()[-1]
    assert "nothing was examined" in tools.stats(empty).to_html()
    assert "holds no tensors" in ckpt("convert", empty, tmp_path / "out.safetensors", status=1)


def test_a_question_that_cannot_be_answered_exits_with_3_and_still_prints_json(tmp_path):
    (pointer := tmp_path / "model.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    torch.save({"w": torch.ones(2), "s": torch.eye(2).to_sparse()}, sparse := tmp_path / "s.pt")
    for path in (pointer, sparse, tmp_path / "missing"):
        for arguments in (["verify", path], ["stats", path], ["diff", path, path]):
            assert ckpt(*arguments, "--json", status=3)["ok"] is False


def saved(value, name, **options):
    torch.save({"w": torch.ones(2)} | value, buffer := io.BytesIO(), **options)
    write(uri := f"memory://answers/{name}.pt", buffer.getvalue())
    return uri


@pytest.mark.parametrize(
    ("one", "two", "expected"),
    [
        (7, 9, ("v", "7", "9")),
        (np.float32(0.5), np.float32("nan"), ("v", "0.5", "nan")),
        ({"a": None}, {}, ("v/a", "None", None)),
        ([{"lr": 0.1}], [{"lr": 0.01}], ("v/0/lr", "0.1", "0.01")),
        (argparse.Namespace(name="a"), argparse.Namespace(name="b"), ("v/name", "'a'", "'b'")),
        (torch.float16, torch.float32, ("v", "'torch.float16'", "'torch.float32'")),
        ((0.9, 0.99), (0.9, 0.5), ("v", "[0.9, 0.99]", "[0.9, 0.5]")),
        ([*range(99), 1], [*range(99), 2], ("v", "1 at 99", "2 at 99")),
        ([0] * 50, [0] * 60, ("v", "a list of 50", "a list of 60")),
        (b"\xff", b"\xfe", ("v", r"b'\xff'", r"b'\xfe'")),
    ],
)
def test_diff_reports_the_plain_values_that_differ(one, two, expected):
    first, second = saved({"v": one}, "first"), saved({"v": two}, "second", pickle_protocol=4)
    assert tools.diff(first, second).values == [ValueDifference(*expected)]
    assert expected[1] in ckpt("diff", first, second, status=1)
    assert tools.diff(second, saved({"v": two}, "again")).ok
    assert tools.diff(first, second, include="w").ok


def holder(**attributes):
    module = torch.nn.Sequential(LINEAR)
    for name, value in attributes.items():
        if name == "cache":
            module.register_buffer(name, value, persistent=False)
        else:
            object.__setattr__(module, name, value)
    return module


LINEAR, RELU, TANH = torch.nn.Linear(2, 2), torch.nn.ReLU(), torch.nn.Tanh()
Sequential = torch.nn.Sequential


@pytest.mark.parametrize(
    ("one", "two", "name"),
    [
        (Sequential(LINEAR, RELU), Sequential(LINEAR, TANH), "v/1.__class__"),
        (Sequential(RELU, TANH, RELU), Sequential(RELU, TANH, TANH), "v/2"),
        (torch.nn.Dropout(0.1), torch.nn.Dropout(0.5), "v/p"),
        (holder(act=torch.relu), holder(act=torch.tanh), "v/act.1"),
        (argparse.Namespace(), argparse.FileType.__new__(argparse.FileType), "v/__class__"),
    ],
)
def test_diff_sees_the_classes_and_settings_of_pickled_objects(one, two, name):
    first, second = saved({"v": one}, "first"), saved({"v": two}, "second")
    assert name in [each.name for each in tools.diff(first, second).values]
    assert tools.diff(first, saved({"v": copy.deepcopy(one)}, "copy")).ok


@pytest.mark.parametrize("name", ["cache", "mask", "anchors.0"])
def test_a_module_s_tensors_outside_its_state_dict_are_examined_and_not_written(name, tmp_path):
    def save(value):
        tensor = torch.full((9999,), value)
        module = holder(**{"anchors": [tensor]} if "." in name else {name: tensor})
        object.__setattr__(module, "aliases", [module, LINEAR.weight])
        torch.save(module, path := tmp_path / f"{value}.pt")
        return path

    sound, diverged = save(1.0), save(float("nan"))
    assert [each.name for each in tools.diff(sound, diverged).differences] == [name]
    assert [each.name for each in tools.stats(diverged).tensors if each.nan] == [name]
    assert tools.diff(sound, sound).ok and tools.stats(sound).ok and tools.verify(sound).ok

    state = holder().state_dict()
    assert [each for each, _ in tv.list_variables(sound)] == list(state)
    assert tools.tree(sound)[0].tensors == len(tv.load_checkpoint(sound)) == len(state)
    converted = tools.convert(sound, tmp_path / "out.safetensors")
    assert tv.load_checkpoint(converted.uri).keys() == state.keys()
    assert tools.diff(sound, converted.uri).ok and tools.diff(state, sound).ok
    crafting.flip(sound, 20_000)
    assert [each.tensor for each in tools.verify(sound).damage] == [name]


def test_modules_that_all_refer_to_each_other_are_compared():
    layers = [holder(mask=torch.ones(1)) for _ in range(30)]
    for layer in layers:
        object.__setattr__(layer, "siblings", list(layers))
    source = saved({"v": Sequential(*layers)}, "siblings")
    assert tools.diff(source, source).ok
    assert "v/29.mask" in {each.name for each in tools.stats(source).tensors}


def test_plain_floats_have_the_tolerance_and_counts_do_not():
    first, second = saved({"loss": 1.0, "epoch": 7}, "a"), saved({"loss": 1.1, "epoch": 8}, "b")
    assert [each.name for each in tools.diff(first, second, atol=2).values] == ["epoch"]


def test_convert_says_which_values_it_leaves_out(tmp_path):
    state = torch.nn.Linear(2, 2).state_dict()
    source = saved({"model": state, "mean": np.ones(3), "epoch": 7, "args": {"lr": 0.1}}, "last")
    assert "left out epoch, args/lr" in ckpt("convert", source, tmp_path / "all.safetensors")
    assert tools.diff(source, tmp_path / "all.safetensors").ok
    assert "mean" in tv.load_checkpoint(tmp_path / "all.safetensors")
    assert list(tools.convert(source, tmp_path / "less", exclude="args").skipped) == ["epoch"]
    assert not tools.convert(source, tmp_path / "model", include="model").skipped


def test_the_epoch_is_named_before_an_optimizer_s_settings_unless_those_are_stripped(tmp_path):
    optimizer = {"state": {0: {"m": torch.ones(2)}}, "param_groups": [{"lr": 0.1}]}
    source = saved({"optimizer": optimizer, "epoch": 7}, "last")
    assert list(tools.edit(source, tmp_path / "a").skipped) == [
        "epoch",
        "optimizer/param_groups/0/lr",
    ]
    assert list(tools.edit(source, tmp_path / "b", strip_optimizer=True).skipped) == ["epoch"]


@pytest.mark.slow
def test_values_that_stand_for_endless_names_are_not_followed(tmp_path):
    doubling = [{}, 1]
    for _ in range(60):
        doubling = [doubling, doubling]
    source = saved({"v": doubling}, "doubling")
    assert "too many" in ckpt("diff", source, source, status=3)
    assert list(tools.convert(source, tmp_path / "out").skipped) == ["all that is no tensor"]
