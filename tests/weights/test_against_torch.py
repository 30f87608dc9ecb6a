"""Random files from ``torch.save``, and its corners."""

import argparse
import collections
import io
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorvfs as tv
from tensorvfs import errors, metrics
from tensorvfs.checkpoint import tools
from tensorvfs.checkpoint.engine.source import Source
from tests.support.stores import read, write

torch = pytest.importorskip("torch", reason="PyTorch, the oracle, is not installed")

OLD_TYPES = (
    "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
)
NEW_TYPES = "uint16 uint32 uint64 float8_e5m2 float8_e4m3fn float8_e4m3fnuz float8_e8m0fnu"
Pair = collections.namedtuple("Pair", "first second")


def saved(value, uri="memory://torch-oracle/model.pt", **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    write(uri, buffer.getvalue())
    return tv.load_checkpoint(uri)


def assert_same(array, tensor):
    assert (f"torch.{array.dtype.name}", array.shape) == (str(tensor.dtype), tuple(tensor.shape))
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    assert array.tobytes() == dense.reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_holds(checkpoint, tensors):
    arrays = checkpoint.read()
    assert arrays.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert_same(arrays[name], tensor)


def flattened(value, path=()):
    if isinstance(value, torch.Tensor):
        return {"/".join(map(str, path)) if path else "tensor": value}
    items = value.items() if isinstance(value, dict) else ()
    items = enumerate(value) if isinstance(value, list | tuple) else items
    return {name: t for key, each in items for name, t in flattened(each, (*path, key)).items()}


class Storage:
    """Keeps Hypothesis from printing the tensor."""

    def __init__(self, tensor):
        self.tensor = tensor


@st.composite
def views_of(draw, storages):
    storage = draw(st.sampled_from(storages)).tensor
    shape = draw(st.lists(st.integers(0, 4), max_size=3))
    strides = draw(st.lists(st.integers(0, 16), min_size=len(shape), max_size=len(shape)))
    view = storage.as_strided(shape, strides, draw(st.integers(0, 100)))
    return draw(st.sampled_from([view, view, view.clone(), storage]))


@settings(max_examples=80)
@given(st.data(), st.booleans(), st.integers(2, 5))
def test_random_views_in_random_nests(data, is_zip, protocol):
    names = (OLD_TYPES + f" {NEW_TYPES}" * is_zip).split()
    storages = [
        Storage(
            torch.randint(2 if name == "bool" else 64, [4096], generator=torch.manual_seed(seed))
            .to(torch.uint8)
            .view(getattr(torch, name))
        )
        for seed, name in enumerate(data.draw(st.lists(st.sampled_from(names), min_size=1)))
    ]
    keys = st.text("ab.é ", min_size=1, max_size=3) | st.integers(-1, 300)
    nest = st.recursive(
        st.one_of(*[views_of(storages)] * 3, st.sampled_from([None, 1.5, "x", b"y", {1}, 2**70])),
        lambda inner: st.one_of(
            st.lists(inner, max_size=4),
            st.tuples(inner, inner).map(lambda pair: Pair(*pair)),
            st.dictionaries(keys, inner, max_size=4),
            st.dictionaries(keys, inner, max_size=4).map(collections.OrderedDict),
        ),
        max_leaves=10,
    )
    value = data.draw(nest)
    checkpoint = saved(value, _use_new_zipfile_serialization=is_zip, pickle_protocol=protocol)
    assert_holds(checkpoint, tensors := flattened(value))
    for name, tensor in tensors.items():
        if tensor.ndim:
            assert_same(checkpoint[name][..., 1::2], tensor[..., 1::2])
    assert tools.verify(checkpoint).ok == bool(tensors)


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}])
@pytest.mark.parametrize("protocol", [2, 4])
def test_a_module_gives_its_state_dict(options, protocol):
    linear = torch.nn.Linear(2, 2)
    model = torch.nn.Sequential(linear, torch.nn.BatchNorm1d(2), torch.nn.Sequential(linear))
    model.register_buffer("cache", torch.ones(2), persistent=False)
    model.note, linear.weight.note = torch.ones(1), "gives the parameter a state"
    assert_holds(saved(model, pickle_protocol=protocol, **options), model.state_dict())
    inside = {f"ema/{name}": each for name, each in model.state_dict().items()}
    assert_holds(saved({"ema": model}, pickle_protocol=protocol, **options), inside)


class Subclass(torch.Tensor):
    pass


def test_tensors_in_objects_subclasses_cycles_and_under_keys_that_read_alike():
    a, b = torch.arange(3), torch.ones(2)
    (loop := [a]).append(loop)
    value = {"args": argparse.Namespace(mean=a), "s": b.as_subclass(Subclass), "loop": loop}
    value |= {1: a, "1": b, (0, "x"): b, "numpy": np.ones(3)}
    expected = {"args/mean": a, "s": b, "loop/0": a, "1": a, "1~2": b, "(0, 'x')": b}
    expected["numpy"] = torch.ones(3, dtype=torch.float64)
    assert_holds(saved(value), expected)


def test_conjugate_and_negative_views():
    numbers = torch.tensor([[1 + 2j, 3 - 4j], [5j, 6]])
    value = {"conj": numbers.conj().T, "neg": numbers.clone().conj().imag, "plain": numbers}
    assert_holds(saved(value), value)


@pytest.mark.filterwarnings("ignore")
def test_other_forms_are_listed_and_named(memory_root):
    dense = torch.eye(3)
    forms = {
        "sparse": dense.to_sparse(),
        "sparse tensor": dense.to_sparse_csr(),
        "quantized": torch.quantize_per_tensor(dense, 0.1, 0, torch.qint8),
        "meta": dense.to("meta"),
        "nested": torch.nested.nested_tensor([dense, dense]),
        "complex32": dense.to(torch.complex32),
    }
    checkpoint = saved({**forms, "w": dense})
    assert list(checkpoint) == [*forms, "w"]
    for name in forms:
        assert checkpoint[name].shape == (() if name == "nested" else (3, 3))
        with pytest.raises(errors.UnimplementedError, match=f"'{name}'.*{name}"):
            checkpoint.read([name])
    with pytest.raises(errors.UnimplementedError):
        checkpoint.read()
    assert_same(checkpoint["w"].numpy(), dense)
    assert read(tools.copy_checkpoint(checkpoint.uri, f"{memory_root}/m.pt")) == read(
        checkpoint.uri
    )


def test_scales_go_back_through_dlpack():
    scales = torch.tensor([0.5, 4]).to(torch.float8_e8m0fnu)
    back = torch.from_dlpack(saved(scales)["tensor"])
    assert (back.dtype, back.float().tolist()) == (scales.dtype, [0.5, 4])


def test_a_view_cannot_stand_for_terabytes():
    checkpoint = saved({"huge": torch.ones(1).expand(10**6, 10**6), "w": torch.ones(1).expand(9)})
    with pytest.raises(errors.UnimplementedError, match="limit of 1032 times"):
        checkpoint.read()
    assert checkpoint["w"].numpy().tolist() == [1] * 9


@pytest.mark.parametrize("setting", [{"compute_crc32": False}, {"storage_alignment": 4096}])
def test_the_writers_settings(setting):
    from torch.utils.serialization import config

    value = {"a": torch.arange(5), "b": torch.ones(3)}
    with config.patch({f"save.{name}": each for name, each in setting.items()}):
        assert_holds(checkpoint := saved(value), value)
    assert bool(tools.verify(checkpoint).without_checksum) == ("compute_crc32" in setting)


def test_a_file_from_a_big_endian_machine(monkeypatch):
    numbers = np.arange(6, dtype=np.float32).reshape(2, 3)
    monkeypatch.setattr(sys, "byteorder", "big")
    torch.save(torch.from_numpy(numbers.byteswap()).T, buffer := io.BytesIO())
    monkeypatch.undo()
    assert zipfile.ZipFile(buffer).read("archive/byteorder") == b"big"
    write(uri := "memory://torch-oracle/big.pt", buffer.getvalue())
    np.testing.assert_array_equal(tv.load_checkpoint(uri)["tensor"].numpy(), numbers.T)


@pytest.mark.filterwarnings("ignore")
def test_torchscript_and_distributed_checkpoints_are_named(tmp_path):
    from torch.distributed import checkpoint

    model = torch.nn.Linear(2, 2)
    torch.jit.trace(model, torch.ones(2)).save(tmp_path / "model.pt")
    checkpoint.save(model.state_dict(), checkpoint_id=tmp_path / "run")
    (tmp_path / "part").write_bytes((tmp_path / "run/__0_0.distcp").read_bytes())
    with pytest.raises(errors.DataLossError, match="TorchScript"):
        tv.load_checkpoint(tmp_path / "model.pt")
    with pytest.raises(errors.OpError, match=r"not a format.*torch\.distributed\.checkpoint"):
        tv.load_checkpoint(tmp_path / "part")


@pytest.mark.parametrize("is_zip", [True, False])
def test_opening_takes_few_requests_however_far_apart_the_tensors_lie(s3_root, is_zip):
    value = {f"w{n}": torch.zeros(300_000 if n % 20 == 0 else n % 70) for n in range(200)}
    saved(value, f"{s3_root}/model.pt", _use_new_zipfile_serialization=is_zip)
    before = metrics.get("requests")
    checkpoint = tv.load_checkpoint(f"{s3_root}/model.pt")
    assert 0 < metrics.get("requests") - before <= 4
    assert_holds(checkpoint, value)


def test_views_of_a_large_storage_check_it_once_and_one_view_reads_little(tmp_path):
    storage, path = torch.zeros(40 << 20, dtype=torch.uint8), tmp_path / "flat.pt"
    checkpoint, before = saved(storage.chunk(20), str(path)), metrics.get("bytes_read")
    checkpoint["0"].numpy()
    assert metrics.get("bytes_read") - before == 2 << 20
    for tensor in checkpoint.values():
        tensor.numpy()
    assert metrics.get("bytes_read") - before < 1.6 * len(storage)

    with path.open("r+b") as file:
        file.seek(39 << 20)
        file.write(b"\1")
    with pytest.raises(errors.DataLossError, match="checksum"):
        [tensor.numpy() for tensor in tv.load_checkpoint(path).values()]
    assert not tools.verify(path, include="0").ok


def test_threads_do_not_each_read_the_rest_of_a_storage(tmp_path, monkeypatch):
    storage, path = torch.zeros(40 << 20, dtype=torch.uint8), tmp_path / "flat.pt"
    torch.save(storage.chunk(20), path)
    checkpoint, fetch = tv.load_checkpoint(path, fetch_ahead=0), Source.fetch
    checkpoint.read(map(str, range(9)))  # The next view makes it half.

    def slowly(*arguments, **options):
        time.sleep(0.1)
        return fetch(*arguments, **options)

    monkeypatch.setattr(Source, "fetch", slowly)
    before = metrics.get("bytes_read")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(checkpoint.get_tensor, ["9", "10", "11"]))
    assert metrics.get("bytes_read") - before < 27 << 20


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_numpy_arrays_are_tensors(protocol, is_zip):
    cube = np.random.default_rng(0).standard_normal((2, 3, 4)) * 100
    arrays = {name: cube.astype(name) for name in OLD_TYPES.replace("bfloat16", "uint32").split()}
    arrays |= {
        "bfloat16": cube.astype(ml_dtypes.bfloat16),
        "fortran": np.asfortranarray(cube),
        "permuted": cube.transpose(1, 2, 0),
        "strided": cube[:, ::2, 1:],
        "big-endian": cube.astype(">f4"),
        "big-endian complex": (cube * 1j).astype(">c8"),
        "no axes": np.array(7),
        "empty": np.ones((0, 3)),
    }
    others = {"scalar": np.float32(2), "labels": np.array(["cat"]), "objects": np.array([None])}
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
    checkpoint = saved(arrays | others, **options)
    assert set(checkpoint) == set(arrays)
    for name, array in checkpoint.read().items():
        assert array.dtype.name == arrays[name].dtype.name and array.flags.writeable
        assert array.shape == arrays[name].shape and (array == arrays[name]).all()
    assert (checkpoint["permuted"][1:, 2] == arrays["permuted"][1:, 2]).all()
    verified = tools.verify(checkpoint)
    assert verified.ok and bool(verified.without_checksum) != is_zip
