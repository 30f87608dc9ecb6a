"""Mappings that permute axes, ``diff`` through them, and real models that come out right."""

import itertools
import re
import shutil

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs.checkpoint import tools
from tensorvfs.checkpoint.tools import comparing, renaming
from tensorvfs.checkpoint.tools.mapping_file import read_mapping
from tensorvfs.errors import InvalidArgumentError
from tests.checkpoint.oracle import assert_holds
from tests.support.shared import PROJECT
from tests.support.stores import upload

RANDOM = np.random.default_rng(0)
DISTILGPT2 = PROJECT / ".models" / "distilgpt2"


def test_the_manuals_mapping_ports_a_square_kernel(tmp_path):
    torch = pytest.importorskip("torch")
    library = pytest.importorskip("safetensors.torch")
    manual = (PROJECT / "docs" / "converting.md").read_text()
    (mapping := tmp_path / "names").write_text(re.search(r"# TensorFlow  [^`]*", manual)[0])
    kernel, bias, inputs = (RANDOM.random(shape, np.float32) for shape in [(8, 8), 8, (5, 8)])
    source = tv.save_checkpoint(tmp_path / "tf", {"hidden/kernel": kernel, "hidden/bias": bias})
    tools.edit(source, ported := tmp_path / "ported.safetensors", mapping=mapping)
    model = torch.nn.ModuleDict({"hidden": torch.nn.Linear(8, 8)})
    model.load_state_dict(library.load_file(ported))
    outputs = model.hidden(torch.from_numpy(inputs)).detach()
    np.testing.assert_allclose(outputs, inputs @ kernel + bias, rtol=1e-5)
    assert tools.diff(source, model.state_dict(), mapping=mapping).ok
    names_only = {"hidden/kernel": "hidden.weight", "hidden/bias": "hidden.bias"}
    (wrong,) = tools.diff(source, ported, mapping=names_only).differences
    assert wrong.name == "hidden.weight"


@pytest.mark.parametrize("axes", [*itertools.permutations(range(3)), (-1, 0, 1)])
def test_axes_are_taken_as_numpy_takes_them_in_any_number_of_passes(memory_root, monkeypatch, axes):
    monkeypatch.setattr(renaming, "_HELD_BYTES", 100)
    monkeypatch.setattr(renaming, "_STEP_BYTES", 24)
    cube = np.arange(60).reshape(3, 4, 5)
    tensors = {"cube": cube, "empty": cube[:0], "words": cube.astype(bytes).astype(object)}
    source = tv.save_checkpoint(f"{memory_root}/in", tensors, max_shard_size=200)
    result = tools.edit(source, f"{memory_root}/out", mapping={n: (n, axes) for n in tensors})
    assert result.permuted["cube"] == [axis % 3 for axis in axes]
    assert_holds(tv.load_checkpoint(result.uri), {n: t.transpose(axes) for n, t in tensors.items()})


@pytest.mark.parametrize("new", [("b", (0, 0)), ("b", (1, 2)), ("b", (2, 1, 0)), ("b", "10"), 3])
def test_wrong_axes_are_refused(new):
    with pytest.raises(InvalidArgumentError, match="axes"):
        tools.diff({"a": np.eye(2)}, {"b": np.eye(2)}, mapping={"a": new})


@pytest.mark.parametrize(
    "text",
    [
        "k -> w (1, 0)\nb -> c[0,1]",
        "k w 1 0  # dense\r\nb -> c[0,1]\r\n",
        "k\tw\t[1,0]\nb\tc[0,1]\t\n",
        'k,w,"1,0"\nb,"c[0,1]",\n',
        'old,new,axes\nk,w,(1, 0)\nb,"c[0,1]",\n',
        "old new\nk w (1, 0)\nb c[0,1]",
        "Axes;Note;From;To\n1 0;dense;k;w\n;;b;c[0,1]",
        '{"k": ["w", [1, 0]], "b": "c[0,1]"}',
        '[["k", "w", [1, 0]], ["b", "c[0,1]"]]',
    ],
)
def test_a_mapping_file_gives_axes(tmp_path, text):
    (tmp_path / "names").write_bytes(text.encode())
    assert read_mapping(tmp_path / "names") == {"k": ("w", (1, 0)), "b": "c[0,1]"}


@pytest.mark.parametrize(
    "text",
    [
        "old,new,axes\nk,w,yes",
        "old,new,transpose\nk,w,yes",
        'old,new,order\nk,w,"(1, 0)"',
        "k -> w(1,0)",
        '{"k": "w (1, 0)"}',
        '{"k": ["w", ["1", "0"]]}',
    ],
)
def test_axes_that_cannot_be_read_are_not_ignored(tmp_path, text):
    (tmp_path / "names").write_text(text)
    with pytest.raises(InvalidArgumentError, match="1, 0"):
        read_mapping(tmp_path / "names")


@pytest.mark.parametrize("scale", [1, 1e300, 1e-300])
@pytest.mark.parametrize("changed", [[0], [17], [29], [5, 25]])
def test_the_relative_norm_counts_the_equal_parts_too(monkeypatch, scale, changed):
    monkeypatch.setattr(comparing, "STEP", 8)
    first = (second := RANDOM.random(30)).copy()
    first[changed] += 1
    (found,) = tools.diff({"w": first * scale}, {"w": second * scale}).tensors
    assert found.relative_norm == pytest.approx(len(changed) ** 0.5 / np.linalg.norm(second))


def test_the_relative_norm_at_its_ends():
    first = {"nan": np.nan, "same": 1.0, "words": "a", "zero": 1.0}
    result = tools.diff(first, {"nan": 1.0, "same": 1.0, "words": "b", "zero": 0.0})
    assert [each.relative_norm for each in result.tensors] == [np.inf, 0, None, np.inf]
    assert 'data-value="Infinity" style="background:hsl(0 ' in result.to_html()


@pytest.mark.skipif(not DISTILGPT2.is_dir(), reason="`make models` downloads distilgpt2")
@pytest.mark.slow
def test_distilgpt2_goes_from_s3_into_transformers(minio_root, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from tensorvfs.runtime.torch import read

    def logits(model):
        with torch.no_grad():
            return model.eval()(torch.tensor([[464, 2068, 7586, 21831]])).logits

    model = transformers.GPT2LMHeadModel.from_pretrained(DISTILGPT2)
    expected = logits(model)
    upload(DISTILGPT2, f"{minio_root}/model")
    tools.convert(f"{minio_root}/model", tmp_path / "model.safetensors", max_shard_size="200MB")
    shutil.copy(DISTILGPT2 / "config.json", tmp_path)
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert torch.equal(logits(model.from_pretrained(tmp_path)), expected)

    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    model.load_state_dict(read(f"{minio_root}/model"), strict=False)
    assert torch.equal(logits(model), expected)
    shutil.rmtree(tmp_path)
