"""GGUF, against the files and the values of its own package."""

import json
import struct
import sys

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tools
from tensorvfs.checkpoint.formats.gguf import QUANTIZATIONS
from tests.support.command import tvfs

gguf = pytest.importorskip("gguf")
Q8_0 = gguf.GGMLQuantizationType.Q8_0
VALUES = np.random.default_rng(0).standard_normal((4, 64), np.float32)
QUANTIZED = gguf.quants.quantize(VALUES, Q8_0)
SAMPLE = {"q": (QUANTIZED, Q8_0), "f": (VALUES, None), "i": (np.arange(3, dtype=np.int16), None)}


def write(path, tensors=SAMPLE, alignment=None, epsilon=1e-5, word="token", **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_layer_norm_rms_eps(epsilon)
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_token_list([f"{word} {n}" for n in range(300)])
    for name, (array, kind) in tensors.items():
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("seed", range(3))
def test_random_blocks_of_every_quantization_agree_with_the_package(seed, tmp_path):
    random, tensors = np.random.default_rng(seed), {}
    for kind in map(gguf.GGMLQuantizationType, QUANTIZATIONS):
        row = gguf.GGML_QUANT_SIZES[kind][1] * random.integers(1, 4)
        shape = (*random.integers(1, 4, random.integers(0, 3)), row)
        tensors[kind.name] = random.integers(0, 256, shape, np.uint8), kind
    for dtype in ("f2", "f4", "f8", "i1", "i2", "i4", "i8"):
        tensors[dtype] = random.integers(-99, 99, (3, 5)).astype(dtype), None
    path = write(tmp_path / "model", tensors, alignment=[None, 8, 256][seed])
    checkpoint = tv.load_checkpoint(path)
    for theirs in gguf.GGUFReader(path).tensors:
        with np.errstate(all="ignore"):
            kind = tensors[theirs.name][1]
            expected = gguf.quants.dequantize(theirs.data, kind) if kind else theirs.data
        ours = checkpoint[theirs.name]
        assert ours.quantization == (kind.name if kind else None)
        np.testing.assert_array_equal(ours.numpy(), np.asarray(expected), strict=True)
        np.testing.assert_array_equal(ours[..., 1::7], expected[..., 1::7])


def test_a_row_of_a_large_tensor_does_not_cost_all_of_it(tmp_path):
    blocks = np.tile(QUANTIZED, (20_000, 1))
    checkpoint = tv.load_checkpoint(write(tmp_path / "m.gguf", {"q": (blocks, Q8_0)}))
    expected = gguf.quants.dequantize(blocks, Q8_0)
    before = tv.metrics.get("bytes_read")
    np.testing.assert_array_equal(checkpoint["q"][50_001], expected[50_001])
    assert 0 < tv.metrics.get("bytes_read") - before < blocks.nbytes / 4
    np.testing.assert_array_equal(checkpoint.read()["q"], expected)
    tools.convert(checkpoint, tmp_path / "m.safetensors")
    np.testing.assert_array_equal(tv.load_variable(tmp_path / "m.safetensors", "q"), expected)


def test_a_listing_shows_the_quantization_and_the_metadata(tmp_path):
    path = write(tmp_path / "m.gguf")
    shown = tvfs("ckpt", "ls", path, check=0).stdout
    assert "float32 (Q8_0)" in shown and "general.architecture" in shown
    listed = json.loads(tvfs("ckpt", "ls", "--json", path, check=0).stdout)
    assert [each.get("quantization") for each in listed["tensors"]] == ["Q8_0", None, None]
    assert listed["metadata"].pop("tokenizer.ggml.tokens").startswith("[300 strings, CRC ")
    assert listed["metadata"] == {
        "general.architecture": "llama",
        "llama.attention.layer_norm_rms_epsilon": "1e-05",
        "nested": "[[1, 2], [3]]",
    }


def test_only_quantized_values_need_the_package(tmp_path, monkeypatch):
    path = write(tmp_path / "m.gguf")
    monkeypatch.setitem(sys.modules, "gguf", None)
    checkpoint = tv.load_checkpoint(path)
    np.testing.assert_array_equal(checkpoint["f"], VALUES)
    with pytest.raises(errors.UnimplementedError, match=r"tensorvfs\[gguf\]"):
        checkpoint["q"].numpy()


def test_big_endian_numbers_are_read_and_blocks_are_refused(tmp_path):
    checkpoint = tv.load_checkpoint(write(tmp_path / "m.gguf", endianess=gguf.GGUFEndian.BIG))
    np.testing.assert_array_equal(checkpoint["f"], VALUES)
    with pytest.raises(errors.UnimplementedError, match="big-endian Q8_0"):
        checkpoint["q"].numpy()


def test_the_first_part_and_the_folder_stand_for_a_split_model(tmp_path):
    write(tmp_path / "m.gguf", split_max_tensors=1, small_first_shard=True)
    first, second, third, fourth = sorted(tmp_path.iterdir())
    assert list(tv.load_checkpoint(first).read()) == list(tv.load_checkpoint(tmp_path)) == [*SAMPLE]
    assert list(tv.load_checkpoint(third)) == ["f"]
    write(tmp_path / "other.gguf")
    assert tools.verify(tmp_path).tensors == 6
    fourth.write_bytes(second.read_bytes())
    with pytest.raises(errors.DataLossError, match="not part 4"):
        tv.load_checkpoint(first)
    fourth.unlink()
    with pytest.raises(errors.NotFoundError, match="00004-of-00004"):
        tv.load_checkpoint(first)
    with pytest.raises(errors.DataLossError, match="first of 4 parts"):
        tv.load_checkpoint(first.rename(tmp_path / "renamed.gguf"))


def test_a_folder_still_opens_as_the_model_that_was_exported(tmp_path):
    np.savez(tmp_path / "weights.npz", w=VALUES)
    write(tmp_path / "weights.gguf")
    assert tv.load_checkpoint(tmp_path).format == "npz"


def test_a_file_cut_anywhere_is_refused(tmp_path):
    content = write(tmp_path / "m.gguf", {"f": (VALUES, None), "q": SAMPLE["q"]}).read_bytes()
    for size in range(4, len(content) - 32, 97):
        (tmp_path / "m.gguf").write_bytes(content[:size])
        with pytest.raises(errors.DataLossError, match="cut short"):
            tv.load_checkpoint(tmp_path / "m.gguf").read()


def test_counts_past_the_limit_are_refused_at_once(tmp_path):
    (tmp_path / "m.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 1 << 40, 0))
    with pytest.raises(errors.DataLossError, match="limit of 5,000,000"):
        tv.load_checkpoint(tmp_path / "m.gguf")


def test_diff_compares_the_headers_but_not_how_files_are_laid_out(tmp_path):
    path = write(tmp_path / "m.gguf")
    other = write(tmp_path / "other.gguf", epsilon=1e-6, word="TOKEN")
    epsilon, tokens = tools.diff(path, other).values
    assert (epsilon.first, epsilon.second) == ("1e-05", "1e-06")
    assert tokens.name == "tokenizer.ggml.tokens"
    (tmp_path / "split").mkdir()
    write(tmp_path / "split/m.gguf", split_max_tensors=1)
    assert tools.diff(path, write(other, alignment=256)).ok
    assert tools.diff(path, tmp_path / "split").ok
    assert not tools.convert(path, tmp_path / "m.safetensors").skipped
    assert tools.diff(path, tmp_path / "m.safetensors").ok


def test_average_refuses_quantized_tensors_that_differ(tmp_path):
    path, target = write(tmp_path / "m.gguf"), tmp_path / "mean.safetensors"
    for changed in (gguf.quants.quantize(-VALUES, Q8_0), Q8_0), (-VALUES, None):
        other = write(tmp_path / "other.gguf", SAMPLE | {"q": changed})
        with pytest.raises(errors.InvalidArgumentError, match="'q' belongs to quantized"):
            tools.average([path, other], target)
    assert not target.exists()
    tools.average([path, write(other, SAMPLE | {"f": (-VALUES, None)})], target)
    assert not tv.load_variable(target, "f").any()
