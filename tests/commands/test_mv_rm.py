"""mv, rm and mkdir."""

import os

import pytest

import tensorvfs as tv
from tensorvfs.plugins.memory import MemoryFilesystem
from tensorvfs.transfer import executor
from tests.files.support import contents, hooked, make
from tests.support.minimal_plugins import registered
from tests.support.stores import write

TREE = {"a": b"A", "d/b": b"B", "d/empty/": None}


def test_mv_within_a_filesystem(tvfs, root):
    make(f"{root}/src", TREE)
    make(root, {"file": b"F", "into/moved/own": b"O"})
    assert "would move" in tvfs("mv", "--dry-run", f"{root}/src", f"{root}/moved").stdout
    tvfs("mv", f"{root}/src", f"{root}/moved")
    assert contents(f"{root}/moved") == TREE
    tvfs("mv", f"{root}/moved/", f"{root}/file", f"{root}/into")
    merged = {f"into/moved/{name}": content for name, content in (TREE | {"own": b"O"}).items()}
    assert contents(root) == merged | {"into/file": b"F"}


def test_mv_between_filesystems(tvfs, root):
    make(f"{root}/src", TREE)
    with registered("other", MemoryFilesystem):
        tvfs("mv", f"{root}/src", "other://t")
        assert (contents(root), contents("other://t")) == ({}, TREE)
        tvfs("mv", "other://t", f"{root}/back")
        assert tv.gfile.listdir("other://") == []
    assert contents(f"{root}/back") == TREE


def test_mv_no_clobber_keeps_both(tvfs, root):
    make(root, {"src/d/a": b"new", "src/e/b": b"B", "dst/d/a": b"old"})
    tvfs("mv", "-n", f"{root}/src/.", f"{root}/dst")
    assert contents(root) == {"src/d/a": b"new", "dst/d/a": b"old", "dst/e/b": b"B"}


def test_mv_deletes_only_what_is_durable_and_unchanged(tvfs, local_root, memory_root):
    make(f"{local_root}/src", {"good": b"G", "d/unsynced": b"U", "changing": b"old"})

    def interfere(operation, path):
        if operation == "sync" and path.endswith("unsynced"):
            raise OSError("the disk failed")
        if operation == "close" and path.endswith("changing"):
            write(f"{local_root}/src/changing", b"newer")

    with hooked(interfere) as view:
        result = tvfs("mv", f"{local_root}/src", view(f"{memory_root}/dst"), status=1)
    assert "2 failed" in result.stderr
    assert contents(f"{local_root}/src") == {"d/unsynced": b"U", "changing": b"newer"}
    assert contents(f"{memory_root}/dst")["good"] == b"G"


def test_mv_onto_another_name_for_itself_loses_nothing(tvfs, root):
    make(root, {"d/a": b"A"})
    with hooked(lambda operation, path: None, root) as view:
        for source, target in [("d/a", "d/a"), ("d", "")]:
            result = tvfs("mv", f"{root}/{source}", view(f"{root}/{target}"), status=1)
            assert "another name" in result.stderr
    assert contents(root) == {"d/a": b"A"}


def test_mv_deletes_links_and_never_what_they_lead_to(tvfs, local_root, memory_root):
    make(local_root, {"src/z": b"Z", "outside/b": b"B"})
    for name, destination in {"src/a": "z", "src/out": "../outside", "top": "outside"}.items():
        os.symlink(destination, f"{local_root}/{name}")
    tvfs("mv", f"{local_root}/src", f"{local_root}/top", memory_root)
    assert contents(memory_root) == {"src/a": b"Z", "src/z": b"Z", "src/out/b": b"B", "top/b": b"B"}
    assert contents(local_root) == {"outside/b": b"B"}


def test_rm(tvfs, root):
    files = {"a.tmp": b"", "k[1]": b"", "k1": b"", "d/b.tmp": b"", "d/e/c": b"C", "dd": b""}
    make(root, files)
    assert tvfs("rm", "-r", "--dry-run", f"{root}/d/e").lines == [
        f"would delete {root}/d/e/c",
        f"would delete {root}/d/e",
        "Would delete 1 file (1 B) and 1 folder",
    ]
    tvfs("rm", "--dry-run", f"{root}/**")
    assert "add -r" in tvfs("rm", f"{root}/d", status=1).stderr
    assert "refusing" in tvfs("rm", "-r", f"{root}/d/..", status=1).stderr
    tvfs("rm", "-f", f"{root}/missing", f"{root}/*.none")
    assert contents(root) == files

    tvfs("rm", f"{root}/missing", f"{root}/k[1]", f"{root}/**/*.tmp", status=1)
    assert set(contents(root)) == {"k1", "d/e/c", "dd"}
    tvfs("rm", "-r", f"{root}/d")
    assert set(contents(root)) == {"k1", "dd"}


def test_rm_takes_a_link_and_leaves_its_target(tvfs, local_root):
    make(local_root, {"kept/a": b"A", "d/": None})
    for name, destination in {"d/inner": "../kept", "link": "kept", "dangling": "none"}.items():
        os.symlink(destination, f"{local_root}/{name}")
    tvfs("rm", "-r", *(f"{local_root}/{name}" for name in ("d", "link/", "dangling")))
    assert contents(local_root) == {"kept/a": b"A"}


def test_a_root_needs_an_explicit_flag(tvfs):
    with registered("other", MemoryFilesystem):
        make("other://d", {"a": b"A"})
        assert "--no-preserve-root" in tvfs("rm", "-rf", "other://", status=1).stderr
        tvfs("mv", "other://", "memory://never", status=1)
        assert tv.gfile.exists("other://d/a")
        tvfs("rm", "-r", "--no-preserve-root", "other://")
        assert tv.gfile.listdir("other://") == []


@pytest.mark.parametrize(("store", "scheme"), [("s3", "s3"), ("gcs", "gs")])
def test_a_bucket_needs_an_explicit_flag(tvfs, request, store, scheme):
    request.getfixturevalue(f"{store}_server").create_bucket("to-empty")
    bucket = f"{scheme}://to-empty"
    make(bucket, {"d/a": b"A"})
    for spelling in (bucket, f"{bucket}/"):
        assert "whole bucket" in tvfs("rm", "-rf", spelling, status=1).stderr
    assert contents(bucket) == {"d/a": b"A"}
    tvfs("rm", "-r", "--no-preserve-root", bucket)
    assert tv.gfile.listdir(bucket) == []


def test_mkdir(tvfs, root):
    tvfs("mkdir", f"{root}/a")
    tvfs("mkdir", f"{root}/a", f"{root}/b", status=1)
    tvfs("mkdir", "-p", f"{root}/a", f"{root}/c/d")
    assert contents(root) == dict.fromkeys(["a/", "b/", "c/d/"])


@pytest.mark.parametrize("target", ["b", "d/a"])
def test_mv_onto_a_hard_link_of_itself_removes_the_source(tvfs, local_root, target):
    make(local_root, {"a": b"A", "d/other": b""})
    os.link(f"{local_root}/a", f"{local_root}/{target}")
    tv.gfile.rename(f"{local_root}/a", f"{local_root}/a", overwrite=True)
    tvfs("mv", f"{local_root}/a", f"{local_root}/{target}")
    assert contents(local_root) == {target: b"A", "d/other": b""}


def test_a_folder_that_only_seems_empty_says_why(tvfs, local_root, memory_root):
    make(local_root, {"d/a": b"A"})
    with tv.open(f"{local_root}/d/b", "w", atomic=True):
        assert "unfinished write" in tvfs("mv", f"{local_root}/d", memory_root, status=1).stderr
    assert contents(local_root) == {"d/b": b""}


@pytest.mark.parametrize("pattern", ["*.{pt,json}", "run/last.pt", "FOLDER/last.pt"])
def test_rm_refuses_a_filter_that_could_not_keep_what_it_means(tvfs, tmp_path, pattern):
    (run := tmp_path / "run").mkdir()
    (run / "last.pt").touch()
    result = tvfs("rm", "-r", run, "--exclude", pattern.replace("FOLDER", str(run)), status=None)
    assert result.exit_code and "a filter " in result.stderr and (run / "last.pt").exists()


@pytest.mark.parametrize("written", ["new", "old", "unfinished"])
def test_moving_a_folder_that_is_being_written_says_so(
    tvfs, local_root, memory_root, monkeypatch, written
):
    make(local_root, {"run/old": b"1"})
    delete, writers = executor._delete_moved_sources, []

    def write_first(*arguments):
        writers.append(file := tv.open(f"{local_root}/run/{written}", "wb", atomic=True))
        file.write(b"22")
        file.flush() if written == "unfinished" else file.close()
        delete(*arguments)

    monkeypatch.setattr(executor, "_delete_moved_sources", write_first)
    message = tvfs("mv", f"{local_root}/run", memory_root, status=1).stderr
    writers[0].close()
    assert "still writing there" in message and "not empty" not in message
    assert contents(local_root)[f"run/{written}"] == b"22"
