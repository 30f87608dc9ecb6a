"""convert, edit and average."""

import json
import os
import pickle

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tools
from tensorvfs.checkpoint.tools.mapping_file import read_mapping
from tensorvfs.checkpoint.tools.optimizer_state import optimizer_state
from tests.checkpoint import crafting, oracle, samples
from tests.checkpoint.oracle import assert_holds, assert_same
from tests.checkpoint.samples import FIXTURES, TENSORS
from tests.support.stores import read

GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
NUMBERS = {name: array for name, array in TENSORS.items() if name != "words"}
with_tensorflow = pytest.mark.xdist_group("oracle")


@pytest.mark.parametrize("sample", ["v1-sharded", "v2"])
def test_through_each_format_and_back_on_every_backend(root, sample):
    tools.convert(FIXTURES / sample, f"{root}/a/m.safetensors", exclude="words")
    theirs = safetensors.numpy.load(read(f"{root}/a/m.safetensors"))
    tools.convert(FIXTURES / sample, f"{root}/b/m.npz", skip_unsupported=True)
    with tv.open(f"{root}/b/m.npz", "rb") as file:
        numpys = dict(np.load(file, allow_pickle=False))
    for name in NUMBERS:
        assert_same(theirs[name], TENSORS[name]), assert_same(numpys[name], TENSORS[name])
    for source in ("a/m.safetensors", "b/m.npz"):
        tools.convert(f"{root}/{source}", f"{root}/back", overwrite=True)
        assert_holds(tv.load_checkpoint(f"{root}/back"), NUMBERS)


@pytest.mark.parametrize("suffix", ["safetensors", "npz"])
def test_each_type_is_kept_or_reported(tmp_path, suffix):
    random = np.random.default_rng(0)
    plain = [name for name in oracle.NUMERIC if not name.startswith("q")]
    tensors = {name: oracle.random_array(random, name, (2, 3)) for name in plain}
    tensors |= {"é/text": np.array([b"a", b"bc"], object), "__metadata__": np.int8(1)}
    source, target = tv.save_checkpoint(tmp_path / "model", tensors), tmp_path / f"out.{suffix}"
    with pytest.raises(errors.InvalidArgumentError, match=r"'int4' \(.* has no int4\)"):
        tools.convert(source, target)
    assert not target.exists()

    skipped = tools.convert(source, target, skip_unsupported=True).skipped
    if suffix == "npz":
        stored = set(np.load(target, allow_pickle=False))
    else:
        stored = {name for name, _ in safetensors.deserialize(target.read_bytes())}
    assert stored == tensors.keys() - skipped.keys() and len(stored) >= 16
    assert [each.name for each in tools.diff(source, target).differences] == sorted(skipped)


def test_files_that_the_official_libraries_wrote(tmp_path):
    large = np.arange(3_000_000, dtype=np.int16).reshape(-1, 3)
    safetensors.numpy.save_file(
        {**NUMBERS, "large": large}, tmp_path / "a.safetensors", {"format": "pt"}
    )
    odd = {
        "large": large.astype(">i2"),
        "fortran": np.asfortranarray(TENSORS["grid"]),
        "text": np.array(["é"]),
    }
    np.savez_compressed(tmp_path / "b.npz", **odd)
    tools.convert(tmp_path / "a.safetensors", tmp_path / "a")
    tools.convert(tmp_path / "b.npz", tmp_path / "b")
    assert_holds(tv.load_checkpoint(tmp_path / "a"), {**NUMBERS, "large": large})
    text = np.array(["é".encode()], object)
    assert_holds(
        tv.load_checkpoint(tmp_path / "b"),
        {"large": large, "fortran": TENSORS["grid"], "text": text},
    )


def test_the_metadata_of_safetensors_is_kept_or_reported(tmp_path):
    source, target = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    safetensors.numpy.save_file(NUMBERS, source, {"format": "pt", "by": "é"})
    assert not tools.convert(source, target, dtype="float16").skipped
    metadata = safetensors.safe_open(target, "np").metadata()
    assert metadata.pop("tensorvfs_block_crc32c") and metadata == {"format": "pt", "by": "é"}
    assert list(tools.convert(source, tmp_path / "c").skipped) == ["__metadata__"]


def crafted(file, shape, data):
    header = json.dumps({"a": {"dtype": "U8", "shape": shape, "data_offsets": [0, len(data)]}})
    file.write_bytes(len(header).to_bytes(8, "little") + header.encode() + data)
    return file


@pytest.mark.parametrize(("shape", "data"), [([0, 2**57, 2**57], b""), ([1] * 300, b"a")], ids="ab")
def test_a_shape_that_could_not_be_read_back_is_refused(tmp_path, shape, data):
    with pytest.raises(errors.InvalidArgumentError, match=r"cannot hold 'a' .*shape"):
        tools.convert(crafted(tmp_path / "in.safetensors", shape, data), tmp_path / "out")


def test_diff_with_more_axes_than_numpy_has(tmp_path):
    pair = [
        crafted(tmp_path / f"{data}.safetensors", [2, *[1] * 99, 2], data.encode())
        for data in ("aaaa", "aaca")
    ]
    assert tools.diff(*pair).tensors[0].max_error_at == [1] + [0] * 100


def test_nothing_is_unpickled(tmp_path, monkeypatch):
    np.savez(tmp_path / "in.npz", objects=np.array([{}]), w=1)
    monkeypatch.setattr(pickle, "load", None)
    with pytest.raises(errors.InvalidArgumentError, match=r"'objects'.*pickled object"):
        tools.convert(tmp_path / "in.npz", tmp_path / "out")
    assert list(
        tools.convert(tmp_path / "in.npz", tmp_path / "out", skip_unsupported=True).skipped
    ) == ["objects"]


@pytest.mark.parametrize("suffix", ["safetensors", "npz"])
def test_a_cut_file_is_refused(tmp_path, suffix):
    file = tmp_path / f"m.{suffix}"
    tools.convert(FIXTURES / "v2", file, exclude="words")
    content = file.read_bytes()
    for length in range(0, len(content), 7):
        file.write_bytes(content[:length])
        cause = "not a sound" if length > 8 else "not a sound|not a format that tensorvfs reads"
        with pytest.raises(errors.DataLossError, match=cause):
            tools.convert(file, tmp_path / "out")


def test_the_object_graph_survives_safetensors(tmp_path):
    result = tools.convert(FIXTURES / "object", tmp_path / "m.safetensors", exclude="iterator")
    assert not result.skipped and GRAPH not in safetensors.numpy.load_file(
        tmp_path / "m.safetensors"
    )
    tools.convert(tmp_path / "m.safetensors", tmp_path / "back")
    assert len(tv.load_checkpoint(tmp_path / "back").object_graph.slots) == 4
    assert list(tools.convert(tmp_path / "back", tmp_path / "m.npz").skipped) == [GRAPH]


def test_casting_touches_floats_only_and_refuses_to_overflow(tmp_path):
    result = tools.convert(FIXTURES / "v1", tmp_path / "half", dtype=ml_dtypes.bfloat16)
    floats = {name: TENSORS[name].astype(ml_dtypes.bfloat16) for name in ("bias", "empty", "grid")}
    assert_holds(tv.load_checkpoint(tmp_path / "half"), TENSORS | floats)
    assert result.retyped.keys() == floats.keys()

    source = tv.save_checkpoint(tmp_path / "mask", {"mask": [-1e9, np.inf, np.nan]})
    with pytest.raises(
        errors.InvalidArgumentError, match=r"'mask' holds -1e\+09, and float16 ends"
    ):
        tools.convert(source, tmp_path / "out.npz", dtype="fp16")
    tools.convert(source, tmp_path / "out.npz", dtype="float16", allow_overflow=True)
    assert np.load(tmp_path / "out.npz")["mask"][0] == -np.inf
    with pytest.raises(errors.InvalidArgumentError, match="not to 'int8'"):
        tools.convert(source, tmp_path / "other", dtype="int8")


@pytest.mark.parametrize("name", ["out", "out.safetensors", "out.npz"])
def test_an_output_appears_whole_or_not_at_all(tmp_path, name):
    source, target = samples.copy_of("v2", tmp_path / "source"), tmp_path / "to" / name
    tools.convert(source, target, include="step")
    before = {path: path.read_bytes() for path in target.parent.iterdir()}
    with pytest.raises(errors.AlreadyExistsError, match="--overwrite"):
        tools.convert(source, target)
    crafting.flip(f"{source}.data-00000-of-00001", 50)
    with pytest.raises(errors.DataLossError):
        tools.convert(source, target, exclude="words", overwrite=True)
    assert {path: path.read_bytes() for path in target.parent.iterdir()} == before


def test_a_dry_run_gives_the_plan_and_writes_nothing(tmp_path):
    arguments = {"rename": {"^(b|c)": r"x/\1"}, "mapping": {"step:0": "count:0"}, "drop": "grid"}
    plan = tools.edit(FIXTURES / "v1", tmp_path / "new/out", dry_run=True, **arguments)
    assert plan.renamed == {"bias": "x/bias", "counts": "x/counts", "step": "x/count"}
    assert (plan.dropped, plan.bytes_before - plan.bytes_after) == (["grid"], 48)
    assert os.listdir(tmp_path) == []
    for dry_run in (True, False):
        done = tools.edit(
            FIXTURES / "v1", tmp_path / "out", num_shards=3, dry_run=dry_run, **arguments
        )
        assert done.num_shards == 3
    expected = {plan.renamed.get(name, name): TENSORS[name] for name in TENSORS if name != "grid"}
    assert_holds(tv.load_checkpoint(tmp_path / "out"), expected)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"rename": [("bias|kernel", "w")]}, "would collide"),
        ({"mapping": {"step": GRAPH}}, "would collide"),
        ({"rename": [("(", "")]}, "cannot replace"),
        ({"rename": [("a{99999999999}", "")]}, "cannot replace"),
        ({"rename": [("absent", "")]}, "matches no tensor"),
        ({"rename": [("^step.*", "")]}, "empty"),
        ({"mapping": {"a": "b", "dense/bias": "c", "d": "e"}}, "no such tensor: 'a', 'd'"),
        ({"num_shards": 100_000, "dry_run": True}, "1 to 99,999"),
        ({"drop": "absent"}, "matches no tensor"),
        ({"mapping": {"dense/bias": "plain"}}, f"--drop {GRAPH}"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_impossible_edit_is_refused(tmp_path, arguments, cause):
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        tools.edit(FIXTURES / "object", tmp_path / "out", **arguments)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    "text",
    [
        "a/w é/w\nb c\n",
        "\ufeff# port\r\n\r\n  a/w  ->  é/w  # why\r\nb=>c",
        'Old name;New name\r\n"a/w";"é/w"\r\n;\r\nb;c;\r\n',
        "from,to\na/w, é/w\nb,c\nb,c\n",
        "a/w\té/w\rb = c\r",
        "new,old\né/w,a/w\nc,b\n",
        " old,new\t\na/w,é/w\nb,c\n",
        "sep=;\nold;new;remarks\na/w;é/w;first, of two\nb;c\n",
        "\told\tnew\n0\ta/w\té/w\n1\tb\tc\n",
        "old   new\n  a/w   é/w\n  b     c  \n",
        '\ufeff{"a/w": "é/w",\r\n "b": "c"}',
    ],
)
def test_mapping_files_as_people_save_them(tmp_path, text):
    (tmp_path / "names").write_bytes(text.encode())
    assert read_mapping(tmp_path / "names") == {"a/w": "é/w", "b": "c"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a b\nc\n", "line 2 should have"),
        (b"a b\n\na c\n", "line 3: 'a' already becomes 'b'"),
        (b"old,new,why\na,,b\n", "line 2 should have"),
        (b"Name report,\nold,new\na,b\n", "line 1 should have"),
        (b"old,new\na,b,c\n", "line 2 should have"),
        (b'{"a": "b", "a": "c"}', "already becomes"),
        (b'{"a": 1}', "entry 1"),
        (b'{"a": "b",}', "line 1"),
        ("é b".encode("cp1252"), "UTF-8"),
        (b"# nothing\n", "no names"),
    ],
)
def test_an_unclear_mapping_file_names_the_cause(tmp_path, content, cause):
    (tmp_path / "names").write_bytes(content)
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        read_mapping(tmp_path / "names")


@pytest.mark.parametrize(
    "text",
    [
        *(
            f"k{arrow}w {word}"
            for arrow in (" -> ", ",", "\t", " = ", " ")
            for word in ("T", "flip")
        ),
        *(f"k -> {new}" for new in ("w (T)", "w(T)", "w.T", "w^T", "w.t()", "transpose(w)", "w 1")),
        "k -> w transposed (1, 0)",
        "k,w,T",
        '"k","w T"',
        "old,new,T\nk,w,yes",
        "old,new,Transposed?\nk,w,x",
        "old,new,how\nk,w,transpose",
        '{"k": "w.T"}',
    ],
)
def test_a_word_left_over_in_a_mapping_is_answered_with_how_to_write_axes(tmp_path, text):
    (tmp_path / "names").write_text(text)
    with pytest.raises(errors.InvalidArgumentError, match=r"\(1, 0\)"):
        read_mapping(tmp_path / "names")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('k -> "my kernel"', {"k": "my kernel"}),
        ("layer 1/k -> layer 1/w", {"layer 1/k": "layer 1/w"}),
        ("k -> conv_transpose.weight # transpose?", {"k": "conv_transpose.weight"}),
        ("a.T -> b.T", {"a.T": "b.T"}),
        ("old,new,note\nk,w,as it is", {"k": "w"}),
    ],
)
def test_names_in_a_mapping_may_still_have_spaces_and_such_words(tmp_path, text, expected):
    (tmp_path / "names").write_text(text)
    assert read_mapping(tmp_path / "names") == expected


def test_optimizer_state_by_tf1s_naming():
    weights = {
        "w",
        "enc/w",
        "bn/momentum",
        "global_step",
        "w/ExponentialMovingAverage",
        "story/Adam",
    }
    state = {"w/Adam", "w/Adam_1", "enc/w/adam_m", "training/enc/w/RMSProp_1", "w_slot_vr"}
    state |= {"beta1_power", "training/beta2_power_1", "training/Adam/iter"}
    assert optimizer_state(weights | state, None) == state


@with_tensorflow
def test_tensorflow_restores_an_edited_checkpoint_into_its_model(tf, tmp_path):
    original = tv.load_checkpoint(FIXTURES / "object")
    tools.edit(
        original,
        tmp_path / "out",
        rename={"^model/": "net/dense_"},
        strip_optimizer=True,
        drop="iterator",
        max_shard_size=16,
    )
    assert set(tv.load_checkpoint(tmp_path / "out")) == {
        f"{n}{VALUE}" for n in ("net/dense_bias", "net/dense_kernel", "step")
    }
    restored = samples.build_model(tf)
    restored.read(str(tmp_path / "out")).assert_consumed()
    assert_same(restored.model.kernel.numpy(), original[f"model/kernel{VALUE}"].numpy())


@with_tensorflow
def test_a_renamed_table_and_renamed_slots_restore(tf, tmp_path):
    def build():
        saved = samples.build_model(tf)
        saved.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        saved.optimizer.apply_gradients([(tf.zeros(3), saved.model.bias)])
        return saved

    saved, restored = build(), build()
    saved.table.insert("key", 5)
    saved.optimizer.get_slot(saved.model.bias, "m").assign([7, 8, 9])
    source = saved.write(str(tmp_path / "in"))
    tools.edit(source, tmp_path / "out", rename={"^": "new/"})
    restored.read(str(tmp_path / "out")).assert_consumed()
    assert int(restored.table.lookup("key")) == 5
    assert restored.optimizer.get_slot(restored.model.bias, "m").numpy().tolist() == [7, 8, 9]
    with pytest.raises(errors.InvalidArgumentError, match="all of an object's"):
        tools.edit(source, tmp_path / "half", drop="*-keys")


@with_tensorflow
def test_stripping_a_keras_optimizer_keeps_the_weights_that_it_refers_to(tf, tmp_path):
    def build():
        return tf.keras.Sequential(
            [tf.keras.Input((2,)), tf.keras.layers.Dense(3), tf.keras.layers.Dense(1)]
        )

    model, fresh, optimizer = build(), build(), tf.keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)
    source = tf.train.Checkpoint(model=model, optimizer=optimizer).write(str(tmp_path / "in"))
    tools.edit(source, tmp_path / "out", strip_optimizer=True)
    assert (
        sum(each.size for each in tv.load_checkpoint(tmp_path / "out").values())
        == model.count_params()
    )
    tf.train.Checkpoint(model=fresh).read(str(tmp_path / "out")).assert_consumed()
    for ours, theirs in zip(fresh.get_weights(), model.get_weights(), strict=True):
        assert_same(ours, theirs)


def test_average_sums_wide_and_keeps_types_and_counters(root):
    folder = tv.CheckpointDirectory(f"{root}/run")
    for step, value in enumerate([-9, 1e8, 1, -1e8]):
        tensors = {"w": np.float32([value, step]), "half": np.float16(60_000), "huge": 1.7e308}
        folder.save(tensors | {"count": step, "global_step": np.float32(step), "note": str(step)})
    tools.average(f"{root}/run", f"{root}/mean", last=3)
    expected = tensors | {
        "w": np.float32([1 / 3, 2]),
        "count": 3,
        "global_step": np.float32(3),
        "note": b"3",
    }
    assert_holds(tv.load_checkpoint(f"{root}/mean"), expected)
    with pytest.raises(errors.InvalidArgumentError, match="lists 4 checkpoints, not 5"):
        tools.average(f"{root}/run", f"{root}/other", last=5)


def test_average_keeps_the_graph_and_refuses_unlike_checkpoints(tmp_path):
    tools.average([FIXTURES / "object"] * 2, tmp_path / "mean")
    assert tools.diff(FIXTURES / "object", tmp_path / "mean").ok
    other = tv.save_checkpoint(tmp_path / "other", TENSORS | {"bias": np.zeros(4, np.float32)})
    with pytest.raises(
        errors.InvalidArgumentError, match=r"'bias' is float32 \[3\] in .* \[4\] in"
    ):
        tools.average([FIXTURES / "v1", other], tmp_path / "bad")
    assert tools.average([FIXTURES / "v1", other], tmp_path / "good", exclude="bias").dropped == [
        "bias"
    ]


def test_average_takes_a_hash_table_from_the_final_checkpoint(tmp_path):
    first = {"t-keys": [1, 2], "t-values": [10.0, 20.0], "u-keys": [1], "u-values": [1.0]}
    final = {"t-keys": [2, 1], "t-values": [22.0, 12.0], "u-keys": [1, 2], "u-values": [1.0, 2.0]}
    sources = [
        tv.save_checkpoint(tmp_path / str(n), each | {"q-values": float(n)})
        for n, each in enumerate((first, final))
    ]
    tools.average(sources, tmp_path / "mean")
    assert_holds(tv.load_checkpoint(tmp_path / "mean"), final | {"q-values": 0.5})


@pytest.mark.parametrize(
    ("dtype", "kept", "lost"),
    [
        ("float8_e4m3fn", [np.nan, 460.0], [-np.inf, 470.0]),
        ("float4_e2m1fn", [6.9], [np.nan, np.inf, 7.5]),
        ("float16", [np.nan, -np.inf, 65519.0], [65520.0]),
    ],
)
def test_a_cast_changes_no_value_by_more_than_rounding(tmp_path, dtype, kept, lost):
    source = tv.save_checkpoint(tmp_path / "kept", {"v": kept})
    tools.convert(source, tmp_path / "cast", dtype=dtype)
    assert tools.diff(source, tmp_path / "cast", ignore_dtype=True, rtol=0.2).ok
    for value in lost:
        source = tv.save_checkpoint(tmp_path / "lost", {"v": [0, value]})
        with pytest.raises(errors.InvalidArgumentError, match=f"holds {value:g}"):
            tools.convert(source, tmp_path / "refused", dtype=dtype)


@with_tensorflow
def test_a_trainer_with_a_step_and_a_rate_is_no_optimizer(tf, tmp_path):
    trainer = tf.Module()
    trainer.iterations, trainer.learning_rate, trainer.weight = map(tf.Variable, (1, 0.1, [2.0]))
    source = tf.train.Checkpoint(trainer=trainer).write(str(tmp_path / "in"))
    with pytest.warns(UserWarning, match="found no optimizer state"):
        assert tools.edit(source, tmp_path / "out", strip_optimizer=True).dropped == []


def test_the_last_few_are_not_taken_from_two_series(memory_root):
    for name in ("ckpt", "best"):
        tv.CheckpointDirectory(memory_root, checkpoint_name=name).save({"w": np.ones(1)})
    with pytest.raises(tv.errors.InvalidArgumentError, match="ckpt-1, best-1"):
        tools.average(memory_root, f"{memory_root}/mean", last=2)
