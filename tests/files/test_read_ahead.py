import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import pytest

from tensorvfs import errors
from tensorvfs.base import buffers
from tensorvfs.files.ranges import read_ahead
from tensorvfs.files.ranges.read_ahead import ReadAheadFile
from tensorvfs.files.ranges.streaming import stream
from tensorvfs.filesystem_api import ReadHints
from tests.files.support import RecordingFile

KIB = 1 << 10
HINTS = ReadHints(piece_size=256 * KIB, max_gap=64 * KIB, parallelism=4)
CONTENT = random.Random(0).randbytes(8000 * KIB + 17)


def take(file, offset, count):
    buffer = bytearray(count)
    return bytes(buffer[: file.read_into(offset, memoryview(buffer))])


def read_through(file, step=10 * KIB):
    return b"".join(take(file, offset, step) for offset in range(0, len(CONTENT) + step, step))


def test_small_reads_in_sequence_become_few_parallel_ones():
    source = RecordingFile(CONTENT, lambda offset: time.sleep(0.005))
    with ReadAheadFile(source, HINTS) as file:
        assert read_through(file) == CONTENT
    assert len(source.reads) < 50
    assert 2 <= source.most_active <= HINTS.parallelism
    assert sum(count for offset, count in source.reads if offset < len(CONTENT)) == len(CONTENT)
    assert source.is_closed


def test_scattered_reads_cost_one_small_request_each():
    source = RecordingFile(CONTENT)
    offsets = [number * 400 * KIB for number in (7, 2, 15, 9, 0, 12)]
    with ReadAheadFile(source, HINTS) as file:
        for offset in offsets:
            assert take(file, offset, 100) == CONTENT[offset : offset + 100]
    assert source.reads == [(offset, 100 if offset else HINTS.max_gap) for offset in offsets]


def test_the_window_is_bounded(monkeypatch):
    monkeypatch.setattr(read_ahead, "WINDOW_BYTES", 512 * KIB)
    source = RecordingFile(CONTENT)
    with ReadAheadFile(source, ReadHints(piece_size=256 * KIB, parallelism=64)) as file:
        for offset in range(0, len(CONTENT), 32 * KIB):
            take(file, offset, 32 * KIB)
            assert max(map(sum, source.reads[:])) <= offset + (512 + 64 + 32) * KIB


def test_any_mix_of_reads_from_several_threads():
    def wander(seed):
        chance, offset = random.Random(seed), 0
        for _ in range(300):
            if chance.random() < 0.05:
                offset = chance.randrange(len(CONTENT) + 10)
            elif chance.random() < 0.1:
                offset = max(0, offset + chance.randrange(-70 * KIB, 70 * KIB))
            count = chance.choice([0, 1, 5000, 70 * KIB, 70 * KIB, 600 * KIB])
            assert take(file, offset, count) == CONTENT[offset : offset + count]
            offset += count

    with ReadAheadFile(RecordingFile(CONTENT), HINTS) as file:
        wander(0)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(wander, range(1, 4)))


def test_growth_and_shrinking_are_seen():
    source = RecordingFile(b"abc")
    with ReadAheadFile(source, HINTS) as file:
        assert (take(file, 0, 10), take(file, 3, 10)) == (b"abc", b"")
        source.content = b"abc" + CONTENT
        assert take(file, 3, 10) + take(file, 13, 10) == CONTENT[:20]
        source.content = b"abc"
        assert take(file, 4000 * KIB, 10) == b""


def test_a_rewind_sees_a_file_that_was_rewritten():
    source = RecordingFile(b"running")
    with ReadAheadFile(source, HINTS) as file:
        assert take(file, 0, 100) == b"running"
        source.content = b"finished well"
        assert take(file, 0, 100) == b"finished well"


def test_a_failure_reaches_the_read_that_needs_it_and_can_be_retried():
    broken = [True]

    def fail(offset):
        if broken and offset >= 1000 * KIB:
            raise errors.UnavailableError("down")

    with ReadAheadFile(RecordingFile(CONTENT, fail), HINTS) as file:
        with pytest.raises(errors.UnavailableError):
            for offset in range(0, len(CONTENT), KIB):
                assert take(file, offset, KIB) == CONTENT[offset : offset + KIB]
        assert offset >= 1000 * KIB
        broken.clear()
        assert take(file, offset, KIB) == CONTENT[offset : offset + KIB]


def fetched(source):
    return sum(min(count, max(0, len(source.content) - offset)) for offset, count in source.reads)


def replay(reads, hints=HINTS):
    """Check each read, and return the source with the number of reads that had to wait for it."""
    waited = set()
    source = RecordingFile(CONTENT)
    with ReadAheadFile(source, hints) as file:
        for number, (offset, count) in enumerate(reads):
            if any(file._missing(offset, min(offset + count, len(CONTENT)), file._kept)):
                waited.add(number)
            assert take(file, offset, count) == CONTENT[offset : offset + count]
            for block in list(file._window.reads):
                block.job.wait()
            assert file._blocks.size + file._kept.size <= read_ahead.WINDOW_BYTES
    return source, len(waited)


def steps(start, stop, step=8 * KIB):
    return [(offset, step) for offset in range(start, stop, step)]


@pytest.fixture
def small_scale(monkeypatch):
    """The file is several windows long, as a checkpoint is."""
    monkeypatch.setattr(read_ahead, "WINDOW_BYTES", 2048 * KIB)
    monkeypatch.setattr(read_ahead, "_SMALL_READ", 16 * KIB)
    monkeypatch.setattr(read_ahead, "_SKIP_BYTES", KIB)


def test_a_seek_discards_nothing(small_scale):
    there_and_back = [*steps(0, 800 * KIB), (7000 * KIB, 10), *steps(800 * KIB, len(CONTENT))]
    source, waits = replay(there_and_back)
    assert waits <= 2 and fetched(source) <= len(CONTENT) + 300 * KIB


def test_runs_in_several_places_each_get_a_window(small_scale):
    runs = [steps(start * KIB, (start + 2600) * KIB) for start in (0, 2600, 5200)]
    source, waits = replay([read for turn in zip(*runs, strict=True) for read in turn])
    assert waits < 15 and fetched(source) < 1.1 * len(CONTENT)


def test_a_new_run_evicts_what_an_old_one_left(small_scale):
    _, waits = replay(steps(0, 1000 * KIB) + steps(4000 * KIB, len(CONTENT)))
    assert waits < 10


def test_a_second_pass_is_read_ahead_too(small_scale):
    source, waits = replay(steps(0, len(CONTENT)) * 2)
    assert waits < 10 and fetched(source) < 2.05 * len(CONTENT)


@pytest.mark.parametrize("seed", range(3))
def test_a_file_that_is_read_whole_out_of_order_is_fetched_once_and_ahead(small_scale, seed):
    reads = steps(0, len(CONTENT), 100 * KIB)
    source, waits = replay(random.Random(seed).sample(reads, len(reads)))
    assert waits < 0.7 * len(reads) and fetched(source) < 1.05 * len(CONTENT)


def test_guessing_stops_when_it_goes_unused(small_scale):
    reads = [(offset, 20 * KIB) for offset in range(KIB, len(CONTENT), 200 * KIB)]
    source, _ = replay(random.Random(0).sample(reads, len(reads)))
    assert fetched(source) < 2.5 * 20 * KIB * len(reads)


def test_a_source_with_one_reader_is_never_made_to_step_back():
    sizes = random.Random(0).choices([100, 30 * KIB, 700 * KIB], k=30)
    reads = list(zip(accumulate([0, *sizes]), sizes, strict=False))
    source = RecordingFile(CONTENT, lambda offset: time.sleep(0.001))
    with ReadAheadFile(source, ReadHints(piece_size=256 * KIB, parallelism=1)) as file:
        for offset, count in reads:
            assert take(file, offset, count) == CONTENT[offset : offset + count]
    assert source.reads == sorted(source.reads)


@pytest.mark.parametrize("seed", range(5))
def test_any_order_gives_the_right_bytes_within_the_budget(small_scale, seed):
    chance, reads = random.Random(seed), []
    for _ in range(60):
        start, step = chance.randrange(len(CONTENT)), chance.choice([7, KIB, 20 * KIB, 300 * KIB])
        stride = step + chance.choice([0, 0, 100, -step // 2])
        reads += [(start + n * stride, step) for n in range(chance.choice([1, 2, 12]))]
    replay(reads)


@pytest.mark.parametrize("hints", [HINTS, ReadHints(piece_size=256 * KIB, max_gap=0)])
@pytest.mark.parametrize(
    ("start", "stop"), [(0, None), (5, 5), (7, 3000 * KIB), (256 * KIB, 1 << 40), (1 << 40, None)]
)
def test_stream_gives_a_range(hints, start, stop):
    pieces = stream(RecordingFile(CONTENT), hints, start, stop)
    assert b"".join(map(bytes, pieces)) == CONTENT[start:stop]


@pytest.mark.parametrize("piece_size", [2048 * KIB, 3000 * KIB])
def test_a_stream_frees_each_piece_once_it_is_done_with(monkeypatch, piece_size):
    monkeypatch.setattr(buffers, "has_huge_pages", lambda: True)
    content, copied, views = CONTENT * 3, bytearray(), []
    for piece in stream(RecordingFile(content), ReadHints(piece_size=piece_size, parallelism=3)):
        copied += piece
        views.append(piece)
    is_whole = copied == content
    assert is_whole
    if sys.platform == "linux":
        assert not any(views[-2][: 2048 * KIB])


def test_stream_refuses_a_file_that_shrinks():
    source = RecordingFile(CONTENT)
    with pytest.raises(errors.AbortedError, match="shrank"):
        for _ in stream(source, HINTS):
            source.content = CONTENT[: 4000 * KIB]


def test_a_stream_that_is_left_leaves_no_read_running():
    running = set()

    def read_slowly(offset):
        running.add(offset)
        time.sleep(0.05 if offset else 0.01)
        running.remove(offset)

    pieces = stream(RecordingFile(CONTENT, read_slowly), HINTS)
    next(pieces)
    pieces.close()
    assert not running
