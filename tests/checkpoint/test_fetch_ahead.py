"""Loops over single tensors: few reads, bounded memory, and nothing else changed by it."""

import gc
import multiprocessing
import pickle
import random
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import compat
from tensorvfs.checkpoint.engine import assembling, handle
from tensorvfs.checkpoint.engine.sweeper import sweeper
from tensorvfs.checkpoint.model.names import natural_order
from tensorvfs.files.ranges.fetcher import Fetch
from tests.checkpoint import crafting

SIZE = 16 << 10
TENSORS = {f"layer_{n}/w": np.full(SIZE // 4, n, np.float32) for n in range(200)}
NAMES = sorted(TENSORS)
ORDERS = {
    "sorted": NAMES,
    "natural": sorted(NAMES, key=natural_order),
    "reversed": NAMES[::-1],
    "shuffled": random.Random(0).sample(NAMES, len(NAMES)),
}


class Reads:
    """Sees each call of the engine, and each array that it makes."""

    def __init__(self, monkeypatch):
        self.names, self.on_the_spot, self._arrays = [], [], []
        original, caller = assembling.read_tensors, threading.get_ident()

        def read_tensors(source, names, *rest):
            self.names += names
            if threading.get_ident() == caller:
                self.on_the_spot += names
            arrays = original(source, names, *rest)
            self._arrays += map(weakref.ref, arrays.values())
            return arrays

        monkeypatch.setattr(assembling, "read_tensors", read_tensors)

    def alive(self):
        return sum(each() is not None for each in list(self._arrays))


@pytest.fixture
def reads(monkeypatch):
    tv.flush_caches()
    return Reads(monkeypatch)


@pytest.fixture
def prefix(tmp_path):
    return tv.save_checkpoint(tmp_path / "model", TENSORS)


def settle(checkpoint):
    for batch in list(checkpoint._handle.ahead._running):
        batch.wait()


def check(read, names):
    for name in names:
        assert np.array_equal(read(name), TENSORS[name])


def saved_as(kind, folder):
    if kind == "v2":
        return tv.save_checkpoint(folder / "model", TENSORS, max_shard_size=40 * SIZE)
    path = folder / f"model.{kind}"
    save_file(TENSORS, path) if kind == "safetensors" else np.savez_compressed(path, **TENSORS)
    return path


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", ["v2", "safetensors", "npz"])
def test_each_way_to_loop_reads_every_tensor_once_and_few_on_the_spot(kind, order, tmp_path, reads):
    path = saved_as(kind, tmp_path)
    for reader in (
        lambda checkpoint: checkpoint.get_tensor,
        lambda checkpoint: lambda name: checkpoint[name].numpy(),
    ):
        del reads.names[:], reads.on_the_spot[:]
        check(reader(tv.load_checkpoint(path)), ORDERS[order])
        assert sorted(reads.names) == NAMES
        assert len(reads.on_the_spot) <= (2 if order == "sorted" else 25)


def test_items_and_a_second_pass_fetch_ahead(prefix, reads):
    checkpoint = tv.load_checkpoint(prefix)
    for _ in range(2):
        assert all(np.array_equal(each, TENSORS[name]) for name, each in checkpoint.items())
    assert len(reads.names) == 400 and len(reads.on_the_spot) == 4


def test_one_tensor_is_all_that_is_read_however_often(prefix, reads):
    checkpoint = tv.load_checkpoint(prefix)
    arrays = [checkpoint.get_tensor(NAMES[0]) for _ in range(3)]
    arrays.append(tv.load_variable(prefix, NAMES[0]))
    assert reads.names == [NAMES[0]] * 4


def test_a_few_tensors_fetch_a_few_more(prefix, reads):
    checkpoint = tv.load_checkpoint(prefix)
    check(checkpoint.get_tensor, NAMES[:2])
    settle(checkpoint)
    assert 2 < len(reads.names) <= 20


def test_each_call_gives_an_array_of_its_own(prefix):
    checkpoint = tv.load_checkpoint(prefix)
    for name in NAMES:
        checkpoint.get_tensor(name)[:] = -1
        check(checkpoint.get_tensor, [name])


@pytest.mark.parametrize("order", ORDERS)
def test_no_more_is_held_than_the_budget(order, prefix, reads):
    checkpoint = tv.load_checkpoint(prefix, fetch_ahead=20 * SIZE)
    for name in ORDERS[order]:
        check(checkpoint.get_tensor, [name])
        settle(checkpoint)
        assert reads.alive() <= 20
    assert len(reads.names) <= 1.3 * len(NAMES)
    assert order == "shuffled" or len(reads.on_the_spot) <= 20


def test_a_loop_that_skips_the_optimizer_soon_stops_fetching_it(tmp_path, reads):
    slots = {f"{name}/{slot}": each for name, each in TENSORS.items() for slot in ("m", "v")}
    prefix = tv.save_checkpoint(tmp_path / "model", TENSORS | slots)
    checkpoint = tv.load_checkpoint(prefix, fetch_ahead=20 * SIZE)
    for name in NAMES:
        check(checkpoint.get_tensor, [name])
        settle(checkpoint)
    assert len(reads.names) <= 240 and len(reads.on_the_spot) <= 10


def test_the_budget_is_set_by_argument_or_environment_and_is_pickled(prefix, reads, monkeypatch):
    off = pickle.loads(pickle.dumps(tv.load_checkpoint(prefix, fetch_ahead="0")))
    monkeypatch.setenv("TENSORVFS_FETCH_AHEAD", "1KiB")
    for read in (off.get_tensor, tv.load_checkpoint(prefix).get_tensor):
        check(read, NAMES[:5])
    check(lambda name: tv.load_variable(prefix, name), NAMES[:5])
    assert reads.names == NAMES[:5] * 3
    monkeypatch.setenv("TENSORVFS_FETCH_AHEAD", "plenty")
    with pytest.raises(errors.InvalidArgumentError, match="TENSORVFS_FETCH_AHEAD: 'plenty'"):
        tv.load_checkpoint(prefix)
    with pytest.raises(errors.InvalidArgumentError, match="fetch_ahead must be a size"):
        tv.load_variable(prefix, NAMES[0], fetch_ahead=-1)


@pytest.mark.parametrize("ending", ["close", "drop", "idle"])
def test_memory_is_let_go(ending, prefix, reads):
    checkpoint = tv.load_checkpoint(prefix)
    check(checkpoint.get_tensor, NAMES[:10])
    settle(checkpoint)
    assert reads.alive() > 10
    if ending == "close":
        checkpoint.close()
    elif ending == "drop":
        del checkpoint
    else:
        sweeper.sweep()
        sweeper.sweep()
    gc.collect()
    assert reads.alive() == 0
    if ending != "drop":
        check(checkpoint.get_tensor, NAMES)


def test_close_ends_the_reads_under_way_and_leaves_no_file_open(prefix, monkeypatch):
    checkpoint, original, caller = tv.load_checkpoint(prefix), Fetch._read, threading.get_ident()
    closed = threading.Event()

    def held_up(fetch, read):
        assert threading.get_ident() == caller or closed.wait(10)
        original(fetch, read)

    monkeypatch.setattr(Fetch, "_read", held_up)
    monkeypatch.setattr("tensorvfs.checkpoint.engine.background._PATIENCE_SECONDS", 0)
    check(checkpoint.get_tensor, NAMES[:2])
    (batch,) = checkpoint._handle.ahead._running
    checkpoint.close()
    closed.set()
    batch.wait()
    assert not batch.arrays and not checkpoint._handle.source.files._open


def test_a_fault_is_raised_only_for_its_own_tensor(prefix):
    crafting.flip(f"{prefix}.data-00000-of-00001", 50 * SIZE + 1)
    checkpoint = tv.load_checkpoint(prefix)
    check(checkpoint.get_tensor, NAMES[:50] + NAMES[51:])
    with pytest.raises(errors.DataLossError, match=NAMES[50]):
        checkpoint.get_tensor(NAMES[50])


def test_a_failed_fetch_is_made_again_by_whoever_asks(prefix, monkeypatch):
    original = assembling.read_tensors

    def read_tensors(source, names, *rest):
        if rest:
            raise errors.UnavailableError("the store is down")
        return original(source, names)

    monkeypatch.setattr(assembling, "read_tensors", read_tensors)
    check(tv.load_checkpoint(prefix).get_tensor, NAMES)


def test_threads_share_a_loop(prefix):
    checkpoint, names = tv.load_checkpoint(prefix, fetch_ahead=30 * SIZE), NAMES * 3

    def read(name):
        if name == NAMES[100]:
            checkpoint.close()
        return checkpoint.get_tensor(name)

    with ThreadPoolExecutor(6) as pool:
        arrays = list(pool.map(read, names))
    assert all(map(np.array_equal, arrays, map(TENSORS.get, names)))
    assert len({array.ctypes.data for array in arrays}) == len(names)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_a_fetch_reads_for_itself(prefix, monkeypatch):
    checkpoint, original, forked = tv.load_checkpoint(prefix), Fetch._read, threading.Event()
    caller = threading.get_ident()

    def held_up(fetch, read):
        assert threading.get_ident() == caller or forked.wait(10)
        original(fetch, read)

    def in_child():
        Fetch._read = original
        check(checkpoint.get_tensor, NAMES[2:])

    monkeypatch.setattr(Fetch, "_read", held_up)
    check(checkpoint.get_tensor, NAMES[:2])
    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    forked.set()
    check(checkpoint.get_tensor, NAMES[2:])
    child.join(30)
    assert child.exitcode == 0


def test_load_variable_makes_one_request_a_call_beyond_those_of_read(gcs_root, monkeypatch):
    # An index that was written a moment ago is compared by content too.
    monkeypatch.setattr(handle._Cached, "_is_trusted", lambda *arguments: True)
    prefix = tv.save_checkpoint(f"{gcs_root}/model", {name: TENSORS[name] for name in NAMES[:30]})
    tv.metrics.reset()
    tv.load_checkpoint(prefix).read()
    whole = tv.metrics.get("requests")
    tv.metrics.reset()
    check(lambda name: tv.load_variable(prefix, name), NAMES[:30])
    assert tv.metrics.get("requests") <= whole + 30 + 1  # The first two tensors come singly.


def test_load_variable_serves_nothing_that_was_fetched_before_a_save(root):
    prefix = f"{root}/model"
    for value in range(3):
        tv.save_checkpoint(prefix, dict.fromkeys("abcdefghi", value))
        assert [tv.load_variable(prefix, name) for name in "abcdefghi"[value::3]] == [value] * 3


def test_load_variable_follows_a_shard_that_was_copied_again(prefix, tmp_path):
    shard = f"{prefix}.data-00000-of-00001"
    check(lambda name: tv.load_variable(prefix, name), NAMES[:2])
    shutil.move(shutil.copy(shard, tmp_path / "copy"), shard)
    check(lambda name: tv.load_variable(prefix, name), NAMES[2:])


def test_load_variable_leaves_no_file_open_and_in_time_holds_nothing(prefix, reads):
    check(lambda name: tv.load_variable(prefix, name), NAMES[:10])
    (kept,) = compat._kept.values()
    settle(kept)
    assert reads.on_the_spot == NAMES[:2] and not kept._handle.source.files._open
    sweeper.sweep()
    sweeper.sweep()
    assert reads.alive() == 0
