"""What only the local disk has: links, permissions, devices, fsync and other processes."""

import errno
import multiprocessing
import os
import stat
from types import SimpleNamespace

import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.filesystem_api import CopyDetails
from tensorvfs.plugins.local import system

pytestmark = pytest.mark.skipif(os.name != "posix", reason="these need links and modes")


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "file").write_bytes(b"precious")
    return tv.resolve(".")[0]


@pytest.fixture
def events(monkeypatch):
    """Each fsync and rename, in order."""
    events = []
    replace = os.replace

    def note_sync(descriptor):
        events.append("directory" if stat.S_ISDIR(os.fstat(descriptor).st_mode) else "file")

    monkeypatch.setattr(os, "fsync", note_sync)
    monkeypatch.setattr(os, "replace", lambda *ends: (events.append("rename"), replace(*ends))[1])
    return events


def content(path="folder/file"):
    with open(path, "rb") as file:
        return file.read()


@pytest.mark.parametrize(
    ("uri", "path"),
    [
        ("file:///a//b/./c/", "/a/b/c"),
        ("file://localhost/a", "/a"),
        ("file:///a%20b?c#d", "/a%20b?c#d"),
        ("a/../b", "b"),
        ("//a", "/a"),
        (b"caf\xe9", "caf\udce9"),
    ],
)
def test_names_are_cleaned_and_otherwise_literal(uri, path):
    assert tv.resolve(uri)[1] == path


@pytest.mark.parametrize("uri", ["file://relative/path", "a\0b"])
def test_ambiguous_names_are_refused(uri):
    with pytest.raises(errors.InvalidArgumentError):
        tv.resolve(uri)


def test_sync_stores_the_bytes_and_then_the_name(disk, events):
    with disk.new_writable_file("new") as file:
        file.append(b"1")
        file.flush()
        assert events == []
        file.sync()
        file.sync()
    assert events == ["file", "directory", "file"]


def test_a_synced_atomic_file_is_stored_before_its_rename_and_named_after(disk, events):
    with disk.new_atomic_file("new") as file:
        file.sync()
        file.append(b"after the sync")
        events.clear()
    assert events == ["file", "rename", "directory"]


def test_an_atomic_write_keeps_links_and_permissions(disk):
    os.chmod("folder/file", 0o640)
    os.symlink("folder/file", "link")
    with disk.new_atomic_file("link") as file:
        file.append(b"new")
    assert (os.path.islink("link"), content()) == (True, b"new")
    assert stat.S_IMODE(os.stat("folder/file").st_mode) == 0o640


@pytest.mark.parametrize("on_token", [None, lambda token: None], ids=["plain", "resumable"])
@pytest.mark.parametrize("if_absent", [False, True])
def test_a_copy_appears_with_its_sources_time_and_tells_its_version(disk, on_token, if_absent):
    details = CopyDetails(original_mtime_nsec=10**18, on_token=on_token, if_absent=if_absent)
    with disk.start_copy("copy", details) as file:
        file.append(b"new")
        file.stage()
    assert file.published == disk.stat("copy")
    assert file.published.mtime_nsec == 10**18


def test_a_writer_never_takes_a_rivals_file_for_what_it_published(disk, monkeypatch):
    def replace_and_be_replaced(staging, target):
        os.replace(staging, target)
        os.replace("folder/file", target)

    monkeypatch.setattr(system, "replace", replace_and_be_replaced)
    with disk.new_atomic_file("copy") as file:
        file.append(b"precious")
    assert file.published is None


def test_trees_are_scanned_and_deleted_without_entering_links(disk):
    os.mkdir("tree")
    for name, target in (("out", "../folder"), ("dangling", "nowhere"), ("loop", "loop")):
        os.symlink(target, f"tree/{name}")
    found = {name: each.is_symlink for name, each in disk.scan("tree", recursive=True)}
    assert found == {"out": True, "dangling": True, "loop": True}
    disk.delete_recursively("tree")
    assert (os.listdir(), content()) == (["folder"], b"precious")


def test_a_junction_of_windows_is_a_link_and_is_not_entered(disk, monkeypatch):
    def lstat_as_on_windows(path, lstat=os.lstat):
        found = lstat(path)
        if not stat.S_ISLNK(found.st_mode):
            return found
        fields = {name: getattr(found, name) for name in dir(found) if name.startswith("st_")}
        return SimpleNamespace(**fields | {"st_mode": stat.S_IFDIR, "st_reparse_tag": 0xA0000003})

    os.mkdir("tree")
    for name in ("tree/junction", "junction"):
        os.symlink(os.path.abspath("folder"), name)
    monkeypatch.setattr(os, "lstat", lstat_as_on_windows)
    assert disk.stat("junction").is_symlink
    disk.delete_recursively("tree")
    disk.delete_recursively("junction")
    assert (os.listdir(), content()) == (["folder"], b"precious")


def test_a_file_survives_a_copy_or_rename_onto_another_of_its_names(disk):
    os.symlink("folder/file", "soft")
    os.link("folder/file", "hard")
    disk.copy_file("soft", "folder/file")
    disk.copy_file("folder/file", "hard")
    with pytest.raises(errors.InvalidArgumentError):
        disk.rename_file("soft", "folder/file")
    assert content() == content("hard") == b"precious"


def test_the_parent_of_a_link_is_the_systems(disk):
    os.mkdir("folder/inner")
    os.symlink("folder/inner", "link")
    assert disk.get_file_size(tv.resolve("link/../file")[1]) == 8


def test_an_open_file_sees_appends_and_outlives_a_replacement(disk):
    with disk.new_random_access_file("folder/file") as reader:
        with disk.new_appendable_file("folder/file") as file:
            file.append(b"!")
        disk.new_atomic_file("folder/file").close()
        assert reader.read(0, 9) == b"precious!"


def test_offsets_past_4_gib_work(disk):
    with open("sparse", "wb") as file:
        file.seek(5 << 30)
        file.write(b"far")
    with disk.new_random_access_file("sparse") as file:
        assert file.read(5 << 30, 3) == b"far"
        assert file.read_into(1 << 70, bytearray(1)) == 0
    with disk.new_read_only_memory_region_from_file("sparse") as region:  # Mapped, so not read.
        assert region.data()[-3:] == b"far"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_a_full_disk_is_resource_exhausted(disk):
    with pytest.raises(errors.ResourceExhaustedError), disk.new_writable_file("/dev/full") as file:
        file.append(b"1")


@pytest.mark.timeout(20)
def test_a_pipe_is_refused_and_does_not_block(disk):
    os.mkfifo("pipe")
    with pytest.raises(errors.FailedPreconditionError, match="pipe"):
        disk.new_random_access_file("pipe")
    with pytest.raises(errors.FailedPreconditionError, match="pipe"):
        disk.copy_file("pipe", "copy")


def test_a_rename_crosses_devices(disk, monkeypatch):
    replace = os.replace

    def within_a_folder(source, target):
        if os.path.dirname(os.path.abspath(source)) != os.path.dirname(os.path.abspath(target)):
            raise OSError(errno.EXDEV, "cross-device link")
        replace(source, target)

    monkeypatch.setattr(os, "replace", within_a_folder)
    disk.rename_file("folder/file", "moved")
    assert (os.listdir("folder"), content("moved")) == ([], b"precious")


def _count_up(path, times):
    disk, _ = tv.resolve(path)
    while times:
        with disk.new_random_access_file(path) as reader:
            found = reader.stat()
            number = int(reader.read(0, found.length))
        try:
            with disk.new_atomic_file(path, if_version=found.version) as file:
                file.append(b"%d" % (number + 1))
        except errors.AbortedError:
            continue
        times -= 1


def test_processes_lose_no_conditional_update(tmp_path):
    (tmp_path / "counter").write_text("0")
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.starmap(_count_up, [(str(tmp_path / "counter"), 300)] * 2)
    assert (tmp_path / "counter").read_text() == "600"


@pytest.mark.parametrize(("command", "is_early"), [("copy", False), ("move", True)])
def test_only_a_download_that_will_be_synced_is_stored_early(
    tmp_path, monkeypatch, command, is_early
):
    started = []
    monkeypatch.setattr(system, "start_writeback", lambda *arguments: started.append(arguments))
    with tv.open(source := f"memory://large-to-{command}", "wb") as file:
        file.write(bytes(9 << 20))
    getattr(tv.transfer, command)(source, tmp_path / "large")
    assert (tmp_path / "large").stat().st_size == 9 << 20
    assert bool(started) == is_early
