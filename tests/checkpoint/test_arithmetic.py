"""``--dtype`` and ``average`` leave alone, or refuse, what arithmetic would spoil."""

import ml_dtypes
import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tools
from tests.checkpoint.test_commands import ckpt

PLAIN = {"norm.weight": np.full(4, 0.3, "f4"), "norm.scale": np.full(4, 0.3, "f4")}
SCALE = np.full(4, 0.1234567, "f4")


def matrix(dtype):
    return np.ones((4, 4), dtype)


QUANTIZED = {
    "int8": {"fc.weight": matrix("i1"), "fc.weight_scale": SCALE, "fc.input_scale": SCALE},
    "no scope": {"weight": matrix("i1"), "weight_scale": SCALE},
    "float8": {"fc.weight": matrix(ml_dtypes.float8_e4m3fn), "fc.weight_scale_inv": SCALE},
    "GPTQ": {"fc.qweight": matrix("i4"), "fc.qzeros": matrix("i4"), "fc.scales": SCALE},
    "MLX": {"fc.weight": matrix("u4"), "fc.scales": SCALE, "fc.biases": SCALE},
    "bitsandbytes 8": {"fc.weight": matrix("i1"), "fc.SCB": SCALE},
    "bitsandbytes 4": {
        "fc.weight": np.ones((8, 1), "u1"),
        "fc.weight.absmax": SCALE,
        "fc.weight.quant_map": SCALE,
    },
    "MXFP4": {"mlp.up_blocks": matrix("u1"), "mlp.up_scales": matrix("u1")},
    "quanto": {"fc.weight._data": matrix("i1"), "fc.weight._scale": SCALE},
    "Keras": {"layers/dense/vars/0": matrix("i1"), "layers/dense/vars/1": SCALE},
    "Flax": {"dense/kernel/qvalue": matrix("i1"), "dense/kernel/scale": SCALE},
    "a vector": {"table": np.ones(8, "i1"), "table_scale": SCALE},
}


@pytest.fixture
def save(tmp_path):
    return lambda name, tensors: tv.save_checkpoint(tmp_path / name, tensors)


@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_cast_leaves_quantized_tensors_and_their_scales(kind, save, tmp_path):
    result = tools.convert(save("m", QUANTIZED[kind] | PLAIN), tmp_path / "out", dtype="bfloat16")
    assert result.retyped == dict.fromkeys(sorted(PLAIN), "bfloat16")
    assert tools.diff(result.uri, QUANTIZED[kind], exclude="norm").ok


def test_masks_positions_and_random_states_do_not_make_a_model_quantized(save, tmp_path):
    others = {"attn.mask": matrix("u1"), "swin.index": matrix("i8"), "rng": np.ones(8, "u1")}
    floats = {"attn.w": SCALE, "swin.logit_scale": SCALE, "scale": SCALE}
    floats["unscaled.w"] = matrix(ml_dtypes.float8_e4m3fn)
    result = tools.convert(save("m", others | floats), tmp_path / "out", dtype="float16")
    assert result.retyped.keys() == floats.keys()


@pytest.mark.parametrize(
    "name", ["state/0/step", "optimizer.state.0.step", "global_step", "opt/count", "beta2_power"]
)
def test_a_cast_leaves_step_counters_also_when_they_are_renamed(name, save, tmp_path):
    source = save("m", {name: np.float32(12345), "step": np.full(2, 0.5)})
    tools.edit(source, tmp_path / "out", dtype="bfloat16", mapping={name: "n"})
    written = tv.load_checkpoint(tmp_path / "out")
    assert written["n"].numpy() == 12345 and written["step"].dtype == "bfloat16"


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn", "float8_e5m2"])
def test_a_tensor_that_would_become_all_zeros_is_refused(dtype, save, tmp_path):
    tiny = np.zeros(600_000, "f4")
    tiny[5] = -1e-8
    mostly_tiny = tiny.copy()
    mostly_tiny[-1] = 1
    source = save("m", {"tiny": tiny, "zeros": np.zeros(3), "mostly tiny": mostly_tiny})
    with pytest.raises(errors.InvalidArgumentError, match=r"'tiny' .* 100% .* --keep-dtype"):
        tools.convert(source, tmp_path / "out", dtype=dtype)
    assert not list(tmp_path.glob("out*"))
    kept = ckpt(
        "convert", source, tmp_path / "out", "--dtype", dtype, "--keep-dtype=tiny", "--json"
    )
    assert kept["retyped"].keys() == {"zeros", "mostly tiny"}
    tools.convert(source, tmp_path / "lost", dtype=dtype, allow_overflow=True)
    assert not tv.load_variable(tmp_path / "lost", "tiny").any()


@pytest.mark.parametrize("size", [1000, 600_000])
def test_a_tensor_that_would_be_nearly_wiped_out_is_refused(size, save, tmp_path):
    random = np.random.default_rng(0)
    weights = random.normal(0, 0.02, size).astype("f4")
    half_dead, sparse = weights.copy(), weights * (random.random(size) < 0.01)
    half_dead[: size * 2 // 3] *= 1e-20
    moment = np.full(size, 1e-9, "f4")
    moment[::50] = 1e-4
    source = save("m", {"w": weights, "half dead": half_dead, "sparse": sparse, "v": moment})
    with pytest.raises(errors.InvalidArgumentError, match=r"'v' .* 98% .* --keep-dtype"):
        tools.convert(source, tmp_path / "out", dtype="float16")
    for dtype in ("float16", "float8_e4m3fn"):
        assert len(tools.convert(source, tmp_path / dtype, dtype=dtype, exclude="v").retyped) == 3
    assert "v" in tools.convert(source, tmp_path / "out", dtype="bfloat16").retyped


@pytest.mark.parametrize(
    ("options", "message"),
    [({"dtype": "half", "keep_dtype": "nrom"}, "matches no"), ({"keep_dtype": "norm"}, "--dtype")],
)
def test_a_keep_dtype_that_would_do_nothing_is_refused(options, message, save, tmp_path):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        tools.convert(save("m", PLAIN), tmp_path / "out", **options)


def test_a_tool_that_writes_warns_of_an_exclude_that_matches_nothing(save, tmp_path):
    plain, more = save("plain", PLAIN), save("more", PLAIN | {"optimizer/m": SCALE})
    for tool, source in ((tools.convert, more), (tools.edit, more), (tools.average, [more, plain])):
        with pytest.warns(UserWarning, match="'optimiser' matches no"):
            tool(source, tmp_path / "out", exclude=["optimizer", "optimiser"], dry_run=True)
        assert tool(source, tmp_path / "out", exclude="optimizer", dry_run=True).tensors == 2


@pytest.mark.parametrize("kind", QUANTIZED)
def test_quantized_weights_are_averaged_only_if_they_are_all_the_same(kind, save, tmp_path):
    first = save("first", QUANTIZED[kind] | PLAIN)
    for name, array in QUANTIZED[kind].items():
        other = save("other", QUANTIZED[kind] | PLAIN | {name: array + array})
        with pytest.raises(errors.InvalidArgumentError, match=f"'{name}' belongs to quantized"):
            tools.average([other, first], tmp_path / "mean")
    frozen = save("frozen", QUANTIZED[kind] | {name: 3 * each for name, each in PLAIN.items()})
    mean = tools.average([frozen, first], tmp_path / "mean").uri
    expected = QUANTIZED[kind] | {name: 2 * each for name, each in PLAIN.items()}
    assert tools.diff(mean, expected, atol=1e-7).ok


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64", "complex64"])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "Inf")])
def test_average_names_the_source_that_diverged(value, word, dtype, save, tmp_path):
    sources = [
        save(name, {"w": np.array([-np.inf, last], dtype)})
        for name, last in {"a": 1, "diverged": value, "c": 3}.items()
    ]
    with pytest.raises(errors.InvalidArgumentError, match=f"diverged.*'w' holds {word}"):
        tools.average(sources, tmp_path / "mean")
    tools.average(sources[::2], tmp_path / "mean")
    assert tv.load_variable(tmp_path / "mean", "w")[1] == 2


def test_average_names_its_sources(tmp_path):
    run = tv.CheckpointDirectory(tmp_path / "run", max_to_keep=5)
    sources = [run.save(PLAIN, number) for number in (300, 350, 600)][1:]
    arguments = ("average", tmp_path / "run", "--last", 2, tmp_path / "mean")
    assert ckpt(*arguments, "--dry-run", "--json")["sources"] == sources
    assert ckpt(*arguments).splitlines()[:2] == [f"average {each}" for each in sources]
