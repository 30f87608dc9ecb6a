"""Writes ``dcp_v1``: a distributed PyTorch checkpoint as a killed copy and then gc leave it.

Its data files have tagged names, and its metadata has a stamp. The result is kept, and never
written again.
"""

from pathlib import Path

import numpy as np

FOLDER = Path(__file__).with_name("dcp_v1")
WEIGHT = np.arange(8, dtype=np.float32).reshape(4, 2)


def main():
    import os

    import torch

    from tensorvfs.checkpoint.formats.dcp.format import METADATA, DcpFormat
    from tests.dcp.ranks import rows, save

    os.chdir(FOLDER.parent)  # The metadata records the path that it was saved under.
    save(FOLDER.name, [{"w": piece, "step": 7} for piece in rows(torch.from_numpy(WEIGHT))])
    layout, manifest = DcpFormat.layout, (FOLDER / METADATA).read_bytes()
    old = layout.files(METADATA, manifest)
    new = next(iter(layout.fresh_names(METADATA, old, b"seed")))
    for name, fresh in zip(old, new, strict=True):
        (FOLDER / name).rename(FOLDER / fresh)
    renamed = layout.renamed(manifest, old, new)
    (FOLDER / METADATA).write_bytes(layout.stamped(renamed, bytes(range(16))))


if __name__ == "__main__":
    main()
