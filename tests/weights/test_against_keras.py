"""Random models from Keras, and HDF5's corners from h5py."""

import random

import h5py
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tensorvfs as tv
from tensorvfs import errors, metrics
from tensorvfs.checkpoint import tools
from tests.support.stores import write


def contents(values):
    return sorted((each.dtype.name, each.shape, each.tobytes()) for each in map(np.asarray, values))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sweep(2)
def test_random_models_in_every_form(tf, seed, tmp_path):
    keras, pick = tf.keras, random.Random(seed)
    dtype = ["float32", "bfloat16", "float16", "float64"][seed]
    kinds = [
        lambda: keras.layers.Dense(pick.randint(1, 9), use_bias=pick.random() < 0.7, dtype=dtype),
        lambda: keras.layers.Conv1D(pick.randint(1, 5), 2, padding="same", dtype=dtype),
        lambda: keras.layers.BatchNormalization(),
        lambda: keras.Sequential([keras.layers.Dense(pick.randint(1, 4), dtype=dtype)]),
    ]
    model = keras.Sequential([keras.Input([3, 4]), *(pick.choice(kinds)() for _ in range(5))])
    weights = contents(model.get_weights())
    model.compile(pick.choice(["adam", "rmsprop", keras.optimizers.SGD(momentum=0.9)]), "mse")
    model.optimizer.build(model.trainable_variables)
    largest = max(len(stored) for *_, stored in weights)
    model.save(tmp_path / "m.keras")
    model.save_weights(tmp_path / "m.weights.h5")
    model.save_weights(tmp_path / "s.weights.json", max_shard_size=2 * largest / 2**30)
    names = ["m.keras", "m.weights.h5", "s.weights.json"]
    if dtype != "bfloat16":  # The legacy layout does not say what its two opaque bytes are.
        model.save(tmp_path / "m.h5")
        names.append("m.h5")
    for name in names:
        read = tv.load_checkpoint(tmp_path / name).read().values()
        assert contents(read) == contents([*model.get_weights(), *model.optimizer.variables])
        tools.edit(tmp_path / name, stripped := tmp_path / f"{name}-stripped", strip_optimizer=True)
        assert contents(tv.load_checkpoint(stripped).read().values()) == weights


NUMBERS = st.one_of(
    arrays.boolean_dtypes(),
    arrays.integer_dtypes(),
    arrays.unsigned_integer_dtypes(),
    arrays.floating_dtypes(),
    arrays.complex_number_dtypes(),
)
STORAGE = [{}, {}, {"chunks": 2}, {"chunks": 3, "compression": "gzip", "shuffle": True}]


@settings(max_examples=50)
@given(
    st.lists(arrays.arrays(NUMBERS, arrays.array_shapes(min_dims=0, min_side=0)), max_size=4),
    st.sampled_from(STORAGE),
    st.sampled_from(["earliest", "latest"]),
)
def test_random_datasets(tmp_path_factory, values, storage, version):
    path = tmp_path_factory.getbasetemp() / "random.h5"
    expected = {f"g{n % 2}/é\\{n}:0": value for n, value in enumerate(values)}
    with h5py.File(path, "w", libver=version) as file:
        for name, value in expected.items():
            options = dict(storage) if value.ndim and value.size else {}
            if options:
                options["chunks"] = tuple(min(options["chunks"], n) for n in value.shape)
            file.create_dataset(name, data=value, **options)
    with tv.load_checkpoint(path) as checkpoint:
        assert checkpoint.keys() == expected.keys()
        for name, value in expected.items():
            native = value.astype(value.dtype.newbyteorder("="))
            assert contents([checkpoint[name].numpy()]) == contents([native])
            if value.ndim:
                assert contents([checkpoint[name][1::2]]) == contents([native[1::2]])


def test_strings_compact_datasets_aliases_and_bfloat16(tmp_path):
    halves = np.array([1.5, -2], ml_dtypes.bfloat16)
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["words"], file["fixed"] = ["é", ""], np.array([b"ab", b"c"])
        file["g/w"] = halves
        file["g/w"].attrs["dtype"] = "bfloat16"
        file["hard"], file["g/soft"] = file["g/w"], h5py.SoftLink("w")
        (plan := h5py.h5p.create(h5py.h5p.DATASET_CREATE)).set_layout(h5py.h5d.COMPACT)
        file.create_dataset("compact", data=np.array([1, 2], ">i4"), dcpl=plan)
    read = {
        name: each.tolist() for name, each in tv.load_checkpoint(tmp_path / "m.h5").read().items()
    }
    assert read == {
        "words": ["é".encode(), b""],
        "fixed": [b"ab", b"c"],
        "compact": [1, 2],
        **{name: [1.5, -2] for name in ("g/w", "hard", "g/soft")},
    }


def test_nothing_outside_the_file_is_read(tmp_path):
    other, raw = str(tmp_path / "other.h5"), tmp_path / "raw"
    raw.write_bytes(b"private!")
    with h5py.File(other, "w") as file:
        file["g/secret"] = np.ones(4)
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["w"] = np.ones(2)
        file["external link"] = h5py.ExternalLink(other, "/g")
        file["soft link"] = h5py.SoftLink("/external link/secret")
        file["link to a group"] = file["/"]
        file.create_dataset("another file", (8,), "u1", external=[(raw, 0, 8)])
        layout = h5py.VirtualLayout((4,), "f8")
        layout[:] = h5py.VirtualSource(other, "g/secret", (4,))
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("never written", (2**40,), "f4")
        file.create_dataset("another filter", data=np.ones(9), compression="lzf")
    checkpoint = tv.load_checkpoint(tmp_path / "m.h5")
    assert len(checkpoint) == 8
    assert checkpoint["w"].numpy().tolist() == [1, 1]
    for name in checkpoint.keys() - {"w"}:
        with pytest.raises(errors.UnimplementedError, match=f"'{name}'.*{name}"):
            checkpoint.read([name])


def test_opening_takes_a_request_for_each_stretch_of_headers(s3_root, tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        for n in range(100):
            file[f"layers/dense_{n}/vars/0"] = np.zeros(10 if n % 20 else 600_000, "f")
    write(f"{s3_root}/m.h5", (tmp_path / "m.h5").read_bytes())
    requests, size = metrics.get("requests"), metrics.get("bytes_read")
    assert len(tv.load_checkpoint(f"{s3_root}/m.h5")) == 100
    assert 0 < metrics.get("requests") - requests <= 10
    assert metrics.get("bytes_read") - size < 2 << 20
