"""Loading a checkpoint from S3 over the far link, beside bare clients that check nothing."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import obstore
import s3fs

import tensorvfs as tv
from benchmarks import workloads
from benchmarks.far_link import far_link
from benchmarks.harness import MIB, best_times, faster, memory, run_python, within

PIECE = 8 * MIB
IN_FLIGHT = 32

_LOAD = "import sys, tensorvfs; tensorvfs.load_checkpoint(sys.argv[1]).read()"


def run():
    prefix = Path(workloads.gpt2())
    data = f"{prefix.name}.data-00000-of-00001"
    length = prefix.with_name(data).stat().st_size
    starts = range(0, length, PIECE)
    ends = [min(start + PIECE, length) for start in starts]
    with far_link() as link:
        for name in (data, f"{prefix.name}.index"):
            link.upload(prefix.with_name(name), name)
        os.sync()  # So that no round shares the disk with the upload.
        uri = f"s3://{link.bucket}/{prefix.name}"
        bare = s3fs.S3FileSystem(config_kwargs={"max_pool_connections": IN_FLIGHT})
        rust = obstore.store.S3Store(link.bucket, client_options={"allow_http": True})

        def load():
            with tv.load_checkpoint(uri) as checkpoint:
                return checkpoint.read()

        def with_s3fs():
            paths = [f"{link.bucket}/{data}"] * len(ends)
            pieces = bare.cat_ranges(paths, list(starts), ends, batch_size=IN_FLIGHT)
            assert sum(map(len, pieces)) == length
            return pieces

        def with_obstore():
            def fetch(start, end):
                return obstore.get_range(rust, data, start=start, end=end)

            with ThreadPoolExecutor(IN_FLIGHT) as pool:
                return list(pool.map(fetch, starts, ends))

        ours, s3fs_time, obstore_time = best_times(load, with_s3fs, with_obstore)
        job = "Load gpt2 over the far link, with checksums"
        yield within(job, ours, "s3fs.cat_ranges, unchecked", s3fs_time, 1.15)
        yield faster(job, ours, "obstore, unchecked", obstore_time)
        _, peak = run_python(_LOAD, uri)
        limit = 1.1 * length + 200 * MIB
        yield memory("The same, whole process", peak, limit, "1.1x the tensors + 200 MiB")
