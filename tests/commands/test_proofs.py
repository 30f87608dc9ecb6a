"""``sync`` skips only on proof, copies are checked, and ``diff`` goes by the same proof."""

import gzip
import mmap
import os
import random
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest

import tensorvfs as tv
from tensorvfs import errors, metrics
from tensorvfs.base import checksums
from tensorvfs.filesystem_api import FilesystemWrapper, RandomAccessFile, ReadHints
from tensorvfs.plugins.memory import MemoryFilesystem
from tests.files.support import contents, hooked, make
from tests.support.minimal_plugins import registered
from tests.support.stores import read


@pytest.fixture(autouse=True)
def state(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(folder := tmp_path_factory.mktemp("state")))
    return folder / "tensorvfs/equal-files.sqlite"


class FarStore(FilesystemWrapper):
    """A store whose clock is wrong, which may keep checksums, and whose reads may flip a bit."""

    is_transparent = True

    def __init__(self, *, has_checksums=True, skew=0):
        super().__init__(MemoryFilesystem())
        self.inner.create_dir("top")
        self.read_hints = ReadHints(piece_size=1 << 20, max_gap=1 << 20, parallelism=4)
        self.has_checksums, self.skew = has_checksums, skew
        self.flips, self.reads, self.encoding = lambda: False, 0, None

    def _outer_statistics(self, found):
        time = max(1, found.mtime_nsec + self.skew) if self.skew is not None else 10**18
        return replace(found, mtime_nsec=time, content_encoding=self.encoding)

    def scan(self, path, **choices):
        return (
            (name, self._outer_statistics(each)) for name, each in self.inner.scan(path, **choices)
        )

    def implements(self, operation):
        return operation != "get_attributes" and super().implements(operation)

    def get_checksums(self, path, statistics):
        with self.inner.new_random_access_file(path) as file:
            content = file.read(0, file.stat().length)
        return {"crc32c": checksums.compute("crc32c", content)} if self.has_checksums else {}

    def wrap_reader(self, path, file):
        store = self

        class Reader(RandomAccessFile):
            def stat(self):
                return store._outer_statistics(file.stat())

            def read_into(self, offset, buffer):
                store.reads += 1
                if (count := file.read_into(offset, buffer)) and store.flips():
                    buffer[count // 2] ^= 1
                return count

        return Reader()


@contextmanager
def far(**behaviour):
    store = FarStore(**behaviour)
    with registered("far", lambda options: store):
        yield store


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sweep(3)
def test_after_every_success_the_target_equals_the_source(tmp_path, state, seed):
    """Files are rolled back at one size and time, clocks are wrong, and bits flip in transit."""
    chance, hour = random.Random(seed), 3600 * 10**9
    has_checksums, successes = seed % 3 > 0, 0
    with far(has_checksums=has_checksums, skew=chance.choice([None, hour, -hour])) as store:
        places = [f"{tmp_path}/one", f"{tmp_path}/two", "far://top/one", "far://top/two"]
        for place in places:
            make(place, {"d/first": b"0"})
        for _ in range(30):
            changed = chance.choice(places)
            make(
                changed, {(name := chance.choice(["a", "b", "d/c"])): b"v%d" % chance.randrange(3)}
            )
            if "://" not in changed:
                os.utime(f"{changed}/{name}", (1000, 1000))
            if chance.random() < 0.1 and state.exists():
                state.write_bytes(chance.choice([b"", b"not a database" * 100]))
            source, target = chance.sample(places, 2)
            store.flips = lambda: has_checksums and chance.random() < 0.3
            try:
                tv.transfer.sync(source, target, delete=True, jobs=1)
            except errors.DataLossError:
                continue
            finally:
                store.flips = lambda: False
            successes += 1
            assert contents(target) == contents(source)
    assert successes > 20


def test_a_second_sync_only_lists(root, tmp_path):
    make(f"{tmp_path}/s", {"a": b"A", "d/b": os.urandom(9 << 20)})
    tv.save_checkpoint(tmp_path / "s/model.safetensors", {"a": [1], "b": [2]}, max_shard_size=8)
    tv.CheckpointDirectory(tmp_path / "s/run").save({"step": 1})
    tv.transfer.sync(tmp_path / "s", root)
    operations = set()
    with hooked(lambda operation, path: operations.add(operation), root) as view:
        tv.transfer.sync(tmp_path / "s", view(root))  # This is another name, so it is new.
        operations.clear()
        before = metrics.get("bytes_read")
        result = tv.transfer.sync(tmp_path / "s", view(root))
    assert (result.copied, result.skipped) == ([], 8)
    assert operations <= {"stat", "scan"} and metrics.get("bytes_read") == before


@pytest.mark.parametrize("has_checksums", [True, False])
def test_without_the_record_a_store_is_never_read(tmp_path, state, has_checksums):
    make(str(tmp_path), {"a": b"A", "b": b"B"})
    with far(has_checksums=has_checksums) as store:
        tv.transfer.sync(tmp_path, "far://top")
        assert tv.transfer.sync(tmp_path, "far://top").skipped == 2
        state.unlink()
        assert tv.transfer.sync(tmp_path, "far://top").skipped == 2 * has_checksums
        assert store.reads == 0
        assert tv.transfer.sync(tmp_path, "far://top", checksum=True).skipped == 2


def test_a_state_folder_that_cannot_be_made_costs_only_time(tmp_path, state):
    state.parent.write_text("a file")
    make(f"{tmp_path}/s", {"a": b"A"})
    for skipped in (0, 1):
        assert tv.transfer.sync(tmp_path / "s", tmp_path / "t").skipped == skipped


def test_a_newer_target_is_replaced_unless_told_to_update(tvfs, tmp_path):
    make(f"{tmp_path}/s", {"older": b"s", "newer": b"s"})
    make(f"{tmp_path}/t", {"older": b"t", "newer": b"t"})
    for value, folder in enumerate("st"):
        tv.save_checkpoint(tmp_path / folder / "model", {"w": value})
    for name in ("t/older", "s/newer", "s/model.index", "t/model.data-00000-of-00001"):
        os.utime(tmp_path / name, (1, 1))
    tvfs("sync", "--update", tmp_path / "s", tmp_path / "t")
    assert (read(f"{tmp_path}/t/older"), read(f"{tmp_path}/t/newer")) == (b"s", b"t")
    assert tv.load_variable(tmp_path / "t/model", "w") == 1
    tvfs("sync", tmp_path / "s", tmp_path / "t")
    assert contents(f"{tmp_path}/t") == contents(f"{tmp_path}/s")


def test_a_file_that_is_being_written_anew_replaces_no_copy(tvfs, tmp_path, memory_root):
    make(f"{tmp_path}/s", {"last.pt": b"new"})
    make(memory_root, {"last.pt": b"ol"})

    def grow(operation, path):
        if operation == "append":
            with open(tmp_path / "s/last.pt", "ab") as file:
                file.write(b".")

    with hooked(grow) as view:
        result = tvfs("sync", tmp_path / "s", view(memory_root), status=1)
    assert "still being written" in result.stderr and contents(memory_root) == {"last.pt": b"ol"}


@pytest.mark.parametrize("size", [10, 5 << 20])
@pytest.mark.parametrize("flips", [1, 1000])
def test_a_damaged_download_is_fetched_again_and_never_moved(tvfs, tmp_path, size, flips):
    with far() as store:
        make("far://top", files := {"a": os.urandom(size)})
        left = iter(range(flips))
        store.flips = lambda: next(left, None) is not None
        tvfs("mv", "far://top/a", tmp_path, status=int(flips > 1))
        store.flips = lambda: False
        ends = contents(str(tmp_path)), contents("far://top")
    assert ends == ((files, {}) if flips == 1 else ({}, files))


def test_a_resumed_download_checks_the_part_that_it_kept(tvfs, tmp_path):
    def flip_and_then_stop():
        if store.reads > 14:
            raise errors.UnavailableError("outage")
        return store.reads == 2

    with far() as store:
        make("far://top", files := {"a": os.urandom(20 << 20)})
        store.flips = flip_and_then_stop
        assert "to resume" in tvfs("cp", "far://top/a", tmp_path, status=1).stderr
        store.flips = lambda: False
        tvfs("cp", "far://top/a", tmp_path)
    assert contents(str(tmp_path)) == files


def test_a_move_deletes_only_the_version_that_it_copied(tvfs, tmp_path, memory_root):
    make(str(tmp_path), {"s/a": b"A", "s/b": b"B"})
    os.link(tmp_path / "s/a", tmp_path / "s/twin")

    def change(operation, path):
        if operation.startswith("delete") and path.endswith("/b"):
            (tmp_path / "s/b").write_bytes(b"C")

    with hooked(change, str(tmp_path)) as view:
        assert "changed" in tvfs("mv", view(f"{tmp_path}/s"), memory_root, status=1).stderr
    assert contents(str(tmp_path)) == {"s/b": b"C"}


def test_an_encoded_object_is_downloaded_as_the_original(tmp_path):
    original = b"text " * 3_000_000
    with far() as store:
        make("far://top", {"a": gzip.compress(original) + gzip.compress(b"end")})
        store.encoding = "gzip"
        tv.transfer.sync("far://top", tmp_path)
        assert contents(str(tmp_path)) == {"a": original + b"end"}
        assert tv.transfer.sync("far://top", tmp_path).skipped == 1
        assert tv.transfer.diff(tmp_path, "far://top", checksum=True).ok
        make("far://top", {"a": gzip.compress(original)[:-9]})
        with pytest.raises(errors.DataLossError, match="gzip"):
            tv.transfer.sync("far://top", tmp_path)


class Caseless(FilesystemWrapper):
    def inner_path(self, path):
        return path.lower()


@pytest.mark.parametrize("command", ["mv", "cp -r", "sync"])
@pytest.mark.parametrize("twins", [("README", "readme"), ("A/x", "a/x")])
def test_two_names_that_are_one_file_are_refused(tvfs, memory_root, tmp_path, command, twins):
    files = {twins[0]: b"1", twins[1]: b"2"}
    make(memory_root, files | {"other": b"3"})
    with registered("caseless", lambda options: Caseless(MemoryFilesystem())):
        result = tvfs(*command.split(), f"{memory_root}/.", "caseless://t/", status=1)
        assert "one file with" in result.stderr and contents("caseless://t") == {"other": b"3"}
    assert contents(memory_root).items() >= files.items()
    tvfs(*command.split(), f"{memory_root}/.", tmp_path)
    assert contents(str(tmp_path)).items() >= files.items()


@pytest.mark.skipif(os.name != "posix", reason="needs permissions")
@pytest.mark.parametrize("command", ["cp -r", "sync"])
def test_private_folders_and_files_stay_private(tvfs, tmp_path, command):
    make(f"{tmp_path}/s", {"closed/open/key": b"k", "empty/": None, "token": b"t", "public": b"p"})
    make(f"{tmp_path}/t", {"public": b"old"})
    modes = {"s/closed": 0o700, "s/empty": 0o700, "s/token": 0o600, "t/public": 0o600}
    for name, mode in modes.items():
        (tmp_path / name).chmod(mode)
    tvfs(*command.split(), f"{tmp_path}/s/.", tmp_path / "t")
    for name, mode in modes.items():
        assert (tmp_path / "t" / name[2:]).stat().st_mode & 0o777 == mode, name


def test_diff_lists_what_differs_and_what_is_missing(tvfs, root, tmp_path):
    same = {"same": b"S", "d/large": bytes(9 << 20)}
    make(f"{tmp_path}/s", same | {"d/edited": b"1", "longer": b"1", "ours": b"", "x.tmp": b""})
    make(root, same | {"d/edited": b"2", "longer": b"12", "theirs": b""})
    result = tvfs("diff", tmp_path / "s", root, "--exclude", "*.tmp", "--json", status=1).json
    assert result == {
        "ok": False,
        "different": ["d/edited", "longer"],
        "only_in_first": ["ours"],
        "only_in_second": ["theirs"],
        "equal": 2,
        "failed": [],
    }
    assert "differs: longer" in tvfs("diff", tmp_path / "s", root, status=1).lines
    tvfs("diff", tmp_path / "s/same", f"{root}/same")
    tvfs("diff", tmp_path / "s/d/edited", f"{root}/d/edited", status=1)
    tvfs("diff", tmp_path / "s", f"{root}/missing", status=3)
    tvfs("sync", "--delete", tmp_path / "s", root)
    assert tvfs("diff", tmp_path / "s", root).lines == ["6 files equal"]


def test_the_functions_report_and_raise(tmp_path, memory_root):
    make(f"{tmp_path}/s", {"a": b"A", "d/b": b"BB"})
    calls = []
    copied = tv.transfer.copy(
        tmp_path / "s", memory_root, recursive=True, progress=lambda *done: calls.append(done)
    )
    assert copied.copied[1] == (f"{tmp_path}/s/d/b", f"{memory_root}/s/d/b", 2)
    assert (calls[0], calls[-1]) == ((0, 3), (3, 3))
    assert len(tv.transfer.remove(memory_root + "/s/*", recursive=True, dry_run=True).deleted) == 3
    with pytest.raises(FileNotFoundError) as raised:
        tv.transfer.move([tmp_path / "s/a", tmp_path / "s/none"], f"{memory_root}/t/")
    assert [each.size for each in raised.value.result.moved] == [1]
    assert tv.transfer.diff(tmp_path / "s", f"{memory_root}/s").only_in_second == ["a"]
    assert tv.transfer.sync(tmp_path / "s", f"{memory_root}/s", exclude="b").copied == []


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who has a file open")
def test_a_write_through_a_memory_map_is_copied(tmp_path):
    make(source := f"{tmp_path}/one", {"a": b"0"})
    with open(f"{source}/a", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        for value in b"12":
            mapped[0] = value
            tv.transfer.sync(source, f"{tmp_path}/two")
            assert contents(f"{tmp_path}/two") == {"a": bytes([value])}


def test_a_link_that_leads_nowhere_deletes_no_backup(tvfs, tmp_path):
    make(backup := f"{tmp_path}/backup", files := {"data/x": b"precious", "a": b"1"})
    make(source := f"{tmp_path}/source", {"a": b"1"})
    os.symlink("../unmounted", f"{source}/data")
    tvfs("sync", "--delete", source, backup, status=1)
    assert contents(backup) == files


def test_cat_fails_if_a_bit_flips_on_the_way(tvfs):
    with far() as store:
        make("far://top", {"a": b"content"})
        assert tvfs("cat", "far://top/a").stdout == "content"
        store.flips = lambda: True
        assert "checksum" in tvfs("cat", "far://top/a", status=1).output
