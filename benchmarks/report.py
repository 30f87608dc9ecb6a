"""Rewrites the table of docs/performance.md from ``python -m benchmarks --json FILE``."""

import json
import re
import sys
from pathlib import Path

from benchmarks.harness import PROJECT

PAGE = PROJECT / "docs/performance.md"

# What a user would choose by: the page's words, the benchmark's job, and the peers to show.
SHOWN = [
    ("Load gpt2 from disk, V2", "load gpt2, V2", ["RestoreV2"]),
    ("The same, cold page cache", "load gpt2, V2, cold page cache", ["RestoreV2"]),
    ("Load gpt2 from disk, safetensors", "load gpt2, safetensors", ["safetensors"]),
    ("Load gpt2 from disk, PyTorch", "load gpt2, PyTorch, with CRCs", ["torch.load"]),
    ("Load gpt2 from disk, Keras", "load gpt2, Keras", ["h5py"]),
    ("Load many from disk", "load many", ["RestoreV2"]),
    ("The same, in a sorted `get_tensor` loop", "get_tensor on many, sorted", ["TensorFlow"]),
    ("List gpt2, as a whole process", "tvfs ckpt ls gpt2, whole process", ["TensorFlow"]),
    ("Load gpt2 from S3, TLS", "Load gpt2 over the far link, with checksums", ["obstore"]),
    ("Save gpt2 to S3, TLS", "Save gpt2 over the far link", ["obstore"]),
    ("Save gpt2 and Adam's state to S3", "Save gpt2 and Adam over the far link", ["torch"]),
    ("Load gpt2 and Adam's state from S3", "Load gpt2 and Adam over the far link", ["torch"]),
    ("Upload 498 MB, TLS", "Upload 498 MB", ["aws", "s5cmd"]),
    ("Download 498 MB, TLS", "Download 498 MB", ["aws", "s5cmd"]),
    ("`local_copy` of gpt2, TLS", "local_copy of gpt2", ["aws"]),
    ("Upload 2,000 files of 4 KiB, TLS", "Upload 2,000 files of 4 KiB", ["aws", "s5cmd"]),
    ("Read 300,000 records of 500 bytes", "Read 300,000 records of 500 bytes", ["tf_record"]),
    ("Read 200 small record files from S3", "Read 200 small shards by pattern, far link", ["tf"]),
    ("Sync 2,000 unchanged files, TLS", "Sync 2,000 unchanged files", ["aws", "s5cmd"]),
    ("`dcp.load` of gpt2 through `tvfs://`", "dcp.load through tvfs://, two ranks", ["s3fs"]),
    ("The same, with `StorageReader`", "dcp.load gpt2 on two ranks, far link", ["s3torch"]),
    ("Convert gpt2 from DCP", "gpt2 from DCP to safetensors, whole process", ["dcp_to_torch"]),
    ("Load gpt2 from disk, Orbax", "Read gpt2 from an Orbax checkpoint", ["Orbax"]),
    ("Load gpt2 on two ranks from S3", "Load gpt2 on two ranks, far link", ["DCP"]),
    ("Save it from two ranks to S3", "Save gpt2 from two ranks, far link", ["DCP"]),
    ("Load it on two ranks from disk", "Load gpt2 on two ranks, disk", ["DCP"]),
    ("Save it from two ranks to disk", "Save gpt2 from two ranks, disk", ["DCP"]),
    ("Pause of their background save", "Pause of a background save, two ranks", ["dcp"]),
    ("Load it in two JAX processes", "Load gpt2 in two JAX processes, disk", ["Orbax"]),
    ("Save it from two JAX processes", "Save gpt2 from two JAX processes, disk", ["Orbax"]),
]


def speed(row):
    """Give every result the same way round: above 1 is a win."""
    ratio = float(row["ratio"].partition("x")[0])
    return f"{ratio if row['ratio'].endswith('as fast') else 1 / ratio:.2f}x"


def table(rows):
    lines = ["| Job | tensorvfs | Peer | Speed against the peer |", "|---|--:|---|--:|"]
    for words, job, peers in SHOWN:
        of_job = [row for row in rows if row["job"] == job]
        found = [row for peer in peers for row in of_job if row["peer"].startswith(peer)]
        if len(found) != len(peers):
            sys.exit(f"{job!r} was not measured once against each of {', '.join(peers)}")
        against, speeds = ("; ".join(map(cell, found)) for cell in (lambda r: r["peer"], speed))
        lines.append(f"| {words} | {found[0]['ours']} | {against} | {speeds} |")
    return "\n".join(lines)


def main():
    rows = [row for file in sys.argv[1:] for row in json.loads(Path(file).read_text())]
    page = re.sub(r"(?m)^\| Job .*(\n\|.*)*", lambda _: table(rows), PAGE.read_text(), count=1)
    PAGE.write_text(page)


if __name__ == "__main__":
    main()
