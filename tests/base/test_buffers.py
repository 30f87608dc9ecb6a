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
