"""Damage gives the right records and one of our errors: never a wrong record or a silent end."""

import bz2
import lzma
import random
from itertools import accumulate

import cramjam
import pytest

from tensorvfs import errors
from tensorvfs.records import scanning
from tests.fuzz import fuzz_records
from tests.records.support import COMPRESSORS, framed, header, read_until_error, salvaged

RECORDS = [b"first", b"", bytes(40), random.Random(0).randbytes(50), b"last"]
STARTS = [0, *accumulate(len(record) + 16 for record in RECORDS)]
PLAIN = framed(RECORDS)


def flipped(content, position, bits=0xFF):
    return content[:position] + bytes([content[position] ^ bits]) + content[position + 1 :]


@pytest.fixture(params=["one window", "many windows"])
def windows(request, monkeypatch):
    if request.param == "many windows":
        monkeypatch.setattr(scanning, "_WINDOW_BYTES", 37)
        monkeypatch.setattr(scanning, "_LARGE_RECORD", 5)


@pytest.mark.parametrize("bits", [0x01, 0x80, 0xFF])
@pytest.mark.sweep(3)
def test_each_flipped_byte_of_a_plain_file_is_placed_and_costs_one_record(windows, bits):
    for number, start in enumerate(STARTS[:-1]):
        for position in range(start, STARTS[number + 1]):
            records, error = read_until_error(flipped(PLAIN, position, bits))
            assert (records, type(error)) == (RECORDS[:number], errors.DataLossError)
            place = f"record {number} at offset {start}: "
            assert f"memory://records-support/file: {place}" in str(error)
            records, (warning,) = salvaged(flipped(PLAIN, position, bits))
            assert records == RECORDS[:number] + RECORDS[number + 1 :]
            assert place in warning


def test_each_cut_of_a_plain_file_is_an_error_unless_it_falls_between_records(windows):
    for length in range(len(PLAIN)):
        whole = sum(start <= length for start in STARTS) - 1
        records, error = read_until_error(PLAIN[:length])
        assert records == RECORDS[:whole]
        if length in STARTS:  # The format has no mark at its end.
            assert error is None
        else:
            assert f"record {whole} at offset {STARTS[whole]}: the file is cut off" in str(error)
        records, warnings = salvaged(PLAIN[:length])
        assert (records, len(warnings)) == (RECORDS[:whole], length not in STARTS)


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])
@pytest.mark.sweep(1)
def test_each_flipped_byte_of_a_compressed_file_is_harmless_or_an_error(windows, compression):
    content = COMPRESSORS[compression](PLAIN)
    for position in range(len(content)):
        for bits in (0x01, 0x80, 0xFF):
            records, error = read_until_error(flipped(content, position, bits))
            assert records == (RECORDS[: len(records)] if error else RECORDS)
            saved, warnings = salvaged(flipped(content, position, bits))
            assert (saved, len(warnings)) == (records, bool(error))


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])
def test_each_cut_of_a_compressed_file_is_an_error(windows, compression):
    content = COMPRESSORS[compression](PLAIN)
    for length in range(1, len(content)):
        records, error = read_until_error(content[:length])
        assert records == RECORDS[: len(records)]
        assert "cut off" in str(error)
        assert salvaged(content[:length])[0] == records
    assert records == RECORDS  # Only the trailer was cut, which TensorFlow overlooks.


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])
def test_the_records_before_a_broken_trailer_are_all_kept(compression):
    content = COMPRESSORS[compression](PLAIN)
    for damaged in (flipped(content, len(content) - 1), content + b"rubbish"):
        records, error = read_until_error(damaged)
        assert records == RECORDS
        assert f"the {compression} stream is damaged" in str(error)


def test_large_records_are_checked_as_closely_as_small_ones():
    records = [bytes([number]) * 100_000 for number in range(70)]
    content = framed(records)
    for number in (0, 30, 31, 69):
        content = flipped(content, number * 100_016 + 50_000)
    found, warnings = salvaged(content)
    assert found == records[1:30] + records[32:69]
    assert [each.split("skipped ")[1].split(":")[0] for each in warnings] == [
        f"record {number} at offset {number * 100_016}" for number in (0, 30, 31, 69)
    ]


def test_salvage_finds_its_way_across_a_long_hole():
    records, (warning,) = salvaged(framed([b"a"]) + bytes(5 << 20) + framed([b"b"]))
    assert records == [b"a", b"b"]
    assert "record 1 at offset 17" in warning


def snappy_block(data):
    block = bytes(cramjam.snappy.compress_raw(data))
    return len(block).to_bytes(4) + block


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda data: len(data).to_bytes(4) + snappy_block(data), "Snappy"),
        (snappy_block, "Snappy"),
        (cramjam.snappy.compress, "Snappy"),
        (cramjam.zstd.compress, "Zstandard"),
        (cramjam.lz4.compress, "LZ4"),
        (bz2.compress, "bzip2"),
        (lzma.compress, "xz"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (lambda _: b"<!DOCTYPE html><title>Sign in</title>", "failed download"),
        (lambda _: b"id,label\n1,cat\n2,dog\n", "text"),
        (lambda _: COMPRESSORS["GZIP"](b'{"id": 1, "label": "cat"}\n'), "text"),
    ],
)
def test_another_kind_of_file_is_called_that(make, kind):
    records, error = read_until_error(bytes(make(framed([b"a record"] * 100))))
    assert not records and "not a TFRecord file" in str(error) and kind in str(error)


def test_a_damaged_first_length_is_not_taken_for_another_kind_of_file():
    for size in (0, 20, 256, 512, 70_000):
        for bit in range(96):
            content = bytearray(framed([bytes(size)]))
            content[bit // 8] ^= 1 << bit % 8
            assert "not a TFRecord" not in str(read_until_error(content)[1])


def test_a_length_that_lies_is_a_cut():
    assert "cut off" in str(read_until_error(header(2 << 30) + bytes(3 << 20))[1])


def test_a_seeded_run_of_the_fuzzer():
    generator = random.Random(0)
    for _ in range(500):
        fuzz_records.check(generator.randbytes(generator.randrange(200)))
