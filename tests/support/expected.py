"""Compares a checkpoint with the answers that TensorFlow gave for it."""

import hashlib

import numpy as np
import pytest

import tensorvfs as tv


def digest(array):
    array = np.asarray(array, object if isinstance(array, bytes) else None)
    if array.dtype != object:
        return hashlib.sha256(array.tobytes()).hexdigest()
    framed = (len(each).to_bytes(8, "little") + each for each in array.flat)
    return hashlib.sha256(b"".join(framed)).hexdigest()


def assert_matches(uri, expected):
    """``uri`` is the case's folder joined with its ``open``; ``expected`` its expected.json."""
    tensors = expected["tensors"]
    with tv.load_checkpoint(uri) as checkpoint:
        assert f"v{checkpoint.format_version}" == expected["kind"]
        shapes, dtypes = (
            checkpoint.get_variable_to_shape_map(),
            checkpoint.get_variable_to_dtype_map(),
        )
        assert shapes == {name: each["shape"] for name, each in tensors.items()}
        assert {name: dtypes[name].name for name in dtypes} == {
            name: each["dtype"] for name, each in tensors.items()
        }
        hashes = {name: each["sha256"] for name, each in tensors.items() if each["sha256"]}
        arrays = checkpoint.read(hashes)
        assert {name: digest(array) for name, array in arrays.items()} == hashes
        assert all(list(array.shape) == shapes[name] for name, array in arrays.items())
        lost = [name for name in tensors if name not in hashes and dtypes[name].name != "variant"]
        for name in lost[:3]:
            with pytest.raises(tv.errors.NotFoundError, match="shard"):
                checkpoint.get_tensor(name)
