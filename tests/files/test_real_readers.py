"""What real libraries fetch through the read-ahead, when they read all of a file or a little."""

import io
import random

import numpy as np
import pytest

from tensorvfs.files.ranges.read_ahead import ReadAheadFile
from tensorvfs.files.streams import BUFFER_BYTES, RawReader
from tensorvfs.filesystem_api import ReadHints
from tests.files.support import RecordingFile

STORE = ReadHints(piece_size=8 << 20, max_gap=1 << 20, parallelism=32)
ARRAYS = {f"a{n}": np.random.default_rng(n).random(250_000 if n % 2 else 50) for n in range(40)}
SHUFFLED = random.Random(0).sample(list(ARRAYS), len(ARRAYS))


def npz():
    def load(file, names):
        archive = np.load(file)
        return [archive[name] for name in names]

    return lambda file: np.savez(file, **ARRAYS), load


def hdf5():
    h5py = pytest.importorskip("h5py")

    def save(file):
        with h5py.File(file, "w") as root:
            root.update(ARRAYS)

    def load(file, names):
        with h5py.File(file) as root:
            return [root[name][()] for name in names]

    return save, load


def parquet():
    pyarrow, files = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def load(file, names):
        table = files.ParquetFile(file).read(columns=names)
        return [table[name][0].values.to_numpy() for name in names]

    table = pyarrow.table({name: [array] for name, array in ARRAYS.items()})
    return lambda file: files.write_table(table, file), load


def fetched_for(library, names):
    """Return the share of the file that is fetched, and in how many requests."""
    save, load = library()
    save(stored := io.BytesIO())
    source = RecordingFile(stored.getvalue())
    with io.BufferedReader(RawReader(ReadAheadFile(source, STORE), "a"), BUFFER_BYTES) as file:
        assert all(map(np.array_equal, load(file, names), map(ARRAYS.get, names)))
    return sum(count for _, count in source.reads) / len(source.content), len(source.reads)


@pytest.mark.parametrize("library", [npz, hdf5, parquet])
@pytest.mark.sweep(2)
def test_everything_in_any_order_is_fetched_about_once(library):
    share, requests = fetched_for(library, SHUFFLED)
    assert share < 1.1 and requests < 120


@pytest.mark.parametrize("library", [npz, hdf5, parquet])
def test_two_small_arrays_cost_little(library):
    share, requests = fetched_for(library, ["a30", "a8"])
    assert share < 0.08 and requests < 15
