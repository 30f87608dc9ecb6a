"""Loops over single tensors: few reads, bounded memory, and nothing else changed by it."""

import gc
import multiprocessing
import pickle
import random
import shutil
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import compat
from tensorvfs.checkpoint.engine import assembling, fetch_ahead, handle
from tensorvfs.checkpoint.engine.fetch_ahead import sweeper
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
    for batch in running(checkpoint):
        assert batch.done.wait(10)


def running(checkpoint):
    loop = checkpoint._handle.ahead._loop
    return list(loop.running) if loop else []


@contextmanager
def held_up_fetches(monkeypatch):
    """Keep background reads waiting until the block ends. Their threads swallow any failure."""
    original, caller, released = Fetch._read, threading.get_ident(), threading.Event()
    is_waiting, timeouts = threading.Event(), []

    def held_up(fetch, read):
        if threading.get_ident() != caller:
            is_waiting.set()
            if not released.wait(20):
                timeouts.append(read)
        original(fetch, read)

    with monkeypatch.context() as patch:
        patch.setattr(Fetch, "_read", held_up)
        try:
            yield is_waiting, original
        finally:
            released.set()
    assert not timeouts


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
@pytest.mark.sweep(4)
def test_each_way_to_loop_reads_every_tensor_once_and_few_on_the_spot(kind, order, tmp_path, reads):
    path = saved_as(kind, tmp_path)
    for reader in (
        lambda checkpoint: checkpoint.get_tensor,
        lambda checkpoint: lambda name: checkpoint[name].numpy(),
    ):
        del reads.names[:], reads.on_the_spot[:]
        check(reader(tv.load_checkpoint(path)), ORDERS[order])
        assert sorted(reads.names) == NAMES
        assert len(reads.on_the_spot) <= {"sorted": 2, "reversed": 40}.get(order, 25)


def test_items_and_a_second_pass_fetch_ahead(prefix, reads):
    checkpoint = tv.load_checkpoint(prefix)
    for _ in range(2):
        assert all(np.array_equal(each, TENSORS[name]) for name, each in checkpoint.items())
    assert len(reads.names) == 400 and len(reads.on_the_spot) == 2 + 4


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


def test_each_call_gives_an_array_of_its_own(prefix, reads):
    checkpoint = tv.load_checkpoint(prefix)
    for name in NAMES:
        checkpoint.get_tensor(name)[:] = -1
        check(checkpoint.get_tensor, [name])
    assert len(reads.on_the_spot) == len(NAMES) + 2  # The first of each pair was prefetched.


@pytest.mark.parametrize("order", ORDERS)
def test_no_more_is_held_than_the_budget(order, prefix, reads):
    checkpoint = tv.load_checkpoint(prefix, fetch_ahead=20 * SIZE)
    for name in ORDERS[order]:
        check(checkpoint.get_tensor, [name])
        settle(checkpoint)
        assert reads.alive() <= 20
    assert len(reads.names) <= 1.3 * len(NAMES)
    assert len(reads.on_the_spot) <= {"sorted": 2, "natural": 80}.get(order, 190)


def test_a_loop_that_skips_the_optimizer_goes_on_being_served(tmp_path, reads):
    slots = {f"{name}/{slot}": each for name, each in TENSORS.items() for slot in ("m", "v")}
    prefix = tv.save_checkpoint(tmp_path / "model", TENSORS | slots)
    checkpoint = tv.load_checkpoint(prefix, fetch_ahead=100 * SIZE)
    for name in NAMES:
        check(checkpoint.get_tensor, [name])
        settle(checkpoint)
    assert len(reads.names) <= 600 and len(reads.on_the_spot) <= 20


@pytest.mark.parametrize("shared", [["zero"], ["zero", "scale"], ["scale", "shift", "zero"]])
def test_tensors_that_every_layer_shares_do_not_disturb_a_loop(shared, tmp_path, reads):
    prefix = tv.save_checkpoint(tmp_path / "model", TENSORS | dict.fromkeys(shared, 0))
    checkpoint = tv.load_checkpoint(prefix)
    for name in NAMES:
        check(checkpoint.get_tensor, [name])
        assert not any(map(checkpoint.get_tensor, shared))
    assert sorted(name for name in reads.names if name in TENSORS) == NAMES
    assert sum(name in TENSORS for name in reads.on_the_spot) <= 2


@pytest.mark.parametrize(
    "order",
    [
        lambda names: [each for name in names[:300] for each in (name, *names[-2:])],
        lambda names: [each for name in names[:100] for each in (name, *names[-8:])],
        lambda names: names[:-900:-1],
        lambda names: random.Random(0).choices(names[::50], k=900),
    ],
    ids=["two shared", "eight shared", "reversed", "random with repeats"],
)
@pytest.mark.sweep(1)
def test_the_work_for_a_call_does_not_grow_with_the_checkpoint(order, tmp_path):
    def lines_run(count):
        names = [f"layer{number:06}" for number in range(count)]
        prefix = tv.save_checkpoint(tmp_path / str(count), dict.fromkeys(names, np.zeros(4)))
        lines = 0

        def trace(frame, event, argument):
            nonlocal lines
            lines += 1
            return trace if frame.f_code.co_filename == fetch_ahead.__file__ else None

        with tv.load_checkpoint(prefix, fetch_ahead=200_000) as checkpoint:
            before = sys.gettrace()
            sys.settrace(trace)
            try:
                for name in order(names):
                    checkpoint.get_tensor(name)
            finally:
                sys.settrace(before)
        return lines

    assert lines_run(20_000) < 1.5 * lines_run(2_000)


def test_the_budget_is_set_by_argument_or_environment_and_is_pickled(prefix, reads, monkeypatch):
    off = pickle.loads(pickle.dumps(tv.load_checkpoint(prefix, fetch_ahead="0")))
    monkeypatch.setenv("TENSORVFS_FETCH_AHEAD", "1KiB")
    for read in (off.get_tensor, tv.load_checkpoint(prefix).get_tensor):
        check(read, NAMES[:5])
    check(lambda name: tv.load_variable(prefix, name), NAMES[:5])
    assert reads.names == NAMES[:5] * 3
    check(
        pickle.loads(pickle.dumps(tv.load_checkpoint(prefix, fetch_ahead="1GB"))).get_tensor, NAMES
    )
    assert reads.on_the_spot == NAMES[:5] * 3 + NAMES[:2]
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
    monkeypatch.setattr(fetch_ahead, "_PATIENCE_SECONDS", 0)
    checkpoint = tv.load_checkpoint(prefix)
    with held_up_fetches(monkeypatch) as (is_waiting, _):
        check(checkpoint.get_tensor, NAMES[:2])
        assert is_waiting.wait(10)
        (batch,) = running(checkpoint)
        checkpoint.close()
    assert batch.done.wait(10)
    assert not batch.arrays and not checkpoint._handle.source.files._open


def test_a_fault_is_raised_only_for_its_own_tensor(prefix, reads):
    crafting.flip(f"{prefix}.data-00000-of-00001", 50 * SIZE + 1)
    checkpoint = tv.load_checkpoint(prefix)
    check(checkpoint.get_tensor, NAMES[:50] + NAMES[51:])
    with pytest.raises(errors.DataLossError, match=NAMES[50]):
        checkpoint.get_tensor(NAMES[50])
    assert reads.on_the_spot == [*NAMES[:2], NAMES[50]] and reads.names.count(NAMES[50]) == 2


def test_a_failed_fetch_is_made_again_by_whoever_asks(prefix, monkeypatch):
    original, failed = assembling.read_tensors, []

    def read_tensors(source, names, *rest):
        if rest:
            failed.extend(names)
            raise errors.UnavailableError("the store is down")
        return original(source, names)

    monkeypatch.setattr(assembling, "read_tensors", read_tensors)
    check(tv.load_checkpoint(prefix).get_tensor, NAMES)
    assert sorted(failed) == NAMES[2:]


def test_threads_share_a_loop(prefix, monkeypatch):
    original, prefetched = assembling.read_tensors, []

    def read_tensors(source, names, *rest):
        prefetched.extend(names if rest else [])
        return original(source, names, *rest)

    monkeypatch.setattr(assembling, "read_tensors", read_tensors)
    checkpoint, names = tv.load_checkpoint(prefix, fetch_ahead=30 * SIZE), NAMES * 3

    def read(name):
        if name == NAMES[100]:
            checkpoint.close()
        return checkpoint.get_tensor(name)

    with ThreadPoolExecutor(6) as pool:
        arrays = list(pool.map(read, names))
    assert all(map(np.array_equal, arrays, map(TENSORS.get, names)))
    assert len({array.ctypes.data for array in arrays}) == len(names)
    assert len(prefetched) > len(NAMES) // 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_a_fetch_reads_for_itself(prefix, monkeypatch):
    checkpoint = tv.load_checkpoint(prefix)

    def in_child():
        Fetch._read = original
        check(checkpoint.get_tensor, NAMES[2:])

    with held_up_fetches(monkeypatch) as (is_waiting, original):
        check(checkpoint.get_tensor, NAMES[:2])
        assert is_waiting.wait(10)
        child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
        child.start()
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


def test_load_variable_serves_nothing_that_was_fetched_before_a_save(root, reads):
    prefix = f"{root}/model"
    for value in range(3):
        tv.save_checkpoint(prefix, dict.fromkeys("abcdefghi", value))
        assert [tv.load_variable(prefix, name) for name in "abcdefghi"[value::3]] == [value] * 3
        settle(*compat._kept.values())
        assert reads.alive()


def test_load_variable_follows_a_shard_that_was_copied_again(prefix, tmp_path, reads):
    shard = f"{prefix}.data-00000-of-00001"
    check(lambda name: tv.load_variable(prefix, name), NAMES[:2])
    shutil.move(shutil.copy(shard, tmp_path / "copy"), shard)
    check(lambda name: tv.load_variable(prefix, name), NAMES[2:])
    assert len(reads.on_the_spot) < 10


def test_load_variable_sees_that_a_damaged_shard_was_replaced(root):
    prefix = tv.save_checkpoint(f"{root}/model", {"a": np.arange(100), "b": np.arange(100)})
    shard = f"{prefix}.data-00000-of-00001"
    with tv.open(shard, "rb") as file:
        sound = file.read()
    for content in (sound[:100], sound):
        with tv.open(shard, "wb") as file:
            file.write(content)
        for _ in range(2):
            with nullcontext() if content is sound else pytest.raises(errors.DataLossError):
                assert tv.load_variable(prefix, "b")[-1] == 99


@pytest.mark.parametrize("is_trusted", [True, False])
@pytest.mark.parametrize("budget", [None, 0])
def test_load_variable_raises_when_a_checksum_around_tensors_fails(
    budget, is_trusted, tmp_path, monkeypatch
):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(handle._Cached, "_is_trusted", lambda *arguments: is_trusted)
    path = tmp_path / "views.pt"
    torch.save(torch.zeros(40 << 20, dtype=torch.uint8).chunk(20), path)
    crafting.flip(path, 10 << 20)
    with pytest.raises(errors.DataLossError, match="checksum"):
        [tv.load_variable(path, str(n), fetch_ahead=budget) for n in range(20)]
    with pytest.raises(errors.DataLossError, match="checksum"):
        tv.load_variable(path, "4", fetch_ahead=budget)


def test_load_variable_leaves_no_file_open_and_in_time_holds_nothing(prefix, reads):
    check(lambda name: tv.load_variable(prefix, name), NAMES[:10])
    (kept,) = compat._kept.values()
    settle(kept)
    assert reads.on_the_spot == NAMES[:2] and not kept._handle.source.files._open
    sweeper.sweep()
    sweeper.sweep()
    assert reads.alive() == 0


def test_what_was_prefetched_unchecked_is_dropped_once_the_checksum_fails(tmp_path):
    torch = pytest.importorskip("torch")
    torch.save(torch.zeros(100 << 20, dtype=torch.uint8).chunk(50), path := tmp_path / "views.pt")
    crafting.flip(path, 5 << 20)
    checkpoint = tv.load_checkpoint(path, fetch_ahead="8MiB")
    for name in "01":
        checkpoint.get_tensor(name)
    settle(checkpoint)
    with pytest.raises(errors.DataLossError, match="checksum"):
        [checkpoint.get_tensor(str(n)) for n in range(49, 10, -1)]
    with pytest.raises(errors.DataLossError, match="checksum"):
        checkpoint.get_tensor("2")
