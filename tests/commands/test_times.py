"""The time that a copy bears, and --preserve against rclone."""

import os
import shutil
import subprocess

import pytest

import tensorvfs as tv
from tensorvfs import metrics
from tensorvfs.plugins.object_store import attributes
from tests.commands.test_model_backups import model
from tests.files.support import contents, make

LONG_AGO = 1_234_567_890_123_456_789
FILES = {"small": b"one", "d/large": bytes(9 << 20), "empty": b""}


@pytest.fixture(params=["s3", "gcs"])
def store(request):
    return request.getfixturevalue(f"{request.param}_root")


@pytest.fixture
def source(tmp_path):
    make(f"{tmp_path}/source", FILES)
    for name in FILES:
        os.utime(tmp_path / "source" / name, ns=(LONG_AGO, LONG_AGO))
    return tmp_path / "source"


def times(folder):
    return {os.stat(f"{folder}/{name}").st_mtime_ns for name in FILES}


@pytest.mark.parametrize("command", ["sync", "cp -r"])
def test_a_download_synced_straight_back_sends_nothing(tvfs, store, tmp_path, command):
    make(store, {"a": b"A", "empty": b""})
    tvfs(*command.split(), store, tmp_path / "down")
    assert (tmp_path / "down/a").stat().st_mtime_ns == tv.gfile.stat(f"{store}/a").mtime_nsec
    before = metrics.get("bytes_written")
    assert tvfs("sync", tmp_path / "down", store, "--json").json["copied"] == []
    assert metrics.get("bytes_written") == before
    make(f"{tmp_path}/down", {"a": b"B"})
    tvfs("sync", tmp_path / "down", store)
    assert contents(store)["a"] == b"B"


def test_on_disk_cp_keeps_times_only_if_asked(tvfs, source, tmp_path):
    for number, command in enumerate(["cp -r", "cp -r --preserve", "sync"]):
        tvfs(*command.split(), source, tmp_path / str(number))
        assert (LONG_AGO in times(tmp_path / str(number))) == (command != "cp -r")


def test_preserve_goes_through_every_store(tvfs, source, s3_root, gcs_root, tmp_path):
    stops = [
        source,
        f"{s3_root}/a",
        f"{s3_root}/b",
        f"{gcs_root}/a",
        f"{gcs_root}/b",
        tmp_path / "t",
    ]
    for number in range(len(stops) - 1):
        command = ["sync"] if number % 2 else ["cp", "-r"]
        tvfs(*command, "--preserve", *stops[number : number + 2])
    assert times(stops[-1]) == {LONG_AGO}
    before = metrics.get("bytes_read")
    for one, other in [(0, 1), (2, 3), (4, 5), (5, 4)]:
        assert "Nothing to do" in tvfs("sync", "--preserve", stops[one], stops[other]).stdout
    assert metrics.get("bytes_read") == before


def test_preserve_sees_an_older_file_of_the_same_size(tvfs, store, tmp_path):
    for content, time in [(b"one", LONG_AGO), (b"two", LONG_AGO - 10**12)]:
        make(f"{tmp_path}/s", {"a": content})
        os.utime(tmp_path / "s/a", ns=(time, time))
        tvfs("sync", "--preserve", tmp_path / "s", store)
        assert contents(store) == {"a": content}


def test_preserve_replaces_an_object_that_has_no_time_of_its_own(tvfs, store, tmp_path):
    make(store, {"a": b"new"})
    make(f"{tmp_path}/s", {"a": b"old"})
    os.utime(tmp_path / "s/a", ns=(LONG_AGO, LONG_AGO))
    tvfs("sync", "--preserve", tmp_path / "s", store)
    assert contents(store) == {"a": b"old"}
    assert "Nothing to do" in tvfs("sync", "--preserve", tmp_path / "s", store).stdout


def test_a_copy_on_disk_rolls_back_to_an_older_source(tvfs, tmp_path):
    for name, time in [("new", LONG_AGO), ("old", LONG_AGO - 10**10)]:
        make(f"{tmp_path}/{name}", {"weights": name.encode()})
        os.utime(tmp_path / name / "weights", ns=(time, time))
    tvfs("sync", tmp_path / "new", tmp_path / "t")
    tvfs("sync", tmp_path / "old", tmp_path / "t")
    assert contents(f"{tmp_path}/t") == {"weights": b"old"}


@pytest.mark.skipif(not shutil.which("rclone"), reason="rclone is not on PATH")
def test_rclone_agrees(tvfs, source, minio_root, minio_server, tmp_path):
    def rclone(*arguments):
        options = [f"--s3-endpoint={minio_server.endpoint}", "--s3-provider=Minio", "--s3-env-auth"]
        words = [str(each).replace("s3://", ":s3:") for each in arguments]
        subprocess.run(["rclone", "--config=", "-q", *options, *words], check=True, timeout=60)

    tvfs("sync", "--preserve", source, f"{minio_root}/ours")
    rclone("copy", f"{minio_root}/ours", tmp_path / "by-rclone")
    rclone("copy", source, f"{minio_root}/theirs")
    assert "Nothing to do" in tvfs("sync", "--preserve", source, f"{minio_root}/theirs").stdout
    tvfs("sync", "--preserve", f"{minio_root}/theirs", tmp_path / "by-us")
    assert times(tmp_path / "by-rclone") == times(tmp_path / "by-us") == {LONG_AGO}


@pytest.mark.parametrize(
    ("time", "seconds", "date"),
    [
        (LONG_AGO, "1234567890.123456789", "2009-02-14T00:31:30.123456789+01:00"),
        (10**18, "1000000000", "2001-09-09T01:46:40Z"),
        (-(10**9) - 250_000_000, "-1.25", "1969-12-31T23:59:58.75Z"),
    ],
)
def test_the_stored_forms(time, seconds, date):
    assert (attributes.format_seconds(time), attributes.parse_seconds(seconds)) == (seconds, time)
    assert attributes.parse_rfc3339(date) == time
    assert attributes.parse_rfc3339(attributes.format_rfc3339(time)) == time


@pytest.mark.parametrize("text", ["", "yesterday", "1e999", "NaN", "9" * 30, "2001-09-09T01:46:40"])
def test_other_metadata_is_no_time(text):
    assert attributes.parse_seconds(text) is attributes.parse_rfc3339(text) is None


def test_update_goes_by_the_times_that_were_preserved(tvfs, store, tmp_path):
    for step, hours in ((1, 0), (2, 2), (3, 4), (4, 3)):
        make(folder := f"{tmp_path}/{step}", model(step) | {"notes": b"%d" % step})
        for name in os.listdir(folder):
            os.utime(f"{folder}/{name}", ns=(LONG_AGO + hours * 3600 * 10**9,) * 2)
        tvfs("sync", "--update", "--preserve", folder, store)
        assert contents(store) == contents(f"{tmp_path}/{min(step, 3)}")
