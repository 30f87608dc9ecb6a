"""The next files are fetched while one is read, and nothing else is changed by it."""

import os
import threading

import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.records import opening, read_records
from tests.records.support import COMPRESSORS, framed
from tests.records.test_command import records as command
from tests.support.stores import write

COUNT = 12


def records_of(number):
    return [bytes([number]) * 40_000] * (number % 4)


ALL = [record for number in range(COUNT) for record in records_of(number)]


@pytest.fixture
def shards(gcs_root):
    for number in range(COUNT):
        write(f"{gcs_root}/part-{number:02}", framed(records_of(number)))
    return f"{gcs_root}/part-*"


@pytest.fixture
def opened(monkeypatch):
    """The files that were fetched ahead, each with whether it is still open."""
    files, start, close = {}, opening._Started.__init__, opening._Started.close

    def starting(file, wanted):
        start(file, wanted)
        files[file] = True

    def closing(file):
        close(file)
        files[file] = False

    monkeypatch.setattr(opening._Started, "__init__", starting)
    monkeypatch.setattr(opening._Started, "close", closing)
    return files


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_files_of_every_size_come_in_order(root, compression, monkeypatch):
    monkeypatch.setattr(opening, "_SMALL_FILE", len(framed(records_of(2))))
    uris = [f"{root}/part-{number:02}" for number in range(COUNT)]
    for number, uri in enumerate(uris):
        write(uri, COMPRESSORS[compression](framed(records_of(number))))
    assert list(read_records(f"{root}/part-*")) == list(read_records(uris)) == ALL


@pytest.mark.parametrize(
    "read",
    [
        lambda pattern: list(read_records(pattern)),
        lambda pattern: command("count", pattern),
        lambda pattern: command("cat", "--format", "raw", pattern),
    ],
)
def test_small_files_take_a_request_each_and_several_are_under_way(read, shards, monkeypatch):
    tv.metrics.reset()
    opening.find_files(shards)
    listing = tv.metrics.get("requests")
    together, start, alone = threading.Barrier(4), opening._Started.__init__, []

    def waiting_for_others(file, wanted):
        try:
            together.wait(10)
        except threading.BrokenBarrierError:
            alone.append(wanted)
        start(file, wanted)

    monkeypatch.setattr(opening._Started, "__init__", waiting_for_others)
    read(shards)
    with_content = sum(bool(records_of(number)) for number in range(COUNT))
    assert not alone and tv.metrics.get("requests") == 2 * listing + with_content


def test_a_reader_that_stops_early_has_fetched_little_and_leaves_nothing_open(
    shards, opened, monkeypatch
):
    monkeypatch.setattr(opening, "_SMALL_FILE", 50_000)
    records = read_records(shards)
    assert next(records) == ALL[0]
    records.close()
    assert 2 <= len(opened) <= 3 and not any(opened.values())


def test_what_is_fetched_ahead_is_bounded(shards, opened, monkeypatch):
    monkeypatch.setattr(opening, "_MOST_BYTES_AHEAD", 250_000)
    for _ in read_records(shards):
        assert (
            sum(file.stat().length for file, is_open in list(opened.items()) if is_open) < 250_000
        )
    assert len(opened) == COUNT


def test_a_missing_file_is_raised_after_the_records_before_it(shards):
    uris = [shards.replace("*", name) for name in ("01", "02", "missing", "03")]
    found = []
    with pytest.raises(errors.NotFoundError, match="missing"):
        found.extend(read_records(uris))
    assert found == ALL[:3]


def test_a_file_that_was_replaced_since_the_listing_is_read_as_it_is_now(shards, monkeypatch):
    monkeypatch.setattr(opening, "_MOST_BYTES_AHEAD", 1)
    records = read_records(shards)
    next(records)
    write(shards.replace("*", "11"), framed([b"new"]))
    assert list(records) == [*ALL[1:-3], b"new"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_parent_and_child_both_go_on_after_a_fork(shards):
    records = read_records(shards)
    next(records)
    if not (child := os.fork()):
        try:
            os._exit(list(records) != ALL[1:])
        finally:
            os._exit(2)
    assert list(records) == ALL[1:]
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
