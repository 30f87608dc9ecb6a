"""A file that a checkpoint needs is replaced only with that checkpoint, or if it is damaged."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs.checkpoint import formats, tools
from tensorvfs.checkpoint.formats import registry
from tensorvfs.transfer import executor
from tests.commands.test_backups import faulty, saved, step_in, tensors  # noqa: F401
from tests.commands.test_model_backups import SECOND, model, without
from tests.files.support import contents, make
from tests.weights.jax_samples import JAX


def hugging_face(folder, step):
    make(str(folder), model(step))
    return SECOND


def tensorflow(folder, step):
    tv.save_checkpoint(folder / "m", tensors(step), max_shard_size=16)
    return "m.data-00001-of-00002"


def distributed(folder, step, variant="plain"):
    torch = pytest.importorskip("torch")
    from tests.dcp.ranks import rows, save

    save(folder, [{"w": piece} for piece in rows(torch.full((4, 64), float(step)))], variant)
    return max(name for name in os.listdir(folder) if not name.endswith("metadata"))


def pieces(folder, step):
    return distributed(folder, step, "hugging face")


def split_gguf(folder, step):
    from tests.weights.test_gguf import write

    write(folder / "m.gguf", {n: (a, None) for n, a in tensors(step).items()}, split_max_tensors=1)
    return "m-00002-of-00002.gguf"


def onnx(folder, step):
    from tests.weights.test_onnx import with_external

    (folder / "m.data").write_bytes(np.full(12, step, "f").tobytes())
    with_external(folder / "m.onnx", "m.data")
    return "m.data"


def onnx_by_tensor(folder, step):
    """Each tensor has a file, which is named after it."""
    onnx = pytest.importorskip("onnx")
    weights = [onnx.numpy_helper.from_array(np.full(12, step, "f"), n) for n in ("fc1", "fc2")]
    graph = onnx.helper.make_graph([], "g", [], [], weights)
    apart = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(onnx.helper.make_model(graph), folder / "m.onnx", save_as_external_data=True, **apart)
    return "fc2"


def orbax(folder, step):
    shutil.copytree(JAX / "files-2", folder, dirs_exist_ok=True)
    if step == 2:
        one, other = folder / "params.kernel/0.0", folder / "params.kernel/0.1"
        first, second = one.read_bytes(), other.read_bytes()
        one.write_bytes(second)
        other.write_bytes(first)
    return "params.kernel/0.1"


SHARDED = [hugging_face, tensorflow, distributed, pieces, split_gguf, onnx_by_tensor]
with_orbax = pytest.mark.parametrize("saves", [*SHARDED, onnx, orbax], indirect=True)


@pytest.fixture(params=[*SHARDED, onnx])
def saves(request, tmp_path):
    """Two saves with the same names, as folders, and the name of one of their shards."""
    folders = tmp_path / "old", tmp_path / "new"
    for step, folder in enumerate(folders, 1):
        folder.mkdir()
        shard = request.param(folder, step)
    return *folders, shard


def ways_to_send(source, shard, target):
    (source / shard).with_name("renamed").write_bytes((source / shard).read_bytes())
    folder = os.path.dirname(f"{target}/{shard}")
    return [
        ["cp", source / shard, f"{folder}/"],
        ["mv", source / shard, folder],
        ["cp", (source / shard).with_name("renamed"), f"{target}/{shard}"],
        ["cp", f"{source}/{shard[:-1]}[{shard[-1]}]", f"{folder}/"],
        ["cp", "-r", f"{source}/.", target, "--include", shard],
        ["sync", source, target, "--include", shard],
    ]


@with_orbax
@pytest.mark.parametrize("large", [0, executor._LARGE_BYTES])
def test_no_way_of_naming_a_shard_mixes_two_saves(tvfs, saves, memory_root, large, monkeypatch):
    monkeypatch.setattr(executor, "_LARGE_BYTES", large)
    old, new, shard = saves
    make(memory_root, before := contents(str(old)))
    content = (new / shard).read_bytes()
    for target in (str(old), memory_root):
        for command in [*ways_to_send(new, shard, target), ["cp", "-", f"{target}/{shard}"]]:
            assert "would break" in tvfs(*command, status=1, stdin=content).stderr, command
            assert contents(target) == before and (new / shard).exists()


@pytest.mark.parametrize("saves", [*SHARDED, orbax], indirect=True)
@pytest.mark.parametrize("damage", [None, b""])
@pytest.mark.sweep(3)
def test_a_lost_shard_does_not_come_back_from_another_save(tvfs, saves, gcs_root, damage):
    old, new, shard = saves
    (old / shard).unlink() if damage is None else (old / shard).write_bytes(damage)
    make(gcs_root, before := contents(str(old)))
    for target in (str(old), gcs_root):
        for command in ways_to_send(new, shard, target):
            assert "would break" in tvfs(*command, status=1).stderr, command
            assert contents(target) == before
        tvfs("cp", "-rn", f"{new}/.", target, "--exclude", "renamed", status=None)
        assert contents(target) == before


@pytest.mark.parametrize(
    ("saves", "head"),
    [(hugging_face, "model.safetensors.index.json"), (onnx_by_tensor, "m.onnx")],
    indirect=["saves"],
)
@pytest.mark.parametrize("is_head_lost", [False, True])
def test_nor_does_it_with_an_index_that_both_saves_share(tvfs, saves, head, is_head_lost):
    old, new, shard = saves
    for name in [shard, head] if is_head_lost else [shard]:
        (old / name).unlink()
    before = contents(str(old))
    assert "another save" in tvfs("cp", new / head, new / shard, old, status=1).stderr
    assert contents(str(old)) == before


@pytest.mark.parametrize("saves", [orbax], indirect=True)
def test_a_folder_within_a_checkpoint_is_part_of_it(tvfs, saves, monkeypatch):
    old, new, _ = saves
    before = contents(str(old))
    monkeypatch.chdir(old / "params.kernel")
    for command in (["sync", new / "params.kernel", "."], ["cp", new / "params.kernel/0.0", "0.0"]):
        assert "would break" in tvfs(*command, status=1).stderr
    assert contents(str(old)) == before
    make(str(new), {"notes": b"new"})
    make(str(old), {"notes": b"old"})
    tvfs("cp", new / "notes", old)


@with_orbax
@pytest.mark.parametrize("command", ["cp", "mv", "pipe"])
@pytest.mark.parametrize("is_reversed", [False, True])
def test_a_save_can_be_sent_file_by_file(tvfs, saves, memory_root, command, is_reversed):
    files = contents(str(old := saves[0]))
    for name in sorted(files, reverse=is_reversed):
        source = ["cp", "-"] if command == "pipe" else [command, old / name]
        tvfs(*source, f"{memory_root}/{name}", stdin=files[name])
    assert contents(memory_root) == files


def test_two_damaged_shards_are_put_back_in_turn(tvfs, local_root, memory_root):
    make(local_root, files := model(1))
    shards = [name for name in files if name.endswith(".safetensors")]
    make(memory_root, files | {name: files[name][:-1] for name in shards})
    for name in shards:
        tvfs("cp", f"{local_root}/{name}", memory_root)
    assert contents(memory_root) == files


@with_orbax
@pytest.mark.parametrize("damage", [None, b"", b"rotten"])
def test_a_lost_or_damaged_shard_is_put_back(tvfs, saves, memory_root, damage):
    old, _, shard = saves
    files = contents(str(old))
    make(memory_root, without(files, shard) | ({} if damage is None else {shard: damage}))
    tvfs("cp", old / shard, f"{memory_root}/{shard}")
    assert contents(memory_root) == files


@pytest.mark.parametrize("save", [tensorflow, distributed])
def test_a_shard_that_fails_its_checksum_is_put_back(tvfs, save, tmp_path, memory_root):
    shard, files = save(tmp_path, 1), contents(str(tmp_path))
    ones = np.ones(4, "f").tobytes()
    make(memory_root, files | {shard: files[shard].replace(ones, bytes(16), 1)})
    tvfs("cp", tmp_path / shard, f"{memory_root}/")
    assert contents(memory_root) == files


def test_only_a_large_ordinary_file_is_replaced_without_loading_the_formats(tmp_path):
    code = (
        "import sys, tensorvfs as tv; from tensorvfs.transfer import executor; "
        "executor._LARGE_BYTES = 0; tv.transfer.copy('new', 'logs/old.tar'); "
        "assert 'tensorvfs.checkpoint.formats.registry' not in sys.modules; "
        f"tv.transfer.copy('new', '{SECOND}')"
    )
    make(str(tmp_path), model(1) | {"new": b"new", "logs/old.tar": b"old"})
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert b"would break" in result.stderr and (tmp_path / "logs/old.tar").read_bytes() == b"new"
    for each in registry._BY_CONTENT:
        names = [name.replace("*", "m") for name in (*each.suffixes, *each.data_names)]
        assert all(formats._BUILT_IN_DATA.search(n) for n in names if not n.endswith(".json"))
        marks = [name.replace("*", "1") for name in each.commit_marks[: 9 if each.suffixes else 1]]
        assert all(map(formats._BUILT_IN_HEADS.search, marks))


def test_a_sound_shard_stays_though_another_is_lost(tvfs, local_root, memory_root):
    make(memory_root, half := without(model(1), "model-00001-of-00002.safetensors"))
    make(local_root, model(2))
    tvfs("cp", f"{local_root}/{SECOND}", f"{memory_root}/", status=1)
    assert contents(memory_root) == half


def test_an_equal_shard_can_be_moved_there(tvfs, saves, memory_root):
    old, _, shard = saves
    make(memory_root, files := contents(str(old)))
    tvfs("mv", old / shard, memory_root)
    assert contents(memory_root) == files and not (old / shard).exists()


def test_all_files_of_a_save_may_be_named(tvfs, saves):
    old, new, _ = saves
    tvfs("cp", *new.iterdir(), old)
    assert contents(str(old)) == contents(str(new))


@pytest.mark.parametrize(("name", "most"), [("config.json", 1), ("new.txt", 0), ("model.bin", 0)])
def test_only_replacing_a_file_costs_a_listing(tvfs, local_root, gcs_root, name, most):
    make(local_root, {name: b"new"})
    make(gcs_root, model(1) | {"config.json": b"old"})
    with faulty(gcs_root) as (injector, view):
        tvfs("cp", f"{local_root}/{name}", f"{view(gcs_root)}/")
    assert sum(each in ("scan", "get_children") for each, *_ in injector.operations) == most


@pytest.mark.parametrize("command", [["sync"], ["cp", "-r"]], ids=" ".join)
@pytest.mark.parametrize("filters", ["--exclude ckpt-2*", "--exclude *.index", "--include check*"])
def test_a_state_file_does_not_go_without_its_checkpoint(
    tvfs,
    local_root,
    memory_root,
    saved,  # noqa: F811
    command,
    filters,
):
    make(local_root, saved(1, "ckpt-1") | saved(2, "ckpt-2") | {"checks.log": b""})
    arguments = (*command, f"{local_root}/.", memory_root, *filters.split())
    for flags in (["--dry-run"], []):
        assert "leave out the ckpt-2 that it names" in tvfs(*arguments, *flags).stderr
        assert not tv.gfile.exists(f"{memory_root}/checkpoint")
    tvfs(*command, f"{local_root}/.", memory_root, "--include", "ckpt-2*")
    tvfs(*arguments)
    assert step_in(memory_root) == 2


def test_ckpt_cp_spares_the_data_of_another_model(tvfs, tmp_path, memory_root):
    from tests.weights.test_onnx import with_external

    (tmp_path / "weights").write_bytes(bytes(48))
    model = with_external(tmp_path / "new.onnx", "weights")
    make(memory_root, old := {"old.onnx": model.read_bytes(), "weights": b"1" * 48})
    for flags in ([], ["-n"]):
        tvfs("ckpt", "cp", *flags, model, f"{memory_root}/", status=1)
        assert contents(memory_root) == old


def test_ckpt_cp_replaces_a_whole_save(tvfs, saves, memory_root):
    old, new, _ = saves
    make(memory_root, before := contents(str(old)))
    tvfs("ckpt", "cp", "-n", new, f"{memory_root}/", status=1)
    assert contents(memory_root) == before
    tvfs("ckpt", "cp", new, f"{memory_root}/")
    assert tools.diff(new, memory_root).ok and not tools.diff(old, memory_root).ok


@pytest.mark.parametrize("saves", [*SHARDED, orbax], indirect=True)
def test_a_mirror_keeps_a_shard_that_its_source_has_lost(tvfs, saves, memory_root):
    old, _, shard = saves
    tvfs("sync", old, memory_root)
    (old / shard).unlink()
    assert "not whole" in tvfs("sync", old, memory_root, "--delete").stderr
    assert tv.gfile.exists(f"{memory_root}/{shard}")


@with_orbax
def test_a_mirror_still_drops_other_files_beside_a_checkpoint(tvfs, saves, memory_root):
    old, _, shard = saves
    (notes := (old / shard).with_name("notes.txt")).write_text("text")
    tvfs("sync", old, memory_root)
    notes.unlink()
    assert not tvfs("sync", old, memory_root, "--delete").stderr
    assert not tv.gfile.exists(f"{memory_root}/{notes.relative_to(old).as_posix()}")
