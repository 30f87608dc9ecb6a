import ml_dtypes
import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs.loader.hosted import HostedReader

NUMPY_TYPES = [
    "bool",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "float16",
    "float32",
    "complex64",
]
EXTRA_TYPES = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
TYPES = [*NUMPY_TYPES, *EXTRA_TYPES]
VALUES = np.arange(1 << 20).reshape(128, -1) % 7  # Small tensors share a read, and so are copied.


@pytest.fixture(scope="module")
def every_type_prefix(tmp_path_factory):
    """A checkpoint with ``VALUES`` under the name of each type, and a few odd tensors."""
    names = [*TYPES, "int4", "float8_e4m3b11fnuz"]
    tensors = {name: VALUES.astype(getattr(ml_dtypes, name, name)) for name in names}
    tensors |= {
        "scalar": np.array(1.5, ml_dtypes.bfloat16),
        "step": np.int64(7),
        "empty": np.zeros((0, 3), ml_dtypes.bfloat16),
        "words": np.array([b"text"], object),
    }
    prefix = str(tmp_path_factory.mktemp("types") / "model")
    tv.save_checkpoint(prefix, tensors)
    return prefix


@pytest.fixture
def every_type(every_type_prefix):
    """Opened for each test, since what an earlier one fetched ahead was read unwatched."""
    with tv.load_checkpoint(every_type_prefix) as checkpoint:
        yield checkpoint


@pytest.fixture
def was_read_in_place(monkeypatch):
    """Tells whether an address lies in memory that the file was read into."""
    spans = []
    read_into = HostedReader.read_into

    def watch(self, offset, buffer):
        spans.append(np.frombuffer(buffer, np.uint8))  # Kept, so that the address is not reused.
        return read_into(self, offset, buffer)

    monkeypatch.setattr(HostedReader, "read_into", watch)
    return lambda address: any(0 <= address - span.ctypes.data < len(span) for span in spans)
