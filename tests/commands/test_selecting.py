"""``rm`` with filters, and ``find`` with dates."""

import os
import time
from datetime import UTC, datetime

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs.plugins.local import LocalFilesystem
from tests.support.stores import write

NAMES = ["a.log", "a.txt", "best/b.log", "best/b.txt", "old/deep/c.log"]


@pytest.mark.parametrize(
    "filters",
    [
        ["--include", "*.log"],
        ["--include", "*.log", "--exclude", "best/"],
        ["--exclude", "*.log", "--exclude", "!b.log"],
        ["--include", "old"],
        ["--exclude", "/a.txt"],
        ["--include", "nothing"],
    ],
)
@pytest.mark.parametrize("named", ["/top", "/top/*", "/t*"])
@pytest.mark.parametrize("store", ["local", "s3"])
def test_rm_deletes_what_cp_would_copy(store, named, filters, request, tvfs, tmp_path):
    root = request.getfixturevalue(f"{store}_root")
    for name in NAMES:
        write(f"{root}/top/{name}", b"x")
    every = set(tvfs("find", root, "--type", "f").lines)
    copy = tvfs("cp", "-r", root + named, tmp_path / "copy", *filters, "--dry-run", "--json").json
    taken = {each["uri"] for each in copy["copied"]}
    assert taken != every
    plan = tvfs("rm", "-r", root + named, *filters, "--dry-run", "--json").json["deleted"]
    assert {each["uri"] for each in plan if each["size"]} == taken
    assert set(tvfs("find", root, "--type", "f").lines) == every
    tvfs("rm", "-r", "-q", root + named, *filters)
    assert set(tvfs("find", root, "--type", "f").lines) == every - taken


def test_rm_takes_only_the_folders_that_are_asked_for(tmp_path, tvfs):
    for name in NAMES:
        write(f"{tmp_path}/top/{name}", b"x")
    top = tmp_path / "top"
    (top / "link").symlink_to(top / "best")
    assert "is empty" in tvfs("rm", "-r", top, "--exclude", "", status=1).stderr
    tv.transfer.remove(top, recursive=True, include="*.log")
    assert (top / "old/deep").is_dir() and (top / "link").is_symlink()
    tv.transfer.remove(top, recursive=True, exclude="best")
    assert [each.name for each in top.rglob("*")] == ["best", "b.txt"]
    tv.transfer.remove(top, recursive=True, exclude="nothing")
    assert not top.exists()


@pytest.fixture
def tokyo(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


def test_find_takes_dates_in_local_time_or_with_a_zone(tmp_path, tvfs, tokyo):
    for hour in (10, 16):
        (file := tmp_path / str(hour)).touch()
        os.utime(file, (datetime(2025, 2, 28, hour, tzinfo=UTC).timestamp(),) * 2)

    def found(*flags):
        return [each["name"] for each in tvfs("find", tmp_path, "--json", *flags).json]

    for text in (
        "2025-03-01",
        "2025-03-01 01:00",
        "2025-02-28T16:00Z",
        "2025-02-28 11:00:00 -0500",
    ):
        assert (found("--older-than", text), found("--newer-than", text)) == (["10"], ["16"])
    assert (found("--older-than", "1d"), found("--newer-than", "1d")) == (["10", "16"], [])
    for text in ("03/01/2025", "2025-13-01", "7", "9" * 400 + "d"):
        assert "neither an age" in tvfs("find", tmp_path, "--newer-than", text, status=2).stderr


@pytest.mark.parametrize("name", ["ckpt-3", "model.safetensors"])
@pytest.mark.parametrize(
    "command", ["rm -r run", "rm run/*", "rm -r r*", "sync --delete --max-delete 9 empty run"]
)
def test_excluding_a_checkpoints_name_keeps_its_files(tmp_path, tvfs, monkeypatch, command, name):
    monkeypatch.chdir(tmp_path)
    os.mkdir("empty")
    tensors = {"a": np.ones(4), "b": np.ones(4)}
    tv.save_checkpoint(f"run/{name}", tensors, max_shard_size=32)
    kept = set(os.listdir("run"))
    tv.save_checkpoint("run/ckpt-30", tensors)
    refused = tvfs(*command.split(), "--exclude", tmp_path / "run" / name, status=1)
    assert "a filter starts inside" in refused.stderr and set(os.listdir("run")) > kept
    tvfs(*command.split(), "--exclude", name)
    assert set(os.listdir("run")) == kept


@pytest.mark.parametrize("suffix", ["", ".safetensors"])
def test_find_selects_a_checkpoint_whole_by_the_time_of_its_manifest(tmp_path, tvfs, suffix):
    """An incremental save links old shards, and any save may straddle the time that is given."""
    run, saved = tmp_path / "run", {}
    for name in ("old", "new"):
        tensors = {"a": np.ones(4), "b": np.ones(4)}
        tv.save_checkpoint(run / f"{name}{suffix}", tensors, max_shard_size=32)
        if not suffix:
            (run / f"{name}.meta").touch()
        saved[name] = {each.name for each in run.glob(f"{name}*")}
    (run / "notes").mkdir()
    (run / "notes" / "a.txt").touch()
    (run / "stray.safetensors").touch()
    for file in run.rglob("*"):
        if not (file.name.startswith("new") and "index" in file.name):
            os.utime(file, (10**9, 10**9))

    def found(*arguments):
        return {each["name"] for each in tvfs("find", *arguments, "--type", "f", "--json").json}

    assert found(tmp_path, "--older-than", "1d") == saved["old"] | {"a.txt", "stray.safetensors"}
    assert found(tmp_path, "--newer-than", "1d") == saved["new"]
    assert found(f"{run}/new*-of-*", "--older-than", "1d") == set()


def test_find_selects_no_shard_whose_manifest_it_cannot_read(tmp_path, tvfs, monkeypatch):
    def deny(self, path):
        raise PermissionError("denied")

    tv.save_checkpoint(tmp_path / "ckpt", {"a": np.ones(4)})
    os.utime(tmp_path / "ckpt.data-00000-of-00001", (10**9, 10**9))
    monkeypatch.setattr(LocalFilesystem, "new_random_access_file", deny)
    result = tvfs("find", tmp_path, "--older-than", "1d", status=1)
    assert not result.stdout and "denied" in result.stderr


@pytest.mark.parametrize(
    ("name", "pattern"),
    [("ckpt-3", "ckpt-3"), ("ckpt-3", "ckpt-?"), ("model.safetensors", "model.safetensors")],
)
@pytest.mark.parametrize("flag", ["--include", "--exclude"])
@pytest.mark.parametrize("command", ["cp -r run t", "cp run/* t/", "sync run t", "rm -r run"])
def test_a_checkpoints_name_stands_for_its_files(
    tmp_path, tvfs, monkeypatch, command, flag, name, pattern
):
    monkeypatch.chdir(tmp_path)
    tv.save_checkpoint(f"run/{name}", {"a": np.ones(4), "b": np.ones(4)}, max_shard_size=32)
    named = set(os.listdir("run"))
    tv.save_checkpoint("run/ckpt-30", {"a": np.ones(4)})
    for other in ("ckpt-4.index", "ckpt-4.meta"):  # These are no checkpoint's.
        (tmp_path / "run" / other).write_text("text")
    before = set(os.listdir("run"))
    tvfs(*command.split(), flag, pattern)
    chosen = before - set(os.listdir("run")) if "rm" in command else set(os.listdir("t"))
    assert chosen == (named if flag == "--include" else before - named)
    if "sync" in command:
        tvfs("diff", "run", "t", flag, pattern)
