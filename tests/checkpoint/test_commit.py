"""After a save or copy that succeeds, the target opens as what was written."""

import json
import os
import shutil
from datetime import timedelta

import numpy as np
import pytest
from safetensors.numpy import save

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tools
from tensorvfs.checkpoint.formats.tensorflow import layout
from tests.checkpoint import crafting, samples
from tests.checkpoint.interleaving import tensors, value_at
from tests.files.support import contents, hooked, make
from tests.weights.samples import FIXTURES as WEIGHTS

NOW = timedelta(0)
SPELLINGS = {
    "transformers": ("model.safetensors.index.fp16.json", "model.fp16-0000{}-of-00002.safetensors"),
    "diffusers": (
        "diffusion_pytorch_model.safetensors.index.fp16.json",
        "diffusion_pytorch_model-0000{}-of-00002.fp16.safetensors",
    ),
    "qwen": ("model.safetensors.index.json", "model.safetensors-0000{}-of-00002.safetensors"),
    "by layer": ("model.safetensors.index.json", "layers-{}.safetensors"),
    "odd index": ("weights_index.json", "part{}.safetensors"),
}
COPIES = {
    "cp": lambda source, target: tv.transfer.copy(f"{source}/.", target, recursive=True),
    "sync": tv.transfer.sync,
    "mv": lambda source, target: tv.transfer.move(f"{source}/.", target),
    "ckpt cp": lambda source, target: tools.copy_checkpoint(source, f"{target}/"),
}


def published(spelling, value):
    index, pattern = SPELLINGS[spelling]
    homes = {name: pattern.format(n) for n, name in enumerate("ab", 1)}
    shards = {homes[name]: save({name: array}) for name, array in tensors(value).items()}
    return shards | {index: json.dumps({"weight_map": homes}).encode(), "config.json": b"{}"}


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.sweep(5)
def test_a_models_files_are_those_that_its_index_lists(tmp_path, memory_root, spelling, copy):
    make(target := f"{memory_root}/target", published(spelling, 1))
    assert value_at(target) == 1
    make(source := f"{tmp_path}/source", published(spelling, 2))
    (last := tmp_path / "source" / SPELLINGS[spelling][1].format(2)).rename(tmp_path / "aside")
    with pytest.raises(errors.OpError):
        COPIES[copy](source, target)
    assert value_at(target) == 1
    (tmp_path / "aside").rename(last)
    seen, index = set(), f"{target}/{SPELLINGS[spelling][0]}"
    with hooked(lambda operation, path: seen.add(value_at(index))) as view:
        COPIES[copy](source, view(target))
    assert seen == {1, 2} and value_at(target) == 2


def test_a_variant_opens_and_is_replaced_by_its_models_name(tmp_path):
    make(str(tmp_path), published("transformers", 1))
    name = tmp_path / "model.fp16.safetensors"
    assert value_at(name) == 1
    tv.save_checkpoint(name, tensors(2), max_shard_size=32)
    assert value_at(tmp_path / SPELLINGS["transformers"][0]) == value_at(tmp_path) == 2
    assert len(os.listdir(tmp_path)) == 4


def test_a_shard_that_two_indexes_list_outlasts_the_replacement_of_one(tmp_path):
    make(str(tmp_path), published("by layer", 1))
    shutil.copy(tmp_path / "model.safetensors.index.json", tmp_path / "best.safetensors.index.json")
    tv.save_checkpoint(tmp_path / "model.safetensors", tensors(2))
    assert (value_at(tmp_path), value_at(tmp_path / "best.safetensors")) == (2, 1)


OLDER = {
    "whole": lambda to: tv.save_checkpoint(f"{to}/model.safetensors", tensors(1)),
    "sharded": lambda to: tv.save_checkpoint(
        f"{to}/model.safetensors", tensors(1), max_shard_size=32
    ),
    "V2": lambda to: tv.save_checkpoint(f"{to}/model", tensors(1)),
    "run": lambda to: tv.CheckpointDirectory(to).save(tensors(1)),
}


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("new", ["whole", "sharded", "V2", "bin"])
@pytest.mark.parametrize("old", OLDER)
@pytest.mark.sweep(8)
def test_an_older_model_is_retired_or_the_copy_is_refused(tmp_path, old, new, copy):
    source, target = tmp_path / "source", tmp_path / "target"
    OLDER[old](target)
    if new == "bin":
        shutil.copytree(WEIGHTS / "hub", source, ignore=shutil.ignore_patterns("model*"))
    else:
        name = "model" if new == "V2" else "model.safetensors"
        tv.save_checkpoint(source / name, tensors(2), max_shard_size=32 if new != "whole" else None)
    expected, before = tv.load_checkpoint(source).read(), contents(str(target))
    is_hidden = old == "run" or new == "bin" or (old == "V2" and new != "V2")
    if is_hidden:
        with pytest.raises(errors.FailedPreconditionError, match="would go on opening"):
            COPIES[copy](source, target)
        assert contents(str(target)) == before
        tv.transfer.sync(source, target, delete=True)
    else:
        COPIES[copy](source, target)
    assert tools.diff(target, expected).ok
    if new != "V2" and not is_hidden:
        assert len(os.listdir(target)) == {"whole": 1, "sharded": 3}[new]


def test_a_replacement_spares_the_strays_that_its_source_has_too(tmp_path):
    strays = {"model.data-00001-of-00002": b"", "model.data-00000-of-00007": b"left"}
    for value, name in enumerate("ts"):
        tv.save_checkpoint(tmp_path / name / "model", tensors(value))
        make(f"{tmp_path}/{name}", strays)
    tv.transfer.sync(tmp_path / "s", tmp_path / "t")
    assert contents(f"{tmp_path}/t") == contents(f"{tmp_path}/s")


def test_a_single_file_retires_nothing_that_the_filters_leave_out(tmp_path):
    OLDER["sharded"](tmp_path / "t")
    before = contents(f"{tmp_path}/t")
    tv.save_checkpoint(tmp_path / "s/model.safetensors", tensors(2))
    tv.transfer.sync(tmp_path / "s", tmp_path / "t", exclude="*.json")
    assert contents(f"{tmp_path}/t") == before | contents(f"{tmp_path}/s")


@pytest.mark.parametrize(
    "write",
    [
        tv.save_checkpoint,
        tv.save_state,
        lambda path, values: tv.CheckpointWriter(path),
        lambda path, values: tv.CheckpointCoordinator(path, 1),
    ],
)
@pytest.mark.parametrize("name", ["run", "m.index", "m.meta", "m.data-00000-of-00001"])
def test_a_name_that_loading_takes_for_something_else_is_refused(tmp_path, write, name):
    tv.CheckpointDirectory(tmp_path / "run").save(tensors(1))
    tv.save_checkpoint(tmp_path / "m", tensors(1))
    before = contents(str(tmp_path))
    with pytest.raises(errors.InvalidArgumentError, match=r"is a folder|one file of"):
        write(tmp_path / name, tensors(2))
    assert contents(str(tmp_path)) == before


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_an_output_onto_one_shard_is_refused(tmp_path, spelling):
    make(str(tmp_path), published(spelling, 1))
    index, pattern = SPELLINGS[spelling]
    shard = tmp_path / pattern.format(1)
    with pytest.raises(errors.FailedPreconditionError, match=index):
        tools.edit(shard, shard, rename=[("a", "z")], overwrite=True)
    assert contents(str(tmp_path)) == published(spelling, 1)


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize(
    ("name", "limit"), [("model", None), ("model.safetensors", None), ("model.safetensors", 32)]
)
def test_flipped_bits_are_not_published_to_a_fresh_name(tmp_path, memory_root, copy, name, limit):
    tv.save_checkpoint(tmp_path / name, tensors(1), max_shard_size=limit)
    damaged = max(each for each in tmp_path.iterdir() if "index" not in each.name)
    crafting.flip(damaged, damaged.stat().st_size - 1)
    before = contents(str(tmp_path))
    with pytest.raises(errors.DataLossError, match="fails its checksum"):
        COPIES[copy](tmp_path, memory_root)
    with pytest.raises(errors.NotFoundError):
        tv.load_checkpoint(memory_root)
    assert contents(str(tmp_path)) == before


@pytest.mark.parametrize(
    "file", [WEIGHTS / "training.pt", WEIGHTS / "model.keras", samples.FIXTURES / "v1/model"]
)
@pytest.mark.sweep(2)
def test_every_kind_of_checksum_is_verified_in_passing(tmp_path, memory_root, file):
    content = file.read_bytes()
    for offset in range(0, len(content), len(content) // 40):
        (source := tmp_path / file.name).write_bytes(content)
        crafting.flip(source, offset)
        try:
            is_sound = tools.verify(source).ok
        except errors.OpError:
            continue
        if not is_sound:
            with pytest.raises(errors.OpError):
                tools.copy_checkpoint(source, f"{memory_root}/{offset}/")
    assert not tv.gfile.glob(f"{memory_root}/*/*")


def test_a_copy_reads_its_source_once(tmp_path, memory_root):
    source = tv.save_checkpoint(tmp_path / "model", {"w": np.ones(1 << 20)}, max_shard_size=3 << 20)
    before = tv.metrics.get("bytes_read")
    tools.copy_checkpoint(source, f"{memory_root}/model")
    assert 8 << 20 < tv.metrics.get("bytes_read") - before < (8 << 20) + 100_000


@pytest.mark.parametrize("is_first", [True, False])
def test_a_commit_is_taken_back_if_its_files_went_just_before(tmp_path, is_first):
    if not is_first:
        tv.save_checkpoint(tmp_path / "model", tensors(1))
    before = contents(str(tmp_path))

    def remove(operation, path):
        if operation == "close" and path.endswith(".index"):
            for shard in set(os.listdir(tmp_path)) - set(before):
                if ".data" in shard:
                    os.remove(tmp_path / shard)

    with hooked(remove, str(tmp_path)) as view, pytest.raises(errors.AbortedError):
        tv.save_checkpoint(view(f"{tmp_path}/model"), tensors(2))
    assert contents(str(tmp_path)) == before


def test_gc_takes_what_a_save_left_beside_a_single_file(tmp_path):
    class Killed(BaseException):
        pass

    def kill(operation, path):
        if is_dead or (operation == "close" and "00002-of" in path):
            is_dead.append(True)
            raise Killed

    is_dead, target = [], tv.save_checkpoint(tmp_path / "model.safetensors", tensors(1))
    with hooked(kill, str(tmp_path)) as view, pytest.raises(Killed):
        tv.save_checkpoint(view(target), tensors(2), max_shard_size=32)
    assert len(os.listdir(tmp_path)) >= 3
    assert value_at(f"{target}.index.json") == 1  # As a library that prefers the index finds it.
    tools.collect_garbage(tmp_path, older_than=NOW)
    assert os.listdir(tmp_path) == ["model.safetensors"]


@pytest.mark.parametrize("job", ["gc", "pruning"])
def test_upkeep_looks_at_each_name_a_fixed_number_of_times(tmp_path, monkeypatch, job):
    def looks_at(count):
        folder = tv.CheckpointDirectory(run := f"memory://{tmp_path.name}-{count}")
        for number in range(1, count + 1):
            tv.save_checkpoint(f"{run}/ckpt-{number}", {"step": number})
            make(run, {f"ckpt-{number}.data-00000-of-00002": b""})
        listed = "".join(f'all_model_checkpoint_paths: "ckpt-{n + 1}"\n' for n in range(count))
        make(run, {"checkpoint": f'model_checkpoint_path: "ckpt-{count}"\n{listed}'.encode()})
        calls.clear()
        if job == "gc":
            assert len(tools.collect_garbage(run, older_than=NOW)) == count
        else:
            tv.CheckpointDirectory(run, max_to_keep=1).save({"step": 0})
            assert len(folder.checkpoints) == 1 and len(tv.gfile.listdir(run)) == 3
        return len(calls)

    calls, parse = [], layout.parse_shard
    monkeypatch.setattr(layout, "parse_shard", lambda name: calls.append(name) or parse(name))
    assert looks_at(80) < 5 * looks_at(20)


def test_unfinished_pruning_spares_a_later_save_under_that_name(tmp_path):
    folder = tv.CheckpointDirectory(tmp_path, max_to_keep=1)
    for value in (1, 2):
        folder.save(tensors(value))
    coordinator = tv.CheckpointCoordinator(tmp_path / "ckpt-1", 1)
    for item in tensors(7).items():
        coordinator.shard_writers[0].add(*item)
    record = coordinator.shard_writers[0].close()
    folder.save(tensors(3))
    assert value_at(coordinator.commit([record])) == 7


@pytest.mark.skipif(os.name != "posix", reason="needs permissions")
@pytest.mark.parametrize("name", ["model", "model.safetensors"])
@pytest.mark.parametrize("limits", [(None, None), (None, 32), (32, None), (32, 32)])
def test_a_private_checkpoint_stays_private(tmp_path, name, limits):
    tv.save_checkpoint(tmp_path / "own" / name, tensors(1), max_shard_size=limits[0])
    source = tv.save_checkpoint(tmp_path / "new" / name, tensors(2), max_shard_size=limits[1])
    for replace in (
        lambda: tv.save_checkpoint(tmp_path / "own" / name, tensors(3), max_shard_size=limits[1]),
        lambda: tools.copy_checkpoint(source, tmp_path / "own" / name),
        lambda: tv.transfer.sync(tmp_path / "new", tmp_path / "own"),
    ):
        for file in (tmp_path / "own").iterdir():
            file.chmod(0o600)
        replace()
        assert {file.stat().st_mode & 0o777 for file in (tmp_path / "own").iterdir()} == {0o600}


def test_a_name_whose_delete_stalled_is_not_used_again(s3_root, monkeypatch):
    monkeypatch.setattr("tensorvfs.checkpoint.survey._STALL_SECONDS", 0)
    names = set()
    for value in range(3):
        tv.save_checkpoint(f"{s3_root}/m", tensors(value))
        now = {name for name in tv.gfile.listdir(s3_root) if ".data-" in name}
        assert names.isdisjoint(now) and value_at(f"{s3_root}/m") == value
        names |= now
