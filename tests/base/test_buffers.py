import sys

import pytest

from tensorvfs.base import buffers

MIB = 1 << 20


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


@pytest.mark.parametrize("is_packed", [True, False])
def test_buffers_are_aligned_zeros_that_outlive_their_neighbours(is_packed):
    sizes = [4096, MIB - 1, MIB + 1, 2 * MIB, 5 * MIB + 3] * 2
    made = [buffers.allocate(size, is_packed=is_packed) for size in sizes]
    for mark, size in enumerate(sizes):
        assert buffers.address_of(made[mark]) % buffers.ALIGNMENT == 0
        assert made[mark].tobytes().count(0) == len(made[mark]) == size
        made[mark][:] = bytes([mark + 1]) * size
    del made[::2]
    kept = [buffer.tobytes().count(2 * place + 2) for place, buffer in enumerate(made)]
    assert kept == sizes[1::2]
