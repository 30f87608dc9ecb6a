"""Any bytes as a file of a distributed PyTorch checkpoint: ``python -m tests.fuzz.fuzz_dcp``.

The first byte chooses which file of a sound folder the others replace. The zips' CRCs are switched
off, or nearly every change would end there.
"""

import multiprocessing
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tensorvfs.checkpoint"]):
    import tensorvfs as tv
    from tensorvfs.checkpoint import tools
    from tensorvfs.checkpoint.formats import zips
    from tensorvfs.checkpoint.formats.dcp import index
    from tensorvfs.checkpoint.formats.torch import naming

CAPS = ["-rss_limit_mb=2048", "-timeout=20", "-max_len=16384", "-keep_seed=1"]
FILES = {}


def write_folders(top):
    import torch

    from tests.dcp.ranks import rows, save

    w = torch.arange(8.0).reshape(4, 2)
    for variant in ("plain", "zstd", "safetensors", "no collectives", "hugging face"):
        values = {} if variant == "hugging face" else {"a": [{"v": (w.T, {1: b"x"})}]}
        save(top / variant, [{"w": piece, **values} for piece in rows(w)], variant)


def one_input(data):
    file = list(FILES)[data[0] % len(FILES) if data else 0]
    file.write_bytes(data[1:])
    with suppress(tv.errors.OpError), tv.load_checkpoint(file.parent) as checkpoint:
        tools.verify(checkpoint)
        source = checkpoint._handle.source
        with suppress(index.Malformed):
            source.index.tree(source.read_ranges)
        checkpoint.read()
    file.write_bytes(FILES[file])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    naming.MAX_STEPS, zips.has_crc = 10_000, lambda member: False
    with tempfile.TemporaryDirectory() as top, tempfile.TemporaryDirectory() as corpus:
        writer = multiprocessing.Process(
            target=write_folders, args=[Path(top)]
        )  # PyTorch is large.
        writer.start()
        writer.join()
        for number, file in enumerate(sorted(Path(top).glob("*/*"))):
            FILES[file] = file.read_bytes()
            Path(corpus, str(number)).write_bytes(bytes([number]) + FILES[file])
        atheris.Setup([sys.argv[0], *CAPS, *sys.argv[1:], corpus], one_input)
        atheris.Fuzz()
