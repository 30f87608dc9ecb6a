from itertools import islice, product

import pytest

from tensorvfs import errors, metrics
from tensorvfs.records.sharding import Position, Sharding
from tests.records.support import COMPRESSORS, framed
from tests.support.stores import write


def dataset(root, lengths):
    """Give the files' URIs and all their records."""
    files = {
        f"{root}/part-{n}": [f"{n}.{i}".encode() for i in range(length)]
        for n, length in enumerate(lengths)
    }
    for number, (uri, records) in enumerate(files.items()):
        write(uri, COMPRESSORS["GZIP" if number % 2 else None](framed(records)))
    return tuple(files), [record for records in files.values() for record in records]


def sharding(uris, shuffle_buffer=0, seed=0, rank=0, world_size=1, repeat=False):
    return Sharding(uris, shuffle_buffer, seed, rank, world_size, repeat, salvage=False)


def read(sharding, worker=0, workers=1, epoch=0):
    return [record for record, _ in sharding.read(worker, workers, Position(epoch))]


@pytest.mark.parametrize("shuffle_buffer", [0, 7])
@pytest.mark.parametrize("files", [1, 2, 5, 12])
def test_each_record_goes_to_exactly_one_reader(memory_root, files, shuffle_buffer):
    uris, records = dataset(memory_root, [24] * files)
    for world_size, workers in product([1, 2, 3], [1, 2, 4]):
        parts = [
            read(sharding(uris, shuffle_buffer, 0, rank, world_size), worker, workers)
            for rank, worker in product(range(world_size), range(workers))
        ]
        assert sorted(record for part in parts for record in part) == sorted(records)
        assert max(map(len, parts)) <= 2 * min(map(len, parts))


def test_the_seed_and_the_epoch_alone_set_the_order(memory_root):
    uris, records = dataset(memory_root, [20] * 10)
    assert read(sharding(uris, seed=5), epoch=3) == records
    orders = [read(sharding(uris, 50, seed), epoch=epoch) for seed in (0, -1) for epoch in (0, 1)]
    assert len(set(map(tuple, [records, *orders]))) == 5
    assert read(sharding(uris, 50)) == orders[0]
    assert len({record.split(b".")[0] for record in orders[0][:30]}) > 4  # Files are mixed.


@pytest.mark.parametrize("shuffle_buffer", [0, 1, 4, 1000])
@pytest.mark.sweep(1)
def test_reading_goes_on_from_every_position(memory_root, shuffle_buffer):
    uris, _ = dataset(memory_root, [3, 0, 1, 5, 2] * 4 + [9])
    endless = sharding(uris, shuffle_buffer, repeat=True)
    whole = list(islice(endless.read(1, 2, Position(0)), 80))
    assert whole[-1][1].epoch >= 2
    for done, (_, position) in enumerate(whole, 1):
        assert list(islice(endless.read(1, 2, position), 80 - done)) == whole[done:]


def test_resuming_opens_no_file_that_was_finished(memory_root):
    uris, records = dataset(memory_root, [10] * 10)
    before = metrics.get("bytes_read")
    assert next(sharding(uris).read(0, 1, Position(0, 8, 5)))[0] == records[85]
    assert metrics.get("bytes_read") - before == len(framed(records[80:90]))


def test_repeating_nothing_is_an_error_and_not_a_hang(memory_root):
    uris, _ = dataset(memory_root, [1])
    with pytest.raises(errors.InvalidArgumentError, match="no records to repeat"):
        read(sharding(uris, repeat=True), worker=1, workers=2)
