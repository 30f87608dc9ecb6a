"""TFRecord files on any filesystem, and ``tf.train.Example``, with no TensorFlow."""

from tensorvfs.records.example import parse_example, serialize_example
from tensorvfs.records.reader import read_records
from tensorvfs.records.writer import RecordWriter

__all__ = ["RecordWriter", "parse_example", "read_records", "serialize_example"]
