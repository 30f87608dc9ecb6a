import gc

import numpy as np
import pytest

from tensorvfs import errors
from tensorvfs.records import RecordWriter, read_records
from tests.records.support import COMPRESSORS, framed
from tests.support.minimal_plugins import PutFilesystem, registered
from tests.support.stores import read, write

RECORDS = [b"one", b"", bytes(range(256)) * 1000]
each_compression = pytest.mark.parametrize("compression", COMPRESSORS)


def write_all(uri, records, *arguments, **options):
    with RecordWriter(uri, *arguments, **options) as writer:
        for record in records:
            writer.write(record)


@each_compression
def test_round_trip(root, compression):
    write_all(f"{root}/file", RECORDS, compression)
    assert list(read_records(f"{root}/file")) == RECORDS


@each_compression
@pytest.mark.parametrize("records", [RECORDS, []], ids=["some", "none"])
def test_tensorflow_reads_what_we_write(tf, tmp_path, compression, records):
    write_all(tmp_path / "file", records, compression)
    dataset = tf.data.TFRecordDataset(str(tmp_path / "file"), compression)
    assert list(dataset.as_numpy_iterator()) == records


def test_any_buffer_is_a_record():
    array = np.arange(6, dtype="<i4").reshape(2, 3)
    with registered("keys", PutFilesystem):
        write_all("keys://file", [bytearray(b"a"), memoryview(b"abc")[::2], array, array[:0]])
        assert read("keys://file") == framed([b"a", b"ac", array.tobytes(), b""])


@each_compression
def test_flushed_records_can_be_read_while_the_file_is_open(tmp_path, compression, recwarn):
    with RecordWriter(tmp_path / "file", compression) as writer:
        writer.write(b"early")
        writer.flush()
        assert list(read_records(tmp_path / "file", salvage=True)) == [b"early"]


def test_sync_publishes_on_every_store(root):
    with RecordWriter(f"{root}/file") as writer:
        writer.write(b"early")
        writer.sync()
        assert list(read_records(f"{root}/file")) == [b"early"]


def test_an_exception_leaves_an_atomic_file_as_it_was(root):
    write(f"{root}/file", b"old")
    with pytest.raises(TypeError):
        write_all(f"{root}/file", [b"new", "not bytes"], "GZIP", atomic=True)
    assert read(f"{root}/file") == b"old"


def test_a_compressed_file_that_an_exception_ended_does_not_pass_for_whole(tmp_path):
    with pytest.raises(TypeError):
        write_all(tmp_path / "file", [b"new", None], "gzip")
    records = read_records(tmp_path / "file")
    assert next(records) == b"new"
    with pytest.raises(errors.DataLossError, match="cut off"):
        next(records)


@each_compression
def test_a_writer_that_is_dropped_keeps_its_records_in_a_real_file(tmp_path, compression):
    RecordWriter(tmp_path / "file", compression).write(b"kept")
    gc.collect(0)
    assert list(read_records(tmp_path / "file")) == [b"kept"]


def test_mistakes_are_named_and_empty_no_file(tmp_path):
    with RecordWriter(tmp_path / "file") as writer:
        writer.write(b"kept")
    writer.close()
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        writer.write(b"late")
    with pytest.raises(errors.InvalidArgumentError, match="SNAPPY"):
        RecordWriter(tmp_path / "file", "SNAPPY")
    assert list(read_records(tmp_path / "file")) == [b"kept"]
