"""Holds each C loop to the Python code that it stands in for, on sound and on mutated input."""

import struct
from array import array

from tensorvfs.base.crc32c import unmask
from tensorvfs.checkpoint.formats.tensorflow import messages, table
from tensorvfs.checkpoint.formats.tensorflow.table import build_table
from tensorvfs.checkpoint.model.faults import Malformed
from tests.fuzz.fuzz_records import parse_naively
from tests.records.support import framed, header


def mutated(random, content):
    content = bytearray(content)
    for _ in range(random.choice([0, 1, 1, 2, 5])):
        at = random.randint(0, len(content))
        some = random.choice([b"", b"\x80", b"\xff" * 8 + b"\x7f", random.randbytes(1)])
        content[at : at + random.choice([0, 1, 1, 1, 1000])] = some
    return bytes(content)


def check_records(kernels, random):
    content = framed([random.randbytes(random.randrange(40)) for _ in range(random.randrange(5))])
    content = mutated(random, content + header(random.getrandbits(random.choice([3, 64]))) * 2)
    # An array has no byte to spare after its end, so a sanitizer sees the first one too many.
    records, size = kernels.split_records(memoryview(array("B", list(content))), 1 << 62)
    assert records == parse_naively(content)[0][: len(records)] and size == len(framed(records))
    return bool(records)


def check_block(kernels, random):
    stem = b"k" * random.choice([0, 5, 200, 1022])
    pairs = {
        stem + random.randbytes(n % 4): random.randbytes(random.randrange(9)) for n in range(6)
    }
    content = build_table(sorted(pairs.items()))
    (handle,) = table.read_directory(lambda at, size: content[at : at + size], len(content))[1]
    block = mutated(random, content[: table.entries_stop(content[: handle.size], handle.size)])
    given = kernels.split_block(block, len(block))
    try:
        keys, starts, stops = table.block_entries(block, len(block), 0)
    except Malformed:
        assert given is None
        return False
    assert given in (None, (keys, [block[a:b] for a, b in zip(starts, stops, strict=True)]))
    return bool(given)


def check_entry(kernels, random):
    value = messages.MESSAGES["Entry"](
        dtype=random.randrange(30),
        shape=messages.encode_shape((random.randrange(300),) * random.randrange(3)),
        shard_id=random.randrange(3) or None,
        offset=random.getrandbits(random.choice([0, 20, 63])) or None,
        size=random.getrandbits(12) or None,
        crc32c=random.getrandbits(32),
        slices=[{}] * (random.random() < 0.1),
    ).SerializeToString()
    value = mutated(random, value + b"\xfa\x7f\x04more" * random.randrange(2))
    (head,), row = kernels.split_entries([value])
    if row == b"\xff" * 32:
        assert head == value
        return False
    try:
        short = messages.parse("Entry", head)
        entry = messages.parse("Entry", value)
    except Malformed:
        return False  # Python raises this too: at once, or when the tensor is read.
    assert (short.dtype, short.shape, 0) == (entry.dtype, entry.shape, len(entry.slices))
    expected = entry.shard_id, entry.offset, entry.size, unmask(entry.crc32c)
    assert struct.unpack("4q", row) == expected
    return True


def check_carries(kernels, random):
    content = bytearray(random.randrange(600))
    for place in random.sample(range(len(content)), min(len(content), 2)):
        content[place] = random.randrange(256)
    least = random.randrange(1, 128)
    signs, addend = (int.from_bytes(bytes([each] * 8)) for each in (128, 128 - least))
    given = kernels.carries(memoryview(array("B", content)), signs, addend)
    assert given == any(byte & 127 >= least for byte in content)
    return given


TARGETS = [check_records, check_block, check_entry, check_carries]
