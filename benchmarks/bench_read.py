"""Reading checkpoints from local disk, with a warm page cache and checksums on."""

import mmap
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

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


def unchecked_read(path):
    """The fastest plain read we know: two threads, straight into fresh huge pages."""
    size = os.path.getsize(path)
    pages = mmap.mmap(-1, size + 2 * HUGE_PAGE, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        pages.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(pages, np.uint8)
    array = array[-array.ctypes.data % HUGE_PAGE :][:size]
    step = 2 * HUGE_PAGE
    with open(path, "rb") as file, ThreadPoolExecutor(2) as pool:
        starts = range(0, size, step)
        counts = pool.map(lambda at: os.preadv(file.fileno(), [array[at : at + step]], at), starts)
        assert sum(counts) == size
    return array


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

    ours, theirs, loop, unchecked = best_times(
        *contenders(gpt2),
        lambda: one_by_one(tv, gpt2),
        lambda: unchecked_read(f"{gpt2}.data-00000-of-00001"),
        rounds=12,
    )
    yield faster("load gpt2, V2", ours, peer, theirs, 3)
    yield faster("load gpt2, V2, by get_tensor", loop, peer, theirs)
    yield within("load gpt2, V2", ours, "unchecked two-thread read", unchecked, 1.15)
    ours, theirs = best_times(*contenders(gpt2_v1))
    yield faster("load gpt2, V1", ours, peer, theirs, 5)

    names = [name for name, _ in tv.list_variables(many)]
    whole, dtypes = [""] * len(names), [tf.float32] * len(names)
    ours, theirs, in_order = best_times(
        *contenders(many), lambda: one_by_one(tf.train, many, sorted), rounds=3
    )
    yield faster("load many", ours, peer, theirs, 12)
    yield faster("load many", ours, "get_tensor in file order", in_order)
    ours, restore = best_times(
        contenders(many)[0],
        lambda: tf.raw_ops.RestoreV2(
            prefix=many, tensor_names=names, shape_and_slices=whole, dtypes=dtypes
        ),
    )
    yield faster("load many", ours, "RestoreV2", restore, 1)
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
