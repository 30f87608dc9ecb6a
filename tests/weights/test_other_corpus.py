"""Real public Orbax, GGUF and ONNX files."""

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs.checkpoint import tools
from tests.support.expected import digest
from tests.support.shared import cases
from tests.support.stores import upload


@pytest.mark.parametrize("store", ["local", "s3"])
@pytest.mark.parametrize(("folder", "expected"), cases("orbax", "gguf", "onnx"))
def test_every_tensor_matches(folder, expected, store, request):
    upload(folder, root := request.getfixturevalue(f"{store}_root"))
    with tv.load_checkpoint(f"{root}/{expected['open']}") as checkpoint:
        assert checkpoint.format == expected["kind"]
        arrays = checkpoint.read()
        assert tools.verify(checkpoint).ok
    if expected["tensors"] is None:  # GGUF 1, which its package refuses.
        assert arrays["token_embd.weight"].shape == (512, 64)
        assert all(np.abs(array).max() < 100 for array in arrays.values())
        last = list(arrays.values())[-1].tobytes()
        assert (folder / expected["open"]).read_bytes().endswith(last)
        return
    answers = expected["tensors"] | expected.get("subgraph_tensors", {})
    assert {name: (a.dtype.name, list(a.shape), digest(a)) for name, a in arrays.items()} == {
        name: (each["dtype"], each["shape"], each["sha256"]) for name, each in answers.items()
    }
