"""Ends with reads in flight and writers open: ``LOCAL_FOLDER ROOT...``."""

import sys

import tensorflow as tf

from tensorvfs.runtime.tensorflow import install
from tests.runtime.in_tensorflow import once, plugins

folder, *roots = sys.argv[1:]
plugins.register()
install()
left_open = []
for root in roots:
    text = tf.io.gfile.GFile(f"{root}/text", "w")
    text.write("written")
    records = tf.io.TFRecordWriter(f"{root}/records.gz", "GZIP")
    records.write(b"written")
    summaries = tf.summary.create_file_writer(f"{root}/logs")
    with summaries.as_default():
        tf.summary.write("written", 1.0, step=1)
    tf.io.write_file(f"{root}/input", bytes(1 << 20))
    inputs = tf.data.FixedLengthRecordDataset([f"{root}/input"] * 2, 1024, num_parallel_reads=2)
    left_open += [text, records, summaries, iter(inputs.repeat().prefetch(100_000))]
    next(left_open[-1])

left_open.append(iter(once.slow_dataset(folder)))
next(left_open[-1])
plugins.SlowFile.is_reading.clear()
assert plugins.SlowFile.is_reading.wait(30)
