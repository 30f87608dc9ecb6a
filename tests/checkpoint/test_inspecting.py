"""verify, stats, diff and tree."""

import math
from html.parser import HTMLParser

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tools
from tensorvfs.checkpoint.tools.measuring import Moments
from tests.checkpoint import crafting, samples
from tests.checkpoint.samples import FIXTURES
from tests.support.shared import cases
from tests.support.stores import upload


def layers(seed, size=100):
    random = np.random.default_rng(seed)
    return {f"layer{n}": random.normal(size=size).astype(np.float32) for n in range(8)}


def findings(path, **arguments):
    return [
        (each.kind, each.tensor, each.offset) for each in tools.verify(path, **arguments).damage
    ]


@pytest.mark.parametrize("sample", ["v1", "v1-sharded", "v2", "object"])
def test_sound_checkpoints_pass_on_every_backend(root, sample):
    upload(FIXTURES / sample, root)
    reports = []
    result = tools.verify(root, progress=lambda *report: reports.append(report))
    assert result.ok and result.tensors == len(tv.list_variables(root))
    assert reports[0][0] == 0 < reports[-1][0] == reports[-1][1]
    assert tools.stats(root).ok and tools.diff(root, FIXTURES / sample).ok


def test_verify_reports_all_damage_and_tells_its_kinds_apart(tmp_path):
    prefix = tv.save_checkpoint(tmp_path / "model", layers(0), max_shard_size=800)
    tv.save_checkpoint(tmp_path / "other", layers(1), max_shard_size=800)
    shards = sorted(tmp_path.glob("model.data-*"))
    shards[0].unlink()
    shards[1].write_bytes(shards[1].read_bytes()[:700])
    crafting.flip(shards[2], 450)
    (tmp_path / "other.data-00003-of-00004").replace(shards[3])
    assert findings(prefix) == [
        ("missing shard", "layer0", 0),
        ("missing shard", "layer1", 400),
        ("truncated", "layer3", 400),
        ("flipped bits", "layer5", 400),
        ("foreign shard", "layer6", 0),
        ("foreign shard", "layer7", 400),
    ]
    assert tools.verify(prefix).damage[3].file == str(shards[2])
    assert findings(prefix, include=["layer[2-5]"], exclude="layer3") == [
        ("flipped bits", "layer5", 400)
    ]


@pytest.mark.parametrize("size", [60, 3000])
def test_a_foreign_shard_of_another_size_is_not_called_truncated(tmp_path, size):
    prefix = tv.save_checkpoint(tmp_path / "model", layers(0))
    tv.save_checkpoint(tmp_path / "other", layers(1, size))
    (tmp_path / "other.data-00000-of-00001").replace(f"{prefix}.data-00000-of-00001")
    assert {kind for kind, *_ in findings(prefix)} == {"foreign shard"}


def test_damage_that_prevents_listing_is_a_finding_too(tmp_path):
    prefix = samples.copy_of("v1-sharded", tmp_path)
    shard = tmp_path / "model-00001-of-00002"
    crafting.flip(shard, 9)
    assert findings(prefix) == [("flipped bits", None, None)]
    shard.write_bytes(shard.read_bytes()[:-9])
    assert findings(prefix) == [("truncated", None, None)]
    shard.unlink()
    assert findings(prefix) == [("missing shard", None, None)]
    with pytest.raises(errors.NotFoundError):
        tools.verify(tmp_path / "typo")


@pytest.mark.parametrize(("folder", "expected"), cases("v1", "v2"))
@pytest.mark.sweep(12)
def test_the_tools_on_the_corpus(folder, expected, memory_root):
    tensors = expected["tensors"]
    lost = {
        name for name, each in tensors.items() if not each["sha256"] and each["dtype"] != "variant"
    }
    assert {(kind, name) for kind, name, _ in findings(folder)} == {
        ("missing shard", n) for n in lost
    }
    assert sum(scope.tensors for scope in tools.tree(folder)) == len(tensors)
    if not lost:
        tools.convert(folder, f"{memory_root}/copy", max_shard_size="100kB")
        assert tools.diff(folder, f"{memory_root}/copy").ok
        assert len(tools.stats(folder).tensors) == len(tensors)


@pytest.mark.parametrize(
    "dtype", ["float32", "float16", ml_dtypes.bfloat16, "int64", "bool", "complex64"]
)
def test_stats_agree_with_numpy_across_chunks(tmp_path, dtype):
    values = np.random.default_rng(0).normal(3, 40, 1_200_000) * np.linspace(0, 1, 1_200_000)
    array = values.astype(dtype)
    (found,) = tools.stats(
        tv.save_checkpoint(tmp_path / "m", {"w": array}, max_shard_size="3MB")
    ).tensors
    wide = np.abs(array.astype(complex)) if dtype == "complex64" else array.astype(float)
    assert (found.min, found.max, found.zeros) == (wide.min(), wide.max(), (wide == 0).sum())
    assert (found.mean, found.std) == pytest.approx((wide.mean(), wide.std()), rel=1e-12)
    edges = found.histogram.start + found.histogram.width * np.arange(
        len(found.histogram.counts) + 1
    )
    assert found.histogram.counts == np.histogram(wide, edges)[0].tolist()


@settings(max_examples=300)
@given(
    st.lists(
        arrays(float, st.integers(1, 4), elements=st.floats(allow_nan=False, allow_infinity=False)),
        min_size=1,
        max_size=4,
    )
)
def test_moments_hold_over_the_whole_range_of_float64(chunks):
    moments, wide = Moments(), np.concatenate(chunks).astype(np.longdouble)
    with np.errstate(all="ignore"):
        for chunk in chunks:
            moments.add(chunk.copy(), float(chunk.min()), float(chunk.max()))
    slack = float(np.abs(wide).max()) * 1e-12 + 1e-320
    assert moments.mean == pytest.approx(float(wide.mean()), abs=slack)
    assert moments.deviation == pytest.approx(float(wide.std()), abs=slack)
    assert sum(moments.histogram.counts) == len(wide) and len(moments.histogram.counts) <= 32


def test_nan_and_inf_are_findings_and_stay_out_of_the_figures(memory_root):
    tensors = {"bad": [1, np.nan, -np.inf, 3, np.nan], "lost": np.nan, "id": 2**62 + 1, "text": "a"}
    result = tools.stats(tv.save_checkpoint(f"{memory_root}/m", tensors))
    bad, identifier, lost, text = result.tensors
    assert not result.ok and (bad.nan, bad.inf, bad.min, bad.max, bad.mean) == (2, 1, 1, 3, 2)
    assert (identifier.max, lost.nan, lost.mean, text.mean) == (2**62 + 1, 1, None, None)


def test_diff(memory_root):
    big = np.ones((600, 500), np.float32)
    changed = big.copy()
    changed[0, 1], changed[599, 7] = 1.25, 3
    first = {
        "gone": 1,
        "shape": [1],
        "type": np.float32(1),
        "big": big,
        "nan": [np.nan, np.inf, 0.0],
    }
    second = {
        "new": 1,
        "shape": [[1]],
        "type": np.float16(1),
        "big": changed,
        "nan": [np.nan, np.inf, -0.0],
    }
    first |= {"id": -(2**62), "text": ["a", "b"], "lost": [1.0]}
    second |= {"id": 1 - 2**62, "text": ["a", "c"], "lost": [np.nan]}
    pair = (
        tv.save_checkpoint(f"{memory_root}/a", first),
        tv.save_checkpoint(f"{memory_root}/b", second),
    )
    found = {each.name: each for each in tools.diff(*pair).tensors}
    assert {name: each.status for name, each in found.items()} == {
        **dict.fromkeys(("big", "id", "text", "lost"), "values"),
        "gone": "only in first",
        "new": "only in second",
        "nan": "same",
        "shape": "shape",
        "type": "dtype",
    }
    assert (found["big"].differing, found["big"].max_error, found["big"].max_error_at) == (
        2,
        2,
        [599, 7],
    )
    assert (found["id"].max_error, found["lost"].max_error) == (1, math.inf)
    assert tools.diff(*pair, include="big", atol=0.25).tensors[0].differing == 1
    assert tools.diff(*pair, include=["big", "type"], rtol=0.7, ignore_dtype=True).ok
    assert not tools.diff(*pair, include="lost", atol=1e300, rtol=1e300).ok


def test_patterns(memory_root):
    prefix = tv.save_checkpoint(
        f"{memory_root}/m", dict.fromkeys(["a/w", "a/b/w", "ab", "x[0]"], 1)
    )

    def chosen(**patterns):
        return [each.name for each in tools.stats(prefix, **patterns).tensors]

    assert chosen(include="a") == chosen(include="a/") == chosen(include="*/w") == ["a/b/w", "a/w"]
    assert chosen(include="x[0]") == chosen(exclude=["a*", "absent"]) == ["x[0]"]
    with pytest.raises(errors.InvalidArgumentError, match=r"matches no tensor; '\*w\*' would"):
        chosen(include="w")


def test_a_tree_parts_weights_from_optimizer_state():
    weights, state, other = tools.tree(FIXTURES / "object")
    assert (weights.parameters, state.parameters) == (6 + 3 + 1, 2 * (6 + 3) + 2)
    assert [each.variable_name for each in weights.children[0].children] == [
        "dense/bias",
        "dense/kernel",
    ]
    assert other.tensors == 2


class Page(HTMLParser):
    scripts = 0

    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), []
        self.feed(html.replace("<wbr>", ""))  # Only a place where a line may break.

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.scripts += tag == "script"
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text.append(data)


def test_names_stay_text_in_a_page_that_loads_nothing(memory_root):
    name = '"><script src=x>alert(1)</script><img onerror=x>&amp;'
    pair = [
        tv.save_checkpoint(f"{memory_root}/<b>{n}", {name: [n, 2.0], "\udcff\x1b": 1})
        for n in (0, 1)
    ]
    for html in (tools.stats(pair[0]).to_html(), tools.diff(*pair).to_html()):
        page = Page(html.encode().decode())
        assert name in page.text and "\\udcff\\x1b" in page.text and "svg" in page.tags
        assert not page.tags & {"img", "link", "b"} and not page.attributes & {"src", "onerror"}
        assert page.scripts == 1 and "script-src 'sha256-" in html  # Only our own.


@pytest.mark.parametrize("value", ["0", "7", "-0.25"])
def test_the_axis_of_a_constant_tensor_names_only_its_value(memory_root, value):
    prefix = tv.save_checkpoint(f"{memory_root}/m", {"bias": np.full(5, float(value))})
    assert f"{value} to {value}, up to 5 a bar" in Page(tools.stats(prefix).to_html()).text
