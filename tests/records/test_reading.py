import gzip
import hashlib
import os
import random
import threading
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.records import read_records, scanning
from tests.records.support import COMPRESSORS, framed, header, read_until_error
from tests.support import shared
from tests.support.minimal_plugins import ReadOnlyFilesystem, registered
from tests.support.stores import write


@pytest.mark.parametrize(("folder", "expected"), shared.cases("tfrecord"))
def test_real_files_match_tensorflow(folder, expected):
    records = list(read_records(folder / expected["open"]))
    digest = hashlib.sha256(b"".join(len(each).to_bytes(8, "little") + each for each in records))
    assert (len(records), digest.hexdigest()) == (expected["records"], expected["sha256"])


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_we_read_what_tensorflow_writes(tf, tmp_path, compression):
    records = [b"", b"one", random.Random(0).randbytes(300_000)]
    with tf.io.TFRecordWriter(str(tmp_path / "file"), compression) as writer:
        for record in records:
            writer.write(record)
    assert list(read_records(tmp_path / "file")) == records


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.sweep(1)
def test_records_of_every_size_come_as_bytes(memory_root, compression):
    sizes = [0, 1, 500, *[100_000] * 50, 3, 5 << 20, 40 << 20, 7, *[200] * 20_000]
    records = [bytes([number % 251]) * size for number, size in enumerate(sizes)]
    write(f"{memory_root}/file", COMPRESSORS[compression](framed(records)))
    found = list(read_records(f"{memory_root}/file"))
    assert found == records
    assert set(map(type, found)) == {bytes}


@given(
    st.lists(st.binary(max_size=90), max_size=12),
    st.sampled_from(list(COMPRESSORS)),
    st.integers(13, 100),
)
def test_a_window_may_end_anywhere(records, compression, window):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scanning, "_WINDOW_BYTES", window)
        patch.setattr(scanning, "_LARGE_RECORD", 10)
        assert read_until_error(COMPRESSORS[compression](framed(records))) == (records, None)


@pytest.mark.parametrize("length", [0x8B1F, 0x088B1F, 0x9C78, 0x0178])
def test_a_length_that_looks_like_a_magic_number_is_still_plain(length):
    assert read_until_error(framed([bytes(length)])) == ([bytes(length)], None)


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_files_that_were_joined_read_as_one(compression):
    parts = [COMPRESSORS[compression](framed(each)) for each in ([b"a"], [], [b"b", b"c"])]
    assert read_until_error(b"".join(parts)) == ([b"a", b"b", b"c"], None)


def test_patterns_and_lists_come_in_order(root):
    for name in ("b-1", "b-0", "a", "b-folder/c", "odd[1]"):
        write(f"{root}/{name}", framed([name.encode()]))
    assert list(read_records(f"{root}/b-*")) == [b"b-0", b"b-1"]
    assert list(read_records([f"{root}/**/c", f"{root}/a"])) == [b"b-folder/c", b"a"]
    assert list(read_records(f"{root}/odd[1]")) == [b"odd[1]"]
    for nothing in ("c*", "missing", "b-f*"):
        with pytest.raises(errors.NotFoundError, match=nothing.rstrip("*")):
            list(read_records(f"{root}/{nothing}"))


def test_a_read_only_plugin_serves():
    files = {"data/0": framed([b"a"]), "data/1": gzip.compress(framed([b"b"]))}
    with registered("fixed", lambda options: ReadOnlyFilesystem(files=files)):
        assert list(read_records("fixed://data/*")) == [b"a", b"b"]


def test_a_record_past_the_limit_is_refused_before_it_is_read():
    records, error = read_until_error(framed([b"ok", b"too long"]), max_record_size=2)
    assert (records, type(error)) == ([b"ok"], errors.ResourceExhaustedError)
    assert "record 1 at offset 18" in str(error)
    assert "max_record_size" in str(read_until_error(header(1 << 63))[1])


def test_memory_is_bounded_and_reading_is_lazy(memory_root):
    write(f"{memory_root}/bomb", gzip.compress(framed([bytes(5000)] * 200)) * 100)
    tracemalloc.start()
    try:
        assert sum(map(len, read_records(f"{memory_root}/bomb"))) == 100_000_000
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    write(f"{memory_root}/plain", framed([bytes(1000)]) * 30_000)
    before = tv.metrics.get("bytes_read")
    next(read_records(f"{memory_root}/plain"))
    assert tv.metrics.get("bytes_read") - before < 5 << 20


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_reader_survives_a_fork_and_leaves_no_thread(tmp_path):
    (tmp_path / "file").write_bytes(framed([bytes(100_000)]) * 100)
    records = read_records(tmp_path / "file")
    next(records)
    checkers = [thread for thread in threading.enumerate() if thread.name == "tensorvfs"]
    assert checkers
    if not (child := os.fork()):
        try:
            os._exit(len(list(records)))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 99
    del records
    for checker in checkers:
        checker.join(10)
        assert not checker.is_alive()
