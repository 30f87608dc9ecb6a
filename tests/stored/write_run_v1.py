"""Wrote ``run_v1``: metrics and NaN flags in indexes, and the notes on what is kept or set aside.

It was run once, and its output must never be written again.
"""

import math
from pathlib import Path

import numpy as np

import tensorvfs as tv

FOLDER = Path(__file__).with_name("run_v1")
METRIC = "eval/loss é"


def save(folder, step, loss):
    folder.save({"w": np.float32([step, 1, 2, loss])}, step, metrics={METRIC: loss, "step": step})


def main():
    folder = tv.CheckpointDirectory(
        FOLDER, 4, keep_best=tv.Best(METRIC), keep_every=20, max_shard_size=8
    )
    for step, loss in {10: 0.25, 20: 2, 30: 1, 50: math.inf, 70: math.nan}.items():
        save(folder, step, loss)
    folder.roll_back(30)


if __name__ == "__main__":
    main()
