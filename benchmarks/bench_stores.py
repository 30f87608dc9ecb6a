"""What a store costs beside its bytes: checksums, the start of a command, and long listings."""

import os
import tempfile
from pathlib import Path

import tensorvfs as tv
from benchmarks.harness import MIB, TVFS, best_times, memory, run_process, within
from tests import servers

UPLOAD_BYTES = 498_000_000
KEYS = 300_000


def checked_upload():
    content = memoryview(os.urandom(UPLOAD_BYTES // 100) * 100)

    def upload(checksum):
        tv.configure("s3", checksum=checksum)
        with tv.open("s3://bucket/weights", "wb") as file:
            file.write(content)

    checked, unchecked = best_times(lambda: upload("crc32"), lambda: upload("none"))
    yield within("Upload 498 MB, with its checksum", checked, "without", unchecked, 1.1)


def start(server):
    with tempfile.TemporaryDirectory() as folder:
        for name in "abc":
            server.put("bucket", f"folder/{name}", b"x")
            Path(folder, name).write_bytes(b"x")
        places = "s3://bucket/folder", folder
        rounds = [[run_process(TVFS, "ls", place)[0] for place in places] for _ in range(10)]
    remote, local = map(min, zip(*rounds, strict=True))
    yield within("tvfs ls of an S3 folder, whole process", remote, "a local ls", local, 3.3)


def listings(server):
    for count in (KEYS // 10, KEYS):
        for number in range(count):
            server.put("bucket", f"{count}/{number // 10:05}/{number:06}", b"x")
    for command in (["du"], ["find"], ["ls", "-lR"], ["rm", "-r"]):
        tenth, full = (
            run_process(TVFS, *command, f"gs://bucket/{count}")[1] for count in (KEYS // 10, KEYS)
        )
        job = f"tvfs {' '.join(command)}, 300,000 keys"
        limit = min(100 * MIB, 1.1 * tenth)
        yield memory(job, full, limit, f"a tenth of them {tenth / MIB:.0f} MiB")


def run():
    with servers.minio() as server:
        yield from checked_upload()
        yield from start(server)
    with servers.fake_gcs() as server:
        yield from listings(server)
