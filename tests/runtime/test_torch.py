import runpy
import sys

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tests.runtime.conftest import TYPES, VALUES
from tests.support.shared import PROJECT

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
read = tv.runtime.torch.read


@pytest.mark.parametrize("name", TYPES)
def test_each_type_arrives_with_no_copy(every_type, was_read_in_place, name):
    expected = torch.tensor(VALUES).to(getattr(torch, name))
    for tensor in (read(every_type, [name])[name], torch.from_dlpack(every_type[name])):
        assert (tensor.dtype, tensor.shape) == (expected.dtype, expected.shape)
        assert torch.equal(tensor.view(torch.uint8), expected.view(torch.uint8))
        assert was_read_in_place(tensor.data_ptr())


def test_all_numeric_tensors_are_read_from_a_path(every_type):
    tensors = read(every_type.uri)
    assert list(tensors) == [name for name in every_type if name != "words"]
    assert (tensors["scalar"].item(), tensors["scalar"].dtype) == (1.5, torch.bfloat16)
    assert (tensors["step"].item(), tensors["step"].dtype) == (7, torch.int64)
    assert tensors["empty"].shape == (0, 3)
    for name, dtype in [("int4", torch.int8), ("float8_e4m3b11fnuz", torch.float32)]:
        assert (tensors[name].dtype, tensors[name].tolist()) == (dtype, VALUES.tolist())
    tensors["float32"] += 1
    assert read(every_type, "float32")["float32"].tolist() == VALUES.tolist()


def test_another_device(every_type):
    tensors = read(every_type, ["step", "bfloat16"], device="meta")
    assert [(each.device.type, each.dtype) for each in tensors.values()] == [
        ("meta", torch.int64),
        ("meta", torch.bfloat16),
    ]


def test_what_cannot_be_read_is_named(every_type):
    with pytest.raises(errors.InvalidArgumentError, match="'words' is of type string"):
        read(every_type, ["words"])
    with pytest.raises(errors.NotFoundError, match="did you mean 'step'"):
        read(every_type, ["stepp"])
    for name in ("words", "int4"):
        with pytest.raises(BufferError, match="DLPack cannot carry"):
            torch.from_dlpack(every_type[name])


def test_an_unversioned_capsule_carries_the_type_too(every_type):
    tensor = torch.from_dlpack(every_type["bfloat16"].__dlpack__())
    assert (tensor.dtype, tensor.tolist()) == (torch.bfloat16, VALUES.tolist())


def test_the_ported_model_gives_tensorflows_outputs(tf, tmp_path, monkeypatch):
    random = np.random.default_rng(0)

    def layer(**shapes):
        module = tf.Module()
        for name, shape in shapes.items():
            low = 0.01 if name == "moving_variance" else -1
            setattr(module, name, tf.Variable(random.uniform(low, 1, shape), dtype=tf.float32))
        return module

    model = tf.Module()
    model.conv = conv = layer(kernel=(3, 3, 3, 16), bias=16)
    model.norm = norm = layer(gamma=16, beta=16, moving_mean=16, moving_variance=16)
    model.head = head = layer(kernel=(8 * 8 * 16, 10), bias=10)
    tf.train.Checkpoint(model=model).save(str(tmp_path / "run" / "ckpt"))
    images = random.standard_normal((4, 8, 8, 3), np.float32)
    features = tf.nn.conv2d(images, conv.kernel, 1, "SAME") + conv.bias
    features = tf.nn.batch_normalization(
        features, norm.moving_mean, norm.moving_variance, norm.beta, norm.gamma, 1e-3
    )
    expected = tf.reshape(tf.nn.relu(features), (4, -1)) @ head.kernel + head.bias

    monkeypatch.setattr(sys, "argv", ["port", str(tmp_path / "run"), str(tmp_path / "model.pt")])
    example = runpy.run_path(str(PROJECT / "examples/port_to_pytorch.py"), run_name="__main__")
    ported = example["Classifier"]().eval()
    ported.load_state_dict(torch.load(tmp_path / "model.pt"))
    np.testing.assert_allclose(ported(torch.tensor(images)).detach(), expected, 1e-4, 1e-3)
