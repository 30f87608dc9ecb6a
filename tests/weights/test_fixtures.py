"""Each format's own files, with no framework: names, optimizer state, folders, damage and cost."""

import json
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tools
from tensorvfs.checkpoint.model.names import select
from tests.support.stores import upload
from tests.weights.samples import BIAS, FIXTURES, KERNEL

TORCH = {"fc.weight": KERNEL.T, "fc.bias": BIAS}
TRAINING = {f"model/{name}": each for name, each in TORCH.items()}
TRAINING |= {"views/0": KERNEL, "views/1": KERNEL[:, 1]}
KERAS = {"layers/dense/vars/0": KERNEL, "layers/dense/vars/1": BIAS}
LEGACY = "model_weights/fc/sequential/fc"
MODELS = {
    "training.pt": ("torch", TRAINING, 6),
    "legacy.pt": ("torch", TRAINING, 6),
    "module.pt": ("torch", TORCH, 0),
    "hub": ("safetensors", TORCH, 0),
    "hub/pytorch_model.bin.index.json": ("torch", TORCH, 0),
    "model.keras": ("keras", KERAS, 6),
    "model.weights.h5": ("keras", KERAS, 6),
    "keras-shards": ("keras", KERAS, 0),
    "legacy.h5": ("keras", {f"{LEGACY}/kernel": KERNEL, f"{LEGACY}/bias": BIAS}, 6),
}
"""Each one's format, its weights, and how many tensors its optimizer has."""


@pytest.fixture
def files(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "files")


def assert_holds(path, expected):
    np.testing.assert_equal(tv.load_checkpoint(path).read(), expected)


@pytest.mark.parametrize("name", MODELS)
def test_weights_are_told_from_optimizer_state_also_after_a_conversion(name, tmp_path):
    kind, weights, slots = MODELS[name]
    assert tv.load_checkpoint(FIXTURES / name).format == kind
    tools.convert(FIXTURES / name, converted := tmp_path / "all.safetensors")
    for number, source in enumerate([FIXTURES / name, converted]):
        counts = {root.name: root.tensors for root in tools.tree(source)}
        assert (counts["weights"], counts.get("optimizer state", 0)) == (len(weights), slots)
        tools.edit(source, tmp_path / f"stripped{number}", strip_optimizer=True)
        assert_holds(tmp_path / f"stripped{number}", weights)


@pytest.mark.parametrize("name", [name for name in MODELS if "." in name])
def test_content_decides_the_format(name, files):
    renamed = (files / name).rename((files / name).with_name("download"))
    assert tv.load_checkpoint(renamed).format == MODELS[name][0]


def test_no_framework_is_imported_and_listing_pytorch_needs_no_numpy():
    code = f"""
import sys, tensorvfs as tv
assert len(tv.load_checkpoint("{FIXTURES}/training.pt")) and "numpy" not in sys.modules
for name in {list(MODELS)}:
    tv.load_checkpoint(f"{FIXTURES}/{{name}}").read()
assert not {{"torch", "keras", "tensorflow", "safetensors"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_keras_without_h5py_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(errors.UnimplementedError, match=r"tensorvfs\[keras\]"):
        tv.load_checkpoint(FIXTURES / "model.keras")


@pytest.mark.parametrize(
    ("name", "stored"), [("training.pt", KERNEL.T), ("model.keras", KERNEL)], ids=["torch", "keras"]
)
def test_a_changed_value_fails_the_archives_crc(name, stored, files):
    content = (files / name).read_bytes()
    (files / name).write_bytes(content.replace(stored.tobytes(), (stored + 1).tobytes()))
    checkpoint = tv.load_checkpoint(files / name)
    for tensor in MODELS[name][1].keys() - {"model/fc.bias"}:
        with pytest.raises(errors.DataLossError, match="checksum"):
            checkpoint[tensor].numpy()
    assert not tools.verify(checkpoint).ok


def test_a_changed_pickle_fails_its_crc(files):
    content = (files / "training.pt").read_bytes()
    (files / "training.pt").write_bytes(content.replace(b"fc.bias", b"fc.bios"))
    with pytest.raises(errors.DataLossError, match=r"data\.pkl fails its checksum"):
        tv.load_checkpoint(files / "training.pt")


@pytest.mark.parametrize("name", [name for name in MODELS if "." in name])
@pytest.mark.parametrize("share", [0.3, 0.9])
def test_a_download_that_was_cut_short_is_damage(name, share, files):
    content = (files / name).read_bytes()
    (files / name).write_bytes(content[: int(len(content) * share)])
    with pytest.raises(errors.DataLossError, match=f"{name}: not a sound"):
        tv.load_checkpoint(files / name)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_pytorch_file_that_was_zipped_again(method, tmp_path):
    with (
        zipfile.ZipFile(FIXTURES / "training.pt") as old,
        zipfile.ZipFile(tmp_path / "again.zip", "w", method) as new,
    ):
        new.mkdir("training")
        for name in sorted(old.namelist(), reverse=True):
            new.writestr(name, old.read(name))
    assert_holds(tmp_path / "again.zip", tv.load_checkpoint(FIXTURES / "training.pt").read())


def test_a_folder_gives_what_its_loaders_would(files):
    def opened():
        return tv.load_checkpoint(files / "hub").uri.rpartition("/")[2]

    shutil.copy(files / "module.pt", files / "hub/training_args.bin")
    assert opened() == "model.safetensors.index.json"
    assert tv.load_checkpoint(files / "hub").num_shards == 2
    (files / "hub/model.safetensors.index.json").unlink()
    assert opened() == "pytorch_model.bin.index.json"
    tv.save_checkpoint(files / "hub/bert_model.ckpt", TORCH)
    assert opened() == "bert_model.ckpt"
    (files / "model.weights.h5").unlink()
    with pytest.raises(errors.InvalidArgumentError, match=r"name one of: legacy\.h5, legacy\.pt"):
        tv.load_checkpoint(files)


def test_a_missing_shard_or_index_is_named(files):
    (files / "hub/model-00002-of-00002.safetensors").unlink()
    with pytest.raises(errors.NotFoundError, match=r"00002-of-00002\.safetensors: .* missing"):
        tv.load_checkpoint(files / "hub")
    assert [each.kind for each in tools.verify(files / "hub").damage] == ["missing shard"]
    (files / "keras-shards/model.weights.json").unlink()
    with pytest.raises(errors.NotFoundError, match=r"weights\.h5, but their JSON index is missing"):
        tv.load_checkpoint(files / "keras-shards")


@pytest.mark.parametrize("name", ["model.safetensors", "model-00002-of-00002.safetensors"])
def test_a_file_that_git_did_not_fetch_is_named(name, files):
    (files / "hub" / name).write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(errors.DataLossError, match=f"{name}: .*git lfs pull"):
        tv.load_checkpoint(files / "hub")


@pytest.mark.parametrize(
    ("home", "message"),
    [
        ("../module.pt", "not the name of a file beside it"),
        ("model-00001-of-00002.safetensors", "does not hold tensor 'fc.bias'"),
        (7, "not a sound index"),
    ],
)
def test_an_index_that_is_wrong(home, message, files):
    index = files / "hub/model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"fc.bias": home}}))
    with pytest.raises(errors.DataLossError, match=message):
        tv.load_checkpoint(index)


def test_an_index_saved_on_windows(files):
    index = files / "hub/model.safetensors.index.json"
    index.write_text(index.read_text(), "utf-8-sig", newline="\r\n")
    assert_holds(index, TORCH)


def test_a_shard_that_is_replaced_is_not_mixed_in(files, memory_root):
    upload(files / "hub", memory_root)
    checkpoint = tv.load_checkpoint(memory_root)
    shard = files / "hub/model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes().replace(BIAS.tobytes(), bytes(12)))
    tv.gfile.copy(shard, f"{memory_root}/{shard.name}", overwrite=True)
    with pytest.raises(errors.AbortedError):
        checkpoint.read()


@pytest.mark.parametrize(
    ("names", "kind"),
    [
        (["latest", "zero_to_fp32.py"], "DeepSpeed"),
    ],
)
def test_other_folders_are_named(names, kind, tmp_path):
    for name in names:
        (tmp_path / name).write_text("{}")
    with pytest.raises(errors.NotFoundError, match=f"the folder is an? {kind}"):
        tv.load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        ("pooler", ["pooler.w", "pooler/b"]),
        ("pooler/", ["pooler/b"]),
        ("model/h.1", ["model/h.1.w"]),
        ("*.1", ["model/h.1.w"]),
        ("scale_0", []),
    ],
)
def test_a_dot_divides_scopes(pattern, matches):
    names = ["pooler.w", "pooler/b", "poolers.w", "model/h.1.w", "model/h.10.w", "scale_0.5/w"]
    assert sorted(set(names) - set(select(names, exclude=pattern))) == matches


def test_the_tree_divides_at_dots_and_spells_names_as_they_are():
    model, _ = tools.tree(FIXTURES / "training.pt")[0].children
    assert (model.name, [each.name for each in model.children]) == ("model/fc", ["bias", "weight"])
    (weights,) = tools.tree(FIXTURES / "module.pt", include="fc.bias")
    assert [each.name for each in weights.children] == ["fc.bias"]
