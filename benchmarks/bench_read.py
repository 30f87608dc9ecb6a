"""Reading checkpoints from local disk, with checksums on. The page cache is warm unless told."""

import mmap
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from fastcrc import crc32

import tensorvfs as tv
from benchmarks import workloads
from benchmarks.harness import (
    MIB,
    TVFS,
    best_times,
    faster,
    memory,
    run_process,
    run_python,
    within,
)

HUGE_PAGE = 2 * MIB
PIECE_SIZES = (MIB // 2, HUGE_PAGE)
"""Which is faster depends on the processor's caches."""


def bare_read(path, piece_size):
    """The fastest checksummed read we know: two threads, fresh huge pages, pieces in cache."""
    size = os.path.getsize(path)
    pages = mmap.mmap(-1, size + 2 * HUGE_PAGE, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        pages.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(pages, np.uint8)
    array = array[-array.ctypes.data % HUGE_PAGE :][:size]
    step = 2 * HUGE_PAGE

    def read(start):
        crc = 0
        for at in range(start, min(start + step, size), piece_size):
            piece = array.data[at : at + piece_size]
            assert os.preadv(file.fileno(), [piece], at) == len(piece)
            crc = crc32.iscsi(piece, crc)
        return crc

    with open(path, "rb") as file, ThreadPoolExecutor(2) as pool:
        return array, list(pool.map(read, range(0, size, step)))


def evict(path):
    """Drop a file from the page cache."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restore_v2(prefix):
    """Give a call of TensorFlow's fastest way, which is told the names and types beforehand."""
    import tensorflow as tf

    names = [name for name, _ in tv.list_variables(prefix)]
    whole, dtypes = [""] * len(names), [tf.float32] * len(names)
    return lambda: tf.raw_ops.RestoreV2(
        prefix=prefix, tensor_names=names, shape_and_slices=whole, dtypes=dtypes
    )


def one_by_one(library, prefix, order=list):
    """The loop that converters write. TensorFlow's map comes in no particular order."""
    reader = library.load_checkpoint(prefix)
    return [reader.get_tensor(name) for name in order(reader.get_variable_to_shape_map())]


def run():
    import tensorflow as tf

    def contenders(prefix):
        return lambda: tv.load_checkpoint(prefix).read(), lambda: one_by_one(tf.train, prefix)

    gpt2, gpt2_v1, many = workloads.gpt2(), workloads.gpt2_v1(), workloads.many()
    peer = "TensorFlow get_tensor"

    shard = f"{gpt2}.data-00000-of-00001"
    ours, theirs, loop, restore = best_times(
        *contenders(gpt2), lambda: one_by_one(tv, gpt2), restore_v2(gpt2), rounds=12
    )
    yield faster("load gpt2, V2", ours, peer, theirs, 3)
    yield faster("load gpt2, V2, by get_tensor", loop, peer, theirs)
    yield faster("load gpt2, V2", ours, "RestoreV2", restore)
    # The best of 12 varies by a tenth from run to run, which is more than these differ by.
    bare_reads = (partial(bare_read, shard, size) for size in PIECE_SIZES)
    ours, *bare = best_times(contenders(gpt2)[0], *bare_reads, rounds=100)
    yield within("load gpt2, V2", ours, "two threads with the same CRC", min(bare), 1.15)
    if hasattr(os, "posix_fadvise"):
        ours, restore = best_times(
            contenders(gpt2)[0], restore_v2(gpt2), rounds=3, before=lambda: evict(shard)
        )
        yield faster("load gpt2, V2, cold page cache", ours, "RestoreV2", restore)
    ours, theirs = best_times(*contenders(gpt2_v1))
    yield faster("load gpt2, V1", ours, peer, theirs, 5)

    ours, theirs = best_times(*contenders(many), rounds=3)
    yield faster("load many", ours, peer, theirs, 12)
    ours, restore, loop, in_order = best_times(
        contenders(many)[0],
        restore_v2(many),
        lambda: one_by_one(tv, many, sorted),
        lambda: one_by_one(tf.train, many, sorted),
        rounds=7,
    )
    yield faster("load many", ours, "RestoreV2", restore, 2)
    yield faster("get_tensor on many, sorted", loop, peer, in_order, 1)
    ours, theirs = best_times(
        lambda: tv.list_variables(many), lambda: tf.train.list_variables(many)
    )
    yield faster("list many", ours, "TensorFlow list_variables", theirs, 1)

    ours, peak = min(run_process(TVFS, "ckpt", "ls", gpt2) for _ in range(5))
    listing = "import sys, tensorflow as tf; print(tf.train.list_variables(sys.argv[1]))"
    theirs, their_peak = min(run_python(listing, gpt2) for _ in range(2))
    yield faster("tvfs ckpt ls gpt2, whole process", ours, "TensorFlow", theirs, 15)
    yield memory(
        "tvfs ckpt ls gpt2, memory", peak, 50 * MIB, f"TensorFlow {their_peak / MIB:.0f} MiB"
    )

    for name, prefix in (("gpt2, V2", gpt2), ("gpt2, V1", gpt2_v1), ("many", many)):
        size = sum(tensor.nbytes for tensor in tv.load_checkpoint(prefix).values())
        _, peak = run_python(
            "import sys, tensorvfs as tv; tv.load_checkpoint(sys.argv[1]).read()", prefix
        )
        yield memory(
            f"load {name}, memory", peak, 1.1 * size + 100 * MIB, f"tensors {size / MIB:.0f} MiB"
        )
