"""Writes ``trainer_v1``: a Trainer's steps, as a job leaves them that dies while it uploads.

Step 2 was being replaced, and step 3 had begun. The result is kept, and never written again.
"""

from pathlib import Path

import numpy as np

import tensorvfs as tv
from tensorvfs.files.location import Location

FOLDER = Path(__file__).with_name("trainer_v1")
WEIGHT = np.arange(4, dtype=np.float32)


def main():
    from tensorvfs.runtime.huggingface import _Run

    def send_weights(step, weight):
        tv.save_checkpoint(FOLDER / f"checkpoint-{step}/model.safetensors", {"w": weight})

    for step in (1, 2):
        send_weights(step, WEIGHT * step)
        (FOLDER / f"checkpoint-{step}/trainer_state.json").write_text(f'{{"global_step": {step}}}')
    for step in (2, 3):
        _Run(Location.of(FOLDER)).vacate(step, lambda: None)
        send_weights(step, -WEIGHT)


if __name__ == "__main__":
    main()
