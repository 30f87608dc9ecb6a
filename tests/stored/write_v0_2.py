"""Wrote ``v0_2/``: what that release stores besides checksums and state, also when it is killed.

It was run once, with commit 8564e5c on the path, and its output must never be written again.
"""

import tempfile
from contextlib import nullcontext, suppress
from datetime import timedelta
from pathlib import Path

import numpy as np

import tensorvfs as tv
from tensorvfs.checkpoint import tools
from tensorvfs.cli.main import tvfs
from tensorvfs.filesystem_api import FilesystemWrapper

FOLDER = Path(__file__).with_name("v0_2")


def tensors(step):
    return {name: np.full(4, step, np.float32) for name in "ab"}


class Killed(BaseException):
    pass


def killed(work, is_fatal):
    """Run ``work("dying://")``, whose disk stops for good at the first fatal operation."""

    class Dying(FilesystemWrapper):
        is_dead = False

        def translate_name(self, uri):
            return uri.removeprefix("dying://")

        def format_uri(self, scheme, path):
            return f"dying://{path}"

        def around(self, operation, *paths):
            if self.is_dead or is_fatal(operation, *paths):
                self.is_dead = True
                raise Killed
            return nullcontext()

    tv.register_filesystem("dying", lambda options: Dying(tv.resolve("/")[0]), replace=True)
    with suppress(Killed):
        work("dying://")


def main():
    tv.save_checkpoint(FOLDER / "whole/model.safetensors", tensors(1))
    tv.save_checkpoint(FOLDER / "sharded/model.safetensors", tensors(1), max_shard_size=16)

    for step in (0, 1):
        tv.save_checkpoint(FOLDER / "fenced/model", tensors(step))
    (FOLDER / "fenced/model.data-00000-of-00005").touch()
    tools.collect_garbage(FOLDER / "fenced", older_than=timedelta(0))

    tv.save_checkpoint(FOLDER / "claimed/model", tensors(1))
    killed(
        lambda disk: tv.CheckpointCoordinator(f"{disk}{FOLDER}/claimed/model", 2).abort(),
        lambda operation, *paths: operation.startswith("delete"),
    )

    killed(
        lambda disk: tv.CheckpointDirectory(f"{disk}{FOLDER}/marked", 1).save(tensors(1), 100),
        lambda operation, *paths: operation == "new_atomic_file" and paths[0].endswith("point"),
    )

    tv.CheckpointDirectory(FOLDER / "half-pruned", 1).save(tensors(0))
    killed(
        lambda disk: tv.CheckpointDirectory(f"{disk}{FOLDER}/half-pruned", 1).save(tensors(1)),
        lambda operation, *paths: operation.startswith("delete") and "1.data" in paths[0],
    )

    for folder, name in (("aside", "model"), ("aside-sharded", "model.safetensors")):
        tv.save_checkpoint(FOLDER / folder / name, tensors(1), max_shard_size=16)
        with tempfile.TemporaryDirectory() as source:
            tv.save_checkpoint(f"{source}/{name}", tensors(2), max_shard_size=16)
            words = ["cp", "-r", "-j1", f"{source}/.", f"dying://{FOLDER / folder}"]
            killed(  # The first time is set once the old checkpoint has moved to spare names.
                lambda disk, words=words: tvfs(words, standalone_mode=False),
                lambda operation, *paths: operation == "set_mtime",
            )


if __name__ == "__main__":
    main()
