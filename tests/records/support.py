"""TFRecord bytes made without the code under test, and what reading them comes to."""

import gzip
import struct
import warnings
import zlib

import google_crc32c

from tensorvfs import errors
from tensorvfs.records import read_records
from tests.support.stores import write

COMPRESSORS = {
    None: bytes,
    "GZIP": lambda data: gzip.compress(data, mtime=0),
    "ZLIB": zlib.compress,
}


def checksum(data):
    crc = google_crc32c.value(bytes(data))
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)


def header(length):
    return struct.pack("<Q", length) + checksum(struct.pack("<Q", length))


def framed(records):
    return b"".join(header(len(record)) + record + checksum(record) for record in records)


def read_until_error(content, **options):
    """Give the records that came, and our error or None."""
    write("memory://records-support/file", content)
    records = []
    try:
        records.extend(read_records("memory://records-support/file", **options))
    except (errors.DataLossError, errors.ResourceExhaustedError) as error:
        return records, error
    return records, None


def salvaged(content, **options):
    """Give the records that salvaging finds, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        records, error = read_until_error(content, salvage=True, **options)
    assert error is None
    return records, [str(each.message) for each in caught if each.category is UserWarning]
