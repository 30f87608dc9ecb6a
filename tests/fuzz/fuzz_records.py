"""Fuzzes the TFRecord reader: ``python -m tests.fuzz.fuzz_records -max_total_time=60``.

The input is a recipe for a file, so checksums come out right and the fuzzer gets past them. The
reader must agree with a naive parser, whatever its window, and raise only its own errors.
"""

import io
import struct
import sys
from contextlib import suppress
from unittest import mock

LIMITS = [
    "-rss_limit_mb=1024",
    "-malloc_limit_mb=256",
    "-timeout=10",
    "-max_len=2048",
    "-len_control=0",
]


def build(recipe):
    """Give a file's uncompressed bytes."""
    from tests.records.support import framed, header

    parts = []
    while step := recipe.read(2):
        kind, data = step[0] % 8, recipe.read(step[-1] % 64)
        if kind == 0:
            parts.append(data)
        elif kind == 1:  # A length that lies, under a good checksum.
            parts.append(header(int.from_bytes(data[: len(data) % 9], "little")))
        else:
            parts.append(framed([example_around(data) if kind == 2 else data]))
    return b"".join(parts)


def example_around(feature):
    def field(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    return field(1, field(1, field(1, b"name") + field(2, feature)))


def parse_naively(content):
    """Give the records before the first fault, and whether there is one."""
    from tests.records.support import framed

    records = []
    while len(content) >= 16:
        record = content[12 : 12 + struct.unpack_from("<Q", content)[0]]
        if not content.startswith(framed([record])):
            break
        records.append(record)
        content = content[len(record) + 16 :]
    return records, bool(content)


def check(data):
    from tensorvfs import errors
    from tensorvfs.records import parse_example, scanning, serialize_example
    from tests.records.support import COMPRESSORS, framed, read_until_error, salvaged

    recipe = io.BytesIO(data)
    kind, window, position, bits = recipe.read(4).ljust(4, b"\0")
    plain = build(recipe)
    expected, is_faulty = parse_naively(plain)
    content = bytearray(list(COMPRESSORS.values())[kind % 3](plain))
    is_spoiled = kind >= 192 and len(content) > 0
    if is_spoiled and bits:
        content[position % len(content)] ^= bits
    elif is_spoiled:
        del content[position:]

    with mock.patch.multiple(scanning, _WINDOW_BYTES=13 + window, _LARGE_RECORD=20):
        records, error = read_until_error(content)
        saved, warnings = salvaged(content)
    assert saved[: len(records)] == records
    assert bool(warnings) == bool(error)
    assert salvaged(content) == (saved, warnings)
    if not is_spoiled:
        assert (records, bool(error)) == (expected, is_faulty)
        assert all(framed([record]) in plain for record in saved)

    for record in saved:
        with suppress(errors.InvalidArgumentError):
            again = serialize_example(parse_example(record))
            assert serialize_example(parse_example(again)) == again


if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["tensorvfs"]):
        import tensorvfs.records  # noqa: F401

    atheris.Setup([sys.argv[0], *LIMITS, *sys.argv[1:]], check)
    atheris.Fuzz()
