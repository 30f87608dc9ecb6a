"""``tvfs cp`` and ``sync`` over TLS and the far link, beside aws, s5cmd and rclone as they come.

Each is a whole process. BENCH_FILES picks among the parts: large, small, proofs, memory.
"""

import compileall
import filecmp
import os
import random
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from benchmarks.far_link import far_link
from benchmarks.harness import (
    DATA,
    MIB,
    PROJECT,
    TVFS,
    Row,
    faster,
    memory,
    run_process,
    run_python,
    within,
)
from benchmarks.workloads import cached

LARGE_BYTES = 498_000_000
SMALL_FILES, SMALL_BYTES = 2000, 4096
HUGE_BYTES = 5_000_000_000


def large_file():
    def make(folder):
        with open(folder / "data", "wb") as file:
            for _ in range(LARGE_BYTES // 1_000_000):
                file.write(os.urandom(1_000_000))

    return cached("large-file", make) / "data"


def small_files():
    def make(folder):
        chance = random.Random(0)
        for number in range(SMALL_FILES):
            path = folder / f"{number % 20:02d}" / f"{number:04d}.bin"
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(chance.randbytes(SMALL_BYTES))

    return cached("small-files", make)


def commands(source, target, is_tree):
    """Give each tool's way to do one copy."""
    ends = [str(source), str(target)]
    for_rclone = [end.replace("s3://", ":s3:") for end in ends]
    if is_tree:
        return {
            "tvfs": [TVFS, "sync", *ends],
            "aws": ["aws", "s3", "sync", *ends],
            "s5cmd": ["s5cmd", "sync", f"{source}/*", f"{target}/"],
            "rclone": ["rclone", "sync", *for_rclone],
        }
    return {
        "tvfs": [TVFS, "cp", *ends],
        "aws": ["aws", "s3", "cp", *ends],
        "s5cmd": ["s5cmd", "cp", *ends],
        "rclone": ["rclone", "copyto", *for_rclone],
    }


def race(job, by_tool, clear, check, targets, rounds):
    """Time the tools in turns, each from an empty target, and check what each has made."""
    present = {tool: command for tool, command in by_tool.items() if shutil.which(command[0])}
    best = {}
    for number in range(rounds):
        for tool, command in present.items():
            if number and best[tool] > 10:
                continue  # Noise is small beside so long a run.
            clear()
            os.sync()  # Nobody pays for writing back what the last tool left.
            seconds, _ = run_process(*command)
            best[tool] = min(seconds, best.get(tool, seconds))
            if not number:
                assert check(), f"{tool} did not do the job: {job}"
    for tool in list(by_tool)[1:]:
        if tool in present:
            yield faster(job, best["tvfs"], tool, best[tool], targets.get(tool))
        else:
            yield Row(job, "", f"{tool} is not on PATH", "not compared")


def stored(link, prefix):
    pages = link.client.get_paginator("list_objects_v2").paginate(Bucket=link.bucket, Prefix=prefix)
    return {each["Key"]: each["Size"] for page in pages for each in page.get("Contents", ())}


def delete(link, prefix):
    keys = [{"Key": key} for key in stored(link, prefix)]
    for start in range(0, len(keys), 1000):
        link.client.delete_objects(Bucket=link.bucket, Delete={"Objects": keys[start:][:1000]})


def large(link, scratch):
    source, uri, copy = large_file(), f"s3://{link.bucket}/large", scratch / "large"
    targets = {"aws": 1.5, "s5cmd": 1.0}
    yield from race(
        "Upload 498 MB",
        commands(source, uri, is_tree=False),
        lambda: delete(link, "large"),
        lambda: stored(link, "large") == {"large": LARGE_BYTES},
        targets,
        rounds=3,
    )
    yield from race(
        "Download 498 MB",
        commands(uri, copy, is_tree=False),
        lambda: copy.unlink(missing_ok=True),
        lambda: filecmp.cmp(source, copy, shallow=False),
        targets,
        rounds=3,
    )


def small(link, scratch):
    source, uri, copy = small_files(), f"s3://{link.bucket}/small", scratch / "small"
    yield from race(
        "Upload 2,000 files of 4 KiB",
        commands(source, uri, is_tree=True),
        lambda: delete(link, "small/"),
        lambda: list(stored(link, "small/").values()) == [SMALL_BYTES] * SMALL_FILES,
        {"aws": 2.0},
        rounds=2,
    )
    yield from race(
        "Download 2,000 files of 4 KiB",
        commands(uri, copy, is_tree=True),
        lambda: shutil.rmtree(copy, ignore_errors=True),
        lambda: all(
            filecmp.cmp(each, copy / each.relative_to(source), shallow=False)
            for each in source.glob("*/*")
        ),
        {"aws": 2.0},
        rounds=2,
    )


_COPY = """
import sys
from tensorvfs.cli.main import main
from tensorvfs.files import copying
if sys.argv.pop(1) == "unchecked":
    copying._checked = lambda pieces, source, version: pieces
main()
"""


def proofs(link, scratch):
    source, uri = small_files(), f"s3://{link.bucket}/mirror"
    run_process(TVFS, "sync", source, uri)
    by_tool = commands(source, uri, is_tree=True)
    job = "Sync 2,000 unchanged files"
    yield from race(
        job,
        by_tool,
        lambda: None,
        lambda: len(stored(link, "mirror/")) == SMALL_FILES,
        {"aws": 1.0},
        rounds=3,
    )
    log = subprocess.run([*by_tool["tvfs"], "--debug"], capture_output=True, text=True).stderr
    requests = [line for line in log.splitlines() if re.search(r"\b(GET|HEAD|PUT|POST)\b", line)]
    others = [line for line in requests if "list-type" not in line and "HEAD" not in line]
    looks = sum("HEAD" in line for line in requests)  # Whether the target's name is a file's.
    is_met = bool(requests) and not others and looks <= 1
    yield Row(
        job, f"{len(requests)} requests", "", f"{len(others)} for files", "only listings", is_met
    )

    source, uri, copy = large_file(), f"s3://{link.bucket}/checked", scratch / "checked"
    run_process(TVFS, "cp", source, uri)
    best = {}
    for how in ["unchecked", "checked"] * 5:
        copy.unlink(missing_ok=True)
        os.sync()
        seconds, _ = run_python(_COPY, how, "cp", uri, copy)
        best[how] = min(seconds, best.get(how, seconds))
    yield within("Download 498 MB, checked", best["checked"], "unchecked", best["unchecked"], 1.1)


def peak_memory(link, scratch):
    file, uri = scratch / "huge", f"s3://{link.bucket}/huge"
    with open(file, "wb") as sparse:
        sparse.truncate(HUGE_BYTES)
    yield memory("Upload 5 GB, peak memory", run_process(TVFS, "cp", file, uri)[1], 400 * MIB)
    file.unlink()
    yield memory("Download 5 GB, peak memory", run_process(TVFS, "cp", uri, file)[1], 400 * MIB)
    assert file.stat().st_size == HUGE_BYTES


def run():
    parts = {"large": large, "small": small, "proofs": proofs, "memory": peak_memory}
    compileall.compile_dir(PROJECT / "tensorvfs", quiet=1)  # As installing does, for aws too.
    DATA.mkdir(parents=True, exist_ok=True)
    for name in os.environ.get("BENCH_FILES", " ".join(parts)).split():
        with tempfile.TemporaryDirectory(dir=DATA) as scratch, far_link(scratch, tls=True) as link:
            yield from parts[name](link, Path(scratch))
