import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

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
    assert source.reads == [(offset, HINTS.max_gap) for offset in offsets]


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
