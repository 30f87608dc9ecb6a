import gc
import mmap
import sys

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs.base import buffers

MIB = 1 << 20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="Here each buffer is mapped alone")


@pytest.mark.parametrize("has_huge_pages", [True, False])
@pytest.mark.parametrize(
    ("size", "length", "whole_pages"),
    [
        (100, 100, 0),
        (MIB + 1, MIB + 1, 0),
        (4 * MIB, 4 * MIB, 4 * MIB),
        (5 * MIB + 3, 5 * MIB + 3, 4 * MIB),
        (8 * MIB, 3 * MIB, 2 * MIB),
        (8 * MIB, 0, 0),
    ],
)
def test_only_whole_huge_pages_of_the_view_are_released(
    monkeypatch, has_huge_pages, size, length, whole_pages
):
    monkeypatch.setattr(buffers, "has_huge_pages", lambda: has_huge_pages)
    buffer = buffers.allocate(size)
    buffer[:] = b"x" * size
    buffers.release_pages(buffer[:length])
    released = whole_pages if has_huge_pages and sys.platform == "linux" else 0
    is_as_expected = buffer == bytes(released) + b"x" * (size - released)
    assert is_as_expected  # Or pytest would print megabytes.


@pytest.mark.parametrize("together", [True, False])
def test_buffers_are_aligned_zeros_that_outlive_their_neighbours(together):
    sizes = [4096, MIB - 1, MIB + 1, 2 * MIB, 5 * MIB + 3] * 2
    made = buffers.allocate_together(sizes) if together else list(map(buffers.allocate, sizes))
    for mark, size in enumerate(sizes):
        assert buffers.address_of(made[mark]) % buffers.ALIGNMENT == 0
        assert made[mark].tobytes().count(0) == len(made[mark]) == size
        made[mark][:] = bytes([mark + 1]) * size
    del made[::2]
    kept = [buffer.tobytes().count(2 * place + 2) for place, buffer in enumerate(made)]
    assert kept == sizes[1::2]


@linux_only
def test_the_tensors_of_one_read_lie_side_by_side_whatever_holes_there_are(tmp_path):
    prefix = tv.save_checkpoint(tmp_path / "m", {n: np.ones(3 * MIB, np.uint8) for n in "abcd"})
    walls = [mmap.mmap(-1, 4 * MIB) for _ in range(64)]
    del walls[::2]
    starts = sorted(each.ctypes.data for each in tv.load_checkpoint(prefix).read().values())
    assert np.diff(starts).tolist() == [3 * MIB] * 3


def mapped_bytes():
    with open("/proc/self/statm") as counts:
        return int(counts.read().split()[0]) * mmap.PAGESIZE


@linux_only
@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_buffer_that_is_kept_holds_none_of_its_neighbours(in_a_cycle):
    made = buffers.allocate_together([512 * MIB, MIB, 512 * MIB])
    kept, before = np.frombuffer(made[1], np.uint8), mapped_bytes()
    kept[:] = 7
    made.append(made if in_a_cycle else None)
    del made
    gc.collect()
    assert before - mapped_bytes() > 900 * MIB and (kept == 7).all()


@pytest.mark.parametrize("size", [1 << 60, 1 << 63, 1 << 64])
def test_more_than_there_is(size):
    with pytest.raises(MemoryError, match="there is no memory for"):
        buffers.allocate_together([size, MIB, size])
