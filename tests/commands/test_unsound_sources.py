"""A source that is not whole is reported, and the target's model stays, with its own config."""

import itertools
import os
import tempfile

import pytest
from safetensors.numpy import save

import tensorvfs as tv
from tests.commands.test_backups import step_in, tensors
from tests.commands.test_model_backups import FIRST, INDEX, model, without
from tests.files.support import contents, hooked, make

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%064d\nsize 12345\n" % 1
BAD_INDEXES = {"cut": model(2)[INDEX][:-9], "empty": b"", "pointer": POINTER}


def config(step):
    return {"config.json": b'{"model_type": "gpt2", "n_head": %d}' % step}


def single(step, name="model.safetensors"):
    return {name: save(tensors(step))}


OLD = single(1) | config(1)


@pytest.mark.parametrize("old", [{"notes": b""}, OLD, model(1)], ids=min)
@pytest.mark.parametrize("damage", BAD_INDEXES)
def test_a_damaged_index_is_not_published(tvfs, local_root, memory_root, old, damage):
    make(memory_root, old)
    make(local_root, model(2) | {INDEX: BAD_INDEXES[damage]} | config(2) | {"notes": b""})
    said = tvfs("sync", "--delete", local_root, memory_root, status=1).stderr
    assert INDEX in said and ("Git LFS" in said) == (damage == "pointer")
    assert "another format" not in said
    assert without(contents(memory_root), "notes") == without(old, "notes")


def test_a_damaged_index_without_its_shards_does_not_retire_a_model(tvfs, local_root, memory_root):
    make(memory_root, OLD)
    make(local_root, {INDEX: b""} | config(2))
    assert "stays" in tvfs("sync", "--delete", local_root, memory_root, status=1).stderr
    assert contents(memory_root) == OLD


def test_mv_leaves_the_config_with_weights_that_it_cannot_move(tvfs, local_root, memory_root):
    make(local_root, cut := {"model.safetensors": save(tensors(2))[:-1]} | config(2))
    tvfs("mv", f"{local_root}/.", memory_root, status=1)
    assert (contents(local_root), contents(memory_root)) == (cut, {})


def test_a_cut_tensorflow_index_is_not_published(tvfs, local_root, memory_root):
    os.truncate(tv.save_checkpoint(f"{local_root}/m", tensors(1)) + ".index", 40)
    make(local_root, search := {"faiss.index": b"IxF2", "faiss.meta": b"{}"})
    tvfs("sync", local_root, memory_root, status=1)
    assert contents(memory_root) == search


@pytest.mark.parametrize("pointers", [model(2) | {FIRST: POINTER}, {"model.safetensors": POINTER}])
def test_pointers_are_mirrored_with_a_warning(tvfs, local_root, memory_root, pointers):
    make(local_root, pointers)
    assert "git lfs pull" in tvfs("sync", local_root, memory_root).stderr
    assert contents(memory_root) == pointers


def sharded(step, stem, index):
    return {
        index if name == INDEX else name.replace("model", stem): content.replace(
            b'"model-', b'"%s-' % stem.encode()
        )
        for name, content in model(step).items()
    }


def tensorflows(step):
    with tempfile.TemporaryDirectory() as folder:
        tv.save_checkpoint(f"{folder}/model", tensors(step))
        return contents(folder)


FORMS = {
    "one file": single,
    "shards": model,
    "variant": lambda step: single(step, "model.fp16.safetensors"),
    "variant shards": lambda step: sharded(step, "model.fp16", "model.safetensors.index.fp16.json"),
    "unusual shards": lambda step: sharded(step, "weights", "weights.safetensors.index.json"),
    "unusual name": lambda step: single(step, "consolidated.safetensors"),
    "tensorflow": tensorflows,
}


def with_each_flaw(files):
    for name, content in files.items():
        yield from (files | {name: bad} for bad in (content[:-9], b"", POINTER))
        yield without(files, name)
    if shards := [name for name in files if "-of-" in name]:
        yield without(files, *shards)


@pytest.mark.parametrize(("old", "new"), list(itertools.product(FORMS, FORMS)))
@pytest.mark.parametrize("command", [["sync", "--delete", "--max-delete=9"], ["mv"]], ids=min)
@pytest.mark.sweep(12)
def test_no_flawed_model_costs_a_whole_one(tvfs, tmp_path, memory_root, old, new, command):
    for number, files in enumerate(with_each_flaw(FORMS[new](2))):
        make(source := f"{tmp_path}/{number}", flawed := files | config(2))
        make(target := f"{memory_root}/{number}", whole := FORMS[old](1) | config(1))
        tvfs(*command, f"{source}/.", target, status=1)
        assert (contents(source), contents(target)) == (flawed, whole), sorted(files)


def test_a_model_outlasts_a_pointer_that_was_mirrored_beside_it(tvfs, local_root, memory_root):
    make(local_root, new := {"pytorch_model.bin": POINTER} | config(1))
    make(memory_root, OLD | new)
    assert "extra files are kept" in tvfs("sync", "--delete", local_root, memory_root).stderr
    assert contents(memory_root) == OLD | new


def test_a_model_of_any_name_outlasts_its_loss_in_the_source(tvfs, local_root, memory_root):
    make(memory_root, old := FORMS["unusual name"](1) | config(1))
    make(local_root, config(1))
    assert "stays" in tvfs("sync", "--delete", "--max-delete=9", local_root, memory_root).stderr
    assert contents(memory_root) == old


@pytest.mark.parametrize("old", [single(1), model(1)], ids=min)
@pytest.mark.parametrize("stale", [model(0), {INDEX: model(0)[INDEX] + b" "}], ids=len)
def test_a_model_is_mirrored_with_its_stale_form(tvfs, local_root, memory_root, old, stale):
    make(memory_root, old | config(1))
    make(local_root, new := single(2) | stale | config(2))
    tvfs("sync", "--delete", local_root, memory_root)
    assert contents(memory_root).items() >= new.items() and step_in(memory_root) == 2


def test_a_named_file_goes_before_the_index_that_it_hides(tvfs, local_root, memory_root):
    make(memory_root, single(1) | model(1))
    make(local_root, new := single(2) | model(2))
    steps = []

    def note_step(operation, path):
        if operation == "close" and path.endswith(INDEX):
            steps.append(step_in(memory_root))

    with hooked(note_step) as view:
        tvfs("mv", "-j1", f"{local_root}/*", view(memory_root))
    assert set(steps) == {2} and contents(memory_root) == new


def test_a_variant_does_not_vouch_for_a_first_shard(tvfs, local_root, memory_root):
    variant = FORMS["variant"](1) | config(1)
    make(memory_root, old := single(1) | variant)
    make(local_root, {FIRST: model(2)[FIRST]} | variant)
    assert FIRST in tvfs("sync", "--delete", local_root, memory_root, status=1).stderr
    assert contents(memory_root) == old


def test_new_data_without_its_manifest_costs_no_checkpoint(tvfs, local_root, memory_root):
    for root, step in ((memory_root, 1), (local_root, 2)):
        for name in ("first", "second"):
            tv.save_checkpoint(f"{root}/{name}", tensors(step))
    os.remove(f"{local_root}/first.index")
    assert "stays" in tvfs("sync", "--delete", local_root, memory_root, status=1).stderr
    assert [step_in(f"{memory_root}/{name}") for name in ("first", "second")] == [1, 2]


def saved_model(step):
    variables = {
        name.replace("model", "variables/variables"): each
        for name, each in tensorflows(step).items()
    }
    return variables | {"saved_model.pb": b"\x08\x01\x12\x20" + bytes([step]) * 32}


def test_a_saved_model_is_replaced_only_by_a_whole_one(tvfs, tmp_path, memory_root):
    make(memory_root, saved_model(1))
    for number, files in enumerate(with_each_flaw(saved_model(2))):
        make(source := f"{tmp_path}/{number}", files)
        tvfs("sync", "--delete", "--max-delete=9", source, memory_root, status=1)
        assert contents(memory_root) == saved_model(1), sorted(files)
    make(source := f"{tmp_path}/whole", saved_model(2))
    tvfs("sync", "--delete", source, memory_root)
    assert contents(memory_root) == saved_model(2)


def test_a_pattern_does_not_give_a_model_the_config_of_another(tvfs, local_root, memory_root):
    make(memory_root, OLD)
    make(local_root, FORMS["unusual name"](2) | config(2))
    assert "config.json" in tvfs("mv", f"{local_root}/*", memory_root, status=1).stderr
    assert contents(memory_root) == OLD
    tvfs("cp", f"{local_root}/config.json", memory_root)
    assert contents(memory_root) == OLD | config(2)


def test_the_hubs_notes_of_absent_files_are_no_models(tvfs, local_root, memory_root):
    make(
        local_root, notes := {f".no_exist/abc/{name}": b"" for name in ("model.safetensors", INDEX)}
    )
    tvfs("sync", local_root, memory_root)
    assert contents(memory_root) == notes


def test_a_search_index_does_not_hide_a_model(memory_root):
    make(memory_root, OLD | {"model.index": b"IxF2" + bytes(99)})
    assert step_in(memory_root) == 1


def test_a_stale_index_does_not_let_the_config_pass_its_weights(tvfs, local_root, memory_root):
    make(memory_root, OLD)
    stale = {INDEX: model(0)[INDEX]} | config(2)
    make(local_root, stale | {"model.safetensors": save(tensors(2))[:-1]})
    tvfs("sync", local_root, memory_root, status=1)
    assert without(contents(memory_root), INDEX) == OLD
    make(local_root, single(2))
    tvfs("sync", local_root, memory_root)
    assert without(contents(memory_root), INDEX) == single(2) | config(2)


@pytest.mark.parametrize("command", [["sync"], ["cp", "-r"], ["mv"]])
@pytest.mark.parametrize("variants", [["fp16"], ["fp16", "bf16"]])
def test_a_variant_does_not_replace_the_config_of_the_model_that_it_joins(
    tvfs, local_root, memory_root, command, variants
):
    weights = {f"model.{each}.safetensors": save(tensors(2)) for each in variants}
    make(memory_root, OLD)
    make(local_root, weights | config(2))
    assert "config.json" in tvfs(*command, f"{local_root}/.", memory_root, status=1).stderr
    assert (contents(local_root), contents(memory_root)) == (weights | config(2), OLD)
    make(local_root, config(1))
    tvfs(*command, f"{local_root}/.", memory_root)
    assert contents(memory_root) == OLD | weights


@pytest.mark.parametrize("flags", [["--delete"], ["--exclude", "config.json"]])
def test_a_variant_with_another_config_goes_as_the_error_advises(
    tvfs, local_root, memory_root, flags
):
    make(memory_root, OLD)
    make(local_root, new := single(2, "model.fp16.safetensors") | config(2))
    tvfs("sync", local_root, memory_root, *flags)
    assert contents(memory_root) == (new if "--delete" in flags else new | OLD)


@pytest.mark.parametrize("command", [["cp"], ["convert", "--overwrite"]])
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", None, "symbolic link"),
        ("tokenizer.json", None, "symbolic link"),
        ("config.json", POINTER, "Git LFS"),
        ("config.json", b'{"model_type": "gp', "JSON"),
    ],
)
def test_weights_do_not_go_into_a_folder_without_their_config(
    tvfs, local_root, memory_root, command, name, content, cause
):
    make(memory_root, OLD)
    make(local_root, without(single(2) | config(2), name) | ({name: content} if content else {}))
    if not content:
        os.symlink("../blobs/lost", f"{local_root}/{name}")
    assert cause in tvfs("ckpt", *command, local_root, f"{memory_root}/", status=1).stderr
    assert contents(memory_root) == OLD
    tvfs("ckpt", *command, local_root, f"{memory_root}/model.safetensors")
    assert step_in(memory_root) == 2


def test_verify_counts_a_file_once_in_a_relative_folder(tvfs, tmp_path, monkeypatch):
    make(f"{tmp_path}/cut", {"model.safetensors": save(tensors(1))[:-1]})
    monkeypatch.chdir(tmp_path)
    assert "damaged: 1 file" in tvfs("ckpt", "verify", "cut", status=1).output


def test_a_folder_whose_index_links_to_nothing_says_so(local_root):
    os.remove(index := tv.save_checkpoint(f"{local_root}/m", tensors(1)) + ".index")
    os.symlink("../blobs/lost", index)
    with pytest.raises(tv.errors.NotFoundError, match="symbolic link"):
        tv.load_checkpoint(local_root)
