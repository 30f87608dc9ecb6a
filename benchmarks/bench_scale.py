"""Time and memory grow no faster than the job: each runs at a tenth of its size, then in full."""

import shutil
import tempfile

from benchmarks.harness import DATA, MIB, TVFS, memory, run_process, run_python, within
from tests import servers

SLACK = 12
"""Ten times the work may take this many times as much. Start-up is taken off both."""

START = """
import resource, sys, numpy as np, tensorvfs as tv
prefix, count = sys.argv[1], int(sys.argv[2])
"""
MANY_TENSORS = """
tv.save_checkpoint(prefix, {f"layer_{n}/kernel": np.float32([n]) for n in range(count)})
arrays = tv.load_checkpoint(prefix).read()
assert len(arrays) == count and all(arrays[f"layer_{n}/kernel"] == n for n in range(0, count, 97))
"""
MANY_SHARDS = """
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
tv.save_checkpoint(prefix, {"w": np.arange(count * 10_000)}, max_shard_size=80_000)
checkpoint = tv.load_checkpoint(prefix)
assert checkpoint.num_shards == count and (np.diff(checkpoint["w"]) == 1).all()
"""
ONE_TENSOR = """
row = np.arange(1 << 18, dtype=np.int32)
tv.save_checkpoint(prefix, {"w": np.broadcast_to(row, (count, len(row)))})
array = tv.load_variable(prefix, "w")
assert array.nbytes == count << 20 and (array[-1] == row).all()
"""


def growth(job, measure, size):
    idle, tenth, full = (min(measure(count) for _ in range(2)) for count in (1, size // 10, size))
    yield within(job, full[0] - idle[0], "a tenth of it", tenth[0] - idle[0], SLACK)
    limit = idle[1] + SLACK * max(tenth[1] - idle[1], MIB)
    yield memory(f"{job}, memory", full[1], limit, f"a tenth of it {tenth[1] / MIB:.0f} MiB")


def saving_and_reading(program):
    def measure(count):
        DATA.mkdir(exist_ok=True)
        folder = tempfile.mkdtemp(dir=DATA)
        try:
            return run_python(START + program, f"{folder}/model", count)
        finally:
            shutil.rmtree(folder)

    return measure


def run():
    yield from growth("save and load 200,000 tensors", saving_and_reading(MANY_TENSORS), 200_000)
    yield from growth("1,000 shards, 256 descriptors", saving_and_reading(MANY_SHARDS), 1000)
    yield from growth("one tensor of 4.1 GiB", saving_and_reading(ONE_TENSOR), 4200)
    with servers.fake_gcs() as server:
        for count in (1, 10_000, 100_000):
            for number in range(count):
                server.put("bucket", f"{count}/key-{number:06d}", b"x")
        yield from growth(
            "tvfs ls, 100,000 keys", lambda n: run_process(TVFS, "ls", f"gs://bucket/{n}"), 100_000
        )
