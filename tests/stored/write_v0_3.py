"""Wrote ``v0_3/``: a JSON index's stamp, its placeholder, and a pruning note with digests.

It was run once, and its output must never be written again.
"""

from datetime import timedelta
from pathlib import Path

import tensorvfs as tv
from tensorvfs.checkpoint import tools
from tests.stored.write_v0_2 import killed, tensors

FOLDER = Path(__file__).with_name("v0_3")


def main():
    for step in (0, 1):
        tv.save_checkpoint(FOLDER / "stamped/model.safetensors", tensors(step), max_shard_size=16)
    (FOLDER / "stamped/model-00001-of-00001-0000000a.safetensors").touch()
    tools.collect_garbage(FOLDER / "stamped", older_than=timedelta(0))

    tv.save_checkpoint(single := FOLDER / "placeholder/model.safetensors", tensors(1))
    killed(
        lambda disk: tv.save_checkpoint(f"{disk}{single}", tensors(2), max_shard_size=16),
        lambda operation, *paths: operation == "new_atomic_file" and "00002-of" in paths[0],
    )

    tv.CheckpointDirectory(FOLDER / "half-pruned", 1).save(tensors(0))
    killed(
        lambda disk: tv.CheckpointDirectory(f"{disk}{FOLDER}/half-pruned", 1).save(tensors(1)),
        lambda operation, *paths: operation.startswith("delete") and "1.data" in paths[0],
    )


if __name__ == "__main__":
    main()
