"""Large copies that are interrupted, up and down, and run again."""

import glob
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from tensorvfs.cli.main import tvfs as command
from tensorvfs.files.resumption import ResumeRecord
from tests.cloud.conftest import MIB, PART, on
from tests.servers.proxy import answer, pass_on, reset

CONTENT = random.Random(0).randbytes(4 * PART + 1000)
OTHER = CONTENT[::-1]


def tvfs(*arguments, status=0):
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture(autouse=True)
def records(tmp_path_factory, monkeypatch):
    """Gives the resume records that exist."""
    monkeypatch.setenv("XDG_STATE_HOME", folder := str(tmp_path_factory.mktemp("state")))
    return lambda: glob.glob(f"{folder}/tensorvfs/copies/*")


def go_down_after(cloud, is_counted, count):
    """Let some requests through, and then fail the rest of their kind."""
    cloud.configure(parallelism=1, max_attempts=1, read_size=PART)
    passed = iter(range(count))
    cloud.proxy.inject(answer(503), lambda each: is_counted(each) and next(passed, None) is None)


def is_upload(exchange):
    return exchange.method == "PUT" and len(exchange.body) > 500


def rerun(cloud, *arguments):
    """Give the bytes that went up, and those that were asked for."""
    cloud.proxy.heal()
    with cloud.requests() as requests:
        tvfs(*arguments)
    ranges = [each.headers["Range"][6:].split("-") for each in requests if each.is_read]
    sent = sum(len(each.body) for each in requests if is_upload(each))
    return sent, sum(int(last) + 1 - int(first) for first, last in ranges)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "big").write_bytes(CONTENT)
    return tmp_path / "big"


@on("s3", "minio", "gcs-plain")
@pytest.mark.parametrize("options", [[], ["-n", "--preserve"]], ids=["plain", "conditional"])
@pytest.mark.sweep(1)
def test_an_upload_sends_only_the_rest(cloud, source, records, options):
    arguments = ["cp", *options, source, cloud.uri]
    go_down_after(cloud, is_upload, 3)
    assert "run the command again" in tvfs(*arguments, status=1).stderr
    assert not cloud.fs.path_exists(cloud.path("big"))
    assert rerun(cloud, *arguments)[0] == len(CONTENT) - 3 * PART
    assert (cloud.read("big"), cloud.names(), records()) == (CONTENT, ["big"], [])
    original = cloud.fs.stat(cloud.path("big")).original_mtime_nsec
    assert original == (source.stat().st_mtime_ns if options else None)


@on("gcs-plain")
def test_a_session_resumes_too(cloud, source, monkeypatch):
    monkeypatch.setattr(cloud.server, "has_xml_api", False)
    go_down_after(cloud, is_upload, 3)
    tvfs("cp", source, cloud.uri, status=1)
    assert rerun(cloud, "cp", source, cloud.uri)[0] < len(CONTENT) - 2 * PART
    assert cloud.read("big") == CONTENT


@on("s3", "gcs-plain")
@pytest.mark.parametrize("event", ["source changed", "upload discarded", "part replaced"])
@pytest.mark.sweep(1)
def test_an_upload_never_trusts_what_is_left(cloud, source, records, event):
    go_down_after(cloud, is_upload, 3)
    tvfs("cp", source, cloud.uri, status=1)
    if event == "source changed":
        source.write_bytes(OTHER)
    elif event == "upload discarded":
        cloud.fs.discard_unfinished_write(*cloud.fs.list_unfinished_writes(cloud.folder))
    else:
        first, second, *_ = filter(is_upload, cloud.proxy.seen)
        second.target = first.target
        assert second.forward()[0] == 200
    sent = rerun(cloud, "cp", source, cloud.uri)[0]
    assert sent == len(CONTENT) - (2 * PART if event == "part replaced" else 0)
    assert (cloud.read("big"), cloud.names(), records()) == (source.read_bytes(), ["big"], [])


def test_a_refusal_keeps_nothing(cloud, source, records):
    cloud.proxy.inject(answer(403), lambda each: each.query.get("partNumber") == "3")
    assert "again" not in tvfs("cp", source, cloud.uri, status=1).stderr
    assert (cloud.names(), records()) == ([], [])


@pytest.mark.sweep(1)
def test_a_copy_that_still_runs_is_not_taken_over(cloud, source, monkeypatch):
    save, rivals = ResumeRecord.save, []

    def save_and_compete(record, token):
        save(record, token)
        rivals.append(tvfs("cp", source, cloud.uri))

    monkeypatch.setattr(ResumeRecord, "save", save_and_compete)
    tvfs("cp", source, cloud.uri)
    assert (len(rivals), cloud.read("big"), cloud.names()) == (1, CONTENT, ["big"])


@on("gcs-plain")
@pytest.mark.parametrize(
    ("event", "parts_kept"),
    [("nothing", 3), ("bit flipped", 1), ("cut short", 2), ("deleted", 0), ("source changed", 0)],
)
@pytest.mark.sweep(3)
def test_a_download_keeps_what_it_can_verify(cloud, tmp_path, records, event, parts_kept):
    cloud.put("big", CONTENT)
    (tmp_path / "big").write_bytes(b"old")
    (tmp_path / "big").chmod(0o600)
    go_down_after(cloud, lambda each: each.is_read, 3)
    tvfs("sync", cloud.uri, tmp_path, status=1)
    assert (tmp_path / "big").read_bytes() == b"old"
    (hidden,) = map(Path, glob.glob(f"{tmp_path}/.tvfs-*"))
    if event == "bit flipped":
        with hidden.open("r+b") as file:
            file.seek(PART + 7)
            file.write(bytes([CONTENT[PART + 7] ^ 1]))
    elif event == "cut short":
        os.truncate(hidden, 2 * PART + MIB)
    elif event == "deleted":
        hidden.unlink()
    elif event == "source changed":
        cloud.put("big", OTHER)
    assert rerun(cloud, "sync", cloud.uri, tmp_path)[1] == len(CONTENT) - parts_kept * PART
    assert (tmp_path / "big").read_bytes() == cloud.read("big")
    assert (os.listdir(tmp_path), records()) == (["big"], [])
    assert (tmp_path / "big").stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@on("gcs-plain")
@pytest.mark.parametrize(
    ("direction", "number"), [("up", "SIGTERM"), ("up", "SIGKILL"), ("down", "SIGKILL")]
)
@pytest.mark.sweep(1)
def test_after_a_signal(cloud, source, tmp_path, direction, number):
    ends = (source, cloud.uri) if direction == "up" else (f"{cloud.uri}/big", tmp_path / "copy")
    if direction == "down":
        cloud.put("big", CONTENT)
    options = [f"endpoint={cloud.proxy.endpoint}", "parallelism=1", f"part_size={PART}"]
    options = [f"-ogs.{each}" for each in (*options, f"read_size={PART}")]
    passed = iter(range(3))

    def strike(exchange):
        if next(passed, None) is not None:
            return pass_on(exchange)
        process.send_signal(signal.Signals[number])
        process.wait(60)
        reset(exchange)

    cloud.proxy.inject(strike, lambda each: is_upload(each) or each.is_read)
    arguments = [sys.executable, "-m", "tensorvfs", "cp", *ends, *options]
    with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as process:
        assert process.wait(60) == -signal.Signals[number]
    assert sum(rerun(cloud, "cp", *ends)) == len(CONTENT) - 3 * PART
    assert cloud.names() == ["big"] and not glob.glob(f"{tmp_path}/.tvfs-*")
    assert (cloud.read("big") if direction == "up" else ends[1].read_bytes()) == CONTENT
