import itertools
import multiprocessing
import os
import random
import shutil

import pytest

import tensorvfs as tv
from tensorvfs import errors, metrics
from tensorvfs.filesystem_api import FileStatistics, Option
from tensorvfs.loader.default import layered
from tensorvfs.plugins.layers import block_store
from tensorvfs.plugins.layers.cache import BLOCK_BYTES
from tensorvfs.plugins.local import system
from tensorvfs.testing.threads import together
from tests.support.minimal_plugins import PutFilesystem
from tests.support.stores import read, write

CONTENT = random.Random(0).randbytes(3 * BLOCK_BYTES + 17)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def cached(serve, memory_root, folder):
    write(f"{memory_root}/file", CONTENT)
    return serve(layered(memory_root, "cache"), cache_dir=folder)


@pytest.fixture
def fetched():
    """Gives the bytes read from the origin since it was last called."""
    seen = [metrics.get("bytes_read", "memory")]

    def since():
        seen.append(metrics.get("bytes_read", "memory"))
        return seen[-1] - seen[-2]

    return since


def blocks(folder):
    return [path for path in folder.iterdir() if path.name != "tvfs-usage"]


def opened(uri):
    filesystem, path = tv.resolve(uri)
    return filesystem.new_random_access_file(path)


def test_only_the_blocks_that_are_needed_are_fetched_and_only_once(cached, fetched):
    with opened(f"{cached}file") as file:
        assert (file.read(BLOCK_BYTES + 5, 10), fetched()) == (
            CONTENT[BLOCK_BYTES + 5 : BLOCK_BYTES + 15],
            BLOCK_BYTES,
        )
    assert (read(f"{cached}file") == CONTENT, fetched()) == (True, len(CONTENT) - BLOCK_BYTES)
    assert (read(f"{cached}file") == CONTENT, fetched()) == (True, 0)


def flip(offset):
    def damage(block, other):
        content = bytearray(block.read_bytes())
        content[offset] ^= 1
        block.write_bytes(content)

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        flip(0),
        flip(BLOCK_BYTES - 1),
        flip(-1),
        lambda block, other: os.truncate(block, BLOCK_BYTES),
        lambda block, other: block.write_bytes(bytes(block.stat().st_size)),
        lambda block, other: shutil.copy(other, block),
    ],
    ids=["first byte", "last byte", "checksum", "cut short", "zeros", "another block"],
)
def test_a_damaged_block_is_fetched_again_once(cached, folder, fetched, damage):
    read(f"{cached}file")
    damage(*sorted(blocks(folder))[:2])
    fetched()
    with opened(f"{cached}file") as file:
        for offset in (0, BLOCK_BYTES - 3):
            assert file.read(offset, 3) == CONTENT[offset : offset + 3]
    assert fetched() == BLOCK_BYTES
    assert (read(f"{cached}file") == CONTENT, fetched()) == (True, 0)


def test_threads_that_miss_the_same_block_fetch_it_once(cached, fetched):
    step = len(CONTENT) // 7
    with opened(f"{cached}file") as file:
        parts = together(7, lambda number: file.read(number * step, step))
    assert (b"".join(parts) == CONTENT[: 7 * step], fetched()) == (True, len(CONTENT))


def test_a_change_behind_the_caches_back_is_seen(cached, memory_root):
    read(f"{cached}file")
    write(f"{memory_root}/file", CONTENT[::-1])
    assert read(f"{cached}file") == CONTENT[::-1]
    tv.resolve(memory_root)[0].delete_file(tv.resolve(f"{memory_root}/file")[1])
    with pytest.raises(errors.NotFoundError):
        read(f"{cached}file")


def test_a_file_rewritten_in_place_while_open_is_neither_mixed_nor_kept(serve, local_root, folder):
    write(f"{local_root}/file", CONTENT)
    with opened(serve(layered(local_root, "cache"), cache_dir=folder) + "file") as file:
        file.read(0, 1)
        write(f"{local_root}/file", CONTENT[::-1] + b"longer")
        with pytest.raises(errors.AbortedError):
            file.read(BLOCK_BYTES, 1)
    assert len(blocks(folder)) == 1


def test_stores_with_the_same_names_and_versions_are_kept_apart(serve, folder):
    class Numbered(PutFilesystem):
        declared_options = (Option("word", str),)

        def __init__(self, options):
            super().__init__(files={"file": options["word"].encode()})

        def stat(self, path):
            return FileStatistics(length=3, mtime_nsec=0, is_directory=False, version="1")

    for word in ("one", "two"):
        root = serve(layered(serve(Numbered, word=word), "cache"), cache_dir=folder)
        assert read(f"{root}file") == word.encode()


def test_a_file_without_a_version_is_not_cached(serve, folder):
    origin = serve(lambda _: PutFilesystem(files={"file": b"1"}))
    assert read(serve(layered(origin, "cache"), cache_dir=folder) + "file") == b"1"
    assert not folder.exists()


def test_the_blocks_used_longest_ago_make_room(cached, memory_root, folder, fetched):
    tv.configure(cached, cache_size=BLOCK_BYTES * 7 // 2)
    for name in "abcd":
        write(f"{memory_root}/{name}", name.encode() * BLOCK_BYTES)
    for name in "abcad":
        read(cached + name)
        for block in blocks(folder):  # Age them all, whatever the tick of the disk's clock.
            os.utime(block, (0, block.stat().st_mtime - 10))
    fetched()
    assert [(read(cached + name), fetched())[1] for name in "acdb"] == [0, 0, 0, BLOCK_BYTES]
    assert len(blocks(folder)) == 3


@pytest.mark.parametrize("mishap", ["truncated", "deleted", "unwritable", "tiny"])
def test_a_mishap_in_the_cache_costs_only_time(cached, folder, mishap):
    read(f"{cached}file")
    if mishap == "truncated":
        for block in blocks(folder):
            block.write_bytes(b"short")
    else:
        shutil.rmtree(folder)
    if mishap == "unwritable":
        folder.write_text("a file is in the way")
    if mishap == "tiny":
        tv.configure(cached, cache_size=1)
    assert read(f"{cached}file") == CONTENT


def test_flushing_empties_the_cache_and_spares_other_files(cached, folder):
    read(f"{cached}file")
    assert folder.stat().st_mode & 0o077 == 0
    (folder / "notes.txt").write_text("not a block")
    tv.resolve(cached)[0].flush_caches()
    assert [path.name for path in blocks(folder)] == ["notes.txt"]


def _read_in_turn(origin, folder, seed):
    """Give the most bytes that the cache was seen to hold."""
    tv.register_filesystem("cached", layered(origin, "cache"), replace=True)
    tv.configure("cached", cache_dir=folder, cache_size=50_000)
    most = 0
    for number in random.Random(seed).choices(range(20), k=150):
        assert read(f"cached://{number}") == bytes([number]) * 9_992
        with system.directory_lock(str(folder)):
            most = max(most, len(blocks(folder)) * 10_000)
    return most


@pytest.mark.slow
def test_processes_share_a_cache_within_its_size(local_root, folder):
    for number in range(20):
        write(f"{local_root}/{number}", bytes([number]) * 9_992)
    with multiprocessing.get_context("spawn").Pool(3) as pool:
        peaks = pool.starmap(_read_in_turn, [(local_root, folder, seed) for seed in range(3)])
    assert max(peaks) == 50_000


def test_every_range_of_a_block_is_read_and_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(block_store, "_PAGE", 4)
    monkeypatch.setattr(block_store, "_PIECE", 8)
    store, content = block_store.BlockStore(str(tmp_path), 1000), bytes(range(22))
    store.write("block", memoryview(content))
    ranges = list(itertools.combinations(range(23), 2))
    for start, stop in ranges:
        assert store.read_into("block", 22, start, buffer := memoryview(bytearray(stop - start)))
        assert buffer == content[start:stop]
    with open(tmp_path / "block", "r+b") as file:
        file.seek(9)
        file.write(b"x")
    for start, stop in ranges:
        is_sound = store.read_into("block", 22, start, memoryview(bytearray(stop - start)))
        assert is_sound == (stop <= 8 or start >= 12)


@pytest.mark.parametrize("start", [0, 70_000])
def test_a_block_is_unsound_under_another_name_or_if_it_was_never_filled(tmp_path, start):
    store, length = block_store.BlockStore(str(tmp_path), 1 << 20), 200_000
    store.write("block", memoryview(bytes(length)))
    stored = (tmp_path / "block").read_bytes()
    (tmp_path / "other").write_bytes(stored)
    buffer = memoryview(bytearray(10))
    assert store.read_into("block", length, start, buffer)
    assert not store.read_into("other", length, start, buffer)
    (tmp_path / "block").write_bytes(bytes(len(stored)))
    assert not store.read_into("block", length, start, buffer)
