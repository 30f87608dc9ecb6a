"""The one allocator. Page faults cost more than the copy that causes them."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate, pairwise
from operator import attrgetter

SMALLEST_ALIGNED = 4 << 10
ALIGNMENT = 64
"""What JAX needs to take an array without copying it, and TensorFlow to compute on it."""
_SMALLEST_MAPPED = 1 << 20
_SMALLEST_PACKED = 512 << 10  # Smaller ones gain nothing, and a process may have few mappings.
_HUGE_PAGE = 2 << 20
_SPARE_SHARE = 1 / 12  # How much of its size a buffer may waste to end in a huge page.

_ANY_LENGTH = ctypes.c_char * (sys.maxsize >> 3)
"""One array type for all memory, since ctypes keeps something of every type that it makes."""
_PyBuffer = ctypes.c_void_p * 11  # Room for a Py_buffer, whose first field is the address.
_get_buffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release_buffer = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyBuffer_Release", ctypes.pythonapi))
if sys.platform == "linux":
    _POPULATE_WRITE = 23
    _int, _pages, _libc = ctypes.c_int, (ctypes.c_void_p, ctypes.c_size_t), ctypes.CDLL(None)
    _madvise = ctypes.CFUNCTYPE(_int, *_pages, _int)(("madvise", _libc))
    _munmap = ctypes.CFUNCTYPE(_int, *_pages)(("munmap", _libc))
    _mmap = ctypes.CFUNCTYPE(ctypes.c_ssize_t, *_pages, _int, _int, _int, ctypes.c_long)(
        ("mmap", _libc)
    )


def allocate(size: int) -> memoryview:
    """Return writable zeros of their own, so that keeping one buffer keeps no other alive.

    Large ones are untouched until they are filled, and go back to the system when dropped.
    """
    if size < SMALLEST_ALIGNED:
        return memoryview(bytearray(size))
    if size < _SMALLEST_MAPPED:
        padded = bytearray(size + ALIGNMENT)
        return memoryview(padded)[-address_of(padded) % ALIGNMENT :][:size]
    is_aligned = size >= _HUGE_PAGE and sys.platform == "linux"
    try:
        memory = mmap.mmap(-1, size + 2 * _HUGE_PAGE * is_aligned, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise _no_memory(size) from error
    start = -address_of(memory) % _HUGE_PAGE if is_aligned else 0
    if sys.platform == "linux" and is_aligned:
        with suppress(OSError):  # The kernel may have no huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE, start, _in_huge_pages(size))
    return memoryview(memory)[start : start + size]


def allocate_together(sizes: Sequence[int]) -> list[memoryview]:
    """As ``allocate`` for each size, for buffers that are all to be filled at once.

    On Linux the large ones lie side by side, so that a huge page can span two of them. Mappings of
    their own would be scattered over the holes that a process's earlier ones have left.
    """
    large = {number: size for number, size in enumerate(sizes) if size >= _SMALLEST_PACKED}
    packed = dict(zip(large, _side_by_side(list(large.values())), strict=False))
    return [packed.get(number) or allocate(size) for number, size in enumerate(sizes)]


class _Share(_ANY_LENGTH):  # type: ignore[misc, valid-type]
    """Pages of a larger mapping, which are unmapped by themselves."""

    __del__ = property(attrgetter("unmap"))  # A finalizer in Python could swallow a Ctrl-C.


def _side_by_side(sizes: list[int]) -> list[memoryview]:
    if sys.platform != "linux" or len(sizes) < 2:
        return []
    *offsets, total = accumulate((size + -size % mmap.PAGESIZE for size in sizes), initial=0)
    length, access = total + 2 * _HUGE_PAGE, mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    if length > sys.maxsize or (base := _mmap(None, length, access, flags, -1, 0)) == -1:
        raise _no_memory(total)
    first = base + -base % _HUGE_PAGE
    _madvise(first, _in_huge_pages(total), mmap.MADV_HUGEPAGE)
    edges = [base, *(first + offset for offset in offsets[1:]), base + length]
    buffers = []
    for size, offset, (low, high) in zip(sizes, offsets, pairwise(edges), strict=True):
        share = _Share.from_address(first + offset)
        share.unmap = partial(_munmap, low, high - low)
        buffers.append(memoryview(share).cast("B")[:size])
    return buffers


def _in_huge_pages(size: int) -> int:
    """Return how many bytes to back with huge pages, for so many that start on one."""
    return (size + min(int(size * _SPARE_SHARE), _HUGE_PAGE - 1)) // _HUGE_PAGE * _HUGE_PAGE


def _no_memory(size: int) -> MemoryError:
    return MemoryError(f"there is no memory for {size:,} bytes")


def prefault_tail(buffer: memoryview, start: int, stop: int) -> None:
    """Map in one call those pages of a range that lie after the buffer's last huge page.

    It is for a thread that is about to fill the range, and would fault on each of them.
    """
    start = max(start, len(buffer) // _HUGE_PAGE * _HUGE_PAGE)
    if sys.platform == "linux" and start < stop and isinstance(buffer.obj, mmap.mmap):
        address = address_of(buffer) + start
        spare = address % mmap.PAGESIZE
        _madvise(address - spare, stop - start + spare, _POPULATE_WRITE)  # Older kernels refuse.


def release_pages(buffer: memoryview) -> None:
    """Give up the content at the start of a buffer from ``allocate``, and free its huge pages.

    Fresh memory can cost far more than the write that fills it, as on a virtual machine that
    returns free memory to its host. The page cache takes these pages instead, so that cost falls
    to the many threads that fill buffers, and not to the one that writes them to a file.
    Small pages stay, since faulting them in again takes longer than is saved.
    """
    memory, length = buffer.obj, len(buffer) // _HUGE_PAGE * _HUGE_PAGE
    if sys.platform == "linux" and length and isinstance(memory, mmap.mmap) and has_huge_pages():
        with suppress(OSError):  # The process may have locked its memory.
            memory.madvise(mmap.MADV_DONTNEED, address_of(buffer) - address_of(memory), length)


@cache
def has_huge_pages() -> bool:
    """Tell whether the system gives them to a program that asks."""
    with suppress(OSError), open("/sys/kernel/mm/transparent_hugepage/enabled", "rb") as setting:
        return b"[never]" not in setting.read()
    return False


def address_of(memory: bytearray | memoryview | mmap.mmap) -> int:
    """Return the start of flat bytes, read-only ones too, for C code. Keep them alive meanwhile."""
    view = _PyBuffer()
    _get_buffer(memory, view, 0)
    address: int = view[0] or 0
    _release_buffer(view)
    return address


def memory_at(address: int, length: int) -> memoryview:
    """Show memory that C code owns. Its ``obj`` lives as long as any view of it does."""
    return memoryview(_ANY_LENGTH.from_address(address)).cast("B")[:length]
