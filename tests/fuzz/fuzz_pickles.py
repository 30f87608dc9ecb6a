"""Any bytes as a PyTorch pickle: ``python -m tests.fuzz.fuzz_pickles -max_total_time=120``."""

import io
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tensorvfs.checkpoint"]):
    from tensorvfs.checkpoint.formats.torch import naming, pickles, tensors, tree
    from tensorvfs.checkpoint.model.faults import Malformed
    from tensorvfs.errors import UnimplementedError
    from tests.weights.samples import FIXTURES

CAPS = ["-rss_limit_mb=1024", "-timeout=10", "-max_len=4096"]


def one_input(data):
    with suppress(Malformed, UnimplementedError):
        root = pickles.parse(io.BytesIO(data), tensors.storage_of)
        naming.name_tensors(root)
        naming.name_values(root)
        tree.tree_of(root, lambda name, tensor: name)


if __name__ == "__main__":
    naming.MAX_STEPS = 10_000  # Instrumented, the real limit takes longer than the timeout.
    with tempfile.TemporaryDirectory() as corpus:
        for name in ("training", "module"):
            with zipfile.ZipFile(FIXTURES / f"{name}.pt") as archive:
                Path(corpus, name).write_bytes(archive.read(f"{name}/data.pkl"))
        atheris.Setup([sys.argv[0], *CAPS, *sys.argv[1:], corpus], one_input)
        atheris.Fuzz()
