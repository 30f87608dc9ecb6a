"""Random files from the safetensors library, and the types of fewer than 8 bits."""

import json
import pickle

import numpy as np
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tools
from tensorvfs.checkpoint.formats import codecs
from tensorvfs.checkpoint.formats.safetensors import TYPES
from tests.checkpoint.test_formats import safetensors as crafted
from tests.support.stores import read, write

PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}

WHOLE_BYTES = sorted(name for code, name in TYPES.items() if code not in PACKED_BITS)
MX = {
    "scale": ("F8_E8M0", [3], bytes([126, 127, 130])),
    "four": ("F4", [2, 2], bytes([0x21, 0xF3])),
    "six": ("F6_E2M3", [4], bytes([0x81, 0x30, 0x10])),
    "other six": ("F6_E3M2", [2, 4], bytes(range(250, 256))),
}


@settings(max_examples=40)
@given(
    st.dictionaries(
        st.text(max_size=4),
        st.tuples(st.sampled_from(WHOLE_BYTES), st.lists(st.integers(1, 4), max_size=3)),
        min_size=1,
    ),
    st.integers(1, 3),
)
def test_random_sharded_models(tmp_path_factory, specs, count):
    torch = pytest.importorskip("torch", reason="the library needs it for most types")
    from safetensors.torch import save_file

    folder, random = tmp_path_factory.mktemp("model"), np.random.default_rng(0)
    tensors, expected = {}, {}
    for name, (kind, shape) in specs.items():
        dtype = getattr(torch, kind)
        stored = random.integers(0, 2 if kind == "bool" else 256, [*shape, dtype.itemsize], "u1")
        tensors[name] = torch.tensor(stored).view(dtype).reshape(shape)
        expected[name] = kind, tuple(shape), stored.tobytes()
    homes = {name: f"m-{n % count}-of-{count}.safetensors" for n, name in enumerate(tensors)}
    for home in set(homes.values()):
        save_file({n: tensors[n] for n in homes if homes[n] == home}, folder / home, {"by": "é"})
    (folder / "m.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    with tv.load_checkpoint(folder) as checkpoint:
        arrays = checkpoint.read()
        assert {n: (a.dtype.name, a.shape, a.tobytes()) for n, a in arrays.items()} == expected
        assert checkpoint.metadata == {"by": "é"}


def test_microscaling_types_are_read_and_copied_bit_for_bit(memory_root):
    write(source := f"{memory_root}/mx.safetensors", crafted(MX))
    checkpoint = pickle.loads(pickle.dumps(tv.load_checkpoint(source)))
    assert checkpoint["scale"].numpy().tolist() == [0.5, 1, 8]
    assert checkpoint["four"].numpy().tolist() == [[0.5, 1], [1.5, -6]]
    assert checkpoint["four"][1].tolist() == [1.5, -6]
    assert checkpoint["six"].numpy().tolist() == [0.125, 0.25, 0.375, 0.5]
    tools.convert(source, copy := f"{memory_root}/copy.safetensors")
    theirs = safetensors.deserialize(read(copy))
    assert {n: (t["dtype"], t["shape"], bytes(t["data"])) for n, t in theirs} == MX
    assert tools.diff(source, copy).ok
    with pytest.raises(errors.OpError, match="V2 has no float"):
        tools.edit(source, f"{memory_root}/v2")


@given(st.sampled_from([4, 6]), st.lists(st.integers(0, 24), max_size=4).map(sorted))
def test_packing_does_not_depend_on_where_the_pieces_end(bits, cuts):
    values = np.arange(24, dtype=np.uint8) * 5 % 2**bits
    number = sum(int(value) << bits * place for place, value in enumerate(values))
    packed = b"".join(codecs.pack(np.split(values, cuts), bits))
    assert packed == number.to_bytes(3 * bits, "little")


def test_packed_values_must_fill_whole_bytes(memory_root):
    write(uri := f"{memory_root}/m.safetensors", crafted({"w": ("F4", [3], bytes(2))}))
    with pytest.raises(errors.DataLossError, match="does not fit"):
        tv.load_checkpoint(uri)
