"""safetensors is written whole or sharded, and replaced in one step."""

import itertools
import json
import os
from contextlib import suppress
from datetime import timedelta
from functools import partial

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs.checkpoint import tools
from tensorvfs.checkpoint.formats import safetensors as safetensors_file
from tensorvfs.errors import (
    AbortedError,
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
)
from tensorvfs.files.location import Location
from tensorvfs.loader.hosted import HostedFilesystem, HostedWriter
from tests.checkpoint.oracle import assert_holds
from tests.support.stores import read

library = pytest.importorskip("safetensors.numpy")
LAYOUTS = {"whole": None, "sharded": 40}
CHANGES = list(itertools.product(LAYOUTS, LAYOUTS))


def model(version):
    return {name: np.full(10, version, np.float32) for name in "abc"}


def names_in(folder):
    folder = Location.of(folder)
    return sorted(name for name, _ in folder.filesystem.scan(folder.path))


def test_the_suffix_chooses_the_format_and_the_library_reads_it(root):
    tensors = {**model(1), "empty": np.zeros((0, 2), np.int8), "é": np.float64(3)}
    saved = tv.save_checkpoint(f"{root}/new/model.safetensors", tensors)
    assert names_in(f"{root}/new") == ["model.safetensors"]
    loaded = library.load(read(saved))
    assert loaded.keys() == tensors.keys()
    assert all(np.array_equal(loaded[name], tensors[name]) for name in tensors)
    assert tools.verify(saved).without_checksum == []


@pytest.mark.parametrize("format", ["tensorflow", "safetensors", "npz"])
def test_a_format_can_be_named(tmp_path, format):
    with tv.CheckpointWriter(tmp_path / "streamed", format=format) as writer:
        writer.add("a", model(1)["a"])
    saved = tv.save_checkpoint(tmp_path / "saved", {"a": model(1)["a"]}, format=format)
    for checkpoint in map(tv.load_checkpoint, (saved, tmp_path / "streamed")):
        assert checkpoint.format == format
        assert_holds(checkpoint, {"a": model(1)["a"]})


def test_shards_follow_hugging_faces_layout(root):
    saved = tv.save_checkpoint(f"{root}/m/model.safetensors", model(1), max_shard_size=80)
    first, second = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    assert names_in(f"{root}/m") == [first, second, "model.safetensors.index.json"]
    assert json.loads(read(f"{saved}.index.json")) == {
        "metadata": {"total_size": 120},
        "weight_map": {"a": first, "b": first, "c": second},
    }
    for path in (saved, f"{saved}.index.json", f"{root}/m"):
        assert_holds(tv.load_checkpoint(path), model(1))


@pytest.mark.parametrize("first", LAYOUTS.values())
def test_each_layout_replaces_each_and_leaves_nothing_behind(root, first):
    target = f"{root}/m/model.safetensors"
    for version, limit in enumerate([first, 40, 40, None, None, 40]):
        tv.save_checkpoint(target, model(version), max_shard_size=limit)
        assert_holds(tv.load_checkpoint(f"{root}/m"), model(version))
        assert len(names_in(f"{root}/m")) == (4 if limit else 1)
    for limit in LAYOUTS.values():
        with pytest.raises(AlreadyExistsError):
            tv.save_checkpoint(target, model(9), max_shard_size=limit, overwrite=False)
    with pytest.raises(AlreadyExistsError):
        tools.convert(target, target)


@pytest.mark.parametrize(("old", "new"), CHANGES)
def test_after_every_step_of_a_save_the_folder_holds_one_version(tmp_path, monkeypatch, old, new):
    """What a reader would find then is also what a kill would leave."""
    monkeypatch.setattr("tensorvfs.checkpoint.tasks.THREADS", 1)
    target, seen = tmp_path / "model.safetensors", []
    tv.save_checkpoint(target, model(0), max_shard_size=LAYOUTS[old])

    def looking_after(step):
        def run(*arguments):
            result = step(*arguments)
            for path in (tmp_path, target):
                seen.append({int(each[0]) for each in tv.load_checkpoint(path).read().values()})
            return result

        return run

    monkeypatch.setattr(HostedWriter, "close", looking_after(HostedWriter.close))
    for name in ("delete_file", "delete_files", "delete_unchanged_files"):
        monkeypatch.setattr(HostedFilesystem, name, looking_after(getattr(HostedFilesystem, name)))
    tv.save_checkpoint(target, model(1), max_shard_size=LAYOUTS[new])
    assert [each for each, _ in itertools.groupby(seen)] == [{0}, {1}][old == new == "whole" :]


def test_an_open_reader_never_gets_a_later_saves_values(root):
    target = f"{root}/model.safetensors"
    opened = tv.load_checkpoint(tv.save_checkpoint(target, model(0), max_shard_size=40))
    for version in (1, 2):
        tv.save_checkpoint(target, model(version), max_shard_size=40)
    with pytest.raises(AbortedError):
        opened.read()


@pytest.mark.parametrize("is_first", [True, False])
def test_of_two_racing_saves_one_wins_whole(tmp_path, monkeypatch, is_first):
    target, index = tmp_path / "model.safetensors", safetensors_file.SafetensorsWriter.manifest
    if not is_first:
        tv.save_checkpoint(target, model(0), max_shard_size=40)

    def overtaken(*arguments):
        monkeypatch.undo()
        tv.save_checkpoint(target, model(2), max_shard_size=40)
        return index(*arguments)

    monkeypatch.setattr(safetensors_file.SafetensorsWriter, "manifest", overtaken)
    with pytest.raises(AbortedError, match=r"another writer|missing or changed"):
        tv.save_checkpoint(target, model(1), max_shard_size=40)
    assert_holds(tv.load_checkpoint(target), model(2))
    assert len(os.listdir(tmp_path)) == 4


def test_a_failed_save_leaves_the_old_model_alone(tmp_path):
    target = tmp_path / "out" / "model.safetensors"
    tv.save_checkpoint(target, model(0), max_shard_size=40)
    before = names_in(target.parent)
    source = tv.save_checkpoint(tmp_path / "source", {**model(1), "z": np.float32([1e30])})
    with pytest.raises(InvalidArgumentError, match="nothing was written"):
        tools.convert(source, target, dtype="float16", max_shard_size=20, overwrite=True)
    assert names_in(target.parent) == before
    assert_holds(tv.load_checkpoint(target), model(0))


@pytest.mark.parametrize(("old", "new"), CHANGES)
def test_links_are_replaced_and_not_written_through(tmp_path, old, new):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    tv.save_checkpoint(blobs / "model.safetensors", model(0), max_shard_size=LAYOUTS[old])
    snapshot.mkdir()
    for file in blobs.iterdir():
        (snapshot / file.name).symlink_to(file)
    tv.save_checkpoint(snapshot / "model.safetensors", model(1), max_shard_size=LAYOUTS[new])
    assert_holds(tv.load_checkpoint(blobs), model(0))
    assert_holds(tv.load_checkpoint(snapshot), model(1))
    assert not any(file.is_symlink() for file in snapshot.iterdir())


@pytest.mark.parametrize("name", ["old.safetensors", "old.npz"])
def test_a_v2_checkpoint_under_such_a_name_is_replaced_only_as_v2(tmp_path, name):
    target = tv.save_checkpoint(tmp_path / name, model(0), format="tensorflow")
    with pytest.raises(FailedPreconditionError, match="tensorflow format has this name"):
        tv.save_checkpoint(target, model(1))
    assert_holds(tv.load_checkpoint(target), model(0))
    other = tv.save_checkpoint(tmp_path / "other", model(2))
    assert tools.convert(other, target, overwrite=True, format="tensorflow").format == "tensorflow"
    assert_holds(tv.load_checkpoint(target), model(2))
    assert not os.path.exists(target)


def test_a_name_that_ends_in_npz_gives_npz(tmp_path):
    with np.load(tv.save_checkpoint(tmp_path / "arrays.npz", model(1))) as arrays:
        assert arrays["a"][0] == 1


def test_a_save_that_the_old_checkpoint_would_hide_is_refused(tmp_path):
    for name, format in [("plain", "safetensors"), ("model.safetensors", "tensorflow")]:
        tv.save_checkpoint(tmp_path / name, model(0))
        with pytest.raises(FailedPreconditionError, match="would still be opened"):
            tv.save_checkpoint(tmp_path / name, model(1), format=format)


@pytest.mark.parametrize(
    ("name", "tensors", "options", "message"),
    [
        ("m.safetensors", {"words": ["a"]}, {}, "'words' .safetensors has no string"),
        ("m", {}, {"format": "pt"}, "one of tensorflow, safetensors, npz"),
        ("m", {}, {"format": "npz", "max_shard_size": 1}, "npz is one file"),
        ("m", {}, {"format": "safetensors", "max_shard_size": 1}, "must end in .safetensors"),
    ],
)
def test_what_cannot_be_written_is_refused(tmp_path, name, tensors, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        tv.save_checkpoint(tmp_path / name, tensors, **options)
    assert not os.listdir(tmp_path)


def test_a_writer_takes_slices_and_clears_its_spool(root, tmp_path_factory, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(spool := tmp_path_factory.mktemp("spool")))
    table = np.arange(12).reshape(3, 4)
    with tv.CheckpointWriter(f"{root}/m/model.safetensors", num_shards=2) as writer:
        writer.add_slice("table", table[:, 2:], start=(0, 2), shape=(3, 4))
        writer.add("bias", table[0])
        with pytest.raises(InvalidArgumentError, match="no string"):
            writer.add("words", ["a"])
        writer.add_slice("table", table[:, :2], start=(0, 0), shape=(3, 4))
    assert_holds(tv.load_checkpoint(f"{root}/m"), {"table": table, "bias": table[0]})
    assert len(names_in(f"{root}/m")) == 3
    tv.CheckpointWriter(f"{root}/m/model.safetensors").abort()
    assert not os.listdir(spool)


def test_the_object_graph_survives_sharding(tmp_path):
    target = tmp_path / "model.safetensors"
    assert tools.convert("examples/checkpoint", target, max_shard_size=500).num_shards > 2
    assert tools.diff("examples/checkpoint", target).ok


def test_a_large_files_header_is_filled_in_last(root, tmp_path):
    tensors = {"a": np.arange(5 << 20, dtype=np.int32), "b": np.ones(3, np.int8)}
    source = tv.load_checkpoint(tv.save_checkpoint(tmp_path / "source", tensors))
    tv.metrics.reset()
    saved = tv.save_checkpoint(f"{root}/model.safetensors", source)
    passes = tv.metrics.get("bytes_read") // tensors["a"].nbytes
    assert passes == (2 if root.startswith(("mem", "ram")) else 1)
    assert_holds(tv.load_checkpoint(saved), tensors)
    assert tools.verify(saved).without_checksum == []


def test_gc_collects_the_shards_of_a_killed_save(tmp_path):
    tv.save_checkpoint(tmp_path / "model.safetensors", model(0), max_shard_size=40)
    (tmp_path / "model-00001-of-00009.safetensors").touch()  # It could be anyone's.
    before = names_in(tmp_path)
    (tmp_path / "model-00001-of-00003-0123abcd.safetensors").touch()
    assert tools.collect_garbage(tmp_path) == []
    assert len(tools.collect_garbage(tmp_path, older_than=timedelta(0))) == 1
    assert names_in(tmp_path) == before


@pytest.mark.parametrize("name", ["best.safetensors.index.json", "model.json.bak"])
def test_gc_spares_shards_that_a_renamed_index_lists_and_dated_ones(tmp_path, name):
    def save(value):
        tensors = dict.fromkeys("ab", np.full(100, value))
        tv.save_checkpoint(tmp_path / "model.safetensors", tensors, max_shard_size=800)

    save(1)
    save(2)
    (tmp_path / "model.safetensors.index.json").rename(tmp_path / name)
    save(3)
    (tmp_path / "model-00001-of-00001-20240131.safetensors").touch()
    assert tools.collect_garbage(tmp_path, older_than=timedelta(0), unindexed=True) == []
    assert tv.load_variable(tmp_path / name, "b")[0] == 2


def test_values_that_change_between_two_passes_are_not_saved(memory_root, monkeypatch):
    tensors, pass_over = model(0), safetensors_file._pass_over

    def training(*arguments):
        tensors["a"] += 1
        return pass_over(*arguments)

    monkeypatch.setattr(safetensors_file, "_HELD_BYTES", 0)
    monkeypatch.setattr(safetensors_file, "_pass_over", training)
    with pytest.raises(AbortedError, match="changed"):
        tv.save_checkpoint(f"{memory_root}/model.safetensors", tensors)


def test_a_type_that_tensorflow_lacks_is_saved_only_as_safetensors(tmp_path):
    scales = {"scale": np.array([1, 4], pytest.importorskip("ml_dtypes").float8_e8m0fnu)}
    saved = tv.load_checkpoint(tv.save_checkpoint(tmp_path / "model.safetensors", scales))
    assert_holds(saved, scales)
    for tensors in (scales, saved):
        with pytest.raises(InvalidArgumentError, match="float8_e8m0fnu"):
            tv.save_checkpoint(tmp_path / "v2", tensors)
    assert os.listdir(tmp_path) == ["model.safetensors"]


@pytest.mark.parametrize(("old", "new"), CHANGES)
def test_a_copy_replaces_a_model_of_either_layout(root, tmp_path, old, new):
    tv.save_checkpoint(f"{root}/m/model.safetensors", model(0), max_shard_size=LAYOUTS[old])
    tv.save_checkpoint(tmp_path / "new/model.safetensors", model(1), max_shard_size=LAYOUTS[new])
    with pytest.raises(AlreadyExistsError):
        tools.copy_checkpoint(tmp_path / "new", f"{root}/m/", overwrite=False)
    copied = tools.copy_checkpoint(tmp_path / "new", f"{root}/m/")
    for path in (copied, f"{root}/m"):
        assert_holds(tv.load_checkpoint(path), model(1))
    assert len(names_in(f"{root}/m")) == len(names_in(tmp_path / "new"))


@pytest.mark.parametrize("save", [partial(tv.save_checkpoint, format="tensorflow"), tv.save_state])
def test_v2_is_not_saved_where_another_file_would_hide_it(tmp_path, save):
    np.savez(tmp_path / "arrays.npz", **model(0))
    with pytest.raises(FailedPreconditionError, match="would still be opened"):
        save(tmp_path / "arrays.npz", model(1))


def test_an_index_of_shards_is_no_target(tmp_path):
    saved = tv.save_checkpoint(tmp_path / "model.safetensors", model(0), max_shard_size=40)
    with pytest.raises(InvalidArgumentError, match="one file of the checkpoint"):
        tools.edit(saved, f"{saved}.index.json", drop=["a"], overwrite=True)
    with pytest.raises(InvalidArgumentError, match=r"\.index\.json: leave that out"):
        tools.convert(saved, tmp_path / "new.safetensors.index.json")


@pytest.mark.parametrize(("old", "new"), CHANGES)
@pytest.mark.parametrize("name", ["", "model.safetensors"])
def test_a_model_that_is_replaced_while_it_opens_is_never_missing(
    tmp_path, monkeypatch, old, new, name
):
    target, open_file = tmp_path / "model.safetensors", HostedFilesystem.new_random_access_file
    turns, moment = itertools.count(), 0

    def interrupted(filesystem, path):
        if next(turns) == moment:
            tv.save_checkpoint(target, model(1), max_shard_size=LAYOUTS[new])
        return open_file(filesystem, path)

    for moment in range(6):  # noqa: B007
        tv.save_checkpoint(target, model(0), max_shard_size=LAYOUTS[old])
        turns = itertools.count()
        with monkeypatch.context() as patch, suppress(AbortedError):
            patch.setattr(HostedFilesystem, "new_random_access_file", interrupted)
            tensors = tv.load_checkpoint(tmp_path / name).read()
            assert len({float(each[0]) for each in tensors.values()}) == 1


def test_a_copy_renames_a_sharded_model(tmp_path):
    saved = tv.save_checkpoint(tmp_path / "model.safetensors", model(1), max_shard_size=40)
    copied = tools.copy_checkpoint(saved, tmp_path / "best.safetensors")
    assert copied == f"{tmp_path}/best.safetensors.index.json"
    assert_holds(tv.load_checkpoint(copied), model(1))


def test_finding_a_model_from_its_folder_takes_few_requests(s3_root):
    tv.save_checkpoint(f"{s3_root}/m/model.safetensors", model(0), max_shard_size=40)
    counts = []
    for path in ("m/model.safetensors.index.json", "m/", "m"):
        before = tv.metrics.get("requests")
        tv.load_checkpoint(f"{s3_root}/{path}")
        counts.append(tv.metrics.get("requests") - before)
    assert counts == [5, 5 + 5, 5 + 7]
