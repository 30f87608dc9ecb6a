"""A copy of many files asks about each folder once, however many threads work in it."""

import time
from collections import Counter

import pytest

import tensorvfs as tv
from tensorvfs.filesystem_api import FilesystemWrapper
from tests.files.support import make
from tests.support.minimal_plugins import registered


@pytest.mark.parametrize("command", ["cp -r", "sync"])
def test_threads_share_the_listing_of_a_folder(tvfs, tmp_path, memory_root, command):
    listings = Counter()

    class Slow(FilesystemWrapper):
        def around(self, operation, *paths):
            if operation == "scan":
                listings[paths[0].rpartition("/")[2]] += 1
                time.sleep(0.05)  # So that every thread comes to the folder meanwhile.
            return super().around(operation, *paths)

    make(str(tmp_path / "source"), {f"part/{number}.bin": b"x" for number in range(16)})
    with registered("slow", tv.layered(memory_root, Slow)):
        tvfs(*command.split(), tmp_path / "source", "slow://target")
    assert listings["part"] == (0 if command == "sync" else 1)
