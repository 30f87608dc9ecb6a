import errno
import os
import random
from itertools import pairwise

import pytest

from tensorvfs import metrics
from tests.files.support import contents, hooked, make
from tests.servers.programs import BUCKET
from tests.support.minimal_plugins import PutFilesystem, RenameFilesystem, registered
from tests.support.stores import read

TREE = {"a": b"A", "d/b [1]?.txt": b"B", "d/e/größe": b"", "empty/": None}


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def test_a_tree_goes_round_every_scheme(tvfs, local_root, memory_root, s3_root, gcs_root):
    files = TREE | {"large": random.Random(0).randbytes((9 << 20) + 1)}
    make(local_root, under("start", files))
    stops = [
        f"{local_root}/start",
        *(f"{r}/t" for r in (s3_root, gcs_root, memory_root, local_root)),
    ]
    for source, target in pairwise(stops):
        assert "Copied 4 files (9.0 MiB)" in tvfs("cp", "-r", source, target).stdout
    assert contents(stops[-1]) == files


def test_where_a_file_goes(tvfs, root):
    make(root, {"a": b"A", "b": b"B", "d/": None})
    tvfs("cp", f"{root}/a", f"{root}/new/name")
    tvfs("cp", f"{root}/a", f"{root}/d")
    tvfs("cp", f"{root}/a", f"{root}/slash/")
    tvfs("cp", f"{root}/a", f"{root}/b", f"{root}/several")
    tvfs("cp", f"{root}/b", f"{root}/a")
    for target in ("a", "a/"):
        several = tvfs("cp", f"{root}/d/a", f"{root}/b", f"{root}/{target}", status=1)
        assert "must be a folder" in several.stderr
    copies = dict.fromkeys(["new/name", "d/a", "slash/a", "several/a"], b"A")
    assert contents(root) == copies | dict.fromkeys(["a", "b", "several/b"], b"B")


def test_where_a_folder_goes(tvfs, root):
    make(root, {"src/x/a": b"A", "into/": None, "merged/own": b"", "file": b""})
    tvfs("cp", "-r", f"{root}/src", f"{root}/fresh")
    tvfs("cp", "-r", f"{root}/src/", f"{root}/into")
    tvfs("cp", "-r", f"{root}/src/.", f"{root}/merged/.")
    tvfs("cp", f"{root}/s*/**", f"{root}/matched")
    assert "add -r" in tvfs("cp", f"{root}/src", f"{root}/no", status=1).stderr
    assert "cannot replace" in tvfs("cp", "-r", f"{root}/src", f"{root}/file", status=1).stderr
    folders = ["src", "fresh", "into/src", "merged", "matched/src"]
    assert contents(root) == {f"{each}/x/a": b"A" for each in folders} | {
        "merged/own": b"",
        "file": b"",
    }


def test_within_a_store_no_byte_comes_to_us(tvfs, s3_root, gcs_root):
    for root in (s3_root, gcs_root):
        make(root, {"a": b"A" * 1000})
        before = metrics.get("bytes_read"), metrics.get("bytes_written")
        tvfs("cp", f"{root}/a", f"{root}/b")
        assert (metrics.get("bytes_read"), metrics.get("bytes_written")) == before
        assert read(f"{root}/b") == b"A" * 1000


def test_no_clobber_exclude_and_dry_run(tvfs, root, memory_root):
    source, target = f"{memory_root}/src", f"{root}/dst"
    make(source, {"a": b"new", "b": b"new", "c.tmp": b""})
    make(target, {"a": b"old"})
    command = ["cp", "-rn", f"{source}/.", target, "--exclude", "*.tmp"]
    assert tvfs(*command, "--dry-run").lines == [
        f"would copy {source}/b -> {target}/b",
        "Would copy 1 file (3 B); 1 file skipped",
    ]
    assert contents(target) == {"a": b"old"}
    report = tvfs(*command, "--json").json
    assert report["copied"] == [{"uri": f"{source}/b", "target": f"{target}/b", "size": 3}]
    assert tvfs("cp", "-nq", f"{source}/a", f"{target}/a").output == ""
    assert contents(target) == {"a": b"old", "b": b"new"}


def test_standard_input_and_output(tvfs, root):
    content = bytes(range(256)) * 5000
    tvfs("cp", "-", f"{root}/d/a", stdin=content)
    tvfs("cp", "-n", "-", f"{root}/d/a", stdin=b"other")
    for name in ("-", "/dev/stdout"):
        assert tvfs("cp", f"{root}/d/a", name).stdout_bytes == content
    assert "needs a file's name" in tvfs("cp", "-", f"{root}/d", stdin=b"", status=1).stderr


@pytest.mark.parametrize("arguments", ["cp a", "cp - a b", "cp -r a -", "mv - a", "cp -j0 a b"])
def test_wrong_usage(tvfs, arguments):
    tvfs(*arguments.split(), status=2)


@pytest.mark.parametrize("command", ["cp -r", "mv"])
def test_overlaps_are_refused(tvfs, root, command):
    files = {"d/a": b"outer", "d/d/a": b"inner", "e/a": b"other"}
    make(root, files)
    for source, target, reason in [
        ("d", "d/d", "into itself"),
        ("d/", "d/new/deeper", "into itself"),
        ("d/a", "d", "the same"),
        ("d", "", "the same"),
        ("d/.", "", "would replace it"),
    ]:
        result = tvfs(*command.split(), f"{root}/{source}", f"{root}/{target}", status=1)
        assert reason in result.stderr
    assert contents(root) == files
    twice = tvfs(*command.split(), f"{root}/d/a", f"{root}/e/a", f"{root}/both", status=1)
    assert "same target" in twice.stderr
    assert (read(f"{root}/both/a"), read(f"{root}/e/a")) == (b"outer", b"other")


@pytest.mark.parametrize("command", ["cp -r", "sync", "mv"])
@pytest.mark.parametrize("store", ["s3", "gcs"])
def test_no_key_leads_out_of_the_target(tvfs, request, tmp_path, store, command):
    root, server = (request.getfixturevalue(f"{store}_{part}") for part in ("root", "server"))
    for key in ("../../x", "a/../../y", "/z", "good"):
        server.put(BUCKET, f"{root.rpartition('/')[2]}/{key}", b"data")
    result = tvfs(*command.split(), root, tmp_path / "one/two/target", "--json", status=1)
    assert len(result.json["failed"]) == 3
    tvfs("cp", f"{root}/**", tmp_path / "one/two/target", status=1)
    assert [each for each in tmp_path.rglob("*") if each.is_file()] == [
        tmp_path / "one/two/target/good"
    ]


def test_a_full_disk_fails_one_file_and_keeps_its_old_content(tvfs, local_root, memory_root):
    make(memory_root, {"a": b"A", "large": bytes(2 << 20), "z": b"Z"})
    make(local_root, {"large": b"old"})
    appends = []

    def fill_up(operation, path):
        if operation == "append" and path.endswith("large"):
            appends.append(path)
            if len(appends) > 1:
                raise OSError(errno.ENOSPC, "No space left on device")

    with hooked(fill_up, "/") as view:
        result = tvfs("cp", "-r", f"{memory_root}/.", view(local_root), status=1)
    assert "No space left" in result.stderr
    assert result.stderr.endswith(f"1 failed: {memory_root}/large\n")
    assert contents(local_root) == {"a": b"A", "large": b"old", "z": b"Z"}


def test_one_cause_is_not_repeated_for_every_file(tvfs, memory_root, gcs_server):
    make(memory_root, {f"{number:02d}": b"" for number in range(30)})
    *errors, summary = tvfs("sync", memory_root, "gs://absent/d", status=1).stderr.splitlines()
    assert len(errors) == 10 and "does not exist" in errors[0]
    assert "30 failed" in summary and "20 more" in summary


def test_links_are_followed_but_not_round_a_loop(tvfs, local_root, root):
    source = f"{local_root}/src"
    make(local_root, {"src/d/a": b"A", "outside/b": b"B"})
    links = {
        "src/d/up": "..",
        "src/d/above": "../..",
        "src/out": "../outside",
        "outside/back": "../src/d",
        "src/file": "d/a",
        "src/dangling": "nowhere",
    }
    for name, destination in links.items():
        os.symlink(destination, f"{local_root}/{name}")
    result = tvfs("cp", "-r", source, f"{root}/dst", "--json", status=1)
    assert [each["uri"] for each in result.json["failed"]] == [f"{source}/dangling"]
    assert len(result.json["warnings"]) == 4
    assert contents(f"{root}/dst") == {"d/a": b"A", "file": b"A", "out/b": b"B", "out/back/a": b"A"}


def test_odd_local_files_fail_alone(tvfs, local_root, root):
    make(local_root, {"src/good": b"G"})
    os.mkfifo(f"{local_root}/src/pipe")
    assert "pipe" in tvfs("cp", "-r", f"{local_root}/src", f"{root}/dst", status=1).stderr
    assert contents(f"{root}/dst") == {"good": b"G"}


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="needs names that are not UTF-8")
def test_a_name_that_a_store_cannot_hold_fails_alone(tvfs, local_root, s3_root):
    make(local_root, {"good": b"G", os.fsdecode(b"caf\xe9"): b""})
    assert "caf\\udce9" in tvfs("sync", local_root, s3_root, status=1).stderr
    assert contents(s3_root) == {"good": b"G"}


def test_a_local_copy_keeps_permissions(tvfs, local_root):
    make(local_root, {"tool": b"#!/bin/sh"})
    os.chmod(f"{local_root}/tool", 0o700)
    tvfs("cp", f"{local_root}/tool", f"{local_root}/copy")
    assert os.stat(f"{local_root}/copy").st_mode & 0o777 == 0o700


@pytest.mark.parametrize("plugin", [PutFilesystem, RenameFilesystem])
def test_a_minimal_plugin_is_enough(tvfs, plugin, local_root, memory_root):
    files = {"a": b"A", "d/b": b"B"}
    make(f"{memory_root}/src", files)
    with registered("least", plugin):
        there = f"least://{local_root}"
        tvfs("sync", f"{memory_root}/src", f"{there}/one")
        tvfs("cp", "-r", f"{there}/one", f"{there}/two")
        tvfs("mv", f"{there}/two", f"{there}/three")
        tvfs("rm", "-r", f"{there}/one")
        assert tvfs("ls", there).lines == ["three/"]
        tvfs("mv", f"{there}/three", f"{memory_root}/back")
    assert contents(f"{memory_root}/back") == files


def test_a_folder_in_place_of_a_file_is_named(tvfs, local_root):
    make(local_root, {"s/x": b"file", "t/x/kept": b""})
    result = tvfs("cp", "-r", f"{local_root}/s/.", f"{local_root}/t", status=1)
    assert f"{local_root}/t/x: a folder is in the way" in result.stderr
