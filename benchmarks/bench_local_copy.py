"""``local_copy`` of gpt2 over TLS and the far link, beside ``aws s3 sync``, as whole processes."""

import filecmp
import shutil
import sys
import tempfile
from pathlib import Path

from safetensors.numpy import save_file

from benchmarks import workloads
from benchmarks.bench_files import race
from benchmarks.far_link import far_link
from benchmarks.harness import DATA, run_process

_COPY = "import sys, tensorvfs; tensorvfs.local_copy(sys.argv[1], cache_dir=sys.argv[2])"


def make_folder(folder):
    """As on the Hub: one file of weights, and a few small ones."""
    save_file(workloads.gpt2_tensors(), folder / "model.safetensors")
    sizes = {"config.json": 665, "merges.txt": 456_318, "tokenizer.json": 1_355_256}
    for name, size in sizes.items():
        (folder / name).write_bytes(b" " * size)


def run():
    source = workloads.cached("gpt2-hub", make_folder)
    with tempfile.TemporaryDirectory(dir=DATA) as scratch, far_link(tls=True) as link:
        for file in source.iterdir():
            link.upload(file, f"gpt2/{file.name}")
        uri, target = f"s3://{link.bucket}/gpt2", Path(scratch, "target")
        tools = {
            "tvfs": [sys.executable, "-c", _COPY, uri, target],
            "aws": ["aws", "s3", "sync", uri, target / "gpt2"],
        }

        def is_whole():
            copies = [each for copy in target.rglob("gpt2") for each in copy.iterdir()]
            same = [filecmp.cmp(each, source / each.name, shallow=False) for each in copies]
            return all(same) and len(same) >= len(list(source.iterdir()))

        def clear():
            shutil.rmtree(target, ignore_errors=True)

        yield from race("local_copy of gpt2", tools, clear, is_whole, {"aws": 1.5}, rounds=5)
        run_process(*tools["tvfs"])  # The last round has left only the peer's copy.
        yield from race("The same, unchanged", tools, lambda: None, is_whole, {}, rounds=3)
