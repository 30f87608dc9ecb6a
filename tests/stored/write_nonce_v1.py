"""Wrote ``nonce_v1``: a checkpoint that replaced another on S3, so that its shards end in a nonce.

It is not to be run again.
"""

from pathlib import Path

import numpy as np

import tensorvfs as tv
from tests.checkpoint.interleaving import stepped

FOLDER = Path(__file__).with_name("nonce_v1")
TENSORS = {"weights": np.arange(6, dtype=np.float32), "words": np.array([b"a", b"bc"], object)}

if __name__ == "__main__":
    with stepped("memory://bucket", has_etags=True) as root:
        for _ in range(2):
            tv.save_checkpoint(f"{root}/model", TENSORS, max_shard_size=24)
    tv.transfer.sync("memory://bucket", FOLDER)
