"""ONNX, against the files and the values of its own package."""

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tools

onnx = pytest.importorskip("onnx")
helper, from_array = onnx.helper, onnx.numpy_helper.from_array
WEIGHT = np.arange(12, dtype=np.float32).reshape(3, 4)


def graph_of(initializers, nodes=(), **options):
    return helper.make_graph(nodes, "graph", [], [], initializers, **options)


def write(path, *arguments, **options):
    model = helper.make_model(graph_of(*arguments, **options), producer_name="test")
    path.write_bytes(model.SerializeToString())
    return path


def random_tensor(random, kind, is_raw):
    name, shape = f"{kind}/{is_raw}", random.integers(0, 6, random.integers(0, 4)).tolist()
    if kind == onnx.TensorProto.STRING:
        return helper.make_tensor(name, kind, shape, [b"\xc3\xa9"] * int(np.prod(shape)))
    dtype = helper.tensor_dtype_to_np_dtype(kind)
    array = np.asarray(random.integers(-300, 300, shape)).astype(dtype)
    return from_array(array, name) if is_raw else helper.make_tensor(name, kind, shape, array)


@pytest.mark.parametrize("seed", range(6))
def test_random_tensors_of_every_type_agree_with_the_package(seed, tmp_path):
    random = np.random.default_rng(seed)
    tensors = [random_tensor(random, kind, raw) for kind in range(1, 29) for raw in (True, False)]
    expected = {each.name: onnx.numpy_helper.to_array(each) for each in tensors}
    options = {"all_tensors_to_one_file": seed % 3 == 1, "size_threshold": 40, "location": "data"}
    for each in tensors:
        each.name = each.name.replace("/", ".")
    model = helper.make_model(graph_of(tensors))
    onnx.save(model, tmp_path / "model", save_as_external_data=seed % 3 > 0, **options)
    checkpoint = tv.load_checkpoint(tmp_path / "model")
    arrays = checkpoint.read()
    assert (checkpoint.format, len(arrays)) == ("onnx", len(expected))
    for name, theirs in expected.items():
        ours = arrays[name.replace("/", ".")]
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
        if ours.dtype == object:
            assert [each.decode() for each in ours.flat] == list(theirs.flat)
        else:
            np.testing.assert_array_equal(ours.astype(complex), theirs.astype(complex), name)
    assert tools.verify(checkpoint).ok


def test_weights_are_found_in_constants_and_subgraphs(tmp_path):
    constant = helper.make_node("Constant", [], ["c"], value=from_array(WEIGHT + 2))
    branches = {
        "else_branch": graph_of([from_array(WEIGHT + 1, "w")]),
        "then_branch": graph_of([], [constant]),
    }
    fill = helper.make_node("ConstantOfShape", ["s"], ["t"], value=from_array(np.ones(1)))
    nodes = [helper.make_node("If", ["x"], ["y"], **branches), fill]
    checkpoint = tv.load_checkpoint(write(tmp_path / "m.onnx", [from_array(WEIGHT, "w")], nodes))
    found = {name: array[0, 0] for name, array in checkpoint.read().items()}
    assert found == {"w": 0, "w~2": 1, "c": 2}
    assert checkpoint.metadata == {"producer_name": "test"}


def test_repeated_fields_need_not_be_packed(tmp_path):
    floats = b"\x08\2\x10\1\x42\1f" + b"".join(b"\x25" + each.tobytes() for each in WEIGHT[0, 1:3])
    integers = b"\x0a\1\2\x10\7\x42\1i\x38\5\x38" + b"\xff" * 9 + b"\1"
    graph = b"".join(b"\x2a" + bytes([len(each)]) + each for each in (floats, integers))
    (tmp_path / "m.onnx").write_bytes(b"\x08\x08\x3a" + bytes([len(graph)]) + graph)
    arrays = tv.load_checkpoint(tmp_path / "m.onnx").read()
    assert {name: each.tolist() for name, each in arrays.items()} == {"f": [1, 2], "i": [5, -1]}


def test_a_sparse_tensor_is_listed_and_not_read(tmp_path):
    sparse = helper.make_sparse_tensor(from_array(WEIGHT[0], "s"), from_array(np.arange(4)), [9])
    tensor = tv.load_checkpoint(write(tmp_path / "m.onnx", [], sparse_initializer=[sparse]))["s"]
    assert (tensor.dtype.name, tensor.shape) == ("sparse float32", (9,))
    with pytest.raises(errors.UnimplementedError):
        tensor.numpy()


def with_external(path, location, **keys):
    tensor = from_array(WEIGHT, "w")
    onnx.external_data_helper.set_external_data(tensor, location, **keys)
    tensor.ClearField("raw_data")
    return write(path, [tensor, from_array(WEIGHT, "inline")])


def test_external_data_may_lie_unaligned_in_a_folder_below(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/w").write_bytes(b"odd" + WEIGHT.tobytes() + b"more")
    path = with_external(tmp_path / "m.onnx", "./data/w", offset=3)
    np.testing.assert_array_equal(tv.load_checkpoint(path)["w"][1:], WEIGHT[1:])
    (tmp_path / "data/w").unlink()
    np.testing.assert_array_equal(tv.load_variable(path, "inline"), WEIGHT)
    with pytest.raises(errors.NotFoundError, match="data/w"):
        tv.load_variable(path, "w")


def test_a_copy_takes_the_external_data_along(tmp_path, memory_root):
    (tmp_path / "m.data").write_bytes(WEIGHT.tobytes())
    copy = tools.copy_checkpoint(with_external(tmp_path / "m.onnx", "m.data"), f"{memory_root}/")
    np.testing.assert_array_equal(tv.load_variable(copy, "w"), WEIGHT)


@pytest.mark.parametrize("location", ["../secret", "{}/secret", "a/../../secret", "..\\secret", ""])
def test_external_data_never_lies_outside_the_folder(location, tmp_path):
    (tmp_path / "secret").write_bytes(WEIGHT.tobytes())
    (tmp_path / "model/a").mkdir(parents=True)
    path = with_external(tmp_path / "model/m.onnx", location.format(tmp_path))
    with pytest.raises(errors.DataLossError, match="not a path inside its folder"):
        tv.load_variable(path, "w")


def test_damage_and_depth_are_refused(tmp_path):
    path = write(tmp_path / "m.onnx", [from_array(WEIGHT, "w")])
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(errors.DataLossError, match="cut short"):
        tv.load_checkpoint(path)
    graph = b""
    for tag in b"\x32\x2a\x0a" * 70 + b"\x3a":
        graph = bytes([tag, len(graph) & 0x7F | 0x80, len(graph) >> 7]) + graph
    path.write_bytes(b"\x08\x08" + graph)
    with pytest.raises(errors.DataLossError, match="64 levels"):
        tv.load_checkpoint(path)
