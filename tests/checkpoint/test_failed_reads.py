"""A read that fails gives its memory back at once, and does not wait for the garbage collector."""

import gc
import time
import weakref

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs.files.ranges import fetcher
from tensorvfs.loader.hosted import HostedReader

TENSORS = {f"t{number}": np.full(2 << 20, number, np.uint8) for number in range(6)}
WAYS = {
    "read": lambda checkpoint: checkpoint.read(),
    "stream": lambda checkpoint: list(checkpoint.stream()),
    "load_state": lambda checkpoint: tv.load_state(checkpoint.uri),
}


@pytest.fixture
def held(monkeypatch):
    """Counts the buffers that are still alive, once the other threads have had time to stop."""
    made, allocate = [], fetcher.allocate_together

    def watch(sizes):
        buffers = allocate(sizes)
        made.extend(weakref.ref(each.obj) for each in buffers)
        return buffers

    def count():
        assert made
        deadline = time.monotonic() + 2
        while (alive := sum(each() is not None for each in made)) and time.monotonic() < deadline:
            time.sleep(0.01)
        return alive

    monkeypatch.setattr(fetcher, "allocate_together", watch)
    gc.disable()
    yield count
    gc.enable()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "fault", [tv.errors.DataLossError, tv.errors.UnavailableError, KeyboardInterrupt]
)
@pytest.mark.parametrize("store", ["local", "gcs"])
def test_no_buffer_stays(request, monkeypatch, held, store, fault, way):
    prefix = tv.save_state(f"{request.getfixturevalue(f'{store}_root')}/m", TENSORS)
    read_into = HostedReader.read_into

    def spoil(self, offset, buffer):
        count = read_into(self, offset, buffer)
        if count > 1 << 20 and buffer[0] == 3:
            if fault is not tv.errors.DataLossError:
                raise fault("stopped")
            buffer[0] = 9
        return count

    monkeypatch.setattr(HostedReader, "read_into", spoil)
    with tv.load_checkpoint(prefix) as checkpoint, pytest.raises(fault) as caught:
        WAYS[way](checkpoint)
    del caught, checkpoint
    assert held() == 0
