"""The tools on what Keras 3 and ``tf.saved_model`` write, with TensorFlow as the judge."""

import shutil
import warnings

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tools
from tests.checkpoint.test_commands import ckpt

KERNEL = "model/optimizer/_trainable_variables/0/.ATTRIBUTES/VARIABLE_VALUE"
INPUTS = np.ones((2, 3), np.float32)


@pytest.fixture(scope="module")
def model(tf):
    layers = tf.keras.layers
    frozen = layers.Dense(1, name="frozen", trainable=False)
    model = tf.keras.Sequential([layers.Input([3]), layers.Dense(2, name="a"), frozen], name="net")
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    return model


@pytest.fixture(scope="module")
def keras3(tf, model, tmp_path_factory):
    return tf.train.Checkpoint(model=model).write(str(tmp_path_factory.mktemp("keras") / "ckpt"))


def test_a_variables_name_serves_wherever_one_tensor_is_named(model, keras3):
    checkpoint, name = tv.load_checkpoint(keras3), "net/a/kernel"
    assert checkpoint[name].name == KERNEL
    for value in (
        checkpoint.get_tensor(f"{name}:0"),
        checkpoint.read([name])[name],
        dict(checkpoint.stream(name))[name],
        tv.load_variable(keras3, name),
        ckpt("show", keras3, name, "--json")["values"],
    ):
        np.testing.assert_array_equal(value, model.layers[0].kernel)
    assert checkpoint.get("net/a") is None
    with pytest.raises(errors.InvalidArgumentError, match="same tensor"):
        checkpoint.read([name, KERNEL])


def test_a_name_that_several_variables_share_is_refused(tf, tmp_path):
    twins = tf.train.Checkpoint(a=tf.Variable(1, name="twin"), b=tf.Variable(2, name="twin"))
    with pytest.raises(errors.InvalidArgumentError, match="several variables"):
        tv.load_variable(twins.write(str(tmp_path / "ckpt")), "twin")


def test_patterns_take_variables_names(keras3, tmp_path):
    scope = {"include": "net/a"}
    expected = {"net/a/kernel", "net/a/bias"}
    assert {each.variable_name for each in tools.stats(keras3, **scope).tensors} == expected
    assert {each.variable_name for each in tools.diff(keras3, keras3, **scope).tensors} == expected
    assert tools.verify(keras3, **scope).tensors == tools.tree(keras3, **scope)[0].tensors == 2
    assert tools.average([keras3] * 2, tmp_path / "mean", **scope).tensors == 3  # And the graph.
    assert tools.edit(keras3, tmp_path / "edited", drop="net/a/kernel").dropped == [KERNEL]
    # The frozen layer's bias has a key of that name, and the other is numbered.
    rows = ckpt("ls", keras3, "--include", "*/bias", "--json")["tensors"]
    assert {row["variable_name"] for row in rows} == {"net/a/bias", "net/frozen/bias"}


def test_listings_and_pages_show_variables_names(keras3):
    (line,) = (line for line in ckpt("ls", keras3).splitlines() if line.startswith(KERNEL))
    assert line.endswith("net/a/kernel")
    for result in (tools.stats(keras3), tools.diff(keras3, keras3)):
        assert "net/a/kernel" in result.to_html().replace("<wbr>", "").partition("<table")[2]


def test_keys_still_serve_when_the_graph_is_lost(keras3, tmp_path):
    shutil.copy(f"{keras3}.index", tmp_path)
    assert KERNEL in ckpt("ls", tmp_path / "ckpt")


WEIGHTS = {"net/a/kernel", "net/a/bias", "net/frozen/kernel", "net/frozen/bias"}


def variables_in(prefix):
    return {each.variable_name for each in tools.stats(prefix).tensors} - {None}


@pytest.mark.parametrize(
    "choice",
    [
        {"drop": "model/optimizer"},
        {"exclude": "model/optimizer/*"},
        {"exclude": "*optimizer*"},
        {"include": "model/_functional"},
    ],
)
def test_leaving_the_optimizer_out_keeps_the_weights(keras3, tmp_path, choice):
    assert variables_in(tools.edit(keras3, tmp_path / "edited", **choice).uri) == WEIGHTS
    if "drop" not in choice:
        assert variables_in(tools.average([keras3] * 2, tmp_path / "mean", **choice).uri) == WEIGHTS
        for result in (tools.stats(keras3, **choice), tools.diff(keras3, keras3, **choice)):
            assert {each.variable_name for each in result.tensors} - {None} == WEIGHTS


@pytest.mark.parametrize("choice", [{"exclude": "adam"}, {"include": "model"}])
def test_an_optimizer_of_any_name_beside_the_model_leaves_the_weights(tf, model, tmp_path, choice):
    saved = tf.train.Checkpoint(model=model, adam=model.optimizer).write(str(tmp_path / "ckpt"))
    assert KERNEL.replace("model/optimizer", "adam") in tv.load_checkpoint(saved)
    assert variables_in(tools.edit(saved, tmp_path / "edited", **choice).uri) == WEIGHTS


@pytest.mark.parametrize("pattern", [KERNEL, "*/_trainable_variables/0", "*/a/kernel", "model"])
def test_a_weight_under_the_optimizer_is_still_dropped_when_it_is_meant(keras3, pattern):
    assert KERNEL not in {each.name for each in tools.stats(keras3, exclude=pattern).tensors}


@pytest.mark.parametrize("pattern", ["*optimizer*", "model/optimizer"])
def test_keeping_the_optimizer_s_type_still_casts_the_weights(keras3, tmp_path, pattern):
    result = tools.convert(keras3, tmp_path / "half", dtype="bfloat16", keep_dtype=pattern)
    tensors = tools.stats(result.uri).tensors
    assert {each.variable_name for each in tensors if each.dtype == "bfloat16"} == WEIGHTS


def test_stripping_the_optimizer_keeps_the_weights(keras3, tmp_path):
    with warnings.catch_warnings(action="error", category=UserWarning):
        result = tools.edit(keras3, tmp_path / "slim", strip_optimizer=True)
    assert result.dropped and KERNEL in tv.load_checkpoint(result.uri)


@pytest.fixture(scope="module")
def exported(tf, model, tmp_path_factory):
    module = tf.Module()
    module.model = model
    module.serve = tf.function(model, [tf.TensorSpec([None, 3])])
    folder = tmp_path_factory.mktemp("exported")
    tf.saved_model.save(module, folder)
    return folder


@pytest.fixture
def saved(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "saved")


@pytest.fixture
def assert_loads(tf, model, saved):
    def check():
        loaded = tf.saved_model.load(saved)
        np.testing.assert_allclose(loaded.serve(INPUTS), model(INPUTS), rtol=1e-5)

    return check


@pytest.mark.parametrize("has_variables", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        {"strip_optimizer": True},
        {"drop": "_CHECKPOINTABLE_OBJECT_GRAPH"},
        {"rename": {"^model/": "other/"}},
        {"dtype": "float16"},
    ],
)
def test_an_edit_that_a_saved_model_would_not_survive_is_refused(
    exported, saved, change, has_variables
):
    if not has_variables:
        shutil.rmtree(saved / "variables")
    before = {file: file.read_bytes() for file in saved.glob("variables/*")}
    with pytest.raises(errors.FailedPreconditionError, match="would not load"):
        tools.edit(exported, saved / "variables/variables", overwrite=True, **change)
    assert {file: file.read_bytes() for file in saved.glob("variables/*")} == before


def test_it_is_refused_by_a_relative_name_and_for_a_copy_too(keras3, saved, monkeypatch):
    monkeypatch.chdir(saved / "variables")
    arguments = ("edit", "..", "variables", "--strip-optimizer", "--overwrite")
    assert "would not load" in ckpt(*arguments, status=1)
    slim = tools.edit(keras3, saved / "slim", strip_optimizer=True).uri
    with pytest.raises(errors.FailedPreconditionError, match="would not load"):
        tools.copy_checkpoint(slim, "variables")


def test_the_right_keys_on_the_wrong_objects_are_refused(tf, model, saved, tmp_path):
    module, other = tf.Module(), tmp_path / "other"
    module.net = model
    tf.saved_model.save(module, other)
    with pytest.raises(errors.FailedPreconditionError, match="old place in the object graph"):
        tools.edit(other, saved / "variables/variables", rename={"^net/": "model/"}, overwrite=True)


def test_resharding_and_averaging_give_a_saved_model_that_loads(exported, saved, assert_loads):
    variables = saved / "variables/variables"
    assert tools.edit(saved, variables, num_shards=3, overwrite=True).skipped == {}
    assert_loads()
    tools.average([exported, saved], variables, overwrite=True)
    assert_loads()


def test_a_copy_repairs_damaged_variables(exported, saved, assert_loads):
    (data,) = saved.glob("variables/*.data-*")
    data.write_bytes(bytes(data.stat().st_size))
    tools.copy_checkpoint(exported, saved / "variables/variables")
    assert_loads()


def test_writing_only_the_variables_says_so(saved, tmp_path):
    assert "not a SavedModel" in ckpt("edit", saved, tmp_path / "slim", "--strip-optimizer")
    with pytest.warns(UserWarning, match="saved_model.pb.*not a SavedModel"):
        tools.copy_checkpoint(saved, tmp_path / "copy")
