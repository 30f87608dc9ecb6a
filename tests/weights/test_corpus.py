"""Real public PyTorch, Keras, safetensors, npz and torch.distributed.checkpoint files."""

import pickle

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs.checkpoint import tools
from tests.support.expected import digest
from tests.support.shared import cases
from tests.support.stores import upload

pytestmark = pytest.mark.parametrize(
    ("folder", "expected"), cases("torch", "keras", "safetensors", "npz", "dcp")
)


NUMPY_GLOBALS = [
    (np.ndarray(0).__reduce__()[0], "numpy.core.multiarray._reconstruct"),
    (np.float64(0).__reduce__()[0], "numpy.core.multiarray.scalar"),
    np.ndarray,
    np.dtype,
    np.dtypes.Float64DType,
]


def described(arrays):
    return {
        name: {"dtype": array.dtype.name, "shape": list(array.shape), "sha256": digest(array)}
        for name, array in arrays.items()
        if array.dtype != object
    }


@pytest.mark.parametrize("store", ["local", "s3"])
@pytest.mark.sweep(8)
def test_every_tensor_matches(folder, expected, store, request):
    upload(folder, root := request.getfixturevalue(f"{store}_root"))
    with tv.load_checkpoint(f"{root}/{expected['open']}") as checkpoint:
        assert checkpoint.format == expected["kind"]
        arrays = checkpoint.read()
    if expected["tensors"] is None:  # Protocol 4, which PyTorch's own safe loader refuses.
        assert (arrays["tensor"].dtype.name, arrays["tensor"].shape) == ("bfloat16", (4,))
        assert arrays["tensor"].tobytes() == (folder / expected["open"]).read_bytes()[-8:]
    else:
        if folder.name == "torch-zip-numpy-inside":  # The answers leave numpy's arrays out.
            torch = pytest.importorskip("torch")
            with torch.serialization.safe_globals(NUMPY_GLOBALS):
                stored = torch.load(folder / expected["open"], "cpu", weights_only=True)
            assert digest(arrays.pop("element_refs")) == digest(stored["element_refs"])
        assert described(arrays) == expected["tensors"]


def test_the_folder_opens_and_slices_agree_in_another_process_too(folder, expected):
    checkpoint = pickle.loads(
        pickle.dumps(tv.load_checkpoint(folder / "ckpt" if expected["kind"] == "dcp" else folder))
    )
    for name, whole in checkpoint.read().items():
        if whole.ndim:
            assert digest(checkpoint[name][..., 1::2]) == digest(whole[..., 1::2]), name
    verified = tools.verify(checkpoint)
    assert (verified.ok, verified.damage) == (bool(checkpoint), [])
