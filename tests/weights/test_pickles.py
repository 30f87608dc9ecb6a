"""Pickles that ask for code to run, or for too much."""

import io
import pickle
import sys
import zipfile

import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint.formats.torch import layouts, naming, pickles
from tests.support.stores import write
from tests.weights.samples import FIXTURES

STORAGE = b"(Vstorage\nctorch\nByteStorage\nV0\nVcpu\nK\4tQ"


def tensor(offset=b"K\0", shape=b"K\4\x85", storage=STORAGE):
    return b"ctorch._utils\n_rebuild_tensor\n(" + storage + offset + shape + b"K\1\x85tR"


def load(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("m/data.pkl", content + b".")
        archive.writestr("m/data/0", bytes([1, 2, 3, 4]))
    write(uri := "memory://pickles/m.pt", buffer.getvalue())
    return tv.load_checkpoint(uri)


@pytest.mark.parametrize("protocol", range(6))
def test_no_call_is_made(protocol, tmp_path):
    class Creates:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    checkpoint = load(pickle.dumps(Creates(), protocol)[:-1] + tensor() + b"\x86")
    assert checkpoint["1"].numpy().tolist() == [1, 2, 3, 4]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("reference", [b"cbait\nf\n)R", b"Vbait\nVf\n\x93)\x81", b"(ibait\nf\n"])
def test_nothing_is_imported(reference, tmp_path, monkeypatch):
    (tmp_path / "bait.py").write_text("def f(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    assert list(load(reference + b"}b" + tensor() + b"\x86")) == ["1"]
    assert "bait" not in sys.modules


@pytest.mark.parametrize(
    "beside",
    [
        b"})" + b"\x85" * 100_000 + b"Ns",
        b"})" + b"2\x86" * 100 + b"Ns",
        b")" + b"2\x86" * 100,
        b"Nr\xff\xff\xff\xff",
    ],
    ids=["deep key", "doubling key", "doubling value", "huge memo"],
)
def test_what_holds_no_tensor_costs_little(beside):
    assert list(load(beside + tensor() + b"\x86")) == ["1"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (tensor() + b"\x85" * 201, "limit of 200 levels"),
        (tensor() + b"2\x86" * 60, "names pass the limit"),
        (b"N0" * 5000 + tensor(), "instructions"),
        (b"B" + (200_000).to_bytes(4, "little") + bytes(200_000), "MiB"),
        (b"\x8e" + b"\xff" * 7 + b"\0", "breaks off"),
        (tensor(offset=b"J\xff\xff\xff\xff"), "not a count"),
        (b"Vfile\nQ", "no storage"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_limits_and_nonsense_are_refused(content, message, monkeypatch):
    monkeypatch.setattr(naming, "MAX_STEPS", 1000)
    monkeypatch.setattr(pickles, "MAX_OPCODES", 5000)
    monkeypatch.setattr(layouts, "MAX_PICKLE_BYTES", 100_000)
    with pytest.raises(errors.DataLossError, match=message):
        load(content)


@pytest.mark.parametrize(
    ("content", "error", "message"),
    [
        (tensor(offset=b"K\1"), errors.DataLossError, "past the end of its storage"),
        (tensor(storage=STORAGE.replace(b"V0", b"V9")), errors.DataLossError, "missing"),
        (tensor().replace(b"_tensor", b"_tensor_v9"), errors.UnimplementedError, "_tensor_v9"),
        (b"cmine\nmake\n" + STORAGE + b"\x85R", errors.UnimplementedError, "made by make"),
    ],
    ids=["outside", "no storage", "newer", "unknown"],
)
def test_one_bad_tensor_stays_listed_and_fails_alone(content, error, message):
    checkpoint = load(content + tensor() + b"\x86")
    assert checkpoint["1"].numpy().tolist() == [1, 2, 3, 4]
    with pytest.raises(error, match=f"'0'.*{message}"):
        checkpoint["0"].numpy()


def test_a_parameter_from_before_pytorch_0_4():
    checkpoint = load(b"ctorch.nn.parameter\nParameter\n)\x81(" + tensor() + b"NN\x88\x89tb")
    assert checkpoint["tensor"].numpy().tolist() == [1, 2, 3, 4]


def test_a_legacy_pickle_longer_than_the_first_read(monkeypatch):
    names = list(tv.load_checkpoint(FIXTURES / "legacy.pt"))
    for first in range(1, 400, 7):
        monkeypatch.setattr(layouts, "_FIRST_READ", first)
        assert list(tv.load_checkpoint(FIXTURES / "legacy.pt")) == names


def numpy_array(shape, content):
    """As Python 2 pickled one, with its bytes in a string."""
    dtype = b"cnumpy\ndtype\nU\2u1K\0K\1\x87R(K\3U\1|NNNtb"
    state = b"(K\1" + shape + dtype + b"\x89U" + bytes([len(content)]) + content + b"t"
    return b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R" + state + b"b"


def test_a_numpy_array_of_python_2_keeps_its_bytes():
    content = b"\xc3\xa9\xff\\"
    assert load(numpy_array(b"K\4\x85", content))["tensor"].numpy().tobytes() == content


def test_a_numpy_array_must_have_the_bytes_of_its_shape():
    with pytest.raises(errors.DataLossError, match="do not fit its shape"):
        load(numpy_array(b"J\xff\xff\xff\x7f\x85", b"abc"))
