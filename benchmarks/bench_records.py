"""Reading TFRecord files from a warm local disk and over the far link, beside TensorFlow."""

import random

import tensorvfs as tv
from benchmarks import harness, workloads
from benchmarks.far_link import far_link
from tensorvfs.records import read_records

WORKLOADS = {"small": (300_000, 500, 2), "large": (3_000, 110_000, 3)}
"""The count, the size, and how many times as fast as TensorFlow we must be."""


def records_file(name, count, size, compression=None):
    def make(folder):
        import tensorflow as tf

        generator = random.Random(0)
        with tf.io.TFRecordWriter(str(folder / "records"), compression) as writer:
            for _ in range(count):
                writer.write(generator.randbytes(size // 2) * 2)

    return str(workloads.cached(f"records-{name}", make) / "records")


def compare(job, path, count, size, target=None, compression=None):
    import tensorflow as tf

    def consume(records):
        assert sum(map(len, records)) == count * size

    ours, theirs = harness.best_times(
        lambda: consume(read_records(path)),
        lambda: consume(tf.compat.v1.io.tf_record_iterator(path, compression)),
        rounds=7,
    )
    return harness.faster(job, ours, "tf_record_iterator", theirs, target)


def small_shards():
    """200 files of 200 records, beside tf.data with 16 parallel reads on our own plugin."""
    import tensorflow as tf

    files, count, size = 200, 200, 500
    shard = records_file("shard", count, size)
    with far_link() as link:
        tv.runtime.tensorflow.install()
        for number in range(files):
            link.upload(shard, f"shards/part-{number:05}")
        pattern = f"s3://{link.bucket}/shards/part-*"

        def ours(uris):
            assert sum(map(len, read_records(uris))) == files * count * size

        def theirs():
            dataset = tf.data.TFRecordDataset(names, num_parallel_reads=16)
            assert sum(len(batch) for batch in dataset.batch(1000)) == files * count

        names = tv.gfile.glob(pattern)
        by_pattern, by_names, peer = harness.best_times(
            lambda: ours(pattern), lambda: ours(names), theirs, rounds=3
        )
    for how, seconds in (("pattern", by_pattern), ("names", by_names)):
        job = f"Read {files} small shards by {how}, far link"
        yield harness.within(job, seconds, "tf.data, 16 parallel reads", peer, 1)


def run():
    import tensorflow as tf

    tf.get_logger().setLevel("ERROR")
    for name, (count, size, target) in WORKLOADS.items():
        path = records_file(name, count, size)
        yield compare(f"Read {count:,} records of {size:,} bytes", path, count, size, target)
    count, size = 100_000, 500
    compressed = records_file("gzip", count, size, "GZIP")
    yield compare(f"Read {count:,} of {size} bytes, GZIP", compressed, count, size, None, "GZIP")

    start = "import sys; from tensorvfs.records import read_records\n"
    _, idle = harness.run_python(start)
    _, peak = harness.run_python(start + "for _ in read_records(sys.argv[1]): pass", path)
    limit = 16 * harness.MIB
    yield harness.memory(
        "Memory to read 330 MB of records", peak - idle, limit, "beyond the import"
    )
    yield from small_shards()
