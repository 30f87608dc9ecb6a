import collections
import itertools
import json
import random
import threading
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tools
from tensorvfs.checkpoint.writing import inputs, saving
from tests.checkpoint import crafting
from tests.stored.write_state_v1 import Moments, assert_same_tree, plain_tree

GRID = np.arange(6.0).reshape(2, 3)


@pytest.fixture
def again(memory_root):
    return lambda tree, like=None: tv.load_state(tv.save_state(f"{memory_root}/s", tree), like)


def test_a_tree_comes_back_as_it_was(root):
    assert_same_tree(tv.load_state(tv.save_state(f"{root}/s", plain_tree())), plain_tree())


@pytest.mark.parametrize("tree", [None, 3, {}, (), GRID, [[]], {"": GRID}], ids=range(7))
def test_any_value_can_be_the_root(again, tree):
    assert_same_tree(again(tree), tree)


def test_random_generators_go_on_where_they_were(again):
    python, new, old = random.Random(1), np.random.default_rng(1), np.random.RandomState(1)
    python.gauss(), old.standard_normal()
    states = again([python.getstate(), new.bit_generator.state, old.get_state()])
    expected = python.gauss(), new.random(), old.standard_normal()
    python.setstate(states[0])
    new.bit_generator.state = states[1]
    old.set_state(states[2])
    assert (python.gauss(), new.random(), old.standard_normal()) == expected


def test_names_are_readable_and_never_collide(memory_root):
    tree = {
        "a": {"b": GRID + 1, 0: GRID + 2, "0": GRID + 3},
        "a/b": GRID,
        "_TENSORVFS_STATE": -GRID,
    }
    prefix = tv.save_state(f"{memory_root}/s", tree)
    names = {"a/b", "a/0", "a/0~2", "a/b~2", "_TENSORVFS_STATE", "_TENSORVFS_STATE~2"}
    assert set(tv.load_checkpoint(prefix)) == names
    assert_same_tree(tv.load_state(prefix), tree)


def test_tied_arrays_are_stored_once_and_come_back_tied(memory_root):
    cube = np.arange(24).reshape(2, 3, 4)
    tree = [cube.transpose(1, 2, 0), cube, cube[...], cube.T, cube[:1], cube.copy()]
    prefix = tv.save_state(f"{memory_root}/s", tree)
    assert set(tv.load_checkpoint(prefix)) == {"0", "4", "5", "_TENSORVFS_STATE"}
    assert_same_tree(back := tv.load_state(prefix), tree)
    assert [np.shares_memory(back[0], each) for each in back] == [True] * 4 + [False] * 2


LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({print}, "builtin_function"),
        (print, "builtin_function"),
        ({(1, range(2)): 0}, "key .1, range"),
        (tv.PerRank([tv.PerRank(0)]), "inside of another"),
        (np.array([None]), "object"),
        (np.zeros(1, "datetime64[s]"), "datetime64"),
        (np.ma.array([1], mask=[True]), "mask"),
        (LOOP, "contains itself"),
        (json.loads("[" * 200 + "]" * 200), "limit"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_anything_else_is_refused_by_its_path(tmp_path, value, cause):
    with pytest.raises(errors.InvalidArgumentError, match=f"'extra/1.*{cause}"):
        tv.save_state(tmp_path / "s", {"extra": [GRID, value]})
    assert not list(tmp_path.iterdir())


def test_a_template_gives_its_containers(again):
    saved = {"moments": [GRID, GRID + 1], "by_name": {"a": 1}, "best": 0.5, "late": {"x": GRID}}
    by_name = collections.defaultdict(int, a=0)
    like = {"late": None, "moments": Moments(GRID, GRID), "by_name": by_name, "best": np.float32(0)}
    expected = {
        "late": {"x": GRID},
        "moments": Moments(GRID, GRID + 1),
        "by_name": collections.defaultdict(int, a=1),
        "best": np.float64(0.5),
    }
    assert_same_tree(again(saved, like), expected)
    assert by_name == {"a": 0}


def test_a_mismatch_lists_every_difference(again):
    saved = {"net": {"w": GRID, "old": GRID}, "layers": [GRID, GRID], "step": {"n": 1}}
    like = {"net": {"w": GRID.T, "new": GRID}, "layers": [GRID], "step": 0}
    with pytest.raises(errors.InvalidArgumentError) as caught:
        again(saved, like)
    assert sorted(caught.value.message.splitlines()[1:]) == [
        "  extra in the checkpoint: net/old, layers/1",
        "  missing from the checkpoint: net/new",
        "  of another kind: step",
        "  of another shape: net/w ([2, 3], not [3, 2])",
    ]


def test_a_named_tuple_whose_class_is_gone_gets_a_stand_in(again):
    back = again(collections.namedtuple("Passing", "x y")(1, 2))
    assert (type(back).__name__, back._asdict()) == ("Passing", {"x": 1, "y": 2})


def test_the_tools_work_on_it(tmp_path):
    for name, value, step in (("a", 1.0, 9), ("b", 3.0, 10)):
        tv.save_state(tmp_path / name, {"w": np.full(2, value), "step": step, "log": bytes(step)})
    mean = {"w": np.full(2, 2.0), "step": 10, "log": bytes(10)}
    assert tools.verify(tmp_path / "a").ok
    tools.average([tmp_path / "a", tmp_path / "b"], tmp_path / "mean")
    for name in ("mean.npz", "mean.safetensors"):
        tools.convert(tmp_path / "mean", tmp_path / name)
        assert_same_tree(tv.load_state(tmp_path / name), mean)


def test_the_structure_is_not_taken_for_numbers(tmp_path):
    one, two = (tv.save_state(tmp_path / str(step), [GRID, step]) for step in (1, 2))
    assert not tools.diff(one, two, rtol=0.1).ok
    counts = {scope.name: scope.parameters for scope in tools.tree(one)}
    assert counts == {"weights": GRID.size, "other": 0}
    assert [each.name for each in tools.stats(one).tensors if each.histogram] == ["0"]


def test_the_structure_follows_an_edit(tmp_path):
    optimizer = {"state": {0: {"exp_avg": GRID + 1}}, "param_groups": [{"lr": 0.1}]}
    tree = {"w": GRID, "optimizer": optimizer, "pair": Moments(GRID + 2, GRID + 3), "none": {}}
    source = tv.save_state(tmp_path / "s", tree)
    first = Moments._fields[0]
    tools.edit(source, tmp_path / "less", strip_optimizer=True, drop=f"pair/{first}")
    less = {"optimizer": {"param_groups": [{"lr": 0.1}]}, "pair": Moments(None, GRID + 3)}
    assert_same_tree(tv.load_state(tmp_path / "less"), tree | less)
    tools.edit(source, tmp_path / "renamed", rename={"^": "old/"})
    moved = {key: value for key, value in tree.items() if key != "none"}
    assert_same_tree(tv.load_state(tmp_path / "renamed"), {"old": moved, "none": {}})


A, B = GRID + 10, GRID + 20
LAYERS = {"net": [{"w": A}, {"w": B}], "step": 3}
MODULE = collections.OrderedDict({"module.fc.w": A, "module.out.w": B})


@pytest.mark.parametrize(
    ("tree", "rename", "expected"),
    [
        ({"a": A, "b": B}, {"^a": "c"}, {"c": A, "b": B}),
        ({"m": MODULE}, {"module.": ""}, {"m": collections.OrderedDict({"fc.w": A, "out.w": B})}),
        ({"m": {"w": A, "lr": 0.1}}, {"^m/": "n/"}, {"n": {"w": A, "lr": 0.1}}),
        ({"m": {"w": A, "lr": 0.1}, "n": 1}, {"^m/": ""}, {"w": A, "lr": 0.1, "n": 1}),
        ({"m": {"in": {"w": A}, "lr": 0.1}}, {"in/": ""}, {"m": {"w": A, "lr": 0.1}}),
        ({"m": {"v": A, "w": B}}, {"m/v": "n/v"}, {"n": {"v": A}, "m": {"w": B}}),
        (LAYERS, {"^net": "body"}, {"body": LAYERS["net"], "step": 3}),
        (LAYERS, {"net/1": "net/2"}, {"net": [{"w": A}, None, {"w": B}], "step": 3}),
        (LAYERS, {"net/1": "head"}, {"net": [{"w": A}], "head": {"w": B}, "step": 3}),
        (LAYERS, {"net/1": "net/top"}, {"net": {0: {"w": A}, "top": {"w": B}}, "step": 3}),
        ({"state": {0: {"m": A}}}, {"/0/": "/7/"}, {"state": {7: {"m": A}}}),
        ({"mlp/~/linear": {"w": A}}, {"linear": "dense"}, {"mlp/~/dense": {"w": A}}),
        ({"pair": Moments(A, B)}, {"^pair": "both"}, {"both": Moments(A, B)}),
        (A, {"value": "w"}, {"w": A}),
    ],
)
def test_a_rename_shows_in_the_loaded_state(tree, rename, expected, tmp_path):
    tools.edit(tv.save_state(tmp_path / "s", tree), tmp_path / "out", rename=rename)
    assert_same_tree(tv.load_state(tmp_path / "out"), expected)


def leaves_of(tree, path=()):
    if isinstance(tree, dict | list | tuple):
        keys = getattr(tree, "_fields", None) or (
            tree if isinstance(tree, dict) else range(len(tree))
        )
        children = tree.values() if isinstance(tree, dict) else tree
        for key, child in zip(keys, children, strict=True):
            yield from leaves_of(child, (*path, key))
    elif tree is not None:
        yield "/".join(map(str, path)), tree


def test_any_mapping_puts_every_array_at_its_new_name_and_loses_no_scalar(memory_root):
    generator, numbers, accepted = random.Random(0), iter(range(1 << 30)), 0

    def grow(depth):
        kind = generator.randrange(5) if depth < 3 else generator.randrange(3, 5)
        if kind > 2 and depth:
            return np.full(1, next(numbers)) if generator.random() < 0.7 else next(numbers)
        if kind == 0:
            return [grow(depth + 1) for _ in range(generator.randrange(3))]
        if kind == 1:
            return Moments(grow(depth + 1), grow(depth + 1))
        return {key: grow(depth + 1) for key in generator.sample(["a", "b", "c/d", 0], 3)}

    for _ in range(200):
        before = dict(leaves_of(tree := grow(0)))
        names = [name for name, leaf in before.items() if np.ndim(leaf)]
        mapping = {}
        for name in generator.sample(names, min(len(names), generator.randint(1, 4))):
            steps, place = name.split("/"), generator.randrange(name.count("/") + 1)
            steps[place : place + 1] = generator.choices("abx01", k=generator.randrange(3))
            mapping[name] = "/".join(steps) or "x"
        source = tv.save_state(f"{memory_root}/source", tree)
        try:
            result = tools.edit(source, f"{memory_root}/out", mapping=mapping, overwrite=True)
        except errors.InvalidArgumentError as error:
            assert "collide" in str(error) or "two things" in str(error)
            continue
        after, accepted = list(leaves_of(tv.load_state(result.uri))), accepted + 1
        arrays = {name: int(leaf[0]) for name, leaf in after if np.ndim(leaf)}
        assert arrays == {mapping.get(name, name): int(before[name][0]) for name in names}
        scalars = [
            [leaf for _, leaf in each if not np.ndim(leaf)] for each in (after, before.items())
        ]
        assert sorted(scalars[0]) == sorted(scalars[1])
    assert accepted > 100


@pytest.mark.parametrize("new", ["step", "step/w", "b/w"])
def test_a_rename_onto_another_value_is_refused(new, tmp_path):
    source = tv.save_state(tmp_path / "s", {"a": A, "b": B, "step": 3})
    with pytest.raises(errors.InvalidArgumentError, match="two things at"):
        tools.edit(source, tmp_path / "out", mapping={"a": new})
    assert not list(tmp_path.glob("out*"))


CUBE = np.arange(24.0).reshape(2, 3, 4)
TIED = {"a": CUBE, "b": CUBE.transpose(1, 2, 0), "c": CUBE.transpose(2, 1, 0), "d": CUBE}


@pytest.mark.parametrize("dropped", ["a", "b", "ab", "ad", "abd", "cd"])
def test_dropping_some_names_of_a_tied_array_keeps_the_others_tied(dropped, tmp_path):
    result = tools.edit(tv.save_state(tmp_path / "s", TIED), tmp_path / "out", drop=list(dropped))
    loaded = tv.load_state(result.uri)
    assert_same_tree(loaded, {key: each for key, each in TIED.items() if key not in dropped})
    first, *others = loaded.values()
    assert result.tensors == 2 and all(np.shares_memory(first, each) for each in others)
    assert np.array_equal(tv.load_variable(result.uri, next(iter(loaded))), first)


def test_each_name_of_a_tied_array_is_edited_alone(tmp_path):
    source = tv.save_state(tmp_path / "s", TIED)
    mapping = {"a": ("turned", (0, 2, 1)), "b": "renamed"}
    tools.edit(source, tmp_path / "out", mapping=mapping, dtype="float32", keep_dtype="d")
    narrow = {"turned": CUBE.transpose(0, 2, 1), "renamed": TIED["b"], "c": TIED["c"]}
    expected = {key: each.astype("f4") for key, each in narrow.items()} | {"d": CUBE}
    assert_same_tree(tv.load_state(tmp_path / "out"), expected)
    assert tools.diff(source, tmp_path / "out", mapping=mapping, ignore_dtype=True).ok
    tools.average([source, source], tmp_path / "flat", include=["b", "d"])
    assert_same_tree(tv.load_state(tmp_path / "flat"), {"b": TIED["b"], "d": CUBE})


@pytest.mark.parametrize("name", ["out.safetensors", "out.npz"])
def test_a_format_that_other_programs_read_gets_every_name_of_a_tied_array(name, tmp_path):
    source, target = tv.save_state(tmp_path / "s", TIED), tmp_path / name
    for write in (
        tools.convert,
        lambda *paths: tools.average([source] * 2, target, overwrite=True),
    ):
        write(source, target)
        assert_same_tree(tv.load_checkpoint(target).read(TIED), TIED)
    assert tools.diff(source, target).ok
    assert_same_tree(loaded := tv.load_state(target), TIED)
    assert np.shares_memory(loaded["a"], loaded["b"])
    assert tools.convert(target, tmp_path / "back").tensors == 2
    assert tools.diff(source, tmp_path / "back").ok

    tools.edit(target, again := tmp_path / f"again.{name}", drop="a", rename={"^": "net/"})
    stored = tv.load_checkpoint(again).read()
    del stored["_TENSORVFS_STATE"]
    assert_same_tree({key[4:]: stored[key] for key in sorted(stored)}, {k: TIED[k] for k in "bcd"})

    altered = tv.load_checkpoint(target).read() | {"d": CUBE + 1}
    compared = tools.diff(source, tv.save_checkpoint(tmp_path / f"altered.{name}", altered))
    assert [each.name for each in compared.differences] == ["d"]


def test_a_cast_leaves_the_numpy_scalars_of_a_state(tmp_path):
    scalars = {"time": np.float64(1700000000.5), "best": [np.float32(0.1234567)]}
    source = tv.save_state(tmp_path / "s", scalars | {"w": CUBE, "scale": np.array(0.5)})
    assert tools.convert(source, tmp_path / "out", dtype="bf16").retyped.keys() == {"w", "scale"}
    loaded = tv.load_state(tmp_path / "out")
    assert_same_tree({key: loaded[key] for key in scalars}, scalars)


def test_states_that_are_tied_differently_are_not_averaged(tmp_path):
    apart = tv.save_state(tmp_path / "apart", {"a": A, "b": B})
    with pytest.raises(errors.InvalidArgumentError, match="'b' is tied to 'a'"):
        tools.average([apart, tv.save_state(tmp_path / "tied", {"a": A, "b": A})], tmp_path / "m")


def test_a_state_with_a_large_structure_is_edited(tmp_path):
    notes = "n" * (9 << 20)
    tools.edit(
        tv.save_state(tmp_path / "s", {"a": A, "b": B, "n": notes}), tmp_path / "o", drop="a"
    )
    assert_same_tree(tv.load_state(tmp_path / "o"), {"b": B, "n": notes})


def test_an_edit_names_the_scalars_that_it_loses_with_the_tree(tmp_path):
    source = tv.save_state(tmp_path / "s", {"optimizer": {"m": A, "lr": 0.1}, "w": B, "step": 3})
    assert list(tools.edit(source, tmp_path / "a", include="optimizer").skipped) == ["optimizer/lr"]
    assert not tools.edit(source, tmp_path / "b", drop="w").skipped


def test_diff_names_the_scalars_that_differ(tmp_path):
    one, two = (tv.save_state(tmp_path / str(n), {"w": A, "log": {"step": n}}) for n in (1, 2))
    assert tools.diff(one, two).values == [tools.ValueDifference("log/step", "1", "2")]
    assert tools.diff(one, two, exclude="_TENSORVFS_STATE").ok


def test_an_array_of_bytes_objects_can_be_saved(again):
    assert again(np.array([b"a\0", b""], object)).tolist() == [b"a\0", b""]


def test_a_template_does_not_replace_the_saved_metadata(again):
    saved, like = collections.OrderedDict(w=GRID), collections.OrderedDict(w=GRID)
    saved._metadata, like._metadata = {"version": 1}, {"version": 2}
    assert (again(saved, like)._metadata, like._metadata) == ({"version": 1}, {"version": 2})


def test_tensorflow_reads_it(tf, tmp_path):
    prefix = tv.save_state(tmp_path / "s", {"net": [GRID.astype(ml_dtypes.bfloat16)]})
    assert (tf.train.load_variable(prefix, "net/0") == GRID).all()


@pytest.mark.parametrize(
    ("document", "error"),
    [
        (b'{"version": 3, "tree": 0}', errors.UnimplementedError),
        (b'{"version": 1, "tree": {"type": "pickle", "text": ""}}', errors.DataLossError),
        (
            b'{"version": 1, "tree": {"type": "dict", "keys": [], "values": [1]}}',
            errors.DataLossError,
        ),
        (b"[" * 100_000, errors.DataLossError),
        (b'{"version": 1, "tree": {"type": "numpy", "tensor": "gone"}}', errors.DataLossError),
    ],
    ids=range(5),
)
def test_a_structure_that_cannot_be_understood(memory_root, document, error):
    tv.save_checkpoint(f"{memory_root}/s", {"_TENSORVFS_STATE": np.frombuffer(document, np.uint8)})
    with pytest.raises(error):
        tv.load_state(f"{memory_root}/s")


def test_a_plain_checkpoint_gives_a_flat_dict(memory_root):
    assert_same_tree(
        tv.load_state(tv.save_checkpoint(f"{memory_root}/s", {"w": GRID})), {"w": GRID}
    )


def test_a_folder_gives_none_on_a_new_run_and_then_its_own_latest(root):
    last = tv.CheckpointDirectory(f"{root}/run", max_to_keep=1)
    best = tv.CheckpointDirectory(f"{root}/run", checkpoint_name="best")
    assert last.load_state() is None
    for step in (1, 2):
        last.save_state({"step": step}, background=True)
    assert last.load_state() == {"step": 2} and best.load_state() is None
    best.save_state({"step": 1})
    assert (last.load_state(), best.load_state()) == ({"step": 2}, {"step": 1})
    tv.gfile.remove(f"{root}/run/checkpoint")
    assert last.load_state() == {"step": 2}


@pytest.mark.parametrize("file", ["checkpoint", "ckpt-2.index", "ckpt-2.data-00000-of-00001"])
@pytest.mark.parametrize("how", ["flip", "empty", "delete"])
def test_a_damaged_folder_raises(tmp_path, file, how):
    folder = tv.CheckpointDirectory(tmp_path)
    for _ in range(2):
        folder.save_state({"w": GRID})
    if how == "flip":
        crafting.flip(tmp_path / file, 3)
    else:
        (tmp_path / file).write_bytes(b"") if how == "empty" else (tmp_path / file).unlink()
    if (file, how) == ("checkpoint", "delete"):
        assert_same_tree(folder.load_state(), {"w": GRID})
    else:
        with pytest.raises((errors.DataLossError, errors.NotFoundError)):
            folder.load_state()


def test_a_background_save_waits_only_for_its_copy(memory_root, monkeypatch):
    plugin, release = tv.resolve(memory_root)[0].inner, threading.Event()

    def stalled(call, *arguments, **choices):
        assert release.wait(30)
        return call(*arguments, **choices)

    for name in ("stat", "get_children", "new_random_access_file", "new_atomic_file"):
        monkeypatch.setattr(plugin, name, partial(stalled, getattr(plugin, name)))
    state, folder = (
        {"w": GRID.copy(), "log": [1], "raw": bytearray(1)},
        tv.CheckpointDirectory(memory_root),
    )
    folder.save_state(state, 5, background=True)
    state["w"][:], state["log"][0], state["raw"][0] = 0, 2, 3
    release.set()
    assert_same_tree(folder.load_state(), {"w": GRID, "log": [1], "raw": bytearray(1)})


def test_background_saves_reuse_their_memory_until_the_block_ends(memory_root, monkeypatch):
    sizes = []
    monkeypatch.setattr(inputs, "allocate", lambda size: sizes.append(size) or bytearray(size))
    monkeypatch.setattr(inputs, "_SNAPSHOT_PIECE_BYTES", 16)
    others = [np.array(["a"]), np.float32(1), np.zeros((0, 2))]
    trees = [[w, *others] for w in (GRID, GRID + 1, GRID.T, GRID.T.astype("int64"))]
    with tv.CheckpointDirectory(memory_root) as folder:
        prefixes = [folder.save_state(tree, background=True) for tree in trees]
    assert sizes.count(GRID.nbytes) == 3
    for prefix, tree in zip(prefixes, trees, strict=True):
        assert_same_tree(tv.load_state(prefix), tree)
    with folder:
        folder.save_state(trees[-1], background=True)
    assert sizes.count(GRID.nbytes) == 4


def test_too_many_shards_are_refused_before_all_the_pieces_are_cut(tmp_path, monkeypatch):
    cuts, runs = itertools.count(), saving.runs
    monkeypatch.setattr("tensorvfs.checkpoint.formats.writer.MAX_FILES", 10)
    monkeypatch.setattr(saving, "runs", lambda *how: (b for b in runs(*how) if next(cuts) >= 0))
    with pytest.raises(tv.errors.InvalidArgumentError, match="shards of 4 bytes would be more"):
        tv.save_state(tmp_path / "state", {"w": np.zeros(1000, np.float32)}, max_shard_size=4)
    assert next(cuts) < 20
